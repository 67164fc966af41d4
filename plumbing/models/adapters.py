"""Read and write LoRA adapters in PEFT's format. An adapted layer has an `A`, `B` and `scale`."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from common import Row, Transformer, require
from plumbing import files
from plumbing.messages import blame
from plumbing.models.hub import model_file
from plumbing.models.weights import stored_name

Updates = dict[str, tuple[nn.Parameter, nn.Parameter, float]]  # A, B and scale, by layer

UNDERSTOOD = re.compile(  # PEFT's settings that we follow, or that change no logit
    "peft_(type|version)|task_type|auto_mapping|base_model_name_or_path|revision|inference_mode"
    "|r|lora_alpha|lora_dropout|use_rslora|(rank|alpha|layers)_pattern|(target|exclude)_modules"
    "|layers_to_transform|fan_in_fan_out|init_lora_weights|eva_config|megatron_core|qalora_.*"
)
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # others change the base model too


def has_adapter(model: nn.Module) -> bool:
    return any(_is_adapted(layer) for layer in model.modules())


def require_trainable(model: nn.Module) -> None:
    """A merged layer does not use its A and B, so they would get no gradient."""
    merged = [layer for layer in model.modules() if _is_adapted(layer) and layer.merged]
    require(not merged, "the model's LoRA is merged: first call merge_lora(model, merged=False)")


def _is_adapted(layer: nn.Module) -> bool:
    return all(hasattr(layer, name) for name in ("A", "B", "scale", "merged"))


def peft_names(model: nn.Module) -> dict[str, list[str]]:
    """The linear layers by their name in transformers. GPT-2's c_attn is our q, k and v."""
    names: dict[str, list[str]] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D" or _is_adapted(layer):
            theirs = stored_name(model, name) if isinstance(model, Transformer) else name
            names.setdefault(theirs, []).append(name)
    return names


def _keys(layer: str) -> list[str]:
    """The names of a layer's A and B in adapter_model.safetensors."""
    return [f"base_model.model.{layer}.lora_{matrix}.weight" for matrix in "AB"]


def _matching(names: Iterable[str], targets: Iterable[str]) -> list[str]:
    """The layers that `targets` select. As in PEFT, they are ends of names, or one pattern."""
    if isinstance(targets, str):
        pattern = "(?!lm_head).*" if targets == "all-linear" else targets
        return [name for name in names if re.fullmatch(pattern, name)]
    endings = tuple(f".{target}" for target in targets)
    return [name for name in names if f".{name}".endswith(endings)]


# ---- Writing -----------------------------------------------------------------------------------


def save_adapter(model: Any, folder: Path | str, base: str) -> None:
    """Write only A and B, and the name of their `base` model. `model` may be transformers' own."""
    names = peft_names(model)
    tensors = {}
    ranks = {}
    alphas = {}
    for theirs, ours in names.items():
        layers: list[Any] = [model.get_submodule(name) for name in ours]
        adapted = [layer for layer in layers if _is_adapted(layer)]
        if adapted:
            A, B = _fuse(layers)
            A_key, B_key = _keys(theirs)
            tensors[A_key] = A.detach().contiguous()
            tensors[B_key] = B.detach().contiguous()
            ranks[theirs] = len(A)
            alphas[theirs] = adapted[0].scale * len(A)
    require(ranks, "the model has no adapter to save")

    # List targets by short names, such as q_proj, unless those would select other layers too.
    targets = sorted({name.rpartition(".")[2] for name in ranks})
    if _matching(names, targets) != list(ranks):
        targets = list(ranks)

    first = next(iter(ranks))  # its rank and alpha are the defaults, and the patterns list the rest
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if hasattr(model, "lm_head") else None,
        "base_model_name_or_path": base,
        "r": ranks[first],
        "lora_alpha": alphas[first],
        "fan_in_fan_out": model.config.model_type == "gpt2",
        "target_modules": targets,
        "rank_pattern": {name: r for name, r in ranks.items() if r != ranks[first]},
        "alpha_pattern": {name: a for name, a in alphas.items() if a != alphas[first]},
    }
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    files.write_json(folder / "adapter_config.json", settings)


