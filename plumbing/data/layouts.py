"""Read a row, in any layout, into one kind of record. docs/data.md has the table of layouts."""

import json
import math
import os
import string
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from common import Row
from plumbing.data import turns
from plumbing.data.report import BadRow
from plumbing.data.sources import is_blank

# The names that each part of a row may have. The first that a row has is used.
PROMPTS = ["instruction", "prompt", "question", "problem", "query", "text", "input"]
CHATS = ["messages", "conversations", "conversation"]
COMPLETIONS = ["completion", "output", "response"]
SOLUTIONS = ["solution", "answer"]  # these serve as the reply in a row that has no other
ANSWERS = ["answer", "reward_model.ground_truth", "ground_truth", "solution"]
CHOSEN = ["chosen", "chosen_response"]
REJECTED = ["rejected", "rejected_response", "rejected_messages"]
SCORES = ["scores", "rewards", "ratings", "score", "reward", "rating"]  # the highest is best
RANKS = ["ranks", "rank"]  # the lowest is best
SYSTEMS = ["system", "system_prompt"]

# A CSV file's header is the line that has the most of these names.
HEADERS = [*PROMPTS, *COMPLETIONS, *SOLUTIONS, *CHATS, *CHOSEN, *REJECTED, "responses"]

# Which string prompts are plain text to continue, rather than a user's turn.
Plain = Literal["none", "all", "not questions"]
_QUESTIONS = ("instruction", "question", "problem", "query", "input")
_PART_EARLIER = "ranked chats may differ only in their last turn, but these sides part earlier"


@dataclass(frozen=True)
class Options:
    """What the flags and the model decide about how a row is read."""

    plain: Plain = "none"
    system: str = ""  # for rows that have none
    named: dict[str, str] = field(default_factory=dict)  # the user's column for a part
    ignored: tuple[str, ...] = ()

    def names(self, part: str, usual: list[str]) -> list[str]:
        """The columns in which to look for a part, such as "prompt"."""
        if part in self.named:
            return [self.named[part]]
        return usual


@dataclass
class Record:
    """A row's parts, whatever its layout. Each kind of training takes the parts that it needs."""

    original: Row  # as the file has it
    row: Row  # without the ignored columns, and with cells of JSON decoded
    prompt: list[Row] = field(default_factory=list)  # the conversation so far
    text: str | None = None  # or, in its place, plain text to continue
    is_rendered: bool = False  # whether that text has been through the chat template already
    is_document: bool = False  # whether that text is trained on whole
    raw_prompt: str | list[Row] = ""  # the prompt as reward functions get it
    reply: Row | None = None  # the message to imitate
    first_trained: int = 0  # SFT also trains on the prompt's assistant turns from this index on
    ranking: list[Row] = field(default_factory=list)  # replies to compare, best first
    scores: list[float] = field(default_factory=list)  # one for each of those
    ranking_error: BadRow | None = None  # raised only by the readers that need a ranking
    answer: Any = None
    variables: Row = field(default_factory=dict)  # for the template, such as tools
    columns: dict[str, list[str]] = field(default_factory=dict)  # where each part was found

    def has_prompt(self) -> bool:
        return bool(self.prompt) and not turns.is_empty(self.prompt[-1])


def flatten(row: Row) -> list[Row]:
    """Move nested columns to the top level, for two layouts. One row may become several."""
    if _is_list_of_dicts(row.get("instances")):  # Self-Instruct's examples of one instruction
        shared = {name: row[name] for name in row if name != "instances"}
        return [shared | instance for instance in row["instances"]]
    if "preferred_output" in row and isinstance(row.get("input"), dict):  # OpenAI's pairs
        names = {"preferred_output": "chosen", "non_preferred_output": "rejected"}
        renamed = {names.get(name, name): row[name] for name in row if name != "input"}
        return [renamed | row["input"]]
    return [row]


def parse(original: Row, options: Options) -> Record:
    # Below, the name "" means that no column was found. So drop a column that has no name, such
    # as the index of a table that pandas wrote.
    kept = [name for name in original if name and name not in options.ignored]
    row = {name: _decoded(name, original[name]) for name in kept}
    columns: dict[str, list[str]] = {"prompt": [], "reply": [], "ranking": [], "variables": []}
    record = Record(original, row, columns=columns)
    _read_prompt_column(record, options)
    prompt_from_column = record.prompt
    try:
        _read_ranking(record, options)
    except BadRow as error:
        record.ranking_error = error
    ranking_set_prompt = record.prompt is not prompt_from_column
    _read_reply(record, options, ranking_set_prompt)

    if record.text is None and turns.is_dialogue(record.raw_prompt):
        # The dialogue has become messages, so drop the space that followed its last "Assistant:".
        for reply in [record.reply, *record.ranking]:
            if reply:
                reply["content"] = reply["content"].lstrip()

    _add_history_and_system(record, options)
    _read_answer(record, options)
    _read_template_variables(record)
    return record


