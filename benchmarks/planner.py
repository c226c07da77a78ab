"""Prints the planner's balance, traffic, kernel iterations, predicted efficiency and time. It needs no GPU."""

import argparse
import heapq
import json
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from magi import Mask
from magi.arrays import unite
from magi.kernels.hopper.tuning import BACKWARD_QUERIES, FORWARD_QUERIES, SHAPES
from magi.kernels.schedule.stages import HostStages
from magi.kernels.schedule.tables import Tiling
from magi.planner.cost import SPLIT_LAUNCHES
from magi.planner.layout import Layout, lay_out
from magi.planner.placement import Placement
from magi.planner.settings import checked_settings
from magi.planner.stages import local_masks, split_by_keys
from magi.planner.timeline import Durations, play
from magi.planner.traffic import traffic
from workloads import TOKENS, Workload

HEADS, HEAD_DIM, NODE_SIZE, CHUNK = (64, 8), 128, 8, 1024
# An *iteration* of a kernel's main loop computes one tile. Starting on a tile of queries in forward, and on a tile of
# keys in backward, takes as long as this many (fitted to simulated ranks on an H200).
START_ITERATIONS = 1.2, 2.7
REPEATS = 10
COLUMNS = (
    "Heaviest rank",
    "Rows over min-heap's",
    "Head split",
    "Stages",
    "Iterations",
    "Predicted efficiency",
    "Planning, ms",
)


def rank_masks(layout: Layout, context_rank: int) -> list[Mask]:
    arrivals = [(stage.starts, stage.lengths) for stage in layout.stages(context_rank)]
    return local_masks(layout.mask, layout.context_queries, layout.context_keys, arrivals, context_rank)


