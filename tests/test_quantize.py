"""`quantize`: how close it is to fp64, that its lse is true, and that Hopper and the torch back end agree."""

import numpy as np
import pytest
import torch

import magi
from magi import Mask
from magi.comm.native.transport import NativeTransport
from magi.comm.torch_transport import TorchTransport
from magi.kernels.hopper import heuristics
from magi.kernels.interface import Options
from magi.kernels.quantization import HostDocuments, start_quantized
from magi.kernels.schedule.documents import Runs, find_documents
from magi.kernels.schedule.stages import HostStages, Origin
from magi.kernels.select import BACKENDS
from tests import features, oracle, ranks, strategies
from tests.parallel.cases import KINDS, assemble, in_head_chunks, share

each_format = pytest.mark.parametrize("quantize", ["int8", "fp8"])
each_dim = pytest.mark.parametrize("dim", [64, 128])


def draw(shape, heads=(4, 2), dim=64, dtype=torch.bfloat16, seed=0, names=()):
    """q, k and v, with an offset in k and columns of v that differ in size; and the options."""
    (q, k, v, *_), options = features.draw(names, shape, heads, dims=(dim, dim), dtype=dtype, seed=seed)
    return [q, k + torch.linspace(-3, 3, dim).to(dtype), v * torch.logspace(-1, 1, dim).to(dtype)], options


def attend(tensors, over, device="cpu", backend=None, **options):
    backend = backend or ("torch" if device == "cpu" else "hopper")
    options = {"stats": "lse"} | features.to(device, options)
    results = features.attend(*(x.to(device) for x in tensors), over, backend=backend, **options)
    return {name: x.cpu() for name, x in zip(("out", "lse", "max_logits"), results, strict=True) if x is not None}


def exact(tensors, dense, options=None):
    return oracle.reference(*tensors, dense, sink=(options or {}).get("sink"))


def cosine(x, y):
    return float(torch.cosine_similarity(x.double().flatten(), y.double().flatten(), dim=0))


def check(results, wanted, error, lse_error):
    """Each row's error relative to its size; the logits' absolute error; and rows without keys exactly."""
    out, true_out = results["out"].double(), wanted["out"].double()
    assert ((out - true_out).norm(dim=-1) <= error * true_out.norm(dim=-1)).all()
    for name in results.keys() - {"out"}:
        torch.testing.assert_close(results[name].double(), wanted[name].double(), rtol=0, atol=lse_error, msg=name)


def check_rounded(results, wanted, quantize):
    """With the errors that this format may have against fp64."""
    check(results, wanted, 0.3, 0.08 if quantize == "int8" else 0.25)


@each_dim
@pytest.mark.parametrize("kind", ["full", "causal"])
@pytest.mark.parametrize(("quantize", "least"), [("int8", 0.999), ("fp8", 0.997)])
def test_cosine_to_fp64_on_normal_inputs_and_with_outliers_in_k(device, quantize, least, kind, dim):
    mask = getattr(Mask, kind)(4096 if device == "cuda" else 1024)
    q, k, v, *_ = features.draw([], mask.shape, (2, 1), dims=(dim, dim), dtype=torch.bfloat16)[0]
    loud = k.float()
    loud[..., [3, 17, 40, 62]] *= 10
    for keys, wanted in (k, least), ((loud + 20).bfloat16(), 0.99):
        true = exact([x.to(device) for x in (q, keys, v)], mask.to_dense())["out"].cpu()
        found = cosine(attend([q, keys, v], mask, device, quantize=quantize)["out"], true)
        print(f"cosine {found:.5f}")
        assert wanted <= found < 0.9999  # The second shows that it did run in 8 bits.


def random_case(seed, dim):
    rng = np.random.default_rng([seed, dim])
    mask, dense = strategies.random_mask(rng, int(rng.integers(1, 900)), square=False)
    heads, dtype = [(4, 2), (3, 3), (7, 1), (8, 1)][rng.integers(4)], [torch.bfloat16, torch.half][seed % 2]
    names = [name for name in ("sink", "max_logits", "batch") if rng.random() < 0.4]
    return mask, dense, *draw(mask.shape, heads, dim, dtype, seed, names)


@each_format
@each_dim
@pytest.mark.parametrize("seed", range(12))
def test_random_masks_stay_close_whatever_unused_rows_hold(device, quantize, dim, seed):
    mask, dense, tensors, options = random_case(seed, dim)
    results = attend(tensors, mask, device, quantize=quantize, **options)
    check_rounded(results, exact(tensors, dense, options), quantize)

    unused = (torch.tensor(~dense.any(axis=axis))[:, None, None] for axis in (1, 0, 0))
    poisoned = [x.masked_fill(rows, torch.nan) for x, rows in zip(tensors, unused, strict=True)]
    torch.testing.assert_close(attend(poisoned, mask, device, quantize=quantize, **options), results, rtol=0, atol=0)


