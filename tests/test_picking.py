"""`top_k`, `picked_scores` and `picked_probs` on one device, against their dense definitions."""

import functools

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import magi
from magi import Mask
from magi.kernels.indexer import picked
from magi.kernels.indexer.masks import indexer_masks
from magi.kernels.indexer.top_k import fill
from magi.kernels.indexer.torch_scores import TorchScorer, on_grid
from tests import indexer
from tests.strategies import random_mask

DOCUMENTS = Mask.documents([150, 37, 1, 70])


def top_k(case, picks, **more):
    return magi.top_k(case.q, case.k, case.mask, picks=picks, groups=case.groups, **case.keywords, **more)


def scores_and_gradients(case, indices, dout):
    case = case.leaves()
    return indexer.gradients(magi.picked_scores(case.q, case.k, case.mask, indices, **case.keywords), case, dout)


def probabilities(case, indices, **options):
    block = case.scoring["block"]
    arguments = case.q, case.k, case.k, case.mask
    return magi.attention(*arguments, indices=indices, block=block, stats="picked_probs", **options)[1].picked_probs


def any_case(seed, **fixed):
    rng = np.random.default_rng(seed)
    mask, _ = random_mask(rng, int(rng.integers(rng.choice([8, 300]))), square=rng.random() < 0.5)
    return rng, indexer.draw_any(rng, mask, **fixed)


@pytest.mark.parametrize("seed", range(40))
def test_top_k_is_exact_and_ties_go_to_the_lowest_key(device, seed):
    rng, case = any_case(seed, whole=True)
    picks = int(rng.choice([0, 1, 3, 40, 700]))
    local = min(picks, int(rng.choice([0, 0, 1, 3])))
    found = top_k(indexer.with_nan_where_unused(case).to(device, torch.float32), picks, local=local)
    assert found.dtype == torch.int32 and torch.equal(found.cpu(), indexer.top_k(case, picks, local))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_scores_have_the_precision_of_fp32_in_every_type(device, dtype):
    case = indexer.draw(DOCUMENTS, (8, 1), dim=128).to(device, dtype)
    indexer.assert_best(top_k(case, 20), case, 1e-4)


