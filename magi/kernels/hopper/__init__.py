"""The back end for Hopper GPUs: the kernels of csrc/sm90, driven by the schedule."""

from torch import Tensor

from magi.kernels import interface
from magi.kernels.hopper.gather import GatherBackward, GatherForward
from magi.kernels.hopper.library import PERSISTENT, SERVES, block_refusal, mostly_pads, refusal
from magi.kernels.hopper.paged import SERVES_WITH_PAGES, paged_forward
from magi.kernels.hopper.passes import Backward, Forward, QuantizedForward, RoundingForward
from magi.kernels.hopper.tuning import is_wide
from magi.kernels.hopper.wide import WideBackward, WideForward
from magi.kernels.interface import Options
from magi.kernels.quantizer import combine, measure, quantize_keys
from magi.kernels.schedule.stages import Stages

quantized_forward, rounding_forward = QuantizedForward, RoundingForward


def forward(q: Tensor, v_dim: int, stages: Stages, options: Options) -> interface.Forward:
    if options.by_token:
        return GatherForward(q, stages, options)
    return (WideForward if is_wide(q.shape[2], v_dim) else Forward)(q, v_dim, stages, options)


def backward(
    q: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, stages: Stages, options: Options
) -> interface.Backward:
    if options.by_token:
        return GatherBackward(q, out, lse, dout, dlse, stages, options)
    return (WideBackward if is_wide(q.shape[2], out.shape[2]) else Backward)(q, out, lse, dout, dlse, stages, options)


__all__ = [
    "PERSISTENT",
    "SERVES",
    "SERVES_WITH_PAGES",
    "backward",
    "block_refusal",
    "combine",
    "forward",
    "measure",
    "mostly_pads",
    "paged_forward",
    "quantize_keys",
    "quantized_forward",
    "refusal",
    "rounding_forward",
]
