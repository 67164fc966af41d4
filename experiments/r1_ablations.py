"""Three of DeepSeek-R1's comparisons, from the demo of r1.py.

    torchrun r1.py --output-dir runs/r1-demo
    python -m experiments.r1_ablations runs/r1-demo

- The student distilled, against the same student trained by RL (Table 6 of v1).
- Reasoning RL with and without the language reward (Fig. 7 of v2). It starts both from the cold
  start, as in the paper, and from R1-Zero, which has more mixing to lose.
- Accuracy against the number of samples that vote.
"""

import tempfile
from pathlib import Path
from typing import Any

import tyro

import r1
from common import Row
from experiments.plot_runs import keep, panels
from plumbing import files


def run_alone(run: Path, start: str, stage: r1.Stage, **flags: Any) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        model, data = f"{run}/{start}/model", f"{run}/sums.jsonl"
        return r1.train(r1.Config(model, data, stage=stage, output_dir=folder, **flags))


def main(
    run: Path,
    /,
    steps: int = 60,
    votes: tuple[int, ...] = (1, 4, 16, 64),
    output: Path = Path("docs/results/r1_ablations"),
) -> None:
    stages = files.read_json(run / "summary.json")["stages"]
    student = {"base": stages["student"], "distilled": stages["distill"]}
    student["RL"] = run_alone(run, "student", "zero", max_steps=steps)["after"]
    language = {
        f"{start}, weight {weight}": run_alone(
            run, start, "reasoning-rl", max_steps=steps // 2, language_weight=weight
        )["after"]
        for start in ("cold-start", "zero")
        for weight in (0, 1)
    }
    voting = {
        k: run_alone(run, "base", "zero", max_steps=0, eval_samples=k)["after"][f"cons@{k}"]
        for k in votes
    }

    figure, (first, second, third) = panels(3)
    first.barh([*student], [figures["accuracy"] for figures in student.values()])
    first.set(xlabel="the student's accuracy")
    second.barh([*language], [figures["consistency"] for figures in language.values()])
    second.set(xlabel="language consistency")
    third.semilogx([*voting], [*voting.values()], "o-", base=2)
    third.set(xlabel="samples that vote", ylabel="the base model's accuracy")
    keep(figure, {"student": student, "language": language, "voting": voting}, output)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
