"""The DPO and TDPO papers' sentiment experiment, at a size for two cores.

    python -m experiments.dpo_sentiment --data train.tsv        # IMDb reviews, in a column "text"

A model continues the first words of reviews, and a sentiment classifier is the true reward: it
orders each prefix's samples into pairs, and later scores the trained models on other prefixes.
"""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from random import Random
from statistics import fmean, stdev

import torch
import transformers
import tyro

import common
import tdpo
from common import Ids, Row, Transformer
from experiments.plot_runs import panels
from plumbing import files, pretrained
from plumbing.tokenizer import Tokenizer

METHODS: dict[str, Row] = {"DPO": {"alpha": 0.0}, "TDPO1": {"variant": 1}, "TDPO2": {"alpha": 0.5}}
Judge = Callable[[list[str]], list[float]]


@dataclass
class Settings:
    data: str
    model: str = "distilbert/distilgpt2"
    judge: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    prompts: int = 96  # to make pairs from, with four samples each
    test_prompts: int = 96
    new_tokens: int = 16
    steps: tuple[int, ...] = (8, 16, 24)  # at which the models are measured
    batch_size: int = 12
    learning_rate: float = 3e-5
    seed: int = 0
    output: Path = Path("docs/results/dpo_sentiment")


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


def make_pairs(
    model: Transformer, tokenizer: Tokenizer, judge: Judge, prompts: list[Ids], settings: Settings
) -> list[Row]:
    replies = [tokenizer.decode(ids) for ids in sample(model, prompts, 4, settings)]
    rows = []
    for i, prompt in enumerate(map(tokenizer.decode, prompts)):
        group = replies[4 * i : 4 * i + 4]
        ranked = sorted(zip(judge([prompt + reply for reply in group]), group, strict=True))
        for (_, worse), (_, better) in combinations(ranked, 2):
            rows.append({"prompt": prompt, "chosen": better, "rejected": worse})
    return rows


@torch.no_grad()
def measure(
    name: str, reference: Transformer, judge: Judge, prompts: list[Ids], settings: Settings
) -> Row:
    """On one sample a prompt. The KL is the DPO paper's: each position's exact KL, summed."""
    policy, tokenizer = pretrained.load(name)
    replies, kls = sample(policy, prompts, 1, settings), []
    for chunk in common.my_chunks(range(len(prompts)), 16):
        inputs = [prompts[i] for i in chunk], [replies[i][:-1] for i in chunk]
        own, ref = (m.logits(common.completion_states(m, *inputs)) for m in (policy, reference))
        kls += tdpo.sequential_kl(ref, own, torch.ones(own.shape[:2])).tolist()  # KL(pi || pi_ref)
    rewards = judge([tokenizer.decode(p + r) for p, r in zip(prompts, replies, strict=True)])
    bigrams = [tuple(ids[t : t + 2]) for ids in replies for t in range(len(ids) - 1)]
    return {
        "reward": fmean(rewards),
        "reward_stderr": stdev(rewards) / len(rewards) ** 0.5,
        "kl": fmean(kls),
        "distinct_bigrams": len(set(bigrams)) / len(bigrams),
    }


def main(settings: Settings) -> None:
    (reference, tokenizer), judge = pretrained.load(settings.model), load_judge(settings.judge)
    rng, reviews = Random(settings.seed), files.read_rows(settings.data, ["text"])
    starts = {tuple(tokenizer.encode(r["text"])[: rng.randint(2, 8)]) for r in reviews}
    prompts = [
        list(p) for p in rng.sample(sorted(starts), settings.prompts + settings.test_prompts)
    ]
    prompts, tests = prompts[: settings.prompts], prompts[settings.prompts :]
    rows = make_pairs(reference, tokenizer, judge, prompts, settings)
    start = {"step": 0, "sequential_kl/chosen": 0, "sequential_kl/rejected": 0}
    start |= measure(settings.model, reference, judge, tests, settings)
    results = {method: [start] for method in METHODS}
    for method, flags in METHODS.items():
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder, "pairs.jsonl")
            data.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
            config = tdpo.Config(settings.model, str(data), output_dir=folder, **flags)
            config.batch_size = config.micro_batch_size = settings.batch_size
            config.learning_rate, config.seed = settings.learning_rate, settings.seed
            config.eval_size, config.sample_length = 24, 1
            for step in settings.steps:
                config.max_steps, config.resume = step, step != settings.steps[0]
                after = tdpo.train(config)["after"]
                figures = {key: after[key] for key in start if key in after}
                figures |= measure(f"{folder}/model", reference, judge, tests, settings)
                results[method].append({"step": step} | figures)
    plot(results, settings.output)
    files.write_json(settings.output.with_suffix(".json"), results)


def plot(results: dict[str, list[Row]], output: Path) -> None:
    figure, (reward, sequential, diversity) = panels(3)
    for i, (method, points) in enumerate(results.items()):
        column = {key: [point[key] for point in points] for key in points[0]}
        reward.errorbar(column["kl"], column["reward"], column["reward_stderr"], label=method)
        for side, style in ("chosen", "-"), ("rejected", "--"):
            sequential.plot(column["step"], column[f"sequential_kl/{side}"], f"C{i}{style}")
        diversity.plot(column["step"], column["distinct_bigrams"])
    reward.set(xlabel="KL(policy || reference)", ylabel="probability of positive")
    sequential.set(xlabel="step", ylabel="sequential KL (dashed: rejected)")
    diversity.set(xlabel="step", ylabel="share of distinct bigrams")
    reward.legend()
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output.with_suffix(".png"), dpi=120)


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
