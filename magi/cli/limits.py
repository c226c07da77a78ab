"""Refuses what `magi plan` could not finish in a minute and 2 GB, from an estimate that needs no mask and no plan.

The costs are upper bounds, measured on one core of a server. `benchmarks/plan_limits.py` checks them against real runs.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from magi.arrays import Integers
from magi.bench.workload import Workload
from magi.cli.predictions import SAMPLED_RANKS
from magi.parallel.reports import TIMELINE_LINES
from magi.planner.balance import CELLS_PER_RANK
from magi.planner.cost import EARLY_CUTS, RAMPS
from magi.planner.head_split import head_splits, split_heads
from magi.planner.layout import context_node
from magi.planner.settings import Settings

# The rest of the minute and of the 2 GB is for importing torch, for reading the file, and for slower machines.
MOST_SECONDS, MOST_BYTES = 30, 1.2e9
# The bounds on a rate, in GB/s or TFLOP/s. Beyond them, times could overflow.
LEAST_RATE, MOST_RATE = 1e-9, 1e12

# The seconds and bytes of one stage in the two lists of steps.
LIST_SECONDS, LIST_BYTES = 5e-5, 1700

# What a cost grows with, and what to do about it.
_SLICES = "documents or blocks: take one batch with --tokens, or use a larger --block"
_PLACING = "documents and ranks: take one batch with --tokens, lower --world-size, or name one --head-parallel"
_NODES = "ranks in a node: lower --node-size"
_STAGES = "stages, of which long sequences and many key heads need many: name fewer with --stages"
_REPORT = "lines of --report, one for each rank and stage: leave it out, or name fewer --stages"
_PLOT = "bars of --plot, some for each stage: leave it out, or name fewer --stages"


class Cost(NamedTuple):
    cause: str
    seconds: float
    bytes: float


def check(workload: Workload, world_size: int, settings: Settings, *, report: bool, plot: bool) -> None:
    for name in "node_gbps", "network_gbps", "forward_tflops", "backward_tflops":
        if not LEAST_RATE <= (rate := getattr(settings.cluster, name)) <= MOST_RATE:
            raise ValueError(f"--{name.replace('_', '-')} is {rate}, but must be from {LEAST_RATE:g} to {MOST_RATE:g}")
    costs = estimate(workload, world_size, settings, report=report, plot=plot)
    seconds, size = sum(cost.seconds for cost in costs), sum(cost.bytes for cost in costs)
    if seconds > MOST_SECONDS or size > MOST_BYTES:
        worst = max(costs, key=lambda cost: cost.seconds if size <= MOST_BYTES else cost.bytes)
        raise ValueError(
            f"this may take {seconds:,.0f} s and {size / 1e9:,.1f} GB, but at most {MOST_SECONDS} s and "
            f"{MOST_BYTES / 1e9} GB are allowed. Most of that is for the {worst.cause}"
        )


def estimate(workload: Workload, world_size: int, settings: Settings, *, report: bool, plot: bool) -> list[Cost]:
    """One cost for each cause. Layouts are made one after another, so their times add up and their memory does not."""
    lengths = np.sort(workload.lengths)
    slices = int((-(-lengths // workload.block)).sum()) if workload.kind == "block_causal" else len(lengths)
    splits = head_splits(world_size, settings.heads)
    ours = splits if settings.head_parallel == "auto" else [settings.head_parallel]
    stages = max(_stages(int(lengths.sum()), world_size, ulysses_size, settings) for ulysses_size in ours)

    costs = [
        Cost(_SLICES, 1e-6 * slices * (1 + plot), 330 * slices),
        # The ring has a stage for each rank.
        Cost(_PLACING, (1e-4 + LIST_SECONDS) * world_size, (80 * SAMPLED_RANKS + LIST_BYTES) * world_size),
        Cost(_STAGES, 1e-7 * world_size * stages, 75 * world_size * stages),
    ]
    for ulysses_size in [*ours, splits[-1]]:  # The last is Ulysses.
        costs += _layout(lengths, slices, world_size, ulysses_size, settings)
    if report:
        costs.append(Cost(_REPORT, 1e-5 * world_size * (stages + 2), 800 * world_size * (stages + 2)))
    if plot:
        bars = (5 * stages + 20) * (25 + min(world_size, TIMELINE_LINES))  # A set of them costs as much as 25.
        costs.append(Cost(_PLOT, 1 + 7e-5 * bars, 1e8 + 800 * bars + 170 * world_size * stages))

    by_cause = defaultdict(list)
    for cost in costs:
        by_cause[cost.cause].append(cost)
    return [Cost(cause, sum(x.seconds for x in own), max(x.bytes for x in own)) for cause, own in by_cause.items()]


def _layout(lengths: Integers, slices: int, world_size: int, ulysses_size: int, settings: Settings) -> Iterator[Cost]:
    """For one head split. The lengths are sorted."""
    context_size, tokens = world_size // ulysses_size, int(lengths.sum())
    members, _ = context_node(world_size, settings.node_size, ulysses_size)
    nodes, placed, stripes = -(-context_size // members), 0, 0
    if settings.placement == "balanced" and 1 < context_size < tokens:
        # Tiny documents are placed in bundles. Heavy and cut ones are striped over all the ranks of a node.
        cell = max(1, tokens // context_size // CELLS_PER_RANK)
        large = len(lengths) - int(lengths.searchsorted(2 * cell))
        placed = min(len(lengths), 2 * large + tokens // (4 * cell)) + context_size
        stripes = min(len(lengths) + nodes, context_size // 2) * members if nodes > 1 else 0
    runs = context_size + placed + 2 * stripes
    yield Cost(_PLACING, placed * (8e-5 + 8e-9 * nodes) + 5e-5 * context_size, 1000 * placed)
    yield Cost(_SLICES, slices * (6e-7 + 1e-11 * runs), 0)

    # The traffic has a table of which of a node's ranks see each span of keys, and lists the entries that are true.
    table, seen = 2 * runs * members, (context_size + stripes / 2) * members
    yield Cost(_NODES, 1e-5 * stripes + 2e-9 * table + 2e-7 * seen, 500 * stripes + table + 70 * seen)

    # Each pipeline that is tried has its lists made and played, and the best is played again, and with less early.
    tried, stages = len(RAMPS) if settings.stages is None else 1, _stages(tokens, world_size, ulysses_size, settings)
    seconds = (tried + 1 + EARLY_CUTS * (settings.stages is None)) * (7e-5 + 5e-8 * context_size) + tried * LIST_SECONDS
    searches = 2 if settings.cluster.one_queue else 1  # With `pack` steps and without.
    yield Cost(_STAGES, searches * stages * seconds, searches * stages * tried * LIST_BYTES)


def _stages(tokens: int, world_size: int, ulysses_size: int, settings: Settings) -> int:
    """An upper bound on the stages: their number if some rank needs all keys."""
    if ulysses_size == world_size:
        return 0
    if settings.stages is not None:
        return min(settings.stages, tokens)
    row_bytes = split_heads(settings.heads, ulysses_size).most[1] * sum(settings.head_bytes)
    ramps = max(len(before + after) for before, _, after in RAMPS)
    return min(-(-tokens * row_bytes // settings.cluster.buffer_bytes), tokens) + ramps
