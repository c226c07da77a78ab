"""How long one all-to-all takes on each transport. It ends when its busiest link does."""

import math
from typing import NamedTuple

from magi.planner.settings import Settings

# Within a node, the native transport moves messages up to the first size in one launch. Larger ones go in rounds of at
# most the second size, each a sequence of three small kernels and a copy to and from every peer.
SMALL_BYTES, ROUND_BYTES = 2**18, 2**25
# What each operation of that sequence costs, as a share of `Cluster.launch_us`.
OPERATION_SHARE = 0.2


class Load(NamedTuple):
    """The most that any rank sends or receives."""

    node_bytes: float
    network_bytes: float = 0
    peers: int = 1  # The ranks of its node that it sends to.

    def times(self, factor: float) -> "Load":
        return Load(self.node_bytes * factor, self.network_bytes * factor, self.peers)


def transfer_seconds(settings: Settings, load: Load, tensors: int = 1, *, gathered: bool = False) -> float:
    """The load is that of all `tensors` together. `gathered` says that its rows lie in many short runs.

    The copy engine moves only the native transport's long runs. All else is moved by the SMs of the SM margin.
    """
    cluster, (node_bytes, network_bytes, peers) = settings.cluster, load
    launch, network = cluster.launch_us * 1e-6, network_bytes * 1e-9 / cluster.network_gbps
    by_sms = node_bytes * 1e-9 / min(cluster.node_gbps, cluster.margin_gbps)
    # With one queue, torch gathers its rows beside the kernel, and not before it.
    gathering = 1e-9 / cluster.margin_gbps if gathered and cluster.one_queue else 0
    on_torch = launch + max(by_sms, network) + (node_bytes + network_bytes) * gathering
    if settings.transport == "torch":
        return on_torch

    message = node_bytes / max(1, peers * tensors)
    operations = tensors * (math.ceil(message / ROUND_BYTES) * (3 + 2 * peers) if message > SMALL_BYTES else 1)
    in_node = (by_sms if gathered else node_bytes * 1e-9 / cluster.node_gbps) + operations * OPERATION_SHARE * launch
    if settings.transport == "native":  # The network's part and the node's share one stream.
        return launch + network + in_node
    # "auto" leaves the network to torch.distributed, and takes the native transport only where that is faster.
    both = network + in_node if gathered else max(network, in_node)  # Short runs need the SMs that the network holds.
    return min(on_torch, launch + both + network_bytes * gathering)
