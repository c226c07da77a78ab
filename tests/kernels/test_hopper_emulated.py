"""Hopper's kernels in the emulator, at sizes that it runs in a second. `--long` tries more seeds."""

from unittest import mock

import numpy as np
import pytest
import torch

from magi import Mask, Varlen
from magi.kernels import hopper
from magi.kernels.hopper import heuristics
from magi.kernels.interface import Options, SmMargin
from magi.kernels.picks import with_picks
from magi.kernels.schedule.stages import HostStages
from tests import features, oracle, strategies, test_pitfalls, test_quantize
from tests.emulator import Gpu
from tests.kernels.test_picked import scattered
from tests.targets import Target

DIMS = [(64, 64), (128, 128), (192, 128), (256, 256)]
each_kernel = pytest.mark.parametrize("dims", DIMS, ids=lambda dims: f"d{dims[0]}")


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(6 if metafunc.config.getoption("long") else 1))


def draw(shape, heads, dims, seed, names=(), dtype=torch.bfloat16):
    return features.draw(names, shape, heads, dims=dims, dtype=dtype, seed=seed)


def check(over, dense, tensors, options, **more):
    """The call gets NaN in the rows that no pair uses."""
    given = [*features.with_nan(tensors, dense, options), *tensors[4:]]
    results = features.run(over, given, options | more, "hopper")
    features.check(results, tensors, dense, options)
    return results


def ran(gpu, name):
    return [launch for launch in gpu.launches if name in launch.kernel]


def run_stages(stages, q, k, v, dout, dlse, options, margin=None):
    """As a plan does, with dK and dV in fp32."""
    keys = list(enumerate(zip(k.split(stages.k_lens), v.split(stages.k_lens), strict=True)))
    forward = hopper.forward(q, v.shape[2], stages, options)
    for stage, pair in keys:
        forward.run(stage, *pair, margin=margin)
    out, lse = forward.finish()
    backward, sums = hopper.backward(q, out, lse, dout, dlse.float(), stages, options), []
    for stage, pair in keys:
        into = [torch.empty(x.shape, dtype=torch.float32) for x in pair]
        sums.append(backward.run(stage, *pair, into=into, margin=margin))
    dk, dv = (torch.cat(parts).to(q.dtype) for parts in zip(*sums, strict=True))
    return {"out": out, "lse": lse, "dq": backward.finish(), "dk": dk, "dv": dv}


@each_kernel
def test_clusters_that_take_several_work_tiles(dims, seed, monkeypatch):
    monkeypatch.setattr(heuristics, "pack_size", lambda *_: 1)
    mask = Mask.documents([520, 70])
    with Gpu(sms=2, seed=seed) as gpu:
        check(mask, mask.to_dense(), *draw(mask.shape, (2, 1), dims, seed))
    assert [(x.ctas, x.cluster) for x in ran(gpu, "7forward")] == [(2, 2)]


@each_kernel
def test_a_random_mask_with_every_option_at_padded_dims_in_fp16(dims, seed):
    mask, dense = strategies.random_mask(np.random.default_rng([seed, *dims]), 150, square=False)
    names, padded = ["softcap", "sink", "max_logits"], [dim - 24 for dim in dims]
    with Gpu(sms=3, seed=seed):
        check(mask, dense, *draw(mask.shape, (3, 1), padded, seed, names, torch.float16))


@pytest.mark.parametrize("pack", [2, 4, 8])
def test_pack_gqa(pack, seed, monkeypatch):
    monkeypatch.setattr(heuristics, "pack_size", lambda *_: pack)
    mask = Mask.causal(40, 140)
    with Gpu(seed=seed):
        check(mask, mask.to_dense(), *draw(mask.shape, (7, 1), DIMS[0], seed))


def test_split_kv_and_split_queries(seed):
    mask = Mask.concat([Mask.causal(3, 2100), Mask.full(1800, 20)])
    with Gpu(sms=16, seed=seed) as gpu:
        check(mask, mask.to_dense(), *draw(mask.shape, (1, 1), DIMS[0], seed, ["sink"]))
    assert ran(gpu, "combine") and ran(gpu, "round")


@pytest.mark.parametrize("dims", DIMS[1::2])
def test_stages_with_an_sm_margin(dims, seed):
    masks, margin = [Mask.causal(300, 140), Mask.documents([300], window=20)], SmMargin(2, mock.Mock(cuda_stream=0))
    visible = np.hstack([mask.to_dense() for mask in masks])
    tensors, _ = draw(visible.shape, (2, 2), dims, seed)
    with Gpu(sms=3, seed=seed) as gpu:
        results = run_stages(HostStages(masks), *tensors, Options(dims[0] ** -0.5), margin)
    oracle.check(results, *tensors[:3], visible, *tensors[3:])
    assert [x.ctas for x in ran(gpu, "7forward")] == [1, 2, 1, 2]


@pytest.mark.parametrize(
    ("dims", "splits", "walk"), [(DIMS[1], 1, "down"), (DIMS[3], 2, "waves"), (DIMS[0], 2, "lists")]
)
def test_deterministic_backward_has_the_same_bits_in_any_order_of_warps(dims, splits, walk, seed, monkeypatch):
    config = heuristics.BackwardConfig(splits, walk == "waves", walk == "waves", 1, 2 * (walk == "lists"))
    monkeypatch.setattr(heuristics, "deterministic_config", lambda *_: config)
    mask, orders = Mask.full(130, 300), iter(range(2 * seed, 2 * seed + 2))

    def call():
        with Gpu(sms=3, seed=next(orders)):
            return check(mask, mask.to_dense(), *draw(mask.shape, (2, 1), dims, seed), deterministic=True)

    features.repeat(2, call)


