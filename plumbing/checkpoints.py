"""Save the parts of a run that a script names, and restore them in place."""

import shutil
from pathlib import Path
from typing import Any
from zlib import crc32

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import common
from common import Row
from plumbing import durable, format1, sharding
from plumbing.claims import FORMAT
from plumbing.messages import blame, require


def needs_all_ranks(parts: Row) -> bool:
    """Otherwise the first rank holds everything, and can save it even if the others have died."""
    optimizers = [part for part in parts.values() if isinstance(part, Optimizer)]
    weights = [weight for optimizer in optimizers for weight in _weights(optimizer)]
    return any(map(sharding.is_sharded, weights))


def save(folder: Path, parts: Row, facts: Row, alone: bool = False) -> None:
    """Replace the checkpoint. All ranks call this, or else the first one does it `alone`."""
    state: Row = facts | {"format": FORMAT, "parts": {}, "frozen": _frozen_checksums(parts)}
    for name, part in parts.items():
        if name != "per_rank":
            # A reference is all frozen, but differs from the loaded model where the policy trains.
            original = parts.get("policy") if name == "reference" else part
            state["parts"][name] = _state_of(part, original)

    # Only when every rank has written its own file does state.pt move on to this step.
    files = _rank_files(folder, len(facts["history"]), common.world_size())
    if "per_rank" in parts:
        own = parts["per_rank"].state_dict()
        common.share_out(lambda mine: durable.write_tensors(mine[0], own), files)
        state["ranks"] = len(files)

    def commit() -> None:
        durable.write_tensors(folder / "checkpoint" / "state.pt", state)
        for old in set(folder.glob("checkpoint/step-*")) - {files[0].parent}:
            shutil.rmtree(old)

    if alone:
        commit()
    else:
        common.on_first_rank(commit)


def read(folder: Path, script: str, extendable: bool) -> Row:
    file = folder / "checkpoint" / "state.pt"
    common.on_first_rank(durable.verify_tensors, file)
    state = durable.read_tensors(file)
    require(state["format"] <= FORMAT, f"{file}: a newer papertrain wrote it")
    return format1.upgrade(state, folder, script, extendable) if state["format"] == 1 else state


def restore(folder: Path, parts: Row, state: Row) -> None:
    # A script saves its reference only when --model cannot stand in for it.
    is_lost = "reference" in state["parts"] and "reference" not in parts and state["frozen"]
    require(not is_lost, "--resume: this run began with train(config, model), and must go on so")

    frozen = common.on_first_rank(_frozen_checksums, parts)
    for name, saved in state["parts"].items():
        if name in parts:
            with blame(f"--resume: the {name} is not the one that this run began with"):
                is_same = state["frozen"].get(name) in (None, frozen.get(name))
                require(is_same, "its frozen weights differ")
                _load(parts[name], saved)

    if "per_rank" in parts:
        ranks = state["ranks"]
        require(ranks == common.world_size(), f"--resume: this run needs {ranks} ranks")
        files = _rank_files(folder, len(state["history"]), ranks)
        common.share_out(lambda mine: durable.verify_tensors(mine[0]), files)
        with blame("--resume"):
            own = torch.load(files[common.rank()], "cpu", weights_only=True)
            parts["per_rank"].load_state_dict(own)


def _rank_files(folder: Path, step: int, ranks: int) -> list[Path]:
    return [folder / f"checkpoint/step-{step}/rank-{rank}.pt" for rank in range(ranks)]


def _weights(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _frozen(module: nn.Module) -> dict[str, Tensor]:
    named = module.named_parameters(remove_duplicate=False)
    return {name: weight for name, weight in named if not weight.requires_grad}


def _frozen_checksums(parts: Row) -> dict[str, int]:
    """Frozen weights are not saved, so a resume checks that it has been given the same ones."""
    checksums = {}
    for name, part in parts.items():
        if isinstance(part, nn.Module) and name != "reference":
            # The first rank holds each matrix's first row, however many ranks there are.
            matrices = [weight for weight in _frozen(part).values() if weight.ndim == 2]
            samples = [sharding.local(matrix)[:1, :64].tolist() for matrix in matrices]
            checksums[name] = crc32(repr(samples).encode())
    return checksums


def _state_of(part: Any, original: Any) -> Any:
    """A part's state, whole and on the CPU, less the weights that are frozen in its `original`."""
    if isinstance(part, nn.Module):
        frozen = _frozen(original) if original is not None else {}
        copies: dict[int, Any] = {}  # so that tied weights are written once
        state = {}
        for name, tensor in part.state_dict(keep_vars=True).items():
            if name not in frozen or tensor.numel() == 1:  # a reward's bias is set, not trained
                if id(tensor) not in copies:
                    copies[id(tensor)] = _on_cpu(tensor)
                state[name] = copies[id(tensor)]
        return state
    if isinstance(part, Optimizer):  # without its learning rate, which the flags decide
        moments = part.state_dict()["state"]
        return {i: {key: _on_cpu(value) for key, value in moments[i].items()} for i in moments}
    return part if isinstance(part, list | dict) else part.state_dict()


def _on_cpu(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    whole = sharding.gathered(value)
    return whole.cpu() if common.rank() == 0 else None


def _load(part: Any, saved: Any) -> None:
    if isinstance(part, nn.Module):
        current = part.state_dict()
        trained = current.keys() - _frozen(part)
        unmatched = (saved.keys() - current.keys()) | (trained - saved.keys())
        require(not unmatched, f"only one of them has {min(unmatched, default='')} to train")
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
    """An optimizer keeps the tensors that it is given, and these are views of the mapped file."""
    return sharding.sliced_like(value, weight).clone() if isinstance(value, Tensor) else value
