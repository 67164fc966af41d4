"""Gamma and beta against the alignment tax (InstructGPT's Figs. 33 and 34), and DPO beside PPO.

    torchrun instructgpt.py --output-dir runs/instructgpt-demo
    python -m experiments.instructgpt_tax runs/instructgpt-demo

Every policy starts from that run's SFT model, and learns from its reward model or its rankings.
"""

import copy
import json
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import Any

import tyro

import dpo
import instructgpt
from common import Row
from experiments.plot_runs import keep, panels
from instructgpt import Config, Models
from plumbing import files, pretrained
from plumbing.data import split
from plumbing.runs.run import Run


@cache
def open_run(run: Path) -> tuple[Config, Models, Row, Row]:
    """The demo's settings, SFT and reward models, rows, and held-out rows."""
    config = Config(**files.read_json(run / "settings.json"))
    sft, tokenizer = pretrained.load(f"{run}/sft/model")
    reward, _ = instructgpt.load_reward_model(f"{run}/rm/model")
    sources: Row = {name: f"{run}/{name}.jsonl" for name in [*instructgpt.STAGES, "pretrain"]}
    rows, tests = split.read_stages(sources, config, tokenizer, instructgpt.Example)
    return config, Models(tokenizer, sft, reward, sft, reward), rows, tests


def run_step(step: Callable, models: Models, rows: Row, tests: Row, config: Config) -> Row:
    """One of instructgpt.py's three steps, in a folder that is not kept. Returns its figures."""
    with tempfile.TemporaryDirectory() as folder:
        config = replace(config, output_dir=folder, resume=False)
        with Run(config, "instructgpt") as run:
            step(run, "step", models, rows, tests, config)
            return run.summaries["step"]["after"]


def by_ppo(run: Path, **changes: Any) -> Row:
    config, models, rows, tests = open_run(run)
    fresh = replace(models, policy=copy.deepcopy(models.policy))
    return run_step(instructgpt.train_ppo, fresh, rows, tests, replace(config, **changes))


def by_dpo(run: Path, beta: float, steps: int) -> Row:
    config, models, rows, tests = open_run(run)
    decode, pairs = models.tokenizer.decode, []
    for prompt, replies, labels in rows["rm"]:
        for (better, high), (worse, low) in combinations(zip(replies, labels, strict=True), 2):
            row = {"prompt": decode(prompt), "chosen": decode(better), "rejected": decode(worse)}
            pairs += [json.dumps(row)] if high > low else []
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "pairs.jsonl")
        file.write_text("\n".join(pairs), "utf-8")
        settings = dpo.Config(f"{run}/sft/model", str(file), beta=beta, output_dir=folder)
        dpo.train(
            replace(settings, max_steps=steps, batch_size=64, learning_rate=3e-4, eval_size=0)
        )
        policy, _ = pretrained.load(f"{folder}/model")
    return instructgpt.evaluate("ppo", replace(models, policy=policy), tests, config)


def main(
    run: Path,
    /,
    gammas: tuple[float, ...] = (0, 0.03, 0.3, 3),
    betas: tuple[float, ...] = (0.1, 0.5, 2),
    steps: int = 150,
    output: Path = Path("docs/results/instructgpt_tax"),
) -> None:
    results = {
        "PPO-ptx, by gamma": {g: by_ppo(run, ptx_coef=g, max_steps=steps) for g in gammas},
        "PPO, by beta": {b: by_ppo(run, ptx_coef=0, beta=b, max_steps=steps) for b in betas},
        "DPO, by beta": {b: by_dpo(run, b, 4 * steps) for b in betas},  # as many updates as PPO
    }
    views = [("pretrain_loss", "judge"), ("kl", "judge"), ("kl", "reward")]
    figure, all_axes = panels(len(views))
    for axes, (x, y) in zip(all_axes, views, strict=True):
        for method, points in results.items():
            axes.plot(*([p[key] for p in points.values()] for key in (x, y)), "o-", label=method)
            for setting, point in points.items():
                axes.annotate(f" {setting:g}", (point[x], point[y]), fontsize=8)
        axes.set(xlabel=x, ylabel=y)
    all_axes[1].legend()
    keep(figure, results, output)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
