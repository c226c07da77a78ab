import tracemalloc

import matplotlib
import numpy as np
import pytest

import magi
import plan_limits
from magi.bench import baselines
from magi.bench.workload import Workload
from magi.cli import limits, predictions, zigzag
from magi.planner.layout import lay_out
from magi.planner.settings import checked_settings
from magi.planner.traffic import traffic
from tests.cli.command import answer, run

# 4,096 tokens a rank. A row of keys and values has 4 KiB, and one of queries 8 KiB.
CAUSAL = "plan --lengths 65536 --world-size 16"


def test_the_baselines_move_what_their_definitions_say():
    methods = answer(CAUSAL)["methods"]
    shard = 4096 * 4096 / 2**20
    ring, gather, ulysses = methods["ring"], methods["all-gather"], methods["Ulysses"]
    assert (ring["stages"], gather["stages"], ulysses["stages"], ulysses["head_parallel"]) == (15, 1, 0, 16)
    assert ring["received_mib"] == ring["network_mib"] == gather["received_mib"] == pytest.approx(15 * shard)
    assert gather["network_mib"] == pytest.approx(shard)  # The other node's 8 shards, over 8 links.
    assert (ring["buffers_mib"], gather["buffers_mib"]) == pytest.approx((2 * 3 * shard, 15 * 3 * shard))
    # From each other rank: two query heads, a key head and a value head, and then two heads of the output.
    assert ulysses["received_mib"] == pytest.approx(15 * 4096 * 6 * 256 / 2**20)
    assert ulysses["network_mib"] == pytest.approx(ulysses["received_mib"] * 8 / 15)
    assert ring["forward_ms"] > 15 * shard * 2**20 / 27.5e6
    assert all(method["imbalance"] == pytest.approx(1, abs=0.02) for method in methods.values())


def test_a_ring_moves_all_keys_even_under_a_window():
    methods = answer(CAUSAL, "--window", 128, "--node-size", 16)["methods"]
    assert (methods["ring"]["received_mib"], methods["ring"]["network_mib"]) == (240, 0)
    assert methods["magi"]["received_mib"] == pytest.approx(127 * 4096 / 2**20)


def test_keys_that_nobody_sees_cost_the_baselines_no_kernel_time():
    def forward_ms(ranks):  # Of a kernel so slow that nothing else counts.
        found = answer(f"plan --lengths {4096 * ranks} --world-size {ranks} --window 1 --forward-tflops 0.01")
        return found["methods"]["all-gather"]["forward_ms"]

    assert forward_ms(32) == pytest.approx(forward_ms(2), rel=0.1)


@pytest.mark.parametrize("world_size", [1, 2, 7, 24])
@pytest.mark.parametrize(
    "kind",
    [{}, {"causal": False}, {"window": 1}, {"window": 30}, {"window": 9, "causal": False}, {"block": 1}, {"block": 16}],
    ids=str,
)
@pytest.mark.parametrize("lengths", [[0, 1, 2, 5, 5, 47, 48, 333], [2**30 - 1]], ids=["short", "longest"])
def test_the_zigzags_closed_form_is_its_placements_traffic(lengths, kind, world_size):
    if "block" in kind and len(lengths) == 1:
        kind = {"block": kind["block"] * 3**13}
    workload = Workload("block_causal" if "block" in kind else "documents", lengths, **kind)
    placement = baselines.zigzag(lengths, world_size)
    _, totals = traffic(workload.mask(), placement, placement, world_size)
    expected = placement.counts, totals.local_pairs + totals.remote_pairs, totals.local_pairs, totals.received
    np.testing.assert_allclose(zigzag.loads(workload, world_size, np.arange(world_size)), expected, rtol=1e-14)


@pytest.mark.parametrize("node_size", [1, 3, 7])
def test_an_all_gathers_traffic_is_that_of_a_full_mask(node_size):
    placement = baselines.zigzag([100, 9], 7)
    _, totals = traffic(magi.Mask.full(109), placement, placement, node_size)
    np.testing.assert_allclose(predictions.all_gather_traffic(placement.counts, node_size)[2:], totals[2:])