def check_hopper(tensors, mask, **options):
    """They differ by an accumulator's 13 bits, and where a rounding tips: that of a weight moves lse by up to 0.04."""
    results, wanted = (attend(tensors, mask, "cuda", backend, **options) for backend in ("hopper", "torch"))
    check(results, wanted, 0.1, 0.05)
    assert not results["out"].any() or cosine(results["out"], wanted["out"]) > 0.99995


@pytest.mark.gpu
@each_format
@each_dim
@pytest.mark.parametrize("seed", range(16))
def test_hopper_has_the_arithmetic_of_the_torch_back_end(quantize, dim, seed, monkeypatch):
    monkeypatch.setattr(heuristics, "pack_size", lambda *_: 2 ** (seed // 2 % 4))
    mask, _, tensors, options = random_case(100 + seed, dim)
    check_hopper(tensors, mask, quantize=quantize, **options)


@pytest.mark.gpu
@each_format
@each_dim
@pytest.mark.parametrize(
    "mask", [Mask.causal(3, 40000), Mask.documents([3000, 1, 130, 900] * 2)], ids=["split-kv", "many"]
)
def test_hopper_with_split_keys_and_with_many_work_tiles_a_cta(quantize, dim, mask):
    tensors, _ = draw(mask.shape, (8, 2), dim)
    check_hopper([tensors[0], tensors[1], tensors[2] + 5], mask, quantize=quantize)


@each_format
def test_results_merge_by_their_lse(device, quantize):
    (q, k, v), _ = draw((200, 600))
    k[300:] += 0.25  # Each half loses another mean.
    split_by_keys = [
        attend([q, k[rows], v[rows]], Mask.full(200, 300), device, quantize=quantize)
        for rows in (slice(300), slice(300, 600))
    ]
    out, lse = magi.merge(*split_by_keys[0].values(), *split_by_keys[1].values())
    check({"out": out, "lse": lse}, exact([q, k, v], np.ones((200, 600), bool)), 0.2, 0.05)


@each_format
def test_many_small_weights_beside_a_large_one_still_count(device, quantize):
    q, k, v = torch.ones(1, 1, 64), torch.zeros(20000, 1, 64), torch.ones(20000, 1, 64)
    k[0], v[0] = 14 / 8, 0  # Its weight is e^14 times the others'.
    tensors = [x.bfloat16() for x in (q, k, v)]
    check(
        attend(tensors, Mask.full(1, 20000), device, quantize=quantize),
        exact(tensors, np.ones((1, 20000), bool)),
        0.03,
        0.01,
    )


@each_format
def test_zeros_give_equal_weights(device, quantize):
    q, v = torch.zeros(300, 2, 128).half(), torch.full((300, 2, 128), 1000.0).half()
    v[..., 5] = 0
    results = attend([q, q, v], Mask.documents([300], window=3), device, quantize=quantize)
    torch.testing.assert_close(results["out"], v)
    torch.testing.assert_close(results["lse"].exp(), torch.arange(1.0, 301).clamp(max=3)[:, None].expand(-1, 2))


@each_format
@pytest.mark.parametrize("which", range(3))
def test_a_nan_in_a_used_row_is_not_lost(device, quantize, which):
    tensors, _ = draw((150, 150))
    tensors[which][7, 0, 3] = torch.nan
    assert attend(tensors, Mask.causal(150), device, quantize=quantize)["out"][7, 0].isnan().any()


def relative_error(out, true):
    return float((out.double() - true).norm() / true.norm())


@each_format
@pytest.mark.parametrize("lengths", [[256, 256], [200, 30, 282], [40, 50, 1, 64, 9]], ids=str)
@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("factor", [100, torch.inf, torch.nan])
def test_a_document_changes_no_bit_of_another(device, quantize, lengths, which, factor):
    mask = Mask.documents(lengths).pad(3)
    tensors, _ = draw(mask.shape)
    clean, rows = attend(tensors, mask, device, quantize=quantize), range(lengths[0], sum(lengths[:2]))
    tensors[which][rows[-1]] *= factor
    dirty, others = attend(tensors, mask, device, quantize=quantize), np.delete(np.arange(mask.shape[0]), rows)
    assert all(torch.equal(dirty[name][others], x[others]) for name, x in clean.items())
    assert dirty["out"][rows[-1]].isfinite().all() == (factor == 100)


@each_format
def test_keys_that_only_other_ranks_see_set_no_scale(device, quantize):
    """This rank has all keys and every other query. Key 290 is the second document's, in a tile of the first."""
    k_edges, rows = np.cumsum([0, 200, 100] + [2] * 20), np.arange(0, 22, 2)
    whole = Mask.from_cu_seqlens(np.arange(23), k_edges, causal=False)
    runs = Runs(rows, np.ones_like(rows)), [Runs(k_edges[:1], k_edges[-1:])]
    origin = Origin(whole.slices, whole.shape, find_documents(whole.slices), *runs)
    stages = HostStages([Mask.from_dense(whole.to_dense()[rows])], origin)
    q, k, v = (x.to(device) for x in draw((11, k_edges[-1]), (8, 8))[0])
    backend, documents = (
        BACKENDS["torch" if device == "cpu" else "hopper"],
        HostDocuments(stages).tables(stages, q.device),
    )

    def first_row(k):
        forward, keys = start_quantized(backend, stages, documents, (q, k, v), Options(0.125, quantize=quantize))
        forward.run(0, *keys)
        return forward.finish()[0][0]

    louder = k.clone()
    louder[290] *= 100
    assert torch.equal(first_row(louder), first_row(k))


@each_format
def test_a_sample_changes_no_bit_of_another(device, quantize):
    tensors = [x.unflatten(0, (4, 50)) for x in draw((200, 200))[0]]
    clean = attend(tensors, Mask.causal(50), device, quantize=quantize)["out"]
    tensors[1][1] *= 100
    tensors[2][1, 7] = torch.nan
    dirty = attend(tensors, Mask.causal(50), device, quantize=quantize)["out"]
    assert torch.equal(dirty[[0, 2, 3]], clean[[0, 2, 3]]) and dirty[1, 7].isnan().all()


@each_format
@pytest.mark.parametrize("factor", [100, 1e4, 1e8])
@pytest.mark.parametrize("loud", [1, 128])
def test_large_keys_harm_only_the_rows_that_see_their_tile(device, quantize, factor, loud):
    mask, (tensors, _) = Mask.causal(512), draw((512, 512))
    true = exact(tensors, mask.to_dense())["out"][:384]
    usual = relative_error(attend(tensors, mask, device, quantize=quantize)["out"][:384], true)
    tensors[1][-loud:] *= factor
    assert relative_error(attend(tensors, mask, device, quantize=quantize)["out"][:384], true) < 1.05 * usual


@each_format
def test_each_document_has_its_own_mean_and_scales(device, quantize):
    lengths = torch.tensor([300, 20, 64, 1, 45, 130, 33])
    mask, ((q, k, v), _) = Mask.documents(lengths), draw((int(lengths.sum()),) * 2)
    sizes, offsets = (x.repeat_interleave(lengths)[:, None, None] for x in (8.0 ** torch.arange(7), torch.arange(7)))
    tensors = [x.bfloat16() for x in (q / sizes, (k + 6 * offsets) * sizes, v / sizes**2)]
    check({"out": attend(tensors, mask, device, quantize=quantize)["out"]}, exact(tensors, mask.to_dense()), 0.3, 0)


@each_format
def test_it_compiles(device, quantize):
    tensors, mask = [x.to(device) for x in draw((150, 150))[0]], Mask.causal(150)
    compiled = torch.compile(magi.attention, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*tensors, mask, quantize=quantize), magi.attention(*tensors, mask, quantize=quantize))


def run_planned(group, device, listed):
    """Each case's rows, and the types that this rank has sent."""
    results, sent = [], []
    with pytest.MonkeyPatch.context() as patch:
        for kind in TorchTransport, NativeTransport:
            patch.setattr(kind, "cast", lambda self, x, *rest, cast=kind.cast: sent.extend(x) or cast(self, x, *rest))
        for mask, (q, k, v), options, arguments in listed:
            plan = magi.plan(mask, group, heads=(q.shape[1], k.shape[1]), head_dim=q.shape[2], **arguments)
            tensors = [plan.dispatch(q), plan.keys.dispatch(k), plan.keys.dispatch(v)]
            if device.type == "cuda":  # The trial of "auto" sends types of its own.
                attend(tensors, plan, device.type, **options)
            sent.clear()
            local = attend(tensors, plan, device.type, **options)
            results.append((share(plan, local), {x.dtype for x in sent}))
    return results


PLANNED_KINDS = [KINDS[kind] for kind in ("stages", "nodes", "uneven-heads", "more-ranks-than-key-heads")]


@each_format
def test_ranks_share_their_scales_and_send_bytes(device, quantize):
    mask = Mask.documents([500, 37, 131]).pad(9)
    listed = []
    for seed, (heads, arguments) in enumerate([*PLANNED_KINDS, ((12, 4), in_head_chunks(4))]):
        (q, k, v), options = draw(mask.shape, heads, 64 << seed % 2, seed=seed, names=["sink"] * (seed > 2))
        k += torch.linspace(0, 2, len(k))[:, None, None]  # So each rank's own mean would be another.
        k[-9:] = v[-9:] = torch.nan
        listed.append((mask, [q, k, v], options | {"quantize": quantize}, arguments))
    by_case = zip(*ranks.run(4, run_planned, listed, device=device), strict=True)
    for (_, tensors, options, arguments), by_rank in zip(listed, by_case, strict=True):
        shares, types = zip(*by_rank, strict=True)
        results, alone = assemble(shares), attend(tensors, mask, device, **options)
        check(results, alone, 0.15, 0.08)
        true = exact([x.nan_to_num(0) for x in tensors], mask.to_dense(), options)
        assert relative_error(results["out"], true["out"]) < 1.05 * relative_error(alone["out"], true["out"])
        # Key scales, statistics and lse are fp32. The head exchange comes before the rounding.
        ulysses_size, wanted = arguments["head_parallel"], {torch.float32}
        wanted |= {torch.uint8, torch.int8 if quantize == "int8" else torch.uint8} if ulysses_size < 4 else set()
        assert set().union(*types) == wanted | ({torch.bfloat16} if ulysses_size > 1 else set())


@each_format
@pytest.mark.parametrize("cross", [False, True], ids=["self", "cross"])
def test_under_a_plan_a_document_changes_no_bit_of_another(device, quantize, cross):
    """Under cross attention, some ranks have a document's queries and none of its keys."""
    q_edges = np.cumsum([0, 150, 30, 7, 64, 1, 50, 40, 300, 20])
    k_edges = np.cumsum([0, 500, 9, 60, 300, 64, 1, 33, 20, 70]) if cross else q_edges
    mask, listed = Mask.from_cu_seqlens(q_edges, k_edges, causal=not cross), []
    for heads, arguments in PLANNED_KINDS:
        clean, _ = draw(mask.shape, heads)
        dirty = [x.clone() for x in clean]
        dirty[1][k_edges[1] - 1] *= 100
        dirty[2][k_edges[5]] = torch.nan
        listed += [(mask, tensors, {"quantize": quantize}, arguments) for tensors in (clean, dirty)]
    results = [
        assemble([x for x, _ in by_rank])
        for by_rank in zip(*ranks.run(4, run_planned, listed, device=device), strict=True)
    ]
    others = np.r_[q_edges[1] : q_edges[5], q_edges[6] : q_edges[-1]]
    for (_, tensors, *_), clean, dirty in zip(listed[::2], results[::2], results[1::2], strict=True):
        check_rounded(clean, exact(tensors, mask.to_dense()), quantize)
        assert all(torch.equal(dirty[name][others], x[others]) for name, x in clean.items())
        assert dirty["out"][q_edges[6] - 1].isnan().all()


@each_format
def test_documents_within_one_rank_need_no_traffic(quantize):
    mask = Mask.documents([100, 28] * 4)
    arguments = {"placement": "contiguous", "head_parallel": 1}
    listed = [(mask, draw(mask.shape)[0], {"quantize": quantize}, arguments)]
    assert [types for ((_, types),) in ranks.run(4, run_planned, listed)] == [set()] * 4


@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        (None, {"quantize": "int4"}, ValueError, "quantize is 'int4'; it must be None or one of"),
        (None, {"quantize": True}, ValueError, "quantize is True"),
        (torch.Tensor.float, {}, TypeError, "q has type torch.float32; with quantize"),
        (lambda x: x[..., :32], {}, ValueError, "head dims 32 and 32; with quantize both must be 64, or both 128"),
        (torch.Tensor.requires_grad_, {}, ValueError, "q requires a gradient, but quantize is forward only"),
        (None, {"sink": torch.zeros(4, requires_grad=True)}, ValueError, "sink requires a gradient"),
        (None, {"softcap": 30.0}, ValueError, "softcap is given"),
        (None, {"dropout": 0.1}, ValueError, "dropout is given"),
        (None, {"alibi_slopes": torch.ones(4)}, ValueError, "alibi_slopes is given"),
    ],
)
def test_what_it_cannot_serve_is_refused(change, options, error, message):
    tensors = [change(x) if change else x for x in draw((8, 8))[0]]
    with pytest.raises(error, match=message):
        magi.attention(*tensors, Mask.causal(8), **{"quantize": "int8"} | options)


def test_parameters_serve_without_gradients():
    tensors = [x.requires_grad_() for x in draw((8, 8))[0]]
    with torch.no_grad():
        assert not magi.attention(*tensors, Mask.causal(8), quantize="int8").requires_grad
