"""Record what the checked-out code does, for later code to be tested against.

    python tests/release/record.py stopped        at a release with a new format
    python tests/release/record.py CASE ...       when a corrected fault moves these cases' numbers

    numbers.json        the log and summary of each of cases.NUMBERS
    formatN/stopped/    the output folder of each of cases.STOPPED, stopped part way
    formatN/resumed/    the log, summary and weights to which that release resumes those folders

The tiny models, adapters and data in inputs/ are from format 1, and never change.
"""

import importlib
import json
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import cases

from plumbing.runs.run import Run

VARYING = ["step_time", "seconds", "peak_memory_bytes", "config"]


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n", "utf-8")


def train(case, settings, **changes):
    return cases.train(importlib.import_module(cases.script_of(case)), settings, case, **changes)


def lasting(value, key=None):
    """Results without what changes from run to run, or is only the wording of a message."""
    if key in VARYING or (key == "problem" and value):
        return cases.ANY
    if isinstance(value, dict):
        return {key: lasting(part, key) for key, part in value.items()}
    if isinstance(value, list):
        return [lasting(part) for part in value]
    return float(f"{value:.8g}") if isinstance(value, float) else value


def record_of(folder):
    results = cases.results(folder)
    norms = [record["grad_norm"] for record in results["log"] if "grad_norm" in record]
    assert all(norm > 0.01 for norm in norms), f"{folder} has a step that learns nothing: {norms}"
    return lasting(results)


def record_numbers(names):
    numbers = cases.read_json(cases.HERE / "numbers.json")
    for case in names:
        train(case, cases.NUMBERS[case])
        numbers[case] = record_of(case)
    write_json(cases.HERE / "numbers.json", numbers)


def train_and_stop(case, settings):
    """Stop dead as the last step is about to be logged, or a sweep's second run."""
    last = (cases.STOPPED_IN_STAGE.get(case), 2 if case == "scaling" else settings["max_steps"])
    log = Run.end_step

    def log_or_stop(self, record):
        if (record.get("stage"), record["step"]) == last:
            raise KeyboardInterrupt
        log(self, record)

    with mock.patch.object(Run, "end_step", log_or_stop), suppress(KeyboardInterrupt):
        train(case, settings)
    assert not Path(case, "summary.json").exists(), f"{case} was not stopped"


def record_stopped_runs():
    for case, settings in cases.STOPPED.items():
        train_and_stop(case, settings)
        number = cases.read_json(Path(case, "run.json"))["papertrain_format"]
        stopped = cases.HERE / f"format{number}" / "stopped" / case
        shutil.copytree(case, stopped)
        for record in stopped.rglob("run.json"):  # as if the inputs had been in /runs
            record.write_text(record.read_text("utf-8").replace(str(Path.cwd()), "/runs"), "utf-8")

        train(case, settings, resume=True)
        resumed = cases.HERE / f"format{number}" / "resumed"
        resumed.mkdir(exist_ok=True)
        write_json(resumed / f"{case}.json", record_of(case))
        shutil.copy(Path(case, "model", "model.safetensors"), resumed / f"{case}.safetensors")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, cases.workspace(folder):
        if sys.argv[1:] == ["stopped"]:
            record_stopped_runs()
        else:
            record_numbers(sys.argv[1:])
