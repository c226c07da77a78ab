"""The executor queues the planner's steps: on their streams, in their order, and after what they wait for.

One rank runs on the CPU, with stand-ins for CUDA's streams, the transports and the back end that record each call.
"""

import contextlib
import dataclasses
import weakref
from types import SimpleNamespace

import pytest
import torch

from magi import Cluster, Mask
from magi.comm import streams
from magi.comm.transport import PendingReduce
from magi.kernels.interface import Options
from magi.parallel import links, margins
from magi.parallel.executor import Executor
from magi.parallel.rank_setup import RankSetup
from magi.planner.layout import lay_out
from magi.planner.settings import checked_settings
from magi.planner.steps import KERNELS, TRANSFERS, Action, Outline, Stream, Task, backward_steps, forward_steps
from magi.tensors import stream_for, take
from tests.parallel.cases import SLOW, in_head_chunks

SLOW_LINKS = dataclasses.replace(SLOW, node_gbps=2e-3)
# The outline that each of these plans must have, its heads, and its arguments.
PLANS = [
    (Outline(1), (4, 2), {"head_parallel": 1, "stages": 1}),
    (Outline(1, early=True), (4, 2), {"head_parallel": 1, "stages": 1, "cluster": SLOW_LINKS}),
    (Outline(2), (4, 2), {"head_parallel": 1, "stages": 2}),
    (Outline(5, early=True), (4, 2), {"head_parallel": 1, "stages": 5, "cluster": SLOW_LINKS}),
    (Outline(1, 1), (4, 2), {"head_parallel": 2, "stages": 1}),
    (Outline(3, 1), (4, 2), {"head_parallel": 2, "stages": 3}),
    (Outline(0, 3), (12, 12), in_head_chunks(4)),
    (Outline(0, 3), (12, 4), in_head_chunks(4)),  # The chunks share a key head.
]


class Recorder:
    """An event is `(stream, verb, subject)`. Transfers are named after the route that carries them."""

    PERSISTENT = True

    def __init__(self):
        self.events, self.stream, self.sent = [], "main", []

    def record(self, verb, subject=None):
        self.events.append((self.stream, verb, subject))

    def cuda_stream(self, name):
        return SimpleNamespace(
            name=name,
            device=torch.device("cpu"),
            wait_stream=lambda other: self.events.append((name, "after", other.name)),
        )

    def set_stream(self, stream):
        self.stream = stream.name

    def make_route(self, runs, receive_counts):
        def start(task, payload):
            self.record("start", task)
            self.sent.append(weakref.ref(packed := torch.empty(0)))

            def wait(held=packed):  # As a transport's wait does, it keeps what it sends alive.
                self.record("wait", task)
                return payload

            return wait

        def cast(tensors, into=None):
            return start(
                transport.task, into or tuple(x.new_zeros(receive_counts.sum(), *x.shape[1:]) for x in tensors)
            )

        def reduce_in_place(parts):
            wait = start(transport.task._replace(action=Action.RETURN), ())
            return PendingReduce(wait, lambda totals: wait())

        transport = SimpleNamespace(cast=cast, reduce_in_place=reduce_in_place)
        return SimpleNamespace(_transport=transport)

    def forward(self, q, v_dim, stages, options):
        return self.open_pass((q, q[..., 0]))

    def backward(self, q, *_):
        return self.open_pass(q)

    def open_pass(self, results):
        def run(stage, *keys, into=None, margin=None):
            self.record("kernel", (stage, margin and margin.stream.name))
            if margin and margin.launched:  # As `launch_persistent` does.
                margin.launched()
                self.record("after", margin.stream.name)
            return into or keys

        def finish():
            self.record("finish")
            return results

        self.record("prepare")
        return SimpleNamespace(run=run, finish=finish, lead=lambda stream: self.record("lead", stream.name), dsink=None)


@pytest.fixture
def recorder(monkeypatch):
    recorder = Recorder()
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: recorder.cuda_stream(recorder.stream))
    monkeypatch.setattr(torch.cuda, "set_stream", recorder.set_stream)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(
        torch.cuda, "Stream", lambda _, priority: recorder.cuda_stream("side" if priority else "second")
    )
    pack = links.PackingHops.pack
    monkeypatch.setattr(links.PackingHops, "pack", lambda *arguments: recorder.record("pack") or pack(*arguments))
    stream_for.cache_clear()
    yield recorder
    stream_for.cache_clear()


