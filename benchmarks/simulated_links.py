"""A transport without peers. Each transfer takes the cost model's time, on the resources that a real one would use.

It runs on a high-priority stream that waits for the caller's, and fills the receive buffers with random numbers:

    torch.distributed   Gathers the rows on the caller's stream. One kernel then holds the SM margin's SMs.
    native, in a node   The rounds of csrc/comm/node/all_to_all.cu: one-warp kernels and copies, one after another.
                        Short runs of rows hold the SMs in place of the first copies.
    between nodes       One kernel that holds the SMs: before the node's part under "native", beside it under "auto".
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from magi.comm.native.fused_reduce import FusedReducer
from magi.comm.reduce import TorchReducer
from magi.comm.streams import InFlight, on_stream
from magi.comm.traffic import Traffic
from magi.comm.transport import Finish, Op, PendingReduce, Tensors
from magi.mask.slices import Integers
from magi.planner.settings import Settings
from magi.planner.transfers import OPERATION_SHARE, ROUND_BYTES, SMALL_BYTES, Load, transfer_seconds
from magi.tensors import DeviceCopies, dense, stream_for, take

# The most 16-bit numbers in one copy: twice a message of the native transport.
NOISE_ELEMENTS = ROUND_BYTES
# A copy starts at a multiple of this many, as a row of keys does.
ALIGNMENT = 128


class Direction(NamedTuple):
    """A route's casts, or its returns."""

    load: Load  # Of the whole job, if a row had one byte.
    gathered: bool  # Whether any rank's rows lie in several runs.
    # This rank's rows: those that it sends to other nodes, those that it gets from there, and all that it gets.
    far_sent: int
    far_received: int
    received: int


def direction(rows: Integers, rank: int, node_size: int, *, gathered: bool) -> Direction:
    """Where rank i sends `rows[i, j]` rows to rank j."""
    node = np.arange(len(rows)) // node_size
    far = rows * (node[:, None] != node)
    near = (rows - far) * ~np.eye(len(rows), dtype=bool)
    in_node, across = (float(max(part.sum(axis=0).max(), part.sum(axis=1).max())) for part in (near, far))
    load = Load(in_node, across, max(1, int((near > 0).sum(axis=1).max())))
    return Direction(load, gathered, int(far[rank].sum()), int(far[:, rank].sum()), int(rows[:, rank].sum()))


class SimulatedTransport:
    """One rank's `Transport` of a route. `connect` must give it all ranks' sides before it is used."""

    def __init__(self, traffic: Traffic, settings: Settings) -> None:
        self.traffic, self._settings = traffic, settings
        self._reducer = functools.cache(self._make_reducer)
        # A real transport spends no time of the host on the cost model.
        self._takes_torch = functools.cache(self._torch_is_faster)
        self._link = functools.cache(functools.partial(_Link, settings))

    def connect(self, sides: Sequence[Traffic], rank: int) -> None:
        rows, node_size = np.array([side.send_counts for side in sides]), self._settings.node_size
        self._out = direction(rows, rank, node_size, gathered=any(side.contiguous_rows is None for side in sides))
        self._back = direction(rows.T, rank, node_size, gathered=False)
        self._rows = DeviceCopies(self.traffic.rows)

    def refusal(self, device: torch.device) -> str | None:
        return None

    def cast(self, tensors: Tensors, into: Tensors | None = None) -> Finish:
        rows = self.traffic.contiguous_rows
        if rows is not None:
            return self._start(self._out, tuple(dense(x[rows]) for x in tensors), into)
        # Only torch.distributed needs its rows gathered first. Which of the rows are, makes no difference here.
        count = (
            None if self._on_torch(self._out, tensors) else self._out.far_sent * (self._settings.transport == "auto")
        )
        return self._start(self._out, tuple(take(x, 0, self._rows.on(x.device)[:count]) for x in tensors), into)

    def reduce_in_place(self, parts: Tensors) -> PendingReduce:
        arrive = self._start(self._back, parts)

        def add_to(totals: Tensors) -> None:
            for total, copies in zip(totals, arrive(), strict=True):
                self._reducer(total.device).add(copies, total)

        return PendingReduce(arrive, add_to)

    def reduce(self, parts: Tensors, own: Tensors | None, op: Op, rows: int) -> Finish:
        arrive = self._start(self._back, parts)
        return lambda: self._reducer(parts[0].device).reduce(arrive(), own, op, rows)

    def _make_reducer(self, device: torch.device) -> FusedReducer | TorchReducer:
        fused = device.type == "cuda" and self._settings.transport != "torch"
        return (FusedReducer if fused else TorchReducer)(self.traffic, device)

    def _on_torch(self, way: Direction, tensors: Tensors) -> bool:
        return self._takes_torch(way, _row_bytes(tensors), len(tensors))

    def _torch_is_faster(self, way: Direction, row_bytes: int, tensors: int) -> bool:
        """Under "auto", the model takes the faster transport for each transfer."""
        settings, load = self._settings, way.load.times(row_bytes)
        own, on_torch = (
            transfer_seconds(settings._replace(transport=name), load, tensors, gathered=way.gathered)
            for name in (settings.transport, "torch")
        )
        return settings.transport != "native" and on_torch <= own

    def _start(self, way: Direction, sources: Tensors, into: Tensors | None = None) -> Finish:
        targets = into or tuple(x.new_empty(way.received, *x.shape[1:]) for x in sources)
        link, load = self._link(sources[0].device, way.gathered), way.load.times(_row_bytes(sources))

        def between_nodes(seconds: float) -> None:
            link.hold(seconds, tuple(x[: way.far_received] for x in targets))

        def in_node() -> None:
            link.in_node(load, tuple(x[way.far_sent :] for x in sources), tuple(x[way.far_received :] for x in targets))

        with on_stream(link.stream("links")) as stream:
            if self._on_torch(way, sources):
                link.hold(link.seconds("torch", load, targets), targets)
            elif not load.network_bytes:
                in_node()
            elif self._settings.transport == "native":
                node_seconds = link.seconds("native", load._replace(network_bytes=0), targets)
                between_nodes(link.seconds("native", load, targets) - node_seconds)
                in_node()
            else:
                with on_stream(link.stream("the network")) as network:
                    between_nodes(link.seconds("torch", load._replace(node_bytes=0), targets))
                in_node()
                if stream and network:
                    stream.wait_stream(network)
        return InFlight(stream, targets, sources)


