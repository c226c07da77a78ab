"""Prices the lists of steps (steps.py): plays them on a clock, for all ranks at once."""

from collections.abc import Sequence
from typing import NamedTuple, assert_never

import numpy as np

from magi.planner.steps import TRANSFERS, Action, Outline, Step, Stream, Task, backward_steps, forward_steps


class TimedStep(NamedTuple):
    """A kernel or a transfer, and its times by rank."""

    task: Task
    starts: np.ndarray
    stops: np.ndarray


class ExchangeDurations(NamedTuple):
    """Seconds to move some heads within a Ulysses group: on the wire, and to pack or unpack them."""

    wire: float
    copy: float


class ChunkDurations(NamedTuple):
    share: float  # Of the heads.
    # Of q, and of k and v unless the chunk reuses those of the one before. Gradients take as long, the other way.
    inputs: ExchangeDurations
    output: ExchangeDurations
    extra: tuple[float, float]  # What forward and backward take longer for being one of several chunks.


class Durations(NamedTuple):
    """The seconds that the steps of an outline take."""

    outline: Outline
    # The kernels, by stage and rank.
    forward: np.ndarray
    backward: np.ndarray  # Its stage 0 is without the early part.
    early: np.ndarray  # By rank.
    # From stage 1 on: the transfers in (forward, backward), and by rank one pass through memory over what it sends.
    fetches: tuple[list[float], list[float]]
    returns: tuple[list[float], list[float]]
    sent: np.ndarray
    # One pass through memory over a rank's q, and over its k and v.
    queries: float = 0
    keys: float = 0
    chunks: Sequence[ChunkDurations] = ()
    slowdown: float = 0  # The share by which a kernel is slower beside a transfer.
    overlap: float = 0  # How long before the end of a kernel one on the other stream can start.
    margin_copy: float = 1  # How many times longer a copy takes on the SM margin than on the whole GPU.


def play(durations: Durations, timeline: list[TimedStep] | None = None) -> tuple[float, float]:
    """The slowest rank's forward and backward time. Appends each kernel and transfer to `timeline`."""
    clock = _Clock(durations, timeline)
    forward = _play_pass(clock, durations, forward_steps(durations.outline), backward=False)
    return forward, _play_pass(clock, durations, backward_steps(durations.outline), backward=True) - forward


def ending_first(timeline: list[TimedStep], rank: int) -> set[Task]:
    """The kernels of a rank that end before the transfers beside them."""
    kernels, wire = set(), 0.0
    for task, _, stops in timeline:
        if task.action in TRANSFERS:
            wire = stops[rank]
        elif stops[rank] < wire:
            kernels.add(task)
    return kernels


