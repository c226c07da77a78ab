"""torch.distributed's all-to-all, for rows of any type."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from magi.comm import drain, liveness
from magi.comm.process_groups import device_types
from magi.tensors import current_stream, dense


class Exchange:
    """Sends rank 0 the first `sent[0]` rows, rank 1 the next `sent[1]`, and so on. The current stream waits for them.

    It knows no routes, checks or autograd: for a few rows, those cost the host more than the transfer does.
    """

    def __init__(self, group: ProcessGroup | None, sent: list[int], received: list[int]) -> None:
        self._group, self._sent, self._received = group, sent, received
        self._device_types = [] if group is None else device_types(group)

    def reversed(self) -> "Exchange":
        return Exchange(self._group, self._received, self._sent)

    def __call__(self, x: Tensor) -> Tensor:
        if self._group is None:
            return x.clone(memory_format=torch.contiguous_format)
        if (device := x.device).type not in self._device_types:
            return self(x.to(self._device_types[0])).to(device)
        target = x.new_empty(sum(self._received), *x.shape[1:])
        with liveness.check_on_failure(self._group):
            start(self._group, dense(x), target, self._sent, self._received).wait()
        if x.is_cuda:
            drain.track(current_stream(device))
        return target


def start(group: ProcessGroup, source: Tensor, target: Tensor, *counts: list[int]) -> Any:
    """`counts` are the rows for each rank, and those from each. Returns torch's handle of the transfer."""
    outgoing, incoming = byte_counts(source, *counts)
    return dist.all_to_all_single(as_bytes(target), as_bytes(source), incoming, outgoing, group, async_op=True)


def byte_counts(x: Tensor, *counts: list[int]) -> list[list[int]]:
    width = math.prod(x.shape[1:]) * x.element_size()
    return [[count * width for count in side] for side in counts]


def as_bytes(x: Tensor) -> Tensor:
    """A contiguous tensor's memory. Bytes are the one type that every back end carries."""
    # Not `view(-1)`: a contiguous tensor of one element or none may keep any stride.
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)
