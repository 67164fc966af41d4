"""Formats 1 and 2 did not store their split, so compute it again by the rules that they had."""

import math
from pathlib import Path
from random import Random

import numpy as np
from jinja2 import Undefined

from plumbing.data import kinds, split
from plumbing.data.reader import File, Reader
from plumbing.data.split import Part, Split
from plumbing.data.text import Text, TextSplit, starts_of

_PIPELINES = (kinds.Examples, kinds.Reasoning)  # the readers of instructgpt.py and r1.py


def restore(part: Part, began_in: int) -> Part:
    """Bring back what decided which file was tested on, and which tokens were hashed."""
    tokenizer = part.reader.tokenizer
    if began_in == 1:  # it did not give templates today's date
        tokenizer.template_kwargs["strftime_now"] = Undefined()
    path = Path(part.source)
    is_toy = path.name == "toy.jsonl" and b"".join(tokenizer.bytes.values()) == b"abcdef"
    if is_toy and isinstance(part.reader, kinds.Pairs) and not part.eval_source:
        return part._replace(eval_source=str(path.with_name("toy_eval.jsonl")))
    return part


def choose(
    parts: dict[str, Part],
    files: dict[str, File],
    test_files: dict[str, File],
    size: int | None,
    began_in: int,
) -> dict[str, Split]:
    hashes = {}
    tests = {}
    test_hashes = []
    for name, part in parts.items():
        hashes[name], lowest = _hashes(part.reader, files[name], began_in)
        own = hashes[name]
        held = np.flatnonzero(np.isin(own, lowest) & part.is_tested).tolist()
        if part.eval_source:
            own, _ = _hashes(part.eval_reader or part.reader, test_files[name], began_in)
            held = list(range(len(own)))
        elif isinstance(part.reader, kinds.Problems):  # each prompt's last row, lowest hash first
            held = [i for _, i in sorted({own[i]: i for i in held}.items())]
        if isinstance(part.reader, kinds.Demonstrations):  # a document was only its first piece
            _, firsts = np.unique(test_files[name].numbers, return_index=True)
            held = np.intersect1d(held, firsts).astype(int).tolist()
            held = Random(0).sample(held, len(held))
        tests[name] = held
        if not part.eval_source or isinstance(part.reader, _PIPELINES):
            test_hashes += own[held].tolist()

    splits = {}
    for name, part in parts.items():
        removed = np.flatnonzero(np.isin(hashes[name], test_hashes))
        is_own = np.isin(hashes[name], [] if part.eval_source else hashes[name][tests[name]])
        found = (np.flatnonzero(is_own), removed, tests[name][:size])
        splits[name] = split.by_number(files[name], test_files[name], *found)
    return splits


def _hashes(reader: Reader, file: File, began_in: int) -> tuple[np.ndarray, np.ndarray]:
    """Each usable row's hash, and the hashes that were held out: the lowest tenth, up to 1,000."""
    keys: dict[int, str] = {}  # by row number
    if began_in == 1:
        for i, number in enumerate(file.numbers.tolist()):
            keys.setdefault(number, _key_in_format_1(reader, *file.rows.entry(i)))
    else:  # skipped rows counted too
        for number, record in reader.records(file.source):
            said = [turn["content"].strip() for turn in record.prompt if turn["role"] != "system"]
            keys[number] = "\n\n".join(said)
    hashes = {n: Random(key.encode(errors="surrogatepass")).random() for n, key in keys.items()}

    distinct = np.unique([hashes[number] for number, key in keys.items() if key])
    tenth = max(1, len(distinct) // 10)
    if began_in == 1 and isinstance(reader, _PIPELINES):
        tenth = math.ceil((len(distinct) - 1) / 10)
    lowest = distinct[: min(tenth, 1000, len(distinct) - 1)]
    return np.array([hashes.get(number, 1.0) for number in file.numbers.tolist()]), lowest


def _key_in_format_1(reader: Reader, pieces: list, extra: dict) -> str:
    if isinstance(reader, kinds.Problems):
        return str(extra["prompt"])
    if isinstance(reader, kinds.Pairs):
        return str(tuple(pieces[0]))
    is_document = isinstance(reader, kinds.Demonstrations) and len(pieces[0]) == 1
    return str(pieces[1] if is_document else pieces[0])


def choose_text(
    text: Text, test_text: Text | None, length: int, size: int | None, is_mixed_in: bool
) -> TextSplit:
    """The last tenth was held out, which zero.py limited to 1,000 sequences."""
    count = len(starts_of(len((test_text or text).ids), length))
    if test_text:
        return TextSplit([], [], [], list(range(count))[:size])
    tenth = math.ceil(count / 10)
    held = list(range(max(1, count - (tenth if is_mixed_in else min(tenth, 1000))), count))
    return TextSplit([], [], held, held[:size])
