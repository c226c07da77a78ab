# mypy: disable-error-code="import-untyped, untyped-decorator"
"""Attention by key tile, for blocks that each token has picked. inversion.py defines visits, places and chunks.

A program keeps a tile of K and V, and each step gathers the next rows of Q that visit it. A visit has a row for each of
the HEADS that share its list and key head, and a key head has LISTS lists for each token.

    forward     P = exp2(S * scale - row_max)        partial O = P V / row_sum
    backward    dV += P^T dO        dK += dS^T Q * scale        partial dQ = dS K

Each visit writes its partial result, in q's type, to its own place in the scratch; inverted_sums.py then combines a
list's. The programs divide a chunk's sorted visits into equal *spans*. So a tile that every token picks is shared by
many programs, and a program with rare tiles takes several in turn.
"""

import triton
import triton.language as tl

from magi.kernels.triton.inversion import BIT_ROW, LIST, NO_VISIT, ORIGIN, PLACE, TAG, VISIT_WORDS
from magi.kernels.triton.lookup import MaskLookup, bit_word, has_bit
from magi.kernels.triton.scores import ScoreOptions, adjust, checked_sum, finite, kept, locate
from magi.kernels.triton.steps import View, add, read, write

_COUNTS = [*ORIGIN, "chunk", "first_place", "tiles"]
# The tags that a program reads at a time, to find where a tile's visits stop.
_WINDOW = tl.constexpr(512)
# Forward's partial results have a multiple of this many columns: see `swizzled`.
SWIZZLE = tl.constexpr(32)


@triton.jit
def _span(bounds: tl.tensor, chunk: tl.tensor) -> tl.tuple:
    """Where this program's visits start and stop."""
    low, high = tl.load(bounds + chunk), tl.load(bounds + chunk + 1)
    size = tl.cdiv(high - low, tl.num_programs(0))
    start = low + tl.program_id(0) * size
    return start, tl.minimum(start + size, high)


