"""Hopper's kernels for picks by token, against dense fp64 attention: in the emulator, and on a GPU."""

from unittest import mock

import numpy as np
import pytest
import torch

import magi
from magi import Mask
from magi.kernels import hopper, latent
from magi.kernels.hopper import tuning
from magi.kernels.interface import SmMargin
from magi.kernels.schedule import key_lists
from tests import features, oracle, strategies
from tests.kernels.test_picked import options_of, scattered

V_DIM = 512
# Few queries, since the emulator's time grows with them. Their lists have from no key to several steps of keys.
DOCUMENTS = Mask.from_cu_seqlens([0, 3, 5, 6, 7], [0, 300, 370, 371, 371], shape=(9, 380))


def draw(names, shape, heads, dim, dtype=torch.bfloat16, seed=0):
    (q, k, _, *gradients), options = features.draw(names, shape, heads, dims=(dim, V_DIM), dtype=dtype, seed=seed)
    return [q, k, k[..., :V_DIM], *gradients], options | {"v_dim": V_DIM}


def check(device, mask, heads, dim, picks, *, names=(), block=1, groups=1, dtype=torch.bfloat16, seed=0):
    """Through the public function. Rows that no pick uses hold NaN."""
    (tensors, options), dense = draw(names, mask.shape, heads, dim, dtype, seed), mask.to_dense()
    options |= features.draw_picks(mask.shape, (1, block), groups, picks, tensors[0].shape[:-3], seed)
    given = *features.with_nan(tensors[:4], dense, options), tensors[4]
    results = features.run(mask, [x.to(device) for x in given], options, "hopper")
    features.check({name: x.cpu() for name, x in results.items()}, tensors, dense, options)


@pytest.mark.parametrize(
    ("heads", "dim", "picks", "keywords"),
    [
        ((64, 1), 576, 400, {"names": ("sink", "max_logits")}),
        ((16, 1), 512, 400, {"dtype": torch.float16}),
        ((128, 1), 512, 90, {"names": ("sink",)}),
        ((72, 1), 576, 4, {"block": 64, "dtype": torch.float16}),
        ((6, 2), 576, 30, {"groups": 2, "block": 4, "names": ("batch", "max_logits")}),
        ((2, 1), 512, 9, {"groups": 2}),
        ((20, 1), 576, 0, {"names": ("sink",)}),
    ],
)
def test_against_the_oracle(gpu, heads, dim, picks, keywords):
    check(gpu, DOCUMENTS, heads, dim, picks, **keywords)


@pytest.mark.parametrize("shape", [(0, 5), (3, 0)])
def test_without_queries_or_keys(gpu, shape):
    check(gpu, Mask.full(*shape), (16, 1), 576, 2, names=("sink",))


def test_in_parts_and_with_more_keys_than_l2_holds(gpu, monkeypatch):
    monkeypatch.setattr(key_lists, "MOST_ENTRIES", 2000)
    with mock.patch.object(tuning, "SWEEP_ABOVE", 0):
        check(gpu, Mask.causal(11, 330), (16, 1), 576, 400)


def in_stages(device, seed, tokens):
    """As under a plan. Backward takes the stages in any order, and a launch may leave an SM to transfers."""
    rng = np.random.default_rng(seed)
    mask, dense = strategies.random_mask(rng, tokens, square=False) if seed else (DOCUMENTS, DOCUMENTS.to_dense())
    heads, dim = [(16, 1), (24, 1), (40, 1), (80, 1), (32, 2)][seed % 5], (576, 512)[seed % 2]
    stages, rows, columns = scattered(mask, rng, 3)
    keywords = features.draw_picks(mask.shape, 1, heads[1], rng.choice([3, 500]) if seed else 500, seed=seed)
    visible = oracle.picked(dense, heads[0], **keywords)[:, rows][:, :, np.concatenate(columns)]
    (q, k, v, dout, dlse), _ = draw((), visible.shape[1:], heads, dim, seed=seed)
    q, k, v, dout, dlse, sink = (x.to(device) for x in (q, k, v, dout, dlse.float(), torch.randn(heads[0])))
    largest, keywords["indices"] = torch.full_like(sink, -torch.inf), keywords["indices"][rows]
    options = options_of(keywords, heads[1], device, sink=sink, max_logits=largest, shared_latent=True)
    options, keys = options._replace(scale=dim**-0.5), k.split(stages.k_lens)
    side = mock.Mock(cuda_stream=0) if device == "cpu" else torch.cuda.Stream()
    margins = None, SmMargin(1, side), SmMargin(1, side, mock.Mock())

    forward = hopper.forward(q, V_DIM, stages, options)
    for stage, own in enumerate(keys):
        forward.run(stage, *latent.with_values((own,), V_DIM), margin=margins[stage])
    out, lse = forward.finish()
    backward = hopper.backward(q, out, lse, dout, dlse, stages, options.for_backward())
    dk = k.new_empty(k.shape, dtype=torch.float32)
    for stage in rng.permutation(3).tolist():
        latent.key_gradients(backward, stage, (keys[stage],), V_DIM, (dk.split(stages.k_lens)[stage],), margins[stage])

    results = {"out": out, "lse": lse, "max_logits": largest, "dq": backward.finish(), "dk": dk.to(k.dtype)}
    oracle.check(results | {"dsink": backward.dsink.sum(0)}, q, k, v, visible, dout, dlse, sink=sink, v_dim=V_DIM)
    assert margins[2].launched.call_count == 2 * (len(q) > 0)


def test_stages(gpu, request):
    long = gpu == "cuda" or request.config.getoption("long")
    for seed in range(30 if long else 3):
        in_stages(gpu, seed, 300 if gpu == "cuda" else 24)


