import heapq
import tracemalloc

import numpy as np
import pytest

from magi import Mask, arrays, core
from magi.kernels.hopper import pieces, shapes, sharing, work
from magi.kernels.interface import Stages
from magi.kernels.schedule import Schedule, bands, schedule, transposed
from magi.kernels.tiling import partition
from magi.kernels.triton import work as triton_work
from tests import strategies

native = pytest.mark.skipif(not core.PATH.exists(), reason="the core library is not built")


def visits(plan, slices, outer_edges, inner_edges, by_key=False):
    """How often a schedule visits each pair."""
    counts = np.zeros((outer_edges[-1], inner_edges[-1]), int)
    for outer, first, stop, pattern in plan.runs:
        tile = counts[outer_edges[outer] : outer_edges[outer + 1], inner_edges[first] : inner_edges[stop]]
        assert tile.size > 0
        if pattern < 0:
            tile += 1
            continue
        assert stop == first + 1
        row, column = np.ogrid[outer_edges[outer] : outer_edges[outer + 1], inner_edges[first] : inner_edges[stop]]
        q, k = (column, row) if by_key else (row, column)
        for q0, q1, k0, k1, lo, hi in slices[
            plan.members[plan.member_offsets[pattern] : plan.member_offsets[pattern + 1]]
        ]:
            tile += (q0 <= q) & (q < q1) & (k0 <= k) & (k < k1) & (lo <= k - q) & (k - q <= hi)
        assert tile.any(), "a tile without a visible pair is visited"
    return counts


def tiles_of(mask, tile):
    queries, (keys,) = partition(Stages([mask]), tile)
    return queries, keys, schedule(mask.slices, queries.edges, keys.edges)


@pytest.mark.parametrize("tile", [(8, 8), (4, 16), (64, 128)])
@pytest.mark.parametrize("seed", range(60))
def test_every_visible_pair_is_visited_once(seed, tile):
    rng = np.random.default_rng(seed)
    mask, dense = strategies.random_mask(rng, int(rng.integers(6 * tile[1])), square=seed % 2)
    queries, keys, plan = tiles_of(mask, tile)
    np.testing.assert_array_equal(visits(plan, mask.slices, queries.edges, keys.edges), dense)
    parts = transposed(bands(mask.slices, queries.edges, keys.edges), queries.tiles, keys.tiles)
    by_key = Schedule(*map(np.concatenate, zip(*parts, strict=True)))
    np.testing.assert_array_equal(visits(by_key, mask.slices, keys.edges, queries.edges, by_key=True), dense.T)
    assert by_key.runs.tolist() == sorted(by_key.runs.tolist())

    for axis, size, used in [(queries, tile[0], dense.any(axis=1)), (keys, tile[1], dense.any(axis=0))]:
        assert np.all((np.diff(axis.edges) > 0) & (np.diff(axis.edges) <= size))
        assert not used[axis.holes].any()
        safe = used | np.isin(np.arange(len(used)), axis.holes)
        for start, stop in zip(axis.edges, axis.edges[1:], strict=False):
            assert safe[start:stop].all() or not used[start:stop].any(), "an unused row can reach a used one"


