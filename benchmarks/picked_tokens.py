"""Times attention to the keys that each token picks, with new picks in every call and all preparation included."""

import argparse
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kernel_speed
import magi
import report
import sparse_peers
from magi.bench import timing

DRAWS = 2  # The calls take turns with this many tables. magi keeps nothing of one.
ORDERS = "sorted", "shuffled", "shared"
# For "shared": how much of its own noise a token adds to the scores of its 64 neighbours.
NEIGHBOURS, NOISE = 64, 0.02
ROWS_AT_A_TIME = 1024
PEERS = {"cudnn": sparse_peers.cudnn_tokens}


class Case(NamedTuple):
    queries: int
    keys: int
    picks: int
    block: int = 1
    heads: tuple[int, int] = 64, 1
    dims: tuple[int, int] = 576, 512
    causal: bool = False
    sinks: bool = False


CASES = {
    "tokens-8k": Case(2**13, 2**13, 2048),
    "tokens-32k": Case(2**13, 2**15, 2048),
    "tokens-128k": Case(2**13, 2**17, 2048),
    "tokens-v4": Case(2**13, 2**15, 640, dims=(512, 512), sinks=True),
    "blocks-by-token": Case(2**16, 2**16, 16, 128, (64, 4), (128, 128), causal=True),
    "blocks-of-64-by-token": Case(2**16, 2**16, 16, 64, (64, 4), (128, 128), causal=True),
}


def draw(case: Case, order: str, device: str) -> tuple[Tensor, int]:
    """Distinct picks among the blocks that each token sees, by key head; and the pairs that they show to all heads."""
    starts, parts, pairs = torch.arange(0, case.keys, case.block, device=device), [], 0
    for rows in torch.arange(case.queries, device=device).split(ROWS_AT_A_TIME):
        scores = torch.rand(len(rows), case.heads[1], len(starts), device=device)
        if order == "shared":
            scores = scores.roll(1, 0)[::NEIGHBOURS].repeat_interleave(NEIGHBOURS, 0)[: len(rows)] + NOISE * scores
        stops = rows + 1 if case.causal else torch.full_like(rows, case.keys)
        seen = (stops[:, None, None] - starts).clamp(0, case.block).expand_as(scores)
        picks = scores.masked_fill(seen == 0, -1).topk(case.picks).indices  # In the order of the random scores.
        pairs += int(seen.gather(2, picks).sum())
        parts.append((picks if order == "shuffled" else picks.sort().values).int())
    return torch.cat(parts), pairs * case.heads[0] // case.heads[1]


def rates(case: Case, order: str, args: argparse.Namespace) -> dict[str, str]:
    """For magi and each peer, TFLOP/s of the picked pairs in both passes. With one key head, k is a shared latent."""
    (heads, k_heads), (dim, v_dim) = case.heads, case.dims
    sizes = (
        (case.queries, heads, dim),
        (case.keys, k_heads, dim),
        (case.keys, k_heads, v_dim),
        (case.queries, heads, v_dim),
    )
    q, k, v, dout = (torch.randn(size, dtype=torch.bfloat16, device=args.device) for size in sizes)
    inputs = [x.requires_grad_() for x in ((q, k) if k_heads == 1 else (q, k, v))]
    sink = torch.randn(heads, device=args.device) if case.sinks else None
    mask = (magi.Mask.causal if case.causal else magi.Mask.full)(case.queries, case.keys)
    drawn, counts = zip(*(draw(case, order, args.device) for _ in range(DRAWS)), strict=True)
    tables = itertools.cycle(drawn)

    def forward() -> list[Tensor]:
        values, columns = (None, v_dim) if k_heads == 1 else (v, None)
        picks: dict[str, Any] = {"indices": next(tables), "block": (1, case.block)}
        return [magi.attention(q, k, values, mask, v_dim=columns, sink=sink, backend=args.backend, **picks)]

    results = itertools.cycle([forward() for _ in range(DRAWS)])
    calls: dict[str, timing.Call] = {
        "forward": forward,
        "backward": lambda: timing.backward(next(results), inputs, (dout,)),
    }
    peers = {name: partial(PEERS[name], (q, k, dout), sink) for name in args.peers if k_heads == case.block == 1}
    columns, per_column = {"forward": dim + v_dim, "backward": 3 * dim + 2 * v_dim}, 2 * sum(counts) / DRAWS / 1e12
    return {
        name: " / ".join(f"{per_column * columns[step] / time:.0f}" for step, time in times.items())
        for name, times in sparse_peers.seconds(calls, peers, drawn, args.rounds).items()
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=list(CASES), help="(all)")
    add("--orders", nargs="+", choices=ORDERS, default=ORDERS, help="shared: neighbours mostly pick alike (all)")
    add("--peers", nargs="+", choices=PEERS, default=[], help="race on the cases named tokens, always sorted (none)")
    add("--rounds", type=kernel_speed.positive, default=5, help="rounds of about 80 ms for each figure (5)")
    add("--backend", default="auto", help="hopper serves only the cases named tokens (auto)")
    add("--device", default="cuda", help="(cuda)")
    args = parser.parse_args(argv)

    name = torch.cuda.get_device_name(args.device) if args.device.startswith("cuda") else args.device
    print(f"{name}, {args.backend}. TFLOP/s of picked pairs, forward / backward.\n\n{report.line('case', args.orders)}")
    for case in args.cases:
        columns = [rates(CASES[case], order, args) for order in args.orders]
        for side in dict.fromkeys(itertools.chain(*columns)):
            cells = (column.get(side, "-") for column in columns)
            print(report.line(case if side == "magi" else f"  {side}", cells), flush=True)


if __name__ == "__main__":
    main()
