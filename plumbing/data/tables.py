"""Tables of finished runs and of fitted constants."""

import csv
import re
from itertools import chain
from pathlib import Path

from common import Row, UserError, require
from plumbing import files
from plumbing.data import sources
from plumbing.data.report import Report, Unsuitable
from plumbing.messages import blame

COLUMNS = {  # what we need to know of a run, and the headers that people give it
    "params": ["params", "parameters", "model size", "n"],
    "tokens": ["tokens", "training tokens", "d"],
    "flops": ["flops", "flop", "training flops", "training flop", "compute", "c"],
    "loss": ["test loss", "val loss", "validation loss", "valid loss", "eval loss", "loss"],
}
SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_UNITS = {"thousand": "k", "million": "m", "billion": "b", "trillion": "t"}
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|average|avg|mean|median):?")

# A header's name, and any unit after it, as in "params (m)", "tokens in billions" or "params_m".
_HEADER = re.compile(
    r"(.+?)(?: ?[(\[](?:in )?(.*)[)\]]| (?:in )?([kmbgt]|\w+illions?|thousands?))?"
)
_NUMBER = re.compile(r"(?P<digits>[+-]?\d*[.,]?\d+(?:e[+-]?\d+)?)(?P<suffix>[kmbgt]?)")
_WITH_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+(\.\d+)?")  # 1,000,000
_AMBIGUOUS = re.compile(r"\d{1,3}(\.\d{3}|,\d{3}[a-z].*)")  # 125.000 and 1,300B


def parse_number(cell: object, is_count: bool = True) -> float:
    """2e10, 1.3B, 125 M, 1,000,000, or 3,25 with a decimal comma. An ambiguous one is refused."""
    text = re.sub(r"[\s_]", "", str(cell).lower())
    if is_count and isinstance(cell, str):
        is_ambiguous = _AMBIGUOUS.fullmatch(text)
        require(not is_ambiguous, f"{cell!r} may have a decimal mark or a thousands separator")
        if _WITH_THOUSANDS.fullmatch(text):
            text = text.replace(",", "")

    number = _NUMBER.fullmatch(text)
    if not number or (number["suffix"] and not is_count):
        raise UserError(f"{cell!r} is not a finite number")
    value = float(number["digits"].replace(",", ".")) * SUFFIXES[number["suffix"]]
    require(0 < value < 1e100, f"{cell!r} is not positive and finite")
    if is_count:
        require(value >= 100, f"{cell!r} is too few: give the whole count, as in 125M")
    return value


def parse_flag(flag: str, text: object) -> float:
    """A count that was typed after `flag`."""
    with blame(flag):
        return parse_number(text)


def read_table(source: str, columns: dict[str, str | None]) -> list[Row]:
    """The params, tokens, flops and loss of each run. `columns` has any headers that were named."""
    named = {key: name.strip().lower() for key, name in columns.items() if name}
    usual = [name.replace(" ", gap) for name in chain(*COLUMNS.values()) for gap in " _/"]
    rows = sources.read_rows(source, [*usual, *named.values()])
    with blame(source):
        headers = _find_headers(rows, named)

    runs = []
    mistakes: list[str] = []
    report = Report(source)
    for number, row in enumerate(rows, 1):
        with report.row(number):
            _require_run(row, headers["loss"])
            has_tokens = "tokens" in headers and not sources.is_blank(row.get(headers["tokens"]))
            tokens_or_flops = "flops" if "flops" in headers and not has_tokens else "tokens"
            run = {}
            for key in ["params", tokens_or_flops, "loss"]:
                try:
                    run[key] = _read_cell(row, headers[key], is_count=key != "loss")
                except UserError as error:
                    mistakes.append(f"row {number}, {headers[key]}: {error}")
            runs.append(run)
            report.note_columns(row, [headers[key] for key in run])
    if len(mistakes) > 10:
        mistakes[10:] = [f"and {len(mistakes) - 10} more"]
    require(not mistakes, f"{source}: {'; '.join(mistakes)}")

    for run in runs:  # C = 6 N D gives whichever was not read
        if "tokens" not in run:
            run["tokens"] = run["flops"] / (6 * run["params"])
            require(run["tokens"] >= 100, f"{source}: {headers['flops']} is too small to be FLOPs")
        run["flops"] = 6 * run["params"] * run["tokens"]
    if headers.get("tokens") == "d" and "tokens" not in named:
        is_width = runs and all(run["tokens"] < 1e5 for run in runs)
        require(not is_width, f"{source}: d may be the models' width, so set --tokens-column")
    report.finish()
    return runs


def _find_headers(rows: list[Row], named: dict[str, str]) -> dict[str, str]:
    """The table's header for each of COLUMNS that it has."""
    present = list(dict.fromkeys(name for row in rows for name in row))
    headers = {}
    for key, names in COLUMNS.items():
        matches = [header for name in names for header in present if _parts(header)[0] == name]
        if key in named:
            matches = [header for header in present if header == named[key]]
        same_name = [header for header in matches if _parts(header)[0] == _parts(matches[0])[0]]
        require(len(same_name) < 2, f"set --{key}-column to one of {same_name}")
        if matches:
            headers[key] = matches[0]

    optional = {"flops", "tokens"} if "flops" in headers else {"flops"}
    for key in COLUMNS:
        if key in named or key not in optional:
            require(key in headers, f"set --{key}-column to one of {present}")
    return headers


def _parts(header: str) -> tuple[str, str]:
    """A header's name and its unit. Words may be joined by spaces, underscores or slashes."""
    found = _HEADER.fullmatch(re.sub(r"[\s_/]+", " ", header))
    return (found[1], found[2] or found[3] or "") if found else ("", "")


def _require_run(row: Row, loss_header: str) -> None:
    first_cell = next((cell for cell in row.values() if not sources.is_blank(cell)), "")
    if _SUMMARY.fullmatch(str(first_cell).strip().lower()):
        raise Unsuitable("being a total or an average")
    if str(row.get(loss_header)).strip().lower() in ("", "none", "nan", "inf", "na", "n/a", "-"):
        raise Unsuitable("a loss that is missing or not finite")


def _read_cell(row: Row, header: str, is_count: bool) -> float:
    _, unit = _parts(header)
    if not is_count or unit in ("", "n", "d", "c", "flop", "flops"):
        return parse_number(row.get(header), is_count)
    suffix = _UNITS.get(unit.removesuffix("s"), unit)
    require(suffix in SUFFIXES, f"the unit {unit!r} is unknown: give plain counts, with no unit")
    return parse_number(f"{row.get(header)}{suffix}")


def write_table(runs: list[Row], path: Path) -> None:
    with files.replacing(path) as draft, open(draft, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        for run in runs:
            writer.writerow([run[key] for key in COLUMNS])
