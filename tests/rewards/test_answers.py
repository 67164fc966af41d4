"""The rule for maths, as tables of answers and beside math-verify."""

import random
import re
import runpy
import shutil
import subprocess
import sys
from fractions import Fraction

import pytest
from helpers import ROOT, snippets, write_jsonl

from experiments import grpo_grader
from plumbing import answers


def box(answer):
    return f"We tried 77, but the result is $\\boxed{{{answer}}}$, after 78 tries."


SAME = [  # the answer given, and the gold one
    ("$18.00", "18"),
    ("1,000", "1000"),
    (r"1\,000\,000", "1{,}000{,}000"),
    (r"\frac{3}{4}", "0.75"),
    (r"\tfrac34", "6 / 8"),
    (r"\frac{-3}{4}", "-.75"),
    (r"2\frac{1}{4}", "2.25"),
    ("0.00001", 1e-5),
    ("**7**", 7.0),
    ("\N{EN DASH}5", "-5"),
    ("\N{ARABIC-INDIC DIGIT THREE}", "3"),
    ("12", ["12"]),
    ("12 cm²", "12"),
    ("7, 4", "4,7"),
    ("2{,}5", "2,5"),
    ("3x", "$3 x$"),
    ("9 and 3", "3 and 9"),
    ("3, 9", "3 and 9"),
    (r"2 \text{ or } -1", "$-1$ or $2$"),
    ("x = 2 or x = -1", "$-1$ or $2$"),
    (r"\{2, \frac{1}{2}\}", "0.5, 2"),
    (r"1 \pm \sqrt{7}", r"1-\sqrt7, 1+\sqrt7"),
    ("y=2, x=1", "$x=1$, $y=2$"),
    ("2x+1", "$f(x)=2 x+1$"),
    (r"(\frac{1}{2}, 3]", r"x \in \left(0.5,3\right]"),
    ("(1,200)", "(1, 200)"),
    ("x <= 3", r"$x \le 3$"),
    (r"\text{All real numbers}", "all real numbers"),
    ("no solution", "No solution."),
    ("4 ft", "4"),
    (r"4 \text{ m}", "4 metres"),
    (r"4 \mathrm{~m} / \mathrm{s}^{2}", "4"),
    ("4 apples a day", "4"),
    ("4 months", "4"),
    ("1 apple", "1"),
    ("5 million", "5 million"),
    (r"2\pi \text{ cm}", r"2 \pi"),
    (r"\begin{pmatrix}1&2\\3&4\end{pmatrix}", r"\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}"),
    ("+".join(["x^2"] * 100), " + ".join(["x^{2}"] * 100)),
]
DIFFERENT = [
    ("-5", "5"),
    (r"\frac{3}{4}", r"\frac{3}{5}"),
    (r"\frac{1}{12}", r"\frac{11}{2}"),
    ("36+10", "46"),
    ("3", "$3 x$"),
    ("3x", "3"),
    ("3 m", "3"),
    ("2 xy", "2"),
    ("2 pqrs", "2"),
    ("2 mg", "2"),
    (r"3\mathrm{i}", "3"),
    (r"3\mathbf{j}", "3"),
    ("2 5", "25"),
    ("2**1/2", "2.5"),
    (r"2\frac{3}{2}", "3.5"),
    ("5 million", "5"),
    ("5", "5 million"),
    (r"5 \text{ million dollars}", "5"),
    ("5 thousands", "5"),
    ("5 millones", "5"),
    ("5,2", "2,5"),
    ("2,05", "2,5"),
    ("5 feet per second", "5 feet per minute"),
    ("1 million", "1"),
    ("1 half", "1"),
    ("5 eighths", "5"),
    ("5 squared", "5"),
    ("5 or more", "5"),
    ("5!", "5"),
    ("5 cm", r"5 \text{ m}"),
    ("9 hours, 5 minutes", "5 hours, 9 minutes"),
    ("9", "3 and 9"),
    ("3", "3 and 9"),
    ("2", "$-1$ or $2$"),
    ("1 or 2", "$-1$ or $2$"),
    ("3, 9, 27", "3 and 9"),
    ("1, 2", "1, 1, 2"),
    ("1,2", "12"),
    ("(2, 1)", "(1, 2)"),
    ("[1, 2]", "[1, 2)"),
    ("1200", "(1,200)"),
    ("x=2, y=1", "x=1, y=2"),
    ("y=5", "x=5"),
    ("4", "x^2=4"),
    ("1", r"\sin(x)=1"),
    ("x<1 and x>2", "x<1 or x>2"),
    (r"\frac{r}{R}", r"\frac{R}{r}"),
    (r"\sqrt{2}x", r"\sqrt{2x}"),
    ("x^{2}3", "x^{23}"),
    ("4", "The maximum is at 2, and the minimum at 4."),
    ("x+" * 150 + "1", "x+" * 150 + "2"),
]


