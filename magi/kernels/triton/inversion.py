# mypy: disable-error-code="import-untyped, untyped-decorator"
"""Inverts picks by token on the GPU: from each list's key blocks to each key tile's lists.

A *visit* is one list with one key tile of a block that it names, if the mask shows its token any key there. A list's
visits fill its first *columns*, and `list * columns + column` is a visit's *place*.

Lists are numbered by key head, then by token, then among those of the key head. Neighbouring ones make a *chunk*, whose
partial results fit the scratch. Several chunks are inverted at once: a kernel gives each visit a *tag*,

    ((chunk * key heads + key head) * key tiles + key tile) * 2 + whether it needs a bitmask

and a stable sort by tag brings a tile's visits together, with the same order on every run.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from magi.kernels.schedule.visits import BlockTiles
from magi.kernels.triton import tuning
from magi.kernels.triton.lookup import MaskLookup, bit_word, find_bit_rows

# The tag of a column without a visit, which sorts last.
NO_VISIT = tl.constexpr(2**31 - 1)
# The words of a visit. lookup.py defines bit rows.
TAG, LIST, PLACE, BIT_ROW, VISIT_WORDS = map(tl.constexpr, range(5))
# The arguments with which a kernel finds the owner of a list.
ORIGIN = ["k_head_0", "token_0", "k_heads", "tokens"]


class Chunk(NamedTuple):
    """Its tensors are int32, and serve all the chunks that are inverted at once. Their lists count from 0."""

    visits: Tensor  # [visits, VISIT_WORDS], sorted by tag.
    bounds: Tensor  # Where each chunk's visits start, and the last one's stop.
    counts: Tensor  # Of each list's visits.
    origin: tuple[int, int]  # The key head and the token of list 0, which is that token's first.
    number: int
    first_list: int
    lists: int


@triton.jit
def owners(lists: tl.tensor, k_head_0: tl.tensor, token_0: tl.tensor, tokens: tl.tensor, each: tl.tensor) -> tl.tuple:
    """The key head and token of these lists, and each one's rank among the `each` that share those."""
    token = token_0 + lists // each
    return k_head_0 + token // tokens, token % tokens, lists % each


@triton.jit(do_not_specialize=[*ORIGIN, "lists", "chunk_lists", "mask_heads", "picks", "columns", "tiles"])
def list_visits(
    indices: tl.tensor,
    mask: MaskLookup,
    block_tiles: tl.tensor,
    first_tiles: tl.tensor,
    tile_counts: tl.tensor,
    tags: tl.tensor,
    bit_rows: tl.tensor,
    counts: tl.tensor,
    k_head_0: tl.tensor,
    token_0: tl.tensor,
    k_heads: tl.tensor,
    tokens: tl.tensor,
    lists: tl.tensor,
    chunk_lists: tl.tensor,
    mask_heads: tl.tensor,
    picks: tl.tensor,
    columns: tl.tensor,
    tiles: tl.tensor,
    THREADS: tl.constexpr,
) -> None:
    """A thread takes one list, whose picks are distinct. It writes its visits' tags over the NO_VISIT in `tags`."""
    own = tl.program_id(0) * THREADS + tl.arange(0, THREADS)
    real = own < lists
    k_head, token, rank = owners(own, k_head_0, token_0, tokens, tl.maximum(mask_heads // k_heads, 1))
    indices += (token.to(tl.int64) * mask_heads + k_head.to(tl.int64) * mask_heads // k_heads + rank) * picks
    first_tag = (own // chunk_lists * k_heads + k_head) * tiles * 2

    count = tl.zeros((THREADS,), tl.int32)
    for pick in range(picks):
        block = tl.load(indices + pick, real, -1)
        first, length = tl.load(first_tiles + block, block >= 0, 0), tl.load(tile_counts + block, block >= 0, 0)
        for part in range(tl.max(length)):
            tile = tl.load(block_tiles + first + part, part < length, 0)
            bit_row, bits = find_bit_rows(mask, token, tile, part < length), tl.zeros((THREADS,), tl.int32)
            for lane in tl.static_range(4):
                bits |= bit_word(mask.bitmasks, bit_row, lane)
            place = own * columns + count
            tl.store(tags + place, first_tag + tile * 2 + (bit_row >= 0), bits != 0)
            tl.store(bit_rows + place, bit_row, bits != 0)
            count += bits != 0
    tl.store(counts + own, count, real)


@triton.jit(do_not_specialize=["count", "columns"])
def collect_visits(
    tags: tl.tensor,
    places: tl.tensor,
    bit_rows: tl.tensor,
    visits: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    VISITS: tl.constexpr,
) -> None:
    """`tags` and `places` are in sorted order, and `bit_rows` by place."""
    own, word = tl.program_id(0) * VISITS + tl.arange(0, VISITS)[:, None], tl.arange(0, VISIT_WORDS)[None, :]
    tag, place = tl.load(tags + own, own < count, NO_VISIT), tl.load(places + own, own < count, 0).to(tl.int32)
    bit_row = tl.load(bit_rows + place, tag != NO_VISIT, 0)
    words = tl.where(word == LIST, place // columns, tl.where(word == PLACE, place, bit_row))
    tl.store(visits + own * VISIT_WORDS + word, tl.where(word == TAG, tag, words), own < count)


def batches(
    indices: Tensor, mask: MaskLookup, tiles: BlockTiles, k_heads: int, chunk_lists: int
) -> Iterator[list[Chunk]]:
    """The chunks that are inverted at once. Each has that many lists, which are whole tokens', but for the last.

    `indices` has no repeats. Nothing here waits for the GPU.
    """
    (tokens, mask_heads, picks), columns, each = indices.shape, tiles.columns, tuning.INVERTED_LISTS
    total, chunk_tags = tokens * max(mask_heads, k_heads), 2 * k_heads * max(tiles.total, 1)
    at_once = min(tuning.LISTED_COLUMNS // (chunk_lists * columns), (NO_VISIT.value - 1) // chunk_tags)
    step = chunk_lists * max(at_once, 1)

    def invert(origin: tuple[int, int], lists: int) -> tuple[Tensor, Tensor, Tensor]:
        tags = indices.new_full((lists * columns,), NO_VISIT.value)
        bit_rows, counts = torch.empty_like(tags), indices.new_empty(lists)
        sizes = *origin, k_heads, tokens, lists, chunk_lists, mask_heads, picks, columns, tiles.total
        list_visits[-(-lists // each),](indices, mask, *tiles.lists, tags, bit_rows, counts, *sizes, each)
        (tags, places), visits = tags.sort(stable=True), tags.new_empty(len(tags), VISIT_WORDS.value)
        collect_visits[-(-len(tags) // each),](tags, places, bit_rows, visits, len(tags), columns, each)
        last_tag = -(-lists // chunk_lists) * chunk_tags
        first_tags = torch.arange(0, last_tag + 1, chunk_tags, dtype=torch.int32, device=tags.device)
        return visits, torch.searchsorted(tags, first_tags, out_int32=True), counts

    for first in range(0, total, step):
        lists, origin = min(step, total - first), divmod(first // max(mask_heads // k_heads, 1), tokens)
        tables = invert(origin, lists)
        starts = enumerate(range(0, lists, chunk_lists))
        yield [Chunk(*tables, origin, number, start, min(chunk_lists, lists - start)) for number, start in starts]
