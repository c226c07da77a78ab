"""The output of linked runs, once their starting states are known: `out + M @ S`, for each run and head.

Tokens stay outermost in memory. `einsum` would put the heads there, in its result and in the gradient, and each would
then have to be copied.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from magi_extensions.transformers._autograd import unobserved


def true_output(wide: Tensor, starts: Tensor, identities: Tensor, lengths: list[int]) -> Tensor:
    """[1, tokens, heads, v], as the one product [out, M] @ [I; S].

    Args:
        wide: [out, M], of shape [1, tokens, heads, v + k].
        starts: S, of shape [runs, heads, k, v].
        identities: I, of shape [runs, heads, v, v].
        lengths: each run's tokens.
    """
    result: Tensor = _TrueOutput.apply(wide, starts, identities, lengths)  # type: ignore[no-untyped-call]
    return result


class _TrueOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wide: Tensor, starts: Tensor, identities: Tensor, lengths: list[int]) -> Tensor:
        # Selective checkpointing skips the operators that it has saved, and so would leave the result unwritten.
        with unobserved():
            weights = torch.cat([identities, starts], 2).to(wide.dtype)
            out = _product(wide, weights, lengths)
        ctx.lengths = lengths
        ctx.save_for_backward(wide, weights)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (wide, weights), v = ctx.saved_tensors, gradient.shape[3]
        dstarts = weights.new_empty(*weights.shape[:2], weights.shape[2] - v, v)
        runs = _by_run(wide[..., v:], ctx.lengths), _by_run(gradient, ctx.lengths)
        for m, dout, dstart in zip(*runs, dstarts.unbind(), strict=True):
            torch.bmm(m.mT, dout, out=dstart)
        return _product(gradient, weights.mT, ctx.lengths), dstarts, None, None


def _product(x: Tensor, matrices: Tensor, lengths: list[int]) -> Tensor:
    out = x.new_empty(*x.shape[:3], matrices.shape[3])
    for run, matrix, result in zip(_by_run(x, lengths), matrices.unbind(), _by_run(out, lengths), strict=True):
        torch.bmm(run, matrix, out=result)
    return out


def _by_run(x: Tensor, lengths: list[int]) -> tuple[Tensor, ...]:
    """Views of shape [heads, tokens, dim]."""
    return x.squeeze(0).transpose(0, 1).split_with_sizes(lengths, 1)