def named_executor(layout, recorder):
    executor = Executor(layout, None, RankSetup(0, layout.stages(0), recorder.make_route, 8))
    for stage, hops in enumerate(executor._hops, 1):
        hops._direct.task = getattr(hops, "_packed_hops", hops)._direct.task = Task(Action.FETCH, stage)
    for chunk, exchanges in enumerate(executor._chunks):
        for exchange in filter(None, exchanges[:2]):
            exchange._to_heads.task = Task(Action.TO_HEADS, 0, chunk)
            exchange._to_tokens.task = Task(Action.TO_TOKENS, 0, chunk)
    return executor


def wanted_events(steps, stages, ending_first, overlap):
    for task, stream, waits, beside, starts in steps:
        stream = stream if overlap else Stream.MAIN
        yield from ((stream, "wait", awaited) for awaited in waits)
        if task.action in TRANSFERS:
            yield stream, "start", task
        elif task.action in KERNELS:
            margin = None if not beside else stream if task in ending_first else "side"
            if stream is Stream.SECOND:
                yield stream, "lead", "main"
            if margin == "side" or starts:
                yield "side", "after", stream
                yield from (("side", "wait", transfer) for transfer in beside if not starts)
            yield stream, "kernel", (stages + 1 if task.action is Action.EARLY else task.stage, margin)
            if starts:
                yield from (("side", "start", transfer) for transfer in starts)
                yield from (("side", "wait", transfer) for transfer in starts if margin == "side")
                yield stream, "after", margin
        elif task.action in (Action.PACK, Action.PREPARE, Action.FINISH):
            yield stream, task.action, None
        elif task.action in (Action.FORK, Action.JOIN) and overlap:
            yield ("second", "after", "main") if task.action is Action.FORK else ("main", "after", "second")


def without_repeats(events):
    """A head exchange is a transfer for each tensor."""
    exchanges = [isinstance(x, Task) and x.action in (Action.TO_HEADS, Action.TO_TOKENS) for _, _, x in events]
    return [event for i, event in enumerate(events) if not (i and exchanges[i] and event == events[i - 1])]


def recorded(recorder, heads, arguments, *, deterministic=False):
    """Runs both passes, and returns their layout."""
    layout = lay_out(Mask.causal(800), 4, checked_settings(4, heads=heads, head_dim=8, **arguments))
    executor, options = named_executor(layout, recorder), Options(1.0, deterministic=deterministic)
    q, k = (torch.zeros(200, count, 8) for count in heads)
    out, lse, exchanged = executor.forward(q, k, k, recorder, options)
    executor.backward(exchanged or (q, k, k, out, lse), out, None, recorder, options)
    return layout


@pytest.mark.parametrize("mode", ["default", "deterministic", "one queue"])
@pytest.mark.parametrize(("outline", "heads", "arguments"), PLANS)
def test_the_executor_s_events_are_the_list_s(recorder, monkeypatch, outline, heads, arguments, mode):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1" if mode == "one queue" else "8")
    layout = recorded(recorder, heads, arguments, deterministic=(deterministic := mode == "deterministic"))
    if mode == "one queue":
        outline = outline._replace(one_queue=True, early=layout.outline.early, packs=layout.outline.packs)
    assert layout.outline == outline

    steps = [*forward_steps(outline), *backward_steps(outline)]
    ending_first = layout.kernels_ending_first(0) if outline.stages else set()
    assert without_repeats(recorder.events) == list(
        wanted_events(steps, outline.stages, ending_first, not deterministic)
    )


def test_what_a_transfer_sends_is_freed_once_it_is_awaited(recorder):
    layout = lay_out(Mask.causal(800), 4, checked_settings(4, heads=(1, 1), head_dim=8, stages=4))
    executor, x, alive, record = named_executor(layout, recorder), torch.zeros(200, 1, 8), [], recorder.record

    def count_at_kernels(verb, subject=None):
        if verb == "kernel":
            alive.append(sum(packed() is not None for packed in recorder.sent))
        record(verb, subject)

    recorder.record = count_at_kernels
    out, lse, _ = executor.forward(x, x, x, recorder, Options(1.0))
    executor.backward((x, x, x, out, lse), out, None, recorder, Options(1.0))
    steps = [*executor.forward_steps, *executor.backward_steps]
    assert alive == [len(step.beside) for step in steps if step.task.action in KERNELS]


