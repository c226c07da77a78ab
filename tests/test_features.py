"""The options of `magi.attention` on one device, against dense fp64 attention."""

import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import magi
from magi import Mask
from magi.kernels import select, torch_backend, triton
from magi.kernels.hopper import library
from tests import features, oracle, strategies
from tests.features import FEATURES, attend_in_checkpoint
from tests.kernels import triton_hosts
from tests.targets import CPU, HOPPER, ON_CPU, ON_HOPPER, TORCH_ON_CUDA, assert_same, gpu

TARGETS = [ON_CPU, ON_HOPPER, TORCH_ON_CUDA]


def draw(target, names, shape, heads=(4, 2), seed=0):
    """Leaves out the features that the target lacks."""
    names = set(names) & set(FEATURES[:4] if target == HOPPER else FEATURES)
    dims = target.dim, target.dim if target == HOPPER else 8
    tensors, options = features.draw(names, shape, heads, dims=dims, dtype=target.dtype, seed=seed)
    return [x.to(target.device) for x in tensors], options


def check(target, mask, dense, tensors, options):
    results = features.run(mask, tensors, options, target.backend)
    features.check(results, tensors, dense, options, target.device)
    return results


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", range(2 ** len(FEATURES)))
def test_every_combination(target, seed):
    rng = np.random.default_rng(seed)
    names = [name for bit, name in enumerate(FEATURES) if seed >> bit & 1]
    if target.backend == "torch":
        target = target._replace(dtype=[torch.float64, torch.float32, torch.float16, torch.bfloat16][rng.integers(4)])
    mask, dense = strategies.random_mask(rng, int(rng.integers(1, 300)), square=False)
    heads = [(4, 2), (3, 3), (6, 1)][rng.integers(3)]
    tensors, options = draw(target, names, mask.shape, heads, int(rng.integers(1000)))
    check(target, mask, dense, tensors[: rng.integers(4, 6)], options)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", [(0, 0), (0, 5), (5, 0), (5, 5)])
def test_nothing_visible(target, shape):
    for names in FEATURES, ["batch"]:
        check(target, Mask.from_slices([], shape=shape), np.zeros(shape, bool), *draw(target, names, shape))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("length", [5, 128])
def test_nan_in_padding(target, length):
    used = [(start, start + 3) for start in range(0, 512, length)]
    mask = Mask.from_ranges(used, used, shape=(515, 515))
    padding = torch.from_numpy(~mask.to_dense().any(axis=0)).to(target.device)
    (clean, options), (dirty, _) = (draw(target, FEATURES, mask.shape) for _ in range(2))
    for with_zeros, with_nan in zip(clean, dirty, strict=True):
        with_zeros[:, padding], with_nan[:, padding] = 0, torch.nan
    features.check(features.run(mask, dirty, options, target.backend), clean, mask.to_dense(), options, target.device)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("factor", [4, 32])
def test_large_scores_and_sinks(target, factor):
    (q, k, *rest), options = draw(target, ["sink", "max_logits"], (200, 200))
    options["sink"] = options["sink"] * factor**2
    check(target, Mask.causal(200), np.tri(200, dtype=bool), [q * factor, k * factor, *rest], options)


def on_triton(device):
    """In the type and dims of the Triton back end's own test of its options, so that a GPU compiles no more."""
    if device == "cpu":
        triton_hosts.pretend(90, 1)
        triton.refusal = lambda *_: None
    used = [(0, 30), (33, 40), (41, 70)]
    mask = Mask.from_ranges(used, used, shape=(75, 72))
    tensors, options = features.draw(FEATURES, mask.shape, (2, 1), dims=(40, 24), dtype=torch.float16, seed=3)
    blind, unseen = (torch.from_numpy(~mask.to_dense().any(axis=axis)).nonzero()[:, 0] for axis in (1, 0))
    dirty = [x.index_fill(1, rows, torch.nan) for x, rows in zip(tensors, (blind, unseen, unseen, blind), strict=False)]
    results = features.run(mask, [x.to(device) for x in (*dirty, tensors[4])], options, "triton")
    features.check(results, tensors, mask.to_dense(), options, device)


def test_all_features_in_triton_s_interpreter():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), triton_hosts.start_interpreter) as process:
        process.submit(on_triton, "cpu").result()


@gpu
def test_all_features_on_triton():
    on_triton("cuda")


def test_alibi_counts_from_the_last_query_at_the_last_key():
    q, k, v, *_ = CPU.draw((3, 2), (1, 1))
    _, lse, _ = features.attend(0 * q, k, v, Mask.full(3, 2), alibi_slopes=torch.tensor([2.0]).log(), stats="lse")
    torch.testing.assert_close(lse.exp()[:, 0], torch.tensor([1 / 2 + 1 / 4, 1 + 1 / 2, 1 / 2 + 1]))


def test_max_logits_leave_out_sinks_and_hidden_pairs_and_have_no_gradient():
    q, k = torch.ones(2, 1, 1, requires_grad=True), torch.tensor([-3.0, -2.0, 9.0]).view(3, 1, 1)
    mask = Mask.from_dense(np.tri(2, 3, dtype=bool))
    _, stats = magi.attention(q, k, k, mask, sink=torch.tensor([5.0]), stats="max_logits")
    assert stats.max_logits.tolist() == [-2] and not stats.max_logits.requires_grad


