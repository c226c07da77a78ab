"""Holds random masks, shapes, types, strides, options, picks, indexers, pages and 8-bit calls to their references."""

import argparse
import contextlib
import multiprocessing
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import torch

from magi.kernels.ampere import library
from magi.kernels.hopper import tile64
from tests import features, paged, strategies, test_quantize
from tests.emulator import Gpu
from tests.kernels import test_indexer, test_picked_kernels
from tests.kernels.test_picked import sorting_picks

HEADS = (1, 1), (2, 1), (3, 3), (4, 2), (7, 1), (8, 1), (12, 4)
PICKS_SHARE = 3  # One seed in this many has `indices`.
SORTED_SHARE = 2  # One of those in this many has Hopper's backward sort its work tiles, however few they are.
TILE64_SHARE = 7  # One seed in this many gets Hopper's kernels for tiles of 64, if they serve it.
LATENT_SHARE = 5  # One seed in this many has a shared latent, unless its values are wider than its keys.
WIDE_SHARE = 17  # One of Hopper's seeds in this many has a head dim above 256, and also a call on pages.
GATHER_SHARE = 13  # One of Hopper's seeds in this many has picks by token, on a latent that its kernels serve.
QUANTIZE_SHARE = 11  # One seed in this many also has a call in 8 bits, unless it is Triton's.
INDEXER_SHARE = 37  # One seed in this many also runs the indexer's kernels, on a GPU.
GATHER_HEADS = (16, 1), (24, 1), (64, 1), (32, 2), (128, 1)
# Triton gets one seed in this many, and few variants, since each takes seconds to compile. Those seeds also have pages.
TRITON_SHARE = 8
TRITON_VARIANTS = (
    (torch.bfloat16, (128, 128), []),
    (torch.float16, (40, 24), ["softcap", "alibi_slopes", "max_logits"]),
    (torch.bfloat16, (576, 512), []),
)
WIDE_VARIANTS = (
    (torch.bfloat16, (512, 512), []),
    (torch.float16, (328, 72), ["softcap", "max_logits"]),
    (torch.bfloat16, (576, 512), []),
)


def backend_of(seed, device, family=None):
    if family:
        return "ampere"
    return "torch" if device == "cpu" else "hopper" if seed % TRITON_SHARE or device == "emulator" else "triton"


