"""Turn each way of writing a conversation into role/content messages."""

import json
import re
from typing import Any

from common import Row
from plumbing.data.report import BadRow
from plumbing.data.sources import is_blank

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
    "bot": "assistant",
    "ai": "assistant",
    "model": "assistant",
    "developer": "system",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
}
_KEYS = {"from": "role", "value": "content"}  # ShareGPT's
_SPELLED_CHAT = re.compile(  # messages, written out as a string
    r"""
    (?= \s* \[? \s* \{ \s* ["'] (role|from|content|value) ["'] )
    (?= .* ["'] (role|from) ["'] \s*:\s* ["'] (system|user|assistant|human|gpt) ["'] )
    (?= .* ["'] (content|value) ["'] \s*: )
    """,
    re.VERBOSE | re.DOTALL,
)


def message(role: str, content: str) -> Row:
    return {"role": role, "content": content}


def is_empty(turn: Row) -> bool:
    """A turn with no text is empty, unless it is a tool call or a tool's result."""
    return is_blank(turn["content"]) and not turn.get("tool_calls") and turn["role"] != "tool"


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def is_text(value: Any) -> bool:
    """A string or a number. NaN, the only value that is unequal to itself, is an empty cell."""
    return isinstance(value, str | int | float) and value == value


def is_messages(value: Any) -> bool:
    """Whether `value` is a message, or a list of messages or of the parts of one."""
    items = as_list(value)
    if not items or not isinstance(items[0], dict):
        return False
    return bool(items[0].keys() & {"role", "from", "content", "type"})


def spells_messages(value: Any) -> bool:
    return isinstance(value, str) and bool(_SPELLED_CHAT.match(value))


def as_messages(value: Any, role: str) -> list[Row]:
    """Messages, from text, a message or a list of them. `role` is the last one's default role."""
    if spells_messages(value):  # what is JSON has been decoded by now
        raise BadRow("a chat in a string that is not JSON")
    items = as_list(value)
    first = items[0] if items else None
    is_message = isinstance(first, dict) and first.keys() & {"role", "from", "content"}
    if not is_message:  # it is text, or the parts of one message's content
        return [message(role, _content(value))]
    earlier = [_message(item, None) for item in items[:-1]]
    return [*earlier, _message(items[-1], role)]


def _message(item: Any, default_role: str | None) -> Row:
    """One message with standard keys and roles. Unknown keys are kept for the chat template."""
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
    if not turn.get("tool_calls"):  # some templates check only that the key is present
        turn.pop("tool_calls", None)
    if role in ("function_call", "tool_call"):  # ShareGPT gives a call a turn of its own
        calls = as_list(from_json(turn["content"], f"a {role} turn"))
        if not all(isinstance(call, dict) and "name" in call for call in calls):
            raise BadRow(f"a {role} turn that is not JSON with a name and arguments")
        turn |= message("assistant", "")
        turn["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    if "tool_calls" in turn:
        turn["tool_calls"] = [_call(call) for call in as_list(turn["tool_calls"])]
    return turn


def _call(call: Any) -> Any:
    """OpenAI writes a call's arguments as a string, which most templates would quote again."""
    match call:
        case {"function": {"arguments": str(text)} as function}:
            return call | {"function": function | {"arguments": from_json(text, "a tool call")}}
    return call


def _content(value: Any) -> str:
    """A message's text, which OpenAI's format may give in parts."""
    if is_text(value):
        return str(value)
    if value is None or isinstance(value, float):  # the only float that is not text is NaN
        return ""
    if isinstance(value, list) and len(value) == 1 and is_text(value[0]):
        return str(value[0])

    texts = []
    for part in as_list(value):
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
    """The turns of an hh-rlhf text. A final "Assistant:" with no words after it is left out."""
    # Splitting on a group keeps the speakers, so `parts` is speaker, words, speaker, words, ...
    _, *parts = re.split(r"\n\n(Human|Assistant): ?", "\n\n" + text.lstrip())
    turns = []
    for speaker, words in zip(parts[::2], parts[1::2], strict=True):
        role = "user" if speaker == "Human" else "assistant"
        turns.append(message(role, words))
    if is_empty(turns[-1]):
        turns.pop()
    return turns
