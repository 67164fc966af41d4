"""The reader that all scripts share: it parses, tokenizes and reports on each row of a file."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jinja2 import Undefined

from common import Ids, Row
from plumbing.data import held_out, layouts, sources, turns
from plumbing.data.chat import Chat
from plumbing.data.compact import CompactRows
from plumbing.data.layouts import Record
from plumbing.data.report import BadRow, Report, Unsuitable, show_example
from plumbing.models.tokenizer import Tokenizer

# A row as it is stored: its `pieces`, which are lists of ids, and any `extra` value that it needs.
Entry = tuple[list[Ids], Any]


class File(NamedTuple):
    """The usable rows of a data file."""

    rows: CompactRows
    hashes: np.ndarray  # of each row's prompt
    held: np.ndarray  # the hashes of the prompts that the split holds out


@dataclass
class Reader:
    """A subclass in kinds.py says what one kind of training takes from a record."""

    tokenizer: Tokenizer
    max_length: int  # of a prompt and its reply
    _: KW_ONLY
    make: Callable[..., Any] = lambda *parts: parts  # builds the row that the script gets
    # For each part that the script lets its user name, such as "prompt": that column, or None.
    columns: dict[str, str | None] = field(default_factory=dict)
    ignored: Sequence[str] = ()  # columns that the user asks us to pass over
    system: str = ""  # goes before every prompt that has none
    room: int = 0  # tokens to leave free after a prompt, for a reply that will be sampled
    released_split: bool = False

    plain: ClassVar[layouts.Plain] = "all"  # which strings are plain text, with no chat template
    rounds_up: ClassVar[bool] = False  # whether runs of format 1 rounded the held-out tenth up

    def __post_init__(self) -> None:
        self.report = Report("")
        self.template_cache: dict = {}  # filled by Chat
        if self.released_split:
            # Format 1 did not give templates today's date. It would change the prompts' hashes,
            # and so the split.
            self.tokenizer.template_kwargs["strftime_now"] = Undefined()

    def parts(self) -> list[str]:
        """The parts of a record that are used. The report lists all other columns as ignored."""
        raise NotImplementedError

    def encode(self, record: Record) -> Entry:
        """The row as it is stored. Raises Unsuitable for a row to skip."""
        raise NotImplementedError

    def build(self, pieces: list[Ids], extra: Any) -> Any:
        """The row that the script gets."""
        raise NotImplementedError

    def sequences(self, pieces: list[Ids], extra: Any) -> list[list[Ids]]:
        """A row's sequences. Their pieces alternate between context and text to train on."""
        return [pieces[:2]]

    def released_key(self, pieces: list[Ids], extra: Any) -> str:
        """What the script hashed to split its rows in runs of format 1."""
        return str(pieces[0])

    def read(self, source: str, sets_format: bool = False) -> File:
        """Read a file and print its report.

        With `sets_format`, also print an example. If the file is mostly chats, a model that has
        no chat template then adopts "User: ... Assistant: ..." as its template.
        """
        self.report = Report(source)
        self.template_cache = {}
        options = self.options()
        rows = CompactRows(self.tokenizer, self.build)
        all_hashes = array("d")  # includes skipped rows, so that skipping does not change the split
        kept_hashes = array("d")
        chat_count = 0
        first: Entry = ([], None)

        stream = sources.stream_rows(source, layouts.HEADERS + options.named_columns)
        for number, nested in enumerate(stream, 1):
            for row in layouts.flatten(nested):
                with self.report.row(number):
                    record = self.parse(row, options)
                    key = held_out.key_of(record.prompt)
                    prompt_hash = held_out.hash_of(key)
                    if key:
                        all_hashes.append(prompt_hash)

                    if record.is_unwanted and "reply" in self.parts():
                        raise Unsuitable("the label false, which marks a bad reply")
                    entry = self.encode(record)
                    if self.released_split:
                        prompt_hash = held_out.hash_of(self.released_key(*entry))

                    if len(rows) == 0:
                        first = entry
                    rows.append(*entry)
                    kept_hashes.append(prompt_hash)
                    if record.text is None:
                        chat_count += 1
                    used = [name for part in self.parts() for name in record.columns[part]]
                    self.report.note_columns(row, used)

        self.report.finish()
        if sets_format:
            show_example(self.tokenizer, self.sequences(*first))
            if chat_count > len(rows) / 2 and not self.released_split:
                self.tokenizer.adopt_transcript()

        if self.released_split:
            held = held_out.lowest(kept_hashes, self.rounds_up)
        else:
            held = held_out.lowest(all_hashes)
        return File(rows, np.asarray(kept_hashes), held)

    def read_row(self, row: Row) -> Any:
        """One row, as the script gets it. Raises Unsuitable for a row that a file would skip."""
        record = self.parse(row, self.options())
        pieces, extra = self.encode(record)
        return self.build(pieces, extra)

    def options(self) -> layouts.Options:
        return layouts.Options(
            plain="none" if self.tokenizer.template else self.plain,
            system=self.system,
            prompt_column=self._named("prompt"),
            completion_column=self._named("completion"),
            answer_column=self._named("answer"),
        )

    def chat(self, record: Record) -> Chat:
        return Chat(record, self.tokenizer, self.report, self.template_cache)

    def require_prompt(self, record: Record) -> None:
        if record.has_prompt():
            return
        if "guessed prompt" in record.columns:
            detail = (
                "the replies have no common prefix to use as the prompt;"
                " if most rows lack a prompt, rename the column that holds it to 'prompt'"
            )
            raise BadRow("no common prompt", detail)
        if record.prompt:
            raise BadRow("an empty prompt", "the prompt is empty")
        raise self.no_column("prompt or question, or messages", record, "prompt")

    def no_column(self, names: str, record: Record, part: str = "") -> BadRow:
        """The error for a missing column. It suggests the flag for `part`, if there is one."""
        detail = f"no column {names} among {list(record.row)}"
        if part in self.columns:
            detail += f"; choose another with --{part}-column"
        return BadRow(f"nothing under {names}", detail)

    def parse(self, row: Row, options: layouts.Options) -> Record:
        for name in options.named_columns:
            if name not in row and layouts.cell(row, name) is None:
                raise BadRow(f"no column {name}", f"no column {name} among {list(row)}")
        record = layouts.parse(row, options)
        self._note_oddities(record)
        return record

    def _note_oddities(self, record: Record) -> None:
        """Count in the report whatever is usable, but may not be what the user meant."""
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
        last_turns = [*record.prompt[-1:], record.reply, *record.ranking]
        if any(turns.hides_turns(turn["content"]) for turn in last_turns if turn):
            self.report.note("with turns inside a string, which stay text. Give them as a list")
        if record.prompt and record.prompt[-1]["role"] == "assistant":
            self.report.note("whose prompt ends in an assistant's turn, which is not continued")
        if record.raw_prompt in ("Total", "TOTAL", "total"):
            self.report.note("that may be a spreadsheet's total, and is read like any other row")

    def _named(self, part: str) -> str | None:
        """The column that a flag such as --prompt-column names."""
        name = self.columns.get(part)
        return name.strip().lower() if name else None
