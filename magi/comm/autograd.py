"""Autograd for the collectives, on any transport: a cast's backward is a sum, and a reduce's backward is a cast.

A transfer starts outside autograd, and becomes a node of the graph when it is waited for. Selective checkpointing
recomputes it under any policy.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from magi.comm.reduce import by_row, mean_divisors
from magi.comm.route import Route
from magi.comm.transport import Finish, Op, Tensors
from magi.tensors import accumulator_type, never_skipped, save_marker, unobserved, untraced


def start_cast(tensors: Tensors, route: Route) -> Finish:
    with torch.no_grad(), unobserved():
        finish = route._transport.cast(tensors)
    return _with_autograd(_Cast, finish, (route,), tensors)


def start_reduce(parts: Tensors, route: Route, own: Tensors | None, op: Op, rows: int) -> Finish:
    with torch.no_grad(), unobserved():
        finish = route._transport.reduce(parts, own, op, rows)
    return _with_autograd(
        _LseMerge if op == "lse" else _Sum, finish, (route, op, own is not None), (*parts, *(own or ()))
    )


def _with_autograd(function: Any, finish: Finish, settings: tuple[Any, ...], inputs: Tensors) -> Finish:
    """Wraps `finish` in the autograd `function`, if gradients were enabled when the transfer started."""
    wanted = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    finish = partial(never_skipped, finish)

    def finish_with_autograd() -> Tensors:
        with torch.set_grad_enabled(wanted):
            return tuple(function.apply(finish, settings, *inputs)) if wanted else finish()

    return finish_with_autograd


def _differentiable(tensors: Sequence[Tensor]) -> list[int]:
    """Which tensors get gradients. The dtype decides, since ranks must agree and `requires_grad` may differ."""
    return [number for number, x in enumerate(tensors) if x.is_floating_point() or x.is_complex()]


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, finish: Finish, settings: tuple[Route], *tensors: Tensor) -> Tensors:
        (ctx.route,), ctx.rows, ctx.differentiable = settings, len(tensors[0]), _differentiable(tensors)
        save_marker(ctx, tensors[0])
        return finish()

    @staticmethod
    @untraced
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _, route = ctx.saved_tensors, ctx.route
        sums = start_reduce(tuple(grads[number] for number in ctx.differentiable), route, None, "sum", ctx.rows)()
        return None, None, *map(dict(zip(ctx.differentiable, sums, strict=True)).get, range(len(grads)))


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, finish: Finish, settings: tuple[Route, Op, bool], *_: Tensor) -> Tensors:
        results = finish()
        ctx.settings, ctx.differentiable = settings, _differentiable(results)
        save_marker(ctx, results[0])
        return results

    @staticmethod
    @untraced
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _, (route, op, has_own) = ctx.saved_tensors, ctx.settings
        mine = tuple(grads[number] for number in ctx.differentiable)
        if op == "avg":
            divisors = mean_divisors(route._traffic, len(mine[0]), mine[0].device, own=has_own)
            mine = tuple((x.to(accumulator_type(x.dtype)) / by_row(divisors, x)).to(x.dtype) for x in mine)
        sides = [start_cast(mine, route)(), mine][: 1 + has_own]
        found = [dict(zip(ctx.differentiable, side, strict=True)) for side in sides]
        return None, None, *(side.get(number) for side in found for number in range(len(grads)))


class _LseMerge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, finish: Finish, settings: tuple[Route, Op, bool], *pairs: Tensor) -> Tensors:
        merged = finish()
        ctx.route = settings[0]
        ctx.save_for_backward(*merged, *pairs)
        return merged

    @staticmethod
    @untraced
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, *pairs = ctx.saved_tensors
        dout, dlse = grads
        accum_type = torch.promote_types(accumulator_type(out.dtype), accumulator_type(lse.dtype))
        # The row's owner casts these to each rank that gave a part, which computes that part's gradients.
        shared = dout, lse.to(accum_type), dlse - (dout.to(accum_type) * out.to(accum_type)).sum(-1)
        results = _pair_gradients(pairs[:2], start_cast(shared, ctx.route)())
        if pairs[2:]:
            results += _pair_gradients(pairs[2:], shared)
        return None, None, *results


def _pair_gradients(pair: Sequence[Tensor], shared: Tensors) -> Tensors:
    """With w = exp(lse - merged lse): w dout for `out`, and w (dlse + dout . (out - merged out)) for `lse`."""
    (out, lse), (dout, merged_lse, offset) = pair, shared
    empty = lse.isneginf()
    weights = (lse - merged_lse).masked_fill(empty, 0).exp()
    dout, out = (x.to(weights.dtype).masked_fill(empty.unsqueeze(-1), 0) for x in (dout, out))
    return weights.unsqueeze(-1) * dout, weights * (offset.masked_fill(empty, 0) + (dout * out).sum(-1))
