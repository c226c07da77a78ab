"""`CallShare`: a rank's tokens in one call of a transformer, and attention over them.

Self-attention's sequence is one *stream* of tokens, the latents, or two: the latents and the text, in either order. A
plan places that whole sequence, so a rank may get no token of a stream. The models cannot run on an empty stream, so
the rank then runs a *stand-in*: a copy of the stream's first token, which attention and the output leave out.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

import magi
from magi import Mask, Plan
from magi_extensions._masks import untraced
from magi_extensions.diffusers._blocks import PickedBlocks

Pick = Callable[[Tensor, Tensor, int], Tensor | None]

# Data sets have a few resolutions, and prompts a few hundred lengths. All ranks see the same, so their caches agree.
_KEPT_PLANS = 64


class ModelSettings:
    """What `parallelize` was given, and the plans made from it."""

    def __init__(
        self,
        group: ProcessGroup | None,
        mask: Mask | None,
        quantize: str | None,
        pick: Pick | None,
        block: int,
        plan_options: dict[str, Any],
    ) -> None:
        self.group, self.quantize, self.pick, self.block = group, quantize, pick, block
        self._mask, self._plan_options = mask, plan_options
        self.plan = functools.lru_cache(_KEPT_PLANS)(self._new_plan)

    def mask(self, tokens: int, used: int) -> Mask:
        """The mask of a sequence whose tokens after the first `used` are padding."""
        unpadded = Mask.full(used).pad(tokens - used)
        if self._mask is None:
            return unpadded
        if self._mask.shape != unpadded.shape:
            raise ValueError(
                f"mask has shape {self._mask.shape}, but self-attention has {tokens} tokens in this call. Call "
                f"parallelize again with a mask of shape {unpadded.shape}"
            )
        return self._mask if used == tokens else self._mask & unpadded

    def _new_plan(self, tokens: int, used: int) -> Plan:
        if used == tokens:
            return magi.plan(self.mask(tokens, used), self.group, **self._plan_options)
        return self.plan(tokens, tokens).with_mask(self.mask(tokens, used))

    def __deepcopy__(self, _: object) -> Self:
        """A copy of the model, as for a moving average, shares the process group."""
        return self


class TokenStream:
    """This rank's tokens of one stream, which takes `tokens` places of the sequence from `start` on."""

    def __init__(self, indices: Tensor, start: int, tokens: int, device: torch.device) -> None:
        own = indices[(indices >= start) & (indices < start + tokens)] - start
        self.start, self.tokens, self.owned = start, tokens, len(own)
        self.has_stand_in = tokens > 0 and self.owned == 0
        self.rows = own.new_zeros(1) if self.has_stand_in else own
        self._rows = self.rows.to(device, non_blocking=True)

    def take(self, name: str, x: Tensor, dim: int) -> Tensor:
        """This rank's rows of `x`. Its gradient is zero at the others."""
        if x.shape[dim] != self.tokens:
            raise ValueError(f"{name} has shape {list(x.shape)}; it must have {self.tokens} tokens along dim {dim}")
        return x if self.owned == self.tokens else x.index_select(dim, self._rows.to(x.device))


class CallShare:
    """This rank's tokens of one call. It is no dataclass, since FSDP rebuilds those.

    Args:
        settings: of the model.
        lengths: the tokens of each stream, in the sequence's order.
        device: of the latents.
        used: for each sample, how many of the sequence's tokens are not padding; or `None` if none has padding.
    """

    def __init__(
        self, settings: ModelSettings, lengths: Sequence[int], device: torch.device, used: Sequence[int] | None = None
    ) -> None:
        tokens = sum(lengths)
        self._settings, self._plan = settings, settings.plan(tokens, tokens)
        self.is_split = settings.group is not None
        self.first_frame_rows = 0  # HunyuanVideo's image-to-video blocks treat these rows apart.
        indices = self._plan.indices
        self.streams = [TokenStream(indices, sum(lengths[:i]), length, device) for i, length in enumerate(lengths)]
        # A plan's samples share its mask, so samples with different padding each have their own plan.
        used = [tokens] if used is None else used if len(set(used)) > 1 else used[:1]
        self._plans = [settings.plan(tokens, count) for count in used]
        self._blocks = [PickedBlocks(settings.block, tokens, count, indices, device) for count in used if settings.pick]
        first, *others = (int(stream.has_stand_in) for stream in self.streams)
        self._stand_ins = first, sum(others)  # Before this rank's own rows, and after them.

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Self-attention of this rank's [batch, tokens, heads, dim], stand-ins included. Collective."""
        before, after = self._stand_ins
        if before or after:
            q, k, v = (x[:, before : x.shape[1] - after] for x in (q, k, v))
        if len(self._plans) == 1:
            out = self._attend(layer, 0, q, k, v)
        else:
            samples = zip(range(len(self._plans)), q.split(1), k.split(1), v.split(1), strict=True)
            out = torch.cat([self._attend(layer, *sample) for sample in samples])
        return F.pad(out, (0, 0, 0, 0, before, after)) if before or after else out

    def _attend(self, layer: nn.Module, sample: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        settings = self._settings
        indices = None if settings.pick is None else self._picks(settings.pick, layer, sample, q, k)
        block = 1 if indices is None else settings.block
        return magi.attention(q, k, v, self._plans[sample], indices=indices, block=block, quantize=settings.quantize)

    @untraced  # Or each layer's number would compile its block again.
    def _picks(self, pick: Pick, layer: Any, sample: int, q: Tensor, k: Tensor) -> Tensor | None:
        means = self._blocks[sample].means(q, k, self._settings.group)
        with torch.no_grad():
            return pick(*means, layer._magi_number)

    def gather(self, x: Tensor, stream: TokenStream) -> Tensor:
        """All ranks' rows of a stream, from this rank's [batch, tokens, channels]. Collective, as is its backward."""
        before = sum(other.owned for other in self.streams if other.start < stream.start)
        after = sum(other.owned for other in self.streams if other.start > stream.start)
        rows = F.pad(x[:, : stream.owned], (0, 0, before, after))
        return self._plan.undispatch(rows, dim=1).narrow(1, stream.start, stream.tokens).contiguous()
