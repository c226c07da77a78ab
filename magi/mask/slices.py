"""Arrays of slices: int64 rows `(q0, q1, k0, k1, lo, hi)`, each a rectangle cut by a diagonal band.

A slice holds the pairs with q0 <= q < q1, k0 <= k < k1 and lo <= k - q <= hi. It is *tight* if it holds a pair
and all six bounds are attained.
"""

from collections.abc import Callable, Iterable

import numpy as np

from magi.arrays import Arrays, batched, batches, expand
from magi.arrays import Integers as Integers

Shape = tuple[int, int]

# Token counts stay below this, so that any difference of two offsets fits the kernels' 32 bits.
# As a bound of the band, it means no bound.
LIMIT = 2**30

# Where a slice's query range and key range begin among its six numbers.
QUERIES, KEYS = 0, 2


def stack(*columns: Integers | int) -> Integers:
    """Rows made of these columns. The first is an array, and the others may be single numbers."""
    rows = np.empty((np.size(columns[0]), len(columns)), np.int64)
    for index, column in enumerate(columns):
        rows[:, index] = column
    return rows


def rectangles(q0: Integers, q1: Integers, k0: Integers, k1: Integers, out: Integers) -> None:
    """Writes rectangles that are not empty as tight slices."""
    for index, column in enumerate((q0, q1, k0, k1, k0 - q1 + 1, k1 - 1 - q0)):
        out[:, index] = column


def tighten(slices: Integers) -> Arrays:
    """The slices that hold a pair, made tight, and their indices in `slices`."""

    def part(indices: Integers, own: Integers) -> Arrays:
        rows = np.empty(own.shape, np.int64)
        kept = _tighten(*own.T, out=rows)
        return rows[: len(kept)], indices[kept]

    return batched(part, np.arange(len(slices)), slices)


def tight(*columns: Integers | int) -> Integers:
    """Tight slices from six columns, without the empty ones. The first four are arrays."""
    return tight_from(
        np.size(columns[0]), lambda batch: (x[batch] if isinstance(x, np.ndarray) else x for x in columns)
    )


def tight_from(count: int, columns: Callable[[slice], Iterable[Integers | int]]) -> Integers:
    """The same for columns that are made a batch of rows at a time."""
    slices, filled = np.empty((count, 6), np.int64), 0
    for batch in batches(count):
        filled += len(_tighten(*columns(batch), out=slices[filled : filled + batch.stop - batch.start]))
    slices.resize((filled, 6), refcheck=False)
    return slices


def _tighten(*bounds: Integers | int, out: Integers) -> Integers:
    """Writes those that hold a pair to the first rows of `out`, and returns their indices."""
    q0, q1, k0, k1, lo, hi = bounds
    lo, hi = np.maximum(lo, k0 - q1 + 1), np.minimum(hi, k1 - 1 - q0)
    kept = np.flatnonzero((q0 < q1) & (k0 < k1) & (lo <= hi))
    out[:, 0], out[:, 1], out[:, 4], out[:, 5] = np.maximum(q0, k0 - hi), np.minimum(q1, k1 - lo), lo, hi
    out[:, 2], out[:, 3] = np.maximum(k0, q0 + lo), np.minimum(k1, q1 + hi)
    if len(kept) < len(out):
        out[: len(kept)] = out.take(kept, axis=0)
    return kept


def areas(slices: Integers) -> Integers:
    """The number of pairs in each tight slice: its rectangle less the two corners that the band cuts off."""
    return batched(_areas, slices)[0]


def _areas(slices: Integers) -> Arrays:
    q0, q1, k0, k1, lo, hi = slices.T
    below, above = lo - (k0 - q1 + 1), (k1 - 1 - q0) - hi
    return ((q1 - q0) * (k1 - k0) - (below * (below + 1) + above * (above + 1)) // 2,)


def meet(a: Integers, b: Integers) -> Arrays:
    """What each row of `a` shares with the same row of `b`, as `tighten` returns it."""
    shared = np.minimum(a, b)
    shared[:, ::2] = np.maximum(a[:, ::2], b[..., ::2])
    return tighten(shared)


def meet_at(a: Integers, i: Integers, b: Integers, j: Integers) -> Arrays:
    """What each `a[i[n]]` shares with `b[j[n]]`, and those indices, wherever it is something."""

    def met(i: Integers, j: Integers) -> Arrays:
        shared, kept = meet(a.take(i, axis=0), b.take(j, axis=0))
        return shared, i[kept], j[kept]

    return batched(met, i, j)


def split(starts: Integers, stops: Integers, edges: Integers) -> tuple[Integers, Integers, Integers, Integers]:
    """Cuts intervals at rising edges. Returns each part's interval, its cell between edges, its start and its stop."""
    first = edges.searchsorted(starts, side="right") - 1
    interval, step = expand(edges.searchsorted(stops) - first)
    cell = first[interval] + step
    return interval, cell, np.maximum(starts[interval], edges[cell]), np.minimum(stops[interval], edges[cell + 1])


def cut(slices: Integers, axis: int, edges: Integers) -> tuple[Integers, Integers]:
    """Cuts slices at rising edges of the `QUERIES` or the `KEYS`. Returns the tight parts and their cells."""
    source, cell, starts, stops = split(slices[:, axis], slices[:, axis + 1], edges)
    parts = slices[source]
    parts[:, axis], parts[:, axis + 1] = starts, stops
    parts, kept = tighten(parts)
    return parts, cell[kept]
