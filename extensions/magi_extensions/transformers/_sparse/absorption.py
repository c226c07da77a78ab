"""The matrix of latent attention's `kv_b_proj`, with its adapters.

Attention runs on the latent itself: the matrix's key part multiplies the queries, and its value part the output. That
is right only if the projection is one linear map for all tokens. Its result on the identity is then its matrix.
"""

from typing import Any

import torch
from torch import Tensor, nn

from magi_extensions.transformers._models import Refusal

_QLORA_LINEAR = "bitsandbytes.nn.modules.Linear4bit"


def matrix_of(projection: nn.Module, latent: Tensor) -> Tensor:
    """[latent dim, outputs], differentiable in the projection's parameters."""
    if cause := _refusal(projection):
        raise Refusal(
            f"kv_b_proj {cause}, but sparse attention absorbs it into the queries, and so needs one linear map for all "
            "tokens. Leave it unquantised, and give it no adapter (exclude_modules=['kv_b_proj']), or LoRA or DoRA "
            "without dropout and bias"
        )
    matrix: Tensor = projection(torch.eye(latent.shape[-1], dtype=latent.dtype, device=latent.device))
    return matrix


def _refusal(layer: Any) -> str | None:
    cls = type(layer)
    # Other subclasses of Linear may round or normalise their input. That of QLoRA rounds only its weights.
    is_plain = cls.forward is nn.Linear.forward or f"{cls.__module__}.{cls.__name__}" == _QLORA_LINEAR
    if not (is_plain or cls.__module__.startswith("peft.tuners.lora.")):
        return f"is a {cls.__module__}.{cls.__name__}"
    # The hooks of accelerate replace the method too, but keep the earlier one.
    replaced = vars(layer).get("_old_forward", vars(layer).get("forward"))
    if replaced is not None and getattr(replaced, "__func__", None) is not cls.forward:
        return "has its forward replaced, as by X-LoRA or a quantiser"
    if is_plain:
        return None if layer.bias is None else "has a bias"
    for variant in layer.lora_variant.values():
        if type(variant).__name__ != "DoraLinearVariant":
            return f"has a LoRA with {type(variant).__name__}"
    if any(layer.lora_bias.values()):
        return "has a LoRA with lora_bias"
    if any(isinstance(x, nn.Dropout) and x.p and x.training for x in layer.lora_dropout.values()):
        return "has a LoRA with lora_dropout"
    return _refusal(layer.base_layer)
