"""Read rows from files and data sets, as a stream."""

import csv
import glob
import gzip
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, count, islice, tee, zip_longest
from pathlib import Path
from typing import Any, TextIO

from common import Row, UserError, require
from plumbing.messages import blame, progress

_TEXT_KINDS = (".jsonl", ".json", ".csv", ".tsv", ".txt")
_BLOCK = 2**18  # characters read at a time, where a file is not read by lines
_LONGEST_ROW = 2**28  # characters: a small gzip file can unpack to a row too large for memory
_BAR: Row = {"unit_scale": True, "delay": 1, "leave": False}  # only a slow read shows a bar
_SPACE = re.compile(r"\s*")
_HOW_TO_SAVE = 'save one object per row, as JSON Lines or an array (in pandas, orient="records")'


def read_rows(source: str, columns: Sequence[str], whole: bool = False) -> list[Row]:
    """The rows of a file, or of the hub's NAME[:CONFIG[:SPLIT]].

    A .txt file has one row per line, or with `whole` is a single row.
    """
    if whole and kind_of(source) == ".txt":
        with blame(source):
            text = "".join(stream_text(source))
            require(text.strip(), "it has no rows")
        return [{"text": text}]
    return list(stream_rows(source, columns))


def stream_rows(source: str, columns: Sequence[str]) -> Iterator[Row]:
    """The rows that are not blank, with lower-case names. `columns` help to find a CSV's header."""
    found = False
    with blame(source):
        for row in _raw_rows(str(source), columns):
            require(isinstance(row, dict), "a row is not an object with columns")
            if not found and _is_whole_table(row, columns):
                raise UserError(f"one object holds all the rows; {_HOW_TO_SAVE}")
            if not all(map(is_blank, row.values())):
                found = True
                yield {_column_name(key): value for key, value in row.items()}
        require(found, "it has no rows")


def stream_text(source: str) -> Iterator[str]:
    """A text file in blocks, without the newline that ends its last line."""
    with _open(str(source)) as file:
        block = file.read(_BLOCK)
        following = file.read(_BLOCK)  # read ahead, to know which block is the last
        while following:
            yield block
            block = following
            following = file.read(_BLOCK)
        yield block.removesuffix("\n")


def kind_of(source: str) -> str:
    """The file's extension, in lower case and ignoring any .gz."""
    return Path(str(source).lower().removesuffix(".gz")).suffix


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == []


def _is_whole_table(row: Row, columns: Sequence[str]) -> bool:
    """Whether a JSON object is {"data": [rows]}, or pandas' {column: {row number: cell}}."""
    if isinstance(row.get("data"), list):
        return bool(columns) and not set(map(_column_name, row)) & set(columns)
    are_columns = [isinstance(cell, dict) and "".join(cell).isdigit() for cell in row.values()]
    return bool(row) and all(are_columns)


@lru_cache(maxsize=1024)  # so that all rows share one copy of each name
def _column_name(key: str) -> str:
    return key.strip().lower()


def _raw_rows(source: str, columns: Sequence[str]) -> Iterator[Any]:
    kind = kind_of(source)
    if kind in _TEXT_KINDS:
        with _open(source) as file:
            yield from _parse(file, kind, columns)
    else:
        yield from _data_set_rows(source)


# ---- Text files --------------------------------------------------------------------------------


class _CountedFile(io.FileIO):
    """A file that moves a progress bar as it is read."""

    bar: Any

    def readinto(self, buffer: Any) -> int | None:
        size = super().readinto(buffer)
        self.bar.update(size)
        return size


@contextmanager
def _open(source: str) -> Iterator[TextIO]:
    path = Path(source)
    bar = progress(None, path.name, total=path.stat().st_size, unit="B", **_BAR)
    with bar, _CountedFile(path) as raw:
        raw.bar = bar
        stream: Any = io.BufferedReader(raw)
        if path.suffix.lower() == ".gz":
            stream = gzip.open(stream)  # noqa: SIM115
        try:
            yield io.TextIOWrapper(stream, encoding="utf-8-sig")
        except MemoryError:
            raise UserError("it does not fit in memory") from None


def _lines(file: TextIO) -> Iterator[str]:
    for number in count(1):
        line = file.readline(_LONGEST_ROW)
        if not line:
            return
        if len(line) == _LONGEST_ROW:
            raise UserError(f"line {number} is too long: over {_LONGEST_ROW:,} characters")
        yield line


def _parse(file: TextIO, kind: str, columns: Sequence[str]) -> Iterator[Any]:
    if kind == ".txt":
        return ({"text": line.removesuffix("\n")} for line in _lines(file))
    if kind in (".csv", ".tsv"):
        separators = "\t,;" if kind == ".tsv" else ",;\t"
        return _table_rows(_lines(file), separators, columns)

    # Is it a JSON array or JSON Lines? An array may be one huge line, so read only its first
    # character to find out.
    blank_lines = 0
    first = file.read(1)
    while first.isspace():
        if first == "\n":
            blank_lines += 1
        first = file.read(1)
    if first == "[":
        return _array_items(file)
    lines = _lines(file)
    first_line = first + next(lines, "")
    return _json_lines(chain([first_line], lines), start=blank_lines + 1)


def _json_lines(lines: Iterable[str], start: int) -> Iterator[Any]:
    for number, line in enumerate(lines, start):
        if not is_blank(line):
            try:
                yield json.loads(line.strip())
            except json.JSONDecodeError as error:
                advice = f"; {_HOW_TO_SAVE}" if number == start else ""
                raise UserError(f"line {number} is not JSON: {error.msg}{advice}") from error


