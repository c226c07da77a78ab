"""magi's own communicator, and routes that stay within nodes. On the CPU, gloo stands in for NCCL."""

import contextlib
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

import magi
from magi.comm import Route, all_to_all, choice, communicator, group_cast, group_reduce, torch_transport
from magi.comm.native import rendezvous
from magi.comm.torch_transport import TorchTransport
from tests import ranks
from tests.comm.wires import Wire, params
from tests.parallel import cases


def _gloo_backend(store, group, device, name, ctas):
    return ProcessGroup.BackendType.GLOO, dist.ProcessGroupGloo(store, group.rank(), group.size())


def on_nccl(device):
    if device.type == "cuda":
        return contextlib.nullcontext()
    return mock.patch.multiple(communicator, serves=lambda *_: True, _new_backend=_gloo_backend)


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def _own_group(group, device):
    rank, size = group.rank(), group.size()
    communicator._made.pop(group, None)
    with on_nccl(device), spy(communicator, "_new_group") as made, spy(dist, "all_to_all_single") as sent:
        for sms in (7 + rank, 4):
            route = Route([(0, 1, range(size))], group, transport="torch", sms=sms)
            pair = group_cast((torch.tensor([rank], device=device), torch.tensor([-1.0 * rank], device=device)), route)
            assert [x.tolist() for x in pair] == [[0, 1, 2], [0, -1, -2]]
        own = sent.call_args.args[4]
        assert [call.args[2] for call in made.call_args_list] == [4]
        assert own is not group and dist.get_process_group_ranks(own) == dist.get_process_group_ranks(group)

        backend, before = group._get_backend(device), group._get_backend(device).options._timeout
        backend._set_default_timeout(timedelta(seconds=77))
        group_cast(pair, route)
        backend._set_default_timeout(before)
        assert own._get_backend(device).options._timeout == timedelta(seconds=77)
    if device.type == "cuda":
        options = own._get_backend(device).options
        assert (options.config.cga_cluster_size, options.config.max_ctas, options.is_high_priority_stream) == (
            1,
            4,
            True,
        )


def test_a_subgroup_makes_its_communicator_once_without_the_other_ranks(device):
    ranks.run(3, _own_group, device=device)


def test_it_is_shut_down_with_the_default_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with on_nccl(cpu := torch.device("cpu")):
            own = communicator.communicator(dist.group.WORLD, cpu, 8)
    finally:
        with mock.patch.object(ProcessGroup, "shutdown", autospec=False) as shutdown:
            dist.destroy_process_group()
    assert shutdown.call_count == 2 and own not in dist.distributed_c10d._world.pg_names


def _communicators_used(group, device):
    """By kind of plan: whether its transfers go on the group itself."""
    square, few = magi.Mask.causal(64), magi.Mask.full(2, 40000)
    listed = (square, {"head_parallel": 1}), (square, cases.in_head_chunks(2)), (few, {})
    listed += ((square, {"head_parallel": 2, "cluster": magi.Cluster(launch_us=1e3)}),)
    found = []
    for mask, arguments in listed:
        case = cases.Case(mask, cases.inputs(device, mask.shape), arguments | {"transport": "torch"})
        with on_nccl(device), spy(all_to_all, "start") as sent:
            cases.run_cases(group, device, [case])
        found.append({call.args[0] is group for call in sent.call_args_list})
    return found


def test_only_transfers_beside_a_kernel_are_held_to_the_margin(device):
    assert ranks.run(2, _communicators_used, device=device) == [[{False}, {False}, {True}, {True}]] * 2


def _pairwise(group, device):
    """Nodes of 2. Rank 0 sends to itself and to rank 1, rank 3 to rank 2, and rank 4 has no part."""
    rank = group.rank()
    sends = {0: [(0, 2, [0, 1]), (1, 3, 1)], 3: [(2, 3, 2)]}.get(rank, [])
    x = torch.arange(3.0, device=device) + 10 * rank
    with on_nccl(device):
        route = Route(sends, group, transport="torch", node_size=2)
        group_cast(x, route)  # Makes the communicator.
        with spy(dist, "all_to_all_single") as whole_group:
            rows, negated, empty = group_cast((x, -x.double(), x.new_empty(3, 0)), route)
            total = group_reduce(rows, route, x)
    assert not whole_group.called and empty.shape == (len(rows), 0)
    assert rows.tolist() == (-negated).tolist() == {0: [0, 1], 1: [0, 1, 1, 2], 2: [32]}.get(rank, [])
    assert total.tolist() == {0: [0, 4, 4], 3: [30, 31, 64]}.get(rank, x.tolist())


