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
from typing import Any, NoReturn, get_type_hints

import torch.distributed as dist
import tyro

from common import UserError
from plumbing.files import read_json
from plumbing.messages import blame, require
from plumbing.runs import folders, resuming
from plumbing.runs.stopping import Stopped

_REPEATABLE = ["--reward", "--reward-weights"]

# Each library has its own exception type for these failures, so we match the error's text.
_ADVICE = {
    "(out of|allocate) memory|MemoryError": (
        "If the run is out of memory: see --micro-batch-size, --max-length and "
        "--gradient-checkpointing"
    ),
    "No space|unexpected pos": "If the disk is full: free some space, and then use --resume",
}


def launch(train: Callable[[Any], object], config_type: Any) -> None:
    """Parse a Config's fields as flags, and train. With --resume, they default to the run's own."""
    try:
        train(_parse(config_type))
    except Stopped as stop:
        _fail(f"Stopped. To go on: {_resume_command(stop.folder)}")
    except KeyboardInterrupt:
        _fail("Stopped before the run began")
    except Exception as error:
        is_expected = isinstance(error, UserError | OSError)
        cause = str(error) if is_expected else f"{type(error).__name__}: {error}"
        advice = [text for pattern, text in _ADVICE.items() if re.search(pattern, cause)]
        if not is_expected and not advice:
            _tell_torchrun(traceback.format_exc())
            raise
        _fail("\n".join([f"error: {cause}", *advice]))

    if dist.is_initialized():  # only after success: after a failure, the barrier could deadlock
        dist.barrier()  # gloo can abort a rank that exits straight after sending a tensor
        dist.destroy_process_group()


def _parse(config_type: Any) -> Any:
    words = _join_repeats(sys.argv[1:])
    typed = tyro.cli(config_type, args=words)
    if not (typed.resume and typed.output_dir):
        return typed

    saved = _saved(config_type, Path(typed.output_dir))
    config = tyro.cli(config_type, args=words, default=saved)
    if getattr(typed, "num_train_epochs", None) is not None and typed.max_steps is None:
        config = replace(config, max_steps=None)  # the saved number came from the old epochs
    return config


def _join_repeats(words: list[str]) -> list[str]:
    """`--reward f --reward g` means `--reward f g`. The parser would keep only the last."""
    others: list[str] = []
    repeats: dict[str, list[str]] = {}
    current = others  # the list that the next word joins
    for word in words:
        name, _, value = word.partition("=")
        name = name.replace("_", "-")
        if name in _REPEATABLE:
            current = repeats.setdefault(name, [name])
            if value:
                current.append(value)
            continue
        if word.startswith("--") or word == "-h":
            current = others
        current.append(word)
    return others + [word for joined in repeats.values() for word in joined]


def _saved(config_type: Any, folder: Path) -> Any:
    """The Config of the run in `folder`."""
    record = folders.read_record(folder)
    require(record, f"--resume: {folder} holds no run")
    with blame(f"--resume: {folder}"):
        saved = read_json(folder / "settings.json")
    annotations = get_type_hints(config_type)
    message = f"--resume: {folder} holds no run of this script, but one of {record['script']}"
    require(saved.keys() <= annotations.keys(), message)

    saved = resuming.relocated(saved, record.get("places", {}), folder)
    for key, value in saved.items():
        if isinstance(value, list):
            saved[key] = tuple(value)
        elif isinstance(value, str) and "tuple" in str(annotations[key]):
            saved[key] = (value,)  # one reward, given from Python or by an older version
    return config_type(**saved)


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
