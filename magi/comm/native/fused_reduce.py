"""Reduces the copies of each row that have come back to its owner, in one kernel: csrc/comm/node/reduce.cu."""

import math

import torch
from torch import Tensor

from magi.comm.native import libraries, messages
from magi.comm.native.launches import pack_struct
from magi.comm.traffic import Traffic
from magi.comm.transport import Op, Tensors
from magi.tensors import accumulator_type, addressable, current_stream, upload

# `ScalarType` and `ReduceOp` in csrc/comm/launch.h. Other types are widened first.
_TYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float64: 3, torch.int64: 4}
_OPS = {"sum": 0, "avg": 1, "lse": 2}


class FusedReducer:
    """Adds a route's copies in a fixed order, on at most `sms` SMs, or with 0 on all."""

    def __init__(self, traffic: Traffic, device: torch.device, sms: int = 0) -> None:
        table, self._count = messages.reduce_table(traffic.runs)
        self.table, self._last_row, self._sms = upload(table, device), int(table[self._count]), sms

    def add(self, copies: Tensor, total: Tensor) -> Tensor:
        """Adds the copies to their rows of `total`, a contiguous accumulator of at least fp32, in place."""
        assert total.is_contiguous() and total.dtype == accumulator_type(copies.dtype)
        self._launch("sum", (copies,), (total,), (total[: self._last_row],))
        return total

    def reduce(self, copies: Tensors, own: Tensors | None, op: Op, rows: int) -> Tensors:
        """Returns the reduced rows in the copies' types."""
        numbers = range(len(copies))
        results: list[Tensor] = []
        for together in [numbers] if op == "lse" else [[number] for number in numbers]:
            types = dict(zip(together, _working_types([copies[number].dtype for number in together]), strict=True))
            theirs, mine = (
                side and tuple(addressable(side[number]).to(dtype) for number, dtype in types.items())
                for side in (copies, own)
            )
            assert theirs
            results += (x.new_empty(rows, *x.shape[1:]) for x in theirs)
            self._launch(op, theirs, mine, tuple(results[-len(theirs) :]))
        return tuple(result.to(x.dtype) for result, x in zip(results, copies, strict=True))

    def _launch(self, op: Op, copies: Tensors, own: Tensors | None, results: Tensors) -> None:
        source, result = (torch.view_as_real(x) if x.is_complex() else x for x in (copies[0], results[0]))
        heads, dim = (math.prod(result.shape[1:-1]), result.shape[-1]) if op == "lse" else (1, result[:1].numel())
        if op == "lse" and not dim:  # The kernel writes an lse with its first element of `out`, so fake one.
            filled = [side and (side[1].unsqueeze(-1).clone(), side[1]) for side in (copies, own, results)]
            return self._launch(op, *filled)  # type: ignore[arg-type]
        if not result.numel():
            return None
        addresses = [
            side[i].data_ptr() if side and i < len(side) else 0 for i in (0, 1) for side in (copies, own, results)
        ]
        stream = current_stream(result.device).cuda_stream if result.is_cuda else 0
        arguments = pack_struct(
            *(*addresses, len(result), heads, dim, self.table.data_ptr(), self._count),
            *(_TYPES[source.dtype], _TYPES[result.dtype], _OPS[op], self._sms, result.device.index or 0, stream),
        )
        libraries.node().reduce(arguments)
        return None


def _working_types(types: list[torch.dtype]) -> list[torch.dtype]:
    """The types that the kernel gets, for one tensor or for (out, lse). lse must have out's accumulator type."""
    first = torch.float64 if torch.float64 in types else types[0]
    first = first if first in _TYPES else accumulator_type(first)
    return [first, accumulator_type(first)][: len(types)]
