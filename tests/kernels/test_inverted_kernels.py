"""Triton's walk by key tile, for blocks that each token picks: against dense fp64 attention, and compiled."""

import contextlib
import re
from unittest import mock

import numpy as np
import pytest
import torch

from magi import Mask
from magi.kernels import triton as backend
from magi.kernels.interface import Options
from magi.kernels.schedule.documents import Runs, find_documents
from magi.kernels.schedule.stages import HostStages, Origin
from magi.kernels.triton import tuning
from tests import features, oracle, strategies
from tests.kernels import test_gather_kernels, triton_hosts
from tests.kernels.test_gather_kernels import walk
from tests.kernels.test_triton import attend, inputs, interpreter, run  # noqa: F401
from tests.kernels.test_triton_targets import (  # noqa: F401
    SHARED,
    TENSOR_MEMORY_COLUMNS,
    compilers,
    launch,
    spills_a_step,
)
from tests.targets import ON_TRITON, each

ARCHS = [90, 80, 89, 100, 120, "gfx942"]
DOCUMENTS = Mask.documents([9, 1, 3, 6]).pad(1)
# Its first document has whole tiles, and its queries see some of them only in part.
LONG = Mask.from_cu_seqlens([0, 9, 12], [0, 260, 280], shape=(13, 285))
# Each query sees one key, so that the keys between them are padding rows.
GAPS = Mask.from_ranges([(i, i + 1) for i in range(12)], [(7 * i, 7 * i + 2) for i in range(12)], shape=(12, 90))
EVERY_OPTION = {"softcap": 30.0, "dropout": 0.1, "seeds": torch.ones(16, 2, dtype=torch.int64)}
EVERY_OPTION |= {"alibi_slopes": torch.ones(16), "max_logits": torch.ones(16)}


def check(device, arguments, keywords, constants=None):
    with walk(inverted=True), mock.patch.multiple(tuning, **constants) if constants else contextlib.nullcontext():
        test_gather_kernels.check(device, *arguments, **keywords)


@pytest.mark.parametrize(
    ("arch", "arguments", "keywords"),
    [
        (90, ([LONG], (16, 1), 1, 128, 3, (128, 128)), {}),
        (90, ([LONG], (6, 2), 1, 64, 4), {}),
        (90, ([DOCUMENTS], (4, 2), 4, 16, 2), {}),
        (90, ([GAPS | Mask.from_ranges([(0, 12)], [(89, 90)], shape=(12, 90))], (2, 2), 2, 64, 3), {}),
        (80, ([LONG, Mask.full(13, 0), Mask.causal(13, 70)], (4, 2), 2, 128, 3, (40, 24)), {"fp32": True}),
        (89, ([LONG], (2, 1), 1, [0, 7, 7, 200, 285], 3, (96, 72)), {}),
        (90, ([Mask.full(2, 70)], (80, 1), 1, 128, 2, (256, 192)), {}),
        (90, ([Mask.from_dense(np.zeros((3, 70), bool))], (2, 1), 1, 64, 2), {}),
    ],
)
def test_blocks_by_token(run, arch, arguments, keywords):  # noqa: F811
    run(check, arguments, keywords, arch=arch)


def test_chunks_that_end_within_a_key_head_and_tiles_that_many_programs_share(run):  # noqa: F811
    constants = {"INVERTED_BYTES": 2**15, "LISTED_COLUMNS": 2**7, "FEWEST_STEPS": 1}
    run(check, ([Mask.causal(21, 100)], (12, 2), 12, 64, 3), {}, constants)
    run(check, ([Mask.causal(21, 100)], (32, 1), 1, 64, 2), {}, {"FEWEST_STEPS": 1}, sms=2)


def many_visits(device):
    """More of one tile than a program reads tags at a time."""
    check(device, ([Mask.causal(70, 100)], (8, 1), 8, 64, 12, (24, 32)), {}, {"FEWEST_STEPS": 10**6})


