"""Where to cut the queries and the keys into tiles."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from magi.arrays import Arrays, condensed, rows_of, unite
from magi.kernels.interface import Stages
from magi.mask.slices import Integers


class Axis(NamedTuple):
    """The tiles of one side of a mask. Tile i holds the rows from `edges[i]` to `edges[i + 1]`."""

    edges: Integers
    # Rows that no pair uses, yet share a tile with rows that are used. They may hold NaN, and 0 x NaN is NaN.
    holes: Integers

    @property
    def tiles(self) -> int:
        return len(self.edges) - 1

    def divided(self, tile: int) -> "Axis":
        """With each tile cut into tiles of at most `tile` rows."""
        return Axis(_edges(self.edges, tile), self.holes)


def documents(q0: Integers, q1: Integers, k0: Integers, k1: Integers) -> Arrays:
    """The blocks on the diagonal that these rectangles form, as rectangles again."""
    if len(q0) < 2:
        return q0, q1, k0, k1
    if (q0[1:] < q0[:-1]).any():
        order = q0.argsort(kind="stable")
        q0, q1, k0, k1 = q0[order], q1[order], k0[order], k1[order]
    q_end, k_end = np.maximum.accumulate(q1), np.maximum.accumulate(k1)
    k_start = np.minimum.accumulate(k0[::-1])[::-1]
    opens = np.ones(len(q0) + 1, bool)
    opens[1:-1] = (q_end[:-1] <= q0[1:]) & (k_end[:-1] <= k_start[1:])
    first, last = opens[:-1], opens[1:]
    return q0[first], q_end[last], k_start[first], k_end[last]


def cut(length: int, tile: int, used: Integers, starts: Integers) -> Axis:
    """Tiles of at most `tile` rows, begun afresh at `starts` and around the gaps between the ranges `used`."""
    firsts, stops = unite(used[:, 0], used[:, 1], touching=True)

    # Cutting at many short gaps would leave tiles nearly empty, so those become holes instead.
    holes, most_gaps = firsts[:0], length // tile + 2
    if len(firsts) >= most_gaps:
        stops, firsts = np.append(0, stops), np.append(firsts, length)
        gaps = firsts - stops
        short = (gaps < tile) & (np.count_nonzero(gaps) > most_gaps)
        holes, stops, firsts = rows_of(stops[short], gaps[short]), stops[~short], firsts[~short]

    cuts = np.concatenate([(0, length), starts, firsts, stops])
    cuts.sort()
    return Axis(_edges(cuts, tile), holes)


def partition(stages: Stages, tile: tuple[int, int]) -> tuple[Axis, list[Axis]]:
    """Tiles for the queries, which all stages share, and for each stage's keys. One size divides the other."""
    larger = max(tile)
    queries, keys = stages.cached(("partition", larger), lambda: _partition(stages, larger))

    def sized(axis: Axis, size: int) -> Axis:
        return axis if size == larger else axis.divided(size)

    return sized(queries, tile[0]), [sized(axis, tile[1]) for axis in keys]


def _partition(stages: Stages, tile: int) -> tuple[Axis, list[Axis]]:
    def with_runs(starts: Integers, used: Integers) -> Integers:
        """The planner cuts long runs in whole tiles, so under a plan a stretch of such a length starts afresh too."""
        if len(stages.slices) == 1:
            return starts
        ends = np.unique(used)
        return np.concatenate([starts, ends[:-1][np.diff(ends) % tile == 0]])

    q_starts, keys = [], []
    for slices, length in zip(stages.slices, stages.k_lens, strict=True):
        # A document of under half a tile does better sharing one with its neighbours.
        q0, q1, k0, k1 = condensed(documents, *slices.T[:4])
        large = np.maximum(q1 - q0, k1 - k0) > tile // 2
        q_starts.append(q0[large])
        keys.append(cut(length, tile, slices[:, 2:4], with_runs(k0[large], slices[:, 2:4])))
    rows = [slices[:, :2] for slices in stages.slices]
    used = np.concatenate(rows) if len(rows) > 1 else rows[0]
    return cut(stages.q_len, tile, used, with_runs(q_starts[0], used)), keys


def _edges(cuts: Integers, tile: int) -> Integers:
    """Divides the stretches between rising cuts into tiles."""
    return np.concatenate([rows_of(cuts[:-1], (cuts[1:] - cuts[:-1] + (tile - 1)) // tile, tile), cuts[-1:]])


def fill_holes(x: Tensor, holes: Tensor | None) -> Tensor:
    """`x`, or a copy with zeros in the rows `holes`."""
    return x if holes is None else x.index_fill(0, holes, 0)


def readable(x: Tensor, holes: Tensor | None = None) -> Tensor:
    """`x` with zeros in its holes, or a copy if the copy engine cannot read it: that needs dense, aligned rows.

    A wrapper, such as the result of a functional collective, has the address 0.
    """
    if holes is not None:
        x = fill_holes(x, holes)
    row, head, column = x.stride()
    if column == 1 and row and head and not (row | head) & 7 and (address := x.data_ptr()) and not address & 15:
        return x
    return x.clone(memory_format=torch.contiguous_format)
