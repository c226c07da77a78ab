import heapq
import itertools
import tracemalloc

import numpy as np
import pytest
import torch

from magi import Mask, arrays, core
from magi.kernels.hopper import heuristics, launches, splits, tuning
from magi.kernels.schedule import host_builder, tables
from magi.kernels.schedule.runs import bands, transposed
from magi.kernels.schedule.stages import HostStages
from magi.kernels.schedule.tables import HostTables, Tiling
from tests import strategies
from tests.kernels.schedules import descriptors_of, runs_of, steps_of, visits

native = pytest.mark.skipif(not core.PATH.exists(), reason="the core library is not built")


FORWARD, BACKWARD = Tiling(128, 128), Tiling(64, 128, by_key=True)


def on_host(mask, tiling, native=False):
    return HostStages([mask]).host_schedules(tiling, native=native)[0]


def tables_of(mask, tiling):
    return HostTables(*on_host(mask, tiling)[:2])


@pytest.mark.parametrize("tile", [(8, 8), (4, 16), (64, 128), (128, 32)])
@pytest.mark.parametrize("seed", range(60))
def test_every_visible_pair_is_visited_once(seed, tile, device):
    rng = np.random.default_rng(seed)
    mask, dense = strategies.random_mask(rng, int(rng.integers(6 * max(tile))), square=seed % 2)
    for by_key in False, True:
        (schedule,) = HostStages([mask]).schedules(Tiling(*tile, by_key, share=seed % 3 > 0), torch.device(device, 0))
        counts, touched = visits(schedule)
        np.testing.assert_array_equal(counts, dense)
        runs, descriptors = runs_of(schedule), descriptors_of(schedule)
        assert runs.tolist() == sorted(runs.tolist())
        assert sorted(descriptors[:, tables.TILE]) == list(
            range(len((schedule.k_edges if by_key else schedule.q_edges)[1:]))
        )

    edges = [x.tolist() for x in (schedule.q_edges, schedule.k_edges)]
    if dense.size:
        by_tile = [
            np.add.reduceat(np.add.reduceat(x.astype(int), edges[0][:-1]), edges[1][:-1], axis=1)
            for x in (touched, dense)
        ]
        np.testing.assert_array_equal(*(x > 0 for x in by_tile), "a tile without a visible pair is visited")
    for side, padding in enumerate((schedule.padding_queries, schedule.padding_keys)):
        used, padding = dense.any(axis=1 - side), [] if padding is None else padding.tolist()
        assert all(0 < size <= tile[side] for size in np.diff(edges[side])) and not used[padding].any()
        safe = used | np.isin(np.arange(len(used)), padding)
        for start, stop in itertools.pairwise(edges[side]):
            assert safe[start:stop].all() or not used[start:stop].any(), "an unused row can reach a used one"


def contents(schedule, slices, by_key):
    return [x.tolist() for x in (*schedule[:2], host_builder.expand_bitmasks(schedule, slices, by_key))], schedule.hints


