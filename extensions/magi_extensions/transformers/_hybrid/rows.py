"""Which of a rank's rows belong to which kind of run, as tables on the layers' device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from magi_extensions.transformers._autograd import unobserved


@contextmanager
def _for_all_passes() -> Iterator[None]:
    """Around code that fills a cache.

    Selective checkpointing matches the operators of two passes by their order, so it must not see those of only the
    first. And a later pass could not save an inference tensor for its backward.
    """
    with unobserved(), torch.inference_mode(False):
        yield


class WithHalos(NamedTuple):
    """The places of a longer sequence, in which each run follows its halo."""

    of_rows: Tensor
    of_halos: Tensor
    rows: Tensor
    """The row at each place, or 0 in a halo."""


class SomeRuns:
    """The runs of one kind, end to end."""

    def __init__(self, edges: Tensor, chosen: Tensor, device: torch.device) -> None:
        lengths = edges.diff()
        self.lengths: list[int] = lengths[chosen].tolist()
        self.host_edges = functional.pad(lengths[chosen].cumsum(0), (1, 0))
        self.host_rows = chosen.repeat_interleave(lengths).nonzero()[:, 0]
        self.edges, self._device = _uploaded(self.host_edges, device), device
        self._rows = None if chosen.all() else _uploaded(self.host_rows, device)

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, *tensors: Tensor) -> list[Tensor]:
        """Their rows of tensors [1, all rows, ...]."""
        return [x if self._rows is None else x.index_select(1, self._rows) for x in tensors]

    def each(self, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
        """Each run's part of what `take` gave."""
        return list(zip(*(x.split(self.lengths, 1) for x in tensors), strict=True))

    @cached_property
    @_for_all_passes()
    def run_of_each_row(self) -> Tensor:
        """int32, [1, rows]."""
        return _uploaded(torch.repeat_interleave(self.host_edges.diff()).int()[None], self._device)


class RunRows:
    @_for_all_passes()
    def __init__(self, edges: Tensor, linked: Tensor, device: torch.device) -> None:
        self.whole, self.linked = SomeRuns(edges, ~linked, device), SomeRuns(edges, linked, device)
        self.with_halos = cache(partial(_with_halos, edges, device))
        self.identities = cache(partial(_identities, len(self.linked), device))
        self._order = None
        if self.whole and self.linked:
            self._order = _uploaded(torch.cat([self.whole.host_rows, self.linked.host_rows]).argsort(), device)

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """The rank's rows in their order, from parts that hold first the whole runs and then the linked ones."""
        x = parts[0] if len(parts) == 1 else torch.cat(list(parts), 1)
        return x if self._order is None else x.index_select(1, self._order)


@_for_all_passes()
def _with_halos(edges: Tensor, device: torch.device, reach: int) -> WithHalos:
    rows = torch.arange(int(edges[-1]), device="cpu")
    of_rows = rows + reach * torch.searchsorted(edges, rows, right=True)
    row_at = rows.new_full([len(rows) + reach * (len(edges) - 1)], -1).index_copy(0, of_rows, rows)
    return WithHalos(*(_uploaded(x, device) for x in (of_rows, (row_at < 0).nonzero()[:, 0], row_at.clamp_min(0))))


@_for_all_passes()
def _identities(runs: int, device: torch.device, heads: int, k: int, v: int) -> tuple[Tensor, Tensor]:
    """For each run and head: I of shape [v, v], and [0, I] of shape [k, v + k]."""
    identity = torch.eye(v + k, dtype=torch.float32, device=device)
    return identity[:v, :v].expand(runs, heads, -1, -1), identity[v:].repeat(runs, heads, 1, 1)


def _uploaded(x: Tensor, device: torch.device) -> Tensor:
    """Without waiting for a GPU."""
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)
