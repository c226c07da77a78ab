"""The lists of steps keep the rules that make them safe to run, and the manual shows them as they are."""

from itertools import pairwise, product

import pytest

from magi import Mask
from magi.arrays import rows_of
from magi.planner.layout import lay_out
from magi.planner.settings import checked_settings
from magi.planner.steps import KERNELS, TRANSFERS, Action, Outline, Stream, Task, backward_steps, forward_steps
from tests.test_docs import ROOT, run_blocks

OUTLINES = [Outline(*fields) for fields in product(range(7), range(4), (False, True))]
IN_ONE_QUEUE = [outline._replace(one_queue=True) for outline in OUTLINES]
PASSES = pytest.mark.parametrize("make", [forward_steps, backward_steps], ids=["forward", "backward"])


def in_order(steps):
    """Each task and its waits. A transfer that a kernel starts may run before that kernel."""
    for step in steps:
        yield from ((transfer, step.waits) for transfer in step.starts)
        yield step.task, step.waits


@PASSES
def test_one_queue_keeps_the_tasks_and_the_order_of_the_transfers(make):
    def tasks(outline, wanted):
        return [task for task, _ in in_order(make(outline)) if task.action in wanted]

    for default, outline in zip(OUTLINES, IN_ONE_QUEUE, strict=True):
        for wanted in TRANSFERS, set(Action) - TRANSFERS - {Action.FORK, Action.JOIN}:
            assert tasks(outline, wanted) == tasks(default, wanted)
        started = set()
        for step in make(outline):
            assert set(step.waits) <= started
            started |= {step.task, *step.starts}


@PASSES
def test_each_transfer_is_awaited_once_and_kernels_know_of_those_in_flight(make):
    for outline in OUTLINES:
        steps, in_flight = make(outline), set()
        assert len({step.task for step in steps}) == len(steps)
        for task, _, waits, beside, _ in steps:
            for awaited in waits:
                in_flight.remove(awaited)
            if task.action in KERNELS:
                assert {other for other in in_flight if other.stage} <= set(beside) <= in_flight
                assert {other.action for other in beside} == {other.action for other in in_flight}
            if task.action in TRANSFERS:
                in_flight.add(task)
        assert not in_flight


@PASSES
def test_a_buffer_is_full_when_it_is_read_and_free_when_it_is_written(make):
    kernel = Action.FORWARD if make is forward_steps else Action.BACKWARD
    for outline in OUTLINES + IN_ONE_QUEUE:
        done = set()  # A transfer is done once it is awaited.
        for task, waits in in_order(make(outline)):
            done.update(waits)
            action, stage, chunk = task
            needs = {
                Action.FETCH: [(kernel, stage - 2)],
                Action.FORWARD: [(Action.FETCH, stage)],
                Action.BACKWARD: [(Action.FETCH, stage), (Action.ADD, stage - 2)],
                Action.RETURN: [(kernel, stage)],
                Action.ADD: [(Action.RETURN, stage)],
            }
            assert {Task(*need, chunk) for need in needs.get(action, []) if need[1] > 0} <= done, (outline, task)
            if action is Action.FINISH:
                assert {Task(kernel, n, chunk) for n in range(outline.stages + 1)} <= done
            if action not in TRANSFERS:
                done.add(task)


@PASSES
def test_packing_only_adds_a_step_right_before_each_fetch_starts(make):
    for outline in IN_ONE_QUEUE:
        steps = make(outline._replace(packs=True))
        assert tuple(step for step in steps if step.task.action is not Action.PACK) == make(outline)
        tasks = [task for task, _ in in_order(steps) if task.action in (Action.PACK, Action.FETCH, Action.START)]
        fetches = [(before, task) for before, task in pairwise(tasks) if task.action is Action.FETCH]
        assert len(fetches) == outline.stages * max(1, outline.chunks)
        assert all(before == task._replace(action=Action.PACK) for before, task in fetches)


def test_in_one_queue_a_fetch_that_no_kernel_hides_starts_before_prepare():
    tasks = [str(step.task) for step in backward_steps(Outline(1, one_queue=True))]
    assert tasks[:4] == ["start", "fetch 1", "prepare", "backward 1"]


def test_only_a_lone_stage_of_backward_takes_the_second_stream():
    for outline in OUTLINES:
        steps = [*forward_steps(outline), *backward_steps(outline)]
        second = [str(step.task) for step in steps if step.stream is Stream.SECOND]
        assert second == (["backward 1", "return 1"] if outline.stages == 1 and outline.chunks < 2 else [])


def test_the_manual_prints_what_it_shows():
    run_blocks(ROOT / "docs/planner.md", exact=True)


def test_the_manual_s_picture_is_the_planner_s():
    layout = lay_out(Mask.causal(12), 3, checked_settings(3, heads=(1, 1), head_dim=8, stages=2))
    page = (ROOT / "docs/planner.md").read_text(encoding="utf-8")
    for rank in range(3):
        stage_of = dict.fromkeys(layout.keys.indices(rank), 0)
        for stage, route in enumerate(layout.stages(rank), 1):
            stage_of |= dict.fromkeys(rows_of(route.starts, route.lengths), stage)
        for query in layout.queries.indices(rank):
            cells = "".join(f"{stage_of[key] if key <= query else '.':>3}" for key in range(12))
            assert f"\n{query:>5}{'ABC'[rank]:>6}  {cells}\n" in page
