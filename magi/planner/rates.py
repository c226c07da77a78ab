"""The cost model's times that do not depend on the placement: of a visible pair, a row, and a head exchange."""

from typing import TypeVar

import numpy as np

from magi.planner.head_split import HeadSplit
from magi.planner.settings import Settings
from magi.planner.timeline import ChunkDurations, ExchangeDurations
from magi.planner.transfers import Load, transfer_seconds

# A kernel pays for whole tiles, even where few of their pairs are visible, and for each work tile's prologue and
# epilogue. The model charges that as this many further pairs, (forward, backward), for each query that has work in a
# stage and for each key. Work tiles, timed on an H200, make up 155 for a query in forward and 175 for a key in
# backward. The rest is the hidden pairs in the Hopper kernels' partial tiles.
QUERY_PAIRS, KEY_PAIRS = (250, 70), (25, 215)
# A tile of a stage takes this much longer than one of a whole mask (measured). A stage has few tiles on one side, so
# its CTAs share less data in L2 and finish less evenly.
STAGE_SLOWDOWN = 1.035
# With few heads, a kernel's CTAs finish unevenly. Measured, each further head chunk costs this many pairs of one head
# for each token, but at most this share of the whole work.
CHUNK_PAIRS, CHUNK_SHARE = 2400, 0.04

Heads = TypeVar("Heads", float, np.ndarray)


class Rates:
    """For a context rank with so many `queries` and `keys`, and the rank of a Ulysses group with the most heads.

    `pair_seconds` is a visible pair's time in (forward, backward). `key_row_seconds` and `q_seconds` are the time to
    read or write one row of k and v, and all of q.
    """

    def __init__(self, settings: Settings, head_split: HeadSplit, queries: int, keys: int, group_in_node: bool) -> None:
        self.settings, self.head_split, self.queries, self.keys = settings, head_split, queries, keys
        self._group_in_node, cluster = group_in_node, settings.cluster
        self.launch, self.byte_seconds = cluster.launch_us * 1e-6, 1e-9 / cluster.memory_gbps
        (query_heads, key_heads, *_), (dim, value_dim) = head_split.most, settings.dims
        products = 2 * query_heads * settings.batch * 1e-12  # Two in forward and five in backward, each over one dim.
        self.pair_seconds = (
            products * (dim + value_dim) / cluster.forward_tflops,
            products * (3 * dim + 2 * value_dim) / cluster.backward_tflops,
        )
        self.row_bytes = key_heads * sum(settings.head_bytes)
        self.key_row_seconds = self.row_bytes * self.byte_seconds
        self.q_seconds = queries * query_heads * settings.head_bytes[0] * self.byte_seconds

    def own_overhead(self, side: int) -> int:
        """The further pairs that stage 0 is charged: in forward for `side` 0, and in backward for 1."""
        return self.queries * QUERY_PAIRS[side] + self.keys * KEY_PAIRS[side]

    def exchanged_bytes(self, q_heads: Heads, key_heads: Heads, out_heads: Heads) -> tuple[Heads, Heads, Heads]:
        """What a rank receives in a head exchange, from the counts in `HeadSplit.exchanged`."""
        ranks, (key_bytes, value_bytes) = len(self.head_split.query_heads), self.settings.head_bytes
        queries, keys = self.queries / ranks, self.keys / ranks
        return (
            q_heads * (queries * key_bytes),
            key_heads * (keys * (key_bytes + value_bytes)),
            out_heads * (queries * value_bytes),
        )

    def chunks(self, pairs: float, *, several: bool) -> list[ChunkDurations]:
        """The head exchange of a context rank with this many visible pairs: in `several` chunks, or in one."""
        head_split = self.head_split
        uneven = min(self.queries * CHUNK_PAIRS / head_split.most[0], CHUNK_SHARE * pairs)
        chunks: list[ChunkDurations] = []
        for part in head_split.parts(chunked=several):
            q, keys, out = self.exchanged_bytes(*map(float, part.most[2:]))
            forward, backward = (uneven * seconds + self.launch if chunks else 0 for seconds in self.pair_seconds)
            if chunks and head_split.one_key_head:
                # It reuses the first chunk's key head, and its fp32 dk and dv are written and then added.
                there = self._exchange(q)
                backward += 8 * self.keys * self.key_row_seconds
            else:
                there = self._exchange(q, keys / 2, keys / 2)
            share = part.most[0] / head_split.most[0]
            back = self._exchange(out, 2 * out / self.settings.dims[1])  # With lse, which is one fp32 a head.
            chunks.append(ChunkDurations(share, there, back, (forward, backward)))
        return chunks

    def _exchange(self, *sizes: float) -> ExchangeDurations:
        """A transfer for each tensor. Each byte is also read and written once more, to be packed or unpacked."""
        peers = len(self.head_split.query_heads) - 1
        loads = [Load(size, 0, peers) if self._group_in_node else Load(0, size) for size in sizes]
        wire = sum(transfer_seconds(self.settings, load) for load in loads)
        return ExchangeDurations(wire, 2 * sum(sizes) * self.byte_seconds)

    def least_seconds(self, pairs: int, context_size: int) -> float:
        """A lower bound for a mask with this many pairs: its time if moving keys cost nothing."""
        kernels = sum((pairs / context_size + self.own_overhead(side)) * self.pair_seconds[side] for side in (0, 1))

        def exposed(chunks: list[ChunkDurations]) -> float:
            return sum(2 * sum(chunk.inputs + chunk.output) for chunk in chunks[:1]) + sum(sum(x.extra) for x in chunks)

        exchange = min(exposed(self.chunks(pairs, several=several)) for several in {False, context_size == 1})
        return kernels * (STAGE_SLOWDOWN if context_size > 1 else 1) + exchange + 2 * self.launch + 5 * self.q_seconds
