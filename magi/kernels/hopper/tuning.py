"""Hopper's tile shapes, and the constants that choose a launch. The constants decide only speed and rounding.

csrc/sm90/tuning.h has what the kernels are compiled with, and docs/kernels.md the reasons.
"""

import functools
from typing import NamedTuple


class KernelShape(NamedTuple):
    key_dim: int
    value_dim: int
    keys: int  # Rows of a key tile.
    tile64: bool = False  # Whether the kernels are those for tiles of 64 x 64.


SHAPES = KernelShape(64, 64, 128), KernelShape(128, 128, 128), KernelShape(192, 128, 128), KernelShape(256, 256, 64)
FORWARD_QUERIES, BACKWARD_QUERIES = 128, 64
CONSUMER_WARPS = 8
TILE64 = 64


@functools.cache
def shape_for(dim: int, v_dim: int) -> KernelShape | None:
    """The smallest kernel that serves these head dims. TMA needs rows of whole 16 bytes."""
    if dim % 8 or v_dim % 8:
        return None
    return next((shape for shape in SHAPES if dim <= shape.key_dim and v_dim <= shape.value_dim), None)


# The kernels in csrc/sm90/wide serve the dims above those. Forward's query tiles have as many rows as its key tiles.
WIDE, WIDE_TILE = KernelShape(576, 512, 64), 128  # The second is backward's tile, on both sides.


def is_wide(dim: int, v_dim: int) -> bool:
    return dim % 8 == v_dim % 8 == 0 and dim <= WIDE.key_dim and v_dim <= WIDE.value_dim and not shape_for(dim, v_dim)


def tile64_shape(shape: KernelShape) -> KernelShape | None:
    """The kernel for tiles of 64 x 64 with the same head dims, if there is one."""
    return shape._replace(keys=TILE64, tile64=True) if shape.key_dim <= 128 else None


# Tiles of 64 x 64. These costs are estimates, from the bytes that a tile moves through L2.

# The time of a tile, over that of as many pairs in a large one: in forward by the heads that share their loads.
TILE64_FORWARD_COSTS, TILE64_BACKWARD_COST = {1: 1.3, 2: 1.1}, 1.3
# In steps: what a work tile costs forward beyond its steps.
FORWARD_WORK_TILE_COST = 1
# Backward's work tiles drift apart until all their heads are in use at once. With twice the traffic of large tiles,
# memory could not make up for L2. So they take only as many heads as have their Q, dO and dQ in this many query tiles.
TILE64_QUERY_TILES_IN_L2 = 512

# Forward.

# Bytes of K and V that stay in L2 beside the queries passing through.
KEYS_IN_L2 = 24 << 20
# The factor on the time by the heads of a PackGQA tile, as schedules grow with them; and for CTAs without a cluster.
PACK_COSTS, UNPAIRED_COST = {1: 1.0, 2: 1.02, 4: 1.04, 8: 1.08}, 1.04
# Split-KV is used if the longest work tile is this many times an SM's share of all.
SPLIT_KV_ABOVE = 1.25
# In steps: what the combine pass costs, and the shortest split.
COMBINE_COST, SHORTEST_SPLIT = 6, 2

# Backward.

# In steps: what a work tile costs beyond its steps, what adding its dK and dV in fp32 does, and launching the passes
# that zero and round those accumulators.
WORK_TILE_COST, ADD_COST, ACCUMULATOR_COST = 3, 3, 5
# How many key rows can be zeroed and rounded in the time of a step.
ROWS_A_STEP = 2000
# Shares of the whole time: what adding dK and dV in fp32 costs; and what each head of a work tile does, since
# neighbouring CTAs drift apart by a few steps a head and then miss L2.
SPLIT_COST, HEAD_COST = 0.02, 0.01
# With more heads than the first in a work tile, they miss L2 for good. Work tiles of one length, as under a window, do
# not drift, and may have the second.
MOST_HEADS, MOST_HEADS_IN_STEP = 4, 8
# The most head groups in a section under a plan, where dK and dV pass through L2 in fp32.
LARGEST_STAGE_SECTION = 8
# Splits of a key tile's queries run out of step and miss L2. They still beat whole work tiles that are this many times
# an SM's share.
SPLIT_QUERIES_ABOVE = 1.5
# With picks, work tiles of at least this many steps in the mean are sorted by length on the device, this many waves at
# a time. With two, the SMs that got the longest of one wave get the shortest of the next.
SORT_FROM, SORTED_WAVES = 16, 2

# Deterministic backward.

# The heads to interleave where work tiles differ in length.
INTERLEAVED_HEADS = 16
# A mask is scattered if its key tiles have this many gaps between their runs, in the mean.
SCATTERED_GAPS = 3
# With lists of steps, the longest work tile runs last. As shares of an SM's work: the length above which its heads are
# split, and above which the plain order ends sooner.
SHORT_TAIL, LONGEST_TAIL = 0.25, 0.4
# In steps: handing on a dQ tile's semaphore.
SEMAPHORE_COST = 1.5
# A launch falls into a rhythm after this many head groups and waves, so later groups can reuse the last list of steps.
SETTLING_GROUPS, SETTLING_WAVES = 4, 8
# The most steps in the lists of a stage, at 16 bytes each.
MOST_LISTED = 1 << 23

# Head dims above 256.

# As PACK_COSTS and UNPAIRED_COST. Without a cluster, L2 limits this forward.
WIDE_PACK_COSTS, WIDE_UNPAIRED_COST = {1 << n: 1 + 0.02 * n for n in range(7)}, 1.3
# "auto" leaves smaller pages and picked blocks to Triton. On an H100, with 128 heads, Triton is faster at pages of 8
# and slower at 16; with few heads it wins at somewhat larger ones too. Over both passes it is faster at blocks of 32
# and slower at 64.
WIDE_SMALLEST_PAGE, WIDE_SMALLEST_BLOCK = 16, 48
# Backward's scratch memory, which stays below 1 GB: the tiles times heads of each of its two chunks, at 64 KB each, and
# the bytes that list the strips of one launch.
CHUNK_TILES, STRIP_BYTES = 7168, 32 << 20
# The key tiles of a panel, at most 64, and the most heads of a chunk. dQ is added to once a panel, and dK and dV once a
# chunk.
PANEL_TILES, MOST_CHUNK_HEADS = 64, 32

# Picks by token.

# The shared latents that the kernels in csrc/sm90/gather serve.
GATHER_KEY_DIMS, GATHER_VALUE_DIM = (576, 512), 512
# Bytes of one key head's fp32 sums above which backward's CTAs sweep its keys together.
SWEEP_ABOVE = 24 << 20
