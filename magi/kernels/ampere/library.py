"""Which of the library's kernels a call takes on its GPU, and when there is none."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from magi import core
from magi.kernels import triton
from magi.kernels.interface import BYTES, Options

PERSISTENT = False
SERVES = frozenset({"softcap", "deterministic", "quantize", "sink", "max_logits", "indices"})

# `Family` in csrc/sm80/tuning.h, and `ScoreType` in launch.h.
FAMILIES = "turing", "ampere", "a100", "ada"
TYPES = torch.bfloat16, torch.float16, BYTES["int8"], BYTES["fp8"]
# Compute capabilities 10 and 11 have none: mma.sync reaches only a small part of their rate, and Triton does better.
_FAMILY_OF = {
    (7, 5): "turing",
    (8, 0): "a100",
    (8, 6): "ampere",
    (8, 7): "a100",
    (8, 9): "ada",
    (9, 0): "ampere",
    (12, 0): "ada",
    (12, 1): "ada",
}
_forced: str | None = None


class Kernel(NamedTuple):
    """See csrc/sm80/launch.h."""

    number: int
    family: str
    backward: bool
    softcap: bool
    dtype: torch.dtype  # Of q and k, as the tensor cores get them.
    key_dim: int
    value_dim: int
    queries: int  # Rows of a tile.
    keys: int
    ctas_per_sm: int
    value_bits: int
    shared_bytes: int


@contextlib.contextmanager
def forced(family: str) -> Iterator[None]:
    """For tests and benchmarks: runs the kernels of one of FAMILIES on any GPU that they were built for.

    The CMake option MAGI_ALL_VARIANTS builds all of them for Hopper. Their shared memory is padded, so that no more
    CTAs share an SM than on the family's own GPUs.
    """
    global _forced
    if family not in FAMILIES:
        raise ValueError(f"family is {family!r}; it must be one of {FAMILIES}")
    before, _forced = _forced, family
    try:
        yield
    finally:
        _forced = before


def kernel_for(q: Tensor, v_dim: int, options: Options, *, backward: bool = False) -> Kernel:
    dtype = BYTES[options.quantize] if options.quantize else q.dtype
    kernel = _find(q.get_device(), _forced, dtype, q.shape[2], v_dim, backward, bool(options.softcap))
    assert kernel, "the back end has not refused a call that it cannot serve"
    return kernel


def refusal(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    if not q.is_cuda:
        return f"q is on {q.device}; it needs an NVIDIA GPU"
    return _refusal(q.get_device(), _forced, q.dtype, q.shape[2], v.shape[-1])


def option_refusal(q: Tensor, k: Tensor, v: Tensor, options: Options) -> str | None:
    if options.quantize:
        if _find(q.get_device(), _forced, BYTES[options.quantize], q.shape[2], q.shape[2], False, False):
            return core.refusal(q.device)  # That library rounds the keys.
        return f"quantize is {options.quantize!r}; it needs compute capability 8.9 or 12, named in TORCH_CUDA_ARCH_LIST"
    if options.deterministic and (reason := triton.refusal(q, k, v)):
        return f"its deterministic backward is Triton's, but {reason}"
    return None


@functools.cache
def _refusal(index: int, family: str | None, dtype: torch.dtype, dim: int, v_dim: int) -> str | None:
    if not (family or _family_of(index)):
        return f"q is on a {torch.cuda.get_device_name(index)}; it needs compute capability 7.5 to 9.0, or 12"
    if reason := core.sm80_trouble():
        return reason
    kernels = _kernels(index, family)
    if not (types := [own for own in TYPES[:2] if any(kernel.dtype == own for kernel in kernels)]):
        if family:
            return f"its {family} kernels were not built for this GPU; they need CMAKE_ARGS=-DMAGI_ALL_VARIANTS=ON"
        return core.rebuild_advice("sm80", index)
    if dtype not in types:
        return f"q has type {dtype}; on this GPU it needs {' or '.join(map(str, types))}"
    if dim % 8 or v_dim % 8 or not _find(index, family, dtype, dim, v_dim, False, False):
        most = max(kernel.key_dim for kernel in kernels)
        return f"q and v have head dims {dim} and {v_dim}; on this GPU it needs multiples of 8 up to {most}"
    return None


def _family_of(index: int) -> str | None:
    return None if torch.version.hip else _FAMILY_OF.get(torch.cuda.get_device_capability(index))


@functools.cache
def _kernels(index: int, forced_family: str | None) -> list[Kernel]:
    """Those that this GPU takes, the preferred first. An A100 and Ada take Ampere's where they have no own."""
    family, library, listed = forced_family or _family_of(index), core.sm80(), []
    for number in range(library.kernel_count()):
        own, backward, softcap, dtype, *sizes = library.describe(number)
        if FAMILIES[own] in (family, None if family == "turing" else "ampere"):
            listed.append(Kernel(number, FAMILIES[own], bool(backward), bool(softcap), TYPES[dtype], *sizes))

    by_job: dict[tuple[object, ...], Kernel] = {}
    for kernel in sorted(listed, key=lambda kernel: (kernel.key_dim, kernel.family != family, kernel.softcap)):
        job = kernel.backward, kernel.softcap, kernel.dtype, kernel.key_dim
        # Asking about a kernel that this GPU has only as PTX makes the driver compile it, which is slow.
        if job not in by_job and library.has_code(kernel.number, index):
            by_job[job] = _padded(kernel, index) if forced_family else kernel
    if forced_family and all(kernel.family != family for kernel in by_job.values()):
        return []
    return list(by_job.values())


def _padded(kernel: Kernel, index: int) -> Kernel:
    """With so much shared memory that an SM has no room for one more CTA."""
    room = torch.cuda.get_device_properties(index).shared_memory_per_block_optin  # type: ignore[attr-defined]
    return kernel._replace(shared_bytes=max(kernel.shared_bytes, room // (kernel.ctas_per_sm + 1) + 1024))


@functools.cache
def _find(
    index: int, family: str | None, dtype: torch.dtype, dim: int, v_dim: int, backward: bool, softcap: bool
) -> Kernel | None:
    for kernel in _kernels(index, family):
        fits = dim <= kernel.key_dim and v_dim <= kernel.value_dim
        if fits and (kernel.dtype, kernel.backward) == (dtype, backward) and kernel.softcap >= softcap:
            return kernel
    return None
