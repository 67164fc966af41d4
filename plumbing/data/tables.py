"""Tables of finished runs and of fitted constants, for scaling.py."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common import Row, UserError
from plumbing import files
from plumbing.data import sources
from plumbing.messages import blame, require, say

COLUMNS = {  # what we need to know of a run, and the headers that people give it
    "params": ["params", "parameters", "model size", "n"],
    "tokens": ["tokens", "training tokens"],
    "flops": ["flops", "flop", "training flops", "training flop", "compute", "c"],
    "loss": ["loss", "test loss", "val loss", "val_loss", "eval_loss"],
}
SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}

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


def read_table(config: Any) -> list[Row]:
    """The params, tokens, flops and loss of each run in --table."""
    rows, headers = _read_rows(config)

    runs = []
    mistakes = []
    for number, row in enumerate(rows, 1):
        has_tokens = row.get(headers.get("tokens", "")) not in (None, "")
        tokens_or_flops = "flops" if "flops" in headers and not has_tokens else "tokens"
        run = {}
        for key in ["params", tokens_or_flops, "loss"]:
            try:
                run[key] = parse_number(row.get(headers[key]), is_count=key != "loss")
            except UserError as error:
                mistakes.append(f"row {number}, {headers[key]}: {error}")
        runs.append(run)
    if len(mistakes) > 10:
        mistakes[10:] = [f"and {len(mistakes) - 10} more"]
    require(not mistakes, f"{config.table}: {'; '.join(mistakes)}")

    for run in runs:  # C = 6 N D gives whichever was not read
        if "tokens" not in run:
            run["tokens"] = run["flops"] / (6 * run["params"])
            too_small = f"{config.table}: {headers['flops']} is too small to be FLOPs"
            require(run["tokens"] >= 100, too_small)
        run["flops"] = 6 * run["params"] * run["tokens"]

    # A unit in a header, as in "Params (M)", is not applied, so show the user what was read.
    first = ", ".join(f"{key} {value:.4g}" for key, value in runs[0].items())
    say(f"The first of {len(runs)} runs: {first}")
    return runs


def _read_rows(config: Any) -> tuple[list[Row], dict[str, str]]:
    """The table's rows, and its header for each of COLUMNS that it has."""
    given = {key: getattr(config, f"{key}_column") for key in COLUMNS}
    candidates = dict(COLUMNS)
    for key, name in given.items():
        if name:  # a flag such as --loss-column replaces the usual names
            candidates[key] = [name.strip().lower()]
    every_name = [name for names in candidates.values() for name in names]
    rows = sources.read_rows(str(config.table), every_name)
    rows = [row for row in rows if not _is_total(row)]
    present = list(dict.fromkeys(name for row in rows for name in row))

    headers = {}
    for key, names in candidates.items():
        matches = [name for name in names if name in present]
        if matches:
            headers[key] = matches[0]

    optional = {"flops", "tokens"} if "flops" in headers else {"flops"}
    for key in COLUMNS:
        if given[key] or key not in optional:
            require(key in headers, f"{config.table}: set --{key}-column to one of {present}")
    return rows, headers


def _is_total(row: Row) -> bool:
    first_cell = next(iter(row.values()))
    return str(first_cell).strip().lower() == "total"


def write_table(runs: list[Row], path: Path) -> None:
    with files.replacing(path) as draft, open(draft, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        for run in runs:
            writer.writerow([run[key] for key in COLUMNS])


def say_fit(name: str, found: Row, published: Row) -> None:
    """Print a law's fitted constants beside the published ones, or why there are none."""
    if found["problem"]:
        say(f"\n{name} is not fitted: {found['problem']}")
        return
    say(f"\n{name} on {found['runs']} runs, with a mean error of {found['error']:.2%}")
    intervals = found.get("intervals", {})
    for key, value in found["constants"].items():
        say(f"  {key:<6}{value:<11.4g}published {published[key]:<10.3g}{span(intervals.get(key))}")


def span(interval: Sequence[float] | None) -> str:
    if not interval:
        return "no interval"
    return f"95%: {interval[0]:.4g} to {interval[1]:.4g}"
