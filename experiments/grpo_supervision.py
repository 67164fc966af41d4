"""Outcome, process and iterative GRPO on the toy task: DeepSeekMath's Figs. 5 and 6.

    python -m experiments.grpo_supervision

For each seed, the three modes start from the same pretrained model.
"""

from dataclasses import replace
from pathlib import Path

import tyro

import grpo
from experiments.plot_runs import band, panels, read_log
from plumbing import files

KEYS = {"accuracy": "held-out accuracy", "completions/mean_length": "held-out reply, tokens"}


def main(
    seeds: tuple[int, ...] = (0, 1, 2),
    max_steps: int = 60,
    runs: Path = Path("runs/supervision"),
    output: Path = Path("docs/results/grpo_supervision"),
) -> None:
    every = max(1, max_steps // 6)
    curves: dict[str, dict[str, list[list[float]]]] = {}  # mode, metric, seed, evaluation
    for seed in seeds:
        toy = grpo.Config(seed=seed, max_steps=max_steps, eval_steps=every)
        first = runs / f"outcome-{seed}"
        again = replace(toy, model=str(first / "base"), data=str(first / "toy.jsonl"))
        modes = {
            "outcome": toy,
            "process": replace(again, process=True),
            "iterative": replace(again, iterative=True),
        }
        for mode, config in modes.items():
            folder = runs / f"{mode}-{seed}"
            before = grpo.train(replace(config, output_dir=str(folder)))["before"]
            for key in KEYS:
                later = [record[f"eval_{key}"] for record in read_log(folder)[every - 1 :: every]]
                curves.setdefault(mode, {}).setdefault(key, []).append([before[key], *later])

    steps = list(range(0, max_steps + 1, every))
    figure, all_axes = panels(2)
    for axes, (key, label) in zip(all_axes, KEYS.items(), strict=True):
        for mode, curve in curves.items():
            band(axes, steps, curve[key], mode)
        axes.set(xlabel="step", ylabel=label)
    all_axes[0].legend()
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output.with_suffix(".png"), dpi=120)
    files.write_json(output.with_suffix(".json"), {"seeds": seeds, "steps": steps} | curves)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
