r"""Reading and comparing maths answers. This file needs only the standard library.

An answer is cut into tokens, and read as one value or a list of them. A value is an exact number,
or else its spelling, and it may have a name before it and a unit after it:

    x = \dfrac{3}{4} \text{ cm}     the name x, the number 3/4, and the unit cm
    $-1$ or $2$                     two numbers, in any order
    3 x^{2}                         the spelling 3x^2

Nothing is evaluated, so 36+10 is not 46. In a doubtful case, two answers count as different: RL
learns to exploit a false match, while a missed one only wastes a sample.
"""

import re
from fractions import Fraction
from typing import Any, NamedTuple

Tokens = list[str]
MAX_LENGTH = 2000  # characters; anything longer is not an answer


def accuracy_reward(
    completions: list[str], answer: list[Any], cut_off: list[bool] | None = None, **_: Any
) -> list[float]:
    """1 if a completion's final answer, or the whole of it, is the gold answer. Otherwise 0."""
    rewards = []
    cut_off = cut_off or [False] * len(completions)
    for text, gold, is_cut in zip(completions, answer, cut_off, strict=True):
        expected = _read(_gold_text(gold))
        readings = [final_answer(text, cut_off=True)] if is_cut else [final_answer(text), text]
        rewards.append(float(any(_agree(_read(reading), expected) for reading in readings)))
    return rewards


def is_correct(given: str, gold: object, cut_off: bool = False) -> bool:
    """Whether an answer that stands alone, or a sentence that states one, is the gold answer."""
    expected = _read(_gold_text(gold))
    readings = [final_answer(given, cut_off=True)] if cut_off else [_stated_text(given), given]
    return any(_agree(_read(reading), expected) for reading in readings)


def value_of(answer: str) -> Fraction | str:
    """An exact number if the answer is one, or else a standard spelling. "" is no answer."""
    return _read(answer).value


def gold_value(answer: object) -> Fraction | str:
    """The value of a gold answer, which is bare or a worked solution. "" if it is unusable."""
    return value_of(_gold_text(answer))


def stated_value(given: str, cut_off: bool = False) -> Fraction | str:
    """The value of an answer as `is_correct` reads it, for majority voting among samples."""
    return value_of(final_answer(given, cut_off=True) if cut_off else _stated_text(given))


# ---- Finding the answer in a longer text -------------------------------------------------------

NUMBER_WORDS = (  # these change the number that they stand beside
    r"minus|negative|moins|menos|минус|sqrt|root.of|squared|cubed|pi|dozens?|tens|hundreds?|mil"
    r"|thousands?|tausend|mille|тыс\w*|(?:m|b|tr)il+[ijhy]?[aoóõã]\w*|милли[оа]\w*|млн|млрд|lakhs?"
    r"|crores?|(?:and.\w+.)?(?:half|halve|third|quarter|(?:four|fif|six|seven|eigh|nin|ten)th)s?"
)
PUNCTUATION = r".,:;!?\"“”`，：；！？\u0370-\u1fff\u3001-\u303f"  # with other scripts' marks
# A number is matched with all the text that may belong to it, so that no part is taken for the
# whole. Reading then shows whether it is a number: 1,000 is, while 3:30, 2-5 and 3x are not.
NUMBER_IN_CONTEXT = re.compile(
    rf"""
    ( (?: ^ [#* ]* \d+ [.):] [* ]+ \w                           # "2. Subtract" numbers a step
        | \d+ | \.(?=\d) | \.\.\. | (?<=\d) [^\w\s=] (?=\d)     # digits, and signs between them
        | (?<=[\d$%]) (?: , | [ ]? (?!is|are|equals|等于|是|为)  # one word between two numbers,
          (?: [^\W\d]{{1,2}} | [a-zà-я]{{1,12}} ) ,? )          # as in 3 to 5
          (?: [ ]and | [ ]or )? (?= [ ]? [-$]{{0,2}} \d )
        | [π½¼¾⅐-⅞⁰-₉十百万萬亿億半负負백천만억] | 千(?![克米]) | マイナス  # other numerals
        | (?<![a-z]) (?: {NUMBER_WORDS} | step | not | than ) (?![a-z])
        | \\ (?!text|approx) [a-z]+ | [<>!]=                    # LaTeX, or an inequality
        | (?<=\d) [a-z]+ | [ ][a-z] (?=\$|\.?\Z) | (?<!\*) \*[ ]?[a-z]\b    # the x of 3x or 3 * x
        | (?<![a-z]) [a-z]+ (?= [-+*(]?\d | [ ][+*][ ] )        # the x of x + 3
        | (?![-/][a-z]{{3}}) [^\w\n=≈→{PUNCTUATION}]            # other signs, but not /day
    )+ ) (?= ( [a-z]* (?:[ ]per[ ][a-z]+)? ) )                  # the next words may be a unit
    """,
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
# "The answer is B", if no other letter follows. In "The answer is A lot", A is an article.
CHOICE = re.compile(
    r"(?i:answer|option|choice)(?: is|:)[\s:*$(]*(?![AI] \w)([A-J])(?=[*$]*(?:[.,:)\n]| [a-z]|$))"
    r"(?![\s\S]*?\b[A-HJ]\b)"
)
WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2,}")  # neither a variable nor a LaTeX command
BOX = re.compile(r"\\(?:boxed|fbox|framebox) ?\{")
BETWEEN_BOXES = re.compile(r"(?:[\s$,]|\\[()]|\\quad|\\text\{|\}|and|or)*")
CLOSING_STATEMENT = re.compile(r"(?:\nA:|\bAnswer:|\b[Aa]nswer is\b:?)(.*)")