@pytest.mark.parametrize("seed", range(80))
def test_bands_and_batches_change_no_table(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    tokens = int(rng.integers(90)) if seed else 0
    masks = [strategies.random_mask(rng, tokens, square=seed % 2)[0] for _ in range(rng.integers(1, 3))]
    masks[0] = Mask._of(rng.permutation(masks[0].slices), masks[0].shape) if seed % 3 == 0 else masks[0]

    def everything():
        found = [(HostStages(masks).host_schedules(Tiling(8, 4, by_key), native=False), by_key) for by_key in (0, 1)]
        return [contents(x, mask.slices, by_key) for own, by_key in found for x, mask in zip(own, masks, strict=True)]

    whole = everything()
    monkeypatch.setattr("magi.arrays.BATCH", int(rng.choice([2, 9, 40])))
    assert everything() == whole


def test_a_band_holds_few_runs_whether_slices_or_tiles_are_many():
    for mask in Mask.from_blocks(np.indices((256, 256)).sum(axis=0) % 2 == 0, block=16), Mask.causal(1 << 18):
        edges = np.arange(0, mask.shape[0] + 1, 16)
        by_query = list(bands(mask.slices, edges, edges))
        for parts in by_query, transposed(by_query, len(edges) - 1, len(edges) - 1):
            sizes = [len(part.runs) for part in parts]
            assert max(sizes) < 1.1 * arrays.BATCH < sum(sizes) / 3


@native
@pytest.mark.parametrize("by_key", [False, True])
@pytest.mark.parametrize("tile", [(4, 8), (8, 4), (64, 128)])
@pytest.mark.parametrize("seed", range(60))
def test_the_core_library_finds_the_same_runs_for_slices_in_any_order(seed, tile, by_key):
    rng = np.random.default_rng(seed)
    mask = strategies.random_mask(rng, int(rng.integers(6 * tile[1])), square=seed % 2)[0]
    mask = mask if seed else Mask.from_blocks(rng.random((150, 150)) < 0.4, block=5)
    shuffled, tiling = Mask._of(rng.permutation(mask.slices), mask.shape), Tiling(*tile, by_key)
    wanted = contents(on_host(mask, tiling), mask.slices, by_key)
    assert [contents(on_host(x, tiling, native=True), x.slices, by_key) for x in (mask, shuffled)] == [wanted] * 2


def small_backward(rng, seed):
    found = on_host(strategies.random_mask(rng, 90, square=seed % 2)[0], Tiling(4, 8, by_key=True))
    return HostTables(*found[:2]), found.queries.tiles, found.descriptors[found.descriptors[:, tables.TILE].argsort()]


@native
@pytest.mark.parametrize("seed", range(40))
def test_an_ordered_descriptor_waits_for_the_last_earlier_one_at_each_tile(seed):
    host, q_tiles, by_tile = small_backward(np.random.default_rng(seed), seed)
    (descriptors, runs), last = launches.order_dq(host, q_tiles, 1, 0, 132), {}
    assert sorted(descriptors[:, tables.TILE]) == list(range(len(by_tile)))
    for plain, own in zip(by_tile[descriptors[:, tables.TILE]], descriptors, strict=True):
        assert plain[: tables.FIRST_RUN].tolist() == own[: tables.FIRST_RUN].tolist()
        wanted = [(tile, last.get(tile, -1), bitmask) for tile, _, bitmask in steps_of(plain, host.runs)]
        assert steps_of(own, runs) == wanted
        last |= {tile: own[tables.TILE] for tile, *_ in wanted}


@native
@pytest.mark.parametrize("seed", range(40))
def test_each_list_has_every_step_once_and_waits_only_for_earlier_descriptors(seed):
    rng = np.random.default_rng(seed)
    host, q_tiles, by_tile = small_backward(rng, seed)
    heads, lists, sms = (int(rng.integers(1, most)) for most in (5, 4, 20))
    descriptors, runs = launches.order_dq(host, q_tiles, heads, lists, sms)
    assert sorted(descriptors[:, tables.TILE]) == list(range(len(by_tile)))
    for steps in runs.reshape(lists, heads * descriptors[:, tables.STEPS].sum(), 4):
        last = {}
        for plain, own in zip(by_tile[descriptors[:, tables.TILE]], descriptors, strict=True):
            same = [tables.START, tables.ROWS, tables.STEPS]
            assert plain[same].tolist() == own[same].tolist()
            wanted = [
                [last.get((tile, head), -1), tile, head, bitmask]
                for tile, _, bitmask in steps_of(plain, host.runs)
                for head in range(heads)
            ]
            assert sorted(steps[own[tables.FIRST_RUN] : own[tables.STOP_RUN]].tolist()) == sorted(wanted)
            last |= {(tile, head): own[tables.TILE] for _, tile, head, _ in wanted}


@native
def test_listed_work_tiles_seldom_wait_and_mostly_follow_each_other_closely():
    host = tables_of(Mask.from_blocks(np.random.default_rng(0).random((256, 256)) < 0.1, block=128), BACKWARD)
    descriptors, runs = launches.order_dq(host, 512, 4, 3, 132)
    free_at, waited, gaps = [0.0] * 132, 0.0, []
    for steps in runs.reshape(3, -1, 4).tolist():
        last = {}
        for first, stop in descriptors[:, [tables.FIRST_RUN, tables.STOP_RUN]]:
            now = heapq.heappop(free_at) + tuning.WORK_TILE_COST
            for _, tile, head, _ in steps[first:stop]:
                gaps.append(now - last.get((tile, head), -np.inf))
                wait = max(0, tuning.SEMAPHORE_COST - gaps[-1])
                last[tile, head], now, waited = now + wait, now + wait + 1, waited + wait
            heapq.heappush(free_at, now)
    assert waited < 0.1 * len(gaps) and np.mean(np.array(gaps) < 6) > 0.7


def backward_config(mask, heads, k_heads, *, fp32=False, deterministic=False):
    found = on_host(mask, BACKWARD)
    plain = heuristics.backward_config(found.hints, heads, k_heads, 132, k_len=mask.shape[1], fp32=fp32)
    ordered = heuristics.deterministic_config(plain, found.hints, HostTables(*found[:2]), heads, k_heads, 132)
    return ordered if deterministic else plain


def test_only_scattered_masks_that_gain_by_them_get_lists():
    def lists(mask):
        return backward_config(mask, 32, 8, deterministic=True).lists

    table = np.random.default_rng(0).random((256, 256)) < 0.1
    assert lists(Mask.from_blocks(table, block=128)) > 0
    assert lists(Mask.from_blocks(table, block=2048)) == 0
    table[0] = table[:, 0] = True
    assert lists(Mask.from_blocks(table, block=128)) == 0
    assert lists(Mask.documents([9000, 20000], window=1000)) == lists(Mask.tree([900] * 5, [-1, 0, 0, 1, 1])) == 0


@pytest.mark.parametrize("seed", range(40))
def test_split_kv_shares_out_a_descriptor_s_steps_in_order(seed):
    mask = Mask.concat([strategies.random_mask(np.random.default_rng(seed), 30, square=False)[0], Mask.causal(5, 400)])
    host = tables_of(mask, Tiling(8, 4))
    parts, combine_list = splits.split_kv(host, 1 + seed % 3, 132)
    assert combine_list[0, 2] == 0 and combine_list[1:, 2].tolist() == combine_list[:-1, 3].tolist()
    slots = {start: list(range(first, stop)) for start, _, first, stop in combine_list.tolist()}
    for whole in host.descriptors:
        own = sorted(parts[parts[:, tables.START] == whole[tables.START]].tolist(), key=lambda x: x[tables.TILE])
        assert [step for part in own for step in steps_of(part, host.runs)] == steps_of(whole, host.runs)
        if whole[tables.START] in slots:
            assert [x[tables.TILE : tables.FLAGS + 1] for x in own] == [[at, 0] for at in slots[whole[tables.START]]]
        else:
            assert [part[tables.FLAGS] for part in own] == [tables.FINAL]


def test_only_few_queries_are_split_and_many_slices_are_not_packed():
    def launch(mask):
        pack = heuristics.pack_size(HostStages([mask]), 4, quantized=False)
        found = on_host(mask, Tiling(128 // pack, 128))
        needed = splits.needs_split_kv(found.hints, 32 // pack, 132)
        return pack, needed and len(splits.split_kv(HostTables(*found[:2]), 32 // pack, 132)[0]) * 32 // pack

    assert launch(Mask.causal(8192)) == (2, False)
    assert launch(Mask.block_causal([8192], block=4)) == (1, False)
    assert launch(Mask.full(1, 1 << 17)) == (4, 2 * 132)


@pytest.mark.parametrize("seed", range(40))
def test_query_splits_share_out_a_descriptor_s_steps_and_accumulate_its_keys(seed):
    rng = np.random.default_rng(seed)
    before, after = (strategies.random_mask(rng, 40, square=False)[0] for _ in range(2))
    host = tables_of(Mask.concat([before, Mask.full(900, 17), after]), Tiling(4, 8, by_key=True))
    parts, runs, accumulated = splits.split_queries(host, 1 + seed % 4, 1 + seed % 3, 1, 132)
    assert (np.diff(parts[:, tables.STEPS]) <= 0).all()
    for whole in host.descriptors:
        own = parts[parts[:, tables.TILE] == whole[tables.TILE]]
        assert (own[:, : tables.FIRST_RUN] == whole[: tables.FIRST_RUN]).all() and len(own)
        for part in own:  # The kernel walks the runs, and counts on the steps.
            assert np.diff(runs[part[tables.FIRST_RUN] : part[tables.STOP_RUN], 1:3]).sum() == part[tables.STEPS]
        assert sorted(step for part in own for step in steps_of(part, runs)) == steps_of(whole, host.runs)
        inside = [key in accumulated for key in range(whole[tables.START], whole[tables.START] + whole[tables.ROWS])]
        assert all(inside) or (len(own) == 1 and not any(inside))


def test_queries_are_split_only_where_long_key_tiles_would_leave_the_gpu_idle():
    def accumulated(mask, group, k_heads):
        head_splits = backward_config(mask, group * k_heads, k_heads).splits
        cut = splits.split_queries(tables_of(mask, BACKWARD), group, k_heads, head_splits, 132)
        return cut and cut.accumulated

    assert accumulated(Mask.causal(32768), 4, 8) is None
    assert accumulated(Mask.full(32768, 77), 1, 24) == range(77)
    assert accumulated(
        Mask.documents([32768], window=1024) | Mask.from_ranges([(4, 32768)], [(0, 4)], shape=(32768, 32768)), 4, 8
    ) == range(128)


def test_documents_stay_together_and_the_longest_go_first():
    descriptors = on_host(Mask.documents([256, 512, 128]).pad(100), FORWARD).descriptors
    assert descriptors[:, tables.TILE].tolist() == [5, 4, 3, 2, 1, 0, 6, 7]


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
    found = on_host(mask, FORWARD)
    assert (found.hints.total, len(found.partial_tiles)) == (steps, partial)


@pytest.mark.parametrize("tiling", [FORWARD, BACKWARD])
def test_a_staircase_has_causal_s_steps_and_takes_memory_by_its_slices(tiling):
    staircase = Mask.block_causal([1 << 16], block=4)
    tracemalloc.start()
    try:
        for table, wanted in zip(tables_of(staircase, tiling), tables_of(Mask.causal(1 << 16), tiling), strict=True):
            assert np.array_equal(table, wanted)
        assert tracemalloc.get_traced_memory()[1] < 20 * staircase.slices.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("tiling", [FORWARD, BACKWARD])
def test_32k_documents_of_one_token_take_little_more_memory_than_one_document(tiling, share):
    """Hopper's accumulator of dQ has a whole tile for each query tile, so it needs the sharing."""
    masks, tiling = (Mask.documents([1] * 2**15), Mask.causal(2**15)), tiling._replace(share=share)
    (many,), (one,) = (HostStages([mask]).schedules(tiling, torch.device("cpu")) for mask in masks)
    assert not share or len(many.q_edges) == len(one.q_edges)
    one_head_of_q = 2**15 * 64 * 2
    assert sum(x.nbytes for x in many if isinstance(x, torch.Tensor)) < one_head_of_q


@pytest.mark.parametrize("tiling", [FORWARD, BACKWARD])
def test_a_long_dense_mask_stays_a_few_runs_a_tile(tiling):
    descriptors, runs = tables_of(Mask.causal(1 << 22), tiling)
    assert len(runs) <= 3 * len(descriptors)


@pytest.mark.parametrize("seed", range(20))
def test_stages_resume_in_order_and_finish_each_tile_once(seed):
    rng = np.random.default_rng(seed)
    stages = HostStages([strategies.random_mask(rng, 700, square=False)[0] for _ in range(3)])
    found = stages.host_schedules(FORWARD, native=False)
    for tile in range(found[0].queries.tiles):
        flags = [own[tables.FLAGS] for stage in found for own in stage.descriptors if own[tables.TILE] == tile]
        assert [bool(flag & tables.RESUME) for flag in flags] == [False] + [True] * (len(flags) - 1)
        assert [bool(flag & tables.FINAL) for flag in flags] == [False] * (len(flags) - 1) + [True]


@pytest.mark.parametrize("seed", range(20))
def test_a_key_heads_queries_divide_evenly_among_its_work_tiles(seed):
    mask = strategies.random_mask(np.random.default_rng(seed), 900, square=False)[0]
    for heads, k_heads in [(1, 1), (6, 2), (7, 1), (64, 8)]:
        config = backward_config(mask, heads, k_heads, fp32=seed % 2, deterministic=seed >= 10)
        assert heads // k_heads % config.splits == 0
        assert 1 <= config.section <= k_heads * config.splits


def test_heads_are_split_only_to_fill_the_gpu():
    assert backward_config(Mask.documents([1000] * 32), 32, 8).splits == 1
    assert backward_config(Mask.documents([1000]), 32, 1).splits >= 16


@pytest.mark.parametrize("widths", [[], [1], [128] * 9, [1] * 40 + [5000, 3, 1, 900], [700, 0, 0, 2]])
def test_rows_are_located_among_even_and_crowded_edges(widths):
    edges = np.cumsum([0, *widths])
    rows = np.arange(edges[-1] + 300)
    assert np.array_equal(arrays.locator(edges)(rows), (edges <= rows[:, None]).sum(axis=1) - 1)
