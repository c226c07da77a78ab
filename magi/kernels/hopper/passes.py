"""Allocates what the kernels write, and launches them."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from magi.core import sm90
from magi.kernels.hopper import launches, quantizer, tile64
from magi.kernels.hopper.tuning import BACKWARD_QUERIES, CONSUMER_WARPS, FORWARD_QUERIES, KernelShape, shape_for
from magi.kernels.interface import BYTES, Options, Pair, Scales, SmMargin
from magi.kernels.operands import clear_padding, readable, without_padding
from magi.kernels.schedule.picked import narrowed
from magi.kernels.schedule.stages import Stages
from magi.kernels.schedule.tables import TileSchedule
from magi.tensors import current_stream


def margin_arguments(margin: SmMargin | None) -> tuple[int, int, Callable[[], None] | None]:
    return (margin.sms, margin.stream.cuda_stream, margin.launched) if margin else (0, 0, None)


class Forward:
    def __init__(self, q: Tensor, v_dim: int, stages: Stages, options: Options) -> None:
        tokens, heads, dim = q.shape
        self.q, self.stages, self.options = readable(q), narrowed(stages, options), options
        self.shape = cast("KernelShape", shape_for(dim, v_dim))
        self.out, self.lse = q.new_empty(tokens, heads, v_dim), q.new_empty(tokens, heads, dtype=torch.float32)
        self.partials: Tensor | None = None

    def run(self, stage: int, *keys: Tensor, margin: SmMargin | None = None) -> None:
        k, v = keys
        schedule, options = self._schedule(stage, k), self.options
        k, v = readable(k), readable(v, schedule.padding_keys)
        self._launch(stage, k, v, (None, None, None), margin)
        if schedule.shared_queries is not None:
            tensors = self.q, k, v, self.out, self.lse, options.sink, schedule.counts, schedule.shared_queries
            sm90().redo_forward(*tensors, options.scale, options.softcap or 0.0)

    def _schedule(self, stage: int, k: Tensor) -> TileSchedule:
        if stage == 0:
            heads, quantized = (self.q.shape[1], k.shape[1]), bool(self.options.quantize)
            self.shape = tile64.forward_shape(self.stages, self.options, self.shape, *heads, k.device)
            own = self.launches = launches.forward(self.stages, k.device, self.shape, *heads, quantized)
            if all(own.partials):
                self.partials = self.lse.new_empty(*own.partials, FORWARD_QUERIES * (self.shape.value_dim + 8))
        return self.launches.schedules[stage]

    def _launch(
        self, stage: int, k: Tensor, v: Tensor, scales: tuple[Tensor | None, ...], margin: SmMargin | None
    ) -> None:
        own, options = self.launches, self.options
        tensors = self.q, k, v, self.out, self.lse, self.partials, options.sink, options.max_logits, *scales
        tables = *own.schedules[stage].tables, own.combine_list, launches.counter(k.device)
        settings = options.scale, options.softcap or 0.0, self.shape.key_dim, own.pack, *own.configs[stage]
        launch = sm90().forward_tile64 if self.shape.tile64 else sm90().forward
        launch(*tensors, *tables, *settings, *margin_arguments(margin))

    def finish(self) -> tuple[Tensor, Tensor]:
        return clear_padding(self.out, self.launches.schedules[0].padding_queries), self.lse


class QuantizedForward(Forward):
    """Its values are finite bytes, so documents that share a tile need nothing redone."""

    def __init__(self, q: Tensor, stages: Stages, options: Options, scales: Scales) -> None:
        super().__init__(q, q.shape[2], stages, options)
        self.scales = scales

    def run(self, stage: int, *keys: Tensor, margin: SmMargin | None = None) -> None:
        schedule, alone = self._schedule(stage, keys[0]), len(self.stages.k_lens) == 1
        keys = *keys[:2], without_padding(keys[2], schedule.padding_keys)  # They may be another document's keys.
        # With several stages, transfers still read k.
        k, v, tile_scales = quantizer.tile_keys(keys, schedule.k_edges, self.shape.keys, in_place=alone)
        self._launch(stage, k, v, (*self.scales, tile_scales), margin)


class RoundingForward(QuantizedForward):
    """Of one stage, whose k and v are not bytes yet."""

    def __init__(
        self, q: Tensor, stages: Stages, options: Options, scales: Scales, key_rows: Tensor, short: Tensor
    ) -> None:
        super().__init__(q, stages, options, scales)
        self.key_rows, self.short = key_rows, short

    def run(self, stage: int, *keys: Tensor, margin: SmMargin | None = None) -> None:
        (k, v), dtype = keys, BYTES[cast("str", self.options.quantize)]
        schedule = self._schedule(stage, k)
        scales = Scales(self.scales.table, without_padding(self.key_rows, schedule.padding_keys))
        k, v, tile_scales = quantizer.quantize_tiles(k, v, scales, self.short, dtype, schedule.k_edges, self.shape.keys)
        self._launch(stage, k, v, (*self.scales, tile_scales), margin)


class Backward:
    follower: torch.cuda.Stream | None = None

    def __init__(
        self, q: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, stages: Stages, options: Options
    ) -> None:
        self.stages, self.options = narrowed(stages, options, ordered=options.deterministic), options
        shape = cast("KernelShape", shape_for(q.shape[2], out.shape[2]))
        self.shape = tile64.backward_shape(self.stages, options, shape, q.device)
        self.schedules = launches.backward_schedules(self.stages, q.device, self.shape)
        self.q_edges, self.padding = self.schedules[0].q_edges, self.schedules[0].padding_queries
        self.q, self.dout = readable(q, self.padding), readable(dout, self.padding)
        # For each head and query tile: the fp32 accumulator of dQ, each row's lse and D, and the accumulator's state.
        self.scratch = lse.new_empty(q.shape[1], self.q_edges.numel() - 1, BACKWARD_QUERIES * (shape.key_dim + 2) + 1)
        lse, dlse = lse.contiguous(), None if dlse is None else dlse.contiguous()
        self.dsink = None if options.sink is None else torch.empty_like(lse)
        tensors = readable(out), self.dout, lse, dlse, options.sink, self.dsink
        sm90().preprocess_backward(*tensors, self.q_edges, self.scratch)

    def lead(self, stream: torch.cuda.Stream) -> None:
        self.follower = stream

    def run(
        self, stage: int, k: Tensor, v: Tensor, *, into: Sequence[Tensor] | None = None, margin: SmMargin | None = None
    ) -> Pair:
        (heads, q_tiles, _), (_, k_heads, dim), options = self.scratch.shape, k.shape, self.options
        schedule, config, accumulated = launches.backward(
            self.stages,
            stage,
            self.schedules[stage],
            heads,
            k_heads,
            fp32=bool(into),
            deterministic=options.deterministic,
            tile64=self.shape.tile64,
        )
        padding = schedule.padding_keys
        dk, dv = into or (k.new_empty(k.shape), v.new_empty(v.shape))
        accumulators = self.scratch.new_empty(len(accumulated), k_heads, dim + v.shape[2]) if accumulated else None
        semaphores = None
        if options.deterministic:
            words = heads * q_tiles + CONSUMER_WARPS * k_heads * (len(schedule.k_edges) - 1)
            semaphores = schedule.runs.new_empty(words + -words % 4)
        tensors = self.q, readable(k, padding), readable(v, padding), self.dout, self.scratch, dk, dv
        if into and config.splits > 1:
            dk.zero_(), dv.zero_()
        tables, scales = (*schedule.tables, launches.counter(k.device)), (options.scale, options.softcap or 0.0)
        if self.follower is not None:
            self.follower.wait_stream(current_stream(k.device))
            self.follower = None
        launch = sm90().backward_tile64 if self.shape.tile64 else sm90().backward
        launch(
            *tensors, accumulators, semaphores, *tables, *scales, accumulated.start, *config, *margin_arguments(margin)
        )
        if schedule.shared_queries is not None:
            shared = schedule.counts, schedule.shared_queries, schedule.shared_keys
            sm90().redo_backward(*tensors, self.q_edges, *shared, *scales)
        return clear_padding(dk, padding), clear_padding(dv, padding)

    def finish(self) -> Tensor:
        dq = self.q.new_empty(self.q.shape)
        sm90().postprocess_backward(self.scratch, self.q_edges, dq, self.options.scale)
        return clear_padding(dq, self.padding)
