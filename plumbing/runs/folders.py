"""Take an output folder for one run: lock it, and refuse to overwrite anyone else's files."""

import itertools
import os
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

from common import Row, RunFlags, UserError, require
from plumbing import files
from plumbing.files import read_json
from plumbing.messages import blame
from plumbing.runs import old_formats

FORMAT = 3

# What any run may write. It reserves other names, such as those of its stages, as it needs them.
_FILES = ["run.json", "settings.json", "metrics.jsonl", "unsaved.jsonl", "summary.json"]
_FILES += ["curves.png", "checkpoint", "model", "adapter", "completions", "split.json"]

_runs_opened = itertools.count()  # by this process


def new_folder(script: str) -> Path:
    folder = Path(f"runs/{script}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    while folder.exists():  # a notebook may start two runs in one second
        folder = folder.with_name(f"{folder.name}-next")
    return folder


def read_record(folder: Path) -> Row:
    """What run.json says about the run in `folder`, or {} if there is no run."""
    if not (folder / "run.json").exists():
        return old_formats.record(folder)
    with blame(folder):
        record = read_json(folder / "run.json")
    if not isinstance(record, dict) or "papertrain_format" not in record:  # the user's own file
        return {}
    require(record["papertrain_format"] <= FORMAT, f"{folder}: a newer papertrain wrote it")
    began_in = 1 if record.get("released_split") else record["papertrain_format"]
    return {"began_in": began_in} | record


def claim(script: str, config: RunFlags, cleanup: ExitStack) -> tuple[Path, Row, bool]:
    """Lock the folder until `cleanup` closes. Returns it, its record, and whether this resumes."""
    launch = _torchrun_launch()
    folder = Path(config.output_dir or _folder_of(launch, script))
    is_restart = launch is not None and read_record(folder).get("launch") == launch
    resume = config.resume or is_restart

    is_new = not folder.exists()
    if not (folder / ".lock").exists():  # a refusal must not even leave a lock file
        _check(folder, script, resume)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        cleanup.enter_context(FileLock(folder / ".lock", timeout=0))
    except Timeout:
        raise UserError(f"{folder} is in use by a run that is still going") from None
    except OSError as error:
        raise UserError(f"cannot write to --output-dir {folder}: {error}") from error
    _check(folder, script, resume)  # under the lock, so that nothing changes afterwards

    record = read_record(folder)
    if not resume:
        owned = sorted({*_FILES, *record.get("files", [])})
        record = {"script": script, "files": owned, "made_folder": is_new, "launch": launch}
    record.setdefault("id", uuid4().hex)  # by which a service knows the run again
    return folder, record, resume


def require_free(folder: Path, names: Iterable[str], record: Row) -> None:
    """A run may write only where there is nothing, or where it has written before."""
    for name in names:
        is_free = name in record.get("files", []) or not _holds_data(folder / name)
        message = f"the run would overwrite {folder / name}: move it, or use another --output-dir"
        require(is_free, message)


def withdraw(folder: Path, record: Row) -> None:
    """Undo `claim`, for a new run that failed before it had written any output."""
    bookkeeping = ["settings.json", "split.json", "run.json", ".lock"]
    if any((folder / name).exists() for name in record["files"] if name not in bookkeeping):
        return
    with suppress(OSError):  # the error that ended the run matters more
        for name in bookkeeping:
            (folder / name).unlink(missing_ok=True)
        if record["made_folder"]:
            folder.rmdir()


def _check_resume(folder: Path, script: str, runs: list[Path]) -> None:
    record = read_record(folder)
    require(record and (folder / "settings.json").exists(), f"{folder} holds no run")
    message = f"--resume: {folder} holds a run of {record['script']}, not of {script}"
    is_stage = "/" in script  # as in "SCRIPT/STAGE", whose pipeline has made this check already
    require(is_stage or record["script"] == script, message)

    for run in runs:
        if read_record(run).get("result_step") and not has_checkpoint(run):
            raise UserError(
                f"--resume: {run} has finished, and its checkpoint is gone. To train its model "
                f"further, start a new run with --model {run / 'model'}"
            )


def _check_new(folder: Path, runs: list[Path]) -> None:
    record = read_record(folder)
    if record:  # a run that had not done a step may be started again
        results = ["metrics.jsonl", "checkpoint", "model", "adapter"]
        has_begun = any(_holds_data(run / name) for run in runs for name in results)
        message = f"{folder} already holds a run: add --resume, or use another --output-dir"
        require(not has_begun, message)
    require_free(folder, _FILES, record)


def _check(folder: Path, script: str, resume: bool) -> None:
    names = read_record(folder).get("files", [])
    inner_runs = [folder / name for name in names if (folder / name / "settings.json").exists()]
    if resume:
        _check_resume(folder, script, [folder, *inner_runs])
    else:
        _check_new(folder, [folder, *inner_runs])


def has_checkpoint(folder: Path) -> bool:
    return (folder / "checkpoint" / "state.pt").exists()


def _holds_data(path: Path) -> bool:
    files = itertools.chain([path], path.rglob("*"))
    return any(file.is_file() and file.stat().st_size for file in files)


def write_record(folder: Path, record: Row) -> None:
    files.write_json(folder / "run.json", record | {"papertrain_format": FORMAT})


def _torchrun_launch() -> str | None:
    """A name for this run that stays the same when torchrun restarts its workers, and only then."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")  # UNIQUE/attempt_0/0/error.json
    if not error_file:
        return None
    launch_id = Path(error_file).parent.parent.parent.name
    return f"{launch_id}, run {next(_runs_opened)}"


def _folder_of(launch: str | None, script: str) -> Path:
    """With no --output-dir: the folder that this launch chose before a restart, or a new one."""
    if launch and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
        for folder in Path("runs").glob(f"{script}-*"):
            if read_record(folder).get("launch") == launch:
                return folder
    return new_folder(script)
