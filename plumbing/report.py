"""Tell the user what became of a file's columns and rows, and refuse a file of bad rows."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from common import Ids, Row, UserError
from plumbing.files import is_blank
from plumbing.messages import require, say
from plumbing.tokenizer import Tokenizer


class Unsuitable(UserError):
    """A sound row that this run cannot use, such as one that is too long. It is skipped."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(detail or reason)
        self.reason = reason  # the same for many rows, and fit to follow "skipped for"


class BadRow(Unsuitable):
    """A row that is empty or malformed. It is skipped too, unless most rows are like it."""


class Report:
    def __init__(self, source: str) -> None:
        self.source = source
        self.total = 0
        self.skipped = 0
        self.bad = 0
        self.first_fault = ""
        self.used: dict[str, None] = {}  # a set that keeps its order
        self.ignored: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()
        self.first_rows: dict[str, list[int]] = {}
        self.number = 0  # of the row in hand
        self._notes: list[str] = []  # about the row in hand

    @contextmanager
    def row(self, number: int) -> Iterator[None]:
        """Work on a row. If it cannot be used, count it and go on."""
        self.number = number
        self.total += 1
        self._notes = []
        try:
            yield
        except Unsuitable as fault:
            self._skip(fault)
        except UserError as error:
            self._skip(BadRow(str(error)))
        except RecursionError:
            self._skip(BadRow("values nested too deeply"))

        for what in dict.fromkeys(self._notes):
            self.counts[what] += 1
            if self.counts[what] <= 5:
                self.first_rows.setdefault(what, []).append(number)

    def _skip(self, fault: Unsuitable) -> None:
        self.skipped += 1
        self._notes = [f"skipped for {fault.reason}"]
        if isinstance(fault, BadRow):
            self.bad += 1
            self.first_fault = self.first_fault or f"row {self.number}: {fault!s:.300}"

    def note(self, what: str) -> None:
        """Count the row in hand under `what`, which follows the count: "3 cut to ..."."""
        self._notes.append(what)

    def note_control_tokens(self) -> None:
        self.note(
            "with control tokens spelled out, which stay plain text. If a chat template has been"
            " applied already, give the turns as messages instead"
        )

    def note_unused_keys(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.note(f"with the message key {key} unused, since the chat format leaves it out")

    def note_columns(self, row: Row, used: Iterable[str]) -> None:
        names = dict.fromkeys(used)
        self.used |= names
        for name in row:
            if name not in names and not is_blank(row[name]):
                self.ignored[name] += 1

    def finish(self) -> None:
        """Print the report, or refuse the file."""
        lines = [f"{count:,} {what} ({self._rows(what)})" for what, count in self.counts.items()]
        skips = [line for line in lines if " skipped for " in line][:5]
        if 2 * self.bad > self.total:
            most = f"{self.bad:,} of {self.total:,} rows cannot be used"
            reasons = f": {'; '.join(skips)}" if len(skips) > 1 else ""
            raise UserError(f"{self.source}, {self.first_fault}. {most}{reasons}")
        require(self.skipped < self.total, f"{self.source}: all rows skipped: {'; '.join(skips)}")

        ignored = []
        for name, count in self.ignored.items():
            ignored.append(f"{name} (in {count:,} rows)" if name in self.used else name)
        say(f"{self.source}: skipped {self.skipped:,} of {self.total:,} rows")
        say(f"  Columns used: {', '.join(self.used)}. Ignored: {', '.join(ignored) or 'none'}")
        for line in lines:
            say(f"  {line}")

    def _rows(self, what: str) -> str:
        numbers = ", ".join(map(str, self.first_rows[what]))
        if self.counts[what] == 1:
            return f"row {numbers}"
        return f"rows {numbers}" + (", ..." if self.counts[what] > 5 else "")


def show_example(tokenizer: Tokenizer, sequences: list[list[Ids]]) -> None:
    """Print a row's first sequences, whose pieces are in turn context and trained on."""
    for pieces in sequences[:2]:
        texts = []
        for i, ids in enumerate(pieces):
            text = _shortened(tokenizer.decode(ids, control=True), 1000)
            texts.append(f"[[{text}]]" if i % 2 else text)
        say(f"The model sees:\n{_shortened(''.join(texts), 3000)}")
    say("It is trained on what lies between [[ and ]].\n" if len(sequences[0]) > 1 else "")


def _shortened(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    return f"{text[: length // 2]} ... {text[-length // 2 :]}"
