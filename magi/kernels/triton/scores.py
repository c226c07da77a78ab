# mypy: disable-error-code="import-untyped, untyped-decorator"
"""What the options do to a tile of scores. Those that a call does not use are None, and compile to nothing."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))


class ScoreOptions(NamedTuple):
    """The options as one kernel sees them. Scores are kept unscaled: a logit, in powers of two, is `score * unit`."""

    scale: Any
    unit: Any
    tanh_scale: Any  # scale / softcap
    slopes: Any
    seeds: Any
    threshold: Any
    gain: Any  # 1 / (1 - dropout)
    outer_positions: Any
    inner_positions: Any


@triton.jit
def locate(positions: tl.tensor, first: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    rows = tl.arange(0, SIZE)
    return rows if positions is None else tl.load(positions + first + rows, mask=rows < count, other=0)


@triton.jit
def adjust(scoring: ScoreOptions, products: tl.tensor, head: tl.tensor, outer: tl.tensor, inner: tl.tensor) -> tl.tuple:
    """The scores of these products, for rows at these positions, and the softcap's derivative."""
    scores, derivative = products, 1.0
    if scoring.tanh_scale is not None:
        scores = _tanh(products * scoring.tanh_scale)
        derivative = 1 - scores * scores
    if scoring.slopes is not None:
        slope = tl.load(scoring.slopes + head) * (LOG2_E / scoring.unit)
        scores -= slope * tl.abs((outer[:, None] - inner[None, :]).to(tl.float32))
    return scores, derivative


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # Near 0 the quotient loses its digits, which a large cap would magnify.
    square = x * x
    series = x + x * square * (square * (2 / 15) - 1 / 3)
    return tl.where(square < 0.01, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def kept(scoring: ScoreOptions, head: tl.tensor, outer: tl.tensor, inner: tl.tensor, BY_KEY: tl.constexpr) -> tl.tensor:
    """Which pairs dropout keeps, as magi/kernels/dropout.py defines it. `head` is one, or a column with each row's."""
    seeds = scoring.seeds + head * 2
    rows = _mix(outer[:, None].to(tl.uint32) ^ tl.load(seeds + BY_KEY).to(tl.uint32))
    columns = _mix(inner[None, :].to(tl.uint32) ^ tl.load(seeds + (1 - BY_KEY)).to(tl.uint32))
    return (_mix(rows + columns) >> 1).to(tl.int32) >= scoring.threshold


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def finite(row_max: tl.tensor) -> tl.tensor:
    """Rows that have seen no key subtract 0, as -inf less -inf is NaN."""
    return tl.where(row_max == -float("inf"), 0.0, row_max)


@triton.jit
def checked_sum(row_max: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    """The rows' sums of P, with NaN where P has left its type's range, which would give zeros in silence.

    A row's largest P is exp2 of the rounding error of `row_max`. That is far from 1 once logits pass about 1e8.
    """
    sound = ((row_sum > 2**-10) & (row_sum < float("inf"))) | (row_max == -float("inf"))
    return tl.where(sound, row_sum, float("nan"))
