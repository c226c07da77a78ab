# mypy: disable-error-code="import-untyped, untyped-decorator"
"""Attention to the keys that each token has picked. The formulas are those of the other two files of kernels.

The heads that share a key head and a list of keys are a *head group*. A program keeps one token's heads of one group as
the rows of its tile, and each step gathers the next keys of their list. So out and dq have one owner, and dk and dv are
added up by atomics.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from magi.kernels.triton.forward_kernels import normalized, read_max_and_sum, softmax_step
from magi.kernels.triton.scores import LOG2_E, ScoreOptions, adjust, checked_sum, finite, kept
from magi.kernels.triton.steps import View, add, read, write

_COUNTS = ["columns", "mask_heads", "heads", "group", "own_heads", "in_fp32"]


class KeyLists(NamedTuple):
    """Of some tokens. A *column* is a place in a list."""

    tokens: Any  # Their rows of q.
    keys: Any  # [tokens, mask heads, columns]: rows of k, or -1 where the pair is not visible.
    stops: Any  # [tokens, mask heads]: from this column on, all are -1.


@triton.jit
def _work(
    lists: KeyLists,
    columns: tl.tensor,
    mask_heads: tl.tensor,
    heads: tl.tensor,
    own_heads: tl.tensor,
    OUTER: tl.constexpr,
) -> tl.tuple:
    """This program's token, its rows' heads and which rows are real, and its list of keys and the stop of that."""
    tiles = tl.cdiv(own_heads, OUTER)
    programs = heads // own_heads * tiles  # Of one token. They are neighbours, and so find its keys in L2.
    index, part = tl.program_id(0) // programs, tl.program_id(0) % programs
    first_head, within = part // tiles * own_heads, part % tiles * OUTER + tl.arange(0, OUTER)
    own = index.to(tl.int64) * mask_heads + first_head // (heads // mask_heads)
    row_heads = first_head + tl.minimum(within, own_heads - 1)
    token, stop = tl.load(lists.tokens + index), tl.load(lists.stops + own)
    return token, first_head, row_heads, within < own_heads, lists.keys + own * columns, stop


@triton.jit
def _step(scoring: ScoreOptions, keys: tl.tensor, start: tl.tensor, stop: tl.tensor, INNER: tl.constexpr) -> tl.tuple:
    """A step's rows of k, whether each is visible, and their positions."""
    column = start + tl.arange(0, INNER)
    rows = tl.load(keys + column, mask=column < stop, other=-1).to(tl.int64)
    visible = rows >= 0
    inner = (
        column if scoring.inner_positions is None else tl.load(scoring.inner_positions + rows, mask=visible, other=0)
    )
    return rows, visible, inner


