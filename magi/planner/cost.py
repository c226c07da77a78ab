"""The cost model: how long a placement's kernels and transfers take, and so which stages are best."""

import math
from typing import NamedTuple

import numpy as np

from magi.planner.rates import KEY_PAIRS, QUERY_PAIRS, STAGE_SLOWDOWN, Rates
from magi.planner.steps import Outline
from magi.planner.timeline import Durations, TimedStep, play
from magi.planner.traffic import Totals
from magi.planner.transfers import Load, transfer_seconds

# What each SM of the SM margin costs a kernel: one of an H100's 132.
SHARE_OF_ONE_SM = 1 / 132
# Splitting an early part off stage 0 in backward costs as much time as this many launches.
SPLIT_LAUNCHES = 4
# In one hardware queue it pays only from this many on, as no second stream fills the SMs that its end leaves idle.
ONE_QUEUE_SPLIT_LAUNCHES = 6
# The early part is cut by a quarter at most this many times.
EARLY_CUTS = 3
# The stages' relative sizes to try: (the first stages, each middle stage, the last stages). The first and the last are
# small, since only stage 0 hides the first fetch and the last return.
RAMPS = (((), 1, ()), ((1,), 1, ()), ((1,), 2, (1,)), ((1, 3), 6, (3, 1)))


class Prediction(NamedTuple):
    """Arrays by rank and stage (0 is a rank's own keys). A rank's total is exact; its split by stage is not."""

    pairs: np.ndarray  # Visible pairs times query heads.
    rows: np.ndarray  # Received: keys, or queries if those move.
    bytes: np.ndarray  # Received in one forward pass: keys and values, or queries and partial results.
    network_bytes: np.ndarray  # The part of `bytes` that comes from another node.
    exchange_bytes: np.ndarray  # By rank: received for the head exchange in one forward pass.
    forward_seconds: float
    backward_seconds: float
    timeline: list[TimedStep]  # Forward, then backward, on one clock.


class Pipeline(NamedTuple):
    """The cost model's choices."""

    shares: tuple[int, ...]  # The proportions in which the other ranks' keys arrive.
    # The pairs of stage 0 that backward runs first, to hide the first fetch. The rest hide the last return.
    early_pairs: float
    chunked: bool = False  # Whether a head exchange goes in head chunks, or all at once.
    packs: bool = False  # With one queue, whether a fetch's rows are gathered before the kernel that starts it.


