# mypy: disable-error-code="import-untyped, untyped-decorator"
"""What the two passes by key tile share. inversion.py defines visits, places and chunks.

A program keeps a tile of K and V, and each step gathers the next rows of Q that visit it. A visit has a row for each of
the HEADS that share its list and key head, and a key head has LISTS lists for each token.

Each visit writes its partial result, in q's type, to its own place in the scratch; inverted_sums.py then combines a
list's. The programs divide a chunk's sorted visits into equal *spans*. So a tile that every token picks is shared by
many programs, and a program with rare tiles takes several in turn.
"""

import triton
import triton.language as tl

from magi.kernels.triton.inversion import BIT_ROW, NO_VISIT, ORIGIN, TAG, VISIT_WORDS
from magi.kernels.triton.lookup import FULL, bit_word, has_bit
from magi.kernels.triton.steps import View

COUNTS = [*ORIGIN, "chunk", "first_place", "tiles"]
# The tags that a program reads at a time, to find where a tile's visits stop.
_WINDOW = tl.constexpr(512)
# Partial results have a multiple of this many columns: see `swizzled`.
SWIZZLE = tl.constexpr(32)


@triton.jit
def own_span(bounds: tl.tensor, chunk: tl.tensor) -> tl.tuple:
    """Where this program's visits start and stop."""
    low, high = tl.load(bounds + chunk), tl.load(bounds + chunk + 1)
    size = tl.cdiv(high - low, tl.num_programs(0))
    start = low + tl.program_id(0) * size
    return start, tl.minimum(start + size, high)


