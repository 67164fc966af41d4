"""Say when a model is too large to train, and which of a script's flags would help."""

import os

import torch
from torch import nn

import common
from common import RunFlags
from plumbing.flags import flag
from plumbing.messages import say

_FOR_BATCHES = ["micro_batch_size", "generation_batch_size", "max_length", "gradient_checkpointing"]
_FOR_WEIGHTS = ["lora_r", "fsdp"]


def advice(config_type: type[RunFlags]) -> str:
    text = f"If the run is out of memory: see {_flags_of(config_type, _FOR_BATCHES)}"
    for_weights = _flags_of(config_type, _FOR_WEIGHTS)
    if for_weights:
        text += f". If the weights and the optimizer alone do not fit, see {for_weights}"
    return text


def say_if_too_large(model: nn.Module, device: torch.device, config: RunFlags) -> None:
    """This refuses nothing, since a script may leave the model untrained, and a CPU can swap."""
    needed = 0.0
    for weight in model.parameters():
        copies = 4 if weight.requires_grad else 1  # with its gradient, and AdamW's two moments
        needed += copies * weight.numel() * weight.element_size()
    if isinstance(config, common.Flags) and config.fsdp:
        needed /= common.world_size()

    held = capacity(device)
    if needed > held:
        for_weights = _flags_of(type(config), _FOR_WEIGHTS)
        say(
            f"Training this model needs at least {needed / 1e9:,.1f} GB on each rank, for its "
            f"weights, gradients and optimizer alone, and {device} has {held / 1e9:,.1f} GB"
            + (f": see {for_weights}" if for_weights else "")
        )


def capacity(device: torch.device) -> float:
    """The bytes of memory that one rank can have."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if os.name == "nt":  # Python cannot tell there
        return float("inf")
    whole = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return whole / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _flags_of(config_type: type[RunFlags], keys: list[str]) -> str:
    return ", ".join(flag(key) for key in keys if hasattr(config_type, key))