def _fuse(layers: list[Any]) -> tuple[Tensor, Tensor]:
    """One update for layers that are stored as one matrix, such as GPT-2's q, k and v."""
    As = [layer.A for layer in layers if _is_adapted(layer)]
    Bs = []
    for layer in layers:
        if _is_adapted(layer):
            Bs.append(layer.B.cpu())
        else:  # a B of rank 0, which becomes rows of zeros
            Bs.append(torch.zeros(len(layer.weight), 0))

    if len(As) == 3 and As[0] is As[1]:  # they share an A, as when PEFT made them
        return As[0].cpu(), torch.cat(Bs)
    # Otherwise the update is wider: the As are stacked, and each B has a block of its own.
    return torch.cat([A.cpu() for A in As]), torch.block_diag(*Bs)


# ---- Reading -----------------------------------------------------------------------------------


def read_updates(model: Transformer, source: str | Path) -> Updates:
    """An adapter from a folder or the hub, checked in full against `model`."""
    with blame(f"adapter {source}"):
        settings = _read_settings(str(source))
        file = model_file(str(source), "adapter_model.safetensors", needed=True)
        tensors = load_file(file)
        base = settings.get("base_model_name_or_path")
        mismatch = f"does not fit this model; it is for {base}"

        names = peft_names(model)
        targets = _matching(names, settings["target_modules"])
        is_partial = settings.get("layers_to_transform") is not None
        expected = [] if is_partial or settings.get("exclude_modules") else targets

        # With an update on the output layer, PEFT also stores that layer, and loads it again.
        head = tensors.pop("base_model.model.lm_head.base_layer.weight", None)
        if head is not None:
            own: Any = model.lm_head.weight
            own = own.read() if own.is_meta else own
            require(torch.equal(own.to(head), head), f"the lm_head that it holds {mismatch}")

        updates: Updates = {}
        for theirs, ours in names.items():
            A_key, B_key = _keys(theirs)
            if A_key not in tensors and theirs not in expected:
                continue
            require(A_key in tensors and B_key in tensors, f"it lacks {theirs}, so it {mismatch}")
            require(theirs in targets, f"it holds {theirs}, which is not in its target_modules")
            A = nn.Parameter(tensors.pop(A_key).float())
            B = nn.Parameter(tensors.pop(B_key).float())
            outputs, inputs = model.get_parameter(f"{ours[0]}.weight").shape
            require(len(B) == outputs * len(ours) and A.size(1) == inputs, f"{theirs} {mismatch}")
            updates |= unfuse(ours, A, B, _scale(settings, theirs, rank=len(A)))

        left_over = next(iter(tensors), None)  # a tensor that belongs to none of our layers
        require(left_over is None, f"{left_over} {mismatch}")
        require(updates, f"it {mismatch}")
    return updates


def _read_settings(source: str) -> Row:
    settings = files.read_json(model_file(source, "adapter_config.json", needed=True))
    require(settings["peft_type"] == "LORA", f"{settings['peft_type']} is not LoRA")
    turned_on = [key for key, value in settings.items() if value and value != "none"]
    refused = [key for key in turned_on if not UNDERSTOOD.fullmatch(key)]
    if settings.get("init_lora_weights", True) not in PLAIN_STARTS:
        refused.append(f"{settings['init_lora_weights']} as init_lora_weights")
    require(not refused, f"it uses {', '.join(refused)}, which is not supported")
    return settings


def _scale(settings: Row, layer: str, rank: int) -> float:
    divisor = rank**0.5 if settings.get("use_rslora") else rank
    for pattern, alpha in (settings.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", layer):
            return alpha / divisor
    return settings["lora_alpha"] / divisor


def unfuse(names: list[str], A: nn.Parameter, B: Tensor, scale: float) -> Updates:
    """Undo `_fuse`: split one update into one for each layer in `names`.

    If B is block-diagonal, each layer gets its own block and rows of A. Otherwise they share A.
    """
    parts = dict(zip(names, B.detach().chunk(len(names)), strict=True))
    nonzero_columns = {name: part.any(0) for name, part in parts.items()}
    parts_per_column = torch.stack(list(nonzero_columns.values())).sum(0)
    is_block_diagonal = (parts_per_column == 1).all()

    updates: Updates = {}
    for name, part in parts.items():
        own = nonzero_columns[name]
        if not is_block_diagonal:
            updates[name] = A, nn.Parameter(part.clone()), scale
        elif own.any():
            updates[name] = nn.Parameter(A[own]), nn.Parameter(part[:, own]), scale
    return updates
