# mypy: disable-error-code="import-untyped, untyped-decorator"
"""A chunk's scores in one Triton kernel. A program keeps a tile of keys, and each step takes one head of a query tile.

    S = sum over heads h, in their order, of  w[h] * relu(Q[h] K^T)

Every pair goes through the same instructions wherever it lies in its tile, so its bits do not depend on the chunk.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from magi.kernels.indexer.chunks import ScoreTiles
from magi.kernels.schedule.tables import Tiling
from magi.kernels.triton import tuning
from magi.kernels.triton.launch import source
from magi.kernels.triton.masking import apply_mask
from magi.kernels.triton.steps import Cursor, View, read

LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


@triton.jit(
    do_not_specialize=["tokens", "heads", "steps"], do_not_specialize_on_alignment=["q_starts", "heights", "weights"]
)
def score_tiles(
    q: View,
    k: View,
    weights: tl.tensor,
    out: tl.tensor,
    q_starts: tl.tensor,
    heights: tl.tensor,
    k_starts: tl.tensor,
    widths: tl.tensor,
    bitmask: tl.tensor,
    bitmasks: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    steps: tl.tensor,
    RELU: tl.constexpr,
    POOLED: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """`weights` are [heads, tokens], or None. Neighbouring programs have the same queries, which so stay in L2."""
    program = tl.program_id(0)
    tile, step = program // steps, program % steps
    rows, columns = tl.arange(0, QUERIES), tl.arange(0, KEYS)
    first, valid = tl.load(q_starts + tile), rows < tl.load(heights + tile)
    start, width = tl.load(k_starts + program), tl.load(widths + program)
    keys = read(k, start, columns, tl.zeros((), tl.int32), columns < width)

    total = tl.zeros((QUERIES, KEYS), tl.float32)
    for head in range(tl.where(width > 0, heads, 0)):
        own = tl.cast(head, tl.int64)
        scores = tl.dot(read(q, first, rows, own, valid), tl.trans(keys))
        if RELU:
            scores = tl.maximum(scores, 0.0, propagate_nan=tl.PropagateNan.ALL)
        if weights is None:
            total += scores
        else:
            weight = tl.load(weights + (own * tokens + first) + rows, mask=valid, other=0.0)
            total = tl.fma(scores, weight[:, None], total)

    total = tl.maximum(tl.where(total < LARGEST, total, LARGEST), -LARGEST)  # NaN fails the comparison.
    total = apply_mask(total, bitmasks, Cursor(start, width, tl.load(bitmask + program), 0, 0, 0, 0, 0), rows)
    places = (tile * QUERIES + rows).to(tl.int64) * steps + step
    if POOLED:
        tl.store(out + places, tl.max(total, 1))
    else:
        tl.store(out + places[:, None] * KEYS + columns[None, :], total)


class TritonScorer:
    """A `top_k.Scorer`."""

    # With what selection makes of it, a score takes 7 bytes.
    most_scores = 2**27

    def __init__(self, q: Tensor, k: Tensor, weights: Tensor | None, relu: bool) -> None:
        self._q, self._k, self._relu = source(q), source(k[:, None]), relu
        self._weights = None if weights is None else weights.T.clone(memory_format=torch.contiguous_format)
        self._tile = tuning.gpu(q.device).indexer_tile(q.shape[2])
        self.tiling = Tiling(self._tile.inner, self._tile.outer)

    def scores(self, tiles: ScoreTiles, tiling: Tiling, pooled: bool) -> Tensor:
        (count, steps), (tokens, heads, _) = tiles.k_starts.shape, self._q.data.shape
        out = tiles.k_starts.new_empty(count, tiling.queries, steps, 1 if pooled else tiling.keys, dtype=torch.float32)
        settings = tokens, heads, steps, self._relu, pooled, tiling.queries, tiling.keys
        with torch.cuda.device_of(out):
            score_tiles[count * steps,](
                *(self._q, self._k, self._weights, out, *tiles, *settings),
                num_warps=self._tile.warps,
                num_stages=self._tile.depth,
            )
        return out
