import itertools
import json
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, create_mask

import ampere
import chart
import decoding
import kernel_speed
import magi
import options
import picked_tokens
import picking
import recurrent
import saved
import sparse
import tables
import wide
from magi.bench import benchmark, flex, runners, timing
from tests import oracle
from tests.emulator import Gpu
from workloads import Workload, kernel_workloads

WORKLOADS = kernel_workloads()
CPU = torch.device("cpu")


def small(name, tokens):
    """A draw whose parts shrink with it, so that it still has several of them."""
    workload = WORKLOADS[name]
    if workload.kind == "blocks":
        return replace(workload, columns=[[0, 3], [1], [0, 1, 2], [1, 3]], area=None)
    drawn = workload.redraw(tokens * 32, seed=1)
    return replace(
        drawn,
        lengths=[-(-length // 32) for length in drawn.lengths] if len(drawn.lengths) > 1 else [tokens],
        prefixes=[prefix // 32 for prefix in drawn.prefixes],
        window=drawn.window and 300,
        block=min(drawn.block, 150),
    )


@pytest.mark.parametrize("name", WORKLOADS)
def test_masks_have_the_listed_area(name):
    assert WORKLOADS[name].mask().area == WORKLOADS[name].area
    with pytest.raises(ValueError, match="area is 1,"):
        replace(WORKLOADS[name], area=1).mask()


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("tokens", [1024, 81920])
def test_other_draws_have_the_asked_length_and_repeat(name, tokens):
    drawn = WORKLOADS[name].redraw(tokens, seed=3)
    assert drawn.mask().shape == (tokens // 8 if name == "causal-4k" else tokens,) * 2
    assert drawn == WORKLOADS[name].redraw(tokens, seed=3)


def test_seeds_give_different_draws():
    for name in ("docs-long", "docs-short", "tree", "block-sparse"):
        assert WORKLOADS[name].redraw(32768, seed=1) != WORKLOADS[name].redraw(32768, seed=2)


def blocks(counts, columns):
    return [row[:count].tolist() for count, row in zip(counts[0, 0], columns[0, 0], strict=True)]


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("tokens", [1024, 1500])
def test_flex_masks_equal_magis(name, tokens):
    workload = small(name, tokens)
    size = workload.tokens
    dense = torch.as_tensor(np.array(workload.mask().to_dense()))
    found = flex.block_mask(workload, CPU)
    expected = create_block_mask(lambda batch, head, query, key: dense[query, key], None, None, size, size, CPU)
    for side in ("kv", "full_kv", "q", "full_q"):
        fields = (f"{side}_num_blocks", f"{side}_indices")
        assert blocks(*(getattr(found, f) for f in fields)) == blocks(*(getattr(expected, f) for f in fields))
    if workload.kind != "blocks":
        assert torch.equal(create_mask(found.mask_mod, None, None, size, size, CPU)[0, 0], dense)


def test_flex_refuses_to_run_eagerly():
    q = torch.zeros(1, 1, 128, 16)
    with torch.compiler.set_stance("force_eager"), pytest.raises(RuntimeError, match="eager mode"):
        flex.attend(q, q, q, flex.block_mask(Workload("documents", [128]), CPU))


def test_rounds_are_shuffled_and_give_the_median(monkeypatch):
    clock, order = SimpleNamespace(now=0.0), []

    def call(name, seconds):
        order.append(name)
        clock.now += seconds * (50 if len(order) == 100 else 1)

    monkeypatch.setattr(timing, "perf_counter", lambda: clock.now)
    found = timing.median_seconds({"a": lambda: call("a", 0.08), "b": lambda: call("b", 0.02)}, rounds=60)
    assert found == pytest.approx({"a": 0.08, "b": 0.02})
    assert "aa" in "".join(order[-300:])


def test_turns_give_the_mean_and_find_the_slowest(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    calls = {x: lambda x=x: setattr(clock, "now", clock.now + x) for x in (0.002, 0.003, 0.001)}
    monkeypatch.setattr(timing, "perf_counter", lambda: clock.now)
    assert timing.interleaved_seconds(calls, rounds=3) == pytest.approx({x: x for x in calls})
    assert timing.slowest(list(calls.values())) is calls[0.003]


@pytest.fixture
def run_file(tmp_path):
    rates = {
        "causal": {"magi": (600, 500), "flash4": (500, 250), "cudnn": (400, 625), "cudnn-flex": (480, 100)},
        "video": {"magi": (1200, 500), "cudnn-varlen": (250, 100)},
        "tree": {"magi": (700, 550)},
    }
    readings = {mask: {name: benchmark.Reading(x, (0, 0)) for name, x in row.items()} for mask, row in rates.items()}
    saved.write(tmp_path / "run.json", {"gpu": "a GPU"}, readings, [], [])
    return tmp_path / "run.json"


def test_tables_quote_each_library_s_best_and_only_what_ran(run_file):
    run = saved.read(run_file)
    assert tables.performance(run).splitlines() == [
        "| Mask | Visible | magi | FlashAttention-4 | cuDNN | magi over best |",
        "|---|---|--:|--:|--:|--:|",
        "| `causal` | Causal | 600 / 500 | 500 / 250 | 480 / 625 | 1.20 / 0.80 |",
        f"| `video` | {tables.VISIBLE['video']} | 1,200 / 500 |  | 250 / 100 | 4.80 / 5.00 |",
        f"| `tree` | {tables.VISIBLE['tree']} | 700 / 550 |  |  |  |",
        "",
        "magi has 2.40 / 2.00 times the best peer's rate in the geometric mean, and 1.20 / 0.80 at the least.",
    ]
    assert tables.readme(run).splitlines()[2:] == [
        "| Causal | 600 / 500 | 500 / 250 | 480 / 625 |",
        "| Video blocks | 1,200 / 500 |  | 250 / 100 |",
    ]
    assert list(tables.VISIBLE) == list(WORKLOADS)


def test_the_chart_draws_the_same_rates(run_file):
    figure = chart.draw(saved.read(run_file))
    assert [text.get_text() for text in figure.legends[0].texts] == ["magi", "FlashAttention-4", "cuDNN"]
    assert [bar.get_width() for bar in figure.axes[1].patches] == [500, 500, 550, 250, 0, 0, 625, 100, 0]


def test_readings_of_a_later_version_are_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"version": 2}')
    with pytest.raises(ValueError, match="has version 2"):
        saved.read(tmp_path / "run.json")


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(kernel_speed, "inputs", partial(kernel_speed.inputs, device="cpu"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "none")


def test_each_option_is_timed_beside_the_plain_call(on_cpu, monkeypatch, capsys):
    attention, keywords, counts = magi.attention, set(), []

    def spy(*args, backend, **options):
        keywords.update(options["stats"] if name == "stats" else name for name in options)
        keywords.update(["varlen"] * isinstance(args[3], magi.Varlen))
        return attention(*args, **options)

    def seconds(calls, rounds):
        counts.append([len(call()) for call in calls.values()])
        return dict.fromkeys(calls, 2.0) | {"plain": 1.0}

    monkeypatch.setattr(magi, "attention", spy)
    monkeypatch.setattr(timing, "interleaved_seconds", seconds)
    monkeypatch.setattr(
        sys, "argv", ["kernel_speed.py", "--masks", "causal", "--tokens", "8", "--options", *options.NAMES]
    )
    kernel_speed.main()
    assert keywords == set(options.NAMES)
    assert counts == [[1, 1, 1, 1, 2, 1, 1], [3, 3, 4, 3, 3, 3, 3]]
    assert capsys.readouterr().out.splitlines()[-1].split()[2:] == ["0.50/0.50"] * len(options.NAMES)


def test_picked_blocks_are_new_in_every_call_and_count_their_own_pairs(on_cpu, monkeypatch, capsys):
    attention, pairs, tables = magi.attention, set(), []

    def spy(q, k, v, mask, *, indices, block, quantize, backend):
        tables.append(indices)
        pairs.add(int(oracle.picked(mask.to_dense(), 2, indices, block).sum()))
        return attention(q, k, v, mask, indices=indices, block=block, quantize=quantize)

    def seconds(calls, rounds):
        return {name: 1e-12 for name, call in calls.items() if len(call())}

    monkeypatch.setattr(magi, "attention", spy)
    monkeypatch.setattr(timing, "median_seconds", seconds)
    monkeypatch.setattr(sys, "argv", ["sparse.py", "--tokens", "512", "--heads", "2", "1", "--share", "4"])
    sparse.main()
    (count,), rows = pairs, [line.split()[:4] for line in capsys.readouterr().out.splitlines()[-2:]]
    assert rows == [[case, *(str(factor * 128 * count) for factor in (4, 10, 4))] for case in sparse.CASES]
    assert not any(torch.equal(*pair) for pair in itertools.pairwise(tables))


@pytest.mark.parametrize("order", picked_tokens.ORDERS)
def test_picks_by_token_count_the_pairs_that_they_show(order, monkeypatch, capsys):
    torch.manual_seed(0)
    case = picked_tokens.Case(150, 150, 3, 16, (4, 2), (16, 8), causal=True)
    indices, pairs = picked_tokens.draw(case, order, "cpu")
    assert pairs == oracle.picked(magi.Mask.causal(150).to_dense(), 4, indices, (1, 16)).sum()
    assert torch.equal(indices, indices.sort().values) == (order != "shuffled")
    assert ((indices[130] == indices[131:]).float().mean() > 0.6) == (order == "shared")

    def seconds(calls, rounds):
        return {key: len(call()) * 1e-12 for key, call in calls.items()}  # Backward gives dq and dk.

    monkeypatch.setattr(timing, "median_seconds", seconds)
    monkeypatch.setattr(picked_tokens, "CASES", {"small": picked_tokens.Case(5, 9, 3, heads=(2, 1), dims=(16, 8))})
    picked_tokens.main(["--device", "cpu", "--orders", order])
    assert capsys.readouterr().out.split()[-4:] == ["small", str(2 * 30 * 24), "/", str(30 * 64)]


@pytest.mark.parametrize(("name", "peer"), [("causal", ["1/2", "2.00/2.00"]), ("docs-short", ["-", "-"])])
def test_the_mma_sync_kernels_are_set_beside_flash_attention_on_dense_masks(name, peer, monkeypatch):
    workload = Workload("documents", [40] if name == "causal" else [30, 10])
    unit = 2 * workload.mask().area * 2 * 64 / 1e12
    seconds = {"magi": [1, 1.25], "flash": [2, 2.5], "int8": [0.8]}

    def median_seconds(calls, _):
        return {key: unit * seconds[key[0]][key[1] == "backward"] for key, call in calls.items() if call()}

    monkeypatch.setattr(timing, "median_seconds", median_seconds)
    with Gpu((8, 6)):
        cells = ampere.measure(workload, benchmark.inputs(40, (2, 2), 64, torch.bfloat16, "cpu"), ["int8"], 1)
    assert cells == ["2/4", *peer, "1.25"]


@pytest.mark.parametrize("latent", [False, True])
def test_wide_heads_count_two_and_five_products(latent, monkeypatch, capsys):
    monkeypatch.setattr(timing, "median_seconds", lambda calls, _: {key: len(x()) * 1e-12 for key, x in calls.items()})
    monkeypatch.setattr(wide, "CASES", {"small": wide.Case("causal", 9, (3, 1), (16, 8), latent)})
    wide.main(["--device", "cpu", "--backends", "torch"])
    backward = 2 * 45 * 3 * 64 // (2 if latent else 3)  # Each gradient counts as a unit of time.
    assert capsys.readouterr().out.split()[-4:] == ["small", str(2 * 45 * 3 * 24), "/", str(backward)]


def test_decoding_counts_a_copy_s_reads_and_writes(on_cpu, monkeypatch, capsys):
    monkeypatch.setattr(timing, "median_seconds", lambda calls, rounds: dict.fromkeys(calls, 1e-9))
    monkeypatch.setattr(sys, "argv", ["kernel_speed.py", "--decode", "--tokens", "5", "--dims", "16", "8"])
    kernel_speed.main()
    assert f"at {5 * 8 * 24 * 2} GB/s: 0.50 of" in capsys.readouterr().out


@pytest.mark.parametrize(("more", "columns"), [([], 24), (["--latent"], 16)])
def test_paged_decoding_counts_the_cache_once_and_a_copy_twice(on_cpu, more, columns, monkeypatch, capsys):
    times = {"eager": 1e-9, "graph": 0.5e-9, "copy": 1e-9}
    monkeypatch.setattr(timing, "median_seconds", lambda calls, rounds: times)
    monkeypatch.setattr(decoding, "replayed", lambda call: call)
    arguments = ["--requests", "3", "--keys", "32", "--page-sizes", "16", "--heads", "4", "2", "--dims", "16", "8"]
    monkeypatch.setattr(sys, "argv", ["decoding.py", *arguments, *more])
    decoding.main("cpu")
    assert capsys.readouterr().out.split()[-3:] == [str(3 * 32 * 2 * columns * 2), "0.50", "1.00"]


def test_wrong_and_missing_peers_are_reported_and_the_rest_is_kept(on_cpu, monkeypatch, tmp_path, capsys):
    def sdpa(q, k, v, causal):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    attention, backends = magi.attention, set()
    monkeypatch.setattr(magi, "attention", lambda *args, backend: backends.add(backend) or attention(*args))
    monkeypatch.setattr(runners, "_cudnn", sdpa)
    monkeypatch.setattr(flex, "attend", lambda q, k, v, mask: sdpa(q, k, v, causal=False))
    monkeypatch.setattr(timing, "extra_bytes", lambda call: 2**20)
    monkeypatch.setattr(timing, "median_seconds", lambda calls, rounds: dict.fromkeys(calls, 1e-12))
    monkeypatch.setitem(runners.PEERS, "flash4", "no_such_package.cute")
    path = tmp_path / "readings.json"
    sizes = ["--masks", "causal", "full", "--tokens", "64", "--heads", "4", "2", "--dims", "24", "16"]
    sizes += ["--peers", "flash4", "cudnn", "flex"]
    monkeypatch.setattr(sys, "argv", ["kernel_speed.py", "--backend", "triton", *sizes, "--json", str(path)])

    with pytest.raises(SystemExit, match="flex failed on causal: ValueError: out differs"):
        kernel_speed.main()
    assert backends == {"triton"}
    readings = json.loads(path.read_text())["readings"]
    assert {mask: list(row) for mask, row in readings.items()} == {
        "causal": ["magi", "cudnn"],
        "full": ["magi", "cudnn", "flex"],
    }
    pairs = 2 * 64 * 64 * 4
    assert readings["full"]["flex"]["tflops"] == pytest.approx([pairs * (24 + 16), pairs * (3 * 24 + 2 * 16)])
    out, skipped = capsys.readouterr().out, "flash4 skipped: no_such_package.cute is not installed"
    assert skipped in out and json.loads(path.read_text())["skipped"] == [skipped]
    assert [line.split() for line in out.splitlines()[-4:]] == [
        ["mask", "cudnn", "flex"],
        ["causal", "1.00/1.00", "-"],
        ["full", "1.00/1.00", "1.00/1.00"],
        ["geometric", "mean", "1.00/1.00", "1.00/1.00"],
    ]


def test_projected_transfers_take_the_time_of_the_busiest_link():
    links, cluster, rows = recurrent.Links("cpu"), magi.Cluster(), torch.empty(100, 250)
    with recurrent.as_rank(1, 16, links):
        links.start(None, rows, rows, [0, 90, 9] + [0] * 12 + [1], [0, 98] + [0] * 13 + [2])
    assert links.bytes == 10_000
    assert links.seconds == pytest.approx(2000e-9 / cluster.network_gbps + cluster.launch_us * 1e-6)


def test_picking_runs_each_call_and_counts_the_visible_pairs(monkeypatch, capsys):
    monkeypatch.setattr(timing, "median_seconds", lambda calls, _: {name: 1e-9 for name in calls if calls[name]()})
    picking.main(
        ["--tokens", "40", "--picks", "4", "--indexer", "2", "8", "--attention", "2", "16", "8", "--device=cpu"]
    )
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 5 and lines[0].split()[-2:] == ["26.2", "TFLOP/s"]
