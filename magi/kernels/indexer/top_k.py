"""Each query's top-k key blocks: scores a chunk of queries against all their keys, and selects from those."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from magi.kernels import select, triton
from magi.kernels.indexer.chunks import ScoreTiles, chunks
from magi.kernels.indexer.masks import IndexerMask
from magi.kernels.indexer.torch_scores import TorchScorer
from magi.kernels.schedule.tables import Tiling
from magi.kernels.triton import tuning
from magi.mask.slices import LIMIT

BACKENDS = "auto", "triton", "torch"
NARROWEST_TILE = 32


class Scorer(Protocol):
    """Made from one group's q of [tokens, heads, dim], k of [keys, dim], fp32 weights of [tokens, heads], and `relu`.

    A pair's score must have the same bits in any tile, at any place, and beside any other rows.
    """

    tiling: Tiling  # Its largest tiles.

    @property
    def most_scores(self) -> int:
        """Of a chunk."""

    def scores(self, tiles: ScoreTiles, tiling: Tiling, pooled: bool) -> Tensor:
        """A chunk's scores in fp32; or if `pooled`, each row's largest in each key tile.

        A hidden pair has -inf. A visible one has a finite number, and the largest in place of NaN.
        """


MakeScorer = Callable[[Tensor, Tensor, Tensor | None, bool], Scorer]


def choose(name: str, q: Tensor) -> MakeScorer:
    """The scorer of this name, one of BACKENDS, for a q of [tokens, heads, dim]."""
    if name == "torch":
        return TorchScorer
    too_wide = f"q has head dim {q.shape[2]}; it needs at most {tuning.MAX_INDEXER_DIM}"
    if refusal := too_wide if q.shape[2] > tuning.MAX_INDEXER_DIM else triton.refusal(q, q, q):
        if name != "auto":
            raise ValueError(f"backend is {name!r}, which cannot serve this call: {refusal}")
        if q.is_cuda:
            select.warn_of_torch("top_k", (("triton", refusal),))
        return TorchScorer
    from magi.kernels.indexer.triton_scores import TritonScorer

    return TritonScorer


def fill(indices: Tensor, scorer: Scorer, mask: IndexerMask, local: int) -> None:
    """Writes each query's picks over the -1 in `indices`, [tokens, picks]. Its last `local` blocks always win."""
    pooled, picks = mask.longest_block > 1, indices.shape[1]
    tiling = scorer.tiling
    if pooled:
        tiling = tiling._replace(keys=min(tiling.keys, max(NARROWEST_TILE, 1 << (mask.longest_block - 1).bit_length())))
    key_blocks = mask.key_blocks(indices.device)
    for tiles, rows, places in chunks(mask, tiling, indices.device, picks, scorer.most_scores):
        best = _best_blocks(scorer.scores(tiles, tiling, pooled), tiles.k_starts, key_blocks, picks, local)
        indices[:, : best.shape[1]].index_copy_(0, rows, best.index_select(0, places))


def _best_blocks(scores: Tensor, k_starts: Tensor, key_blocks: Tensor, picks: int, local: int) -> Tensor:
    """For all rows of a chunk's tiles: the numbers of the best blocks in rising order, and then -1."""
    width, scores = scores.shape[3], scores.flatten(2)
    if width == 1:
        scores = _by_block(scores, key_blocks[k_starts])
    if local:
        visible = scores > -torch.inf
        scores.masked_fill_(visible & (visible.flip(2).cumsum(2, dtype=torch.int32).flip(2) <= local), torch.inf)
    values, columns = _select(scores, min(picks, scores.shape[2]))

    columns = columns.flatten(1)
    keys = (k_starts.gather(1, columns // width) + columns % width).clamp_max_(len(key_blocks) - 1)
    blocks = key_blocks[keys].view(values.shape).masked_fill_(values == -torch.inf, LIMIT).sort().values
    return blocks.masked_fill_(blocks == LIMIT, -1).flatten(0, 1)


def _by_block(scores: Tensor, blocks: Tensor) -> Tensor:
    """Where a block has several key tiles, gives the first their largest score, and the others -inf."""
    firsts = torch.searchsorted(blocks, blocks)[:, None].expand_as(scores)
    return torch.full_like(scores, -torch.inf).scatter_reduce_(2, firsts, scores, "amax")


def _select(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, in any order. Of the columns that tie for the last places, it takes the lowest: torch takes any."""
    values, columns = scores.topk(count, sorted=False)
    least = values.amin(-1, keepdim=True)
    tied = values == least
    return values, _nth_true(scores == least, tied.cumsum(-1, dtype=torch.int32)).where(tied, columns)


def _nth_true(flags: Tensor, n: Tensor) -> Tensor:
    """The column of each row's n-th true flag, counting from 1. It overwrites `flags`.

    A cumulative sum of all flags would move more bytes than `topk` does. So they go in words of 8: one multiplication
    leaves in each byte the sum of its word's flags up to there, and only the words' totals are summed.
    """
    if spare := -flags.shape[-1] % 8:
        flags = torch.nn.functional.pad(flags, (0, spare))
    words = flags.view(torch.int64).mul_(0x0101010101010101)
    through = words.view(torch.uint8)[..., 7::8].cumsum(-1, dtype=torch.int32)
    word = torch.searchsorted(through, n)
    sums = words.gather(-1, word)[..., None].view(torch.uint8)
    wanted = (n - through.gather(-1, word) + sums[..., 7]).to(torch.uint8)
    return word.mul_(8).add_((sums < wanted[..., None]).sum(-1, dtype=torch.uint8))
