"""A few steps of `Trainer` under FSDP2, and of the stock model in one process, on the CPU or the GPU.

As a script under torchrun, it makes the runs that its arguments name. `Trainer` needs the whole job to itself.
"""

import contextlib
import os
import sys
from pathlib import Path
from unittest import mock

import torch
from torch.distributed.fsdp import FSDPModule

from magi.kernels import hopper
from tests import ranks
from tests.extensions import hybrid_models as hybrid
from tests.extensions import image_models as images
from tests.extensions import tiny_models as tiny
from tests.extensions import trainer_runs
from tests.extensions.test_transformers_hybrid import ON_LIBRARIES
from tests.extensions.tiny_models import transformers

STEPS, RATE = 3, 0.1
WIDE = {"head_dim": 64, "initializer_range": 0.05}  # Hopper's kernel takes these heads, and bf16 keeps the gradients.


def _qwen3_vl(attention, device):
    rope = images.AXES["rope_parameters"] | {"mrope_section": [8, 12, 12]}
    tower = {"hidden_size": 128, "initializer_range": 0.05}
    layouts = [(9, (8, 10), 20, (2, 3), 30), (4, (3, 4, 4), 25), (40,)]
    documents = [images.document("qwen3_vl", *parts) for parts in layouts]
    return images.model("qwen3_vl", attention, WIDE | {"rope_parameters": rope}, tower), documents


def _qwen3_5_text(attention, device):
    heads, lengths = (ON_LIBRARIES["qwen3_5_text"][1], (2, 900, 90)) if device == "cuda" else ({}, (2, 90, 9))
    documents = [{"input_ids": x[None]} for x in tiny.documents(*lengths)]
    return hybrid.model("qwen3_5_text", attention, **WIDE | heads), documents


def _gemma4_text(attention, device):
    """With its real head dims. It scales no scores, so the queries' norm does that here."""
    dims = {"head_dim": 256, "global_head_dim": 512, "sliding_window": 64}
    model, lengths = tiny.model("gemma4_text", attention, **WIDE | dims), (2, 900 if device == "cuda" else 90, 70)
    for name, weight in model.named_parameters():
        if name.endswith("q_norm.weight"):
            torch.nn.init.constant_(weight, len(weight) ** -0.5)
    return model, [{"input_ids": x[None]} for x in tiny.documents(*lengths)]


MODELS = {"qwen3_vl": _qwen3_vl, "qwen3_5_text": _qwen3_5_text, "gemma4_text": _gemma4_text}


@contextlib.contextmanager
def _on_wide_kernels():
    """Fails unless "auto" takes Hopper's kernels for head dims above 256."""
    with mock.patch.object(hopper, "WideBackward", wraps=hopper.WideBackward) as backward:
        yield
    assert backward.called


def in_one_process(name, device, bf16):
    """Each step's loss and gradient norm, from eager attention on one document at a time."""
    model, documents = MODELS[name]("eager", device)
    documents = [{key: x.to(device) for key, x in one.items()} for one in documents]
    optimizer, logs = torch.optim.SGD(model.to(device).parameters(), RATE), []
    for _ in range(STEPS):
        with torch.autocast(device, torch.bfloat16, enabled=bf16):
            loss = images.one_by_one(model, documents)
        loss.backward()
        logs.append([loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()])
        optimizer.step()
        optimizer.zero_grad()
    return torch.tensor(logs)


def _sharded(name, device, bf16, folder):
    model, documents = MODELS[name]("magi", device)
    arguments = transformers.TrainingArguments(
        folder,
        parallelism_config=trainer_runs.accelerate.ParallelismConfig(cp_size=torch.distributed.get_world_size()),
        fsdp=True,
        bf16=bf16,
        use_cpu=device == "cpu",
        per_device_train_batch_size=len(documents),
        remove_unused_columns=False,
        gradient_checkpointing=True,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_steps=STEPS,
        logging_steps=1,
        save_strategy="no",
    )
    kind = trainer_runs.ShardingTrainer if device == "cpu" else trainer_runs.Trainer
    trainer = kind(model, arguments, images.packed, documents)
    with _on_wide_kernels() if (name, device) == ("gemma4_text", "cuda") else contextlib.nullcontext():
        trainer.train()
    layers = [x for x in trainer.model.modules() if isinstance(x, transformers.GradientCheckpointingLayer)]
    assert layers and all(isinstance(x, FSDPModule) for x in layers)
    return torch.tensor([[log["loss"], log["grad_norm"]] for log in trainer.state.log_history if "loss" in log])


def _main(folder, device, precision, *names):
    os.environ.update(ranks.LOOPBACK)
    if device == "cuda":
        gpu = ranks.take_gpu(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
        os.environ["LOCAL_RANK"] = str(gpu.index)  # accelerate takes it for the GPU's number.
    torch.distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    results = {name: _sharded(name, device, precision == "bf16", folder) for name in names}
    torch.save(results, Path(folder) / f"{torch.distributed.get_rank()}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _main(*sys.argv[1:])