def test_a_span_of_many_visits(run):  # noqa: F811
    run(many_visits)


def random_masks(device, seeds):
    for seed in seeds:
        rng = np.random.default_rng(seed)
        tokens = int(rng.integers(1, 900 if device == "cuda" else 150))
        masks = [strategies.random_mask(rng, tokens, square=False)[0] for _ in range(1 + seed % 3)]
        heads = [(2, 1), (6, 2)][seed % 2]
        arguments = masks, heads, [1, *heads][rng.integers(3)], int(rng.choice([20, 64, 128, 200])), rng.integers(1, 6)
        if sum(mask.shape[1] for mask in masks):
            check(device, arguments, {"fp32": seed % 4 == 0}, {"FEWEST_STEPS": 1, "INVERTED_BYTES": 2**18})


def test_random_masks_and_stages(run, request):  # noqa: F811
    for index, arch in enumerate(ARCHS if request.config.getoption("long") else ARCHS[:1]):
        run(random_masks, range(6 * index, 6 * index + (6 if request.config.getoption("long") else 1)), arch=arch)


def scattered_keys(device):
    """As under a plan: each stage holds runs of the sequence in any order, and so pieces of blocks."""
    whole, runs = Mask.causal(10, 200), [([150, 20], [50, 30]), ([0, 100, 50], [20, 50, 50])]
    runs = [Runs(*map(np.array, own)) for own in runs]
    rows = [np.concatenate([np.arange(start, start + n) for start, n in zip(*own, strict=True)]) for own in runs]
    origin = Origin(whole.slices, whole.shape, find_documents(whole.slices), Runs(np.array([0]), np.array([10])), runs)
    stages = HostStages([Mask.from_dense(whole.to_dense()[:, own]) for own in rows], origin)
    (q, k, v, dout, dlse), order = inputs(device, whole.shape, (4, 2), (64, 64)), np.concatenate(rows)
    indices = torch.randint(-1, 4, (10, 2, 3), dtype=torch.int32, device=device)
    with walk(inverted=True):
        results = attend(q, k[order], v[order], dout, dlse, stages, indices=indices, block=[1, 64])
    results |= {name: results[name][order.argsort()] for name in ("dk", "dv")}
    oracle.check(results, q, k, v, oracle.picked(whole.to_dense(), 4, indices, (1, 64)), dout, dlse)


def test_blocks_that_lie_in_several_runs_and_stages(run):  # noqa: F811
    run(scattered_keys)


def with_options(device):
    with walk(inverted=True):
        test_gather_kernels.with_options(device, 64, 2)


def test_every_option(run):  # noqa: F811
    run(with_options)


def small_gradients(device):
    """dq is among fp16's subnormals, and is the sum of many visits."""
    mask = Mask.full(1, 2048)
    q, k, v, dout, _ = inputs(device, mask.shape, (4, 1), (256, 32), torch.float16)
    indices, dout = torch.arange(128, dtype=torch.int32, device=device)[None, None], dout * 2**-12
    with walk(inverted=True):
        dq = attend(q, k, v, dout, None, mask, indices=indices, block=[1, 16])["dq"]
    oracle.check({"dq": dq}, q, k, v, mask.to_dense(), dout)


def test_fp16_keeps_small_gradients(run):  # noqa: F811
    run(small_gradients)


