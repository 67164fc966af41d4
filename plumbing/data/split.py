"""Choose the rows to test on, and keep them out of training. docs/data.md explains the rule."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import numpy as np

from plumbing.data.reader import File, Reader


class Part(NamedTuple):
    """One file of a run."""

    source: str
    reader: Reader
    is_tested: bool = True
    eval_source: str | None = None  # rows to test on, in place of some of its own
    eval_reader: Reader | None = None  # None is `reader`


class Split(NamedTuple):
    """What became of a file's rows, by their numbers in it. All the others are trained on."""

    held_out: list[int]
    removed: list[int]  # because they overlap with rows that another file gives to test on
    evaluated: list[list[int]]  # each is a row's number, and which piece of it if it was divided


def read(parts: dict[str, Part], may_adopt: bool) -> tuple[dict[str, File], dict[str, File]]:
    """Each part's file, and the file that its test rows come from, which may be the same."""
    files: dict[str, File] = {}
    test_files = {}
    for name, part in parts.items():
        is_first = not files
        files[name] = test_files[name] = part.reader.read(part.source, show=True)
        # Only the first file may give the model a chat template, or the earlier ones would differ.
        if is_first and may_adopt and files[name].is_mostly_chats:
            part.reader.tokenizer.adopt_transcript()
        if part.eval_source:
            test_files[name] = (part.eval_reader or part.reader).read(part.eval_source)
    return files, test_files


def choose(
    parts: dict[str, Part], files: dict[str, File], test_files: dict[str, File], size: int | None
) -> dict[str, Split]:
    """Evaluate up to `size` rows of each part. No part trains on what any of them holds out."""
    if size == 0:
        return {name: Split([], [], []) for name in parts}
    keys = {name: _keys(file) for name, file in files.items()}
    tests = {}
    for name, part in parts.items():
        if part.eval_source:
            tests[name] = np.arange(len(test_files[name].rows))
        else:
            tests[name] = np.flatnonzero(is_held_out(keys[name]) & part.is_tested)

    splits = {}
    for name, part in parts.items():
        file = files[name]
        held = tests[name][:0] if part.eval_source else tests[name]
        overlaps = [_overlaps(file, keys[name], test_files[other], tests[other]) for other in parts]
        removed = np.flatnonzero(np.any(overlaps, axis=0))

        if part.eval_source or part.reader.scores_replies():
            evaluated = sample(tests[name].tolist(), size)
        else:  # the model writes the replies, so ask each prompt once, as common.hold_out does
            _, firsts = np.unique(file.whole_hashes[held], return_index=True)
            evaluated = held[firsts][:size].tolist()
        splits[name] = by_number(file, test_files[name], held, removed, evaluated)
    return splits


def is_held_out(hashes: np.ndarray) -> np.ndarray:
    """Those under 0.1. If that is none or all, the lowest tenth, so that each side gets some."""
    is_low = hashes < 0.1
    distinct = np.unique(hashes)
    if is_low.any() and not is_low.all():
        return is_low
    return hashes < distinct[min(max(1, len(distinct) // 10), len(distinct) - 1)]


def sample(indices: Sequence[int], size: int | None) -> list[int]:
    """Up to `size` of them at random, in their order, and the same for every seed."""
    if size is None or len(indices) <= size:
        return list(indices)
    return sorted(Random(0).sample(indices, size))


def _keys(file: File) -> np.ndarray:
    """The hash that decides each row's side: that of its shortest beginning which is not common.

    That is its first question, unless so many rows share it that they are not one example.
    """
    _, distinct = np.unique(file.whole_hashes, return_index=True)
    values, counts = np.unique(file.hashes[np.isin(file.owners, distinct)], return_counts=True)
    common = values[counts > max(16, len(distinct) / 20)]
    is_rare = ~np.isin(file.hashes, common)

    keys = np.ones(len(file.rows))  # a row that all those others begin with is not held out
    rows, firsts = np.unique(file.owners[is_rare], return_index=True)
    keys[rows] = file.hashes[is_rare][firsts]
    return keys


def _overlaps(file: File, keys: np.ndarray, other: File, tests: np.ndarray) -> np.ndarray:
    """Which rows begin as one of the `tests` in the `other` file does, or contain a whole one."""
    beginnings = other.hashes[np.isin(other.owners, tests)]
    found = np.isin(keys, beginnings) | np.isin(keys, other.best_hashes[tests])
    found |= np.isin(file.best_hashes, beginnings)  # a chat may go on from a pair's chosen reply
    found[file.owners[np.isin(file.hashes, other.whole_hashes[tests])]] = True
    return found


# ---- A Split has row numbers, which stay valid if a later reader skips other rows ---------------


def by_number(
    file: File, test_file: File, held: np.ndarray, removed: np.ndarray, evaluated: list[int]
) -> Split:
    """The Split for these indices of usable rows."""
    held_numbers = np.unique(file.numbers[held])
    removed_numbers = np.setdiff1d(file.numbers[removed], held_numbers)
    numbers = test_file.numbers[evaluated]
    pieces = np.array(evaluated, int) - np.searchsorted(test_file.numbers, numbers)
    places = np.column_stack([numbers, pieces])
    return Split(held_numbers.tolist(), removed_numbers.tolist(), places.tolist())


def apply(split: Split, file: File, test_file: File) -> tuple[Sequence, list, dict[str, int]]:
    """The rows to train on, those to evaluate, and the counts for the summary."""
    is_held = np.isin(file.numbers, split.held_out)
    is_removed = np.isin(file.numbers, split.removed)
    rows = file.rows.select(~is_held & ~is_removed)
    tests = []
    for number, piece in split.evaluated:
        start, end = np.searchsorted(test_file.numbers, [number, number + 1])
        if start + piece < end:
            tests.append(test_file.rows[start + piece])
    return rows, tests, {"held_out": int(is_held.sum()), "removed": int(is_removed.sum())}
