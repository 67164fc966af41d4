"""The side `release`: the same work, done by the code of an earlier commit.

That commit has an `experiments.speed` too, which knows how to call its scripts. So we run its side
`ours`, and give it today's settings, replies and clock.
"""

import importlib
import io
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

from experiments.speed import shared
from experiments.speed.shared import Work
from experiments.speed.timing import Turn
from plumbing.messages import blame, require

ROOT = Path(__file__).resolve().parents[2]


def unpack(commit: str, folder: Path) -> None:
    """Write the commit's Python files into `folder`."""
    command = ["git", "archive", "--format=zip", "--end-of-options", commit, "*.py"]
    with blame(f"--release {commit} needs git, and a clone that has this commit"):
        done = subprocess.run(command, cwd=ROOT, capture_output=True)
        require(done.returncode == 0, done.stderr.decode(errors="replace").strip())
    zipfile.ZipFile(io.BytesIO(done.stdout)).extractall(folder)
    has_benchmark = (folder / "experiments" / "speed").is_dir()
    require(has_benchmark, f"--release {commit} has no experiments/speed")


def import_from(folder: Path) -> None:
    """From here on, `import common` and the like find the files in `folder`, and not today's."""
    own = {path.stem for path in ROOT.glob("*.py")} | {"experiments", "plumbing"}
    for name in list(sys.modules):
        if name.partition(".")[0] in own:
            del sys.modules[name]
    others = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
    sys.path[:] = [str(folder), *others]


def train_on_every_row(script: Any) -> None:
    train = script.train
    script.train = lambda config: train(shared.holding_nothing_out(config))


def run(code: Path, work: Work, folder: str, turn: Turn) -> None:
    """`code` is where the commit was unpacked. This must have a process to itself."""
    import_from(code)
    their_common = importlib.import_module("common")
    their_shared = importlib.import_module("experiments.speed.shared")
    their_step = importlib.import_module(f"experiments.speed.{work.name}_step")
    for module in their_common, their_shared, their_step:
        is_theirs = Path(module.__file__).is_relative_to(code)
        require(is_theirs, f"{module.__file__} was imported in place of the release's")

    def replay(*_: object) -> None:
        shared.replay_ours(work, turn, their_common)

    patch.object(their_shared, "replay_ours", replay).start()
    if work.name in ("grpo", "dpo", "lora"):  # the other works read their rows themselves
        train_on_every_row(importlib.import_module(work.name))
    their_step.ours(work, folder, turn)
