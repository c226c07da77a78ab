"""What every back end offers: attention of one set of queries over one or more stages of keys.

A pair is visible if the stage's mask shows it and, with `indices`, its key's block is listed for its query's block and
head. For a visible pair, with the global positions of `Stages.positions`:

    logit  = scale * q . k
    logit  = softcap * tanh(logit / softcap)                        with `softcap`
    logit -= alibi_slopes[head] * |query position - key position|   with `alibi_slopes`
    lse    = log(sum(exp(logit)) + exp(sink[head]))                 with `sink`
    out    = sum(exp(logit - lse) * keep / (1 - dropout) * v)       with `keep` as in dropout.py, which lse ignores

Back ends know nothing of batches or ranks. A batch arrives as more tokens or more heads, and whatever depends on the
sample or the global head arrives as a tensor with an entry for each head of q. The *accumulator type* is fp32, or fp64
for fp64.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from magi.kernels.schedule.stages import Stages

Pair = tuple[Tensor, Tensor]
# The type of the bytes of q and k, by `quantize`. uint8 holds E4M3.
BYTES = {"int8": torch.int8, "fp8": torch.uint8}


class Options(NamedTuple):
    """The checked options of a call. Tensors are contiguous and, but for the edges, on q's device.

    An option that differs from its default is refused by every back end that does not list it in `SERVES`.
    """

    scale: float
    softcap: float | None = None
    dropout: float = 0.0  # Below 1.
    deterministic: bool = False  # Whether backward must give the same bits on every run. Forward always does.
    quantize: str | None = None  # A key of BYTES. Then there is no backward, softcap, dropout or slopes.
    alibi_slopes: Tensor | None = None  # [heads], in the accumulator type.
    seeds: Tensor | None = None  # [heads, 2], int64 from 0 to 2^32 - 1. Given exactly when `dropout` is above 0.
    sink: Tensor | None = None  # [heads], in the accumulator type.
    # [heads], in the accumulator type, and -inf at first. By the end of `finish`, forward has raised each entry in
    # place to the head's largest visible logit. Backward gets None.
    max_logits: Tensor | None = None
    # [query blocks, mask heads, picks], int32: key blocks of the whole sequence, or -1. Neighbouring heads of q share a
    # mask head, and their number is that of the heads or divides that of the key heads.
    indices: Tensor | None = None
    # With `indices`: the sizes of the query blocks and of the key blocks, or 0 where the caller gave edges.
    block: list[int] | None = None
    # On the CPU. If given they say where the blocks of the whole sequence start, and the last stops.
    query_edges: Tensor | None = None
    key_edges: Tensor | None = None
    # With `indices` and `quantize`: [samples, key blocks], int32, and 1 where any query of any rank lists the block.
    # The samples lie side by side, as more heads.
    listed_blocks: Tensor | None = None
    # With `indices`: whether that statistic is computed after the call. Only the ranks read it, to see that they agree.
    picked_probs: bool = False
    # Whether v has the values of k's first columns. A back end may then skip loading it, and add dv to dk.
    shared_latent: bool = False
    # The caller's own tensors of a `Varlen` with a paged cache, with any strides: see `Paging`.
    pages: Tensor | None = None
    k_lengths: Tensor | None = None
    k_starts: Tensor | None = None

    @property
    def by_token(self) -> bool:
        """Whether `indices` has a row for each row of q, and not for each query block of the whole sequence."""
        return self.block is not None and self.block[0] == 1

    def for_backward(self) -> "Options":
        return self if self.max_logits is None else self._replace(max_logits=None)

    def given(self) -> set[str]:
        """The names of those that differ from their defaults."""
        return {
            name
            for place, name, default in _NAMED_OPTIONS
            if (self[place] is not None if default is None else self[place] != default)
        }


# What belongs to the picks. Under a plan, every other tensor of `Options` has a row for each head of q.
PICKS = "indices", "block", "query_edges", "key_edges", "listed_blocks"
# Those that `given` names. The others belong to `dropout`, `indices` or `pages`, or are only a hint.
_NAMED_OPTIONS = [
    (Options._fields.index(name), name, default)
    for name, default in Options._field_defaults.items()
    if name not in ("seeds", *PICKS[1:], "picked_probs", "shared_latent", "k_lengths", "k_starts")
]


class Scales(NamedTuple):
    """The 8-bit scales of the documents (see quantization.py), and each token's row in their table."""

    table: Tensor
    rows: Tensor


class SmMargin(NamedTuple):
    """SMs that a kernel leaves to transfers, until `stream` has done what is queued on it."""

    sms: int
    stream: torch.cuda.Stream
    # Called right behind the kernel's launch, if there is one, to queue more on `stream`. It must not raise.
    launched: Callable[[], None] | None = None


class Forward(Protocol):
    """A forward pass under way. Run every stage once, in order, then finish."""

    def run(self, stage: int, *keys: Tensor, margin: SmMargin | None = None) -> None:
        """Attends to one stage's k and v; in 8 bits, to all that `Quantizer.quantize_keys` returns."""

    def finish(self) -> tuple[Tensor, Tensor]:
        """Returns contiguous `out` in q's type and `lse`, [tokens, heads], in the accumulator type."""


