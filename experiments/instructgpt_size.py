"""A small aligned model against a far larger one that was only pretrained (InstructGPT's Fig. 1).

    python -m experiments.instructgpt_size runs/instructgpt-demo       # the demo of instructgpt.py

A model that was only pretrained may not stop, so each is judged on its first line alone.
"""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
import tyro

import common
import instructgpt
from experiments.instructgpt_tax import in_memory, open_run
from plumbing import files, pretrained


def main(
    run: Path, /, steps: int = 1000, output: Path = Path("docs/results/instructgpt_size.json")
) -> None:
    config, models, rows, tests = open_run(run)
    torch.manual_seed(config.seed)
    large = common.Transformer(common.ModelConfig(models.tokenizer.vocab_size, 192, 512, 3, 6))
    learner = replace(models, policy=large)
    settings = replace(config, max_steps=steps)
    instructgpt.train_sft(learner, rows["pretrain"], [], settings, in_memory(config))

    marks, results, decode = {}, {}, models.tokenizer.decode
    for name, policy in ("aligned", pretrained.load(f"{run}/model")[0]), ("large", large):
        episodes = instructgpt.rollout(replace(models, policy=policy), tests["ppo"], 0, config)
        replies = [(decode(e.prompt), decode(e.reply).partition("\n")[0]) for e in episodes]
        marks[name] = [instructgpt.judge(*pair) for pair in replies]
        with torch.no_grad():
            results[name] = instructgpt.imitate(policy, tests["pretrain"], config)
        results[name]["params"] = sum(p.numel() for p in policy.parameters())
        results[name]["judge"] = fmean(marks[name])
    wins = [(a > b) + (a == b) / 2 for a, b in zip(*marks.values(), strict=True)]
    results["aligned"]["win_rate"] = fmean(wins)
    print(results)
    files.write_json(output, results)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
