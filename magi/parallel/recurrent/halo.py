"""The rows just before each run, which a causal convolution reads."""

import numpy as np
from torch import Tensor
from torch.distributed import ProcessGroup

from magi.comm.all_to_all import exchange
from magi.parallel.moves import locate
from magi.parallel.recurrent.linear import linear_map
from magi.parallel.recurrent.runs import RunForest
from magi.tensors import DeviceCopies, take


class Halo:
    """One rank's side of the exchange for halos of `rows` rows. It is made without traffic."""

    def __init__(self, forest: RunForest, rows: int, group: ProcessGroup | None) -> None:
        rank, world_size = 0 if group is None else group.rank(), forest.placement.world_size
        # A halo may reach through several short runs, so each row is traced back on its own.
        tokens, token = np.empty((len(forest.starts), rows), np.int64), forest.starts
        for column in reversed(range(rows)):
            tokens[:, column] = token = np.where(token < 0, -1, forest.previous[token])
        exists = tokens >= 0
        receivers = np.broadcast_to(forest.owners[:, None], tokens.shape)[exists]
        senders, sources = locate(forest.placement, tokens[exists])

        # Rows leave sorted by receiver and arrive sorted by sender. Between two ranks they keep the order of `tokens`.
        leaving, arriving = senders == rank, receivers == rank
        self._sources = DeviceCopies(sources[leaving][receivers[leaving].argsort(kind="stable")])
        self._sent: list[int] = np.bincount(receivers[leaving], minlength=world_size).tolist()
        self._received: list[int] = np.bincount(senders[arriving], minlength=world_size).tolist()
        own = exists[forest.owners == rank]
        self._places = DeviceCopies(np.flatnonzero(own)[senders[arriving].argsort(kind="stable")])
        self._group, self._shape, self._local_tokens = group, own.shape, int(forest.placement.counts[rank])

    def __call__(self, x: Tensor) -> Tensor:
        """[runs, rows, ...] of [tokens, ...]."""
        return linear_map(self._fetch, self._add_to_sources, x)

    def _fetch(self, x: Tensor) -> Tensor:
        arrived = exchange(self._group, take(x, 0, self._sources.on(x.device)), self._sent, self._received)
        halos = x.new_zeros(*self._shape, *x.shape[1:])
        halos.flatten(0, 1).index_copy_(0, self._places.on(x.device), arrived)
        return halos

    def _add_to_sources(self, halos: Tensor) -> Tensor:
        parts = halos.flatten(0, 1).index_select(0, self._places.on(halos.device))
        returned = exchange(self._group, parts, self._received, self._sent)
        sums = halos.new_zeros(self._local_tokens, *halos.shape[2:])
        return sums.index_add_(0, self._sources.on(halos.device), returned)
