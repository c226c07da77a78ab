"""Deterministic backward: jobs add to a tile of dq in the order in which they start.

That order is chosen so that few jobs wait, and yet a job follows the one before it closely enough to share L2.
"""

import numpy as np

from magi.core import core
from magi.kernels.hopper.sharing import DOWN, UP, BackwardSharing, even_section, share_backward
from magi.kernels.hopper.work import COLUMNS, FIRST_RUN, STEPS, STOP_RUN, TILE, Table, Work

# Mean steps of an item: below the first, documents are short; above the second, a job's heads drift out of L2.
SHORT, LONG = 32, 60


def tables(work: Work) -> tuple[Table, Table]:
    """The items and runs of an ordered schedule: see Turns in csrc/attention/scheduler.h."""
    items = work.items.copy()
    busy, first, stop = _reach(work)
    if _walks_up(work, first, stop):
        # Documents keep their places. In each, the last key tile goes first.
        document = np.zeros(len(items), np.int64)
        document[busy] = np.cumsum(first >= np.maximum.accumulate(np.concatenate([(0,), stop[:-1]])))
        items = items[np.lexsort((-items[:, TILE], np.cumsum(np.diff(document, prepend=0) != 0)))]
    items, runs = (np.frombuffer(table, np.int32) for table in core().order_turns(items, work.runs.copy()))
    return items.reshape(-1, COLUMNS), runs


def share(work: Work, heads: int, k_heads: int, sms: int, *, wide: bool) -> BackwardSharing:
    """For the schedule that `tables` makes."""
    splits, walk, _, section = share_backward(work, heads, k_heads, sms, wide=wide)
    busy, first, stop = _reach(work)
    if _walks_up(work, first, stop):
        if splits == 1 and heads // k_heads % 2 == 0 and work.items[busy, STEPS].mean() > LONG:
            splits = 2
        return BackwardSharing(splits, UP, False, even_section(k_heads * splits, section if wide else splits))
    # Jobs that start at the same tile wait in a line, so more heads at once make shorter lines.
    if _rectangles(first, stop):
        return BackwardSharing(splits, DOWN, True, even_section(k_heads * splits, 4))
    return BackwardSharing(splits, walk, True, even_section(k_heads * splits, max(section, 8 * splits)))


def _reach(work: Work) -> tuple[np.ndarray, Table, Table]:
    """The items with steps, by key tile; and the query tiles where each starts and stops."""
    by_tile = work.items[:, TILE].argsort()
    busy, runs = by_tile[work.items[by_tile, STEPS] > 0], work.runs.reshape(-1, 4)
    return busy, runs[work.items[busy, FIRST_RUN], 1], runs[work.items[busy, STOP_RUN] - 1, 2]


def _mostly_equal(ends: Table) -> bool:
    return 2 * int((ends[1:] == ends[:-1]).sum()) > len(ends)


def _rectangles(first: Table, stop: Table) -> bool:
    """Whether a document's jobs all have the same queries."""
    return _mostly_equal(first) and len(np.unique(first)) <= 2 * len(np.unique(stop))


def _walks_up(work: Work, first: Table, stop: Table) -> bool:
    """Walking up from the diagonal, a job is a tile behind the next key tile's and never waits for it.

    But then a document's longest job starts last, which one document cannot afford, nor short ones.
    """
    if len(first) == 0 or work.nested or _rectangles(first, stop):
        return False
    return not (_mostly_equal(stop) and (stop - first).mean() < SHORT)