def final_answer(text: str, cut_off: bool = False) -> str:
    """What the last \\boxed{} holds, else the rest of the last #### line, else the last number.

    A text that was cut off at the length limit has only an answer that it marked and closed.
    """
    if BOX.search(text):
        return _last_boxes(text)

    _, mark, rest = text.rpartition("####")
    line, line_break, below = rest.lstrip().partition("\n")
    has_words = set(WORD.findall(line)) - {"and", "or"}
    is_heading = below.strip() and has_words and not isinstance(value_of(line), Fraction)
    if not mark or is_heading:
        values = _values(rest)
        return values[-1] if values and not cut_off else ""
    if cut_off and not line_break:  # "#### 1" may be the start of 12
        return ""
    values = _values(line) if _is_prose(line) else []  # "18 eggs every day"
    return values[0] if len(values) == 1 else line.strip()


def _last_boxes(text: str) -> str:
    """The last box, and any that a comma, "and" or "or" joins to it."""
    contents: list[str] = []  # last box first
    for piece in reversed(BOX.split(text)[1:]):  # each piece runs from one box's { to the next box
        inside, after = _until_closing_brace(piece)
        is_listed = inside and BETWEEN_BOXES.fullmatch(after) and re.search(",|and|or", after)
        if contents and not is_listed:
            break
        contents.append(inside)
    return ", ".join(reversed(contents)) if contents[0] else ""  # it may be empty or unclosed


def _until_closing_brace(text: str) -> tuple[str, str]:
    """The text before and after the brace that closes a box. Both are "" if it is never closed."""
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text):  # \{ is a character, and opens no group
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[: brace.start()], text[brace.end() :]
    return "", ""


def _values(text: str) -> list[str]:
    """The choice that a sentence states, or else each of its numbers."""
    text = re.sub(r"<<[^<>]*>>|</?\w+>", " ", _in_ascii(text))  # GSM8K's calculator, and tags
    numbers = []
    for found, next_words in NUMBER_IN_CONTEXT.findall(text):
        number = found.strip(" *" if found.count("(") == found.count(")") else " *()")
        if number.startswith("- "):  # a minus sign, a dash or a bullet: we cannot tell
            number = "?" + number
        if re.search(r"\d", number):
            numbers.append(" ".join([number, *filter(_is_unit, next_words.split())]))
    return CHOICE.findall(text) or numbers


def _is_prose(text: str) -> bool:
    """Whether `text` is a sentence rather than a bare answer.

    It is if it is long, or if before any LaTeX it has a word that is followed by a word, a number
    or a colon, or is in another script.
    """
    if "\n" in text or len(text) >= 200:
        return True
    before_latex = text.partition("\\")[0].lower()
    words = re.sub(r"\b(and|or)\b", ",", before_latex)
    return re.search(r"[a-z]{2}(: | +[a-z]{2}| \$?\d)|[^\W\d_a-z]{2}", words) is not None


def _is_marked(text: str) -> bool:
    return BOX.search(text) is not None or "####" in text


def _stated_text(given: str) -> str:
    given = given.strip()
    if _is_marked(given):
        return final_answer(given)
    if _is_prose(given):
        return final_answer(given) or given
    return given