def plan(workload: Workload, world_size: int) -> tuple[Layout, float]:
    """The layout, and the core's seconds from lengths to a middle rank's routes and stage masks."""
    start = time.thread_time()
    mask = workload.mask()
    layout = lay_out(
        mask, world_size, checked_settings(world_size, heads=HEADS, head_dim=HEAD_DIM, node_size=NODE_SIZE)
    )
    rank_masks(layout, world_size // 2 // layout.head_parallel)
    return layout, time.thread_time() - start


def tile_iterations(masks: list[Mask], *, backward: bool) -> list[float]:
    """Each stage's iterations in the Hopper kernels' schedule, where a partial tile takes as long as a full one."""
    tiling, iterations = Tiling(BACKWARD_QUERIES if backward else FORWARD_QUERIES, SHAPES[1].keys), []
    for stage in HostStages(masks).host_schedules(tiling, native=False):
        tile, first, stop, _ = stage.runs.T.astype(np.int64)
        visited = unite(first, stop, touching=True) if backward else unite(tile, tile + 1, touching=True)
        iterations.append(float((stop - first).sum() + START_ITERATIONS[backward] * (visited[1] - visited[0]).sum()))
    return iterations


def counted_durations(layout: Layout) -> tuple[np.ndarray, Durations]:
    """The most iterations of a context rank, in each pass; and the model's durations, with kernels timed by them."""
    iterations: tuple[list[list[float]], list[list[float]]] = [], []
    for context_rank in range(layout.context_queries.world_size):
        own, *others = rank_masks(layout, context_rank)
        early, late = split_by_keys(own, layout.pipeline.early_pairs)
        iterations[0].append(tile_iterations([own, *others], backward=False))
        iterations[1].append(tile_iterations([late, *others, early], backward=True))

    model, pairs = layout.model, (FORWARD_QUERIES * SHAPES[1].keys, BACKWARD_QUERIES * SHAPES[1].keys)
    forward, backward = (
        np.transpose(iterations[i]) * pairs[i] * model.pair_seconds[i] + model.rates.launch for i in (0, 1)
    )
    first = (backward[-1] + (SPLIT_LAUNCHES - 1) * model.rates.launch) * layout.outline.early
    durations = model.durations(layout.pipeline)._replace(forward=forward, backward=backward[:-1], early=first)
    return np.array([max(map(sum, side)) for side in iterations]), durations


def counted(layout: Layout) -> tuple[np.ndarray, float]:
    """Those iterations, and the timeline's seconds."""
    iterations, durations = counted_durations(layout)
    return iterations, sum(play(durations._replace(overlap=layout.model.rates.launch)))


def min_heap_rows(mask: Mask, world_size: int) -> float:
    """The mean rows received when chunks go, heaviest first, to the lightest rank that has room."""
    count = mask.shape[0] // CHUNK
    runs = np.arange(count)[:, None] * (CHUNK, CHUNK, 1) + (0, CHUNK, 0)
    chunks = Placement(runs, count)
    totals = traffic(mask, chunks, chunks, 1)[1]
    work = totals.local_pairs + totals.remote_pairs
    ranks = [(0.0, rank, count // world_size) for rank in range(world_size)]
    for chunk in np.argsort(-work, kind="stable"):
        load, rank, room = heapq.heappop(ranks)
        runs[chunk, 2] = rank
        if room > 1:
            heapq.heappush(ranks, (load + work[chunk], rank, room - 1))
    placement = Placement(runs, world_size)
    return float(traffic(mask, placement, placement, 1)[1].received.mean())


def table(title: str, cases: dict[str, tuple[Workload, int]]) -> None:
    print("\n|", " | ".join([title, *COLUMNS]), "|\n|---|" + "--:|" * len(COLUMNS))
    ratios = []
    for name, (workload, world_size) in cases.items():
        layout, seconds = min((plan(workload, world_size) for _ in range(REPEATS)), key=lambda timed: timed[1])
        mask, unsplit = layout.mask, layout.settings._replace(head_parallel=1)
        totals = lay_out(mask, world_size, unsplit).model.totals
        heaviest = (totals.local_pairs + totals.remote_pairs).max() * world_size / mask.area
        ratios.append(totals.received.mean() / min_heap_rows(mask, world_size))
        (iterations, slowest), (all_iterations, alone) = counted(layout), counted(lay_out(mask, 1, unsplit))
        forward, backward = iterations * layout.context_queries.world_size / all_iterations
        print(
            f"| {name} | {heaviest:.3f} | {ratios[-1]:.2f} | {layout.head_parallel} | {len(layout.pipeline.shares)} "
            f"| {forward:.2f}, {backward:.2f} | {alone / world_size / slowest:.2f} | {seconds * 1e3:.1f} |"
        )
    print(f"| geometric mean | | {np.exp(np.log(ratios).mean()):.3f} | | | | | |")


def redrawn(workload: Workload, tokens: int, seed: int) -> Workload:
    # `redraw` scales its tokens by this workload's over TOKENS.
    return workload.redraw(tokens * TOKENS // workload.tokens, seed)


def listed_cases() -> dict[str, tuple[Workload, int]]:
    """Each case's workload and world size."""
    cases = {}
    for name, entry in json.loads(Path(__file__).with_name("workloads.json").read_text())["planner"].items():
        world_size, _ = entry.pop("world_size"), entry.pop("min_heap_rows")
        cases[name] = Workload(**entry), world_size
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=2, help="other draws of the ten cases")
    draws, cases = parser.parse_args().draws, listed_cases()
    table("Case", cases)
    for seed in range(draws):
        table(f"Draw {seed}", {name: (redrawn(w, w.tokens, seed), size) for name, (w, size) in cases.items()})
    causal = replace(cases["causal/64"][0], lengths=[2**23], area=None)
    corpus = redrawn(cases["docs-corpus/64"][0], 2**23, 0)
    table("8M tokens", {"causal/1024": (causal, 1024), "docs-corpus/1024": (corpus, 1024)})


if __name__ == "__main__":
    main()
