"""The arithmetic of `quantize` in torch, which csrc/quantize and csrc/sm90/forward_8bit.cu have in CUDA.

quantization.py defines the statistics and the scales.
"""

import torch
from torch import Tensor

from magi.kernels.interface import Scales

_LARGEST = {torch.int8: 127, torch.uint8: 448}
_LARGEST_CODE = 0x7E  # The bits of 448.


def measure(k: Tensor, v: Tensor, rows: Tensor, chunks: Tensor, scales: Tensor, statistics: Tensor) -> None:
    unseen, rotated = rows[:, None, None] == 0, _rotated(k)
    total = _reduced(rotated.masked_fill(unseen, 0), "sum", chunks)
    highest, lowest, values = (
        _reduced(x.masked_fill(unseen, -torch.inf), "max", chunks) for x in (rotated, -rotated, v.abs().float())
    )
    amax = torch.maximum(highest, lowest).amax(2, keepdim=True)
    weight = (amax > 0) / _bounded(amax).square()
    weights = (weight * _reduced((~unseen).float(), "sum", chunks)).expand_as(total)
    _store(torch.stack([total * weight, weights, highest, lowest, values], dim=2), chunks[:, 2], scales, statistics)


def combine(parts: Tensor, combines: Tensor, scales: Tensor, statistics: Tensor) -> None:
    if len(combines):
        found = torch.cat([_reduced(parts[:, :, :2], "sum", combines), _reduced(parts[:, :, 2:], "max", combines)], 2)
        _store(found, combines[:, 2], scales, statistics)


def _reduced(x: Tensor, how: str, ranges: Tensor) -> Tensor:
    """Over each of these rising ranges of rows, in a fixed order."""
    offsets, initial = ranges[:, :2].flatten(), 0 if how == "sum" else -torch.inf
    return torch.segment_reduce(x, how, offsets=offsets, initial=initial, unsafe=True)[::2]


def _store(found: Tensor, targets: Tensor, scales: Tensor, statistics: Tensor) -> None:
    total, weights, highest, lowest, values = found.unbind(2)
    mean = (total / weights.masked_fill(weights == 0, 1)).bfloat16()
    reach = torch.maximum(highest - mean, lowest + mean).amax(2, keepdim=True).clamp_min(0).repeat(1, 1, 4)
    final = torch.cat([mean, values.clamp_min(0).bfloat16(), reach.view(torch.bfloat16)], dim=2)
    # Rows for the other table go to a spare row, since picking them out would wait for the GPU.
    for table, rows, source in (scales, targets, final), (statistics, ~targets, found):
        padded = torch.cat([source[:1], table]).index_copy_(0, (rows.long() + 1).clamp_min(0), source)
        table.copy_(padded[1:])


def _by_row(scales: Scales) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's mean of the keys, amax of the values, and reach of the keys."""
    dim = scales.table.shape[2] // 2 - 4
    mean, values, reach = scales.table[scales.rows].split([dim, dim, 8], dim=2)
    return mean, values, _bounded(reach.view(torch.float32)[..., :1])


def quantize_keys(k: Tensor, v: Tensor, scales: Scales, short: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    unseen, (mean, values, reach) = scales.rows[:, None, None] == 0, _by_row(scales)
    k = (_rotated(k) - mean).masked_fill_(unseen, 0)
    share = (_bounded(k.abs().amax(2, keepdim=True)) / reach).clamp_max(1)
    if dtype == torch.uint8:  # A power of 2 leaves the digits of a float as they are, in the second rounding.
        share = share.log2().ceil().exp2()
    share.masked_fill_(short[scales.rows, None, None], 1)
    v = (v * (_LARGEST[torch.uint8] / values.float().clamp_min(1e-30))).nan_to_num_(0).masked_fill_(unseen, 0)
    k = _rounded(k * (_LARGEST[dtype] / (reach * share)), dtype)
    return k, _rounded(v, torch.uint8), share.masked_fill_(unseen, 0)[..., 0]


def tile_keys(k: Tensor, key_scales: Tensor, edges: Tensor) -> Tensor:
    """The keys in fp32, after rounding to their tile's scale."""
    tiles = torch.searchsorted(edges, torch.arange(len(k), dtype=edges.dtype, device=k.device), right=True) - 1
    largest = torch.segment_reduce(key_scales, "max", offsets=edges, initial=1e-30, unsafe=True)[tiles, :, None]
    return widened(_rounded(widened(k) * (key_scales[..., None] / largest), k.dtype)) * largest


def rounded_queries(q: Tensor, scales: Scales, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """In fp32: rows whose product with scaled keys, plus the second result, is q . k; and the unit of each value."""
    group = q.shape[1] // scales.table.shape[1]
    rotated, (mean, values, reach) = _rotated(q), (x.repeat_interleave(group, dim=1) for x in _by_row(scales))
    unit = _bounded(rotated.abs().amax(-1, keepdim=True)) / _LARGEST[dtype]
    factor = unit * reach / (_LARGEST[dtype] * q.shape[2])
    offsets = (rotated * mean).sum(-1, keepdim=True) / q.shape[2]
    return widened(_rounded(rotated / unit, dtype)) * factor, offsets, values.float() / _LARGEST[torch.uint8]


def rounded_p(p: Tensor) -> Tensor:
    """A tile's. Each row's largest is E4M3's largest, and each eighth of an octave below it is the next number down."""
    largest = p.amax(-1, keepdim=True).clamp_min_(1e-30)
    codes = (p / largest).log2_().mul_(8).round_().add_(_LARGEST_CODE).clamp_min_(0)
    return widened(codes.to(torch.uint8)) * (largest / _LARGEST[torch.uint8])


def widened(x: Tensor) -> Tensor:
    return (x.view(torch.float8_e4m3fn) if x.dtype == torch.uint8 else x).float()


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    x = x.clamp(-_LARGEST[dtype], _LARGEST[dtype])
    return x.round_().to(dtype) if dtype == torch.int8 else x.to(torch.float8_e4m3fn).view(dtype)


def _bounded(amax: Tensor) -> Tensor:
    """Positive and finite, and so are its square and their inverses."""
    return amax.nan_to_num(0).clamp(1e-12, 1e15)


def _rotated(x: Tensor) -> Tensor:
    """Flips some signs and multiplies by Sylvester's Hadamard matrix, so lengths grow by the root of the dim.

    The signs keep a row that is alike in all channels from gathering in one.
    """
    channel = torch.arange(x.shape[-1], device=x.device)
    pairs = channel & channel >> 1
    x = x.float() * (1 - 2 * ((pairs ^ pairs >> 2 ^ pairs >> 4) & 1))
    for _ in range(x.shape[-1].bit_length() - 1):
        even, odd = x[..., 0::2], x[..., 1::2]
        x = torch.cat([even + odd, even - odd], dim=-1)
    return x
