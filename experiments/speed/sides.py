"""Run one side of a comparison: ours, ours with --compile, or a peer."""

import importlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from experiments.speed import counting, timing
from experiments.speed.shared import Work


def module_of(work: Work) -> Any:
    return importlib.import_module(f"experiments.speed.{work.name}_step")


def known(work: Work) -> list[str]:
    own = list(module_of(work).SIDES)
    return [*own, "compiled"] if "ours" in own else own


def kinds_in(work: Work) -> set[str]:
    """The work's sides, without their micro-batch sizes."""
    return {name.partition("@")[0] for name in work.sides}


def run(name: str, work: Work, scratch: Path, turn: timing.Turn) -> None:
    side, _, size = name.partition("@")
    if size:
        work = replace(work, micro_batch_size=int(size), peer_micro_batch_size=int(size))
    if side == "compiled":
        side = "ours"
        work = replace(work, compile=True)
    if side == "ours":
        counting.count(turn)
    turn.trims_memory = work.trim_memory
    module_of(work).SIDES[side](work, str(scratch / work.name / name), turn)
