"""The reader that all scripts share: it parses, tokenizes and reports on each row of a file."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jinja2 import Undefined

from common import Ids, Row
from plumbing.data import held_out, judges, layouts, sources
from plumbing.data.chat import Chat, template_marks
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

    def divide(self, record: Record, entry: Entry) -> list[Entry]:
        """The rows that one record gives."""
        return [entry]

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

        stream = sources.stream_rows(source, [*layouts.HEADERS, *options.named.values()])
        for number, nested in enumerate(stream, 1):
            for row in layouts.flatten(nested):
                with self.report.row(number):
                    record = self.parse(row, options)
                    key = held_out.key_of(record.prompt)
                    prompt_hash = held_out.hash_of(key)
                    if key:
                        all_hashes.append(prompt_hash)

                    entry = self.encode(record)
                    self._check_unused(record, options)
                    if self.released_split:
                        prompt_hash = held_out.hash_of(self.released_key(*entry))

                    if len(rows) == 0:
                        first = entry
                    for part in self.divide(record, entry):
                        rows.append(*part)
                        kept_hashes.append(prompt_hash)
                    if record.text is None:
                        chat_count += 1
                    self.report.note_columns(row, self._used(record))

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
        options = self.options()
        record = self.parse(row, options)
        pieces, extra = self.encode(record)
        self._check_unused(record, options)
        return self.build(pieces, extra)

    def options(self) -> layouts.Options:
        return layouts.Options(
            plain="none" if self.tokenizer.template else self.plain,
            system=self.system,
            named={part: name.strip().lower() for part, name in self.columns.items() if name},
            ignored=tuple(name.strip().lower() for name in self.ignored),
        )

    def optional_columns(self) -> list[str]:
        """The parts whose named column may be meant for another file, so that a row may lack it."""
        return []

    def chat(self, record: Record) -> Chat:
        return Chat(record, self.tokenizer, self.report, self.template_cache)

    def require_prompt(self, record: Record) -> None:
        if "guessed prompt" in record.columns and self.report.used.keys() & layouts.PROMPTS:
            raise BadRow("no prompt column, which earlier rows have")
        if record.has_prompt():
            role = record.prompt[-1]["role"]
            if record.text is None and role not in ("system", "user", "tool", "ipython"):
                raise BadRow(f"a prompt that ends in a turn of {role!r:.40}, and not of the user")
            if record.raw_prompt in ("Total", "TOTAL", "total"):
                raise Unsuitable("being a spreadsheet's total")
            return
        if "guessed prompt" in record.columns:
            detail = (
                "the replies have no common prefix to use as the prompt;"
                " if most rows lack a prompt, name the column that holds it with --prompt-column"
            )
            raise BadRow("no common prompt", detail)
        if record.prompt:
            raise BadRow("an empty prompt", "the prompt is empty")
        raise self.no_column("prompt or question, or messages", record, "prompt")

    def no_column(self, names: str, record: Record, *parts: str) -> BadRow:
        """The error for a missing column. It suggests the flags for `parts`, if there are any."""
        detail = f"no column {names} among {list(record.row)}"
        flags = [f"--{part}-column" for part in parts if part in self.columns]
        if flags:
            detail += f"; choose another with {' and '.join(flags)}"
        return BadRow(f"nothing under {names}", detail)

    def parse(self, row: Row, options: layouts.Options) -> Record:
        named = dict(options.named)
        for part, name in options.named.items():
            if layouts.cell(row, name) is None and part in self.optional_columns():
                del named[part]
            elif layouts.cell(row, name) is None and name not in row:
                raise BadRow(f"no column {name}", f"no column {name} among {list(row)}")
        record = layouts.parse(row, replace(options, named=named))
        if self.is_rendered(record.raw_prompt):
            record.is_rendered = True
            record.text = str(record.raw_prompt)
        return record

    def is_rendered(self, text: Any) -> bool:
        """Whether `text` is a string that the chat template has been applied to already."""
        if "marks" not in self.template_cache:
            self.template_cache["marks"] = template_marks(self.tokenizer)
        openings, closing = self.template_cache["marks"]
        return isinstance(text, str) and text.lstrip().startswith(openings) and closing in text

    def _used(self, record: Record) -> list[str]:
        return [name for part in self.parts() for name in record.columns[part]]

    def _check_unused(self, record: Record, options: layouts.Options) -> None:
        if record.is_document and not record.is_rendered:  # it has no question and no reply
            return
        used = [*self._used(record), *options.named.values()]
        row = record.row
        unused = [name for name in row if name not in used and not sources.is_blank(row[name])]
        judges.check_prompt(record, unused)
        if "guessed prompt" in record.columns:
            self.report.note("with no prompt column, so the prompt is the replies' common start")
        if not record.is_rendered and any(self.is_rendered(row.get(name)) for name in used):
            raise BadRow("a reply that the chat template has rendered, though not its prompt")
        if "reply" in self.parts() or "ranking" in self.parts():
            is_ranked = "ranking" in self.parts() or record.reply in record.ranking
            judges.check_replies(record, unused, is_ranked, options.ignored)
