"""How a rank is connected to the others."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup

from magi.comm import Route
from magi.comm.choice import choose
from magi.comm.two_level import TwoHops
from magi.parallel.links import MakeRoute, stage_hops, transport_options
from magi.parallel.ulysses import HeadChunk, head_chunks
from magi.planner.layout import Layout, context_node
from magi.planner.routes import StageRoute


class RankSetup(NamedTuple):
    rank: int
    stages: Sequence[StageRoute]
    make_route: MakeRoute
    sm_margin: int
    with_options: Callable[..., MakeRoute] | None = None  # `make_route` with these changes to its `TransportOptions`.
    stages_cross_nodes: bool = True
    choose_transport: Callable[[torch.device], object] | None = None  # What the first transfer on a GPU would do.

    def maker(self, *, within_nodes: bool, alone: bool) -> MakeRoute:
        return self.with_options(within_nodes=within_nodes, alone=alone) if self.with_options else self.make_route

    def hops(self, stage: StageRoute, ulysses_size: int, *, relays: bool, alone: bool, packs: bool = False) -> TwoHops:
        direct = self.maker(within_nodes=not self.stages_cross_nodes, alone=alone)
        relayed = self.maker(within_nodes=True, alone=alone) if relays else None
        return stage_hops(stage, self.rank % ulysses_size, ulysses_size, direct, relayed, packs=packs)

    def connect(self, layout: Layout) -> tuple[list[TwoHops], list[HeadChunk]]:
        """Makes the rank's routes, in the same order on all ranks: each fetched stage's, then each head chunk's."""
        ulysses_size, alone, packs = layout.head_parallel, layout.outline.moves_queries, layout.outline.packs
        hops = [self.hops(stage, ulysses_size, relays=layout.relays, alone=alone, packs=packs) for stage in self.stages]
        _, share_node = context_node(layout.queries.world_size, layout.settings.node_size, ulysses_size)
        exchanging = self.maker(within_nodes=share_node, alone=not layout.pipeline.chunked)
        return hops, head_chunks(layout, self.rank, exchanging)


def rank_setup(
    layout: Layout, group: ProcessGroup | None, stages: Callable[[int], Sequence[StageRoute]] | None = None
) -> RankSetup:
    """`stages` gives a context rank's stages in place of `layout.stages`."""
    rank, settings, cluster = 0 if group is None else group.rank(), layout.settings, layout.settings.cluster
    own = (stages or layout.stages)(rank // layout.head_parallel)
    options = transport_options(settings.transport, settings.node_size, cluster)
    if options.transport == "native":
        choose(group, None, options)  # Raises if the transport cannot run, even where no route needs it.
    return RankSetup(
        rank,
        own,
        partial(Route._of, group=group, options=options),
        cluster.spare_sms,
        lambda **changes: partial(Route._of, group=group, options=options._replace(**changes)),
        layout.crosses_nodes or stages is not None,
        partial(choose, group, options=options) if group and options.transport == "auto" else None,
    )
