"""Every variant of the mma.sync kernels in 16 bits, and every way to share out their work."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import magi
from magi import Mask
from magi.kernels import ampere, select, triton
from magi.kernels.ampere import heuristics, library
from magi.kernels.interface import Options
from tests import features, oracle
from tests.emulator import Gpu
from tests.kernels.ampere_places import CAPABILITIES, each_place, random_mask, seeds
from tests.kernels.test_backends import run_stages
from tests.kernels.test_hopper import DIMS
from tests.targets import causal_documents

KERNELS = [
    *(("ampere", kernel) for kernel in DIMS),
    ("turing", "d64"),
    ("turing", "d128"),
    ("a100", "d128"),
    ("a100", "d256"),
    ("ada", "d64"),
    ("ada", "d128"),
    ("ada", "d192"),
]
each_kernel = each_place(["kernel"], KERNELS)
each_layout = each_place(["kernel"], [("ampere", "d128"), ("turing", "d64")])


def draw(place, names, shape, heads, dims, seed=0):
    dtype = torch.half if place.family == "turing" or seed // 2 % 2 else torch.bfloat16
    tensors, options = features.draw(names, shape, heads, dims=dims, dtype=dtype, seed=seed)
    return [x.to(place.device) for x in tensors], options


def check(place, over, dense, tensors, options, **emulation):
    """The call gets NaN in the rows that no pair uses."""
    with place.entered(**emulation):
        results = features.run(over, features.with_nan(tensors, dense, options) + tensors[4:], options, "ampere")
    features.check(results, tensors, dense, options, place.device)


@each_kernel
def test_every_variant_on_random_masks(place, kernel, pytestconfig):
    """The first four seeds reach both types, each with and without a softcap."""
    for seed in seeds(place, pytestconfig, 4, 32):
        rng = np.random.default_rng([seed, *DIMS[kernel][0]])
        mask, dense = random_mask(rng, int(rng.integers(1, 200 if seed < 4 else 700)))
        heads = [(2, 1), (2, 2), (3, 1), (4, 2), (7, 1), (12, 1)][rng.integers(3 if seed < 4 else 6)]
        names = ["softcap"] * (seed % 2) + [name for name in ("sink", "max_logits") if rng.random() < 0.5]
        tensors, options = draw(place, names, mask.shape, heads, DIMS[kernel][rng.integers(2)], seed)
        check(place, mask, dense, tensors, options, sms=1 + seed % 5, seed=seed)


@each_kernel
def test_stages_with_packs_of_any_size(place, kernel, pytestconfig, monkeypatch):
    for seed in seeds(place, pytestconfig, 1, 12):
        pack = 2 ** ((seed + KERNELS.index((place.family, kernel))) % 4)
        monkeypatch.setattr(heuristics, "pack_size", lambda *_, pack=pack, **__: pack)
        rng = np.random.default_rng([seed, pack])
        tokens, count = int(rng.integers(1, 500 if seed else 120)), 3 - seed % 3
        masks, parts = zip(*(random_mask(rng, tokens) for _ in range(count)), strict=True)
        visible, heads = np.hstack(parts), [(3, 1), (10, 2), (16, 1)][seed % 3]
        (q, k, v, dout, dlse), _ = draw(place, [], visible.shape, heads, DIMS[kernel][seed % 2], seed)
        with place.entered(seed=seed):
            results = run_stages(q, k, v, dout, dlse.float(), masks, fp32=count > 1, backend=ampere)
        oracle.check(results, q, k, v, visible, dout, dlse)


@each_layout
@pytest.mark.parametrize(
    ("own_heads", "splits", "interleaved"), [(4, 1, False), (4, 1, True), (2, 3, True), (1, 2, False)]
)
def test_every_order_of_the_steps(place, kernel, own_heads, splits, interleaved, monkeypatch):
    """Forward looks its steps up several times, and backward too with four heads. Waves of one walk both ways."""
    monkeypatch.setattr(
        heuristics, "forward_config", lambda _, pack, *__, **___: heuristics.ForwardConfig(pack, 1, splits)
    )
    config = heuristics.BackwardConfig(own_heads, splits, 3, interleaved, wave=1)
    monkeypatch.setattr(heuristics, "backward_config", lambda *_: config)
    masks = [Mask.from_dense(np.tri(600, 140, dtype=bool)), Mask.causal(20, 2300)]
    for mask in masks if interleaved else masks[:1]:
        check(place, mask, mask.to_dense(), *draw(place, ["sink", "max_logits"], mask.shape, (4, 1), DIMS[kernel][1]))


@each_layout
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_picked_blocks(place, kernel, groups):
    mask = Mask.documents([250, 90])
    tensors, options = draw(place, [], mask.shape, (4, 2), DIMS[kernel][1])
    options |= features.draw_picks(mask.shape, (64, 40), groups, 3, seed=groups)
    check(place, mask, mask.to_dense(), tensors, options)


@each_layout
def test_lengths_on_the_device(place, kernel):
    lengths = [70, 0, 3, 1, 150]
    varlen = magi.Varlen(torch.tensor([0, *np.cumsum(lengths)], device=place.device))
    dense = causal_documents(lengths)
    check(place, varlen, dense, *draw(place, [], dense.shape, (4, 2), DIMS[kernel][1]))


@each_layout
def test_a_nan_stays_in_its_document(place, kernel):
    lengths = [70, 5, 9, 37, 1, 20]
    clean, options = draw(place, [], (sum(lengths),) * 2, (2, 1), DIMS[kernel][0])
    victims = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(place.device) % 2 == 1
    dirty = [x.index_fill(0, victims.nonzero()[:, 0], torch.nan) for x in clean]
    with place.entered():
        results = features.run(Mask.documents(lengths), dirty, options, "ampere")
    assert all(x[victims].isnan().all() for x in results.values())
    others = [x[~victims] for x in clean]
    features.check({name: x[~victims] for name, x in results.items()}, others, causal_documents(lengths[::2]), options)


@each_layout
@pytest.mark.parametrize(("first", "last"), [(-50, 50), (50, -50), (-3, 3), (-120, -110)])
def test_logits_that_keep_rising_or_falling(place, kernel, first, last):
    """They move by less and by more than the rescale threshold in a step, or all lie where exp(logit) is 0."""
    mask, (dim, _) = Mask.full(40, 300), DIMS[kernel][0]
    (q, k, v, *gradients), options = draw(place, ["max_logits"], mask.shape, (1, 1), (dim, dim))
    q[:, 0, 0], k[:, 0, 0] = dim**0.5, torch.linspace(first, last, 300)
    check(place, mask, mask.to_dense(), [q, k, v, *gradients], options)


@pytest.mark.parametrize("family", ["turing", "ampere", "a100"])
def test_no_access_to_shared_memory_has_a_bank_conflict(family):
    q = torch.ones(128, 1, 128, dtype=torch.half, requires_grad=True)
    with Gpu(CAPABILITIES[family], sms=1, count_conflicts=True) as gpu:
        magi.attention(q, q, q, Mask.causal(128), backend="ampere").sum().backward()
    assert not gpu.conflicts


def choice(capability, name="ampere", dtype=torch.half, dims=(64, 64), **options):
    q, v = (torch.zeros(1, 1, dim, dtype=dtype) for dim in dims)
    with Gpu(capability):
        return select.choose(name, q, q, v, Options(1.0, **options))


@pytest.mark.parametrize(
    ("capability", "call", "message"),
    [
        ((7, 5), {"dtype": torch.bfloat16}, "q has type torch.bfloat16; on this GPU it needs torch.float16$"),
        ((7, 5), {"dims": (192, 128)}, "head dims 192 and 128; on this GPU it needs multiples of 8 up to 128"),
        ((8, 6), {"dims": (64, 20)}, "head dims 64 and 20; on this GPU it needs multiples of 8 up to 256"),
        ((8, 6), {"dtype": torch.float32}, "it needs torch.bfloat16 or torch.float16"),
        ((8, 0), {"quantize": "fp8"}, "quantize is 'fp8'; it needs compute capability 8.9 or 12"),
        ((8, 6), {"dropout": 0.1}, "it has no dropout"),
        ((8, 6), {"deterministic": True}, "its deterministic backward is Triton's, but it is absent"),
    ],
)
def test_what_it_cannot_serve_is_refused(capability, call, message, monkeypatch):
    monkeypatch.setattr(triton, "refusal", lambda q, k, v: "it is absent")
    with pytest.raises(ValueError, match=message):
        choice(capability, **call)


@pytest.mark.parametrize("capability", [*CAPABILITIES.values(), (8, 9)])
def test_auto_takes_it_before_triton(capability, monkeypatch):
    monkeypatch.setattr(triton, "refusal", lambda q, k, v: None)
    assert choice(capability, "auto") is ampere


@contextlib.contextmanager
def with_code_for(capability, wanted):
    """The library has code for only the kernels that are `wanted`. Gives the numbers that it is asked about."""
    asked = []
    with Gpu(capability) as gpu:
        real = gpu.library("sm80")
        own = SimpleNamespace(kernel_count=real.kernel_count, describe=real.describe)
        own.has_code = lambda number, _: asked.append(number) or wanted(*real.describe(number))
        gpu.enter_context(mock.patch("magi.core.sm80", lambda: own))
        gpu.enter_context(mock.patch("magi.core.architectures", lambda: "8.0, 8.9"))
        yield asked


@pytest.mark.parametrize("family", ["ada", "ampere"])
def test_the_driver_is_not_made_to_compile_a_kernel_that_a_better_one_replaces(family):
    q = torch.zeros(1, 1, 64, dtype=torch.half)
    with with_code_for((12, 0), lambda own, *_: library.FAMILIES[own] in (family, "ampere")) as asked:
        assert library.kernel_for(q, 64, Options(1.0), backward=True).family == family
    with Gpu((12, 0)) as gpu:
        described = [tuple(gpu.library("sm80").describe(number))[:5] for number in asked]
    assert ((library.FAMILIES.index("ampere"), True, False, 1, 64) in described) == (family == "ampere")


def test_code_for_8_bits_alone_asks_for_a_rebuild():
    """As 12.0 finds in a build for "8.0;8.9+PTX"."""
    q = torch.zeros(1, 1, 64, dtype=torch.half)
    with with_code_for((12, 0), lambda family, backward, softcap, dtype, *_: library.TYPES[dtype].itemsize == 1):
        assert "add 12.0 to TORCH_CUDA_ARCH_LIST" in ampere.refusal(q, q, q)


def test_8_bits_need_the_core_library_s_code():
    q = torch.zeros(1, 1, 64, dtype=torch.half)
    with Gpu((8, 6)), mock.patch("magi.core.refusal", lambda device: "it has no code"):
        assert ampere.option_refusal(q, q, q, Options(1.0, quantize="int8")) == "it has no code"


def test_a_b200_is_left_to_triton():
    q = torch.zeros(1, 1, 64, dtype=torch.half)
    with Gpu() as gpu:
        gpu.capability = 10, 0
        assert "it needs compute capability 7.5 to 9.0, or 12" in ampere.refusal(q, q, q)


@pytest.mark.parametrize("family", CAPABILITIES)
def test_a_forced_family_has_as_many_ctas_on_an_sm_of_hopper_as_on_its_own_gpus(family):
    with Gpu((9, 0)), library.forced(family):
        for dim in 64, 128:
            kernel = library.kernel_for(torch.zeros(1, 1, dim, dtype=torch.half), dim, Options(1.0))
            assert kernel.family == ("turing" if family == "turing" else "ampere")
            assert 228 * 1024 // (kernel.shared_bytes + 1024) == kernel.ctas_per_sm
