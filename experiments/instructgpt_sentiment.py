"""Steps 2 and 3 on a real model: teach distilgpt2 to continue film reviews kindly.

    python -m experiments.instructgpt_sentiment --data train.tsv     # IMDb, in a column "text"

A sentiment classifier ranks four samples a prefix. PPO sees only the reward model that learns those
rankings. The classifier then judges the continuations of prefixes that neither stage has seen.
"""

import json
import time
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from statistics import fmean

import tyro

import instructgpt
from common import Row
from experiments import dpo_sentiment
from plumbing import files, pretrained
from plumbing.data import sources


@dataclass
class Settings(dpo_sentiment.Settings):
    prompts: int = 1200  # to rank samples of, and to train PPO on
    test_prompts: int = 200
    steps: tuple[int, ...] = (30, 60)  # of PPO, at which the policy is measured
    batch_size: int = 16
    dtype: str = "float32"
    runs: Path = Path("runs/sentiment")
    output: Path = Path("docs/results/instructgpt_sentiment.json")


def main(settings: Settings) -> None:
    started, judge = time.perf_counter(), dpo_sentiment.load_judge(settings.judge)
    model, tokenizer = pretrained.load(settings.model)
    rng, reviews = Random(settings.seed), sources.read_rows(settings.data, ["text"])
    starts = sorted({tuple(tokenizer.encode(r["text"])[: rng.randint(2, 8)]) for r in reviews})
    prompts = [list(p) for p in rng.sample(starts, settings.prompts + settings.test_prompts)]
    prompts, tests = prompts[: settings.prompts], prompts[settings.prompts :]

    def measure(name: str) -> Row:
        replies = dpo_sentiment.sample(pretrained.load(name)[0], tests, 1, settings)
        texts = [tokenizer.decode(p + r) for p, r in zip(tests, replies, strict=True)]
        return {"positive": fmean(p > 0.5 for p in judge(texts)), "samples": texts[:5]}

    replies = [tokenizer.decode(ids) for ids in dpo_sentiment.sample(model, prompts, 4, settings)]
    settings.runs.mkdir(parents=True)
    with open(data := settings.runs / "rankings.jsonl", "w", encoding="utf-8") as file:
        for i, prompt in enumerate(map(tokenizer.decode, prompts)):
            group = replies[4 * i : 4 * i + 4]
            scores = [round(p, 1) for p in judge([prompt + reply for reply in group])]  # with ties
            print(json.dumps({"prompt": prompt, "responses": group, "scores": scores}), file=file)

    flags: Row = dict(model=settings.model, data=str(data), dtype=settings.dtype, eval_size=100)
    config = instructgpt.Config(**flags, seed=settings.seed, micro_batch_size=16, save_steps=0)
    rm = instructgpt.train(
        replace(config, stage="rm", max_steps=1000, output_dir=f"{settings.runs}/rm")
    )
    results: Row = {"reward_model": rm["after"], "0": measure(settings.model)}
    config = replace(config, stage="ppo", reward_model=f"{settings.runs}/rm/model", warmup_steps=3)
    config.batch_size, config.learning_rate = settings.batch_size, settings.learning_rate
    config.max_completion_length, config.missing_eos_penalty = settings.new_tokens, 0
    config.output_dir, config.num_mini_batches = f"{settings.runs}/ppo", 1
    for step in settings.steps:
        run = instructgpt.train(replace(config, max_steps=step, resume=step != settings.steps[0]))
        results[str(step)] = run["after"] | measure(f"{config.output_dir}/model")
    print(results)
    files.write_json(settings.output, results | {"seconds": time.perf_counter() - started})


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
