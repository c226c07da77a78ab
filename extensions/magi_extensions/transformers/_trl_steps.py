"""The part of `ContextParallelMixin` for TRL's trainers, whose losses need whole batches."""

# mypy: disable-error-code="import-untyped"

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn

from magi_extensions.transformers._evaluation import FILLER, joined_rows
from magi_extensions.transformers._trl_calls import whole_batch_calls
from magi_extensions.transformers._trl_trainers import DPO, SFT

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


class TrlSteps(_Trainer):  # type: ignore[misc]
    """The base of `ContextParallelMixin`, which gives it the groups of ranks, `_prepare_share` and `_count_labels`."""

    @contextlib.contextmanager
    def _whole_batches(
        self, is_filler: bool = False, gathers: tuple[str, ...] = ("gather", "gather_for_metrics")
    ) -> Iterator[None]:
        """Meanwhile TRL sees a replica as one process: its models take whole batches, and `gathers` join replicas."""

        def prepare_share(model: nn.Module, batch: dict[str, Any]) -> Any:
            # The hooks sit inside DDP, but `prepare` must see whether DDP waits for a vision tower.
            wrapped = self.model_wrapped if model is self.model else model
            return self._prepare_share(wrapped, batch | {FILLER: is_filler})

        def join(x: Tensor) -> Tensor:
            return joined_rows(torch.atleast_1d(x.detach())[: 0 if is_filler else None], self._replicas)

        # Under dropout or NEFTune, each row's prompt has noise of its own.
        shares_prompts = self._trl == DPO and self.args.disable_dropout and self.neftune_noise_alpha is None
        with contextlib.ExitStack() as stack:
            for model in (self.model, getattr(self, "ref_model", None)):
                if model is not None:
                    stack.enter_context(whole_batch_calls(model, prepare_share, shares_prompts))
            for name in gathers if self._cp_mesh is not None else ():
                stack.enter_context(patch.object(self.accelerator, name, partial(recursively_apply, join)))
            yield

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """`DPOTrainer`'s pass over a data set. It needs `gather_for_metrics` to cut off the last batches' filling."""
        self._set_up()
        with self._whole_batches(gathers=("gather",)):
            return super()._precompute_ref_logps(*args, **kwargs)

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if self._trl == SFT and num_items_in_batch is None and not self.model_accepts_loss_kwargs:
            # TRL would take a mean for each replica. Given a count, it divides the router's loss by the step's batches.
            with patch.object(self, "current_gradient_accumulation_steps", 1, create=True):
                return super().compute_loss(model, inputs, return_outputs, self._count_labels([inputs]))
        return super().compute_loss(model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch)

    def _trl_prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], *options: Any
    ) -> tuple[Tensor | None, Tensor | None, Any]:
        is_filler = inputs.pop(FILLER, False)
        count = self._count_labels([inputs])
        with (
            self._whole_batches(is_filler),
            # TRL passes no count in evaluation. Given one, it divides the router's loss by the accumulated batches.
            patch.object(self, "compute_loss", partial(self.compute_loss, num_items_in_batch=count)),
            patch.object(self, "current_gradient_accumulation_steps", 1, create=True),
        ):
            loss, logits, labels = super().prediction_step(model, inputs, *options)
        return self._mean_over_ranks(loss), logits, labels
