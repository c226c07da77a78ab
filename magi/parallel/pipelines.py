"""What the steps of a pass do to one head chunk's tensors: a method for each step, and the buffers that they share.

The order of the calls is that of magi/planner/steps.py. Dropping a pipeline frees its buffers.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.profiler import record_function

from magi.comm.transport import PendingReduce, Tensors
from magi.comm.two_level import TwoHops, Wait
from magi.kernels import latent
from magi.kernels.interface import Backend, Forward, Options, Overlapping, SmMargin
from magi.kernels.ops import Gradients
from magi.kernels.schedule.stages import HostStages
from magi.parallel.links import Cast, PackingHops
from magi.tensors import accumulator_type


class _Fetching:
    """`hops[i]` brings stage i + 1's part of the other ranks' `own`: their key rows, for values of `v_dim` columns."""

    def __init__(self, hops: Sequence[TwoHops], own: Tensors, v_dim: int) -> None:
        self._hops, self._own, self._v_dim = hops, own, v_dim
        self._keys = _double_buffered(hops, own)
        self._packed: dict[int, Cast] = {}

    def pack(self, stage: int) -> None:
        hops = self._hops[stage - 1]
        assert isinstance(hops, PackingHops), "the routes and the list of steps come from one outline"
        self._packed[stage] = hops.pack(self._own)

    def fetch(self, stage: int) -> Wait:
        cast = self._packed.pop(stage, None) or partial(self._hops[stage - 1].cast, self._own)
        with record_function(f"magi: fetch stage {stage}"):
            return cast(self._keys[stage - 1])


class ForwardPipeline(_Fetching):
    def __init__(self, hops: Sequence[TwoHops], own: Tensors, v_dim: int, open_pass: Callable[[], Forward]) -> None:
        super().__init__(hops, own, v_dim)
        self._open_pass = open_pass

    def prepare(self) -> None:
        self._attention = self._open_pass()

    def attend(self, stage: int, margin: SmMargin | None) -> None:
        rows = self._keys[stage - 1] if stage else self._own
        with record_function(f"magi: forward stage {stage}"):
            self._attention.run(stage, *latent.with_values(rows, self._v_dim), margin=margin)

    def finish(self) -> None:
        self.results = self._attention.finish()


class BackwardPipeline(_Fetching):
    """dk and dv are in the accumulator type if `fp32`, or if other ranks add to them.

    `stages` may have one more than stage 0 and the fetched ones: the early part of stage 0, which is its first keys.
    `wire` is the type in which gradients return, or None for the accumulator type.
    """

    def __init__(
        self,
        hops: Sequence[TwoHops],
        stages: HostStages,
        backend: Backend,
        wire: torch.dtype | None,
        saved: Tensors,
        dout: Tensor,
        dlse: Tensor | None,
        options: Options,
        fp32: bool = False,
    ) -> None:
        q, k, v, out, lse = saved
        super().__init__(hops, latent.key_rows(k, v, options), v.shape[2])
        self._backend, self._inputs, self._stages, self._options = backend, (q, out, lse, dout, dlse), stages, options
        self._accumulator, self._fp32 = accumulator_type(k.dtype), fp32 or bool(hops)
        self._wire, self._early_keys = wire or self._accumulator, len(k) - stages.k_lens[0]
        self._returns: dict[int, PendingReduce] = {}
        # Where returned gradients are added. Stage 0 overwrites the totals, so until `finish` these are separate.
        self._sums: Tensors = ()

    def prepare(self) -> None:
        self._gradients = _double_buffered(self._hops, self._own, self._accumulator)
        self._attention = self._backend.backward(*self._inputs, self._stages, self._options)
        self._totals = _buffers_like(self._own, len(self._own[0]), self._accumulator) if self._fp32 else None

    def overlapping(self) -> Overlapping | None:
        """The back end's pass, if its kernels may run at once. That reorders the sums of dq."""
        attention = self._attention
        return attention if not self._options.deterministic and isinstance(attention, Overlapping) else None

    def attend_early(self, margin: SmMargin | None) -> None:
        self._attend_own(len(self._hops) + 1, slice(self._early_keys), margin)

    def attend(self, stage: int, margin: SmMargin | None) -> None:
        if stage == 0:
            self._own_gradients = self._attend_own(0, slice(self._early_keys, None), margin)
            return
        rows, into = self._keys[stage - 1], self._gradients[stage - 1]
        with record_function(f"magi: backward stage {stage}"):
            latent.key_gradients(self._attention, stage, rows, self._v_dim, into, margin)

    def send_back(self, stage: int) -> Wait:
        with record_function(f"magi: return stage {stage}"):
            self._returns[stage] = self._hops[stage - 1].reduce_in_place(self._gradients[stage - 1], self._wire)
        return self._returns[stage].wait

    def add(self, stage: int) -> None:
        if not self._sums:
            self._sums = tuple(x.zero_() for x in _buffers_like(self._own, len(self._own[0]), self._accumulator))
        self._returns.pop(stage).add_to(self._sums)

    def finish(self) -> None:
        """`results` are complete once every stage's return is added."""
        dq = self._attention.finish()
        if self._totals:
            for total, returned in zip(self._totals, self._sums, strict=False):
                total += returned
            self._sums = self._totals
        dk, dv = latent.dk_and_dv(self._totals or self._own_gradients)
        self.results: Gradients = dq, dk, dv, self._attention.dsink

    def _attend_own(self, stage: int, rows: slice, margin: SmMargin | None) -> Tensors:
        own, into = (tuple(x[rows] for x in side or ()) for side in (self._own, self._totals))
        with record_function("magi: backward stage 0"):
            return latent.key_gradients(self._attention, stage, own, self._v_dim, into or None, margin)


def _buffers_like(own: Tensors, rows: int, dtype: torch.dtype | None) -> Tensors:
    return tuple(x.new_empty(rows, *x.shape[1:], dtype=dtype) for x in own)


def _double_buffered(hops: Sequence[TwoHops], own: Tensors, dtype: torch.dtype | None = None) -> list[Tensors]:
    """Each fetched stage's rows, in one buffer for the odd stages and one for the even ones."""
    sizes = [stage.rows for stage in hops]
    buffers = [_buffers_like(own, max(sizes[first::2]), dtype) for first in range(min(2, len(hops)))]
    return [tuple(x[:rows] for x in buffers[i % 2]) for i, rows in enumerate(sizes)]
