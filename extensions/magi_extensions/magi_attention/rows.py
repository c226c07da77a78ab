"""Moving rows under a key.

magi's own `dispatch` and `undispatch` have exact adjoints as their backwards. MagiAttention takes a whole tensor and
its gradient to be the same on every rank, which makes each of the two the other's backward.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from magi_extensions.magi_attention.configs import DistAttnConfig
from magi_extensions.magi_attention.keys import (
    DEFAULT_CONFIG,
    DistAttnRuntimeKey,
    checked,
    magi_attn_flex_key,
    magi_attn_varlen_key,
)
from magi_extensions.magi_attention.ranges import AttnMaskType, AttnRanges, check_count

Move = Callable[[Tensor], Tensor]


def compute_pad_size(total_seqlen_q: int, cp_size: int, chunk_size: int) -> int:
    """The tokens that fill a sequence up to whole chunks on every rank. A key does that itself if `pad_size` is 0."""
    if cp_size < 1 or chunk_size < 1:
        raise ValueError(f"cp_size is {cp_size} and chunk_size is {chunk_size}; both must be at least 1")
    return -total_seqlen_q % (cp_size * chunk_size)


def pad_at_dim(x: Tensor, dim: int, pad_size: int, value: float = 0.0, side: str = "right") -> Tensor:
    """`x` with `pad_size` entries of `value` along `dim`: after its own, or before them if `side` is "left"."""
    check_count("pad_size", pad_size)
    if side not in ("left", "right"):
        raise ValueError(f"side is {side!r}; it must be 'left' or 'right'")
    shape = list(x.shape)
    shape[dim] = pad_size
    padding = x.new_full(shape, value)
    return torch.cat([padding, x] if side == "left" else [x, padding], dim)


def unpad_at_dim(x: Tensor, dim: int, pad_size: int) -> Tensor:
    """A view of `x` without its last `pad_size` entries along `dim`."""
    if not 0 <= pad_size <= x.shape[dim]:
        raise ValueError(f"pad_size is {pad_size}; it must be from 0 to the {x.shape[dim]} entries along dim {dim}")
    return x.narrow(dim, 0, x.shape[dim] - pad_size)


def squash_batch_dim(x: Tensor) -> Tensor:
    """From [batch, tokens, ...] to [batch × tokens, ...]."""
    return x.flatten(0, 1)


def dispatch(x: Tensor, key: DistAttnRuntimeKey, pad_value: float = 0.0) -> Tensor:
    """This rank's rows of the padded `x`. Its backward is collective, and gives every rank the whole gradient."""
    plan = checked(key)._plan
    if x.shape[:1] != (key._tokens,):
        raise ValueError(f"x has shape {tuple(x.shape)}; it must have the key's {key._tokens} tokens, without padding")
    if key.pad_size:
        x = pad_at_dim(x, 0, key.pad_size, pad_value)
    return _mirrored(x, plan.dispatch, plan.undispatch)


def magi_attn_flex_dispatch(
    x: Tensor,
    q_ranges: AttnRanges,
    k_ranges: AttnRanges,
    attn_mask_type: AttnMaskType | str | Sequence[AttnMaskType | str],
    total_seqlen_q: int,
    total_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    head_dim: int,
    pad_size: int,
    cp_group_or_mesh: dist.ProcessGroup | DeviceMesh,
    dist_attn_config: DistAttnConfig | None = DEFAULT_CONFIG,
    is_same_source: bool = True,
    is_q_permutable: bool = True,
    is_k_permutable: bool = True,
    chunk_size: int | None = None,
) -> tuple[Tensor, DistAttnRuntimeKey]:
    """This rank's rows of `x`, and the key that `magi_attn_flex_key` makes of the other arguments. Collective."""
    mask = q_ranges, k_ranges, attn_mask_type, total_seqlen_q, total_seqlen_k
    sizes = num_heads_q, num_heads_kv, head_dim, pad_size
    flags = is_same_source, is_q_permutable, is_k_permutable
    key = magi_attn_flex_key(*mask, *sizes, cp_group_or_mesh, dist_attn_config, *flags, chunk_size)
    return dispatch(x, key), key


def magi_attn_varlen_dispatch(
    x: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    num_heads_q: int,
    num_heads_kv: int,
    head_dim: int,
    pad_size: int,
    cp_group_or_mesh: dist.ProcessGroup | DeviceMesh,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    dist_attn_config: DistAttnConfig | None = DEFAULT_CONFIG,
    chunk_size: int | None = None,
) -> tuple[Tensor, DistAttnRuntimeKey]:
    """This rank's rows of `x`, and the key that `magi_attn_varlen_key` makes of the other arguments. Collective."""
    sizes = cu_seqlens_q, cu_seqlens_k, num_heads_q, num_heads_kv, head_dim, pad_size
    key = magi_attn_varlen_key(*sizes, cp_group_or_mesh, causal, window_size, dist_attn_config, chunk_size)
    return dispatch(x, key), key


def undispatch(x: Tensor, key: DistAttnRuntimeKey, is_partial_grad: bool = False) -> Tensor:
    """All ranks' rows in their first order, without the padding. Collective.

    Backward keeps this rank's rows of its own gradient, or with `is_partial_grad` of the sum of all ranks'.
    """
    plan = checked(key)._plan
    whole = plan.undispatch(x) if is_partial_grad else _mirrored(x, plan.undispatch, plan.dispatch)
    return whole[: key._tokens] if key.pad_size else whole


def roll(x: Tensor, shift: int, dim: int, key: DistAttnRuntimeKey) -> Tensor:
    """`torch.roll` of the unpadded sequence, whose dispatched tokens lie along `dim`. Padding stays. Collective."""
    plan = checked(key)._plan
    if not key.pad_size:
        return plan.roll(x, shift, dim)
    sources = np.arange(key.total_seqlen_q)
    sources[: key._tokens] = np.roll(sources[: key._tokens], shift)
    return plan.take(x, sources, dim)


roll_simple = roll  # MagiAttention's two differ only in how they send.


def get_position_ids(key: DistAttnRuntimeKey) -> Tensor:
    """Each local token's index in the whole sequence; the last real token's for padding. On the GPU under NCCL."""
    indices = checked(key)._plan.indices.clamp(max=max(key._tokens - 1, 0))
    return indices.to("cuda", non_blocking=True) if "nccl" in dist.get_backend_config(key.cp_group) else indices


class _Mirrored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Move, back: Move) -> Tensor:
        ctx.there, ctx.back = there, back
        # A checkpoint recomputes only up to the last tensor saved, and all its ranks must repeat a transfer.
        ctx.save_for_backward(x.new_empty(0))
        return there(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        _ = ctx.saved_tensors
        return _mirrored(gradient, ctx.back, ctx.there), None, None


_mirrored: Callable[[Tensor, Move, Move], Tensor] = _Mirrored.apply
