"""Unions of tight slices, as tight and disjoint slices.

Where two slices overlap, the smaller gives way: it tends to vanish, while the larger would fall to pieces.
"""

import numpy as np

from magi.arrays import expand
from magi.mask.overlaps import candidates, overlaps
from magi.mask.slices import LIMIT, Integers, areas, meet_at, tighten

# More candidates for overlap than this, for each slice, are too many to list at once.
CROWDED = 64


def union(a: Integers, b: Integers) -> Integers:
    """The union of two arrays that are each disjoint."""
    _, i, j = overlaps(a, b)
    a_yields = areas(a)[i] < areas(b)[j]
    j = j + len(a)
    return _give_way(np.concatenate([a, b]), np.where(a_yields, i, j), np.where(a_yields, j, i))


def disjoint(slices: Integers) -> Integers:
    """The union of any slices."""
    if _in_reading_order(slices) or _in_reading_order(slices := _sorted(slices)):
        return slices
    if sum(runs.counts.sum() for runs in candidates(slices, slices)) > CROWDED * len(slices):
        half = len(slices) // 2
        return union(disjoint(slices[:half]), disjoint(slices[half:]))
    _, i, j = overlaps(slices, slices)
    area = areas(slices)
    yields = (area[i] < area[j]) | ((area[i] == area[j]) & (i > j))
    return _give_way(slices, i[yields], j[yields])


def _sorted(slices: Integers) -> Integers:
    return slices.take(np.argsort(slices[:, 0] * LIMIT + slices[:, 2], kind="stable"), axis=0)


def _in_reading_order(slices: Integers) -> bool:
    """Whether each slice is below the one before, or on the same rows to its right: a quick proof of no overlap."""
    this, after = slices[:-1].T, slices[1:].T
    beside = (after[0] == this[0]) & (after[1] == this[1]) & (after[2] >= this[3])
    return bool((beside | (after[0] >= this[1])).all())


def _give_way(slices: Integers, losers: Integers, winners: Integers) -> Integers:
    """Takes `slices[winners[n]]` out of `slices[losers[n]]`, for all n."""
    done, pieces = [], slices
    while True:
        counts = np.bincount(losers, minlength=len(pieces))
        done.append(pieces[counts == 0])
        if not len(losers):
            return _sorted(np.concatenate(done))

        # Cutting out each piece's middle winner leaves about half of the others to either side.
        winners = winners[np.lexsort((slices[winners, 2], slices[winners, 0], losers))]
        first, cut = np.cumsum(counts) - counts, np.flatnonzero(counts)
        pieces, parent = _outside(pieces[cut], slices[winners[first[cut] + counts[cut] // 2]])

        # The new pieces inherit the winners that still touch them.
        parent = cut[parent]
        losers, rank = expand(counts[parent])
        _, losers, winners = meet_at(pieces, losers, slices, winners[first[parent[losers]] + rank])


def _outside(slices: Integers, holes: Integers) -> tuple[Integers, Integers]:
    """Each slice less the hole that overlaps it, in up to six pieces, and the slice that each piece came from."""
    rest, pieces, parents = slices.copy(), [], []
    # A band's bounds are inclusive, unlike those of rows and keys.
    for low, high, step in ((0, 1, 0), (2, 3, 0), (4, 5, 1)):
        for ours, theirs, shift in ((high, low, -step), (low, high, step)):
            piece = rest.copy()
            piece[:, ours] = holes[:, theirs] + shift
            piece, parent = tighten(piece)
            pieces.append(piece)
            parents.append(parent)
        rest[:, low] = np.maximum(rest[:, low], holes[:, low])
        rest[:, high] = np.minimum(rest[:, high], holes[:, high])
    return np.concatenate(pieces), np.concatenate(parents)
