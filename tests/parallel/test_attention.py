"""Attention under a plan against dense fp64 attention on one device."""

import dataclasses
import functools

import numpy as np
import pytest
import torch

from magi import Cluster, Mask
from magi.planner.layout import lay_out
from magi.planner.settings import checked_settings
from magi.planner.steps import Action, Task
from tests import oracle, ranks
from tests.parallel import cases
from tests.parallel.cases import CHUNKED_HEADS, KINDS, Case, assemble, inputs, spread
from tests.strategies import random_mask

# How many random cases each world size gets. Every new size costs NCCL seconds.
RANDOM_CASES = {"cpu": dict.fromkeys(range(1, 9), 20), "cuda": {1: 3, 2: 6, 3: 5, 4: 5, 8: 3}}
MASKS = {
    "self": Mask.documents([600, 37, 131]),
    "cross": Mask.from_cu_seqlens([0, 300, 500], [0, 550, 701], causal=False),
}


def random_case(device, world_size, seed, transport):
    rng = np.random.default_rng([seed, world_size])

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    mask, dense = random_mask(rng, int(rng.integers(pick(12, 200, 400))), square=pick(True, True, False))
    heads = pick((1, 1), (2, 2), (4, 1), (6, 2), (5, 5), (9, 3), (8, 2))
    divisors = [size for size in range(1, world_size + 1) if world_size % size == 0]
    arguments = {
        "placement": pick("balanced", "balanced", "contiguous"),
        "head_parallel": pick("auto", *(size for size in divisors if size <= heads[0])),
        "stages": pick(None, 1, 2, 3, 5),
        "node_size": pick(None, *range(1, world_size + 1)),
        "transport": transport,
    }
    if arguments["stages"] is None:
        arguments["cluster"] = pick(None, Cluster(buffer_bytes=2**17 if device == "cuda" else 2**14))
    if seed % 3 == 2:
        arguments["cluster"] = dataclasses.replace(arguments.get("cluster") or Cluster(), one_queue=True)
    tensors = inputs(device, mask.shape, heads, dtype=pick(torch.float64, torch.float64, torch.bfloat16), seed=seed)
    return Case(mask, tensors[: pick(4, 5)], arguments), dense


def check_all(world_size, pairs, device):
    for (case, dense), results in zip(pairs, spread(world_size, [case for case, _ in pairs], device), strict=True):
        case.check(results, dense)


@pytest.mark.parametrize(
    ("device", "transport"),
    [("cpu", "auto"), *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in ("torch", "auto"))],
)
def test_random_masks_and_arguments_match(device, transport):
    for world_size, count in RANDOM_CASES[device].items():
        check_all(world_size, [random_case(device, world_size, seed, transport) for seed in range(count)], device)


def check_error(case, results, device, keys_bound=1.1, queries_bound=1.1):
    case, dense = case._replace(tensors=[x.to(device) for x in case.tensors]), case.mask.to_dense()
    case.check(results, dense)
    exact = oracle.reference(*case.tensors[:3], dense, case.tensors[3])
    alone = cases.differentiate(case.mask, case.tensors)
    for result, bound in {"out": queries_bound, "dq": queries_bound, "dk": keys_bound, "dv": keys_bound}.items():
        error, alone_error = ((x[result].to(device) - exact[result]).norm().item() for x in (results, alone))
        assert error <= bound * alone_error, (result, case.arguments)


@functools.cache
def kinds_spread(device, world_size, name):
    listed = [cases.of_kind(kind, MASKS[name]) for kind in KINDS]
    return dict(zip(KINDS, zip(listed, spread(world_size, listed, device), strict=True), strict=True))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("world_size", "name"), [(8, "self"), (4, "cross")])
def test_each_kind_matches_with_one_device_s_error(device, world_size, name, kind):
    # A narrow wire rounds the keys' gradients twice, which makes up to the root of 2 of one rounding's error.
    check_error(*kinds_spread(device, world_size, name)[kind], device, 1.45 if kind == "bf16-wire" else 1.1)


@pytest.mark.parametrize("world_size", range(1, 9))
def test_every_world_size_has_one_device_s_error(device, world_size):
    mask, staged = Mask.documents([230, 37]), {"head_parallel": 1, "stages": 3, "node_size": 2}
    splits = ((4, 2), {}), ((4, 2), staged), ((3 * world_size, world_size), cases.in_head_chunks(world_size))
    listed = [Case(mask, inputs("cuda", mask.shape, heads)[:4], arguments) for heads, arguments in splits]
    for case, results in zip(listed, spread(world_size, listed, device), strict=True):
        check_error(case, results, device)


@pytest.mark.parametrize("world_size", CHUNKED_HEADS)
def test_chunks_have_one_device_s_error(device, world_size):
    mask, arguments = Mask.from_cu_seqlens([0, 100, 201], [0, 150, 275]), cases.in_head_chunks(world_size)
    listed = [Case(mask, inputs("cuda", mask.shape, heads)[:4], arguments) for heads in CHUNKED_HEADS[world_size]]
    for heads, case, results in zip(CHUNKED_HEADS[world_size], listed, spread(world_size, listed, device), strict=True):
        settings = checked_settings(world_size, heads=heads, head_dim=128, **arguments)
        assert lay_out(mask, world_size, settings).pipeline.chunked, heads
        check_error(case, results, device)


