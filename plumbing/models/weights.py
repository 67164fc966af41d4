"""Read and write a model's tensors, under the names that `transformers` gives them."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from common import ModelConfig, Transformer, require
from plumbing.messages import blame, progress
from plumbing.models.configs import GPT2
from plumbing.models.hub import model_file, optional_json

Stored = dict[str, tuple[Path, str]]  # the file that holds each tensor, and its key there
# Old checkpoints hold the causal mask and RoPE's frequencies, and TRL's may hold a value head.
_UNUSED = re.compile(r".*\.attn\.(masked_)?bias|.*rotary_emb\.inv_freq|v_head\..*")
_BAR_DELAY = 0.2  # seconds: whatever takes less needs no progress bar


def read_weights(weights: Iterable[Any], device: torch.device | str = "cpu") -> None:
    """Fill those of a lazy model's weights that are still unread, one tensor at a time."""
    unread = [weight for weight in weights if weight.is_meta]
    for weight in progress(unread, "loading", unit=" tensors", delay=_BAR_DELAY):
        value = torch.empty_like(weight, device=device).copy_(weight.read())
        torch.utils.swap_tensors(weight, nn.Parameter(value, weight.requires_grad))


def write(model: Transformer, file: Path, score: Tensor | None = None) -> None:
    """All the weights, in fp32. A classifier's `score` takes the place of the output layer."""
    parts: dict[str, list[Tensor]] = {}
    # Merging LoRA into a weight makes a copy. Move each to the CPU before the next one is made.
    for key, view in progress(_stored_views(model), "saving", unit=" tensors", delay=_BAR_DELAY):
        parts.setdefault(key, []).append(view.cpu())
    if score is not None:
        parts.pop("lm_head.weight", None)
        parts["score.weight"] = [score.detach().cpu()]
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


def is_tied(model: Transformer) -> bool:
    """Whether the output layer is the embedding. With an update merged in, it no longer is."""
    head = model.lm_head
    return head.weight is model.embed_tokens.weight and not hasattr(head, "saved_weight")


def _stored_views(model: Transformer) -> Iterator[tuple[str, Tensor]]:
    for name, weight in model.named_parameters(remove_duplicate=False):
        owner, _, kind = name.rpartition(".")
        if kind not in ("weight", "bias") or (owner == "lm_head" and is_tied(model)):
            continue
        # A layer such as LoRA's has a method, saved_weight(), that merges its update in.
        merged = getattr(model.get_submodule(owner), f"saved_{kind}", None)
        view = merged().detach() if merged else weight.detach()
        if model.config.gpt2 and "_proj" in name:  # GPT-2 transposes its projections
            view = view.t()
        yield stored_name(model, name), view


def find(name: str) -> Stored:
    """A checkpoint's tensors, by their names without the prefix, which only some files have."""
    shards = {"model.safetensors"}
    if not model_file(name, "model.safetensors").exists():
        index = optional_json(name, "model.safetensors.index.json")
        if index:
            shards = set(index["weight_map"].values())

    stored: Stored = {}
    for shard in shards:
        file = model_file(name, shard, needed=True).absolute()
        with safetensors.safe_open(file, "pt") as opened:
            keys = opened.keys()
        stored |= {_bare(key): (file, key) for key in keys}
    return stored


def build(config: ModelConfig, stored: Stored, lazy: bool) -> Transformer:
    """Check each weight against the files, and give it a function, `read`, that fetches it."""
    embedding = stored.get("wte.weight" if config.gpt2 else "embed_tokens.weight")
    head = stored.get("lm_head.weight")
    if config.tie_word_embeddings and embedding and head:  # as in transformers, the file decides
        config.tie_word_embeddings = torch.equal(mapped(*head), mapped(*embedding))
    with torch.device("meta"):  # which allocates nothing
        model = Transformer(config)

    left_over = {key for key in stored if not _UNUSED.fullmatch(key)} - {"lm_head.weight"}
    for ours, weight in model.named_parameters():
        theirs = stored_name(model, ours)
        require(_bare(theirs) in stored, f"no safetensors file holds {theirs}")
        read = partial(mapped, *stored[_bare(theirs)], ours)
        require(read().shape == weight.shape, f"{theirs} does not fit config.json")
        vars(weight).update(read=read, __deepcopy__=partial(_unread_copy, weight))
        left_over.discard(_bare(theirs))
    require(not left_over, f"config.json's model has no place for {', '.join(sorted(left_over))}")
    if not lazy:
        read_weights(model.parameters())
    return model


def _unread_copy(weight: Any, memo: dict) -> nn.Parameter:
    """A copy of a lazy model is lazy too. Without this, deepcopy would drop `read`."""
    clone = nn.Parameter(torch.empty_like(weight), weight.requires_grad)
    vars(clone).update(read=weight.read, __deepcopy__=partial(_unread_copy, clone))
    return clone


def _bare(key: str) -> str:
    return key.removeprefix("transformer.").removeprefix("model.")


def mapped(file: Path, key: str, ours: str = "") -> Tensor:
    """A memory-mapped weight, which takes memory only as it is read, and only while it is kept."""
    with blame(file), safetensors.safe_open(file, "pt") as opened:
        tensor = opened.get_tensor(key)
    if ".c_attn." in key:  # GPT-2 stores q, k and v side by side
        letter = ours.partition("_proj")[0][-1]  # the q of self_attn.q_proj.weight
        tensor = tensor.chunk(3, dim=-1)["qkv".index(letter)]
    if ".c_" in key:  # GPT-2 transposes its projections: c_attn, c_proj and c_fc
        tensor = tensor.t()
    return tensor
