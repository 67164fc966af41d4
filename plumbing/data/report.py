"""Tell the user what became of a file's columns and rows, and refuse a file of bad rows."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from common import Ids, Row, UserError, require
from plumbing.data.sources import is_blank
from plumbing.messages import say
from plumbing.models.tokenizer import Tokenizer


class Unsuitable(UserError):
    """A valid row that this run cannot use, such as one that is too long. It is skipped."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(detail or reason)
        self.reason = reason  # rows are counted by this, and it is printed after "skipped for"


class BadRow(Unsuitable):
    """A row that is empty or malformed. It is skipped too, unless most rows are like it."""


class Ambiguous(UserError):
    """A row that may mean something else than we would read. It stops the run."""


class Report:
    """Counts of what happened to one file's rows."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.total = 0
        self.skipped = 0
        self.bad = 0
        self.first_error = ""
        self.used: dict[str, None] = {}  # a set that keeps its order
        self.ignored: Counter[str] = Counter()  # for each column, the rows that left it unused
        self.counts: Counter[str] = Counter()  # for each note, the rows that it applies to
        self.first_rows: dict[str, list[int]] = {}  # and the numbers of the first five of them
        self.number = 0  # of the current row
        self._notes: list[str] = []  # about the current row

    @contextmanager
    def row(self, number: int) -> Iterator[None]:
        """Work on a row. If it cannot be used, count it and go on."""
        self.number = number
        self.total += 1
        self._notes = []
        try:
            yield
        except Ambiguous as error:
            raise UserError(f"{self.source}, row {number}: {error}") from None
        except Unsuitable as error:
            self._skip(error)
        except UserError as error:
            self._skip(BadRow(str(error)))
        except RecursionError:
            self._skip(BadRow("values nested too deeply"))

        for what in dict.fromkeys(self._notes):  # each note once, in order
            self.counts[what] += 1
            if self.counts[what] <= 5:
                self.first_rows.setdefault(what, []).append(number)

    def _skip(self, error: Unsuitable) -> None:
        self.skipped += 1
        self._notes = [f"skipped for {error.reason}"]
        if isinstance(error, BadRow):
            self.bad += 1
            self.first_error = self.first_error or f"row {self.number}: {error!s:.300}"

    def note(self, what: str) -> None:
        """Count the current row under `what`, which is printed after the count: "3 cut to ..."."""
        self._notes.append(what)

    def note_control_tokens(self) -> None:
        self.note("with control tokens spelled out inside a text, where they stay text")

    def note_unused_keys(self, keys: Iterable[str]) -> None:
        for key in keys:
            if key == "tool_calls":
                raise BadRow("tool_calls or a function_call, which the chat template leaves out")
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
        if self.bad > self.total / 2:
            most = f"{self.bad:,} of {self.total:,} rows cannot be used"
            reasons = f": {'; '.join(skips)}" if len(skips) > 1 else ""
            raise UserError(f"{self.source}, {self.first_error}. {most}{reasons}")
        require(self.skipped < self.total, f"{self.source}: all rows skipped: {'; '.join(skips)}")

        ignored = []
        for name, count in self.ignored.items():
            if name in self.used:  # by other rows
                ignored.append(f"{name} (in {count:,} rows)")
            else:
                ignored.append(name)
        say(f"{self.source}: skipped {self.skipped:,} of {self.total:,} rows")
        say(f"  Columns used: {', '.join(self.used)}. Ignored: {', '.join(ignored) or 'none'}")
        for line in lines:
            say(f"  {line}")

    def _rows(self, what: str) -> str:
        numbers = ", ".join(map(str, self.first_rows[what]))
        if self.counts[what] == 1:
            return f"row {numbers}"
        if self.counts[what] > 5:
            return f"rows {numbers}, ..."
        return f"rows {numbers}"


def show_example(tokenizer: Tokenizer, sequences: list[list[Ids]]) -> None:
    """Print a row's first two sequences. Their pieces alternate: context, text to train on, ..."""
    for pieces in sequences[:2]:
        texts = []
        for i, ids in enumerate(pieces):
            text = _shortened(tokenizer.decode(ids, control=True), 1000)
            is_trained = i % 2 == 1
            texts.append(f"[[{text}]]" if is_trained else text)
        whole = _shortened("".join(texts), 3000)
        say(f"The model sees:\n{whole}")
    if len(sequences[0]) > 1:
        say("It is trained on what lies between [[ and ]].")
    say("")


def _shortened(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    return f"{text[: length // 2]} ... {text[-length // 2 :]}"
