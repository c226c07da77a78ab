"""`magi bench` under torchrun: checks and times magi and its baselines across the ranks, and reports on the first."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist
import typer
from torch.distributed import ProcessGroup

from magi.bench import baselines, benchmark, one_device, race, runners
from magi.bench.job import Job
from magi.bench.workload import Workload
from magi.cli import machine, options, output, predictions
from magi.comm.choice import choose
from magi.parallel.agreement import agreed_settings
from magi.parallel.links import transport_options
from magi.planner.settings import Settings

# The variables that bear on transfers and kernels start with these.
_VARIABLES = "CUDA_DEVICE_", "CUDA_LAUNCH_", "CUDA_VISIBLE_", "NCCL_", "NVSHMEM_", "PYTORCH_", "TORCH_NCCL_"
_ROWS = {
    "head_parallel": ("head_parallel", "d"),
    "stages": ("stages", "d"),
    "check": ("results against one device's", "s"),
    "forward_ms": ("forward, ms", ",.2f"),
    "predicted_forward_ms": ("  predicted", ",.2f"),
    "backward_ms": ("backward, ms", ",.2f"),
    "predicted_backward_ms": ("  predicted", ",.2f"),
    "over_predicted": ("time over predicted", ",.2f"),
    "relative_time": ("time over magi's", ".2f"),
    "efficiency": ("efficiency", ".0%"),
    "predicted_efficiency": ("  predicted", ".0%"),
}


class BenchRequest(NamedTuple):
    workload: Workload
    described: dict[str, Any]  # The mask, as the output shows it.
    problem: race.Problem
    settings: Settings
    find_nodes: bool  # Whether the launcher's node size replaces that of `settings`.
    baselines: list[str]
    rounds: int


@contextlib.contextmanager
def checking(job: Job) -> Iterator[None]:
    """As `options.checking`, but an error on any rank ends them all, as when a file is missing on one node."""
    message = None
    try:
        yield
    except (ImportError, OSError, ValueError) as error:
        message = str(error)
    try:
        messages = job.gather(message)
    except (RuntimeError, TimeoutError, ValueError) as error:
        options.refuse(message or f"rank {job.rank} of {job.size} cannot meet the others: {benchmark.summary(error)}")
    if failed := [rank for rank, said in enumerate(messages) if said is not None]:
        first = messages[failed[0]]
        _refuse(job, first if set(messages) == {first} else f"on rank {failed[0]}, {first}")


def run(job: Job, request: BenchRequest, *, json: bool) -> None:
    workload, _, problem, settings, find_nodes, asked, rounds = request
    group, prints = job.connect(), job.rank == 0 and not json
    with checking(job):
        _check_alike(job, dtype=str(problem.dtype), backend=problem.backend, baselines=asked, rounds=rounds)
        settings = agreed_settings(problem.mask, lambda: request.settings, group, find_nodes=find_nodes)
    report = _setting(job, group, request, settings)
    if prints:  # Before anything that could hang.
        _print_setting(report)

    every = baselines.methods(problem.mask, workload.lengths, job.size, settings)
    methods = {name: method for name, method in every.items() if name in ("magi", *asked)}
    with options.fitting(workload.tokens, "take fewer with --tokens, or fewer --baselines"):
        try:
            executors = race.connect(methods, group)
        except RuntimeError as error:
            if not str(error).startswith("transport is 'native'"):  # Only that one is raised on all ranks.
                raise
            _refuse(job, str(error))
        report["transport_chosen"] = _chosen_transport(group, problem, settings)
        if prints:
            output.say(f"Transport: {settings.transport}, which is {report['transport_chosen']}")
        errors = job.gather(one_device.errors(problem, methods, executors, group))
        times = race.seconds(problem, methods, race.on_ranks(problem, methods, executors, job.rank), rounds)

    if job.rank == 0:
        report |= _results(errors, times, methods, predictions.compare(workload, every["magi"].layout, job.size))
        output.print_json(report) if json else _print_results(report)
    # Also a barrier: torchrun ends all ranks with the first that fails, which must not cut the report.
    if job.gather(report.get("failed"))[0]:
        raise typer.Exit(1)
    dist.destroy_process_group()


def _refuse(job: Job, message: str) -> NoReturn:
    """For all ranks at once. Each node's first rank says why, before any rank ends."""
    try:
        if job.local_rank == 0 or job.size == 1:
            options.refuse(message)
        raise typer.Exit(2)
    finally:
        with contextlib.suppress(RuntimeError, TimeoutError):  # The store ends with the first node's launcher.
            job.gather(None)


