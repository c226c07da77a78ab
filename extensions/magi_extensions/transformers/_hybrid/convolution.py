"""A causal convolution, in one call: each run gets its halo in front, and the results for the halos are dropped.

Rows are moved by gathers, in backward too. The backward of torch's own gather would add them up with atomics.
"""

from typing import Any

import torch
from torch import Tensor

import magi
from magi_extensions.transformers._autograd import unobserved
from magi_extensions.transformers._hybrid.interception import Kernel
from magi_extensions.transformers._hybrid.rows import RunRows, WithHalos


def convolve(plan: magi.Plan, rows: RunRows, kernel: Kernel, x: Tensor, *args: Any, **options: Any) -> Tensor:
    """`x` and the result are [1, channels, tokens]."""
    reach = ((args[0] if args else options["weight"]).shape[-1] - 1) * options.get("dilation", 1)
    tokens, places = x.permute(2, 0, 1), rows.with_halos(reach)
    longer = _AddHalos.apply(tokens, plan.halo(tokens, reach), places)  # type: ignore[no-untyped-call]
    out = kernel(longer.permute(1, 2, 0), *args, **options).permute(2, 0, 1)
    shorter: Tensor = _DropHalos.apply(out, places)  # type: ignore[no-untyped-call]
    return shorter.permute(1, 2, 0)


class _AddHalos(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, halos: Tensor, places: WithHalos) -> Tensor:
        ctx.places, ctx.halo_shape = places, halos.shape
        with unobserved():  # Selective checkpointing refuses a write to a result that it has saved.
            return tokens.index_select(0, places.rows).index_copy_(0, places.of_halos, halos.flatten(0, 1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        dhalos = gradient.index_select(0, ctx.places.of_halos).view(ctx.halo_shape)
        return gradient.index_select(0, ctx.places.of_rows), dhalos, None


class _DropHalos(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, longer: Tensor, places: WithHalos) -> Tensor:
        ctx.places = places
        return longer.index_select(0, places.of_rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.index_select(0, ctx.places.rows).index_fill_(0, ctx.places.of_halos, 0), None
