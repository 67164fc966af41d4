"""The DPO and TDPO papers' sentiment experiment: reward against KL, for them and for PPO.

    python -m experiments.dpo_sentiment --data train.tsv        # IMDb reviews, in a column "text"

A model continues the first words of reviews, and a sentiment classifier is the true reward. It
labels the pairs that every method learns from, and later scores the trained models on other
prefixes. Each method is tuned for its reward within a budget of KL, on validation prefixes. Run the
command again to resume.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
import transformers
import tyro

import common
import dpo
import instructgpt
import tdpo
from common import Ids, Row, Transformer
from experiments.pieces import interval, remembered, trained
from experiments.plot_runs import keep, panels
from plumbing import files, pretrained
from plumbing.data import sources
from plumbing.runs.resuming import as_json

METHODS: dict[str, tuple] = {  # each one's script, its flags, and the betas to try
    "DPO": (dpo, {}, (0.1, 0.5)),
    "TDPO1": (tdpo, {"variant": 1}, (0.1, 0.5)),
    "TDPO2": (tdpo, {"alpha": 0.5}, (0.1, 0.5)),
    "PPO": (instructgpt, {"stage": "ppo"}, (0.02, 0.1)),
}
KL_BUDGET = 3  # nats per reply
Judge = Callable[[list[str]], list[float]]


@dataclass
class Settings:
    data: str
    model: str = "distilbert/distilgpt2"
    judge: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    prompts: int = 768  # to make pairs from, with four samples each
    test_prompts: int = 500  # a quarter as many again are for validation
    new_tokens: int = 16
    steps: tuple[int, ...] = (12, 24, 40)  # at which the models are measured
    batch_size: int = 16
    learning_rate: float = 3e-5  # three times this is tried too
    seed: int = 0
    output: Path = Path("docs/results/dpo_sentiment")
    dtype: str = "float32"
    runs: Path = Path("runs/dpo_sentiment")


def load_judge(name: str) -> Judge:
    classify = transformers.pipeline("text-classification", name, top_k=None, batch_size=32)
    return lambda texts: [
        next(score["score"] for score in scores if score["label"] == "POSITIVE")
        for scores in classify(texts)
    ]


def sample(model: Transformer, prompts: list[Ids], count: int, settings: Settings) -> list[Ids]:
    def some(chunk: range) -> list[Ids]:
        asked, seeds = [prompts[i] for i in chunk], [(settings.seed, i) for i in chunk]
        return common.generate(model, asked, seeds, [], settings.new_tokens, samples=count)

    return common.share_out(some, range(len(prompts)), 128 // count)


def split_prefixes(settings: Settings) -> list[list[Ids]]:
    """The first 2 to 8 tokens of reviews: to train on, to validate on and to test on."""
    _, tokenizer = pretrained.load(settings.model, lazy=True)
    rng = Random(settings.seed)
    reviews = sources.read_rows(settings.data, ["text"])
    starts = {tuple(tokenizer.encode(row["text"])[: rng.randint(2, 8)]) for row in reviews}
    sizes = [settings.prompts, settings.test_prompts // 4, settings.test_prompts]
    drawn = rng.sample(sorted(starts), sum(sizes))
    return [[list(drawn.pop()) for _ in range(size)] for size in sizes]


def write_pairs(prompts: list[Ids], judge: Judge, settings: Settings) -> None:
    """The most positive of each prompt's four samples is chosen, and the least is rejected."""
    model, tokenizer = pretrained.load(settings.model)
    replies = [tokenizer.decode(ids) for ids in sample(model, prompts, 4, settings)]
    rows = []
    for i, prompt in enumerate(map(tokenizer.decode, prompts)):
        group = replies[4 * i : 4 * i + 4]
        ranked = sorted(zip(judge([prompt + reply for reply in group]), group, strict=True))
        rows.append({"prompt": prompt, "chosen": ranked[-1][1], "rejected": ranked[0][1]})
    settings.runs.mkdir(parents=True, exist_ok=True)
    files.write_rows(rows, settings.runs / "pairs.jsonl")


@torch.no_grad()
def measure(name: str, prompts: list[Ids], judge: Judge, settings: Settings) -> Row:
    """On one sample per prompt. The KL is the DPO paper's: each position's exact KL, summed."""
    policy, tokenizer = pretrained.load(name)
    reference, _ = pretrained.load(settings.model)
    replies = sample(policy, prompts, 1, settings)
    kls = []
    for chunk, _ in common.micro_batches(range(len(prompts)), 16):
        inputs = [prompts[i] for i in chunk], [replies[i][:-1] for i in chunk]
        own, ref = (m.logits(common.completion_states(m, *inputs)) for m in (policy, reference))
        kls += tdpo.sequential_kl(ref, own, torch.ones(own.shape[:2])).tolist()  # KL(pi || pi_ref)
    texts = [tokenizer.decode(p + r) for p, r in zip(prompts, replies, strict=True)]
    reward = interval(judge(texts))
    bigrams = [tuple(ids[t : t + 2]) for ids in replies for t in range(len(ids) - 1)]
    return {
        "reward": reward["mean"],
        "reward_error": reward["error"],
        "kl": interval(kls)["mean"],
        "distinct_bigrams": len(set(bigrams)) / len(bigrams),
    }


