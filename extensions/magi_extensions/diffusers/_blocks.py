"""The means of the whole sequence's blocks of tokens, from which a user's function picks."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


class PickedBlocks:
    """Blocks of `size` of a sequence's `tokens`, of which this rank has `indices`. From `used` on they are padding."""

    def __init__(self, size: int, tokens: int, used: int, indices: Tensor, device: torch.device) -> None:
        indices = indices[indices < used]  # They rise, so these are the rank's first rows.
        held, slots = (indices // size).unique(return_inverse=True)
        counts = (used - torch.arange(0, tokens, size)).clamp(1, size)
        tables = held, slots * size + indices % size, counts[:, None, None]
        self._size = size
        self._held, self._places, self._counts = (table.to(device, non_blocking=True) for table in tables)

    @torch.no_grad()
    def means(self, q: Tensor, k: Tensor, group: ProcessGroup | None) -> tuple[Tensor, Tensor]:
        """From this rank's [batch, rows, heads, dim], all [batch, blocks, heads, dim] in fp32. Collective."""
        batch, _, heads, dim = q.shape
        sums = q.new_zeros(2, batch, len(self._counts), heads, dim, dtype=torch.float32)
        for total, x in zip(sums, (q, k), strict=True):
            # `index_add` has no fixed order on a GPU, so a recomputed layer might pick other blocks than at first.
            slots = x.new_zeros(batch, len(self._held) * self._size, heads, dim)
            slots.index_copy_(1, self._places, x[:, : len(self._places)])
            total[:, self._held] = slots.unflatten(1, (len(self._held), self._size)).sum(2, dtype=torch.float32)
        if group is not None:
            dist.all_reduce(sums, group=group)
        return sums[0] / self._counts, sums[1] / self._counts
