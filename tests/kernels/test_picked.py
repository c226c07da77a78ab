"""Schedules that are built from `indices`: what their tables mean, and the back ends that run them.

Without a GPU, the CUDA builder runs in the emulator.
"""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch

import magi
from magi import Mask
from magi.kernels import hopper, picks, select, triton
from magi.kernels.hopper import launches, tuning
from magi.kernels.interface import Options
from magi.kernels.picks import with_picks
from magi.kernels.schedule import tables
from magi.kernels.schedule.documents import Runs, find_documents
from magi.kernels.schedule.picked import PickedStages, narrowed
from magi.kernels.schedule.stages import HostStages, Origin
from magi.kernels.schedule.tables import Tiling
from tests import features, oracle, strategies
from tests.emulator import Gpu
from tests.kernels.schedules import descriptors_of, runs_of, steps_of, visits
from tests.kernels.test_triton import attend, inputs, interpreter, run  # noqa: F401
from tests.targets import ON_AMPERE, ON_HOPPER, ON_TRITON, assert_same, each
from tests.test_picking import Sizes

# Hopper's forward without and with PackGQA, its backward, and two of Triton's.
TILINGS = Tiling(128, 128), Tiling(32, 128), Tiling(64, 128, True), Tiling(128, 32, share=False), Tiling(32, 64, True)
on_kernels = each([ON_HOPPER, ON_AMPERE, ON_TRITON])


@contextlib.contextmanager
def sorting_picks():
    """Hopper's backward then sorts its work tiles, however short they are, if there are more than a few."""
    with mock.patch.object(tuning, "SORT_FROM", 0), mock.patch.object(launches, "_sms", lambda device: 2):
        yield


@pytest.fixture(params=[False, True], ids=["torch", "cuda"])
def native(request, device, monkeypatch):
    if request.param and device == "cpu":
        monkeypatch.setattr("magi.core.core", lambda: Gpu().library("core"))
    return request.param


def options_of(keywords, heads, device="cpu", **more):
    q = torch.empty(0, heads, 1, device=device)
    return with_picks(Options(1.0, **more), keywords["indices"].int().to(device), keywords["block"], q, q)


def scattered(mask, rng, stages):
    """As under a plan: some runs of the queries, and for each stage some runs of the keys, in any order."""

    def runs(length, parts):
        edges = np.unique(np.append(rng.integers(0, length + 1, 3 * parts), (0, length)))
        order = np.array_split(rng.permutation(len(edges) - 1), parts)
        return [Runs(edges[own], np.diff(edges)[own]) for own in order]

    queries, keys = runs(mask.shape[0], 2)[0], runs(mask.shape[1], stages)
    rows, *columns = (magi.arrays.rows_of(*own) for own in (queries, *keys))
    masks = [Mask.from_dense(mask.to_dense()[rows][:, own]) for own in columns]
    origin = Origin(mask.slices, mask.shape, find_documents(mask.slices), queries, keys)
    return HostStages(masks, origin), rows, columns


