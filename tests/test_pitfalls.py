"""Inputs on which attention is known to go wrong in silence: on each back end, alone and under a plan."""

import functools

import numpy as np
import pytest
import torch

import magi
from magi import Mask
from tests import features, oracle
from tests.targets import ALONE, PLANNED, assert_same, causal_documents, each

everywhere = each(ALONE + PLANNED)


@everywhere
def test_empty_sequences(target):
    mask = Mask.from_cu_seqlens([0, 0, 1208, 2048, 2048], [0, 2538, 4280, 5120, 8192], causal=False)
    q, k, v, dout, _ = target.draw(mask.shape, (4, 1))
    results = target.run(mask, q, k, v, dout)
    for name in ("dk", "dv"):
        assert not results[name][:2538].any() and not results[name][5120:].any()
    for rows, keys in (slice(0, 1208), slice(2538, 4280)), (slice(1208, 2048), slice(4280, 5120)):
        part = {name: x[keys if name in ("dk", "dv") else rows] for name, x in results.items()}
        oracle.check(part, q[rows], k[keys], v[keys], np.ones((len(q[rows]), len(k[keys])), bool), dout[rows])


def merged_with_nothing(attend, *tensors):
    def merged(*inputs):
        out, lse = attend(*inputs)
        return magi.merge(out, lse, torch.zeros_like(out), torch.full_like(lse, -torch.inf))

    return oracle.differentiate(merged, *tensors)


@everywhere
def test_rows_without_keys(target):
    for how in oracle.differentiate, merged_with_nothing:
        results = target.check(Mask.causal(300, 100), np.tri(300, 100, -200, bool), *target.draw((300, 100)), how=how)
        assert not results["out"][:200].any() and results["lse"][:200].isneginf().all()


def in_dirty_memory(attend, *tensors):
    dirty = [torch.full_like(x, torch.nan, dtype=dtype) for x in tensors * 4 for dtype in (x.dtype, torch.float32)]
    del dirty
    return oracle.differentiate(attend, *tensors)


@everywhere
def test_unwritten_tail(target):
    mask, dense = Mask.documents([300, 400]).pad(324), np.pad(causal_documents([300, 400]), (0, 324))
    target.check(mask, dense, *target.draw(mask.shape), how=in_dirty_memory)


@everywhere
def test_nan_in_padding(target):
    used = [(128 * slot, 128 * slot + length) for slot, length in enumerate([32, 64, 96, 48])]
    mask = Mask.from_ranges(used, used, shape=(512, 512))
    padding = torch.from_numpy(~mask.to_dense().any(axis=0)).to(target.device)
    with_zeros, with_nan = target.draw(mask.shape), target.draw(mask.shape)
    for clean, dirty in zip(with_zeros, with_nan, strict=True):
        clean[padding], dirty[padding] = 0, torch.nan
    assert_same(target.run(mask, *with_nan), target.run(mask, *with_zeros))


@everywhere
def test_documents_do_not_affect_each_other(target):
    mask, (q, k, v, *_) = Mask.documents([100, 156]), target.draw((256, 256))
    before = target.run(mask, q, k, v)["out"]
    for x in (q, k, v):
        x[99] *= 50
    after = target.run(mask, q, k, v)["out"]
    assert torch.equal(after[100:], before[100:]) and not torch.equal(after[99], before[99])


@everywhere
def test_window_size(target):
    q, k, v, *_ = target.draw((300, 300))
    lse = target.run(Mask.documents([300], window=3), torch.zeros_like(q), k, v)["lse"]
    torch.testing.assert_close(lse.exp().cpu(), torch.arange(1.0, 301).clamp(max=3)[:, None].expand(300, 4))


@everywhere
@pytest.mark.parametrize("factor", [1, 4, 16, 32])
def test_large_scores(target, factor):
    q, k, v, dout, _ = target.draw((400, 400))
    target.check(Mask.causal(400), causal_documents([400]), q * factor, k * factor, v, dout)


@each(ALONE)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_huge_logits_give_no_wrong_number(target, dtype):
    """Each row's best key takes all the weight. Past the limit of about 1e8, a row may show NaN instead."""
    target = target if target.family else target._replace(dtype=dtype)
    q, k, v, *_ = target.draw((64, 200), (2, 2))
    best = torch.einsum("qhd,khd->qhk", q.double(), k.double()).argmax(dim=2)
    wanted = v[best, torch.arange(2, device=v.device)]
    for scale in 1e5, 1e7, 1e8, 1e10:
        out, _ = target.attend(Mask.full(64, 200), scale=scale)(q, k, v)
        numbers = out.isfinite().all(dim=2) | (scale == 1e5)
        torch.testing.assert_close(out[numbers], wanted[numbers], rtol=0.02, atol=0.01)


