"""Read documents into one long array of token ids, for pretraining."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from common import Ids, Row, RunFlags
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


def read_text(
    source: str, eval_source: str | None, tokenizer: Tokenizer, config: RunFlags
) -> tuple[Chunks, list[Ids]]:
    """Rows of text to train on, and those to test on: `eval_source`, or else the last tenth."""
    assert config.max_length
    rows = read_chunks(source, tokenizer, config.max_length)
    first = rows[0]
    show_example(tokenizer, [[first[:1], first[1:]]])  # all but the first token are targets
    if eval_source:
        held = read_chunks(eval_source, tokenizer, config.max_length)
    else:
        held_count = min(math.ceil(len(rows) / 10), 1000)
        kept = max(1, len(rows) - held_count)
        held = rows[kept:]
        rows = rows[:kept]

    tests = list(held[: config.eval_size])
    say(f"{len(rows):,} rows to train on, {len(tests):,} to test")
    return rows, tests


def read_pretraining(
    source: str, tokenizer: Tokenizer, config: RunFlags, build: Callable[[Ids], Any]
) -> tuple[Chunks, list[Any]]:
    """Text to mix into fine-tuning, as `build(ids)` for each row, and its last tenth to test on."""
    assert config.max_length
    ids = read_ids(source, tokenizer, ending="\n")
    chunks = Chunks(ids, range(0, len(ids) - 1, config.max_length), config.max_length, build)
    kept = len(chunks) * 9 // 10
    require(kept, f"{source} has too few tokens for --max-length {config.max_length}")
    return chunks[:kept], list(chunks[kept:][: config.eval_size])


def read_chunks(source: str, tokenizer: Tokenizer, length: int) -> Chunks:
    """Join the documents, each followed by an end token, and cut them into rows."""
    ids = read_ids(source, tokenizer, before=tokenizer.bos, after=tokenizer.stop_ids[-1:])
    require(len(ids) > 1, f"{source} has no token to predict")
    return Chunks(ids, range(0, len(ids) - 1, length), length)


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
