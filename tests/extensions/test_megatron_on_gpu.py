"""Megatron's training step in bf16, on two ranks that may share a GPU, with the one hardware queue that it asks for.

On the CPU the same program runs at a smaller size, which checks this test itself.
"""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("megatron.core")

from magi import Mask
from tests import ranks
from tests.extensions.small_gpt import (
    VOCABULARY,
    build,
    by_documents,
    configure,
    megatron_groups,
    on_cpu,
    parameters,
    train_step,
)

DOCUMENTS = {"cuda": [[3000, 1, 1095], [700, 2049, 300]], "cpu": [[30, 1, 11], [7, 21, 3]]}
MODELS = [
    {"kv_channels": 128, "window_size": (20, 0), "window_attn_skip_freq": 2},
    {"multi_latent_attention": True, "num_query_groups": 4, "q_lora_rank": 32, "kv_lora_rank": 32},  # 192 and 128 wide
]


def _batches(device):
    generator = torch.Generator().manual_seed(0)
    for lengths in DOCUMENTS[device]:
        mask = Mask.documents(lengths)
        tokens, labels = torch.randint(VOCABULARY, (2, 1, sum(lengths)), generator=generator)
        batch = {"tokens": tokens, "position_ids": torch.tensor(mask.positions)[None], "labels": labels}
        yield {name: x.to(device) for name, x in (batch | {"loss_mask": torch.ones(labels.shape)}).items()}, mask


def _model(device, dtype, settings, cp):
    """The weights are those of bf16 in either type, and small enough to keep the softmax from saturating.

    Biases are 0. Others make all keys and values nearly alike, and dq then drowns in the rounding of `out`, in torch's
    flash attention as in magi.
    """
    config = configure(cp=cp, params_dtype=dtype, bf16=dtype == torch.bfloat16, **settings)
    model = build(config, stock=cp == 1).to(device, dtype)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(parameter.data.bfloat16() * (0 if "bias" in name else 0.5 if parameter.ndim > 1 else 1))
    return model


def _stock_gradients(device, dtype, settings):
    model, labels = _model(device, dtype, settings, cp=1), sum(map(sum, DOCUMENTS[device]))
    for (batch, _), lengths in zip(_batches(device), DOCUMENTS[device], strict=True):
        (by_documents(model, batch, lengths) / labels).backward()
    return {name: parameter.grad.float() for name, parameter, _ in parameters(model)}


def as_one_of_two_ranks(device, transport):
    rank, groups = int(os.environ["RANK"]), megatron_groups if device == "cuda" else on_cpu
    if device == "cuda":
        if torch.cuda.device_count() < 2:
            # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
            os.environ["NCCL_HOSTID"] = f"rank-{rank}"
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=timedelta(minutes=3))
    for settings in MODELS:
        with groups():
            exact, rounded = (_stock_gradients(device, dtype, settings) for dtype in (torch.float32, torch.bfloat16))
        for head_parallel in 1, 2:
            with groups(cp=2):
                model = _model(device, torch.bfloat16, settings, cp=2)
                train_step(model, list(_batches(device)), head_parallel=head_parallel, transport=transport)
            for name, parameter, _ in parameters(model):
                error, usual = ((x.float() - exact[name]).norm() for x in (parameter.main_grad, rounded[name]))
                assert error <= 3 * usual, f"{name} is off by {error}, and by {usual} under Megatron's attention"
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("device", "transport"),
    [("cpu", "torch"), *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in ("torch", "native"))],
)
def test_a_training_step_is_as_accurate_as_megatrons_own(device, transport, request):
    if device == "cpu" and not request.config.getoption("--long"):
        pytest.skip("needs --long")
    command = [*ranks.torchrun(2), "-m", __name__, device, transport]
    path = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    environment = os.environ | ranks.LOOPBACK | {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "PYTHONPATH": path}
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    as_one_of_two_ranks(*sys.argv[1:])