def test_a_sample_of_the_ranks_stands_for_all(monkeypatch):
    line = "plan --lengths 200000,300,27468,9000,150000,137520 --world-size 200"
    sampled = answer(line)["methods"]
    monkeypatch.setattr(predictions, "SAMPLED_RANKS", 200)
    for name, figures in answer(line)["methods"].items():
        assert sampled[name] == pytest.approx(figures, rel=0.005)


def test_the_most_ranks_can_be_compared():
    ring = answer("plan --lengths 16777216 --world-size 16384")["methods"]["ring"]
    assert (ring["stages"], ring["received_mib"]) == (16383, pytest.approx(16383 * 4))


def test_documents_are_not_limited_by_the_ranks():
    found = answer("plan - --world-size 1024", stdin="100\n" * 10_240)
    assert found["mask"]["documents"] == 10_240
    assert found["methods"]["all-gather"]["received_mib"] == pytest.approx(1_024_000 * 4096 / 2**20)


def peak_bytes(line, **options):
    tracemalloc.start()
    try:
        run(line, **options)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_ten_times_the_documents_and_ranks_take_under_ten_times_the_memory():
    lengths = [f"{length}\n" for length in np.random.default_rng(0).integers(100, 4000, 5000)]
    run(CAUSAL)  # So that no import counts.
    small, large = (peak_bytes(f"plan - --world-size {64 * n}", stdin="".join(lengths[: 500 * n])) for n in (1, 10))
    assert large < 10 * small


def test_what_is_refused_is_refused_before_a_mask_is_made(monkeypatch):
    monkeypatch.delattr(Workload, "mask")
    assert "at most 30 s and 1.2 GB" in run("plan --lengths 60000000 --block 1 --world-size 2", status=2).stderr


