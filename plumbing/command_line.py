"""Run a script from the command line: parse its flags, and say why it ended early."""

import json
import os
import re
import shlex
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, get_origin

import torch.distributed as dist
import tyro

from common import UserError, require
from plumbing.files import read_json
from plumbing.flags import flag, kinds_of
from plumbing.messages import blame
from plumbing.runs import folders, memory, resuming
from plumbing.runs.stopping import Stopped


def launch(train: Callable[[Any], object], config_type: Any) -> None:
    """Parse a Config's fields as flags, and train. With --resume, they default to the run's own."""
    try:
        train(_parse(config_type))
    except Stopped as stop:
        _fail(f"Stopped. To go on: {_resume_command(stop.folder)}")
    except KeyboardInterrupt:
        _fail("Stopped before the run began")
    except Exception as error:
        is_expected = isinstance(error, UserError | OSError | FloatingPointError)
        cause = str(error) if is_expected else f"{type(error).__name__}: {error}"
        advice = _advice(cause, config_type)
        if not is_expected and not advice:
            _tell_torchrun(traceback.format_exc())
            raise
        _fail("\n".join([f"error: {cause}", *advice]))

    if dist.is_initialized():  # only after success: after a failure, the barrier could deadlock
        dist.barrier()  # gloo can abort a rank that exits straight after sending a tensor
        dist.destroy_process_group()


def _advice(cause: str, config_type: Any) -> list[str]:
    """Each library has its own exception type for these failures, so we match the error's text."""
    if re.search("(out of|allocate) memory|MemoryError", cause):
        return [memory.advice(config_type)]
    if re.search("No space|unexpected pos", cause):
        return ["If the disk is full: free some space, and then use --resume"]
    return []


def _parse(config_type: Any) -> Any:
    typed = _typed_flags(config_type, sys.argv[1:])
    words = [word for group in typed.values() for word in group]
    config = tyro.cli(config_type, args=words)
    if not (config.resume and config.output_dir):
        return config

    saved = _saved(config_type, Path(config.output_dir))
    config = tyro.cli(config_type, args=words, default=saved)
    durations = config.marked("duration")
    is_new_duration = any(getattr(config, key) != getattr(saved, key) for key in durations)
    if is_new_duration and "max_steps" not in typed:
        config = replace(config, max_steps=None)  # or the saved number would overrule it
    return config


def _typed_flags(config_type: Any, words: list[str]) -> dict[str, list[str]]:
    """The words by flag. The parser would keep only the last of a repeated one, so lists add up."""
    kinds = kinds_of(config_type)
    key = ""
    typed: dict[str, list[str]] = {key: []}
    for word in words:
        if not word.startswith("--") and word != "-h":
            typed[key].append(word)
            continue
        name, equals, value = word.partition("=")
        key = name.lstrip("-").replace("-", "_")
        key = key if key in kinds else key.removeprefix("no_")
        if key in kinds and get_origin(kinds[key][0]) is tuple:
            typed.setdefault(key, [name]).extend([value] if equals else [])
        else:
            require(key not in typed, f"{flag(key)} is given twice, and takes only one value")
            typed[key] = [word]
    return typed


def _saved(config_type: Any, folder: Path) -> Any:
    """The Config of the run in `folder`."""
    record = folders.read_record(folder)
    require(record, f"--resume: {folder} holds no run")
    with blame(f"--resume: {folder}"):
        saved = read_json(folder / "settings.json")
    kinds = kinds_of(config_type)
    message = f"--resume: {folder} holds no run of this script, but one of {record['script']}"
    require(saved.keys() <= kinds.keys(), message)

    for key, value in saved.items():
        if value is not None and get_origin(kinds[key][0]) is tuple:  # Python may have given one
            saved[key] = tuple(value) if isinstance(value, list) else (value,)
    return resuming.relocated(config_type(**saved), record.get("places", {}), folder)


def _resume_command(folder: Path) -> str:
    command = shlex.join([sys.argv[0], "--resume", "--output-dir", folder.as_posix()])
    if "LOCAL_WORLD_SIZE" not in os.environ:
        return f"python {command}"
    ranks = os.environ["LOCAL_WORLD_SIZE"]
    if ranks != os.environ["WORLD_SIZE"]:
        return f"start torchrun on each node as before, with {command}"
    return f"torchrun --nproc-per-node {ranks} {command}"


def _fail(message: str) -> NoReturn:
    _tell_torchrun(message)
    sys.exit(message)


def _tell_torchrun(cause: str) -> None:
    """Write `cause` to this rank's error file. torchrun's report ends with the earliest of them."""
    file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    # If this rank failed only because another one died, that one reports the real cause.
    lost_a_rank = re.search("Connection (closed|reset) by peer", cause)
    if file and not lost_a_rank:
        # torchrun compares times in whole seconds. Date this failure one second early, so that it
        # comes before those of the ranks that torchrun then kills.
        details = {"py_callstack": cause, "timestamp": str(int(time.time()) - 1)}
        report = {"message": {"message": cause, "extraInfo": details}}
        with suppress(OSError):  # the cause may be a full disk
            Path(file).write_text(json.dumps(report), "utf-8")
