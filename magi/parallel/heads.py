"""The head exchange: from a rank's tokens in all heads to its pool's tokens in its lane's heads, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from magi.comm.transport import Finish, Transport
from magi.kernels.interface import Options
from magi.mask.slices import Integers
from magi.parallel.links import MakeRoute
from magi.planner.geometry import offsets

# The widest type that torch has. Its strided copies move one element at a time, so they are fastest in this.
_WORD = torch.complex128


class HeadExchange:
    """Some of the `total` heads of tensors of [tokens, samples x heads, ...], on their way to the lanes or back.

    `heads` has a `(start, stop)` for each lane, and `counts` the tokens of each rank of the group.
    """

    def __init__(self, heads: Integers, total: int, counts: Integers, rank: int, make_route: MakeRoute) -> None:
        lane, widths = rank % len(heads), heads[:, 1] - heads[:, 0]
        pool = np.arange(len(heads)) + rank - lane

        # A row on the wire is as wide as one head of one token in all samples.
        def transport(sent: Integers, received: Integers) -> Transport:
            edges, due = offsets(sent), np.zeros_like(counts)
            due[pool] = received
            return make_route(np.stack([edges[:-1], edges[1:], pool], axis=1), due)._transport

        spread, pooled = counts[rank] * widths, counts[pool] * widths[lane]
        self._there, self._back = transport(spread, pooled), transport(pooled, spread)
        self._heads, self._sizes = [slice(*bounds) for bounds in heads.tolist()], spread.tolist()
        self._tokens, self._pooled_tokens = int(counts[rank]), int(counts[pool].sum())
        self._own, self._width, self._total = self._heads[lane], int(widths[lane]), total
        self.shared = bool((heads[1:, 0] < heads[:-1, 1]).any())  # Whether several lanes have the same head.
        self._even = not total % len(heads) and bool((np.diff(heads, axis=0) == total // len(heads)).all())

    def pool(self, x: Tensor) -> Finish:
        """Starts sending these heads of `x` to their lanes. The result is this lane's, alone in a tuple."""
        samples, rest = x.shape[1] // self._total, x.shape[2:]
        packed = x.new_empty(sum(self._sizes), samples, *rest)
        for heads, rows in self._matched(x, packed):
            _copy(rows, heads)
        arrive = self._there.cast((packed,))
        return lambda: (arrive()[0].reshape(self._pooled_tokens, samples * self._width, *rest),)

    def spread(self, x: Tensor) -> Finish:
        """Starts sending this lane's heads back to the tokens' ranks, where `place` takes them."""
        return self._back.cast((x.reshape(self._pooled_tokens * self._width, x.shape[1] // self._width, *x.shape[2:]),))

    def own(self, x: Tensor) -> Tensor:
        """A view, [samples, this lane's heads, ...], of what every rank has for [samples x heads, ...]."""
        return torch.unflatten(x, 0, (-1, self._total))[:, self._own]

    def own_options(self, options: Options) -> Options:
        """With copies of the tensors, for this lane's heads."""
        fields: list[Any] = [self.own(x).flatten(0, 1).clone() if isinstance(x, Tensor) else x for x in options]
        return Options(*fields)

    def place(self, rows: Tensor, whole: Tensor | None) -> Tensor:
        """Puts what `spread` has brought into `whole`, or a new tensor. Where lanes share a head, it is their sum."""
        if whole is None:
            make = rows.new_zeros if self.shared else rows.new_empty
            whole = make(self._tokens, rows.shape[1] * self._total, *rows.shape[2:])
        for heads, part in self._matched(whole, rows):
            if self.shared:
                heads.add_(part)
            else:
                _copy(heads, part)
        return whole

    def _matched(self, x: Tensor, rows: Tensor) -> Sequence[tuple[Tensor, Tensor]]:
        """Pairs of views, of this rank's tensor and of the rows on the wire, that hold the same."""
        lanes, (_, samples, *rest) = len(self._heads), rows.shape
        if self._even:
            by_lane = torch.unflatten(x, 1, (samples, lanes, self._total // lanes))[:, :, :, self._heads[0]]
            return [(by_lane.movedim(2, 0), rows.view(lanes, self._tokens, samples, self._width, *rest))]
        views = [torch.unflatten(x, 1, (samples, self._total))[:, :, heads] for heads in self._heads]
        return [(view, part.view(view.shape)) for view, part in zip(views, rows.split(self._sizes), strict=True)]


def _copy(target: Tensor, source: Tensor) -> None:
    if _in_words(target) and _in_words(source):
        target, source = target.view(_WORD), source.view(_WORD)
    target.copy_(source)


def _in_words(x: Tensor) -> bool:
    """A wrapper, such as the result of a functional collective, has the address 0."""
    *strides, last = x.stride()
    sizes = [count * x.element_size() for count in (*strides, x.shape[-1], int(x.storage_offset()))]
    address = 0 if x.is_neg() else x.data_ptr()
    return last == 1 and address > 0 and not any(size % _WORD.itemsize for size in (address, *sizes))
