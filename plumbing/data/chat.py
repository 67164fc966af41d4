"""Turn a record into token ids through the chat template, and find the ids to train on."""

import os
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from common import Ids, Row, UserError
from plumbing.data import turns
from plumbing.data.layouts import Record
from plumbing.data.report import BadRow, Report, Unsuitable
from plumbing.models.tokenizer import Tokenizer, without_opened_tag

_PLACEHOLDER = "\0"  # stands in for a message's text, to see where the template puts it


class Chat:
    """One record, with its text escaped so that only the template writes control tokens."""

    def __init__(self, record: Record, tokenizer: Tokenizer, report: Report, cache: dict) -> None:
        self.record = record
        self.tokenizer = tokenizer
        self.report = report
        self.cache = cache  # what the template is known to leave out, shared by a file's rows
        self._prompt_text = ""  # set by prompt(), for reply()

    @cached_property
    def messages(self) -> list[Row]:
        return self._escape(self.record.prompt)

    @cached_property
    def variables(self) -> Row:
        return self._escape(self.record.variables)

    def prompt(self) -> Ids:
        """The ids after which the model's reply begins, in SFT, DPO and RL alike."""
        if self.record.is_rendered:
            return self._rendered_prompt(str(self.record.text))
        if self.record.text is not None:
            return self.tokenizer.bos + self._encode(self._escape(self.record.text))
        self._check_rendered(self.messages, trained=[])
        self._prompt_text = self._render(self.messages, add_generation_prompt=True)
        return self._encode(self._prompt_text)

    def _rendered_prompt(self, text: str) -> Ids:
        if len(self.record.prompt) > 1 or len(self.record.columns["prompt"]) > 1:
            raise BadRow("a rendered prompt, to which no system prompt or context can be added")
        if without_stop(self.tokenizer, text) != text:
            raise BadRow("a prompt that was rendered without add_generation_prompt=True")
        return encode_rendered(self.tokenizer, text)

    def reply(self, reply: Row) -> Ids:
        """The ids of a reply, with its stop token. Call `prompt()` first."""
        require_wanted(reply)
        if self.record.is_rendered:  # its reply may have been rendered too
            reply = reply | {"content": without_stop(self.tokenizer, reply["content"])}
        if self.record.text is not None:
            self.report.note_unused_keys(reply.keys() - {"role", "content"})
            return self._encode(self._escape(reply["content"])) + self.tokenizer.stop_ids[:1]
        messages = [*self.messages, self._escape(reply)]
        self._check_rendered(messages, trained=[len(self.messages)])
        return self._encode_turn(self._turn_text(messages, self._prompt_text))

    def sequences(self, max_length: int) -> list[list[Ids]]:
        """SFT's sequences. Each is a list of pieces that alternate: context, reply, context, ...

        Each reply follows the text that it would follow when generating. Turns far beyond
        `max_length` are not tokenized, but no piece is truncated here.
        """
        messages = list(self.messages)
        if self.record.reply:
            messages.append(self._escape(self.record.reply))
        trained = self._trained_turns(messages)
        if not trained:
            return []
        if self.record.text is not None:
            return [[self.prompt(), self.reply(messages[-1])]]

        self._check_rendered(messages, trained)
        joined = self._one_sequence(messages, trained, max_length)
        if joined:
            return [joined]

        # The template rewrites earlier turns, so each reply needs a sequence of its own.
        sequences = []
        for turn in trained:
            prompt, reply = self._prompt_and_turn(messages[: turn + 1])
            prompt_ids = self._encode(prompt)
            sequences.append([prompt_ids, self._encode_turn(reply)])
            if len(prompt_ids) >= max_length:
                break
        return sequences

    def _trained_turns(self, messages: list[Row]) -> list[int]:
        """The indices of the assistant's turns to train on."""
        trained = []
        for i in range(max(1, self.record.first_trained), len(messages)):
            if messages[i]["role"] != "assistant" or messages[i].get("weight") == 0:
                continue
            if turns.is_empty(messages[i]) or turns.is_empty(messages[i - 1]):
                self.report.note("with an empty turn, whose exchange is not trained on")
            else:
                trained.append(i)
        return trained

    def _one_sequence(self, messages: list[Row], trained: list[int], limit: int) -> list[Ids]:
        """The whole chat as one sequence, or nothing if the template rewrites earlier turns."""
        opening = messages[: trained[0] + 1]
        prompt, reply = self._prompt_and_turn(opening)
        pieces = [self._encode(prompt), self._encode_turn(reply)]
        if len(trained) == 1:
            return pieces

        # Rendering the chat so far for every reply would take quadratic time. So render each
        # exchange as if it came straight after the opening, and check the joined text at the end.
        opening_text = prompt + reply
        texts = [opening_text]
        length = sum(map(len, pieces))
        for previous, turn in pairwise(trained):
            exchange = messages[previous + 1 : turn + 1]
            prompt, reply = self._prompt_and_turn(opening + exchange)
            if not prompt.startswith(opening_text):
                return []
            context = prompt.removeprefix(opening_text)
            context_ids = self._encode(context)
            reply_ids = self._encode_turn(reply)
            texts += [context, reply]
            pieces += [context_ids, reply_ids]
            length += len(context_ids) + len(reply_ids)
            if length > limit:
                break

        whole = self._render(messages[: turn + 1])  # up to the last turn that was reached
        if not whole.startswith("".join(texts)):
            return []
        return pieces

    # ---- What the template writes for one turn -------------------------------------------------

    def _prompt_and_turn(self, messages: list[Row]) -> tuple[str, str]:
        prompt = self._render(messages[:-1], add_generation_prompt=True)
        return prompt, self._turn_text(messages, prompt)

    def _turn_text(self, messages: list[Row], prompt: str) -> str:
        """What follows `prompt` for the last of `messages`, up to the token that ends it."""
        content = messages[-1]["content"]
        whole = self._render(messages)
        header = prompt  # the part of `whole` that comes before the reply
        if not whole.startswith(prompt):
            # A generation prompt may end in something, such as <think>, that a finished turn
            # lacks. The header is then what the two have in common.
            finished = self._render([*messages[:-1], turns.message("assistant", _PLACEHOLDER)])
            header = os.path.commonprefix([prompt, finished])
            only_in_prompt = self._encode(prompt[len(header) :])
            if set(only_in_prompt) & set(self.tokenizer.stop_ids):
                raise BadRow("a reply that makes the template rewrite the turn before it")
            if not whole.startswith(header):
                raise BadRow("a reply that cannot follow the template's prompt (is thinking off?)")

        text = whole[len(header) :]
        if "</think>" in content and "</think>" not in text:  # the template deleted the reasoning
            reasoning, tag, _ = content.rpartition("</think>")
            text = reasoning + tag + text
        if prompt.rstrip().endswith("<think>") and "think>" not in text:  # it has no reasoning
            text = "\n</think>\n\n" + text
        return self._until_stop(without_opened_tag(prompt, text))

    def _until_stop(self, text: str) -> str:
        """Cut `text` after its first stop token, where generation would end, or else add one."""
        for found in self.tokenizer.control_regex.finditer(text):
            if self.tokenizer.added[found[0]] in self.tokenizer.stop_ids:
                return text[: found.end()]
        stop = self.tokenizer.decode(self.tokenizer.stop_ids[:1], control=True)
        return text.removesuffix(self.tokenizer.closing) + stop

    def _encode_turn(self, text: str) -> Ids:
        """Append the stop token by its id, since tokenizing its text may give other ids."""
        stop = self.tokenizer.stop_ids[:1]
        spelled = self.tokenizer.decode(stop, control=True)
        if text.endswith(spelled):
            return self._encode(text.removesuffix(spelled)) + stop
        return self._encode(text)

    # ---- What the template leaves out ----------------------------------------------------------

    def _check_rendered(self, messages: list[Row], trained: list[int]) -> None:
        """Report or refuse what the template drops: roles and keys that it does not know."""
        user_turns = [i for i, turn in enumerate(messages) if turn["role"] == "user"]
        last_user = max(user_turns, default=0)
        trained_turns = set(trained)
        for i, turn in enumerate(messages):
            is_trained = i in trained_turns
            keys = [key for key in turn if turn[key]]
            # Each kind of message is tested once per file. Its position is part of its kind,
            # since templates treat the first turn, and those after the last user's, specially.
            kind = (turn["role"], *keys, i == 0, i > last_user, is_trained)
            if kind not in self.cache:
                to_render = messages[: i + 1] if is_trained else messages
                self.cache[kind] = self._unused_keys(to_render, i)
            unused = self.cache[kind]
            if "content" in unused:
                raise BadRow(f"the role {turn['role']}, which the chat template leaves out there")
            self.report.note_unused_keys(unused)

        if self.variables.get("tools"):
            if "uses tools" not in self.cache:
                with_tools = self._render(messages)
                without_tools = self._render(messages, tools=None)
                self.cache["uses tools"] = with_tools != without_tools
            if not self.cache["uses tools"]:
                raise BadRow("tools, which the chat template leaves out (--ignore-columns tools)")

    def _unused_keys(self, messages: list[Row], index: int) -> list[str]:
        """The keys of one message that make no difference to the text."""
        turn = messages[index]
        changes = {}  # for each key, a copy of the message with that key removed or altered
        for key in turn:
            if turn[key] and key not in ("role", "content", "weight"):
                changes[key] = {other: turn[other] for other in turn if other != key}
        if turn["role"] not in ("user", "assistant"):
            changes["content"] = turn | {"content": turn["content"] + _PLACEHOLDER}

        text = self._render(messages)
        unused = []
        for key, changed in changes.items():
            try:
                if self._render([*messages[:index], changed, *messages[index + 1 :]]) == text:
                    unused.append(key)
            except BadRow:  # the template needs the key
                continue
        return unused

    # ---- The tokenizer -------------------------------------------------------------------------

    def _render(self, messages: list[Row], **settings: Any) -> str:
        try:
            return self.tokenizer.render(messages, **(self.variables | settings))
        except Exception as error:  # a template is a program, and may fail in any way
            cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            raise BadRow(f"an error in the chat template: {cause!s:.200}") from error

    def _encode(self, text: str) -> Ids:
        return self.tokenizer.encode(text, control=True)

    def _escape(self, value: Any) -> Any:
        escaped = self.tokenizer.escape(value)
        if escaped != value:
            self.report.note_control_tokens()
        return escaped


