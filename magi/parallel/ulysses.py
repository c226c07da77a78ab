"""Head parallelism (Ulysses) on one rank: what the steps that exchange a head chunk do to a call's tensors."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.profiler import record_function

from magi.comm.transport import Finish, Tensors
from magi.comm.two_level import Wait
from magi.kernels import latent
from magi.kernels.interface import Options, Pair
from magi.kernels.ops import Gradients
from magi.parallel.heads import HeadExchange
from magi.parallel.links import MakeRoute
from magi.planner.head_split import HeadSplit
from magi.planner.layout import Layout

# How many tensors backward needs of each chunk: q, k, v, out and lse.
SAVED = 5
PROFILER_RANGE = "magi: head exchange"


class HeadChunk(NamedTuple):
    queries: HeadExchange
    keys: HeadExchange | None  # None if it reuses the key head of the chunk before.
    picks: Callable[[int], HeadExchange]  # For an `indices` of that many groups. It is made at its first use.


def head_chunks(layout: Layout, rank: int, make_route: MakeRoute) -> list[HeadChunk]:
    """Makes the routes of each chunk. Without a head split there are none."""
    (query_heads, key_heads), one_key_head = layout.settings.heads, layout.head_split.one_key_head
    chunks: list[HeadChunk] = []
    for part in layout.head_split.parts(chunked=layout.pipeline.chunked):
        queries, keys = HeadExchange(part.query_heads, query_heads, layout.queries.counts, rank, make_route), None
        if not (chunks and one_key_head):
            keys = HeadExchange(part.key_heads, key_heads, layout.keys.counts, rank, make_route)
        chunks.append(HeadChunk(queries, keys, cache(partial(_pick_exchange, layout, part, rank, make_route))))
    return chunks


def _pick_exchange(layout: Layout, part: HeadSplit, rank: int, make_route: MakeRoute, groups: int) -> HeadExchange:
    query_heads, key_heads = layout.settings.heads
    one_for_all = np.tile([0, 1], (len(part.query_heads), 1))
    heads = {1: one_for_all, key_heads: part.key_heads, query_heads: part.query_heads}[groups]
    return HeadExchange(heads, groups, layout.queries.counts, rank, make_route)


class _Ulysses:
    """One pass's exchanges. A step that starts several transfers returns the wait for the last, which ends last."""

    def __init__(self, chunks: Sequence[HeadChunk], inputs: Tensors, options: Options) -> None:
        self._chunks, self._options = chunks, options
        self._samples = chunks[0].queries.samples(inputs[0])
        self._arriving_picks: dict[int, Finish] = {}
        self._inputs = [inputs] * len(chunks)
        self._arriving: dict[int, list[Finish]] = {}
        self._kept: list[list[tuple[str, HeadExchange, Tensor]]] = [[] for _ in chunks]
        self._leaving: list[list[tuple[str, HeadExchange, Finish]]] = [[] for _ in chunks]
        self._unpacked: dict[str, Tensor] = {}

    def to_tokens(self, chunk: int) -> Wait:
        """Starts sending the results that `keep` has taken."""
        kept, self._kept[chunk] = self._kept[chunk], []
        with record_function(PROFILER_RANGE):
            self._leaving[chunk] = [(name, exchange, exchange.to_tokens(x)) for name, exchange, x in kept]
        return self._leaving[chunk][-1][2]

    def unpack(self, chunk: int) -> None:
        """Waits for each of the chunk's results in turn, and copies it into the tensor of all heads."""
        while self._leaving[chunk]:
            name, exchange, arrive = self._leaving[chunk].pop(0)
            self._unpacked[name] = exchange.unpack(arrive()[0], self._unpacked.get(name))

    def _send_inputs(self, chunk: int, exchanges: Sequence[HeadExchange | None]) -> Wait:
        inputs = self._inputs[chunk]
        if (indices := self._options.indices) is not None and self._options.by_token:
            self._arriving_picks[chunk] = self._chunks[chunk].picks(indices.shape[1] // self._samples).to_heads(indices)
        arriving = [exchange.to_heads(x) for exchange, x in zip(exchanges, inputs, strict=True) if exchange]
        self._arriving[chunk] = arriving
        return arriving[-1]

    def _receive_inputs(self, chunk: int) -> list[Tensor]:
        received = [arrive()[0] for arrive in self._arriving.pop(chunk)]
        self._inputs[chunk] = ()  # Only now, as another stream may have been reading them.
        return received

    def _receive_options(self, chunk: int) -> Options:
        """For this rank's heads. Picks by token travel with the queries; of others, every rank has the whole table."""
        options = self._chunks[chunk].queries.own_options(self._options)
        if (indices := options.indices) is None:
            return options
        if options.by_token:
            return options._replace(indices=self._arriving_picks.pop(chunk)()[0])
        own = self._chunks[chunk].picks(indices.shape[1] // self._samples).own(indices.transpose(0, 1))
        return options._replace(indices=own.flatten(0, 1).transpose(0, 1).contiguous())

    def _keep(self, chunk: int, exchange: HeadExchange, **tensors: Tensor) -> None:
        self._kept[chunk] += [(name, exchange, x) for name, x in tensors.items()]


class UlyssesForward(_Ulysses):
    """`inputs` are q, k and v."""

    def __init__(self, chunks: Sequence[HeadChunk], inputs: Tensors, options: Options) -> None:
        q, k, v = inputs
        rows = latent.key_rows(k, v, options)
        super().__init__(chunks, (q, *rows), options)
        self._key_tensors, self._v_dim = len(rows), v.shape[2]
        self._saved: list[Tensor] = []

    def to_heads(self, chunk: int) -> Wait:
        queries, keys, _ = self._chunks[chunk]
        return self._send_inputs(chunk, (queries, *[keys] * self._key_tensors))

    def receive(self, chunk: int) -> tuple[Tensor, Tensor, Tensor, Options]:
        """Waits for the chunk's q, k and v: the tokens of the whole Ulysses group, in this rank's heads."""
        q, *keys = self._receive_inputs(chunk)
        k, v = latent.with_values(keys, self._v_dim) if keys else self._saved[1:3]
        self._saved += q, k, v
        self._chunk_options = self._receive_options(chunk)
        return q, k, v, self._chunk_options

    def keep(self, chunk: int, results: Pair) -> None:
        (out, lse), queries = results, self._chunks[chunk].queries
        if self._options.max_logits is not None and self._chunk_options.max_logits is not None:
            maxima = queries.own(self._options.max_logits)
            maxima.copy_(self._chunk_options.max_logits.view_as(maxima))
        self._saved += out, lse
        self._keep(chunk, queries, out=out, lse=lse)

    def results(self) -> tuple[Tensor, Tensor, Tensors]:
        """`out`, `lse` and what `UlyssesBackward` takes as `saved`."""
        return self._unpacked["out"], self._unpacked["lse"], tuple(self._saved)


class UlyssesBackward(_Ulysses):
    def __init__(
        self, chunks: Sequence[HeadChunk], saved: Tensors, dout: Tensor, dlse: Tensor | None, options: Options
    ) -> None:
        # Ranks may differ in whether lse has a gradient, but not in what they send.
        dlse = dout.new_zeros(dout.shape[:2], dtype=saved[SAVED - 1].dtype) if dlse is None else dlse
        super().__init__(chunks, (dout, dlse), options)
        self._saved, self._dtype = saved, saved[0].dtype
        self._sums: dict[str, Tensor] = {}  # dk and dv so far, of a key head that several chunks share.

    def to_heads(self, chunk: int) -> Wait:
        return self._send_inputs(chunk, [self._chunks[chunk].queries] * 2)

    def receive(self, chunk: int) -> tuple[Tensors, Tensor, Tensor, Options, bool]:
        """Waits for dout and dlse. The last value says if dk and dv must be fp32, as others are added to them."""
        (dout, dlse), keys = self._receive_inputs(chunk), self._chunks[chunk].keys
        fp32 = bool(self._sums) or not keys or keys.shared
        return self._saved[SAVED * chunk : SAVED * (chunk + 1)], dout, dlse, self._receive_options(chunk), fp32

    def keep(self, chunk: int, results: Gradients) -> None:
        (dq, dk, dv, dsink), (queries, keys, _) = results, self._chunks[chunk]
        self._keep(chunk, queries, dq=dq, **({} if dsink is None else {"dsink": dsink}))
        gradients = {"dk": dk} if dv is None else {"dk": dk, "dv": dv}
        if self._sums:
            gradients = {name: total.add_(gradients[name]) for name, total in self._sums.items()}
        self._sums = {} if keys else gradients
        if keys:
            self._keep(chunk, keys, **{name: x if keys.shared else x.to(self._dtype) for name, x in gradients.items()})

    def results(self) -> Gradients:
        unpacked = self._unpacked
        dk, dv = latent.dk_and_dv([unpacked[name] for name in ("dk", "dv") if name in unpacked], self._dtype)
        return unpacked["dq"], dk, dv, unpacked.get("dsink")
