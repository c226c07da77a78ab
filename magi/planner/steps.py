"""The steps of one attention call, in the order in which a rank queues them: one list for each pass.

The executor (magi/parallel/executor.py) runs the lists, and the cost model (timeline.py) prices them. Neither has an
order of its own. A new kind of step needs an `Action`, a place in a list, and a case in each of the two.

Stage 0 is a rank's own keys, and each later stage is a part of the other ranks'. Those arrive in two buffers, and their
gradients leave from two more, so stage n + 2 reuses the buffers of stage n. A transfer starts only when every rank has
queued it, and ranks reach a stage at different times. So each transfer is queued as soon as its buffer is free, and
awaited as late as possible.

Under a head split (Ulysses), a rank's heads go in one or more *head chunks*, and the stages repeat for each.

Where a few queries meet many keys, the queries may move instead. Stage 1 is then the other ranks' queries: `fetch 1`
brings them, one kernel runs on the rank's own keys, and `return 1` and `add 1` take the results to their owners.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from functools import lru_cache, partial
from typing import NamedTuple


class Action(StrEnum):
    # Under a head split, for each head chunk:
    TO_HEADS = "to heads"  # Starts the all-to-all that gives this rank its group's tokens, for some of the heads.
    TO_TOKENS = "to tokens"  # Starts the all-to-all that takes the results back.
    UNPACK = "unpack"  # Copies those results into the tensors of all heads.

    # Once, or for each head chunk:
    START = "start"  # Takes the inputs, quantizes them if asked, and allocates the keys' buffers.
    PREPARE = "prepare"  # The back end's work before the first stage. In backward, that reads out and dout.
    FINISH = "finish"  # Its work after the last stage, which gives out and lse, or dq.
    END = "end"  # Frees the buffers and hands over the results.
    FORK = "fork"  # Makes the second stream wait for the main one.
    JOIN = "join"  # Makes the main stream wait for the second one.

    # For each stage:
    PACK = "pack"  # Gathers the keys and values that this rank sends for it. Without this step, the transport does.
    FETCH = "fetch"  # Starts the transfer of its keys and values.
    FORWARD = "forward"  # The attention kernels.
    BACKWARD = "backward"
    EARLY = "backward early"  # The first keys of stage 0, split off to hide the first fetch.
    RETURN = "return"  # Starts the transfer of its dk and dv to their owners.
    ADD = "add"  # Adds the dk and dv that came back for this rank's keys.


KERNELS = frozenset({Action.FORWARD, Action.BACKWARD, Action.EARLY})
TRANSFERS = frozenset({Action.TO_HEADS, Action.TO_TOKENS, Action.FETCH, Action.RETURN})


class Stream(StrEnum):
    """The CUDA stream of a step. A transfer only starts from it: it runs on the transport's own, and blocks neither."""

    MAIN = "main"  # The caller's.
    # Lets backward's kernels overlap. The main stream's next kernel is held until one queued here is about to start.
    # If the call is deterministic, or its back end cannot overlap kernels, these steps go on the main stream.
    SECOND = "second"


class Task(NamedTuple):
    """What a step does. No list has the same task twice."""

    action: Action
    stage: int = 0
    chunk: int = 0

    def __str__(self) -> str:
        staged = self.stage or self.action in (Action.FORWARD, Action.BACKWARD)
        return self.action + (f" {self.stage}" if staged else "") + (f" of chunk {self.chunk}" if self.chunk else "")


class Step(NamedTuple):
    task: Task
    stream: Stream
    waits: tuple[Task, ...]  # The transfers that must end first. Exactly one step waits for each transfer.
    beside: tuple[Task, ...]  # For a kernel, the transfers in flight, for which it leaves an SM margin.
    starts: tuple[Task, ...] = ()  # For a kernel, the transfers that start behind its launch: see `_in_one_queue`.

    def __str__(self) -> str:
        lists = ("waits for", self.waits), ("starts", self.starts) if self.starts else ("beside", self.beside)
        notes = [f"{label} {', '.join(map(str, tasks))}" for label, tasks in lists if tasks]
        return f"{self.stream:<7} {self.task!s:<15} {'; '.join(notes)}".rstrip()


