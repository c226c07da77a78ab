"""A stage's schedule as the kernels read it, on the host.

A job keeps one tile of the outer side and steps through rows of the inner side. The queries are the outer side for
`out` and dq, and the keys are for dk and dv.
"""

from typing import NamedTuple

import numpy as np

from magi.kernels.schedule import schedule, transposed
from magi.kernels.tiling import Axis, cut
from magi.mask.slices import LIMIT, Integers, stack

# A split job keeps at least this many steps.
FEWEST_STEPS = 8

_EVERYTHING = np.array([[0, LIMIT, 0, LIMIT, -LIMIT, LIMIT]])


class Work(NamedTuple):
    """One head's work."""

    # An outer tile's (first row, rows, first run, last run, steps), the longest first.
    items: Integers
    # (until, end, width, pattern): the item's step s, up to `until`, takes `width` rows from
    # `end - (until - s) * inner`. Either the width is `inner`, all pairs are visible and `pattern` is negative, or
    # the run is one step. A spare run comes last, as the kernels read one ahead.
    runs: Integers
    # A pattern's (first outer row, first inner row, width, first member, stop member).
    patterns: Integers
    members: Integers  # Indices of `slices`.
    slices: Integers  # With the outer side first.


class Load(NamedTuple):
    """How much work one head has."""

    items: int
    busy: int  # The items that have steps.
    longest: int
    total: int


def stage_work(slices: Integers, queries: Axis, keys: Axis, outer: int, inner: int, *, by_key: bool) -> Work:
    if by_key:
        outer_edges, inner_edges = _finer(keys, outer), _finer(queries, inner)
        found, offsets, members = transposed(schedule(slices, inner_edges, outer_edges), len(outer_edges) - 1)
        slices = slices[:, [2, 3, 0, 1, 5, 4]] * (1, 1, 1, 1, -1, -1)
    else:
        outer_edges, inner_edges = _finer(queries, outer), _finer(keys, inner)
        found, offsets, members = schedule(slices, outer_edges, inner_edges)
    tile, start, stop, partial = found[:, 0], inner_edges[found[:, 1]], inner_edges[found[:, 2]], found[:, 3] >= 0

    # Full tiles may be short. So a run of them becomes whole steps, and a rest whose pattern hides nothing else.
    whole = np.where(partial, 0, (stop - start) // inner)
    rest = start + whole * inner
    masked = rest < stop
    first_member = np.where(partial, offsets[found[:, 3]], len(members))
    stop_member = np.where(partial, offsets[found[:, 3] + 1], len(members) + 1)
    patterns = stack(outer_edges[tile], rest, stop - rest, first_member, stop_member)[masked]
    both = stack(whole, rest, inner, -1, masked, rest + inner, stop - rest, masked.cumsum() - 1).reshape(-1, 4)
    runs, tile = both[both[:, 0] > 0], tile.repeat(2)[both[:, 0] > 0]

    first_run = tile.searchsorted(np.arange(len(outer_edges)))
    before = np.concatenate([(0,), runs[:, 0].cumsum()])
    runs[:, 0] = before[1:] - before[first_run[tile]]
    items = stack(outer_edges[:-1], np.diff(outer_edges), first_run[:-1], first_run[1:] - 1, np.diff(before[first_run]))
    return Work(
        items[np.argsort(-items[:, 4], kind="stable")],
        np.concatenate([runs, [(0, 0, 0, -1)]]),
        patterns,
        np.append(members, len(slices)),
        np.concatenate([slices, _EVERYTHING]),
    )


def load_of(work: Work) -> Load:
    steps = work.items[:, 4]
    return Load(len(steps), int(np.count_nonzero(steps)), int(steps.max(initial=0)), int(steps.sum()))


def parts(loads: list[Load], heads: int, multiprocessors: int) -> int:
    """How many jobs share an item's steps. More than one only where the items alone would leave the chip half idle."""
    jobs = max(load.items for load in loads) * heads
    longest = max(load.longest for load in loads)
    return max(1, min(2 * multiprocessors // max(jobs, 1), longest // FEWEST_STEPS))


def section(load: Load, heads: int, k_heads: int, multiprocessors: int) -> int:
    """How many heads go at a time: few, so that what they read stays in L2, yet enough to outlast their longest job."""
    group = heads // k_heads
    wanted = min(k_heads, -(-2 * load.longest * multiprocessors // max(load.total * group, 1)))
    return group * next(size for size in range(max(wanted, 1), k_heads + 1) if k_heads % size == 0)


def _finer(axis: Axis, tile: int) -> Integers:
    length = int(axis.edges[-1])
    return cut(length, tile, np.array([[0, length]]), axis.edges).edges
