"""Record a run's flags and inputs, and decide whether a resume is still the same run."""

import json
import os
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any
from zlib import crc32

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from common import Config, Row, RunFlags, require
from plumbing.flags import flag


def as_json(config: RunFlags) -> Row:
    values = {field.name: getattr(config, field.name) for field in fields(config)}
    return json.loads(json.dumps(values, default=_name_of))


def _name_of(value: Any) -> str:
    if not callable(value):
        return str(value)
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"


def without_own_files(config: Config, given: RunFlags, folder: Path) -> Config:
    """Set to None the paths of a demo's model and data, which move with its output folder."""
    own: Row = {}
    for key, _, local in _inputs(config):
        if local and not getattr(given, key) and folder.resolve() in Path(local).resolve().parents:
            own[key] = None
    return replace(config, **own)


def _inputs(config: RunFlags) -> Iterator[tuple[str, str, str]]:
    """Each input's flag, its text, and the path in it, which is "" unless it is on this machine.

    The text is like FILE, FILE.py:FUNCTION, FOLDER:CONFIG:SPLIT or a name on the hub.
    """
    code = config.marked("code")
    for key in sorted(config.marked("source") | code):
        for text in _texts(getattr(config, key)):
            local = text
            while local and not os.path.exists(local):
                local = local.rpartition(":")[0]
            is_module = key in code and not local.endswith(".py")
            yield key, text, "" if is_module else local


def _texts(value: Any) -> list[str]:
    """The values of a flag that takes one or several."""
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, str)]


# ---- Finding the inputs again ------------------------------------------------------------------


def places(config: RunFlags, folder: Path) -> dict[str, list[str]]:
    """For each input's path as it was typed: the absolute path, and that relative to `folder`."""
    found = {}
    for _, _, typed in _inputs(config):
        if typed:
            path = Path(typed).absolute()
            found[typed] = [str(path)]
            if path.anchor == folder.absolute().anchor:  # not so across Windows drives
                found[typed].append(os.path.relpath(path.resolve(), folder.resolve()))
    return found


def relocated(config: Config, known: dict[str, list[str]], folder: Path) -> Config:
    """`config`, with input paths corrected for a new working directory or a moved `folder`.

    `known` is what `places` returned when the run was saved.
    """

    def find(text: Any) -> Any:
        if isinstance(text, tuple):
            return tuple(find(item) for item in text)
        for typed, candidates in known.items():
            if text == typed or text.startswith(f"{typed}:"):  # as in FILE.py:FUNCTION
                paths = [os.path.normpath(folder.resolve() / path) for path in candidates]
                existing = [path for path in paths if os.path.exists(path)]
                if existing and os.path.abspath(typed) not in existing:
                    return existing[0] + text.removeprefix(typed)
        return text

    return replace(config, **{key: find(getattr(config, key)) for key, _, _ in _inputs(config)})


# ---- Recognising the inputs --------------------------------------------------------------------


def fingerprints(config: RunFlags) -> dict[str, str]:
    """A checksum for each flag that names files, so that they may move but may not change."""
    checksums: dict[str, list[str]] = {}
    for key, text, local in _inputs(config):
        for file in _files(local) if local else _cached_weights(text):
            checksums.setdefault(key, []).append(str(_checksum(file)))
    return {key: " ".join(numbers) for key, numbers in checksums.items()}


def _files(local: str) -> list[Path]:
    """A file, a model's weights, or else all that is in a folder and is not hidden."""
    if os.path.isfile(local):
        return [Path(local)]
    folder = Path(local)
    inside = [file.relative_to(folder) for file in folder.rglob("*") if file.is_file()]
    visible = [folder / name for name in inside if "/." not in f"/{name.as_posix()}"]
    # The library `datasets` may leave caches beside the data that it reads.
    data = [file for file in visible if not file.name.startswith("cache-")]
    return sorted(folder.glob("*.safetensors")) or sorted(data)


def _cached_weights(name: str) -> list[Path]:
    try:
        cached = try_to_load_from_cache(name, "config.json")
    except HFValidationError:  # it is not a model's name
        return []
    return sorted(Path(cached).parent.glob("*.safetensors")) if isinstance(cached, str) else []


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


def changes(saved: Row, config: RunFlags, checksums: dict[str, str]) -> list[str]:
    """What a resume has changed since the checkpoint `saved`. Refuses what it may not change."""
    began_with = as_json(type(config)()) | saved["config"]  # a flag may be newer than the run
    free, noted, code = (config.marked(mark) for mark in ("free", "noted", "code"))
    local = {key for key, _, path in _inputs(config) if path}

    found = []
    for key, new in as_json(config).items():
        old = began_with[key]
        began = f"--resume: this run began with {flag(key)} {' '.join(_texts(old)) or old}"
        has_checksums = key in saved["checksums"] and key in checksums
        is_edited = has_checksums and saved["checksums"][key] != checksums[key]
        if key in noted:
            if new != old:
                found.append(f"{flag(key)} has changed from {old} to {new}")
        elif key in code:  # its file may change, so that a bug in it can be fixed
            require(_names(new) == _names(old), began)
            if is_edited:
                found.append(f"the file of {flag(key)} {' '.join(_texts(new))} has changed")
        elif has_checksums:
            require(not is_edited, f"{began} unedited, but the contents of {new} are different")
            require(_part_of(new) == _part_of(old), began)
        elif key in local:
            require(_names(new) == _names(old), began)
        else:
            require(new == old or key in free, began)
    return found


def _names(value: Any) -> list[str]:
    """A flag's file names, without their folders, which depend on the working directory."""
    return [Path(text).name for text in _texts(value)]


def _part_of(value: Any) -> list[str]:
    """The CONFIG:SPLIT that follows a folder's name."""
    return [name.partition(":")[2] for name in _names(value)]
