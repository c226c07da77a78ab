"""Models with convolutions and recurrent layers across ranks, against their own code on one document at a time."""

import functools

import pytest
import torch
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from tests import ranks
from tests.extensions import hybrid_models as hybrid
from tests.extensions import tiny_models as tiny
from tests.extensions.tiny_models import adapter, assert_close

TOLERANCE = 2e-4
# Two documents are shorter than the convolution, and one spans all ranks.
LENGTHS = (2, 70, 1, 9)


@functools.cache
def _expected(family, lengths):
    reference = hybrid.model(family, "eager")
    loss, _ = tiny.one_by_one(reference, tiny.documents(*lengths))
    loss.backward()
    return loss.item(), tiny.gradients(reference)


def _step(group, device, family, lengths, checkpointing=None, **plan_options):
    model = hybrid.model(family)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    inputs = adapter.prepare(tiny.packed(tiny.documents(*lengths)), model, group, **plan_options)
    loss = model(**inputs).loss
    loss.backward()
    gradients = {name: torch.zeros_like(x) for name, x in model.named_parameters()} | tiny.gradients(model)
    return loss.item(), gradients, int(inputs["magi_share"].plan.runs.linked.sum())


def _check(family, lengths, results):
    losses, gradients, _ = zip(*results, strict=True)
    loss, expected = _expected(family, lengths)
    assert sum(losses) / len(results) == pytest.approx(loss, rel=TOLERANCE)
    assert_close({name: sum(x[name] for x in gradients) / len(results) for name in expected}, expected, TOLERANCE)


@pytest.mark.parametrize(("world_size", "checkpointing"), [(1, None), (2, "reentrant"), (3, None), (3, "usual")])
@pytest.mark.parametrize("family", hybrid.FAMILIES)
def test_loss_and_gradients_match_the_model_on_each_document(family, world_size, checkpointing):
    results = ranks.run(world_size, _step, family, LENGTHS, checkpointing)
    _check(family, LENGTHS, results)
    assert world_size == 1 or all(linked for *_, linked in results)


def _contiguous_step(group, device, family, lengths):
    return _step(group, device, family, lengths, "usual", placement="contiguous")


@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba"])
@pytest.mark.parametrize(("lengths", "linked"), [((5, 7, 24), [0, 1, 1]), ((12, 12, 12), [0, 0, 0])])
def test_a_rank_may_hold_only_whole_documents(family, lengths, linked):
    results = ranks.run(3, _contiguous_step, family, lengths)
    _check(family, lengths, results)
    assert [count for *_, count in results] == linked


def _step_that_saves(group, device, family, operator):
    """The tables of the runs are made in the first pass alone, which for "mm" is one in inference mode."""
    model = hybrid.model(family)
    saved = [functools.reduce(getattr, operator.split("."), torch.ops.aten)]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    inputs = adapter.prepare(tiny.packed(tiny.documents(*LENGTHS)), model, group)
    if operator == "mm.default":
        with torch.inference_mode():
            model(**inputs)
    loss = model(**inputs).loss
    loss.backward()
    return loss.item(), tiny.gradients(model), None


