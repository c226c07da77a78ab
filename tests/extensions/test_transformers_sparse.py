"""Sparse models across ranks, against their own eager code on one document at a time."""

import functools
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import magi
from tests import ranks
from tests.extensions import sparse_models as sparse
from tests.extensions import tiny_models as tiny
from tests.extensions.tiny_models import adapter, assert_close

TOLERANCE = 2e-4
# Two documents are shorter than a block, one more is shorter than the picks, and one spans all ranks.
LENGTHS = (3, 70, 1, 5, 16)
WITH_BLOCKS = ["deepseek_v4", "minimax_m3_vl_text", "qwen4_exp_text"]
HEADS_MAY_DIFFER = pytest.mark.skipif(
    sparse.IS_REWRITTEN, reason="its eager code needs an indexer head for each key head"
)


@functools.cache
def _expected(family, lengths, **changes):
    reference = sparse.model(family, "eager", **changes)
    loss, _ = tiny.one_by_one(reference, tiny.documents(*lengths))
    loss.backward()
    return {name: torch.zeros_like(x) for name, x in reference.named_parameters()} | _results(reference, loss)


def _results(model, loss):
    return tiny.gradients(model) | {"loss": loss.detach()}


def _step(group, device, family, lengths, checkpointing=None, changes=None, plan_options=None):
    model = sparse.model(family, **changes or {})
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    inputs = adapter.prepare(tiny.packed(tiny.documents(*lengths)), model, group, **plan_options or {})
    loss = model(**inputs).loss
    loss.backward()
    return _results(model, loss)


def _check(expected, results):
    mean = {name: sum(x.get(name, 0 * wanted) for x in results) / len(results) for name, wanted in expected.items()}
    assert_close(mean, expected, TOLERANCE)


@pytest.mark.parametrize(("world_size", "checkpointing"), [(1, None), (2, "reentrant"), (3, None), (3, "usual")])
@pytest.mark.parametrize("family", sparse.FAMILIES)
def test_loss_and_gradients_match_the_model_on_each_document(family, world_size, checkpointing):
    _check(_expected(family, LENGTHS), ranks.run(world_size, _step, family, LENGTHS, checkpointing))


@pytest.mark.parametrize("family", sparse.FAMILIES)
def test_checkpointing_repeats_every_layer(family):
    model, calls = sparse.model(family), []
    model.gradient_checkpointing_enable({"use_reentrant": False})
    loss = model(**adapter.prepare(tiny.packed(tiny.documents(9)), model)).loss
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda module, args: calls.append(module))
    loss.backward()
    assert calls == [layer.mlp for layer in reversed(model.model.layers)]


@pytest.mark.parametrize("family", sparse.FAMILIES)
def test_heads_may_be_split(family):
    _check(_expected(family, LENGTHS), ranks.run(2, _step, family, LENGTHS, None, None, {"head_parallel": 2}))


@pytest.mark.parametrize("family", sparse.FAMILIES)
def test_a_batch_may_have_fewer_tokens_and_blocks_than_ranks(family):
    _check(_expected(family, (3,)), ranks.run(4, _step, family, (3,)))


@pytest.mark.parametrize(
    ("family", "changes", "lengths"),
    [
        pytest.param(
            "minimax_m3_vl_text",
            {"num_attention_heads": 8, "index_n_heads": 4, "index_local_blocks": 2},
            LENGTHS,
            marks=HEADS_MAY_DIFFER,
        ),
        pytest.param(
            "minimax_m3_vl_text",
            {"index_n_heads": 1, "index_local_blocks": 0, "index_head_dim": 8},
            LENGTHS,
            marks=HEADS_MAY_DIFFER,
        ),
        ("minimax_m3_vl_text", {"num_attention_heads": 8, "index_local_blocks": 2}, LENGTHS),
        ("minimax_m3_vl_text", {"index_local_blocks": 0, "index_head_dim": 8}, LENGTHS),
        ("deepseek_v4", {}, (6, 530)),  # More pooled keys than a tile has.
    ],
)
def test_other_sizes(family, changes, lengths):
    _check(_expected(family, lengths, **changes), ranks.run(2, _step, family, lengths, None, changes))


