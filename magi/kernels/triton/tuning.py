"""What each family of GPUs can run on Triton, in which tiles; and the constants that choose a launch."""

import functools
from typing import NamedTuple

import torch

# The most columns of one product. q and k may have a tail of further ones, as a latent's rotated part is.
MAX_WIDTH, TAIL = 512, 64
# A split of a work tile keeps at least this many steps.
FEWEST_STEPS = 8
# The rows of a program of the combine pass.
COMBINE_ROWS = 16
# The fewest rows that a product can have.
FEWEST_ROWS = 16
# With picks by token: the columns whose keys are listed at a time, and the scratch of a deterministic backward.
LISTED_COLUMNS, ORDERED_BYTES = 2**22, 2**28
# With inverted picks: the lists of a program that lists visits, and the scratch for partial results.
INVERTED_LISTS, INVERTED_BYTES = 128, 5 * 2**27
# Forward's chunks are smaller, so that their queries stay in L2, unless a key tile would then get too few rows.
INVERTED_QUERY_BYTES, INVERTED_TILE_ROWS = 24 << 20, 1024
# The warps, for each SM, of all programs that share a chunk's visits. Eight fit an SM at a time.
INVERTED_WARPS = 16
# What a byte of inverted picks counts for. Partial results go to memory, but the walk by token mostly reads from L2.
INVERTED_BYTE_COST = 2
# With pages, split-KV aims at `PAGED_ENTRIES / (entries of a tile of O)` programs for each SM, and at least two. So
# small tiles get many short programs, which end evenly, and large ones do not write many partial results.
PAGED_ENTRIES = 16 * 16 * 128
# The splits that a step of the paged combine pass takes, and the most programs that it has for each SM.
PAGED_COMBINE_SPLITS, PAGED_COMBINE_PROGRAMS = 16, 16


class Tile(NamedTuple):
    """A program keeps `outer` rows, and takes `inner` rows of the other side a step, loaded `depth - 1` steps ahead."""

    outer: int
    inner: int
    warps: int
    depth: int
    tma: bool = False  # Whether TMA loads the inner rows.


class Tiles(NamedTuple):
    forward: Tile
    dq: Tile
    dkv: Tile


