"""Every constructor and operation against dense booleans that are written from its definition."""

import pickle

import numpy as np
import pytest
import torch

from magi.mask import Mask
from tests import strategies


def assert_describes(mask, dense):
    """The slices are tight, and cover each visible pair once."""
    covered = np.zeros(dense.shape, int)
    for q0, q1, k0, k1, lo, hi in mask.slices:
        q, k = np.ogrid[q0:q1, k0:k1]
        inside = (lo <= k - q) & (k - q <= hi)
        assert inside.any(axis=0).all() and inside.any(axis=1).all()
        assert ((k - q)[inside].min(), (k - q)[inside].max()) == (lo, hi)
        covered[q0:q1, k0:k1] += inside
    np.testing.assert_array_equal(covered, dense)
    np.testing.assert_array_equal(mask.to_dense(), dense, strict=True)
    assert mask.shape == dense.shape and mask.area == dense.sum()


@pytest.mark.parametrize("make", strategies.SQUARE + strategies.ANY_SHAPE)
def test_random_masks_match_their_definitions(make):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        q_len, k_len = rng.choice([0, 1, 2, 7, 30, 41, 150], size=2)
        assert_describes(*make(rng, (q_len, q_len if seed % 2 or make in strategies.SQUARE else k_len)))


@pytest.mark.parametrize("seed", range(5))
def test_hundreds_of_overlapping_slices_count_once(seed):
    rng = np.random.default_rng(seed)
    masks, tables = zip(*(strategies.from_slices(rng, (60, 70)) for _ in range(300)), strict=True)
    slices = np.concatenate([mask.slices for mask in masks])
    assert_describes(Mask.from_slices(slices, shape=(60, 70)), np.any(tables, axis=0))


def test_conventions():
    assert Mask.causal(2, 3).to_dense().tolist() == [[1, 1, 0], [1, 1, 1]]
    assert Mask.causal(3, 2).to_dense().tolist() == [[0, 0], [1, 0], [1, 1]]
    assert Mask.documents([5], window=3).to_dense().sum(axis=1).tolist() == [1, 2, 3, 3, 3]
    assert Mask.documents([5], window=(1, 2), causal=False).to_dense()[2].tolist() == [0, 1, 1, 1, 1]
    assert Mask.documents([5], window=2, global_tokens=1).to_dense()[4].tolist() == [1, 0, 0, 1, 1]
    assert Mask.from_position_ids([4, 5, 5, 7, 8, 0]) == Mask.documents([2, 1, 2, 1])
    assert Mask.from_cu_seqlens([0, 2, 5]) == Mask.documents([2, 3])
    assert Mask.from_ranges([(0, 2)], [(0, 3)], shape=(2, 3)) == Mask.full(2, 3)
    for code, name in enumerate(["full", "causal", "inv_causal", "bi_causal"]):
        by_code, by_name = (Mask.from_ranges([(0, 3)], [(0, 5)], [kind], shape=(3, 5)) for kind in (code, name))
        assert by_code == by_name


def test_few_slices():
    assert len(Mask.documents([300, 0, 50, 9], window=20).slices) == 3
    assert len(Mask.block_causal([10, 8], block=4).slices) == 5
    assert len(Mask.tree([3] * 1000, np.arange(1000) - 1).slices) == 1
    assert len(Mask.from_dense(Mask.documents([40, 7, 9], causal=False).to_dense()).slices) == 3
    assert len((Mask.documents([4] * 100) | Mask.causal(400)).slices) == 1


def test_many_slices():
    """Trying every pair of these would take tens of gigabytes."""
    tokens = 80_000 * 16
    documents, window = Mask.documents(np.full(80_000, 16)), Mask.documents([tokens], window=4)
    both = documents & window
    assert both == Mask.documents(np.full(80_000, 16), window=4)
    assert (documents | window).area == documents.area + window.area - both.area
    assert Mask.from_slices(np.tile(documents.slices, (2, 1)), shape=documents.shape) == documents


def test_the_largest_mask():
    tokens = 2**30 - 1
    assert (Mask.causal(tokens) | Mask.documents([1, tokens - 1], causal=False)).area == tokens**2 - tokens + 1


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_tensors_and_arrays_serve_as_lists(device, dtype):
    lengths = torch.tensor([200, 100], dtype=dtype, device=device)
    for given in (lengths, list(lengths), lengths.cpu().numpy(), lengths.cpu().numpy().astype(np.uint64)):
        assert Mask.documents(given, window=lengths[1]) == Mask.documents([200, 100], window=100)
    assert Mask.from_dense(torch.ones(3, 3, dtype=torch.bool, device=device).tril()) == Mask.causal(3)


def test_a_mask_is_immutable():
    slices = np.array([[0, 4, 0, 4, -3, 0]])
    mask = Mask.from_slices(slices, shape=(4, 4))
    slices[0, 5] = 3
    assert mask == Mask.causal(4)
    for copy in (mask, pickle.loads(pickle.dumps(mask))):
        with pytest.raises(ValueError, match="read-only"):
            copy.slices[0, 0] = 1
    with pytest.raises(AttributeError):
        mask.shape = (5, 5)

    boundaries = np.array([0, 1, 4])
    packed = Mask.from_cu_seqlens(boundaries)
    boundaries[1] = 2
    assert packed.positions.tolist() == [0, 0, 1, 2]


def test_equality_is_that_of_the_pairs():
    for seed in range(100):
        rng = np.random.default_rng(seed)
        mask, dense = strategies.random_mask(rng, 20)
        for same in (Mask.from_dense(dense), pickle.loads(pickle.dumps(mask))):
            assert mask == same and hash(mask) == hash(same)
        assert (mask == Mask.from_dense(dense.T)) == np.array_equal(dense, dense.T)
        assert mask != mask.pad(1) and mask != "mask"


@pytest.mark.parametrize("batch", [1, 3, 20])
def test_batches_change_no_slice(batch, monkeypatch):
    def masks():
        rng = np.random.default_rng(batch)
        tall = (rng.random((15, 30)) < 0.5).repeat(rng.integers(1, 5, 15), axis=0)
        return [(Mask.from_dense(tall), tall), *(strategies.random_mask(rng, 40, square=n % 2) for n in range(60))]

    whole = masks()
    monkeypatch.setattr("magi.arrays.BATCH", batch)
    for (wanted, dense), (mask, _) in zip(whole, masks(), strict=True):
        assert_describes(mask, dense)
        assert mask.slices.tolist() == wanted.slices.tolist()
