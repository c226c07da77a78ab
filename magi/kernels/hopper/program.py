"""The work of a pass, on a GPU."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from magi.core import core
from magi.kernels.hopper import pieces, sharing, turns
from magi.kernels.hopper.shapes import BACKWARD_QUERIES, FORWARD_QUERIES, Shape
from magi.kernels.hopper.work import Table, Work, stage_work
from magi.kernels.interface import Stages
from magi.tensors import upload

# 32-bit words in a partial tile's pattern: two for each of 256 threads.
PATTERN_WORDS = 512
_NONE = np.zeros(0, np.int32)


class Stage(NamedTuple):
    tables: tuple[Tensor, Tensor, Tensor, Tensor]  # items, runs, inner edges, patterns
    joints: Tensor | None
    key_holes: Tensor | None
    work: Work


class Program:
    """Every stage's schedule for one direction, uploaded in one copy, with no wait for the GPU."""

    def __init__(self, stages: Stages, device: torch.device, tile: tuple[int, int], backward: bool) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a mask cannot be first used while a CUDA graph is captured: run it once before")
        queries, keys, work = stage_work(stages, tile, backward)
        arrays: list[np.ndarray] = [np.zeros(len(work), np.int64), queries.edges]
        for stage, slices in zip(work, stages.slices, strict=True):
            arrays += *self._arrange(stage), stage.runs, stage.inner_edges, stage.outer_edges
            arrays += stage.member_offsets, stage.members, slices
        self._table, (counter, self.query_edges, *views) = _upload_together(arrays, device)
        self._holes = [upload(axis.holes, device) if len(axis.holes) else None for axis in (queries, *keys)]
        self.query_tiles, self.query_holes = queries.tiles, self._holes[0]

        self.stages = []
        joints: Tensor | None
        for index, stage in enumerate(work):
            items, own_runs, joints, *tables = views[9 * index : 9 * index + 9]
            patterns = items.new_empty(len(stage.member_offsets) - 1, PATTERN_WORDS)
            core().expand_patterns(*tables, patterns, tile[backward], backward)
            runs = own_runs if own_runs.numel() else tables[0]
            joints = joints if joints.numel() else None
            self.stages.append(Stage((items, runs, tables[1], patterns), joints, self._holes[1 + index], stage))

        self._home = torch.accelerator.current_stream(device.index)
        self._counters = {self._home.stream_id: counter}

    def _arrange(self, work: Work) -> tuple[Table, Table, Table]:
        """The items to run; and their runs if those are not the work's own, and their joints, or else nothing."""
        raise NotImplementedError

    def lend(self, device_index: int) -> Tensor:
        """Makes the tables safe to read from the current stream, and returns a job counter for each stage there.

        A launch leaves its counter at 0, so launches that cannot overlap share one.
        """
        if torch.cuda.is_current_stream_capturing():
            _captured.add(self)
            return self._table.new_zeros(len(self.stages))
        stream = torch.accelerator.current_stream(device_index)
        counter = self._counters.get(stream.stream_id)
        if counter is None:
            stream.wait_stream(self._home)
            for tensor in (self._table, *self._holes, *(stage.tables[3] for stage in self.stages)):
                if tensor is not None:
                    tensor.record_stream(stream)
            counter = self._counters[stream.stream_id] = self._table.new_zeros(len(self.stages))
        return counter


# A CUDA graph holds bare pointers and does not say when it dies, so what it has captured is kept for good.
_captured: set[Program] = set()
P = TypeVar("P", bound=Program)


class ForwardProgram(Program):
    def __init__(
        self, stages: Stages, device: torch.device, shape: Shape, heads: int, k_heads: int, quantized: bool
    ) -> None:
        group = heads // k_heads
        self.pack = sharing.pack_size(stages, shape, group, quantized)
        self.packs = k_heads * -(-group // self.pack)
        self._sms, self._alone, self.pieces = _sms(device.index), len(stages.slices) == 1, 0
        super().__init__(stages, device, (FORWARD_QUERIES // self.pack, shape.keys), backward=False)
        self.places = self.pieces if self._alone else self.query_tiles
        self.sharing = [sharing.share_forward(stage.work, shape, self.packs, k_heads) for stage in self.stages]

    def _arrange(self, work: Work) -> tuple[Table, Table, Table]:
        if not (self._alone and (cut := pieces.cut(work, self.packs, self._sms))):
            return work.items, _NONE, _NONE
        items, joints = cut
        self.pieces = int(joints[-1, -1])
        return items, _NONE, joints


class BackwardProgram(Program):
    def __init__(self, stages: Stages, device: torch.device, shape: Shape, ordered: bool) -> None:
        self._sms, self._ordered = _sms(device.index), ordered
        self._sharing: dict[tuple[int, int, int, bool], sharing.BackwardSharing] = {}
        super().__init__(stages, device, (BACKWARD_QUERIES, shape.keys), backward=True)

    def _arrange(self, work: Work) -> tuple[Table, Table, Table]:
        return (*turns.tables(work), _NONE) if self._ordered else (work.items, _NONE, _NONE)

    def sharing(self, stage: int, heads: int, k_heads: int, wide: bool = False) -> sharing.BackwardSharing:
        key = stage, heads, k_heads, wide
        if key not in self._sharing:
            work = self.stages[stage].work
            share = turns.share if self._ordered else sharing.share_backward
            self._sharing[key] = share(work, heads, k_heads, self._sms, wide=wide)
        return self._sharing[key]


def program(kind: Callable[..., P], stages: Stages, q: Tensor, *settings: object) -> tuple[P, Tensor]:
    """The program of this kind for q's GPU, ready for the current stream, and its job counters there."""
    index = q.get_device()
    result = stages.cached((kind, index, settings), lambda: kind(stages, q.device, *settings))
    return result, result.lend(index)


@functools.cache
def _sms(device_index: int) -> int:
    return int(torch.cuda.get_device_properties(device_index).multi_processor_count)


def _upload_together(arrays: list[np.ndarray], device: torch.device) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The arrays end to end as int32, and a flat view of each that is padded to a multiple of 16 bytes."""
    sizes = [array.size + -array.size % 4 for array in arrays]
    staging = torch.empty(sum(sizes), dtype=torch.int32, device="cpu", pin_memory=True)
    host, offset = staging.numpy(), 0
    for array, size in zip(arrays, sizes, strict=True):
        host[offset : offset + array.size] = array.ravel()
        offset += size
    table = staging.to(device, non_blocking=True)
    return table, table.split_with_sizes(sizes)
