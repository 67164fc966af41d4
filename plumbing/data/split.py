"""Read a run's files, and split their rows into those to train on and those to test on."""

from collections.abc import Sequence
from random import Random
from typing import Any, NamedTuple

import numpy as np

from common import require
from plumbing.data import held_out, kinds
from plumbing.data.reader import File, Reader
from plumbing.messages import say


class Part(NamedTuple):
    """One file of a run."""

    source: str
    reader: Reader
    is_tested: bool = True
    eval_source: str | None = None  # rows to test on, in place of some of its own
    eval_reader: Reader | None = None  # None is `reader`


def read(
    parts: dict[str, Part], eval_size: int | None
) -> tuple[dict[str, Sequence[Any]], dict[str, list[Any]]]:
    """Each part's rows to train on and to test on. None trains on a prompt that any tests on."""
    files: dict[str, File] = {}
    held = {}
    for name, part in parts.items():
        # Only the first file may give the model a chat template, or the earlier ones would differ.
        sets_format = not files or part.reader.tokenizer.template is not None
        files[name] = file = part.reader.read(part.source, sets_format)
        if part.eval_source:
            held[name] = (part.eval_reader or part.reader).read(part.eval_source)
        elif part.is_tested and isinstance(part.reader, kinds.Problems):
            held[name] = _pick(file, held_out.one_row_each(file.hashes, file.held))
        elif part.is_tested:
            held[name] = _pick(file, np.isin(file.hashes, file.held))
        if isinstance(part.reader, kinds.Demonstrations):
            count = len(held[name].rows)
            held[name] = _pick(held[name], Random(0).sample(range(count), count))

    tests = {name: list(file.rows[:eval_size]) for name, file in held.items()}
    test_hashes = np.concatenate([file.hashes for file in held.values()])
    rows: dict[str, Sequence[Any]] = {}
    for name, file in files.items():
        is_held = np.isin(file.hashes, test_hashes)
        if len(parts) == 1 and parts[name].eval_source:
            is_held[:] = False
        require(
            not is_held.all(), f"{parts[name].source}: all its prompts are held out for testing"
        )
        rows[name] = file.rows.select(~is_held)
        counts = f"{len(rows[name]):,} rows to train on, {len(tests.get(name, [])):,} to test"
        say(f"{parts[name].source}: {counts}")
    return rows, tests


def _pick(file: File, which: Any) -> File:
    """The rows that a slice, a mask or some indices select."""
    return File(file.rows.select(which), file.hashes[which], file.held)
