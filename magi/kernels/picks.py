"""`indices` and `block`: checks them, and makes of them what `Options` holds."""

import reprlib
from collections.abc import Sequence
from numbers import Integral
from typing import cast

import numpy as np
import torch
from torch import Tensor

from magi import core
from magi.kernels.interface import Options
from magi.mask import checks
from magi.mask.slices import LIMIT, Integers, Shape

_TYPES = torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8
_BLOCK = "it must be a size, or a pair (queries, keys) of sizes or arrays of edges"


def _narrowed(x: Tensor) -> Tensor:
    """A new, contiguous int32 tensor. A number past int32 stays out of range."""
    x = x.clamp(-(2**31), 2**31 - 1) if x.dtype == torch.int64 else x
    return x.to(torch.int32, memory_format=torch.contiguous_format, copy=True)


_opaque_copy = torch.library.custom_op("magi::copy_picks", _narrowed, mutates_args=())
_opaque_copy.register_fake(_narrowed)


def copy(x: Tensor) -> Tensor:
    """The numbers as they are now, so that backward gets those that forward saw."""
    # A compiler would turn a copy that it can see into a view of the caller's tensor.
    return (_opaque_copy if torch.compiler.is_compiling() else _narrowed)(x)


def with_picks(options: Options, indices: object, block: object, q: Tensor, k: Tensor) -> Options:
    """Checks all that needs no tensor's values. `indices` are still the caller's, with their batch."""
    if indices is None:
        raise ValueError(f"block is {reprlib.repr(block)}, but indices is None; block only says what indices number")
    if not isinstance(indices, Tensor):
        raise TypeError(f"indices is a {type(indices).__name__}; it must be a torch.Tensor")
    if indices.dtype not in _TYPES or indices.layout != torch.strided:
        raise TypeError(
            f"indices has type {indices.dtype} and layout {indices.layout}; it must be dense, and one of {_TYPES}"
        )
    if indices.device != q.device:
        raise ValueError(f"indices is on {indices.device}; it must be on q's device, {q.device}")
    if indices.ndim != q.ndim or indices.shape[:-3] != q.shape[:-3]:
        batch = f"{q.shape[0]}, " if q.ndim == 4 else ""
        raise ValueError(f"indices has shape {tuple(indices.shape)}; it must be [{batch}query blocks, groups, picks]")
    groups, k_heads, heads = indices.shape[-2], k.shape[-2], q.shape[-2]
    if groups not in (1, k_heads, heads):
        raise ValueError(f"indices has {groups} groups; it must have 1, k's {k_heads} heads or q's {heads}")
    return with_block(options._replace(indices=indices), block)


def with_block(options: Options, block: object) -> Options:
    if not isinstance(block, tuple | list):
        size = _size("block", block)
        return options._replace(block=[size, size])
    if len(block) != 2:
        raise ValueError(f"block is {reprlib.repr(block)}; {_BLOCK}")
    (q_size, q_edges), (k_size, k_edges) = _side("block[0]", block[0]), _side("block[1]", block[1])
    return options._replace(block=[q_size, k_size], query_edges=q_edges, key_edges=k_edges)


def _size(name: str, size: object) -> int:
    if isinstance(size, bool) or not isinstance(size, (int, Integral)):
        raise TypeError(f"{name} is {reprlib.repr(size)}; {_BLOCK}")
    if not 1 <= int(size) < LIMIT:
        raise ValueError(f"{name} is {size}; it must be at least 1 and below 2**30")
    return int(size)


def _side(name: str, side: object) -> tuple[int, Tensor | None]:
    """A size and None, or 0 and the edges."""
    if isinstance(side, str) or not isinstance(side, (Tensor, np.ndarray, Sequence)):
        return _size(name, side), None
    try:
        edges = side if isinstance(side, Tensor) else torch.as_tensor(np.array(side), device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} is {reprlib.repr(side)}; edges must be a list, array or tensor of integers") from None
    if edges.ndim != 1 or edges.dtype not in _TYPES:
        raise TypeError(
            f"{name} has shape {tuple(edges.shape)} and type {edges.dtype}; edges must be a row of integers"
        )
    if not edges.is_cpu:
        raise ValueError(f"{name} is on {edges.device}; edges must be on the CPU, where tiles are cut")
    return 0, copy(edges)


def edges_of(options: Options, shape: Shape) -> list[Integers]:
    """Of the query blocks and of the key blocks, in a sequence of this shape."""
    sides = zip(cast("list[int]", options.block), (options.query_edges, options.key_edges), shape, strict=True)
    return [
        np.append(np.arange(0, length, size), length) if edges is None else edges.numpy().astype(np.int64)
        for size, edges, length in sides
    ]


