"""The slices of masks that are given piece by piece: as ranges, as slices or as a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from magi.arrays import batches
from magi.mask import checks
from magi.mask.algebra import disjoint
from magi.mask.slices import LIMIT, Integers, Shape, rectangles, tight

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

    def changes(rows: slice) -> NDArray[np.bool_]:
        found = np.zeros((len(table[rows]), stride), bool)
        found[:, :-1] = table[rows]
        found[:, 1:] ^= table[rows]
        return found

    runs = sum(int(np.count_nonzero(changes(rows))) for rows in batches(len(table), table.size // 64)) // 2
    slices, count = np.empty((runs, 6), np.int64), 0
    # By first key, the ends of tall rectangles pair up: an index where one starts, and minus its q1 where it stops.
    keys, ends = np.empty(0, np.min_scalar_type(stride)), np.empty(0, np.int64)

    # A band of rows is read with the row to either side. At four batches of runs, those two add little.
    for band in batches(len(table), runs // 4):
        first = max(band.start - 1, 0)
        found = np.flatnonzero(changes(slice(first, band.stop + 1))) + first * stride
        starts, stops = found[::2], found[1::2]
        above = starts.searchsorted(starts - stride)
        repeats = (starts[above] == starts - stride) & (stops[above] == stops - stride)
        repeated = np.zeros_like(repeats)
        repeated[above[repeats]] = True

        own = slice(*starts.searchsorted([band.start * stride, band.stop * stride]))
        row, top = starts[own] // stride, ~repeats[own]
        k0, k1, tops = starts[own] - row * stride, stops[own] - row * stride, np.flatnonzero(top)
        q0 = row[tops] * block
        rectangles(q0, q0 + block, k0[tops] * block, k1[tops] * block, out=slices[count : count + len(tops)])

        tall = np.flatnonzero(top == repeated[own])
        keys = np.concatenate([keys, k0[tall].astype(keys.dtype)])
        ends = np.concatenate([ends, np.where(top[tall], top.cumsum()[tall] + (count - 1), (row[tall] + 1) * -block)])
        order = keys.argsort(kind="stable")
        closing = np.flatnonzero(ends[order] < 0)
        opened, closed = order[closing - 1], order[closing]
        index, q1 = ends[opened], -ends[closed]
        slices[index, 1], slices[index, 4] = q1, slices[index, 2] - q1 + 1
        left = np.ones(len(ends), bool)
        left[opened] = left[closed] = False
        keys, ends, count = keys[left], ends[left], count + len(tops)
    slices.resize((count, 6), refcheck=False)
    return slices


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
