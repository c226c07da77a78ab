"""Fingerprints of dispatched tensors, by which ranks find out whether they hold the same data.

The tokens are cut into at most `BLOCKS` blocks, and each block is summed with fixed random weights, which differ by
token and by column. Integers wrap around in 64 bits, so their sums are exact. A block of floats has `SUMS` sums and its
squared norm. The sums of two blocks are about as far apart as the blocks are, which tells rounding from other data.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from magi.tensors import current_stream, upload

BLOCKS, SUMS = 1024, 4
_CHUNK = 2**24  # So many elements are widened at a time.
# The distance that counts as rounding, as a share of a block's norm, by the bytes of a float. fp32 is allowed one
# rounding to bf16, since it often holds the results of products in TF32 or under autocast.
TOLERANCES = {1: 2.0**-2, 2: 2.0**-5, 4: 2.0**-7, 8: 2.0**-20}


class Fingerprint(NamedTuple):
    shape: tuple[int, ...]
    dim: int
    dtype: str
    tolerance: float  # 0 for integers.
    sums: NDArray[Any]  # [blocks] for integers; for floats [blocks, SUMS + 1], with the squared norm last.

    @property
    def kind(self) -> tuple[object, ...]:
        """Only tensors of one kind are compared."""
        return self.shape, self.dim, self.tolerance > 0

    def first_difference(self, other: "Fingerprint") -> range | None:
        """The tokens of the first block in which two tensors of one kind differ, if there is one."""
        if not self.tolerance:
            differs = self.sums != other.sums
        else:
            norms = np.maximum(self.sums[:, SUMS], other.sums[:, SUMS])
            # A value that has cancelled to almost 0 keeps the rounding error of a usual one.
            norms = np.maximum(norms, np.median(norms[norms > 0]) if norms.any() else 0)
            with np.errstate(invalid="ignore", over="ignore"):
                distances = np.square(self.sums[:, :SUMS] - other.sums[:, :SUMS]).mean(1)
            differs = distances > max(self.tolerance, other.tolerance) ** 2 * norms
        if not differs.any():
            return None
        tokens, block = self.shape[self.dim], int(differs.argmax())
        return range(tokens)[block * _block_size(tokens) :][: _block_size(tokens)]


def start_fingerprint(x: Tensor, dim: int, padding: Callable[[], Tensor]) -> Callable[[], Fingerprint]:
    """Starts without waiting for a GPU, and returns the function that waits for the result.

    `x` has elements. Its floats count as 0 where they are not finite, and at the tokens that `padding` gives.
    """
    rows, tolerance = x.detach().movedim(dim, 0), 0.0
    if rows.is_complex():
        rows = torch.view_as_real(rows.resolve_conj())
    if rows.is_floating_point():
        tolerance = TOLERANCES[rows.element_size()]
        sums = _float_sums(rows, padding())
    else:
        sums = _integer_sums(rows)
    header = tuple(x.shape), dim % x.ndim, str(x.dtype), tolerance
    on_host = sums.to("cpu", non_blocking=sums.is_cuda)
    copied = current_stream(sums.device).record_event() if sums.is_cuda else None

    def finish() -> Fingerprint:
        if copied is not None:
            copied.synchronize()
        return Fingerprint(*header, on_host.numpy())

    return finish


def _integer_sums(rows: Tensor) -> Tensor:
    columns, size = rows[0].numel(), _block_size(len(rows))
    weights = upload((_random_words(columns + size) | 1).view(np.int64), rows.device)
    by_token = torch.cat([(chunk.to(torch.int64) * weights[:columns]).sum(1) for chunk in _chunks(rows)])
    return (_blocks(by_token) * weights[columns:]).sum(1)


def _float_sums(rows: Tensor, padding: Tensor) -> Tensor:
    columns, size = rows[0].numel(), _block_size(len(rows))
    table = _random_words((columns + size) * SUMS).view(np.int64).reshape(-1, SUMS) / 2.0**63
    table += np.sign(table) / 2  # No weight is near 0.
    weights = upload(table / np.sqrt(np.square(table).mean(1, keepdims=True)), rows.device)
    sums, norms = [], []
    for chunk in _chunks(rows):
        # In fp64 no square overflows, and neither autocast nor TF32 has a say.
        wide = chunk.to(torch.float64, copy=True).nan_to_num_(0, 0, 0)
        sums.append(wide @ weights[:columns])
        norms.append(torch.linalg.vector_norm(wide, dim=1, keepdim=True))
    by_token = torch.cat([torch.cat(sums), torch.cat(norms).square_()], 1).masked_fill_(padding[:, None], 0)
    blocks = _blocks(by_token)
    blocks[..., :SUMS] *= weights[columns:]
    return blocks.sum(1)


def _chunks(rows: Tensor) -> Iterator[Tensor]:
    """[tokens, columns], some tokens at a time."""
    return (chunk.reshape(len(chunk), -1) for chunk in rows.split(max(1, _CHUNK // rows[0].numel())))


def _blocks(by_token: Tensor) -> Tensor:
    size, rest = _block_size(len(by_token)), by_token.shape[1:]
    return torch.cat([by_token, by_token.new_zeros(-len(by_token) % size, *rest)]).view(-1, size, *rest)


def _block_size(tokens: int) -> int:
    return -(-tokens // BLOCKS)


def _random_words(count: int) -> NDArray[np.uint64]:
    """The same on every rank: NumPy keeps a bit generator's stream in all its versions."""
    return np.random.PCG64(0).random_raw(count)
