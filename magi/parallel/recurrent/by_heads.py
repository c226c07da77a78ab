"""Trades some rows of all heads for all rows of some heads, and back. Any number of heads and of ranks will do."""

import numpy as np
from torch import Tensor
from torch.distributed import ProcessGroup

from magi.comm.all_to_all import Exchange
from magi.mask.slices import Integers
from magi.parallel.recurrent.linear import linear_map
from magi.planner.geometry import even_counts, offsets
from magi.tensors import DeviceCopies, take


def own_heads(heads: int, group: ProcessGroup | None) -> slice:
    rank, world_size = (0, 1) if group is None else (group.rank(), group.size())
    start, stop = offsets(even_counts(heads, world_size))[rank : rank + 2].tolist()
    return slice(start, stop)


class HeadTrade:
    """One rank's side of the trade, made without traffic. `owners` has the rank of each row, in the rows' order.

    What travels is an *entry*, one head of one row. Entries arrive sorted by the row's rank, the head and the row.
    """

    def __init__(self, owners: Integers, heads: int, group: ProcessGroup | None) -> None:
        rank, world_size = (0, 1) if group is None else (group.rank(), group.size())
        row_counts, head_counts = np.bincount(owners, minlength=world_size), even_counts(heads, world_size)
        sent, received = head_counts * row_counts[rank], head_counts[rank] * row_counts
        self._there = Exchange(group, sent.tolist(), received.tolist())
        self._back = self._there.reversed()
        self._local_shape = heads, int(row_counts[rank])

        local_rows = np.empty_like(owners)
        local_rows[owners.argsort(kind="stable")] = np.arange(len(owners)) - offsets(row_counts)[:-1].repeat(row_counts)
        first = offsets(received)[owners] + local_rows
        # [all rows, this rank's heads]: where each entry arrives.
        self.entries: Integers = first[:, None] + row_counts[owners, None] * np.arange(head_counts[rank])
        inverse = np.empty(self.entries.size, np.int64)
        inverse[self.entries.ravel()] = np.arange(self.entries.size)
        self._entries, self._inverse = DeviceCopies(self.entries.ravel()), DeviceCopies(inverse)

    def to_heads(self, x: Tensor) -> Tensor:
        """[all rows, this rank's heads, ...] of [this rank's rows, all heads, ...]."""
        return linear_map(self._to_heads, self._to_rows, x)

    def to_rows(self, x: Tensor) -> Tensor:
        """The inverse of `to_heads`."""
        return linear_map(self._to_rows, self._to_heads, x)

    def send(self, x: Tensor) -> Tensor:
        """[entries, ...] of [this rank's rows, all heads, ...], outside autograd."""
        return self._there(x.transpose(0, 1).flatten(0, 1))

    def send_back(self, entries: Tensor) -> Tensor:
        """The inverse of `send`. The result has the heads outermost in memory."""
        return self._back(entries).view(*self._local_shape, *entries.shape[1:]).transpose(0, 1)

    def _to_heads(self, x: Tensor) -> Tensor:
        return take(self.send(x), 0, self._entries.on(x.device)).view(*self.entries.shape, *x.shape[2:])

    def _to_rows(self, x: Tensor) -> Tensor:
        return self.send_back(take(x.flatten(0, 1), 0, self._inverse.on(x.device))).contiguous()
