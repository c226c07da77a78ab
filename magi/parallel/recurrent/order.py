"""Checks the arguments of a plan's methods for layers that need tokens in order, and keeps their routes."""

from collections.abc import Callable
from functools import cache, cached_property, partial

import numpy as np
import torch
from torch import Tensor

from magi.mask import Mask, checks
from magi.parallel.recurrent.by_heads import HeadTrade, own_heads
from magi.parallel.recurrent.halo import Halo
from magi.parallel.recurrent.runs import LocalRuns, RunForest
from magi.parallel.recurrent.states import StatePass
from magi.parallel.sharding import Checking, Sharding
from magi.planner.geometry import offsets
from magi.tensors import unobserved


class TokenOrder:
    def __init__(self, mask: Mask, sharding: Sharding) -> None:
        self._mask, self._sharding = mask, sharding
        placement, group = sharding.placement, sharding.group
        self._token_trade = cache(lambda heads: HeadTrade(placement.owners.repeat(placement.lengths), heads, group))

    def runs(self) -> LocalRuns:
        edges, linked = offsets(self._forest.lengths[self._own]), self._forest.linked[self._own]
        with unobserved():
            return LocalRuns(torch.from_numpy(edges), torch.from_numpy(linked))

    def halo(self, x: Tensor, rows: int, checking: Checking) -> Tensor:
        with checking as equal:
            equal |= self._sharding.checked_rows(x, 0)
            equal["rows"] = rows = checks.count("rows", rows)
            halo = self._halo(rows)
        return halo(x)

    def pass_state(self, states: Tensor, transitions: Tensor, checking: Checking) -> Tensor:
        with checking as equal:
            _check_maps(states, transitions, self._linked_count)
            equal |= _form("states", states) | _form("transitions", transitions)
        if transitions.ndim < 4:
            diagonals = transitions[..., None] if transitions.ndim == 2 else transitions
            transitions = diagonals.expand(states.shape[:3])[..., None]
        return self._state_pass(states.shape[1])(states, transitions)

    def to_heads(self, x: Tensor, checking: Checking) -> Tensor:
        with checking as equal:
            equal |= self._sharding.checked_rows(x, 0)
            if x.ndim < 2:
                raise ValueError(f"x has shape {list(x.shape)}, but must be [tokens, heads, ...]")
        return self._token_trade(x.shape[1]).to_heads(x)

    def to_tokens(self, x: Tensor, heads: int, checking: Checking) -> Tensor:
        with checking as equal:
            own = own_heads(checks.count("heads", heads), self._sharding.group)
            shape = self._sharding.tokens, own.stop - own.start
            if _tensor("x", x).shape[:2] != shape:
                raise ValueError(
                    f"x has shape {list(x.shape)}, but must have all {shape[0]} tokens and this rank's {shape[1]} of "
                    f"the {heads} heads"
                )
            equal |= {"heads": int(heads)} | _form("x", x, first=2)
        return self._token_trade(int(heads)).to_rows(x)

    @cached_property
    def _forest(self) -> RunForest:
        return RunForest(self._mask.previous, self._sharding.placement)

    @cached_property
    def _own(self) -> np.ndarray:
        return np.flatnonzero(self._forest.owners == self._sharding.rank)

    @cached_property
    def _linked_count(self) -> int:
        return int(self._forest.linked[self._own].sum())

    @cached_property
    def _halo(self) -> Callable[[int], Halo]:
        return cache(partial(Halo, self._forest, group=self._sharding.group))

    @cached_property
    def _state_pass(self) -> Callable[[int], StatePass]:
        return cache(partial(StatePass, self._forest, group=self._sharding.group))


def _tensor(name: str, x: object) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}, but must be a tensor")
    return x


def _form(name: str, x: Tensor, first: int = 1) -> dict[str, object]:
    """What must be equal on all ranks, whose tensors differ in the dims before `first`."""
    return {f"the type of {name}": str(x.dtype), f"the last dims of {name}": list(x.shape[first:])}


def _check_maps(states: Tensor, transitions: Tensor, linked: int) -> None:
    for name, x in ("states", states), ("transitions", transitions):
        if not _tensor(name, x).is_floating_point():
            raise TypeError(f"{name} has type {x.dtype}, but must be floating point")
    if states.ndim != 4 or len(states) != linked:
        raise ValueError(
            f"states has shape {list(states.shape)}, but must be [runs, heads, k, v], "
            f"for this rank's {linked} linked runs"
        )
    runs, heads, k, _ = states.shape
    shapes = [[runs, heads, k, k], [runs, heads, k], [runs, heads]]
    if list(transitions.shape) not in shapes:
        raise ValueError(f"transitions has shape {list(transitions.shape)}, but must have one of {shapes}")
    if transitions.device != states.device:
        raise ValueError(
            f"transitions is on {transitions.device}, but must be on the device of states, {states.device}"
        )
