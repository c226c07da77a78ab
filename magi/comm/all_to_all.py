"""torch.distributed's all-to-all, for rows of any type."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from magi.comm import drain, liveness
from magi.comm.process_groups import collective_device
from magi.tensors import current_stream, dense


def exchange(group: ProcessGroup | None, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
    """Sends rank 0 the first `sent[0]` rows, rank 1 the next `sent[1]`, and so on. The current stream waits for them.

    It knows no routes, checks or autograd: for a few rows, those cost the host more than the transfer does.
    """
    if group is None:
        return x.clone(memory_format=torch.contiguous_format)
    source = dense(x.to(collective_device(group, x.device)))
    target = source.new_empty(sum(received), *x.shape[1:])
    with liveness.check_on_failure(group):
        start(group, source, target, sent, received).wait()
    if source.is_cuda:
        drain.track(current_stream(source.device))
    return target.to(x.device)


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
