"""Turn each way of writing a conversation into role/content messages."""

import json
import re
from typing import Any

from common import Row
from plumbing.files import is_blank
from plumbing.report import BadRow

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "developer": "system",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
}
_KEYS = {"from": "role", "value": "content"}  # ShareGPT's


def message(role: str, content: str) -> Row:
    return {"role": role, "content": content}


def is_empty(turn: Row) -> bool:
    """A call needs no words beside it, and a tool may return nothing."""
    return is_blank(turn["content"]) and not turn.get("tool_calls") and turn["role"] != "tool"


def is_text(value: Any) -> bool:
    return isinstance(value, str | int | float) and value == value  # NaN marks an empty cell


def is_messages(value: Any) -> bool:
    """Whether `value` is a message, or a list of messages or of the parts of one."""
    items = value if isinstance(value, list) else [value]
    if not items or not isinstance(items[0], dict):
        return False
    return bool(items[0].keys() & {"role", "from", "content", "type"})


def as_messages(value: Any, role: str) -> list[Row]:
    """Text, a message or a list of messages. `role` speaks last if nobody else is named."""
    items = value if isinstance(value, list) and value else [value]
    is_parts = isinstance(items[0], dict) and not items[0].keys() & {"role", "from", "content"}
    if is_parts or not isinstance(items[0], dict):
        return [message(role, _content(value))]
    return [*(_message(item, None) for item in items[:-1]), _message(items[-1], role)]


def _message(item: Any, default_role: str | None) -> Row:
    """Keys that we do not know go on to the template, which may."""
    if not isinstance(item, dict):
        raise BadRow("a list that is not of messages", f"{item!r:.80} is not a message")
    turn: Row = {_KEYS.get(key) or key: item[key] for key in item if item[key] is not None}
    role = turn.get("role", default_role)
    if not isinstance(role, str):
        raise BadRow("a message with no role", f"{item!r:.80} is a message with no role")

    role = role.strip().lower()
    turn["role"] = _ROLES.get(role, role)
    turn["content"] = _content(turn.get("content"))
    if turn.get("function_call"):  # OpenAI's older name
        turn["tool_calls"] = [{"type": "function", "function": turn.pop("function_call")}]
    if not turn.get("tool_calls"):  # some templates take the key itself for a call
        turn.pop("tool_calls", None)
    if role in ("function_call", "tool_call"):  # ShareGPT gives a call a turn of its own
        calls = from_json(turn["content"], f"a {role} turn")
        calls = calls if isinstance(calls, list) else [calls]
        if not all(isinstance(call, dict) and "name" in call for call in calls):
            raise BadRow(f"a {role} turn that is not JSON with a name and arguments")
        turn |= message("assistant", "")
        turn["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    return turn


def _content(value: Any) -> str:
    """A message's text, which OpenAI's format may give in parts."""
    if is_text(value):
        return str(value)
    if value is None or isinstance(value, float):
        return ""
    if isinstance(value, list) and len(value) == 1 and is_text(value[0]):
        return str(value[0])

    parts = value if isinstance(value, list) else [value]
    texts = []
    for part in parts:
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            raise BadRow("content that is not text", f"{part!r:.80} is not a message of text")
        if part.get("type") in ("thinking", "reasoning"):
            raise BadRow("reasoning as a part of the content, and not in reasoning_content")
        texts.append(part["text"])
    return "".join(texts)


def from_json(value: Any, what: str) -> Any:
    """Tables often hold a list or an object as a string. Other values are left alone."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except json.JSONDecodeError:
        raise BadRow(f"{what} that is not JSON") from None


def is_exchanges(value: Any) -> bool:
    """Whether `value` is a chat as Capybara writes one, with an input and an output in turn."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and first.keys() >= {"input", "output"}


def hides_turns(text: str) -> bool:
    """Whether `text` is a list of messages as a CSV cell holds one, or goes on past one turn."""
    return "\n\nHuman: " in text or bool(re.match(r"""\[\s*\{\s*["'](role|from|content)\b""", text))


def from_history(history: list[Any]) -> list[Row]:
    """Alpaca's earlier exchanges, each a question and its answer."""
    if is_messages(history):
        return as_messages(history, "assistant")
    turns = []
    for exchange in history:
        if is_exchanges([exchange]):
            exchange = [exchange["input"], exchange["output"]]
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise BadRow("a history that is not a list of [question, answer]")
        turns += as_messages(exchange[0], "user") + as_messages(exchange[1], "assistant")
    return turns


def is_dialogue(value: Any) -> bool:
    """Whether `value` is written as hh-rlhf's "Human: ... Assistant: ..."."""
    return isinstance(value, str) and bool(re.match(r"\s*Human:.*\n\nAssistant:", value, re.DOTALL))


def from_dialogue(text: str) -> list[Row]:
    """The turns of such a text, without the empty one that is open at its end."""
    _, *parts = re.split(r"\n\n(Human|Assistant): ?", "\n\n" + text.lstrip())
    turns = []
    for speaker, words in zip(parts[::2], parts[1::2], strict=True):
        turns.append(message("user" if speaker == "Human" else "assistant", words))
    return turns[:-1] if is_empty(turns[-1]) else turns
