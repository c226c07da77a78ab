"""The state with which each linked run starts.

A run maps the state before it to the state after it: `final[r] = transition[r] @ start[r] + state[r]`, where
`start[r]` is its parent's `final`, or 0. The ranks trade these maps by head, so that a rank's traffic does not grow
with the group. Each then solves the recurrence for its heads by pointer jumping: n runs in a row take log2(n) rounds.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from magi.mask.slices import Integers
from magi.parallel.recurrent.by_heads import HeadTrade
from magi.parallel.recurrent.runs import RunForest
from magi.tensors import DeviceCopies, accumulator_type, untraced


class StatePass:
    """One rank's side of the exchange, for states of `heads` heads. It is made without traffic."""

    def __init__(self, forest: RunForest, heads: int, group: ProcessGroup | None) -> None:
        self._trade = HeadTrade(forest.owners[forest.linked], heads, group)
        numbers = np.append(forest.linked.cumsum() - 1, -1)  # Among the linked runs. The last is for parent -1.
        parents = numbers[forest.parents[forest.linked]]
        self._roots = DeviceCopies((parents < 0).reshape(-1, 1, 1, 1))
        self._rounds = [DeviceCopies(ancestors) for ancestors in _rounds(parents)]

    def __call__(self, states: Tensor, transitions: Tensor) -> Tensor:
        """`states` is [runs, heads, k, v], and `transitions` [runs, heads, k, k], or [..., k, 1] if diagonal."""
        dtype = accumulator_type(torch.promote_types(states.dtype, transitions.dtype))
        if not self._rounds:  # No rank has a linked run.
            return states.to(dtype)
        tables = self._roots.on(states.device), [ancestors.on(states.device) for ancestors in self._rounds]
        starts: Tensor = _Starts.apply(states.to(dtype), transitions.to(dtype), self._trade, *tables)  # type: ignore[no-untyped-call]
        return starts


def _rounds(ancestors: Integers) -> list[Integers]:
    """For each round n, every run's ancestor 2^n levels up; or the run itself, if it has none."""
    rounds = []
    while (ancestors >= 0).any():
        rounds.append(np.where(ancestors < 0, np.arange(len(ancestors)), ancestors))
        ancestors = np.where(ancestors < 0, -1, ancestors[ancestors])
    return rounds


class _Starts(torch.autograd.Function):
    """Backward makes the same trades around the transposed recurrence, so it saves nothing of the rounds."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, transitions: Tensor, trade: HeadTrade, roots: Tensor, rounds: list[Tensor]
    ) -> Tensor:
        ctx.tables, ctx.widths = (trade, roots, rounds), [states.shape[-1], transitions.shape[-1]]
        with torch.autocast(states.device.type, enabled=False):
            states, transitions = trade.to_heads(torch.cat([states, transitions], -1)).split(ctx.widths, -1)
            transitions = transitions.masked_fill(roots, 0)
            finals = _solve(states, transitions, rounds, transposed=False)
        starts = finals.index_select(0, rounds[0]).masked_fill(roots, 0)
        ctx.save_for_backward(transitions, starts)
        return trade.to_rows(starts)

    @staticmethod
    @untraced
    @once_differentiable
    def backward(ctx: Any, dstarts: Tensor) -> tuple[Tensor | None, ...]:
        """dfinal[r] is the sum over r's children c of dstart[c] + transition[c]^T @ dfinal[c]."""
        (transitions, starts), (trade, roots, rounds) = ctx.saved_tensors, ctx.tables
        dstarts = trade.to_heads(dstarts).masked_fill_(roots, 0)
        with torch.autocast(starts.device.type, enabled=False):
            from_children = torch.zeros_like(starts).index_add_(0, rounds[0], dstarts)
            dfinals = _solve(from_children, transitions, rounds, transposed=True)
            dtransitions = (dfinals * starts).sum(-1, True) if _is_diagonal(transitions) else dfinals @ starts.mT
            dmaps = torch.cat([dfinals, dtransitions], -1)
        return *trade.to_rows(dmaps).split(ctx.widths, -1), None, None, None


def _solve(sums: Tensor, transitions: Tensor, rounds: list[Tensor], *, transposed: bool) -> Tensor:
    """(I - N)^-1 = (I + N)(I + N^2)(I + N^4)..., where N takes each run's value through its child's transition.

    In round n, `transitions[r]` is the product of those of r and of its next 2^n - 1 ancestors. A root's must be 0. The
    product is then 0 for a run with no further ancestor, so all runs can take every round, which saves launches.
    """
    diagonal = _is_diagonal(transitions)
    times = torch.mul if diagonal else torch.matmul
    for number, ancestors in enumerate(rounds, 1):
        if transposed:
            sums = sums.index_add(0, ancestors, times(transitions if diagonal else transitions.mT, sums))
        else:
            sums = sums + times(transitions, sums.index_select(0, ancestors))
        if number < len(rounds):
            transitions = times(transitions, transitions.index_select(0, ancestors))
    return sums


def _is_diagonal(transitions: Tensor) -> bool:
    return transitions.shape[-1] == 1
