"""The indexers' loss, and LoRA on the projection that sparse latent attention absorbs."""

import functools

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tests import ranks
from tests.extensions import sparse_models as sparse
from tests.extensions import tiny_models as tiny
from tests.extensions.tiny_models import adapter, assert_close

LENGTHS = (3, 37, 1, 9)
BATCH = tiny.packed(tiny.documents(*LENGTHS))


class _Selections(TorchFunctionMode):
    """The scores and the picks of each `topk` in an indexer's own code."""

    def __init__(self):
        super().__init__()
        self.seen, self._block_scores = [], None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.Tensor.amax:  # MiniMax M3 then overwrites the scores of its local blocks.
            self._block_scores = result
            return result.clone()
        if func is torch.Tensor.topk:
            self.seen.append((args[0] if self._block_scores is None else self._block_scores, result.indices))
        return result


def _lists(family, seen, probs):
    """Each list's scores, its picks, and attention's probabilities for the same keys or blocks."""
    heads, tokens, _ = probs.shape
    if family == "deepseek_v4":
        probs = functional.normalize(probs[..., tokens:], p=1, dim=-1)
    elif family in ("minimax_m3_vl_text", "qwen4_exp_text"):
        probs = functional.pad(probs, (0, -tokens % 4)).unflatten(2, (-1, 4)).sum(3)
    if family == "qwen4_exp_text" and not sparse.IS_REWRITTEN:  # It selects for each query that has a complete block.
        return [(*selection, row) for selection, row in zip(seen, probs.sum(0)[3:], strict=True)]
    ((scores, picks),) = seen
    if family == "minimax_m3_vl_text":
        scores, probs = scores * 16**-0.5, probs.unflatten(0, (2, heads // 2)).sum(1).flatten(0, 1)
    else:
        probs = probs.sum(0)
    return zip(scores.flatten(0, -2), picks.flatten(0, -2), probs, strict=True)


def _eager_indexer_loss(family, reference):
    """From the scores and the attention weights that the model's own code computes."""
    losses, selections = [], []

    def index(indexer, *args, **kwargs):
        own = type(indexer).forward
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        with _Selections() as mode:
            result = getattr(own, "__wrapped__", own)(indexer, *args, **kwargs)  # Without its `torch.no_grad()`.
        selections.append(mode.seen)
        return result

    def add_losses(attention, inputs, outputs):
        for scores, picks, probs in _lists(family, selections.pop(), outputs[1][0].detach()) if selections else ():
            visible = picks[scores[picks] > -1e30]
            target = probs[visible] / probs[visible].sum()
            losses.append((torch.xlogy(target, target) - target * scores[visible].log_softmax(0)).sum())

    for name, module in reference.named_modules():
        if name.endswith(".indexer"):
            module.forward = functools.partial(index, module)
        elif name.endswith(".self_attn"):
            module.register_forward_hook(add_losses)
    model_loss, _ = tiny.one_by_one(reference, tiny.documents(*LENGTHS))
    return model_loss, sum(losses) / sum(LENGTHS)


def _both_losses(group, device, family):
    model, reference = sparse.model(family), sparse.model(family, "eager")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    inputs = adapter.prepare(BATCH, model, group)
    loss = model(**inputs, output_indexer_loss=True).loss + 3 * inputs["magi_share"].indexer_loss()
    model_loss, indexer_loss = _eager_indexer_loss(family, reference)
    tiny.assert_ranks_match(group, model, loss, reference, model_loss + 3 * indexer_loss)
    assert all(x.grad.any() for name, x in reference.named_parameters() if ".indexer." in name)
    with pytest.raises(ValueError, match="no indexer's loss"):  # The checkpoints' second pass has left none behind.
        inputs["magi_share"].indexer_loss()


@pytest.mark.parametrize("family", sparse.FAMILIES)
def test_the_indexers_loss_is_that_of_the_models_own_scores_and_weights(family):
    ranks.run(3, _both_losses, family)


def _only_indexers_under_fsdp(group, device):
    model, reference = sparse.model("deepseek_v32"), sparse.model("deepseek_v32", "eager")
    for name, x in model.named_parameters():
        x.requires_grad_(".indexer." in name)
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"))
    inputs = adapter.prepare(BATCH, model, group)
    (model(**inputs, output_indexer_loss=True).loss + inputs["magi_share"].indexer_loss()).backward()
    _eager_indexer_loss("deepseek_v32", reference)[1].backward()
    found = {name: x.grad.full_tensor() for name, x in model.named_parameters() if x.requires_grad}
    assert_close(found, tiny.gradients(reference), 2e-4)


def test_the_indexers_alone_train_under_fsdp():
    ranks.run(2, _only_indexers_under_fsdp)


def test_a_loss_without_a_gradient_is_refused_unless_none_is_wanted():
    model = sparse.model("deepseek_v32")
    model.gradient_checkpointing_enable({"use_reentrant": True})
    inputs = adapter.prepare(BATCH, model)
    model(**inputs, output_indexer_loss=True)
    with pytest.raises(ValueError, match="use_reentrant=False"):
        inputs["magi_share"].indexer_loss()
    with torch.no_grad():
        model(**inputs, output_indexer_loss=True)
        expected = _eager_indexer_loss("deepseek_v32", sparse.model("deepseek_v32", "eager"))[1]
        assert_close(inputs["magi_share"].indexer_loss(), expected)


def _adapted(attention, method="LoraConfig", **options):
    peft = pytest.importorskip("peft")
    config = getattr(peft, method)(target_modules=["kv_b_proj", "q_b_proj"], **options)
    model = peft.get_peft_model(sparse.model("deepseek_v32", attention), config)
    for name, x in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(x, std=0.3)
    return model.train()


def _lora_step(group, device, options):
    model, reference = _adapted("magi", **options), _adapted("eager", **options)
    loss = model(**adapter.prepare(BATCH, model, group)).loss
    tiny.assert_ranks_match(group, model, loss, reference, tiny.one_by_one(reference, tiny.documents(*LENGTHS))[0])
    assert any("kv_b_proj" in name and x.any() for name, x in tiny.gradients(model).items())


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_a_lora_on_the_absorbed_projection_is_honoured(options):
    pytest.importorskip("peft")
    ranks.run(2, _lora_step, options)


@pytest.mark.filterwarnings("ignore:.*lora_bias=True")
@pytest.mark.parametrize(
    ("options", "cause"),
    [({"lora_dropout": 0.1}, "lora_dropout"), ({"lora_bias": True}, "lora_bias"), ({"method": "VeraConfig"}, "vera")],
)
def test_other_adapters_on_it_are_refused(options, cause):
    model = _adapted("magi", **options)
    with pytest.raises(ValueError, match=f"kv_b_proj .*{cause}.*exclude_modules"):
        model(**adapter.prepare(BATCH, model))


class _RoundingLinear(torch.nn.Linear):
    """It leaves the identity as it is, so its matrix would not show the rounding."""

    def forward(self, x):
        return functional.linear(x.round(), self.weight)


@pytest.mark.parametrize("is_subclass", [True, False])
def test_a_projection_that_quantises_its_input_is_refused(is_subclass):
    model = sparse.model("deepseek_v32")
    projection = model.model.layers[1].self_attn.kv_b_proj
    if is_subclass:
        projection.__class__ = _RoundingLinear
    else:
        projection.forward = functools.partial(_RoundingLinear.forward, projection)
    with pytest.raises(ValueError, match=r"kv_b_proj .*(_RoundingLinear|forward replaced).*unquantised"):
        model(**adapter.prepare(BATCH, model))