# By family, and by the largest head dim that they serve.
TILES = {
    "turing": {
        128: Tiles(Tile(32, 32, 4, 1), Tile(32, 32, 4, 1), Tile(32, 32, 8, 1)),
    },
    "ampere": {
        64: Tiles(Tile(128, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 32, 4, 3)),
        128: Tiles(Tile(128, 64, 8, 3), Tile(64, 64, 4, 2), Tile(64, 32, 4, 3)),
        256: Tiles(Tile(128, 32, 8, 2), Tile(64, 32, 8, 2), Tile(32, 32, 8, 2)),
        576: Tiles(Tile(32, 32, 8, 2), Tile(32, 16, 8, 2), Tile(16, 32, 8, 2)),
    },
    # GPUs with 99 KB of shared memory: Ada, and Ampere and Blackwell outside data centres.
    "ada": {
        64: Tiles(Tile(128, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 32, 4, 3)),
        128: Tiles(Tile(128, 32, 8, 3), Tile(64, 32, 4, 3), Tile(64, 32, 4, 3)),
        256: Tiles(Tile(64, 32, 4, 2), Tile(32, 32, 4, 2), Tile(32, 32, 8, 2)),
        576: Tiles(Tile(32, 16, 8, 2), Tile(16, 16, 8, 2), Tile(16, 16, 8, 2)),
    },
    "hopper": {
        64: Tiles(Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(64, 64, 4, 3)),
        128: Tiles(Tile(128, 128, 8, 3, True), Tile(128, 64, 8, 3, True), Tile(128, 64, 8, 3, True)),
        256: Tiles(Tile(128, 64, 8, 2, True), Tile(128, 32, 8, 3, True), Tile(64, 32, 8, 3, True)),
        576: Tiles(Tile(64, 16, 8, 3), Tile(32, 32, 8, 3), Tile(16, 32, 8, 3)),
    },
    "blackwell": {
        64: Tiles(Tile(128, 64, 4, 3), Tile(128, 64, 8, 3), Tile(128, 64, 8, 3)),
        128: Tiles(Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(128, 64, 8, 2)),
        256: Tiles(Tile(128, 32, 8, 2), Tile(64, 32, 8, 2), Tile(64, 32, 8, 2)),
        576: Tiles(Tile(32, 32, 8, 2), Tile(32, 32, 8, 2), Tile(16, 32, 8, 2)),
    },
    "rocm": {
        64: Tiles(Tile(128, 64, 4, 1), Tile(128, 32, 4, 1), Tile(128, 32, 4, 1)),
        128: Tiles(Tile(128, 64, 4, 1), Tile(128, 32, 4, 1), Tile(64, 32, 4, 1)),
        256: Tiles(Tile(64, 32, 4, 1), Tile(64, 32, 4, 1), Tile(32, 32, 4, 1)),
    },
}
# For pages and few rows a request, as in decoding: by the largest head dim, and from the fewest rows to the most.
# Reading the cache is all their time. A step's K and V take 32 KB, and two steps are in flight.
DECODING_TILES = {
    64: (Tile(16, 128, 4, 3), Tile(32, 128, 4, 3)),
    128: (Tile(16, 64, 4, 3), Tile(32, 64, 4, 3)),
    256: (Tile(16, 32, 4, 3), Tile(32, 32, 4, 3)),
    576: (Tile(16, 16, 4, 3),),
}
# For the indexer's scores, by family and by the largest head dim. A program keeps keys, and a step takes one head of
# its queries. On Hopper two programs fit an SM at dim 128, so one can multiply while the other sums.
MAX_INDEXER_DIM = 256
INDEXER_TILES = {
    "turing": {128: Tile(64, 32, 4, 1)},
    "ampere": {128: Tile(128, 64, 8, 3), 256: Tile(64, 64, 8, 2)},
    "ada": {128: Tile(128, 64, 8, 3), 256: Tile(64, 64, 8, 2)},
    "hopper": {128: Tile(128, 64, 4, 3), 256: Tile(128, 64, 8, 3)},
    "blackwell": {128: Tile(128, 128, 8, 3), 256: Tile(128, 64, 8, 3)},
    "rocm": {128: Tile(128, 64, 4, 1), 256: Tile(64, 64, 4, 1)},
}
# For each pick's score or probability, and for the scores' gradients: by the largest head dim. The outer rows are at
# most so many heads, and the inner ones are keys. The first kernel's steps each take PICKED_DIMS of the head dim.
PICKED_DIMS = 64
_SMALL_PICKED_TILES = {
    128: (Tile(32, 64, 4, 1), Tile(16, 32, 4, 1)),
    576: (Tile(64, 64, 4, 2), Tile(16, 16, 4, 1)),
}
_LARGE_PICKED_TILES = {
    128: (Tile(64, 128, 4, 3), Tile(64, 32, 4, 3)),
    576: (Tile(128, 128, 4, 3), Tile(64, 16, 8, 3)),
}
# The columns that are listed for them at a time. A step of listing takes so many picks, and so many keys of each.
PICKED_COLUMNS, PICKED_KEYS_STEP, PICKED_BLOCKS_STEP = 2**25, (512, 1), (16, 32)
# With picks by token: forward's and backward's, by the largest head dim. The outer rows are at most so many heads.
_SMALL_GATHER_TILES = {
    128: (Tile(32, 32, 4, 2), Tile(32, 32, 4, 1)),
    256: (Tile(32, 32, 4, 2), Tile(16, 16, 4, 1)),
    576: (Tile(32, 16, 8, 2), Tile(16, 16, 8, 1)),
}
_LARGE_GATHER_TILES = {
    128: (Tile(64, 64, 4, 3), Tile(64, 32, 4, 3)),
    256: (Tile(64, 32, 4, 3), Tile(32, 32, 8, 3)),
    576: (Tile(64, 16, 8, 3), Tile(32, 16, 8, 2)),
}
# With inverted picks: forward's and backward's, by the largest head dim and the most keys. The outer rows are keys.
# Without wgmma, backward holds K and V in registers too, which leaves no room above dim 128.
_INVERTED_TILES = {
    (64, 64): (Tile(64, 64, 4, 3), Tile(64, 16, 4, 2)),
    (128, 64): (Tile(64, 64, 4, 2), Tile(64, 16, 8, 2)),
}
_HOPPER_INVERTED_TILES = {
    (64, 64): (Tile(64, 64, 4, 3), Tile(64, 64, 4, 3)),
    (64, 128): (Tile(128, 64, 4, 3), Tile(128, 64, 8, 3)),
    (128, 64): (Tile(64, 64, 4, 3), Tile(64, 32, 4, 3)),
    (128, 128): (Tile(128, 64, 4, 3), Tile(128, 64, 8, 3)),
    (256, 64): (Tile(64, 64, 4, 3), Tile(64, 32, 8, 3)),
}
# By compute capability. Any other from 8.0 on has at least Ada's shared memory.
FAMILIES = {(7, 5): "turing", (8, 0): "ampere", (9, 0): "hopper", (10, 0): "blackwell", (10, 3): "blackwell"}


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int] | None  # None under ROCm.
    sms: int

    @property
    def family(self) -> str:
        return FAMILIES.get(self.capability, "ada") if self.capability else "rocm"

    def refusal(self, dtype: torch.dtype, dim: int, v_dim: int) -> str | None:
        if self.capability and self.capability < (7, 5):
            return f"q is on a {self.name}; it needs a Turing GPU or a newer one"
        if self.family == "turing" and (dtype != torch.float16 or not {dim, v_dim} <= {64, 128}):
            found = f"q has type {dtype}, and q and v have head dims {dim} and {v_dim}"
            return f"{found}; on a {self.name} it needs torch.float16, and 64 or 128"
        if dtype not in (torch.bfloat16, torch.float16):
            return f"q has type {dtype}; it needs torch.bfloat16 or torch.float16"
        largest = max(TILES[self.family])
        if dim % 8 or v_dim % 8 or dim > largest or v_dim > min(largest, MAX_WIDTH):
            limits = f"{largest} and {min(largest, MAX_WIDTH)}"
            return f"q and v have head dims {dim} and {v_dim}; on a {self.name} it needs multiples of 8 up to {limits}"
        return None

    def tiles(self, dim: int, v_dim: int) -> Tiles:
        return next(tiles for largest, tiles in TILES[self.family].items() if max(dim, v_dim) <= largest)

    def paged_tile(self, dim: int, v_dim: int, rows: int, *, shared_latent: bool) -> Tile:
        """For requests with that many rows in the mean: their queries times the heads of a key head."""
        tile = self.tiles(dim, v_dim).forward._replace(tma=False)
        decoding = next(tiles for largest, tiles in DECODING_TILES.items() if max(dim, v_dim) <= largest)
        if tile.depth == 1:  # These GPUs have no room for two steps.
            return tile._replace(outer=FEWEST_ROWS) if rows <= FEWEST_ROWS else tile
        tile = next((x for x in decoding if rows <= x.outer), tile)
        return tile._replace(inner=2 * tile.inner) if shared_latent and dim > 256 else tile  # It has V's room too.

    def indexer_tile(self, dim: int) -> Tile:
        return next(tile for largest, tile in INDEXER_TILES[self.family].items() if dim <= largest)

    def picked_tiles(self, dim: int) -> tuple[Tile, Tile]:
        by_dim = _LARGE_PICKED_TILES if self.family in ("ampere", "hopper") else _SMALL_PICKED_TILES
        return next(tiles for largest, tiles in by_dim.items() if dim <= largest)

    def gather_tiles(self, dim: int, v_dim: int) -> tuple[Tile, Tile]:
        by_dim = _LARGE_GATHER_TILES if self.family in ("ampere", "hopper") else _SMALL_GATHER_TILES
        return next(tiles for largest, tiles in by_dim.items() if max(dim, v_dim) <= largest)

    def inverted_tiles(self, dim: int, v_dim: int, block: int) -> tuple[Tile, Tile] | None:
        """For key blocks of that size; or None if the kernels do not serve these dims."""
        if self.family == "turing" or min(dim, v_dim) <= 16:  # They store 32 columns at a time.
            return None
        table = _HOPPER_INVERTED_TILES if self.family == "hopper" else _INVERTED_TILES
        fitting = min((largest for largest, _ in table if max(dim, v_dim) <= largest), default=None)
        by_keys = {keys: tiles for (largest, keys), tiles in table.items() if largest == fitting}
        return by_keys[min((keys for keys in by_keys if block <= keys), default=max(by_keys))] if by_keys else None


@functools.cache
def gpu(device: torch.device) -> Gpu:
    found = torch.cuda.get_device_properties(device)
    return Gpu(found.name, None if torch.version.hip else (found.major, found.minor), found.multi_processor_count)