def require_wanted(reply: Row) -> None:
    if reply.get("weight") == 0:
        raise Unsuitable("a reply with the weight 0")


class Marks(NamedTuple):
    """What the chat template writes around a user's turn."""

    openings: tuple[str, ...]  # a rendered text begins with one of these
    header: str = ""
    closing: str = ""

    def fit(self, text: Any) -> bool:
        """Whether `text` is a string that the template has rendered already."""
        is_text = isinstance(text, str)
        return is_text and text.lstrip().startswith(self.openings) and self.closing in text

    def first_question(self, text: str) -> str:
        if not self.header or not self.closing or self.header not in text:
            return text
        return text.partition(self.header)[2].partition(self.closing)[0]


def template_marks(tokenizer: Tokenizer) -> Marks:
    if not tokenizer.template:  # it can only be another model's, which this one is to learn
        return Marks(tuple(word for word, i in tokenizer.added.items() if i in tokenizer.control))
    text = tokenizer.render([turns.message("user", _PLACEHOLDER)], add_generation_prompt=True)
    before, _, after = text.partition(_PLACEHOLDER)
    openings = [piece for piece in tokenizer.added_regex.split(before) if piece.strip()]
    closings = [piece for piece in tokenizer.added_regex.split(after) if piece.strip()]
    count = 2 if tokenizer.bos else 1  # the BOS token may have been left for the tokenizer to add

    # The header is the shortest end of `before` that does not also open the model's turn.
    pieces = [piece for piece in tokenizer.added_regex.split(before.rstrip()) if piece]
    ends = ["".join(pieces[i:]) for i in reversed(range(len(pieces)))]
    headers = [end for end in ends if end not in after and end.startswith(tuple(tokenizer.added))]
    return Marks(tuple(openings[:count]), "".join(headers[:1]), "".join(closings[:1]))


def encode_rendered(tokenizer: Tokenizer, text: str) -> Ids:
    """The template wrote this text's control tokens, and perhaps its BOS token."""
    ids = tokenizer.encode(text, control=True)
    has_bos = ids[: len(tokenizer.bos)] == tokenizer.bos
    return ids if has_bos else tokenizer.bos + ids


def without_stop(tokenizer: Tokenizer, text: str) -> str:
    """`text` without the stop token that it may spell at its end."""
    for stop_id in tokenizer.stop_ids:
        stop = tokenizer.decode([stop_id], control=True)
        if stop_id in tokenizer.control and text.rstrip().endswith(stop):
            return text.rstrip().removesuffix(stop)
    return text
