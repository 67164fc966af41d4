"""--fsdp: load a model into the slices that FSDP2 leaves on each rank, and gather it again.

Every rank must make each of these calls. Given a model that is not sharded, they gather nothing.
"""

import copy
import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

import common
from common import Model, Transformer
from plumbing.messages import progress
from plumbing.models.weights import read_weights


def shard(model: nn.Module, device: torch.device) -> None:
    """Each rank keeps a slice of every weight on its device, and gathers a block while it runs."""
    if common.world_size() == 1 or is_sharded(model):
        return
    gc.collect()  # FSDP2's modules refer to themselves, so earlier ones may still hold memory
    # Sharded modules cannot be copied, so keep a copy without weights for `_plain_copy` to start
    # from. Setting it through vars() stops torch from registering it as a submodule.
    vars(model)["_skeleton"] = _plain_copy(model, _shape_only)

    mesh = dist.init_device_mesh(device.type, (common.world_size(),))
    blocks = [m for m in model.modules() if isinstance(m, common.Block) and not is_sharded(m)]
    for module in progress([*blocks, model], "sharding", delay=0.2):
        # Only this module is whole, and it is sliced before the next one is read.
        weights = [weight for weight in module.parameters() if not is_sharded(weight)]
        for weight in weights:
            if not weight.is_meta:  # new ones, such as adapters, may differ by rank
                weight.data = weight.data.to(device)
                dist.broadcast(weight.detach(), src=0)
        read_weights(weights, device)
        fully_shard(module, mesh=mesh)


def copy_of(model: Transformer) -> Transformer:
    """`common.copy_of`, but a sharded model gives a sharded copy, and a lazy model a lazy one."""
    if is_sharded(model):
        clone = _plain_copy(model, _shape_only)
        for copied, weight in zip(clone.parameters(), model.parameters(), strict=True):
            vars(copied)["read"] = partial(gathered, weight)  # `shard` loads a weight by calling it
        shard(clone, model.device)
        return clone
    if model.device.type == "meta":
        clone = copy.deepcopy(model)
        for copied, weight in zip(clone.parameters(), model.parameters(), strict=True):
            vars(copied).update(vars(weight))  # deepcopy drops the weight's `read` function
        return clone
    return common.copy_of(model)


def whole(model: Model) -> Model:
    """A gathered copy that a rank can run by itself, at its own pace. Drop it before training on.

    With --dtype bfloat16, the matrices that every forward pass would round are gathered in bf16.
    """
    if not is_sharded(model):
        return model
    body = next(module for module in model.modules() if isinstance(module, Transformer))
    matrices = ("_proj.weight",) if body.config.gpt2 else ("_proj.weight", "lm_head.weight")

    def gather(name: str, weight: Tensor) -> Tensor:
        is_rounded = body.mixed_precision and name.endswith(matrices)
        return gathered(weight.detach().bfloat16() if is_rounded else weight)

    return _plain_copy(model, gather)


def whole_on_first_rank(model: Model) -> Model:
    """A copy to save, on the first rank's CPU. The other ranks' copies have shapes only."""
    if not is_sharded(model):
        return model
    device = "cpu" if common.rank() == 0 else "meta"
    return _plain_copy(model, lambda _, weight: gathered(weight).to(device))


def _plain_copy(model: Model, value_of: Callable[[str, Tensor], Tensor]) -> Model:
    """The same modules, without FSDP2, and with `value_of(name, weight)` for each weight."""
    plain = vars(model).get("_skeleton", model)
    # This is deepcopy's memo: where it meets an object with one of these ids, it uses the value
    # given here instead of making a copy.
    stand_ins = {id(part): vars(part)["_skeleton"] for part in plain.children() if is_sharded(part)}
    for name, weight in model.named_parameters():
        value = nn.Parameter(value_of(name, weight), weight.requires_grad)
        stand_ins[id(plain.get_parameter(name))] = value
    for name, buffer in model.named_buffers():
        stand_ins[id(plain.get_buffer(name))] = buffer
    clone = copy.deepcopy(plain, stand_ins)

    # Switches such as `training` and `mixed_precision` may have changed since it was sharded.
    for copied, module in zip(clone.modules(), model.modules(), strict=True):
        for key, switch in vars(module).items():
            if isinstance(switch, bool) and not key.startswith("_"):
                setattr(copied, key, switch)
    return clone


def _shape_only(name: str, weight: Tensor) -> Tensor:
    return torch.empty(weight.shape, dtype=weight.dtype, device="meta")


# ---- Single tensors ----------------------------------------------------------------------------


def is_sharded(thing: Tensor | nn.Module) -> bool:
    return isinstance(thing, DTensor | FSDPModule)


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def gathered(tensor: Any) -> Tensor:
    """The whole tensor. If it is sharded, every rank must ask for it."""
    tensor = tensor.detach()
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def sliced_like(tensor: Tensor, weight: Any) -> Tensor:
    """This rank's slice of a whole tensor that has the shape of `weight`."""
    if not is_sharded(weight) or tensor.shape != weight.shape:
        return tensor
    return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)
