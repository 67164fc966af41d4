"""Record a run's flags and inputs, and decide whether a resume is still the same run."""

import json
import os
from dataclasses import fields
from pathlib import Path
from typing import Any
from zlib import crc32

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from common import Row
from plumbing.flags import flag
from plumbing.messages import require

# A resume may change these flags, which do not affect the objective.
_FREE = {"output_dir", "resume", "max_steps", "num_train_epochs", "save_steps", "eval_steps"}
_FREE |= {"micro_batch_size", "generation_batch_size", "save_completions"}
_FREE |= {"device", "dtype", "compile", "fsdp", "gradient_checkpointing"}
_FREE |= {"predict", "budget", "bootstrap", "drop_highest"}  # to analyse a finished sweep again
# It may also change these, and the run then reports the change.
_REPORTED = {"learning_rate", "sft_learning_rate", "rm_learning_rate"}

# A flag whose name ends in one of these may name a file or a folder.
_MODELS = ("model", "student", "teacher", "adapter", "reference")
_INPUTS = (*_MODELS, "data", "table", "tokenizer", "reward")


def as_json(config: Any) -> Row:
    values = {field.name: getattr(config, field.name) for field in fields(config)}
    return json.loads(json.dumps(values, default=_name_of))


def without_own_files(settings: Row, given: Row, folder: Path) -> Row:
    """Set to None the paths of a demo's model and data, which move with its output folder."""
    kept = dict(settings)
    for key, value in settings.items():
        was_filled_in = key.endswith(_INPUTS) and isinstance(value, str) and not given.get(key)
        if was_filled_in and folder.resolve() in Path(value).resolve().parents:
            kept[key] = None
    return kept


def _name_of(value: Any) -> str:
    if not callable(value):
        return str(value)
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"


def _texts(value: Any) -> list[str]:
    """The values of a flag that takes one or several."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str)]


def _local_part(key: str, text: str) -> str:
    """The path in FILE, FILE.py:FUNCTION or FOLDER:CONFIG:SPLIT, or "" if there is none."""
    while text and not os.path.exists(text):
        text = text.rpartition(":")[0]
    is_module = key.endswith("reward") and not text.endswith(".py")
    return "" if is_module else text


# ---- Finding the inputs again ------------------------------------------------------------------


def places(settings: Row, folder: Path) -> dict[str, list[str]]:
    """For each input's path as it was typed: the absolute path, and that relative to `folder`."""
    found = {}
    for key, value in settings.items():
        if not key.endswith(_INPUTS):
            continue
        for text in _texts(value):
            typed = _local_part(key, text)
            if typed:
                path = Path(typed).absolute()
                found[typed] = [str(path)]
                if path.anchor == folder.absolute().anchor:  # not so across Windows drives
                    found[typed].append(os.path.relpath(path.resolve(), folder.resolve()))
    return found


def relocated(settings: Row, known: dict[str, list[str]], folder: Path) -> Row:
    """`settings`, with input paths corrected for a new working directory or a moved `folder`.

    `known` is what `places` returned when the run was saved.
    """

    def find(text: Any) -> Any:
        if isinstance(text, list):
            return [find(item) for item in text]
        for typed, candidates in known.items():
            if str(text) == typed or str(text).startswith(f"{typed}:"):  # as in FILE.py:FUNCTION
                paths = [os.path.normpath(folder.resolve() / path) for path in candidates]
                existing = [path for path in paths if os.path.exists(path)]
                if existing and os.path.abspath(typed) not in existing:
                    return existing[0] + text.removeprefix(typed)
        return text

    inputs = {key: find(value) for key, value in settings.items() if key.endswith(_INPUTS)}
    return settings | inputs


# ---- Recognising the inputs --------------------------------------------------------------------


def fingerprints(settings: Row) -> dict[str, str]:
    """A checksum for each flag that names files, so that they may move but may not change."""
    found = {}
    for key, value in settings.items():
        if key.endswith(_INPUTS):
            files = [file for text in _texts(value) for file in _files(key, text)]
            if files:
                found[key] = " ".join(str(_checksum(file)) for file in files)
    return found


def _files(key: str, text: str) -> list[Path]:
    """The file that a flag names, or a model's weights, in its folder or the hub's cache."""
    local = _local_part(key, text)
    if os.path.isfile(local):
        return [Path(local)]
    if not key.endswith(_MODELS):
        return []
    if local:
        return sorted(Path(local).glob("*.safetensors"))
    try:
        cached = try_to_load_from_cache(text, "config.json")
    except HFValidationError:  # a model that the chosen stage never loads need not exist
        return []
    if not isinstance(cached, str):
        return []
    return sorted(Path(cached).parent.glob("*.safetensors"))


def _checksum(path: Path) -> int:
    block = 2**16
    size = path.stat().st_size
    # Training changes weights throughout, so a thousand blocks are enough to tell models apart.
    stride = max(block, size // 1000) if path.suffix == ".safetensors" else block
    checksum = 0
    with open(path, "rb") as file:
        for offset in range(0, size, stride):
            file.seek(offset)
            checksum = crc32(file.read(block), checksum)
    return checksum


def changes(saved: Row, now: Row, config_type: Any) -> list[str]:
    """What a resume has changed since the checkpoint `saved`. Refuses what it may not change."""
    settings = now["config"]
    checksums = now["checksums"]
    defaults = {field.name: field.default for field in fields(config_type)}
    found = []
    for key, new in settings.items():
        old = saved["config"].get(key, defaults[key])  # the flag may be newer than the run
        if isinstance(old, tuple):
            old = list(old)
        old_text = " ".join(_texts(old)) or old
        began = f"--resume: this run began with {flag(key)} {old_text}"
        has_checksums = key in saved["checksums"] and key in checksums
        is_edited = has_checksums and saved["checksums"][key] != checksums[key]

        is_sweep = "widths" in settings  # scaling.py, whose runs must stay comparable
        if key in _REPORTED and not is_sweep:
            if new != old:
                found.append(f"{flag(key)} has changed from {old} to {new}")
        elif key.endswith("reward"):  # its file may change, so that a bug in it can be fixed
            require(_names(new) == _names(old), began)
            if is_edited:
                found.append(f"the file of {flag(key)} {' '.join(_texts(new))} has changed")
        elif has_checksums:
            require(not is_edited, f"{began} unedited, but the contents of {new} are different")
        elif key.endswith(_INPUTS) and new and _local_part(key, new):
            require(_names(new) == _names(old), began)
        else:
            require(new == old or key in _FREE, began)
    return found


def _names(value: Any) -> list[str]:
    """A flag's file names, without their folders, which depend on the working directory."""
    return [Path(text).name for text in _texts(value)]
