# mypy: disable-error-code="import-untyped, untyped-decorator"
"""The passes around the walk by key tile: they combine its partial results in a fixed order, and compute D."""

import triton
import triton.language as tl

from magi.kernels.triton.forward_kernels import read_max_and_sum, softmax_step
from magi.kernels.triton.inversion import ORIGIN, owners
from magi.kernels.triton.inverted_steps import keys_of, swizzled
from magi.kernels.triton.scores import LOG2_E, finite
from magi.kernels.triton.steps import View, add, read, write

_COUNTS = [*ORIGIN, "first_list", "lists", "columns", "in_fp32"]
# The loop over partial results only waits for memory, so it loads several steps ahead.
_DEPTH = tl.constexpr(5)
# The columns whose lse a step reads.
_COLUMNS = tl.constexpr(16)


@triton.jit
def _own_rows(
    counts: tl.tensor,
    first_list: tl.tensor,
    lists: tl.tensor,
    columns: tl.tensor,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """For some rows of a chunk's lists: the list, the head there, whether it is real, its visits and first part."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    own, head = rows // HEADS, rows % HEADS
    count = tl.load(counts + first_list + own, own < lists, 0)
    return first_list + own, head, own < lists, count, own * columns * HEADS + head


@triton.jit
def _some_parts(first: tl.tensor, count: tl.tensor, start: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """Each row's parts in the columns from `start` on, and whether they exist."""
    column = start + tl.arange(0, _COLUMNS)[None, :]
    return first[:, None] + column * HEADS, column < count[:, None]


@triton.jit
def _summed(parts: View, weights: tl.tensor, first: tl.tensor, count: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """Each row's partial results, in the order of their columns. `weights` may be None."""
    total, zero = tl.zeros((first.shape[0], parts.width), tl.float32), tl.zeros((), tl.int32)
    for column in tl.range(tl.max(count), num_stages=_DEPTH):
        own, exists = first + column * HEADS, column < count
        part = read(parts, zero, own, zero, exists).to(tl.float32)
        total += part if weights is None else part * tl.load(weights + own, exists, 0.0)[:, None]
    return swizzled(total)


@triton.jit(do_not_specialize=_COUNTS)
def merge_visits(
    parts: View,
    part_lse: tl.tensor,
    part_max: tl.tensor,
    weights: tl.tensor,
    out: View,
    partials: View,
    lse: tl.tensor,
    max_and_sum: tl.tensor,
    max_logits: tl.tensor,
    gain: tl.tensor,
    counts: tl.tensor,
    k_head_0: tl.tensor,
    token_0: tl.tensor,
    k_heads: tl.tensor,
    tokens: tl.tensor,
    first_list: tl.tensor,
    lists: tl.tensor,
    columns: tl.tensor,
    in_fp32: tl.tensor,
    HEADS: tl.constexpr,
    LISTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Writes `out` and `lse`; or, if `in_fp32`, updates `partials` and `max_and_sum`, for `combine`.

    Each partial result counts as one key, whose logit is its lse. `weights` is scratch, with the shape of `part_lse`.
    """
    own_lists, head, valid, count, first = _own_rows(counts, first_list, lists, columns, HEADS, ROWS)
    k_head, token, rank = owners(own_lists, k_head_0, token_0, tokens, LISTS)
    token, head, zero = token.to(tl.int64), head + (k_head * LISTS + rank) * HEADS, tl.zeros((), tl.int32)
    places, most = token * (k_heads * LISTS * HEADS) + head, tl.max(count)
    old_max, row_sum = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    if in_fp32:
        valid &= count > 0
        old_max, row_sum = read_max_and_sum(max_and_sum, places, valid)

    row_max, largest = old_max, tl.full((ROWS,), -float("inf"), tl.float32)
    for start in range(0, most, _COLUMNS):
        own, exists = _some_parts(first, count, start, HEADS)
        _, _, row_max, row_sum = softmax_step(tl.load(part_lse + own, exists, -float("inf")), 1.0, row_max, row_sum)
        if max_logits is not None:
            largest = tl.maximum(largest, tl.max(tl.load(part_max + own, exists, -float("inf")), 1) / LOG2_E)
    if max_logits is not None:
        # Few rows beat the largest so far, and the others need not queue at its address.
        beats = valid & (largest > tl.load(max_logits + head, valid, 0.0))
        tl.atomic_max(max_logits + head, largest, mask=beats, sem="relaxed")

    # The weights go through memory, so that the many threads of a row do not each compute them.
    safe_sum = tl.where(row_sum == 0, 1.0, row_sum)
    factor = tl.where(in_fp32 != 0, 1.0, gain / safe_sum)
    for start in range(0, most, _COLUMNS):
        own, exists = _some_parts(first, count, start, HEADS)
        logits = tl.load(part_lse + own, exists, 0.0)
        tl.store(weights + own, tl.exp2(logits - finite(row_max)[:, None]) * factor[:, None], exists)
    tl.debug_barrier()
    total = _summed(parts, weights, first, count, HEADS)

    if in_fp32:
        total += read(partials, zero, token, head, valid) * tl.exp2(old_max - finite(row_max))[:, None]
        write(partials, zero, token, head, valid, total)
        tl.debug_barrier()  # Every thread has read the old max and sum.
        tl.store(max_and_sum + 2 * places, row_max, mask=valid)
        tl.store(max_and_sum + 2 * places + 1, row_sum, mask=valid)
    else:
        write(out, zero, token, head, valid, total)
        tl.store(lse + places, (row_max + tl.log2(safe_sum)) / LOG2_E, mask=valid)


@triton.jit(do_not_specialize=_COUNTS)
def sum_visits(
    parts: View,
    dq: View,
    dq_fp32: View,
    scale: tl.tensor,
    counts: tl.tensor,
    k_head_0: tl.tensor,
    token_0: tl.tensor,
    k_heads: tl.tensor,
    tokens: tl.tensor,
    first_list: tl.tensor,
    lists: tl.tensor,
    columns: tl.tensor,
    in_fp32: tl.tensor,
    HEADS: tl.constexpr,
    LISTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Writes dq or, if `in_fp32`, adds it to `dq_fp32`.

    The scale comes last, since in fp16 it would push small partial results among the subnormals.
    """
    own_lists, head, valid, count, first = _own_rows(counts, first_list, lists, columns, HEADS, ROWS)
    k_head, token, rank = owners(own_lists, k_head_0, token_0, tokens, LISTS)
    token, head, zero = token.to(tl.int64), head + (k_head * LISTS + rank) * HEADS, tl.zeros((), tl.int32)
    total = _summed(parts, None, first, count, HEADS) * scale
    if in_fp32:
        valid &= count > 0
        write(dq_fp32, zero, token, head, valid, total + read(dq_fp32, zero, token, head, valid))
    else:
        write(dq, zero, token, head, valid, total)


@triton.jit(do_not_specialize=["k_heads", "tiles"])
def add_shares(
    dk_shares: View,
    dv_shares: View,
    shared_tiles: tl.tensor,
    dk: View,
    dv: View,
    k_edges: tl.tensor,
    k_heads: tl.tensor,
    tiles: tl.tensor,
    OUTER: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes some rows of one share. Those of a tile's first share add all of that tile's, in order."""
    share, zero = tl.program_id(0) // (OUTER // ROWS), tl.zeros((), tl.int32)
    rows = tl.program_id(0) % (OUTER // ROWS) * ROWS + tl.arange(0, ROWS)
    half_tag = tl.load(shared_tiles + share)
    if (half_tag < 0) | (tl.load(shared_tiles + share - 1, share > 0, -1) == half_tag):
        return
    k_head, first_key, width = keys_of(k_edges, half_tag, k_heads, tiles)
    dk_sum, dv_sum = tl.zeros((ROWS, dk.width), tl.float32), tl.zeros((ROWS, dv.width), tl.float32)
    while tl.load(shared_tiles + share, share < tl.num_programs(0) // (OUTER // ROWS), -1) == half_tag:
        dk_sum += read(dk_shares, share * OUTER, rows, zero, rows < width)
        dv_sum += read(dv_shares, share * OUTER, rows, zero, rows < width)
        share += 1
    add(dk, first_key, rows, k_head, rows < width, dk_sum)
    add(dv, first_key, rows, k_head, rows < width, dv_sum)


@triton.jit(do_not_specialize=["lse", "dlse", "count", "heads"])
def row_statistics(
    out: View,
    dout: View,
    lse: tl.tensor,
    dlse: tl.tensor,
    statistics: tl.tensor,
    count: tl.int64,
    heads: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """For each of the `count` heads of all tokens: lse in powers of two, and `D = rowsum(dO * O) - dlse`."""
    places, zero = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.zeros((), tl.int32)
    token, head, valid = places // heads, places % heads, places < count
    delta = tl.sum(read(out, zero, token, head, valid).to(tl.float32) * read(dout, zero, token, head, valid), 1)
    if dlse is not None:
        delta -= tl.load(dlse + places, valid, 0.0)
    tl.store(statistics + 2 * places, finite(tl.load(lse + places, valid, 0.0)) * LOG2_E, valid)
    tl.store(statistics + 2 * places + 1, delta, valid)
