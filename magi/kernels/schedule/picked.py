"""Builds schedules from `indices` on their device, in each call. The host never reads them.

The host builds the mask's own schedule once, in tiles that lie within blocks (envelope.py). Each call then keeps, for
each mask head, the steps whose key block is listed for their query block, each as a run of its own. The descriptors'
order, the edges and the bitmasks stay the mask's; a back end may then ask for the longest descriptors first.
"""

import math

import numpy as np
import torch
from torch import Tensor

from magi import core
from magi.arrays import expand, groups
from magi.kernels import picks
from magi.kernels.interface import Options
from magi.kernels.schedule import picked_torch, tables
from magi.kernels.schedule.envelope import Envelope, envelope_of
from magi.kernels.schedule.lists import Lists
from magi.kernels.schedule.stages import Stages
from magi.kernels.schedule.tables import Hints, HostTables, TileSchedule, Tiling

# A tile lies within a block, so with smaller ones nearly all of a step is wasted, and gathering is faster.
SMALLEST_BLOCK = 16
# The CUDA builder's bits grow with the square of the tokens. It may always have this many words of them, and more only
# while they take less room than the other builder needs, which is about this many words for each run.
FREE_WORDS, WORDS_A_RUN = 2**24, 32


def block_refusal(q: Tensor, v: Tensor, options: Options) -> str | None:
    if (size := picks.smallest_block(options)) < SMALLEST_BLOCK:
        return f"block gives blocks of {size} tokens; it needs {SMALLEST_BLOCK} or more on each side"
    return None


def narrowed(stages: Stages, options: Options, *, ordered: bool = False) -> Stages:
    """The stages, with only the tiles that `options.indices` lists, if there are any. See tables.py for `ordered`."""
    return stages if options.indices is None else PickedStages(envelope_of(stages, options), options.indices, ordered)


def _ranges(whole: HostTables, most: int) -> tables.Table:
    """The first and the stop of each descriptor's range. The last ranges matter most, so the first is the short one."""
    ends = np.append(0, whole.runs[:, tables.STOP])[whole.descriptors[:, tables.STOP_RUN]]
    _, firsts, counts = groups(ends)
    owner, rank = expand(counts)
    stops = counts[owner] - (counts[owner] - 1 - rank) // most * most
    return np.asarray(firsts[owner, None] + np.column_stack([np.maximum(stops - most, 0), stops]), np.int32)


class PickedStages(Stages):
    def __init__(self, envelope: Envelope, indices: Tensor, ordered: bool) -> None:
        super().__init__(envelope.q_len, envelope.k_lens)
        self._envelope, self._indices, self._ordered = envelope, indices, ordered
        self.mask_heads = indices.shape[1]

    @property
    def typical(self) -> Envelope:
        return self._envelope

    def positions(self, device: torch.device) -> list[Tensor]:
        return self._envelope.positions(device)

    def schedules(self, tiling: Tiling, device: torch.device) -> list[TileSchedule]:
        return self.cached(tiling, lambda: self.build(tiling, native=core.serves(device) and not self._ordered))

    def build(self, tiling: Tiling, *, native: bool) -> list[TileSchedule]:
        """By torch operations; or with `native`, if its bits fit, by csrc/schedule/picked.cu, which cannot order."""
        envelope, indices, schedules = self._envelope, self._indices, []
        whole = envelope.schedules(tiling, indices.device)
        expected = envelope.cached((Hints, tiling, indices.shape[2]), lambda: self._expect(whole))
        for stage, (schedule, (capacity, hints)) in enumerate(zip(whole, expected, strict=True)):
            if (runs := capacity * self.mask_heads) >= 2**31:
                raise ValueError(
                    f"indices of shape {tuple(indices.shape)} can list {runs} tiles; the most is 2**31 - 1"
                )
            if native and self._words_of_bits(schedule) <= max(FREE_WORDS, WORDS_A_RUN * runs):
                descriptors, own_runs = self._build_natively(stage, schedule, runs)
            else:
                descriptors, own_runs = picked_torch.build(envelope, stage, schedule, indices, ordered=self._ordered)
            schedules.append(schedule._replace(descriptors=descriptors, runs=own_runs, hints=hints, host=None))
        return schedules

    def longest_first(self, stage: int, schedule: TileSchedule, most: int) -> TileSchedule:
        """That stage's schedule, with each range of up to `most` descriptors sorted by their steps. It is not ordered.

        A range is neighbours that end at the same inner tile in the mask, so documents stay together for L2.
        """
        tiling, device = schedule.tiling, schedule.runs.device

        def arrays() -> list[tables.Table]:
            whole = self._envelope.schedules(tiling, device)[stage].host
            assert whole is not None
            return [_ranges(whole, most)]

        (ranges,) = self._envelope.uploaded(("ranges to sort", stage, tiling, most), device, arrays)
        descriptors = torch.empty_like(schedule.descriptors)
        core.core().sort_picked(schedule.descriptors, ranges, descriptors)
        return schedule._replace(descriptors=descriptors)

    def _words_of_bits(self, whole: TileSchedule) -> int:
        """A bit for each mask head, query tile and key block, in rows of the outer side."""
        tiles, blocks = len(whole.q_edges) - 1, self._envelope.blocks
        rows, columns = (blocks, tiles) if whole.tiling.by_key else (tiles, blocks)
        return self.mask_heads * rows * -(-columns // 32)

    def _build_natively(self, stage: int, whole: TileSchedule, capacity: int) -> tuple[Tensor, Tensor]:
        envelope, indices, by_key = self._envelope, self._indices, whole.tiling.by_key

        def arrays() -> list[tables.Table]:
            queries, keys = envelope.axes(whole.tiling)
            blocks = envelope.query_blocks[queries.edges[:-1]], envelope.key_blocks[stage][keys[stage].edges[:-1]]
            return [x.astype(np.int32) for x in blocks]

        query_blocks, key_blocks = envelope.uploaded(("blocks of tiles", stage, whole.tiling), indices.device, arrays)
        scratch = indices.new_zeros(1 + self._words_of_bits(whole))
        descriptors = indices.new_empty(self.mask_heads, *whole.descriptors.shape[1:])
        runs = indices.new_empty(capacity * tables.RUN_WORDS)
        sources = indices, query_blocks, key_blocks, envelope.blocks, by_key, whole.descriptors, whole.runs
        core.core().build_picked(*sources, descriptors, runs, scratch)
        return descriptors, runs

    def _expect(self, whole: list[TileSchedule]) -> list[tuple[int, Hints]]:
        """For each stage: the most steps that a mask head can have, and hints as if picks were spread evenly."""
        envelope, picks = self._envelope, self._indices.shape[2]
        parts = [picked_torch.parts_of(envelope, stage, schedule) for stage, schedule in enumerate(whole)]
        capacities = [int(np.minimum(own.steps, Lists.most(own.longest, picks)).sum()) for own in parts]

        # The stages share a query tile's picks.
        steps = np.sum([own.steps for own in parts], axis=0)
        blocks = len(np.unique(np.concatenate(envelope.key_blocks)))
        tiles_a_block = sum(len(x.k_edges) - 1 for x in whole) / max(blocks, 1)
        share = np.minimum(steps, picks * tiles_a_block).sum() / max(steps.sum(), 1)
        estimates = [[math.ceil(count * share) for count in x.hints.steps] for x in whole]
        return [
            (capacity, Hints(own, sum(own), schedule.hints.reach, aligned=False, nested=False))
            for capacity, own, schedule in zip(capacities, estimates, whole, strict=True)
        ]
