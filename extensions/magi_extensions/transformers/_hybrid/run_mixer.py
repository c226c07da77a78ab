"""The mixer of a batch."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import magi
from magi_extensions.transformers._hybrid.delta_rule import delta_rule
from magi_extensions.transformers._hybrid.interception import Kernel, Mixer
from magi_extensions.transformers._hybrid.mamba import mamba_scan
from magi_extensions.transformers._hybrid.rows import RunRows


class RunMixer(Mixer):
    """Tensors are [1, tokens, ...], but for the convolution's, which are [1, channels, tokens]."""

    def __init__(self, plan: magi.Plan) -> None:
        self._plan, self._rows = plan, cache(partial(RunRows, *plan.runs))

    def convolution(self, kernel: Kernel, x: Tensor, *args: Any, **options: Any) -> Tensor:
        """Convolves all rows as one sequence, and then each run's first rows again, behind their halo."""
        reach = ((args[0] if args else options["weight"]).shape[-1] - 1) * options.get("dilation", 1)
        # Not `x[0]`, whose backward would copy the whole gradient into the other layout.
        tokens, first = x.squeeze(0).T, self._rows(x.device).first_rows(reach)
        own = tokens.index_select(0, first.padded.flatten()).view(*first.padded.shape, tokens.shape[1])
        starts = torch.cat([self._plan.halo(tokens, reach), own], 1)
        redone = kernel(starts.mT, *args, **options).mT.flatten(0, 1).index_select(0, first.real)
        out: Tensor = kernel(x, *args, **options).squeeze(0).T.index_copy(0, first.rows, redone)
        return out.T[None]

    def gated_delta_rule(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, None]:
        return delta_rule(self._plan, self._rows(q.device), kernel, "gated_delta_rule", q, k, v, **options), None

    def kda(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, None]:
        return delta_rule(self._plan, self._rows(q.device), kernel, "kda", q, k, v, **options), None

    def mamba(self, kernel: Kernel, x: Tensor, *args: Any, **options: Any) -> Tensor:
        return mamba_scan(self._plan, self._rows(x.device), kernel, x, *args, **options)
