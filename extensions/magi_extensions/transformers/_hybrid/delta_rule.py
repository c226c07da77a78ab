"""The gated delta rule and KDA. Their state is [heads, key dim, value dim], and its columns do not mix.

So a linked run gets further columns: the values [v, 0], and the initial state [0, I]. The kernel then returns the
output [out, M] and the final state [state, transition]. If the run truly starts from S, its output is out + M S.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import magi
from magi_extensions.transformers._autograd import depending_on
from magi_extensions.transformers._hybrid.interception import Kernel
from magi_extensions.transformers._hybrid.libraries import packed_kernel
from magi_extensions.transformers._hybrid.rows import RunRows, SomeRuns
from magi_extensions.transformers._hybrid.true_output import true_output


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

    def scan(runs: SomeRuns, tensors: list[Tensor], states: Tensor | None = None) -> Any:
        """The output, and with initial `states` the final ones."""
        if packed is not None:
            return call(packed, tensors, states, cu_seqlens=runs.edges, cu_seqlens_cpu=runs.host_edges)
        own_states = [None] * len(runs) if states is None else states[:, None]
        outs, finals = zip(*map(partial(call, kernel), runs.each(*tensors), own_states), strict=True)
        return torch.cat(outs, 1), None if states is None else torch.cat(finals)

    def starts_of(maps: Tensor) -> Tensor:
        return plan.pass_state(*depending_on(maps, *inputs).split_with_sizes([value_dim, key_dim], -1))

    outs = [scan(rows.whole, rows.whole.take(*inputs))[0]] if rows.whole else []
    identities, first_states = rows.identities(heads, key_dim, value_dim)
    if not rows.linked:  # The rank takes part with no maps, which is what `first_states` then holds.
        return depending_on(rows.joined(outs), starts_of(first_states))
    linked = rows.linked.take(*inputs)
    linked[2] = functional.pad(linked[2], (0, key_dim))
    wide, maps = scan(rows.linked, linked, first_states)
    return rows.joined([*outs, true_output(wide, starts_of(maps), identities, rows.linked.lengths)])
