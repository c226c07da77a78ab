"""From a mask and the settings to a layout: the head split, the placement and the stages, the same on all ranks.

Under head parallelism, `head_parallel` neighbouring ranks form a *Ulysses group*: each takes all the group's tokens,
for some of the heads. Tokens are placed over these groups and keys are sent between them, so each group counts as one
*context rank*. Thus `context_rank, ulysses_rank = divmod(rank, head_parallel)`.
"""

from functools import cached_property

from magi.mask import Mask
from magi.planner.cost import CostModel, Prediction
from magi.planner.geometry import TILE, transposed
from magi.planner.head_split import head_splits, split_heads
from magi.planner.placement import Placement, contiguous
from magi.planner.placer import Placer
from magi.planner.query_cost import QueryCostModel
from magi.planner.rates import Rates
from magi.planner.routes import StageRoute, rank_stages
from magi.planner.settings import Settings
from magi.planner.sparsity import SparseWork
from magi.planner.steps import Task
from magi.planner.timeline import TimedStep, ending_first, play
from magi.planner.traffic import traffic

# Queries may move if their heads are at most this share of the keys' heads. With more, there is little traffic to save
# for the price: their partial results are rounded.
FEW_QUERIES = 0.5
# A near tie goes to the smaller head split, which exchanges fewer bytes. A larger one must be this many times faster.
LARGER_SPLIT_GAIN = 1.004


