"""Run one side of a comparison: ours, a release, a peer, or ours with tricks taken out."""

import importlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

import common
from common import Ids, Transformer
from experiments.speed import counting, release, timing
from experiments.speed.shared import Work

RELEASE_CODE = "release-code"  # where in the scratch folder the commit is unpacked


def padded_states(model: Transformer, prompts: Sequence[Ids], tails: Sequence[Ids]) -> Tensor:
    """`common.completion_states` with no packing: each row has its own prompt, and padding."""
    rows = [prompt + tail for prompt, tail in zip(prompts, tails, strict=True)]
    states = model(common.pad(rows, 0).to(model.device))
    kept = []
    for i, prompt in enumerate(prompts):
        kept.append(states[i, len(prompt) - 1 : len(rows[i])])
    return nn.utils.rnn.pad_sequence(kept, batch_first=True)


def generate_apart(
    model: Transformer,
    prompts: Sequence[Ids],
    _: Any,
    stop_ids: Ids,
    limit: int,
    temperature: float = 1.0,
    samples: int = 1,
    generate: Any = common.generate,
) -> list[Ids]:
    """`common.generate`, reading a prompt again for each of its samples."""
    prompts = [prompt for prompt in prompts for _ in range(samples)]
    return generate(model, prompts, range(len(prompts)), stop_ids, limit, temperature)


WITHOUT: dict[str, dict[str, Any]] = {
    "no-swap": {"Linear": nn.Linear},
    "no-packing": {"completion_states": padded_states},
    "no-sharing": {"generate": generate_apart},
}
WITHOUT["plain"] = WITHOUT["no-swap"] | WITHOUT["no-packing"] | WITHOUT["no-sharing"]


def module_of(work: Work) -> Any:
    return importlib.import_module(f"experiments.speed.{work.name}_step")


def known(work: Work) -> list[str]:
    own = list(module_of(work).SIDES)
    if "ours" not in own:
        return own
    return [*own, "release", *WITHOUT]


def kinds_in(work: Work) -> set[str]:
    """The work's sides, without their micro-batch sizes."""
    return {name.partition("@")[0] for name in work.sides}


def run(name: str, work: Work, scratch: Path, turn: timing.Turn) -> None:
    side, _, size = name.partition("@")
    if size:
        work = replace(work, micro_batch_size=int(size), peer_micro_batch_size=int(size))
    folder = str(scratch / work.name / name)
    turn.trims_memory = work.trim_memory

    if side == "release":
        release.run(scratch / RELEASE_CODE, work, folder, turn)
    elif side in WITHOUT:
        patch.multiple(common, **WITHOUT[side]).start()
        module_of(work).ours(work, folder, turn)
    else:
        if side == "ours":
            counting.count(turn)
        module_of(work).SIDES[side](work, folder, turn)
