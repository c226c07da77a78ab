"""The time of one all-to-all, by hand."""

import pytest

from magi import Cluster, Mask
from magi.comm.native import ipc_buffers, launches
from magi.planner import transfers
from magi.planner.layout import lay_out
from magi.planner.settings import checked_settings
from magi.planner.transfers import Load, transfer_seconds

MB = 10**6


def microseconds(transport, load, tensors=1, *, gathered=False, one_queue=False):
    cluster = Cluster(node_gbps=100, network_gbps=10, sm_gbps=10, spare_sms=5, launch_us=10, one_queue=one_queue)
    settings = checked_settings(16, heads=(1, 1), head_dim=1, transport=transport, cluster=cluster)
    return pytest.approx(transfer_seconds(settings, load, tensors, gathered=gathered) * 1e6)


def test_the_model_knows_the_native_transport_s_sizes():
    assert (launches.SMALL_BYTES, ipc_buffers.SLOT_SIZES[-1]) == (transfers.SMALL_BYTES, transfers.ROUND_BYTES)


def test_a_round_with_seven_peers_is_seventeen_operations_for_each_tensor():
    assert microseconds("native", Load(14 * MB, 0, 7), 2) == 10 + 140 + 2 * 17 * 2
    assert microseconds("native", Load(70 * MB, 0, 1)) == 10 + 700 + 3 * 5 * 2
    assert microseconds("native", Load(1 * MB, 0, 7)) == 10 + 10 + 2


def test_short_runs_and_torch_s_transfers_have_the_rate_of_the_margin():
    assert microseconds("native", Load(10 * MB), gathered=True) == 10 + 200 + 5 * 2
    assert microseconds("torch", Load(10 * MB)) == 10 + 200
    assert microseconds("torch", Load(10 * MB), gathered=True, one_queue=True) == 10 + 2 * 200


def test_only_the_native_transport_takes_the_network_and_the_node_in_turn():
    load = Load(10 * MB, 3 * MB)
    assert microseconds("native", load) == 10 + 300 + 100 + 5 * 2
    assert microseconds("auto", load) == 10 + 300
    assert microseconds("torch", load) == 10 + 300


def test_short_runs_wait_for_the_sms_that_the_network_holds():
    load = Load(10 * MB, 1 * MB)
    assert microseconds("auto", load, gathered=True, one_queue=True) == 10 + 20 + 100 + 200 + 5 * 2
    assert microseconds("auto", load, gathered=True) == 10 + 200


@pytest.mark.parametrize(
    ("mask", "node_size", "wanted"),
    [(Mask.full(120), 12, [11] * 12), (Mask.documents([120], window=3), 4, [1, 1, 1, 0] * 3)],
)
def test_peers_are_the_ranks_of_a_node_that_see_a_rank_s_keys(mask, node_size, wanted):
    options = {"head_parallel": 1, "placement": "contiguous", "node_size": node_size}
    layout = lay_out(mask, 12, checked_settings(12, heads=(1, 1), head_dim=1, **options))
    assert layout.model.totals.peers.tolist() == wanted
