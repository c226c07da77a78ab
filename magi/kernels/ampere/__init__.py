"""The back end for Turing, Ampere, Ada and consumer Blackwell: the mma.sync kernels of csrc/sm80."""

from torch import Tensor

from magi.kernels import triton
from magi.kernels.ampere import passes
from magi.kernels.ampere.library import PERSISTENT, SERVES, option_refusal, refusal
from magi.kernels.interface import Backward, Options
from magi.kernels.quantizer import combine, measure, quantize_keys
from magi.kernels.schedule.picked import block_refusal
from magi.kernels.schedule.stages import Stages

forward, quantized_forward = passes.Forward, passes.QuantizedForward
rounding_forward = None


def backward(
    q: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, stages: Stages, options: Options
) -> Backward:
    """The kernel adds to dq by atomics, so a deterministic backward is Triton's."""
    return (triton.backward if options.deterministic else passes.Backward)(q, out, lse, dout, dlse, stages, options)


__all__ = [
    "PERSISTENT",
    "SERVES",
    "backward",
    "block_refusal",
    "combine",
    "forward",
    "measure",
    "option_refusal",
    "quantize_keys",
    "quantized_forward",
    "refusal",
    "rounding_forward",
]