def _decoded(name: str, value: Any) -> Any:
    """A table holds a chat or a list as a string of JSON."""
    if name in [*CHATS, "responses", *SCORES, *RANKS] or turns.spells_messages(value):
        with suppress(TypeError, ValueError):
            return json.loads(value)
    return value


def _read_answer(record: Record, options: Options) -> None:
    name = _first(record.row, options.names("answer", ANSWERS))
    record.answer = cell(record.row, name)
    if name not in record.row:  # for a nested field, report the column that holds it
        name = name.partition(".")[0]
    record.columns["answer"] = [name] if name else []


def _read_template_variables(record: Record) -> None:
    row = record.row
    tools = turns.from_json(row.get("tools"), "a tools column")
    if isinstance(tools, list) and tools:
        record.variables["tools"] = tools
        record.columns["variables"].append("tools")
    if isinstance(row.get("chat_template_kwargs"), dict):
        kwargs = row["chat_template_kwargs"]
        record.variables |= {key: value for key, value in kwargs.items() if value is not None}
        record.columns["variables"].append("chat_template_kwargs")


def cell(row: Row, name: str) -> Any:
    """A column's value. A dot reaches inside an object, as in reward_model.ground_truth."""
    if name in row or "." not in name:
        return row.get(name)
    value: Any = row
    for key in name.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _first(row: Row, names: list[str]) -> str:
    """The first of `names` under which the row has a value, or ""."""
    for name in names:
        if cell(row, name) is not None:
            return name
    return ""


def is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _is_list_of_dicts(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, dict) for item in value)


# ---- The prompt --------------------------------------------------------------------------------


def _read_prompt_column(record: Record, options: Options) -> None:
    row = record.row
    name = options.named.get("prompt") or _prompt_column(row, options)
    value = cell(row, name)
    if value is None:
        return
    record.columns["prompt"].append(name)
    record.prompt = turns.as_messages(value, "user")
    record.raw_prompt = record.prompt
    if not turns.is_text(value):
        return

    contexts = _contexts(row, name, options)
    record.columns["prompt"] += contexts
    parts = [str(value), *contexts.values()]
    text = "\n\n".join(part for part in parts if not is_blank(part))
    record.raw_prompt = text
    record.prompt = [turns.message("user", text)]
    if turns.is_dialogue(text):
        record.prompt = turns.from_dialogue(text)

    is_question = name in _QUESTIONS or contexts
    if options.plain == "all" or (options.plain == "not questions" and not is_question):
        record.text = text


def _prompt_column(row: Row, options: Options) -> str:
    """The name of the column that holds the prompt, or "" if there is none."""
    if turns.is_messages(row.get("prompt")):
        return "prompt"

    excluded = list(options.named.values())
    if _first(row, CHATS):
        excluded += ["text", "input"]  # they are probably copies of the chat
    if row.get("input") and _first(row, [*COMPLETIONS, *CHOSEN]):
        excluded += ["text"]  # it is probably the input and the reply, joined
    names = [name for name in PROMPTS if row.get(name) is not None and name not in excluded]
    if not names:
        return ""
    if names[0] == "text":
        return "text"

    # An empty column gives way to a later one, but not to "text", which is then more likely the
    # whole example than a second prompt.
    for name in names:
        if name != "text" and not is_blank(row[name]):
            return name
    return names[0]


def _contexts(row: Row, name: str, options: Options) -> dict[str, str]:
    """By column, the texts to append to the prompt in column `name`, such as Alpaca's input."""
    if name != "instruction" and "prompt" in options.named:
        return {}
    contexts = {}
    taken = [name, *options.named.values()]

    # Every row may have the same instruction, with its own question in another column.
    if name == "instruction" and "prompt" not in options.named:
        candidates = ["prompt", "question", "problem", "query"]
        column = _first(row, [other for other in candidates if other not in taken])
        question = row.get(column)
        if isinstance(question, str):
            instruction = str(row[name]).strip()
            is_repeat = instruction in question or question.strip() in instruction
            if not is_repeat:
                contexts[column] = question

    for column in "input", "context":
        if is_blank(row.get(column)) or column in taken:
            continue
        passages = turns.as_list(row[column])
        text = "\n\n".join(map(str, passages))
        is_in_prompt = name != "instruction" and text in str(row[name])
        is_repeat = is_in_prompt or text in contexts.values()
        if all(map(turns.is_text, passages)) and not is_repeat:
            contexts[column] = text
    return contexts


