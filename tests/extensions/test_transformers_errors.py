"""What the transformers adapter cannot honour raises."""

from functools import partial

import pytest
import torch

from tests.extensions import small_configs
from tests.extensions import tiny_models as tiny
from tests.extensions.tiny_models import adapter, transformers

IDS = torch.arange(3, 11).view(2, 4)
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
OLD_CODE = pytest.mark.skipif(transformers.__version__ != "5.17.0", reason="later releases have rewritten this model")


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"attention": "sdpa"}, "attn_implementation is 'sdpa'"),
        ("mamba", {}, "recurrent layers"),
        ("minimax", {"layer_types": ["linear_attention", "full_attention"]}, "needs them all, in order"),
        ("bloom", {}, "attention interface"),
        ("gemma", {"use_bidirectional_attention": True}, "GemmaAttention has is_causal=False"),
        ("gemma2", {"use_bidirectional_attention": True}, "Gemma2Attention has is_causal=False"),
        ("doge", {}, "reads attention_mask.dtype"),
        ("llama", {"attn_temperature_tuning": True}, "attn_temperature_tuning scales queries"),
        ("roberta", {"is_decoder": True}, "padding index"),
        ("nemotron", {}, "do not pass their keyword arguments on to attention"),
        pytest.param("moshi", {"ffn_dim": 32}, "do not pass their keyword arguments on to attention", marks=OLD_CODE),
    ],
)
def test_models(family, changes, message):
    model = tiny.model(family, **changes)
    with pytest.raises(ValueError, match=message):
        model(**adapter.prepare({"input_ids": IDS}, model))


@pytest.mark.parametrize("family", ["git", *(pytest.param(x, marks=OLD_CODE) for x in ("falcon", "gptj"))])
def test_models_with_a_table_of_attention_classes_say_so_when_built(family):
    with pytest.raises(ValueError, match=r"ATTENTION_CLASSES, and do not use the attention interface"):
        transformers.AutoModelForCausalLM.from_config(small(family), attn_implementation="magi")


def test_only_a_slice_of_the_whole_mask_passes():
    mask = adapter._model_masks.ModelMask(adapter._models.Reach(), None, None)
    assert mask[:, :, 0:, :] is mask
    with pytest.raises(ValueError, match="magi forms no mask tensor"):
        mask[:, :, -1:, :]


def test_kosmos_counts_positions_from_its_padding_index():
    model = transformers.AutoModelForImageTextToText.from_config(small("kosmos-2.5"), attn_implementation="magi")
    with pytest.raises(ValueError, match=r"embed_positions .* counts positions from a padding index"):
        adapter.prepare({"input_ids": IDS}, model)


def test_spans_are_refused_where_magi_cannot_tell_which_tokens_they_hold(monkeypatch):
    model = tiny.model()
    inputs = adapter.prepare({"input_ids": IDS}, model)
    with_spans = partial(transformers.masking_utils.create_causal_mask, block_sequence_ids=IDS.view(1, 8) // 3)
    monkeypatch.setattr(f"{type(model).__module__}.create_causal_mask", with_spans)
    with pytest.raises(ValueError, match="an overlay that magi cannot plan"):
        model(**inputs)


def small(model_type):
    return small_configs.small(transformers.AutoConfig.for_model(model_type))


def test_a_classifier_would_pool_one_ranks_tokens():
    model = transformers.AutoModelForSequenceClassification.from_config(tiny.config("llama"))
    with pytest.raises(ValueError, match="must be a causal or masked language model"):
        adapter.prepare({"input_ids": IDS}, model)


def test_paligemma_makes_a_mask_of_its_own():
    text = tiny.config("gemma", use_bidirectional_attention=False)
    model = transformers.PaliGemmaForConditionalGeneration(
        transformers.PaliGemmaConfig(text_config=text, vision_config=VISION)
    )
    model.set_attn_implementation("magi")
    with pytest.raises(ValueError, match=r"reads attention_mask\.ndim"):
        model(**adapter.prepare({"input_ids": IDS}, model))


def test_gemma_runs_on_text_with_or_without_spans():
    config = transformers.Gemma3Config(text_config=tiny.config("gemma3_text"), vision_config=VISION)
    model = transformers.Gemma3ForConditionalGeneration(config)
    batch = tiny.padded(tiny.documents(9, 7))
    model.set_attn_implementation("eager")
    batches = [batch, batch | {"token_type_ids": batch["attention_mask"]}]
    expected = [model(**x).loss for x in batches]
    model.set_attn_implementation("magi")
    for x, loss in zip(batches, expected, strict=True):
        tiny.assert_close(model(**adapter.prepare(x, model)).loss, loss)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"magi_share": None}, "got no plan"),
        ({"attention_mask": torch.ones(1, 1, 8, 8).bool()}, "mask of its own"),
        ({"output_attentions": True}, "attention weights"),
        ({"position_bias": torch.zeros(1)}, "passes position_bias"),
        ({"shift_labels": None}, "batch_size"),
    ],
)
def test_calls(changes, message):
    model = tiny.model("gpt_oss")
    with pytest.raises(ValueError, match=message):
        model(**adapter.prepare({"input_ids": IDS, "labels": IDS}, model) | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_ids": IDS.tolist()}, "'input_ids': 'a list'"),
        ({"input_ids": IDS[0]}, r"\[rows, length\]"),
        ({"input_ids": IDS[:0]}, "not empty"),
        ({"labels": IDS[:, 0]}, r"'labels'\] is a tensor of shape \[2\]"),
        ({"position_ids": IDS[:, :3]}, "'position_ids'"),
        ({"attention_mask": torch.ones(2, 1, 4, 4)}, "'attention_mask'"),
        ({"attention_mask": torch.tensor([[1, 1, 2, 2]] * 2)}, "holds 2"),
        ({"attention_mask": torch.tensor([[0, 1, 1, 0], [1, 0, 1, 1]])}, "gap in row 1"),
        ({"attention_mask": IDS > 3, "position_ids": torch.tensor([[0, 5, 6, 7], [0, 1, 4, 5]])}, "token 2 of row 1"),
        ({"position_ids": torch.tensor([2, 3, 2, 3]).expand(3, 2, 4)}, "fall back on all axes at token 2 of row 0"),
        ({"attention_mask": IDS > 0, "position_ids": torch.tensor([0, 1, 2, 5]).expand(4, 2, 4)}, "jump forward"),
        ({"pixel_values": torch.zeros(2, 3, 8, 8)}, "'pixel_values'"),
        ({"cu_seq_lens_q": torch.tensor([0, 3, 8])}, "'cu_seq_lens_q'.* marks documents"),
        ({"seq_idx": torch.tensor([[0, 0, 1, 1]] * 2)}, "'seq_idx'.* marks documents"),
    ],
)
def test_batches(changes, message):
    with pytest.raises(ValueError, match=message):
        adapter.prepare({"input_ids": IDS} | changes, tiny.model())


def test_arguments():
    with pytest.raises(TypeError, match="batch is a Tensor"):
        adapter.prepare(IDS, tiny.model())
    with pytest.raises(TypeError, match="model is a Identity"):
        adapter.prepare({"input_ids": IDS}, torch.nn.Identity())
    with pytest.raises(ValueError, match="total is -1"):
        adapter.prepare({"input_ids": IDS}, tiny.model(), total=-1)
    with pytest.raises(ValueError, match="placement"):
        adapter.prepare({"input_ids": IDS}, tiny.model(), placement="zigzag")
