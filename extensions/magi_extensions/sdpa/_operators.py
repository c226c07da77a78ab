"""Replaces the kernels of torch's four flash-attention operators, and hands back the calls that magi does not serve."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from magi_extensions._masks import untraced
from magi_extensions.sdpa import _passes
from magi_extensions.sdpa._passes import OperatorCall

Arguments = dict[str, Any]  # An operator's, by the names in its schema.

# Any other argument must be None or False: `return_debug_mask`, ALiBi, paged keys, or whatever a later torch adds.
_UNDERSTOOD = frozenset(
    """query key value cum_seq_q cum_seq_k max_q max_k dropout_p is_causal scale window_size_left window_size_right
    grad_out out logsumexp rng_state unused philox_seed philox_offset""".split()  # noqa: SIM905
)


class Replacement:
    """Active from its making until `remove`.

    Args:
        key: the dispatch key whose kernels are replaced.
        backend: magi's.
        runs_on: whether that back end runs on a device.
    """

    def __init__(self, key: str, backend: str, runs_on: Callable[[torch.device], bool]) -> None:
        self._backend, self._runs_on = backend, functools.cache(runs_on)
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._replace("_flash_attention_forward", key, self._forward)
            self._replace("_flash_attention_backward", key, self._backward)
            self._replace("_scaled_dot_product_flash_attention", key, self._heads_first_forward)
            self._replace("_scaled_dot_product_flash_attention_backward", key, self._heads_first_backward)
        self._priorities = torch._C._get_sdp_priority_order()
        flash = SDPBackend.FLASH_ATTENTION.value
        torch._C._set_sdp_priority_order(sorted(self._priorities, key=lambda backend: backend != flash))

    def remove(self) -> None:
        self._library._destroy()
        torch._C._set_sdp_priority_order(self._priorities)

    def _replace(self, name: str, key: str, run: Callable[[Arguments], tuple[Any, ...] | None]) -> None:
        """`run` returns None for a call that it does not serve."""
        operator = getattr(torch.ops.aten, name).default
        own = torch.library.get_kernel(operator, key)
        parameters = operator._schema.arguments
        names = [parameter.name for parameter in parameters]
        defaults = {parameter.name: parameter.default_value for parameter in parameters}
        others = [name for name in names if name not in _UNDERSTOOD]

        @untraced  # Or torch.compile would trace it, inside the dispatcher, when a function that it skips calls it.
        def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
            arguments = defaults | dict(zip(names, args, strict=False)) | kwargs
            understood = all(arguments[name] is None or arguments[name] is False for name in others)
            device, results = arguments["query"].device, None
            if understood and self._runs_on(device):
                with torch.autocast(device.type, enabled=False):  # Unlike these operators, magi would follow it.
                    results = run(arguments)
            return own.call_boxed(keys, *args, **kwargs) if results is None else results

        self._library.impl(operator, kernel, key, with_keyset=True)

    def _forward(self, arguments: Arguments) -> tuple[Tensor, ...] | None:
        if not _passes.serves(call := _call(arguments)):
            return None
        # Only dropout reads the generator's state. The last two results are unused and empty.
        state, unused = (call.q.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ()))
        return *_passes.forward(call, self._backend), state, unused, call.q.new_empty(0)

    def _backward(self, arguments: Arguments) -> tuple[Tensor, ...] | None:
        if not _passes.serves(call := _call(arguments)):
            return None
        return _passes.backward(call, arguments["grad_out"], arguments["out"], arguments["logsumexp"], self._backend)

    def _heads_first_forward(self, arguments: Arguments) -> tuple[Any, ...] | None:
        if (results := self._forward(_tokens_first(arguments))) is None:
            return None
        out, lse, *rest = results
        return out.transpose(1, 2), lse, None, None, arguments["query"].shape[2], arguments["key"].shape[2], *rest

    def _heads_first_backward(self, arguments: Arguments) -> tuple[Tensor, ...] | None:
        gradients = self._backward(_tokens_first(arguments))
        return None if gradients is None else tuple(x.transpose(1, 2) for x in gradients)


def _call(arguments: Arguments) -> OperatorCall:
    return OperatorCall(
        q=arguments["query"],
        k=arguments["key"],
        v=arguments["value"],
        cu_q=arguments.get("cum_seq_q"),
        cu_k=arguments.get("cum_seq_k"),
        dropout=arguments["dropout_p"],
        causal=arguments["is_causal"],
        scale=arguments["scale"],
        window=(arguments.get("window_size_left"), arguments.get("window_size_right")),
    )


def _tokens_first(arguments: Arguments) -> Arguments:
    """From [batch, heads, tokens, dim]. These operators have no packed form, whatever they pass as lengths."""
    tensors = {"query", "key", "value", "out", "grad_out"} & arguments.keys()
    return (
        arguments | {name: arguments[name].transpose(1, 2) for name in tensors} | {"cum_seq_q": None, "cum_seq_k": None}
    )
