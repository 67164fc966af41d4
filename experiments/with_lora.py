"""Run DPO, TDPO, GRPO or R1 through LoRA: name the script, and then give its flags and LoRA's.

    torchrun -m experiments.with_lora dpo --lora-r 16 --model MODEL --data pairs.jsonl

Only the adapter is trained, and the reference shares the frozen weights with the policy. The run
leaves adapter/, and model/ with the adapter merged in.
"""

import importlib
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import lora
from common import Row
from plumbing import files, flags, pretrained
from plumbing.command_line import launch
from plumbing.messages import blame, require
from plumbing.models import devices

SCRIPTS = ["dpo", "tdpo", "grpo", "r1"]


@dataclass
class LoRAFlags:
    lora_r: int = 16  # the rank
    lora_alpha: float = 32  # the update is scaled by alpha / r
    target_modules: tuple[str, ...] = ("q_proj", "v_proj")  # or all-linear


def train(script: Any, config: Any) -> Row:
    flags.check(config, may_be_zero=set(vars(config)) - {"lora_r", "lora_alpha"})
    require(config.model, "LoRA needs a --model to adapt")
    if config.learning_rate is None:  # an adapter needs about ten times full fine-tuning's
        _, on_cpu, on_gpu = script.DEFAULTS["learning_rate"]
        has_gpu = devices.pick_device(config.device).type == "cuda"
        config = replace(config, learning_rate=10 * (on_gpu if has_gpu else on_cpu))

    model, _ = pretrained.load(config.model, lazy=True)  # the script reads it onto its devices
    torch.manual_seed(config.seed)  # for A
    with blame("--target-modules"):
        lora.add_lora(model, config.lora_r, config.lora_alpha, target_modules=config.target_modules)
    return script.train(config, model)


def script_name() -> str:
    """The first word. A run that resumes need not repeat it, since its folder knows."""
    words = sys.argv[1:]
    if words and words[0] in SCRIPTS:
        return sys.argv.pop(1)
    if "--resume" in words and "--output-dir" in words[:-1]:
        folder = Path(words[words.index("--output-dir") + 1])
        name = files.read_json(folder / "run.json", optional=True).get("script")
        if name in SCRIPTS:
            return name
    sys.exit(f"{__doc__}\nThe first word must be one of {', '.join(SCRIPTS)}.")


def main() -> None:
    script = importlib.import_module(script_name())
    Config: Any = dataclass(type("Config", (LoRAFlags, script.Config), {"__doc__": __doc__}))
    launch(lambda config: train(script, config), Config)


if __name__ == "__main__":
    main()
