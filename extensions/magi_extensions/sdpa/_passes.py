"""The two passes of torch's flash attention, with its layouts and conventions, computed by magi.

Tensors are [batch, tokens, heads, dim], or with cumulative lengths [tokens, heads, dim]. `lse` has the heads before
the tokens, and is +inf on a row without keys. Causal masks and windows are aligned bottom-right, as in magi. So either
pass can follow or precede torch's own.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

import magi
from magi_extensions._masks import window_of


class OperatorCall(NamedTuple):
    """The arguments that forward and backward both get."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_q: Tensor | None
    cu_k: Tensor | None
    dropout: float
    causal: bool
    scale: float | None
    window: tuple[int | None, int | None] = None, None


def serves(call: OperatorCall) -> bool:
    """Whether the Hopper kernel takes these arguments. Invalid ones are left to torch, for its own error."""
    q, k, v = call.q, call.k, call.v
    lengths = [x for x in (call.cu_q, call.cu_k) if x is not None]
    return (
        call.dropout == 0
        and (call.scale is None or 0 < call.scale < math.inf)
        and q.dtype in (torch.bfloat16, torch.float16)
        and all(x.dtype == q.dtype and x.device == q.device and x.numel() > 0 for x in (q, k, v))
        and (q.ndim, len(lengths)) in ((4, 0), (3, 2))
        and all(x.dtype == torch.int32 and x.device == q.device for x in lengths)
        and k.shape == v.shape
        and (k.ndim, k.shape[:-3], k.shape[-1]) == (q.ndim, q.shape[:-3], q.shape[-1])
        and q.shape[-2] % k.shape[-2] == 0
        and q.shape[-1] in range(8, 257, 8)
    )


def forward(call: OperatorCall, backend: str) -> tuple[Tensor, Tensor]:
    """`out`, with q's strides, and `lse`."""
    q, k, v = (x.detach().flatten(0, -3) for x in (call.q, call.k, call.v))
    out, stats = magi.attention(q, k, v, _sequences(call), scale=call.scale, stats="lse", backend=backend)
    lse = stats.lse.masked_fill(stats.lse.isneginf(), torch.inf)
    return _laid_out_like(call.q, out), lse.view(call.q.shape[:-1]).mT.contiguous()


def backward(call: OperatorCall, dout: Tensor, out: Tensor, lse: Tensor, backend: str) -> tuple[Tensor, ...]:
    """The gradients of q, k and v, with their strides."""
    inputs = call.q, call.k, call.v
    lse = lse.mT.flatten(0, -2)
    lse = lse.masked_fill(lse.isposinf(), -torch.inf)
    dout, q, k, v, out = (x.flatten(0, -3) for x in (dout, *inputs, out))
    gradients = magi.attention_backward(dout, q, k, v, out, lse, _sequences(call), scale=call.scale, backend=backend)
    return tuple(_laid_out_like(x, gradient) for x, gradient in zip(inputs, gradients, strict=True))


def _sequences(call: OperatorCall) -> magi.Varlen:
    """A batch's samples lie end to end. Unlike a `Mask`, this keeps nothing between calls, so any graph can hold it."""
    cu_q, cu_k = call.cu_q, call.cu_k
    if cu_q is None:
        (batch, queries), keys = call.q.shape[:2], call.k.shape[1]
        cu_q = torch.arange(0, batch * queries + 1, queries, dtype=torch.int32, device=call.q.device)
        cu_k = (
            None if keys == queries else torch.arange(0, batch * keys + 1, keys, dtype=torch.int32, device=cu_q.device)
        )
    window = window_of([-1 if side is None else side for side in call.window])
    return magi.Varlen(cu_q, cu_k, causal=call.causal, window=window)


def _laid_out_like(model: Tensor, x: Tensor) -> Tensor:
    """torch's compiler expects the strides of `empty_like`, and checks them."""
    x = x.view(model.shape)
    strides = torch.empty_like(model, device="meta").stride()
    if all(size == 1 or ours == theirs for size, ours, theirs in zip(x.shape, x.stride(), strides, strict=True)):
        return x.as_strided(x.shape, strides)
    return torch.empty_like(model).copy_(x)
