"""A chunk's scores in torch operations, on any device and for any type.

A library may sum a product's terms in an order that depends on the shapes, and so on the chunk. Here the order cannot
matter: each vector is first rounded to a fixed-point grid, on which fp64 sums the terms exactly.
"""

import torch
from torch import Tensor

from magi.kernels.indexer.chunks import ScoreTiles
from magi.kernels.schedule.lookup import shown
from magi.kernels.schedule.tables import Tiling

_FP32 = torch.finfo(torch.float32)


def on_grid(x: Tensor) -> Tensor:
    """Each vector in fp64, as multiples of one power of 2. At dim 128 its largest entry keeps 23 bits."""
    bits = (53 - (x.shape[-1] - 1).bit_length()) // 2
    x = x.float()
    largest = x.abs().amax(-1, keepdim=True).nan_to_num_().clamp_min_(_FP32.tiny).double()
    unit = largest / largest.frexp().mantissa * 2.0**-bits
    return x.double().div_(unit).round_().mul_(unit)


class TorchScorer:
    """A `top_k.Scorer`."""

    tiling = Tiling(64, 128)

    def __init__(self, q: Tensor, k: Tensor, weights: Tensor | None, relu: bool) -> None:
        self._q, self._k, self._weights, self._relu = q, on_grid(k), weights, relu

    @property
    def most_scores(self) -> int:
        """Few on a CPU, to stay in its caches, and many on a GPU, to fill it."""
        return 2**20 if self._q.is_cpu else 2**25

    def scores(self, tiles: ScoreTiles, tiling: Tiling, pooled: bool) -> Tensor:
        row, column = (torch.arange(size, device=self._q.device) for size in (tiling.queries, tiling.keys))
        rows = (tiles.q_starts[:, None] + row).clamp_max_(len(self._q) - 1)
        keys = self._k[(tiles.k_starts[..., None] + column).flatten(1).clamp_max_(len(self._k) - 1)]
        total = keys.new_zeros(*rows.shape, keys.shape[1], dtype=torch.float32)
        for head in range(self._q.shape[1]):
            scores = (on_grid(self._q[:, head][rows]) @ keys.mT).float()
            if self._relu:
                scores.relu_()
            if self._weights is not None:
                scores.mul_(self._weights[:, head][rows, None])
            total += scores

        visible = shown(tiles.bitmasks, tiles.bitmask[:, None, :, None], row[:, None, None], column)
        visible &= column < tiles.widths[:, None, :, None]
        total = total.view(visible.shape).nan_to_num_(_FP32.max).masked_fill_(~visible, -torch.inf)
        return total.amax(-1, keepdim=True) if pooled else total
