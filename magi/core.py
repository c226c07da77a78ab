"""Loads the native libraries, and says when they cannot be used."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

PATH = Path(__file__).parent / "lib" / "libmagi_core.so"
SM80_PATH = PATH.with_name("libmagi_sm80.so")
SM90_PATH = PATH.with_name("libmagi_sm90.so")
INTERFACE = 16  # See csrc/common/version.h.
_REINSTALL = "`pip install --force-reinstall --no-deps --no-cache-dir .` in magi's source folder"


@functools.cache
def core() -> Any:
    """The functions of bindings.cpp in csrc/common, csrc/schedule, csrc/quantize and csrc/comm/node."""
    import tvm_ffi

    return tvm_ffi.load_module(str(PATH))


@functools.cache
def sm80() -> Any:
    """The functions of csrc/sm80/bindings.cpp."""
    return _load_after_core(SM80_PATH)


@functools.cache
def sm90() -> Any:
    """The functions of csrc/sm90/bindings.cpp and quantize_bindings.cpp."""
    return _load_after_core(SM90_PATH)


def _load_after_core(path: Path) -> Any:
    import tvm_ffi

    core()  # The library links to that.
    return tvm_ffi.load_module(str(path))


def is_hopper(index: int) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(index) == (9, 0)


def serves(device: torch.device) -> bool:
    """Whether the core library can be used, and has code for this device."""
    return refusal(device) is None


def refusal(device: torch.device) -> str | None:
    """Why the core library's kernels cannot run on this device, and what to do about it."""
    if device.type != "cuda" or torch.version.hip:
        return "magi's core library needs an NVIDIA GPU"
    return _gpu_refusal(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _gpu_refusal(index: int) -> str | None:
    capability = torch.cuda.get_device_capability(index)
    dotted = "{}.{}".format(*capability)
    if capability < (7, 5):
        return f"magi's core library needs compute capability 7.5 or later, and cuda:{index} has {dotted}"
    if reason := trouble():
        return reason
    return None if core().has_code(index) else rebuild_advice("core", index)


def rebuild_advice(name: str, index: int) -> str:
    """For a library that has no code for this GPU."""
    dotted = "{}.{}".format(*torch.cuda.get_device_capability(index))
    return (
        f"magi's {name} library was built for compute capability {architectures()}, and cuda:{index} has {dotted}. "
        f"To rebuild it, add {dotted} to TORCH_CUDA_ARCH_LIST, then run {_REINSTALL}"
    )


def architectures() -> str:
    """The compute capabilities that the core library was compiled for, as "8.0, 9.0"."""
    return ", ".join(f"{number // 10}.{number % 10}" for number in core().architectures())


def trouble() -> str | None:
    """Why the core library cannot be used, and what to do about it."""
    return _trouble("core", PATH, core)


def sm80_trouble() -> str | None:
    """The same for the mma.sync kernels."""
    return trouble() or _trouble("sm80", SM80_PATH, sm80)


def sm90_trouble() -> str | None:
    """The same for Hopper's kernels."""
    return trouble() or _trouble("sm90", SM90_PATH, sm90)


def _trouble(name: str, path: Path, load: Callable[[], Any]) -> str | None:
    if path.exists():
        try:
            if load().interface() == INTERFACE:
                core().check_driver()
                return None
            cause = "is from another version of magi"
        except (AttributeError, ImportError, OSError, RuntimeError) as error:
            cause = f"does not load ({error})"
    else:
        cause = "was not built"
    return (
        f"magi's {name} library {cause}. To build it, put nvcc 12.5 or newer on PATH or set CUDA_HOME, leave "
        f"TORCH_CUDA_ARCH_LIST unset or name this GPU in it, then run {_REINSTALL}"
    )
