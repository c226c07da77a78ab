"""Times attention to picked blocks, by head and with new picks in every call. The time includes building the tables."""

import argparse
import itertools
from functools import partial

import torch
from torch import Tensor

import kernel_speed
import magi
import report
import sparse_peers
from magi.bench import timing
from magi.kernels import picks
from magi.kernels.hopper import tuning
from magi.kernels.interface import Options
from magi.kernels.schedule.picked import narrowed
from magi.kernels.schedule.stages import HostStages
from magi.kernels.schedule.tables import Tiling

CASES = {"blocks-128": 128, "blocks-64": 64}
DRAWS = 8  # The calls take turns with this many tables. magi keeps nothing of one.
SIDES = "by query", "by key"
# Each peer, and the blocks that it is run on.
PEERS = {"cudnn": (sparse_peers.cudnn_blocks, (64, 128)), "flash4": (sparse_peers.flash4_blocks, (128,))}


def draw(q: Tensor, block: int, args: argparse.Namespace) -> list[Tensor]:
    """Each query block and group of heads picks one in `share` of the key blocks: uniformly, distinct and sorted."""
    blocks = len(q) // block
    scores = torch.rand(DRAWS, blocks, args.heads[args.by_key_head], blocks, device=q.device)
    return list(scores.topk(blocks // args.share).indices.sort().values.int())


def rates(data: list[Tensor], block: int, args: argparse.Namespace) -> dict[str, dict[str, float]]:
    """TFLOP/s of magi and each peer, by pass. Backward counts 2.5 times forward's operations."""
    (q, k, v), dout = (x.detach().requires_grad_() for x in data[:3]), data[3]
    mask, drawn = magi.Mask.full(len(q), len(k)), draw(q, block, args)
    tables = itertools.cycle(drawn)

    def forward(quantize: str | None = None) -> list[Tensor]:
        with torch.set_grad_enabled(quantize is None):
            return [
                magi.attention(
                    q, k, v, mask, indices=next(tables), block=block, quantize=quantize, backend=args.backend
                )
            ]

    results = itertools.cycle([forward() for _ in range(DRAWS)])
    calls: dict[str, timing.Call] = {
        "forward": forward,
        "backward": lambda: timing.backward(next(results), (q, k, v), (dout,)),
    }
    peers = {name: partial(PEERS[name][0], data, block) for name in args.peers if block in PEERS[name][1]}
    seconds = sparse_peers.seconds(calls, peers, drawn, args.rounds)
    if args.backend == "hopper":  # In rounds of its own, as it runs at another clock.
        seconds["magi"] |= timing.median_seconds({"int8": partial(forward, "int8")}, args.rounds)
    operations = 4 * q.numel() * (len(k) // args.share) / 1e12
    return {
        name: {step: operations * (2.5 if step == "backward" else 1) / time for step, time in times.items()}
        for name, times in seconds.items()
    }


def building(q: Tensor, block: int, args: argparse.Namespace) -> dict[str, float]:
    """Microseconds for a call's copy, check and schedule alone: the host's time or the GPU's, whichever is longer."""
    stages, tables = HostStages([magi.Mask.full(len(q), len(q))]), itertools.cycle(draw(q, block, args))

    def build(tiling: Tiling) -> tuple[Tensor, ...]:
        options = Options(1.0, indices=picks.copy(next(tables)), block=[block, block])
        picks.check_values(options, (len(q), len(q)))
        return narrowed(stages, options).schedules(tiling, q.device)[0].tables

    tilings = Tiling(block, block), Tiling(tuning.BACKWARD_QUERIES, block, by_key=True)
    calls: dict[str, timing.Call] = {name: partial(build, tiling) for name, tiling in zip(SIDES, tilings, strict=True)}
    for call in calls.values():
        call()
    return {name: seconds * 1e6 for name, seconds in timing.median_seconds(calls, args.rounds).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, positive = parser.add_argument, kernel_speed.positive
    add("--cases", nargs="+", choices=CASES, default=list(CASES), help="(all)")
    add("--backend", choices=kernel_speed.BACKENDS, default="hopper", help="(hopper)")
    add("--tokens", type=positive, default=2**15, help="(%(default)s)")
    add("--heads", nargs=2, type=positive, default=[16, 16], metavar=("Q", "K"), help="query and key heads (16 16)")
    add("--share", type=positive, default=8, help="a list has one in this many blocks (8)")
    add("--by-key-head", action="store_true", help="the heads of a key head share a list")
    add("--peers", nargs="+", choices=PEERS, default=[], help="race these too; flash4 on blocks of 128 (none)")
    add("--rounds", type=positive, default=9, help="rounds of about 80 ms for each figure (9)")
    parser.set_defaults(dims=(128, 128), dtype="bfloat16")
    args = parser.parse_args()
    if args.tokens % (128 * args.share):
        parser.error(f"--tokens is {args.tokens}, but must be a multiple of 128 times --share, {128 * args.share}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU, and torch sees none")

    print(f"{torch.cuda.get_device_name()}, {args.backend}. TFLOP/s of picked pairs, then the tables' microseconds.\n")
    data, columns = kernel_speed.inputs(args.tokens, args), ["forward", "backward", "int8", *SIDES]
    print(report.line("case", columns))
    for case in args.cases:
        rows = rates(data, CASES[case], args)
        rows["magi"] |= building(data[0], CASES[case], args)
        for name, figures in rows.items():
            cells = (f"{figures[column]:.0f}" if column in figures else "-" for column in columns)
            print(report.line(case if name == "magi" else f"  {name}", cells), flush=True)


if __name__ == "__main__":
    main()