def _gold_text(gold: object) -> str:
    """All of a gold answer counts, unless it is a worked solution that marks its result."""
    if isinstance(gold, list) and len(gold) == 1:  # several could be parts, or alternatives
        gold = gold[0]
    if not isinstance(gold, str | int | float) or gold != gold:  # NaN marks an empty cell
        return ""
    text = str(gold).strip()
    if _is_marked(text):
        return final_answer(text)
    last_line = text[max(0, text.rfind("\n")) :]  # with the line break before it, if any
    statement = CLOSING_STATEMENT.search(last_line)
    return statement[1] if statement else text


# ---- Cutting an answer into tokens -------------------------------------------------------------

NUMBER = re.compile(
    r"""
      (?<![0-9],) [1-9][0-9]{0,2} (?:,[0-9]{3})+ (?!,?[0-9]) (?:\.[0-9]+)?  # 1,000, not in a list
    | (?: [0-9]*\.[0-9]+ | [0-9]+ ) (?: [eE][+-]?[0-9]{1,2} (?![0-9]) )?    # 25, .5 or 1e-05
    """,
    re.VERBOSE,
)
TOKEN = re.compile(
    rf"""
      \\ (?:text[a-z]*|mbox|mathrm|operatorname) \s* \{{ (?P<upright> [^{{}}]* ) \}}
    | \\[dt]?frac \s* (?P<top>[0-9]) (?P<bottom>[0-9]) (?![0-9])            # \frac34
    | \^ \s* \{{ \s* \\circ \s* \}} | \^ \s* \\circ                         # degrees
    | \\[a-zA-Z]+ | \\. | [<>]=                                             # a command
    | {NUMBER.pattern}
    | [a-zA-Z]+ | \S
    """,
    re.VERBOSE,
)
SYMBOLS = {"$", r"\$", "€", "£", "¥", "₹", "%", r"\%", "°", r"^\circ", r"^{\circ}", r"\degree"}
STYLES = {r"\(", r"\)", r"\[", r"\]", r"\left", r"\right", r"\displaystyle", r"\mathbf"}
SPACES = {"\\", r"\,", r"\;", r"\:", r"\!", "~", r"\quad", r"\qquad"}
DECORATION = SYMBOLS | STYLES | SPACES  # none of these changes an answer
SYNONYMS = {
    r"\dfrac": r"\frac",
    r"\tfrac": r"\frac",
    r"\le": r"\leq",
    r"\ge": r"\geq",
    r"\ne": r"\neq",
    "<=": r"\leq",
    ">=": r"\geq",
    "≤": r"\leq",
    "≥": r"\geq",
    "±": r"\pm",
    "π": r"\pi",
    "∞": r"\infty",
}


def _in_ascii(text: str) -> str:
    """The digits of every script, and every kind of dash, in their ASCII forms."""
    text = re.sub(r"[^\D0-9]", lambda digit: str(int(digit[0])), text)
    text = re.sub(r"[\u2010-\u2015\u2212\ufe63\uff0d]", "-", text)
    return text.replace("²", "^2").replace("³", "^3").replace("{,}", ",")


def _tokens(text: str) -> Tokens:
    """The numbers, words, commands and signs of `text`, without whatever only decorates them."""
    text = re.sub(r"(?<=\d)(,\\! ?|\\,)(?=\d{3})", ",", _in_ascii(text))  # 1,000 in LaTeX
    if text.lstrip().startswith("**"):  # Markdown's bold, and not a power
        text = text.replace("**", "")

    tokens: Tokens = []
    for found in TOKEN.finditer(text):
        token = "".join(found[0].split())
        if found["upright"] is not None:
            tokens += map(_Upright, _tokens(found["upright"]))
        elif found["top"]:
            tokens += [r"\frac", found["top"], found["bottom"]]
        elif token == "}" and tokens[-2:-1] == ["{"] and not WORD.fullmatch(tokens[-1]):
            del tokens[-2]  # x^{2} is x^2
        elif token not in DECORATION:
            tokens.append(SYNONYMS.get(token, token))
    if tokens[-1:] == ["."]:
        tokens.pop()
    return tokens


class _Upright(str):
    r"""A token from inside \text{} or the like, where m means metres and is not a variable."""


def _starts_with(tokens: Tokens, *choices: str) -> bool:
    return len(tokens) > 0 and tokens[0] in choices


def _spelling(tokens: Tokens) -> str:
    """The tokens with no spaces, except between digits: 2 5 is not 25."""
    text = re.sub(r"(?<![0-9]) | (?![0-9.])", "", " ".join(tokens))
    is_words = re.fullmatch(r"[a-zA-Z.,']+", text)  # in a formula, R and r are two variables
    return text.lower() if is_words else text


# ---- Reading the tokens ------------------------------------------------------------------------