def make_config(method: str, settings: Settings) -> Any:
    script, flags, _ = METHODS[method]
    config = script.Config(settings.model, data=str(settings.runs / "pairs.jsonl"), **flags)
    config.batch_size = config.micro_batch_size = settings.batch_size
    config.dtype, config.seed, config.eval_size = settings.dtype, settings.seed, 0
    config.warmup_steps = 3
    if method == "PPO":  # its reward model makes one pass over the same pairs
        folder = settings.runs / "reward_model"
        trained(script, replace(config, stage="rm", max_steps=10**6, eval_size=100), folder)
        config.reward_model = str(folder / "model")
        config.max_completion_length = settings.new_tokens
        config.missing_eos_penalty, config.num_mini_batches = 0, 1
    return config


def train_in_parts(method: str, config: Any, folder: Path, settings: Settings) -> None:
    """Leave a copy of the model in `folder` at each of the steps to be measured."""

    def train_to(step: int) -> None:
        has_begun = (folder / "run/settings.json").exists()
        run = replace(config, max_steps=step, output_dir=str(folder / "run"), resume=has_begun)
        METHODS[method][0].train(run)
        shutil.copytree(folder / "run/model", folder / str(step), dirs_exist_ok=True)

    for step in settings.steps:
        remembered(folder / f"{step}.json", as_json(config), partial(train_to, step))
    shutil.rmtree(folder / "run", ignore_errors=True)


def curve(folder: Path, prompts: list[Ids], judge: Judge, settings: Settings) -> list[Row]:
    """The figures of the starting model, and of each model in `folder`."""
    points = []
    for step in 0, *settings.steps:
        name = str(folder / str(step)) if step else settings.model
        file = (folder if step else settings.runs) / f"{step}-on-{len(prompts)}.json"
        figures = remembered(file, {}, partial(measure, name, prompts, judge, settings))
        points.append({"step": step} | figures)
    return points


def within_budget(points: list[Row], key: str = "reward") -> float:
    """A figure where the curve reaches KL_BUDGET, or at its largest KL if it never does."""
    points = sorted(points, key=lambda point: point["kl"])
    return float(np.interp(KL_BUDGET, [p["kl"] for p in points], [p[key] for p in points]))


def tune(method: str, prompts: list[Ids], judge: Judge, settings: Settings) -> dict[str, float]:
    """Each run's reward, by folder: two learning rates, and then another beta at the better one."""
    config = make_config(method, settings)
    first_beta, second_beta = METHODS[method][2]
    rewards = {}

    def attempt(rate: float, beta: float) -> float:
        folder = settings.runs / f"{method}-{rate:g}-{beta}"
        train_in_parts(method, replace(config, learning_rate=rate, beta=beta), folder, settings)
        rewards[folder.name] = within_budget(curve(folder, prompts, judge, settings))
        return rewards[folder.name]

    rates = settings.learning_rate, 3 * settings.learning_rate
    better_rate = max(rates, key=partial(attempt, beta=first_beta))
    attempt(better_rate, second_beta)
    return rewards


def main(settings: Settings) -> None:
    judge = load_judge(settings.judge)
    prompts, validation, tests = split_prefixes(settings)
    inputs = {key: str(value) for key, value in vars(settings).items() if key != "output"}
    remembered(settings.runs / "pairs.json", inputs, partial(write_pairs, prompts, judge, settings))

    curves = {}
    summary: Row = {}
    for method in METHODS:
        rewards = tune(method, validation, judge, settings)
        best = max(rewards, key=rewards.__getitem__)
        curves[method] = curve(settings.runs / best, tests, judge, settings)
        keys = "reward", "reward_error", "kl", "distinct_bigrams"
        summary[method] = {key: within_budget(curves[method], key) for key in keys}
        summary[method]["validation"] = rewards
    plot(curves, settings.output)
    files.write_json(Path(f"{settings.output}_tuned.json"), summary)


def plot(curves: dict[str, list[Row]], output: Path) -> None:
    figure, (reward, diversity) = panels(2)
    for method, points in curves.items():
        column = {key: [point[key] for point in points] for key in points[0]}
        reward.errorbar(column["kl"], column["reward"], column["reward_error"], label=method)
        diversity.plot(column["kl"], column["distinct_bigrams"], ".-")
    reward.set(xlabel="KL(policy || reference)", ylabel="probability of positive")
    diversity.set(xlabel="KL(policy || reference)", ylabel="share of distinct bigrams")
    reward.legend()
    keep(figure, curves, output)


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
