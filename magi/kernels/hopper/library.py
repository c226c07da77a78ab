"""What Hopper's kernels serve, and when they cannot run."""

import functools
import warnings

import torch
from torch import Tensor

from magi import core
from magi.kernels import picks
from magi.kernels.hopper.paged import cache_refusal
from magi.kernels.hopper.tuning import (
    GATHER_KEY_DIMS,
    GATHER_VALUE_DIM,
    WIDE,
    WIDE_SMALLEST_BLOCK,
    WIDE_SMALLEST_PAGE,
    is_wide,
    shape_for,
)
from magi.kernels.interface import Options
from magi.kernels.schedule import picked

PERSISTENT = True
SERVES = frozenset({"softcap", "deterministic", "quantize", "sink", "max_logits", "indices", "pages"})
SERVES_BY_TOKEN = frozenset({"sink", "max_logits", "indices"})
TYPES = torch.bfloat16, torch.float16


def refusal(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    if not q.is_cuda:
        return f"q is on {q.device}; it needs a Hopper GPU"
    if reason := _device_refusal(q.get_device()):
        return reason
    if q.dtype not in TYPES:
        return f"q has type {q.dtype}; it needs torch.bfloat16 or torch.float16"
    dims = q.shape[2], v.shape[-1]
    if not (shape_for(*dims) or is_wide(*dims)):
        needs = f"multiples of 8 up to {WIDE.key_dim} and {WIDE.value_dim}"
        return f"q and v have head dims {dims[0]} and {dims[1]}; it needs {needs}"
    return cache_refusal(k, v) if k.ndim == 4 else None


def block_refusal(q: Tensor, v: Tensor, options: Options) -> str | None:
    if not options.by_token:
        return picked.block_refusal(q, v, options)
    if not (options.shared_latent and q.shape[2] in GATHER_KEY_DIMS and v.shape[2] == GATHER_VALUE_DIM):
        dims = " or ".join(map(str, GATHER_KEY_DIMS))
        return f"with query blocks of 1 it needs a shared latent: head dim {dims}, v=None and v_dim={GATHER_VALUE_DIM}"
    if unserved := options.given() - SERVES_BY_TOKEN:
        return f"with query blocks of 1 it has no {' or '.join(sorted(unserved))}"
    return None


def mostly_pads(k: Tensor, v: Tensor, options: Options) -> bool:
    """Whether the wide kernels would give a whole tile to each tiny page or block. Triton's tiles are far smaller."""
    if k.ndim == 4:
        return k.shape[1] < WIDE_SMALLEST_PAGE
    if not options.block or options.by_token or not is_wide(k.shape[2], v.shape[2]):
        return False
    return picks.smallest_block(options) < WIDE_SMALLEST_BLOCK


@functools.cache
def _device_refusal(index: int) -> str | None:
    if not core.is_hopper(index):
        return f"q is on a {torch.cuda.get_device_name(index)}; it needs a Hopper GPU"
    return _library_refusal()


@functools.cache
def _library_refusal() -> str | None:
    """Cached, so it warns once."""
    if reason := core.sm90_trouble():
        warnings.warn(f"{reason}. Until then this Hopper GPU runs a slower back end.", stacklevel=1)
    return reason
