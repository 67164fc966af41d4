"""Outcome, process and iterative GRPO on the maze task: DeepSeekMath's Figs. 5 and 6.

    python -m experiments.grpo_supervision

For each seed, the three modes start from the same pretrained model. Each mode's learning rate is
chosen on the validation questions, with seed 0. Run the command again to resume.
"""

from dataclasses import replace
from pathlib import Path

import tyro

import grpo
from common import Row
from experiments import maze
from experiments.pieces import gain, interval, trained
from experiments.plot_runs import band, keep, panels, read_log

MODES: dict[str, Row] = {
    "outcome": {},
    "process": {"process": True},
    "iterative": {"iterative": True},
}
KEYS = {"accuracy": "test accuracy", "completions/mean_length": "tokens per test reply"}


def tune(config: grpo.Config, rates: tuple[float, ...], folder: Path) -> dict[float, float]:
    """The final accuracy at each learning rate."""
    accuracies = {}
    for rate in rates:
        summary = trained(grpo, replace(config, learning_rate=rate), folder / str(rate))
        accuracies[rate] = summary["after"]["accuracy"]
    return accuracies


def main(
    seeds: tuple[int, ...] = (0, 1, 2),
    max_steps: int = 60,
    runs: Path = Path("runs/supervision"),
    output: Path = Path("docs/results/grpo_supervision"),
    rates: tuple[float, ...] = (3e-5, 1e-4, 3e-4),
    task_folder: Path = Path("runs/maze"),
) -> None:
    task = maze.Task(task_folder)
    every = max(1, max_steps // 3)  # by default, at the end of each round of --iterative
    results: Row = {"seeds": seeds, "steps": list(range(0, max_steps + 1, every))}

    for mode, flags in MODES.items():
        config = grpo.Config(
            task.model("base", 0),
            task.file("train"),
            eval_data=task.file("validation"),
            max_steps=max_steps,
            max_completion_length=maze.MAX_REPLY,
            **flags,
        )
        validation = tune(config, rates, runs / "tuning" / mode)
        best = max(rates, key=validation.__getitem__)
        config = replace(config, learning_rate=best, eval_data=task.file("test"), eval_steps=every)

        curves: Row = {key: [] for key in KEYS}  # each is by seed, and then by evaluation
        for seed in seeds:
            folder = runs / f"{mode}-{seed}"
            seeded = replace(config, model=task.model("base", seed), seed=seed)
            before = trained(grpo, seeded, folder)["before"]
            evaluated = read_log(folder)[every - 1 :: every]
            for key in KEYS:
                curves[key].append([before[key], *(record[f"eval_{key}"] for record in evaluated)])
        results[mode] = curves | {"validation": validation, "learning_rate": best}

    compare(results)
    plot(results, output)


def compare(results: Row) -> None:
    """Add each mode's final accuracy, and its lead over outcome supervision, across the seeds."""
    outcome = [curve[-1] for curve in results["outcome"]["accuracy"]]
    for mode in MODES:
        final = [curve[-1] for curve in results[mode]["accuracy"]]
        results[mode]["final"] = interval(final)
        results[mode]["over_outcome"] = gain(outcome, final)


def plot(results: Row, output: Path) -> None:
    figure, all_axes = panels(2)
    for axes, (key, label) in zip(all_axes, KEYS.items(), strict=True):
        for mode in MODES:
            band(axes, results["steps"], results[mode][key], mode)
        axes.set(xlabel="step", ylabel=label)
    all_axes[0].legend()
    keep(figure, results, output)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