def _continue_prompt(record: Record, earlier: list[Row]) -> None:
    """Add the turns that come before a reply. They either continue the prompt or replace it."""
    if not earlier:
        return
    opening = record.prompt if record.has_prompt() else []
    awaits_user = opening and opening[-1]["role"] != "user" and opening[-1] not in earlier
    starts_mid_chat = earlier[0]["role"] in ("assistant", "tool")
    if awaits_user or starts_mid_chat:
        record.prompt = opening + earlier
    else:  # they are a whole conversation, which repeats whatever the prompt column holds
        record.prompt = earlier
        record.first_trained = 0
        record.columns["prompt"] = []
    record.raw_prompt = record.prompt
    record.text = None


def _add_history_and_system(record: Record, options: Options) -> None:
    row = record.row
    if not record.prompt:
        return
    length_before = len(record.prompt)

    history = turns.from_json(row.get("history"), "a history")
    if isinstance(history, list) and history and length_before == 1:
        record.columns["prompt"].append("history")
        record.prompt = turns.from_history(history) + record.prompt
        record.raw_prompt = record.prompt
        record.text = None

    if record.prompt[0]["role"] != "system":
        _add_system(record, options)
    record.first_trained += len(record.prompt) - length_before  # the added turns are only context


def _add_system(record: Record, options: Options) -> None:
    """Put the row's system prompt first, or else that of --system-prompt."""
    system = options.system
    name = _first(record.row, SYSTEMS)
    if not is_blank(record.row.get(name)):
        record.columns["prompt"].append(name)
        system = turns.as_messages(record.row[name], "system")[0]["content"]
    if system:
        record.prompt = [turns.message("system", system), *record.prompt]
        if record.text is not None:
            record.text = f"{system}\n\n{record.text}"


# ---- The replies -------------------------------------------------------------------------------


def _read_ranking(record: Record, options: Options) -> None:
    """Fill in the replies to compare, and any prompt that they begin with."""
    names, values, scores = _ranking_columns(record.row, options)
    if not values:
        return
    record.columns["ranking"] = names
    if names[0] in record.columns["prompt"]:  # one chat holds the prompt and the chosen reply
        record.prompt = []
    has_prompt_column = record.columns["prompt"] or record.row.keys() & {"prompt", *CHATS}
    are_texts = all(isinstance(value, str) for value in values)
    if are_texts and (turns.is_dialogue(values[0]) or not has_prompt_column):
        values = _split_whole_texts(record, values, options)

    # Each value is a reply, or a chat that ends in one.
    chats = [turns.as_messages(value, "assistant") for value in values]
    if any(chat[-1]["role"] != "assistant" for chat in chats):
        _continue_prompt(record, chats[0])  # a reader that needs only a prompt can still use it
        raise BadRow("a ranked chat with no assistant's turn at its end")
    shared_turns = chats[0][:-1]
    if names[0] in CHATS and len(chats[-1]) == 1:  # it replaces the chat's last turn
        chats[-1] = shared_turns + chats[-1]
    _continue_prompt(record, shared_turns)
    if any(chat[:-1] != shared_turns for chat in chats):
        raise BadRow("no common prompt", _PART_EARLIER)

    replies = [chat[-1] for chat in chats]
    scores = _checked_scores(scores, len(replies))
    if names[-1] in RANKS:
        scores = [-rank for rank in scores]
    ranked = list(zip(scores, replies, strict=True))
    # Best first. Ties are ordered by their text, so that their order in the row does not matter.
    ranked.sort(key=lambda pair: (pair[0], pair[1]["content"]), reverse=True)
    record.scores = [score for score, _ in ranked]
    record.ranking = [reply for _, reply in ranked]


def _checked_scores(scores: Any, count: int) -> list[float]:
    with suppress(TypeError, ValueError):
        numbers = [float(score) for score in scores]
        if len(numbers) == count and all(map(math.isfinite, numbers)):
            return numbers
    raise BadRow("scores that are not one number for each response")


def _ranking_columns(row: Row, options: Options) -> tuple[list[str], list[Any], Any]:
    """The columns that hold a row's ranked replies, the replies, and their scores.

    Replies that come in order, with no scores, get 0, -1, -2 and so on.
    """
    rejected = _first(row, options.names("rejected", REJECTED))
    is_alternative = rejected not in ("", "rejected")  # to the row's ordinary reply, as in ms-swift
    usual = [*CHOSEN, *COMPLETIONS, *CHATS] if is_alternative else CHOSEN
    chosen = _first(row, options.names("chosen", usual))
    pair = [name for name in (chosen, rejected) if name]
    values = [cell(row, name) for name in pair]

    # A pair wins over a list of responses, which is only what the pair was picked from.
    if len(pair) == 2 and all(values):
        return pair, values, [0, -1]

    responses = row.get("responses")
    if isinstance(responses, list) and responses:
        # A single number cannot rank them. An empty column says that their order is not known.
        names = [name for name in [*SCORES, *RANKS] if name in row and not is_number(row[name])]
        if names:
            name = _first(row, names) or names[0]
            return ["responses", name], responses, row[name]
        return ["responses"], responses, range(0, -len(responses), -1)

    if _is_list_of_dicts(row.get("completions")):  # UltraFeedback, before it was made into pairs
        responses = [item.get("response") for item in row["completions"]]
        scores = [item.get("overall_score") for item in row["completions"]]
        return ["completions"], responses, scores

    # A pair with an empty or missing reply. It still serves for SFT, or gets a precise error.
    if not chosen:
        return [], [], []
    return pair, values, [0, -1][: len(pair)]


