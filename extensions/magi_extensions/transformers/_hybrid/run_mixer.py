"""The mixer of a batch."""

from functools import cache, partial
from typing import Any

from torch import Tensor

import magi
from magi_extensions.transformers._hybrid.convolution import convolve
from magi_extensions.transformers._hybrid.delta_rule import delta_rule
from magi_extensions.transformers._hybrid.interception import Kernel, Mixer
from magi_extensions.transformers._hybrid.mamba import mamba_scan
from magi_extensions.transformers._hybrid.rows import RunRows


class RunMixer(Mixer):
    """Tensors are [1, tokens, ...], but for the convolution's, which are [1, channels, tokens]."""

    def __init__(self, plan: magi.Plan) -> None:
        self._plan, self._rows = plan, cache(partial(RunRows, *plan.runs))

    def convolution(self, kernel: Kernel, x: Tensor, *args: Any, **options: Any) -> Tensor:
        return convolve(self._plan, self._rows(x.device), kernel, x, *args, **options)

    def gated_delta_rule(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, None]:
        return delta_rule(self._plan, self._rows(q.device), kernel, "gated_delta_rule", q, k, v, **options), None

    def kda(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, None]:
        return delta_rule(self._plan, self._rows(q.device), kernel, "kda", q, k, v, **options), None

    def mamba(self, kernel: Kernel, x: Tensor, *args: Any, **options: Any) -> Tensor:
        return mamba_scan(self._plan, self._rows(x.device), kernel, x, *args, **options)