@pytest.mark.parametrize("seed", range(80))
def test_bands_and_batches_change_no_table(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    tokens = int(rng.integers(90)) if seed else 0
    masks = [strategies.random_mask(rng, tokens, square=seed % 2)[0] for _ in range(rng.integers(1, 3))]
    slices = rng.permutation(masks[0].slices) if seed % 3 == 0 else masks[0].slices

    def tables():
        queries, keys = partition(Stages(masks), (8, 8))
        works = (triton_work.stage_work(slices, queries, keys[0], 8, 4, by_key=by_key) for by_key in (False, True))
        found = queries, *keys, schedule(slices, queries.edges, keys[0].edges), *works
        return [array.tolist() for table in found for array in table]

    whole = tables()
    monkeypatch.setattr("magi.arrays.BATCH", int(rng.choice([2, 9, 40])))
    assert tables() == whole


def test_a_band_holds_few_runs_whether_slices_or_tiles_are_many():
    for mask in Mask.from_blocks(np.indices((256, 256)).sum(axis=0) % 2 == 0, block=16), Mask.causal(1 << 18):
        edges = np.arange(0, mask.shape[0] + 1, 16)
        by_query = list(bands(mask.slices, edges, edges))
        for parts in by_query, transposed(by_query, len(edges) - 1, len(edges) - 1):
            sizes = [len(part.runs) for part in parts]
            assert max(sizes) < 1.1 * arrays.BATCH < sum(sizes) / 3


def work_of(mask, backward, tile=None):
    tile = tile or (work.BACKWARD_TILE if backward else work.FORWARD_TILE)
    return work.stage_work(Stages([mask]), tile, backward)[2][0]


@native
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("tile", [(4, 8), (8, 4), (64, 128)])
@pytest.mark.parametrize("seed", range(60))
def test_the_kernels_tables_visit_every_visible_pair_once(seed, tile, backward):
    rng = np.random.default_rng(seed)
    mask, dense = strategies.random_mask(rng, int(rng.integers(6 * tile[1])), square=seed % 2)
    stage = work_of(mask, backward, tile)
    runs = stage.runs.reshape(-1, 4)
    plan = Schedule(runs, stage.member_offsets, stage.members)
    counts = visits(plan, mask.slices, stage.outer_edges, stage.inner_edges, backward)
    np.testing.assert_array_equal(counts, dense.T if backward else dense)

    assert sorted(stage.items[:, work.TILE]) == list(range(len(stage.outer_edges) - 1))
    for start, rows, outer, _, first_run, stop_run, steps, _ in stage.items:
        assert [start, start + rows] == stage.outer_edges[outer : outer + 2].tolist()
        assert list(range(first_run, stop_run)) == np.flatnonzero(runs[:, 0] == outer).tolist()
        assert steps == (runs[first_run:stop_run, 2] - runs[first_run:stop_run, 1]).sum()


@native
@pytest.mark.parametrize("backward", [False, True])
def test_the_kernels_tables_have_the_same_runs_for_slices_in_any_order(backward):
    rng = np.random.default_rng(0)
    mask = Mask.from_blocks(rng.random((150, 150)) < 0.4, block=5)
    stage = work_of(mask, backward, (4, 8))
    shuffled = work_of(Mask._of(rng.permutation(mask.slices), mask.shape), backward, (4, 8))
    queries, keys, plan = tiles_of(mask, (4, 8))
    parts = transposed([plan], queries.tiles, keys.tiles) if backward else [plan]
    assert stage.runs.tolist() == shuffled.runs.tolist() == np.concatenate([p.runs for p in parts]).ravel().tolist()
    assert stage.member_offsets.tolist() == shuffled.member_offsets.tolist() == plan.member_offsets.tolist()


def steps_of(item, runs):
    """The inner tiles that a kernel visits for an item, each with its run's first number and pattern."""
    own = runs.reshape(-1, 4)[item[work.FIRST_RUN] : item[work.STOP_RUN]].tolist()
    steps = [(tile, number, pattern) for number, first, stop, pattern in own for tile in range(first, stop)]
    return steps[item[work.SKIP] :][: item[work.STEPS]]


@native
@pytest.mark.parametrize("seed", range(40))
def test_an_ordered_item_waits_for_the_last_earlier_one_at_each_tile(seed):
    stage = work_of(strategies.random_mask(np.random.default_rng(seed), 90, square=seed % 2)[0], True, (4, 8))
    items, runs = work.in_turns(stage, 1, 0, 132)
    last, by_tile = {}, stage.items[stage.items[:, work.TILE].argsort()]
    assert sorted(items[:, work.TILE]) == list(range(len(by_tile)))
    for plain, item in zip(by_tile[items[:, work.TILE]], items, strict=True):
        assert plain[: work.FIRST_RUN].tolist() == item[: work.FIRST_RUN].tolist()
        wanted = [(tile, last.get(tile, -1), pattern) for tile, _, pattern in steps_of(plain, stage.runs)]
        assert steps_of(item, runs) == wanted
        last |= {tile: item[work.TILE] for tile, *_ in wanted}


@native
@pytest.mark.parametrize("seed", range(40))
def test_each_list_has_every_step_once_and_waits_only_for_earlier_items(seed):
    rng = np.random.default_rng(seed)
    stage = work_of(strategies.random_mask(rng, 90, square=seed % 2)[0], True, (4, 8))
    heads, lists, sms = (int(rng.integers(1, most)) for most in (5, 4, 20))
    items, runs = work.in_turns(stage, heads, lists, sms)
    by_tile = stage.items[stage.items[:, work.TILE].argsort()]
    assert sorted(items[:, work.TILE]) == list(range(len(by_tile)))
    for steps in runs.reshape(lists, heads * items[:, work.STEPS].sum(), 4):
        last = {}
        for plain, item in zip(by_tile[items[:, work.TILE]], items, strict=True):
            same = [work.START, work.ROWS, work.STEPS]
            assert plain[same].tolist() == item[same].tolist()
            wanted = [
                [last.get((tile, head), -1), tile, head, pattern]
                for tile, _, pattern in steps_of(plain, stage.runs)
                for head in range(heads)
            ]
            assert sorted(steps[item[work.FIRST_RUN] : item[work.STOP_RUN]].tolist()) == sorted(wanted)
            last |= {(tile, head): item[work.TILE] for _, tile, head, _ in wanted}


@native
def test_listed_jobs_seldom_wait_and_mostly_follow_each_other_closely():
    stage = work_of(Mask.from_blocks(np.random.default_rng(0).random((256, 256)) < 0.1, block=128), backward=True)
    items, runs = work.in_turns(stage, 4, 3, 132)
    free_at, waited, gaps = [0.0] * 132, 0.0, []
    for steps in runs.reshape(3, -1, 4).tolist():
        last = {}
        for first, stop in items[:, [work.FIRST_RUN, work.STOP_RUN]]:
            now = heapq.heappop(free_at) + sharing.JOB_COST
            for _, tile, head, _ in steps[first:stop]:
                gaps.append(now - last.get((tile, head), -np.inf))
                wait = max(0, sharing.TURN_COST - gaps[-1])
                last[tile, head], now, waited = now + wait, now + wait + 1, waited + wait
            heapq.heappush(free_at, now)
    assert waited < 0.1 * len(gaps) and np.mean(np.array(gaps) < 6) > 0.7


@native
def test_only_scattered_masks_that_gain_by_them_get_lists():
    def lists(mask):
        return sharing.share_ordered(work_of(mask, backward=True), 32, 8, 132, wide=False).lists

    table = np.random.default_rng(0).random((256, 256)) < 0.1
    assert lists(Mask.from_blocks(table, block=128)) > 0
    assert lists(Mask.from_blocks(table, block=2048)) == 0
    table[0] = table[:, 0] = True
    assert lists(Mask.from_blocks(table, block=128)) == 0
    assert lists(Mask.documents([9000, 20000], window=1000)) == lists(Mask.tree([900] * 5, [-1, 0, 0, 1, 1])) == 0


@native
@pytest.mark.parametrize("seed", range(40))
def test_pieces_share_out_their_item_s_steps_in_order(seed):
    mask = Mask.concat([strategies.random_mask(np.random.default_rng(seed), 30, square=False)[0], Mask.causal(5, 400)])
    stage = work_of(mask, False, (8, 4))
    items, joints = pieces.cut_forward(stage, 1 + seed % 3, 132)
    assert joints[0, 2] == 0 and joints[1:, 2].tolist() == joints[:-1, 3].tolist()
    places = {start: list(range(first, stop)) for start, _, first, stop in joints.tolist()}
    for whole in stage.items:
        own = sorted(items[items[:, work.START] == whole[work.START]].tolist(), key=lambda item: item[work.TILE])
        assert [step for item in own for step in steps_of(item, stage.runs)] == steps_of(whole, stage.runs)
        if whole[work.START] in places:
            assert [item[work.TILE : work.FLAGS + 1] for item in own] == [[at, 0] for at in places[whole[work.START]]]
        else:
            assert [item[work.FLAGS] for item in own] == [work.FINAL]


@native
def test_only_few_queries_are_cut_and_many_slices_are_not_packed():
    def shared(mask):
        pack = sharing.pack_size(Stages([mask]), shapes.SHAPES[1], 4, quantized=False)
        cut = pieces.cut_forward(work_of(mask, False, (128 // pack, 128)), 32 // pack, 132)
        return pack, cut and len(cut[0]) * 32 // pack

    assert shared(Mask.causal(8192)) == (2, None)
    assert shared(Mask.block_causal([8192], block=4)) == (1, None)
    assert shared(Mask.full(1, 1 << 17)) == (4, 2 * 132)


@native
@pytest.mark.parametrize("seed", range(40))
def test_backward_pieces_share_out_their_item_s_steps_and_sum_its_keys(seed):
    rng = np.random.default_rng(seed)
    before, after = (strategies.random_mask(rng, 40, square=False)[0] for _ in range(2))
    stage = work_of(Mask.concat([before, Mask.full(900, 17), after]), True, (4, 8))
    items, runs, summed = pieces.cut_backward(stage, 1 + seed % 4, 1 + seed % 3, 1, 132)
    assert (np.diff(items[:, work.STEPS]) <= 0).all()
    for whole in stage.items:
        own = items[items[:, work.TILE] == whole[work.TILE]]
        assert (own[:, : work.FIRST_RUN] == whole[: work.FIRST_RUN]).all() and len(own)
        for item in own:  # The kernel walks the runs, and counts on the steps.
            assert np.diff(runs[item[work.FIRST_RUN] : item[work.STOP_RUN], 1:3]).sum() == item[work.STEPS]
        assert sorted(step for item in own for step in steps_of(item, runs)) == steps_of(whole, stage.runs)
        inside = [key in summed for key in range(whole[work.START], whole[work.START] + whole[work.ROWS])]
        assert all(inside) or (len(own) == 1 and not any(inside))


@native
def test_backward_is_cut_only_where_long_items_would_leave_the_chip_idle():
    def summed(mask, group, k_heads):
        stage = work_of(mask, backward=True)
        splits = sharing.share_backward(stage, group * k_heads, k_heads, 132, wide=False).splits
        cut = pieces.cut_backward(stage, group, k_heads, splits, 132)
        return cut and cut.summed

    assert summed(Mask.causal(32768), 4, 8) is None
    assert summed(Mask.full(32768, 77), 1, 24) == range(77)
    assert summed(
        Mask.documents([32768], window=1024) | Mask.from_ranges([(4, 32768)], [(0, 4)], shape=(32768, 32768)), 4, 8
    ) == range(128)


@native
def test_documents_stay_together_and_the_longest_go_first():
    items = work_of(Mask.documents([256, 512, 128]).pad(100), backward=False).items
    assert items[:, work.TILE].tolist() == [5, 4, 3, 2, 1, 0, 6, 7]


@pytest.mark.parametrize(
    ("mask", "steps", "partial"),
    [
        (Mask.full(1000), 8 * 8, 0),
        (Mask.causal(1024), 36, 8),
        (Mask.documents([100, 256, 300]), 1 + 3 + 6, 1 + 2 + 3),
        (Mask.documents([16] * 64), 8, 8),
        (Mask.block_causal([1024], block=4), 36, 8),
        (Mask.causal(200).pad(1000), 3, 2),
    ],
)
def test_tiles_follow_documents(mask, steps, partial):
    _, _, plan = tiles_of(mask, (128, 128))
    assert ((plan.runs[:, 2] - plan.runs[:, 1]).sum(), len(plan.member_offsets) - 1) == (steps, partial)


@native
@pytest.mark.parametrize("backward", [False, True])
def test_a_staircase_has_causal_s_steps_on_hopper(backward):
    staircase, causal = (
        work_of(mask, backward) for mask in (Mask.block_causal([1 << 16], block=4), Mask.causal(1 << 16))
    )
    assert np.array_equal(staircase.items, causal.items) and np.array_equal(staircase.runs, causal.runs)


@pytest.mark.parametrize("by_key", [False, True])
def test_a_staircase_has_causal_s_steps_in_triton_and_takes_memory_by_its_slices(by_key):
    def steps(mask):
        queries, (keys,) = partition(Stages([mask]), (128, 128))
        return triton_work.load_of(triton_work.stage_work(mask.slices, queries, keys, 128, 64, by_key=by_key)).total

    staircase = Mask.block_causal([1 << 16], block=4)
    tracemalloc.start()
    try:
        assert steps(staircase) == steps(Mask.causal(1 << 16))
        assert tracemalloc.get_traced_memory()[1] < 20 * staircase.slices.nbytes
    finally:
        tracemalloc.stop()


@native
@pytest.mark.parametrize("backward", [False, True])
def test_a_long_dense_mask_stays_a_few_runs_a_tile(backward):
    stage = work_of(Mask.causal(1 << 22), backward)
    assert len(stage.runs) // 4 <= 3 * len(stage.items)


@native
@pytest.mark.parametrize("seed", range(20))
def test_stages_resume_in_order_and_finish_each_tile_once(seed):
    rng = np.random.default_rng(seed)
    stages = Stages([strategies.random_mask(rng, 700, square=False)[0] for _ in range(3)])
    queries, _, stage_work = work.stage_work(stages, work.FORWARD_TILE, backward=False)
    for tile in range(queries.tiles):
        flags = [item[work.FLAGS] for stage in stage_work for item in stage.items if item[work.TILE] == tile]
        assert [bool(flag & work.RESUME) for flag in flags] == [False] + [True] * (len(flags) - 1)
        assert [bool(flag & work.FINAL) for flag in flags] == [False] * (len(flags) - 1) + [True]


@native
@pytest.mark.parametrize("seed", range(20))
def test_a_key_heads_queries_divide_evenly_among_its_jobs(seed):
    stage = work_of(strategies.random_mask(np.random.default_rng(seed), 900, square=False)[0], backward=True)
    for heads, k_heads in [(1, 1), (6, 2), (7, 1), (64, 8)]:
        shared = [sharing.share_backward, sharing.share_ordered][seed // 10](stage, heads, k_heads, 132, wide=seed % 2)
        assert heads // k_heads % shared.splits == 0
        assert 1 <= shared.section <= k_heads * shared.splits


@native
def test_heads_are_split_only_to_fill_the_chip():
    def splits(lengths, heads):
        stage = work_of(Mask.documents(lengths), backward=True)
        return sharing.share_backward(stage, *heads, 132, wide=False).splits

    assert splits([1000] * 32, (32, 8)) == 1
    assert splits([1000], (32, 1)) >= 16


@pytest.mark.parametrize("widths", [[], [1], [128] * 9, [1] * 40 + [5000, 3, 1, 900], [700, 0, 0, 2]])
def test_rows_are_located_among_even_and_crowded_edges(widths):
    edges = np.cumsum([0, *widths])
    rows = np.arange(edges[-1] + 300)
    assert np.array_equal(arrays.locator(edges)(rows), (edges <= rows[:, None]).sum(axis=1) - 1)
