"""Lays the bytes of k and v out by tile (csrc/sm90/tile_keys.cu), as Hopper's 8-bit forward reads them."""

import torch
from torch import Tensor

from magi.core import sm90
from magi.kernels.interface import Scales
from magi.kernels.operands import readable


def tile_keys(keys: tuple[Tensor, ...], edges: Tensor, size: int, *, in_place: bool) -> tuple[Tensor, ...]:
    """For tiles of `size` keys: k rounded to each tile's scale, each tile of v transposed, and those scales."""
    k, v, key_scales = keys
    results = k if in_place else torch.empty_like(k), *_by_tile(v, edges, size)
    sm90().tile_keys(k, v, key_scales, edges, *results)
    return results


def quantize_tiles(
    k: Tensor, v: Tensor, scales: Scales, short: Tensor, dtype: torch.dtype, edges: Tensor, size: int
) -> tuple[Tensor, ...]:
    """`tile_keys` of what `Quantizer.quantize_keys` returns, in one pass."""
    results = k.new_empty(k.shape, dtype=dtype), *_by_tile(v, edges, size)
    sm90().quantize_tiles(readable(k), readable(v), scales.rows, scales.table, short, edges, *results)
    return results


def _by_tile(v: Tensor, edges: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Room for the tiles of v, and for the scales of those of k."""
    (_, heads, dim), tiles = v.shape, edges.numel() - 1
    return v.new_empty(tiles * dim, heads, size, dtype=torch.uint8), v.new_empty(tiles, heads, dtype=torch.float32)
