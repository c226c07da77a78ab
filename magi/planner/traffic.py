"""Which keys each rank needs from which, and the totals that follow. The work is linear in ranks and runs."""

from typing import NamedTuple

import numpy as np

from magi.arrays import batches, expand, unite
from magi.mask import Mask
from magi.mask.slices import QUERIES, Integers, areas, cut, tighten
from magi.planner.geometry import overlap
from magi.planner.placement import Placement


class Demand(NamedTuple):
    """The keys that each node's ranks see, as disjoint spans by node and then by key."""

    node: Integers
    start: Integers
    stop: Integers
    wanted: np.ndarray  # [spans, ranks of a node]: whether that rank sees the span.


class Totals(NamedTuple):
    """By rank, for one head. A row crosses to a node once, to a *relay*, which forwards it to the others there."""

    local_pairs: np.ndarray
    remote_pairs: np.ndarray
    received: np.ndarray  # Rows, by any way.
    received_by_network: np.ndarray  # Relays take turns, so this is an average.
    sent_in_node: np.ndarray
    sent_by_network: np.ndarray
    forwarded: np.ndarray  # Sent as a relay, and on average as many received from relays.


def traffic(mask: Mask, queries: Placement, keys: Placement, node_size: int) -> tuple[Demand, Totals]:
    def by_rank(owners: Integers, values: np.ndarray) -> np.ndarray:
        return np.bincount(owners, values, queries.world_size)

    # With a stretch of one long line for each rank, and then for each node, a single pass serves them all.
    stretch, lines = mask.shape[1] + 1, []
    pairs, local = np.zeros((2, queries.world_size))
    for batch in batches(len(mask.slices)):
        parts, run = cut(mask.slices[batch], QUERIES, queries.edges)
        ranks = queries.owners[run]
        part, _, start, stop = keys.meet(keys.owners, ranks, parts[:, 2], parts[:, 3])
        own_parts = parts[part]
        own_parts[:, 2], own_parts[:, 3] = start, stop
        own_parts, kept = tighten(own_parts)
        pairs += by_rank(ranks, areas(parts))
        local += by_rank(ranks[part[kept]], areas(own_parts))
        lines.append(unite(ranks * stretch + parts[:, 2], ranks * stretch + parts[:, 3], touching=True))

    united = unite(*np.concatenate(lines, axis=1), touching=True) if len(lines) > 1 else lines[0]
    demand = _demand(np.array(united), node_size, stretch)
    span, member = demand.wanted.nonzero()
    viewer, viewers, size = demand.node[span] * node_size + member, np.bincount(span), demand.stop - demand.start

    # The keys that a node sees and holds. The rest cross the network.
    near, run, start, stop = keys.meet(keys.owners // node_size, demand.node, demand.start, demand.stop)
    holder, rows = keys.owners[run], stop - start
    own = by_rank(holder, rows * demand.wanted[near, holder % node_size])
    crossing = size - np.bincount(near, rows, len(size))
    from_network = to_network = forwarded = np.zeros(queries.world_size)
    if crossing.any():
        seen = overlap(np.array([demand.start, demand.stop]), np.array([keys.edges[:-1], keys.edges[1:]]))
        from_network, to_network = (
            by_rank(viewer, (crossing / viewers)[span]),
            by_rank(keys.owners, seen) - by_rank(holder, rows),
        )
        forwarded = by_rank(viewer, crossing[span]) - from_network

    return demand, Totals(
        local_pairs=local,
        remote_pairs=pairs - local,
        received=by_rank(viewer, size[span]) - own,
        received_by_network=from_network,
        sent_in_node=by_rank(holder, rows * viewers[near]) - own,
        sent_by_network=to_network,
        forwarded=forwarded,
    )


def _demand(seen: Integers, node_size: int, stretch: int) -> Demand:
    ranks = seen[0] // stretch
    seen -= (ranks - ranks // node_size) * stretch
    points = np.sort(seen, axis=None)
    first, stop = points.searchsorted(seen)
    interval, step = expand(stop - first)
    wanted = np.zeros((len(points), node_size), bool)
    wanted[first[interval] + step, ranks[interval] % node_size] = True
    spans = (wanted[:-1].any(axis=1) & (points[:-1] < points[1:])).nonzero()[0]
    node, start = np.divmod(points[spans], stretch)
    return Demand(node, start, points[spans + 1] % stretch, wanted[spans])