OPENING = {"(", "[", "{", r"\{", r"\langle", r"\begin"}
CLOSING = {")", "]", "}", r"\}", r"\rangle", r"\end"}
# An answer with one of these is not read as an unordered list: "x > 1 and x < 5" differs from
# "x > 1 or x < 5", and order may matter.
NOT_IN_A_LIST = {"<", ">", r"\leq", r"\geq", r"\neq", r"\leqslant", r"\geqslant", ";", ":"}
NAME = re.compile(r"[a-zA-Z](_\w+)?(\^\{-1\})?(\([a-z]\))?|\\[a-z]+")  # x, y_1, f(x) or \theta


class _Answer(NamedTuple):
    value: Fraction | str
    name: str = ""  # the x of "x = 5"
    unit: str = ""  # the metres of "5 metres"
    spelling: str = ""  # of the whole answer
    may_be_decimal: bool = False  # 2,5 is a list, or else a number that differs from 5,2


def _agree(given: _Answer, gold: _Answer) -> bool:
    """Either answer may leave out the name or the unit, but those that both give must match."""
    if gold.value == "":
        return False
    if given.spelling == gold.spelling:
        return True
    if given.may_be_decimal and gold.may_be_decimal:
        return False
    if given.name and gold.name and given.name != gold.name:
        return False
    fewer, more = sorted([_measures(given.unit), _measures(gold.unit)], key=len)
    if not fewer <= more:
        return False
    return given.value == gold.value


def _read(text: str) -> _Answer:
    tokens = _tokens(text) if len(text) <= MAX_LENGTH else []
    spelling = _spelling(tokens)
    if not NOT_IN_A_LIST.isdisjoint(tokens):
        return _Answer(spelling, spelling=spelling)

    is_set = _starts_with(tokens, "{", r"\{") and _is_one_group(tokens)
    if is_set and len(tokens) > 2:  # read it as a list, unless it is the empty set
        tokens = tokens[1:-1]

    answers: list[_Answer] = []
    for item in _split(tokens, {",", "and", "or"}):
        if item:
            answers += [_read_one(signed) for signed in _both_signs(item)]
    names = {answer.name for answer in answers} - {""}
    units = {answer.unit for answer in answers} - {""}

    if len(answers) == 1:
        return answers[0]._replace(spelling=spelling)
    if len(names) <= 1 and len(units) <= 1:  # x = 1 or x = 2
        values = sorted(str(answer.value) for answer in answers)
        decimal = re.fullmatch(r"\D*\d+\{?,\}?\d+\D*", text)
        return _Answer(", ".join(values), "".join(names), "".join(units), spelling, bool(decimal))
    if all(answer.name for answer in answers):  # x = 1, y = 2
        values = sorted(f"{answer.name}={answer.value}{answer.unit}" for answer in answers)
        return _Answer(", ".join(values), spelling=spelling)
    return _Answer(spelling, spelling=spelling)  # 9 hours and 5 minutes


def _read_one(tokens: Tokens) -> _Answer:
    """One value, with its name and its unit set aside."""
    name = ""
    sides = _split(tokens, {"=", r"\in"})
    if len(sides) == 2 and NAME.fullmatch(_spelling(sides[0])):
        name = "".join(sides[0])
        tokens = sides[1]

    tokens, unit = _without_unit(tokens)
    if re.fullmatch(r"\(\w\)", "".join(tokens)):  # a choice, such as (C)
        tokens = tokens[1:-1]
    if _starts_with(tokens, "(", "[") and _is_one_group(tokens):  # a point or an interval
        parts = _split(tokens[1:-1], {","})
        inside = ",".join(str(_number_or_spelling(part)) for part in parts)
        return _Answer(tokens[0] + inside + tokens[-1], name, unit)
    return _Answer(_number_or_spelling(tokens), name, unit)


def _number_or_spelling(tokens: Tokens) -> Fraction | str:
    sign = -1 if _starts_with(tokens, "-") else 1
    unsigned = tokens[1:] if _starts_with(tokens, "-", "+") else tokens
    # The shape is the tokens with <n> for each number: that of 3/4 is "<n> / <n>".
    shape = " ".join("<n>" if NUMBER.fullmatch(token) else token for token in unsigned)
    numbers = [Fraction(token.replace(",", "")) for token in unsigned if NUMBER.fullmatch(token)]

    if shape == "<n>":
        return sign * numbers[0]
    if shape in ("<n> / <n>", r"\frac <n> <n>") and numbers[1] != 0:
        return sign * numbers[0] / numbers[1]
    if shape in (r"\frac { - <n> } <n>", r"\frac <n> { - <n> }") and numbers[1] != 0:
        return -sign * numbers[0] / numbers[1]
    if shape in ("<n> <n> / <n>", r"<n> \frac <n> <n>"):  # 1 1/2
        whole, top, bottom = numbers
        if top < bottom and all(number.denominator == 1 for number in numbers):
            return sign * (whole + top / bottom)
    return _spelling(tokens).removeprefix("+")


