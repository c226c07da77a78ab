"""Attention in plain torch operations, a block at a time, on any device and in any type.

A block is adjacent tiles of the schedule (blocks.py) or, with `indices`, gathered keys (gather.py). Its scores are
[..., rows x heads, keys].
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from magi.kernels import dropout, pages, rounding
from magi.kernels.blocks import Block, Walk
from magi.kernels.gather import Gather, Gathered
from magi.kernels.interface import BYTES, Options, Pair, Requests, Scales, SmMargin
from magi.kernels.merging import join_sink, sink_gradient
from magi.kernels.operands import clear_padding, without_padding
from magi.kernels.schedule.stages import HostStages, Stages
from magi.tensors import accumulator_type

PERSISTENT = False
SERVES_WITH_PAGES = frozenset({"pages", "softcap", "deterministic", "alibi_slopes", "sink", "max_logits"})
SERVES = SERVES_WITH_PAGES | {"dropout", "quantize", "indices"}


def _finite(row_max: Tensor) -> Tensor:
    """Rows that have seen no key yet subtract 0, as -inf less -inf is NaN."""
    return row_max.masked_fill(row_max == -torch.inf, 0)


def _times(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else x * factor


def _product(p: Tensor, x: Tensor, block: Block | Gathered) -> Tensor:
    """`p @ x`. Where documents share the block, a 0 in `p` takes nothing from an inf or a NaN in `x`."""
    if not block.shared:
        return p @ x
    bad = ~x.isfinite()
    return (p @ x.masked_fill(bad, 0)).masked_fill_((p != 0).to(x.dtype) @ bad.to(x.dtype) > 0, torch.nan)


class _Pass:
    """What both directions compute for a block."""

    def __init__(self, device: torch.device, stages: Stages, options: Options) -> None:
        self.walk = Walk(stages, device) if options.indices is None else Gather(stages, options, device)
        self.options = options
        if options.alibi_slopes is not None or options.dropout:
            self.query_positions, *self.key_positions = (x.long() for x in stages.positions(device))

    def logits(self, q: Tensor, k: Tensor, stage: int, block: Block | Gathered) -> tuple[Tensor, Tensor | None]:
        """Also returns the tanh of a softcap."""
        scale, softcap, slopes = self.options.scale, self.options.softcap, self.options.alibi_slopes
        logits, tanh = (q @ k.mT).mul_(scale), None
        if softcap:
            tanh = logits.div_(softcap).tanh_()
            logits = tanh * softcap
        if slopes is not None:
            queries, keys = self._positions(stage, block)
            by_row = torch.unflatten(logits, -2, (block.height, -1))
            by_row.sub_(slopes[block.heads].view(k.shape[-3], 1, -1, 1) * (queries - keys).abs_())
        return block.mask(logits, -torch.inf), tanh

    def dropout_factor(self, p: Tensor, stage: int, block: Block | Gathered) -> Tensor | None:
        seeds, rate = self.options.seeds, self.options.dropout
        if seeds is None:
            return None
        kept = dropout.kept(seeds[block.heads].view(p.shape[-3], 1, -1, 1, 2), *self._positions(stage, block), rate)
        return kept.flatten(-3, -2).to(p.dtype).div_(1 - rate)

    def _positions(self, stage: int, block: Block | Gathered) -> Pair:
        """Of the queries and of the keys. They broadcast to [..., rows, heads, keys]."""
        queries, keys = self.query_positions[block.rows], self.key_positions[stage][block.keys]
        return queries[..., None, None], keys[..., None, None, :]


class Forward(_Pass):
    def __init__(self, q: Tensor, v_dim: int, stages: Stages, options: Options) -> None:
        super().__init__(q.device, stages, options)
        self.q, self.dtype = q, q.dtype
        self.out = q.new_zeros(*q.shape[:2], v_dim, dtype=accumulator_type(q.dtype))
        self.sum = self.out.new_zeros(*q.shape[:2], 1)
        self.max = torch.full_like(self.sum, -torch.inf)

    def run(self, stage: int, *keys: Tensor, margin: SmMargin | None = None) -> None:
        k, v = (self.walk.readable(stage, x) for x in keys)
        with torch.autocast(k.device.type, enabled=False):
            for block in self.walk.blocks(stage, self.q.shape[1], k.shape[1]):
                old_max = block.read_queries(self.max)
                logits, _ = self.logits(block.read_queries(self.q), block.read_keys(k), stage, block)
                new_max = torch.maximum(old_max, logits.amax(-1, keepdim=True))
                row_max = _finite(new_max)
                p, rescale = logits.sub_(row_max).exp_(), (old_max - row_max).exp_()
                if self.options.quantize:
                    p = torch.cat([rounding.rounded_p(x) for x in p.split(block.widths, -1)], -1)
                kept = _times(p, self.dropout_factor(p, stage, block))
                block.add_to_queries(self.out, _product(kept, block.read_keys(v), block), rescale)
                block.add_to_queries(self.sum, p.sum(-1, keepdim=True), rescale)
                block.write_queries(self.max, new_max)

    def finish(self) -> tuple[Tensor, Tensor]:
        if self.options.max_logits is not None and len(self.q):
            self.options.max_logits.copy_(self.max.amax((0, 2)))
        out = clear_padding(self.out, self.walk.padding_queries).div_(self.sum.masked_fill(self.sum == 0, 1))
        out, lse = join_sink(out, self.max[..., 0] + self.sum[..., 0].log(), self.options.sink)
        return out.to(self.dtype), lse


class QuantizedForward(Forward):
    def __init__(self, q: Tensor, stages: Stages, options: Options, scales: Scales) -> None:
        super().__init__(q, q.shape[2], stages, options)
        dtype = BYTES[cast("str", options.quantize)]
        self.q, self.offsets, self.value_units = rounding.rounded_queries(q, scales, dtype)

    def run(self, stage: int, *keys: Tensor, margin: SmMargin | None = None) -> None:
        k, v, key_scales = keys
        if len(k):
            schedule = self.walk.schedules[stage]
            key_scales = without_padding(key_scales, schedule.padding_keys)  # They may be another document's keys.
            super().run(stage, rounding.tile_keys(k, key_scales, schedule.k_edges), rounding.widened(v))

    def finish(self) -> tuple[Tensor, Tensor]:
        offsets = self.offsets.masked_fill(self.sum == 0, 0)
        self.out.mul_(self.value_units).masked_fill_(~offsets.isfinite(), torch.nan)  # int8 holds no NaN.
        self.max += offsets * self.options.scale
        return super().finish()


class Backward(_Pass):
    def __init__(
        self, q: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, stages: Stages, options: Options
    ) -> None:
        super().__init__(q.device, stages, options)
        padding = self.walk.padding_queries
        self.dsink, dlse = sink_gradient(out, lse, dout, dlse, options.sink)
        self.q, self.dout, self.lse = (
            without_padding(q, padding),
            without_padding(dout, padding),
            _finite(lse)[..., None],
        )
        delta = (out.to(lse.dtype) * dout).sum(-1)
        self.delta = without_padding(delta if dlse is None else delta - dlse, padding)[..., None]
        self.dq = lse.new_zeros(q.shape)

    def run(
        self, stage: int, k: Tensor, v: Tensor, *, into: Sequence[Tensor] | None = None, margin: SmMargin | None = None
    ) -> Pair:
        padding = self.walk.schedules[stage].padding_keys
        dk, dv = (x.zero_() for x in into or (self.dq.new_empty(k.shape), self.dq.new_empty(v.shape)))
        keys, values = self.walk.readable(stage, k), self.walk.readable(stage, v)
        with torch.autocast(k.device.type, enabled=False):
            for block in self.walk.blocks(stage, self.q.shape[1], k.shape[1]):
                q, dout, lse, delta = map(block.read_queries, (self.q, self.dout, self.lse, self.delta))
                k_tile, v_tile = block.read_keys(keys), block.read_keys(values)
                logits, tanh = self.logits(q, k_tile, stage, block)
                p, factor = logits.sub_(lse).exp_(), self.dropout_factor(logits, stage, block)
                ds = _times(dout @ v_tile.mT, factor).sub_(delta).mul_(p)  # dS = P * (dP - D)
                if tanh is not None:
                    ds.mul_(1 - tanh.square_())
                if block.shared:
                    p, ds = block.mask(p, 0), block.mask(ds, 0)
                block.add_to_keys(dv, _product(_times(p, factor).mT, dout, block))
                block.add_to_keys(dk, _product(ds.mT, q, block))
                block.add_to_queries(self.dq, _product(ds, k_tile, block))
        clear_padding(dk, padding).mul_(self.options.scale)
        clear_padding(dv, padding)
        return (dk, dv) if into else (dk.to(k.dtype), dv.to(v.dtype))

    def finish(self) -> Tensor:
        return clear_padding(self.dq, self.walk.padding_queries).mul_(self.options.scale).to(self.q.dtype)


def paged_forward(q: Tensor, k: Tensor, v: Tensor, requests: Requests, options: Options) -> Pair:
    """Gathers one request's keys at a time, and attends to them under its mask."""
    out, lse = q.new_empty(*q.shape[:2], v.shape[3]), q.new_empty(q.shape[:2], dtype=accumulator_type(q.dtype))
    slopes, largest = options.alibi_slopes, options.max_logits
    for number, rows, slots, mask in pages.read(requests, len(q), *k.shape[:2]):
        own = options._replace(
            alibi_slopes=None if slopes is None else slopes.view(-1, q.shape[1])[number],
            max_logits=None if largest is None else largest.clone(),
        )
        attention = Forward(q[rows], v.shape[3], HostStages([mask]), own)
        attention.run(0, k[slots], v[slots])
        out[rows], lse[rows] = attention.finish()
        if largest is not None and own.max_logits is not None:
            torch.maximum(largest, own.max_logits, out=largest)
    return out, lse


forward, backward, quantized_forward = Forward, Backward, QuantizedForward
rounding_forward = None
measure, combine, quantize_keys = rounding.measure, rounding.combine, rounding.quantize_keys


def block_refusal(q: Tensor, v: Tensor, options: Options) -> str | None:
    return None


def refusal(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    return "q is on the meta device; it needs one that holds data" if q.is_meta else None
