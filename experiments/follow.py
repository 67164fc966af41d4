"""Copy a run's log to TensorBoard or to Weights & Biases, and keep copying while it grows.

    python -m experiments.follow runs/first                # pip install tensorboard
    python -m experiments.follow runs/first --to wandb     # pip install wandb

Ctrl-C ends it. In a pipeline, follow a stage's subfolder: the top one is written at the end.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import tyro

import common
from common import Row
from plumbing import files
from plumbing.messages import blame, require

Write = Callable[[int, dict[str, float]], None]


@contextmanager
def to_tensorboard(run: Path) -> Iterator[Write]:
    with blame("pip install tensorboard"):
        from torch.utils.tensorboard import SummaryWriter

    def write(step: int, figures: dict[str, float]) -> None:
        for key, value in figures.items():
            writer.add_scalar(key, value, step)

    # The log is copied from its start, so purge what an earlier copy left.
    with SummaryWriter(run / "tensorboard", purge_step=0, flush_secs=5) as writer:
        yield write


@contextmanager
def to_wandb(run: Path) -> Iterator[Write]:
    with blame("pip install wandb"):
        import wandb

    settings = files.read_json(run / "settings.json", optional=True)
    with wandb.init(name=run.resolve().name, dir=run, config=settings) as board:
        board.define_metric("*", step_metric="step")  # its own count cannot restart with a stage
        yield lambda step, figures: board.log(figures | {"step": step})


def records(log: Path, once: bool) -> Iterator[Row]:
    """Each whole line. A resumed run rewrites its log, and the steps that it repeats come once."""
    done = 0
    while True:
        *lines, _unfinished = log.read_text("utf-8").split("\n")
        yield from map(json.loads, lines[done:])
        done = max(done, len(lines))
        if once:
            return
        time.sleep(2)


def main(
    run: Path, /, to: Literal["tensorboard", "wandb"] = "tensorboard", once: bool = False
) -> None:
    """Copy the numbers of metrics.jsonl.

    Args:
        run: an output folder
        to: where they go
        once: copy what is there, and end
    """
    log = run / "metrics.jsonl"
    require(log.exists(), f"{run} holds no metrics.jsonl")
    board = to_tensorboard if to == "tensorboard" else to_wandb
    with board(run) as write, suppress(KeyboardInterrupt):
        for record in records(log, once):
            step, stage = record.pop("step"), record.get("stage", "")
            numbers = {k: v for k, v in record.items() if isinstance(v, int | float)}
            write(step, {f"{stage}/{key}".lstrip("/"): value for key, value in numbers.items()})


if __name__ == "__main__":
    try:
        tyro.cli(main, description=__doc__)
    except common.UserError as error:
        raise SystemExit(f"error: {error}") from None
