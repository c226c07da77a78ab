"""The races on picked keys, against stand-ins that read their arguments as each peer's library documents them."""

import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import kernel_speed
import magi
import picked_tokens
import sparse
import sparse_peers
from magi.bench import timing
from tests import oracle
from tests.cli import stand_ins


def attend(inputs, lists, block, dout=None, **options):
    """The output, or with `dout` the gradients. The lists are [heads or 1, query blocks, picks]."""
    assert lists.dtype == torch.int32 and lists.is_contiguous() and (lists.diff() > 0).all()
    inputs = [x.float().requires_grad_() for x in inputs]
    q, k, v = inputs[0], inputs[1], inputs[-1]
    visible = oracle.picked(np.ones((len(q), len(k)), bool), q.shape[1], lists.transpose(0, 1), block)
    out = oracle.attention(q, k, v, visible, **options)[0]
    return out.detach() if dout is None else torch.autograd.grad(out, inputs, dout.float())


def blocks_forward(q, k, v, lists, *, sparse_block_size, layout):
    assert layout == "bshd" and lists.shape[:2] == (1, q.shape[2])
    return {"o_tensor": attend((q[0], k[0], v[0]), lists[0], sparse_block_size)[None], "lse_tensor": None}


def blocks_backward(dout, q, k, v, out, lse, lists, *, sparse_block_size, layout):
    found = attend((q[0], k[0], v[0]), lists[0], sparse_block_size, dout[0])
    return {f"d{name}_tensor": x[None] for name, x in zip("qkv", found, strict=True)}


def tokens_forward(q, latent, lists, *, attn_sink):
    return {"out": attend((q, latent[:, None]), lists[None], 1, sink=attn_sink, v_dim=8), "lse": None}


def tokens_backward(q, latent, out, dout, lse, sink, lists):
    dq, dkv = attend((q, latent[:, None]), lists[None], 1, dout, sink=sink, v_dim=8)
    return {"dq": dq, "dkv": dkv[:, 0]}


@pytest.fixture(autouse=True)
def races(monkeypatch):
    """Installs the stand-ins, and lists who took part in each timing."""
    stand_ins.install(monkeypatch)
    modules = {
        "cudnn.block_sparse_attention": SimpleNamespace(
            block_sparse_attention_forward=blocks_forward, block_sparse_attention_backward=blocks_backward
        ),
        "cudnn.deepseek_sparse_attention": SimpleNamespace(
            sparse_attention_forward_wrapper=tokens_forward, sparse_attention_backward_wrapper=tokens_backward
        ),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    timed = []

    def seconds(calls, rounds):
        timed.append(list(dict.fromkeys(key[0] for key in calls if isinstance(key, tuple))))
        return {key: 1e-12 for key, call in calls.items() if len(call())}

    monkeypatch.setattr(timing, "median_seconds", seconds)
    return timed


def test_the_peers_of_blocks_take_turns_with_magi(races, monkeypatch, capsys):
    attention = magi.attention
    monkeypatch.setattr(magi, "attention", lambda *args, backend, **options: attention(*args, **options))
    monkeypatch.setattr(kernel_speed, "inputs", partial(kernel_speed.inputs, device="cpu"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "none")
    monkeypatch.setattr(sparse, "DRAWS", 2)
    command = "sparse.py --backend triton --tokens 512 --heads 2 1 --share 2 --by-key-head --peers cudnn flash4"
    monkeypatch.setattr(sys, "argv", command.split())
    sparse.main()
    assert [names for names in races if names] == [["magi", "cudnn", "flash4"], ["magi", "cudnn"]]
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-5:]]
    assert [row[0] for row in rows] == ["blocks-128", "cudnn", "flash4", "blocks-64", "cudnn"]
    assert all(row[1:3] == rows[0][1:3] for row in rows)


@pytest.mark.parametrize("sinks", [False, True])
def test_the_peer_of_tokens_gets_sorted_picks(sinks, races, monkeypatch, capsys):
    torch.manual_seed(0)
    latent = picked_tokens.Case(20, 30, 5, heads=(2, 1), dims=(16, 8), sinks=sinks)
    monkeypatch.setattr(picked_tokens, "CASES", {"latent": latent, "blocks": latent._replace(block=2)})
    picked_tokens.main(["--device", "cpu", "--orders", "shuffled", "--peers", "cudnn"])
    assert races == [["magi", "cudnn"], ["magi"]]
    ours, theirs, _ = (line.split() for line in capsys.readouterr().out.splitlines()[-3:])
    assert theirs == ["cudnn", *ours[1:]]


def test_a_peer_that_fails_or_differs_says_so_and_the_others_count(capsys):
    def passes(gradient, picks=None):
        return {"forward": lambda: [torch.ones(1)], "backward": lambda: [torch.full((1,), gradient)]}

    def missing(picks):
        raise ImportError("no such library")

    def tiring(picks):
        return passes(1.0) | {"forward": [[torch.ones(1)]].pop}  # Good for one call.

    peers = {"missing": missing, "wrong": partial(passes, 1.1), "right": partial(passes, 1.0), "tiring": tiring}
    assert list(sparse_peers.seconds(passes(1.0), peers, [torch.zeros(1)], 1)) == ["magi", "right"]
    assert capsys.readouterr().out.splitlines() == [
        "missing failed: ImportError: no such library",
        "wrong failed: ValueError: dq differs by 0.1 of its norm, more than 0.02",
        "the race with tiring failed: IndexError: pop from empty list",
    ]