def test_the_limits_benchmark_draws_what_the_command_just_accepts():
    drawn = {name: choices[0] for name, choices in plan_limits.CHOICES.items()} | {"mask": "--block 16"}
    case = plan_limits.largest(lambda tokens: plan_limits.case_of(drawn | {"tokens": tokens}), 2**29)
    assert 0.9 * limits.MOST_BYTES < case.bytes <= limits.MOST_BYTES
    run("plan --lengths", case.lengths[0] * 11 // 10, *case.arguments, status=2)


def test_options_reach_the_planner():
    found = answer(
        "plan --lengths 9000,50,7000 --world-size 4 --heads 4 2 --head-dim 64 --node-size 2 --block 500 --report",
        *["--placement", "contiguous", "--head-parallel", 2, "--stages", 3, "--node-gbps", 9, "--network-gbps", 2],
        *["--forward-tflops", 100, "--backward-tflops", 50],
    )
    cluster = magi.Cluster(node_gbps=9, network_gbps=2, forward_tflops=100, backward_tflops=50)
    settings = checked_settings(
        4, heads=(4, 2), head_dim=64, placement="contiguous", head_parallel=2, stages=3, node_size=2, cluster=cluster
    )
    layout = lay_out(magi.Mask.block_causal([9000, 50, 7000], block=500), 4, settings)
    ours = found["methods"]["magi"]
    assert ours["forward_ms"] + ours["backward_ms"] == pytest.approx(layout.seconds * 1e3)
    assert found["mask"]["pairs"] == layout.mask.area
    assert "placement='contiguous', node_size=2, head_parallel=2, stages=3" in found["report"]


def test_one_rank_is_as_efficient_as_one_gpu():
    for method in answer("plan --lengths 100000 --world-size 1")["methods"].values():
        assert (method["received_mib"], method["efficiency"]) == (0, pytest.approx(1, abs=0.01))


@pytest.mark.parametrize("lengths", ["1", "1,0,1,1", "3,1000"])
def test_ranks_may_outnumber_tokens_and_heads(lengths):
    methods = answer("plan --world-size 12 --heads 5 1 --lengths", lengths)["methods"]
    assert methods["Ulysses"]["head_parallel"] == 4


def test_lengths_come_from_a_file_or_a_pipe(tmp_path):
    (path := tmp_path / "lengths.csv").write_text("a;b\r\n1;4\r\n2;6\r\n3;9\r\n", encoding="utf-16")
    assert answer("plan --world-size 2 --no-causal --column b", path)["mask"]["pairs"] == 16 + 36 + 81
    for tokens, pairs in ((10, 16 + 36), (11, 16 + 36 + 1), (3, 9)):
        assert answer("plan - --world-size 2 --no-causal --tokens", tokens, stdin="4\n6\n9")["mask"]["pairs"] == pairs


def test_a_bare_total_gets_a_warning():
    for last, warned in (12, True), (13, False):
        assert (
            "line 3 is the sum of the others; if it is a total"
            in run("plan - --world-size 1", stdin=f"5\n7\n{last}").stderr
        ) == warned


@pytest.mark.parametrize("verb", ["plan --world-size 2", "bench --heads 1 1 --peers none --rounds 1"])
def test_the_column_that_was_read_is_shown(verb):
    assert "Lengths: from the column 'Seq_Len'" in run(verb, "-", stdin="id,Seq_Len\n1,5").stdout
    assert answer(verb, "-", stdin='{"n_tokens": [5]}')["mask"]["column"] == "n_tokens"


def test_the_table_has_the_figures_and_the_plot_is_saved(tmp_path):
    matplotlib.use("agg")
    lines = [line.split() for line in run(CAUSAL, "--plot", tmp_path / "plan.png").stdout.splitlines()]
    methods = answer(CAUSAL)["methods"]
    assert list(methods) in lines
    assert ["predicted", "forward,", "ms", *(f"{x['forward_ms']:.2f}" for x in methods.values())] in lines
    assert matplotlib.image.imread(tmp_path / "plan.png").std() > 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "either a FILE or --lengths"),
        ("some.csv --lengths 5", "either a FILE or --lengths"),
        ("missing.csv", "No such file or directory: 'missing.csv'"),
        ("--lengths 5,x", "in --lengths: entry 2 is 'x'"),
        ("--lengths 5,\x1b/bold", r"entry 2 is '\x1b/bold'"),
        ("--lengths 1000000000,1000000000", "is 2000000000, but must be below 2**30; take a batch with --tokens"),
        ("--lengths 5 --column n", "--column is 'n'"),
        ("--lengths 5 --tokens 6", "--tokens is 6"),
        ("--lengths 5 --block 2 --window 3", "--block is 2"),
        ("--lengths 5,5,5 --world-size 2000000", "the number of ranks is 2000000"),
        ("--lengths 1000000000 --world-size 16384", "name fewer with --stages"),
        ("--lengths 1000000 --heads 4096 4096 --head-dim 1000000", "name fewer with --stages"),
        ("--lengths 1000000000 --block 1", "use a larger --block"),
        ("--lengths 1000000 --world-size 16384 --node-size 16384", "lower --node-size"),
        ("--lengths 1000000 --world-size 4096 --stages 1024 --report", "lines of --report"),
        ("--lengths 1000000000 --plot plan.svg", "bars of --plot"),
        ("--lengths 5 --network-gbps 1e-320", "--network-gbps is 1e-320, but must be from"),
        ("--lengths 5 --heads 5 2", "heads is (5, 2)"),
        ("--lengths 5 --head-parallel 3", "head_parallel is 3"),
        ("--lengths 5 --node-gbps nan", "node_gbps is nan"),
        ("--lengths 5 --plot plan.txt", "--plot is 'plan.txt'"),
        ("--lengths 5 --plot missing/plan.png", "--plot is 'missing/plan.png'"),
    ],
)
def test_bad_options_are_named(options, message):
    result = run(f"plan --world-size 2 --json {options}", status=2)
    assert message in result.stderr
    assert not result.stdout
