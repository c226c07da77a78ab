"""Turns keys and values into bytes, for `quantize`. docs/quantization.md gives the reasons.

Keys are rotated and lose their mean. Their bytes are int8, or E4M3 held as uint8, as those of values always are.

A *survey* of some keys is [parts, heads, 4, dim]: by channel, the rotated keys' sum, their largest, the largest of
their negatives, and the values' largest size. The *scales* are [heads, 3, dim]: the rotated keys' mean, their largest
distance from it in any channel, and the values' largest size. Both are fp32, and cover only keys that some query sees.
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
        found = _joined(quantizer.survey(k, v, seen))
        total, highest, lowest, values = (found if share is None else _joined(share(found)))[0].unbind(1)
        mean = total / self._count
        reach = torch.maximum(highest - mean, lowest + mean).amax(1, keepdim=True)
        scales = torch.stack([mean, reach.expand_as(mean), values], dim=1)
        by_query_head = scales[:, None].expand(-1, q.shape[1] // len(scales), -1, -1).flatten(0, 1).contiguous()
        k, v = quantizer.quantize_keys(k, v, seen, scales, BYTES[cast("str", options.quantize)])
        return k, v, options._replace(scales=by_query_head)


def _joined(found: Tensor) -> Tensor:
    """A survey in one part."""
    joined = found.amax(0, keepdim=True)
    torch.sum(found[:, :, 0], 0, out=joined[0, :, 0])
    return joined
