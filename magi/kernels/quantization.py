"""Turns keys and values into bytes, for `quantize`. docs/quantization.md gives the reasons.

Keys are rotated and lose their mean. Their bytes are int8, or E4M3 held as uint8, as those of values always are.

A *survey* of some keys is [parts, heads, 4, dim]: by channel, the rotated keys' sum, their largest, the largest of
their negatives, and the values' largest size. The *scales* are [heads of q, 3, dim]: the rotated keys' mean, their
largest distance from it in any channel, and the values' largest size. Both are fp32, and cover only the keys that some
query sees.
"""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor

from magi.kernels.interface import BYTES, Backend, Options, Quantizer, Stages
from magi.kernels.resident import resident
from magi.mask.slices import Integers


class Quantization:
    """For the keys of a mask, or for those of them at `indices`."""

    def __init__(self, slices: Integers, length: int, indices: Integers | None = None) -> None:
        opened, closed = (np.bincount(slices[:, column], minlength=length + 1) for column in (2, 3))
        seen = (opened - closed).cumsum()[:length] > 0
        self._count, self._seen = max(1, int(seen.sum())), seen if indices is None else seen[indices]

    def apply(
        self,
        backend: Backend,
        stages: Stages,
        tensors: tuple[Tensor, Tensor, Tensor],
        options: Options,
        share: Callable[[Tensor], Tensor] | None = None,
    ) -> tuple[Tensor, Tensor, Options]:
        """k and v in bytes, and the options with their scales. `share` joins the surveys of all ranks."""
        (q, k, v), quantizer = tensors, cast("Quantizer", backend)
        (seen,) = resident(stages, "seen keys", k.device, lambda: [self._seen])
        found = quantizer.survey(k, v, seen)
        if share is not None:  # Ranks' surveys differ in their number of parts.
            found = share(torch.cat([found[:, :, :1].sum(0), found[:, :, 1:].amax(0)], dim=1)[None])
        scales = quantizer.settle(found, self._count, q.shape[1])
        k, v = quantizer.quantize_keys(k, v, seen, scales, BYTES[cast("str", options.quantize)])
        return k, v, options._replace(scales=scales)
