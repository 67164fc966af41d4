"""Make every script's demo, and draw the README's figure of their eight results.

    python -m experiments.overview --seeds 0 1 2

A run that is already there is used as it is. A bar is the mean over seeds, and a dot is one seed.
"""

import subprocess
import sys
from pathlib import Path
from statistics import fmean

import tyro
from matplotlib.figure import Figure

from common import Row
from experiments.plot_runs import keep
from plumbing import files

TITLES = {  # and what the bars measure
    "grpo": ("GRPO", "accuracy"),
    "dpo": ("DPO", "true reward"),
    "tdpo": ("TDPO", "sequential KL"),
    "instructgpt": ("InstructGPT", "the judge's score"),
    "r1": ("DeepSeek-R1", "pass@1"),
    "lora": ("LoRA", "loss"),
    "zero": ("ZeRO, by stage", "MB on one of four ranks"),
    "scaling": ("Scaling laws", "loss"),
}


def no_argument_run(script: str, seed: int, runs: Path) -> Row:
    folder = runs / f"{script}-{seed}"
    if not (folder / "summary.json").exists():
        flags = ["--seed", str(seed), "--output-dir", str(folder)]
        subprocess.run([sys.executable, "-m", script, *flags], check=True)
    return files.read_json(folder / "summary.json")


def results_of(runs: dict[str, Row]) -> dict[str, dict[str, float]]:
    """Each script's bars, from one seed's summaries. The losses and scores are all held out."""
    grpo, dpo, _, instructgpt, r1, lora, zero, scaling = (runs[script] for script in TITLES)
    rewards = {when: dpo[when]["exact/reward"] for when in ("before", "after")}
    steps = {"base": "base", "SFT": "sft", "PPO": "ppo", "PPO-ptx": "ppo-ptx"}
    stages = {"base": "base", "R1-Zero": "zero", "R1": "final-rl", "student": "distill"}
    losses = {"base": lora["before"], "full": lora["runs"]["sort-full"]["after"]}
    larger = scaling["check"]
    return {
        "grpo": {when: grpo[when]["accuracy"] for when in ("before", "after")},
        "dpo": rewards | {"best possible\nat that KL": dpo["after"]["exact/best_reward_at_kl"]},
        "tdpo": {s.upper(): runs[s]["after"]["sequential_kl/chosen"] for s in ("dpo", "tdpo")},
        "instructgpt": {bar: instructgpt["stages"][key]["judge"] for bar, key in steps.items()},
        "r1": {bar: r1["stages"][key]["accuracy"] for bar, key in stages.items()},
        "lora": {bar: run["loss"] for bar, run in (losses | {"LoRA": lora["after"]}).items()},
        "zero": {stage: last["bytes/total"] / 1e6 for stage, last in zero["stages"].items()},
        "scaling": {"predicted": larger["predicted"]["loss"], "measured": larger["loss"]},
    }


def main(
    seeds: tuple[int, ...] = (0,),
    runs: Path = Path("runs/overview"),
    output: Path = Path("docs/results/overview"),
) -> None:
    results = {
        seed: results_of({script: no_argument_run(script, seed, runs) for script in TITLES})
        for seed in seeds
    }
    figure = Figure(figsize=(12, 4.6), layout="constrained")
    for i, (script, (title, measure)) in enumerate(TITLES.items(), 1):
        axes = figure.add_subplot(2, 4, i, title=title, ylabel=measure, ymargin=0.2)
        for bar in results[seeds[0]][script]:
            values = [results[seed][script][bar] for seed in seeds]
            axes.bar(bar, fmean(values), color="0.7" if bar in ("before", "base") else "C0")
            axes.plot([bar] * len(values), values, "k.", markersize=4)
            above: Row = dict(xytext=(0, 4), textcoords="offset points", ha="center")
            axes.annotate(f"{fmean(values):.2f}", (bar, max(0, *values)), **above)
        axes.spines[["top", "right"]].set_visible(False)
    keep(figure, results, output)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
