"""`parallelize`, and the hooks that split a transformer's inputs over the ranks and gather its output."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.hooks import RemovableHandle

import magi
from magi_extensions._masks import untraced
from magi_extensions.diffusers._checks import check_hooks, same_on_all_ranks
from magi_extensions.diffusers._families import Arguments, HunyuanVideo, ModelCall, family_of
from magi_extensions.diffusers._processors import Rotary, adopt
from magi_extensions.diffusers._share import ModelSettings, Pick


def parallelize(
    transformer: nn.Module,
    group: ProcessGroup | DeviceMesh | None = None,
    *,
    mask: magi.Mask | None = None,
    quantize: str | None = None,
    pick: Pick | None = None,
    block: int = 128,
    **plan_options: Any,
) -> None:
    """Spreads a transformer's tokens over a group, in place. All ranks call it, and may again with other options.

    The model keeps its arguments, its output and its state dict. Calling it becomes collective: every rank passes the
    same whole inputs, and gets the whole output. In training, average the parameters' gradients over the group.

    Args:
        transformer: of Wan, LTX-Video, Flux or HunyuanVideo.
        group: a process group or a 1-D device mesh; `None` means this rank alone.
        mask: of self-attention, over its tokens in the model's order. By default all see all.
        quantize: "int8" or "fp8" runs self-attention in 8 bits, for inference only.
        pick: `pick(q, k, layer)` gets each block's mean query and key, [batch, blocks, heads, dim], and the layer's
            number. It returns the key blocks that each query block sees, [batch, blocks, heads, picks], or `None`.
        block: the tokens of such a block.
        **plan_options: for `magi.plan`, such as `head_parallel`.
    """
    family = family_of(transformer)
    if not isinstance(group, ProcessGroup | DeviceMesh | None):
        raise TypeError(f"group is a {type(group).__name__}; it must be a process group, a 1-D DeviceMesh or None")
    if not isinstance(mask, magi.Mask | None):
        raise TypeError(f"mask is a {type(mask).__name__}; it must be a magi.Mask or None")
    if not (pick is None or callable(pick)):
        raise TypeError(f"pick is {pick!r}; it must be None, or a function of the blocks' q and k and a layer's number")
    if not isinstance(block, int) or block < 2:
        raise ValueError(f"block is {block!r}; it must be a number of tokens, at least 2")
    model: Any = transformer
    shape = {"heads": (model.config.num_attention_heads,) * 2, "head_dim": model.config.attention_head_dim}
    inspect.signature(magi.plan).bind(mask, group, **shape, **plan_options)  # Raises for an unknown option.
    group = group.get_group() if isinstance(group, DeviceMesh) else group
    group = group if group is not None and group.size() > 1 else None
    settings = ModelSettings(group, mask, quantize, pick, block, shape | plan_options)
    if hasattr(model, "_magi_hooks"):
        model._magi_hooks.settings = settings
    else:
        model._magi_hooks = _CallHooks(model, family, settings)


class _CallHooks:
    """The model's own hooks start and end a `ModelCall`, which those on its parts read."""

    def __init__(self, model: Any, family: type[ModelCall], settings: ModelSettings) -> None:
        self.settings, self._family = settings, family
        self._call: ModelCall | None = None
        self._parts: list[nn.Module] = []
        self._handles: list[RemovableHandle] = []
        model.register_forward_pre_hook(self._split, with_kwargs=True)
        model.register_forward_hook(self._gather, prepend=True, always_call=True)
        self._hook_parts(model)

    def _hook_parts(self, model: Any) -> None:
        """Moves the hooks if a part has been replaced, as the rotary embedding is to make longer videos."""
        rope, refiners, blocks = getattr(model, self._family.rope), [], []
        if self._family is HunyuanVideo:
            refiners = [model.context_embedder]
            if model.config.image_condition_type == "token_replace":
                blocks = [*model.transformer_blocks, *model.single_transformer_blocks]
        if (parts := [rope, *refiners, *blocks]) == self._parts:
            return
        for handle in self._handles:
            handle.remove()
        self._parts = parts
        self._handles = [
            rope.register_forward_pre_hook(self._before_rope),
            rope.register_forward_hook(self._after_rope),
            *(refiner.register_forward_hook(self._split_text) for refiner in refiners),
            *(block.register_forward_pre_hook(_count_first_frame) for block in blocks),
        ]

    @untraced
    def _split(self, model: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> tuple[tuple[Any, ...], Arguments]:
        group = self.settings.group
        # Either difference would leave some ranks waiting in a collective call that the others never make.
        state = {
            "torch.is_grad_enabled()": torch.is_grad_enabled(),
            "the number of plans since the last parallelize": self.settings.plan.cache_info().misses,
        }
        with same_on_all_ranks(group, state) as arguments:
            bound = inspect.signature(family_of(model).model_class.forward).bind(model, *args, **kwargs)
            bound.apply_defaults()
            arguments |= {name: value for name, value in bound.arguments.items() if name != "self"}
            # In every call, since loading an IP-adapter or enabling a cache changes these.
            self._hook_parts(model)
            for number, layer in enumerate(self._family.self_attention(model)):
                layer._magi_number = number
                adopt(layer.processor)
            if group is not None:
                check_hooks(model)
        call = self._call = self._family(model, arguments, self.settings)
        return ((), arguments | call.split(arguments)) if call.share.is_split else (args, kwargs)

    @untraced
    def _gather(self, model: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        call, self._call = self._call, None
        if call is None or output is None or not call.share.is_split:  # The output is None if the model has raised.
            return output
        sample = call.gather(output[0])
        return (sample,) if isinstance(output, tuple) else type(output)(sample=sample)

    def _before_rope(self, rope: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return args if self._call is None else self._call.rope_arguments(args)

    def _after_rope(self, rope: nn.Module, args: tuple[Any, ...], tables: tuple[Tensor, Tensor]) -> Rotary:
        if (call := self._call) is None:
            raise RuntimeError(
                "a parallelized transformer's forward or rotary embedding was called directly, which would ignore its "
                "group and options. Call the model itself: transformer(...)"
            )
        return call.split_rotary(tables[0]), call.split_rotary(tables[1]), call.share

    def _split_text(self, refiner: nn.Module, args: tuple[Any, ...], text: Tensor) -> Tensor:
        """HunyuanVideo's refiner mixes the text's tokens, so every rank runs it on all of them."""
        return self._call.text.take("the text", text, 1) if isinstance(self._call, HunyuanVideo) else text


def _count_first_frame(block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """HunyuanVideo's last argument says how many of the first rows belong to the first frame."""
    rotary = args[4]
    return (*args[:-1], rotary[2].first_frame_rows) if len(rotary) == 3 else args
