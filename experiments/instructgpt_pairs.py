"""A prompt's pairs in one batch element, against shuffled pairs (InstructGPT's footnote 5).

    python -m experiments.instructgpt_pairs runs/instructgpt-demo      # the demo of instructgpt.py

Both ways make one pass over the same pairs, 32 rows a step.
"""

import copy
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import torch
import tyro

import instructgpt
from common import Row
from experiments.instructgpt_tax import in_memory, open_run
from experiments.plot_runs import keep, panels
from instructgpt import Example


def one_row_a_pair(rows: list[Example]) -> list[Example]:
    return [
        Example(prompt, [replies[i], replies[j]], [1.0, 0.0])
        for prompt, replies, labels in rows
        for i, j in combinations(range(len(replies)), 2)
        if labels[i] > labels[j]
    ]


def main(
    run: Path,
    /,
    sizes: tuple[int, ...] = (250, 1000, 3000),
    output: Path = Path("docs/results/instructgpt_pairs"),
) -> None:
    config, models, rows, tests = open_run(run)
    results: Row = {"together": [], "shuffled": []}
    for size in sizes:
        rankings = list(rows["rm"][:size])
        for way, examples in ("together", rankings), ("shuffled", one_row_a_pair(rankings)):
            reward = instructgpt.RewardModel(copy.deepcopy(models.policy))
            learner = replace(models, reward=reward)
            settings = replace(config, max_steps=len(examples))
            step = in_memory(config)
            instructgpt.train_reward(learner, {"rm": examples}, tests["rm"], settings, step)
            with torch.no_grad():
                seen = instructgpt.learn_rankings(reward, rankings[:500], config)
            passes = sum(len(example.replies) for example in examples)
            results[way].append(
                step.after | dict(prompts=size, passes=passes, trained_loss=seen["loss"])
            )

    figure, [axes] = panels(1)
    for i, (way, points) in enumerate(results.items()):
        passes_made = [point["passes"] for point in points]
        axes.semilogx(passes_made, [point["loss"] for point in points], f"C{i}o-", label=way)
        axes.semilogx(passes_made, [point["trained_loss"] for point in points], f"C{i}o--")
    axes.set(xlabel="forward passes", ylabel="held-out loss (dashed: trained on)")
    axes.legend()
    keep(figure, results, output)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