class Outline(NamedTuple):
    """All that the lists depend on."""

    stages: int  # How many are fetched, so without stage 0.
    chunks: int = 0  # Head chunks, or 0 without a head split.
    early: bool = False  # Whether backward splits stage 0.
    one_queue: bool = False  # Whether all streams share one hardware queue.
    moves_queries: bool = False
    packs: bool = False  # With one queue, whether each fetch has a `pack` step.


@lru_cache(maxsize=32)
def forward_steps(outline: Outline) -> tuple[Step, ...]:
    return _listed(outline, range(outline.chunks), Action.FORWARD, _forward)


@lru_cache(maxsize=32)
def backward_steps(outline: Outline) -> tuple[Step, ...]:
    """Head chunks go in reverse. If they share a key head, chunk 0 brought it, and must go last to return its sums."""
    return _listed(outline, range(outline.chunks)[::-1], Action.BACKWARD, _backward)


class _StepList:
    """A list in the making. It keeps track of the transfers in flight."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.chunk = 0
        self._in_flight: dict[Action, list[Task]] = {action: [] for action in TRANSFERS}

    def task(self, action: Action, stage: int = 0) -> Task:
        return Task(action, stage, self.chunk)

    def add(self, action: Action, stage: int = 0, *, waits: tuple[Task, ...] = (), on: Stream = Stream.MAIN) -> None:
        task, in_flight = self.task(action, stage), self._in_flight
        for awaited in waits:
            in_flight[awaited.action].remove(awaited)
        beside: tuple[Task, ...] = ()
        if action in KERNELS:
            # Head exchanges end in the order in which they start, so the last in each direction stands for all.
            exchanges = in_flight[Action.TO_HEADS][-1:] + in_flight[Action.TO_TOKENS][-1:]
            beside = (*exchanges, *in_flight[Action.FETCH], *in_flight[Action.RETURN])
        elif action in TRANSFERS:
            in_flight[action].append(task)
        self.steps.append(Step(task, on, waits, beside))


def _listed(
    outline: Outline, chunks: Sequence[int], kernel: Action, add_stages: Callable[[Outline, _StepList], None]
) -> tuple[Step, ...]:
    add = partial(_with_queries, kernel) if outline.moves_queries else partial(add_stages, outline)
    steps = _around_chunks(chunks, add)
    return tuple(_in_one_queue(steps, packs=outline.packs)) if outline.one_queue else steps


def _around_chunks(chunks: Sequence[int], add_stages: Callable[[_StepList], None]) -> tuple[Step, ...]:
    """Puts each head chunk's stages between its two all-to-alls. Without a head split, there are only the stages.

    The inputs of all chunks are queued first. Each chunk is then computed while the next arrives and the one before
    leaves.
    """
    steps = _StepList()
    for steps.chunk in chunks:
        steps.add(Action.TO_HEADS)
    for steps.chunk in chunks or [0]:
        steps.add(Action.START, waits=(steps.task(Action.TO_HEADS),) if chunks else ())
        add_stages(steps)
        steps.add(Action.END)
        if chunks:
            steps.add(Action.TO_TOKENS)
    for steps.chunk in chunks:
        steps.add(Action.UNPACK, waits=(steps.task(Action.TO_TOKENS),))
    return tuple(steps.steps)


def _forward(outline: Outline, steps: _StepList) -> None:
    stages = range(1, outline.stages + 1)
    for stage in stages[:2]:
        steps.add(Action.FETCH, stage)
    steps.add(Action.PREPARE)
    steps.add(Action.FORWARD, 0)
    for stage in stages:
        steps.add(Action.FORWARD, stage, waits=(steps.task(Action.FETCH, stage),))
        if stage + 2 in stages:
            steps.add(Action.FETCH, stage + 2)
    steps.add(Action.FINISH)


def _backward(outline: Outline, steps: _StepList) -> None:
    """Stage 0 goes last, where it hides the last return."""
    stages = range(1, outline.stages + 1)
    # A kernel's last work tiles leave SMs idle, which a kernel on another stream can start on. But with more stages
    # or head chunks, that kernel would also take the SMs that are left free for their transfers.
    overlap = outline.stages == 1 and outline.chunks <= 1
    stream = Stream.SECOND if overlap else Stream.MAIN

    for stage in stages[:2]:
        steps.add(Action.FETCH, stage)
    steps.add(Action.PREPARE)
    if overlap:
        steps.add(Action.FORK)
    if outline.early:
        steps.add(Action.EARLY)
    for stage in stages:
        waits: tuple[Task, ...] = (steps.task(Action.FETCH, stage),)
        if stage > 2:  # This stage reuses the gradients' buffer of stage - 2, so that one's return must end first.
            steps.add(Action.ADD, stage - 2, waits=(*waits, steps.task(Action.RETURN, stage - 2)))
            waits = ()
        steps.add(Action.BACKWARD, stage, waits=waits, on=stream)
        steps.add(Action.RETURN, stage, on=stream)
        if stage + 2 in stages:
            steps.add(Action.FETCH, stage + 2)
    steps.add(Action.BACKWARD, 0)
    if overlap:
        steps.add(Action.JOIN)
    steps.add(Action.FINISH)
    for stage in stages[-2:]:
        steps.add(Action.ADD, stage, waits=(steps.task(Action.RETURN, stage),))


def _with_queries(kernel: Action, steps: _StepList) -> None:
    """Nothing overlaps. A kernel for the rank's own queries alone would read all its keys once more."""
    steps.add(Action.FETCH, 1)
    steps.add(Action.PREPARE, waits=(steps.task(Action.FETCH, 1),))
    steps.add(kernel, 0)
    steps.add(Action.FINISH)
    steps.add(Action.RETURN, 1)
    steps.add(Action.ADD, 1, waits=(steps.task(Action.RETURN, 1),))


