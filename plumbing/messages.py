"""What a run tells its user: mistakes, progress and tables. Only the first rank prints."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

from tqdm import tqdm

import common
from common import Row, UserError


@contextmanager
def blame(what: object) -> Iterator[None]:
    """Whatever goes wrong inside, report it in one line, as a UserError about `what`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError):
            cause = str(error)
        elif isinstance(error, UnicodeDecodeError):
            cause = "not UTF-8 text; save it as UTF-8"
        else:
            cause = f"{type(error).__name__}: {error}"
        one_line = " ".join(cause.split())
        raise UserError(f"{what}: {one_line[:400]}") from error


@contextmanager
def forgiving_output() -> Iterator[None]:
    """Inside, anyone may print to a closed terminal or a dead pipe. The text is just lost."""
    output: Any = _Forgiving(sys.stdout)
    errors: Any = _Forgiving(sys.stderr)
    try:
        with redirect_stdout(output), redirect_stderr(errors):
            yield
    finally:
        for stream in sys.stdout, sys.stderr:
            try:
                stream.flush()
            except OSError:  # Python would try again as it exits, and then report a failure
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Forgiving:
    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self.stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def say(text: str) -> None:
    """Print above any progress bar."""
    if common.rank() == 0:
        # A terminal may not have all the characters that a model writes.
        encoding = sys.stdout.encoding or "utf-8"
        printable = text.encode(encoding, "backslashreplace").decode(encoding)
        tqdm.write(printable)


def say_table(rows: dict[str, Row], columns: Iterable[str], corner: str = "") -> None:
    """Print one line for each named row. Whole numbers stay whole."""
    columns = list(columns)
    lines = [[corner, *columns]]
    for name, row in rows.items():
        lines.append([name, *(_cell(row.get(column)) for column in columns)])

    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    say("")
    for name, *cells in lines:
        padded = [cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True)]
        say("   ".join([name.ljust(widths[0]), *padded]))


def _cell(value: float | str | None) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.3f}"


def progress(items: Iterable[Any] | None, description: str, **settings: Any) -> tqdm:
    """`items`, with a progress bar. The bar disappears when it is full, unless `leave=True`."""
    settings.setdefault("leave", False)
    return tqdm(items, description, disable=common.rank() > 0, **settings)


def say_samples(step: int, samples: Iterable[tuple[object, str]]) -> None:
    """Print some prompts and what the model replied, before training or after `step` steps."""
    say(f"Held-out samples, after step {step}:" if step else "Held-out samples, before training:")
    for prompt, reply in samples:
        end = prompt[-200:] if isinstance(prompt, str) else prompt
        say(f"  {end!r:.400} -> {reply!r:.400}")
