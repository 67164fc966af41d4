"""Run one side of a comparison: ours, a peer, or ours with tricks taken out."""

import importlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

import common
import lora
from common import Ids, Transformer
from experiments.speed import timing
from experiments.speed.shared import Work


def padded_states(model: Transformer, prompts: Sequence[Ids], tails: Sequence[Ids]) -> Tensor:
    """`common.completion_states` with no packing: each row has its own prompt, and padding."""
    rows = list(zip(prompts, tails, strict=True))
    states = model(common.pad([prompt + tail for prompt, tail in rows], 0).to(model.device))
    kept = [states[i, len(p) - 1 : len(p) + len(tail)] for i, (p, tail) in enumerate(rows)]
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
WITHOUT["plain"] = {name: f for changes in WITHOUT.values() for name, f in changes.items()}


def count_products(turn: timing.Turn) -> None:
    """Add up the linear layers' FLOPs, forward and backward. Recomputing is not counted."""

    def counted(forward: Any) -> Any:
        def count(layer: nn.Linear, x: Tensor) -> Tensor:
            gradients = (x.requires_grad + layer.weight.requires_grad) * torch.is_grad_enabled()
            if not tracker.is_bw:
                turn.flops += (1 + gradients) * 2 * x.numel() * len(layer.weight)
            return forward(layer, x)

        return count

    tracker = ModuleTracker()
    for kind in common.Linear, lora.LoRALinear:
        patch.object(kind, "forward", counted(kind.forward)).start()


def module_of(work: Work) -> Any:
    return importlib.import_module(f"experiments.speed.{work.name}_step")


def known(work: Work) -> dict[str, Any]:
    own = module_of(work).SIDES
    return own | dict.fromkeys(WITHOUT, own["ours"]) if "ours" in own else own


def run(name: str, work: Work, scratch: str, turn: timing.Turn) -> None:
    side, _, size = name.partition("@")
    if size:
        work = replace(work, micro_batch_size=int(size), peer_micro_batch_size=int(size))
    for key, replacement in WITHOUT.get(side, {}).items():
        patch.object(common, key, replacement).start()
    if name == "ours":
        count_products(turn)
    known(work)[side](work, f"{scratch}/{name}", turn)
