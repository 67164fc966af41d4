"""Read and write a model's tensors, under the names that `transformers` gives them."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from common import Transformer
from plumbing.messages import blame, progress, require
from plumbing.models.configs import GPT2
from plumbing.models.hub import model_file, optional_json

_BAR_DELAY = 0.2  # seconds: whatever takes less needs no progress bar


def read_weights(weights: Iterable[Any], device: torch.device | str = "cpu") -> None:
    """Fill those of a lazy model's weights that are still unread, one tensor at a time."""
    unread = [weight for weight in weights if weight.is_meta]
    for weight in progress(unread, "loading", unit=" tensors", delay=_BAR_DELAY):
        value = torch.empty_like(weight, device=device).copy_(weight.read())
        torch.utils.swap_tensors(weight, nn.Parameter(value, weight.requires_grad))


def write(model: Transformer, file: Path) -> None:
    """All the weights, in fp32."""
    parts: dict[str, list[Tensor]] = {}
    # Merging LoRA into a weight makes a copy. Move each to the CPU before the next one is made.
    for key, view in progress(_stored_views(model), "saving", unit=" tensors", delay=_BAR_DELAY):
        parts.setdefault(key, []).append(view.cpu())
    weights = {}
    for key in list(parts):
        views = parts.pop(key)
        joined = views[0] if len(views) == 1 else torch.cat(views, dim=-1)  # cat always copies
        weights[key] = joined.float().contiguous()
    safetensors.torch.save_file(weights, file, metadata={"format": "pt"})


def stored_name(model: Transformer, name: str) -> str:
    """What a checkpoint calls our module or weight `name`."""
    if "lm_head" in name:
        return name
    if model.config.gpt2:
        return "transformer." + ".".join(GPT2.get(part, part) for part in name.split("."))
    return f"model.{name}"


def stored_weights(model: Transformer) -> dict[str, list[Tensor]]:
    """Each tensor of a checkpoint, as the views of our weights that lie side by side in it."""
    stored: dict[str, list[Tensor]] = {}
    for key, view in _stored_views(model):
        stored.setdefault(key, []).append(view)
    return stored


def _stored_views(model: Transformer) -> Iterator[tuple[str, Tensor]]:
    for name, weight in model.named_parameters():  # a tied head is not listed again
        owner, _, kind = name.rpartition(".")
        if kind not in ("weight", "bias"):
            continue
        # A layer such as LoRA's has a method, saved_weight(), that merges its update in.
        merged = getattr(model.get_submodule(owner), f"saved_{kind}", None)
        view = merged().detach() if merged else weight.detach()
        if model.config.gpt2 and "_proj" in name:  # GPT-2 transposes its projections
            view = view.t()
        yield stored_name(model, name), view


def find_weights(name: str, model: Transformer) -> None:
    """Check each weight against the files, and give it a function, `read`, that fetches it."""
    shards = {"model.safetensors"}
    if not model_file(name, "model.safetensors").exists():
        index = optional_json(name, "model.safetensors.index.json")
        if index:
            shards = set(index["weight_map"].values())

    files: dict[str, Path] = {}
    for shard in shards:
        file = model_file(name, shard, needed=True).absolute()
        with safetensors.safe_open(file, "pt") as opened:
            files |= dict.fromkeys(opened.keys(), file)

    for ours, weight in model.named_parameters():
        theirs = stored_name(model, ours)
        key = theirs
        if key not in files:  # GPT-2's own checkpoint has no prefix
            key = theirs.removeprefix("transformer.")
        require(key in files, f"no safetensors file holds {theirs}")
        read = partial(_mapped, files[key], key, ours)
        require(read().shape == weight.shape, f"{key} does not fit config.json")
        vars(weight).update(read=read, __deepcopy__=partial(_unread_copy, weight))


def _unread_copy(weight: Any, memo: dict) -> nn.Parameter:
    """A copy of a lazy model is lazy too. Without this, deepcopy would drop `read`."""
    clone = nn.Parameter(torch.empty_like(weight), weight.requires_grad)
    vars(clone).update(read=weight.read, __deepcopy__=partial(_unread_copy, clone))
    return clone


def _mapped(file: Path, key: str, ours: str) -> Tensor:
    """A memory-mapped weight, which takes memory only as it is read, and only while it is kept."""
    with blame(file), safetensors.safe_open(file, "pt") as opened:
        tensor = opened.get_tensor(key)
    if ".c_attn." in key:  # GPT-2 stores q, k and v side by side
        letter = ours.partition("_proj")[0][-1]  # the q of self_attn.q_proj.weight
        tensor = tensor.chunk(3, dim=-1)["qkv".index(letter)]
    if ".c_" in key:  # GPT-2 transposes its projections: c_attn, c_proj and c_fc
        tensor = tensor.t()
    return tensor
