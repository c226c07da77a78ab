"""Reads from a profiler's trace what a simulated rank's GPU ran at the same time."""

import json
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from magi.arrays import unite

# The Hopper kernels are known by their argument's type, and the links' streams by the kernels of timers.py.
ATTENTION = "ForwardArguments", "BackwardArguments"
TIMERS = "hold_sms", "spin_until", "stamp"
# The fastest clock of a Hopper GPU.
CYCLES_A_SECOND = 2e9


class Operation(NamedTuple):
    """A kernel or a copy on the GPU. Times are in nanoseconds."""

    start: int
    stop: int
    stream: int


class Trace(NamedTuple):
    """Each list is in the order of the starts."""

    attention: list[Operation]  # Without the second launches, on the SM margin.
    transfers: list[Operation]

    def hiding(self, transfer: Operation) -> int | None:
        """The number of the attention kernel within which this part of a transfer started and ended, if any."""
        around = (i for i, x in enumerate(self.attention) if x.start < transfer.start and transfer.stop < x.stop)
        return next(around, None)

    def hidden_share(self) -> float:
        """Of the time in which a transfer ran, the share in which attention did too."""
        moving = _covered(self.transfers)
        return (moving + _covered(self.attention) - _covered([*self.transfers, *self.attention])) / moving

    def overlaps_on_two_streams(self) -> bool:
        """Whether an attention kernel started during one of another stream. Within a stream, PDL does that anyway."""
        return any(a.stream != b.stream and a.start <= b.start < a.stop for a in self.attention for b in self.attention)


def idle(seconds: float) -> None:
    """Holds up the current stream for at least this long."""
    torch.cuda._sleep(round(seconds * CYCLES_A_SECOND))


def record(call: Callable[[], object], sm_margin: int, head_start: float = 0.5) -> Trace:
    """Of a warm call. The GPU first idles while the host queues it all, as a host that runs ahead in training has."""
    call()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        idle(head_start)
        call()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.json"
        profiler.export_chrome_trace(str(path))
        return read(json.loads(path.read_text())["traceEvents"], sm_margin)


def read(events: Iterable[Mapping[str, Any]], sm_margin: int) -> Trace:
    """From events in Chrome's format. Raises if they lack attention or transfers, since any check would be empty."""
    on_gpu = sorted((x for x in events if x.get("cat") in ("kernel", "gpu_memcpy")), key=lambda x: x["ts"])
    links = {x["args"]["stream"] for x in on_gpu if x["name"] in TIMERS}
    kernels = [x for x in on_gpu if any(name in x["name"] for name in ATTENTION) and x["args"]["grid"][0] > sm_margin]
    if not (links and kernels):
        raise ValueError(f"the trace lacks attention or transfers; the GPU ran {sorted({x['name'] for x in on_gpu})}")

    def operation(event: Mapping[str, Any]) -> Operation:
        start = round((event["ts"] - on_gpu[0]["ts"]) * 1e3)
        return Operation(start, start + round(event["dur"] * 1e3), event["args"]["stream"])

    return Trace([*map(operation, kernels)], [operation(x) for x in on_gpu if x["args"]["stream"] in links])


def _covered(operations: list[Operation]) -> int:
    """The time in which at least one of them ran."""
    starts, stops = unite(*np.array(operations).T[:2], touching=True)[:2]
    return int((stops - starts).sum())