class _Link:
    """Queues the parts of a transfer on the current stream."""

    def __init__(self, settings: Settings, device: torch.device, gathered: bool) -> None:
        import timers  # Needs Triton, which comes only with torch's GPU builds.

        self._timers: Any = timers
        self._device, self._gathered, self._cluster = device, gathered, settings.cluster
        # With one queue, the model adds the time of gathering rows on the SM margin. Here they really are gathered.
        self._settings = settings._replace(cluster=dataclasses.replace(settings.cluster, one_queue=False))
        self._noise, self._slot, self._clock = _memory(device)

    def stream(self, purpose: str) -> torch.cuda.Stream | None:
        return stream_for(purpose, self._device, priority=-1) if self._device.type == "cuda" else None

    def seconds(self, transport: str, load: Load, tensors: Tensors) -> float:
        settings = self._settings._replace(transport=transport)
        return transfer_seconds(settings, load, len(tensors), gathered=self._gathered)

    def hold(self, seconds: float, targets: Tensors) -> None:
        flat = tuple(map(_flat, targets))
        launch = self._timers.hold_sms[max(1, self._cluster.spare_sms),]
        arguments = self._noise, flat, tuple(x.numel() for x in flat), _nanoseconds(seconds), self._timers.HELD
        launch(*arguments, num_warps=self._timers.HOLD_WARPS)

    def in_node(self, load: Load, sources: Tensors, targets: Tensors) -> None:
        seconds = self.seconds("native", load._replace(network_bytes=0), targets) / len(targets)
        message = load.node_bytes / (load.peers * len(targets))
        rounds = math.ceil(message / ROUND_BYTES)
        for source, target in zip(sources, targets, strict=True):
            if message <= SMALL_BYTES:
                self.hold(seconds, (target,))
                continue
            for sent, received in zip(source.tensor_split(rounds), target.tensor_split(rounds), strict=True):
                self._round(seconds / rounds, load.peers, sent, received)

    def _round(self, seconds: float, peers: int, sent: Tensor, received: Tensor) -> None:
        """The wire's time passes before the middle kernel ends, as in a real round. What follows takes its own time."""
        operation = OPERATION_SHARE * self._cluster.launch_us * 1e-6
        wire = seconds - (peers + 2) * operation - 2 * received.nbytes * 1e-9 / self._cluster.memory_gbps
        self._timers.stamp[1,](self._clock, num_warps=1)
        if self._gathered:
            self.hold(wire - 2 * operation, (received[:0],))
        else:
            for part in _messages(sent, peers):
                self._slot[: part.numel()].copy_(part)
        self._timers.spin_until[1,](self._clock, _nanoseconds(wire), num_warps=1)
        for part in _messages(received, peers):
            part.copy_(self._noise[: part.numel()])
        self._timers.stamp[1,](self._clock, num_warps=1)


@functools.cache
def _memory(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Noise, a peer's slot and a clock. The chip is limited by power, and would run faster on zeros or NaN."""
    noise = torch.randn(NOISE_ELEMENTS, dtype=torch.bfloat16, device=device)
    return noise, torch.empty_like(noise), torch.zeros(1, dtype=torch.int64, device=device)


def _messages(rows: Tensor, peers: int) -> Tensors:
    """A part for each peer, or more if those would outgrow the noise."""
    flat = _flat(rows)
    size = max(1, math.ceil(flat.numel() / (peers * ALIGNMENT))) * ALIGNMENT
    return tuple(flat.split(min(size, NOISE_ELEMENTS)))


def _flat(x: Tensor) -> Tensor:
    """A contiguous tensor's memory, in the noise's type. As fp32, two such numbers are about as large as one."""
    return x.as_strided((x.numel(),), (1,)).view(torch.bfloat16)


def _row_bytes(tensors: Tensors) -> int:
    return sum(x.shape[1:].numel() * x.element_size() for x in tensors)


def _nanoseconds(seconds: float) -> int:
    return max(0, round(seconds * 1e9))
