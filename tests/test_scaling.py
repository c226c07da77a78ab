"""The baselines compute the right thing, and simulated links take the model's time on the right resources."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import magi
import overlap
import planner
import scaling
import simulated_links
import simulated_rank
import timers
import traces
from magi.bench import baselines, race, timing
from magi.comm import Route
from magi.comm.traffic import Traffic
from magi.kernels import torch_backend
from magi.kernels.interface import Options
from magi.parallel.executor import Executor
from magi.parallel.rank_setup import RankSetup
from magi.planner.settings import checked_settings
from magi.planner.transfers import Load, transfer_seconds
from tests import oracle, ranks
from tests.kernels import triton_hosts
from workloads import Workload

LENGTHS = [90, 3, 140]


def methods(world_size, lengths=LENGTHS, **settings):
    settings = checked_settings(world_size, heads=(4, 2), head_dim=8, node_size=2, **settings)
    return baselines.methods(magi.Mask.documents(lengths), lengths, world_size, settings)


def match_the_oracle(group, device):
    torch.manual_seed(0)
    whole = [torch.randn(sum(LENGTHS), heads, 8, dtype=torch.float64) for heads in (4, 2, 2, 4)]
    wanted = oracle.reference(*whole[:3], magi.Mask.documents(LENGTHS).to_dense(), whole[3])
    rank, options = group.rank(), Options(8**-0.5)
    for layout, stages in methods(group.size()).values():
        setup = RankSetup(rank, stages(rank // layout.head_parallel), partial(Route._of, group=group), 0)
        executor, rows = Executor(layout, group, setup), layout.queries.indices(rank)
        q, k, v, dout = (x[rows] for x in whole)
        out, lse, exchanged = executor.forward(q, k, v, torch_backend, options)
        *gradients, _ = executor.backward(exchanged or (q, k, v, out, lse), dout, None, torch_backend, options)
        for name, result in zip(oracle.NAMES, (out, lse, *gradients), strict=True):
            torch.testing.assert_close(result, wanted[name][rows])


def test_every_method_is_exact():
    ranks.run(4, match_the_oracle)


def test_a_load_is_that_of_the_busiest_links():
    rows = np.diag([900] * 6)  # A rank's rows to itself use no link.
    rows[0, 1], rows[0, 2], rows[0, 3], rows[1, 3] = 50, 1, 4, 5
    assert simulated_links.direction(rows, 3, 3, gathered=False) == (Load(51, 9, 2), False, 0, 9, 909)
    assert simulated_links.direction(rows.T, 3, 3, gathered=True) == (Load(51, 9, 1), True, 9, 0, 900)


@pytest.fixture
def launches(monkeypatch):
    """What the links launch: the kernel, its CTAs and its seconds. `hold_sms` also fills its targets."""
    launched = []

    class Kernel(str):
        def __getitem__(self, grid):
            return partial(self.launch, *grid)

        def launch(self, ctas, _, *arguments, num_warps):
            for target in arguments[0] if self == "hold_sms" else ():
                target.fill_(0.5)
            launched.append((self, ctas, arguments[2 * (self == "hold_sms")] * 1e-9 if arguments else 0))

    for name in "stamp", "spin_until", "hold_sms":
        monkeypatch.setattr(timers, name, Kernel(name))
    monkeypatch.setattr(simulated_links, "NOISE_ELEMENTS", 2**16)
    simulated_links._memory.cache_clear()
    yield launched
    simulated_links._memory.cache_clear()


def simulated(method):
    problem = race.Problem(method.layout.mask, (4, 2), 8, torch.float32, torch.device("cpu"), "torch")
    (runner,) = simulated_rank.runners(problem, method, [1])
    return runner


def test_a_simulated_ring_waits_for_every_step(launches):
    ring = methods(4, [256], transport="torch", cluster=magi.Cluster(network_gbps=1e-3, spare_sms=5))["ring"]
    simulated(ring).backward()
    # 64 rows of k and v in fp32, three times in forward, and three times each way in backward.
    assert launches == [("hold_sms", 5, pytest.approx(64 * 2 * 2 * 8 * 4 * 1e-6 + 20e-6))] * 9


@pytest.mark.parametrize("transport", ["torch", "auto", "native"])
@pytest.mark.parametrize("one_queue", [False, True])
def test_every_method_runs_on_simulated_links(launches, transport, one_queue):
    for method in methods(4, transport=transport, cluster=magi.Cluster(one_queue=one_queue)).values():
        launches.clear()
        assert all(x.isfinite().all() for x in simulated(method).results().values())
        assert launches


def cast_to_all(transport, node_size, *, gathered=False, filled=True, **cluster):
    """Rank 0 of four casts two tensors, with 1 MiB of each for every other rank. Returns the settings."""
    cluster = magi.Cluster(node_gbps=1, network_gbps=0.5, **cluster)
    settings = checked_settings(4, heads=(1, 1), head_dim=8, node_size=node_size, transport=transport, cluster=cluster)
    starts, everyone = np.arange(3) * (0 if gathered else 256), np.arange(4)
    sides = [
        Traffic(np.stack([starts, starts + 256, np.delete(everyone, rank)], axis=1), 256 * (everyone != rank), 0)
        for rank in everyone
    ]
    own = simulated_links.SimulatedTransport(sides[0], settings)
    own.connect(sides, 0)
    targets = tuple(torch.full((2, 768, 1024), torch.nan))
    own.cast(tuple(torch.zeros(2, 768, 1024)), targets)()
    assert not filled or all(x.isfinite().all() for x in targets)
    return settings


def test_the_native_transport_s_long_runs_hold_no_sm(launches, monkeypatch):
    settings = cast_to_all("native", 4, launch_us=0, memory_gbps=1e9)
    each = pytest.approx(transfer_seconds(settings, Load(6 * 2**20, 0, 3), 2) / 2)
    assert launches == [("stamp", 1, 0), ("spin_until", 1, each), ("stamp", 1, 0)] * 2

    launches.clear()
    monkeypatch.setattr(simulated_links, "ROUND_BYTES", 2**19)
    cast_to_all("native", 4, launch_us=0, memory_gbps=1e9)
    assert [seconds for name, _, seconds in launches if name == "spin_until"] == pytest.approx([3 * 2**19 * 1e-9] * 4)


def test_its_short_runs_and_the_network_hold_the_margin(launches):
    settings = cast_to_all("native", 2, gathered=True, launch_us=0, memory_gbps=1e9)
    assert [launch[:2] for launch in launches] == [
        ("hold_sms", 8),
        *[("stamp", 1), ("hold_sms", 8), ("spin_until", 1), ("stamp", 1)] * 2,
    ]
    held = sum(seconds for name, _, seconds in launches if name == "hold_sms")
    assert held == pytest.approx(transfer_seconds(settings, Load(2 * 2**20, 4 * 2**20, 1), 2, gathered=True))


def test_auto_takes_the_transport_that_the_model_finds_faster(launches):
    cast_to_all("auto", 4)
    assert [name for name, *_ in launches] == ["hold_sms"]
    launches.clear()
    cast_to_all("auto", 2, sm_gbps=0.01)
    assert [name for name, *_ in launches] == ["hold_sms", *["stamp", "spin_until", "stamp"] * 2]
    assert launches[0][2] == pytest.approx(4 * 2**20 * 2e-9 + 20e-6)


def registers_on_sm90():
    """Of each kernel that the links launch, for all its threads."""
    import triton

    launched, found = triton_hosts.compile_for(90), []
    cast_to_all("native", 2, gathered=True, filled=False)
    for kernel in set(launched):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        assert "%globaltimer" in kernel.asm["ptx"]
        found.append((kernel.name, int(re.search(r"REG:(\d+)", usage)[1]) * 32 * kernel.metadata.num_warps))
    return found


def test_the_timers_compile_and_a_held_sm_has_no_room_for_more():
    found = overlap.in_new_process(registers_on_sm90, one_queue=False)
    assert {name for name, _ in found} == {"stamp", "spin_until", "hold_sms"}
    assert all(2**15 < registers <= 2**16 for name, registers in found if name == "hold_sms")


@pytest.mark.parametrize(("one_queue", "value"), [(False, None), (True, "1")])
def test_each_process_starts_with_its_own_number_of_queues(monkeypatch, one_queue, value):
    monkeypatch.setenv(overlap.VARIABLE, "4")
    assert overlap.in_new_process(partial(os.getenv, overlap.VARIABLE), one_queue=one_queue) == value
    assert os.environ[overlap.VARIABLE] == "4"


@pytest.fixture
def small_cases(launches, monkeypatch):
    """Lets the scripts run on the CPU, on two small cases."""
    cases = {f"docs/{size}": (Workload("documents", LENGTHS), size) for size in (2, 4)}
    cpu, problem = torch.device("cpu"), simulated_rank.problem
    for owner, name, value in (
        (planner, "listed_cases", lambda: cases),
        (planner, "HEADS", (4, 2)),
        (planner, "HEAD_DIM", 8),
        (simulated_rank, "problem", lambda mask, _: problem(mask, cpu)._replace(backend="torch")),
        (simulated_rank, "as_graph", lambda call, _: call),
        (scaling, "Job", lambda _: SimpleNamespace(rank=0, size=1, group=None, device=cpu)),
        (timing, "ROUND_SECONDS", 0.001),
        (torch.cuda, "is_available", lambda: True),
        (torch.cuda, "get_device_name", lambda: "GPU"),
        (sys, "argv", ["script", "--rounds", "1"]),
    ):
        monkeypatch.setattr(owner, name, value)


def test_a_projection_fails_where_it_is_far_from_the_prediction(small_cases, monkeypatch, capsys):
    def seconds(problem, methods, running, rounds):
        prediction, size = methods["magi"].layout.prediction(), methods["magi"].layout.queries.world_size
        assert all(call() for passes in running.values() for call in passes.values())
        factor = {2: 1.04, 4: 0.94}[size]
        taken = {"forward": prediction.forward_seconds * factor, "backward": prediction.backward_seconds * factor}
        return dict.fromkeys([*methods, race.ONE_DEVICE], taken)

    monkeypatch.setattr(race, "seconds", seconds)
    with pytest.raises(SystemExit, match=r"differ by more than 5% in docs/4$"):
        scaling.main()
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:4]]
    assert [(row[1], row[-1]) for row in rows] == [("0.500", "1.040"), ("0.250", "0.940")]


def test_magi_is_not_timed_between_baselines(small_cases, monkeypatch, capsys):
    def seconds(problem, methods, running, rounds):
        """As if a baseline's idling raised the clock for all but itself."""
        prediction, speed = methods["magi"].layout.prediction(), 2 if "ring" in running else 1
        taken = {"forward": prediction.forward_seconds, "backward": prediction.backward_seconds}
        faster = {step: time / speed for step, time in taken.items()}
        return {"magi": faster, race.ONE_DEVICE: faster, "ring": taken}

    monkeypatch.setattr(race, "seconds", seconds)
    sys.argv += ["--cases", "docs/2", "--baselines", "ring"]
    scaling.main()
    _, own, ring, *_, ratio = capsys.readouterr().out.splitlines()[2].split()
    assert (own, ring, ratio) == ("0.500", "0.250", "1.000")


