"""Move between whole weights and the slices that FSDP2 leaves on each rank."""

from typing import Any

from torch import Tensor


def keep_whole(model: Any, whole: bool) -> None:
    """While a sharded model is kept whole, a rank can sample from it, or save it, by itself."""
    if not hasattr(model, "unshard"):
        return
    for module in [*model.layers, model]:
        # The root holds the output head, which is used after its forward pass has returned.
        module.set_reshard_after_forward(not whole and module is not model, recurse=False)
        if whole:
            module.unshard()
        else:
            module.reshard()


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def gathered(tensor: Any) -> Tensor:
    """The whole tensor. If it is sharded, every rank must ask for it."""
    tensor = tensor.detach()
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def sliced_like(whole: Tensor, weight: Any) -> Tensor:
    """This rank's slice of a tensor that has the shape of `weight`."""
    if not is_sharded(weight) or whole.shape != weight.shape:
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
