"""Attention under a plan, on each transport. The other tests of this folder leave the choice to "auto"."""

import pytest
import torch

import magi
from magi import Mask
from tests.comm.wires import NATIVE, Wire, params
from tests.parallel import cases

MASK = Mask.documents([600, 37, 131])


def _cases(wire):
    kinds = ("stages", "uneven-heads", "more-ranks-than-key-heads", "bf16-wire", "one-queue")
    listed = [cases.of_kind(kind, MASK) for kind in kinds]
    return [case._replace(arguments=case.arguments | wire.arguments) for case in listed]


def _run(group, device, wire):
    return cases.run_cases(group, device, _cases(wire))


@pytest.mark.parametrize("wire", params(*NATIVE, Wire("cuda", "torch"), Wire("cuda", "torch", 2)))
def test_results_and_gradients_match(wire):
    for case, shares in zip(_cases(wire), zip(*wire.run(4, _run), strict=True), strict=True):
        case.check(cases.assemble(shares), MASK.to_dense())


def test_a_bad_transport_is_named():
    with pytest.raises(ValueError, match="transport is 'nccl', but must be one of"):
        magi.plan(MASK, heads=(1, 1), head_dim=8, transport="nccl")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_native_raises_where_it_cannot_run_even_without_traffic():
    with pytest.raises(RuntimeError, match=r"transport is 'native'.*no GPU"):
        magi.plan(MASK, heads=(1, 1), head_dim=8, transport="native")