def _in_one_queue(steps: Sequence[Step], *, packs: bool) -> Iterator[Step]:
    """The same steps for a GPU that starts all its streams' work in the order in which it was queued.

    There, whatever has to wait holds up all behind it. A transfer is a chain of operations that each wait for the one
    before, so a kernel queued behind it would start only as it ends. Hence each transfer is held back, and starts
    right behind the next kernel's launch, on the SM margin. The next kernel then waits at least for its last
    operation to start, so one fetch at a time is best, and a second stream gains nothing. Transfers keep their order,
    which all ranks must share.

    The few SMs of the margin are slow to gather a fetch's rows. With `packs`, all SMs do that before the launch.
    """
    held: list[Task] = []

    def through(last: Task) -> tuple[Task, ...]:
        taken = tuple(held[: held.index(last) + 1])
        del held[: len(taken)]
        return taken

    def packing(transfers: Sequence[Task]) -> list[Task]:
        return [task._replace(action=Action.PACK) for task in transfers if packs and task.action is Action.FETCH]

    def alone(*tasks: Task) -> list[Step]:
        return [Step(task, Stream.MAIN, (), ()) for task in tasks]

    steps = [step for step in steps if step.task.action not in (Action.FORK, Action.JOIN)]
    for i, (task, _, waits, *_) in enumerate(steps):
        if task.action in TRANSFERS:
            held.append(task)
            continue
        # `prepare` has no margin to start a transfer on, but it can run beside the last operation of one ahead of it.
        for awaited in waits + (steps[i + 1].waits if task.action is Action.PREPARE else ()):
            if awaited in held:  # No kernel has come since, to hide it.
                exposed = through(awaited)
                yield from alone(*packing(exposed), *exposed)
        starts: tuple[Task, ...] = ()
        if held and task.action in KERNELS:
            starts = through(next((transfer for transfer in held if transfer.action is Action.FETCH), held[-1]))
        yield from alone(*packing(starts))
        yield Step(task, Stream.MAIN, waits, starts, starts)
