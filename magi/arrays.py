"""Arithmetic on runs of rows, for masks, routes and plans alike."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Arrays = tuple[Integers, ...]

# Long arrays go in batches of at most this many rows, so that what NumPy makes on the way stays in the cache.
BATCH = 8192


def batches(count: int, rows: int | None = None) -> list[slice]:
    """Divides that many rows evenly, or that many items which have `rows` in all. There is at least one batch."""
    parts = max(1, min(count, -(-(count if rows is None else rows) // BATCH)))
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def batched(function: Callable[..., Arrays], *arrays: Integers) -> Arrays:
    """The results for each batch of the arrays, end to end. They must have no more rows than the batch."""
    count = len(arrays[0])
    if count <= BATCH:
        return function(*arrays)
    results: list[Integers] = []
    stop = 0
    for batch in batches(count):
        parts = function(*(array[batch] for array in arrays))
        results = results or [np.empty((count, *part.shape[1:]), np.int64) for part in parts]
        start, stop = stop, stop + len(parts[0])
        for result, part in zip(results, parts, strict=True):
            result[start:stop] = part
    for result in results:
        result.resize((stop, *result.shape[1:]), refcheck=False)
    return tuple(results)


def condensed(condense: Callable[..., Arrays], *arrays: Integers) -> Arrays:
    """`condense(*arrays)`, where condensing some of the rows beforehand makes no difference."""
    most = len(arrays[0])
    # Rounds go on while they halve the rows, which the first batch foretells.
    while BATCH < len(arrays[0]) <= most and 2 * len(condense(*(array[:BATCH] for array in arrays))[0]) <= BATCH:
        most, arrays = len(arrays[0]) // 2, batched(condense, *arrays)
    return condense(*arrays)


def expand(counts: Integers) -> tuple[Integers, Integers]:
    """For `counts[i]` items of each i, every item's i and rank: [2, 0, 1] gives [0, 0, 2] and [0, 1, 0]."""
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) - (counts.cumsum() - counts)[owner]


def rows_of(starts: Integers, lengths: Integers, step: int = 1) -> Integers:
    """Every row of these runs, in their order. Those of a run are `step` apart."""
    rows: Integers = (starts - (lengths.cumsum() - lengths) * step).repeat(lengths)
    rows += np.arange(0, len(rows) * step, step)
    return rows


def locator(edges: Integers) -> Callable[[Integers], Integers]:
    """Finds the last of these edges, which rise from 0, that is not past each value.

    A table has the answer for evenly spaced values, so only those among crowded edges need a search.
    """
    shift = max(int(edges[-1]) // len(edges), 1).bit_length() - 1
    table = edges.searchsorted(np.arange(0, edges[-1] + 1, 1 << shift), "right") - 1
    following = np.append(edges[1:], np.iinfo(np.int64).max)

    def locate(values: Integers) -> Integers:
        found: Integers = table.take(values >> shift, mode="clip")
        found += following.take(found) <= values
        crowded = np.flatnonzero(following.take(found) <= values)
        found[crowded] = edges.searchsorted(values[crowded], "right") - 1
        return found

    return locate


def groups(values: Integers) -> Arrays:
    """For each stretch of equal values: the value, the index of its first and their number."""
    opens = np.ones(len(values) + 1, bool)
    opens[1:-1] = values[1:] != values[:-1]
    edges = opens.nonzero()[0]
    return values[edges[:-1]], edges[:-1], edges[1:] - edges[:-1]


def unite(starts: Integers, stops: Integers, *, touching: bool) -> Arrays:
    """The union of intervals, in order. Those that only touch become one if `touching`."""

    def united(starts: Integers, stops: Integers) -> Arrays:
        order = starts.argsort(kind="stable")
        starts, reach = starts[order], np.maximum.accumulate(stops[order])
        opens = np.ones(len(starts) + 1, bool)
        opens[1:-1] = starts[1:] > reach[:-1] if touching else starts[1:] >= reach[:-1]
        return starts[opens[:-1]], reach[opens[1:]]

    return condensed(united, starts, stops)