@triton.jit(do_not_specialize=_COUNTS)
def attend_gathered(
    q: View,
    k: View,
    v: View,
    out: View,
    partials: View,
    lse: tl.tensor,
    max_and_sum: tl.tensor,
    max_logits: tl.tensor,
    scoring: ScoreOptions,
    lists: KeyLists,
    columns: tl.tensor,
    mask_heads: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    own_heads: tl.tensor,
    in_fp32: tl.tensor,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    """Writes `out` and `lse`; or, if `in_fp32`, updates `partials` and `max_and_sum`. Or, without keys, neither."""
    token, first_head, row_heads, valid, listed, stop = _work(lists, columns, mask_heads, heads, own_heads, OUTER)
    if stop == 0:
        return
    k_head, rows, origin = first_head // group, tl.zeros((OUTER,), tl.int32), tl.zeros((), tl.int32)
    queries = read(q, token, rows, row_heads, valid)
    if q.tail:
        query_tails = read(q, token, rows, row_heads, valid, True)
    outer = rows if scoring.outer_positions is None else rows + tl.load(scoring.outer_positions + token)

    places = token * heads + row_heads
    total = tl.zeros((OUTER, v.width), tl.float32)
    row_max = tl.full((OUTER,), -float("inf"), tl.float32)
    row_sum = tl.zeros((OUTER,), tl.float32)
    if in_fp32:
        total = read(partials, token, rows, row_heads, valid)
        row_max, row_sum = read_max_and_sum(max_and_sum, places, valid)

    for start in range(0, stop, INNER):
        key_rows, visible, inner = _step(scoring, listed, start, stop, INNER)
        keys = read(k, origin, key_rows, k_head, visible)
        values = keys if v.in_k else read(v, origin, key_rows, k_head, visible)
        products = tl.dot(queries, tl.trans(keys))
        if q.tail:
            products = tl.dot(query_tails, tl.trans(read(k, origin, key_rows, k_head, visible, True)), products)
        scores = tl.where(
            visible[None, :], adjust(scoring, products, row_heads[:, None], outer, inner)[0], -float("inf")
        )
        p, rescale, row_max, row_sum = softmax_step(scores, scoring.unit, row_max, row_sum)
        if scoring.seeds is not None:
            p = tl.where(kept(scoring, row_heads[:, None], outer, inner, 0), p, 0.0)
        total = tl.dot(p.to(values.dtype), values, total * rescale[:, None])

    row_sum = checked_sum(row_max, row_sum)
    if max_logits is not None:
        tl.atomic_max(max_logits + row_heads, row_max / LOG2_E, mask=valid, sem="relaxed")
    if in_fp32:
        write(partials, token, rows, row_heads, valid, total)
        tl.store(max_and_sum + 2 * places, row_max, mask=valid)
        tl.store(max_and_sum + 2 * places + 1, row_sum, mask=valid)
    else:
        total, log = normalized(total, row_max, row_sum, scoring.gain)
        write(out, token, rows, row_heads, valid, total)
        tl.store(lse + places, log, mask=valid)


@triton.jit(do_not_specialize=["lse", "dlse", "by_column", *_COUNTS])
def gathered_gradients(
    q: View,
    dout: View,
    k: View,
    v: View,
    out: View,
    dq: View,
    dq_fp32: View,
    dk: View,
    dv: View,
    lse: tl.tensor,
    dlse: tl.tensor,
    by_column: tl.tensor,
    scoring: ScoreOptions,
    lists: KeyLists,
    columns: tl.tensor,
    mask_heads: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    own_heads: tl.tensor,
    in_fp32: tl.tensor,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    """Writes dq or, if `in_fp32`, adds it to `dq_fp32`. Adds to the fp32 dk and dv; for a shared latent, both to dk.

    `by_column` says that dk and dv have a row for each program and column, and not for each key. No two additions then
    meet, and the caller can sum them in a fixed order.
    """
    token, first_head, row_heads, valid, listed, stop = _work(lists, columns, mask_heads, heads, own_heads, OUTER)
    if stop == 0:
        return
    k_head, rows, origin = first_head // group, tl.zeros((OUTER,), tl.int32), tl.zeros((), tl.int32)
    queries, douts = read(q, token, rows, row_heads, valid), read(dout, token, rows, row_heads, valid)
    outer = rows if scoring.outer_positions is None else rows + tl.load(scoring.outer_positions + token)

    places = token * heads + row_heads
    log = finite(tl.load(lse + places, mask=valid, other=0.0)) * LOG2_E
    delta = tl.sum(read(out, token, rows, row_heads, valid).to(tl.float32) * douts.to(tl.float32), 1)
    if dlse is not None:
        delta -= tl.load(dlse + places, mask=valid, other=0.0)

    total = tl.zeros((OUTER, q.width), tl.float32)
    if q.tail:
        query_tails, tail_total = read(q, token, rows, row_heads, valid, True), tl.zeros((OUTER, q.tail), tl.float32)
    target_head = tl.where(by_column != 0, 0, k_head)
    for start in range(0, stop, INNER):
        key_rows, visible, inner = _step(scoring, listed, start, stop, INNER)
        keys = read(k, origin, key_rows, k_head, visible)
        values = keys if v.in_k else read(v, origin, key_rows, k_head, visible)
        products = tl.dot(queries, tl.trans(keys))
        if q.tail:
            key_tails = read(k, origin, key_rows, k_head, visible, True)
            products = tl.dot(query_tails, tl.trans(key_tails), products)
        scores, derivative = adjust(scoring, products, row_heads[:, None], outer, inner)
        p = tl.where(valid[:, None] & visible[None, :], tl.exp2(scores * scoring.unit - log[:, None]), 0.0)
        dp, used = tl.dot(douts, tl.trans(values)), p
        if scoring.seeds is not None:
            stays = kept(scoring, row_heads[:, None], outer, inner, 0)
            used, dp = tl.where(stays, p, 0.0), tl.where(stays, dp * scoring.gain, 0.0)
        ds = (p * (dp - delta[:, None]) * derivative).to(keys.dtype)
        total = tl.dot(ds, keys, total)

        own_rows = tl.program_id(0).to(tl.int64) * columns + start + tl.arange(0, INNER)
        targets = tl.where(by_column != 0, own_rows, key_rows)
        dk_step = tl.dot(tl.trans(ds), queries) * scoring.scale
        dv_step = tl.dot(tl.trans(used.to(douts.dtype)), douts) * scoring.gain
        if v.in_k:
            add(dk, origin, targets, target_head, visible, dk_step + dv_step)
        else:
            add(dk, origin, targets, target_head, visible, dk_step)
            add(dv, origin, targets, target_head, visible, dv_step)
        if q.tail:
            tail_total = tl.dot(ds, key_tails, tail_total)
            add(dk, origin, targets, target_head, visible, tl.dot(tl.trans(ds), query_tails) * scoring.scale, True)

    _write_dq(dq, dq_fp32, in_fp32, token, rows, row_heads, valid, total * scoring.scale, False)
    if q.tail:
        _write_dq(dq, dq_fp32, in_fp32, token, rows, row_heads, valid, tail_total * scoring.scale, True)


@triton.jit
def _write_dq(
    dq: View,
    dq_fp32: View,
    in_fp32: tl.tensor,
    token: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    valid: tl.tensor,
    values: tl.tensor,
    TAIL: tl.constexpr,
) -> None:
    if in_fp32:
        write(dq_fp32, token, rows, heads, valid, values + read(dq_fp32, token, rows, heads, valid, TAIL), TAIL)
    else:
        write(dq, token, rows, heads, valid, values, TAIL)
