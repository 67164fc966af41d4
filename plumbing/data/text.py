"""Read documents into one long array of token ids, for pretraining."""

import math
import re
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import Ids, Row
from plumbing.data import sources, turns
from plumbing.data.compact import Chunks, id_array
from plumbing.data.report import BadRow, Report, show_example
from plumbing.messages import blame, require, say
from plumbing.models.tokenizer import Tokenizer

# No token spans from a letter or digit into a space, a newline, or a Chinese full stop or comma.
# So a text can be cut there without changing its tokens.
_LAST_WORD_END = re.compile(r".*[^\W_](?=[ \n\u3002\uff0c])", re.DOTALL)
_BLOCK = 2**18  # characters tokenized at a time
_LONGEST_WORD = 2**26  # characters


def read_text(config: Any, tokenizer: Tokenizer, run: Any = None) -> tuple[Chunks, list[Ids]]:
    """zero.py's rows to train on, and those to test on: --eval-data, or else the last tenth."""
    rows = read_chunks(config.data, tokenizer, config.max_length)
    first = rows[0]
    show_example(tokenizer, [[first[:1], first[1:]]])  # all but the first token are targets
    if config.eval_data:
        held = read_chunks(config.eval_data, tokenizer, config.max_length)
    else:
        held_count = min(math.ceil(len(rows) / 10), 1000)
        kept = max(1, len(rows) - held_count)
        held = rows[kept:]
        rows = rows[:kept]

    tests = list(held[: config.eval_size])
    counts = f"{len(rows):,} rows to train on, {len(tests):,} to test"
    if config.eval_data:
        distinct_tests = {tuple(row) for row in tests}
        both = distinct_tests.intersection(tuple(row) for row in rows)
        counts += f", {len(both):,} in both"
    say(counts)
    return rows, tests


def read_chunks(source: str, tokenizer: Tokenizer, length: int) -> Chunks:
    """Join the documents, each followed by an end token, and cut them into rows."""
    ids = read_ids(source, tokenizer, before=tokenizer.bos, after=tokenizer.stop_ids[-1:])
    require(len(ids) > 1, f"{source} has no token to predict")
    return Chunks(ids, range(0, len(ids) - 1, length), length)


def read_tokens(config: Any, tokenizer: Tokenizer) -> tuple["Shuffled", Tensor]:
    """scaling.py's shuffled sequences (n, T + 1) to train on, and those to test on."""
    end = tokenizer.stop_ids[-1:]
    if config.data:
        ids = read_ids(config.data, tokenizer, after=end)
    else:  # the source of Python's standard library is text that every machine has
        joined = id_array(tokenizer)
        for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
            joined.fromlist(tokenizer.encode(file.read_text("utf-8")) + end)
        ids = np.asarray(joined)

    width = config.max_length + 1
    count = len(ids) // width
    sequences = ids[: count * width].reshape(-1, width)
    order = np.random.default_rng(0).permutation(len(sequences))  # one test set for every seed
    test = Shuffled(sequences, order)[: config.eval_size]
    train_order = np.random.default_rng(config.seed).permutation(order[config.eval_size :])
    return Shuffled(sequences, train_order), test


class Shuffled:
    """Rows of compact ids in a given order. A slice of them is a tensor."""

    def __init__(self, sequences: np.ndarray, order: np.ndarray) -> None:
        self.sequences = sequences
        self.order = order

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: Any) -> Tensor:
        return torch.from_numpy(self.sequences[self.order[index]].astype(np.int32))


def read_ids(
    source: str,
    tokenizer: Tokenizer,
    before: Sequence[int] = (),
    after: Sequence[int] = (),
    ending: str = "",
) -> np.ndarray:
    """The ids of all the documents, end to end. A .txt file is one document.

    Each is the ids `before`, then its text with `ending` appended, then the ids `after`.
    """
    ids = id_array(tokenizer)
    report = Report(source)

    def add(blocks: Iterable[str]) -> None:
        ids.extend(before)
        for text in _whole_words(blocks, ending):
            if tokenizer.control_regex.search(text):
                report.note_control_tokens()
            ids.fromlist(tokenizer.encode(text))
        ids.extend(after)

    if sources.kind_of(source) == ".txt":
        with blame(source), report.row(1):
            add(sources.stream_text(source))
            require(len(ids) > len(before) + len(after), "it has no text")
            report.note_columns({}, ["text"])
    else:
        for number, row in enumerate(sources.stream_rows(source, ["text"]), 1):
            valid_length = len(ids)
            with report.row(number):
                add(_blocks_of(row))
                report.note_columns(row, ["text"])
                valid_length = len(ids)
            del ids[valid_length:]  # if the row was skipped part-way, drop what it had added
    report.finish()
    return np.asarray(ids)


def _blocks_of(row: Row) -> Iterator[str]:
    if "text" not in row:
        raise BadRow("no column text", f"no column text among {list(row)}")
    text = turns.as_messages(row["text"], "user")[0]["content"]
    return (text[start : start + _BLOCK] for start in range(0, len(text), _BLOCK))


def _whole_words(blocks: Iterable[str], ending: str) -> Iterator[str]:
    """Cut a long text only where its pieces have the same tokens as the whole."""
    pending = ""
    for block in blocks:
        found = _LAST_WORD_END.match(block) if pending else None
        if found:
            yield pending + found[0]
            pending = block[found.end() :]
        else:
            pending += block
            too_long = f"{_LONGEST_WORD:,} characters with no break between words"
            require(len(pending) < _LONGEST_WORD, too_long)
    yield pending + ending
