"""One rank's side of a route, as plain data: which rows go where, and in which order their copies are added.

A *run* is a row (start, stop, rank) of an array: this rank's rows `start` to `stop - 1` go to that rank.
"""

import operator
from collections.abc import Iterable
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from magi.arrays import rows_of

Ints: TypeAlias = NDArray[np.int64]
Sends: TypeAlias = Iterable[tuple[int, int, int | Iterable[int]]]


def read_sends(sends: Sends, world_size: int) -> tuple[Ints, int]:
    """Checks `sends`. Returns its runs, as rows of (start, stop, rank), and its largest stop."""
    if not isinstance(sends, Iterable):
        raise TypeError(f"sends must be a list of (start, stop, ranks), got {sends!r}")
    runs: list[tuple[int, int, int]] = []
    extent = 0
    for number, entry in enumerate(sends):
        try:
            start, stop, listed = entry
            start, stop, ranks = operator.index(start), operator.index(stop), _integers(listed)
        except (TypeError, ValueError):
            raise TypeError(f"sends[{number}] must be (start, stop, ranks), all integers, got {entry!r}") from None
        if not 0 <= start <= stop < 2**63:
            raise ValueError(f"sends[{number}] must have 0 <= start <= stop < 2**63, got {entry!r}")
        if not all(0 <= rank < world_size for rank in ranks):
            raise ValueError(f"sends[{number}] must name ranks of the group, 0 to {world_size - 1}, got {entry!r}")
        runs += [(start, stop, rank) for rank in ranks]
        extent = max(extent, stop)
    return np.array(runs, dtype=np.int64).reshape(-1, 3), extent


def _integers(value: Any) -> list[int]:
    several = isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0  # A 0-D tensor only looks iterable.
    return [operator.index(item) for item in (value if several else [value])]


def count_by_rank(runs: Ints, world_size: int) -> Ints:
    """How many rows go to each rank."""
    counts = np.zeros(world_size, dtype=np.int64)
    np.add.at(counts, runs[:, 2], runs[:, 1] - runs[:, 0])
    return counts


class Traffic:
    """What one rank sends and receives in a cast. A reduce moves the same rows the other way.

    A *copy* is one row on its way to one rank. Copies are numbered by rank, and then in listed order.
    """

    def __init__(self, runs: Ints, receive_counts: Ints, extent: int) -> None:
        self.runs = runs[np.argsort(runs[:, 2], kind="stable")]
        self.send_counts: list[int] = count_by_rank(runs, len(receive_counts)).tolist()
        self.receive_counts: list[int] = receive_counts.tolist()
        self.received = sum(self.receive_counts)
        self.extent = extent

    @cached_property
    def rows(self) -> Ints:
        """The row of each copy."""
        return rows_of(self.runs[:, 0], self.runs[:, 1] - self.runs[:, 0])

    def reversed(self) -> "Traffic":
        """The cast that brings the copies back to their owners."""
        stops = np.cumsum(self.receive_counts)
        runs = np.stack([stops - self.receive_counts, stops, np.arange(len(stops))], axis=1)
        return Traffic(runs, np.array(self.send_counts), self.received)

    @cached_property
    def contiguous_rows(self) -> slice | None:
        """The rows to send as one slice, if they are already in the order of their copies and so need no packing."""
        runs = self.runs[self.runs[:, 0] < self.runs[:, 1]]
        if (runs[1:, 0] != runs[:-1, 1]).any():
            return None
        return slice(int(runs[0, 0]), int(runs[-1, 1])) if len(runs) else slice(0, 0)

    @cached_property
    def spans(self) -> Ints:
        """The (start, stop) of the copies' rows, in the copies' order: one for each run, or one for all."""
        whole = self.contiguous_rows
        return self.runs[:, :2] if whole is None else np.array([[whole.start, whole.stop]])

    def reduction_tree(self) -> list[tuple[Ints, Ints]]:
        """Rounds of (targets, sources) that sum each row's copies as a binary tree.

        Every round but the last adds copies to copies; the last adds copies to rows. No round names a target twice,
        so the order of a sum is fixed, and a row with n copies takes only log n rounds.
        """
        copies = np.argsort(self.rows, kind="stable")
        rounds: list[tuple[Ints, Ints]] = []
        while True:
            rows = self.rows[copies]
            places = np.arange(len(rows))
            firsts = np.maximum.accumulate(np.where(np.diff(rows, prepend=-1) != 0, places, 0))
            odd = (places - firsts) % 2 == 1
            if not odd.any():
                copies = np.sort(copies)
                return [*rounds, (self.rows[copies], copies)]
            rounds.append((copies[places[odd] - 1], copies[odd]))
            copies = copies[~odd]
