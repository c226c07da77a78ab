"""A product with one matrix for each head, which keeps tokens outermost in memory.

`einsum` would put the heads outermost, in its result and in the gradient, and each would then have to be copied.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils._python_dispatch import _disable_current_modes


def by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[1, tokens, heads, n] of [1, tokens, heads, m] and [heads, m, n]."""
    result: Tensor = _ByHead.apply(x, matrices)  # type: ignore[no-untyped-call]
    return result


class _ByHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Tensor) -> Tensor:
        ctx.save_for_backward(x, matrices)
        # Selective checkpointing skips the operators that it has saved, and so would leave the result unwritten.
        with _disable_current_modes():
            return _product(x, matrices)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, matrices = ctx.saved_tensors
        return _product(gradient, matrices.mT), x[0].permute(1, 2, 0) @ gradient[0].transpose(0, 1)


def _product(x: Tensor, matrices: Tensor) -> Tensor:
    out = x.new_empty(*x.shape[:3], matrices.shape[2])
    torch.bmm(x[0].transpose(0, 1), matrices, out=out[0].transpose(0, 1))
    return out
