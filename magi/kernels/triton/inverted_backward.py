# mypy: disable-error-code="import-untyped, untyped-decorator"
"""Backward by key tile, for blocks that each token has picked. inverted_steps.py describes the walk.

dV += P^T dO        dK += dS^T Q * scale        partial dQ = dS K
"""

import triton
import triton.language as tl

from magi.kernels.triton.inversion import LIST, NO_VISIT, PLACE, TAG, VISIT_WORDS
from magi.kernels.triton.inverted_steps import (
    COUNTS,
    SWIZZLE,
    bit_rows_of,
    gather,
    hide,
    keys_of,
    next_tile,
    own_span,
    parts_of,
    queries_of,
    visit_word,
    write_parts,
)
from magi.kernels.triton.lookup import MaskLookup
from magi.kernels.triton.scores import ScoreOptions, adjust, kept, locate
from magi.kernels.triton.steps import View, add, read, write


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
def _partial_dq(ds: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """`ds` is [keys, queries]. The first form is stored straight from its registers, but wgmma needs 64 rows."""
    return tl.dot(tl.trans(ds), keys) if ds.shape[1] >= 64 else tl.trans(tl.dot(tl.trans(keys), ds))


@triton.jit(do_not_specialize=COUNTS)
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
    WARPS: tl.constexpr,
) -> None:
    """Writes the partial dQ to `parts`, as forward does. `statistics` is [tokens, heads, lse and D].

    Scores are [keys, queries]. Only the program with a tile's first visit adds to the fp32 dk and dv. One that begins
    within a tile writes its *share* of that tile instead, and half the tag to `shared_tiles`. Others write -1 there.
    """
    start, stop = own_span(bounds, chunk)
    columns, zero, program = tl.arange(0, OUTER), tl.zeros((), tl.int32), tl.program_id(0)
    # A warp holds 16 rows of dQ. If there are warps to spare, this many divide the columns of those rows.
    SIDES: tl.constexpr = min(max(WARPS * 16 // INNER, 1), k.width // SWIZZLE)
    # Rows without a visit read zeros, and so add nothing, unless a negative slope makes their P overflow.
    NO_LSE: tl.constexpr = 0.0 if scoring.slopes is None else float("inf")
    before = tl.load(visits + (start - 1) * VISIT_WORDS + TAG, (start > 0) & (start < stop), NO_VISIT) >> 1
    begins_within = before == tl.load(visits + start * VISIT_WORDS + TAG, start < stop, -1) >> 1
    tl.store(shared_tiles + program, tl.where(begins_within, before, -1))
    while start < stop:
        half_tag, masked, end = next_tile(visits, start, stop)
        k_head, first_key, width = keys_of(mask.k_edges, half_tag, k_heads, tiles)
        keys = read(k, first_key, columns, k_head, columns < width)
        values = read(v, first_key, columns, k_head, columns < width)
        key_positions = locate(scoring.outer_positions, first_key, width, OUTER)
        first_token = token_0 - (k_head - k_head_0) * tokens
        own_visits, rows = visits + start * VISIT_WORDS, (end - start) * HEADS
        plain_rows = tl.where(width < OUTER, 0, (masked - start) * HEADS)

        dk_sum, dv_sum = tl.zeros((OUTER, k.width), tl.float32), tl.zeros((OUTER, v.width), tl.float32)
        # Lists are looked up a step before their rows are requested, so that no load of those waits for another.
        next_lists = visit_word(own_visits + LIST, 0, tl.arange(0, INNER) < rows, HEADS)
        for step in range(tl.cdiv(rows, INNER)):
            valid = tl.arange(0, INNER) < rows - step * INNER
            own_tokens, heads = queries_of(next_lists, step, first_token, k_head, HEADS, LISTS)
            next_valid = tl.arange(0, INNER) < rows - (step + 1) * INNER
            next_lists = visit_word(own_visits + LIST, step + 1, next_valid, HEADS)
            positions = own_tokens
            if scoring.inner_positions is not None:
                positions = tl.load(scoring.inner_positions + own_tokens, valid, 0)
            queries, douts = gather(q, own_tokens, heads, valid), gather(dout, own_tokens, heads, valid)
            own = statistics + heads * 2 + own_tokens.to(tl.int64) * (k_heads * HEADS * LISTS * 2).to(tl.uint32)

            products = tl.dot(keys, tl.trans(queries))
            scores, derivative = adjust(scoring, products, heads[None, :], key_positions, positions)
            if tl.minimum((step + 1) * INNER, rows) > plain_rows:
                scores = hide(scores, mask.bitmasks, bit_rows_of(own_visits, step, valid, HEADS), width, 1)
            p = tl.exp2(scores * scoring.unit - _for_all_keys(own, valid, NO_LSE, OUTER))
            dp, used = tl.dot(values, tl.trans(douts)), p
            if scoring.seeds is not None:
                stays = kept(scoring, heads[None, :], key_positions, positions, 1)
                used, dp = tl.where(stays, p, 0.0), tl.where(stays, dp * scoring.gain, 0.0)
            dv_sum = tl.dot(used.to(douts.dtype), douts, dv_sum)
            ds = (p * (dp - _for_all_keys(own + 1, valid, 0.0, OUTER)) * derivative).to(queries.dtype)
            dk_sum = tl.dot(ds, queries, dk_sum)
            dq = _partial_dq(ds, keys)
            part = parts_of(visit_word(own_visits + PLACE, step, valid, HEADS) - first_place, step, HEADS)
            write_parts(parts, part, valid, dq, SIDES)

        dk_sum, dv_sum = dk_sum * scoring.scale, dv_sum * scoring.gain
        if half_tag == before:
            write(dk_shares, program * OUTER, columns, zero, columns < width, dk_sum)
            write(dv_shares, program * OUTER, columns, zero, columns < width, dv_sum)
        else:  # Nothing else adds to these rows in this launch. An atomic only saves waiting for their old values.
            add(dk, first_key, columns, k_head, columns < width, dk_sum)
            add(dv, first_key, columns, k_head, columns < width, dv_sum)
        start = end
