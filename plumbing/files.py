"""Read JSON and tensors, and write them so that a kill or a full disk leaves the old version."""

import json
import os
import shutil
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from common import Row, require
from plumbing.messages import blame


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path. The file or folder that is written there then replaces `path`."""
    draft = path.with_name(f".{path.name}.tmp")  # a name that no file of the user's will have
    with blame(f"cannot write {path}"):
        _remove(draft)  # a killed run may have left one
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            _move(draft, path)
        finally:
            _remove(draft)


def _move(draft: Path, path: Path) -> None:
    if draft.is_dir() and path.is_dir():  # one file at a time, to keep any that the user added
        for file in list(draft.iterdir()):
            _move(file, path / file.name)
        return
    for written in [*draft.rglob("*"), draft]:
        _flush(written)
    draft.replace(path)
    _flush(path.parent)


def _flush(path: Path) -> None:
    if path.is_dir():
        with suppress(OSError):  # Windows and some network file systems cannot sync a folder
            _sync(os.open(path, os.O_RDONLY))
    else:
        _sync(os.open(path, os.O_RDWR))


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.is_file():
        path.unlink()


def read_json(path: Path, optional: bool = False) -> Any:
    with blame(path.name):
        if optional and not path.exists():
            return {}
        return json.loads(path.read_text("utf-8-sig"))


def write_rows(rows: Iterable[Row], path: Path) -> None:
    """Write one JSON object per line."""
    text = "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
    with replacing(path) as draft:
        # UTF-8 cannot hold half of a surrogate pair, which is then written as JSON's escape for it.
        draft.write_text(text, "utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=2, default=str) + "\n", "utf-8")


def write_tensors(path: Path, state: Any) -> None:
    with replacing(path) as draft, open(draft, "wb") as file:
        torch.save(state, file)


def verify_tensors(path: Path) -> None:
    """torch.save writes a zip archive with a checksum for each tensor. torch.load ignores them."""
    with blame(f"--resume: {path} is damaged"), zipfile.ZipFile(path) as archive:
        entry = archive.testzip()
        require(entry is None, f"the checksum of {entry} is wrong")


def read_tensors(path: Path) -> Any:
    with blame(f"--resume: {path}"):  # memory-mapped, so that a node's ranks share one copy
        return torch.load(path, "cpu", weights_only=True, mmap=os.name != "nt")
