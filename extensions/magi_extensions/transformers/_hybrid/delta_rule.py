"""The gated delta rule and KDA. Their state is [heads, key dim, value dim], and its columns do not mix.

So a linked run gets further columns: the values [v, 0], and the initial state [0, I]. The kernel then returns the
output [out, M] and the final state [state, transition]. If the run truly starts from S, its output is out + M S.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import magi
from magi_extensions.transformers._hybrid.by_head import by_head
from magi_extensions.transformers._hybrid.interception import Kernel
from magi_extensions.transformers._hybrid.libraries import packed_kernel
from magi_extensions.transformers._hybrid.rows import RunRows, SomeRuns, depending_on


def delta_rule(
    plan: magi.Plan, rows: RunRows, kernel: Kernel, name: str, *qkv: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> Tensor:
    """`kernel` is the model's function, and `name` that of its rule in flash-linear-attention."""
    (_, k, v), inputs = qkv, (*qkv, g, beta)
    heads, key_dim, value_dim = v.shape[2], k.shape[3], v.shape[3]
    packed = packed_kernel(v, f"fla.ops.{name}", f"chunk_{name}")

    def call(kernel: Kernel, tensors: Any, state: Tensor | None, **more: Any) -> Any:
        more |= {"g": tensors[3], "beta": tensors[4], "initial_state": state, "output_final_state": state is not None}
        return kernel(*tensors[:3], **options | more)

    def scan(runs: SomeRuns, tensors: list[Tensor], state: Tensor | None = None) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs and the final states, in parts. Every run starts from `state`."""
        if packed is None:
            outs, finals = zip(*(call(kernel, run, state) for run in runs.each(*tensors)), strict=True)
            return list(outs), list(finals)
        states = None if state is None else state.expand(len(runs), -1, -1, -1).contiguous()
        out, final = call(packed, tensors, states, cu_seqlens=runs.edges, cu_seqlens_cpu=runs.host_edges)
        return [out] if state is None else list(out.split(runs.lengths, 1)), [final]

    outs = scan(rows.whole, rows.whole.take(*inputs))[0] if rows.whole else []
    identity = torch.eye(value_dim + key_dim, dtype=torch.float32, device=v.device)
    first_state = identity[value_dim:].expand(1, heads, -1, -1)
    maps = first_state[:0]
    wide_outs: list[Tensor] = []
    if rows.linked:
        wide = rows.linked.take(*inputs)
        wide[2] = functional.pad(wide[2], (0, key_dim))
        wide_outs, finals = scan(rows.linked, wide, first_state)
        maps = torch.cat(finals)
    starts = plan.pass_state(*depending_on(maps, *inputs).split([value_dim, key_dim], -1))

    # As one product, [out, M] @ [I; S] has a backward that adds no slices' gradients up.
    keep = identity[:value_dim, :value_dim].expand(len(starts), heads, -1, -1)
    for out, weights in zip(wide_outs, torch.cat([keep, starts], 2).to(v.dtype), strict=True):
        outs.append(by_head(out, weights.to(out.dtype)))
    return depending_on(rows.joined(outs), starts)
