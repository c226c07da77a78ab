"""Which models cannot run on a share of the tokens, by their class and configuration. A trial finds the rest."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

IMPLEMENTATION = "magi"
OVERLAY = "the model's mask has an overlay that magi cannot plan"
NO_INTERFACE = "its layers do not use the attention interface of transformers"
ON_TRIAL = "_magi_on_trial"  # An attribute of each module of the trial's copy.
_SPARSE = "its sparse attention picks or pools keys from the whole sequence, in code that magi does not know"
_SPARSE_MODELS = ("deepseek_v32", "glm_moe_dsa", "deepseek_v4", "minimax_m3_vl_text", "qwen4_exp_text")  # Served.
# Why a type of layer is refused, or None if it is served. A type that is missing here is refused as unknown.
_LAYER_TYPES = {
    **dict.fromkeys(["full_attention", "sliding_attention", "chunked_attention", "mlp", "moe"]),
    **dict.fromkeys(["linear_attention", "hybrid", "hybrid_sliding", "conv"]),  # The trial tells which are served.
    **dict.fromkeys(["compressed_sparse_attention", "heavily_compressed_attention"], _SPARSE),
    **dict.fromkeys(["deepseek_sparse_attention", "minimax_m3_sparse", "qwen_sparse_attention"], _SPARSE),
    "indexed_attention": _SPARSE,  # In later releases of transformers, the one name of those three.
}


class Reach(NamedTuple):
    """Which tokens of its document a layer's query sees. None is no bound, so the default is plainly causal."""

    back: int | None = None
    ahead: int | None = 0
    chunk: int | None = None
    in_span: tuple[int | None, int | None] | None = None
    """How far back and ahead it sees within its own image span, if that is further."""

    @property
    def is_causal(self) -> bool:
        return self.ahead == 0


class Sparsity(NamedTuple):
    """How a layer picks its keys. `picks` and `indexer` are those of `magi.plan`."""

    picks: int | None = None
    indexer: tuple[int, int] | None = None
    block: int | None = None
    """The size of the blocks of tokens that it picks or pools, if any."""
    pools: bool = False


class Layer(NamedTuple):
    """What tells one layer's plan from another's."""

    reach: Reach
    heads: tuple[int, int]
    head_dim: tuple[int, int]
    sparsity: Sparsity = Sparsity()


class Refusal(ValueError):
    """A model does something that magi cannot honour."""


class NoPlanError(ValueError):
    """Attention was called without the keyword that `prepare` adds."""


def inner_model(model: nn.Module) -> Any:
    """The transformers model inside `model`, which may be wrapped."""
    inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if inner is None:
        raise TypeError(f"model is a {type(model).__name__}, but must be a transformers model, or wrap one")
    return inner


def checked_model(model: nn.Module) -> Any:
    """As `inner_model`, but raises if the model's class or configuration cannot be honoured."""
    inner = inner_model(model)
    if reason := _refusal(inner, inner.config.get_text_config()):
        raise refused(inner, reason)
    return inner


def refused(model: nn.Module, reason: str) -> Refusal:
    return Refusal(f"magi cannot run this {type(model).__name__}: {reason}")


def takes(model: nn.Module, keyword: str) -> bool:
    return keyword in inspect.signature(model.forward).parameters


def is_masked_lm(kind: type) -> bool:
    """Whether the labels of such a model belong to their own tokens, and are not shifted."""
    return any(cls.__name__.endswith("ForMaskedLM") for cls in kind.__mro__)


def prepared_mask(real: Tensor) -> Tensor:
    """An `attention_mask` that `is_prepared` knows again. transformers hands on a boolean one as it is."""
    mask = real.to(torch.bool, copy=True)
    vars(mask)["magi_prepared"] = True
    return mask


def is_prepared(attention_mask: object) -> bool:
    return hasattr(attention_mask, "magi_prepared")


def _refusal(model: Any, config: Any) -> str | None:
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder, but must be a causal or masked language model"
    if not (model.can_generate() or is_masked_lm(type(model)) or model.base_model is model):
        return "it must be a causal or masked language model, or the base model of one"
    if model.base_model is model and getattr(model, "pooler", None) is not None:
        return "its pooler would read each rank's own first token; build it with add_pooling_layer=False"
    layer_types = getattr(config, "layer_types", None) or ()
    for kind in layer_types:
        reason = _LAYER_TYPES.get(kind, "magi does not know what its layers do with the sequence")
        if reason and not (reason == _SPARSE and config.model_type in _SPARSE_MODELS):
            return f"{reason} (layer type {kind!r})"
    if getattr(model, "_is_stateful", False) and not layer_types:
        return "its recurrent layers need all tokens in order"
    if set(layer_types) == {"linear_attention"}:
        return "it has only recurrent layers, but magi serves those only beside attention"
    if model.use_kernels and "linear_attention" in layer_types:
        return "use_kernels replaces its recurrent layers by code that needs all tokens in order; load it without"
    if not (model.is_backend_compatible() or model._can_set_attn_implementation()):
        return NO_INTERFACE
    if not takes(model, "position_ids"):
        return "it takes no position_ids, so it would count positions from each rank's first token"
    if config._attn_implementation != IMPLEMENTATION:
        return f"its attn_implementation is {config._attn_implementation!r}, but must be {IMPLEMENTATION!r}"
    # It sets in only after thousands of tokens, and so cannot show in a trial. Llama 4's is served.
    if getattr(config, "attn_temperature_tuning", False) and config.model_type != "llama4_text":
        return "attn_temperature_tuning scales queries by their place in the input, and not by position_ids"
    return None
