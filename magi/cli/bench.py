"""`magi bench`: its options, and on one device the kernel beside the peers that are installed."""

from collections.abc import Collection
from datetime import timedelta
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from typer import Option

from magi import Cluster
from magi.bench import benchmark, runners
from magi.bench.baselines import BASELINES
from magi.bench.job import Job
from magi.bench.race import Problem
from magi.bench.workload import Workload
from magi.cli import bench_ranks, options, output
from magi.kernels import select
from magi.planner.settings import checked_settings

_RATES = "node_gbps", "network_gbps", "forward_tflops", "backward_tflops"
_FOR_RANKS = (
    "baselines",
    "transport",
    "node_size",
    "placement",
    "head_parallel",
    "stages",
    "cluster",
    "timeout",
    *_RATES,
)
_ROWS = {
    "forward_ms": ("forward, ms", ",.3f"),
    "backward_ms": ("backward, ms", ",.3f"),
    "forward_tflops": ("forward, TFLOP/s", ".4g"),
    "backward_tflops": ("backward, TFLOP/s", ".4g"),
    "relative_time": ("time over magi's", ".2f"),
}
_MEMORY = {"forward_mib": ("forward, extra MiB", ",.0f"), "backward_mib": ("backward, extra MiB", ",.0f")}


class Type(StrEnum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


class TransportName(StrEnum):
    auto = "auto"
    torch = "torch"
    native = "native"


def bench(
    context: typer.Context,
    file: options.File = None,
    *,
    lengths: options.Lengths = None,
    column: options.Column = None,
    tokens: options.Tokens = None,
    causal: options.Causal = True,
    window: options.Window = None,
    block: options.Block = None,
    heads: options.Heads = (32, 8),
    head_dim: options.HeadDim = 128,
    dtype: Annotated[Type, Option(help="The type of q, k and v.")] = Type.bfloat16,
    backend: Annotated[str, Option(help=f"One of {', '.join(select.NAMES)}.", metavar="NAME")] = "auto",
    peers: Annotated[str, Option(help=f"all, none, or some of {','.join(runners.PEERS)}.", metavar="NAME,...")] = "all",
    rounds: Annotated[int, Option(min=1, help="Rounds of about 80 ms for each figure.", metavar="N")] = 9,
    json: options.Json = False,
    baselines: Annotated[
        str,
        Option(help=f"Under torchrun, as all below: all, none, or some of {','.join(BASELINES)}.", metavar="NAME,..."),
    ] = "all",
    transport: Annotated[TransportName, Option(help="As in magi.plan.")] = TransportName.auto,
    node_size: Annotated[int | None, Option(min=1, help="As in magi.plan; found if left out.", metavar="N")] = None,
    placement: options.Placement = options.PlacementName.balanced,
    head_parallel: options.HeadParallel = None,
    stages: options.Stages = None,
    cluster: Annotated[Path | None, Option(help="A file of rates for magi.Cluster.load.", metavar="FILE")] = None,
    node_gbps: options.NodeGbps = Cluster.node_gbps,
    network_gbps: options.NetworkGbps = Cluster.network_gbps,
    forward_tflops: options.ForwardTflops = Cluster.forward_tflops,
    backward_tflops: options.BackwardTflops = Cluster.backward_tflops,
    timeout: Annotated[int, Option(min=1, help="Seconds to wait for other ranks.", metavar="N")] = 600,
) -> None:
    """Time attention on this GPU beside the installed peers. Under torchrun, check and time it across the ranks."""
    given = {name for name in context.params if (x := context.get_parameter_source(name)) and x.name != "DEFAULT"}
    with options.checking():
        job = Job(timedelta(seconds=timeout))
    with bench_ranks.checking(job):
        _check_launch(given, job)
        found, column = options.read_lengths(file, lengths, column, tokens)
        workload = options.workload(found, causal, window, block)
        if min(heads) < 1 or heads[0] % heads[1]:
            raise ValueError(f"--heads is {heads[0]} {heads[1]}, but K must be at least 1, and Q a multiple of it")
        rivals = _some("peers", peers, runners.PEERS) if job.size == 1 else _some("baselines", baselines, BASELINES)
        element = getattr(torch, dtype)
        backend = _resolved(backend, benchmark.inputs(1, heads, head_dim, element, job.device))
        problem = Problem(workload.mask(), heads, head_dim, element, job.device, backend)
        described = options.describe(workload, problem.mask.area, column)
        if job.size > 1:
            rates = {name: context.params[name] for name in given.intersection(_RATES)}
            settings = checked_settings(
                job.size,
                heads=heads,
                head_dim=head_dim,
                placement=placement.value,
                head_parallel="auto" if head_parallel is None else head_parallel,
                stages=stages,
                node_size=node_size,
                transport=transport.value,
                cluster=Cluster(**rates) if cluster is None else Cluster.load(cluster, **rates),
            )
    if job.size > 1:
        request = bench_ranks.BenchRequest(workload, described, problem, settings, node_size is None, rivals, rounds)
        bench_ranks.run(job, request, json=json)
    elif not _beside_peers(workload, described, problem, rivals, rounds, json=json) and peers != "all":
        raise typer.Exit(1)


def _check_launch(given: set[str], job: Job) -> None:
    if job.size > 1 and "peers" in given:
        raise ValueError("--peers is for one process; under torchrun, name --baselines")
    if job.size == 1 and (misplaced := sorted(given.intersection(_FOR_RANKS))):
        raise ValueError(f"--{misplaced[0].replace('_', '-')} needs several ranks: start the command with torchrun")


def _some(option: str, value: str, names: Collection[str]) -> list[str]:
    asked = {"all": list(names), "none": []}.get(value, value.split(","))
    if not set(asked) <= set(names):
        raise ValueError(f"--{option} is {value!r}, but must be all, none, or some of {','.join(names)}")
    return asked


def _beside_peers(
    workload: Workload, described: dict[str, Any], problem: Problem, asked: list[str], rounds: int, *, json: bool
) -> bool:
    """Returns whether all the peers ran."""
    _, heads, head_dim, element, device, backend = problem
    dtype = str(element).removeprefix("torch.")
    skipped = {name: reason for name in asked if (reason := runners.refusal(name, workload, device, element))}
    with options.fitting(workload.tokens):
        data = problem.inputs(workload.tokens)
        readings, failed = benchmark.measure(workload, data, backend, [x for x in asked if x not in skipped], rounds)
    product = 2 * described["pairs"] * heads[0] * head_dim
    results = {name: _figures(reading, product, device) for name, reading in readings.items()}
    ours = results["magi"]["forward_ms"] + results["magi"]["backward_ms"]
    for figures in results.values():
        figures["relative_time"] = (figures["forward_ms"] + figures["backward_ms"]) / ours

    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    if json:
        setting = {"heads": heads, "head_dim": head_dim, "dtype": dtype, "device": name, "backend": backend}
        output.print_json({"mask": described, **setting, "results": results, "skipped": skipped, "failed": failed})
    else:
        output.heading(described, heads, head_dim)
        output.say(f"Device: {name}, in {dtype}, on magi's {backend} back end")
        output.compare(results, _ROWS | (_MEMORY if device.type == "cuda" else {}))
        for verb, reasons in (("skipped", skipped), ("failed", failed)):
            for peer, reason in reasons.items():
                output.say(f"{peer} {verb}: {reason}")
    return not (skipped or failed)


def _resolved(backend: str, sample: list[torch.Tensor]) -> str:
    """The back end that will run, by name, so that the result can say which it was."""
    for name in select.BACKENDS if backend == "auto" else [backend]:
        if (reason := runners.backend_refusal(name, sample)) is None:
            return name
    raise ValueError(reason)


def _figures(reading: benchmark.Reading, product: int, device: torch.device) -> dict[str, float]:
    figures: dict[str, float] = {}
    for (step, count), tflops, mib in zip(benchmark.PRODUCTS.items(), reading.tflops, reading.extra_mib, strict=True):
        figures |= {f"{step}_ms": count * product / tflops * 1e-9, f"{step}_tflops": tflops}
        figures |= {f"{step}_mib": mib} if device.type == "cuda" else {}
    return figures
