"""How often grpo.accuracy_reward agrees with published verdicts on models' solutions.

    python -m experiments.grpo_grader example_model_solutions.jsonl model_samples.jsonl

The first file is from openai/grade-school-math. The second is a file of graded samples from the
evaluation folder of QwenLM/Qwen2.5-Math, with the columns code, score and answer.
"""

import tyro

import common
import grpo


def report(name: str, cases: list[tuple[str, str, bool]]) -> None:
    differing = [(t, gold) for t, gold, ok in cases if grpo.accuracy_reward([t], [gold]) != [ok]]
    print(f"{name}: agrees on {len(cases) - len(differing)} of {len(cases)}")
    for text, gold in differing:
        print(f"  ...{text[-40:]!r} against {gold[-40:]!r}")


def main(gsm8k: str, math: str, /) -> None:
    cases = []
    for row in common.read_rows(gsm8k, []):
        solutions = [value for value in row.values() if isinstance(value, dict)]
        cases += [(s["solution"], row["ground_truth"], s["is_correct"]) for s in solutions]
    report("GSM8K", cases)
    cases = []
    for row in common.read_rows(math, []):
        verdicts = zip(row["code"], row["score"], strict=True)
        cases += [(text, row["answer"], score) for text, score in verdicts]
    report("MATH", cases)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