class _Shapes(TorchDispatchMode):
    """Sees the results of all operators. Those of magi are one each, whose scratch has tests of its own."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.shapes |= {x.shape for x in tree_leaves(result) if isinstance(x, torch.Tensor)}
        return result


@pytest.mark.parametrize("family", sparse.FAMILIES)
def test_no_tensor_grows_with_the_square_of_the_tokens(family):
    tokens = 8 * 23  # No size of the models is that, or its number of blocks.
    sides = {tokens, tokens // 4, tokens // 8, tokens + tokens // 4, tokens + tokens // 8}

    def squares(attention):
        model, batch = sparse.model(family, attention), {"input_ids": tiny.documents(tokens)[0][None]}
        with _Shapes() as seen:
            if attention == "eager":
                model(**batch)
            else:
                inputs = adapter.prepare(batch, model)
                logits = model(**inputs, output_indexer_loss=True).logits
                (logits.sum() + inputs["magi_share"].indexer_loss()).backward()
        return [shape for shape in seen.shapes if sum(side in sides for side in shape) > 1 or tokens**2 in shape]

    assert squares("eager") and not squares("magi")


def _logits_with_nan(group, device, family):
    model, documents = sparse.model(family), tiny.documents(*LENGTHS)
    documents[1][0] = 1  # No other token has this id.
    model.get_input_embeddings().weight.data[1] = torch.nan
    inputs = adapter.prepare(tiny.packed(documents), model, group)
    logits = inputs["magi_share"].undispatch(model(**inputs).logits)
    return [bool(x.isnan().any()) for x in logits[0].split(LENGTHS)]


@pytest.mark.parametrize("family", sparse.FAMILIES)
def test_nan_stays_in_its_document(family):
    assert ranks.run(2, _logits_with_nan, family) == [[False, True, False, False, False]] * 2


@pytest.mark.parametrize("family", sparse.FAMILIES)
@torch.no_grad()
def test_blocks_count_from_a_rows_first_real_token(family):
    model, documents = sparse.model(family), tiny.documents(30, 17)
    batch = tiny.padded(documents, "left")
    inputs = adapter.prepare(batch, model)
    real, expected = batch["attention_mask"].bool(), tiny.one_by_one(sparse.model(family, "eager"), documents)[1]
    assert_close(inputs["magi_share"].undispatch(model(**inputs).logits)[real], expected, TOLERANCE)
    if family == "qwen4_exp_text":  # Its eager attention would give NaN.
        assert_close(model(**batch).logits[real], expected, TOLERANCE)


@pytest.mark.parametrize("family", sparse.FAMILIES)
def test_autocast_stays_near_fp32(family):
    model = sparse.model(family)
    inputs = adapter.prepare(tiny.packed(tiny.documents(*LENGTHS)), model)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**inputs, output_indexer_loss=True).loss
    (loss + inputs["magi_share"].indexer_loss()).backward()
    assert_close(loss, _expected(family, LENGTHS)["loss"], 5e-2)
    assert all(x.isfinite().all() for x in tiny.gradients(model).values())


@pytest.mark.parametrize("family", sparse.FAMILIES)
def test_generation_is_that_of_eager_attention(family):
    options = {"max_new_tokens": 3, "use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    prompt = tiny.documents(23)[0][None]
    logits = [sparse.model(family, x).eval().generate(prompt, **options).logits for x in ("magi", "eager")]
    assert_close(*map(torch.stack, logits))


@pytest.mark.parametrize("family", sparse.FAMILIES)
def test_a_compiled_model_matches(family, request):
    if family != "deepseek_v4" and not request.config.getoption("long"):
        pytest.skip("needs --long")
    model = sparse.model(family)
    inputs = adapter.prepare(tiny.packed(tiny.documents(*LENGTHS)), model)
    loss = torch.compile(model, backend="eager")(**inputs).loss
    loss.backward()
    _check(_expected(family, LENGTHS), [_results(model, loss)])
    torch.compiler.reset()


def test_without_a_trial_the_plans_are_made_in_the_layers():
    adapter.skip_trial(model := sparse.model("deepseek_v4"))
    loss = model(**adapter.prepare(tiny.packed(tiny.documents(*LENGTHS)), model)).loss
    assert_close(loss, _expected("deepseek_v4", LENGTHS)["loss"], TOLERANCE)


def _tree_logits(group, device, family):
    model, ids = sparse.model(family), torch.cat(tiny.documents(20, 9, 12))[None]
    inputs = adapter.prepare({"input_ids": ids}, model, group, mask=magi.Mask.tree([20, 9, 12], [-1, 0, 0]))
    return inputs["magi_share"].undispatch(model(**inputs).logits)[0].detach()


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_picked_tokens_follow_a_mask_of_your_own(family):
    prompt, *answers = tiny.documents(20, 9, 12)
    _, logits = tiny.one_by_one(sparse.model(family, "eager"), [torch.cat([prompt, x]) for x in answers])
    assert_close(ranks.run(2, _tree_logits, family)[0], torch.cat([logits[:29], logits[49:]]), TOLERANCE)


@pytest.mark.parametrize("family", WITH_BLOCKS)
def test_blocks_refuse_a_mask_of_your_own(family):
    with pytest.raises(ValueError, match="count from each document's start"):
        _tree_logits(None, None, family)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"use_cache": True}, "use_cache=False"), ({"output_attentions": True}, "never forms the attention weights")],
)
def test_what_a_sparse_layer_cannot_honour_is_refused(keywords, message):
    model = sparse.model("deepseek_v32")
    with pytest.raises(ValueError, match=message):
        model(**adapter.prepare(tiny.packed(tiny.documents(9)), model) | keywords)


@pytest.mark.parametrize("family", sparse.FAMILIES)
@torch.no_grad()
def test_prepared_inputs_without_their_share_are_refused(family):
    model = sparse.model(family, **{"layer_types": ["minimax_m3_sparse"] * 3} if family == "minimax_m3_vl_text" else {})
    with pytest.raises(ValueError, match="got no plan, but inputs from `prepare`"):
        model(**adapter.prepare(tiny.packed(tiny.documents(9)), model) | {"magi_share": None})


def test_a_bidirectional_model_is_followed_or_refused():
    step = functools.partial(_step, None, None, "deepseek_v32", LENGTHS, changes={"is_causal": False})
    if sparse.IS_REWRITTEN:  # Its own code stays causal.
        with pytest.raises(ValueError, match="picks only earlier tokens"):
            step()
    else:
        _check(_expected("deepseek_v32", LENGTHS, is_causal=False), [step()])


@pytest.mark.parametrize("family", sparse.FAMILIES)
def test_another_release_of_transformers_is_refused(family, monkeypatch):
    eager = sparse.model(family, "eager")
    monkeypatch.setattr("magi_extensions.transformers._sparse.interception.transformers.__version__", "5.17.1")
    for select in (lambda: sparse.model(family), lambda: eager.set_attn_implementation("magi")):
        with pytest.raises(ValueError, match=r"5\.17\.1 may differ; install transformers==5\.27\.1"):
            select()
    tiny.model("llama")  # Other models run their own code.


def test_code_that_magi_would_bypass_is_refused():
    model, batch = sparse.model("deepseek_v4"), tiny.packed(tiny.documents(3))
    inputs, layer = adapter.prepare(batch, model), model.model.layers[0].self_attn
    layer.forward = functools.partial(type(layer).forward.__wrapped__, layer)
    with pytest.raises(ValueError, match="mask of its own" if sparse.IS_REWRITTEN else "pooled this rank's tokens"):
        model(**inputs)


@pytest.mark.parametrize("how", ["subclass", "patch the module", "patch the class"])
@pytest.mark.parametrize(
    ("family", "path", "method"),
    [
        ("deepseek_v32", "indexer", "forward"),
        ("deepseek_v32", "", "expand_kv"),
        ("deepseek_v4", "compressor", "forward"),
        ("deepseek_v4", "compressor.indexer.scorer", "forward"),
        ("minimax_m3_vl_text", "indexer", "forward" if sparse.IS_REWRITTEN else "build_block_mask"),
    ],
)
def test_a_change_to_a_method_that_magi_never_calls_is_refused(family, path, method, how, monkeypatch):
    model = sparse.model(family)
    part = model.model.layers[1].self_attn.get_submodule(path)
    if how == "subclass":
        part.__class__ = type("Own", (type(part),), {method: lambda *args: None})
    else:
        monkeypatch.setattr(part if how == "patch the module" else type(part), method, lambda *args: None)
    with pytest.raises(ValueError, match=f"has a {method} of its own"):
        adapter.prepare(tiny.packed(tiny.documents(3)), model)


@pytest.mark.skipif(not sparse.IS_REWRITTEN, reason="the indexers have no such function")
@pytest.mark.parametrize("family", sparse.FAMILIES)
def test_a_change_to_a_function_that_magi_never_calls_is_refused(family, monkeypatch):
    model = sparse.model(family)
    code = sys.modules[type(model).__module__]
    monkeypatch.setattr(code, "select_topk_indices", functools.partial(code.select_topk_indices, deterministic=True))
    with pytest.raises(ValueError, match="select_topk_indices is patched"):
        adapter.prepare(tiny.packed(tiny.documents(3)), model)


def test_attention_that_was_patched_before_magi_wraps_it_is_refused(monkeypatch):
    attention = type(sparse.model("deepseek_v32", "eager").model.layers[0].self_attn)
    monkeypatch.setattr(attention, "forward", lambda *args: None)
    interception = adapter._sparse.interception
    monkeypatch.setattr(interception, "_intercept_in", interception._intercept_in.__wrapped__)  # Without its cache.
    with pytest.raises(ValueError, match=r"DeepseekV32Attention\.forward is patched"):
        sparse.model("deepseek_v32")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "RoPE of its pooled keys"),
        ({"is_causal": False}, "needs is_causal=True"),
    ],
)
def test_configurations_that_pooling_cannot_honour_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        adapter.prepare(tiny.packed(tiny.documents(9)), sparse.model("deepseek_v4", **changes))


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("deepseek_v32", {"heads": (4, 1), "head_dim": (32, 24), "picks": 6, "indexer": (32, 16)}),
        ("minimax_m3_vl_text", {"heads": (4, 2), "head_dim": (16, 16), "picks": 12, "indexer": (2, 16)}),
        ("deepseek_v3", {"heads": (4, 4), "head_dim": (20, 16), "picks": None, "indexer": None}),
    ],
)
def test_the_plan_knows_the_picks_the_indexer_and_both_dims(family, expected, monkeypatch):
    model = (
        sparse.model(family) if family in sparse.FAMILIES else tiny.model(family, **sparse.LATENT | {"v_head_dim": 16})
    )
    calls, plan = [], magi.plan
    monkeypatch.setattr(magi, "plan", lambda *args, **options: calls.append(options) or plan(*args, **options))
    adapter.prepare(tiny.packed(tiny.documents(9)), model)
    assert calls == [expected]


def test_picks_are_refused_where_they_would_place_each_kind_of_layer_differently():
    with pytest.raises(ValueError, match="neither picks nor indexer"):
        adapter.prepare(tiny.packed(tiny.documents(9)), tiny.model("gemma4_text"), picks=4)
