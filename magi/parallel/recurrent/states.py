"""The state with which each linked run starts.

A run maps the state before it to the state after it. So a root starts with 0, and a run with the parent p with
`start = transition[p] @ start[p] + state[p]`. The ranks trade these maps by head, so that a rank's traffic does not
grow with the group. Each then solves the recurrence for its heads by pointer jumping: n runs in a row take log2(n)
rounds. The tensors are small, so the time is the host's, and every operator counts.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from magi.parallel.recurrent.by_heads import HeadTrade
from magi.parallel.recurrent.runs import RunForest
from magi.tensors import ByPlace, accumulator_type, never_skipped, unobserved, untraced, upload


class _Ancestry(NamedTuple):
    """By entry of the trade, which is one head of one run. A root is its own parent."""

    roots: Tensor
    """[entries, 1, 1]: whether an entry is a root,"""
    after_roots: Tensor
    """and whether its parent is one."""
    parents: Tensor
    rounds: tuple[Tensor, ...]
    """For each round n, the ancestors 2^n levels up."""


class StatePass:
    """One rank's side of the exchange, for states of `heads` heads. It is made without traffic."""

    def __init__(self, forest: RunForest, heads: int, group: ProcessGroup | None) -> None:
        self._trade = HeadTrade(forest.owners[forest.linked], heads, group)
        runs = np.flatnonzero(forest.linked)
        self._parents = runs.searchsorted(np.where(forest.parents[runs] < 0, runs, forest.parents[runs]))
        self._ancestries: ByPlace[_Ancestry] = ByPlace()

    def __call__(self, states: Tensor, transitions: Tensor) -> Tensor:
        """`states` is [runs, heads, k, v], and `transitions` [runs, heads, k, k], or [..., k, 1] if diagonal."""
        dtype = accumulator_type(torch.promote_types(states.dtype, transitions.dtype))
        if not len(self._parents):  # No rank has a linked run.
            return states.to(dtype, copy=True)
        ancestry = self._ancestries.get(states.device, partial(self._ancestry, states.device))
        starts: Tensor = _Starts.apply(states.to(dtype), transitions.to(dtype), self._trade, ancestry)  # type: ignore[no-untyped-call]
        return starts

    def _ancestry(self, device: torch.device) -> _Ancestry:
        entries = self._trade.entries
        parents = np.empty(entries.size, np.int64)
        parents[entries] = entries[self._parents]
        roots, ancestors, rounds = parents == np.arange(len(parents)), parents, []
        while not roots[ancestors].all():
            rounds.append(upload(ancestors, device))
            ancestors = ancestors[ancestors]
        flags = roots[:, None, None]
        return _Ancestry(upload(flags, device), upload(flags[parents], device), upload(parents, device), tuple(rounds))


class _Starts(torch.autograd.Function):
    """Backward makes the same trades around the transposed recurrence, so it saves nothing of the rounds."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, transitions: Tensor, trade: HeadTrade, ancestry: _Ancestry) -> Tensor:
        ctx.tables, ctx.widths = (trade, ancestry), [states.shape[-1], transitions.shape[-1]]

        def find() -> tuple[Tensor]:
            ends, steps = trade.send(torch.cat([states, transitions], -1)).split_with_sizes(ctx.widths, -1)
            # A run's step is its parent's transition. Its start is its parent's state, until `_solve` adds the rest.
            starts = ends.index_select(0, ancestry.parents).masked_fill_(ancestry.roots, 0)
            steps = steps.index_select(0, ancestry.parents).masked_fill_(ancestry.after_roots, 0)
            _solve(starts, steps, ancestry.rounds, transposed=False)
            ctx.save_for_backward(starts, steps)
            return (trade.send_back(starts).contiguous().detach(),)  # Autograd would refuse writes to a view.

        return never_skipped(find)[0]

    @staticmethod
    @untraced
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """dstate[p] is the sum over p's children c of dstart[c], which gains transition[c]^T @ dstate[c]."""
        if torch.is_grad_enabled():
            raise RuntimeError("pass_state has no second derivative, so its backward cannot take create_graph=True")
        (starts, steps), (trade, ancestry) = ctx.saved_tensors, ctx.tables
        with unobserved():
            dstarts = trade.send(gradient)
            _solve(dstarts, steps, ancestry.rounds, transposed=True)
            dmaps = starts.new_zeros(*starts.shape[:2], sum(ctx.widths))
            dstates, dtransitions = dmaps.split_with_sizes(ctx.widths, -1)
            dstates.index_add_(0, ancestry.parents, dstarts.masked_fill_(ancestry.roots, 0))
            if _is_diagonal(steps):
                torch.sum(dstates * starts, -1, keepdim=True, out=dtransitions)
            else:
                dtransitions.baddbmm_(dstates, starts.mT)
            return *trade.send_back(dmaps).split_with_sizes(ctx.widths, -1), None, None


def _solve(sums: Tensor, steps: Tensor, rounds: tuple[Tensor, ...], *, transposed: bool) -> None:
    """Multiplies `sums` by (I - N)^-1 = (I + N)(I + N^2)(I + N^4)..., where N takes a run's start to its children's.

    In round n, `steps[r]` leads to r from its ancestor 2^n levels up. Steps from a root must be 0. A run with no
    further ancestor then adds nothing, so all runs can take every round, which saves launches.
    """
    diagonal = _is_diagonal(steps)
    times, add_product = (torch.mul, Tensor.addcmul_) if diagonal else (torch.bmm, Tensor.baddbmm_)
    with torch._C._DisableAutocast():
        for number, ancestors in enumerate(rounds, 1):
            if transposed:
                sums.index_add_(0, ancestors, times(steps if diagonal else steps.mT, sums))
            else:
                add_product(sums, steps, sums.index_select(0, ancestors))
            if number < len(rounds):
                steps = times(steps, steps.index_select(0, ancestors))


def _is_diagonal(steps: Tensor) -> bool:
    return steps.shape[-1] == 1