def _play_pass(clock: "_Clock", durations: Durations, steps: Sequence[Step], *, backward: bool) -> float:
    """Returns when the slowest rank is done. Copies and sums are priced in passes through memory."""
    chunks, stages = durations.chunks, durations.outline.stages

    def pack(stage: int) -> None:
        clock.spend(2 * durations.sent[stage - 1])  # Reads and writes each row.

    def send(task: Task, *, behind: bool) -> None:
        """`behind` a kernel's launch, rows that are not yet packed are packed beside it. A fetch's time has that."""
        action, stage, chunk = task
        if action is Action.FETCH:
            if not (behind or durations.outline.packs):
                pack(stage)
            clock.send(task, durations.fetches[backward][stage - 1])
        elif action is Action.RETURN:
            clock.send(task, durations.returns[backward][stage - 1])
        elif action is Action.TO_HEADS:
            wire, copy = chunks[chunk].output if backward else chunks[chunk].inputs
            clock.spend(0 if behind else copy)
            clock.send(task, wire + behind * copy * durations.margin_copy)
        else:
            clock.send(task, (chunks[chunk].inputs if backward else chunks[chunk].output).wire)

    for task, stream, waits, _, starts in steps:
        action, stage, chunk = task
        share = chunks[chunk].share if chunks else 1
        if stream is not clock.stream:
            clock.switch_to(stream)
        for awaited in waits:
            clock.wait(clock.arrivals.pop(awaited))
        for transfer in starts:
            send(transfer, behind=True)
        match action:
            case Action.FETCH | Action.RETURN | Action.TO_HEADS | Action.TO_TOKENS:
                send(task, behind=False)
            case Action.FORWARD | Action.BACKWARD:
                seconds = (durations.backward if backward else durations.forward)[stage]
                clock.compute(task, seconds if share == 1 else seconds * share)
            case Action.PACK:
                pack(stage)
            case Action.ADD:
                clock.spend(6 * durations.sent[stage - 1])  # Three passes, in fp32.
            case Action.EARLY:
                clock.compute(task, durations.early)
            case Action.START:
                pass
            case Action.PREPARE:
                if backward:
                    clock.spend(2 * durations.queries * share)  # Reads out and dout.
            case Action.FINISH:
                if backward:
                    clock.spend(3 * durations.queries * share)  # Reads dq in fp32, and writes it rounded.
            case Action.END:
                if backward and stages:
                    # Rounds dk and dv. Returns before the last two also have a sum of their own, zeroed and added.
                    clock.spend((3 if stages <= 2 else 11) * durations.keys)
                if chunks:
                    clock.wait(clock.wire)  # The chunk's kernel ends only once it has its SM margin back.
                    clock.spend(chunks[chunk].extra[backward])
            case Action.FORK:
                clock.fork()
            case Action.JOIN:
                clock.join()
            case Action.UNPACK:
                clock.spend((chunks[chunk].inputs if backward else chunks[chunk].output).copy)
            case _:
                assert_never(action)
        if durations.outline.one_queue:
            clock.wait(clock.wire)
    return clock.barrier()


class _Clock:
    """Each rank's time on its two streams.

    Transfers run one after another, and each starts once all ranks have queued it. A rank's kernels share its GPU, so
    they too run one after another, except for the `overlap` between two that are on different streams.
    """

    def __init__(self, durations: Durations, timeline: list[TimedStep] | None) -> None:
        self._slowdown, self._overlap, self._timeline = durations.slowdown, durations.overlap, timeline
        self.stream = Stream.MAIN
        self._now = self._other = np.zeros(durations.forward.shape[1])  # On `stream`, and on the other one.
        self._last_kernel = self.stream, self._now  # Its stream and its end.
        self.wire = 0.0  # When the last transfer ends.
        self.arrivals: dict[Task, float] = {}  # When each one in flight does.

    def compute(self, task: Task, seconds: np.ndarray) -> None:
        stream, end = self._last_kernel
        start = self._now if stream is self.stream else np.maximum(self._now, end - self._overlap)
        beside = np.minimum(np.maximum(self.wire - start, 0), seconds)
        self._now = start + seconds + beside * self._slowdown
        self._last_kernel = self.stream, self._now
        if self._timeline is not None:
            self._timeline.append(TimedStep(task, start, self._now))

    def send(self, task: Task, seconds: float) -> None:
        start = max(self.wire, float(self._now.max()))
        self.arrivals[task] = self.wire = start + seconds
        if self._timeline is not None:
            self._timeline.append(TimedStep(task, np.full_like(self._now, start), np.full_like(self._now, self.wire)))

    def wait(self, time: float) -> None:
        self._now = np.maximum(self._now, time)

    def spend(self, seconds: float | np.ndarray) -> None:
        self._now = self._now + seconds

    def switch_to(self, stream: Stream) -> None:
        self.stream, self._now, self._other = stream, self._other, self._now

    def fork(self) -> None:
        self._other = self._now

    def join(self) -> None:
        self._now = np.maximum(self._now, self._other)

    def barrier(self) -> float:
        """Makes all ranks wait for the slowest, and returns its time."""
        end = float(self._now.max())
        self.wait(end)
        return end
