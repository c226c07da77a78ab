"""Times Qwen3.5-35B's gated delta net layer on each rank of a large job, beside that layer on as many tokens alone.

One GPU plays the ranks one after another, forward and backward, projections included. All kernels are real. Transfers
are projected: each adds the time of its bytes at `magi.Cluster`'s rates and of a launch, with no overlap.
"""

import argparse
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import Qwen3_5MoeTextConfig
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeGatedDeltaNet

import magi
from magi.bench import timing
from magi.comm import all_to_all
from magi_extensions.transformers import _hybrid

NODE_SIZE = 8


class Links:
    """Takes the place of the all-to-all, and adds up how long that would take."""

    def __init__(self, device: str) -> None:
        self.seconds, self.bytes, self._cluster = 0.0, 0, magi.Cluster()
        # Small numbers, so that products of many states stay finite.
        self._noise = 0.05 * torch.randn(2**25, device=device)

    def start(self, group: dist.ProcessGroup, source: Tensor, target: Tensor, *counts: list[int]) -> Any:
        cluster, rank, row = self._cluster, dist.get_rank(), source[:1].nbytes or target[:1].nbytes
        near = [other // NODE_SIZE == rank // NODE_SIZE for other in range(dist.get_world_size())]
        times = []
        for side in counts:
            within = sum(count for count, is_near in zip(side, near, strict=True) if is_near)
            times += [(within - side[rank]) / cluster.node_gbps, (sum(side) - within) / cluster.network_gbps]
        self.seconds += max(times) * row * 1e-9 + cluster.launch_us * 1e-6
        self.bytes += (sum(counts[0]) - counts[0][rank]) * row
        target.view(-1).copy_(self._noise[: target.numel()])
        return SimpleNamespace(wait=lambda: None)


@contextmanager
def as_rank(rank: int, ranks: int, links: Links) -> Iterator[dist.ProcessGroup | None]:
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:
        with patch.object(all_to_all, "start", links.start):
            yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def step(layer: nn.Module, x: Tensor, **keywords: Any) -> tuple[Tensor, ...]:
    return torch.autograd.grad(layer(x, **keywords), [x, *layer.parameters()], x.detach())


def compare(config: Any, tokens: int, ranks: int, played: list[int], rounds: int, device: str = "cuda") -> None:
    """Prints a row for each rank played, and the largest ratio."""
    layer = Qwen3_5MoeGatedDeltaNet(config, 0).to(device, torch.bfloat16)
    _hybrid.intercept(layer)
    x = torch.randn(1, tokens, config.hidden_size, dtype=torch.bfloat16, device=device, requires_grad=True)
    heads, ratios = (config.num_attention_heads, config.num_key_value_heads), []
    print("rank  runs  alone, ms  under the plan, ms  MB sent  transfers, ms (projected)  ratio")
    for rank in played:
        with as_rank(rank, ranks, links := Links(device)) as group:
            mask = magi.Mask.causal(tokens * ranks)
            plan = magi.plan(mask, group, heads=heads, head_dim=config.head_dim, node_size=min(NODE_SIZE, ranks))
            planned = partial(step, layer, x, **{_hybrid.KEYWORD: _hybrid.RunMixer(plan)})
            planned()
            transfers, sent = links.seconds, links.bytes
            seconds = timing.median_seconds({"alone": partial(step, layer, x), "planned": planned}, rounds)
        ratios.append((seconds["planned"] + transfers) / seconds["alone"])
        print(
            f"{rank:4}  {len(plan.runs.linked):4}  {seconds['alone'] * 1e3:9.2f}  {seconds['planned'] * 1e3:18.2f}  "
            f"{sent / 1e6:7.1f}  {transfers * 1e3:25.2f}  {ratios[-1]:5.2f}"
        )
    print(f"The slowest of these ranks takes {max(ratios):.2f} times as long as the layer alone.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=8192, help="of the one document, on each rank (8192)")
    parser.add_argument("--ranks", type=int, default=8, help="in the job; at most 8 are played, evenly spaced (8)")
    parser.add_argument("--rounds", type=int, default=5, help="rounds of about 80 ms for each figure (5)")
    args = parser.parse_args()
    if min(args.tokens, args.ranks, args.rounds) < 1:
        parser.error("--tokens, --ranks and --rounds must be at least 1")
    if not torch.cuda.is_available() or importlib.util.find_spec("fla") is None:
        parser.error("this benchmark needs a GPU and flash-linear-attention: pip install 'fla-core>=0.6.1'")
    convolution = "causal_conv1d" if importlib.util.find_spec("causal_conv1d") else "torch's convolution"
    print(f"{torch.cuda.get_device_name()}, with {convolution}")
    played = list(range(0, args.ranks, -(-args.ranks // 8)))
    compare(Qwen3_5MoeTextConfig(), args.tokens, args.ranks, played, args.rounds)  # Its defaults are the 35B model's.


if __name__ == "__main__":
    main()