def _counts(options: Options, shape: Shape) -> list[int]:
    """The numbers of query blocks and of key blocks."""
    sides = zip(cast("list[int]", options.block), (options.query_edges, options.key_edges), shape, strict=True)
    return [-(-length // size) if edges is None else edges.numel() - 1 for size, edges, length in sides]


def _is_native(indices: Tensor) -> bool:
    """Whether the kernels of csrc/schedule/picked.cu can read it."""
    return indices.dtype == torch.int32 and indices.is_contiguous() and core.serves(indices.device)


def smallest_block(options: Options) -> int:
    """The size of the query blocks or of the key blocks, whichever is less. For edges it is their blocks' mean."""
    sides = zip(cast("list[int]", options.block), (options.query_edges, options.key_edges), strict=True)
    return min(size or _mean_length(cast("Tensor", edges).numpy()) for size, edges in sides)


def key_block(options: Options) -> int:
    """The size of the key blocks. For edges it is their blocks' mean."""
    return cast("list[int]", options.block)[1] or _mean_length(cast("Tensor", options.key_edges).numpy())


def _mean_length(edges: Integers) -> int:
    blocks = np.count_nonzero(np.diff(edges))
    return int(edges[-1] // blocks) if blocks else LIMIT


def check_edges(options: Options, shape: Shape) -> None:
    for side, edges in enumerate((options.query_edges, options.key_edges)):
        if edges is not None and (last := checks.boundaries(f"block[{side}]", edges.numpy())[-1]) != shape[side]:
            what = "keys" if side else "queries"
            raise ValueError(f"block[{side}] ends with {last}; it must end with the mask's {shape[side]} {what}")


def check_values(options: Options, shape: Shape, batch: int = 1, own_queries: int | None = None) -> None:
    """The checks that need the edges' values or the whole sequence's `shape`. They do not wait for a GPU.

    The `batch` lies end to end. `own_queries` are those of this rank, under a plan.
    """
    indices, (rows, blocks) = cast("Tensor", options.indices), _counts(options, shape)
    check_edges(options, shape)

    what = f"query block of the mask's {shape[0]} queries"
    if own_queries is not None and options.by_token:
        rows, what = own_queries, "query that the plan gives this rank"
    if indices.shape[0] != rows * batch:
        raise ValueError(f"indices has {len(indices) // batch} rows; it must have {rows}, one for each {what}")

    if _is_native(indices):
        core.core().check_picks(indices, blocks)
        return
    if not indices.is_cpu and indices.numel():
        indices = torch.stack(indices.aminmax())  # One pass over the table, where the test below would take three.
    valid, rule = indices.clamp(-1, blocks - 1) == indices, f"-1, or the number of a key block, below {blocks}"
    if not indices.is_cpu:
        torch._assert_async(valid.all(), "magi: each entry of indices must be -1, or the number of a key block")
    elif not valid.all():
        raise IndexError(f"indices holds {int(indices[~valid][0])}; each entry must be {rule}")


def end_to_end(options: Options, shape: Shape, batch: int) -> Options:
    """The picks of that many samples of this shape as those of one sequence. Each sample starts new blocks."""
    if batch == 1:
        return options
    indices, edges = cast("Tensor", options.indices), edges_of(options, shape)
    by_sample = indices.view(batch, len(edges[0]) - 1, *indices.shape[1:])
    first_blocks = torch.arange(batch, dtype=indices.dtype, device=indices.device) * (len(edges[1]) - 1)
    q_edges, k_edges = (
        torch.from_numpy(np.append(own[:-1] + length * np.arange(batch)[:, None], length * batch))
        for own, length in zip(edges, shape, strict=True)
    )
    moved = torch.where(by_sample < 0, by_sample, by_sample + first_blocks[:, None, None, None])
    return options._replace(indices=moved.flatten(0, 1), query_edges=q_edges, key_edges=k_edges)


def listed_blocks(options: Options, shape: Shape, samples: int = 1) -> Tensor:
    """`Options.listed_blocks`, for this device's `indices`."""
    indices, blocks = cast("Tensor", options.indices), _counts(options, shape)[1]
    if _is_native(indices):
        listed = indices.new_empty(samples, blocks)
        core.core().list_blocks(indices, listed)
        return listed
    by_sample = torch.unflatten(indices, 1, (samples, indices.shape[1] // samples)).transpose(0, 1).flatten(1)
    return indices.new_zeros(samples, 1 + blocks).scatter_(1, by_sample.long() + 1, 1)[:, 1:].contiguous()


def distinct(indices: Tensor) -> Tensor:
    """Each list of picks in rising order, with -1 in place of every repeat."""
    picks = indices.sort().values
    picks[..., 1:].masked_fill_(picks[..., 1:] == picks[..., :-1], -1)
    return picks