def _check_alike(job: Job, **values: object) -> None:
    everyone = job.gather(values)
    for rank, theirs in enumerate(everyone):
        for name, value in everyone[0].items():
            if theirs[name] != value:
                raise ValueError(f"--{name} is {value} on rank 0 and {theirs[name]} on rank {rank}, but must be alike")


def _chosen_transport(group: ProcessGroup, problem: race.Problem, settings: Settings) -> str:
    """Collective. Under "auto" it runs the trial, as a plan's first call would."""
    if settings.transport == "torch" or problem.device.type != "cuda":
        return "torch.distributed"
    return str(
        choose(group, problem.device, transport_options(settings.transport, settings.node_size, settings.cluster))
    )


def _setting(job: Job, group: ProcessGroup, request: BenchRequest, settings: Settings) -> dict[str, Any]:
    """What a bug report needs, besides the figures."""
    problem = request.problem
    nodes, shared = zip(*job.gather((job.local_rank == 0, job.shares_gpus)), strict=True)
    return {
        "software": machine.software(),
        "device": machine.device_name(job.device),
        "driver": machine.driver() if job.rank == 0 else None,
        "variables": {name: value for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES)},
        "world_size": job.size,
        "nodes": sum(nodes),
        "node_size": settings.node_size,
        "shared_gpus": any(shared),
        "process_group": str(dist.get_backend(group)),
        "mask": request.described,
        "heads": problem.heads,
        "head_dim": problem.head_dim,
        "dtype": str(problem.dtype).removeprefix("torch."),
        "backend": problem.backend,
        "placement": settings.placement,
        "transport": settings.transport,
        "cluster": dataclasses.asdict(settings.cluster),
    }


def _results(
    errors: list[dict[str, dict[str, float]]],
    times: dict[str, race.Seconds],
    methods: dict[str, baselines.Method],
    predicted: dict[str, predictions.Figures],
) -> dict[str, Any]:
    """`errors` are by rank, by method and by tensor."""
    results, failed = {}, {}
    for name, stand_in in race.stand_ins(methods).items():
        listed = [(error, rank, key) for rank, own in enumerate(errors) for key, error in own[stand_in].items()]
        error, rank, key = max(listed)
        if error > runners.TOLERANCE:
            wrong = sorted({rank for error, rank, _ in listed if error > runners.TOLERANCE})
            failed[name] = f"on ranks {wrong}; on rank {rank}, {key} is off by {error:.3g} of its norm"
        figures, total = predicted[name], sum(times[name].values())
        results[name] = {
            "head_parallel": figures["head_parallel"],
            "stages": figures["stages"],
            "check": "WRONG" if name in failed else "ok",
            "error": error if math.isfinite(error) else None,
            **{f"{step}_ms": seconds * 1e3 for step, seconds in times[name].items()},
            **{f"predicted_{field}": figures[field] for field in ("forward_ms", "backward_ms", "efficiency")},
            "over_predicted": total * 1e3 / (figures["forward_ms"] + figures["backward_ms"]),
            "relative_time": total / sum(times["magi"].values()),
            "efficiency": race.efficiency(times, name, len(errors)),
        }
    alone = {f"{step}_ms": seconds * 1e3 for step, seconds in times[race.ONE_DEVICE].items()}
    return {"results": results, "one_device": alone, "failed": failed}


def _print_setting(report: dict[str, Any]) -> None:
    def listed(values: dict[str, object], between: str) -> str:
        return ", ".join(f"{name}{between}{value}" for name, value in values.items())

    output.say(f"Software: {listed(report['software'], ' ')}\nDevice: {report['device']}")
    output.say(f"NVIDIA driver: {report['driver'] or 'not reported by nvidia-smi'}")
    output.say(f"Variables: {listed(report['variables'], '=') or 'none'}")
    output.say(
        f"Ranks: {report['world_size']} over {report['process_group']}, on {report['nodes']} "
        f"node{'s' * (report['nodes'] > 1)}, with node_size {report['node_size']} and {report['placement']} placement"
    )
    output.heading(report["mask"], report["heads"], report["head_dim"])
    output.say(f"Kernel: the {report['backend']} back end, in {report['dtype']}")
    output.say(f"Cluster: {listed(report['cluster'], '=')}")


def _print_results(report: dict[str, Any]) -> None:
    output.compare(report["results"], _ROWS)
    alone = report["one_device"]
    output.say(f"One device: forward {alone['forward_ms']:,.2f} ms, backward {alone['backward_ms']:,.2f} ms")
    if report["shared_gpus"]:
        output.say("Some ranks share a GPU. That proves results, but the times are not those of a real job.")
    for name, reason in report["failed"].items():
        output.say(f"{name} is wrong {reason}, where {runners.TOLERANCE} is allowed")
