"""Runs work on other CUDA streams than the caller's. A stream of None stands for the CPU, which is synchronous."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from magi.comm.transport import Tensors
from magi.tensors import capturing, current_stream, stream_for, switched_to

_observing = ContextVar("observing", default=False)


@contextlib.contextmanager
def on_stream(stream: torch.cuda.Stream | None) -> Iterator[torch.cuda.Stream | None]:
    """Makes `stream` current, after making it wait for the work queued on the current stream."""
    if stream is None:
        yield None
        return
    stream.wait_stream(current_stream(stream.device))
    with switched_to(stream):
        yield stream


def on_side_stream(x: Tensor) -> contextlib.AbstractContextManager[torch.cuda.Stream | None]:
    """For work that waits for a transfer: runs it on a side stream, so the compute stream is not blocked."""
    return on_stream(side_stream(x.device) if x.is_cuda else None)


def side_stream(device: torch.device) -> torch.cuda.Stream:
    return stream_for("waits", device, priority=-1)


@contextlib.contextmanager
def observing_only() -> Iterator[None]:
    """For a wait that only observes a transfer's end. It skips `record_stream`, as the consumer waits again later."""
    token = _observing.set(True)
    try:
        yield
    finally:
        _observing.reset(token)


def record_stream(tensors: Iterable[Tensor], stream: torch.cuda.Stream) -> bool:
    """Keeps the allocator from reusing the tensors before `stream` is done. False if `observing_only` skips it."""
    if _observing.get():
        return False
    for x in tensors:
        x.record_stream(stream)  # Does nothing on the stream that allocated it.
    return True


def refuse_capture(device: torch.device) -> None:
    if capturing(device):
        raise RuntimeError("a route cannot set up during graph capture: make the same call once before capturing it")


class InFlight:
    """The `Finish` of the work queued on `stream` so far. It may be called repeatedly, on any stream.

    It holds references to the work's tensors in place of `record_stream(stream)`, so the allocator can reuse their
    memory as soon as the caller's stream has waited.
    """

    def __init__(
        self,
        stream: torch.cuda.Stream | None,
        results: Tensors,
        keep_alive: Tensors,
        check: Callable[[], None] | None = None,
    ) -> None:
        self._stream, self._results, self._keep_alive, self._check = stream, results, keep_alive, check
        self._end = stream and stream.record_event()
        self._awaited = False

    def __call__(self) -> Tensors:
        if self._check:
            self._check()
        if self._stream and self._end:
            current = current_stream(self._stream.device)
            current.wait_event(self._end)
            self._awaited |= record_stream((*self._results, *self._keep_alive), current)
        return self._results

    def __del__(self) -> None:
        if self._stream and not self._awaited:
            for x in (*self._results, *self._keep_alive):
                x.record_stream(self._stream)