def beside_transfers(group, device, arguments):
    """The largest relative difference from one device, with enough tiles to want the SM margin back."""
    mask = Mask.documents([5000, 192, 3000])
    case = Case(mask, inputs(device, mask.shape, (32, 4))[:4], arguments)
    plan, alone = case.plan(group), cases.differentiate(mask, [x.to(device) for x in case.tensors])
    wanted = {name: plan.dispatch(x).float() for name, x in alone.items()}
    # The later rounds run in the memory that the earlier ones have freed.
    rounds = [cases.differentiate(plan, case.local(plan, device)) for _ in range(3)]
    return max(((x - wanted[name]).norm() / wanted[name].norm()).item() for y in rounds for name, x in y.items())


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["torch", "auto"])
@pytest.mark.parametrize(
    "arguments",
    [
        cases.in_head_chunks(4),
        {"head_parallel": 1, "stages": 4, "node_size": 2, "cluster": cases.SLOW},
        {"head_parallel": 1, "stages": 4, "node_size": 2, "cluster": Cluster(network_gbps=0.01)},
        {"head_parallel": 1, "stages": 4, "node_size": 2, "cluster": Cluster(network_gbps=0.01, one_queue=True)},
    ],
    ids=["chunks", "transfers-end-first", "kernels-end-first", "packed-in-one-queue"],
)
def test_kernels_beside_transfers_match_one_device(arguments, transport):
    differences = ranks.run(4, beside_transfers, arguments | {"transport": transport}, device="cuda")
    assert all(difference <= torch.finfo(torch.bfloat16).eps for difference in differences)


def test_the_kinds_use_what_they_are_named_for():
    def layout(kind):
        heads, arguments = KINDS[kind]
        return lay_out(MASKS["self"], 8, checked_settings(8, heads=heads, head_dim=128, **arguments))

    assert layout("nodes").relays and not layout("stages").relays
    assert layout("tiny-buffer").prediction().rows.shape[1] > layout("stages").prediction().rows.shape[1] == 4
    assert Task(Action.FORWARD, 0) in layout("stages").kernels_ending_first(0)
    assert Task(Action.BACKWARD, 1) not in layout("slow-kernels").kernels_ending_first(0)


def test_idle_ranks(device):
    masks = [Mask.causal(0), Mask.causal(3), Mask.full(2, 40), Mask.full(40, 1), Mask.full(5, 0)]
    splits = {"head_parallel": 1, "stages": 2, "node_size": 2}, {"head_parallel": 2}
    pairs = [(Case(mask, inputs(device, mask.shape), split), mask.to_dense()) for mask in masks for split in splits]
    pairs += [
        (Case(mask, inputs(device, mask.shape, (12, 2)), cases.in_head_chunks(4)), mask.to_dense()) for mask in masks
    ]
    check_all(4, pairs, device)


def test_nan_in_padding_reaches_no_row(device):
    # Each slot's rows see the used keys of all slots, so that holes lie between the keys that travel.
    used = [(start, start + length) for start, length in zip(range(0, 512, 128), [32, 64, 96, 48], strict=True)]
    mask = Mask.from_ranges([rows for rows in used for _ in used], used * 4, shape=(512, 512))
    is_used = np.array([any(start <= row < stop for start, stop in used) for row in range(512)])
    tensors = inputs(device, mask.shape)[:4]
    spoilt = [x.masked_fill(torch.from_numpy(~is_used)[:, None, None], torch.nan) for x in tensors]
    listed = [
        Case(mask, spoilt, {"head_parallel": ulysses_size, "stages": 2, "node_size": 2}) for ulysses_size in (1, 2)
    ]
    for case, results in zip(listed, spread(4, listed, device), strict=True):
        case._replace(tensors=tensors).check(results, np.outer(is_used, is_used))


def test_no_group_means_this_rank_alone(device):
    case = Case(Mask.causal(100, 130), inputs(device, (100, 130)), {})
    case.check(assemble(cases.run_cases(None, device, [case])), np.tri(100, 130, 30, dtype=bool))


def on_one_placement(group, device, listed):
    first = listed[0].plan(group)
    plans = [first, *(first.with_mask(case.mask) for case in listed[1:])]
    assert all(torch.equal(plan.indices, first.indices) for plan in plans)
    local = [case.local(plan, device) for case, plan in zip(listed, plans, strict=True)]
    return [cases.share(plan, cases.differentiate(plan, x)) for plan, x in zip(plans, local, strict=True)]


@pytest.mark.parametrize("ulysses_size", [1, 2])
def test_with_mask_serves_window_layers_and_cross_attention(device, ulysses_size):
    masks = Mask.documents([150, 51]), Mask.documents([150, 51], window=20), Mask.causal(201, 77)
    listed = [Case(mask, inputs(device, mask.shape), {"head_parallel": ulysses_size}) for mask in masks]
    for case, results in zip(listed, spread(4, listed, device, on_one_placement), strict=True):
        case.check(results, case.mask.to_dense())


def second_derivative(group, device, ulysses_size):
    case = Case(Mask.causal(10), inputs(device, (10, 10))[:3], {"head_parallel": ulysses_size})
    plan = case.plan(group)
    q, k, v = (x.requires_grad_() for x in case.local(plan, device))
    (dq,) = torch.autograd.grad(cases.attend(q, k, v, plan)[0].sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        (dq.sum() + q.sum()).backward()


@pytest.mark.parametrize("ulysses_size", [1, 2])
def test_second_derivative_raises(ulysses_size):
    ranks.run(2, second_derivative, ulysses_size)
