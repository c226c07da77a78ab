"""The passes for picks by token on a shared latent. They list the keys, and launch the kernels of csrc/sm90/gather."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from magi.core import sm90
from magi.kernels.hopper import launches, tuning
from magi.kernels.hopper.passes import margin_arguments
from magi.kernels.interface import Options, Pair, SmMargin
from magi.kernels.operands import readable
from magi.kernels.schedule.key_lists import list_keys, stage_flags
from magi.kernels.schedule.stages import Stages

HEADS_A_TILE, HEADS_A_WARP = 64, 16
# Of four warps' partial result in forward: see kWidePartialVectors.
PARTIAL_FLOATS = HEADS_A_TILE * (tuning.GATHER_VALUE_DIM + 8)


class _Pass:
    def __init__(self, q: Tensor, stages: Stages, options: Options) -> None:
        self.q, self.stages, self.options = readable(q), stages, options
        self.in_stages = len(stages.k_lens) > 1
        self._done: frozenset[int] = frozenset()

    def _launches(self, stage: int, k: Tensor, margin: SmMargin | None) -> Iterator[tuple[Any, Any]]:
        """The first and the last arguments of each launch. Only the first leaves a margin: with several, it is long."""
        flags, k = stage_flags(self.stages, stage, self._done, k.device), readable(k)
        self._done |= {stage}
        for tokens, keys, counts in list_keys(self.stages, stage, self.options):
            yield (self.q, k, keys, counts, tokens.start, flags, launches.counter(k.device)), margin_arguments(margin)
            margin = None


class GatherForward(_Pass):
    def __init__(self, q: Tensor, stages: Stages, options: Options) -> None:
        super().__init__(q, stages, options)
        self.out, self.lse = (
            q.new_empty(*q.shape[:2], tuning.GATHER_VALUE_DIM),
            q.new_empty(q.shape[:2], dtype=torch.float32),
        )
        self.partials: Tensor | None = None

    def run(self, stage: int, *keys: Tensor, margin: SmMargin | None = None) -> None:
        k, options, (tokens, heads, _) = keys[0], self.options, self.q.shape
        groups = max(k.shape[1], cast("Tensor", options.indices).shape[1])
        tiles = tokens * groups * -(-heads // groups // HEADS_A_TILE)
        warps = next((count for count in (1, 2) if heads // groups <= count * HEADS_A_WARP), 4)
        if self.in_stages and self.partials is None:
            self.partials = self.lse.new_empty(-(-tiles * warps // 4), PARTIAL_FLOATS)

        results = self.out, self.lse, options.sink, options.max_logits, self.partials, warps
        for first, last in self._launches(stage, k, margin):
            sm90().gather_forward(*first, *results, options.scale, *last)

    def finish(self) -> Pair:
        return self.out, self.lse


class GatherBackward(_Pass):
    sums_latent = True

    def __init__(
        self, q: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, stages: Stages, options: Options
    ) -> None:
        super().__init__(q, stages, options)
        self.out, self.dout = readable(out), readable(dout)
        self.lse, self.dlse = lse.contiguous(), None if dlse is None else dlse.contiguous()
        self.dsink = None if options.sink is None else torch.empty_like(self.lse)
        self.dq, self.partial = q.new_empty(q.shape), lse.new_empty(q.shape) if self.in_stages else None

    def run(
        self, stage: int, k: Tensor, v: Tensor, *, into: Sequence[Tensor] | None = None, margin: SmMargin | None = None
    ) -> Pair:
        sums = into[0].zero_() if into else self.lse.new_zeros(k.shape)
        sweeps = len(k) * k.shape[2] * sums.element_size() > tuning.SWEEP_ABOVE
        steps_done = k.new_zeros(1, dtype=torch.int32) if sweeps else None
        rows = self.out, self.dout, self.lse, self.dlse, self.options.sink, self.dsink, self.dq, self.partial
        for first, last in self._launches(stage, k, margin):
            sm90().gather_backward(*first, *rows, sums, steps_done, self.options.scale, *last)
        dk = sums if into else k.new_empty(k.shape)
        sm90().finish_gathered_dk(sums, dk)
        return dk, dk[..., :0]

    def finish(self) -> Tensor:
        return self.dq
