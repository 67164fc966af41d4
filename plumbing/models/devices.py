"""The flags that say where and how a model computes."""

import os
from typing import Any

import torch
import torch.distributed as dist

from common import Transformer
from plumbing.messages import blame
from plumbing.models import sharding
from plumbing.models.weights import read_weights


def pick_device(name: str) -> torch.device:
    """The default, auto, is CUDA where there is one. Rank i of a node takes its GPU i."""
    # On recent GPUs torch tries cuDNN's attention first, which builds a plan for each new shape.
    # Nearly every call of ours has one, so leave attention to torch's own kernels.
    torch.backends.cuda.enable_cudnn_sdp(False)

    with blame(f"--device {name} cannot be used"):
        if name in ("auto", "cuda") and torch.cuda.is_available():
            name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
            torch.cuda.set_device(name)
        elif name == "auto":
            name = "cpu"
        return torch.zeros(1, device=name).device  # which fails if there is no such device


def place(model: Transformer, device: torch.device | None, config: Any) -> Transformer:
    """Apply --dtype, --gradient-checkpointing and --compile, and move the model to any `device`."""
    model.mixed_precision = config.dtype == "bfloat16"
    model.gradient_checkpointing = config.gradient_checkpointing
    if config.compile:
        torch._dynamo.config.recompile_limit = 32  # sampling and training take over the usual 8
        for block in model.layers:  # the MLPs only: attention's shapes change too often
            block.get_submodule("mlp").compile(dynamic=True)

    if device and not sharding.is_sharded(model):  # which has put its slices there already
        read_weights(model.parameters(), device)
        model.to(device)
        if dist.is_initialized():
            for weight in model.parameters():  # new ones, such as adapters, may differ by rank
                dist.broadcast(weight.detach(), src=0)
    return model.eval()  # no dropout, even in modules that a user added