def test_the_grid_makes_a_product_the_same_in_any_order():
    q, k = (torch.randn(2, 200, 128) * torch.randn(2, 200, 128).mul(8).exp()).unbind()
    order = torch.randperm(128)
    assert not torch.equal(q.double() @ k.double().T, q.double()[:, order] @ k.double()[:, order].T)
    assert torch.equal(on_grid(q) @ on_grid(k).T, on_grid(q)[:, order] @ on_grid(k)[:, order].T)
    assert ((on_grid(q) - q).abs() <= 2.0**-23 * q.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("block", [1, 16])
def test_a_document_picks_the_same_alone_packed_and_in_any_chunks(device, block, monkeypatch):
    """Its keys differ only in their last bits, so any change in rounding would change the picks."""
    edges = [0, *range(45, 345, block), 345]
    packed = indexer.draw(Mask.documents([45, 300]), dim=64, block=edges).to(device, torch.float32)
    packed.k.copy_(packed.k[:1] + 1e-7 * packed.k)
    alone = indexer.Case(Mask.causal(300), *(x[45:] for x in packed[1:4]), 1, {"block": (1, block)})
    wanted = top_k(alone, 5)
    assert torch.equal(top_k(packed, 5)[45:], wanted + (wanted >= 0))
    monkeypatch.setattr(TorchScorer, "most_scores", 1)
    assert torch.equal(top_k(alone, 5), wanted)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_nan_stays_in_its_document(device, poison):
    """In fp64, since a GPU adds to dk in no fixed order."""
    case, others = indexer.draw(DOCUMENTS).to(device, torch.float64), [*range(150), *range(187, 258)]
    indices = torch.randint(258, (258, 1, 60), device=device)

    def results():
        return top_k(case, 9), probabilities(case, indices), *scores_and_gradients(case, indices, indices)

    clean = results()
    for x in case[1:4]:
        x[160] = poison
    for before, after in zip(clean, results(), strict=True):
        torch.testing.assert_close(after[others], before[others])
    assert ((top_k(case, 9)[158:187] >= 150) & (top_k(case, 9)[158:187] < 187)).all()


def test_a_nan_score_is_picked_first_and_one_of_minus_infinity_last(device):
    q, k = torch.ones(1, 1, 1, device=device), torch.tensor([-torch.inf, 1, torch.nan, 2], device=device).view(4, 1, 1)
    found = [magi.top_k(q, k, Mask.full(1, 4), picks=n, relu=False).flatten().tolist() for n in (1, 3, 5)]
    assert found == [[2], [1, 2, 3], [0, 1, 2, 3, -1]]


@pytest.mark.parametrize("seed", range(30))
def test_picked_scores_and_their_gradients(device, seed, monkeypatch):
    monkeypatch.setattr(picked, "NUMBERS_ON_CPU", 2**17)
    rng, case = any_case(100 + seed, whole=seed % 3 == 0)
    case = case._replace(groups=1) if seed % 5 == 0 else case
    indices = indexer.draw_indices(rng, case, int(rng.choice([0, 1, 7, 7])))
    dout = torch.from_numpy(rng.normal(size=indices.shape))
    wanted = indexer.wanted_gradients(case, indices, dout)
    dout.masked_fill_(wanted[0] == -torch.inf, torch.nan)
    found = scores_and_gradients(indexer.with_nan_where_unused(case).to(device), indices.to(device), dout)
    torch.testing.assert_close(found, wanted, check_device=False)


def test_picked_scores_are_fp32_for_bf16_and_under_autocast(device):
    case, indices = indexer.draw(DOCUMENTS).to(device, torch.bfloat16), torch.randint(258, (258, 1, 30), device=device)
    wanted = indexer.wanted_gradients(case, indices, torch.ones(258, 1, 30))
    with torch.autocast(device, torch.bfloat16):
        found = scores_and_gradients(case._replace(k=case.k.float()), indices, torch.ones(258, 1, 30))
    torch.testing.assert_close(found[0].cpu(), wanted[0].float())
    torch.testing.assert_close([x.bfloat16().cpu() for x in found[1:]], [x.bfloat16() for x in wanted[1:]])


@pytest.mark.parametrize("seed", range(24))
def test_picked_probs(device, seed, monkeypatch):
    monkeypatch.setattr(picked, "NUMBERS_ON_CPU", 2**17)
    rng, case = any_case(200 + seed)
    case = case._replace(groups=1) if seed % 3 == 0 else case
    indices = indexer.draw_indices(rng, case, int(rng.choice([0, 1, 7, 7])))
    sink, slopes = torch.from_numpy(rng.random((2, case.q.shape[1]))).to(device)
    options = {"scale": 0.3, "softcap": 2.0, "sink": sink, "alibi_slopes": slopes / 50} if seed % 2 else {}
    poisoned = indexer.with_nan_where_unused(case).to(device).leaves()
    found = probabilities(poisoned, indices.to(device), dropout=0.5 * (seed % 4 == 0), **options)
    assert not found.requires_grad
    torch.testing.assert_close(found.cpu(), indexer.probabilities(case, indices, **options))


def kl_loss(q, k, index_q, index_k, weights, over):
    """As docs/picking.md has it."""
    indices = magi.top_k(index_q, index_k, over, picks=12, weights=weights)
    out, stats = magi.attention(q, k, k, over, indices=indices, stats="picked_probs")
    scores = magi.picked_scores(index_q, index_k, over, indices, weights=weights)
    target = torch.nn.functional.normalize(stats.picked_probs, p=1, dim=-1)
    log_p = scores.clamp_min(torch.finfo(scores.dtype).min).log_softmax(-1)
    return out, torch.nn.functional.kl_div(log_p, target, reduction="none").sum((-2, -1))


def test_the_kl_loss_is_that_of_the_dense_definition(device):
    mask = DOCUMENTS.pad(3)
    main, case = indexer.draw(mask, (4, 2), groups=1, seed=1), indexer.draw(mask, (32, 1)).leaves()
    indices, table = indexer.top_k(case, 12), indexer.scores(case)
    target, wanted = indexer.probabilities(main, indices) / 4, 0
    for row, picks in enumerate(indices[:-3, 0]):
        p, own = target[row, 0, picks >= 0], table[row, 0, picks[picks >= 0]]
        wanted = wanted + (p * (p.log() - own.log_softmax(0))).sum()

    inputs = case.to(device).leaves()
    loss = kl_loss(*main.to(device)[1:3], *inputs[1:4], mask)[1].sum()
    found = indexer.gradients(loss, inputs, torch.ones(()))
    torch.testing.assert_close(found, indexer.gradients(wanted, case, torch.ones(())), check_device=False)


def step(function, tensors, over):
    leaves = [x.detach().requires_grad_() for x in tensors]
    out, loss = function(*leaves, over)
    return [out, loss, *torch.autograd.grad(out.sum() + loss.sum(), leaves)]


def layer_inputs(mask, seed=0):
    return [*indexer.draw(mask, (4, 2), seed=seed + 1)[1:3], *indexer.draw(mask, (8, 1), seed=seed)[1:4]]


def in_checkpoint(*arguments):
    return checkpoint(kl_loss, *arguments, use_reentrant=False)


def saving_the_picks(*arguments):
    saved = [torch.ops.magi.top_k.default, torch.ops.magi.planned_top_k.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    return checkpoint(kl_loss, *arguments, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize("function", [in_checkpoint, saving_the_picks])
def test_in_a_checkpoint(device, function):
    tensors, mask = [x.to(device) for x in layer_inputs(DOCUMENTS)], Mask.documents([100, 158])
    torch.testing.assert_close(step(function, tensors, mask), step(kl_loss, tensors, mask))


def test_compiled_once_for_any_mask_and_length(device):
    torch.compiler.reset()
    compiled = torch.compile(in_checkpoint, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, mask in enumerate([Mask.documents([50, 20]), Mask.causal(70), Mask.documents([31, 60])]):
        tensors = [x.to(device) for x in layer_inputs(mask)]
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            torch.testing.assert_close(step(compiled, tensors, mask), step(kl_loss, tensors, mask))


def test_a_batch_is_its_samples(device):
    samples = [[x.to(device) for x in layer_inputs(DOCUMENTS, seed)] for seed in range(3)]
    wanted = [torch.stack(x) for x in zip(*(step(kl_loss, x, DOCUMENTS) for x in samples), strict=True)]
    batch = [torch.stack(x, 1).transpose(0, 1) for x in zip(*samples, strict=True)]
    torch.testing.assert_close(step(kl_loss, batch, DOCUMENTS), wanted)


class Sizes(TorchDispatchMode):
    """The largest tensor that is made, and any operator that would wait for a GPU."""

    largest, waits = 0, ()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
            self.waits += (operator,) * (operator is not torch.ops.aten.index.Tensor)
        return result


def test_no_tensor_grows_with_the_pairs_and_the_host_reads_none():
    case = indexer.draw(Mask.causal(4096), (1, 1), dim=4).to(torch.float32)
    mask, indices = indexer_masks(case.mask)(case.edges), torch.full((4096, 1, 8), -1, dtype=torch.int32)
    with Sizes() as sizes:
        fill(indices[:, 0], TorchScorer(case.q, case.k[:, 0], case.weights, True), mask, 1)
        picked.fill_scores(torch.empty(4096, 1, 8), *case[1:4], indices, mask, True)
    assert 0 < sizes.largest <= case.mask.area // 8 and not sizes.waits


@pytest.mark.gpu
def test_the_host_never_waits_for_the_gpu():
    tensors = [x.to("cuda", torch.bfloat16) for x in layer_inputs(DOCUMENTS)]
    step(kl_loss, tensors, DOCUMENTS)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(kl_loss, tensors, Mask.documents([8, 250]))
    finally:
        torch.cuda.set_sync_debug_mode("default")


Q, K, MASK, INDICES = torch.zeros(6, 4, 8), torch.zeros(6, 2, 8), Mask.causal(6), torch.zeros(6, 2, 3, dtype=torch.long)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"picks": -1}, ValueError, "picks is -1"),
        ({"picks": 2.0}, TypeError, "picks is 2.0"),
        ({"local": 4}, ValueError, "local is 4; it must be at most picks, 3"),
        ({"groups": 1}, ValueError, "groups is 1; it must be k's 2 heads or q's 4"),
        ({"backend": "hopper"}, ValueError, "backend is 'hopper'"),
        ({"backend": "triton"}, ValueError, "q is on cpu"),
    ],
)
def test_top_k_refuses(wrong, error, message):
    with pytest.raises(error, match=message):
        magi.top_k(Q, K, MASK, **{"picks": 3} | wrong)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"k": K[:, 0]}, ValueError, r"k has shape \(6, 8\)"),
        ({"k": K.double()}, TypeError, "k has type torch.float64"),
        ({"mask_or_plan": Mask.causal(5)}, ValueError, r"the mask has shape \(5, 5\)"),
        ({"mask_or_plan": magi.Varlen(torch.tensor([0, 6]))}, TypeError, "is a Varlen; it must be a magi.Mask or Plan"),
        ({"weights": Q[:, :2, 0]}, ValueError, r"weights has shape \(6, 2\).*\(6, 4\)"),
        ({"weights": 1.0}, TypeError, "weights is a float"),
        ({"block": 2}, ValueError, r"block is 2; .* 1 or \(1, keys\)"),
        ({"block": (1, [0, 5])}, ValueError, r"block\[1\] ends with 5"),
        ({"block": (1, [0, 4, 3, 6])}, ValueError, r"block\[1\]"),
        ({"relu": None}, TypeError, "relu is None"),
    ],
)
def test_both_refuse(wrong, error, message):
    for call in functools.partial(magi.top_k, picks=3), functools.partial(magi.picked_scores, indices=INDICES):
        with pytest.raises(error, match=message):
            call(**{"q": Q, "k": K, "mask_or_plan": MASK} | wrong)


def test_picked_scores_refuses():
    with pytest.raises(IndexError, match="indices holds 6"):
        magi.picked_scores(Q, K, MASK, INDICES + 6)
    with pytest.raises(ValueError, match="indices has 5 rows"):
        magi.picked_scores(Q, K, MASK, INDICES[1:])
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        magi.picked_scores(torch.autograd.forward_ad.make_dual(Q, Q), K, MASK, INDICES)
    q = Q.clone().requires_grad_()
    (dq,) = torch.autograd.grad(magi.picked_scores(q, K, MASK, INDICES).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        dq.sum().backward()


def test_picked_probs_refuses():
    q = torch.zeros(6, 2, 64, dtype=torch.bfloat16)
    wrong = {"indices is None": {"indices": None}, "block is 2": {"block": 2}, "quantize is": {"quantize": "int8"}}
    for message, options in wrong.items():
        with pytest.raises(ValueError, match=message):
            magi.attention(q, q, q, MASK, stats="picked_probs", **{"indices": INDICES} | options)
