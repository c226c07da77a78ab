"""A `Varlen` with a paged cache: on the torch back end, and on Triton in its interpreter and on a GPU."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch

import magi
from magi import Varlen
from magi.kernels import select, torch_backend, triton
from magi.kernels.interface import Options
from tests import paged
from tests.emulator import Gpu
from tests.kernels import triton_hosts

gpu = pytest.mark.gpu
DECODING = [(1, 700), (1, 1), (0, 40), (1, 0), (1, 1150), (1, 16), (1, 129)]
MIXED = [(70, 200), (1, 1100), (9, 4), (3, 0), (0, 0), (33, 33)]


class Place(NamedTuple):
    device: str
    backend: str
    dtype: torch.dtype

    def draw(self, *args, **options):
        return paged.draw(*args, device=self.device, dtype=self.dtype, **options)

    def by_head(self, *shape):
        return torch.rand(shape, generator=torch.Generator().manual_seed(1)).to(self.device)


def _interpret(case, arch, sms, args):
    triton_hosts.pretend(arch, sms)
    # This mode fills what torch allocates with NaN or the largest integer, so that what no kernel writes shows.
    torch.use_deterministic_algorithms(True)
    with mock.patch.object(triton, "refusal", return_value=None):
        case(Place("cpu", "triton", torch.float16), *args)


@pytest.fixture(scope="module")
def interpreter():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), triton_hosts.start_interpreter) as process:
        yield lambda case, *args, arch=90, sms=2: process.submit(_interpret, case, arch, sms, args).result()


@pytest.fixture(params=["torch", "interpreter", pytest.param("cuda", marks=gpu)])
def run(request):
    """Runs a function of a `Place`. In the interpreter it gets the tiles of `arch`, on a chip of that many sms."""
    if request.param == "interpreter":
        return request.getfixturevalue("interpreter")
    place = Place("cpu", "torch", torch.float64) if request.param == "torch" else Place("cuda", "auto", torch.bfloat16)
    return lambda case, *args, **chip: case(place, *args)


def _plain(place, lengths, options):
    place.draw(lengths, **{"dims": (128, 128)} | options).run(place.backend)


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        (DECODING, {"padding": 2}),
        (DECODING, {"page_size": 256, "heads": (7, 1), "window": (600, None), "index_type": torch.int64}),
        ([(3, 1200), (4, 70)], {"page_size": 48, "heads": (6, 1), "starts": [50, 7]}),
        ([(1, 1100), (1, 5)], {"page_size": 1237, "heads": (20, 1), "starts": [100, 0]}),
        (MIXED, {"padding": 70, "heads": (3, 1)}),
        (MIXED, {"causal": False, "window": (20, 3), "heads": (2, 2), "page_size": 1}),
        ([(150, 1200)], {"causal": False, "heads": (1, 1), "dims": (40, 24)}),
        ([], {"padding": 3}),
        ([(0, 5)], {}),
        ([(2, 0)], {}),
    ],
    ids=str,
)
def test_requests_see_their_own_keys_and_nothing_else(run, lengths, options):
    run(_plain, lengths, options)


def _options(place, lengths, by_request):
    slopes = place.by_head(*[len(lengths)] * by_request, 4) / 20
    sink = place.by_head(4).index_fill(0, torch.tensor(1, device=place.device), -torch.inf) * 6
    case = place.draw(lengths, dims=(64, 64), padding=1, starts=list(range(len(lengths))), causal=by_request)
    case.run(place.backend, softcap=2.0, alibi_slopes=slopes, scale=0.2)
    # The oracle's softmax of only -inf is NaN, so rows without keys get no absent sink.
    case.run(place.backend, sink=sink.clamp_min(-30))
    absent, none = case.attend(place.backend, sink=sink), case.attend(place.backend)
    assert all(torch.equal(absent[name][:, 1], none[name][:, 1]) for name in ("out", "lse"))


@pytest.mark.parametrize(("lengths", "by_request"), [([(1, 1100), (2, 0), (1, 30)], True), ([(40, 90), (9, 5)], False)])
def test_sinks_softcap_and_alibi(run, lengths, by_request):
    run(_options, lengths, by_request)


def _latent(place, dims, heads):
    case = place.draw([(1, 300), (2, 37)], heads=(heads, 1), dims=dims)
    case._replace(v=None).run(place.backend, v_dim=dims[1])


@pytest.mark.parametrize(("dims", "heads"), [((576, 512), 8), ((576, 512), 80), ((192, 128), 4), ((64, 40), 2)])
def test_a_shared_latent(run, dims, heads):
    run(_latent, dims, heads)


def _many_splits(place):
    place.draw([(2, 9000)], heads=(2, 1), dims=(128, 128)).run(place.backend)


def test_a_long_request_has_more_splits_than_a_step_of_the_combine_takes(run):
    run(_many_splits)


def _many_requests(place):
    lengths = [(0, 3)] * 300
    lengths[5], lengths[255], lengths[256], lengths[299] = (1, 1100), (2, 9), (1, 600), (1, 7)
    place.draw(lengths, 256, (2, 1), (128, 8), page_count=20).run(place.backend)


def test_more_requests_than_the_builder_takes_at_a_time(run):
    run(_many_requests)


def _random(place, seed):
    rng = np.random.default_rng(seed)
    paged.random_case(rng, 300, heads=(3, 1), dims=(256, 24), device=place.device, dtype=place.dtype).run(place.backend)


@pytest.mark.parametrize("arch", [90, 80, 89, 100, "gfx942"])
def test_random_requests_in_each_familys_tiles(interpreter, arch, request):
    for seed in range(20 if request.config.getoption("long") else 1):
        interpreter(_random, [seed, sum(map(ord, str(arch)))], arch=arch, sms=1 + seed % 3)


def _shared_pages(place):
    case = place.draw([(2, 50), (3, 50)], dims=(128, 128))
    case.tables["pages"][1, :2] = case.tables["pages"][0, :2]
    for side in 1, 2:
        case.requests[1][side][:32] = case.requests[0][side][:32]
    case.run(place.backend)


def test_requests_share_pages(run):
    run(_shared_pages)


def _strides(place):
    case = place.draw([(1, 70), (2, 33)], dims=(128, 128))
    wanted = case.run(place.backend)
    both = torch.stack([case.k, case.v], dim=1)
    for k, v in (
        both.unbind(1),
        (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (case.k, case.v)),
        (x.transpose(1, 3).contiguous().transpose(1, 3) for x in (case.k, case.v)),
        (torch.nn.functional.pad(x, (3, 0))[..., 3:] for x in (case.k, case.v)),
    ):
        tables = {name: torch.stack([x, x], -1)[..., 0] for name, x in case.tables.items()}
        results = case._replace(k=k, v=v, tables=tables).attend(place.backend)
        torch.testing.assert_close(results, wanted)


def test_any_strides(run):
    run(_strides)


def _far_pages(place):
    """The cache spans 2**32 elements. On the CPU, only the few pages that are written take memory."""
    case, numbers = place.draw([(1, 40)], dims=(128, 128)), torch.tensor([2**19, 2**20, 2**19 + 1])
    torch.use_deterministic_algorithms(False)  # It would fill the cache.
    cache = case.k.new_empty(2**20 + 1, *case.k.shape[1:])
    cache[numbers] = case.k[case.tables["pages"][0]]
    case.tables["pages"][0] = numbers
    case._replace(k=cache).run(place.backend, v_dim=128)


def test_offsets_have_64_bits_in_the_interpreter(interpreter):
    interpreter(_far_pages)


@gpu
def test_offsets_have_64_bits_and_the_cache_is_not_copied():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _far_pages(Place("cuda", "triton", torch.bfloat16))
    assert torch.cuda.max_memory_allocated() - before < 9 << 30


# The table, the place in it, the value, and what the torch back end and the device say.
BAD = [
    ("pages", (1, 2), -1, r"pages\[1, 2\] is -1", "no page of k"),
    ("pages", (0, 0), 9, r"pages\[0, 0\] is 9; it is in use, so it must be from 0 to 8", "no page of k"),
    ("pages", (0, 1), 2**32, r"pages\[0, 1\] is 4294967296", "no page of k"),
    ("k_lengths", 1, 48, r"k_lengths\[1\] is 48; with any k_starts, it must be within the 48 slots", "past the table"),
    ("k_lengths", 0, -1, r"k_lengths\[0\] is -1", "past the table"),
    ("k_lengths", 0, 2**32 + 5, r"k_lengths\[0\] is 4294967301", "past the table"),
    ("k_starts", 0, -1, r"k_starts\[0\] is -1", "past the table"),
    ("cu_q", 0, 1, "cu_q starts with", "cu_q must start with 0"),
    ("cu_q", 1, 4, r"cu_q\[2\] is 3", "cu_q must start with 0"),
    ("cu_q", 2, 4, "cu_q ends with 4", "cu_q must start with 0"),
]


def spoilt(number, device="cpu", dtype=torch.float16, dims=(64, 64)):
    options = {"starts": [0, 1], "index_type": torch.int64, "device": device, "dtype": dtype}
    case, (name, where, value, *_) = paged.draw([(1, 20), (2, 40)], dims=dims, **options), BAD[number]
    case.tables[name][where] = value
    return case


def _fails_an_assert(place, number):
    with pytest.raises(Exception, match=BAD[number][4]):
        spoilt(number).attend("triton")


@pytest.mark.parametrize("number", range(len(BAD)))
def test_bad_values_are_refused_on_the_cpu_and_by_the_builder(interpreter, number):
    with pytest.raises(ValueError, match=BAD[number][3]):
        spoilt(number).attend("torch")
    interpreter(_fails_an_assert, number)


@gpu
@pytest.mark.parametrize("number", [0, 1, 3, 9])
def test_bad_values_on_the_gpu_fail_an_assert(number):
    program = f"from tests.test_paged import spoilt; spoilt({number}, 'cuda').attend('triton')['out'].cpu()"
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "device-side assert" in errors and BAD[number][4] in errors


def decode(q, k, v, cu_q, k_lengths, pages):
    out, stats = magi.attention(q, k, v, Varlen(cu_q, k_lengths=k_lengths, pages=pages), stats="lse")
    return {"out": out, "lse": stats.lse}


def same_shapes(device):
    """Cases with the same shapes, and other lengths and tables."""
    options = {"dims": (128, 128), "dtype": torch.bfloat16, "columns": 200} if device == "cuda" else {"columns": 6}
    scale = 35 if device == "cuda" else 1
    for seed, lengths in enumerate([[(1, 5), (1, 90), (2, 30)], [(3, 80), (0, 0), (1, 1)], [(1, 0), (2, 91), (1, 64)]]):
        yield paged.draw([(queries, keys * scale) for queries, keys in lengths], device=device, seed=seed, **options)


def test_one_compiled_graph_serves_all_lengths_and_tables(device):
    torch._dynamo.reset()
    compiled = torch.compile(decode, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for index, case in enumerate(same_shapes(device)):
        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            case.check(compiled(*case[:3], **case.tables))


def test_a_compiled_call_of_any_size_gets_the_callers_cache_itself():
    def call(q, k, slopes, tables):
        return magi.attention(q, k, None, Varlen(**tables), v_dim=8, alibi_slopes=slopes)

    torch._dynamo.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, lengths in enumerate([[(3, 40)] * 5, [(1, 90)] * 9]):
        case, slopes = paged.draw(lengths, page_size=32, columns=11 + index), torch.rand(len(lengths), 4)
        k = case.k.transpose(1, 2).contiguous().transpose(1, 2)
        with (
            mock.patch.object(torch_backend, "paged_forward", wraps=torch_backend.paged_forward) as spy,
            torch._dynamo.config.patch(error_on_recompile=index > 0),
        ):
            assert torch.equal(compiled(case.q, k, slopes, case.tables), call(case.q, k, slopes, case.tables))
        assert [x.data_ptr() for seen in spy.call_args_list for x in seen.args[1:3]] == [k.data_ptr()] * 4


@gpu
def test_a_cuda_graph_replays_with_other_lengths_and_tables_and_no_call_waits():
    first, *others = same_shapes("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        eager = decode(*first[:3], **first.tables)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = decode(*first[:3], **first.tables)
    graph.replay()
    assert torch.equal(results["out"], eager["out"])
    for case in others:
        for old, new in zip((*first[:3], *first.tables.values()), (*case[:3], *case.tables.values()), strict=True):
            old.copy_(new)
        graph.replay()
        case.check(results)


@gpu
@pytest.mark.parametrize("page_size", [16, 256])
def test_decoding_that_fills_a_gpu(page_size):
    lengths = [(1, 60_000), *((1, 1 + 397 * n) for n in range(15))]
    options = {"dtype": torch.bfloat16, "device": "cuda", "page_count": 110_000 // page_size}
    paged.draw(lengths, page_size, (32, 8), (128, 128), **options).run("triton")


def test_autocast_leaves_the_cache_as_it_is():
    case = paged.draw([(2, 20)], dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        results = case._replace(q=case.q.float()).attend("auto")
    case.check(results)


def test_a_gradient_is_refused():
    case = paged.draw([(2, 20)])
    for name in "q", "k", "v":
        trained = case._replace(**{name: getattr(case, name).clone().requires_grad_()})
        with pytest.raises(ValueError, match=f"{name} requires a gradient, but a Varlen with pages is forward only"):
            trained.attend("auto")
        with torch.no_grad():
            trained.run("auto")
    with pytest.raises(ValueError, match="sink requires a gradient"):
        case.attend("auto", sink=torch.zeros(4, requires_grad=True))


def test_auto_takes_hopper_only_for_wide_heads(monkeypatch):
    monkeypatch.setattr(triton, "refusal", lambda q, k, v: None)
    narrow, wide = (paged.draw([(2, 20)], dims=(dim, dim), dtype=torch.bfloat16) for dim in (128, 512))
    with Gpu():
        for case, wanted in (narrow, triton), (wide, select.hopper):
            assert select.choose("auto", *case[:3], Options(1.0, pages=case.tables["pages"])) is wanted
        with pytest.raises(ValueError, match="head dims 128 and 128; with pages it needs one above 256"):
            narrow.attend("hopper", stats=("lse",))


def test_what_is_not_served_is_refused():
    case = paged.draw([(2, 20), (1, 5)], dims=(64, 64), dtype=torch.bfloat16)
    cu_q, lengths, pages = case.tables.values()
    for message, call in {
        "with pages it has no dropout": lambda: case.attend("auto", dropout=0.1),
        "with pages it has no quantize": lambda: case.attend("auto", quantize="int8"),
        "indices is given with a Varlen": lambda: case.attend("auto", indices=torch.zeros(3, 1, 1, dtype=torch.int32)),
        r"with pages q must be \[tokens": lambda: case._replace(q=case.q[None]).attend("auto"),
        r"k \(16, 2, 64\) .* \[pages, page size": lambda: case._replace(k=case.k[0], v=case.v[0]).attend("auto"),
        r"v \(1, 16, 2, 64\)": lambda: case._replace(v=case.v[:1]).attend("auto"),
        r"alibi_slopes has shape \(3, 4\)": lambda: case.attend("auto", alibi_slopes=torch.ones(3, 4)),
        "pages is on meta": lambda: case._replace(tables=case.tables | {"pages": pages.to("meta")}).attend("auto"),
        "is given pages; a paged cache needs both": lambda: Varlen(cu_q, pages=pages),
        "is given k_starts;": lambda: Varlen(cu_q, k_starts=lengths),
        "is given cu_k, k_lengths, pages;": lambda: Varlen(cu_q, cu_q, k_lengths=lengths, pages=pages),
        "k_lengths is a list": lambda: Varlen(cu_q, k_lengths=[20, 5], pages=pages),
        "pages has type torch.float32": lambda: Varlen(cu_q, k_lengths=lengths, pages=pages.float()),
        r"k_lengths has shape \(3,\).*2 sequences": lambda: Varlen(cu_q, k_lengths=cu_q, pages=pages),
        r"pages has shape \(2,\)": lambda: Varlen(cu_q, k_lengths=lengths, pages=lengths),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
