"""`Varlen`: its builders, attention with it, and that new lengths cost no wait, compilation or capture."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import magi
from magi import Mask, Varlen
from magi.kernels.hopper import splits
from magi.kernels.interface import Options
from magi.kernels.schedule import tables
from magi.kernels.schedule.tables import Tiling
from magi.kernels.schedule.varlen import VarlenStages
from magi_extensions.flash_attn import flash_attn_varlen_func
from tests import features, oracle
from tests.emulator import Gpu
from tests.kernels import schedules
from tests.targets import ALONE, assert_same, each
from tests.test_independence import check_others

gpu = pytest.mark.gpu
on_kernels = each(ALONE, lambda x: x.backend != "torch")


@pytest.fixture(params=["torch", "emulated", pytest.param("hopper", marks=gpu)])
def builder(request, monkeypatch):
    """The device, and whether the CUDA builder runs."""
    if request.param == "emulated":
        monkeypatch.setattr("magi.core.core", lambda: Gpu().library("core"))
    return "cuda" if request.param == "hopper" else "cpu", request.param != "torch"


def random_lengths(seed, longest=300):
    """The arguments of a `Varlen` as lists, and the equal `Mask`."""
    rng = np.random.default_rng(seed)
    count, most = int(rng.choice([0, 1, 3, 8, 25], p=[0.03, 0.17, 0.3, 0.3, 0.2])), [1, 2, 40, 66, longest]
    cu_q, cu_k = (np.append(0, rng.integers(0, rng.choice(most, count) + 1).cumsum()) for _ in range(2))
    cu_k = cu_q if seed % 2 else cu_k
    windows = None, None, int(rng.integers(1, 200)), (int(rng.integers(150)), None), (None, int(rng.integers(150)))
    band = {"causal": bool(rng.integers(2)), "window": windows[rng.integers(5)]}
    shape = tuple(int(cu[-1] + rng.choice([0, 5, 200])) for cu in (cu_q, cu_k))
    return (cu_q, None if seed % 2 else cu_k), band, Mask.from_cu_seqlens(cu_q, cu_k, shape=shape, **band)


def varlen(edges, device, dtype=torch.int32, **band):
    return Varlen(*(x if x is None else torch.tensor(x, dtype=dtype, device=device) for x in edges), **band)


def check_schedule(schedule, dense, cu_q, cu_k):
    counts, touched = schedules.visits(schedule)
    np.testing.assert_array_equal(counts, dense)
    descriptors, runs = schedules.descriptors_of(schedule), schedules.runs_of(schedule)
    assert sorted(descriptors[:, tables.TILE]) == list(range(len(descriptors)))
    assert descriptors[:, tables.ROWS].sum() == dense.shape[schedule.tiling.by_key]

    # A row that meets another sequence, or an unused row, in a tile must be listed with its own pairs.
    owners = [
        np.where(dense.any(axis=1 - side), np.searchsorted(cu, np.arange(dense.shape[side]), "right"), -1 - side)
        for side, cu in enumerate((cu_q, cu_q if cu_k is None else cu_k))
    ]
    mixed = touched & (owners[0][:, None] != owners[1])
    for listed, pairs, own in zip(schedules.shared_rows(schedule), (dense, dense.T), (mixed, mixed.T), strict=True):
        assert set(np.flatnonzero(own.any(axis=1))) <= listed.keys()
        assert listed == {row: np.flatnonzero(pairs[row]).tolist() for row in listed}

    last = {}
    for descriptor in descriptors if schedule.tiling.by_key else ():
        for tile, after, _ in schedules.steps_of(descriptor, runs):
            assert after == last.get(tile, -1)
            last[tile] = descriptor[tables.TILE]


TILINGS = Tiling(32, 128), Tiling(64, 128, True), Tiling(128, 64, False, False), Tiling(32, 64, True, False)


@pytest.mark.parametrize("seed", range(100))
def test_a_builder_visits_every_visible_pair_once_and_in_order(seed, builder):
    device, native = builder
    edges, band, mask = random_lengths(seed)
    own = varlen(edges, device, **band)
    for tiling in TILINGS:
        schedule = VarlenStages(own._operands(Options(1.0))[0], *mask.shape, *own._window).build(tiling, native=native)
        check_schedule(schedule, mask.to_dense(), *edges)


@pytest.mark.parametrize(
    "lengths", [[65, 1] * 12, [1] * 700, [0] * 300 + [70, 3] + [0] * 300 + [65], [65] * 9, [17] * 40, [129, 15] * 5]
)
def test_the_lengths_that_need_most_room_fit(lengths, builder):
    device, native = builder
    cu, mask = np.cumsum([0, *lengths]), Mask.documents(lengths, causal=False, window=(20, 3))
    own = varlen([cu], device, causal=False, window=(20, 3))
    for tiling in TILINGS:
        schedule = VarlenStages(own._operands(Options(1.0))[0], *mask.shape, *own._window).build(tiling, native=native)
        check_schedule(schedule, mask.to_dense(), cu, None)


def test_sequences_stay_together_and_the_longest_go_first(builder):
    device, native = builder
    own = varlen([[0, 256, 768, 896]], device)
    schedule = VarlenStages(own._operands(Options(1.0))[0], 996, 996, *own._window).build(
        Tiling(128, 128), native=native
    )
    assert schedules.descriptors_of(schedule)[:, tables.TILE].tolist() == [5, 4, 3, 2, 1, 0, 6, 7]


def test_even_splits_share_out_each_descriptor_s_steps():
    own = varlen([[0, 3, 4, 9], [0, 5000, 5001, 5700]], "cpu")
    whole = VarlenStages(own._operands(Options(1.0))[0], 9, 5700, *own._window).build(Tiling(32, 128), native=False)
    split, combine_list = splits.split_kv_evenly(whole, 7)
    parts, runs = schedules.descriptors_of(split._replace(counts=split.counts * 99)), schedules.runs_of(whole)
    assert split.counts[0] == 7 * whole.counts[0] and parts[:, tables.TILE].tolist() == list(range(len(parts)))
    for descriptor, (*rows, first, stop) in zip(schedules.descriptors_of(whole), combine_list.tolist(), strict=False):
        assert rows == descriptor[:2].tolist()
        steps = [step for part in parts[first:stop] for step in schedules.steps_of(part, runs)]
        assert steps == schedules.steps_of(descriptor, runs)


@each(ALONE)
@pytest.mark.parametrize("seed", range(24))
def test_attention_is_that_of_the_mask_whatever_unused_rows_hold(target, seed):
    edges, band, mask = random_lengths(seed, 700 if target.device == "cuda" else 200)
    dense, tensors = mask.to_dense(), target.draw(mask.shape, [(4, 2), (8, 1), (3, 3)][seed % 3])
    blind, unseen = (torch.tensor(~dense.any(axis=axis), device=target.device).nonzero()[:, 0] for axis in (1, 0))
    dirty = [
        x.index_fill(0, rows, torch.nan) for x, rows in zip(tensors, (blind, unseen, unseen, blind, blind), strict=True)
    ]
    over = varlen(edges, target.device, [torch.int32, torch.int64][seed // 2 % 2], **band)
    oracle.check(target.run(over, *dirty, deterministic=seed % 4 == 0), *tensors[:3], dense, *tensors[3:])


@pytest.mark.parametrize("backend", ["torch", pytest.param("hopper", marks=gpu)])
@pytest.mark.parametrize("dim", [64, 192, 256])
def test_every_option(backend, dim):
    device, names = ("cpu", features.FEATURES) if backend == "torch" else ("cuda", features.FEATURES[:4])
    cu, mask = [0, 150, 153, 190, 190, 330], Mask.documents([150, 3, 37, 140], window=70).pad(6)
    tensors, options = features.draw(names, mask.shape, dims=(dim, 64), dtype=torch.bfloat16)
    tensors = [x.to(device) for x in tensors]
    results = features.run(varlen([cu], device, window=70), tensors, options, backend)
    features.check(results, tensors, mask.to_dense(), options, device)


@each(ALONE)
@pytest.mark.parametrize(
    "edges",
    [
        ([0, 1, 4, 4, 5], [0, 9000, 9003, 9100, 14101]),
        # Some descriptors have several steps, but fewer than there are splits.
        ([0, 1, 2, 3], [0, 7892, 8192, 9000]),
        ([0, 2048], [0, 2048]),
        ([0, 700, 2048], [0, 700, 2048]),
    ],
)
def test_split_keys(target, edges):
    mask = Mask.from_cu_seqlens(*edges)
    tensors = target.draw(mask.shape, (8, 2))
    oracle.check(target.run(varlen(edges, target.device), *tensors), *tensors[:3], mask.to_dense(), *tensors[3:])


@on_kernels
def test_deterministic_runs_have_the_same_bits(target):
    over, tensors = varlen([[0, 1, 1, 778, 800, 830, 4926]], "cuda"), target.draw((4926, 4926), (16, 2))
    features.repeat(20, lambda: target.run(over, *tensors, deterministic=True))


@each(ALONE)
@pytest.mark.parametrize("which", range(4))
def test_a_nan_stays_in_its_sequence(target, which):
    over, tensors = varlen([[0, 200, 230, 237, 280, 500]], target.device), target.draw((500, 500))
    clean = target.run(over, *tensors)
    tensors[which][229] = torch.nan
    dirty = target.run(over, *tensors)
    check_others(dirty, clean, slice(200, 230), slice(200, 230), 2 * torch.finfo(target.dtype).eps)
    assert dirty["dq"][229].isnan().all()


@pytest.mark.parametrize("quantize", ["int8", "fp8"])
@pytest.mark.parametrize("seed", range(8))
def test_in_8_bits_it_is_as_the_mask(device, quantize, seed):
    edges, band, mask = random_lengths(seed, 5000 if device == "cuda" else 400)
    q, k, v, *_ = (x.to(device) for x in features.draw([], mask.shape, dims=(64, 64), dtype=torch.bfloat16)[0])
    found, wanted = (magi.attention(q, k + 3, v, x, quantize=quantize) for x in (varlen(edges, device, **band), mask))
    assert ((found - wanted).float().norm(dim=-1) <= 0.15 * wanted.float().norm(dim=-1)).all()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_backward_uses_the_lengths_that_forward_saw(device, dtype, compiled):
    cu = torch.tensor([0, 20, 50], dtype=dtype, device=device)
    q = torch.randn(50, 2, 16, device=device, requires_grad=True)
    (wanted,) = torch.autograd.grad(magi.attention(q, q, q, Mask.documents([20, 30])).square().sum(), q)
    out = torch.compile(lambda q, cu: magi.attention(q, q, q, Varlen(cu)), fullgraph=True, disable=not compiled)(q, cu)
    cu.data[1] = 5
    torch.testing.assert_close(torch.autograd.grad(out.square().sum(), q)[0], wanted)


def test_a_checkpoint_that_reads_other_lengths_raises():
    cu, q = torch.tensor([0, 20, 50]), torch.randn(50, 2, 16, requires_grad=True)
    out = checkpoint(magi.attention, q, q, q, Varlen(cu), use_reentrant=False)
    cu[1] = 5
    with pytest.raises(RuntimeError, match="other cu_seqlens"):
        out.sum().backward()


def flash(q, k, v, cu):
    return flash_attn_varlen_func(q, k, v, cu, cu, 0, 0, causal=True, window_size=(150, -1)), q.new_zeros(q.shape[:2])


def direct(q, k, v, cu):
    return magi.attention(q, k, v, Varlen(cu, window=(150, None))), q.new_zeros(q.shape[:2])


def gradients(function, tensors, cu):
    inputs = [x.detach().requires_grad_() for x in tensors[:3]]
    out = function(*inputs, cu)[0]
    return dict(zip(("out", "dq", "dk", "dv"), (out, *torch.autograd.grad(out, inputs, tensors[3])), strict=True))


LENGTHS = [300, 20, 30, 250], [1, 0, 590, 9], [64, 65, 0, 0]


def check_lengths(results, tensors, lengths):
    mask = Mask.documents(lengths, window=(150, None))
    oracle.check(results, *tensors[:3], mask.pad(600 - sum(lengths)).to_dense(), tensors[3])


@each(ALONE[:2])
def test_one_compiled_graph_serves_all_lengths(target):
    torch._dynamo.reset()
    on_gpu, tensors = target.device == "cuda", target.draw((600, 600))
    compiled = torch.compile(flash if on_gpu else direct, fullgraph=True, backend="inductor" if on_gpu else "aot_eager")
    for index, lengths in enumerate(LENGTHS):
        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            cu = torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=target.device)
            check_lengths(gradients(compiled, tensors, cu), tensors, lengths)


@on_kernels
@pytest.mark.parametrize("native", [True, False], ids=["cuda", "torch"])
def test_a_cuda_graph_replays_with_other_lengths_and_no_call_waits(target, native, monkeypatch):
    monkeypatch.setattr("magi.kernels.select.BACKENDS", {target.backend: magi.kernels.select.BACKENDS[target.backend]})
    monkeypatch.setattr("magi.core.serves", lambda device: native)
    tensors, cu = target.draw((600, 600)), torch.tensor([0, 5, 6, 7, 600], dtype=torch.int32, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        eager = gradients(flash, tensors, cu)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = gradients(flash, tensors, cu)
    graph.replay()
    assert_same(results, eager)
    for lengths in LENGTHS:
        cu.copy_(torch.tensor(np.cumsum([0, *lengths])))
        graph.replay()
        check_lengths(results, tensors, lengths)


BAD = [1, 5, 8], [0, 6, 5], [0, 5, 9], [0, -1, 8], [0, 2**32 + 5, 8]


@pytest.mark.parametrize("cu", BAD)
def test_bad_lengths_on_the_cpu_raise(cu):
    q = torch.zeros(8, 1, 16)
    with pytest.raises(ValueError, match="cu_q"):
        magi.attention(q, q, q, Varlen(torch.tensor(cu)))


@pytest.mark.parametrize("cu", [*BAD, [0, 5] + [2**30] * 300])
def test_bad_lengths_fail_the_cuda_builder_s_assert_before_any_stray_access(cu):
    with Gpu(), pytest.raises(RuntimeError, match="cu_seqlens must start with 0"):
        VarlenStages(torch.tensor([cu]).clamp(max=2**31 - 1).int(), 8, 8, 8, 0).build(TILINGS[0], native=True)


@gpu
@pytest.mark.parametrize(
    ("cu", "native"), [(BAD[0], True), (BAD[2], True), (BAD[4], True), ([0, 5] + [2**30] * 300, True), (BAD[1], False)]
)
def test_bad_lengths_on_the_gpu_fail_an_assert(cu, native):
    program = f"""