def test_rows_that_are_billions_of_elements_apart(request, device):
    mask, stride = Mask.full(3, 70), 2**31 // 64
    tensors, options = draw((), mask.shape, (16, 1), 576)
    options |= features.draw_picks(mask.shape, 1, 1, 200)
    memory = torch.empty(70 * stride, dtype=torch.bfloat16, device=device)  # A CPU provides only the pages in use.
    request.getfixturevalue("gpu")
    q, k, dout = (
        memory.as_strided(x.shape, (step * stride, 640, 1), start).copy_(x)
        for x, step, start in ((tensors[0], 33, 2**14), (tensors[1], 1, 0), (tensors[3], 34, 2**15))
    )
    results = features.run(mask, [q, k, k[..., :V_DIM], dout, tensors[4].to(device)], options, "hopper")
    features.check({name: x.cpu() for name, x in results.items()}, tensors, mask.to_dense(), options)


def test_a_nan_stays_in_its_document(gpu):
    tensors, options = draw((), DOCUMENTS.shape, (16, 1), 576)
    options |= features.draw_picks(DOCUMENTS.shape, 1, 1, 300)
    given = [x.to(gpu, copy=True) for x in tensors]
    given[0][:3] = given[1][:300] = given[3][:3] = torch.nan
    results = {name: x.cpu() for name, x in features.run(DOCUMENTS, given, options, "hopper").items()}
    rest = {name: x[300:] if name in ("dk", "dv") else x[3:] for name, x in results.items()}
    visible = oracle.picked(DOCUMENTS.to_dense(), 16, options["indices"])[:, 3:, 300:]
    q, k, v, dout, dlse = (x[start:] for x, start in zip(tensors, (3, 300, 300, 3, 3), strict=True))
    oracle.check(rest, q, k, v, visible, dout, dlse, v_dim=V_DIM)


def test_keys_past_a_list_s_end_stay_hidden_when_all_logits_are_far_below_zero(gpu):
    """Such a key's score is 0, so its P would overflow."""
    mask = Mask.full(2, 70)
    tensors, options = draw((), mask.shape, (16, 1), 576)
    tensors[0][..., -1], tensors[1][..., -1] = 64, -64
    options |= features.draw_picks(mask.shape, 1, 1, 20)
    results = features.run(mask, [x.to(gpu) for x in tensors], options, "hopper")
    features.check({name: x.cpu() for name, x in results.items()}, tensors, mask.to_dense(), options)


@pytest.mark.parametrize(("keys", "scale", "gradient"), [(512, None, 2**-12), (3, 1e-6, 1), (70, 2.0, 1)])
def test_fp16_keeps_small_gradients_and_takes_any_scale(gpu, keys, scale, gradient):
    mask = Mask.full(1, keys)
    (q, k, v, dout, _), options = draw((), mask.shape, (16, 1), 576, torch.float16)
    tensors, options = [q, k, v, dout * gradient], options | {"scale": scale}
    options |= {"indices": torch.arange(keys)[None, None], "block": 1}
    results = features.run(mask, [x.to(gpu) for x in tensors], options, "hopper")
    features.check({name: x.cpu() for name, x in results.items()}, tensors, mask.to_dense(), options)


def test_what_it_refuses(gpu):
    q, mask = torch.zeros(2, 1, 576, dtype=torch.bfloat16, device=gpu), Mask.full(2, 2)
    keywords = {"indices": torch.zeros(2, 1, 1, dtype=torch.int32, device=gpu), "backend": "hopper"}
    for v, more, reason in [
        (q[..., :V_DIM], {}, "it needs a shared latent: head dim 576 or 512, v=None and v_dim=512"),
        (None, {"v_dim": 256}, "it needs a shared latent"),
        (None, {"v_dim": V_DIM, "deterministic": True, "softcap": 9.0}, "it has no deterministic or softcap"),
    ]:
        with pytest.raises(ValueError, match=f"with query blocks of 1 {reason}"):
            magi.attention(q, q, v, mask, **keywords, **more)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "dim", "keys"), [(64, 576, 3000), (128, 512, 3000), (16, 576, 24_000)])
def test_on_every_sm_and_with_the_same_bits_in_forward(heads, dim, keys):
    mask = Mask.from_cu_seqlens([0, 400, 403, 450], [0, keys - 200, keys - 197, keys])
    tensors, options = draw(("sink", "max_logits"), mask.shape, (heads, 1), dim)
    tensors, options = [x.cuda() for x in tensors], options | features.draw_picks(mask.shape, 1, 1, 2048)
    features.repeat(3, lambda: features.run(mask, tensors[:3], options, "hopper"))
    features.check(features.run(mask, tensors, options, "hopper"), tensors, mask.to_dense(), options)


@pytest.mark.gpu
def test_a_graph_replays_with_new_picks():
    tensors, options = draw(("sink",), DOCUMENTS.shape, (64, 1), 576)
    tensors, options = [x.cuda() for x in tensors], options | features.draw_picks(DOCUMENTS.shape, 1, 1, 200)
    options, graph = features.to("cuda", options), torch.cuda.CUDAGraph()

    def attend(q, k, _, sink):
        return features.attend(q, k, None, DOCUMENTS, backend="hopper", **options | {"sink": sink})

    oracle.differentiate(attend, *tensors, sink=options["sink"])
    with torch.cuda.graph(graph):
        results = oracle.differentiate(attend, *tensors, sink=options["sink"])
    options["indices"].copy_(features.draw_picks(DOCUMENTS.shape, 1, 1, 200, seed=1)["indices"])
    graph.replay()
    features.check(results, tensors, DOCUMENTS.to_dense(), options)