def test_a_projection_can_leave_out_baselines(small_cases, capsys):
    sys.argv += ["--cases", "docs/2", "--baselines", "ring"]
    with contextlib.suppress(SystemExit):  # The CPU is far slower than predicted.
        scaling.main()
    _, titles, _, means = capsys.readouterr().out.splitlines()
    assert titles.split()[:4] == ["projected", "magi", "ring", "magi,"]
    assert len(means.removeprefix("mean, 2 ranks").split()) == 2


class TimedGpu:
    """A GPU and its host on one clock. A step takes the host 3 seconds to queue, and the GPU 1 to run."""

    def __init__(self, monkeypatch):
        self.now = self.busy_until = 0
        monkeypatch.setattr(overlap, "perf_counter", lambda: self.now)
        monkeypatch.setattr(traces, "idle", self.queue)
        monkeypatch.setattr(torch.cuda, "Event", self.event)

    def queue(self, seconds):
        self.busy_until = max(self.busy_until, self.now) + seconds

    def step(self):
        self.now += 3
        self.queue(1)

    def synchronize(self):
        self.now = max(self.now, self.busy_until)

    def event(self, enable_timing):
        event = SimpleNamespace(
            record=lambda: setattr(event, "time", max(self.now, self.busy_until)),
            query=lambda: event.time <= self.now,
            elapsed_time=lambda end: (end.time - event.time) * 1e3,
            synchronize=self.synchronize,
        )
        return event