def far_rows(device, inverted, tokens, stride):
    """The last rows lie past 2**32 elements. On the CPU, only the used rows of those 9 GB take memory."""
    mask = Mask.causal(tokens)
    q, k, v, dout, dlse = inputs(device, mask.shape, (2, 1), (64, 64))
    far = q.new_empty(tokens, stride // 64, 64)[:, :6].copy_(torch.cat([q, k, v, dout], dim=1))
    indices = (torch.arange(tokens, device=device)[:, None, None] // 64).int()
    with walk(inverted=inverted):
        results = attend(*far.split([2, 1, 1, 2], dim=1), dlse, mask, indices=indices, block=[1, 64])
    oracle.check(results, q, k, v, oracle.picked(mask.to_dense(), 2, indices, (1, 64)), dout, dlse)


# From 2**24 on, the stride itself has 64 bits.
@pytest.mark.parametrize("case", [(True, 260, 2**24 - 64), (True, 18, 2**28), (False, 18, 2**28)])
def test_both_walks_take_offsets_beyond_32_bits(run, case):  # noqa: F811
    run(far_rows, *case)


def too_little_scratch(device):
    """It holds a token's visits of the first stage, but not those of the second."""
    masks, largest = [Mask.full(4, 64), Mask.full(4, 256)], torch.full((2,), -torch.inf, device=device)
    (q, k, v, dout, dlse), indices = inputs(device, (4, 320), (2, 1), (64, 64)), torch.arange(5, device=device).int()
    with mock.patch.object(tuning, "INVERTED_BYTES", 2**10):
        options = {"indices": indices.repeat(4, 1, 1), "block": [1, 64], "max_logits": largest}
        results = attend(q, k, v, dout, dlse, HostStages(masks), **options)
    oracle.check(results | {"max_logits": largest}, q, k, v, np.ones((4, 320), bool), dout, dlse)


def test_max_logits_when_only_one_stage_fits_the_scratch(run):  # noqa: F811
    run(too_little_scratch)


def through_the_api(device):
    """A batch's samples lie side by side as more heads, so several key heads then share each of several lists."""
    names = "batch", "sink", "max_logits"
    for groups, more in (1, {}), (2, {"v_dim": 64}):
        tensors, options = features.draw(names, LONG.shape, (2, 2), dims=(64, 64), dtype=torch.float16)
        options |= more | features.draw_picks(LONG.shape, (1, 64), groups, 3, tensors[0].shape[:1])
        tensors = [x.to(device) for x in tensors]
        with walk(inverted=True), mock.patch.object(backend, "refusal", lambda *_: None):
            features.check(features.run(LONG, tensors, options, "triton"), tensors, LONG.to_dense(), options, device)


def test_a_batch_and_a_shared_latent(run):  # noqa: F811
    run(through_the_api)


def nan_in_one_document(device):
    tensors, others = inputs(device, DOCUMENTS.shape, (4, 2), (64, 64)), [*range(10), *range(13, 20)]
    indices = torch.zeros(20, 2, 1, dtype=torch.int32, device=device)
    with walk(inverted=True):
        clean = attend(*tensors, DOCUMENTS, indices=indices, block=[1, 64])
        for x in tensors:
            x[11] = torch.nan
        found = attend(*tensors, DOCUMENTS, indices=indices, block=[1, 64])
    assert all(torch.equal(found[name][others], x[others]) for name, x in clean.items())
    assert found["out"][11:13].isnan().all()


def test_a_nan_stays_in_its_document_within_a_block(run):  # noqa: F811
    run(nan_in_one_document)


def chosen_on_hopper(tokens, keys, heads, groups, block, picks, dim=128):
    """Whether forward and backward invert."""
    from magi.kernels.triton import inverted_passes

    triton_hosts.pretend(90, 132)
    q = inverted_passes.target(torch.empty(tokens, heads[0], dim, device="meta"))
    options = Options(1.0, indices=torch.empty(tokens, groups, picks, device="meta"), block=[1, block])
    shared = HostStages([Mask.causal(tokens, keys)]), options
    passes = (
        inverted_passes.InvertedForward(q, dim, *shared),
        inverted_passes.InvertedBackward(q, q, q, q, None, *shared),
    )
    return tuple(x.pays(heads[1]) for x in passes)


@pytest.mark.parametrize(
    ("shapes", "inverted"),
    [
        ((2**16, 2**16, (64, 4), 4, 128, 16), (True, True)),
        ((2**16, 2**16, (32, 2), 2, 64, 16), (True, True)),
        ((2**13, 2**13, (32, 8), 32, 128, 8, 256), (True, True)),
        ((2**13, 2**13, (64, 1), 1, 64, 16), (False, True)),
        ((4, 2**16, (64, 4), 4, 128, 16), (False, False)),
        ((2**16, 2**16, (24, 2), 1, 4, 512, 256), (False, False)),
        ((2**16, 2**16, (16, 1), 1, 128, 16, 512), (False, False)),
    ],
)
def test_shapes_choose_the_walk(shapes, inverted, compilers):  # noqa: F811
    assert compilers.submit(chosen_on_hopper, *shapes).result() == inverted


def launch_inverted(arch, masks, heads, dim, block, picks=3, **options):
    indices = torch.zeros(masks[0].shape[0], heads[1], picks, dtype=torch.int32)
    with walk(inverted=True):
        launch(arch, masks, heads, dim, indices=indices, block=[1, block], **options)


def compiles_and_fits(arch, dim, block, options):
    launched = triton_hosts.compile_for(arch)
    launch_inverted(arch, [Mask.causal(2, 400)], (16, 1), dim, block, **options)
    assert len({kernel.name for kernel in launched}) == 8
    for kernel in launched:
        where = f"{kernel.name} at dim {dim} and blocks of {block}"
        assert kernel.metadata.shared <= SHARED[arch] * 1024, where
        assert (getattr(kernel.metadata, "tmem_size", 0) or 0) <= TENSOR_MEMORY_COLUMNS, where
        if arch == 90 and dim <= 128 and not options and "tt.dot" in kernel.asm["ttir"]:
            # Backward's accumulators leave few registers, so it reloads some addresses.
            assert spills_a_step(kernel) <= (0 if kernel.name == "attend_inverted" else 24), where
            # ptxas waits after each wgmma if it runs short of registers, and says so only as information.
            assert kernel.asm["sass"].count("WARPGROUP.DEPBAR") <= 10, f"{where} serialises its wgmma"
            assert re.search(r"memdesc<[2-9]x\d+x\d+xbf16", kernel.asm["ttgir"]), f"{where} is not pipelined"
            # INVERTED_WARPS counts on this.
            assert (kernel.metadata.shared + 1024) * 8 // kernel.metadata.num_warps <= 228 * 1024, where


@pytest.mark.parametrize("arch", ARCHS)
def test_every_tile_compiles_and_fits(arch, compilers, request):  # noqa: F811
    cases = [(128, 128, {})] * (arch == 90)
    if request.config.getoption("long"):
        dims = [64, 128, 256] if arch == 90 else [64, 128]
        cases = [(dim, block, {}) for dim in dims for block in (64, 128)[: 1 + (arch == 90)]] + [
            (x, 128, EVERY_OPTION) for x in dims[1:]
        ]
    elif not cases:
        pytest.skip("needs --long")
    for future in [compilers.submit(compiles_and_fits, arch, *case) for case in cases]:
        future.result()


def emulated(arch, arguments):
    def in_bf16(*shapes):
        *tensors, dlse = inputs(*shapes)
        return *(x.bfloat16() for x in tensors), dlse

    triton_hosts.emulate(arch)
    with mock.patch.object(test_gather_kernels, "inputs", in_bf16):
        check("cpu", arguments, {}, {"FEWEST_STEPS": 1, "INVERTED_BYTES": 2**20})


def test_the_compiled_kernels_in_the_emulator(compilers, request):  # noqa: F811
    """Only this runs their layouts, pipelines and barriers, and bf16."""
    documents = [Mask.documents([300, 3, 77])]
    cases = [(90, ([LONG, Mask.causal(13, 70)], (32, 2), 1, 128, 3, (128, 128)))]
    if request.config.getoption("long"):
        cases += [(arch, (documents, (32, 2), 2, 128, 3, (128, 128))) for arch in (90, 80)]
        cases += [(90, (documents, (12, 1), 1, 64, 4, (128, 128))), (90, (documents, (6, 1), 1, 128, 3, (192, 136)))]
        cases += [(90, (documents, (12, 1), 1, 128, 3, (96, 72)))]
        cases += [(arch, (documents, (4, 2), 4, 128, 3, (64, 64))) for arch in (90, 80)]
    for future in [compilers.submit(emulated, *case) for case in cases]:
        future.result()


def compiles_once():
    launched = triton_hosts.compile_for(90)
    launch_inverted(90, [Mask.causal(2, 400)], (16, 1), 128, 128)
    first = set(launched)
    launch_inverted(90, [Mask.full(1)], (16, 1), 128, 128, picks=1)
    with mock.patch.multiple(tuning, INVERTED_BYTES=2**20, LISTED_COLUMNS=2**9):
        launch_inverted(90, [Mask.documents([16, 1, 303])], (64, 4), 128, 256, picks=16)
    assert set(launched) == first


def test_no_mask_length_or_chunk_compiles_anew(compilers):  # noqa: F811
    compilers.submit(compiles_once).result()


@each([ON_TRITON])
@pytest.mark.parametrize(
    ("heads", "groups", "dim", "block"),
    [((32, 2), 2, 128, 128), ((32, 2), 2, 128, 64), ((8, 2), 8, 64, 128), ((24, 2), 1, 256, 64)],
)
def test_at_a_model_s_width_and_with_the_same_bits(target, heads, groups, dim, block):
    """Every token picks the first block."""
    mask, target = Mask.documents([1500, 3, 545]), target._replace(dim=dim)
    tensors = target.draw(mask.shape, heads)
    keywords = features.to("cuda", features.draw_picks(mask.shape, (1, block), groups, 6))
    keywords["indices"][..., 0] = 0
    with walk(inverted=True), mock.patch.object(tuning, "INVERTED_BYTES", 2**25):
        results = features.repeat(3, lambda: target.run(mask, *tensors, **keywords))
    oracle.check(results, *tensors[:3], oracle.picked(mask.to_dense(), heads[0], **keywords), *tensors[3:])


@each([ON_TRITON])
def test_a_graph_replays_both_streams_with_new_picks(target):
    """Forward has several batches of several chunks."""
    mask, heads = Mask.causal(1024), (32, 2)
    tensors, graph = target.draw(mask.shape, heads), torch.cuda.CUDAGraph()
    keywords, later = (features.to("cuda", features.draw_picks(mask.shape, (1, 128), 2, 4, seed=x)) for x in (0, 1))
    with walk(inverted=True), mock.patch.multiple(tuning, INVERTED_BYTES=2**23, LISTED_COLUMNS=2**11):
        target.run(mask, *tensors, **keywords)
        with torch.cuda.graph(graph):
            results = target.run(mask, *tensors, **keywords)
    keywords["indices"].copy_(later["indices"])
    graph.replay()
    oracle.check(results, *tensors[:3], oracle.picked(mask.to_dense(), heads[0], **keywords), *tensors[3:])


@each([ON_TRITON])
def test_at_full_size_both_walks_agree_and_the_scratch_is_bounded(target):
    mask, heads = Mask.causal(2**16), (64, 4)
    tensors = target.draw(mask.shape, heads)
    seen = torch.arange(2**16, device="cuda")[:, None, None] // 128 + 1
    keywords = {"indices": (torch.rand(2**16, 4, 16, device="cuda") * seen).int(), "block": (1, 128)}
    with walk(inverted=False):
        wanted = target.run(mask, *tensors, **keywords)
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = target.run(mask, *tensors, **keywords)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    sums = 4 * (tensors[1].numel() + tensors[2].numel())
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 2**30 + sums
    for name, x in wanted.items():
        assert (found[name] - x).float().norm() <= 2**-7 * x.float().norm(), name