@pytest.mark.parametrize("sink", [torch.full((4,), -torch.inf), torch.zeros(0, 4)])
def test_absent_sinks_change_nothing(sink):
    mask, tensors = Mask.causal(30, 10), CPU.draw((30, 10))
    results = features.run(mask, tensors, {"sink": sink, "stats": "lse"})
    assert not results.pop("dsink").any()
    torch.testing.assert_close(results, CPU.run(mask, *tensors), rtol=0, atol=0)


def test_an_fp32_sink_trains_alone_under_large_fp16_gradients():
    q, k, v, *_ = CPU._replace(dtype=torch.float16).draw((20, 20))
    v, sink = torch.full_like(v, 1000), torch.zeros(4, requires_grad=True)
    magi.attention(q, k, v, Mask.causal(20), sink=sink).backward(dout := torch.full_like(q, 1000))
    wanted = oracle.reference(q, k, v, np.tri(20, dtype=bool), dout, sink=sink)["dsink"]
    torch.testing.assert_close(sink.grad, wanted.float(), rtol=2e-3, atol=0)


def test_a_frozen_sink_leaves_the_other_gradients_right():
    mask, (tensors, options) = Mask.causal(30, 20), draw(CPU, ["sink"], (30, 20))
    results = oracle.differentiate(CPU.attend(mask, sink=options["sink"]), *tensors)
    features.check(results, tensors, mask.to_dense(), options)


def test_a_sink_s_second_derivative_raises():
    q, k, v, *_ = CPU.draw((5, 3), (2, 1))
    sink = torch.randn(2, 2, requires_grad=True)
    (dsink,) = torch.autograd.grad(magi.attention(q, k, v, Mask.causal(5, 3), sink=sink).sum(), sink, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        dsink.sum().backward()


@pytest.mark.parametrize("names", [["batch"], ["batch", "alibi_slopes"]])
def test_a_batch_may_have_any_strides_and_its_results_are_contiguous(names):
    (q, k, v, *gradients), options = draw(CPU, names, (40, 50))
    q, k, v = q.transpose(1, 2).contiguous().transpose(1, 2), k[:1].expand_as(k), v.transpose(0, 1).contiguous()
    results = check(CPU, Mask.causal(40, 50), np.tri(40, 50, 10, bool), [q, k, v.transpose(0, 1), *gradients], options)
    assert results["out"].is_contiguous() and results["lse"].is_contiguous()


def survivors(rate, tokens=256, attention=magi.attention):
    """Dropout's factors, [batch, queries, heads, keys], as a user can see them: each key's value marks that key."""
    q, v = torch.zeros(2, tokens, 2, 1), torch.eye(tokens)[:, None].expand(2, -1, 1, -1)
    return attention(q, q[:, :, :1], v, Mask.full(tokens), dropout=rate) * tokens


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_is_unbiased_and_independent(rate):
    torch.manual_seed(0)
    calls = torch.stack([survivors(rate), survivors(rate)]).double()
    assert calls.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])

    def is_noise(x):
        return abs(x.mean()) < 4.5 * x.std() / x.numel() ** 0.5

    noise = calls - 1
    assert is_noise(noise) and is_noise(noise * noise.transpose(2, 4))
    for dim, shift in [(0, 1), (1, 1), (3, 1), *itertools.product((2, 4), (1, 2, 16, 128))]:
        kept = noise.shape[dim] - shift
        assert is_noise(noise.narrow(dim, 0, kept) * noise.narrow(dim, shift, kept)), (dim, shift)
    corners = [noise[:, :, row::2, :, key::2] for row in (0, 1) for key in (0, 1)]
    assert is_noise(torch.stack(corners).prod(0))


@pytest.mark.parametrize("target", [ON_CPU, TORCH_ON_CUDA])
@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_repeats_under_recomputation(target, reentrant):
    (*inputs, dout, _), options = draw(target, ["dropout"], (50, 50))
    q, k, v = (x.requires_grad_() for x in inputs)
    torch.manual_seed(features.SEED)
    out = checkpoint(
        lambda *x: magi.attention(*x, Mask.causal(50), dropout=0.3, backend="torch"), q, k, v, use_reentrant=reentrant
    )
    out.backward(dout)
    results = {"out": out, "dq": q.grad, "dk": k.grad, "dv": v.grad}
    features.check(results, [q, k, v, dout], np.tri(50, dtype=bool), options, target.device)


def test_a_call_without_dropout_draws_no_random_numbers():
    tensors, options = draw(CPU, set(FEATURES) - {"dropout"}, (8, 8))
    state = torch.get_rng_state()
    magi.attention(*tensors[:3], Mask.causal(8), **options)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("function", [features.attend, attend_in_checkpoint])
