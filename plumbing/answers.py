"""Reading and comparing maths answers. It needs only the standard library."""

import re
from fractions import Fraction
from itertools import accumulate
from typing import Any

NUMBER = r"(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|\.\d+)(?:/\d+)?|\\d?frac\{\d+\}\{\d+\}"
# Not a bare answer: several lines, a very long one, or words that come before any LaTeX.
PROSE = re.compile(r"\n|.{200}|^[^\\]*([a-z]{2}:? +[a-z]{2}|[a-z]{2}:? \$?\d)", re.IGNORECASE)
UNIT = r"(\s*\\(text|mbox|mathrm)\{[a-z /.]*\}| +(?!pi)[a-z][a-z /]+)(\^\d)?"
REWRITES = [  # toward one spelling of each answer
    (r"(?<!\\)\\[!,;: ()]|\\(left|right|displaystyle)|\\?[$%]|\^\{?\\circ\}?|[~°€£]|\*\*", " "),
    (r"^\s*[a-z]\s*(=|\\in\b)|\.\s*$", ""),  # "x =" before it, or a full stop after it
    (rf"(?<=[\d}}]){UNIT}\s*$", ""),
    (r"\\(?:text\w*|mbox|math\w+)\{([^{}]*)\}", r"\1"),
    (r"(?<=\d) +(\d+)/(\d+)", r"\\frac{\1}{\2}"),  # 1 1/2
    (r"\s|(?<=\\)[dt](?=frac)", ""),  # spaces, and the d of \dfrac
    (r"\{([\w,]|\\pi)\}|^\((\w)\)$", r"\1\2"),  # \sqrt{2}, 10{,}000 and the choice (c)
]


def final_answer(text: str) -> str:
    """What the last \\boxed{} holds, else what follows the last ####, else the last number."""
    if "\\boxed{" in text:
        rest = text.rpartition("\\boxed{")[2][:200]
        depths = list(accumulate((char == "{") - (char == "}") for char in rest))
        return rest[: depths.index(-1)] if -1 in depths else ""
    if "####" in text:
        text = text.rpartition("####")[2].strip()
        line = text.partition("\n")[0]
        if not PROSE.search(line):
            return line
        text = line if re.match(r"\W*\d", line) else text  # "18 eggs a day", or a Markdown heading
    text = text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",")
    return ["", *re.findall(rf"(?:(?<![\w)])-\\?\$?)?(?:{NUMBER})", text)][-1]  # 5-3 is not -3


def value_of(answer: str) -> Fraction | str:
    """An exact number if the answer is one, else its text. Nothing is ever evaluated."""
    text = answer[:200].lower().replace("\N{MINUS SIGN}", "-")
    for pattern, replacement in REWRITES:
        text = re.sub(pattern, replacement, text)
    text = text.replace(",", "") if re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d+)?", text) else text
    if found := re.fullmatch(r"(-?)(\d*)\\frac(\d|\{-?\d+\})([1-9]|\{[1-9]\d+\})", text):
        sign, whole, top, bottom = (part.strip("{}") for part in found.groups())
        return int(sign + "1") * (int(whole or 0) + Fraction(int(top), int(bottom)))
    is_number = re.fullmatch(r"[+-]?(\d*\.?\d+(e[+-]?\d\d?)?|\d+/0*[1-9]\d*)", text)
    return Fraction(text) if is_number else text


def gold_value(answer: object) -> Fraction | str:
    """A gold answer may be bare, or a worked solution. One that is unusable gives ""."""
    text = str(answer).strip() if isinstance(answer, str | int | float) and answer == answer else ""
    worked = "\\boxed{" in text or "####" in text or PROSE.search(text)
    return value_of(final_answer(text) if worked else text)


def accuracy_reward(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """1 if the final answer has the gold one's value, else 0. To paste, copy from NUMBER on."""
    pairs = zip(completions, map(gold_value, answer), strict=True)
    return [float(gold != "" and value_of(final_answer(text)) == gold) for text, gold in pairs]


def is_correct(given: str, gold: object) -> bool:
    """Whether an answer that stands alone, or a short summary, has the gold value."""
    value = gold_value(given)
    return value != "" and value == gold_value(gold)
