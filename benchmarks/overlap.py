"""How much of its transfers' time a rank hides under attention, and what one hardware queue costs it.

A simulated rank runs eagerly, since a graph's replay does not keep the order in which work was queued. A step is
forward and backward. It is timed on the GPU, while the host runs ahead as in training; the host's time stands beside
it. The script fails if the GPU's step takes more than 1.05 times as long under CUDA_DEVICE_MAX_CONNECTIONS=1.
"""

import argparse
import math
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import NamedTuple, TypeVar
from unittest import mock

import torch

import planner
import report
import simulated_rank
import traces
from magi.bench import timing
from magi.bench.baselines import Method
from magi.bench.race import RankRunner
from magi.planner.layout import lay_out
from magi.planner.settings import checked_settings

VARIABLE = "CUDA_DEVICE_MAX_CONNECTIONS"
MOST_RATIO = 1.05
# CUDA blocks the host at about a thousand queued operations, so a round has at most this many steps.
MOST_STEPS = 8
# The GPU first idles for this many times the host's time. If it catches up even so, that doubles, a few times.
HEAD_START, ATTEMPTS = 1.25, 5

Result = TypeVar("Result")

# The steps of the case that this process times next, one for each simulated rank.
_steps: list[timing.Call] = []


class Times(NamedTuple):
    """The seconds of a step."""

    gpu: float
    host: float


class Reading(NamedTuple):
    times: Times
    hidden: float  # The share of the transfers' time.


@contextmanager
def new_process(*, one_queue: bool) -> Iterator[ProcessPoolExecutor]:
    """CUDA reads the variable only as it starts."""
    environment = {name: value for name, value in os.environ.items() if name != VARIABLE}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, environment | ({VARIABLE: "1"} if one_queue else {}), clear=True):
            pool.submit(os.getpid)  # The first task starts the process.
        yield pool


def in_new_process(call: Callable[[], Result], *, one_queue: bool) -> Result:
    with new_process(one_queue=one_queue) as pool:
        return pool.submit(call).result()


def step(runner: RankRunner) -> tuple[torch.Tensor, ...]:
    runner.forward()
    return runner.backward()


def queued_ahead(call: timing.Call, steps: int, host_seconds: float) -> Times:
    """The GPU's mean time for steps that were queued before it reached them, and the host's least."""
    for attempt in range(ATTEMPTS):
        events, host, caught_up = [torch.cuda.Event(enable_timing=True) for _ in range(steps + 1)], [], False
        traces.idle(HEAD_START * 2**attempt * steps * host_seconds)
        for event in events[:-1]:
            event.record()
            start = perf_counter()
            call()
            host.append(perf_counter() - start)
            caught_up |= event.query()
        events[-1].record()
        events[-1].synchronize()
        if not caught_up:
            return Times(events[0].elapsed_time(events[-1]) * 1e-3 / steps, min(host))
    raise RuntimeError(f"the host cannot run ahead of the GPU: a step waits for it, and takes {min(host):.3f} s")


def step_times(call: timing.Call, rounds: int, host_seconds: float) -> Times:
    """Of a warm step."""
    steps = min(MOST_STEPS, math.ceil(timing.ROUND_SECONDS / queued_ahead(call, 1, host_seconds).gpu))
    gpu, host = zip(*(queued_ahead(call, steps, host_seconds) for _ in range(rounds)), strict=True)
    return Times(statistics.median(gpu), min(host))


def prepare(name: str, args: argparse.Namespace) -> float:
    """Warms up a case's simulated ranks, as this process would plan them. Returns a step's rough time on the host."""
    _steps.clear()
    torch.cuda.empty_cache()
    workload, world_size = planner.listed_cases()[name]
    links = {"node_size": planner.NODE_SIZE, "transport": args.transport, "cluster": args.cluster}
    settings = checked_settings(world_size, heads=planner.HEADS, head_dim=planner.HEAD_DIM, **links)
    layout = lay_out(workload.mask(), world_size, settings)
    problem, method = simulated_rank.problem(layout.mask, torch.device("cuda", 0)), Method(layout, layout.stages)
    for runner in simulated_rank.runners(problem, method, simulated_rank.likely_slowest(method)):
        runner.backward()
        _steps.append(partial(step, runner))
    torch.cuda.synchronize()
    start = perf_counter()
    _steps[0]()
    host_seconds = perf_counter() - start
    torch.cuda.synchronize()
    return host_seconds


def measure(args: argparse.Namespace, host_seconds: float) -> Reading:
    """Of the slowest rank that is prepared."""
    timed = {call: step_times(call, args.rounds, host_seconds) for call in _steps}
    call, times = max(timed.items(), key=lambda item: item[1].gpu)
    # The profiler slows the host down.
    trace = traces.record(call, args.cluster.spare_sms, head_start=timing.ROUND_SECONDS + 4 * times.host)
    return Reading(times, trace.hidden_share())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    simulated_rank.add_options(parser)
    args, slow = simulated_rank.checked_options(parser), []
    with new_process(one_queue=False) as usual, new_process(one_queue=True) as one_queue:
        print(f"{usual.submit(torch.cuda.get_device_name).result()}, transport {args.transport}, {args.cluster}")
        titles = [title for side in ("default", "one queue") for title in (f"{side}, ms", "host, ms", "hidden")]
        print(report.line("", [*titles, "time's ratio"]), flush=True)
        for name in args.cases:
            # The processes prepare at once, and then have the GPU in turn. Both give the host the same head start,
            # since a GPU that has idled for longer has a faster clock.
            preparing = [pool.submit(prepare, name, args) for pool in (usual, one_queue)]
            host_seconds = max(task.result() for task in preparing)
            default, single = (pool.submit(measure, args, host_seconds).result() for pool in (usual, one_queue))
            cells = [
                cell for x in (default, single) for cell in (*(f"{t * 1e3:.2f}" for t in x.times), f"{x.hidden:.1%}")
            ]
            ratio = single.times.gpu / default.times.gpu
            print(report.line(name, [*cells, f"{ratio:.3f}"]), flush=True)
            if ratio > MOST_RATIO:
                slow.append(name)
    if slow:
        sys.exit(f"under {VARIABLE}=1 a step takes more than {MOST_RATIO} times as long in {', '.join(slow)}")


if __name__ == "__main__":
    main()
