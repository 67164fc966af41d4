"""Write what a run leaves for its user: the log, the model and the summary."""

import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import torch

from common import Row
from plumbing import files, pretrained
from plumbing.messages import say
from plumbing.models import adapters


def read_log(folder: Path) -> list[Row]:
    return [json.loads(line) for line in _log_lines(folder)]


def _log_lines(folder: Path) -> list[str]:
    log = folder / "metrics.jsonl"
    return log.read_text("utf-8-sig").splitlines() if log.exists() else []


def _append(file: Path, lines: list[str]) -> None:
    with open(file, "a", encoding="utf-8") as opened:
        opened.writelines(f"{line}\n" for line in lines)


def append_to_log(folder: Path, record: Row) -> None:
    _append(folder / "metrics.jsonl", [json.dumps(record)])


def write_log(folder: Path, history: list[Row]) -> None:
    """Make the log equal `history`. A killed run may have logged steps past its last checkpoint."""
    unsaved = _log_lines(folder)[len(history) :]
    if unsaved:
        _append(folder / "unsaved.jsonl", unsaved)
        say(f"{len(unsaved)} logged steps were never saved. Their lines are now in unsaved.jsonl")
    with files.replacing(folder / "metrics.jsonl") as draft:
        _append(draft, [json.dumps(record) for record in history])


def write_model(folder: Path, model: Any, tokenizer: Any, base: Any, is_trained: bool) -> None:
    """`model` is a Transformer, or a reward model with one as its `body`, and a `head`."""
    body = getattr(model, "body", model)
    if adapters.has_adapter(body):
        with files.replacing(folder / "adapter") as draft:
            # PEFT may open the adapter from any directory.
            place = os.path.abspath(base) if base and os.path.isdir(base) else base
            adapters.save_adapter(body, draft, base=place)
            pretrained.save_tokenizer(tokenizer, draft)
    with files.replacing(folder / "model") as draft:
        if body is not model and is_trained:  # a random head must not pass for a reward model
            pretrained.save_reward_model(body, model.head.state_dict(), tokenizer, draft)
        else:
            pretrained.save(body, tokenizer, draft)


def copy_model(source: Path, folder: Path) -> None:
    for name in "adapter", "model":
        if (source / name).exists():
            with files.replacing(folder / name) as draft:
                shutil.copytree(source / name, draft)


def peak_memory_bytes() -> int | None:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024  # macOS counts bytes, and Linux kilobytes
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def say_summary(summary: Row, folder: Path) -> None:
    lines = [""]
    if summary["after"]:
        lines.append(f"{'held out':<28}{'before':>10}{'after':>10}")
    for key, after in summary["after"].items():
        before = summary["before"].get(key, float("nan"))  # an older run may not have measured it
        lines.append(f"{key:<28}{before:>10.3f}{after:>10.3f}")
    lines += ["", f"{summary['seconds']:.0f} s. Results are in {folder}"]
    say("\n".join(lines))