@pytest.mark.parametrize(("given", "gold"), SAME + DIFFERENT, ids=lambda text: str(text)[:30])
def test_an_answer_in_a_box_or_by_itself(given, gold):
    expected = (given, gold) in SAME
    assert answers.accuracy_reward([box(given)], [gold]) == [expected]
    assert answers.is_correct(given, gold) == expected


@pytest.mark.parametrize(
    ("completion", "gold", "reward"),
    [
        ("3x", "$3 x$", 1),
        ("3", "$3 x$", 0),
        ("So we get 3x.", "3", 0),
        ("So we get 3 apples.", "3", 1),
        ("The roots are 9 and 3.", "3 and 9", 1),
        ("It is either 3 or 9.", "9", 0),
        ("It is about 5 million.", "5", 0),
        (r"It is $\sqrt{2}$.", "2", 0),
        (r"It is $\frac{\pi}{2}$.", "2", 0),
        (r"It is $7\pi$.", "7", 0),
        (r"The roots are $\boxed{9}$ and $\boxed{3}$.", "3 and 9", 1),
        (r"It is \boxed{3} or \boxed{9}.", "9", 0),
        (r"First \boxed{3}, but on reflection \boxed{9}.", "9", 1),
        (r"\boxed{\left\{ x \right.}", r"\left\{x\right.", 1),
        (r"\boxed{9} and \boxed{9", "9", 0),
        ("#### 9 and 3", "Factorise.\n#### 3 and 9", 1),
        ("#### 9", "Factorise.\n#### 3 and 9", 0),
        ("#### 3", "Count.\n#### 5 cats and 3 dogs", 0),
        ("#### no solution", "Try 1.\n#### No solution", 1),
        ("9", r"So the roots are \boxed{3}, \boxed{9}.", 0),
        ("9", r"From 2 and 7 we get \fbox{9}, by rule 4.", 1),
        ("9", "Add 2 and 7. The answer is: 9", 1),
        ("9", "2 + 7 = 9\nA: 9", 1),
    ],
)
def test_the_answer_within_a_longer_text(completion, gold, reward):
    assert answers.accuracy_reward([completion], [gold]) == [reward]
    assert answers.is_correct(completion, gold) == reward


def rewards(text, gold, cut_off=False):
    [reward] = answers.accuracy_reward([text], [gold], cut_off=[cut_off])
    return {reward, answers.is_correct(text, gold, cut_off)}


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("The answer is \N{EN DASH}5", -5, 5),
        ("The answer is \N{FULLWIDTH HYPHEN-MINUS}\N{FULLWIDTH DIGIT FIVE}", -5, 5),
        ("所以结果是-4。", -4, 4),
        ("所以3加4等于7个苹果。", 7, 4),
        ("Ответ: -12.", -12, 12),
        ("उत्तर है १२।", 12, 2),
        ("So 3 + 4 is 7.", 7, 4),
        ("She makes 9 * 2 = $<<9*2=18>>18/day.", 18, 2),
        ("**The total is 1,234.50** (in dollars)", 1234.5, 234.5),
        ("So it is <answer>18</answer>", 18, 8),
        (r"So we get \[ x = 18 \text{ in all} \]", 18, 8),
        ("She ate 2 1/2 pies.", 2.5, 0.5),
        (r"It is $-\frac{3}{4}$.", -0.75, 0.75),
        ("The answer is 1e5.", 100000, 5),
        ("The answer is 3:30", "3:30", 30),
        ("The point is (3, 5).", "(3, 5)", "3 and 5"),
        ("It takes 5 hours in all.", "5 hours", "5 minutes"),
        ("#### 2. Subtract the eaten ones\n7-1=6, so 6 are left.", 6, 2),
        ("#### **2) Subtract**\nSo 6 are left.", 6, 2),
        ("#### 2 Subtract the eaten ones\nSo 6 are left.", 6, 2),
        ("#### 2. 减去\n7-1=6", 6, 2),
        ("#### 2 apples\nAsk me 6 more.", 2, 6),
        ("The answer is B.", "B", "A"),
        ("Answer: **(C)** 12", "C", "B"),
        ("A cat has 4 legs, so the answer is D because of that.", "D", "A"),
        ("The answer is A. No, the answer is B. I am sure.", "B", "A"),
        ("The answer is A total of 12.", 12, "A"),
        ("The answer is C(5, 2) = 10.", 10, "C"),
    ],
)
def test_a_sentence_has_one_answer(text, right, wrong):
    assert rewards(text, right) == {1}
    assert rewards(text, wrong) == {0}