import torch, magi
magi.core.serves = lambda device: {native}
q = torch.zeros(8, 1, 64, dtype=torch.bfloat16, device="cuda")
magi.attention(q, q, q, magi.Varlen(torch.tensor({cu}, device="cuda"))).cpu()
"""
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "device-side assert" in errors and "cu_seqlens must start with 0" in errors


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([0, 8],), TypeError, "cu_q is a list"),
        ((torch.tensor([0.0, 8]),), TypeError, "cu_q has type torch.float32"),
        ((torch.tensor([0, 8]), torch.tensor([0, 3, 8])), ValueError, r"cu_k has shape \(3,\)"),
        ((torch.zeros(0, dtype=torch.int32),), ValueError, r"cu_q has shape \(0,\)"),
        ((torch.tensor([0, 8], device="meta"),), ValueError, "cu_q is on meta; it must be on q's device, cpu"),
    ],
)
def test_what_are_no_lengths_is_refused(arguments, error, message):
    q = torch.zeros(8, 1, 16)
    with pytest.raises(error, match=message):
        magi.attention(q, q, q, Varlen(*arguments))


def test_it_has_no_hash_and_no_plan():
    own = Varlen(torch.tensor([0, 8]))
    with pytest.raises(TypeError, match="unhashable"):
        hash(own)
    with pytest.raises(TypeError, match="mask is a Varlen"):
        magi.plan(own, heads=(1, 1), head_dim=16)
