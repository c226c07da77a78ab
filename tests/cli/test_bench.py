import weakref

import pytest
import torch

import magi
from magi.bench import benchmark, runners, timing
from magi.bench.workload import Workload
from tests.cli import stand_ins
from tests.cli.command import answer, run

SMALL = "bench --lengths 30,0,50 --heads 4 2 --rounds 1"


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(timing, "ROUND_SECONDS", 0.001)


def test_rates_follow_from_the_times(on_cpu, monkeypatch):
    seconds = {("magi", "forward"): 1, ("magi", "backward"): 2, ("sdpa", "forward"): 4, ("sdpa", "backward"): 8}
    monkeypatch.setattr(timing, "median_seconds", lambda calls, rounds: {key: seconds[key] for key in calls})
    found = answer(SMALL, "--head-dim", 16, "--no-causal")
    operations = 4 * (30**2 + 50**2) * 4 * 16 * 1e-12
    assert found["results"]["sdpa"] == pytest.approx(
        {
            "forward_ms": 4000,
            "backward_ms": 8000,
            "forward_tflops": operations / 4,
            "backward_tflops": 2.5 * operations / 8,
            "relative_time": 4,
        }
    )
    assert (found["backend"], found["device"], found["failed"]) == ("torch", "CPU", {})
    assert set(found["skipped"]) == set(runners.PEERS) - {"sdpa"}


def test_a_peer_that_does_not_run_fails_the_command_only_if_it_was_named(on_cpu, monkeypatch):
    assert "sdpa skipped: it is not run on such a mask" in run(SMALL, "--window", 4).stdout
    run(SMALL, "--window", 4, "--peers", "sdpa", status=1)
    monkeypatch.setattr(runners, "_by_document", lambda q, k, v, workload: q + k.sum() + v.sum())
    found = answer(SMALL, "--peers", "sdpa", status=1)
    assert list(found["results"]) == ["magi"]
    assert "out differs" in found["failed"]["sdpa"]


def test_a_batch_that_does_not_fit_names_the_option_that_cuts_it(on_cpu):
    result = run("bench --lengths 1000000000 --heads 1024 1 --head-dim 1024", status=2)  # Beyond any address space.
    assert "1,000,000,000 tokens do not fit in memory; take fewer with --tokens" in result.stderr


def failing_when_timed(monkeypatch, error):
    def attend(q, k, v, workload):
        if next(turns):
            raise error
        return by_document(q, k, v, workload=workload)

    by_document, turns = runners._by_document, iter(range(99))
    monkeypatch.setattr(runners, "_by_document", attend)


@pytest.mark.parametrize("kind", [torch.OutOfMemoryError, AssertionError])
def test_a_peer_that_raises_when_timed_costs_only_its_own_figures(on_cpu, monkeypatch, kind):
    stand_ins.install(monkeypatch)
    failing_when_timed(monkeypatch, kind("no room"))
    data = benchmark.inputs(23, (4, 2), 8, torch.float32, "cpu")
    readings, errors = benchmark.measure(Workload("documents", [9, 14]), data, "torch", ["sdpa", "flash2"], 1)
    assert (list(readings), errors) == (["magi", "flash2"], {"sdpa": f"{kind.__name__}: no room"})


def test_an_error_of_magis_own_when_timed_is_not_blamed_on_a_peer(on_cpu, monkeypatch):
    attention, turns = magi.attention, iter(range(99))

    def attend(*arguments, **options):
        if next(turns):
            raise RuntimeError("illegal address")
        return attention(*arguments, **options)

    monkeypatch.setattr(magi, "attention", attend)
    data = benchmark.inputs(23, (4, 2), 8, torch.float32, "cpu")
    with pytest.raises(RuntimeError, match="illegal address"):
        benchmark.measure(Workload("documents", [9, 14]), data, "torch", ["sdpa"], 1)