PARTS = ["2,5", "2，5", "3:30", "2-5", "2\N{EN DASH}5", "2 - 5", "2~5", "2 to 5", "2 bis 5", "3, 9"]
PARTS += [
    "2020-03-05",
    "3/5/2020",
    "5.3.2020",
    "March 5, 2020",
    "5 March 2020",
    "3月5日",
    "3点30分",
]
PARTS += ["3 hours and 30 minutes", "3 oder 9", "3 или 9", "3或9", "3分之2", "5'11", "1,23,456"]
PARTS += ["12 345", "12\N{NARROW NO-BREAK SPACE}345", "12'345", "1.234.567", "1.234,56", "0.33..."]
PARTS += ["5万", "负5", "5 Millionen", "5 тысяч", "5k", "minus 5", "- 5", "±5", "5‰", "5½", "5²"]
PARTS += ["5 and a half", "5 eighths", "5 squared", "√5", "sqrt(5)", "the square root of 5", "5π"]
PARTS += ["2^5", "2 × 10^5", "2 * 5", "x + 5", "x-5", "5 - x", "5x", "5/x", "x >= 5", "less than 5"]
PARTS += [r"\frac{x}{5}", r"\frac{5}{x}", r"\sqrt[3]{5}", r"0.\overline{3}", r"5\sqrt{x}", "not 5"]
PARTS += ["5 * x", "x*5", "sin(5)", "$5 x$", "3, or 9"]


@pytest.mark.parametrize("whole", PARTS)
@pytest.mark.parametrize("sentence", ["The answer is {}", "So it is {} in all.", "结果是{}。"])
def test_a_part_of_a_number_is_never_the_answer(sentence, whole):
    for part in re.findall(r"\d+", whole) + re.findall(r"\d+\.\d+", whole):
        assert rewards(sentence.format(whole), part) == {0}


@pytest.mark.parametrize(
    ("text", "gold"),
    [
        ("1. Count them\n2. Subtract the eaten ones", 2),
        ("#### 2. Subtract the eaten ones", 2),
        ("#### Step 2: subtract\nWe are done.", 2),
        ("The answer is A or B.", "A"),
        ("The answer is A or B.", "B"),
        ("The answer is B, C or D.", "B"),
        ("The answer is B. No, it is C.", "B"),
    ],
)
def test_a_step_or_a_guess_is_not_an_answer(text, gold):
    assert rewards(text, gold) == {0}


@pytest.mark.parametrize(
    ("text", "gold", "if_cut_off"),
    [
        ("That is equivalent to 5 kph whirlwind of", 5, 0),
        ("5", 5, 0),
        ("So 6 + 6 is\n#### 1", 1, 0),
        ("#### Adding up\nWe get 5\n", 5, 0),
        ("The answer is B", "B", 0),
        ("#### 12\nQuestion: what is 3", 12, 1),
        (r"So \boxed{5}, which we check by", 5, 1),
    ],
)
def test_a_cut_off_text_needs_a_marked_and_closed_answer(text, gold, if_cut_off):
    assert rewards(text, gold) == {1}
    assert rewards(text, gold, cut_off=True) == {if_cut_off}


def test_no_start_of_a_completion_is_paid_for_another_answer():
    for text in "Of 1 and 2 we make\n#### 12\n", r"Of 1 and 2 we make \boxed{12}":
        starts = [text[:length] for length in range(len(text) + 1)]
        cut_off = [True] * len(starts)
        for gold, paid in (1, 0), (2, 0), (12, 1):
            got = answers.accuracy_reward(starts, [gold] * len(starts), cut_off)
            assert got == [0] * len(text) + [paid]


def test_the_table_in_the_docs():
    page = (ROOT / "docs" / "rewards.md").read_text("utf-8")
    table = page.partition("| Kind | The same | Different |\n|---|---|---|\n")[2].split("\n\n")[0]
    for line in table.split("\n"):
        _, _, same, different, _ = line.split("|")
        for cell, reward in (same, 1), (different, 0):
            pairs = re.findall(r"`([^`]+)` and `([^`]+)`", cell)
            assert {answers.is_correct(given, gold) for given, gold in pairs} == {reward}, cell


