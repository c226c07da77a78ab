"""What the planner assumes about the machines."""

import json
import math
import os
from collections import Counter
from dataclasses import dataclass, fields, replace
from numbers import Real
from pathlib import Path
from typing import Any, Literal, Self

from magi.mask import checks

FILE_VERSION = 1  # Of the file that `magi doctor --save` writes and `Cluster.load` reads.


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """The cost model's rates, and the limits on transfers. The defaults describe Hopper GPUs with a network link each.

    The rates steer the planner's choices, and never the result. The kernels' are an H200's, at its power limit.

    Args:
        forward_tflops: the kernel's rate on visible pairs, counting 4 x head_dim operations a pair and head.
        backward_tflops: the same for backward, counting 10 x head_dim.
        memory_gbps: a GPU's memory bandwidth, in GB/s read and written.
        node_gbps: what a GPU can send, and also receive, within its node, in GB/s.
        network_gbps: the same between nodes.
        sm_gbps: what one SM can gather and send, in GB/s.
        launch_us: the fixed cost of a kernel or a transfer, in microseconds.
        spare_sms: the SM margin: SMs that a kernel leaves to the transport while a transfer is in flight.
        buffer_bytes: the most keys and values that a rank receives or sends in one stage, at 2 bytes an element.
        wire: the type in which the keys' gradients travel: "wide" is at least fp32, "input" that of k and v.
        timeout: the seconds that the native transport waits for another rank; `None` means the group's own timeout.
        one_queue: whether a GPU's streams share one hardware queue; `None` means if CUDA_DEVICE_MAX_CONNECTIONS is 1.
    """

    forward_tflops: float = 730
    backward_tflops: float = 685
    memory_gbps: float = 3000
    node_gbps: float = 270
    network_gbps: float = 27.5
    sm_gbps: float = 29
    launch_us: float = 20
    spare_sms: int = 8
    buffer_bytes: int = 2**29
    wire: Literal["wide", "input"] = "wide"
    timeout: float | None = None
    one_queue: bool | None = None

    def __post_init__(self) -> None:
        numbers = [field.name for field in fields(self) if field.type is float]
        if self.timeout is not None:
            numbers.append("timeout")
        for name in numbers:
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Real):
                raise TypeError(f"{name} is {value!r}, but must be a number")
            if not (0 <= float(value) < math.inf and (value or name == "launch_us")):
                raise ValueError(f"{name} is {value}, but must be positive and finite")
            # Ranks compare their clusters by text, so 270 and 270.0 must read alike.
            object.__setattr__(self, name, float(value))
        object.__setattr__(self, "spare_sms", checks.count("spare_sms", self.spare_sms))
        object.__setattr__(self, "buffer_bytes", checks.whole("buffer_bytes", self.buffer_bytes))
        if self.buffer_bytes < 1:
            raise ValueError(f"buffer_bytes is {self.buffer_bytes}, but must be at least 1")
        if self.wire not in ("wide", "input"):
            raise ValueError(f"wire is {self.wire!r}, but must be 'wide' or 'input'")
        if not isinstance(self.one_queue, bool | None):
            raise TypeError(f"one_queue is {self.one_queue!r}, but must be True, False or None")

    @property
    def margin_gbps(self) -> float:
        """What the SMs of a transfer can gather and send. It has at least one."""
        return self.sm_gbps * max(1, self.spare_sms)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **changes: Any) -> Self:
        """Reads a file from `magi doctor --save`: a JSON object with `"version": 1` and any of the fields.

        Fields that it lacks keep their defaults, and `changes` override it.
        """
        try:
            found = json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
            if not isinstance(found, dict):
                raise TypeError(f"it holds a {type(found).__name__}, but must hold a JSON object")
            if (version := found.pop("version", None)) != FILE_VERSION:
                raise ValueError(f"its version is {version!r}, but this magi reads only version {FILE_VERSION}")
            names = [field.name for field in fields(cls)]
            if unknown := [name for name in found if name not in names]:
                raise ValueError(f"it has {unknown[0]!r}, which is none of {names}")
            cluster = cls(**found)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"cannot load a Cluster from the JSON file {str(path)!r}: {error}") from None
        return replace(cluster, **changes)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(f"it has {repeated[0]!r} more than once")
    return dict(pairs)
