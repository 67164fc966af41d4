"""Which rank (Table 18) and which matrices (Table 5), on the E2E restaurant descriptions.

    python -m experiments.lora_e2e --data trainset.csv --eval-data devset.csv

The adapters stay in --runs, for experiments.lora_subspaces. Run the command again to resume.
"""

from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from random import Random
from typing import Literal

import sacrebleu
import tyro

import common
import lora
from common import Row
from experiments.pieces import measured
from experiments.plot_runs import panels
from plumbing import files, pretrained
from plumbing.data import sources

RANKS = [(1, "qv"), (4, "qv"), (8, "qv"), (64, "qv")]
EQUAL_BUDGET = [(8, "q"), (8, "k"), (8, "v"), (8, "o"), (4, "qk"), (4, "qv"), (2, "qkvo")]


@dataclass
class Settings:
    data: str
    eval_data: str
    model: str = "distilbert/distilgpt2"
    steps: int = 40
    eval_size: int = 64  # rows for the loss, and prompts for BLEU
    dtype: Literal["float32", "bfloat16"] = "float32"
    seed: int = 0
    runs: Path = Path("runs/e2e")
    output: Path = Path("docs/results/lora_e2e")


def read_references(file: str) -> dict[str, list[str]]:
    """Each prompt's descriptions."""
    references: dict[str, list[str]] = {}
    for row in sources.read_rows(file, ["mr", "ref"]):
        references.setdefault(row["mr"], []).append(row["ref"])
    return references


def bleu(name: str, settings: Settings) -> float:
    """Of greedy replies, each against all the references of its prompt."""
    references = read_references(settings.eval_data)
    prompts = Random(0).sample(list(references), min(settings.eval_size, len(references)))
    model, tokenizer = pretrained.load(name)
    asked = [tokenizer.encode_prompt(prompt) for prompt in prompts]
    replies = common.generate(model, asked, range(len(asked)), tokenizer.stop_ids, 48, 0)
    streams = list(zip_longest(*(references[prompt] for prompt in prompts)))
    return sacrebleu.corpus_bleu([tokenizer.decode(ids) for ids in replies], streams).score


def run(r: int, matrices: str, seed: int, settings: Settings) -> Row:
    folder = settings.runs / f"{matrices}-{r}-seed{seed}"
    config = lora.Config(settings.model, settings.data, eval_data=settings.eval_data, lora_r=r)
    config.prompt_column, config.completion_column = "mr", "ref"
    config.target_modules = tuple(f"{letter}_proj" for letter in matrices)
    config.max_steps, config.eval_size = settings.steps, settings.eval_size
    config.dtype, config.seed = settings.dtype, seed
    has_bleu = (r, matrices) in [(0, "all"), (4, "qv")]
    summary = measured(lora, config, folder, partial(bleu, settings=settings) if has_bleu else None)
    result = {"r": r, "matrices": matrices, "seed": seed, "before": summary["before"]["loss"]}
    result |= {"loss": summary["after"]["loss"], "parameters": summary["trainable_parameters"]}
    if has_bleu:
        result["bleu"] = summary["measured"]
    return result


def main(settings: Settings) -> None:
    plans = dict.fromkeys([(0, "all"), *RANKS, *EQUAL_BUDGET])
    results = {plan: run(*plan, settings.seed, settings) for plan in plans}
    again = run(64, "qv", settings.seed + 1, settings)

    figure, (ranks, budget) = panels(2)
    ranks.plot(
        [r for r, _ in RANKS], [results[p]["loss"] for p in RANKS], "o-", label="LoRA, q and v"
    )
    ranks.plot(64, again["loss"], "C0x", label="another seed")
    ranks.axhline(results[0, "all"]["loss"], color="k", linestyle="--", label="full fine-tuning")
    ranks.set(xscale="log", xlabel="rank", ylabel="held-out loss")
    ranks.legend()
    names = [f"{matrices}\n{r}" for r, matrices in EQUAL_BUDGET]
    budget.plot(names, [results[plan]["loss"] for plan in EQUAL_BUDGET], "o")
    budget.set(xlabel="matrices and rank, at an equal budget", ylabel="held-out loss")
    settings.output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(settings.output.with_suffix(".png"), dpi=120)
    files.write_json(settings.output.with_suffix(".json"), [*results.values(), again])


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
