# mypy: disable-error-code="import-untyped, untyped-decorator"
"""The forward pass. A program keeps a tile of queries, and each step takes a tile of keys.

S = Q K^T        P = exp2(S * scale - row_max)        O = O * rescale + P V        out = O / row_sum
"""

import triton
import triton.language as tl

from magi.kernels.triton.masking import apply_mask
from magi.kernels.triton.scores import LOG2_E, ScoreOptions, adjust, checked_sum, finite, kept, locate
from magi.kernels.triton.steps import Tables, View, advance, read, read_step, read_step_tail, work_tile, write


@triton.jit(
    do_not_specialize=["tokens", "heads", "group", "pack", "in_fp32", "capacity", "sharing", "section", "splits"]
)
def attend(
    k_descriptor: tl.tensor_descriptor,
    v_descriptor: tl.tensor_descriptor,
    q: View,
    k: View,
    v: View,
    out: View,
    partials: View,
    lse: tl.tensor,
    max_and_sum: tl.tensor,
    max_logits: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    pack: tl.tensor,
    in_fp32: tl.tensor,
    scoring: ScoreOptions,
    tables: Tables,
    capacity: tl.tensor,
    sharing: tl.tensor,
    section: tl.tensor,
    splits: tl.tensor,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    """Writes `out` and `lse`; or, if `in_fp32`, updates this split's `partials` and `max_and_sum`, for `combine`.

    PackGQA: each token fills `pack` rows of the tile, with as many neighbouring heads.
    """
    head, split, first, count, steps, cursor = work_tile(tables, capacity, sharing, section, splits)
    if (count == 0) | ((steps == 0) & (in_fp32 != 0)):
        return
    head *= pack
    k_head = head // group
    rows, row_heads = tl.arange(0, OUTER) // pack, head + tl.arange(0, OUTER) % pack
    valid = rows < count
    queries = read(q, first, rows, row_heads, valid)
    if q.tail:
        query_tails = read(q, first, rows, row_heads, valid, True)
    outer = locate(scoring.outer_positions, first, count, OUTER)

    total = tl.zeros((OUTER, v.width), tl.float32)
    row_max = tl.full((OUTER,), -float("inf"), tl.float32)
    row_sum = tl.zeros((OUTER,), tl.float32)
    first_kept = first + split * tokens
    if in_fp32:
        total = read(partials, first_kept, rows, row_heads, valid)
        row_max, row_sum = read_max_and_sum(max_and_sum, (first_kept + rows).to(tl.int64) * heads + row_heads, valid)

    for _ in range(steps):
        inner = locate(scoring.inner_positions, cursor.start, cursor.width, INNER)
        keys = read_step(k, k_descriptor, cursor, k_head, INNER)
        values = keys if v.in_k else read_step(v, v_descriptor, cursor, k_head, INNER)
        products = tl.dot(queries, tl.trans(keys))
        if q.tail:
            products = tl.dot(query_tails, tl.trans(read_step_tail(k, cursor, k_head, INNER)), products)
        scores = adjust(scoring, products, head, outer, inner)[0]
        scores = apply_mask(scores, tables.bitmasks, cursor, rows)

        p, rescale, row_max, row_sum = softmax_step(scores, scoring.unit, row_max, row_sum)
        if scoring.seeds is not None:
            p = tl.where(kept(scoring, head, outer, inner, 0), p, 0.0)
        total = tl.dot(p.to(values.dtype), values, total * rescale[:, None])
        cursor = advance(tables, cursor, True)

    row_sum = checked_sum(row_max, row_sum)
    if max_logits is not None:
        for own in range(head, head + pack):
            peak = tl.max(tl.where(valid & (row_heads == own), row_max, -float("inf")))
            tl.atomic_max(max_logits + own, peak / LOG2_E, sem="relaxed")
    places = (first_kept + rows).to(tl.int64) * heads + row_heads
    if in_fp32:
        write(partials, first_kept, rows, row_heads, valid, total)
        tl.store(max_and_sum + 2 * places, row_max, mask=valid)
        tl.store(max_and_sum + 2 * places + 1, row_sum, mask=valid)
    else:
        total, log = normalized(total, row_max, row_sum, scoring.gain)
        write(out, first, rows, row_heads, valid, total)
        tl.store(lse + places, log, mask=valid)


@triton.jit(do_not_specialize=["count", "splits"])
def combine(
    partials: View,
    max_and_sum: tl.tensor,
    out: View,
    lse: tl.tensor,
    gain: tl.tensor,
    count: tl.int64,
    splits: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Merges the splits' fp32 results, and rounds them. Each of the `count` rows is one head of one token."""
    first, rows, head = tl.program_id(0).to(tl.int64) * ROWS, tl.arange(0, ROWS), tl.zeros((), tl.int32)
    valid = first + rows < count
    total = tl.zeros((ROWS, out.width), tl.float32)
    row_max = tl.full((ROWS,), -float("inf"), tl.float32)
    row_sum = tl.zeros((ROWS,), tl.float32)
    for split in tl.range(splits, num_stages=4):
        split_max, split_sum = read_max_and_sum(max_and_sum, first + split * count + rows, valid)
        new_max = tl.maximum(row_max, split_max)
        old, new = tl.exp2(row_max - finite(new_max)), tl.exp2(split_max - finite(new_max))
        total = total * old[:, None] + read(partials, first + split * count, rows, head, valid) * new[:, None]
        row_max, row_sum = new_max, row_sum * old + split_sum * new
    total, log = normalized(total, row_max, row_sum, gain)
    write(out, first, rows, head, valid, total)
    tl.store(lse + first + rows, log, mask=valid)


@triton.jit
def softmax_step(scores: tl.tensor, unit: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> tl.tuple:
    """P, the factor on what the rows have summed so far, and their new running max and sum."""
    new_max = tl.maximum(row_max, tl.max(scores, 1) * unit)
    safe_max = finite(new_max)
    p, rescale = tl.exp2(scores * unit - safe_max[:, None]), tl.exp2(row_max - safe_max)
    return p, rescale, new_max, row_sum * rescale + tl.sum(p, 1)


@triton.jit
def read_max_and_sum(max_and_sum: tl.tensor, places: tl.tensor, valid: tl.tensor) -> tl.tuple:
    """The rows' largest logit and their sum of P so far. Both start as zeros."""
    row_max = tl.load(max_and_sum + 2 * places, mask=valid, other=0.0)
    row_sum = tl.load(max_and_sum + 2 * places + 1, mask=valid, other=0.0)
    return tl.where(row_sum == 0, -float("inf"), row_max), row_sum


@triton.jit
def normalized(total: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, gain: tl.tensor) -> tl.tuple:
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    return total * (gain / row_sum)[:, None], (row_max + tl.log2(row_sum)) / LOG2_E
