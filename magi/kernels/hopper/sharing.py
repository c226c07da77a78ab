"""How a stage's work is shared out, given the head counts. It decides speed, and of the result only its rounding."""

import math
from typing import NamedTuple

import numpy as np

from magi.kernels.hopper.shapes import FORWARD_QUERIES, Shape
from magi.kernels.hopper.work import STEPS, Work
from magi.kernels.interface import Stages
from magi.kernels.tiling import partition

# Bytes of K and V that stay in L2 beside the queries passing through.
KEYS_IN_L2 = 24 << 20
# The factor on forward's time by the size of a pack, as schedules grow with it; and for blocks that cannot pair up.
PACK_COSTS, UNPAIRED_COST = {1: 1.0, 2: 1.02, 4: 1.04, 8: 1.08}, 1.04
# In backward steps: what a job costs beyond its steps, what adding to the dk and dv of a stage does, and how many
# key rows can be zeroed and rounded in one.
JOB_COST, ADD_COST = 3, 3
ROWS_A_STEP = 2000
# Shares of the whole time: what adding dk and dv in fp32 costs, and what each head of a job does, as neighbouring
# jobs drift apart by a few steps a head and then miss L2. Beyond MOST_HEADS they miss it for good. Jobs of
# one length under a band do not drift.
SPLIT_COST, HEAD_COST, MOST_HEADS, MOST_IN_STEP = 0.02, 0.01, 4, 8
# The most units in a stage's section. Its dk and dv pass through L2 too.
WIDE_SECTION = 8
# The heads that an ordered schedule keeps going at once, where jobs differ in length.
ORDERED_HEADS = 16
# Items are scattered if they have this many gaps between their runs, in the mean.
SCATTERED_GAPS = 3
# Listed jobs end with the longest. As shares of a multiprocessor's work: the length above which that job's heads are
# split, and above which a plain walk ends sooner.
SHORT_TAIL, LONGEST_TAIL = 0.25, 0.4
# In backward steps: passing on the turn at a tile.
TURN_COST = 1.5
# A launch falls into a rhythm after this many units and waves of jobs, so later units can reuse the last list of steps.
SETTLING_UNITS, SETTLING_WAVES = 4, 8
# The most steps in the lists of a stage, at 16 bytes each.
MOST_LISTED = 1 << 23


class ForwardSharing(NamedTuple):
    cluster: int  # Blocks that take a pack each and share their loads of K and V.
    section: int


class BackwardSharing(NamedTuple):
    splits: int  # Jobs that share the query heads of a key tile.
    # Blocks share L2 only while they are at the same queries, so jobs walk down from the last tile, which a
    # document's jobs have in common. Under one document they form waves: a wave that starts together ends staggered,
    # and the next starts staggered and ends together. Then every second wave walks up, and jobs stay so close that
    # they can take each tile in all their heads.
    in_waves: bool
    by_tile: bool  # Whether a job takes a tile in all its heads before the next.
    section: int
    lists: int = 0  # If not 0, jobs walk no runs, but take their steps from one of this many lists.


