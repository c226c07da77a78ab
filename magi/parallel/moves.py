"""Rearranges the rows of a dispatched tensor. Only rows that change rank travel, once to each rank that wants them."""

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from magi.comm import Route, group_cast
from magi.comm.process_groups import collective_device
from magi.mask.slices import LIMIT, Integers, stack
from magi.planner.placement import Placement
from magi.tensors import take, upload


class Move:
    """One rank's side of a rearrangement, made without traffic.

    Args:
        placement: who holds which tokens.
        group: the ranks.
        wanted: for each of this rank's rows, the token that it gets, or -1 for zeros.
        sources: this rank's tokens, each as often as any rank wants it,
        targets: and the tokens whose rows get them.
        onto: who holds the targets, if they are the tokens of another sequence.
    """

    def __init__(
        self,
        placement: Placement,
        group: ProcessGroup | None,
        wanted: Integers,
        sources: Integers,
        targets: Integers,
        onto: Placement | None = None,
    ) -> None:
        rank = 0 if group is None else group.rank()
        self._group = group

        # Both sides sort by the other rank and then by the sender's row, which is the order of arrival.
        receivers, rows = locate(onto or placement, targets)[0], locate(placement, sources)[1]
        leaving = np.unique((receivers * LIMIT + rows)[receivers != rank])
        firsts = np.flatnonzero(np.diff(leaving, prepend=-2) != 1)
        receivers, starts = np.divmod(leaving[firsts], LIMIT)
        runs = stack(starts, starts + np.diff(firsts, append=len(leaving)), receivers)

        senders, self._rows = locate(placement, np.maximum(wanted, 0))
        remote = (senders != rank) & (wanted >= 0)
        arriving, places = np.unique((senders * LIMIT + self._rows)[remote], return_inverse=True)
        self._route = Route._of(runs, np.bincount(arriving // LIMIT, minlength=placement.world_size), group)

        # Rows are picked from this rank's own, then those that arrive, then one of zeros.
        self._rows[remote] = placement.counts[rank] + places
        self._rows[wanted < 0] = placement.counts[rank] + len(arriving)

    def apply(self, x: Tensor, dim: int) -> Tensor:
        own = x.movedim(dim, 0)
        arrived = group_cast(own.to(collective_device(self._group, x.device)), self._route).to(x.device)
        rows = torch.cat([own, arrived, own.new_zeros(1, *own.shape[1:])])
        return take(rows.movedim(0, dim), dim, upload(self._rows, x.device))


def locate(placement: Placement, tokens: Integers) -> tuple[Integers, Integers]:
    """Each token's rank, and its row there."""
    run = placement.edges.searchsorted(tokens, side="right") - 1
    return placement.owners[run], tokens + placement.shifts[run]