def _split(tokens: Tokens, separators: set[str]) -> list[Tokens]:
    """Split at the separators that are outside all brackets."""
    parts: list[Tokens] = [[]]
    depth = 0
    for token in tokens:
        if token in OPENING:
            depth += 1
        elif token in CLOSING:
            depth -= 1
        if depth == 0 and token in separators:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def _is_one_group(tokens: Tokens) -> bool:
    """Whether the first bracket closes at the very end, unlike that of (1, 2) + (3, 4)."""
    # This splits after each outermost group. The only such place must be the last token.
    return _split(tokens, CLOSING) == [tokens[:-1], []]


def _both_signs(tokens: Tokens) -> list[Tokens]:
    r"""1 \pm x is two answers: 1 + x and 1 - x."""
    if tokens.count(r"\pm") != 1:
        return [tokens]
    plus = ["+" if token == r"\pm" else token for token in tokens]
    minus = ["-" if token == r"\pm" else token for token in tokens]
    return [plus, minus]


# ---- Units -------------------------------------------------------------------------------------

# Each measure, and its other spellings. A plural is found by its singular.
MEASURES = {
    "mm": "millimeter millimetre",
    "cm": "centimeter centimetre",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "in": "inch inches",
    "ft": "foot feet",
    "yd": "yard",
    "mi": "mile",
    "mg": "milligram",
    "g": "gram",
    "kg": "kilogram",
    "oz": "ounce",
    "lb": "pound",
    "ml": "milliliter millilitre",
    "l": "liter litre",
    "gal": "gallon",
    "s": "sec second",
    "min": "minute",
    "h": "hr hour",
    "day": "",
    "week": "",
    "month": "",
    "year": "yr",
    "dollar": "usd",
    "cent": "",
    "deg": "degree",
    "rad": "radian",
}
MEASURE_OF = {word: name for name, words in MEASURES.items() for word in [name, *words.split()]}
OTHER_UNITS = {"unit", "square", "sq", "cubic", "percent", "mph", "people", "children"}
# These could be variables, so they are units only inside \text{}.
LIKE_VARIABLES = {"m", "s", "g", "h", "l", "L", "N", "J", "W", "V", "C", "F", "mg", "ml", "mL"}
UNIT_JOINERS = {"per", "a", "an", "each", "of", "old", "s", "h", "/", "-", ".", "^"}


def _without_unit(tokens: Tokens) -> tuple[Tokens, str]:
    """Split "12 square feet per day" into its quantity and its unit."""
    if len(tokens) == 2 and tokens[0] == "1" and _is_unit(tokens[1] + "s"):  # 1 apple
        return tokens[:1], tokens[1]

    # Walk back from the end, over units and the words and signs that join them.
    start = len(tokens)  # of the unit
    for i in range(len(tokens) - 1, 0, -1):
        is_power = tokens[i - 1] == "^" and tokens[i] in ("2", "3")
        if _is_unit(tokens[i]):
            start = i
        elif not (tokens[i] in UNIT_JOINERS or is_power):
            break

    quantity = tokens[:start]
    if re.search(r"([0-9}]|\\pi)$", "".join(quantity)):  # only a number has a unit
        return quantity, " ".join(tokens[start:])
    return tokens, ""


def _is_unit(token: str) -> bool:
    """A known unit, or a plural such as "apples". Other letters may be variables, as in 2 xy."""
    if token in LIKE_VARIABLES:
        return isinstance(token, _Upright)
    if len(token) == 1:
        return False
    word = token.lower()
    if _measures(word) or word in OTHER_UNITS:
        return True
    is_plural = re.fullmatch(r"[a-z]{2,}[^su]s", word) and re.search("[aeiou]", word)
    return bool(is_plural) and not re.fullmatch(NUMBER_WORDS, word)


def _measures(unit: str) -> set[str]:
    """The measures in a unit, under their short names. A count of things has none."""
    words = unit.lower().split()
    singulars = [word.removesuffix("s") for word in words if len(word) > 2]
    return {MEASURE_OF[word] for word in words + singulars if word in MEASURE_OF}