def pack_size(stages: Stages, shape: Shape, group: int, quantized: bool) -> int:
    """How many heads of a group share a forward tile. The more, the fewer tokens it needs to be full."""
    if group == 1:
        return 1
    rows = np.diff(partition(stages, (FORWARD_QUERIES, shape.keys))[0].edges)
    # With pairs of blocks kept, fewer tokens waste less on a mask's edges at no cost. But they lengthen the schedule,
    # which shows with many slices. A plan, and a call without backward, have time for that.
    intricate = len(stages.slices) == 1 and len(stages.slices[0]) > len(rows) and not quantized
    least = 1 if intricate or group % 4 else 2 if group % 8 else 4

    def cost(size: int) -> float:
        packs, tiles = -(-group // size), int(((rows * size + FORWARD_QUERIES - 1) // FORWARD_QUERIES).sum())
        return packs * tiles * PACK_COSTS[size] * (UNPAIRED_COST if packs % 2 else 1)

    return min((size for size in PACK_COSTS if size >= least), key=cost)


def share_forward(work: Work, shape: Shape, packs: int, k_heads: int) -> ForwardSharing:
    own = packs // k_heads
    cluster = 1 if own % 2 else 2
    head_bytes = work.reach * shape.keys * (shape.key_dim + shape.value_dim) * 2
    return ForwardSharing(cluster, even_section(k_heads, KEYS_IN_L2 // head_bytes) * own // cluster)


def share_backward(work: Work, heads: int, k_heads: int, sms: int, *, wide: bool) -> BackwardSharing:
    """`wide` says that dk and dv are wanted in fp32, as they are in the stages of a plan."""
    group, ranked = heads // k_heads, sorted(work.items[:, STEPS].tolist(), reverse=True)
    total = sum(ranked)
    if total == 0:
        return BackwardSharing(1, False, False, 1)

    # A section is as small as it can be, for L2, while it outlasts its longest job.
    section = ranked[0] * sms / total

    in_step = not work.nested and 10 * ranked[len(ranked) * 3 // 4] >= 9 * ranked[0]
    head_cost, most_heads = (0, MOST_IN_STEP) if in_step else (HEAD_COST, MOST_HEADS)

    def duration(splits: int) -> float:
        units, job_heads, load = k_heads * splits, group // splits, float(total * heads / sms)
        waves = -(-len(ranked) * units // sms)
        # Of the longest n * sms + 1 jobs, some multiprocessor gets n + 1.
        crowded = max((n + 1) * ranked[n * sms // units] for n in (0, waves // 2, waves - 1)) * job_heads
        steps: float = max(crowded, load) * (1 + head_cost * job_heads) + waves * JOB_COST
        if splits == 1:
            return steps
        rows = int(work.outer_edges[-1]) * k_heads / ROWS_A_STEP
        return steps + SPLIT_COST * load + (waves * ADD_COST + rows / 3 if wide else rows)

    splits = min((n for n in range(1, group + 1) if group % n == 0 and group <= n * most_heads), key=duration)
    if in_step or 2 * ranked[-1] >= ranked[0]:  # Jobs of like lengths may start in any order.
        section = 1
    units = k_heads * splits
    if wide:  # A stage is short, so even a slightly smaller last section shows.
        sizes = [size for size in range(1, min(units, WIDE_SECTION) + 1) if units % size == 0]
        section = min(sizes, key=lambda size: max(size / section, section / size))
    return BackwardSharing(splits, work.nested, work.nested, even_section(units, math.ceil(section)))


def share_ordered(work: Work, heads: int, k_heads: int, sms: int, *, wide: bool) -> BackwardSharing:
    """For deterministic backward, where jobs add to a tile of dq in the order in which they start.

    Jobs that start at the same tile wait in a line. More units at once make shorter lines, and taking a tile in all
    heads makes a place in the line a smaller part of a job.
    """
    if listed := _share_listed(work, heads, k_heads, sms):
        return listed
    plain = share_backward(work, heads, k_heads, sms, wide=wide)
    if not work.aligned:
        return plain
    section = 2 if plain.section == 1 else max(2 * plain.section, ORDERED_HEADS * k_heads // heads)
    return plain._replace(in_waves=False, by_tile=True, section=even_section(k_heads * plain.splits, section))


def _share_listed(work: Work, heads: int, k_heads: int, sms: int) -> BackwardSharing | None:
    """Scattered jobs keep overtaking each other in any plain walk, so their steps are listed, where that pays."""
    outer, first, stop, _ = work.runs.reshape(-1, 4).T
    if np.count_nonzero((outer[1:] == outer[:-1]) & (first[1:] > stop[:-1])) <= SCATTERED_GAPS * len(work.items):
        return None
    group, total = heads // k_heads, int(work.items[:, STEPS].sum())
    tail = int(work.items[:, STEPS].max()) * sms / (total * heads)
    own = max(n for n in range(1, MOST_HEADS + 1) if group % n == 0 and (n == 1 or n * tail <= SHORT_TAIL))
    lists = min(heads // own, max(SETTLING_UNITS, -(-SETTLING_WAVES * sms // len(work.items))))
    # Units run one after another, so each must outlast the line at its busiest tile.
    line = (np.bincount(first, minlength=stop.max() + 1) - np.bincount(stop)).cumsum().max() * TURN_COST
    if tail > LONGEST_TAIL or line > total * own / min(sms, len(work.items)) or total * own * lists > MOST_LISTED:
        return None
    return BackwardSharing(group // own, False, False, 1, lists)


def even_section(units: int, wanted: int) -> int:
    """A size near `wanted` that leaves no small last section, which could not keep the chip busy."""
    return -(-units // max(1, units // max(1, wanted)))
