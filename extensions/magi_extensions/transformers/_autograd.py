"""What autograd and selective checkpointing see of the work in a layer."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode


def unobserved() -> AbstractContextManager[object]:
    """Hides the operators inside from selective checkpointing."""
    # torch's context costs as much as a launch, even with no mode to disable.
    return nullcontext() if _get_current_dispatch_mode() is None else _disable_current_modes()


def depending_on(x: Tensor, *others: Tensor) -> Tensor:
    """`x`, which autograd now takes to depend on `others`, at no cost.

    The backward of a transfer is collective, so autograd must reach it on every rank, also where its result is unused.
    """
    result: Tensor = _Depends.apply(x, *others)  # type: ignore[no-untyped-call]
    return result


class _Depends(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *others: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)
