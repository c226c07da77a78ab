"""A linear map as one node of autograd's graph, however many operators and transfers it takes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from magi.tensors import never_skipped, save_marker, unobserved, untraced

Map = Callable[[Tensor], Tensor]


def linear_map(function: Map, transpose: Map, x: Tensor) -> Tensor:
    """`function(x)`, whose backward is `transpose`. Neither has to be differentiable, and neither may return `x`."""
    result: Tensor = _Linear.apply(function, transpose, x)  # type: ignore[no-untyped-call]
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Map, transpose: Map, x: Tensor) -> Tensor:
        ctx.maps = transpose, function
        save_marker(ctx, x)
        return never_skipped(lambda: (function(x).detach(),))[0]  # Autograd would refuse writes to a view.

    @staticmethod
    @untraced
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        _, (transpose, function) = ctx.saved_tensors, ctx.maps
        if torch.is_grad_enabled():
            return None, None, linear_map(transpose, function, gradient)
        with unobserved():
            return None, None, transpose(gradient)
