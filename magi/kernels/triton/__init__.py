# mypy: disable-error-code="import-untyped"
"""The back end for any GPU that Triton serves. Triton is imported by the first call on a GPU, and not before."""

import functools

import torch
from torch import Tensor

from magi.kernels.interface import Backward, Forward, Options, Pair, Requests
from magi.kernels.schedule import picked
from magi.kernels.schedule.stages import Stages
from magi.kernels.triton import tuning

OLDEST = "3.6"
PERSISTENT = False
SERVES_WITH_PAGES = frozenset({"pages", "softcap", "deterministic", "alibi_slopes", "sink", "max_logits"})
SERVES = SERVES_WITH_PAGES | {"dropout", "indices"}


def forward(q: Tensor, v_dim: int, stages: Stages, options: Options) -> Forward:
    from magi.kernels.triton import gather_passes, passes

    if options.by_token:
        return gather_passes.Forward(q, v_dim, stages, options)
    return passes.Forward(q, v_dim, picked.narrowed(stages, options), options)


def backward(
    q: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, stages: Stages, options: Options
) -> Backward:
    from magi.kernels.triton import gather_passes, passes

    if options.by_token:
        return gather_passes.Backward(q, out, lse, dout, dlse, stages, options)
    return passes.Backward(q, out, lse, dout, dlse, picked.narrowed(stages, options), options)


def paged_forward(q: Tensor, k: Tensor, v: Tensor, requests: Requests, options: Options) -> Pair:
    from magi.kernels.triton import paged

    return paged.forward(q, k, v, requests, options)


def refusal(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    if not q.is_cuda:
        return f"q is on {q.device}; it needs a GPU"
    return tuning.gpu(q.device).refusal(q.dtype, q.shape[2], v.shape[-1]) or _library_refusal()


def block_refusal(q: Tensor, v: Tensor, options: Options) -> str | None:
    if options.by_token or not (reason := picked.block_refusal(q, v, options)):
        return None
    return f"{reason}, or query blocks of 1"


@functools.cache
def _library_refusal() -> str | None:
    try:
        import triton
    except (ImportError, OSError) as error:
        return f"Triton does not load ({error}); it needs triton {OLDEST} or newer"
    if torch.torch_version.TorchVersion(triton.__version__) < OLDEST:
        return f"Triton has version {triton.__version__}; it needs {OLDEST} or newer"
    if triton.knobs.runtime.interpret:
        return "TRITON_INTERPRET is set, and Triton's interpreter gets bf16 wrong; it needs the variable unset"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton builds its launcher here, and fails in many ways without a C compiler.
        return f"Triton cannot start ({error}); it needs a C compiler and Python's headers"
    return None
