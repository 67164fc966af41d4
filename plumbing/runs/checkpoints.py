"""Save the parts of a run that a script names, and restore them in place."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any
from zlib import crc32

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import common
from common import Row, require
from plumbing import files
from plumbing.messages import blame
from plumbing.models import sharding
from plumbing.runs import old_formats
from plumbing.runs.folders import FORMAT
from plumbing.runs.ranks import on_first_rank


def needs_all_ranks(parts: Row) -> bool:
    """Whether any state is sharded. If not, the first rank can save even if the others died."""
    models = [part for part in parts.values() if isinstance(part, nn.Module)]
    return "per_rank" in parts or any(map(sharding.is_sharded, nn.ModuleList(models).modules()))


def save(folder: Path, parts: Row, metadata: Row, rebuilt: set[str], alone: bool = False) -> None:
    """Replace the checkpoint. All ranks call this, or else the first one does it `alone`.

    A resume can build the `rebuilt` parts again, so they get only a checksum. A part named
    "per_rank" differs between ranks, so each rank writes it to a file of its own.
    """
    checksums = _frozen_checksums(parts, rebuilt)
    state: Row = metadata | {"format": FORMAT, "parts": {}, "frozen": checksums}
    for name, part in parts.items():
        if name not in {"per_rank", *rebuilt}:
            # All of a reference is frozen, but it may differ from --model wherever the policy
            # trains. So those are the weights to save.
            original = parts.get("policy") if name == "reference" else part
            state["parts"][name] = _state_of(part, original)

    # Only when every rank has written its own file does state.pt move on to this step.
    shards = _rank_files(folder, len(metadata["history"]), common.world_size())
    if "per_rank" in parts:
        own = parts["per_rank"].state_dict()
        _on_own_file(shards, lambda file: files.write_tensors(file, own))
        state["ranks"] = len(shards)

    def commit() -> None:
        files.write_tensors(folder / "checkpoint" / "state.pt", state)
        for old in set(folder.glob("checkpoint/step-*")) - {shards[0].parent}:
            shutil.rmtree(old)

    if alone:
        commit()
    else:
        on_first_rank(commit)


def read(folder: Path, script: str, extendable: bool) -> Row:
    file = folder / "checkpoint" / "state.pt"
    on_first_rank(files.verify_tensors, file)
    state = files.read_tensors(file)
    require(state["format"] <= FORMAT, f"{file}: a newer papertrain wrote it")
    if state["format"] < FORMAT:
        return old_formats.upgrade(state, folder, script, extendable)
    return state


def restore(folder: Path, parts: Row, state: Row) -> None:
    old_formats.renumber_moments(state, parts)
    rebuilt = parts.keys() - state["parts"].keys()
    frozen = on_first_rank(_frozen_checksums, parts, rebuilt)
    for name, part in parts.items():
        with blame(f"--resume: the {name} is not the one that this run began with"):
            is_same = state["frozen"].get(name) in (None, frozen.get(name))
            require(is_same, "its frozen weights differ")
            if name not in rebuilt:
                _load(part, state["parts"][name])

    if "per_rank" in parts:
        ranks = state["ranks"]
        require(ranks == common.world_size(), f"--resume: this run needs {ranks} ranks")
        shards = _rank_files(folder, len(state["history"]), ranks)
        _on_own_file(shards, files.verify_tensors)
        with blame("--resume"):
            own = torch.load(shards[common.rank()], "cpu", weights_only=True)
            parts["per_rank"].load_state_dict(own)


def _rank_files(folder: Path, step: int, ranks: int) -> list[Path]:
    return [folder / f"checkpoint/step-{step}/rank-{rank}.pt" for rank in range(ranks)]


def _on_own_file(shards: list[Path], work: Callable[[Path], object]) -> None:
    """Rank i calls `work(shards[i])`. All wait for each other, and all raise if one does."""
    common.divide(lambda mine: [work(mine[0])], shards)


def _weights(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _frozen(module: nn.Module) -> dict[str, Tensor]:
    named = module.named_parameters(remove_duplicate=False)
    return {name: weight for name, weight in named if not weight.requires_grad}


def _frozen_checksums(parts: Row, rebuilt: set[str]) -> dict[str, int]:
    """Frozen weights are not saved, so a resume checks that it has been given the same ones."""
    checksums = {}
    for name, part in parts.items():
        if isinstance(part, nn.Module) and (name != "reference" or name in rebuilt):
            # Sample each matrix's first row, which the first rank holds however it is sharded.
            matrices = [weight for weight in _frozen(part).values() if weight.ndim == 2]
            samples = [sharding.local(matrix)[:1, :64].tolist() for matrix in matrices]
            checksums[name] = crc32(repr(samples).encode())
    return checksums


def _state_of(part: Any, original: Any) -> Any:
    """A part's state, gathered on the CPU, without the weights that are frozen in `original`."""
    if isinstance(part, nn.Module):
        frozen = _frozen(original) if original is not None else {}
        copies: dict[int, Any] = {}  # so that tied weights are written once
        state = {}
        for name, tensor in part.state_dict(keep_vars=True).items():
            is_scalar = tensor.numel() == 1  # a reward model's bias is frozen, but the run sets it
            if name in frozen and not is_scalar:
                continue
            if id(tensor) not in copies:
                copies[id(tensor)] = _on_cpu(tensor)
            state[name] = copies[id(tensor)]
        return state
    if isinstance(part, Optimizer):  # without its learning rate, which the flags decide
        by_weight = {}
        for i, moments in part.state_dict()["state"].items():
            by_weight[i] = {key: _on_cpu(value) for key, value in moments.items()}
        return by_weight
    if isinstance(part, list | dict):
        return part
    return part.state_dict()


def _on_cpu(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    whole = sharding.gathered(value)
    return whole.cpu() if common.rank() == 0 else None


def _load(part: Any, saved: Any) -> None:
    if isinstance(part, nn.Module):
        current = part.state_dict()
        trained = current.keys() - _frozen(part)
        unexpected = saved.keys() - current.keys()
        missing = trained - saved.keys()
        unmatched = unexpected | missing
        example = min(unmatched, default="")
        require(not unmatched, f"{example} is a trained weight in only one of the two")
        slices = {name: sharding.sliced_like(saved[name], current[name]) for name in saved}
        part.load_state_dict(slices, strict=False)
    elif isinstance(part, Optimizer):
        weights = _weights(part)
        state = {}
        for i, moments in saved.items():
            state[i] = {key: _own_copy(value, weights[i]) for key, value in moments.items()}
        part.load_state_dict(part.state_dict() | {"state": state})
    elif isinstance(part, list):
        part[:] = saved
    elif isinstance(part, dict):
        part.clear()
        part.update(saved)
    else:
        part.load_state_dict(saved)


def _own_copy(value: Any, weight: Tensor) -> Any:
    """Copy a tensor out of the memory-mapped file, since an optimizer keeps what it is given."""
    if not isinstance(value, Tensor):
        return value
    return sharding.sliced_like(value, weight).clone()
