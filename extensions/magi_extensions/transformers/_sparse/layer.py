"""What the sparse layers have in common: the checks of a call, picking, attention, and the indexer's loss."""

from abc import ABC, abstractmethod
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import magi
from magi_extensions.transformers._attention import checked_call
from magi_extensions.transformers._autograd import depending_on
from magi_extensions.transformers._models import Layer, Refusal
from magi_extensions.transformers._share import Share


class Picks(NamedTuple):
    indices: Tensor
    logits: Tensor | None = None
    """The indexer's, for each pick, if its loss is wanted."""


class SparseLayer(ABC):
    """One call of a model's attention `module`, with its arguments. `code` is the model's Python module.

    Tensors are [1, tokens, ...], as the model's submodules take them.
    """

    UNPLANNED_IMPLEMENTATION = "eager"
    """An `attn_implementation` under which the model's own code puts its picks into the mask."""

    def __init__(
        self,
        module: Any,
        code: ModuleType,
        *,
        hidden_states: Tensor,
        position_embeddings: Any,
        attention_mask: object,
        magi_share: Share,
        cache: object = None,
        past_key_values: object = None,  # The cache's name in earlier releases of transformers.
        output_indexer_loss: bool = False,
        **others: Any,
    ) -> None:
        if cache is not None or past_key_values is not None:
            raise Refusal("a sparse layer has a cache, which would keep one rank's keys; leave use_cache=False")
        self.module, self.code, self.share = module, code, magi_share
        self.hidden, self.rotary_tables = hidden_states, position_embeddings
        mask = self.mask_of_tokens(attention_mask)
        self.reach = checked_call(module, mask, magi_share, others.pop("is_causal", None), others)
        self._wants_loss, self._deterministic = output_indexer_loss, others.get("deterministic") or None

    @staticmethod
    def serves(module: Any) -> bool:
        """False for a dense layer of the same class, which goes through the attention interface."""
        return True

    @staticmethod
    def mask_of_tokens(attention_mask: object) -> object:
        """The part of the layer's argument that says which tokens it may see."""
        return attention_mask

    @abstractmethod
    def layers(self) -> list[Layer]:
        """Those whose plans `forward` needs."""

    @abstractmethod
    def forward(self) -> Tensor:
        """The layer's hidden states."""

    def outputs(self, hidden: Tensor) -> tuple[Tensor | None, ...]:
        return hidden, None

    def on_trial(self) -> tuple[Tensor | None, ...]:
        """Only notes the layer's plans. The trial is about the model's own code, of which none runs here."""
        for layer in self.layers():
            self.share._plan_for(layer)
        return self.outputs(self.hidden)

    def indexing(self) -> torch.set_grad_enabled:
        """Around the indexer, which only its own loss trains. Detach its inputs too."""
        return torch.set_grad_enabled(self._wants_loss and torch.is_grad_enabled())

    def pick(
        self, q: Tensor, k: Tensor, plan: magi.Plan, *, scale: float, top_k: dict[str, Any], **scoring: Any
    ) -> Picks:
        """`top_k` has the arguments of `magi.top_k` alone, and `scoring` those that `magi.picked_scores` takes too."""
        k = k.to(q.dtype)
        indices = magi.top_k(q, k, plan, **top_k, **scoring)
        if not self._wants_loss:
            return Picks(indices)
        return Picks(indices, magi.picked_scores(q, k, plan, indices, **scoring) * scale)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor | None, plan: magi.Plan, picks: Picks | None = None, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """`out` and `lse`. With v=None, `options` has `v_dim`."""
        module, (indices, logits) = self.module, picks or (None, None)
        out, stats = magi.attention(
            q,
            k.to(q.dtype),
            None if v is None else v.to(q.dtype),
            plan,
            indices=indices,
            scale=module.scaling,
            dropout=module.attention_dropout if module.training else 0.0,
            deterministic=self._deterministic,
            stats=("lse",) if logits is None else ("lse", "picked_probs"),
            **options,
        )
        if logits is not None:
            assert stats.picked_probs is not None
            losses = _divergences(logits, stats.picked_probs)
            self.share._indexer_losses.keep(module, losses)
            # DDP and FSDP find the parameters that need gradients from the outputs, even if all others are frozen.
            out = depending_on(out, losses)
        return out, stats.lse


def _divergences(logits: Tensor, probs: Tensor) -> Tensor:
    """[tokens]: the KL divergence of the indexer's softmax from attention's `probs`, summed over a token's lists.

    Attention may have had a copy of a list for each of its heads, and further picks after the indexer's.
    """
    groups, picks = logits.shape[2:]
    target = functional.normalize(probs[..., :picks].unflatten(2, (groups, -1)).sum(3), p=1, dim=-1)
    log_p = logits.clamp_min(torch.finfo(logits.dtype).min).log_softmax(-1)  # Finite, since 0 * -inf is NaN.
    return functional.kl_div(log_p, target, reduction="none").sum((0, 2, 3))
