"""--fsdp: load a model into the slices that FSDP2 leaves on each rank, and gather it again.

A script needs no word of this, since a sharded model knows how to be copied and sampled from.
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


def shard(model: nn.Module, device: torch.device) -> None:
    """Each rank keeps a slice of every weight on its device, and gathers a block while it runs."""
    if common.world_size() == 1 or is_sharded(model):
        return
    gc.collect()  # FSDP2's modules refer to themselves, so earlier ones may still hold memory
    is_transformer = isinstance(model, Transformer)
    if not is_transformer:  # such as a reward model, whose body and head may be called apart
        for child in model.children():
            shard(child, device)
        if not list(model.parameters(recurse=False)):
            return
    # Sharded modules cannot be copied, so keep a copy without weights for `_plain_copy` to start
    # from. Setting it through vars() stops torch from registering it as a submodule.
    vars(model)["_skeleton"] = _plain_copy(model, _shape_only)

    mesh = dist.init_device_mesh(device.type, (common.world_size(),))
    blocks = [m for m in model.modules() if isinstance(m, common.Block) and not is_sharded(m)]
    for module in progress([*blocks, model], "sharding", delay=0.2):
        # Only this module is whole, and it is sliced before the next one is read.
        _own_weights(module, device)
        unit: Any = fully_shard(module, mesh=mesh)
        unit.set_gradient_divide_factor(1)  # the ranks' gradients are added up, not averaged
        unit.set_force_sum_reduction_for_comms(True)

    kind: Any = type(model)  # fully_shard has given it a class of its own
    kind.__deepcopy__ = _sharded_copy
    if is_transformer:  # it stays gathered after its forward pass, since `logits` needs the head
        kind.for_sampling = _for_sampling
    else:
        unit.set_reshard_after_forward(True)


def _own_weights(module: nn.Module, device: torch.device) -> None:
    """Give `module` whole weights on `device`. Another model may share them, so they are copies."""
    copies: dict[int, Any] = {}  # tied weights stay tied
    for layer in module.modules():
        for name, weight in layer.named_parameters(recurse=False):
            if not is_sharded(weight):
                if id(weight) not in copies:
                    copies[id(weight)] = weight, _whole_weight(weight, device)
                setattr(layer, name, copies[id(weight)][1])


def _whole_weight(weight: Any, device: torch.device) -> nn.Parameter:
    value = torch.empty_like(weight, device=device, requires_grad=False)
    if weight.is_meta:
        value.copy_(weight.read())
    else:  # new ones, such as adapters, may differ by rank
        dist.broadcast(value.copy_(weight.detach()), src=0)
    return nn.Parameter(value, weight.requires_grad)


def release(models: list[nn.Module]) -> None:
    """A forward pass with no backward leaves whole weights in the slices' place. Undo that."""
    for module in nn.ModuleList(models).modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _sharded_copy(model: Model, memo: dict) -> Model:
    clone = _plain_copy(model, _shape_only)
    for copied, weight in zip(clone.parameters(), model.parameters(), strict=True):
        vars(copied)["read"] = partial(gathered, weight)  # `shard` loads a weight by calling it
    shard(clone, next(model.parameters()).device)
    return clone


def _for_sampling(model: Transformer) -> Transformer:
    """A gathered copy, which a rank can run by itself, at its own pace.

    With --dtype bfloat16, the matrices that every forward pass would round are gathered in bf16.
    """
    matrices = ("_proj.weight",) if model.config.gpt2 else ("_proj.weight", "lm_head.weight")

    def gather(name: str, weight: Tensor) -> Tensor:
        is_rounded = model.mixed_precision and name.endswith(matrices)
        return gathered(weight.detach().bfloat16() if is_rounded else weight)

    return _plain_copy(model, gather).for_sampling()


def whole_on_first_rank(model: Model) -> Model:
    """A copy to save, on the first rank's CPU. The other ranks' copies have shapes only."""
    if not any(map(is_sharded, model.modules())):
        return model
    device = "cpu" if common.rank() == 0 else "meta"
    return _plain_copy(model, lambda _, weight: gathered(weight).to(device))


def _plain_copy(model: Model, value_of: Callable[[str, Tensor], Tensor]) -> Model:
    """The same modules, without FSDP2, and with `value_of(name, weight)` for each weight."""
    release([model])
    plain = vars(model).get("_skeleton", model)
    # This is deepcopy's memo: where it meets an object with one of these ids, it uses the value
    # given here instead of making a copy.
    parts = [part for part in plain.children() if is_sharded(part)]
    stand_ins: dict[int, Any] = {id(part): _plain_copy(part, value_of) for part in parts}
    done = {id(weight) for part in parts for weight in part.parameters()}
    for name, weight in model.named_parameters():
        if id(weight) not in done:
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
