"""Read documents into one long array of token ids, and choose the text to test on."""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from common import Row, hash_of, require
from plumbing.data import chat, sources, split, turns
from plumbing.data.compact import Chunks, id_array
from plumbing.data.report import BadRow, Report
from plumbing.messages import blame
from plumbing.models.tokenizer import Tokenizer

# No token spans from a letter or digit into a space, a newline, or a Chinese full stop or comma.
# So a text can be cut there without changing its tokens.
_LAST_WORD_END = re.compile(r".*[^\W_](?=[ \n\u3002\uff0c])", re.DOTALL)
_BLOCK = 2**18  # characters tokenized at a time
_LONGEST_WORD = 2**26  # characters
_PASSAGE = 200  # characters of the test text that no training document may contain
_SHORTEST = 16  # characters: any less could be shared by chance


class Text(NamedTuple):
    ids: np.ndarray  # of all the documents, end to end
    documents: np.ndarray  # for each: its row's number, where it starts in `ids`, and where it ends
    hashes: np.ndarray


class TextSplit(NamedTuple):
    """What became of a file's text. All the rest is trained on."""

    held_out: list[int]  # documents, by their rows' numbers
    removed: list[int]  # those that overlap with what is tested on
    held_out_sequences: list[int]  # of the text that is left, where no documents are held out
    evaluated: list[int]  # of the sequences that are cut from the test text


def read(
    source: str, tokenizer: Tokenizer, before: Sequence[int], after: Sequence[int], ending: str = ""
) -> Text:
    """Each document is `before`, its text and `ending`, and `after`. A .txt file is only one."""
    ids = id_array(tokenizer)
    documents = array("q")
    hashes = array("d")
    report = Report(source)
    marks = chat.template_marks(tokenizer)

    def add(blocks: Iterable[str]) -> None:
        start = len(ids)
        text_hash = 0.0
        for i, text in enumerate(_whole_words(blocks, ending)):
            if i == 0:
                is_rendered = marks.fit(text)
                has_bos = is_rendered and text.startswith(tokenizer.decode([*before], control=True))
                ids.extend([] if has_bos else before)
            if not is_rendered and tokenizer.control_regex.search(text):
                report.note_control_tokens()
            ids.fromlist(tokenizer.encode(text, control=is_rendered))
            text_hash = (text_hash + hash_of(text)) % 1
        if not is_rendered or chat.without_stop(tokenizer, text) == text:
            ids.extend(after)
        documents.extend([report.number, start, len(ids)])
        hashes.append(text_hash)

    if sources.kind_of(source) == ".txt":
        with blame(source), report.row(1):
            add(sources.stream_text(source))
            require(len(ids) > len(before) + len(after), "it has no text")
            report.note_columns({}, ["text"])
    else:
        for number, row in enumerate(sources.stream_rows(source, ["text"]), 1):
            with report.row(number):
                add(_blocks_of(row))
                report.note_columns(row, ["text"])
            del ids[documents[-1] if documents else 0 :]  # what a row added before it was skipped
    report.finish()
    require(len(ids) > 1, f"{source} has no token to predict")
    return Text(np.asarray(ids), np.reshape(documents, (-1, 3)), np.asarray(hashes))


def read_ids(
    source: str, tokenizer: Tokenizer, before: Sequence[int] = (), after: Sequence[int] = ()
) -> np.ndarray:
    return read(source, tokenizer, before, after).ids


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


# ---- The split ---------------------------------------------------------------------------------


def choose(
    text: Text,
    test_text: Text | None,
    prompts: list[str],  # that the run tests on
    tokenizer: Tokenizer,
    length: int,
    size: int | None,
) -> TextSplit:
    """Evaluate up to `size` sequences of `test_text`, or else of a tenth of `text`."""
    if size == 0:
        return TextSplit([], [], [], [])
    numbers, starts, ends = text.documents.T
    passages = [_squeezed(prompt) for prompt in prompts]
    if test_text:
        for _, start, end in test_text.documents:
            whole = _squeezed(tokenizer.decode(test_text.ids[start:end].tolist()))
            cuts = range(0, max(1, len(whole) - _PASSAGE + 1), _PASSAGE)
            passages += [whole[cut : cut + _PASSAGE] for cut in cuts]
    is_removed = _contain(text, passages, tokenizer)
    is_removed |= np.isin(text.hashes, test_text.hashes if test_text else [])

    # Whole documents are held out, unless one of them is too much of the text.
    lengths = (ends - starts) * ~is_removed
    is_held = np.zeros(len(numbers), bool)
    stretches = []
    if test_text:
        tests: Sequence[int] = range(len(starts_of(len(test_text.ids), length)))
    elif 0 < lengths.max() <= lengths.sum() / 10:
        is_held[~is_removed] = split.is_held_out(text.hashes[~is_removed])
        tests = range(len(starts_of(lengths[is_held].sum(), length)))
    else:  # every tenth of about 100 stretches, counted from the end
        count = len(starts_of(lengths.sum(), length))
        stretch = max(1, count // 100)
        tests = stretches = [i for i in range(1, count) if (count - 1 - i) // stretch % 10 == 0]
    held_out, removed = numbers[is_held].tolist(), numbers[is_removed].tolist()
    return TextSplit(held_out, removed, stretches, split.sample(tests, size))


def apply(
    chosen: TextSplit, text: Text, test_text: Text | None, length: int, make: Callable
) -> tuple[Chunks, list, dict[str, int]]:
    """Rows to train on, rows to evaluate, and counts for the summary. It overwrites `text.ids`."""
    held = []
    held_out, removed = set(chosen.held_out), set(chosen.removed)
    kept = 0
    for number, start, end in text.documents:
        if number in held_out:
            held.append(text.ids[start:end].copy())
        elif number not in removed:  # move it up, since a copy would take as much memory again
            text.ids[kept : kept + end - start] = text.ids[start:end]
            kept += end - start
    ids = text.ids[:kept]
    rows = Chunks(ids, np.delete(starts_of(kept, length), chosen.held_out_sequences), length, make)

    test_ids = test_text.ids if test_text else np.concatenate(held) if held else ids
    tests = [make(test_ids[i * length : (i + 1) * length].tolist()) for i in chosen.evaluated]
    held_count = len(starts_of(len(test_ids), length)) if held else len(chosen.held_out_sequences)
    return rows, tests, {"held_out": held_count, "removed": len(removed)}


def starts_of(count: int, length: int) -> np.ndarray:
    """Where the sequences begin in `count` ids. Each has a token to predict."""
    return np.arange(0, count - 1, length)


def _contain(text: Text, passages: list[str], tokenizer: Tokenizer) -> np.ndarray:
    """Which documents contain one of the passages."""
    by_start: dict[str, set[str]] = {}
    for passage in passages:
        if len(passage) >= _SHORTEST:
            by_start.setdefault(passage[:_SHORTEST], set()).add(passage)

    def has_one(ids: np.ndarray) -> bool:
        block = _squeezed(tokenizer.decode(ids.tolist()))
        places = (i for i in range(len(block)) if block[i : i + _SHORTEST] in by_start)
        return any(block.startswith((*by_start[block[i : i + _SHORTEST]],), i) for i in places)

    found = np.zeros(len(text.documents), bool)
    for i, (_, start, end) in enumerate(text.documents if by_start else []):
        cuts = range(start, end, _BLOCK)  # the blocks overlap, since a passage may span a cut
        found[i] = any(has_one(text.ids[cut : min(end, cut + _BLOCK + 4096)]) for cut in cuts)
    return found


def _squeezed(text: str) -> str:
    return "".join(text.casefold().split())
