"""Reduces the copies of each row that have come back to its owner, with torch's operators."""

import math
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from magi.comm.traffic import Traffic
from magi.comm.transport import Op, Tensors
from magi.tensors import ByPlace, accumulator_type, upload

# Up to this many runs are added one by one, as slices, which reads and writes far less memory than indexing.
FEW_RUNS = 32


def by_row(values: Tensor, like: Tensor) -> Tensor:
    """One value a row, shaped to broadcast against `like`."""
    return values.view(len(values), *[1] * (like.ndim - 1))


def mean_divisors(traffic: Traffic, rows: int, device: torch.device, *, own: bool) -> Tensor:
    """How many contributions each row has, or 1 where it has none."""
    return upload(np.maximum(np.bincount(traffic.rows, minlength=rows) + own, 1), device)


class Reducer(Protocol):
    """`TorchReducer`, or the native transport's kernel."""

    def add(self, copies: Tensor, total: Tensor) -> Tensor: ...

    def reduce(self, copies: Tensors, own: Tensors | None, op: Op, rows: int) -> Tensors: ...


class TorchReducer:
    """Adds a route's copies in a fixed order, and caches the index tensors for that on one device."""

    def __init__(self, traffic: Traffic, device: torch.device) -> None:
        self._traffic, self._device = traffic, device
        self._rows: ByPlace[Tensor] = ByPlace()
        self._rounds: ByPlace[tuple[tuple[Tensor, Tensor], ...]] = ByPlace()

    def _upload_rounds(self) -> tuple[tuple[Tensor, Tensor], ...]:
        indices = [index for addition in self._traffic.reduction_tree() for index in addition]
        uploaded = upload(np.concatenate(indices), self._device).split_with_sizes([len(index) for index in indices])
        return tuple(zip(uploaded[::2], uploaded[1::2], strict=True))

    def add(self, copies: Tensor, total: Tensor) -> Tensor:
        """Adds the copies to their rows of `total`, in place and in a fixed order. May overwrite `copies`."""
        runs = self._traffic.spans
        few = len(runs) <= FEW_RUNS
        # `add_` widens 16-bit floats as it goes, but refuses 8-bit ones and most unsigned types.
        if not (few and copies.dtype in (torch.float16, torch.bfloat16)):
            copies = copies.to(total.dtype)
        if few:
            copy = 0
            for start, stop in runs.tolist():
                total[start:stop].add_(copies[copy : copy + stop - start])
                copy += stop - start
            return total
        *rounds, (rows, firsts) = self._rounds.get(self._device, self._upload_rounds)
        for targets, sources in rounds:
            copies.index_add_(0, targets, copies.index_select(0, sources))
        return total.index_add_(0, rows, copies.index_select(0, firsts) if rounds else copies)

    def reduce(self, copies: Tensors, own: Tensors | None, op: Op, rows: int) -> Tensors:
        """Returns the reduced rows in the copies' types. Overwrites `copies`."""
        if op == "lse":
            results = self._merge(copies, own, rows)
        else:
            results = [self._sum(x, mine, rows) for x, mine in zip(copies, own or [None] * len(copies), strict=True)]
        if op == "avg":
            divisors = mean_divisors(self._traffic, rows, copies[0].device, own=own is not None)
            results = [total.div_(by_row(divisors, total)) for total in results]
        return tuple(result.to(x.dtype) for result, x in zip(results, copies, strict=True))

    def _sum(self, copies: Tensor, own: Tensor | None, rows: int) -> Tensor:
        accum_type = accumulator_type(copies.dtype)
        if own is None:
            return self.add(copies, copies.new_zeros(rows, *copies.shape[1:], dtype=accum_type))
        return self.add(copies, own.to(accum_type, copy=True, memory_format=torch.contiguous_format))

    def _merge(self, copies: Tensors, own: Tensors | None, rows: int) -> list[Tensor]:
        """Softmax-weighted sums of (out, lse) pairs."""
        out, lse = copies
        accum_type = torch.promote_types(accumulator_type(out.dtype), accumulator_type(lse.dtype))
        lse = lse.to(accum_type)
        copy_rows = self._rows.get(self._device, lambda: upload(self._traffic.rows, self._device))

        # weight = exp(lse - the row's max lse). A max is exact in any order, so the scatter is deterministic.
        max_lse = lse.new_full((rows, *lse.shape[1:]), -math.inf) if own is None else own[1].to(accum_type)
        max_lse = max_lse.scatter_reduce(0, by_row(copy_rows, lse).expand_as(lse), lse, "amax")
        max_lse.masked_fill_(max_lse.isneginf(), 0)
        weighted, weights = _weigh(out, lse, max_lse.index_select(0, copy_rows))
        own_weighted, own_weights = (None, None) if own is None else _weigh(own[0], own[1], max_lse)

        # The largest weight is 1, so only rows without a contribution have a smaller total.
        total = self._sum(weights, own_weights, rows)
        return [self._sum(weighted, own_weighted, rows).div_(total.clamp_min(1).unsqueeze(-1)), max_lse + total.log()]


def _weigh(out: Tensor, lse: Tensor, max_lse: Tensor) -> tuple[Tensor, Tensor]:
    weights = (lse - max_lse).exp()
    # An empty part may hold anything, and 0 times NaN is NaN.
    return (out.to(weights.dtype) * weights.unsqueeze(-1)).masked_fill_(lse.isneginf().unsqueeze(-1), 0), weights
