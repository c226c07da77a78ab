"""Allocates what the passes before an 8-bit forward write (csrc/attention/quantize.cu), and launches them."""

import torch
from torch import Tensor

from magi.core import core
from magi.kernels.interface import Pair
from magi.kernels.tiling import readable

# The blocks of a survey. Not from the chip, as their number decides the rounding of the mean.
SURVEY_BLOCKS = 264


def survey(k: Tensor, v: Tensor, seen: Tensor) -> Tensor:
    keys, heads, dim = k.shape
    found = k.new_empty(max(1, min(SURVEY_BLOCKS // heads, keys // 128)), heads, 4, dim, dtype=torch.float32)
    core().survey(readable(k), readable(v), seen, found)
    return found


def settle(found: Tensor, count: int, heads: int) -> Tensor:
    scales = found.new_empty(heads, 3, found.shape[3])
    core().settle(found, count, scales)
    return scales


def quantize_keys(k: Tensor, v: Tensor, seen: Tensor, scales: Tensor, dtype: torch.dtype) -> Pair:
    results = k.new_empty(k.shape, dtype=dtype), v.new_empty(v.shape, dtype=torch.uint8)
    core().quantize_keys(readable(k), readable(v), seen, scales, *results)
    return results


def turn_values(v: Tensor, edges: Tensor, tiles: int, keys: int) -> Tensor:
    """Each tile of that many keys, transposed."""
    turned = v.new_empty(tiles * v.shape[2], v.shape[1], keys)
    core().turn_values(v.contiguous(), edges, turned)
    return turned