@triton.jit
def next_tile(visits: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tl.tuple:
    """Half the tag at `start`; and where, before `stop`, its tile's visits begin to need bitmasks, and end."""
    last_tag = tl.load(visits + start * VISIT_WORDS + TAG) | 1
    masked, end, found = start, start, tl.full((), _WINDOW, tl.int32)
    while found == _WINDOW:
        window = end + tl.arange(0, _WINDOW)
        tags = tl.load(visits + window * VISIT_WORDS + TAG, window < stop, NO_VISIT)
        # Both counts go through one reduction, in the two halves of a word.
        counts = tl.sum(tl.where(tags < last_tag, 0x10001, tl.where(tags == last_tag, 1, 0)))
        found = counts & 0xFFFF
        masked, end = masked + (counts >> 16), end + found
    return last_tag >> 1, masked, end


@triton.jit
def keys_of(k_edges: tl.tensor, half_tag: tl.tensor, k_heads: tl.tensor, tiles: tl.tensor) -> tl.tuple:
    """A tile's key head, its first row of k, and its width."""
    first = tl.load(k_edges + half_tag % tiles)
    return half_tag // tiles % k_heads, first, tl.load(k_edges + half_tag % tiles + 1) - first


@triton.jit
def visit_word(words: tl.tensor, step: tl.tensor, valid: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """One word of the visit of each of a step's rows. `words` points to that word of the tile's first visit."""
    INNER: tl.constexpr = valid.shape[0]
    visits = (_rows_from_a_visit(step, INNER, HEADS) // HEADS).to(tl.int32)
    return tl.load(words + step * (INNER // HEADS * VISIT_WORDS) + visits * VISIT_WORDS, valid, 0)


@triton.jit
def bit_rows_of(visits: tl.tensor, step: tl.tensor, valid: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """Of a step's rows. Those without a visit are FULL, and so read no bitmask."""
    return tl.where(valid, visit_word(visits + BIT_ROW, step, valid, HEADS), FULL)


@triton.jit
def _rows_from_a_visit(step: tl.tensor, INNER: tl.constexpr, HEADS: tl.constexpr) -> tl.tensor:
    """A step's rows, counted from visit `step * (INNER // HEADS)`. If HEADS divides INNER, they are constants."""
    return (tl.arange(0, INNER) + step * (INNER % HEADS)).to(tl.uint32)


@triton.jit
def queries_of(
    lists: tl.tensor,
    step: tl.tensor,
    first_token: tl.tensor,
    k_head: tl.tensor,
    HEADS: tl.constexpr,
    LISTS: tl.constexpr,
) -> tl.tuple:
    """The token and head of each of a step's rows. `first_token` is what list 0 would have in this key head."""
    own, head = lists.to(tl.uint32), _rows_from_a_visit(step, lists.shape[0], HEADS) % HEADS
    head = (own % LISTS * HEADS + head).to(tl.int32)
    return first_token.to(tl.uint32) + own // LISTS, k_head * (HEADS * LISTS) + head


@triton.jit
def parts_of(places: tl.tensor, step: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """The row of the scratch for each of a step's rows."""
    return places.to(tl.uint32) * HEADS + _rows_from_a_visit(step, places.shape[0], HEADS) % HEADS


@triton.jit
def gather(x: View, tokens: tl.tensor, heads: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """As `read`, but for unsigned tokens, with which a row's address takes one multiplication."""
    row, head, columns = (x.rows >> 10) * 8, (x.heads >> 4).to(tl.int64) * 8, tl.arange(0, x.width)[None, :]
    if row.dtype == tl.int32:
        row = row.to(tl.uint32)
    pointers = x.data + (heads * head + tokens.to(tl.int64) * row.to(tl.int64))[:, None] + columns
    return tl.load(pointers, valid[:, None] & (columns < x.dim), 0.0)


@triton.jit
def hide(
    scores: tl.tensor, bitmasks: tl.tensor, bit_rows: tl.tensor, width: tl.tensor, BY_KEY: tl.constexpr
) -> tl.tensor:
    """With -inf at hidden pairs and past the tile's width. Key `8 * n + 2 * lane + i` has its bit in word `lane`."""
    ROWS: tl.constexpr = bit_rows.shape[0]
    KEYS: tl.constexpr = scores.shape[1 - BY_KEY]
    lanes = tl.arange(0, 4)[:, None]
    inside = width // 8 * 2 + tl.minimum(tl.maximum(width % 8 - 2 * lanes, 0), 2)
    inside = ((1 << inside.to(tl.int64)) - 1).to(tl.int32)
    if BY_KEY:
        words = bit_word(bitmasks, bit_rows[None, :], lanes) & inside
        words = words[None, :, None, :].broadcast_to(KEYS // 8, 4, 2, ROWS).reshape(KEYS, ROWS)
        columns = tl.arange(0, KEYS)[:, None]
    else:  # In this order, each thread loads the words that it needs.
        words = bit_word(bitmasks, rows_as_held(bit_rows, 1)[None, :], lanes) & inside
        words = words.reshape(4, 2, ROWS // 16, 8).permute(2, 1, 3, 0).reshape(ROWS, 4)
        words = words[:, None, :, None].broadcast_to(ROWS, KEYS // 8, 4, 2).reshape(ROWS, KEYS)
        columns = tl.arange(0, KEYS)[None, :]
    return tl.where(has_bit(words, columns), scores, -float("inf"))


@triton.jit
def swizzled(x: tl.tensor) -> tl.tensor:
    """With column `8 * a + 2 * b + i` of every 32 at `8 * b + 2 * a + i`. Doing it twice undoes it.

    A thread's part of a product is then runs of 8 columns, which it can store without going through shared memory.
    """
    return x.reshape(x.shape[0], x.shape[1] // 32, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(x.shape)


@triton.jit
def _as_held(x: tl.tensor, SIDES: tl.constexpr) -> tl.tensor:
    """[rows, SIDES, n] as [rows * SIDES, n], in the order in which warps hold a product's rows.

    That is each warp's upper 8, and then each one's lower 8. SIDES warps share a row, and each has n of its columns.
    """
    ROWS: tl.constexpr = x.shape[0]
    return x.reshape(ROWS // 16, 2, 8, SIDES, x.shape[2]).permute(1, 3, 0, 2, 4).reshape(ROWS * SIDES, x.shape[2])


@triton.jit
def rows_as_held(rows: tl.tensor, SIDES: tl.constexpr) -> tl.tensor:
    """As `_as_held`, for one number a row."""
    ROWS: tl.constexpr = rows.shape[0]
    return _as_held(rows[:, None, None].broadcast_to(ROWS, SIDES, 1), SIDES).reshape(ROWS * SIDES)


@triton.jit
def write_parts(parts: View, rows: tl.tensor, valid: tl.tensor, values: tl.tensor, SIDES: tl.constexpr) -> None:
    """Writes a product, swizzled. The shape of the store makes Triton choose the layout that `values` have."""
    ROWS: tl.constexpr = values.shape[0]
    GROUPS: tl.constexpr = values.shape[1] // SIDES // 32
    values = swizzled(values.to(parts.data.dtype.element_ty)).reshape(ROWS, SIDES, GROUPS * 32)
    values = _as_held(values, SIDES).reshape(ROWS * SIDES, GROUPS, 32)
    side = tl.arange(0, ROWS * SIDES) // (ROWS // 2) % SIDES
    columns = (side[:, None, None] * GROUPS + tl.arange(0, GROUPS)[None, :, None]) * 32
    rows, valid = rows_as_held(rows, SIDES)[:, None, None], rows_as_held(valid, SIDES)[:, None, None]
    pointers = parts.data + (columns + tl.arange(0, 32)[None, None, :]) + rows.to(tl.int64) * parts.dim
    tl.store(pointers, values, valid & (columns < parts.dim), eviction_policy="evict_first")
