"""Hopper's kernels for head dims above 256, on a GPU and in the emulator, and how they divide a call."""

from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch

import magi
from magi import Mask
from magi.kernels import hopper, select
from magi.kernels.hopper import launches, tuning, wide_launches
from magi.kernels.interface import Options, SmMargin
from magi.kernels.schedule.stages import HostStages
from magi.kernels.schedule.varlen import VarlenStages
from tests import features, oracle, strategies
from tests.emulator import Gpu
from tests.kernels.test_backends import run_stages
from tests.targets import HOPPER, PLANNED, each
from tests.test_independence import check_isolation
from tests.test_latent import with_shared_values

# Each kernel's own head dims, and some that it pads.
DIMS = (512, 512), (576, 512), (328, 264), (520, 8), (64, 400)
CPU = torch.device("cpu")


class Place(NamedTuple):
    device: str
    growth: int  # The factor on a test's sizes. The emulated GPU has 4 SMs, so small calls keep it busy.
    long: bool


@pytest.fixture(params=["emulated", pytest.param("hopper", marks=pytest.mark.gpu)])
def place(request):
    if request.param == "hopper":
        yield Place("cuda", 5, True)
    else:
        with Gpu(sms=4) as gpu:
            yield Place("cpu", 1, request.config.getoption("long"))
        assert any("wide_forward" in launch.kernel for launch in gpu.launches)


@pytest.fixture
def small_chunks(monkeypatch):
    """Panels of two key tiles, chunks of a few strips, and a launch for each panel or two."""
    for name, value in {"PANEL_TILES": 2, "CHUNK_TILES": 4, "STRIP_BYTES": 1200}.items():
        monkeypatch.setattr(tuning, name, value)


def draw(place, names, shape, heads, dims=DIMS[0], dtype=torch.bfloat16, seed=0):
    tensors, options = features.draw(names, shape, heads, dims=dims, dtype=dtype, seed=seed)
    return [x.to(place.device) for x in tensors], options


def check(mask, tensors, options, over=None):
    """The call gets NaN in the rows that it must not use."""
    dense = mask.to_dense()
    results = features.run(over or mask, features.with_nan(tensors, dense, options) + tensors[4:], options, "hopper")
    features.check(results, tensors, dense, options, tensors[0].device)
    return results


