"""The one reader: stream a file's rows through the layouts, the template and the report."""

from array import array
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Undefined

from common import Ids, Row
from plumbing import files, held_out, layouts, turns
from plumbing.chat import Chat
from plumbing.layouts import Record
from plumbing.packed import Packed
from plumbing.report import BadRow, Report, Unsuitable, show_example
from plumbing.tokenizer import Tokenizer

Entry = tuple[list[Ids], Any]  # a row as it is kept: its lists of ids, and whatever else it needs


class File(NamedTuple):
    rows: Packed
    hashes: np.ndarray  # of each row's prompt
    held: np.ndarray  # the hashes of the prompts that the split holds out


class Reader:
    """A subclass in readers.py says what one kind of training takes from a record."""

    plain: layouts.Plain = "all"  # which strings are plain text, for a model with no template
    rounds_up = False  # how the script counted a tenth in runs of format 1

    def __init__(self, config: Any, tokenizer: Tokenizer, make: Any = None, run: Any = None):
        self.config = config
        self.tokenizer = tokenizer
        self.make = make
        self.released_split = bool(run and run.released_split)
        self.report = Report("")
        self.seen: dict = {}  # see Chat
        tokenizer.set_template_kwargs(getattr(config, "chat_template_kwargs", None))
        if self.released_split:  # those runs had no clock, and their split hashed any date
            tokenizer.template_kwargs["strftime_now"] = Undefined()

    def parts(self) -> list[str]:
        """Those of a record that are used. The report lists all other columns as ignored."""
        raise NotImplementedError

    def encode(self, record: Record) -> Entry:
        """Raises Unsuitable for a row to skip."""
        raise NotImplementedError

    def build(self, pieces: list[Ids], other: Any) -> Any:
        """The row that the script gets."""
        raise NotImplementedError

    def sequences(self, pieces: list[Ids], other: Any) -> list[list[Ids]]:
        """A row's sequences, as pieces that are in turn context and trained on."""
        return [pieces[:2]]

    def released_key(self, pieces: list[Ids], other: Any) -> str:
        """What the script hashed to split its rows in runs of format 1."""
        return str(pieces[0])

    def read(self, source: str, teaches: bool = False) -> File:
        """Read a file and print its report. The one that `teaches` decides the chat format."""
        self.report = Report(source)
        self.seen = {}
        options = self.options()
        rows = Packed(self.tokenizer, self.build)
        all_hashes, kept_hashes = array("d"), array("d")
        chats = 0
        first: Entry = ([], None)

        stream = files.stream_rows(source, layouts.HEADERS + options.named_columns)
        for number, nested in enumerate(stream, 1):
            for row in layouts.flatten(nested):
                with self.report.row(number):
                    record = self.parse(row, options)
                    key = held_out.key_of(record.prompt)
                    prompt_hash = held_out.hash_of(key)
                    if key:  # the split is chosen before any row is skipped
                        all_hashes.append(prompt_hash)
                    if record.is_unwanted and "reply" in self.parts():
                        raise Unsuitable("the label false")
                    entry = self.encode(record)
                    if self.released_split:
                        prompt_hash = held_out.hash_of(self.released_key(*entry))
                    first = first if rows else entry
                    rows.append(*entry)
                    kept_hashes.append(prompt_hash)
                    chats += record.text is None
                    used = [name for part in self.parts() for name in record.columns[part]]
                    self.report.note_columns(row, used)

        self.report.finish()
        if teaches:
            show_example(self.tokenizer, self.sequences(*first))
            if 2 * chats > len(rows) and not self.released_split:
                self.tokenizer.adopt_transcript()
        if self.released_split:
            return File(rows, np.asarray(kept_hashes), held_out.lowest(kept_hashes, self.rounds_up))
        return File(rows, np.asarray(kept_hashes), held_out.lowest(all_hashes))

    def read_row(self, row: Row) -> Any:
        """One row, as the script gets it. Raises Unsuitable for a row that a file would skip."""
        return self.build(*self.encode(self.parse(row, self.options())))

    def options(self) -> layouts.Options:
        plain = "none" if self.tokenizer.template else self.plain
        system = getattr(self.config, "system_prompt", None) or ""
        return layouts.Options(plain, system, *map(self._named, ("prompt", "completion", "answer")))

    def chat(self, record: Record) -> Chat:
        return Chat(record, self.tokenizer, self.report, self.seen)

    def require_prompt(self, record: Record) -> None:
        if record.has_prompt():
            return
        if "guessed prompt" in record.columns:
            raise BadRow("no common prompt", "if most rows lack a prompt, name its column prompt")
        if record.prompt:
            raise BadRow("an empty prompt", "the prompt is empty")
        raise self.no_column("prompt or question, or messages", record, "--prompt-column")

    def no_column(self, names: str, record: Record, flag: str = "") -> BadRow:
        has_flag = flag and hasattr(self.config, flag[2:].replace("-", "_"))
        advice = f"; {flag} names another" if has_flag else ""
        detail = f"no column {names} among {[*record.row]}{advice}"
        return BadRow(f"nothing under {names}", detail)

    def parse(self, row: Row, options: layouts.Options) -> Record:
        for name in options.named_columns:
            if name not in row and layouts.cell(row, name) is None:
                raise BadRow(f"no column {name}", f"no column {name} among {[*row]}")
        record = layouts.parse(row, options)
        if "guessed prompt" in record.columns and record.has_prompt():
            self.report.note(
                "with no prompt column, so the prompt is the start that the replies share."
                " If an ignored column holds the prompt, name it 'prompt'"
            )
        for turn in record.prompt:
            if turn["role"] not in ("system", "user", "assistant", "tool", "ipython"):
                self.report.note(
                    f"with the unknown role {turn['role']!r:.40}, which is only context"
                )
        last_turns = filter(None, [*record.prompt[-1:], record.reply, *record.ranking])
        if any(turns.hides_turns(turn["content"]) for turn in last_turns):
            self.report.note("with turns inside a string, which stay text. Give them as a list")
        if record.prompt and record.prompt[-1]["role"] == "assistant":
            self.report.note("whose prompt ends in an assistant's turn, which is not continued")
        if record.given in ("Total", "TOTAL", "total"):
            self.report.note("that may be a spreadsheet's total, and is read like any other row")
        return record

    def _named(self, part: str) -> str | None:
        """The column that a flag such as --prompt-column names."""
        name = getattr(self.config, f"{part}_column", None)
        return name.strip().lower() if name else None