@pytest.mark.parametrize("operator", ["mm.default", "cumsum.default", "cat.default", "index_select.default", "bmm.out"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba"])
def test_selective_checkpointing_is_exact(family, operator):
    _check(family, LENGTHS, ranks.run(2, _step_that_saves, family, operator))


def _only_one_parameter(group, device, name):
    model = hybrid.model("bamba").requires_grad_(False)
    parameter = model.get_parameter(name).requires_grad_()
    inputs = adapter.prepare(tiny.packed(tiny.documents(5, 7, 24)), model, group, placement="contiguous")
    return torch.autograd.grad(model(**inputs).loss, parameter)[0]


@pytest.mark.parametrize("name", ["model.layers.0.mamba.D", "model.layers.0.mamba.A_log"])
def test_all_ranks_reach_the_same_exchanges_in_a_frozen_model(name):
    gradients = ranks.run(3, _only_one_parameter, name)
    assert_close(sum(gradients) / 3, _expected("bamba", (5, 7, 24))[1][name], TOLERANCE)


def _convolve(x, weight, dilation):
    padded = torch.nn.functional.pad(x, ((weight.shape[1] - 1) * dilation, 0))
    return torch.nn.functional.conv1d(padded, weight[:, None], dilation=dilation, groups=len(weight))


def _dilated(group, device, x, weight):
    inputs = adapter.prepare(tiny.packed(tiny.documents(*LENGTHS)), hybrid.model("bamba"), group)
    plan = inputs["magi_share"].plan
    return plan.undispatch(inputs["seq_idx"].convolution(_convolve, plan.dispatch(x, dim=2), weight, dilation=3), dim=2)


def test_a_dilated_convolution_gets_a_longer_halo():
    x, weight = torch.randn(1, 5, sum(LENGTHS)), torch.randn(5, 4)
    expected = torch.cat([_convolve(part, weight, 3) for part in x.split(LENGTHS, 2)], 2)
    assert_close(ranks.run(2, _dilated, x, weight)[0], expected)


def _penalty_gradient(convolve, x, weight):
    x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
    (dx,) = torch.autograd.grad(convolve(x, weight).tanh().sum(), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), weight)[0]


def _penalised(group, device, x, weight):
    inputs = adapter.prepare(tiny.packed(tiny.documents(*LENGTHS)), hybrid.model("bamba"), group)
    convolve = functools.partial(inputs["seq_idx"].convolution, _convolve, dilation=1)
    return _penalty_gradient(convolve, inputs["magi_share"].plan.dispatch(x, dim=2), weight)


def test_a_convolution_has_second_gradients():
    x, weight = torch.randn(1, 5, sum(LENGTHS), dtype=torch.float64), torch.randn(5, 4, dtype=torch.float64)
    convolve = functools.partial(_convolve, dilation=1)
    expected = sum(_penalty_gradient(convolve, part, weight) for part in x.split(LENGTHS, 2))
    assert_close(sum(ranks.run(2, _penalised, x, weight)), expected)


def _documents_with_nan(group, device, family):
    model, batch = hybrid.model(family), tiny.packed(tiny.documents(*LENGTHS))
    embeddings = model.get_input_embeddings()(batch.pop("input_ids")).detach()
    embeddings[0, LENGTHS[0]] = torch.nan
    inputs = adapter.prepare(batch | {"inputs_embeds": embeddings}, model, group)
    logits = inputs["magi_share"].undispatch(model(**inputs).logits)
    return [bool(x.isnan().any()) for x in logits[0].split(LENGTHS)]


@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba"])
def test_nan_stays_in_its_document(family):
    assert ranks.run(3, _documents_with_nan, family) == [[False, True, False, False]] * 3


def test_a_model_without_prepare_keeps_its_own_functions():
    ids, reference = tiny.documents(20)[0][None], hybrid.model("qwen3_5_text", "eager")
    before = reference(ids).logits
    adapter.prepare({"input_ids": ids}, hybrid.model("qwen3_5_text"))
    assert torch.equal(reference(ids).logits, before)


@pytest.mark.parametrize("family", hybrid.FAMILIES)
def test_a_call_that_has_lost_seq_idx_is_refused(family):
    model = hybrid.model(family)
    inputs = adapter.prepare(tiny.packed(tiny.documents(9, 4)), model)
    del inputs["seq_idx"]
    with pytest.raises(ValueError, match="lacks the seq_idx"):
        model(**inputs)


def test_a_cache_and_the_hubs_layers_are_refused():
    batch, model = tiny.packed(tiny.documents(9)), hybrid.model("qwen3_5_text").eval()
    with pytest.raises(ValueError, match="use_cache=False"):
        model(**adapter.prepare(batch, model) | {"use_cache": True})
    model._use_kernels = True
    with pytest.raises(ValueError, match="use_kernels"):
        adapter.prepare(batch, model)


# Sizes that the libraries' kernels serve.
ON_LIBRARIES = {
    "qwen3_5_text": (
        "fla",
        {
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
        },
    ),
    "kimi_linear": ("fla", {"linear_head_dim": 64, "mlp_layer_types": ["dense"] * 3}),
    "bamba": ("mamba_ssm", {"mamba_n_heads": 8, "mamba_expand": 8, "mamba_chunk_size": 64}),
    "lfm2": ("causal_conv1d", {}),
}


def _on_a_library(group, device, family):
    """The error of the loss and of all gradients in bf16, against the library's kernels on each document."""
    changes = ON_LIBRARIES[family][1] | {"initializer_range": 0.05}
    documents = [x.to(device) for x in tiny.documents(2, 900, 1, 90)]
    # In evaluation mode, Mamba layers leave out the fused kernel, which needs causal_conv1d too.
    reference, model = (hybrid.model(family, x, **changes).to(device, torch.bfloat16).eval() for x in ("eager", "magi"))
    expected = tiny.one_by_one(reference.float() if family == "bamba" else reference, documents)[0]
    expected.backward()

    batch = {name: x.to(device) for name, x in tiny.packed([x.cpu() for x in documents]).items()}
    inputs = adapter.prepare(batch, model.train(), group)
    loss = model(**inputs).loss
    loss.backward()
    found, wanted = (
        torch.cat([x.grad.flatten().float() for x in own.model.layers[0].parameters()]) for own in (model, reference)
    )
    for x in found, (loss := loss.detach()):
        torch.distributed.all_reduce(x, torch.distributed.ReduceOp.AVG, group)

    # With its tables in place, a recurrent layer never waits for the GPU.
    layer = next(x for x in model.model.layers[0].children() if hasattr(x, "conv1d") or hasattr(x, "conv"))
    x = torch.randn(*inputs["input_ids"].shape, model.config.hidden_size, dtype=torch.bfloat16, device=device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x, seq_idx=inputs["seq_idx"]).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return abs(loss.item() / expected.item() - 1), ((found - wanted).norm() / wanted.norm()).item()


@pytest.mark.gpu
@pytest.mark.parametrize("family", ON_LIBRARIES)
def test_the_kernels_of_the_libraries_serve(family):
    pytest.importorskip(ON_LIBRARIES[family][0])
    for loss_error, gradient_error in ranks.run(2, _on_a_library, family, device="cuda", timeout=900):
        assert loss_error < 5e-3 and gradient_error < 5e-2
