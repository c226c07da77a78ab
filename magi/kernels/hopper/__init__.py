"""The back end for Hopper GPUs: the kernels of csrc/attention, driven by the schedule."""

from magi.kernels.hopper.library import refusal
from magi.kernels.hopper.passes import Backward, Forward
from magi.kernels.hopper.quantizer import quantize_keys, settle, survey

forward, backward = Forward, Backward

__all__ = ["backward", "forward", "quantize_keys", "refusal", "settle", "survey"]