@pytest.mark.parametrize("names", [FEATURES, ["batch", "sink", "max_logits"]])
def test_a_new_mask_does_not_recompile(names, function):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for stance, lengths, seed in ("default", [40], 1), ("fail_on_recompile", [10, 30], 7):
        mask, (tensors, options) = Mask.documents(lengths), draw(CPU, names, (40, 40), seed=seed)
        with torch.compiler.set_stance(stance):
            results = features.run(mask, tensors, options, function=compiled)
        features.check(results, tensors, mask.to_dense(), options)


def test_one_dynamic_graph_serves_all_lengths_and_batches_under_autocast():
    torch.compiler.reset()
    compiled = torch.compile(features.attend, fullgraph=True, backend="aot_eager", dynamic=True)
    target = CPU._replace(dtype=torch.bfloat16)
    for stance, tokens, seed in ("default", 20, 4), ("fail_on_recompile", 33, 0):
        (q, *rest), options = draw(target, ["batch", "sink"], (tokens, tokens), (10, 5), seed)
        with torch.compiler.set_stance(stance), torch.autocast("cpu"):
            results = features.run(Mask.causal(tokens), [q.float(), *rest], options, function=compiled)
        features.check(results | {"dq": results["dq"].bfloat16()}, [q, *rest], np.tri(tokens, dtype=bool), options)


def test_inductor_drops_the_same_pairs_in_backward_and_others_in_the_next_call():
    """Inductor has a generator of its own, so the pairs are read from the results."""

    def two_layers(q, v, mask):
        def layer(v):
            return magi.attention(q, q, v, mask, dropout=0.5, sink=q.new_zeros(1), stats="max_logits")[0].sin()

        return [checkpoint(layer, v, use_reentrant=False), layer(v)]

    compiled = torch.compile(two_layers, fullgraph=True)
    q, v = torch.zeros(32, 1, 1), torch.eye(32)[:, None].requires_grad_()
    seen = set()
    for _ in range(2):
        outs, douts = compiled(q, v, Mask.full(32)), torch.randn(2, 32, 1, 32)
        weights = [out.detach()[:, 0].asin() for out in outs]
        wanted = sum(w.T @ (dout[:, 0] * w.cos()) for w, dout in zip(weights, douts, strict=True))
        torch.testing.assert_close(torch.autograd.grad(outs, v, list(douts))[0][:, 0], wanted)
        seen |= {w.numpy().tobytes() for w in weights}
    assert len(seen) == 4


@pytest.mark.parametrize("target", [ON_HOPPER, TORCH_ON_CUDA])
def test_a_replayed_graph_takes_new_values_and_new_random_numbers(target):
    mask = Mask.documents([170, 130])
    (static, options), (fresh, _) = (draw(target, FEATURES, mask.shape, seed=seed) for seed in (1, 7))
    options = features.to("cuda", options)
    wanted = features.run(mask, fresh, options, target.backend)
    others = {name: value for name, value in options.items() if name != "sink"}

    def attend(q, k, v, sink):
        return features.attend(q, k, v, mask, sink=sink, backend=target.backend, **others)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = oracle.differentiate(attend, *static, sink=options["sink"])
    for x, values in zip(static, fresh, strict=True):
        x.copy_(values)
    torch.manual_seed(features.SEED)
    graph.replay()
    assert_same(results, wanted)
    graph.replay()
    assert torch.equal(results["out"], wanted["out"]) == ("dropout" not in options)


@pytest.fixture
def passes(monkeypatch):
    """Puts first a back end with Hopper's refusals of options, and lists whether its passes are deterministic."""
    ran, like = [], SimpleNamespace(is_cuda=True, get_device=int, dtype=torch.bfloat16, shape=(1, 1, 128), ndim=3)
    backend = SimpleNamespace(
        SERVES=library.SERVES,
        PERSISTENT=True,
        refusal=lambda q, k, v: library.refusal(like, like, like),
        forward=lambda *x: ran.append(x[-1].deterministic) or torch_backend.forward(*x),
        backward=lambda *x: ran.append(x[-1].deterministic) or torch_backend.backward(*x),
    )
    monkeypatch.setattr(library, "_device_refusal", lambda index: None)
    monkeypatch.setattr(select, "BACKENDS", {"hopper": backend, "torch": torch_backend})
    return ran


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("name", FEATURES)
def test_a_call_takes_the_first_back_end_that_serves_it(passes, name, planned):
    tensors, options = draw(CPU, [name], (8, 8))
    over = magi.plan(Mask.causal(8), heads=(4, 2), head_dim=16) if planned else Mask.causal(8)
    features.run(over, tensors, options, "auto")
    assert len(passes) == 2 * (name in FEATURES[:4])
    if not passes:
        with pytest.raises(ValueError, match=f"'hopper', which cannot serve this call.*{name}"):
            features.run(over, tensors, options, "hopper")
        assert not passes


@pytest.mark.parametrize("argument", [None, False])
def test_deterministic_follows_torch_unless_given(passes, argument):
    tensors, options = draw(CPU, [], (8, 8))
    torch.use_deterministic_algorithms(True)
    try:
        features.run(Mask.causal(8), tensors, options | {"deterministic": argument}, "auto")
    finally:
        torch.use_deterministic_algorithms(False)
    assert passes == [argument is None] * 2