class Layout:
    """A placement over the context ranks, with its traffic and its fastest pipeline.

    Keys move to the queries that see them, or with `moves_queries` the other way round. `basis` is the placement and
    the head split that layouts for other masks start from.
    """

    def __init__(
        self, mask: Mask, settings: Settings, context: Placement, head_parallel: int, *, moves_queries: bool = False
    ) -> None:
        self.mask, self.settings, self.basis = mask, settings, (context, head_parallel)
        if moves_queries:  # The tokens stay where the head split has them, but heads need no exchange.
            context, head_parallel = context.divided(head_parallel), 1
        self.head_parallel, self.head_split = head_parallel, split_heads(settings.heads, head_parallel)
        self.context_queries = context
        self.context_keys = context if mask.shape[0] == mask.shape[1] else contiguous(mask.shape[1], context.world_size)
        node_size, share_node = context_node(context.world_size * head_parallel, settings.node_size, head_parallel)
        counts = int(context.counts.max()), int(self.context_keys.counts.max())
        rates = Rates(settings, self.head_split, *counts, share_node)
        if moves_queries:
            by_key = Mask._of(transposed(mask.slices), mask.shape[::-1])
            self.demand, totals = traffic(by_key, self.context_keys, context, node_size)
        else:
            self.demand, totals = traffic(mask, context, self.context_keys, node_size)
        self.relays, self.indexer_seconds = bool(totals.relayed.any()), 0.0
        self.crosses_nodes = bool(totals.sent_by_network.any())
        if sparse := _sparse_work(mask, settings):
            share = sparse.pairs / max(1, mask.area) if moves_queries else sparse.picked_share(context)
            totals = totals._replace(local_pairs=totals.local_pairs * share, remote_pairs=totals.remote_pairs * share)
            self.indexer_seconds = sparse.indexer_seconds(self.queries)  # Its heads are summed, and so not split.
        self.model = (QueryCostModel if moves_queries else CostModel)(totals, rates)
        self.pipeline, attending = self.model.best(settings.stages)
        self.outline, self.seconds = self.model.outline(self.pipeline), attending + self.indexer_seconds

    @cached_property
    def queries(self) -> Placement:
        """The placement over all ranks: each Ulysses group's tokens, divided among its ranks."""
        return self.context_queries.divided(self.head_parallel)

    @cached_property
    def keys(self) -> Placement:
        same = self.context_keys is self.context_queries
        return self.queries if same else self.context_keys.divided(self.head_parallel)

    def stages(self, context_rank: int) -> list[StageRoute]:
        """A context rank's routes. Cutting at whole tiles can double a stage, so it needs room in the buffers."""
        shares = self.pipeline.shares
        if self.outline.moves_queries:
            return rank_stages(self.demand, self.context_queries, shares, context_rank, own=True)
        roomy = 2 * self.model.most_bytes * max(shares, default=0) <= self.settings.cluster.buffer_bytes * sum(shares)
        return rank_stages(self.demand, self.context_keys, shares, context_rank, TILE if roomy else 1)

    def prediction(self, *, timeline: bool = True) -> Prediction:
        return self.model.prediction(self.pipeline, timeline=timeline)

    def kernels_ending_first(self, rank: int) -> set[Task]:
        """Those of a rank that are predicted to end before the transfers beside them."""
        timeline: list[TimedStep] = []
        play(self.model.durations(self.pipeline), timeline)
        return ending_first(timeline, rank // self.head_parallel)


def lay_out(mask: Mask, world_size: int, settings: Settings, like: Layout | None = None) -> Layout:
    """The layout that the cost model predicts fastest; with `like`, under that one's head split and query placement."""
    if like is None:
        best = _fastest_split(mask, world_size, settings)
    elif mask.shape[0] == like.mask.shape[0]:
        best = Layout(mask, settings, *like.basis)
    else:
        raise ValueError(f"mask has shape {mask.shape}, but must have the plan's {like.mask.shape[0]} queries")

    # Whoever names the stages or a head split has asked for keys that move.
    free = settings.stages is None and settings.head_parallel in ("auto", 1)
    few = 0 < mask.shape[0] * settings.heads[0] <= FEW_QUERIES * mask.shape[1] * settings.heads[1]
    if not (free and few and world_size > 1):
        return best
    moved = Layout(mask, settings, *best.basis, moves_queries=True)
    return moved if moved.seconds < best.seconds and moved.model.most_bytes <= settings.cluster.buffer_bytes else best


def _fastest_split(mask: Mask, world_size: int, settings: Settings) -> Layout:
    sparse, best, lost = _sparse_work(mask, settings), None, 0.0
    placer = Placer(mask, settings.placement, sparse.combined if sparse else None)
    pairs, indexing = (sparse.pairs, sparse.indexer_seconds(ranks=world_size)) if sparse else (mask.area, 0)
    splits = head_splits(world_size, settings.heads) if settings.head_parallel == "auto" else [settings.head_parallel]
    # Pure Ulysses is quick to plan, so it goes second: its time may rule out the other splits.
    for ulysses_size in sorted(splits, key=lambda ulysses_size: ulysses_size not in (1, world_size)):
        context_size = world_size // ulysses_size
        node_size, share_node = context_node(world_size, settings.node_size, ulysses_size)
        queries, keys = (tokens // context_size for tokens in mask.shape)
        rates = Rates(settings, split_heads(settings.heads, ulysses_size), queries, keys, share_node)
        # `lost` is the best layout's time above its lower bound, times its split. That time goes to fetching keys,
        # and at best shrinks in proportion to the split. Pure Ulysses fetches none.
        least = rates.least_seconds(pairs, context_size) + indexing
        if best and least + (lost / ulysses_size if context_size > 1 else 0) >= best.seconds:
            continue
        layout = Layout(mask, settings, placer.place(context_size, node_size), ulysses_size)
        if not best or layout.seconds * (LARGER_SPLIT_GAIN if ulysses_size > best.head_parallel else 1) < best.seconds:
            best, lost = layout, (layout.seconds - least) * ulysses_size if context_size > 1 else lost
    assert best, "the first split is never skipped"
    return best


def _sparse_work(mask: Mask, settings: Settings) -> SparseWork | None:
    return SparseWork(mask, settings) if settings.picks or settings.indexer else None


def context_node(world_size: int, node_size: int, ulysses_size: int) -> tuple[int, bool]:
    """How many context ranks a node holds, and whether each Ulysses group lies within one node."""
    if world_size <= node_size:
        return world_size // ulysses_size, True
    return (node_size // ulysses_size, True) if node_size % ulysses_size == 0 else (1, False)
