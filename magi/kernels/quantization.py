"""Turns keys and values into bytes, for `quantize`. docs/quantization.md gives the reasons.

Keys are rotated and lose their document's mean. Their bytes are int8, or E4M3 held as uint8, as those of values always
are. Only keys that some query sees, and with `indices` whose block some query lists, count for anything below.

*Statistics* of some keys of one document are fp32, [key heads, 5, dim]. By channel they hold the rotated keys' weighted
sum and the sum of their weights; their maximum; the maximum of their negatives; and the values' amax. A key's weight is
1 / amax^2 of its chunk of neighbouring keys, so that a large key cannot move the mean.

A document's *scales* are bf16, [key heads, 2 * dim + 8]: the rotated keys' mean, the values' amax by channel, and then
the bits of an fp32, the keys' largest distance from that mean. Row 0 of the table of scales is zeros, for unused rows.

A *key scale* is fp32, one for each key and head. It says which share of that largest distance the key's bytes span.
Before a kernel runs, the keys of each tile are rounded again to their largest key scale. In a short document all are 1,
so that it can share a tile.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from magi.arrays import expand, groups, rows_of
from magi.kernels.interface import BYTES, Backend, Forward, Options, Quantizer, Scales
from magi.kernels.schedule.documents import Runs, stretches
from magi.kernels.schedule.envelope import envelope_of
from magi.kernels.schedule.stages import HostStages, Stages
from magi.kernels.schedule.varlen_torch import Sequences, spread
from magi.mask.slices import KEYS, QUERIES, Integers, stack

STATISTICS = 5
# A document's keys are cut in this many chunks, each for one CTA, but in none shorter or longer than these.
CHUNKS, SHORTEST_CHUNK, LONGEST_CHUNK = 32, 128, 1024

# Fills in the scales that depend on other ranks' keys, given this rank's statistics of the `spanning` documents.
Complete = Callable[[Quantizer, Tensor, Tensor], None]


class DocumentTables(NamedTuple):
    """Which rows make up each document. `Quantizer` defines the chunks, the combines and their targets."""

    query_rows: Tensor  # Each token's row in the table of scales.
    key_rows: Tensor
    short: Tensor  # For each row of that table, whether its document is short.
    chunks: Tensor
    combines: Tensor
    parts: int  # The chunks whose statistics are combined.
    spanning: int  # The documents that have keys on other ranks too.


def start_quantized(
    backend: Backend,
    stages: Stages,
    documents: DocumentTables,
    tensors: tuple[Tensor, Tensor, Tensor],
    options: Options,
    complete: Complete | None = None,
) -> tuple[Forward, tuple[Tensor, ...]]:
    """A forward pass for q, k and v, and what its stages take of each key.

    That is k and v in bytes, and the key scales. With no `complete` the keys stay on this device, and the pass may take
    k and v as they are.
    """
    (q, k, v), quantizer, rows = tensors, cast("Quantizer", backend), _key_rows(stages, documents, options)
    if quantizer.rounding_forward and complete is None and len(rows) == len(stages.k_lens) == 1:
        scales = Scales(_measure(quantizer, documents, rows[0], k, v, None), documents.query_rows)
        return quantizer.rounding_forward(q, stages, options, scales, rows[0], documents.short), (k, v)

    # Samples leave out different keys, and a key's row is for all heads. So each is quantized by itself.
    dtype, results = BYTES[cast("str", options.quantize)], []
    samples = zip(rows, k.chunk(len(rows), 1), v.chunk(len(rows), 1), strict=True) if rows[1:] else [(rows[0], k, v)]
    for own_rows, own_k, own_v in samples:
        table = _measure(quantizer, documents, own_rows, own_k, own_v, complete)
        results.append((table, *quantizer.quantize_keys(own_k, own_v, Scales(table, own_rows), documents.short, dtype)))
    table, *keys = (torch.cat(parts, 1) if len(parts) > 1 else parts[0] for parts in zip(*results, strict=True))
    return quantizer.quantized_forward(q, stages, options, Scales(table, documents.query_rows)), tuple(keys)


def _key_rows(stages: Stages, documents: DocumentTables, options: Options) -> Sequence[Tensor]:
    """For each of the samples that lie side by side: each key's row in the scales, or 0 if no query lists its block."""
    if options.listed_blocks is None:
        return [documents.key_rows]
    envelope = envelope_of(stages, options)
    (blocks,) = envelope.uploaded("own key blocks", documents.key_rows.device, lambda: envelope.key_blocks[:1])
    return options.listed_blocks.index_select(1, blocks).mul_(documents.key_rows).unbind()


def _measure(
    quantizer: Quantizer, documents: DocumentTables, rows: Tensor, k: Tensor, v: Tensor, complete: Complete | None
) -> Tensor:
    """The table of scales."""
    _, heads, dim = k.shape
    scales = k.new_empty(documents.short.numel(), heads, 2 * dim + 8, dtype=torch.bfloat16)
    parts = k.new_empty(documents.parts, heads, STATISTICS, dim, dtype=torch.float32)
    # With no other rank, every combine's target is in the scales.
    spanning = parts if complete is None else parts.new_empty(documents.spanning, heads, STATISTICS, dim)
    quantizer.measure(k, v, rows, documents.chunks, scales, parts)
    quantizer.combine(parts, documents.combines, scales, spanning)
    if complete is not None:
        complete(quantizer, spanning, scales)
    return scales


