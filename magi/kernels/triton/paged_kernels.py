# mypy: disable-error-code="import-untyped, untyped-decorator"
"""The forward pass over a paged cache. A program takes one descriptor of paged_builder.py, for one key head.

Its sums are those of forward_kernels.py. Each key of a step finds its own page, so a step may cover any pages.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from magi.kernels.triton import paged_builder as words
from magi.kernels.triton.forward_kernels import normalized, read_max_and_sum, softmax_step
from magi.kernels.triton.scores import LOG2_E, ScoreOptions, adjust, checked_sum, finite
from magi.kernels.triton.steps import View, read, write


class Cache(NamedTuple):
    """A tensor of [pages, page size, key heads, dim], with any strides. The fields from `dim` on are as in `View`."""

    data: Any
    # Twice the strides. Triton notes only whether 16 divides an integer, and loads of 8 elements need only 8 to.
    pages: Any
    slots: Any
    heads: Any
    columns: Any  # The stride itself. Triton compiles for a 1 apart.
    dim: Any
    width: Any
    tail: Any
    in_k: Any


@triton.jit(do_not_specialize=["heads", "group", "left", "right", "columns"], do_not_specialize_on_alignment=["pages"])
def attend_paged(
    q: View,
    k: Cache,
    v: Cache,
    out: View,
    lse: tl.tensor,
    sink: tl.tensor,
    partials: View,
    max_and_sum: tl.tensor,
    max_logits: tl.tensor,
    scoring: ScoreOptions,
    descriptors: tl.tensor,
    pages: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    columns: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    """Writes `out` and `lse`; or, for a split, its `partials` and `max_and_sum`, which have a row for each place.

    PAGE_SIZE is None if each request has one page, whose size then does not matter.
    """
    # The key heads of a descriptor start together, since they read the same rows of the cache.
    k_heads = heads // group
    k_head = tl.program_id(0) % k_heads
    descriptor = descriptors + (tl.program_id(0) // k_heads).to(tl.int64) * words.DESCRIPTOR_WORDS
    count = tl.load(descriptor + words.ROWS)
    if count == 0:
        return
    first, request = tl.load(descriptor + words.FIRST_TOKEN), tl.load(descriptor + words.REQUEST)
    start, stop = tl.load(descriptor + words.KEY_START), tl.load(descriptor + words.KEY_STOP)
    member, position = tl.load(descriptor + words.FIRST_MEMBER), tl.load(descriptor + words.POSITION)

    members, valid = member + tl.arange(0, OUTER), tl.arange(0, OUTER) < count
    rows, row_heads = members // group, k_head * group + members % group
    queries = read(q, first, rows, row_heads, valid)
    if q.tail:
        query_tails = read(q, first, rows, row_heads, valid, True)
    last_position, slope_places = position + (member + count - 1) // group, (request * heads + row_heads)[:, None]

    total = tl.zeros((OUTER, v.width), tl.float32)
    row_max = tl.full((OUTER,), -float("inf"), tl.float32)
    row_sum = tl.zeros((OUTER,), tl.float32)
    table = pages + request.to(tl.int64) * columns
    page = _pages(table, start, stop, PAGE_SIZE, INNER)
    for step in range(start, stop, INNER):
        slots = step + tl.arange(0, INNER)
        place = slots if PAGE_SIZE is None else slots.to(tl.uint32) % PAGE_SIZE
        keys = _read(k, page, place, k_head, slots < stop, False)
        values = keys if v.in_k else _read(v, page, place, k_head, slots < stop, False)
        products = tl.dot(queries, tl.trans(keys))
        if q.tail:
            products = tl.dot(query_tails, tl.trans(_read(k, page, place, k_head, slots < stop, True)), products)
        if PAGE_SIZE is not None:
            # The next step's pages are read now, so that the loads of K and V, which run ahead, wait for no other.
            page = _pages(table, step + INNER, stop, PAGE_SIZE, INNER)

        scores = adjust(scoring, products, slope_places, position + rows, slots)[0]
        if (stop - step < INNER) | (last_position - step > left) | (step - position > right - (INNER - 1)):
            ahead = slots[None, :] - (position + rows)[:, None]
            scores = tl.where((slots < stop)[None, :] & (ahead >= -left) & (ahead <= right), scores, -float("inf"))
        p, rescale, row_max, row_sum = softmax_step(scores, scoring.unit, row_max, row_sum)
        total = tl.dot(p.to(values.dtype), values, total * rescale[:, None])

    row_sum = checked_sum(row_max, row_sum)
    if max_logits is not None:
        tl.atomic_max(max_logits + row_heads, row_max / LOG2_E, mask=valid, sem="relaxed")
    partial = tl.load(descriptor + words.PARTIAL)
    if partial >= 0:
        write(partials, partial, rows, row_heads, valid, total)
        places = (partial + rows).to(tl.int64) * heads + row_heads
        tl.store(max_and_sum + 2 * places, row_max, mask=valid)
        tl.store(max_and_sum + 2 * places + 1, row_sum, mask=valid)
    else:
        _finish(out, lse, sink, first, rows, row_heads, valid, heads, total, row_max, row_sum)


@triton.jit(do_not_specialize=["heads"])
def combine_paged(
    out: View,
    lse: tl.tensor,
    sink: tl.tensor,
    partials: View,
    max_and_sum: tl.tensor,
    combines: tl.tensor,
    heads: tl.tensor,
    SPLITS: tl.constexpr,
) -> None:
    """Merges the partial results of the combine list's tokens. A program takes one head of one token at a time."""
    one = tl.zeros((1,), tl.int32)
    for item in range(tl.program_id(0), tl.load(combines) * heads, tl.num_programs(0)):
        entry, head = combines + (1 + item // heads) * words.COMBINE_WORDS, item % heads
        token, first, distance, splits = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
        total = tl.zeros((1, out.width), tl.float32)
        row_max, row_sum = tl.full((1,), -float("inf"), tl.float32), tl.zeros((1,), tl.float32)
        for block in range(0, splits, SPLITS):
            own = block + tl.arange(0, SPLITS)
            rows, valid = own * distance, own < splits
            maxima, sums = read_max_and_sum(max_and_sum, (first + rows).to(tl.int64) * heads + head, valid)
            parts = read(partials, first, rows, head + 0 * own, valid)
            new_max = tl.maximum(row_max, tl.max(maxima))
            old, new = tl.exp2(row_max - finite(new_max)), tl.exp2(maxima - finite(new_max))
            total = total * old[:, None] + tl.sum(parts * new[:, None], 0)[None, :]
            row_max, row_sum = new_max, row_sum * old + tl.sum(sums * new)
        _finish(out, lse, sink, token, one, head + one, one == 0, heads, total, row_max, row_sum)


@triton.jit
def _pages(
    table: tl.tensor, first: tl.tensor, stop: tl.tensor, PAGE_SIZE: tl.constexpr, INNER: tl.constexpr
) -> tl.tensor:
    """The pages of a step's slots. Entries of the table past `stop` may hold anything, or lie outside it."""
    slots = first + tl.arange(0, INNER)
    columns = 0 * slots if PAGE_SIZE is None else (slots.to(tl.uint32) // PAGE_SIZE).to(tl.int32)
    return tl.load(table + columns, slots < stop, 0).to(tl.int32)


@triton.jit
def _read(
    x: Cache, page: tl.tensor, place: tl.tensor, head: tl.tensor, valid: tl.tensor, TAIL: tl.constexpr
) -> tl.tensor:
    """One head of these slots. Those not `valid` may hold NaN, and read as zeros."""
    START: tl.constexpr = x.width if TAIL else 0
    STOP: tl.constexpr = x.width + x.tail if TAIL else x.width
    columns, mask = tl.arange(START, STOP)[None, :], valid[:, None]
    if x.dim < STOP:
        mask &= columns < x.dim
    rows = page.to(tl.int64) * (x.pages >> 1) + place.to(tl.int64) * (x.slots >> 1)
    pointers = x.data + head.to(tl.int64) * (x.heads >> 1) + rows[:, None] + columns.to(tl.int64) * x.columns
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def _finish(
    out: View,
    lse: tl.tensor,
    sink: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    row_heads: tl.tensor,
    valid: tl.tensor,
    heads: tl.tensor,
    total: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
) -> None:
    """Adds the sink to the rows' sums, and writes `out` and `lse`."""
    if sink is not None:
        logit = tl.load(sink + row_heads) * LOG2_E
        new_max = tl.maximum(row_max, logit)
        rescale = tl.exp2(row_max - finite(new_max))
        total, row_sum = total * rescale[:, None], row_sum * rescale + tl.exp2(logit - finite(new_max))
        row_max = new_max
    total, log = normalized(total, row_max, row_sum, 1.0)
    write(out, first, rows, row_heads, valid, total)
    tl.store(lse + (first + rows).to(tl.int64) * heads + row_heads, log, mask=valid)