def random_picks(rng, shape, q, k, backend):
    """Only the torch back end gets small blocks, and Triton query blocks of 1."""
    sizes = (1, 1, 4, 7, 64, 200) if backend == "torch" else (64, 64, 128, 128, 256, 40)

    def side(length):
        size = int(rng.choice(sizes))
        ragged = np.sort(np.append(rng.integers(0, length + 1, max(length // size - 1, 0)), (0, length)))
        return ragged if rng.random() < 0.3 and length >= size else size

    block, groups = (side(shape[0]), side(shape[1])), rng.choice([1, k.shape[-2], q.shape[-2]])
    if backend == "triton" and rng.random() < 0.5:
        block = 1, int(rng.choice([1, 4, 64, 128]))
    picks = rng.integers(1, min(len(features.block_edges(shape, block)[1]), 40) + 2)
    return features.draw_picks(shape, block, groups, picks, q.shape[:-3], seed=rng)


def check_pages(seed, device):
    rng, backend = np.random.default_rng([seed, 3]), backend_of(seed, device)
    variants, emulated = WIDE_VARIANTS if backend == "hopper" else TRITON_VARIANTS, device == "emulator"
    dtype, dims, names = variants[rng.integers(len(variants))]
    device = "cpu" if emulated else device
    heads, most_keys = HEADS[rng.integers(len(HEADS))], 3000 if device == "cuda" else 300
    sizes = {"page_size": int(rng.choice([16, 48, most_keys + 70]))} if backend != "torch" else {}
    case = paged.random_case(rng, most_keys, heads=heads, dims=dims, dtype=dtype, device=device, **sizes)
    _, options = features.draw([*names, "sink"] if names else [], (1, 1), heads, dtype=dtype, seed=seed)
    try:
        with on_kernels(seed, emulated, None):
            case.run(backend, **features.to(device, options), v_dim=512 if dims[0] > 512 else None)
    except Exception as error:
        error.add_note(f"{dtype}, q {[*case.q.shape]}, pages {[*case.v.shape]}, {case.band}, {names}")
        raise


@contextlib.contextmanager
def on_kernels(seed, emulated, family):
    with (
        Gpu(sms=[1, 2, 3, 6, 16][seed % 19 % 5], seed=seed) if emulated else contextlib.nullcontext(),
        library.forced(family) if family else contextlib.nullcontext(),
        mock.patch.object(tile64, "_pays", return_value=seed % TILE64_SHARE == 0),
        sorting_picks() if seed % (PICKS_SHARE * SORTED_SHARE) == PICKS_SHARE else contextlib.nullcontext(),
    ):
        yield


def check_8bit(seed, device, family):
    rng, emulated = np.random.default_rng([seed, 4]), device == "emulator"
    quantize = str(rng.choice(["int8", "fp8"] if family in (None, "ada") else ["int8"]))
    mask, dense, tensors, options = test_quantize.random_case(seed, int(rng.choice([64, 128])))
    tensors = [x.half() if family == "turing" else x for x in tensors]
    where = "cpu" if emulated else device, backend_of(seed, device, family)
    try:
        with on_kernels(seed, emulated, family):
            given = features.with_nan(tensors, dense, {})
            results = test_quantize.attend(given, mask, *where, quantize=quantize, **options)
        test_quantize.check_rounded(results, test_quantize.exact(tensors, dense, options), quantize)
    except Exception as error:
        error.add_note(f"{quantize}, {tensors[0].dtype}, q {[*tensors[0].shape]}, {mask.area} pairs, {[*options]}")
        raise


def check(seed, device, family=None):
    rng, backend = np.random.default_rng([seed, 1]), backend_of(seed, device, family)
    wide = backend == "hopper" and seed % WIDE_SHARE == 1
    if wide or (seed % TRITON_SHARE == 0 and device != "emulator" and not family):
        check_pages(seed, device)
    if seed % QUANTIZE_SHARE == 5 and backend != "triton":
        check_8bit(seed, device, family)
    if seed % INDEXER_SHARE == 7 and device == "cuda" and not family:
        test_indexer.whole_numbers(device, [seed])
        test_picked_kernels.random_cases(device, [seed])
    emulated = device == "emulator"
    device = "cpu" if emulated else device

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    gathers = backend == "hopper" and seed % GATHER_SHARE == 2
    tokens = int(rng.integers(1, pick(10, 200, 700, 1500) if device == "cuda" else pick(10, 200, 400)))
    tokens = tokens // 3 + 1 if gathers else tokens  # The oracle repeats k for each of many heads.
    mask, dense = strategies.random_mask(rng, tokens, square=pick(True, False))
    dtype = pick(torch.bfloat16, torch.float16, *[torch.float64] * (backend == "torch"))
    dims = pick((64, 64), (128, 128), (192, 128), (256, 256), tuple((8 * rng.integers(1, 33, 2)).tolist()))
    if wide:
        dims = pick((512, 512), (576, 512), (8 * int(rng.integers(33, 73)), 8 * int(rng.integers(1, 65))))
    if family == "turing":
        dtype, dims = torch.float16, tuple(min(dim, 128) for dim in dims)
    # Dropout is left to fp64. It rounds the output of a row with one key, whose dq then misses 0 by a few epsilons,
    # where plain PyTorch leaves the accuracy rule no error to double.
    served = features.FEATURES[: 4 if backend in ("hopper", "ampere") else None if dtype == torch.float64 else 5]
    names = [name for name in served if rng.random() < 0.3]
    if backend == "triton":
        dtype, dims, compiled = pick(*TRITON_VARIANTS)
        names = [name for name in names if name in ("batch", "sink")] + compiled
    if gathers:
        dims, names = pick((576, 512), (512, 512)), [name for name in names if name != "softcap"]
    heads = pick(*GATHER_HEADS if gathers else HEADS)
    tensors, options = features.draw(names, mask.shape, heads, dims=dims, dtype=dtype, seed=seed)
    tensors = [x.to(device) for x in tensors[: pick(4, 5)]]
    options["scale"] = pick(None, None, 0.05)
    if (gathers or seed % LATENT_SHARE == 0) and dims[1] <= dims[0]:
        options["v_dim"] = dims[1]
    if gathers:
        block, count = pick((1, 3), (1, 100), (1, 500), (4, 30), (64, 3))
        options |= features.draw_picks(mask.shape, (1, block), pick(1, heads[1]), count, tensors[0].shape[:-3], seed)
    elif seed % PICKS_SHARE == 0:
        options |= random_picks(np.random.default_rng([seed, 2]), mask.shape, *tensors[:2], backend)

    # The call gets NaN in the rows that no pair uses, and maybe other strides.
    given = features.with_nan(tensors, dense, options)
    given = [x.transpose(-3, -2).contiguous().transpose(-3, -2) if rng.random() < 0.2 else x for x in given]
    more = {"deterministic": pick(False, False, True) and not gathers and not family}
    if "softcap" in options and rng.random() < 0.7:
        # The caps of real models. The larger scale brings some logits near them.
        options |= {"softcap": pick(20.0, 50.0), "scale": pick(1, 4) * dims[0] ** -0.5}
    try:
        with on_kernels(seed, emulated, family):
            results = features.run(mask, given + tensors[4:], options | more, backend)
        features.check(results, tensors, dense, options, device)
    except Exception as error:
        shapes = f"q {[*given[0].shape]}, v {[*given[2].shape]}"
        error.add_note(f"{dtype}, {shapes}, {mask.area} pairs, {[*options]}, {more}")
        raise


def run(seeds, device, deadline, family=None):
    """Counts the cases that ran by back end, and those that failed. Starts none after `deadline`."""
    torch.set_num_threads(1)
    counts = Counter()
    for seed in seeds:
        if time.time() > deadline:
            break
        counts[backend_of(seed, device, family)] += 1
        try:
            check(seed, device, family)
        except Exception as error:
            counts["failed"] += 1
            mismatch = isinstance(error, AssertionError)
            lines = traceback.format_exception_only(error) if mismatch else traceback.format_exception(error)
            print(f"seed {seed}, {backend_of(seed, device, family)}:", "".join(lines), end="", flush=True)
            if not mismatch:
                break  # CUDA may be lost to this process.
    return counts


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda", "emulator"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--family", choices=library.FAMILIES, help="run every case on these of the mma.sync kernels")
    parser.add_argument("--cases", type=int, default=2400)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--workers", type=int, default=6, help="processes, of which one takes Triton's cases")
    parser.add_argument("--seconds", type=float, default=600, help="after which no more cases start")
    options = parser.parse_args(arguments)

    seeds, start = np.arange(options.first, options.first + options.cases), time.time()
    others = seeds[seeds % TRITON_SHARE > 0]
    shards = [seeds[seeds % TRITON_SHARE == 0], *np.array_split(others, max(options.workers - 1, 1))]
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        settings = options.device, start + options.seconds, options.family
        futures = [pool.submit(run, shard.tolist(), *settings) for shard in shards]
        counts = sum((future.result() for future in futures), Counter())
    failed = counts.pop("failed", 0)
    print(
        f"{counts.total()} of {options.cases} cases ran in {time.time() - start:.0f} s, {dict(counts)}: {failed} failed"
    )
    return int(failed > 0 or counts.total() < options.cases)


if __name__ == "__main__":
    raise SystemExit(main())