class CostModel:
    """The times of a placement whose keys move, in seconds. Arrays are by context rank."""

    def __init__(self, totals: Totals, rates: Rates, seen: np.ndarray | None = None) -> None:
        """`seen` is, by rank, how many of the received rows its queries see. By default they see all."""
        self.totals, self.rates, self._seen = totals, rates, totals.received if seen is None else seen
        self._cluster = rates.settings.cluster
        # Estimates how many queries have work in a later stage, as if each saw half of the keys received.
        self._resumed = np.minimum(rates.queries, 2 * totals.remote_pairs / np.maximum(totals.received, 1))
        self._sent = totals.sent_in_node + totals.sent_by_network
        self.most_rows = float(max(totals.received.max(), self._sent.max()))  # In all stages.
        self.pair_seconds = [seconds * (STAGE_SLOWDOWN if self.most_rows else 1) for seconds in rates.pair_seconds]

        # The load of the direct hop and of the relays', if a row had one byte.
        from_node = totals.received - totals.received_by_network - totals.relayed
        in_node = np.maximum(from_node, totals.sent_in_node).max()
        across = np.maximum(totals.received_by_network, totals.sent_by_network).max()
        peers, relayed = int(totals.peers.max()), totals.relayed.max()
        self._hops = [Load(float(in_node), float(across), peers), *[Load(float(relayed), 0, peers)] * bool(relayed)]

    @property
    def most_bytes(self) -> float:
        """The most that a rank sends or receives in all stages of one pass."""
        return self.most_rows * self.rates.row_bytes

    def _moving(self, row_bytes: float, tensors: int, *, gathered: bool, packed: bool = False) -> float:
        """The time to move all rows, were they this wide. The direct hop's may be `packed`; the relays' hop follows."""
        return sum(
            transfer_seconds(self.rates.settings, hop.times(row_bytes), tensors, gathered=short_runs)
            for hop, short_runs in zip(self._hops, (gathered and not packed, gathered), strict=False)
        )

    def _fetching(self, fraction: float, *, packs: bool) -> float:
        return self._moving(fraction * self.rates.row_bytes, 2, gathered=True, packed=packs)

    def _returning(self, fraction: float) -> float:
        widening = 2 if self._cluster.wire == "wide" else 1
        return self._moving(fraction * widening * self.rates.row_bytes, 2, gathered=False)

    def best(self, stages: int | None) -> tuple[Pipeline, float]:
        """The fastest pipeline of `stages` stages, or of any number that the buffers allow, and its time."""
        rows = int(self.totals.received.max())
        if rows == 0:
            # With stages, each head chunk would fetch keys and wait for other ranks, which costs what it saves.
            choices = [Pipeline((), 0, chunked) for chunked in (False, True)[: len(self.rates.head_split.chunks)]]
            return min((sum(play(self.durations(pipeline))), pipeline) for pipeline in choices)[::-1]
        packing = (False, True) if self._cluster.one_queue else (False,)
        return min((self._best_stages(stages, rows, packs=packs) for packs in packing), key=lambda timed: timed[1])

    def _best_stages(self, stages: int | None, rows: int, *, packs: bool) -> tuple[Pipeline, float]:
        if stages is not None:
            pipeline = self.pipeline((1,) * min(stages, rows), packs=packs)
            return pipeline, sum(play(self.durations(pipeline)))

        fewest = min(math.ceil(self.most_bytes / self._cluster.buffer_bytes), rows)
        timed: list[tuple[float, Pipeline]] = []
        for before, size, after in RAMPS:
            # The first and last stages carry some of the rows, so fewer middle ones may fit the buffers.
            full = max(1, fewest - sum(before + after) // size)
            pipeline = self.pipeline(before + (size,) * full + after, packs=packs)
            timed.append((sum(play(self.durations(pipeline))), pipeline))
            if min(timed) != timed[-1] or self._is_hidden(pipeline):
                break

        # What runs early is missing at the end, where stage 0 hides the last return. So less may be better.
        seconds, pipeline = min(timed)
        for _ in range(EARLY_CUTS * bool(pipeline.early_pairs)):
            shorter = pipeline._replace(early_pairs=pipeline.early_pairs * 3 / 4)
            if (shorter_seconds := sum(play(self.durations(shorter)))) >= seconds:
                break
            seconds, pipeline = shorter_seconds, shorter
        return pipeline, seconds

    def _is_hidden(self, pipeline: Pipeline) -> bool:
        """Whether every rank's local work outlasts a stage's transfer, so that finer stages cannot help."""
        longest = self._fetching(max(pipeline.shares) / sum(pipeline.shares), packs=pipeline.packs)
        return bool(longest <= self.totals.local_pairs.min() * self.pair_seconds[0])

    def pipeline(self, shares: tuple[int, ...], *, packs: bool = False) -> Pipeline:
        """With an early part as long as the wait for the first fetch in backward, if that pays for the split."""
        first, preparing, one_queue = shares[0] / sum(shares), 2 * self.rates.q_seconds, bool(self._cluster.one_queue)
        exposed = self._fetching(first, packs=one_queue) - preparing
        if exposed <= (ONE_QUEUE_SPLIT_LAUNCHES if one_queue else SPLIT_LAUNCHES) * self.rates.launch:
            return Pipeline(shares, 0, packs=packs)
        # In one queue, the fetch then starts behind the early part's launch, and so only after `prepare`.
        hidden = self._fetching(first, packs=packs) if one_queue else exposed
        return Pipeline(shares, hidden / self.pair_seconds[1], packs=packs)

    def outline(self, pipeline: Pipeline) -> Outline:
        chunks = self.rates.head_split.parts(chunked=pipeline.chunked)
        early, one_queue = pipeline.early_pairs > 0, bool(self._cluster.one_queue)
        return Outline(len(pipeline.shares), len(chunks), early, one_queue, packs=pipeline.packs)

    def durations(self, pipeline: Pipeline) -> Durations:
        """Without overlap between kernels. A plan's choices rest on these, since only some calls can overlap."""
        totals, rates, total = self.totals, self.rates, sum(pipeline.shares)
        fractions = [share / total for share in pipeline.shares]
        shares = np.array(fractions)[:, None]

        def kernels(side: int) -> np.ndarray:
            per_query, per_key = QUERY_PAIRS[side], KEY_PAIRS[side]
            own = totals.local_pairs + rates.own_overhead(side)
            others = shares * (totals.remote_pairs + per_key * self._seen) + per_query * self._resumed
            seconds: np.ndarray = np.concatenate([own[None], others]) * self.pair_seconds[side] + rates.launch
            return seconds

        backward, early = kernels(1), np.zeros_like(totals.local_pairs)
        if pipeline.early_pairs:
            early = np.minimum(totals.local_pairs, pipeline.early_pairs) * self.pair_seconds[1]
            backward[0] -= early
            early += SPLIT_LAUNCHES * rates.launch
        fetching = {fraction: self._fetching(fraction, packs=pipeline.packs) for fraction in set(fractions)}
        returning = {fraction: self._returning(fraction) for fraction in set(fractions)}
        fetches = [fetching[fraction] for fraction in fractions]
        return Durations(
            outline=self.outline(pipeline),
            forward=kernels(0),
            backward=backward,
            early=early,
            fetches=(fetches, fetches),
            returns=([], [returning[fraction] for fraction in fractions]),
            sent=shares * (self._sent * rates.key_row_seconds),
            queries=rates.q_seconds,
            keys=rates.keys * rates.key_row_seconds,
            chunks=rates.chunks(float(totals.local_pairs[0]), several=pipeline.chunked),
            slowdown=self._cluster.spare_sms * SHARE_OF_ONE_SM,
            margin_copy=self._cluster.memory_gbps / 2 / self._cluster.margin_gbps,
        )

    def prediction(self, pipeline: Pipeline, *, timeline: bool = True) -> Prediction:
        """For a call whose kernels can overlap. The timeline takes most of the memory, and may be left empty."""
        totals, rates, head_split = self.totals, self.rates, self.rates.head_split
        shares, count = np.array([0, *pipeline.shares]) / max(1, sum(pipeline.shares)), len(head_split.query_heads)

        def by_rank(values: np.ndarray, factors: np.ndarray) -> np.ndarray:
            return np.kron(values, factors[:, None])

        pairs, rows = np.outer(totals.remote_pairs, shares), np.outer(totals.received, shares)
        pairs[:, 0] = totals.local_pairs
        row_bytes = head_split.key_counts * sum(rates.settings.head_bytes)
        exchanged = sum(rates.exchanged_bytes(*head_split.exchanged))
        # A kernel on another stream than the last hides its fixed cost under that one's end.
        durations = self.durations(pipeline)._replace(overlap=rates.launch)
        timed: list[TimedStep] = []
        return Prediction(
            by_rank(pairs, head_split.query_counts),
            rows.repeat(count, axis=0),
            by_rank(rows, row_bytes),
            by_rank(np.outer(totals.received_by_network, shares), row_bytes),
            np.tile(exchanged, len(pairs)),
            *play(durations, timed if timeline else None),
            [TimedStep(task, starts.repeat(count), stops.repeat(count)) for task, starts, stops in timed],
        )
