"""The CUDA passes before an 8-bit forward, against their arithmetic in torch and against each other.

Without a GPU, they run in the emulator.
"""

import pytest
import torch

from magi import Mask
from magi.kernels import quantizer, rounding
from magi.kernels.hopper import quantizer as tiling
from magi.kernels.interface import BYTES, Scales
from magi.kernels.quantization import STATISTICS, HostDocuments
from magi.kernels.schedule.stages import HostStages
from tests.test_quantize import draw

MASK = Mask.documents([300, 9, 1, 40, 131]).pad(5)
# Full, ragged and empty tiles, within a document and over several.
EDGES = [0, 0, 128, 256, 300, 350, 351, 351, 479, 486]
CASES = [
    ("int8", 128, torch.bfloat16),
    ("int8", 64, torch.half),
    ("fp8", 128, torch.half),
    ("fp8", 64, torch.bfloat16),
]
each_case = pytest.mark.parametrize(("quantize", "dim", "dtype"), CASES, ids=str)


def inputs(dim, dtype, device):
    """k and v with other strides than their shape's, and NaN in the keys that no query sees."""
    stages = HostStages([MASK])
    documents = HostDocuments(stages).tables(stages, torch.device(device))
    rows = documents.key_rows.clone()
    rows[70:140] = rows[400] = 0
    k, v = (x.to(device) for x in draw(MASK.shape, (2, 2), dim, dtype)[0][1:])
    k[17] *= 30
    k[rows == 0] = v[rows == 0] = torch.nan
    return k.transpose(0, 1).contiguous().transpose(0, 1), torch.cat([v, v], 2)[..., dim:], documents, rows


def measured(passes, k, v, documents, rows):
    _, heads, dim = k.shape
    table = k.new_empty(len(documents.short), heads, 2 * dim + 8, dtype=torch.bfloat16)
    parts = k.new_empty(documents.parts, heads, STATISTICS, dim, dtype=torch.float32)
    passes.measure(k, v, rows, documents.chunks, table, parts)
    passes.combine(parts, documents.combines, table, parts[:0])
    return Scales(table, rows), parts


@each_case
def test_statistics_and_bytes_are_those_of_torch(gpu, quantize, dim, dtype):
    k, v, documents, rows = inputs(dim, dtype, gpu)
    (scales, parts), (true_scales, true_parts) = (measured(x, k, v, documents, rows) for x in (quantizer, rounding))
    assert len(parts) == 5
    torch.testing.assert_close(parts, true_parts, rtol=1e-4, atol=1e-5)
    (by_channel, reach), (true_by_channel, true_reach) = (x.table.split(2 * dim, 2) for x in (scales, true_scales))
    torch.testing.assert_close(by_channel, true_by_channel, rtol=2**-7, atol=1e-4)
    torch.testing.assert_close(reach.view(torch.float32), true_reach.view(torch.float32), rtol=2**-7, atol=0)

    found, true = (x.quantize_keys(k, v, scales, documents.short, BYTES[quantize]) for x in (quantizer, rounding))
    torch.testing.assert_close(found[2], true[2], rtol=1e-5, atol=0)
    for own, wanted in zip(found[:2], true[:2], strict=True):
        # Only a rounding that tips may differ, and then by one step.
        assert (rounding.widened(own) != rounding.widened(wanted)).float().mean() < 0.01
        torch.testing.assert_close(rounding.widened(own), rounding.widened(wanted), rtol=1 / 8, atol=1)


def test_many_parts_are_combined_as_in_torch(gpu):
    parts = torch.randn(107, 2, STATISTICS, 64, generator=torch.Generator().manual_seed(0)).to(gpu)
    parts[:, :, 4].abs_()
    parts[:, :, 2:4] -= 9  # So that every maximum is negative.
    combines = torch.tensor([[0, 1, ~0], [1, 33, ~1], [33, 107, ~2]], dtype=torch.int32, device=gpu)
    found, true = parts.new_zeros(2, 3, *parts.shape[1:])
    scales = parts.new_zeros(1, 2, 2 * 64 + 8, dtype=torch.bfloat16)
    quantizer.combine(parts, combines, scales, found)
    rounding.combine(parts, combines, scales, true)
    torch.testing.assert_close(found, true)


@each_case
def test_one_pass_gives_the_bits_of_two(gpu, quantize, dim, dtype):
    k, v, documents, rows = inputs(dim, dtype, gpu)
    k[305, 0, 3], v[305, 1, 5], v[320, 0, 7] = torch.nan, torch.inf, torch.nan
    scales, _ = measured(quantizer, k, v, documents, rows)
    edges, arguments = torch.tensor(EDGES, dtype=torch.int32, device=gpu), (scales, documents.short, BYTES[quantize])
    by_key = quantizer.quantize_keys(k, v, *arguments)
    found = tiling.quantize_tiles(k, v, *arguments, edges, 128)
    torch.testing.assert_close(found, tiling.tile_keys(by_key, edges, 128, in_place=False), rtol=0, atol=0)

    # Each 16 keys are in the order 0, 1, 8, 9, 2, 3 and so on.
    tiles = found[1].view(-1, dim, 2, 8, 4, 2, 2).permute(0, 3, 5, 4, 6, 2, 1).flatten(1, 4)
    for tile, start, stop in zip(tiles, EDGES, EDGES[1:], strict=False):
        assert torch.equal(tile[: stop - start], by_key[1][start:stop]) and not tile[stop - start :].any()
