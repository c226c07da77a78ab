"""Hopper's kernels for tiles of 64 x 64, on a GPU and in the emulator, and which calls get them."""

from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch

from magi import Mask
from magi.kernels import hopper
from magi.kernels.hopper import heuristics, launches, splits, tile64, tuning
from magi.kernels.interface import Options
from magi.kernels.schedule.picked import narrowed
from magi.kernels.schedule.stages import HostStages
from magi.kernels.schedule.varlen import VarlenStages
from tests import features, oracle, strategies
from tests.emulator import Gpu
from tests.kernels.test_backends import run_stages
from tests.kernels.test_picked import options_of, scattered, sorting_picks
from tests.targets import HOPPER
from tests.test_independence import check_isolation

# Each kernel's own head dims, and some that it pads.
DIMS = (128, 128), (64, 64), (72, 24), (8, 40)


class Place(NamedTuple):
    device: str
    growth: int  # The factor on a test's sizes. The emulated GPU has 2 SMs, so small calls keep its workers busy.
    seeds: int


@pytest.fixture(params=["emulated", pytest.param("hopper", marks=pytest.mark.gpu)])
def place(request, monkeypatch):
    """Gives every call to the kernels for tiles of 64, and fails if the test made none."""
    monkeypatch.setattr(tile64, "_pays", pays := mock.Mock(return_value=True))
    if request.param == "hopper":
        yield Place("cuda", 4, 24)
    else:
        with Gpu(sms=2) as gpu:
            yield Place("cpu", 1, 24 if request.config.getoption("long") else 4)
        assert any("tile64" in launch.kernel for launch in gpu.launches)
    assert pays.called


def draw(place, names, shape, heads, dims=DIMS[0], dtype=torch.bfloat16, seed=0):
    tensors, options = features.draw(names, shape, heads, dims=dims, dtype=dtype, seed=seed)
    return [x.to(place.device) for x in tensors], options


def check(mask, tensors, options, **more):
    """The call gets NaN in the rows that it must not use."""
    dense = mask.to_dense()
    results = features.run(mask, [*features.with_nan(tensors, dense, options), tensors[4]], options | more, "hopper")
    features.check(results, tensors, dense, options, tensors[0].device)
    return results


