"""Picks the back end for a call."""

import functools
import warnings
from collections.abc import Set
from typing import cast

from torch import Tensor

from magi.kernels import ampere, hopper, torch_backend, triton
from magi.kernels.interface import Backend, Options, Padding, Paging, RefusingOptions

# Fastest first: the order in which "auto" tries them.
BACKENDS: dict[str, Backend] = {"hopper": hopper, "ampere": ampere, "triton": triton, "torch": torch_backend}
NAMES = ("auto", *BACKENDS)
# So much slower than any kernel that "auto" takes it only if nothing else serves the call.
LAST_RESORT = "torch"


def check_name(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"backend is {name!r}; it must be one of {NAMES}")


def choose(name: str, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Backend:
    """The back end of this name, one of NAMES, if it can serve this call.

    "auto" passes over one whose tiles would be mostly padding, if the kernels of a later one serve the call.
    """
    given, refusals, padding = options.given(), {}, None
    for candidate in BACKENDS if name == "auto" else (name,):
        backend = BACKENDS[candidate]
        if (refusal := _refusal(backend, q, k, v, options, given)) is not None:
            refusals[candidate] = refusal
        elif hasattr(backend, "mostly_pads") and cast("Padding", backend).mostly_pads(k, v, options):
            padding = padding or backend
        elif candidate != LAST_RESORT:
            return backend
        elif padding is None:
            if refusals and q.is_cuda:
                warn_of_torch("attention", tuple(refusals.items()))
            return backend
    if padding is not None:
        return padding
    raise ValueError(f"backend is {name!r}, which cannot serve this call: {refusal}")


def _refusal(backend: Backend, q: Tensor, k: Tensor, v: Tensor, options: Options, given: Set[str]) -> str | None:
    refusal = backend.refusal(q, k, v)
    if refusal is None and (unserved := given - backend.SERVES):
        refusal = f"it has no {' or '.join(sorted(unserved))}"
    if refusal is None and "pages" in given and (unserved := given - cast("Paging", backend).SERVES_WITH_PAGES):
        refusal = f"with pages it has no {' or '.join(sorted(unserved))}"
    if refusal is None and (options.quantize or options.deterministic) and hasattr(backend, "option_refusal"):
        refusal = cast("RefusingOptions", backend).option_refusal(q, k, v, options)
    if refusal is None and options.block:
        refusal = backend.block_refusal(q, v, options)
    return refusal


@functools.cache
def warn_of_torch(function: str, refusals: tuple[tuple[str, str], ...]) -> None:
    """Once for each set of reasons, whatever the filters on warnings are."""
    reasons = " ".join(f"For {name!r}, {refusal}." for name, refusal in refusals)
    warnings.warn(
        f"magi.{function} takes its torch back end, which is exact but many times slower than its kernels. {reasons} "
        'Pass backend="torch" to accept that.',
        stacklevel=1,
    )
