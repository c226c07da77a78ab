"""A mixin that runs `Trainer`'s context parallelism on magi."""

# mypy: disable-error-code="import-untyped"

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import LabelSmoother
from transformers.trainer_utils import seed_worker

from magi_extensions.transformers import _images, _models
from magi_extensions.transformers._batches import prepare
from magi_extensions.transformers._evaluation import FILLER, LockstepBatches, without_filler
from magi_extensions.transformers._masked_lm import MaskedLabels
from magi_extensions.transformers._packing import Packing
from magi_extensions.transformers._trainer_settings import check_settings
from magi_extensions.transformers._trl_steps import TrlSteps
from magi_extensions.transformers._trl_trainers import DPO, served_trainer


class ContextParallelMixin(TrlSteps):
    """List it before `Trainer`, or a subclass of it, and set `parallelism_config=ParallelismConfig(cp_size=...)`.

    Each `cp_size` neighbouring ranks then share their batches. To accelerate, all ranks are data-parallel, under DDP
    or FSDP as usual: averaging their gradients is all that magi needs.

    `plan_options` are for `magi.plan`. A collator may put a `Mask` into its batch, as "magi_mask".

    Of TRL's trainers it serves `SFTTrainer` and `DPOTrainer`. Their `compute_loss` gets whole batches.
    """

    def __init__(self, *args: Any, plan_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self._trl, self._is_set_up = served_trainer(type(self)), False
        self.plan_options = dict(plan_options or {})
        if taken := self.plan_options.keys() & {"mask", "total"}:
            raise ValueError(f"plan_options holds {min(taken)}, which belongs to each batch and not to magi.plan")
        super().__init__(*args, **kwargs)
        self._set_up()

    def _set_up(self) -> None:
        """Checks the settings and groups the ranks, once. `DPOTrainer` may need that before its `__init__` returns."""
        if self._is_set_up:
            return
        self._is_set_up = True
        options, accelerator, size = self.args, self.accelerator, self.get_cp_size()
        self._shifts = not _models.is_masked_lm(type(_models.checked_model(self.model)))
        check_settings(self, self._trl)
        if options.world_size % size:
            raise ValueError(f"cp_size is {size}, but must divide the number of ranks, {options.world_size}")

        self._cp_mesh: DeviceMesh | None = None
        if size > 1:
            shape = options.world_size // size, size
            mesh = init_device_mesh(options.device.type, shape, mesh_dim_names=("dp_shard", "cp"))
            self._cp_mesh, self._replicas = mesh["cp"], mesh.get_group("dp_shard")
            # Loaders that outlive an evaluation keep their workers.
            self._real_samples: WeakKeyDictionary[DataLoader[Any], DataLoader[Any]] = WeakKeyDictionary()
            # Only the data loaders see this mesh. They then give the ranks along "cp" the same batches.
            accelerator._prepare_device_mesh = lambda: mesh
            accelerator.dataloader_config.dispatch_batches = False
            if options.device.type == "cpu":
                # Samplers draw from the same generator as dropout, which draws more on a rank with more tokens.
                accelerator.rng_types = [*accelerator.rng_types, "torch"]

    def get_cp_size(self) -> int:
        return 1 if self.args.parallelism_config is None else int(self.args.parallelism_config.cp_size)

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        """Hides the context-parallel ranks from accelerate, which would refuse windows and replace the masks."""
        arguments: dict[str, Any] = super()._build_accelerator_args(**kwargs)
        config = arguments.get("parallelism_config")
        if config is not None and config.cp_size > 1:
            if config.tp_size > 1:
                raise ValueError(f"tp_size is {config.tp_size}, but ContextParallelMixin needs 1")
            hybrid = type(config)(config.dp_replicate_size, config.dp_shard_size * config.cp_size, cp_size=1)
            arguments["parallelism_config"] = hybrid if config.dp_replicate_size > 1 else None
        return arguments

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> float | None:
        """None for a model that declines a count, such as Qwen3-VL. `Trainer` then averages the means of a step."""
        return self._count_labels(batch_samples) if self.model_accepts_loss_kwargs else None

    def _count_labels(self, batch_samples: list[Any]) -> float | None:
        """Counts the labels of whole batches, before they are dispatched. FSDP would round a tensor, but no float."""
        if self._trl == DPO:  # Its loss is a mean over pairs.
            return None
        # Not by `Trainer`'s own method: its releases differ in whether they divide the count by cp_size.
        packings = [Packing(batch, shifts=self._shifts) for batch in batch_samples]
        if all(x.targets is None for x in packings):
            return None
        count = torch.tensor(sum(x.count_labels() for x in packings), device=self.args.device)
        if self.args.average_tokens_across_devices and self.args.world_size > 1:
            dist.all_reduce(count)
        # A sum over ranks counts each label cp_size times. Without that sum, each rank's loss lacks that factor.
        # Under TRL each rank's loss has all of its replica's labels, which makes up for both.
        return max(int(count), 1) / (1 if self._trl else self.get_cp_size())

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        inner = getattr(loader, "base_dataloader", loader)
        if getattr(seeding := inner.worker_init_fn, "func", None) is seed_worker:
            # What is random in a sample must be the same on all ranks of its replica.
            inner.worker_init_fn = partial(seeding, rank=self.args.process_index // self.get_cp_size())
        return loader

    def _prepare_share(self, model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
        """`prepare`, with a router's loss that spans the same replicas as the mean over the labels does."""
        batch = dict(batch)
        is_filler = batch.pop(FILLER, False)
        spans_replicas, total = self.args.average_tokens_across_devices and self.args.world_size > 1, None
        if spans_replicas and not (self._trl or self.model_accepts_loss_kwargs):
            # `Trainer` will pass no count, so the mean over all replicas' labels is set here.
            total = (self._count_labels([batch]) or 0) * self.get_cp_size() / self.args.world_size
        local = prepare(batch, model, self._cp_mesh, total=total, **self.plan_options)
        if spans_replicas:
            local["magi_share"]._router_group = dist.group.WORLD
        if is_filler:
            local["magi_share"]._router_weights.zero_()
        if self.neftune_noise_alpha is not None and "input_ids" in batch and model.training:
            # NEFTune divides its noise by the root of the length that it sees: this rank's tokens, and not a row's.
            ratio = local["magi_share"]._positions.shape[-1] / batch["input_ids"].shape[1]
            embeddings = _models.inner_model(model).get_input_embeddings()
            embeddings.neftune_noise_alpha = self.neftune_noise_alpha * ratio**0.5
        return local

    def _prepare_context_parallel_inputs(
        self, model: nn.Module, inputs: dict[str, Any]
    ) -> tuple[Callable[[], Any], dict[str, Any]]:
        if self._trl:
            return self._whole_batches, inputs
        return contextlib.nullcontext, self._prepare_share(model, inputs)

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """This rank's loss. Its mean over all ranks is the loss of one process that has all replicas' batches."""
        if self._trl:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        options, smoother = self.args, self.label_smoother
        with contextlib.ExitStack() as stack:
            if options.average_tokens_across_devices and num_items_in_batch is not None:
                # Trainer would multiply the whole loss by the ranks, and with it a regulariser such as AdaLoRA's.
                num_items_in_batch = num_items_in_batch / options.world_size
                stack.enter_context(patch.object(options, "average_tokens_across_devices", False))
            inputs, is_masked = dict(inputs), isinstance(inputs.get("labels"), MaskedLabels)
            count: Any = inputs.get("num_items_in_batch") if num_items_in_batch is None else num_items_in_batch
            if is_masked:
                inputs["labels"] = MaskedLabels.of(inputs["labels"], count)
            if smoother is not None and (is_masked or "shift_labels" in inputs):
                targets = inputs["labels"] if is_masked else inputs.pop("shift_labels")
                smoothed = partial(smoother, labels=targets, num_items_in_batch=count)
                stack.enter_context(patch.object(self, "label_smoother", lambda outputs, *_, **__: smoothed(outputs)))
            return super().compute_loss(
                model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
            )

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        loss = super().training_step(model, *args, **kwargs)
        if self.accelerator.sync_gradients and self.args.world_size > 1:
            _images.drop_blank_gradients(_models.inner_model(model), self.args.device)
        return loss

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor | None, Tensor | None, Any]:
        """The loss, the logits and the labels of the whole batch, on each of its ranks."""
        inputs = self._prepare_inputs(inputs)
        if self._trl:
            return self._trl_prediction_step(model, dict(inputs), prediction_loss_only, ignore_keys)
        local, loss = self._prepare_share(model, inputs), None
        inputs.pop(FILLER, None)
        share = local["magi_share"]
        with torch.no_grad(), self.compute_loss_context_manager():
            if "labels" in local:
                count = self._get_num_items_in_batch([inputs], self.args.device)
                smoother = self.label_smoother
                if self.args.use_liger_kernel and smoother is None:
                    if prediction_loss_only:
                        local["skip_logits"] = True
                    else:  # Beside logits, some of Liger's models would give the mean over this rank's labels.
                        smoother = LabelSmoother(epsilon=0.0)
                with patch.object(self, "label_smoother", smoother):
                    loss, outputs = self.compute_loss(model, local, return_outputs=True, num_items_in_batch=count)
            else:
                outputs = model(**local)
        if loss is not None:
            loss = self._mean_over_ranks(loss)
        if prediction_loss_only:
            return loss, None, None
        labels = tuple(inputs.get(name) for name in self.label_names)
        logits = share.undispatch(outputs["logits"])
        if not labels or any(x is None for x in labels):
            return loss, logits, None
        return loss, logits, labels[0] if len(labels) == 1 else labels

    def _mean_over_ranks(self, loss: Tensor) -> Tensor:
        if self._cp_mesh is None:
            return loss
        # Over the labels of all replicas, one replica's term of the loss means nothing alone.
        is_shared = self._trl != DPO and self.args.average_tokens_across_devices
        group = None if is_shared else self._cp_mesh.get_group()
        loss = loss / dist.get_world_size(group)
        dist.all_reduce(loss, group=group)
        return loss

    def evaluation_loop(self, dataloader: DataLoader[Any], *args: Any, **kwargs: Any) -> Any:
        if self._cp_mesh is None:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        if dataloader not in self._real_samples:
            self._real_samples[dataloader] = without_filler(dataloader)
        batches = LockstepBatches(dataloader, self._real_samples[dataloader], self._replicas, self.args)
        self.gather_function = batches.gather
        output = super().evaluation_loop(batches, *args, **kwargs)
        return output._replace(num_samples=batches.samples)

    def _track_num_input_tokens(self, inputs: dict[str, Any]) -> None:
        before = self.state.num_input_tokens_seen
        super()._track_num_input_tokens(inputs)
        self.state.num_input_tokens_seen = before + (self.state.num_input_tokens_seen - before) // self.get_cp_size()

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return int(super().floating_point_ops(inputs)) // self.get_cp_size()