def test_redo_keeps_a_nan_in_its_document(seed):
    mask, others = Mask.documents([30, 9, 50, 20]), np.r_[:30, 39:109]
    tensors, options = draw(mask.shape, (2, 1), DIMS[0], seed)
    dirty = [x.clone() for x in tensors]
    dirty[2][35] = torch.nan
    with Gpu(seed=seed):
        results = features.run(mask, dirty, options, "hopper")
    assert results["out"][35].isnan().all()
    clean = {name: x[others] for name, x in results.items()}
    features.check(clean, [x[others] for x in tensors], mask.to_dense()[others][:, others], options)


def in_8_bits(mask, tensors, seed, **options):
    """The results of Hopper and of the torch back end."""
    with Gpu(sms=2, seed=seed) as gpu:
        results = test_quantize.attend(tensors, mask, backend="hopper", **options)
    assert ran(gpu, "8Bit")
    wanted = test_quantize.attend(tensors, mask, **options)
    test_quantize.check(results, wanted, 0.1, 0.05)
    return results["out"], wanted["out"]


@pytest.mark.parametrize(("quantize", "dim"), [("int8", 128), ("fp8", 64)])
def test_8_bits_have_the_arithmetic_of_the_torch_back_end(quantize, dim, seed):
    mask = Mask.documents([260, 9, 40])
    tensors, _ = test_quantize.draw(mask.shape, (2, 1), dim, seed=seed)
    assert test_quantize.cosine(*in_8_bits(mask, tensors, seed, quantize=quantize)) > 0.99995


@pytest.mark.parametrize(("quantize", "dim"), [("int8", 64), ("fp8", 128)])
def test_8_bits_with_picks_are_as_close_to_fp64_as_on_the_torch_back_end(quantize, dim, seed):
    """The two round differently, since only Hopper's tiles of keys end where blocks do."""
    mask = Mask.documents([260, 9, 40])
    tensors, _ = test_quantize.draw(mask.shape, (2, 1), dim, seed=seed)
    keywords = features.draw_picks(mask.shape, 64, 2, 3, seed=seed)
    true = test_quantize.exact(tensors, oracle.picked(mask.to_dense(), 2, **keywords))["out"]
    outs = in_8_bits(mask, tensors, seed, quantize=quantize, **keywords)
    on_hopper, on_torch = (test_quantize.relative_error(out, true) for out in outs)
    assert on_hopper < 1.05 * on_torch


@pytest.mark.parametrize(
    ("block", "groups", "dims"), [(128, 1, DIMS[0]), ((128, 40), 2, DIMS[0]), (([0, 70, 70, 330], 100), 4, DIMS[2])]
)
def test_picked_blocks(block, groups, dims, seed, monkeypatch):
    monkeypatch.setattr("magi.kernels.hopper.tuning.SORT_FROM", 0)
    mask = Mask.documents([290, 7, 33], causal=seed % 2 == 0)
    tensors, options = draw(mask.shape, (4, 2), dims, seed)
    options |= features.draw_picks(mask.shape, block, groups, 3, seed=seed)
    with Gpu(seed=seed) as gpu:
        check(mask, mask.to_dense(), tensors, options)
    assert len(ran(gpu, "keep_picked")) == 2 and ran(gpu, "sort_picked")


def test_deterministic_backward_with_picks_by_head_in_stages(seed):
    mask, orders = Mask.full(400, 400), iter(range(2 * seed, 2 * seed + 2))
    stages, rows, columns = scattered(mask, np.random.default_rng(seed), 2)
    columns, keywords = np.concatenate(columns), features.draw_picks(mask.shape, 100, 2, 3, seed=seed)
    tensors, _ = draw((len(rows), len(columns)), (2, 1), DIMS[0], seed)
    whole = torch.empty(400, 2, 64), torch.empty(400, 1, 64)
    options = with_picks(Options(0.125, deterministic=True), keywords["indices"].int(), 100, *whole)

    def call():
        with Gpu(sms=3, seed=next(orders)):
            return run_stages(stages, *tensors, options)

    visible = oracle.picked(mask.to_dense(), 2, **keywords)[:, rows][:, :, columns]
    oracle.check(features.repeat(2, call), *tensors[:3], visible, *tensors[3:])


@pytest.mark.parametrize("deterministic", [False, True])
def test_varlen(deterministic, seed):
    cu, mask = [0, 150, 153, 190, 190, 260], Mask.documents([150, 3, 37, 70], window=70).pad(6)
    with Gpu(seed=seed) as gpu:
        over = Varlen(torch.tensor(cu), window=70)
        check(over, mask.to_dense(), *draw(mask.shape, (2, 1), DIMS[0], seed), deterministic=deterministic)
    assert ran(gpu, "find_zones")


@pytest.mark.parametrize("backend", ["hopper", "ampere"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_huge_logits_give_no_wrong_number(backend, dtype, seed):
    with Gpu(seed=seed):
        test_pitfalls.test_huge_logits_give_no_wrong_number(Target("cpu", backend, dtype, 64), dtype)