def test_every_variant_on_random_masks(place):
    for seed in range(40 if place.long else 5):
        rng = np.random.default_rng(seed)
        mask, _ = strategies.random_mask(rng, int(rng.integers(1, 200 * place.growth)), square=False)
        heads, dtype = [(2, 1), (2, 2), (3, 1), (4, 2)][seed % 4], [torch.bfloat16, torch.half][seed // 2 % 2]
        names = ["sink", "max_logits"] * (seed % 3 > 0) + ["softcap"] * (seed % 8 in (1, 2)) + ["batch"] * (seed > 30)
        tensors, options = draw(place, names, mask.shape, heads, dims := DIMS[seed % 5], dtype, seed)
        check(mask, tensors, options | ({"v_dim": dims[1]} if seed % 7 in (1, 2, 5) and dims[1] <= dims[0] else {}))


def test_a_cta_frees_its_queries_slot_only_after_the_other_producer_s_wait():
    """The emulator fails an arrival at a barrier whose last phase nobody has seen. In this order one CTA runs ahead."""
    tensors, _ = features.draw([], (12, 130), (128, 1), dims=DIMS[1], dtype=torch.bfloat16)
    with Gpu(sms=2, seed=15) as gpu:
        out = magi.attention(*tensors[:2], None, Mask.full(12, 130), v_dim=512, backend="hopper")
    assert [launch.cluster for launch in gpu.launches] == [2]
    oracle.check({"out": out}, *tensors[:2], tensors[1][..., :512], np.ones((12, 130), bool))


@pytest.mark.parametrize("latent", [False, True])
def test_the_running_max_keeps_rising(place, latent):
    """Some rows' logits rise by far more than the threshold in each step, and others stay far below 0."""
    mask = Mask.full(40, 300 * place.growth)
    (q, k, *rest), options = draw(place, ["max_logits"], mask.shape, (2, 1), DIMS[1])
    q[..., -1], k[..., -1] = 24, torch.arange(len(k), device=k.device)[:, None] / 8
    q[::3, :, -1], q[:, 1, -2], k[..., -2] = 0, -64, 32 + 8 * place.growth
    check(mask, [q, k, *rest][: 5 if place.long else 3], options | ({"v_dim": 512} if latent else {}))


@pytest.mark.parametrize(
    ("queries", "heads", "pack"),
    [(1, (128, 1), 64), (2, (40, 2), 32), (3, (12, 1), 16), (8, (7, 1), 8), (13, (8, 1), 4)],
)
def test_few_queries_fill_a_tile_with_heads_and_split_their_keys(place, queries, heads, pack, monkeypatch):
    monkeypatch.setattr(launches, "_sms", lambda device: 132 if place.device == "cuda" else 32)
    seen = np.random.default_rng(pack).random((queries, 650 * place.growth)) < 0.8
    seen[:, 64:256] = True
    mask = Mask.from_dense(seen)
    chosen = wide_launches.forward(HostStages([mask]), torch.device(place.device), *heads)
    assert chosen.pack == pack and chosen.combine_list is not None
    tensors, options = draw(place, ["sink", "max_logits"], mask.shape, heads, DIMS[pack > 8])
    check(mask, tensors[: 5 if place.device == "cuda" else 3], options | ({"v_dim": 512} if pack > 16 else {}))


def test_stages_leave_partial_results(place):
    for seed in range(12 if place.long else 1):
        rng = np.random.default_rng(seed)
        tokens = int(rng.integers(70, 130 * place.growth))
        masks, parts = zip(*(strategies.random_mask(rng, tokens, square=False) for _ in range(3)), strict=True)
        visible = np.hstack(parts)
        (q, k, v, dout, dlse), _ = draw(place, [], visible.shape, [(2, 1), (3, 3), (8, 1)][seed % 3], DIMS[seed % 5])
        sm_margin = [0, 8, 127, 1000][seed % 4] * (place.device == "cuda")
        results = run_stages(q, k, v, dout, dlse.float(), masks, fp32=seed % 2 == 0, sm_margin=sm_margin)
        oracle.check(results, q, k, v, visible, dout, dlse)


def test_the_margin_joins_in_and_is_told_once(small_chunks):
    mask, stream, launched = Mask.full(20, 600), mock.Mock(cuda_stream=0), mock.Mock()
    (q, k, v, dout, _), _ = features.draw([], mask.shape, (2, 1), dims=DIMS[3], dtype=torch.bfloat16)
    with Gpu(sms=5) as gpu:
        stages, options = HostStages([mask]), Options(q.shape[2] ** -0.5)
        forward = hopper.forward(q, v.shape[2], stages, options)
        forward.run(0, k, v, margin=SmMargin(2, stream))
        out, lse = forward.finish()
        backward = hopper.backward(q, out, lse, dout, None, stages, options)
        dk, dv = backward.run(0, k, v, margin=SmMargin(2, stream, launched))
        oracle.check({"out": out, "dq": backward.finish(), "dk": dk, "dv": dv}, q, k, v, mask.to_dense(), dout)
    for kernel, ctas in ("wide_forward", [3, 2]), ("wide_backward", [3, 2, 5]):
        assert [launch.ctas for launch in gpu.launches if kernel in launch.kernel] == ctas
    launched.assert_called_once()


def test_backward_in_many_chunks_repeats_its_bits(place, small_chunks):
    table = np.random.default_rng(1).random((4 * place.growth,) * 2) < 0.6
    mask = Mask.from_blocks(table, block=128) & Mask.causal(128 * len(table))
    tensors, options = draw(place, [], mask.shape, (3, 1) if place.long else (1, 1), DIMS[3])
    features.repeat(2 * place.growth, lambda: check(mask, tensors, options))


def test_more_strips_and_key_tiles_than_a_warp_has_lanes(place):
    """Each short document has a tile of its own."""
    mask = Mask.documents([2] * (300 if place.long else 37))
    check(mask, *draw(place, [], mask.shape, (1, 1), (264, 8)))


def test_picks(place, small_chunks):
    for groups in (1, 2, 4) if place.long else (4,):
        mask = Mask.documents([150 * place.growth, 30], causal=groups == 2)
        tensors, options = draw(place, ["sink"], mask.shape, (4, 2), (264, 72))
        check(
            mask, tensors, options | features.draw_picks(mask.shape, (128, 64), groups, 2 * place.growth, seed=groups)
        )


@pytest.mark.parametrize("lengths", [[(130, 130), (0, 5), (20, 70)], [(1, 900), (1, 70)]], ids=["long", "decoding"])
def test_lengths_on_the_gpu(place, lengths):
    cu_q, cu_k = np.cumsum([(0, 0), *lengths], axis=0).T * [[1], [place.growth]]
    mask = Mask.from_cu_seqlens(cu_q, cu_k)
    tensors, options = draw(place, [], mask.shape, (8 if cu_q[-1] == 2 else 2, 1), (264, 72))
    over = magi.Varlen(*(torch.tensor(x, device=place.device) for x in (cu_q, cu_k)))
    check(mask, tensors[: 3 if cu_q[-1] == 2 and not place.long else 5], options, over)


def test_a_nan_stays_in_its_document(place):
    parts = [Mask.causal(n) for n in ((21, 40, 200, 1, 64) if place.long else (21, 9))]
    check_isolation(HOPPER._replace(device=place.device, dim=264), parts, [1], torch.nan, v_dim=8)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "dims"), [((8, 1), DIMS[0]), ((4, 4), DIMS[1])])