class Backward(Protocol):
    """A backward pass under way. Run every stage once, in any order, then finish."""

    dsink: Tensor | None  # With a sink, each row's gradient of it: [tokens, heads], in the accumulator type.

    def run(
        self, stage: int, k: Tensor, v: Tensor, *, into: Sequence[Tensor] | None = None, margin: SmMargin | None = None
    ) -> Pair:
        """Returns this stage's contiguous dk and dv: in k's type, or written `into` buffers of the accumulator type."""

    def finish(self) -> Tensor:
        """Returns contiguous dq in q's type."""


@runtime_checkable
class Overlapping(Protocol):
    """A backward pass whose stages can run at once on several streams, unless it is deterministic."""

    def lead(self, stream: torch.cuda.Stream) -> None:
        """Makes `stream` wait until the kernel of the next `run` is about to start, so that it gets only idle SMs."""


@runtime_checkable
class SummingLatent(Protocol):
    """A backward pass that may add a shared latent's dv to dk itself."""

    sums_latent: bool  # If so, `run` is given no buffer for dv, and the dv that it returns means nothing.


class Backend(Protocol):
    """A back end. Tensors are [tokens, heads, dim], with any strides and maybe no tokens."""

    SERVES: frozenset[str]  # Names of `Options`.
    PERSISTENT: bool  # Whether its kernels hold their SMs to the end. Only those are given an SM margin.

    def refusal(self, q: Tensor, k: Tensor, v: Tensor) -> str | None:
        """Why this back end cannot serve these devices, types or dims; or None if it can."""

    def block_refusal(self, q: Tensor, v: Tensor, options: Options) -> str | None:
        """With `indices`: why it cannot serve blocks of that size in this call; or None if it can."""

    def forward(self, q: Tensor, v_dim: int, stages: Stages, options: Options) -> Forward: ...

    def backward(
        self, q: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, stages: Stages, options: Options
    ) -> Backward: ...


class RefusingOptions(Protocol):
    """A back end that serves `quantize` or `deterministic` only in some calls."""

    def option_refusal(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> str | None:
        """Why it cannot serve that option in this call; or None if it can."""


class Padding(Protocol):
    """A back end whose tiles are far larger than some of the pages or picked blocks that it serves."""

    def mostly_pads(self, k: Tensor, v: Tensor, options: Options) -> bool:
        """Whether so much of each tile would be padding in this call that a slower back end would end sooner."""


class Requests(NamedTuple):
    """The sequences of a call with a paged cache. The tensors are int32 or int64, and their values are unchecked.

    Key j of request r is in slot `s = k_starts[r] + j` of its pages, which is `k[pages[r, s // size], s % size]`.
    """

    cu_q: Tensor
    pages: Tensor
    k_lengths: Tensor
    k_starts: Tensor | None  # None means zeros.
    left: int  # How far a query reaches. Its request's last query is at the last key.
    right: int


class Paging(Protocol):
    """What a back end has if it serves `pages`."""

    SERVES_WITH_PAGES: frozenset[str]  # Those of `SERVES` that a call with pages may have.

    def paged_forward(self, q: Tensor, k: Tensor, v: Tensor, requests: Requests, options: Options) -> Pair:
        """Checks the requests' values, and returns what `Forward.finish` does.

        k and v are [pages, page size, key heads, dim], and must not be copied. Only slots that a query sees may be
        read, and only their pages' numbers count. `alibi_slopes` is [requests x heads].
        """


class Quantizer(Protocol):
    """What a back end has if it serves `quantize`: see quantization.py.

    A *target* is a row of `scales` or, if negative, the inverse `~row` of a row of `statistics`.
    """

    # If not None, it opens a pass that takes k and v themselves, and rounds them as it lays them out for its kernel.
    # That is faster where they go to no other rank. After the scales come the keys' rows in them, and `short`.
    rounding_forward: Callable[[Tensor, Stages, Options, Scales, Tensor, Tensor], Forward] | None

    def measure(self, k: Tensor, v: Tensor, rows: Tensor, chunks: Tensor, scales: Tensor, statistics: Tensor) -> None:
        """Fills the target of each chunk of keys, `(start, stop, target)`. An unseen key has row 0."""

    def combine(self, parts: Tensor, combines: Tensor, scales: Tensor, statistics: Tensor) -> None:
        """Fills the target of each `(first, stop, target)` from those rows of the statistics `parts`."""

    def quantize_keys(
        self, k: Tensor, v: Tensor, scales: Scales, short: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, ...]:
        """Contiguous k in `dtype`, v in E4M3, and the key scales; all 0 where a key is not seen.

        `short` says for each row of the scales whether its document is short.
        """

    def quantized_forward(self, q: Tensor, stages: Stages, options: Options, scales: Scales) -> Forward: ...
