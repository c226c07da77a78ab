"""Many tokens, many documents and many steps. Without a GPU, the same at a smaller size."""

import gc
import sys

import numpy as np
import pytest
import torch

from magi import Mask
from tests import oracle
from tests.targets import ALONE, ON_AMPERE, ON_CPU, ON_HOPPER, ON_TRITON, PLANNED, causal_documents, each
from workloads import corpus

KERNELS = [ON_CPU, ON_HOPPER, ON_AMPERE, ON_TRITON]


@pytest.fixture(autouse=True)
def room():
    """Other processes share the GPU."""
    torch.cuda.empty_cache()
    yield
    torch.cuda.empty_cache()


def check_document(results, tensors, start, stop, most):
    """All of a causal document, or of a long one the last rows, whose keys' gradients are too small to tell much."""
    keys, rows = slice(start, stop), slice(start if stop - start <= most else stop - most // 4, stop)
    q, k, v, dout, dlse = (x[part] for x, part in zip(tensors, (rows, keys, keys, rows, rows), strict=True))
    names = oracle.NAMES if rows == keys else oracle.NAMES[:3]
    visible = np.tri(len(q), len(k), len(k) - len(q), bool)
    oracle.check({name: results[name][rows] for name in names}, q, k, v, visible, dout, dlse)


@each(KERNELS)
def test_four_million_tokens(target):
    tokens, most = (2**22, 2048) if target.device == "cuda" else (2**13, 512)
    lengths = corpus(tokens).lengths
    tensors = target.draw((tokens, tokens), (5, 1))
    results = target.run(Mask.documents(lengths), *tensors)
    assert all(part.isfinite().all() for x in results.values() for part in x.split(2**18))

    # At the full size, q's offsets pass 2^31 bytes at two fifths of the tokens, and 2^31 elements at four fifths.
    edges = np.cumsum([0, *lengths])
    rows = [0, tokens * 2 // 5, tokens * 4 // 5, tokens - 1, *np.random.default_rng(0).integers(tokens, size=6)]
    for document in {*(edges.searchsorted(rows, "right") - 1), *range(len(lengths))[-8:], np.argmax(lengths)}:
        check_document(results, tensors, *edges[document : document + 2], most)


def tiny_documents(group, target):
    """Returns the tensors and results of some of the first, middle and last documents that are here."""
    count = 80_000 if target.device == "cuda" else 2000
    mask = Mask.documents(np.full(count, 16))
    tensors, over = target.draw(mask.shape, (2, 1)), mask
    if group:
        over = target.plan(mask, group, (2, 1), placement="contiguous")
        tensors = [over.dispatch(x) for x in tensors]
    results, here = oracle.differentiate(target.attend(over), *tensors), len(tensors[0]) // 16
    firsts = torch.tensor([0, 65_530 if here == 80_000 else here // 2, here - 20])
    rows = (16 * firsts[:, None] + torch.arange(16 * 20)).flatten()
    return [x[rows].cpu() for x in tensors], {name: x[rows].cpu() for name, x in results.items()}


@each(ALONE + PLANNED)
def test_80000_documents(target):
    for tensors, results in target.on_ranks(tiny_documents) if target.spread else [tiny_documents(None, target)]:
        q, k, v, dout, dlse = (x.to(target.device) for x in tensors)
        oracle.check(results, q, k, v, causal_documents([16] * 60), dout, dlse)


def peak_bytes(target, mask):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    oracle.differentiate(target.attend(mask), *target.draw(mask.shape))
    return torch.cuda.max_memory_allocated() - before


@each(KERNELS, lambda target: target.device == "cuda")
def test_32k_documents_of_one_token_at_most_double_the_memory(target):
    one, many = (peak_bytes(target, Mask.documents(lengths)) for lengths in ([2**15], [1] * 2**15))
    assert many <= 2 * one


def held_after_steps(group, target, steps):
    """The host's objects and the GPU's bytes, after a fifth of the steps and after all."""
    rng, tensors, held = np.random.default_rng(0), target.draw((96, 96), (2, 1)), []
    for count in steps // 5, steps - steps // 5:
        for _ in range(count):
            mask = Mask.documents(np.diff([0, *np.sort(rng.integers(96, size=3)), 96]))
            over = target.plan(mask, group, (2, 1)) if group else mask
            # Autograd's own thread could still hold the last gradients when this one counts.
            with torch.autograd.set_multithreading_enabled(False):
                oracle.differentiate(target.attend(over), *(over.dispatch(x) if group else x for x in tensors))
        del mask, over
        gc.collect()
        held.append((sys.getallocatedblocks(), torch.cuda.memory_allocated()))
    return held


@each(ALONE + PLANNED)
def test_a_new_mask_each_step_leaves_memory_flat(target, pytestconfig):
    slow = target.spread or (target.device, target.backend) == ("cuda", "torch")
    steps = 50 if slow and not pytestconfig.getoption("long") else 1000
    by_rank = (
        target.on(2).on_ranks(held_after_steps, steps) if target.spread else [held_after_steps(None, target, steps)]
    )
    for (objects, device_bytes), (later_objects, later_device_bytes) in by_rank:
        # Bounded caches still gain some hundred objects. A mask that stayed would be dozens a step.
        assert later_objects - objects < 1000 and later_device_bytes <= device_bytes
