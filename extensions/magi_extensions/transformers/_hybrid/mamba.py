"""Mamba-2's scan. Its state is [heads, head dim, state size], and at each token a head's decays by exp(a dt).

So if a run truly starts from S, its output gains exp(a cumsum(dt)) S c. The model's function gives the rest.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import magi
from magi_extensions.transformers._autograd import depending_on
from magi_extensions.transformers._hybrid.interception import Kernel
from magi_extensions.transformers._hybrid.libraries import packed_kernel
from magi_extensions.transformers._hybrid.rows import RunRows
from magi_extensions.transformers._models import Refusal


def mamba_scan(
    plan: magi.Plan,
    rows: RunRows,
    kernel: Kernel,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    **options: Any,
) -> Tensor:
    if options.get("z") is not None:
        raise Refusal("a Mamba layer gates its scan inside the kernel, where an earlier run's state cannot be added")
    inputs, heads, groups = (x, dt, b, c), x.shape[2], c.shape[2]
    packed = packed_kernel(x, "mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined")

    def scan(kernel: Kernel, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, **more: Any) -> Any:
        return kernel(x, dt, a, b, c, **options | more)

    whole, linked = rows.whole.take(*inputs), rows.linked.each(*rows.linked.take(*inputs))
    if packed and rows.whole:
        outs = [scan(packed, *whole, seq_idx=rows.whole.run_of_each_row)]
    else:
        outs = [scan(kernel, *run) for run in rows.whole.each(*whole)]

    # mamba_ssm differentiates only a sequence's last state, so each linked run has a call of its own.
    scanned = [scan(packed or kernel, *run, return_final_states=True) for run in linked]
    decays = [(a * _time_steps(own_dt, **options)).cumsum(1).exp() for _, own_dt, _, _ in linked]
    none = x.new_empty(0, heads, x.shape[3], b.shape[3], dtype=torch.float32)
    states = torch.cat([none, *(final for _, final in scanned)])
    totals = torch.cat([none[..., 0, 0], *(decay[:, -1] for decay in decays)])
    parameters = [value for value in (a, *options.values()) if isinstance(value, Tensor)]
    starts = plan.pass_state(depending_on(states, *inputs, *parameters), totals)

    for (*_, own_c), (out, _), decay, start in zip(linked, scanned, decays, starts, strict=True):
        read = torch.einsum("btgn,ghpn->btghp", own_c.to(out.dtype), start.unflatten(0, (groups, -1)).to(out.dtype))
        outs.append(torch.addcmul(out, read.flatten(2, 3), decay[..., None].to(out.dtype)))
    return depending_on(rows.joined(outs).contiguous(), starts)


def _time_steps(
    dt: Tensor,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **_: object,
) -> Tensor:
    """`dt` as the scan uses it, in fp32."""
    steps = dt.float() if dt_bias is None else dt.float() + dt_bias
    return (functional.softplus(steps) if dt_softplus else steps).clamp(*dt_limit)
