"""Chooses and launches the walk by key tile, for blocks that each token has picked: two or three kernels a chunk."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor

from magi.kernels import picks
from magi.kernels.interface import Options
from magi.kernels.operands import clear_padding
from magi.kernels.schedule.envelope import envelope_of
from magi.kernels.schedule.stages import HostStages, Stages
from magi.kernels.schedule.tables import LARGEST_TILE, Tiling
from magi.kernels.schedule.visits import KeyEnvelope
from magi.kernels.triton import inversion, tuning
from magi.kernels.triton.inversion import Chunk
from magi.kernels.triton.inverted_backward import inverted_gradients
from magi.kernels.triton.inverted_forward import attend_inverted
from magi.kernels.triton.inverted_steps import SWIZZLE
from magi.kernels.triton.inverted_sums import add_shares, merge_visits, row_statistics, sum_visits
from magi.kernels.triton.launch import score_options, source, target
from magi.kernels.triton.lookup import mask_lookup
from magi.kernels.triton.steps import View
from magi.tensors import current_stream, stream_for, switched_to

# What a row of the scratch has beside its partial result: an lse, a max and a weight.
_ROW_BYTES = 12


class _Pass:
    def __init__(self, q: View, v_dim: int, stages: Stages, options: Options, *, backward: bool) -> None:
        self.q, self.v_dim, self.stages, self.options = q, v_dim, cast("HostStages", stages), options
        (self.tokens, self.heads, self.dim), self.backward = q.data.shape, backward
        _, self.mask_heads, self.picks = cast("Tensor", options.indices).shape
        self.gpu, self.block = tuning.gpu(q.data.device), picks.key_block(options)
        self.tiles = self.gpu.inverted_tiles(self.dim, v_dim, self.block)
        self.part_dim = -(-(self.dim if backward else v_dim) // SWIZZLE.value) * SWIZZLE.value

    @property
    def tile(self) -> tuning.Tile:
        return cast("tuple[tuning.Tile, tuning.Tile]", self.tiles)[self.backward]

    @property
    def tiling(self) -> Tiling:
        return Tiling(LARGEST_TILE, self.tile.outer, share=False)

    @cached_property
    def envelope(self) -> KeyEnvelope:
        envelope = envelope_of(self.stages, self.options)
        return envelope.cached(KeyEnvelope, lambda: KeyEnvelope(envelope))

    @cached_property
    def indices(self) -> Tensor:
        return picks.distinct(cast("Tensor", self.options.indices))

    def room(self, stage: int, k_heads: int) -> int:
        """How many tokens of one key head fit the scratch, of which forward has two halves."""
        rows = self.heads // k_heads * self.envelope.columns(stage, self.tiling, self.picks)
        row_bytes = self.part_dim * self.q.data.element_size() + _ROW_BYTES
        return int(tuning.INVERTED_BYTES // (rows * row_bytes * (1 if self.backward else 2)))

    def visits_a_token(self, k_heads: int) -> float:
        """The visits that one key tile gets from each token, if tokens pick among all blocks alike."""
        blocks = max(self.stages.origin.shape[1] / self.block, 1)
        return float(max(self.mask_heads // k_heads, 1) * min(self.picks / blocks, 1))

    def pays(self, k_heads: int) -> bool:
        """Whether a pick moves fewer bytes this way than in the walk by token. The picks' values do not count.

        All stages get one answer: this walk's running max is an lse, which the other would report in `max_logits`.
        """
        if self.tiles is None or self.block < tuning.FEWEST_ROWS or not (self.tokens and self.picks):
            return False
        dim, v_dim, own_heads = self.dim, self.v_dim, self.heads // max(self.mask_heads, k_heads)
        # In 16-bit numbers. Besides reading a block's K and V, backward reads and writes their fp32 gradients.
        keys = self.block * (dim + v_dim) * (5 if self.backward else 1)
        rows = own_heads * -(-self.block // self.tile.outer) * (3 * dim + v_dim if self.backward else dim + 2 * v_dim)
        inverted = tuning.INVERTED_BYTE_COST * rows + keys / (self.tokens * self.visits_a_token(k_heads))
        return bool(inverted < keys) and all(self.room(stage, k_heads) for stage in range(len(self.stages.k_lens)))


class _Stage:
    """A pass's tables for one stage, and its launches there."""

    def __init__(self, owner: _Pass, stage: int, k: Tensor, v: Tensor, most_tokens: int) -> None:
        self.owner, self.k_heads, q, tile = owner, k.shape[1], owner.q.data, owner.tile
        self.mask = mask_lookup(owner.envelope, stage, owner.tiling, q.device)
        self.tiles = owner.envelope.block_tiles(stage, owner.tiling, owner.picks, q.device)
        self.padding = owner.envelope.schedules(owner.tiling, q.device)[stage].padding_keys
        self.keys = source(k, self.padding), source(v, self.padding)
        queries = keys = None
        if owner.options.alibi_slopes is not None or owner.options.seeds is not None:
            queries, keys = (owner.stages.positions(q.device)[side] for side in (0, 1 + stage))
        self.scoring = score_options(owner.options, keys, queries)

        self.head_lists, group = max(owner.mask_heads // self.k_heads, 1), owner.heads // self.k_heads
        self.own_heads, all_tokens = group // self.head_lists, owner.tokens * self.k_heads
        self.chunks = -(-all_tokens // max(min(owner.room(stage, self.k_heads), most_tokens), 1))
        self.chunk_tokens = -(-all_tokens // self.chunks)
        self.part_rows = self.chunk_tokens * group * self.tiles.columns
        steps = -(-self.part_rows // tile.inner)
        self.programs = min(owner.gpu.sms * tuning.INVERTED_WARPS // tile.warps, -(-steps // tuning.FEWEST_STEPS))

    def new_parts(self) -> View:
        """Scratch for one chunk's partial results."""
        return target(self.owner.q.data.new_empty(self.part_rows, 1, self.owner.part_dim))

    def batches(self) -> Iterator[list[Chunk]]:
        lists = self.chunk_tokens * self.head_lists
        return inversion.batches(self.owner.indices, self.mask, self.tiles, self.k_heads, lists)

    def by_key_tile(self, kernel: Any, chunk: Chunk, tensors: tuple[Any, ...], *constants: int) -> None:
        tile, tables = self.owner.tile, (self.scoring, self.mask, chunk.visits, chunk.bounds)
        sizes = *chunk.origin, self.k_heads, self.owner.tokens, chunk.number, chunk.first_list * self.tiles.columns
        shapes = self.tiles.total, self.own_heads, self.head_lists, tile.outer, tile.inner, *constants
        kernel[self.programs,](*tensors, *tables, *sizes, *shapes, num_warps=tile.warps, num_stages=tile.depth)

    def by_list(self, kernel: Any, chunk: Chunk, *tensors: Any) -> None:
        rows, in_fp32 = tuning.COMBINE_ROWS, int(len(self.owner.stages.k_lens) > 1)
        sizes = *chunk.origin, self.k_heads, self.owner.tokens, chunk.first_list, chunk.lists, self.tiles.columns
        launch = kernel[-(-chunk.lists * self.own_heads // rows),]
        launch(*tensors, chunk.counts, *sizes, in_fp32, self.own_heads, self.head_lists, rows)


class InvertedForward(_Pass):
    def __init__(self, q: View, v_dim: int, stages: Stages, options: Options) -> None:
        super().__init__(q, v_dim, stages, options, backward=False)

    def run(self, stage: int, k: Tensor, v: Tensor, results: tuple[Any, ...]) -> None:
        """`results` are those of `attend_gathered`. With one stage, every row of them is written."""
        k_heads = k.shape[1]
        in_l2 = tuning.INVERTED_QUERY_BYTES // (self.heads // k_heads * self.dim * k.element_size())
        tile_rows = self.visits_a_token(k_heads) * self.heads / max(self.mask_heads, k_heads)
        most_tokens = max(in_l2, int(tuning.INVERTED_TILE_ROWS / tile_rows))
        own = _Stage(self, stage, k, v, most_tokens)

        def attend(parts: View, lse: Tensor, weights: Tensor, largest: Tensor | None, chunk: Chunk) -> None:
            own.by_key_tile(attend_inverted, chunk, (self.q, *own.keys, parts, lse, largest))
            own.by_list(merge_visits, chunk, parts, lse, largest, weights, *results, own.scoring.gain)

        numbers, workers = partial(k.new_empty, own.part_rows, dtype=torch.float32), []
        for _ in range(min(own.chunks, 2)):
            largest = None if self.options.max_logits is None else numbers()
            workers.append(partial(attend, own.new_parts(), numbers(), numbers(), largest))
        with torch.cuda.device_of(k):
            for chunks in own.batches():
                _in_turns(workers, chunks, k.device)


def _in_turns(workers: Sequence[Callable[[Chunk], None]], chunks: Sequence[Chunk], device: torch.device) -> None:
    """Gives every other chunk to the second worker, on a second stream, so that no SM idles as a kernel ends."""
    if len(chunks) == 1 or device.type != "cuda":
        for chunk in chunks:
            workers[chunk.number % 2](chunk)
        return
    streams = current_stream(device), stream_for("inverted picks", device)
    streams[1].wait_stream(streams[0])
    try:
        for chunk in chunks:
            with switched_to(streams[chunk.number % 2]):
                workers[chunk.number % 2](chunk)
    finally:  # All tensors were allocated on the first stream, which may reuse their memory from here on.
        streams[0].wait_stream(streams[1])


class InvertedBackward(_Pass):
    def __init__(
        self, q: View, dout: View, out: View, lse: Tensor, dlse: Tensor | None, stages: Stages, options: Options
    ) -> None:
        super().__init__(q, out.data.shape[2], stages, options, backward=True)
        self.dout, self.out, self.lse, self.dlse = dout, out, lse, dlse

    @cached_property
    def statistics(self) -> Tensor:
        statistics, count, rows = self.lse.new_empty(*self.lse.shape, 2), self.lse.numel(), tuning.COMBINE_ROWS
        tensors = self.out, self.dout, self.lse, self.dlse, statistics
        row_statistics[-(-count // rows),](*tensors, count, self.heads, rows)
        return statistics

    def run(self, stage: int, k: Tensor, v: Tensor, dq: tuple[View, View], dk: Tensor, dv: Tensor) -> None:
        """Adds to the fp32 `dk` and `dv`. `dq` is as for `gathered_gradients`; with one stage, every row is written."""
        # Each chunk adds to all of dk and dv that it visits, so chunks are as large as the scratch allows.
        own = _Stage(self, stage, k, v, self.tokens * k.shape[1])
        keys, rows, sums = self.tile.outer, tuning.COMBINE_ROWS, (target(dk), target(dv))
        shares = [target(x.new_empty(own.programs * keys, 1, x.shape[2])) for x in (dk, dv)]
        parts, shared_tiles = own.new_parts(), k.new_empty(own.programs, dtype=torch.int32)
        with torch.cuda.device_of(k):
            tensors = self.q, self.dout, *own.keys, parts, *sums, *shares, shared_tiles, self.statistics
            for chunk in chain.from_iterable(own.batches()):
                own.by_key_tile(inverted_gradients, chunk, tensors, self.tile.warps)
                sizes = own.k_heads, own.tiles.total, keys, rows
                add_shares[own.programs * keys // rows,](*shares, shared_tiles, *sums, own.mask.k_edges, *sizes)
                own.by_list(sum_visits, chunk, parts, *dq, own.scoring.scale)
        clear_padding(dk, own.padding)
        clear_padding(dv, own.padding)