def test_several_whole_panels_and_chunks(heads, dims):
    mask = Mask.documents([8500, 1, 130, 700])
    tensors, options = draw(Place("cuda", 1, True), [], mask.shape, heads, dims)
    first = check(mask, tensors, options)
    again = features.repeat(3, lambda: features.run(mask, tensors, options, "hopper"))
    torch.testing.assert_close(again, first, rtol=0, atol=0)


@each(PLANNED, lambda x: x.backend == "hopper")
@pytest.mark.parametrize("latent", [False, True])
def test_under_a_plan(target, latent):
    target, mask = target._replace(dim=576), Mask.documents([1500, 37, 700])
    options = {"how": with_shared_values, "v_dim": 512} if latent else {}
    target.check(mask, mask.to_dense(), *target.draw(mask.shape, (8, 2), 512), **options)


@pytest.mark.parametrize("heads", [(32, 4), (128, 1), (7, 1), (67, 1), (16, 16)])
@pytest.mark.parametrize("tokens", [1, 2**14, 2**24])
def test_scratch_memory_stays_below_a_gigabyte(heads, tokens):
    stages = VarlenStages(torch.tensor([[0, 64]], dtype=torch.int32), 64, 64, 64, 0)
    edges = torch.empty(-(-tokens // 128) + 1, device="meta")
    schedule = stages.schedules(wide_launches.BACKWARD_TILING, CPU)[0]._replace(q_edges=edges, k_edges=edges)
    own = wide_launches.chunks(schedule, *heads)
    lists = 4 * own.panels * (wide_launches.STRIP_WORDS * len(edges) + wide_launches.PANEL_WORDS)
    assert 2 * own.tiles * own.heads * 2 * wide_launches.STORED_VALUES + lists < 1e9


@pytest.mark.parametrize(
    ("page", "block", "leaves"), [(1, None, True), (16, None, False), (None, 32, True), (None, 64, False)]
)
def test_auto_leaves_tiny_pages_and_blocks_to_triton_if_that_serves(page, block, leaves):
    q = torch.empty(64, 1, 512, dtype=torch.bfloat16)
    k = q.unflatten(0, (-1, page)) if page else q
    picks = {"indices": torch.zeros(64 // block, 1, 1, dtype=torch.int32), "block": [block] * 2} if block else {}
    for name, refusal, wanted in ("auto", None, leaves), ("auto", "it is absent", False), ("hopper", None, False):
        with Gpu(), mock.patch.object(select.triton, "refusal", return_value=refusal):
            assert select.choose(name, q, k, k, Options(1.0, **picks)) is (select.triton if wanted else hopper)


def test_auto_takes_them_up_to_their_widest_dims():
    q, wider, options = *(torch.empty(1, 1, dim, dtype=torch.bfloat16) for dim in (512, 520)), Options(1.0)
    with Gpu(), mock.patch.object(select.triton, "refusal", return_value=None):
        assert select.choose("auto", q, q, q, options) is hopper
        with pytest.raises(ValueError, match="head dims 520 and 520; it needs multiples of 8 up to 576 and 512"):
            select.choose("hopper", wider, wider, wider, options)