class HostDocuments:
    """The documents of the queries of `stages`, and of the keys of the first stage.

    `spanning` are the numbers, in rising order, of those documents of these keys that have keys elsewhere too.
    """

    def __init__(self, stages: HostStages, spanning: Integers | None = None) -> None:
        whole, self._spanning = stages.origin, np.empty(0, np.int64) if spanning is None else spanning
        q0, q1, k0, k1 = whole.documents
        queries, keys = stretches(q0, q1, whole.queries), stretches(k0, k1, whole.keys[0])
        self._documents = np.union1d(queries.documents, keys.documents)

        def rows_by_token(axis: int, starts: Integers, runs: Runs) -> np.ndarray:
            length, tokens = whole.shape[axis == KEYS], rows_of(*runs)
            opened, closed = (np.bincount(whole.slices[:, axis + end], minlength=length + 1) for end in (0, 1))
            used = (opened - closed).cumsum()[tokens] > 0
            return (self.rows(starts.searchsorted(tokens, "right") - 1) * used).astype(np.int32)

        query_rows, key_rows = rows_by_token(QUERIES, q0, whole.queries), rows_by_token(KEYS, k0, whole.keys[0])

        lengths = keys.stops - keys.starts
        counts = -(-lengths // (lengths // CHUNKS).clip(SHORTEST_CHUNK, LONGEST_CHUNK))
        owner, rank = expand(counts)
        starts, stops = (keys.starts[owner] + lengths[owner] * (rank + end) // counts[owner] for end in (0, 1))

        # A target is a row of the scales or, inverted, of further statistics. A lone chunk needs no combining.
        spans = np.isin(keys.documents, self._spanning)
        direct = (counts == 1) & ~spans
        targets = np.where(spans, ~self._spanning.searchsorted(keys.documents), self.rows(keys.documents))
        combined = ~direct[owner]
        chunks = stack(starts, stops, np.where(combined, -combined.cumsum(), targets[owner]))
        self._parts = int(combined.sum())
        self._tables = [
            query_rows,
            key_rows,
            np.append(False, whole.documents.short[self._documents]),
            np.concatenate([[(0, 0, 0)], chunks], dtype=np.int32),
            combine_list(targets[owner][combined]),
        ]

    def rows(self, documents: Integers) -> Integers:
        """Their rows in the table of scales."""
        rows: Integers = self._documents.searchsorted(documents) + 1
        return rows

    def tables(self, stages: HostStages, device: torch.device) -> DocumentTables:
        query_rows, key_rows, short, chunks, combines = stages.uploaded(DocumentTables, device, lambda: self._tables)
        return DocumentTables(query_rows, key_rows, short, chunks, combines, self._parts, len(self._spanning))


def varlen_documents(sequences: Sequences) -> DocumentTables:
    """As `HostDocuments` does, on the device. Each sequence counts as one document, and spare entries target row 0."""
    sequences.check()
    rows = []
    for side, length in enumerate(sequences.lengths):
        edges = torch.stack(sequences.used(side), dim=1).flatten()
        passed = torch.searchsorted(edges, torch.arange(length, device=edges.device), right=True)
        rows.append(((passed + 1) // 2 * (passed % 2)).int())

    # A first, empty sequence stands for row 0 of the scales.
    zero, k_len = sequences.cu_seqlens.new_zeros(1), sequences.lengths[1]
    starts, stops = (torch.cat([zero, x]) for x in sequences.used(1))
    lengths, own = stops - starts, torch.arange(len(starts), device=starts.device)
    counts = (-(-lengths // (lengths // CHUNKS).clamp(SHORTEST_CHUNK, LONGEST_CHUNK))).clamp_min(1)
    owner, rank = spread(counts, len(counts) + k_len // SHORTEST_CHUNK)
    real, parts = rank < counts[owner], counts * (counts > 1)
    first, stop = (
        starts[owner] + lengths[owner] * (rank + end).clamp_max(counts[owner]) // counts[owner] for end in (0, 1)
    )
    part_stops = parts.cumsum(0)
    targets = torch.where(parts[owner] > 0, ~((part_stops - parts)[owner] + rank), owner) * real
    chunks = torch.stack([first, stop, targets], dim=1).int()
    combines = torch.stack([part_stops - parts, part_stops, own * (parts > 0)], dim=1).int()
    short = torch.cat([zero.bool(), sequences.short()])
    return DocumentTables(rows[0], rows[1], short, chunks, combines, 2 * (k_len // SHORTEST_CHUNK), 0)


def combine_list(targets: Integers) -> np.ndarray:
    """`(first, stop, target)` for each stretch of statistics that have the same target."""
    target, first, count = groups(targets)
    return stack(first, first + count, target).astype(np.int32)
