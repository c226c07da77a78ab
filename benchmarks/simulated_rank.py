"""Single ranks of a large job, on one GPU: the real executor and kernels, over the links of simulated_links.py."""

import argparse
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import magi
import planner
from magi.bench.baselines import Method
from magi.bench.race import Problem, RankRunner
from magi.comm.streams import on_stream, side_stream
from magi.comm.traffic import Traffic
from magi.mask.slices import Integers
from magi.parallel.executor import Executor
from magi.parallel.rank_setup import RankSetup
from magi.tensors import stream_for
from simulated_links import SimulatedTransport

# A row that a rank sends is packed twice, and its fp32 gradient added.
PASSES_OVER_SENT = 10


def add_options(parser: argparse.ArgumentParser) -> None:
    """Those that choose the cases and describe the links."""
    cases, add = list(planner.listed_cases()), parser.add_argument
    add("--cases", nargs="+", choices=cases, default=cases, metavar="CASE", help=f"of {', '.join(cases)}")
    add("--transport", choices=("auto", "torch", "native"), default="auto")
    add("--node-gbps", type=float, default=magi.Cluster.node_gbps, help="GB/s a GPU within a node (%(default)s)")
    add("--network-gbps", type=float, default=magi.Cluster.network_gbps, help="and between nodes (%(default)s)")
    add("--rounds", type=int, default=5, help="the most rounds of 80 ms or more for each figure (5)")


def checked_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a Hopper GPU, and torch sees no GPU")
    if args.rounds < 1:
        parser.error(f"--rounds is {args.rounds}, but must be at least 1")
    args.cluster = magi.Cluster(node_gbps=args.node_gbps, network_gbps=args.network_gbps)
    return args


def problem(mask: magi.Mask, device: torch.device) -> Problem:
    return Problem(mask, planner.HEADS, planner.HEAD_DIM, torch.bfloat16, device, "hopper")


def likely_slowest(method: Method) -> list[int]:
    """The ranks that are busy longest by their kernel iterations, have the least local work, and send the most rows."""
    durations = planner.counted_durations(method.layout)[1]
    sent = durations.sent.sum(axis=0)
    busy = durations.forward.sum(axis=0) + durations.backward.sum(axis=0) + durations.early + PASSES_OVER_SENT * sent
    return sorted({int(np.argmax(load)) * method.layout.head_parallel for load in (busy, -durations.forward[0], sent)})


def heaviest(method: Method) -> list[int]:
    totals = method.layout.model.totals
    return [int(np.argmax(totals.local_pairs + totals.remote_pairs)) * method.layout.head_parallel]


def runners(problem: Problem, method: Method, ranks: list[int]) -> list[RankRunner]:
    """These ranks, with transfers that last as long as they would in the whole job."""
    layout, counts = method.layout, method.layout.queries.counts.tolist()
    # Every rank makes its routes in the same order, so the n-th of each are one collective.
    transports: list[list[SimulatedTransport]] = [[] for _ in counts]

    def make_route(rank: int, runs: Integers, receive_counts: Integers) -> Any:
        transports[rank].append(SimulatedTransport(Traffic(runs, receive_counts, 0), layout.settings))
        return SimpleNamespace(_transport=transports[rank][-1])

    executors, stages = {}, functools.cache(method.stages)
    for rank in range(len(counts)):
        own = stages(rank // layout.head_parallel)
        setup = RankSetup(rank, own, functools.partial(make_route, rank), layout.settings.cluster.spare_sms)
        if rank in ranks:
            executors[rank] = Executor(layout, None, setup)
        else:
            setup.connect(layout)
    for sides in zip(*transports, strict=True):
        for rank in ranks:
            sides[rank].connect([side.traffic for side in sides], rank)
    data = problem.inputs(max(counts))
    return [RankRunner(executors[rank], problem.backend, [x[: counts[rank]] for x in data]) for rank in ranks]


def as_graph(call: Callable[[], object], device: torch.device) -> Callable[[], tuple[()]]:
    """The call's work on the GPU as a CUDA graph. It leaves out the host, which in training runs ahead."""
    recording, side, graph = stream_for("recording", device), side_stream(device), torch.cuda.CUDAGraph()
    with on_stream(recording):  # Tables are uploaded once a stream, which is not to be timed.
        call()
    with torch.cuda.graph(graph, stream=recording):
        call()
        side.wait_stream(recording)  # A capture can wait only for a stream that is part of it,
        recording.wait_stream(side)  # and ends only with all its streams joined.

    def replay(_: object = call) -> tuple[()]:  # The graph reads the call's tensors, so they must stay.
        graph.replay()
        return ()

    return replay
