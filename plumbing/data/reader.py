"""The reader that all scripts share: it parses, tokenizes and reports on each row of a file."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from common import Ids, Row, UserError, hash_of
from plumbing.data import judges, layouts, sources
from plumbing.data.chat import Chat, template_marks
from plumbing.data.compact import CompactRows
from plumbing.data.layouts import Record
from plumbing.data.report import BadRow, Report, Unsuitable, show_example
from plumbing.models.tokenizer import Tokenizer

# A row as it is stored: its `pieces`, which are lists of ids, and any `extra` value that it needs.
Entry = tuple[list[Ids], Any]


class File(NamedTuple):
    """The usable rows of a data file."""

    source: str
    rows: CompactRows
    is_mostly_chats: bool
    numbers: np.ndarray  # each row's place in the file, from 1; a document's pieces share theirs
    hashes: np.ndarray  # of every row's beginnings: its first question, that and one more turn, ...
    owners: np.ndarray  # the index of the row that each of those belongs to
    whole_hashes: np.ndarray  # the last of them for each row
    best_hashes: np.ndarray  # what that would be if the row had only its best reply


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

    plain: ClassVar[layouts.Plain] = "all"  # which strings are plain text, with no chat template

    def __post_init__(self) -> None:
        self.report = Report("")
        self.template_cache: dict = {}  # filled by Chat
        self.marks = template_marks(self.tokenizer)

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

    def scores_replies(self) -> bool:
        """Whether a test row's own replies are evaluated, and not ones that the model writes."""
        return "reply" in self.parts() or "ranking" in self.parts()

    def read(self, source: str, show: bool = False) -> File:
        """Read a file and print its report. With `show`, also print an example."""
        self.report = Report(source)
        self.template_cache = {}
        self.marks = template_marks(self.tokenizer)  # the model may have adopted a template
        options = self.options()
        rows = CompactRows(self.tokenizer, self.build)
        numbers, owners = array("q"), array("q")
        hashes, whole_hashes, best_hashes = array("d"), array("d"), array("d")
        chat_count = 0

        for number, row in self._stream(source, options):
            with self.report.row(number):
                record = self.parse(row, options)
                entry = self.encode(record)
                self._check_unused(record, options)
                beginnings, best = self._hashes(record)
                for part in self.divide(record, entry):
                    owners.extend([len(rows)] * len(beginnings))
                    hashes.extend(beginnings)
                    whole_hashes.append(beginnings[-1])
                    best_hashes.append(best)
                    numbers.append(self.report.total)
                    rows.append(*part)
                chat_count += record.text is None
                self.report.note_columns(row, self._used(record))

        self.report.finish()
        if show:
            show_example(self.tokenizer, self.sequences(*rows.entry(0)))
        arrays = map(np.asarray, [numbers, hashes, owners, whole_hashes, best_hashes])
        return File(source, rows, chat_count > len(rows) / 2, *arrays)

    def records(self, source: str) -> Iterator[tuple[int, Record]]:
        """Go through a file again, without tokenizing it. The numbers are those of `File`."""
        options = self.options()
        for number, (_, row) in enumerate(self._stream(source, options), 1):
            with suppress(UserError, RecursionError):  # `read` has reported them
                yield number, self.parse(row, options)

    def _stream(self, source: str, options: layouts.Options) -> Iterator[tuple[int, Row]]:
        stream = sources.stream_rows(source, [*layouts.HEADERS, *options.named.values()])
        for number, nested in enumerate(stream, 1):
            for row in layouts.flatten(nested):
                yield number, row

    def _hashes(self, record: Record) -> tuple[list[float], float]:
        """A row's `hashes` and its best hash. They are the same in every layout and tokenizer."""
        prompt = record.prompt
        if prompt and prompt[0] == {"role": "system", "content": self.system}:
            prompt = prompt[1:]
        texts = [turn["content"] for turn in prompt]
        roles = [turn["role"] for turn in prompt]
        if record.is_rendered:
            texts = [self.marks.first_question(str(record.text)), str(record.text)]
        elif record.is_document:
            texts = [str(record.text)]
        elif "user" in roles:  # the first question leads, so that no system turn changes its hash
            texts.insert(0, texts.pop(roles.index("user")))

        hashes = [hash_of(texts[0])]
        for text in texts[1:]:
            hashes.append(hash_of(f"{hashes[-1]} {text}"))
        replies = record.ranking if "ranking" in self.parts() else [record.reply]
        said = [f"{hashes[-1]} {reply['content']}" for reply in replies if reply]
        if not said or not self.scores_replies():
            return hashes, hashes[-1]
        in_any_order = " ".join(sorted(said, key=hash_of))
        return [*hashes, hash_of(in_any_order)], hash_of(said[0])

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
        if self.marks.fit(record.raw_prompt):
            record.is_rendered = True
            record.text = str(record.raw_prompt)
        return record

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
        if not record.is_rendered and any(self.marks.fit(row.get(name)) for name in used):
            raise BadRow("a reply that the chat template has rendered, though not its prompt")
        if "reply" in self.parts() or "ranking" in self.parts():
            is_ranked = "ranking" in self.parts() or record.reply in record.ranking
            judges.check_replies(record, unused, is_ranked, options.ignored)
