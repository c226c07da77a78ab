"""The key tiles that each query tile of a mask visits, for the back ends that run without the core library."""

from typing import NamedTuple

import numpy as np

from magi.arrays import expand
from magi.mask.slices import Integers, split, stack


class Schedule(NamedTuple):
    """The tiles that hold a visible pair, by query tile and then by key tile, as runs.

    A run `(query tile, first, stop, pattern)` visits the key tiles from `first` to `stop`. Either all their pairs
    are visible, and `pattern` is negative, or it is one tile whose pairs are those of the slices numbered
    `members[member_offsets[pattern] : member_offsets[pattern + 1]]`.
    """

    runs: Integers
    member_offsets: Integers
    members: Integers


def schedule(slices: Integers, q_edges: Integers, k_edges: Integers) -> Schedule:
    """The schedule of tight and disjoint slices. The work is linear in the runs, not in the tiles."""
    source, tile, q0, q1 = split(slices[:, 0], slices[:, 1], q_edges)
    k0, k1, lo, hi = slices[source, 2:].T

    # The key tiles that some row of a piece sees, and that all its rows see whole, numbered row by row.
    width = len(k_edges)
    some0 = tile * width + k_edges.searchsorted(np.maximum(k0, q0 + lo), "right") - 1
    some1 = tile * width + k_edges.searchsorted(np.minimum(k1, q1 + hi))
    all0 = tile * width + k_edges.searchsorted(np.maximum(k0, q1 - 1 + lo))
    all1 = np.maximum(all0, tile * width + k_edges.searchsorted(np.minimum(k1, q0 + hi + 1), "right") - 1)

    # Sweep over the tiles, counting the pieces that touch each and the rows that see it whole.
    places, place = np.unique([some0, some1, all0, all1], return_inverse=True)

    def swept(starts: Integers, stops: Integers, weights: Integers | None) -> np.ndarray:
        return (np.bincount(starts, weights, len(places)) - np.bincount(stops, weights, len(places))).cumsum()

    place = place.reshape(4, -1)
    touched = np.flatnonzero(swept(place[0], place[1], None))
    starts, stops = places[touched], places[touched + 1]
    full = swept(place[2], place[3], q1 - q0)[touched] == np.diff(q_edges)[starts // width]

    # A stretch of full tiles is one run, and any other stretch a run for each tile.
    stretch, rank = expand(np.where(full, 1, stops - starts))
    full, first = full[stretch], starts[stretch] + rank
    count, pattern = np.where(full, stops[stretch] - first, 1), np.where(full, -1, np.cumsum(~full) - 1)
    runs = np.stack([first // width, first % width, first % width + count, pattern], axis=1)

    # Give each partial tile the slices that reach into it.
    partial = first[~full]
    piece, rank = expand(partial.searchsorted(some1) - partial.searchsorted(some0))
    pattern = partial.searchsorted(some0)[piece] + rank
    order = pattern.argsort(kind="stable")
    return Schedule(runs, pattern[order].searchsorted(np.arange(len(partial) + 1)), source[piece[order]])


def transposed(by_query: Schedule, k_tiles: int) -> Schedule:
    """The same tiles, by key tile and then by query tile.

    Scheduling the mirrored slices would cut each at every key tile, and a staircase has a slice every few rows.
    """
    full, partial = by_query.runs[by_query.runs[:, 3] < 0], by_query.runs[by_query.runs[:, 3] >= 0]

    # A key tile's runs start and stop just where a row of full tiles differs from the row before it.
    width = k_tiles + 1
    bounds = (full[:, :1] * width + full[:, 1:3]).ravel()
    starts, stops = np.sort(np.concatenate([bounds, bounds + width])).reshape(-1, 2).T
    stretch, rank = expand(stops - starts)
    row, column = np.divmod(starts[stretch] + rank, width)
    order = column.argsort(kind="stable")
    opens, closes = order[::2], order[1::2]

    whole = stack(column[opens], row[opens], row[closes], -1)
    runs = np.concatenate([whole, stack(partial[:, 1], partial[:, 0], partial[:, 0] + 1, partial[:, 3])])
    return by_query._replace(runs=runs[np.lexsort((runs[:, 1], runs[:, 0]))])