@triton.jit
def _next_tile(visits: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tl.tuple:
    """Half the tag at `start`; and where, before `stop`, its tile's visits begin to need bitmasks, and end.

    It also brings these visits into L1, where the steps then find them.
    """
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
def _steps(
    start: tl.tensor, masked: tl.tensor, end: tl.tensor, short: tl.tensor, INNER: tl.constexpr, HEADS: tl.constexpr
) -> tl.tuple:
    """A tile's steps, and how many of the first need no mask."""
    steps = tl.cdiv((end - start) * HEADS, INNER)
    return steps, tl.where(short, 0, tl.where(masked < end, (masked - start) * HEADS // INNER, steps))


@triton.jit
def _by_row(words: tl.tensor, start: tl.tensor, end: tl.tensor, rows: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """One word of the visit of each of a tile's `rows`, or -1 past its `end`."""
    visit = (rows.to(tl.uint32) // HEADS).to(tl.int32)
    return tl.load(words + start * VISIT_WORDS + visit * VISIT_WORDS, visit < end - start, -1)


@triton.jit
def _queries_of(lists: tl.tensor, rows: tl.tensor, HEADS: tl.constexpr, LISTS: tl.constexpr) -> tl.tuple:
    """Whether each row has a visit; and its token and head, which count from those of its key head's list 0."""
    own = lists.to(tl.uint32)
    return lists >= 0, (own // LISTS).to(tl.int32), (own % LISTS * HEADS + rows.to(tl.uint32) % HEADS).to(tl.int32)


@triton.jit
def _hide(
    scores: tl.tensor, bitmasks: tl.tensor, bit_rows: tl.tensor, width: tl.tensor, BY_KEY: tl.constexpr
) -> tl.tensor:
    """With -inf at hidden pairs and past the tile's width. Key `8 * n + 2 * lane + i` has its bit in word `lane`."""
    ROWS: tl.constexpr = bit_rows.shape[0]
    KEYS: tl.constexpr = scores.shape[1 - BY_KEY]
    lanes = tl.arange(0, 4)
    inside = width // 8 * 2 + tl.minimum(tl.maximum(width % 8 - 2 * lanes, 0), 2)
    inside = ((1 << inside.to(tl.int64)) - 1).to(tl.int32)
    if BY_KEY:
        words = bit_word(bitmasks, bit_rows[None, :], lanes[:, None]) & inside[:, None]
        words = words[None, :, None, :].broadcast_to(KEYS // 8, 4, 2, ROWS).reshape(KEYS, ROWS)
        columns = tl.arange(0, KEYS)[:, None]
    else:
        words = bit_word(bitmasks, bit_rows[:, None], lanes[None, :]) & inside[None, :]
        words = words[:, None, :, None].broadcast_to(ROWS, KEYS // 8, 4, 2).reshape(ROWS, KEYS)
        columns = tl.arange(0, KEYS)[None, :]
    return tl.where(has_bit(words, columns), scores, -float("inf"))


@triton.jit
def _for_all_keys(pointers: tl.tensor, valid: tl.tensor, other: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """A number for each query, as [keys, queries].

    Triton repeats a load that has fewer entries than the program has threads, in each thread that needs them: 16 here,
    each with an address to compute. With a few copies it is large enough to go through shared memory instead.
    """
    ROWS: tl.constexpr = pointers.shape[0]
    COPIES: tl.constexpr = 256 // ROWS
    copies = tl.load(pointers[None, :].broadcast_to(COPIES, ROWS), valid[None, :], other)
    return copies[None, :, :].broadcast_to(KEYS // COPIES, COPIES, ROWS).reshape(KEYS, ROWS)


@triton.jit
def swizzled(x: tl.tensor) -> tl.tensor:
    """With column `8 * a + 2 * b + i` of every 32 at `8 * b + 2 * a + i`. Doing it twice undoes it.

    A thread's part of a product is then runs of 8 columns, which it can store without going through shared memory.
    """
    return x.reshape(x.shape[0], x.shape[1] // 32, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(x.shape)


@triton.jit
def _as_held(x: tl.tensor) -> tl.tensor:
    """A step's rows in the order in which its warps hold them: each one's upper 8, and then each one's lower 8."""
    return x.reshape(x.shape[0] // 16, 2, 8).permute(1, 0, 2).reshape(x.shape)


@triton.jit
def _write_swizzled(parts: View, rows: tl.tensor, values: tl.tensor) -> None:
    """Negative `rows` are left out. The shape of the store makes Triton choose the layout that `values` have."""
    ROWS: tl.constexpr = values.shape[0]
    GROUPS: tl.constexpr = values.shape[1] // 32
    values = swizzled(values.to(parts.data.dtype.element_ty)).reshape(ROWS // 16, 2, 8, GROUPS, 32)
    values = values.permute(1, 0, 2, 3, 4).reshape(ROWS, GROUPS, 32)
    rows, columns = _as_held(rows)[:, None, None], tl.arange(0, GROUPS)[None, :, None] * 32
    pointers = parts.data + rows * parts.dim + columns + tl.arange(0, 32)[None, None, :]
    tl.store(pointers, values, (rows >= 0) & (columns < parts.dim), eviction_policy="evict_first")


@triton.jit(do_not_specialize=_COUNTS)
def attend_inverted(
    q: View,
    k: View,
    v: View,
    parts: View,
    part_lse: tl.tensor,
    part_max: tl.tensor,
    scoring: ScoreOptions,
    mask: MaskLookup,
    visits: tl.tensor,
    bounds: tl.tensor,
    k_head_0: tl.tensor,
    token_0: tl.tensor,
    k_heads: tl.tensor,
    tokens: tl.tensor,
    chunk: tl.tensor,
    first_place: tl.tensor,
    tiles: tl.tensor,
    HEADS: tl.constexpr,
    LISTS: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    """Writes row `(place - first_place) * HEADS + head` of `parts`, `part_lse` and, unless it is None, `part_max`.

    Those two are in powers of two. Scores are [queries, keys].
    """
    start, stop = _span(bounds, chunk)
    columns = tl.arange(0, OUTER)
    while start < stop:
        half_tag, masked, end = _next_tile(visits, start, stop)
        k_head, first_key, width = keys_of(mask.k_edges, half_tag, k_heads, tiles)
        keys = read(k, first_key, columns, k_head, columns < width)
        values = read(v, first_key, columns, k_head, columns < width)
        key_positions = locate(scoring.outer_positions, first_key, width, OUTER)
        first_token = token_0 - (k_head - k_head_0) * tokens
        steps, plain_steps = _steps(start, masked, end, width < OUTER, INNER, HEADS)

        # Lists are looked up a step before their rows are requested, so that no load of those waits for another.
        next_lists = _by_row(visits + LIST, start, end, tl.arange(0, INNER), HEADS)
        for step in range(steps):
            in_tile = step * INNER + tl.arange(0, INNER)
            valid, rows, heads = _queries_of(next_lists, in_tile, HEADS, LISTS)
            next_lists = _by_row(visits + LIST, start, end, in_tile + INNER, HEADS)
            heads += k_head * (HEADS * LISTS)
            positions = rows
            if scoring.inner_positions is not None:
                positions = tl.load(scoring.inner_positions + first_token + rows, valid, 0)
            products = tl.dot(read(q, first_token, rows, heads, valid), tl.trans(keys))
            scores = adjust(scoring, products, heads[:, None], positions, key_positions)[0]
            if step >= plain_steps:
                scores = _hide(scores, mask.bitmasks, _by_row(visits + BIT_ROW, start, end, in_tile, HEADS), width, 0)

            row_max = tl.max(scores, 1) * scoring.unit
            p = tl.exp2(scores * scoring.unit - finite(row_max)[:, None])
            row_sum = checked_sum(row_max, tl.sum(p, 1))
            row_sum = tl.where(row_sum == 0, 1.0, row_sum)
            if scoring.seeds is not None:
                p = tl.where(kept(scoring, heads[:, None], positions, key_positions, 0), p, 0.0)
            total = tl.dot(p.to(values.dtype), values) * (1 / row_sum)[:, None]

            part = (_by_row(visits + PLACE, start, end, in_tile, HEADS) - first_place) * HEADS + in_tile % HEADS
            _write_swizzled(parts, part, total)
            tl.store(part_lse + part, row_max + tl.log2(row_sum), part >= 0)
            if part_max is not None:
                tl.store(part_max + part, row_max, part >= 0)
        start = end


@triton.jit(do_not_specialize=_COUNTS)
def inverted_gradients(
    q: View,
    dout: View,
    k: View,
    v: View,
    parts: View,
    dk: View,
    dv: View,
    dk_shares: View,
    dv_shares: View,
    shared_tiles: tl.tensor,
    statistics: tl.tensor,
    scoring: ScoreOptions,
    mask: MaskLookup,
    visits: tl.tensor,
    bounds: tl.tensor,
    k_head_0: tl.tensor,
    token_0: tl.tensor,
    k_heads: tl.tensor,
    tokens: tl.tensor,
    chunk: tl.tensor,
    first_place: tl.tensor,
    tiles: tl.tensor,
    HEADS: tl.constexpr,
    LISTS: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    """Writes the partial dQ to `parts`, as forward does. `statistics` is [tokens, heads, lse and D].

    Scores are [keys, queries]. Only the program with a tile's first visit adds to the fp32 dk and dv. One that begins
    within a tile writes its *share* of that tile instead, and half the tag to `shared_tiles`. Others write -1 there.
    """
    start, stop = _span(bounds, chunk)
    columns, zero, program = tl.arange(0, OUTER), tl.zeros((), tl.int32), tl.program_id(0)
    # Rows without a visit read zeros, and so add nothing, unless a negative slope makes their P overflow.
    NO_LSE: tl.constexpr = 0.0 if scoring.slopes is None else float("inf")
    before = tl.load(visits + (start - 1) * VISIT_WORDS + TAG, (start > 0) & (start < stop), NO_VISIT) >> 1
    begins_within = before == tl.load(visits + start * VISIT_WORDS + TAG, start < stop, -1) >> 1
    tl.store(shared_tiles + program, tl.where(begins_within, before, -1))
    while start < stop:
        half_tag, masked, end = _next_tile(visits, start, stop)
        k_head, first_key, width = keys_of(mask.k_edges, half_tag, k_heads, tiles)
        keys = read(k, first_key, columns, k_head, columns < width)
        values = read(v, first_key, columns, k_head, columns < width)
        key_positions = locate(scoring.outer_positions, first_key, width, OUTER)
        first_token = token_0 - (k_head - k_head_0) * tokens
        steps, plain_steps = _steps(start, masked, end, width < OUTER, INNER, HEADS)

        dk_sum, dv_sum = tl.zeros((OUTER, k.width), tl.float32), tl.zeros((OUTER, v.width), tl.float32)
        # Lists are looked up a step before their rows are requested, so that no load of those waits for another.
        next_lists = _by_row(visits + LIST, start, end, tl.arange(0, INNER), HEADS)
        for step in range(steps):
            in_tile = step * INNER + tl.arange(0, INNER)
            valid, rows, heads = _queries_of(next_lists, in_tile, HEADS, LISTS)
            next_lists = _by_row(visits + LIST, start, end, in_tile + INNER, HEADS)
            heads += k_head * (HEADS * LISTS)
            positions = rows
            if scoring.inner_positions is not None:
                positions = tl.load(scoring.inner_positions + first_token + rows, valid, 0)
            queries, douts = read(q, first_token, rows, heads, valid), read(dout, first_token, rows, heads, valid)
            own = statistics + ((first_token + rows).to(tl.int64) * (k_heads * HEADS * LISTS) + heads) * 2

            products = tl.dot(keys, tl.trans(queries))
            scores, derivative = adjust(scoring, products, heads[None, :], key_positions, positions)
            if step >= plain_steps:
                scores = _hide(scores, mask.bitmasks, _by_row(visits + BIT_ROW, start, end, in_tile, HEADS), width, 1)
            p = tl.exp2(scores * scoring.unit - _for_all_keys(own, valid, NO_LSE, OUTER))
            dp, used = tl.dot(values, tl.trans(douts)), p
            if scoring.seeds is not None:
                stays = kept(scoring, heads[None, :], key_positions, positions, 1)
                used, dp = tl.where(stays, p, 0.0), tl.where(stays, dp * scoring.gain, 0.0)
            dv_sum = tl.dot(used.to(douts.dtype), douts, dv_sum)
            ds = (p * (dp - _for_all_keys(own + 1, valid, 0.0, OUTER)) * derivative).to(queries.dtype)
            dk_sum = tl.dot(ds, queries, dk_sum)
            dq = tl.trans(tl.dot(tl.trans(keys), ds).to(ds.dtype))
            part = (_by_row(visits + PLACE, start, end, in_tile, HEADS) - first_place) * HEADS + in_tile % HEADS
            write(parts, zero, part, zero, part >= 0, dq)

        dk_sum, dv_sum = dk_sum * scoring.scale, dv_sum * scoring.gain
        if half_tag == before:
            write(dk_shares, program * OUTER, columns, zero, columns < width, dk_sum)
            write(dv_shares, program * OUTER, columns, zero, columns < width, dv_sum)
        else:  # Nothing else adds to these rows in this launch. An atomic only saves waiting for their old values.
            add(dk, first_key, columns, k_head, columns < width, dk_sum)
            add(dv, first_key, columns, k_head, columns < width, dv_sum)
        start = end