def test_every_variant_on_random_masks(place):
    for seed in range(place.seeds):
        rng = np.random.default_rng(seed)
        mask, _ = strategies.random_mask(rng, int(rng.integers(1, 300 * place.growth)), square=False)
        heads, dtype = [(4, 2), (3, 3), (3, 1), (4, 1), (1, 1)][seed % 5], [torch.bfloat16, torch.half][seed // 2 % 2]
        names = ["sink", "max_logits"] * (seed % 3 > 0)
        tensors, options = draw(place, names, mask.shape, heads, DIMS[seed % 2 + seed // 4 % 2 * 2], dtype, seed)
        check(mask, tensors, options, deterministic=seed % 3 == 1)


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_picks_with_ragged_edges(place, groups):
    mask = Mask.documents([300 * place.growth, 30, 1, 90], causal=groups == 2)
    edges = [*range(0, mask.shape[0] - 200, 64), mask.shape[0] - 190, mask.shape[0]]
    tensors, options = draw(place, ["sink"] * (groups > 1), mask.shape, (4, 2))
    options |= features.draw_picks(mask.shape, (64, edges), groups, 5 * place.growth, seed=groups)
    check(mask, tensors, options)
    check(mask, tensors, options, deterministic=True)


@pytest.mark.parametrize("heads", [(3, 3), (2, 1)])
def test_stages_leave_partial_results(place, heads):
    for seed in range(place.seeds // 4):
        rng = np.random.default_rng([seed, *heads])
        tokens = int(rng.integers(100, 200 * place.growth))
        masks, parts = zip(*(strategies.random_mask(rng, tokens, square=False) for _ in range(3)), strict=True)
        visible = np.hstack(parts)
        (q, k, v, dout, dlse), _ = draw(place, [], visible.shape, heads, DIMS[seed % 4])
        sm_margin = 60 * seed * (place.device == "cuda")
        results = run_stages(q, k, v, dout, dlse.float(), masks, fp32=seed % 2 == 0, sm_margin=sm_margin)
        oracle.check(results, q, k, v, visible, dout, dlse)


@sorting_picks()
def test_picks_in_the_stages_of_a_plan(place):
    mask = Mask.causal(400 * place.growth)
    stages, rows, columns = scattered(mask, np.random.default_rng(0), 2)
    keywords = features.draw_picks(mask.shape, 64, 3, 4 * place.growth)
    (q, k, v, dout, _), _ = draw(place, [], (len(rows), mask.shape[1]), (3, 3), DIMS[1])
    options = options_of(keywords, 3, place.device)._replace(scale=0.125)
    keys = list(enumerate(zip(k.split(stages.k_lens), v.split(stages.k_lens), strict=True)))
    forward = hopper.forward(q, 64, stages, options)
    for stage, pair in keys:
        forward.run(stage, *pair)
    out, lse = forward.finish()
    backward = hopper.backward(q, out, lse, dout, None, stages, options)
    dk, dv = map(torch.cat, zip(*(backward.run(stage, *pair) for stage, pair in keys), strict=True))
    visible = oracle.picked(mask.to_dense(), 3, **keywords)[:, rows][:, :, np.concatenate(columns)]
    oracle.check({"out": out, "lse": lse, "dq": backward.finish(), "dk": dk, "dv": dv}, q, k, v, visible, dout)


@pytest.mark.parametrize(("split", "heads"), [(False, 1), (True, 2), (True, 3)], ids=["whole", "split pair", "split"])
@pytest.mark.parametrize("picked", [False, True], ids=["mask", "picks"])
def test_lists_longer_than_a_warp_reads_at_once(place, split, heads, picked, monkeypatch):
    """Long runs lie between single tiles, and splits start inside runs or many runs after the first."""
    monkeypatch.setattr(splits, "needs_split_kv", lambda *_: split)
    monkeypatch.setattr(launches, "_sms", lambda device: 8)
    made, forward = [], launches.forward
    monkeypatch.setattr(launches, "forward", lambda *arguments: made.append(forward(*arguments)) or made[-1])
    seen = np.append(np.ones(37, bool), np.arange(114) % 3 > 0)
    mask = Mask.full(20, 16 * len(seen)) if picked else Mask.from_dense(np.tile(seen.repeat(64)[:-9], (20, 1)))
    tensors, options = draw(place, ["sink", "max_logits"], mask.shape, (heads, 1), DIMS[3])
    if picked:
        options |= {"indices": torch.from_numpy(np.flatnonzero(seen))[None, None], "block": (64, 16)}
    check(mask, tensors, options)
    assert [own.combine_list is not None for own in made] == [split]


def test_a_key_tile_splits_its_queries(place, monkeypatch):
    monkeypatch.setattr(launches, "_sms", lambda device: 2)  # With many more, the short key tiles are split too.
    cuts, split_queries = [], splits.split_queries
    monkeypatch.setattr(splits, "split_queries", lambda *arguments: cuts.append(split_queries(*arguments)) or cuts[-1])
    mask = Mask.concat([Mask.causal(70), Mask.full(3000 * place.growth, 50)])
    check(mask, *draw(place, [], mask.shape, (1, 1), DIMS[3]))
    assert [cut.accumulated for cut in cuts] == [range(70, 120)]


@pytest.mark.parametrize("lists", [0, 2])
def test_ordered_adds_repeat_their_bits(place, lists, monkeypatch):
    config = heuristics.BackwardConfig(2, False, False, 1, lists)
    monkeypatch.setattr(heuristics, "deterministic_config", lambda *_: config)
    mask = Mask.from_blocks(np.random.default_rng(0).random((5 * place.growth,) * 2) < 0.6, block=64)
    tensors, options = draw(place, [], mask.shape, (2, 1), DIMS[lists // 2])
    features.repeat(2 * place.growth, lambda: check(mask, tensors, options, deterministic=True))


def test_a_nan_stays_in_a_short_document(place):
    parts = [Mask.causal(n) for n in (21, 64, 30)]
    check_isolation(HOPPER._replace(device=place.device, dim=16), parts, [1], torch.nan)


SCATTERED, NEARLY_FULL = (np.random.default_rng(0).random((128, 128)) < share for share in (1 / 8, 0.95))


def chosen(stages, heads=(4, 4), dims=(128, 128), options=None):
    """Whether forward and backward take tiles of 64."""
    options, shape, cpu = options or Options(1.0), tuning.shape_for(*dims), torch.device("cpu")
    stages = narrowed(stages, options)
    forward = tile64.forward_shape(stages, options, shape, *heads, cpu)
    return forward.tile64, tile64.backward_shape(stages, options, shape, cpu).tile64


@pytest.mark.parametrize(
    ("block", "wanted"),
    [(32, (True, True)), (64, (True, True)), ((64, 128), (True, False)), (128, (False, False)), (256, (False, False))],
)
def test_picks_choose_by_their_blocks(block, wanted):
    mask = Mask.causal(4096)
    assert chosen(HostStages([mask]), options=options_of(features.draw_picks(mask.shape, block, 4, 4), 4)) == wanted


@pytest.mark.parametrize(
    ("table", "block", "wanted"), [(SCATTERED, 64, True), (SCATTERED, 128, False), (NEARLY_FULL, 64, False)]
)
@pytest.mark.parametrize("heads", [(4, 4), (8, 2)])
def test_masks_choose_by_what_each_tiling_wastes(table, block, wanted, heads):
    assert chosen(HostStages([Mask.from_blocks(table, block=block)]), heads) == (wanted, wanted)


@pytest.mark.parametrize(("block", "most"), [(64, 1), (128, 4)])
def test_picks_put_few_heads_in_a_work_tile_of_backward(block, most, monkeypatch):
    """Their hints give all key tiles one length, which would allow eight heads."""
    monkeypatch.setattr(launches, "_sms", lambda device: 132)
    mask, cpu = Mask.full(2**15, 2**15), torch.device("cpu")
    options = options_of(features.draw_picks(mask.shape, block, 1, 32), 1)
    stages = narrowed(HostStages([mask]), options)
    shape = tile64.backward_shape(stages, options, tuning.shape_for(128, 128), cpu)
    (schedule,) = launches.backward_schedules(stages, cpu, shape)
    launch = launches.backward(stages, 0, schedule, 256, 32, fp32=False, deterministic=False, tile64=shape.tile64)
    assert 8 // launch.config.splits <= most


def test_masks_of_few_slices_build_no_schedule_to_choose(monkeypatch):
    monkeypatch.delattr(HostStages, "host_schedules")
    assert chosen(HostStages([Mask.documents([200, 300, 150] * 9, window=100)])) == (False, False)
    assert chosen(VarlenStages(torch.arange(0, 4097, 64, dtype=torch.int32)[None], 4096, 4096, 63, 0)) == (False, False)


def test_what_they_do_not_serve_keeps_large_tiles():
    stages = HostStages([Mask.from_blocks(SCATTERED, block=64)])
    assert chosen(stages) == (True, True) and chosen(stages, dims=(192, 128)) == (False, False)
    for options in Options(1.0, softcap=30.0), Options(1.0, quantize="int8"):
        assert chosen(stages, options=options) == (False, False)
