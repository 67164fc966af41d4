"""Gamma and beta against the alignment tax (InstructGPT's Figs. 33 and 34), and DPO beside PPO.

    torchrun instructgpt.py --output-dir runs/instructgpt-demo
    python -m experiments.instructgpt_tax runs/instructgpt-demo

Every policy starts from that run's SFT model, and learns from its reward model or its rankings.
"""

import copy
import tempfile
from dataclasses import replace
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import Any

import tyro
from torch import nn

import dpo
import instructgpt
from common import Row, Run
from experiments.plot_runs import keep, panels
from instructgpt import Config, Models
from plumbing import Job, files, pretrained


@cache
def open_run(run: Path) -> tuple[Config, Models, Row, Row]:
    """The demo's settings, SFT and reward models, rows, and held-out rows."""
    config = Config(**files.read_json(run / "settings.json"))
    sft, tokenizer = pretrained.load(f"{run}/sft/model")
    reward, _ = instructgpt.load_reward_model(f"{run}/rm/model")
    sources = {name: f"{run}/{name}.jsonl" for name in instructgpt.files_of(config)}
    with tempfile.TemporaryDirectory() as folder:
        config = replace(config, output_dir=folder, resume=False)
        with Job("instructgpt", config) as job:
            config = job.run.configure(config, instructgpt.DEFAULTS, sft)
            rows, tests = instructgpt.read_rows(job, sources, tokenizer, config)
    config = replace(config, **{key: getattr(Config, key) for key in config.marked("files")})
    return config, Models(tokenizer, sft, reward, sft, reward, instructgpt.judge), rows, tests


def in_memory(config: Config) -> Run:
    """A run for one of instructgpt.py's three steps. It saves nothing."""
    run = Run()
    run.configure(replace(config, device="cpu"), {}, nn.Module())
    return run


def by_ppo(run: Path, **changes: Any) -> Row:
    config, models, rows, tests = open_run(run)
    fresh = replace(models, policy=copy.deepcopy(models.policy))
    step = in_memory(config)
    instructgpt.train_ppo(fresh, rows, tests, replace(config, **changes), step)
    return step.after


def by_dpo(run: Path, beta: float, steps: int) -> Row:
    config, models, rows, tests = open_run(run)
    pairs: list[dpo.Pair] = []
    for prompt, replies, labels in rows["rm"]:
        for (better, high), (worse, low) in combinations(zip(replies, labels, strict=True), 2):
            if high > low:
                pairs.append(dpo.Pair(prompt, better, worse, len(pairs)))
    policy = copy.deepcopy(models.policy)
    settings = dpo.Config(beta=beta, max_steps=steps, batch_size=64, learning_rate=3e-4)
    dpo.dpo(policy, models.tokenizer, pairs, [], replace(settings, device="cpu"), Run())
    return instructgpt.evaluate_policy(replace(models, policy=policy), tests, config, Run())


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
