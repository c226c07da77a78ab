# mypy: disable-error-code="import-untyped, untyped-decorator"
"""Forward by key tile, for blocks that each token has picked. inverted_steps.py describes the walk.

P = exp2(S * scale - row_max)        partial O = P V / row_sum
"""

import triton
import triton.language as tl

from magi.kernels.triton.inversion import LIST, PLACE, VISIT_WORDS
from magi.kernels.triton.inverted_steps import (
    COUNTS,
    bit_rows_of,
    gather,
    hide,
    keys_of,
    next_tile,
    own_span,
    parts_of,
    queries_of,
    rows_as_held,
    visit_word,
    write_parts,
)
from magi.kernels.triton.lookup import MaskLookup
from magi.kernels.triton.scores import ScoreOptions, adjust, checked_sum, finite, kept, locate
from magi.kernels.triton.steps import View, read


@triton.jit
def _write_numbers(numbers: tl.tensor, rows: tl.tensor, valid: tl.tensor, values: tl.tensor) -> None:
    """One for each row. Four threads hold it, and a store of that shape needs no exchange through shared memory."""
    first = tl.arange(0, 4)[:, None] == 0
    pointers = (numbers + rows_as_held(rows, 1))[None, :].broadcast_to(4, rows.shape[0])
    tl.store(pointers, rows_as_held(values, 1)[None, :], first & rows_as_held(valid, 1)[None, :])


@triton.jit(do_not_specialize=COUNTS)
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
    start, stop = own_span(bounds, chunk)
    columns = tl.arange(0, OUTER)
    while start < stop:
        half_tag, masked, end = next_tile(visits, start, stop)
        k_head, first_key, width = keys_of(mask.k_edges, half_tag, k_heads, tiles)
        keys = read(k, first_key, columns, k_head, columns < width)
        values = read(v, first_key, columns, k_head, columns < width)
        key_positions = locate(scoring.outer_positions, first_key, width, OUTER)
        first_token = token_0 - (k_head - k_head_0) * tokens
        own_visits, rows = visits + start * VISIT_WORDS, (end - start) * HEADS

        plain_rows, in_step = tl.where(width < OUTER, 0, (masked - start) * HEADS), tl.arange(0, INNER)
        # Lists are looked up a step before their rows are requested, so that no load of those waits for another.
        next_lists = visit_word(own_visits + LIST, 0, in_step < rows, HEADS)
        for step in range(tl.cdiv(rows, INNER)):
            left = rows - step * INNER
            valid = in_step < left
            own_tokens, heads = queries_of(next_lists, step, first_token, k_head, HEADS, LISTS)
            next_lists = visit_word(own_visits + LIST, step + 1, in_step < left - INNER, HEADS)
            positions = own_tokens
            if scoring.inner_positions is not None:
                positions = tl.load(scoring.inner_positions + own_tokens, valid, 0)
            products = tl.dot(gather(q, own_tokens, heads, valid), tl.trans(keys))
            scores = adjust(scoring, products, heads[:, None], positions, key_positions)[0]
            if tl.minimum(left, INNER) > plain_rows - step * INNER:
                scores = hide(scores, mask.bitmasks, bit_rows_of(own_visits, step, valid, HEADS), width, 0)

            row_max = tl.max(scores, 1) * scoring.unit
            p = tl.exp2(scores * scoring.unit - finite(row_max)[:, None])
            row_sum = checked_sum(row_max, tl.sum(p, 1))
            row_sum = tl.where(row_sum == 0, 1.0, row_sum)
            if scoring.seeds is not None:
                p = tl.where(kept(scoring, heads[:, None], positions, key_positions, 0), p, 0.0)
            total = tl.dot(p.to(values.dtype), values) * (1 / row_sum)[:, None]

            part = parts_of(visit_word(own_visits + PLACE, step, valid, HEADS) - first_place, step, HEADS)
            write_parts(parts, part, valid, total, 1)
            _write_numbers(part_lse, part, valid, row_max + tl.log2(row_sum))
            if part_max is not None:
                _write_numbers(part_max, part, valid, row_max)
        start = end
