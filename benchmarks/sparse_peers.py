"""The peers of attention to picked blocks and tokens, and their race with magi.

A peer gets its picks sorted and in its own layout, both outside the timing.
"""

import itertools
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from magi.bench import benchmark, race, runners, timing
from magi.bench.race import PASSES, Passes, Seconds

Peer = Callable[[Tensor], Passes]  # Prepares one table of picks, as `magi.attention` takes them.


def cudnn_blocks(data: Sequence[Tensor], block: int, picks: Tensor) -> Passes:
    """On q, k, v and dout. Like magi's, its backward inverts the lists in every call."""
    library, lists = import_module("cudnn.block_sparse_attention"), _by_head(picks, data[0])
    q, k, v, dout = (x.detach()[None] for x in data)
    options = {"sparse_block_size": block, "layout": "bshd"}
    attend = partial(library.block_sparse_attention_forward, q, k, v, lists, **options)
    first = attend()
    saved = first["o_tensor"], first["lse_tensor"]

    def backward() -> list[Tensor]:
        found = library.block_sparse_attention_backward(dout, q, k, v, *saved, lists, **options)
        return [found[name][0] for name in ("dq_tensor", "dk_tensor", "dv_tensor")]

    return {"forward": lambda: [attend()["o_tensor"][0]], "backward": backward}


def flash4_blocks(data: Sequence[Tensor], block: int, picks: Tensor) -> Passes:
    """On q, k, v and dout. It takes the inverted lists too, so its backward does not pay for them."""
    library, lists = import_module("flash_attn.cute"), _by_head(picks, data[0])
    table = lists.new_zeros(*lists.shape[:3], len(data[1]) // block).scatter_(3, lists.long(), 1)
    tables = partial(import_module("flash_attn.cute.block_sparsity").BlockSparseTensorsTorch, block_size=(block, block))
    options = {}
    for name, rows in ("block_sparse_tensors", table), ("block_sparse_tensors_bwd", table.mT.contiguous()):
        counts, columns = rows.sum(3).int(), rows.argsort(dim=3, descending=True, stable=True).int()
        options[name] = tables(torch.zeros_like(counts), columns, counts, columns)  # No block is partly visible.

    def attend(*qkv: Tensor) -> Tensor:
        out: Tensor = library.flash_attn_func(*(x.unsqueeze(0) for x in qkv), **options)[0]
        return out.squeeze(0)

    return race.passes(runners.Runner(attend, list(data), heads_first=False))


def cudnn_tokens(data: Sequence[Tensor], sink: Tensor | None, picks: Tensor) -> Passes:
    """On q, a shared latent and dout."""
    library, (q, k, dout) = import_module("cudnn.deepseek_sparse_attention"), (x.detach() for x in data)
    latent, lists = k[:, 0], picks[:, 0].contiguous()
    attend = partial(library.sparse_attention_forward_wrapper, q, latent, lists, attn_sink=sink)
    first = attend()
    if sink is None:  # Backward always takes sinks.
        sink = torch.full((q.shape[1],), -torch.inf, device=q.device)

    def backward() -> list[Tensor]:
        found = library.sparse_attention_backward_wrapper(q, latent, first["out"], dout, first["lse"], sink, lists)
        return [found["dq"], found["dkv"][:, None]]

    return {"forward": lambda: [attend()["out"]], "backward": backward}


def seconds(ours: Passes, peers: Mapping[str, Peer], tables: Sequence[Tensor], rounds: int) -> dict[str, Seconds]:
    """The times of magi and of each peer that agrees with it. A peer that fails prints its error, and is left out.

    Each of `ours` must take the tables in turn, from the first.
    """
    sides = {"magi": ours}
    expected = _results(ours) if peers else {}
    for name, prepare in peers.items():
        try:
            side = _in_turn([prepare(picks.sort().values) for picks in tables])
            runners.check(_results(side), expected)
            sides[name] = side
        except Exception as error:  # Whatever stops one peer, the others' figures still count.
            _report(name, error)
    while True:  # If a timed call fails, as when memory runs out, the race starts again without the last peer.
        calls = {(name, step): sides[name][step] for name in sides for step in PASSES}
        try:
            times = timing.median_seconds(calls, rounds)
            return {name: {step: times[name, step] for step in PASSES} for name in sides}
        except Exception as error:
            if len(sides) == 1:
                raise
            _report(f"the race with {sides.popitem()[0]}", error)


def _by_head(picks: Tensor, q: Tensor) -> Tensor:
    """As [1, heads, query blocks, picks]."""
    return picks.repeat_interleave(q.shape[1] // picks.shape[1], dim=1).transpose(0, 1).contiguous()[None]


def _in_turn(prepared: Sequence[Passes]) -> Passes:
    turns = {step: itertools.cycle([passes[step] for passes in prepared]) for step in PASSES}
    return {step: partial(lambda calls: next(calls)(), turns[step]) for step in PASSES}


def _results(passes: Passes) -> dict[str, Tensor]:
    tensors = [x.detach() for step in PASSES for x in passes[step]()]
    return dict(zip(("out", "dq", "dk", "dv"), tensors, strict=False))  # A shared latent has no dv.


def _report(name: str, error: Exception) -> None:
    traceback.print_exc()
    print(f"{name} failed: {benchmark.summary(error)}", flush=True)
