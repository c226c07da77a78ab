"""Efficiency across ranks, forward plus backward, beside ring attention, Ulysses and all-gather on the same kernel.

Efficiency is the whole mask's time on one GPU, over the ranks times the slowest rank's time. On one GPU it is
projected: simulated_rank.py runs the few ranks predicted slowest. Under torchrun it is measured, on the cases of that
world size. Each case also has magi's time beside the cost model's.
"""

import argparse
import os
import sys
from datetime import timedelta
from statistics import geometric_mean

import torch
import torch.distributed as dist

import planner
import report
import simulated_rank
from magi.bench import race, timing
from magi.bench.baselines import BASELINES, Method, methods
from magi.bench.job import Job
from magi.planner.settings import Settings, checked_settings
from workloads import Workload

# A simulated time and the predicted one are to agree to this share.
AGREEMENT = 0.05


def slowest_simulated(problem: race.Problem, name: str, method: Method) -> race.Passes:
    # The baselines' ranks are all alike. Simulating only one of them can only flatter them.
    ranks = simulated_rank.likely_slowest(method) if name == "magi" else simulated_rank.heaviest(method)
    sides = [race.passes(runner) for runner in simulated_rank.runners(problem, method, ranks)]
    return {
        step: timing.slowest([simulated_rank.as_graph(side[step], problem.device) for side in sides])
        for step in race.PASSES
    }


def simulated_seconds(
    problem: race.Problem, listed: dict[str, Method], rounds: int
) -> dict[str, dict[str, race.Seconds]]:
    """For each method, the times of the race that it is judged by.

    magi first races the one GPU alone. A baseline that mostly waits for its links lets the GPU's clock rise for the
    next round, and the cost model's rates are those of a long load.
    """
    stand_ins = race.stand_ins(listed)
    own = {name: method for name, method in listed.items() if stand_ins[name] == "magi"}
    running = {"magi": slowest_simulated(problem, "magi", listed["magi"])}
    times = dict.fromkeys(own, race.seconds(problem, own, running, rounds))
    if others := [name for name in listed if name not in own]:
        running |= {name: slowest_simulated(problem, name, listed[name]) for name in others}
        times |= dict.fromkeys(others, race.seconds(problem, listed, running, rounds))
    return times


def measure(
    job: Job, workload: Workload, world_size: int, settings: Settings, args: argparse.Namespace
) -> dict[str, float]:
    """Each method's efficiency; then magi's time, its predicted time, and their ratio."""
    problem = simulated_rank.problem(workload.mask(), job.device)
    every = methods(problem.mask, workload.lengths, world_size, settings)
    listed = {name: method for name, method in every.items() if name == "magi" or name in args.baselines}
    if job.group:
        running = race.on_ranks(problem, listed, race.connect(listed, job.group), job.rank)
        times = dict.fromkeys(listed, race.seconds(problem, listed, running, args.rounds))
    else:
        times = simulated_seconds(problem, listed, args.rounds)
    prediction = listed["magi"].layout.prediction(timeline=False)
    taken, predicted = sum(times["magi"]["magi"].values()), prediction.forward_seconds + prediction.backward_seconds
    row = {name: race.efficiency(times[name], name, world_size) for name in listed}
    return row | {"magi, ms": taken * 1e3, "predicted, ms": predicted * 1e3, "ratio": taken / predicted}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    simulated_rank.add_options(parser)
    node_size = int(os.environ.get("LOCAL_WORLD_SIZE", planner.NODE_SIZE))
    parser.add_argument("--node-size", type=int, default=node_size, help="(8, or torchrun's)")
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=list(BASELINES), help="(all; or none)")
    args, cases = simulated_rank.checked_options(parser), planner.listed_cases()
    job = Job(timedelta(minutes=10))
    if job.size > 1:
        args.cases = [name for name in args.cases if cases[name][1] == job.size]
        if not args.cases:
            parser.error(f"there are {job.size} ranks, but the cases are for 8 and for 64")
        job.connect()

    def say(text: str) -> None:
        if job.rank == 0:
            print(text, flush=True)

    kind = "measured" if job.group else "projected"
    say(f"{torch.cuda.get_device_name()}, heads {planner.HEADS}, {args.node_size} GPUs a node, {args.cluster}")
    table: dict[str, dict[str, float]] = {}
    for name in args.cases:
        workload, world_size = cases[name]
        links = {"node_size": args.node_size, "transport": args.transport, "cluster": args.cluster}
        settings = checked_settings(world_size, heads=planner.HEADS, head_dim=planner.HEAD_DIM, **links)
        row = table[name] = measure(job, workload, world_size, settings, args)
        if len(table) == 1:
            say(report.line(kind, row))
        say(report.line(name, (f"{value:.3f}" for value in row.values())))
    for world_size in sorted({cases[name][1] for name in table}):
        rows = [row for name, row in table.items() if cases[name][1] == world_size]
        means = (geometric_mean(row[method] for row in rows) for method in rows[0] if method in ("magi", *BASELINES))
        say(report.line(f"mean, {world_size} ranks", (f"{mean:.3f}" for mean in means)))
    if job.group:
        dist.destroy_process_group()
    elif apart := [name for name, row in table.items() if abs(row["ratio"] - 1) > AGREEMENT]:
        sys.exit(f"the simulated and the predicted time differ by more than {AGREEMENT:.0%} in {', '.join(apart)}")


if __name__ == "__main__":
    main()