def random_case(seed):
    """The stages, the keywords, and the visible pairs of each stage: [3 mask heads, queries, keys]."""
    rng = np.random.default_rng(seed)
    mask, dense = strategies.random_mask(rng, int(rng.integers(1, 700)), square=seed % 2)
    if seed % 5 == 0:
        mask = Mask.documents([*rng.integers(1, 40, 9), 400, 3], causal=seed % 2 == 0)
        dense = mask.to_dense()
    sides = [[64, 128, 256, np.sort(np.append(rng.integers(0, n + 1, n // 50), (0, n)))] for n in mask.shape]
    block = tuple(side[rng.integers(4)] for side in sides)
    keywords = features.draw_picks(mask.shape, block, 3, rng.integers(7), seed=seed)
    visible = oracle.picked(dense, 3, **keywords)
    if seed % 3 == 0:
        return HostStages([mask]), keywords, [visible]
    stages, rows, columns = scattered(mask, rng, seed % 3 + 1)
    return stages, keywords, [visible[:, rows][:, :, own] for own in columns]


@pytest.mark.parametrize("seed", range(30))
def test_each_picked_pair_is_computed_once_and_no_tile_in_vain(device, native, seed):
    stages, keywords, visible = random_case(seed)
    picked = narrowed(stages, options_of(keywords, 3, device))
    for tiling in TILINGS[seed % 2 :: 2]:
        whole = picked.typical.schedules(tiling, torch.device(device))
        for schedule, own, wanted in zip(picked.build(tiling, native=native), whole, visible, strict=True):
            assert schedule.shared_queries is None and len(schedule.hints.steps) == len(own.hints.steps)
            for head in range(3):
                (counts, touched), descriptors = visits(schedule, head), descriptors_of(schedule, head)
                np.testing.assert_array_equal(counts, wanted[head])
                # The order and the flags are the mask's, and Hopper's backward walks the runs without counting.
                assert (descriptors[:, : tables.FIRST_RUN] == descriptors_of(own)[:, : tables.FIRST_RUN]).all()
                assert (descriptors[:, tables.STOP_RUN] - descriptors[:, tables.FIRST_RUN] == descriptors[:, 6]).all()
                if touched.any():
                    starts = [np.unique(x.cpu().numpy())[:-1] for x in (schedule.q_edges, schedule.k_edges)]
                    by_tile = (np.add.reduceat(np.add.reduceat(x, starts[0]), starts[1], 1) for x in (touched, counts))
                    np.testing.assert_array_equal(*(x > 0 for x in by_tile))


@pytest.mark.parametrize("native", [True], indirect=True)
@pytest.mark.parametrize("most", [1, 40, 200])
def test_the_longest_come_first_within_a_document(device, native, most):
    mask = Mask.documents([16 * 70, 16 * 70, 16 * 3])
    picked = narrowed(HostStages([mask]), options_of(features.draw_picks(mask.shape, 16, 2, 9), 2, device))
    (schedule,) = picked.build(TILINGS[2], native=native)
    edges = sorted({0, 143, *range(70, 0, -most), *range(140, 70, -most), *range(143, 140, -most)})
    for head, found in enumerate(picked.longest_first(0, schedule, most).descriptors.cpu().numpy()):
        ranges = np.split(descriptors_of(schedule, head), edges[1:-1])
        wanted = [own[np.argsort(-own[:, tables.STEPS], kind="stable")] for own in ranges]
        np.testing.assert_array_equal(found, np.concatenate(wanted))


@pytest.mark.parametrize("seed", range(12))
def test_an_ordered_step_waits_for_the_last_earlier_descriptor_at_its_tile(device, seed):
    stages, keywords, visible = random_case(seed)
    picked = narrowed(stages, options_of(keywords, 3, device), ordered=True)
    for schedule, wanted in zip(picked.schedules(TILINGS[2], torch.device(device)), visible, strict=True):
        for head in range(3):
            np.testing.assert_array_equal(visits(schedule, head)[0], wanted[head])
            last = {}
            for descriptor in descriptors_of(schedule, head):
                steps = steps_of(descriptor, runs_of(schedule))
                assert [after for _, after, _ in steps] == [last.get(tile, -1) for tile, *_ in steps]
                last |= {tile: descriptor[tables.TILE] for tile, *_ in steps}


def test_the_tables_grow_with_the_picks_whatever_the_documents_and_blocks(native, device):
    """A long block and many short documents must not lengthen every list."""
    mask, edges = Mask.documents([2] * 64 + [2**14]), [0, 128, *range(2176, 2**14 + 129, 128)]
    keywords = {"indices": torch.arange(4).expand(129, 2, 4), "block": (128, edges)}
    (schedule,) = narrowed(HostStages([mask]), options_of(keywords, 2, device)).build(TILINGS[0], native=native)
    assert len(runs_of(schedule)) <= 2 * (64 + 128) * (16 + 3)


@pytest.mark.parametrize("tiling", [TILINGS[0], TILINGS[2]])
def test_no_tensor_grows_with_the_square_of_the_tokens(native, device, tiling):
    """A bit for each of this call's 2 x 2**15 x 2**15 pairs of blocks would take 256 MiB."""
    stages, indices = HostStages([Mask.documents([2**10] * 2**9)]), torch.arange(2**15)[:, None, None].expand(-1, 2, 1)
    picked = narrowed(stages, options_of({"indices": indices, "block": 16}, 2, device))
    with Sizes() as sizes:
        (schedule,) = picked.build(tiling, native=native)
    assert sizes.largest <= 2**22 and (schedule.descriptors[..., tables.STEPS] == 1).all()


@pytest.mark.parametrize("block", [64, 128])
def test_the_hints_are_those_of_evenly_spread_picks(block):
    blocks = 2048 // block
    keywords = {"indices": torch.rand(blocks, 2, blocks).topk(blocks // 8).indices, "block": block}
    picked = narrowed(HostStages([Mask.full(2048, 2048)]), options_of(keywords, 2))
    for tiling in TILINGS:
        (schedule,) = picked.build(tiling, native=False)
        assert schedule.hints.total == descriptors_of(schedule)[:, tables.STEPS].sum()


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("heads", "k_heads", "groups"), [(8, 2, 1), (8, 2, 2), (8, 2, 8), (6, 3, 3), (1, 1, 1)])
def test_the_launches_for_hopper_give_each_head_its_own_pairs(heads, k_heads, groups, deterministic):
    """Reads the tables as `work_tile_at` in csrc/sm90/tile_scheduler.cuh does."""
    mask, shape, cpu = Mask.causal(300, 3000), tuning.shape_for(128, 128), torch.device("cpu")
    keywords, group = features.draw_picks(mask.shape, 64, groups, 30), heads // k_heads
    q, k = torch.empty(0, heads, 1), torch.empty(0, k_heads, 1)
    options, stages = with_picks(Options(1.0), keywords["indices"].int(), 64, q, k), HostStages([mask])
    with mock.patch.object(launches, "_sms", return_value=132):
        forward = launches.forward(narrowed(stages, options), cpu, shape, heads, k_heads, False)
        stages = narrowed(stages, options, ordered=deterministic)
        (by_key,) = launches.backward_schedules(stages, cpu, shape)
        backward = launches.backward(stages, 0, by_key, heads, k_heads, fp32=False, deterministic=deterministic)

    assert (forward.combine_list is not None) == (groups == 1)  # Split-KV
    assert not backward.config.lists and not backward.config.in_waves
    packs, splits, cluster = forward.packs // k_heads, backward.config.splits, forward.configs[0].cluster
    for head, wanted in enumerate(oracle.picked(mask.to_dense(), heads, **keywords)):
        by_query = (head // group * packs + head % group // forward.pack) // cluster, forward.packs // cluster
        for schedule, (head_group, count) in (
            (forward.schedules[0], by_query),
            (backward.schedule, (head // (group // splits), k_heads * splits)),
        ):
            assert count % groups == 0
            if forward.combine_list is not None and not schedule.tiling.by_key:  # A split's TILE is its slot.
                descriptors = schedule.descriptors.clone()
                descriptors[..., tables.TILE] = torch.searchsorted(schedule.q_edges, descriptors[..., 0].contiguous())
                schedule = schedule._replace(descriptors=descriptors)
            if head % 3 == 0 or head == heads - 1:
                np.testing.assert_array_equal(visits(schedule, head_group // (count // groups))[0], wanted)


def on_triton(device, block, groups, planned):
    rng, mask = np.random.default_rng(groups), Mask.documents([200, 5, 95] if device == "cpu" else [1500, 5, 395])
    tokens = np.arange(mask.shape[1])
    block = (block, [0, 64, 200, 205, 269, len(tokens)]) if planned else block
    keywords = features.draw_picks(mask.shape, block, groups, 3 if device == "cpu" else 9, seed=groups)
    keywords["indices"][1] = -1
    stages, rows, columns = scattered(mask, rng, 2) if planned else (HostStages([mask]), tokens, [tokens])
    columns, tensors = np.concatenate(columns), inputs(device, mask.shape, (4, 2), (64, 64))
    sides = rows, columns, columns, rows, rows
    given = [*features.with_nan(tensors, mask.to_dense(), keywords), tensors[4]]
    given, tensors = ([x[side] for x, side in zip(own, sides, strict=True)] for own in (given, tensors))
    options = with_picks(Options(1.0), keywords["indices"].int().to(device), block, *tensors[:2])._asdict()
    results = attend(*given, stages, **{name: options[name] for name in ("indices", "block", "key_edges")})
    visible = oracle.picked(mask.to_dense(), 4, **keywords)[:, rows][:, :, columns]
    oracle.check(results, *tensors[:3], visible, *tensors[3:])


@pytest.mark.parametrize(
    ("block", "groups", "planned", "chip"),
    [(64, 4, False, {}), (128, 2, False, {"arch": 80}), (256, 1, False, {"sms": 64}), (64, 2, True, {"arch": 89})],
)
def test_triton(run, block, groups, planned, chip):  # noqa: F811
    run(on_triton, block, groups, planned, **chip)


@pytest.mark.parametrize("backend", [hopper, triton])
def test_small_blocks_go_to_the_torch_back_end(backend, monkeypatch):
    monkeypatch.setattr(backend, "refusal", lambda *tensors: None)
    q, name = torch.zeros(64, 1, 8), backend.__name__.rpartition(".")[2]

    def choose(name, block):
        return select.choose(name, q, q, q, options_of({"indices": torch.zeros(1, 1, 1), "block": block}, 1))

    assert all(choose("auto", block) is backend for block in (16, 128, (64, [0, 1, 1, 1, 1, 1, 64])))
    assert all(choose("auto", block) is select.torch_backend for block in (4, (128, 1), (64, range(0, 65, 8))))
    by_token = triton if backend is triton else select.torch_backend
    assert all(choose("auto", block) is by_token for block in (1, (1, 128)))
    with pytest.raises(ValueError, match="blocks of 2 tokens; it needs 16 or more on each side"):
        choose(name, (2, 128))


LONG = Mask.documents([2000, 30, 1, 700], causal=False)
RAGGED = [*range(0, 2000, 64), 2000, 2031, *range(2100, 2731, 200), 2731]


@on_kernels
@pytest.mark.parametrize("block", [64, 128, (256, 64), (RAGGED, RAGGED)], ids=["64", "128", "256 by 64", "ragged"])
@pytest.mark.parametrize("groups", [1, 2, 8])
@pytest.mark.parametrize("names", [[], features.FEATURES[:4]], ids=["plain", "options"])
def test_on_a_gpu(target, block, groups, names):
    mask = Mask.documents([2000, 30, 1, 700]) if names else LONG
    tensors, options = features.draw(names, mask.shape, (8, 2), dims=(128, 128), dtype=target.dtype)
    tensors = [x.cuda() for x in tensors]
    options |= features.draw_picks(mask.shape, block, groups, 6, tensors[0].shape[:-3])
    given = [*features.with_nan(tensors, mask.to_dense(), options), tensors[4]]
    features.check(features.run(mask, given, options, target.backend), tensors, mask.to_dense(), options, "cuda")
    same = features.repeat(3, lambda: features.run(mask, given, options | {"deterministic": True}, target.backend))
    features.check(same, tensors, mask.to_dense(), options, "cuda")


@each([ON_HOPPER])
@pytest.mark.parametrize(("block", "names"), [(128, []), (64, ["batch"])])
def test_work_tiles_that_fill_the_gpu_are_sorted(target, block, names):
    mask = Mask.full(3000, 4000)
    tensors, options = features.draw(names, mask.shape, (8, 2), dims=(128, 128), dtype=target.dtype)
    tensors = [x.cuda() for x in tensors]
    options |= features.draw_picks(mask.shape, block, 8, 2048 // block, tensors[0].shape[:-3])
    sort = mock.create_autospec(PickedStages.longest_first, side_effect=PickedStages.longest_first)
    with mock.patch.object(PickedStages, "longest_first", sort):
        results = features.run(mask, tensors, options, target.backend)
    assert sort.called
    features.check(results, tensors, mask.to_dense(), options, "cuda")


@on_kernels
@pytest.mark.parametrize("core", [True, False], ids=["cuda", "torch"])
@sorting_picks()
def test_a_cuda_graph_replays_with_new_picks_and_no_call_waits(target, core, monkeypatch):
    monkeypatch.setattr("magi.core.serves", lambda device: core)
    mask, tensors = Mask.causal(1000), target.draw((1000, 1000))
    indices, *later = (features.draw_picks(mask.shape, 64, 4, 5, seed=seed)["indices"].cuda() for seed in range(3))

    def call():
        return oracle.differentiate(target.attend(mask, indices=indices, block=64), *tensors)

    torch.cuda.set_sync_debug_mode("error")
    try:
        eager = call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = call()
    graph.replay()
    assert_same(results, eager)
    for new in later:
        indices.copy_(new)
        graph.replay()
        oracle.check(results, *tensors[:3], oracle.picked(mask.to_dense(), 4, new, 64), *tensors[3:])


@on_kernels
def test_one_compiled_graph_serves_all_picks(target):
    torch._dynamo.reset()
    tensors = target.draw(LONG.shape)
    compiled = torch.compile(lambda *x: target.attend(LONG, indices=x[3], block=128)(*x[:3]), fullgraph=True)
    for seed in range(3):
        indices = features.draw_picks(LONG.shape, 128, 4, 5, seed=seed)["indices"].cuda()
        with torch._dynamo.config.patch(error_on_recompile=seed > 0):
            results = oracle.differentiate(lambda *x, indices=indices: compiled(*x, indices), *tensors)
        oracle.check(results, *tensors[:3], oracle.picked(LONG.to_dense(), 4, indices, 128), *tensors[3:])


@pytest.mark.parametrize(("samples", "rows", "count"), [(1, 3, 5), (3, 3, 2), (2, 3, 0), (2, 0, 4), (2, 90, 3)])
def test_the_kernel_lists_the_blocks_that_each_sample_picks(gpu, samples, rows, count):
    indices = torch.randint(-1, 700, (rows, 2 * samples, count), generator=torch.Generator().manual_seed(0))
    options = Options(1.0, indices=indices.int().to(gpu), block=[10, 10])
    picks.check_values(options, (10 * rows, 6995))
    listed = picks.listed_blocks(options, (10 * rows, 6995), samples)
    for sample, own in enumerate(listed.tolist()):
        wanted = set(indices[:, 2 * sample : 2 * sample + 2].flatten().tolist())
        assert own == [int(block in wanted) for block in range(700)]


@pytest.mark.parametrize("bad", [-2, 7, 2**31 - 1])
def test_a_bad_pick_fails_the_kernels_assert(bad):
    indices = torch.tensor([-1, 0, 6], dtype=torch.int32).repeat(5, 40, 1)
    options = Options(1.0, indices=indices, block=[10, 10])
    with Gpu():
        picks.check_values(options, (50, 61))
        indices[4, 39, 1] = bad
        with pytest.raises(RuntimeError, match="each entry of indices must be -1"):
            picks.check_values(options, (50, 61))
