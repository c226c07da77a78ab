"""Small things that kernels, collectives and plans all do with tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode, _push_mode

if not torch.distributed.is_initialized():
    # The first `untraced` call would import this, and its default arguments would then keep the default group alive
    # for good. gloo's threads would outlive `destroy_process_group`, and at times abort the process as it exits.
    import torch.distributed.nn

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# A device, and on a GPU the stream. Uploads are cached by place, so that no stream reads one that has not run yet.
Place = tuple[torch.device, torch.cuda.Stream | None]

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_captured: set[object] = set()


def current_stream(device: torch.device) -> torch.cuda.Stream:
    """torch finds it several times faster by an index than by a device."""
    return torch.cuda.current_stream(device.index)


@cache
def stream_for(purpose: str, device: torch.device, *, priority: int = 0) -> torch.cuda.Stream:
    """The one stream that the process keeps for this purpose."""
    return torch.cuda.Stream(device, priority=priority)


@contextmanager
def switched_to(stream: torch.cuda.Stream) -> Iterator[None]:
    """As `torch.cuda.stream`, which spends most of its time on asking what kind of device the machine has."""
    device = stream.device
    with torch.cuda.device(device.index):  # `set_stream` would leave the stream's device current.
        before = current_stream(device)
        torch.cuda.set_stream(stream)
        try:
            yield
        finally:
            torch.cuda.set_stream(before)


def current_place(device: torch.device) -> Place:
    return device, current_stream(device) if device.type == "cuda" else None


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def keep_if_captured(device: torch.device, *tables: object) -> bool:
    """Returns whether a CUDA graph is being captured. One holds bare pointers, and does not say when it dies."""
    if kept := capturing(device):
        _captured.update(tables)
    return kept


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """The array on `device`, without waiting for a GPU. torch keeps the pinned block until the copy has run."""
    host = torch.from_numpy(array)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)


class ByPlace(Generic[Result]):
    """Caches something that holds uploads, once for each place."""

    def __init__(self) -> None:
        self._made: dict[Place, Result] = {}

    def get(self, device: torch.device, make: Callable[[], Result]) -> Result:
        place, captured = current_place(device), capturing(device)
        # A graph takes the one of any stream, since a capture starts by waiting for the GPU.
        known = next((x for x in self._made if x[0] == device), place) if captured else place
        if known in self._made:
            if captured:
                _captured.add(self._made[known])
            return self._made[known]
        with torch.inference_mode(False), unobserved():  # A later call may have to save it for its backward.
            made = make()
        if not captured:  # A captured upload runs only when its graph is replayed, so other graphs must not rely on it.
            self._made[place] = made
        return made


class DeviceCopies:
    """A table of the host, and its copy in each place where it has been used."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array
        self._copies: ByPlace[Tensor] = ByPlace()

    def on(self, device: torch.device) -> Tensor:
        return self._copies.get(device, lambda: upload(self._array, device))


def take(x: Tensor, dim: int, indices: Tensor) -> Tensor:
    """`index_select`, also for the unsigned types that it lacks and that token ids are often stored in."""
    if x.dtype in _SIGNED:
        return x.view(_SIGNED[x.dtype]).index_select(dim, indices).view(x.dtype)
    return x.index_select(dim, indices)


def dense(x: Tensor) -> Tensor:
    """`x`, or a copy, whose memory holds its values in order."""
    return x.resolve_conj().resolve_neg().contiguous()


def addressable(x: Tensor) -> Tensor:
    """`dense`, for a kernel. A wrapper, such as the result of a functional collective, has no memory of its own."""
    x = dense(x)
    if x.numel() and not x.data_ptr() and not (x := x.clone()).data_ptr():
        raise TypeError(f"a {type(x).__name__} has no memory that a kernel can read; pass its local tensor")
    return x


def untraced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes torch.compile run `function` as it is, between two graphs. Tracing breaks transfers and NumPy code."""
    # Unlike `torch.compiler.disable`, this does not import the compiler along with magi.
    return _disable_dynamo(function)


@contextmanager
def unobserved() -> Iterator[bool]:
    """Hides the operators inside from dispatch modes, other than torch's tracers. Yields whether there were any.

    Selective checkpointing is such a mode. It matches the operators of two passes by their order, and skips those that
    it has saved. That breaks code that fills a cache, writes in place or talks to other ranks.
    """
    modes = []
    while (mode := _get_current_dispatch_mode()) is not None and not mode.is_infra_mode():
        modes.append(_pop_mode())
    try:
        yield bool(modes)
    finally:
        for mode in reversed(modes):
            _push_mode(mode)


def never_skipped(function: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    """Runs `function` unobserved. A mode then sees its results copied, so it can save them and notice later writes."""
    with unobserved() as observed:
        results = function()
    return tuple(x.clone() for x in results) if observed else results


def save_marker(ctx: Any, like: Tensor) -> None:
    """For the forward of a transfer that has nothing to save. Its backward must first read `ctx.saved_tensors`.

    A non-reentrant checkpoint recomputes when a saved tensor is first read, and only up to the last one. Without the
    marker, a rank that computes nothing after the transfer would leave the others to repeat it alone.
    """
    ctx.save_for_backward(like.new_empty(0))


def accumulator_type(dtype: torch.dtype) -> torch.dtype:
    """The type that sums of `dtype` are kept in: fp32 for the smaller floats."""
    if dtype.is_floating_point:
        return torch.float64 if dtype == torch.float64 else torch.float32
    return torch.promote_types(dtype, torch.complex64) if dtype.is_complex else torch.int64