def test_packed_rows_stay_until_their_fetch_is_awaited(recorder, monkeypatch):
    """They are allocated on the main stream and read from another. A relay's wait does not keep them."""
    cluster = Cluster(one_queue=True)
    settings = checked_settings(4, heads=(1, 1), head_dim=8, stages=3, node_size=2, cluster=cluster)
    layout, packed, alive = lay_out(Mask.causal(800), 4, settings), [], []
    assert layout.outline.packs
    assert layout.relays

    def gather(*arguments):
        packed.append(weakref.ref(rows := take(*arguments)))
        return rows

    def count(verb, subject=None):
        if verb == "kernel" or (verb == "wait" and recorder.stream == "main"):
            alive.append((verb, sum(rows() is not None for rows in packed)))

    executor, x = named_executor(layout, recorder), torch.zeros(200, 1, 8)
    for hops in executor._hops:
        hops._relayed.task = None
    monkeypatch.setattr(links, "take", gather)
    recorder.record = count
    executor.forward(x, x, x, recorder, Options(1.0))
    # Each count is of k and v. The next fetch's rows are packed before the wait.
    assert alive == [("kernel", 2), ("wait", 4), ("kernel", 2), ("wait", 4), ("kernel", 2), ("wait", 2), ("kernel", 0)]


def overlapping_in_one_queue(events):
    """The transfers that run beside a kernel, if nothing starts before all that was queued ahead of it has.

    A transfer is many operations, so it must be queued behind the kernel, and on a stream that does not wait for that.
    """
    found, running = [], None
    for stream, verb, subject in events:
        if verb == "kernel":
            running = stream
        elif running in (stream, subject):
            running = None  # This waits for the kernel, and so does all behind it.
        elif running and verb == "start":
            found.append(str(subject))
    return list(dict.fromkeys(found))


@pytest.mark.parametrize(
    ("plan", "wanted"),
    [
        (1, ["fetch 1", "return 1"]),
        (3, [f"{action} {stage}" for action in ("fetch", "return") for stage in range(1, 6)]),
        (
            6,
            [
                "to heads of chunk 1",
                "to heads of chunk 2",
                "to tokens",
                "to tokens of chunk 1",
                "to heads",
                "to tokens of chunk 2",
            ],
        ),
    ],
)
@pytest.mark.parametrize("one_queue", [False, True])
def test_only_the_list_for_one_queue_overlaps_there(recorder, plan, wanted, one_queue):
    _, heads, arguments = PLANS[plan]
    recorded(recorder, heads, arguments | {"cluster": dataclasses.replace(arguments["cluster"], one_queue=one_queue)})
    assert overlapping_in_one_queue(recorder.events) == (wanted if one_queue else [])


def test_transfers_start_before_a_kernel_that_leaves_no_margin(recorder):
    recorder.PERSISTENT = False
    recorded(recorder, (4, 2), {"head_parallel": 1, "stages": 2, "cluster": Cluster(one_queue=True)})
    forward = [str(subject) for _, verb, subject in recorder.events if verb in ("start", "kernel")][:5]
    assert forward == ["fetch 1", "(0, None)", "fetch 2", "(1, None)", "(2, None)"]


def test_a_transfer_that_fails_to_start_raises_after_the_second_launch(recorder):
    def fail():
        raise TimeoutError("rank 3")

    with pytest.raises(TimeoutError, match="rank 3"), margins.starting(torch.zeros(1), 8, fail) as margin:
        recorder.open_pass(None).run(0, margin=margin)
    assert recorder.events[-1] == ("main", "after", "side")


def test_the_step_after_a_kernel_that_ends_first_does_not_wait_for_its_transfers(recorder):
    def start():
        recorder.record("start")
        return [lambda: recorder.record("wait")]

    with margins.starting(torch.zeros(1), 8, start, ends_first=True) as margin:
        recorder.open_pass(None).run(0, margin=margin)
    assert recorder.events[-3:] == [("main", "kernel", (0, "main")), ("side", "start", None), ("main", "after", "main")]


def test_the_caller_s_stream_is_current_again_after_an_error(recorder):
    with pytest.raises(KeyError, match="side"), streams.on_side_stream(torch.zeros(1)):
        raise KeyError(recorder.stream)
    assert recorder.stream == "main"


def test_transfers_start_even_if_no_kernel_is_launched(recorder):
    with margins.starting(torch.zeros(1), 8, lambda: [recorder.record("start") or (lambda: recorder.record("wait"))]):
        pass
    assert [event[:2] for event in recorder.events] == [("side", x) for x in ("after", "start", "wait")] + [
        ("main", "after")
    ]