@everywhere
def test_fp16_does_not_overflow(target):
    q, k, v, *_ = target._replace(dtype=torch.float16).draw((5, 4096))
    assert (target.run(Mask.full(5, 4096), torch.zeros_like(q), k, torch.full_like(v, 1000))["out"] == 1000).all()


def with_far_rows(attend, q, k, v, dout):
    """A rank's fewer rows lie further apart, so that its offsets pass 32 bits too. Few pages are ever touched."""
    stride = 2**19 * -(-4352 // len(dout))
    far = dout.new_empty_strided(dout.shape, (stride, *dout.stride()[1:])).copy_(dout)
    results = oracle.differentiate(attend, q, k, v, far)
    del far
    torch.cuda.empty_cache()  # Other processes share the GPU.
    return results


@everywhere
def test_offsets_past_32_bits(target):
    mask, target = Mask.documents([4096, 256]), target if target.family else target._replace(dtype=torch.bfloat16)
    tensors = target.draw(mask.shape)[:4]
    assert_same(target.run(mask, *tensors, how=with_far_rows), target.run(mask, *tensors))


LAYOUTS = {
    "heads first": lambda tensors: [x.transpose(0, 1).contiguous().transpose(0, 1) for x in tensors],
    "tokens last": lambda tensors: [x.movedim(0, -1).contiguous().movedim(-1, 0) for x in tensors],
    "fused": lambda tensors: [*torch.cat(tensors[:3], dim=1).split([4, 2, 2], dim=1), *tensors[3:]],
    "broadcast gradients": lambda tensors: [*tensors[:3], *(x.flatten()[0].expand_as(x) for x in tensors[3:])],
    "broadcast heads": lambda tensors: [x[:, :1].expand_as(x) for x in tensors],
    "off by one": lambda tensors: [x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x) for x in tensors],
}


def laid_out(layout, attend, *tensors):
    return oracle.differentiate(attend, *LAYOUTS[layout](tensors))


@everywhere
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(target, layout):
    tensors = [x.contiguous() for x in LAYOUTS[layout](target.draw((300, 300)))]
    how = functools.partial(laid_out, layout)
    target.check(Mask.documents([170, 130]), causal_documents([170, 130]), *tensors, how=how)


@everywhere
def test_loss_on_lse_alone(target):
    q, k, v, _, dlse = target.draw((300, 300))
    # The mean's gradient, and one that is large enough for the accuracy rule to be strict.
    for weight in 1 / dlse.numel(), 0.5:
        dlse.fill_(weight)
        assert not target.check(Mask.causal(300), causal_documents([300]), q, k, v, None, dlse)["dv"].any()


def repeated(runs, attend, *tensors):
    return features.repeat(runs, lambda: oracle.differentiate(attend, *tensors))


@everywhere
@pytest.mark.parametrize("window", [None, 100])
def test_deterministic_runs_have_the_same_bits(target, window, pytestconfig):
    mask = Mask.documents([1, 0, 777, 4096] if target.device == "cuda" else [1, 0, 77, 400], window=window)
    # Ranks that share a GPU are slow, and so is the torch back end.
    runs = 200 if pytestconfig.getoption("long") else 3 if target.backend == "torch" else 10 if target.spread else 200
    tensors = target.draw(mask.shape, (16, 2))
    results = target.run(mask, *tensors, how=functools.partial(repeated, runs), deterministic=True)
    oracle.check(results, *tensors[:3], mask.to_dense(), *tensors[3:])


def late_on_a_side_stream(attend, *tensors):
    late = [torch.zeros_like(x) for x in tensors]
    oracle.differentiate(attend, *late)  # Set-up may make the host wait, which would hide a race.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        results = oracle.differentiate(attend, *(x.copy_(source) for x, source in zip(late, tensors, strict=True)))
    torch.cuda.synchronize()
    return results


def replayed(attend, *tensors):
    static = [torch.zeros_like(x) for x in tensors]
    oracle.differentiate(attend, *static)  # Builds the schedules and routes, which a capture cannot do.
    # Under the default mode, a call that NCCL's watchdog makes from its own thread could spoil the capture.
    mode = "thread_local" if torch.distributed.is_initialized() else "global"
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode=mode):
        results = oracle.differentiate(attend, *static)
    for x, values in zip(static, tensors, strict=True):
        x.copy_(values)
    graph.replay()
    torch.cuda.synchronize()
    return results


def check_as_the_plain_call(target, how):
    mask, tensors = Mask.documents([170, 130]), target.draw((300, 300))
    assert_same(target.run(mask, *tensors, how=how), target.run(mask, *tensors), exact=target.backend == "triton")


@each(ALONE + PLANNED, lambda x: x.device == "cuda")
def test_inputs_made_late_on_a_side_stream(target):
    check_as_the_plain_call(target, late_on_a_side_stream)


@each(ALONE + PLANNED, lambda x: x.device == "cuda")
def test_graph_capture_and_replay(target):
    check_as_the_plain_call(target, replayed)