def test_values_are_fractions_or_text():
    assert answers.value_of(r"x = \frac{6}{8} \text{ cm}") == Fraction(3, 4)
    assert answers.gold_value("2 + 2 = 4\n#### 4") == Fraction(4)
    assert answers.stated_value("So she has 4 left.") == Fraction(4)
    assert answers.gold_value("3 and 9") == answers.value_of("9, 3") != ""


@pytest.mark.parametrize(
    "gold", [None, float("nan"), [], [1, 8], " ", "$ $", r"\boxed{}", "1" * 3000]
)
def test_an_unusable_gold_answer_matches_nothing(gold):
    assert answers.gold_value(gold) == ""
    assert answers.accuracy_reward(["", str(gold)], [gold] * 2) == [0, 0]


BITS = [r"\boxed{", "{", "}", "(", ")", r"\{", r"\}", r"\frac", r"\text{", r"\pm", "####", "=", "^"]
BITS += ["0", "7", "9" * 150, "1e99", ",", ".", "/", "-", " ", "\n", " or ", "cm", "x", "٣", "\\"]
BITS += ["#", "<n>", "$", "*", "<<", "mil"]


def test_no_text_makes_it_raise():
    rng = random.Random(0)
    for _ in range(1500):
        text = "".join(rng.choices(BITS, k=rng.randint(1, 9)))
        assert answers.accuracy_reward([text, box(text)], ["-12345"] * 2) == [0, 0]
        assert answers.is_correct(text, text) == (answers.gold_value(text) != "")


def test_floods_are_read_in_one_pass():
    """Anything quadratic would not get through these within a test run."""
    for bit in [*BITS, "1 or ", "1,000", r"\boxed{1}, ", r"\frac{1", "answer is ", "answer is B. "]:
        flood = bit * (60_000 // len(bit))
        for text in flood, box(flood), "#### " + flood:
            assert not answers.is_correct(text, "-12345")
            assert not answers.is_correct("-12345", text)


def test_the_file_works_alone_with_no_packages(tmp_path):
    shutil.copy(ROOT / "plumbing" / "answers.py", tmp_path)
    program = "import answers; print(answers.accuracy_reward(['3/4', '0.7'], ['0.75'] * 2))"
    command = [sys.executable, "-S", "-c", program]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[1.0, 0.0]\n", done.stderr


# ---- Beside math-verify ------------------------------------------------------------------------

GOLDS = [
    "$-7$ or $4$",
    "6 and 11",
    "$5 t$",
    r"$\frac{7}{9}$",
    r"$x=-\frac{2}{3}, 8$",
    r"$(-\infty, 6) \cup(6, \infty)$",
    r"$y=4 e^{-3 x}+2$",
    r"$3 \sqrt{11}-2$",
    r"$x^{2}+7 x-8=0$",
    r"$45^{\circ}$",
    r"$12 \mathrm{~cm}$",
    "$(4,-9)$",
    "none at all",
]


def test_no_near_miss_is_accepted_that_math_verify_rejects(tmp_path, capsys):
    pytest.importorskip("math_verify")
    grpo_grader.report_golds(write_jsonl(tmp_path / "a.jsonl", [{"answer": a} for a in GOLDS]))
    printed = capsys.readouterr().out
    assert "13 of 13 match themselves" in printed
    assert ": 0 of 13 accept a near miss" in printed


def test_the_comparison_notices_a_lenient_rule(tmp_path, capsys, monkeypatch):
    pytest.importorskip("math_verify")
    monkeypatch.setattr(grpo_grader, "accepts", lambda completion, gold: True)
    grpo_grader.report_golds(write_jsonl(tmp_path / "a.jsonl", [{"answer": a} for a in GOLDS[:3]]))
    assert ": 3 of 3 accept a near miss" in capsys.readouterr().out


def test_the_recipe_for_math_verify(tmp_path):
    pytest.importorskip("math_verify")
    [recipe] = [code for code in snippets("rewards.md") if "math_verify" in code]
    (tmp_path / "verified.py").write_text(recipe, "utf-8")
    verified = runpy.run_path(str(tmp_path / "verified.py"))["verified"]
    cases = [
        ("1+x", "x+1", 1),
        ("x-1", "x+1", 0),
        (r"\frac{\sqrt{2}}{2}", r"$\frac{1}{\sqrt{2}}$", 1),
        ("18", "She sells 9 eggs at $2.\n#### 18", 1),
        ("2", "She sells 9 eggs at $2.\n#### 18", 0),
        ("4", r"Halve $8$ to get $\boxed{4}$.", 1),
        ("4", 4, 1),
        ("4", "", None),
    ]
    rewards = verified([box(case[0]) for case in cases], [case[1] for case in cases])
    assert rewards == [case[2] for case in cases]
