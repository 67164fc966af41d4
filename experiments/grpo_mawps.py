"""GRPO on real word problems: does the model gain skill, or only learn to stop in time?

    python -m experiments.grpo_mawps --data train.jsonl --eval-data test.jsonl

The model is scored before and after with far more room than it had in training, both greedily and
by Maj@K and Pass@K (DeepSeekMath's Fig. 7). Run the command again to resume.
"""

import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import tyro

import grpo
from common import Row
from experiments.grpo_pass_at_k import majority_and_pass, sample_held_out
from experiments.pieces import gain, interval, remembered, trained
from experiments.plot_runs import keep, panels, plot_means, read_log
from plumbing.answers import final_answer, gold_value, value_of
from plumbing.runs.resuming import as_json

KS = [1, 2, 4, 8]


@dataclass
class Settings:
    data: str
    eval_data: str
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    steps: int = 100
    batch_size: int = 4  # questions per step, with 8 samples each
    training_length: int = 64  # most tokens in a reply
    ample_length: int = 256
    eval_size: int = 1000  # most questions to test on
    dtype: Literal["float32", "bfloat16"] = "float32"
    seed: int = 0
    runs: Path = Path("runs/mawps")
    output: Path = Path("docs/results/grpo_mawps")


def write_replies(config: grpo.Config, short: int, greedy: bool) -> list[Row]:
    """The replies to each test question in turn, whole and as cut off after `short` tokens."""
    groups, tokenizer = sample_held_out(config, greedy)
    return [
        {
            "answer": sample.problem["answer"],
            "text": sample.text,
            "cut": tokenizer.decode(sample.completion[:short]),
            "tokens": len(sample.completion),
            "ended": sample.completion[-1] in tokenizer.stop_ids,
            "ended in time": sample.completion[:short][-1] in tokenizer.stop_ids,
        }
        for sample in grpo.flat(groups)
    ]


def answer_in(text: str, has_ended: bool) -> object:
    return value_of(final_answer(text, cut_off=not has_ended))


def marks(greedy: list[Row], sampled: list[Row]) -> dict[str, list[float]]:
    """Each measure's value on each test question."""
    by_question = []
    for i, reply in enumerate(greedy):
        group = sampled[KS[-1] * i : KS[-1] * (i + 1)]
        gold = gold_value(reply["answer"])
        numbers = [value_of(number) for number in re.findall(r"\d+(?:\.\d+)?", reply["text"])]
        row: Row = {
            "right in the training length": answer_in(reply["cut"], reply["ended in time"]) == gold,
            "right in ample length": answer_in(reply["text"], reply["ended"]) == gold,
            "right number anywhere": gold in numbers,  # as if it had stopped at the best place
            "ended in ample length": reply["ended"],
            "tokens": reply["tokens"],
        }
        answers = [answer_in(sample["text"], sample["ended"]) for sample in group]
        for k in KS:
            row[f"Maj@{k}"], row[f"Pass@{k}"] = majority_and_pass(answers, gold, k)
        by_question.append(row)
    return {key: [float(row[key]) for row in by_question] for key in by_question[0]}


def main(settings: Settings) -> None:
    config = grpo.Config(
        settings.model,
        settings.data,
        eval_data=settings.eval_data,
        max_steps=settings.steps,
        batch_size=settings.batch_size,
        micro_batch_size=8,
        temperature=0.7,
        beta=0,
        max_completion_length=settings.training_length,
        eval_size=0,
        save_steps=20,
        dtype=settings.dtype,
        seed=settings.seed,
    )
    folder = settings.runs / "grpo"
    trained(grpo, config, folder)

    test = replace(
        config, max_completion_length=settings.ample_length, eval_size=settings.eval_size
    )
    test = replace(test, num_generations=KS[-1], generation_batch_size=128)
    scores = {}
    for when, model in ("before", settings.model), ("after", str(folder / "model")):
        test = replace(test, model=model)
        replies = []
        for kind in "greedy", "sampled":
            work = partial(write_replies, test, settings.training_length, kind == "greedy")
            replies.append(remembered(settings.runs / f"{when}-{kind}.json", as_json(test), work))
        scores[when] = marks(*replies)

    results: Row = {}
    for key, before in scores["before"].items():
        after = scores["after"][key]
        results[key] = {"before": interval(before), "after": interval(after)}
        results[key]["gain"] = gain(before, after)
    plot(results, read_log(folder), settings.output)


def plot(results: Row, log: list[Row], output: Path) -> None:
    figure, (training, *at_k) = panels(3)
    for key, label in ("reward", "right"), ("completions/clipped_ratio", "cut off"):
        plot_means(training, log, key, 10, label)
    training.set(xlabel="step", ylabel="share of training samples", ylim=(0, 1))
    training.legend()

    for axes, name in zip(at_k, ["Maj", "Pass"], strict=True):
        for when in "before", "after":
            points = [results[f"{name}@{k}"][when] for k in KS]
            means, errors = ([point[key] for point in points] for key in ("mean", "error"))
            axes.errorbar(list(map(str, KS)), means, errors, label=f"{when} GRPO", capsize=3)
        axes.set(xlabel="K, samples per question", ylabel=f"{name}@K", ylim=(0, 1))
    at_k[0].legend()
    keep(figure, results, output)


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
