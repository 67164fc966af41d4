"""LoRA against full fine-tuning on E2E (Table 3), and what the adapters amplify (Table 7).

    python -m experiments.lora_vs_full --data trainset.csv --validation-data devset.csv \\
        --eval-data testset_w_refs.csv

Each method gets the learning rate that gave it the lowest validation loss in a short run. Rank 64
takes rank 4's, as in the paper. Run the command again to resume.
"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import tyro
from sacrebleu import BLEU

import common
import lora
from common import Row
from experiments.lora_e2e import read_references
from experiments.lora_subspaces import table_7
from experiments.pieces import measured
from experiments.plot_runs import keep, panels, read_log
from plumbing import pretrained

RANKS = {"full fine-tuning": 0, "LoRA, rank 4": 4, "LoRA, rank 64": 64}
RATES = {0: (3e-5, 1e-4, 3e-4), 4: (3e-4, 1e-3, 3e-3)}  # to try, by rank


@dataclass
class Settings:
    data: str
    validation_data: str
    eval_data: str
    model: str = "distilbert/distilgpt2"
    tuning_steps: int = 80
    steps: int = 1000
    validation_size: int = 128  # rows
    dtype: Literal["float32", "bfloat16"] = "float32"
    seed: int = 0
    runs: Path = Path("runs/lora_vs_full")
    output: Path = Path("docs/results/lora_vs_full")


def tune(config: lora.Config, steps: int, runs: Path) -> dict[float, float]:
    """The validation loss at each learning rate."""
    losses = {}
    for rate in RATES[config.lora_r]:
        short = replace(config, learning_rate=rate, max_steps=steps, warmup_steps=steps // 20)
        folder = runs / "tuning" / f"{config.lora_r}-{rate}"
        losses[rate] = measured(lora, short, folder)["after"]["loss"]
    return losses


@torch.no_grad()
def counts_by_prompt(file: str, name: str) -> list[list[float]]:
    """For each test prompt, the counts that BLEU and the loss are computed from."""
    model, tokenizer = pretrained.load(name)
    references = read_references(file)
    counts = []
    for chunk, _ in common.micro_batches(list(references), 32):
        prompts = [tokenizer.encode_prompt(prompt) for prompt in chunk]
        replies = common.generate(model, prompts, range(len(chunk)), tokenizer.stop_ids, 64, 0)
        targets = [tokenizer.encode_reply(references[prompt][0]) for prompt in chunk]
        logps, _ = common.completion_logps(model, prompts, targets)
        for i, prompt in enumerate(chunk):
            text = tokenizer.decode(replies[i])
            bleu = BLEU(effective_order=True).sentence_score(text, references[prompt])
            for_loss = [-logps[i].sum().item(), len(targets[i])]
            counts.append([*bleu.counts, *bleu.totals, bleu.sys_len, bleu.ref_len, *for_loss])
    return counts


def scores(counts: np.ndarray) -> list[float]:
    """BLEU and the loss per token, over some prompts."""
    *for_bleu, nats, tokens = counts.sum(0).tolist()
    *ngrams, length, reference_length = map(int, for_bleu)
    bleu = BLEU.compute_bleu(ngrams[:4], ngrams[4:], length, reference_length, "exp")
    return [bleu.score, nats / tokens]


def bootstrap(counts: np.ndarray) -> np.ndarray:
    """The scores (1001, 2) of the test prompts, and of 1,000 redraws that every method shares."""
    draws = np.random.default_rng(0).integers(len(counts), size=(1000, len(counts)))
    return np.array([scores(counts), *(scores(counts[draw]) for draw in draws)])


def intervals(draws: np.ndarray) -> Row:
    by_measure = zip(["bleu", "loss"], draws.T, strict=True)
    return {name: {"mean": x[0], "error": 1.96 * x[1:].std()} for name, x in by_measure}


def amplification(model: str, adapter: Path) -> Row:
    """Table 7's row, for the queries of the middle layer."""
    torch.manual_seed(0)
    base, _ = pretrained.load(model)
    name = f"layers.{len(base.layers) // 2}.self_attn.q_proj"
    W = base.get_parameter(f"{name}.weight").detach()
    return table_7(W, lora.read_adapter(base, adapter)[name])


def main(settings: Settings) -> None:
    config = lora.Config(settings.model, settings.data, eval_data=settings.validation_data)
    config.prompt_column, config.completion_column = "mr", "ref"
    config.batch_size, config.lr_scheduler_type = 8, "linear"
    config.eval_size, config.dtype = settings.validation_size, settings.dtype
    config.seed = settings.seed
    tuned = {
        r: tune(replace(config, lora_r=r), settings.tuning_steps, settings.runs) for r in RATES
    }

    config.max_steps, config.warmup_steps = settings.steps, settings.steps // 20
    config.eval_steps = max(1, settings.steps // 10)
    figure, [axes] = panels(1)
    results: Row = {"validation": tuned}
    draws = {}
    for method, r in RANKS.items():
        losses = tuned[min(r, 4)]
        rate = min(losses, key=losses.__getitem__)
        folder = settings.runs / f"rank-{r}"
        test = partial(counts_by_prompt, settings.eval_data)
        run = measured(lora, replace(config, lora_r=r, learning_rate=rate), folder, test)

        draws[r] = bootstrap(np.array(run["measured"]))
        row = intervals(draws[r]) | {"rate": rate, "parameters": run["trainable_parameters"]}
        if r:
            row["over_full"] = intervals(draws[r] - draws[0])
            row["table_7"] = amplification(settings.model, folder / "adapter")
        results[method] = row

        log = [record for record in read_log(folder) if "eval_loss" in record]
        axes.plot([x["step"] for x in log], [x["eval_loss"] for x in log], label=method)
    axes.set(xlabel="step", ylabel="validation loss")
    axes.legend()
    results["rank 64 over rank 4"] = intervals(draws[64] - draws[4])
    keep(figure, results, settings.output)


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
