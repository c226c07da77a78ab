"""diffusers' own attention processors, with their call of self-attention sent to magi.

The `CallShare` reaches them as a third entry of the rotary embedding, `(cos, sin, share)`, which all blocks pass on.
Gradient checkpointing keeps a block's arguments, so a recomputed block gets the share of its own forward pass, whatever
the model has run since.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor, FluxIPAdapterAttnProcessor
from diffusers.models.transformers.transformer_hunyuan_video import HunyuanVideoAttnProcessor2_0
from diffusers.models.transformers.transformer_ltx import LTXVideoAttnProcessor
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from magi_extensions.diffusers._share import CallShare

Rotary = tuple[Tensor, Tensor] | tuple[Tensor, Tensor, CallShare] | None


class _FirstAttention(TorchFunctionMode):
    """Serves a processor's first `scaled_dot_product_attention`. Later ones are to an IP-adapter's keys, and local."""

    def __init__(self, layer: nn.Module, share: CallShare) -> None:
        super().__init__()
        self.layer, self.share, self.served = layer, share, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.unflatten:  # Under a mode, torch.compile can trace the function but not the method.
            func = torch.unflatten
        if func is not F.scaled_dot_product_attention or self.served:
            return func(*args, **(kwargs or {}))
        self.served = True
        # Only HunyuanVideo passes a mask. It hides the text's padding, which the share's plans hide too.
        named = dict(zip(("query", "key", "value"), args, strict=False)) | (kwargs or {})
        q, k, v = (named[name].transpose(1, 2) for name in ("query", "key", "value"))
        return self.share.attend(self.layer, q, k, v).transpose(1, 2)


def _process(stock: Callable[[Rotary], Any], layer: nn.Module, rotary: Rotary) -> Any:
    if rotary is None or len(rotary) == 2:
        if hasattr(layer, "_magi_number"):  # Others may share a processor with self-attention.
            raise ValueError(
                "self-attention got a rotary embedding without the entry that magi appends to (cos, sin), and would "
                "see only this rank's tokens. Register hooks that change the embedding before calling parallelize, and "
                "call the whole transformer, not a block"
            )
        return stock(rotary)
    attention = _FirstAttention(layer, rotary[2])
    with attention:
        result = stock(rotary[:2])
    if not attention.served:
        raise ValueError(
            "diffusers' attention back end is one that does not call torch's scaled_dot_product_attention, so magi "
            "cannot take its place. Call transformer.set_attention_backend('native')"
        )
    return result


# diffusers reads a processor's signature to choose what to pass, so these spell out their parameters.
class _Processor:
    def __call__(
        self,
        attn: nn.Module,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Rotary = None,
    ) -> Any:
        stock = partial(super().__call__, attn, hidden_states, encoder_hidden_states, attention_mask)  # type: ignore[misc]
        return _process(stock, attn, image_rotary_emb)


class MagiWanAttnProcessor(_Processor, WanAttnProcessor):  # type: ignore[misc]
    pass


class MagiLTXVideoAttnProcessor(_Processor, LTXVideoAttnProcessor):  # type: ignore[misc]
    pass


class MagiFluxAttnProcessor(_Processor, FluxAttnProcessor):  # type: ignore[misc]
    pass


class MagiHunyuanVideoAttnProcessor(_Processor, HunyuanVideoAttnProcessor2_0):  # type: ignore[misc]
    pass


class MagiFluxIPAdapterAttnProcessor(FluxIPAdapterAttnProcessor):  # type: ignore[misc]
    def __call__(
        self,
        attn: nn.Module,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Rotary = None,
        ip_hidden_states: list[Tensor] | None = None,
        ip_adapter_masks: Tensor | None = None,
    ) -> Any:
        adapter = {"ip_hidden_states": ip_hidden_states, "ip_adapter_masks": ip_adapter_masks}
        stock = partial(super().__call__, attn, hidden_states, encoder_hidden_states, attention_mask, **adapter)
        return _process(stock, attn, image_rotary_emb)


_SUBCLASSES = {
    WanAttnProcessor: MagiWanAttnProcessor,
    LTXVideoAttnProcessor: MagiLTXVideoAttnProcessor,
    FluxAttnProcessor: MagiFluxAttnProcessor,
    HunyuanVideoAttnProcessor2_0: MagiHunyuanVideoAttnProcessor,
    FluxIPAdapterAttnProcessor: MagiFluxIPAdapterAttnProcessor,
}


def adopt(processor: object) -> None:
    """Makes a stock processor one of magi's. It stays the same object, so an IP-adapter's weights keep their names."""
    kind = type(processor)
    if kind in _SUBCLASSES:
        processor.__class__ = _SUBCLASSES[kind]
    elif kind not in _SUBCLASSES.values():
        raise ValueError(
            f"a self-attention layer has the processor {kind.__name__}, which might mix tokens in ways that magi "
            f"cannot see. It must be one of diffusers' own: {', '.join(stock.__name__ for stock in _SUBCLASSES)}"
        )
