"""The slices of masks that are given piece by piece: as ranges, as slices or as a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from magi.mask import checks
from magi.mask.algebra import disjoint
from magi.mask.slices import LIMIT, Integers, Shape, stack, tight

Kinds = ArrayLike | Sequence[int | str]

# Bit 0 bounds the band by the bottom-right diagonal, bit 1 by the top-left one.
KINDS = {"full": 0, "causal": 1, "inv_causal": 2, "bi_causal": 3}


def from_ranges(q_ranges: ArrayLike, k_ranges: ArrayLike, kinds: Kinds | None, shape: Shape) -> Integers:
    rows, keys = checks.integers("q_ranges", q_ranges, 2), checks.integers("k_ranges", k_ranges, 2)
    codes = np.zeros(len(rows), np.int64) if kinds is None else _codes(kinds)
    checks.same_count("k_ranges", len(keys), "q_ranges", len(rows))
    checks.same_count("kinds", len(codes), "q_ranges", len(rows))
    checks.ranges("q_ranges", rows, 0, shape[0], "queries")
    checks.ranges("k_ranges", keys, 0, shape[1], "keys")
    (q0, q1), (k0, k1) = rows.T, keys.T
    return disjoint(tight(q0, q1, k0, k1, np.where(codes & 2, k0 - q0, -LIMIT), np.where(codes & 1, k1 - q1, LIMIT)))


def from_slices(slices: ArrayLike, shape: Shape) -> Integers:
    rows = checks.integers("slices", slices, 6)
    checks.ranges("slices", rows, 0, shape[0], "queries")
    checks.ranges("slices", rows, 2, shape[1], "keys")
    checks.each("slices", rows, rows[:, 4] <= rows[:, 5], "its band needs lo <= hi")
    return disjoint(tight(*rows.clip(-LIMIT, LIMIT).T))


def from_table(table: NDArray[np.bool_], block: int) -> Integers:
    """One rectangle for each run of blocks in a row, grown downwards while the rows below repeat the run."""
    stride = table.shape[1] + 1
    changes = np.flatnonzero(np.diff(table, axis=1, prepend=False, append=False))
    starts, stops = changes[::2], changes[1::2]
    row = starts // stride
    k0, k1 = starts - row * stride, stops - row * stride

    above = starts.searchsorted(starts - stride)
    repeats = (starts[above] == starts - stride) & (stops[above] == stops - stride)
    repeated = np.zeros_like(repeats)
    repeated[above[repeats]] = True

    # Sorted by first key, the tall rectangles' first and last runs pair up. Sorting all runs would miss the caches.
    ends = np.flatnonzero(repeats != repeated)
    ends = ends[k0[ends].astype(np.min_scalar_type(stride)).argsort(kind="stable")]
    bottom, top = row + 1, ~repeats
    bottom[ends[::2]] = bottom[ends[1::2]]
    q0, q1, k0, k1 = (x[top] * block for x in (row, bottom, k0, k1))
    return stack(q0, q1, k0, k1, k0 - q1 + 1, k1 - 1 - q0)


def _codes(kinds: Any) -> Integers:
    rule = f"it must be 0 to 3, or one of {', '.join(map(repr, KINDS))}"
    if isinstance(kinds, np.ndarray) and kinds.dtype.kind == "U":
        kinds = kinds.tolist()
    if isinstance(kinds, list | tuple):
        kinds = [KINDS.get(kind, kind) if isinstance(kind, str) else kind for kind in kinds]
        for index, kind in enumerate(kinds):
            if isinstance(kind, str):
                raise ValueError(f"kinds[{index}] is {kind!r}; {rule}")
    codes = checks.integers("kinds", kinds)
    checks.each("kinds", codes, (codes >= 0) & (codes <= 3), rule)
    return codes
