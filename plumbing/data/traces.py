"""Write a record's prompt as one question, and its reply in R1's think and answer tags."""

import re

from common import Row
from plumbing import answers

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TAG = re.compile(r"</?(?:think|answer)>")
_RESULT = re.compile(r"\\boxed\{|#### .+\s*$")
_WELL_FORMED = re.compile(r"<think>.*</think>\s*<answer>.*\S.*</answer>", re.DOTALL)


def question(messages: list[Row]) -> str:
    """R1's template has a single user turn, so any earlier turns are written into it."""
    lines = [f"{turn['role'].title()}: {turn['content']}" for turn in messages]
    return "\n\n".join(lines).removeprefix("User: ")


def trace(reply: Row, is_solution: bool) -> str:
    """A reply with its reasoning in tags. A bare gold answer is not a trace, and gives ""."""
    text = reply["content"]
    if "</think>" in text:
        return text.strip()
    for key in REASONING_KEYS:
        if reply.get(key):
            return f"<think>{reply[key]}</think>{text}".strip()
    if _TAG.search(text):
        return text.strip()
    if _RESULT.search(text):  # a worked solution
        work = re.sub(r"<<.*?>>|####.*\s*$", "", text)  # <<2+2=4>> is GSM8K's calculator
        return f"<think>{work.strip()}</think><answer>{answers.final_answer(text)}</answer>"
    if is_solution or not text.strip():
        return ""
    return f"<think></think><answer>{text.strip()}</answer>"


def stated_result(reply: str) -> str:
    """The result that a reply marks as such, or "". A number that merely comes last is not one."""
    summary = reply.rpartition("</think>")[2]
    if "<answer>" in summary:
        after_tag = summary.rpartition("<answer>")[2]
        return after_tag.partition("</answer>")[0].strip()
    if _RESULT.search(summary):
        return answers.final_answer(summary)
    return ""


def well_formed(text: str) -> str:
    """A trace in the form that earns the format reward, or "" if it never reaches an answer."""
    if len(_TAG.findall(text)) == 4 and _WELL_FORMED.fullmatch(text):
        return text
    reasoning, _, summary = text.rpartition("</think>")
    if "<answer>" in summary:  # words outside the answer's tags join the reasoning
        before, _, rest = summary.rpartition("<answer>")
        summary, _, after = rest.partition("</answer>")
        reasoning += before.rstrip() + after.rstrip()
    if "<think>" in summary:  # the reasoning was never closed
        return ""

    reasoning = _TAG.sub("", reasoning)
    summary = _TAG.sub("", summary).strip()
    if not summary:
        return ""
    return f"<think>{reasoning}</think><answer>{summary}</answer>"