def _split_whole_texts(record: Record, texts: list[str], options: Options) -> list[str]:
    """The texts begin with their prompt. Put it in `record`, and return the rest of each."""
    start = common_start(texts)
    replies = [text[len(start) :] for text in texts]
    record.raw_prompt = start
    record.text = start
    record.prompt = [turns.message("user", start)]
    record.columns["prompt"] = []
    if not turns.is_dialogue(start):
        record.columns["guessed prompt"] = record.columns["ranking"]
        return replies

    record.prompt = turns.from_dialogue(start)
    if options.plain != "all":
        record.raw_prompt = record.prompt
        record.text = None
        replies = [reply.lstrip() for reply in replies]
    if any("\n\nHuman: " in reply for reply in replies):
        raise BadRow("no common prompt", _PART_EARLIER)
    return replies


def common_start(texts: list[str]) -> str:
    """The texts' common prefix, up to hh-rlhf's last "Assistant:", or else to a word boundary."""
    start = os.path.commonprefix(texts)
    earlier, marker, _ = start.rpartition("\n\nAssistant:")
    if marker:
        return earlier + marker
    if len(texts) == 1:
        return ""
    return start.rstrip(string.ascii_letters + string.digits).rstrip()


def _read_reply(record: Record, options: Options, ranking_set_prompt: bool) -> None:
    """Find the reply that SFT imitates.

    In order of preference, it is a completion, a chat's last turn, the chosen reply of a pair,
    a solution, or the best of the ranked replies.
    """
    record.first_trained = len(record.prompt)
    completion = _first_reply(record.row, options.names("completion", COMPLETIONS))
    has_prompt_column = record.columns["prompt"] not in ([], ["text"])
    has_prompt_and_completion = has_prompt_column and completion
    if not has_prompt_and_completion and "prompt" not in options.named:
        _read_chat(record, options, ranking_set_prompt)

    solution = _first_reply(record.row, SOLUTIONS)
    is_pair = record.ranking and record.columns["ranking"][0] not in ("responses", "completions")
    if "completion" in options.named:
        _read_completion(record, options.named["completion"])
    elif record.reply:  # the chat had one
        return
    elif completion:
        _read_completion(record, completion)
    elif is_pair:
        record.reply = record.ranking[0]
        record.columns["reply"] = record.columns["ranking"][:1]
    elif solution:
        _read_completion(record, solution)
    elif record.ranking:
        not_empty = [reply for reply in record.ranking if not turns.is_empty(reply)]
        record.reply = not_empty[0] if not_empty else record.ranking[0]
        record.columns["reply"] = record.columns["ranking"]


def _read_completion(record: Record, name: str) -> None:
    chat = turns.as_messages(cell(record.row, name), "assistant")
    record.reply = _pop_reply(chat)
    record.columns["reply"] = [name]
    _continue_prompt(record, chat)


def _pop_reply(chat: list[Row]) -> Row | None:
    """Remove and return the last turn, if it is the assistant's."""
    if chat[-1]["role"] == "assistant":
        return chat.pop()
    return None


def _first_reply(row: Row, names: list[str]) -> str:
    """The first of `names` that holds a reply, and not, say, a list of samples."""
    for name in names:
        value = cell(row, name)
        if turns.is_text(value) or turns.is_messages(value):
            return name
    return ""


def _read_chat(record: Record, options: Options, ranking_set_prompt: bool) -> None:
    """Read a column of messages. If the ranking set the prompt, ignore a chat with another one."""
    name = _first(record.row, CHATS)
    value = turns.from_json(record.row.get(name), f"a {name} column")
    if turns.is_dialogue(value):
        chat = turns.from_dialogue(value)
    elif turns.is_exchanges(value):
        chat = turns.from_history(value)
    elif isinstance(value, list) and value:
        chat = turns.as_messages(value, "assistant")
    else:
        return
    reply = _pop_reply(chat)

    if chat == record.prompt:
        record.first_trained = 0
        if options.plain != "all":  # the chat shows that the prompt column is a user's turn
            record.text = None
    elif ranking_set_prompt:
        return
    else:
        _continue_prompt(record, chat)
    record.reply = reply
    record.columns["prompt"].append(name)
    record.columns["reply"] = [name] if reply else []
