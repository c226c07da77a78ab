"""Allocates what the kernels write, and launches them.

No two documents share a tile, so a NaN stays in its own. An SM margin needs nothing here, as the kernels are not
persistent: a transfer's kernel gets the SMs that CTAs leave.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from magi.core import sm80
from magi.kernels.ampere import heuristics
from magi.kernels.ampere.library import Kernel, kernel_for
from magi.kernels.interface import Options, Pair, Scales, SmMargin
from magi.kernels.merging import sink_gradient
from magi.kernels.operands import clear_padding, readable, without_padding
from magi.kernels.schedule.picked import narrowed
from magi.kernels.schedule.stages import Stages
from magi.kernels.schedule.tables import TileSchedule, Tiling


def _operand(x: Tensor, padding: Tensor | None = None) -> Tensor:
    """The kernels keep a row stride's bytes in 32 bits."""
    x = readable(x, padding)
    return x if x.stride(0) < 2**31 else x.clone(memory_format=torch.contiguous_format)


def _tables(schedule: TileSchedule) -> tuple[Tensor, ...]:
    """Without the counts: a CTA whose descriptor is spare capacity finds no rows, and ends."""
    descriptors, _, *rest = schedule.tables
    return descriptors, *rest


@functools.cache
def _resident(device: torch.device, kernel: Kernel) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count) * kernel.ctas_per_sm


class Forward:
    def __init__(self, q: Tensor, v_dim: int, stages: Stages, options: Options) -> None:
        tokens, heads, _ = q.shape
        self.q, self.stages, self.options = _operand(q), narrowed(stages, options), options
        self.kernel = kernel_for(q, v_dim, options)
        self.out, self.lse = q.new_empty(tokens, heads, v_dim), q.new_empty(tokens, heads, dtype=torch.float32)
        self.partials: tuple[Tensor | None, ...] = None, None

    def run(self, stage: int, *keys: Tensor, margin: SmMargin | None = None) -> None:
        k, v = keys
        padding = self._schedule(stage, k).padding_keys
        self._launch(stage, _operand(k), _operand(v, padding), None, None, None, None)

    def _schedule(self, stage: int, k: Tensor) -> TileSchedule:
        if stage == 0:
            stages, group, picked = self.stages, self.q.shape[1] // k.shape[1], self.options.indices is not None
            choose = functools.partial(heuristics.pack_size, stages.typical, group, picked=picked)
            alone = group == 1 or stages.mask_heads > k.shape[1]
            self.pack = 1 if alone else stages.typical.cached((heuristics.pack_size, group, picked), choose)
            tiling = Tiling(self.kernel.queries // self.pack, self.kernel.keys, share=False)
            self.schedules = stages.schedules(tiling, k.device)
        return self.schedules[stage]

    def _launch(self, stage: int, k: Tensor, v: Tensor, *scales: Tensor | None) -> None:
        kernel, options, schedule, alone = self.kernel, self.options, self.schedules[stage], len(self.schedules) == 1
        sizes = self.pack, self.q.shape[1], k.shape[1], _resident(k.device, kernel)
        config = heuristics.forward_config(schedule.hints, *sizes, may_split=alone)
        if stage == 0 and (config.splits > 1 or not alone):
            shape = config.splits, *self.lse.shape
            self.partials = self.lse.new_empty(*shape, kernel.value_dim), self.lse.new_empty(shape)
        tensors = self.q, k, v, self.out, self.lse, *self.partials, options.sink, options.max_logits
        settings = options.scale, options.softcap or 0.0, *config
        sm80().forward(kernel.number, kernel.shared_bytes, *tensors, *_tables(schedule), *settings, *scales)

    def finish(self) -> tuple[Tensor, Tensor]:
        return clear_padding(self.out, self.schedules[0].padding_queries), self.lse


class QuantizedForward(Forward):
    """Each key keeps its own scale, so keys are rounded only once."""

    def __init__(self, q: Tensor, stages: Stages, options: Options, scales: Scales) -> None:
        super().__init__(q, q.shape[2], stages, options)
        rounded, terms = q.new_empty(q.shape, dtype=self.kernel.dtype), self.lse.new_empty(*self.lse.shape, 2)
        sm80().quantize_queries(self.q, *scales, rounded, terms)
        self.q, self.scales = rounded, (*scales, terms)

    def run(self, stage: int, *keys: Tensor, margin: SmMargin | None = None) -> None:
        k, v, key_scales = keys
        self._schedule(stage, k)
        if self.kernel.value_bits == 16:
            v = v.view(torch.float8_e4m3fn).to(torch.half if self.kernel.family == "turing" else torch.bfloat16)
        self._launch(stage, k, v, *self.scales, key_scales[..., None])


class Backward:
    def __init__(
        self, q: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, stages: Stages, options: Options
    ) -> None:
        (tokens, heads, _), stages = q.shape, narrowed(stages, options)
        kernel = self.kernel = kernel_for(q, out.shape[2], options, backward=True)
        self.schedules = stages.schedules(Tiling(kernel.queries, kernel.keys, by_key=True, share=False), q.device)
        self.options, self.mask_heads, self.padding = options, stages.mask_heads, self.schedules[0].padding_queries
        self.q, self.dout = _operand(q, self.padding), _operand(dout, self.padding)
        self.dsink, dlse = sink_gradient(out, lse, dout, dlse, options.sink)
        dlse = None if dlse is None else without_padding(dlse, self.padding).contiguous()
        # See RowStatistics and DqAccumulator in csrc/sm80/launch.h.
        self.statistics = lse.new_empty(heads, tokens, 2)
        self.dq_sums = lse.new_zeros(heads, -(-tokens // 8), 8 * kernel.key_dim)
        sm80().preprocess_backward(readable(out), self.dout, lse.contiguous(), dlse, self.statistics)

    def run(
        self, stage: int, k: Tensor, v: Tensor, *, into: Sequence[Tensor] | None = None, margin: SmMargin | None = None
    ) -> Pair:
        kernel, options, schedule = self.kernel, self.options, self.schedules[stage]
        heads, k_heads, padding = self.q.shape[1], k.shape[1], schedule.padding_keys
        config = heuristics.backward_config(
            schedule.hints, heads, k_heads, self.mask_heads, _resident(k.device, kernel)
        )
        if config.splits > 1 or config.own_heads * k_heads < heads:  # Several CTAs add to each key's sums.
            dk, dv = (x.zero_() for x in into or (self.dq_sums.new_empty(k.shape), self.dq_sums.new_empty(v.shape)))
        else:
            dk, dv = into or (k.new_empty(k.shape), v.new_empty(v.shape))
        tensors = self.q, _operand(k, padding), _operand(v, padding), self.dout, self.statistics, self.dq_sums, dk, dv
        settings = options.scale, options.softcap or 0.0, *config
        sm80().backward(kernel.number, kernel.shared_bytes, *tensors, *_tables(schedule), *settings)
        dk, dv = clear_padding(dk, padding), clear_padding(dv, padding)
        return (dk, dv) if into else (dk.to(k.dtype), dv.to(v.dtype))

    def finish(self) -> Tensor:
        dq = self.q.new_empty(self.q.shape)
        sm80().postprocess_backward(self.dq_sums, dq, self.options.scale)
        return clear_padding(dq, self.padding)
