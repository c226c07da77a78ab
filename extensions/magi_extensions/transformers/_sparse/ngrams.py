"""The per-layer embeddings (PLE) of `qwen4_exp`: n-grams of token ids, and then a dilated convolution.

Both look only a few tokens back. So the model's own code runs on this rank's runs, each behind its halo. What lies
before a document's start is passed as the model's left padding is: with the id of EOS, and masked.
"""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

import magi
from magi_extensions.transformers._model_masks import ModelMask
from magi_extensions.transformers._models import ON_TRIAL
from magi_extensions.transformers._unprepared import check_needs_no_plan


class _SharedIds:
    """Takes the place of `ple_input_ids`, since in transformers 5.17 a PLE gets no keywords. FSDP rebuilds a tuple."""

    def __init__(self, ids: Tensor, share: Any) -> None:
        self.ids, self.share = ids, share


def hook_decoder_layers(model: nn.Module) -> None:
    """Makes each decoder layer hand the share to its PLE.

    It takes a hook: from transformers 5.23 on, a layer whose `forward` is wrapped silently stops checkpointing.
    """
    for layer in model.modules():
        is_decoder = any(cls.__name__ == "Qwen4ExpTextDecoderLayer" for cls in type(layer).__mro__)
        if is_decoder and layer.ple is not None and _add_share not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(_add_share, with_kwargs=True)


def _add_share(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (share := kwargs.get("magi_share")) is None:
        if isinstance(mask := kwargs.get("attention_mask"), ModelMask):
            check_needs_no_plan(layer, mask)  # Now, since the PLE would fail on the other inputs from `prepare`.
        return None
    return args, kwargs | {"ple_input_ids": _SharedIds(kwargs["ple_input_ids"], share)}


def intercept(code: ModuleType) -> None:
    own_embedding = code.Qwen4ExpTextPLELayer.forward

    @functools.wraps(own_embedding)
    def embed(ple: Any, hidden_states: Tensor, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(input_ids, _SharedIds):
            return own_embedding(ple, hidden_states, input_ids, *args, **kwargs)
        if hasattr(ple, ON_TRIAL):
            return hidden_states
        plan, reach = input_ids.share.plan, ple.short_conv_state_len + ple.ple_embedding.context_len
        order, own_rows = _orders(plan, reach, hidden_states.device)
        # Ids travel as one more than they are, so that the halo's zeros become -1.
        hidden, ids = (
            torch.cat([plan.halo(x[0], reach).flatten(0, 1), x[0]])[None, order]
            for x in (hidden_states, input_ids.ids.to(hidden_states.device) + 1)
        )
        is_real = ids > 0
        ids = torch.where(is_real, ids - 1, ple.ple_embedding.eos_token_id)
        return own_embedding(ple, hidden, ids, None, conv_mask=is_real)[:, own_rows]

    code.Qwen4ExpTextPLELayer.forward = embed


@torch.compiler.disable  # type: ignore[untyped-decorator]  # The runs differ in every batch.
def _orders(plan: magi.Plan, reach: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The order that turns [all halos, all rows] into runs behind their halos, and where the rows then are."""
    lengths = plan.runs.edges.diff()
    runs = torch.arange(len(lengths), device="cpu")
    order = torch.cat([runs.repeat_interleave(reach), runs.repeat_interleave(lengths)]).argsort(stable=True)
    own_rows = (order >= len(runs) * reach).nonzero()[:, 0]
    return order.to(device, non_blocking=True), own_rows.to(device, non_blocking=True)
