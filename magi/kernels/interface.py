"""What every back end offers: attention of one set of queries over one or more stages of keys.

For a visible pair, with the global positions of `Stages.positions`:

    logit  = scale * q . k
    logit  = softcap * tanh(logit / softcap)                      with `softcap`
    logit -= slopes[head] * |query position - key position|       with `slopes`
    lse    = log(sum(exp(logit)) + exp(sink[head]))               with `sink`
    out    = sum(exp(logit - lse) * keep / (1 - dropout) * v)     with `keep` as in dropout.py, which lse ignores

Back ends know nothing of batches or ranks. A batch arrives as more heads, and whatever depends on the sample
or the global head arrives as a tensor with an entry for each head of q.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from magi.mask import Mask
from magi.mask.slices import Integers

T = TypeVar("T")
Pair = tuple[Tensor, Tensor]
# The type of the bytes of q and k, by `quantize`. uint8 holds E4M3.
BYTES = {"int8": torch.int8, "fp8": torch.uint8}


class Options(NamedTuple):
    """The checked options of a call. Tensors are contiguous, on q's device, and by head of q."""

    scale: float
    softcap: float | None = None
    dropout: float = 0.0  # Below 1.
    deterministic: bool = False  # Whether backward must give the same bits on every run. Forward always does.
    quantize: str | None = None  # A key of BYTES. Then there is no backward, softcap, dropout or slopes.
    slopes: Tensor | None = None  # [heads], in the wide type.
    seeds: Tensor | None = None  # [heads, 2], int64 from 0 to 2^32 - 1. Given exactly when `dropout` is above 0.
    sink: Tensor | None = None  # [heads], in the wide type.
    # [heads], in the wide type, and -inf at first. By the end of `finish`, forward has raised each entry in place to
    # the head's largest visible logit. Backward gets None.
    max_logits: Tensor | None = None
    scales: Tensor | None = None  # With `quantize`, forward gets k and v in bytes, and these: see quantization.py.

    def for_backward(self) -> "Options":
        return self if self.max_logits is None else self._replace(max_logits=None)


class Positions(NamedTuple):
    """Where each row is in the whole sequence. They fit int32, and follow no order.

    Keys count from 0. The last query is where the last key is, so a query's position may be negative.
    """

    queries: Integers
    keys: list[Integers]  # By stage.


class Spare(NamedTuple):
    """Multiprocessors that a kernel leaves to others until `stream` has done what it has been given."""

    sms: int
    stream: torch.cuda.Stream


class Stages:
    """Masks over the same queries, each against keys of its own, and the schedules made from them.

    One device has one stage. Under a plan, the local keys and each arrival are a stage each.
    """

    def __init__(self, masks: Sequence[Mask], locate: Callable[[], Positions] | None = None) -> None:
        # Not the masks themselves: they are the weak keys that this object is cached under.
        self.slices = [mask.slices for mask in masks]
        self.q_len = masks[0].shape[0]
        self.k_lens = [mask.shape[1] for mask in masks]
        self._locate = locate
        self._cache: dict[Hashable, Any] = {}

    def positions(self) -> Positions:
        """Made anew, for slopes and dropout. Without `locate`, the stages' keys end to end are the whole sequence."""
        if self._locate:
            return self._locate()
        edges = np.cumsum(self.k_lens)
        return Positions(np.arange(edges[-1] - self.q_len, edges[-1]), np.split(np.arange(edges[-1]), edges[:-1]))

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self._cache:
            self._cache[key] = build()
        result: T = self._cache[key]
        return result


class Forward(Protocol):
    """A forward pass under way. Run every stage once, in order, then finish."""

    def run(self, stage: int, k: Tensor, v: Tensor, *, spare: Spare | None = None) -> None:
        """Attends to one stage's keys."""

    def finish(self) -> tuple[Tensor, Tensor]:
        """Returns contiguous `out` in q's type and `lse`, [tokens, heads], in the wide type."""


class Backward(Protocol):
    """A backward pass under way. Run every stage once, in any order, then finish."""

    dsink: Tensor | None  # With a sink, each row's gradient of it: [tokens, heads], in the wide type.

    def run(self, stage: int, k: Tensor, v: Tensor, *, into: Pair | None = None, spare: Spare | None = None) -> Pair:
        """Returns this stage's contiguous dk and dv: in k's type, or written `into` buffers of the wide type."""

    def finish(self) -> Tensor:
        """Returns contiguous dq in q's type."""


@runtime_checkable
class Overlapping(Protocol):
    """A backward pass whose stages can run at once on several streams, unless it is deterministic."""

    def lead(self, stream: torch.cuda.Stream) -> None:
        """Makes `stream` wait until the kernel of the next `run` is about to start, and so get what it leaves idle."""


class Backend(Protocol):
    """A back end. Tensors are [tokens, heads, dim], with any strides and maybe no tokens."""

    def refusal(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> str | None:
        """Why this back end cannot serve a call, or None if it can."""

    def forward(self, q: Tensor, v_dim: int, stages: Stages, options: Options) -> Forward: ...

    def backward(
        self, q: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, stages: Stages, options: Options
    ) -> Backward: ...


class Quantizer(Protocol):
    """What a back end has if it serves `quantize`: see quantization.py. `seen` has a boolean for each key."""

    def survey(self, k: Tensor, v: Tensor, seen: Tensor) -> Tensor: ...

    def settle(self, found: Tensor, count: int, heads: int) -> Tensor:
        """The scales for that many heads of q, from a survey of `count` keys."""

    def quantize_keys(self, k: Tensor, v: Tensor, seen: Tensor, scales: Tensor, dtype: torch.dtype) -> Pair:
        """Contiguous bytes: k in `dtype` and v in E4M3. They are 0 where a key is not seen."""
