"""The rows just before each run, which a causal convolution reads."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from magi.comm.all_to_all import Exchange
from magi.parallel.moves import locate
from magi.parallel.recurrent.linear import Map, linear_map
from magi.parallel.recurrent.runs import RunForest
from magi.tensors import ByPlace, take, upload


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
        sent, received = (np.bincount(x, minlength=world_size) for x in (receivers[leaving], senders[arriving]))
        self._there = Exchange(group, sent.tolist(), received.tolist())
        self._back = self._there.reversed()
        own = exists[forest.owners == rank]
        self._sources = sources[leaving][receivers[leaving].argsort(kind="stable")]
        self._places = np.flatnonzero(own)[senders[arriving].argsort(kind="stable")]
        self._shape, self._local_tokens = own.shape, int(forest.placement.counts[rank])
        self._maps: ByPlace[tuple[Map, Map]] = ByPlace()

    def __call__(self, x: Tensor) -> Tensor:
        """[runs, rows, ...] of [tokens, ...]."""
        return linear_map(*self._maps.get(x.device, partial(self._maps_on, x.device)), x)

    def _maps_on(self, device: torch.device) -> tuple[Map, Map]:
        sources, places = upload(self._sources, device), upload(self._places, device)
        there, back, shape, tokens = self._there, self._back, self._shape, self._local_tokens

        def fetch(x: Tensor) -> Tensor:
            halos = x.new_zeros(*shape, *x.shape[1:])
            halos.flatten(0, 1).index_copy_(0, places, there(take(x, 0, sources)))
            return halos

        def add_to_sources(halos: Tensor) -> Tensor:
            returned = back(halos.flatten(0, 1).index_select(0, places))
            return halos.new_zeros(tokens, *halos.shape[2:]).index_add_(0, sources, returned)

        return fetch, add_to_sources