def test_a_peer_gives_its_memory_back_if_magi_needs_it(on_cpu, monkeypatch):
    alive, make, attention = weakref.WeakSet(), runners.peer, magi.attention

    def peer(*arguments):
        alive.add(made := make(*arguments))
        return made

    def attend(*arguments, **options):
        if alive:
            raise torch.OutOfMemoryError("no room")
        return attention(*arguments, **options)

    monkeypatch.setattr(runners, "peer", peer)
    monkeypatch.setattr(magi, "attention", attend)
    found = answer(SMALL)
    assert (list(found["results"]), list(found["failed"])) == (["magi"], ["sdpa"])


def test_peers_without_float32_are_skipped(monkeypatch):
    monkeypatch.setattr(runners, "PEERS", dict.fromkeys(runners.PEERS, "torch"))
    workload, gpu = Workload("documents", [9]), torch.device("cuda")
    in_16_bits = [name for name in runners.PEERS if name != "cudnn-varlen"]  # That takes several documents.
    for dtype, served in ((torch.float32, ["sdpa", "flex"]), (torch.float16, in_16_bits)):
        assert [name for name in runners.PEERS if not runners.refusal(name, workload, gpu, dtype)] == served


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--heads 3 2", "--heads is 3 2"),
        ("--heads 4 0", "--heads is 4 0"),
        ("--peers flex,other", "--peers is 'flex,other'"),
        ("--backend other", "backend is 'other'"),
        ("--backend hopper", "needs a Hopper GPU"),
    ],
)
def test_bad_options_are_named(on_cpu, options, message):
    assert message in run(f"{SMALL} {options}", status=2).stderr


def test_a_library_that_does_not_load_is_skipped_with_its_error(on_cpu, monkeypatch, tmp_path):
    (tmp_path / "broken_library.py").write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(runners.PEERS, "flash4", "broken_library.cute")
    assert answer(SMALL)["skipped"]["flash4"] == "broken_library.cute does not load: undefined symbol"


EVERY_MASK = ["flash4", "cudnn-flex"]
WINDOWS = [*EVERY_MASK, "cudnn-varlen", "flash2", "flash3"]
DOCUMENTS = [*WINDOWS, "sdpa", "magiattention"]


@pytest.mark.parametrize(
    ("workload", "served"),
    [
        (Workload("documents", [9, 0, 14]), DOCUMENTS),
        (Workload("documents", [9, 0, 14], causal=False), DOCUMENTS),
        (Workload("documents", [9, 0, 14], window=3), WINDOWS),
        (Workload("documents", [9, 0, 14], window=3, causal=False), WINDOWS),
        (Workload("documents", [23], window=3), [*EVERY_MASK, "flash2", "flash3"]),
        (Workload("documents", [0, 23]), [name for name in DOCUMENTS if name != "cudnn-varlen"]),
        (Workload("block_causal", [300, 0, 140], block=150), [*EVERY_MASK, "cudnn-varlen", "magiattention"]),
        (Workload("prefix_lm", [300, 40], prefixes=[140, 0]), [*EVERY_MASK, "cudnn-varlen"]),
        (Workload("tree", [140, 5, 130, 9, 20, 30, 4], parents=[-1, 0, 1, 1, 0, -1, 5]), [*EVERY_MASK, "cudnn-varlen"]),
        (Workload("blocks", block=128, columns=[[0, 2], [1], [0, 1, 2]]), EVERY_MASK),
    ],
)
def test_peers_get_the_mask_in_their_own_terms(on_cpu, monkeypatch, workload, served):
    stand_ins.install(monkeypatch)
    monkeypatch.setattr(runners, "TOLERANCE", 1e-5)
    data = benchmark.inputs(workload.tokens, (2, 1), 8, torch.float32, "cpu")
    readings, errors = benchmark.measure(workload, data, "torch", DOCUMENTS, 1)
    assert (list(readings), errors) == (["magi", *served], {})


@pytest.mark.gpu
def test_the_hopper_kernel_runs_beside_torchs_own():
    found = answer("bench --lengths 2048 --rounds 1 --peers cudnn,sdpa")
    assert (found["backend"], list(found["results"])) == ("hopper", ["magi", "cudnn", "sdpa"])
    assert found["results"]["magi"]["backward_mib"] > 0