def _array_items(file: TextIO) -> Iterator[Any]:
    """The items of a JSON array whose "[" has been read, with a few in memory at a time."""
    decoder = json.JSONDecoder()
    text = ""  # the part of the file that is in memory
    position = 0  # how much of that has been parsed
    for number in count(1):
        while True:  # read more until `text` holds a whole item, and the character after it
            try:
                position = _skip_space(text, position)
                if number == 1 and text[position] == "]":
                    return
                item, end = decoder.raw_decode(text, position)
                end = _skip_space(text, end)
                separator = text[end]
                break
            except (json.JSONDecodeError, IndexError) as error:  # the item may go on in the file
                text = text[position:]
                position = 0
                more = file.read(max(_BLOCK, len(text)))  # doubling keeps the total time linear
                cause = getattr(error, "msg", "the array is not closed")
                require(more, f"row {number} is not JSON: {cause}")
                require(len(text) < _LONGEST_ROW, f"row {number} is too long, or is not JSON")
                text += more
        yield item
        position = end + 1
        if separator != ",":
            rest = text[position:] + file.read(_BLOCK)
            require(separator == "]" and is_blank(rest), f"unexpected text after row {number}")
            return


def _skip_space(text: str, position: int) -> int:
    found = _SPACE.match(text, position)
    return found.end() if found else position


def _table_rows(lines: Iterator[str], separators: str, columns: Sequence[str]) -> Iterator[Row]:
    csv.field_size_limit(2**30)
    first_lines = list(islice(lines, 20))
    start, separator, header = _find_header(first_lines, separators, columns)
    require(all(header.count(name) < 2 for name in columns), f"a column repeats in {header}")
    is_spaced = f"{separator} " in "".join(first_lines[start - 1 : start])  # typed as "a, b"

    to_parse, as_typed = tee(chain(first_lines[start:], lines))
    reader = csv.reader(to_parse, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    done = 0  # how many lines the earlier rows took
    try:
        for cells in reader:
            row_lines = list(islice(as_typed, reader.line_num - done))
            _check_quotes(row_lines, cells, separator, len(header))
            if "".join(cells[len(header) :]).strip():
                raise UserError(f"line {start + done + 1} has more cells than the header {header}")
            yield {name: cell for name, cell in zip_longest(header, cells) if name}
            done = reader.line_num
    except csv.Error as error:
        advice = 'Put a cell that holds a quote mark in quotes, and double the mark: "a ""b"" c"'
        raise UserError(f"line {start + done + 1} has a stray quote ({error}). {advice}") from error


def _check_quotes(lines: list[str], cells: list[str], separator: str, width: int) -> None:
    """Refuse a row that the csv module accepts, but probably not as its writer meant it."""
    if separator == "\t":
        # TSV files are often written with no quoting. Two marks that were meant as text then make
        # one cell of all that lies between them.
        unquoted = [line.split("\t") for line in lines]
        look_like_rows = all(len(row) == width and row[0] for row in unquoted)
        if look_like_rows and (len(lines) > 1 or len(cells) < width):
            raise csv.Error("it joins several cells or rows")
    elif any(re.match(' +"', cell) and separator + cell in "".join(lines) for cell in cells):
        raise csv.Error("a space comes before it")


def _find_header(
    lines: list[str], separators: str, columns: Sequence[str]
) -> tuple[int, str, list[str]]:
    """The header's line number, separator and names. It is the line with the most of `columns`."""

    def merit(candidate: tuple[int, str, list[str]]) -> tuple[int, int, int]:
        number, _, names = candidate
        return len(set(names) & set(columns)), -number, len(names)

    candidates = []
    for number, line in enumerate(lines, 1):
        for separator in separators:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            candidates.append((number, separator, [_column_name(cell) for cell in cells]))
    return max(candidates, key=merit, default=(0, ",", []))


# ---- Parquet and data sets ---------------------------------------------------------------------


def _data_set_rows(source: str) -> Iterator[Row]:
    import datasets

    if kind_of(source) == ".parquet":
        data_set = datasets.Dataset.from_parquet(glob.escape(source))
    else:
        unknown_kind = "its extension is not .jsonl, .json, .csv, .tsv, .txt or .parquet"
        require(not Path(source).is_file(), unknown_kind)
        name, _, rest = source.partition(":")
        subset, _, split = rest.partition(":")  # a split may hold a colon, as in train[:1000]
        has_splits = Path(name, "dataset_dict.json").is_file()
        if has_splits or Path(name, "state.json").is_file():
            folder = Path(name, split or ("train" if has_splits else ""))
            require(folder.is_dir(), f"save_to_disk wrote no split named {folder.name}")
            data_set = datasets.load_from_disk(str(folder))
        else:
            data_set = datasets.load_dataset(name, subset or None, split=split or "train")

    with progress(None, Path(source).name, total=len(data_set), unit=" rows", **_BAR) as bar:
        for start in range(0, len(data_set), 1000):
            batch = data_set.select(range(start, min(start + 1000, len(data_set))))
            for row in batch.to_list():
                yield {name: _unpadded(value) for name, value in row.items()}
            bar.update(len(batch))


def _unpadded(value: Any, in_list: bool = False) -> Any:
    """Arrow gives each message or tool the keys of all the others, as nulls. Take those out."""
    if isinstance(value, list):
        return [_unpadded(item, in_list=True) for item in value]
    if isinstance(value, dict) and in_list:
        present = {key: item for key, item in value.items() if item is not None}
        return {key: _unpadded(item, in_list=True) for key, item in present.items()}
    return value
