"""The settings of `Trainer` that context parallelism cannot honour."""

from typing import Any

from magi_extensions.transformers._trl_trainers import SFT


def check_settings(trainer: Any, trl: str | None) -> None:
    """`trl` names TRL's trainer, if it is one."""
    for setting, is_set in _refused_settings(trainer, trl).items():
        if is_set:
            raise ValueError(f"ContextParallelMixin cannot honour {setting}")


def _refused_settings(trainer: Any, trl: str | None) -> dict[str, object]:
    """Each setting that would go wrong, with its cause, and whether it is set."""
    options, accelerator, size = trainer.args, trainer.accelerator, trainer.get_cp_size()
    others = accelerator.parallelism_config
    always = {
        "compute_loss_func, which would shift one rank's labels; override compute_loss": trainer.compute_loss_func,
        "several GPUs in one process, which would split the plan's tokens; launch with torchrun": options.n_gpu > 1,
        "DeepSpeed, under which each rank gets another batch; use DDP or FSDP": trainer.is_deepspeed_enabled,
        "tp_size, sp_size, or a cp_size from outside TrainingArguments, which also claim the ranks": others
        and others.non_data_parallel_size > 1,
        "label_smoothing_factor in SFTTrainer, which needs all tokens' logits on one rank; use Trainer": (
            trl == SFT and options.label_smoothing_factor
        ),
    }
    on_several_ranks = {
        "dispatch_batches, which gives each rank another batch": accelerator.dispatch_batches,
        "batch_rebalance, which gives each rank another batch": options.train_sampling_strategy == "batch_rebalance",
        "dataloader_in_order=False, under which each rank takes the batch that its workers finish first": (
            not options.dataloader_in_order and options.dataloader_num_workers > 1
        ),
        "auto_find_batch_size, under which one rank restarts while the others wait for its keys": (
            options.auto_find_batch_size
        ),
        "optim='lomo' or 'adalomo', which apply each rank's gradients before they are averaged": options.optim
        in ("lomo", "adalomo"),
        "eval_use_gather_object, which gathers each row from every rank of its replica": (
            options.eval_use_gather_object
        ),
        "batch_eval_metrics with 'inputs', which gives one replica's inputs with all replicas' predictions": (
            options.batch_eval_metrics and "inputs" in options.include_for_metrics and options.world_size > size
        ),
    }
    return always | (on_several_ranks if size > 1 else {})
