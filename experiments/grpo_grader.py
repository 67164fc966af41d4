"""How often the rule for maths agrees with published verdicts, and with math-verify.

    python -m experiments.grpo_grader example_model_solutions.jsonl model_samples.jsonl \\
        --golds college_math.jsonl math500.jsonl

The first file is from openai/grade-school-math. The second is a file of graded samples from the
evaluation folder of QwenLM/Qwen2.5-Math, with the columns code, score and answer. Each of --golds
has a column answer. Its answers are offered themselves, and then their near misses.
"""

import re

import tyro

from plumbing import answers
from plumbing.data import sources

NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")


def accepts(completion: str, gold: str) -> bool:
    return answers.accuracy_reward([completion], [gold]) == [1]


def math_verify_accepts(completion: str, gold: str) -> bool:
    from math_verify import parse, verify  # type: ignore[import-untyped]

    if not re.search(r"(?<!\\)\$", gold):
        gold = f"${gold}$"  # it looks for LaTeX only between dollar signs
    return verify(parse(gold), parse(completion))


def boxed(answer: str) -> str:
    return f"So the answer is \\boxed{{{answer}}}."


def bare(gold: str) -> str:
    """A gold answer as a model would write it in a box."""
    if "####" in gold:
        gold = gold.rpartition("####")[2]
    return re.sub(r"(?<!\\)\$", "", gold).strip()


def respaced(answer: str) -> list[str]:
    """The answer with no spaces around its operators and brackets, and with one on each side."""
    operator = r"(?<![\\ ])\s*([-+=/()\[\]^])\s*"
    return [re.sub(operator, r"\1", answer), re.sub(operator, r" \1 ", answer)]


def near_misses(answer: str) -> set[str]:
    """Its last number, each one of its several values, and the answer with a sign changed."""
    misses = set(NUMBER.findall(answer)[-1:])
    misses.update(re.split(r",\s|,(?!\d{3})|;|\band\b|\bor\b", answer))
    if not re.match(r"0(?![.\d])", answer):  # -0 is 0
        misses.add(answer[1:] if answer.startswith("-") else "-" + answer)
    misses.add(answer.replace("+", "-", 1))
    misses.add(answer.replace("-", "+", 1))
    return {miss.strip() for miss in misses} - {answer, ""}


def report(name: str, cases: list[tuple[str, str, bool]]) -> None:
    """Compare the rule with the verdict on each completion and gold answer."""
    differing = [(text, gold) for text, gold, verdict in cases if accepts(text, gold) != verdict]
    print(f"{name}: agrees on {len(cases) - len(differing)} of {len(cases)}")
    for text, gold in differing:
        print(f"  ...{text[-40:]!r} against {gold[-40:]!r}")


def report_golds(source: str) -> None:
    golds = [str(row["answer"]) for row in sources.read_rows(source, [])]
    unmatched = []
    fooled = []
    for gold in golds:
        answer = bare(gold)
        if not all(accepts(boxed(spelling), gold) for spelling in [answer, *respaced(answer)]):
            unmatched.append(gold)

        accepted = [miss for miss in near_misses(answer) if accepts(boxed(miss), gold)]
        wrong = [miss for miss in accepted if not math_verify_accepts(boxed(miss), gold)]
        if wrong:
            fooled.append((min(wrong), gold))

    print(f"{source}: {len(golds) - len(unmatched)} of {len(golds)} match themselves")
    for gold in unmatched:
        print(f"  {gold[-100:]!r} does not")
    print(f"{source}: {len(fooled)} of {len(golds)} accept a near miss that math-verify rejects")
    for miss, gold in fooled:
        print(f"  {miss[-40:]!r} against {gold[-60:]!r}")


def main(gsm8k: str, math: str, /, golds: tuple[str, ...] = ()) -> None:
    cases = []
    for row in sources.read_rows(gsm8k, []):
        solutions = [value for value in row.values() if isinstance(value, dict)]
        cases += [(s["solution"], row["ground_truth"], s["is_correct"]) for s in solutions]
    report("GSM8K", cases)

    cases = []
    for row in sources.read_rows(math, []):
        verdicts = zip(row["code"], row["score"], strict=True)
        cases += [(text, row["answer"], score) for text, score in verdicts]
    report("MATH", cases)

    for source in golds:
        report_golds(source)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
