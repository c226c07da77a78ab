"""Divides a schedule's query tiles into *chunks*, whose scores with all their keys are in memory at once.

A chunk's scores are [query tiles, rows of a tile, steps, keys of a tile]. Step i of a query tile is the i-th key tile
that it visits, so keys rise along a row, and tiles that the mask hides take no room.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from magi.arrays import Integers, rows_of
from magi.kernels.indexer.masks import IndexerMask
from magi.kernels.schedule import tables
from magi.kernels.schedule.tables import TileSchedule, Tiling

# While it is selected, a pick takes as much memory as this many scores.
SCORES_A_PICK = 8


class ScoreTiles(NamedTuple):
    """A chunk's tiles, in contiguous int32 tensors. A query tile with fewer steps ends with key tiles of width 0."""

    q_starts: Tensor  # [query tiles]
    heights: Tensor
    k_starts: Tensor  # [query tiles, steps]
    widths: Tensor
    bitmask: Tensor  # Where the tile's bits are in `bitmasks`, or -1 if it needs none.
    bitmasks: Tensor


class ScoreChunk(NamedTuple):
    tiles: ScoreTiles
    rows: Tensor  # Its queries,
    places: Tensor  # and where they are among the rows of its tiles.


def chunks(
    mask: IndexerMask, tiling: Tiling, device: torch.device, picks: int, most_scores: int
) -> Iterator[ScoreChunk]:
    """Each has at least one query tile. Tiles without a visible pair are in none."""
    schedule = mask.schedules(tiling, device)[0]
    arrays, steps, row_edges = mask.cached((chunks, tiling), lambda: _describe(schedule))
    q_starts, heights, firsts, stops, run_ends, rows, places = mask.uploaded((chunks, tiling), device, lambda: arrays)
    start = 0
    while start < len(steps):
        most = int(steps[start])
        columns = most * tiling.keys
        room = most_scores // (tiling.queries * (columns + SCORES_A_PICK * min(picks, columns)))
        # Tiles with under half as many steps wait for the next chunk, so that at most half of the scores are padding.
        stop = start + max(int((2 * steps[start : start + room] >= most).sum()), 1)

        wanted = firsts[start:stop, None] + torch.arange(most, device=device)
        step = wanted.minimum(stops[start:stop, None] - 1)
        run = torch.searchsorted(run_ends, step, right=True)
        runs = schedule.runs.view(-1, tables.RUN_WORDS)[run]
        key_tiles = runs[..., tables.STOP] - (run_ends[run] - step)
        k_starts, padding = schedule.k_edges[key_tiles], wanted != step
        widths = (schedule.k_edges[key_tiles + 1] - k_starts).masked_fill_(padding, 0)
        bitmask = runs[..., tables.BITMASK].clamp_min(-1).masked_fill_(padding, -1).contiguous()

        tiles = ScoreTiles(q_starts[start:stop], heights[start:stop], k_starts, widths, bitmask, schedule.bitmasks)
        own = slice(row_edges[start], row_edges[stop])
        yield ScoreChunk(tiles, rows[own], places[own] - start * tiling.queries)
        start = stop


def _describe(schedule: TileSchedule) -> tuple[list[np.ndarray], Integers, list[int]]:
    """Sorts the query tiles by their steps, the most first. All runs' steps are numbered end to end.

    Returns the tables for the device, each tile's steps, and where each tile's rows start among all.
    """
    assert schedule.host is not None
    descriptors, runs = (x.astype(np.int64) for x in schedule.host)
    busy = descriptors[descriptors[:, tables.STEPS] > 0]
    busy = busy[(-busy[:, tables.STEPS]).argsort(kind="stable")]
    starts, heights, steps = busy[:, tables.START], busy[:, tables.ROWS], busy[:, tables.STEPS]
    run_ends = (runs[:, tables.STOP] - runs[:, tables.FIRST]).cumsum()
    stops = run_ends[busy[:, tables.STOP_RUN] - 1]
    rows, places = rows_of(starts, heights), rows_of(np.arange(len(busy)) * schedule.tiling.queries, heights)
    arrays = [starts.astype(np.int32), heights.astype(np.int32), stops - steps, stops, run_ends, rows, places]
    return arrays, steps, [0, *heights.cumsum().tolist()]
