"""Where each model has its tokens: which inputs to split, and how to put the output together again.

Only a model's own arguments and modules without weights are touched, since LoRA replaces the modules that have some.
"""

import inspect
from collections.abc import Sequence
from typing import Any, ClassVar

import diffusers
import torch
from torch import Tensor, nn

from magi_extensions.diffusers._share import CallShare, ModelSettings, TokenStream

Arguments = dict[str, Any]  # Those of the model's `forward`, by name.


class ModelCall:
    """One call of a model. Each subclass is a family of models."""

    model_class: ClassVar[Any]
    rope: ClassVar[str] = "rope"  # The module that returns the rotary embedding, `(cos, sin)`.

    share: CallShare
    latents: TokenStream

    def __init__(self, model: Any, arguments: Arguments, settings: ModelSettings) -> None:
        raise NotImplementedError

    @staticmethod
    def self_attention(model: Any) -> list[Any]:
        """The layers, in the order in which they run."""
        return [block.attn for block in (*model.transformer_blocks, *model.single_transformer_blocks)]

    def split(self, arguments: Arguments) -> Arguments:
        """The arguments that differ on this rank."""
        raise NotImplementedError

    def rope_arguments(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return arguments

    def split_rotary(self, table: Tensor) -> Tensor:
        return self.latents.take("the rotary embedding", table, 1)

    def gather(self, sample: Tensor) -> Tensor:
        return self.share.gather(sample, self.latents)

    def _by_token(self, name: str, x: Tensor) -> Tensor:
        """This rank's part of [batch, tokens, ...], or all of [batch, 1, ...]."""
        return x if x.shape[1] == 1 else self.latents.take(name, x, 1)


class _Patches(ModelCall):
    """A model that cuts [batch, channels, frames, height, width] into patches, each of which is a token.

    A rank runs it on a video that has one of its patches in each frame. The rotary embedding still sees the real video.
    """

    def _cut(self, video: Tensor, patch: Sequence[int]) -> int:
        self._video, self._patch = video, tuple(patch)
        self._grid = [size // step for size, step in zip(video.shape[2:], patch, strict=True)]
        return self._grid[0] * self._grid[1] * self._grid[2]

    def split(self, arguments: Arguments) -> Arguments:
        patches = self._video
        for dim, step in enumerate(self._patch, 2):
            patches = patches.unfold(dim, step, step)
        return {"hidden_states": self.latents.take("hidden_states", patches.flatten(2, 4), 2).flatten(2, 3)}

    def rope_arguments(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return (self._video,) if self.share.is_split else arguments

    def gather(self, sample: Tensor) -> Tensor:
        batch, channels = sample.shape[:2]
        rows = sample.unflatten(2, (-1, self._patch[0])).transpose(1, 2).flatten(2)
        patches = super().gather(rows).view(batch, *self._grid, channels, *self._patch)
        return patches.permute(0, 4, 1, 5, 2, 6, 3, 7).flatten(6, 7).flatten(4, 5).flatten(2, 3)


class Wan(_Patches):
    """Text and images enter by cross-attention. Every rank has all their keys, so that stays as it is."""

    model_class = diffusers.WanTransformer3DModel

    def __init__(self, model: Any, arguments: Arguments, settings: ModelSettings) -> None:
        video = arguments["hidden_states"]
        self.share = CallShare(settings, [self._cut(video, model.config.patch_size)], video.device)
        (self.latents,) = self.share.streams

    @staticmethod
    def self_attention(model: Any) -> list[Any]:
        return [block.attn1 for block in model.blocks]

    def split(self, arguments: Arguments) -> Arguments:
        timestep = arguments["timestep"]
        by_token = {"timestep": self._by_token("timestep", timestep)} if timestep.ndim == 2 else {}
        return super().split(arguments) | by_token


class LTXVideo(ModelCall):
    """Text enters by cross-attention, which stays as it is, with its mask."""

    model_class = diffusers.LTXVideoTransformer3DModel

    def __init__(self, model: Any, arguments: Arguments, settings: ModelSettings) -> None:
        latents = self._video = arguments["hidden_states"]
        self.share = CallShare(settings, [latents.shape[1]], latents.device)
        (self.latents,) = self.share.streams

    @staticmethod
    def self_attention(model: Any) -> list[Any]:
        return [block.attn1 for block in model.transformer_blocks]

    def split(self, arguments: Arguments) -> Arguments:
        latents = arguments["hidden_states"]
        return {
            "hidden_states": self.latents.take("hidden_states", latents, 1),
            "timestep": self._by_token("timestep", arguments["timestep"].reshape(len(latents), -1)),
        }

    def rope_arguments(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return (self._video, *arguments[1:]) if self.share.is_split else arguments


class Flux(ModelCall):
    """The sequence is the text, then the image."""

    model_class = diffusers.FluxTransformer2DModel
    rope = "pos_embed"

    def __init__(self, model: Any, arguments: Arguments, settings: ModelSettings) -> None:
        if (arguments["joint_attention_kwargs"] or {}).get("attention_mask") is not None:
            raise ValueError(
                "joint_attention_kwargs has an attention_mask, which magi does not read. Pass a magi.Mask to "
                "parallelize instead"
            )
        text, latents = arguments["encoder_hidden_states"], arguments["hidden_states"]
        self.share = CallShare(settings, [text.shape[1], latents.shape[1]], latents.device)
        self._text, self.latents = self.share.streams

    def split(self, arguments: Arguments) -> Arguments:
        streams = {"encoder_hidden_states": self._text, "hidden_states": self.latents}
        own: Arguments = {name: stream.take(name, arguments[name], -2) for name, stream in streams.items()}
        for name in "controlnet_block_samples", "controlnet_single_block_samples":
            if arguments[name] is not None:
                own[name] = [self.latents.take(name, residual, -2) for residual in arguments[name]]
        return own

    def split_rotary(self, table: Tensor) -> Tensor:
        """It is made from all ids, since one that is stretched for large images reads their range."""
        text, image = table.tensor_split([self._text.tokens])
        return torch.cat([self._text.take("txt_ids", text, 0), self.latents.take("img_ids", image, 0)])


class HunyuanVideo(_Patches):
    """The sequence is the video, then the text, whose padding differs by sample."""

    model_class = diffusers.HunyuanVideoTransformer3DModel

    def __init__(self, model: Any, arguments: Arguments, settings: ModelSettings) -> None:
        video, config = arguments["hidden_states"], model.config
        tokens = self._cut(video, (config.patch_size_t, config.patch_size, config.patch_size))
        text_tokens = arguments["encoder_hidden_states"].shape[1]
        # The model too only counts the mask's ones, and takes so many of the first tokens.
        lengths = arguments["encoder_attention_mask"].sum(1, dtype=torch.int).tolist()
        used = [tokens + min(length, text_tokens) for length in lengths]
        self.share = CallShare(settings, [tokens, text_tokens], video.device, used)
        self.latents, self.text = self.share.streams
        self.share.first_frame_rows = int((self.latents.rows < self._grid[1] * self._grid[2]).sum())

    def split_rotary(self, table: Tensor) -> Tensor:
        return self.latents.take("the rotary embedding", table, 0)


_FAMILIES: tuple[type[ModelCall], ...] = Wan, LTXVideo, Flux, HunyuanVideo


def family_of(transformer: nn.Module) -> type[ModelCall]:
    """`forward` may be inherited or wrapped, as by FSDP and offloading, but not replaced, as by TeaCache."""
    defined_in = inspect.unwrap(transformer.forward).__module__ if isinstance(transformer, nn.Module) else None
    for family in _FAMILIES:
        if isinstance(transformer, family.model_class) and defined_in == family.model_class.__module__:
            return family
    raise TypeError(
        f"transformer is a {type(transformer).__name__}; it must be one of "
        f"{', '.join(family.model_class.__name__ for family in _FAMILIES)}, with diffusers' forward. Pass a pipeline's "
        "`.transformer`, before you wrap it in DDP or torch.compile"
    )
