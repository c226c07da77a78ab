"""The cost model against the kernels' schedules, which the planner's benchmark counts, and its timeline by hand."""

import numpy as np
import pytest

import planner as benchmark
from magi import Cluster, Mask
from magi.planner.layout import lay_out
from magi.planner.settings import checked_settings
from magi.planner.steps import Outline
from magi.planner.timeline import ChunkDurations, Durations, ExchangeDurations, ending_first, play
from tests.planner.test_placement import CASES, make_mask


def laid_out(name, **options):
    world_size = CASES[name]["world_size"]
    settings = checked_settings(world_size, heads=(64, 8), head_dim=128, node_size=8, **options)
    return lay_out(make_mask(CASES[name]), world_size, settings)


def test_iterations_are_tiles_and_starts():
    # Three tiles of keys, the last of one key, and three or five tiles of queries.
    masks, (forward, backward) = [Mask.causal(257)], benchmark.START_ITERATIONS
    assert benchmark.tile_iterations(masks, backward=False) == [1 + 2 + 3 + 3 * forward]
    assert benchmark.tile_iterations(masks, backward=True) == [5 + 3 + 1 + 3 * backward]


def test_a_stage_s_tiles_start_afresh_at_a_stretch_of_whole_ones():
    # Seven keys for the first tile of queries, and then two tiles of keys for the second.
    arrival = Mask.from_ranges([(0, 128), (128, 256)], [(263 - 7, 263), (0, 256)], shape=(256, 263))
    shifted = Mask.from_ranges([(0, 128), (128, 256), (0, 128)], [(0, 7), (7, 263), (263, 264)], shape=(256, 264))
    starts = 2 * benchmark.START_ITERATIONS[0]
    assert benchmark.tile_iterations([Mask.causal(256), arrival, shifted], backward=False)[1:] == [
        3 + starts,
        4 + starts,
    ]


@pytest.mark.parametrize("name", [name for name in CASES if name != "causal/64"])
def test_the_model_is_near_the_time_of_the_iterations_counted(name):
    layout = laid_out(name)
    assert layout.seconds == pytest.approx(benchmark.counted(layout)[1], rel=0.06)


def test_stages_of_corpus_documents_fill_their_tiles(monkeypatch):
    monkeypatch.setattr(benchmark, "START_ITERATIONS", (0, 0))
    layout = laid_out("docs-corpus/64", head_parallel=1, stages=2)
    whole = benchmark.counted(lay_out(layout.mask, 1, layout.settings))[0]
    assert (benchmark.counted(layout)[0] * 64 / whole).max() <= 1.09


@pytest.mark.parametrize("name", CASES)
def test_the_splits_that_are_skipped_are_no_better(name):
    assert laid_out(name).seconds <= 1.02 * min(laid_out(name, head_parallel=n).seconds for n in (1, 2, 4, 8))


# Forward plus backward of the slowest simulated rank on an H200, in ms, and the head split that it ran.
SIMULATED = {
    "causal/8": (46.72, 8),
    "docs-corpus/8": (8.32, 1),
    "docs-long/8": (17.97, 1),
    "window/8": (2.21, 1),
    "video/8": (18.43, 1),
    "causal/64": (379.49, 8),
    "docs-corpus/64": (8.40, 1),
    "docs-long/64": (79.44, 4),
    "window/64": (2.32, 1),
    "video/64": (79.79, 4),
}


@pytest.mark.parametrize("name", CASES)
def test_the_model_is_near_the_time_that_was_measured(name):
    milliseconds, split = SIMULATED[name]
    prediction = laid_out(name, head_parallel=split).prediction(timeline=False)
    assert milliseconds * 1e-3 == pytest.approx(prediction.forward_seconds + prediction.backward_seconds, rel=0.05)


def test_one_queue_packs_ahead_only_where_gathering_would_be_exposed():
    def packs(name, one_queue):
        return laid_out(name, head_parallel=1, cluster=Cluster(one_queue=one_queue)).outline.packs

    assert packs("docs-corpus/64", True)
    assert not packs("docs-corpus/64", False)
    assert not packs("causal/8", True)


def test_one_queue_splits_off_an_early_part_only_for_a_longer_fetch():
    def early(name, one_queue):
        return laid_out(name, cluster=Cluster(one_queue=one_queue)).outline.early

    assert early("window/64", False) and not early("window/64", True)
    assert early("docs-corpus/8", True)


def by_hand(own, others):
    """Kernels by rank, for stage 0 and for each later stage. A fetch takes 2 seconds, and a return 4."""
    kernels, stages = np.array([own, *others], float), len(others)
    fetches, returns = ([2] * stages,) * 2, ([], [4] * stages)
    return Durations(Outline(stages), kernels, kernels, 0 * kernels[0], fetches, returns, 0 * kernels[1:])


def test_a_transfer_waits_for_all_ranks_and_work_hides_it():
    def seconds(own, others):
        return play(by_hand(own, others))

    # Backward waits for its keys, and the second rank's local work is too short to hide the return.
    assert seconds([5, 1], [[5, 9]]) == (2 + 9, 2 + 9 + 4)
    # Two fetches start at once. The third needs the first one's buffer, and so waits for the first rank.
    assert seconds([5, 1], [[1, 1], [1, 8]])[0] == 2 + 2 + 8
    assert seconds([5, 1], [[1, 1], [1, 1], [1, 8]])[0] == 5 + 1 + 2 + 8


def test_only_the_first_and_the_last_chunk_s_exchange_is_exposed():
    def chunk(share):
        return ChunkDurations(share, ExchangeDurations(4 * share, 0), ExchangeDurations(2 * share, 0), (0, 0))

    def seconds(*shares):
        return play(by_hand([40], [])._replace(outline=Outline(0, len(shares)), chunks=list(map(chunk, shares))))

    assert seconds(1) == (4 + 40 + 2,) * 2
    assert seconds(1 / 4, 1 / 2, 1 / 4) == (1 + 40 + 0.5,) * 2


def test_kernels_overlap_only_across_streams():
    def backward(others, early):
        durations = by_hand([10], others)._replace(early=np.array([early]), overlap=0.5)
        return play(durations._replace(outline=Outline(len(others), early=True)))[1]

    assert backward([[7]], early=3) == 3 + 7 + 10 - 2 * 0.5
    # The early part is over before the keys arrive, so only stage 0 starts under another kernel.
    assert backward([[7]], early=1) == 2 + 7 + 10 - 0.5
    assert backward([[7], [7]], early=3) == 3 + 7 + 7 + 10


def test_a_prediction_counts_the_second_stream_and_the_choice_of_stages_does_not():
    def saved(stages):
        layout = laid_out("docs-long/8", head_parallel=1, stages=stages)
        prediction = layout.prediction()
        return layout.seconds - prediction.forward_seconds - prediction.backward_seconds

    assert saved(1) > 1e-5
    assert saved(2) == pytest.approx(0, abs=1e-12)


def test_the_kernels_that_end_before_a_transfer_differ_by_rank():
    play(by_hand([5, 1], [[5, 9]]), timeline := [])
    found = [set(map(str, ending_first(timeline, rank))) for rank in (0, 1)]
    assert found == [{"backward 0"}, {"forward 0", "backward 0"}]