def test_a_route_within_nodes_involves_only_the_ranks_that_have_rows(device):
    ranks.run(5, _pairwise, device=device)


def _messages_by_call(group, device, version):
    peer, x = group.rank() ^ 1, torch.tensor([group.rank()])
    with (
        on_nccl(device),
        mock.patch.object(dist, "is_nccl_available", return_value=True),
        mock.patch.object(torch.cuda.nccl, "version", return_value=version),
        spy(dist, "batch_isend_irecv") as sent,
    ):
        rows = group_cast((x, -x), Route([(0, 1, peer)], group, transport="torch", node_size=2))
    assert [x.tolist() for x in rows] == [[peer], [-peer]]
    return [len(call.args[0]) for call in sent.call_args_list]


@pytest.mark.parametrize(("version", "wanted"), [((2, 28, 9), [2, 2]), ((2, 29, 7), [4])])
def test_an_old_nccl_gets_one_message_for_a_peer_in_each_call(version, wanted):
    assert ranks.run(4, _messages_by_call, version) == [wanted] * 4


def _network_calls(group, device, wire):
    """Under "auto", torch.distributed is called only for routes on which some rank sends to another node."""
    rank, x, counts = group.rank(), torch.tensor([group.rank()], device=device), []
    group_cast(x, wire.route([], group))  # The first call has the trial.
    for far in (False, True):
        route = wire.route([(0, 1, [rank ^ 1] + [3] * (far and rank == 0))], group)
        with spy(TorchTransport, "_send") as network:
            assert group_cast(x, route).tolist() == [0] * (far and rank == 3) + [rank ^ 1]
        counts.append(network.call_count)
    return counts


@pytest.mark.parametrize("wire", params(Wire("emulated", "auto", 2), Wire("cuda", "auto", 2)))
def test_auto_skips_the_network_only_if_no_rank_needs_it(wire):
    assert wire.run(4, _network_calls) == [[0, 1]] * 4


def _split_node(group, device, wire):
    """Ranks 2 and 3 are said to share a node, but are on two machines."""
    rank = group.rank()
    with (
        mock.patch.object(rendezvous, "_machine", return_value=str(rank == 3)),
        mock.patch.object(rendezvous, "_groups", {}),
        mock.patch.object(choice, "_choices", {}),
    ):
        assert group_cast(torch.tensor([rank]), wire.route([(0, 1, rank ^ 1)], group)).tolist() == [rank ^ 1]


def test_a_node_size_that_spans_machines_loses_no_rows():
    Wire("emulated", "auto", 2).run(4, _split_node)


MASK = magi.Mask.causal(120)
PLANS = [
    {"head_parallel": 2, "stages": 1},  # The head exchange stays within nodes.
    {"head_parallel": 1, "stages": 2},  # So does the relays' hop.
]


def _planned_cases():
    case = cases.of_kind("stages", MASK)
    return [case._replace(arguments=case.arguments | x | {"transport": "torch", "node_size": 2}) for x in PLANS]


def _planned(group, device):
    shares = []
    for case in _planned_cases():
        with on_nccl(device), spy(torch_transport, "_pairwise") as pairwise:
            shares += cases.run_cases(group, device, [case])
        assert pairwise.called
        for call in pairwise.call_args_list:
            sent, received = call.args[2:]
            assert all(to // 2 == group.rank() // 2 for to in range(4) if sent[to] or received[to])
    return shares


def test_a_plans_routes_within_nodes_know_it(device):
    for case, shares in zip(_planned_cases(), zip(*ranks.run(4, _planned, device=device), strict=True), strict=True):
        case.check(cases.assemble(shares), MASK.to_dense())
