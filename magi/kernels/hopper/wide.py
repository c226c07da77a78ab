"""Allocates what the kernels for head dims above 256 write (csrc/sm90/wide), and launches them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from magi.core import sm90
from magi.kernels.hopper import launches, wide_launches
from magi.kernels.hopper.passes import margin_arguments
from magi.kernels.hopper.tuning import BACKWARD_QUERIES, WIDE
from magi.kernels.hopper.wide_launches import PANEL_WORDS, STORED_VALUES, STRIP_WORDS
from magi.kernels.interface import Options, Pair, SmMargin
from magi.kernels.operands import clear_padding, readable
from magi.kernels.schedule.picked import narrowed
from magi.kernels.schedule.stages import Stages
from magi.kernels.schedule.tables import TileSchedule


class WideForward:
    def __init__(self, q: Tensor, v_dim: int, stages: Stages, options: Options) -> None:
        self.q, self.stages, self.options = readable(q), narrowed(stages, options), options
        self.out, self.lse = q.new_empty(*q.shape[:2], v_dim), q.new_empty(q.shape[:2], dtype=torch.float32)
        self.partials: Tensor | None = None

    def run(self, stage: int, *keys: Tensor, margin: SmMargin | None = None) -> None:
        (k, v), options = keys, self.options
        if stage == 0:
            self.launches = wide_launches.forward(self.stages, k.device, self.q.shape[1], k.shape[1])
            if all(self.launches.partials):
                self.partials = self.lse.new_empty(*self.launches.partials, WIDE.keys * (WIDE.value_dim + 8))
        own, schedule = self.launches, self.launches.schedules[stage]
        padding = schedule.padding_keys
        rows = (readable(k, padding), None) if options.shared_latent else (readable(k), readable(v, padding))
        tensors = self.q, *rows, self.out, self.lse, self.partials, options.sink, options.max_logits
        tables = *schedule.tables, own.combine_list, launches.counter(k.device)
        settings = options.scale, options.softcap or 0.0, own.pack, *own.configs[stage]
        sm90().wide_forward(*tensors, *tables, *settings, *margin_arguments(margin))

    def finish(self) -> Pair:
        return clear_padding(self.out, self.launches.schedules[0].padding_queries), self.lse


class WideBackward:
    """It is always deterministic, as its stages run one after another."""

    def __init__(
        self, q: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, stages: Stages, options: Options
    ) -> None:
        self.schedules = narrowed(stages, options).schedules(wide_launches.BACKWARD_TILING, q.device)
        self.options, self.padding, edges = options, self.schedules[0].padding_queries, self.schedules[0].q_edges
        self.q, self.dout, self.dq = readable(q, self.padding), readable(dout, self.padding), lse.new_zeros(q.shape)

        # The pass before backward takes half a tile at a time, and skips an empty half. That keeps a huge lse, so its
        # P is 0. Each half has its rows' lse and D, and one more word that only the other kernels use.
        middles = torch.minimum(edges + BACKWARD_QUERIES, torch.cat([edges[1:], edges[-1:]]))
        halves = torch.stack([edges, middles], dim=1).flatten()[:-1]
        shape = q.shape[1], len(halves) - 1, 2 * BACKWARD_QUERIES + 1
        self.statistics = lse.new_full(shape, torch.finfo(lse.dtype).max)
        lse, dlse = lse.contiguous(), None if dlse is None else dlse.contiguous()
        self.dsink = None if options.sink is None else torch.empty_like(lse)
        tensors = readable(out), self.dout, lse, dlse, options.sink, self.dsink
        sm90().preprocess_backward(*tensors, halves, self.statistics)

    def run(
        self, stage: int, k: Tensor, v: Tensor, *, into: Sequence[Tensor] | None = None, margin: SmMargin | None = None
    ) -> Pair:
        schedule, padding = self.schedules[stage], self.schedules[stage].padding_keys
        dk, dv = (x.zero_() for x in into) if into else (self.dq.new_zeros(x.shape) for x in (k, v))
        if len(k) and len(self.q):
            keys = readable(k, padding)
            values = keys[..., : v.shape[2]] if self.options.shared_latent else readable(v, padding)
            self._launch(schedule, (self.q, keys, values, self.dout, self.statistics, self.dq, dk, dv), margin)
        if not into:
            dk, dv = dk.to(k.dtype), dv.to(v.dtype)
        return clear_padding(dk, padding), clear_padding(dv, padding)

    def _launch(self, schedule: TileSchedule, tensors: tuple[Tensor, ...], margin: SmMargin | None) -> None:
        q, k = tensors[:2]
        chunks, options = wide_launches.chunks(schedule, q.shape[1], k.shape[1]), self.options
        lists, new_words = (len(schedule.descriptors), chunks.panels), schedule.counts.new_empty
        panels, strips = new_words(*lists, PANEL_WORDS), new_words(*lists, len(schedule.q_edges) - 1, STRIP_WORDS)
        scratch = panels, strips, new_words(2), q.new_empty(2, chunks.tiles, chunks.heads, STORED_VALUES)
        for first in range(0, len(schedule.k_edges) - 1, chunks.panels * chunks.panel):
            settings = options.scale, options.softcap or 0.0, first, chunks.panel
            # A pass of several launches is long, so its first outlasts the transfer, and the others get all SMs.
            own_margin = margin_arguments(None if first else margin)
            sm90().wide_backward(*tensors, *scratch, *schedule.tables, schedule.k_edges, *settings, *own_margin)

    def finish(self) -> Tensor:
        return clear_padding(self.dq.to(self.q.dtype), self.padding)
