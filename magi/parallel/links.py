"""Turns a stage's route, which is between context ranks, into transports on the whole process group."""

from collections.abc import Callable
from functools import partial

import numpy as np

from magi.comm import Route
from magi.comm.traffic import Traffic
from magi.comm.transport import Tensors, Transport, TransportOptions
from magi.comm.two_level import TwoHops, Wait
from magi.mask.slices import Integers
from magi.parallel.load import attention_load
from magi.planner.cluster import Cluster
from magi.planner.routes import Hop, StageRoute
from magi.tensors import DeviceCopies, take

# From this rank's runs of (start, stop, rank), and the number of rows that it receives from each rank.
MakeRoute = Callable[[Integers, Integers], Route]
Cast = Callable[[Tensors], Wait]  # Starts filling the given buffers.


class PackingHops(TwoHops):
    """Can also cast in two steps: gather the direct hop's rows now, and send them later.

    `sends` is that hop's traffic. `packed` carries the same counts, from one run of rows for each rank.
    """

    def __init__(
        self, sends: Traffic, direct: Transport, packed: Transport, relayed: Transport | None, rows: int
    ) -> None:
        super().__init__(direct, relayed, sends.received, rows)
        self._packed_hops = TwoHops(packed, relayed, sends.received, rows)
        self._one_run, self._sent_rows = sends.contiguous_rows, DeviceCopies(sends.rows)

    def pack(self, tensors: Tensors) -> Cast:
        """Gathers on the current stream. That stream must wait for the cast before it drops the `Wait`."""
        one_run = self._one_run
        packed = tuple(x[one_run] if one_run else take(x, 0, self._sent_rows.on(x.device)) for x in tensors)

        def cast(into: Tensors) -> Wait:
            arrive = self._packed_hops.cast(packed, into)
            # The cast may start on another stream, so only this reference keeps the allocator from reusing the rows.
            return lambda: (arrive(), packed)

        return cast


def transport_options(transport: str, node_size: int, cluster: Cluster) -> TransportOptions:
    """Those of a plan's routes."""
    load = partial(attention_load, cluster=cluster)
    return TransportOptions(transport, node_size, cluster.timeout, cluster.spare_sms, load=load)


def stage_hops(
    stage: StageRoute,
    ulysses_rank: int,
    ulysses_size: int,
    make_direct: MakeRoute,
    make_relayed: MakeRoute | None,
    *,
    packs: bool,
) -> TwoHops:
    """Carries one stage between the ranks that have the same heads. `make_relayed` is None on all ranks or on none."""

    def transport(hop: Hop, make_route: MakeRoute) -> Transport:
        counts = np.zeros(len(hop.receive_counts) * ulysses_size, np.int64)
        counts[ulysses_rank::ulysses_size] = hop.receive_counts
        return make_route(hop.sends * (1, 1, ulysses_size) + (0, 0, ulysses_rank), counts)._transport

    direct, relayed = (
        transport(stage.direct, make_direct),
        transport(stage.relayed, make_relayed) if make_relayed else None,
    )
    rows = int(stage.lengths.sum())
    if not packs:
        return TwoHops(direct, relayed, int(stage.direct.receive_counts.sum()), rows)
    sends = Traffic(*stage.direct, 0)
    counts = np.array(sends.send_counts)
    runs = np.stack([counts.cumsum() - counts, counts.cumsum(), np.arange(len(counts))], axis=1)[counts > 0]
    return PackingHops(sends, direct, transport(stage.direct._replace(sends=runs), make_direct), relayed, rows)
