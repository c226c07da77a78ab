"""The mma.sync kernels in 8 bits, held to the rules of tests/test_quantize.py."""

import functools

import numpy as np
import pytest
import torch

import magi
from magi import Mask
from magi.kernels.ampere import heuristics
from tests import features
from tests import test_quantize as rules
from tests.kernels.ampere_places import Place, each_place, random_mask, seeds
from tests.targets import causal_documents

ATTEND = rules.attend
FORMATS = [("turing", "int8"), ("ampere", "int8"), ("ada", "int8"), ("ada", "fp8")]
each_format = each_place(["quantize"], FORMATS)


@pytest.fixture(autouse=True)
def on_the_kernels(place, monkeypatch):
    monkeypatch.setattr(rules, "attend", functools.partial(attend, place))


def attend(place, tensors, *arguments, **options):
    """Turing has no bf16."""
    with place.entered():
        given = [x.half() if place.family == "turing" else x for x in tensors]
        return ATTEND(given, *arguments, backend="ampere", **options)


@each_format
@rules.each_dim
def test_random_masks_stay_close_whatever_unused_rows_hold(place, quantize, dim, pytestconfig, monkeypatch):
    for seed in seeds(place, pytestconfig, 1, 12):
        monkeypatch.setattr(heuristics, "pack_size", lambda *_, seed=seed, **__: 2 ** (seed % 4))
        rng = np.random.default_rng([seed, dim])
        mask, dense = random_mask(rng, int(rng.integers(100, 700 if seed else 200)))
        heads, dtype = [(2, 2), (4, 2), (7, 1)][seed % 3], [torch.half, torch.bfloat16][seed % 2]
        tensors, options = rules.draw(
            mask.shape, heads, dim, dtype, seed, ["sink", "max_logits", "batch"][: 2 + seed % 2]
        )
        results = rules.attend(features.with_nan(tensors, dense, {}), mask, place.device, quantize=quantize, **options)
        rules.check_rounded(results, rules.exact(tensors, dense, options), quantize)


@each_format
@rules.each_dim
def test_it_is_as_close_to_fp64_as_hoppers_arithmetic(place, quantize, dim):
    """The torch back end has that arithmetic. So few queries split their keys."""
    mask = Mask.causal(64, 1500)
    tensors, _ = rules.draw(mask.shape, (2, 1), dim, torch.half)
    true = rules.exact(tensors, mask.to_dense())["out"]
    own = rules.attend(tensors, mask, place.device, quantize=quantize)["out"]
    theirs = magi.attention(*tensors, mask, backend="torch", quantize=quantize)
    assert 1e-6 < 1 - rules.cosine(own, true) < 1.1 * (1 - rules.cosine(theirs, true))


@each_format
def test_lengths_on_the_device(place, quantize):
    lengths = [70, 0, 3, 150]
    tensors, _ = rules.draw((sum(lengths),) * 2, dtype=torch.half)
    varlen = magi.Varlen(torch.tensor([0, *np.cumsum(lengths)], device=place.device))
    results = rules.attend(tensors, varlen, place.device, quantize=quantize)
    rules.check(results, rules.exact(tensors, causal_documents(lengths)), 0.3, 0.25)


@each_format
def test_extreme_inputs(place, quantize, pytestconfig):
    rules.test_zeros_give_equal_weights(place.device, quantize)
    for which in range(3):
        rules.test_a_nan_in_a_used_row_is_not_lost(place.device, quantize, which)
    if place.device == "cuda" or pytestconfig.getoption("long"):
        rules.test_many_small_weights_beside_a_large_one_still_count(place.device, quantize)
        rules.test_results_merge_by_their_lse(place.device, quantize)
        rules.test_large_keys_harm_only_the_rows_that_see_their_tile(place.device, quantize, 100, 1)
        if place.family != "turing":  # These inputs are beyond fp16.
            rules.test_each_document_has_its_own_mean_and_scales(place.device, quantize)
            rules.test_large_keys_harm_only_the_rows_that_see_their_tile(place.device, quantize, 1e8, 1)


@each_format
def test_a_document_changes_no_bit_of_another(place, quantize, pytestconfig):
    for seed in seeds(place, pytestconfig, 3, 9):
        lengths = [[40, 50, 1, 64, 9], [200, 30, 282], [256, 256]][seed // 3]
        factor = [torch.nan, torch.inf, 100][(seed + seed // 3) % 3]
        rules.test_a_document_changes_no_bit_of_another(place.device, quantize, lengths, seed % 3, factor)


@each_place(["dim", "rise"], [("ampere", dim, rise) for dim in (64, 128) for rise in (0, 30, 64, 88, 300)])
def test_logits_may_rise_while_the_max_is_frozen(place, dim, rise, monkeypatch):
    """By 30 and 64 the max catches up, by 88 only O would overflow, and by 300 P too. Half of the rows see no rise.

    There are more steps than one stretch takes, and the last is short. Large keys come in the first stretch, and again
    in the last step, which takes a max.
    """
    monkeypatch.setattr(heuristics, "SPLIT_ABOVE", float("inf"))
    keys = 35 * 4096 // dim + 5
    (q, k, v), _ = rules.draw((16, keys), (1, 1), dim)
    q[::2], k[[300, 301, -1]] = 1, k.float().mean(0).to(k.dtype) + rise * dim**-0.5
    q[1::2] -= q[1::2].mean(-1, keepdim=True)
    mask, tensors = Mask.full(16, keys), [q, k, v]
    frozen = rules.attend(tensors, mask, place.device, quantize="int8")
    with_max = rules.attend(tensors, mask, place.device, quantize="int8", stats=("lse", "max_logits"))
    assert all(torch.equal(with_max[name], x) for name, x in frozen.items())
    assert with_max["max_logits"] <= frozen["lse"].max() < with_max["max_logits"] + np.log(keys)
    rules.check({"out": frozen["out"]}, rules.exact(tensors, mask.to_dense()), 0.3, 0)
    if place.device == "cpu":  # Turing's kernel has the same scores, and takes a max in every step.
        unfrozen = attend(Place("cpu", "turing"), tensors, mask, quantize="int8")
        rules.check(frozen, unfrozen, 0.02, 1e-3)


@each_place([], [("ampere",)])
def test_a_row_that_has_seen_no_key_does_not_freeze_its_max(place, monkeypatch):
    """Its first keys come in an unmasked tile, after masked ones. Then masked and unmasked tiles alternate."""
    monkeypatch.setattr(heuristics, "SPLIT_ABOVE", float("inf"))
    dense = np.ones((16, 1024), bool)
    dense[8:, :128] = dense[:4, 400:500] = dense[3, 770] = False
    tensors, _ = rules.draw(dense.shape, (2, 1))
    results = rules.attend(tensors, Mask.from_dense(dense), place.device, quantize="int8")
    rules.check(results, rules.exact(tensors, dense), 0.1, 0.08)