@pytest.mark.parametrize("guess", [3, 0.3])
def test_a_step_s_time_on_the_gpu_leaves_out_a_slow_host(monkeypatch, guess):
    assert overlap.queued_ahead(TimedGpu(monkeypatch).step, 4, guess) == pytest.approx((1, 3))


def test_a_step_that_waits_for_the_gpu_is_refused(monkeypatch):
    gpu = TimedGpu(monkeypatch)
    with pytest.raises(RuntimeError, match="cannot run ahead"):
        overlap.queued_ahead(lambda: (gpu.step(), gpu.synchronize()), 4, 3)


def test_the_overlap_benchmark_fails_where_one_queue_is_slow(small_cases, monkeypatch, capsys):
    times, started = iter(np.repeat([1, 1.04, 1, 1.06], 2)), []

    def new_process(one_queue):
        started.append(one_queue)
        submit = lambda call, *arguments: SimpleNamespace(result=partial(call, *arguments))  # noqa: E731
        return contextlib.nullcontext(SimpleNamespace(submit=submit))

    def queued_ahead(call, steps, host_seconds):
        assert all(x.isfinite().all() for x in call())
        return overlap.Times(next(times), 2)

    trace = traces.Trace([traces.Operation(0, 3, 7)], [traces.Operation(0, 4, 13)])
    monkeypatch.setattr(overlap, "new_process", new_process)
    monkeypatch.setattr(overlap, "queued_ahead", queued_ahead)
    monkeypatch.setattr(simulated_rank, "likely_slowest", lambda method: [1])
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(traces, "record", lambda call, sm_margin, head_start: trace)
    with pytest.raises(SystemExit, match=r"1.05 times as long in docs/4$"):
        overlap.main()
    assert started == [False, True]
    cells = capsys.readouterr().out.splitlines()[2].split()
    assert cells == ["docs/2", "1000.00", "2000.00", "75.0%", "1040.00", "2000.00", "75.0%", "1.040"]
