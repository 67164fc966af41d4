"""What each kind of training takes from a record, and which rows it has to skip."""

from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal

from common import Ids, Row
from plumbing import answers
from plumbing.data import layouts, traces, turns
from plumbing.data.chat import encode_rendered, require_wanted, without_stop
from plumbing.data.layouts import Record
from plumbing.data.reader import Entry, File, Reader
from plumbing.data.report import BadRow, Unsuitable
from plumbing.data.sources import is_blank
from plumbing.messages import say


@dataclass(kw_only=True)
class Problems(Reader):
    """A dict of the row's columns, with "prompt", "prompt_ids" and any "answer"."""

    needs: str | None = "answer"  # or "steps", or None if only the user's rewards read the row

    def read(self, source: str, show: bool = False) -> File:
        self.text_answers: list[str] = []
        file = super().read(source, show)
        if self.text_answers:
            count = len(self.text_answers)
            first = self.text_answers[:5]
            say(f"  {count} answers are not read as numbers, and must match as text: {first}")
        return file

    def parts(self) -> list[str]:
        return ["prompt", "variables", "answer"]

    def encode(self, record: Record) -> Entry:
        self.require_prompt(record)
        self._require_gold(record)
        row = record.original | {"prompt": record.raw_prompt}
        if record.answer is not None:
            row["answer"] = record.answer
        prompt = self.chat(record).prompt()
        self._require_room(prompt)
        return [prompt], row

    def build(self, pieces: list[Ids], extra: Row) -> Row:
        return extra | {"prompt_ids": pieces[0]}

    def scores_replies(self) -> bool:
        return False

    def _require_gold(self, record: Record) -> None:
        if self.needs == "steps":
            if is_blank(record.row.get("steps")):
                raise self.no_column("steps", record)
            record.columns["answer"].append("steps")
        if self.needs != "answer":
            return

        if record.answer is None and record.reply:  # a worked solution may state its result
            stated = traces.stated_result(record.reply["content"])
            record.answer = stated or None
            record.columns["answer"] = record.columns["reply"]
        if record.answer is None:
            raise self.no_column("answer or solution", record, "answer")
        value = answers.gold_value(record.answer)
        if value == "":
            raise BadRow("an unusable answer", f"unusable answer {record.answer!r:.80}")
        if isinstance(value, str):
            self.text_answers.append(value)

    def _require_room(self, prompt: Ids) -> None:
        room = self.max_length - self.room
        if len(prompt) > room:
            flags = "--max-length minus --max-completion-length"
            raise Unsuitable(f"a prompt over {room} tokens ({flags})")


@dataclass(kw_only=True)
class Reasoning(Problems):
    """A dict of the row's columns, with "prompt", "answer", "completion", "is_general".

    Here `needs` may also be "completion", for a file of traces to fine-tune on.
    """

    plain = "none"
    is_general: bool = False  # whether the file's rows need no reasoning

    def options(self) -> layouts.Options:
        options = replace(super().options(), system="")  # the script adds its own
        return replace(options, named={}) if self.is_general else options

    def optional_columns(self) -> list[str]:
        return ["prompt", "answer"] if self.needs == "completion" else ["completion"]

    def parts(self) -> list[str]:
        return ["prompt", "reply" if self.needs == "completion" else "answer"]

    def encode(self, record: Record) -> Entry:
        self.require_prompt(record)
        if record.is_rendered:  # the script puts the question into a prompt of its own
            raise BadRow("a prompt that a chat template has rendered: give the bare question")
        self._require_gold(record)
        completion = self._completion(record)
        answer = record.answer
        if answer is None:
            answer = ""
        elif turns.is_text(answer):
            answer = str(answer)
        row: Row = record.original | {
            "prompt": traces.question(record.prompt),
            "answer": answer,
            "completion": completion,
            "is_general": self.is_general,
        }
        self._require_room(self._prompt_ids(row))

        text = row["prompt"] + completion
        if self.tokenizer.escape(text) != text:
            self.report.note_control_tokens()
        for turn in record.prompt:
            self.report.note_unused_keys(turn.keys() - {"role", "content"})
        return [], row

    def build(self, pieces: list[Ids], extra: Row) -> Row:
        return extra

    def sequences(self, pieces: list[Ids], extra: Row) -> list[list[Ids]]:
        prompt = self._prompt_ids(extra)
        if self.needs != "completion":
            return [[prompt]]
        return [[prompt, self.tokenizer.encode_trace(prompt, extra["completion"])]]

    def _prompt_ids(self, row: Row) -> Ids:
        question = [turns.message("user", row["prompt"])]
        return self.tokenizer.encode_prompt(question, self.system)

    def _completion(self, record: Record) -> str:
        completion = ""
        if record.reply:
            is_solution = record.columns["reply"][0] in layouts.SOLUTIONS
            completion = traces.trace(record.reply, is_solution)
        if self.needs != "completion":
            return completion

        completion = traces.well_formed(completion)
        if not record.reply or not completion:
            detail = f"no completion, or no worked solution, among {list(record.row)}"
            raise BadRow("no completion", detail)
        require_wanted(record.reply)
        used = {"role", "content", "weight", *traces.REASONING_KEYS}
        self.report.note_unused_keys(record.reply.keys() - used)
        return completion


class Pairs(Reader):
    """Preferences: make(prompt, chosen, rejected, row number)."""

    def parts(self) -> list[str]:
        return ["prompt", "variables", "ranking"]

    def encode(self, record: Record) -> Entry:
        if record.ranking_error:
            raise record.ranking_error
        if len(record.ranking) < 2:
            raise self.no_column("chosen and rejected", record, "chosen", "rejected")
        chosen = record.ranking[0]
        rejected = record.ranking[-1]
        if chosen == rejected:
            raise Unsuitable("identical replies")
        if record.scores[0] == record.scores[-1]:
            raise Unsuitable("only ties")
        self.require_prompt(record)
        if turns.is_empty(chosen) or turns.is_empty(rejected):
            raise BadRow("an empty reply")
        if len(record.ranking) > 2:
            self.report.note("with more than two responses, of which the best and worst are used")

        chat = self.chat(record)
        prompt = chat.prompt()
        chosen_ids = chat.reply(chosen)
        rejected_ids = chat.reply(rejected)
        if chosen_ids == rejected_ids:
            raise Unsuitable("identical replies")
        limit = self.max_length
        room = max(0, limit - len(prompt))
        if chosen_ids[:room] == rejected_ids[:room]:
            raise Unsuitable(f"no difference that fits in --max-length {limit}")
        if max(len(chosen_ids), len(rejected_ids)) > room:
            self.report.note(f"cut to --max-length {limit}")
        return [prompt, chosen_ids[:room], rejected_ids[:room]], self.report.number

    def build(self, pieces: list[Ids], extra: int) -> Any:
        return self.make(*pieces, extra)


class Demonstrations(Reader):
    """For each sequence of a row, make(prompt, rest, which of the rest are targets)."""

    plain = "not questions"

    def parts(self) -> list[str]:
        return ["prompt", "variables", "reply"]

    def encode(self, record: Record) -> Entry:
        limit = self.max_length
        whole = self._document(record) or self._replies(record)
        sequences = [_cut(pieces, limit) for pieces in whole if len(pieces[0]) < limit]
        if not sequences:
            raise Unsuitable(f"no room to reply in --max-length {limit}")
        if sequences != whole:
            self.report.note(f"cut to --max-length {limit}")
        all_pieces = [piece for pieces in sequences for piece in pieces]
        piece_counts = tuple(len(pieces) for pieces in sequences)
        return all_pieces, piece_counts

    def build(self, pieces: list[Ids], extra: tuple[int, ...]) -> list[Any]:
        spans = []
        for prompt, *later in self.sequences(pieces, extra):
            rest: Ids = []
            is_target: list[bool] = []
            for i, piece in enumerate(later):
                is_reply = i % 2 == 0  # after the prompt, replies and context alternate
                rest += piece
                is_target += [is_reply] * len(piece)
            spans.append(self.make(prompt, rest, is_target))
        return spans

    def divide(self, record: Record, entry: Entry) -> list[Entry]:
        """Each sequence of a long document is a row, so that a batch stays small."""
        if not record.is_document:
            return [entry]
        return [(pieces, (len(pieces),)) for pieces in self.sequences(*entry)]

    def sequences(self, pieces: list[Ids], extra: tuple[int, ...]) -> list[list[Ids]]:
        """`extra` is how many pieces each sequence has."""
        remaining = iter(pieces)
        return [list(islice(remaining, count)) for count in extra]

    def _document(self, record: Record) -> list[list[Ids]]:
        """A row of text, with no other prompt and reply, is trained on whole."""
        text = record.row.get("text")
        has_prompt = record.columns["prompt"][:1] != ["text"] or self.columns.get("prompt")
        has_earlier_reply = any(turn["role"] == "assistant" for turn in record.prompt[1:])
        has_reply = record.reply or has_earlier_reply
        is_ranking = record.columns["ranking"] and not record.columns["prompt"]
        if text is None or is_ranking or (has_prompt and has_reply):
            return []
        if is_blank(text) or not turns.is_text(text):
            raise BadRow("an empty text")

        record.is_document = True
        record.text = str(text)
        record.columns |= {"prompt": ["text"], "reply": [], "variables": []}
        ids = self._document_ids(record.text)
        if len(ids) < 2:
            raise BadRow("no token to predict")

        # A sequence begins with the last token of the one before, so every token is predicted once.
        step = max(1, self.max_length - 1)
        return [[[ids[i]], ids[i + 1 : i + 1 + step]] for i in range(0, len(ids) - 1, step)]

    def _document_ids(self, text: str) -> Ids:
        if self.marks.fit(text):
            ids = encode_rendered(self.tokenizer, text)
            has_stop = set(ids[1:]) & set(self.tokenizer.stop_ids)
            return ids if has_stop else ids + self.tokenizer.stop_ids[:1]
        body = without_stop(self.tokenizer, text)
        if self.tokenizer.escape(body) != body:
            self.report.note_control_tokens()
        return self.tokenizer.bos + self.tokenizer.encode_reply(body)

    def _replies(self, record: Record) -> list[list[Ids]]:
        if record.reply and record.has_prompt() and record.first_trained == len(record.prompt):
            self.require_prompt(record)
        sequences = self.chat(record).sequences(self.max_length)
        if sequences:
            return sequences
        if record.prompt and record.reply:
            require_wanted(record.reply)
            self.require_prompt(record)
            raise BadRow("an empty reply")
        if record.ranking_error:
            raise record.ranking_error

        if len(record.prompt) > 1:
            roles = sorted({turn["role"] for turn in record.prompt})
            advice = f"the roles are {roles}"
        else:
            advice = f"set --prompt-column and --completion-column to two of {list(record.row)}"
        raise BadRow("no prompt or no reply", f"no prompt or no reply: {advice}")


def _cut(pieces: list[Ids], limit: int) -> list[Ids]:
    """The first `limit` ids of a sequence, without any context that then leads to no reply."""
    kept = []
    for piece in pieces:
        if limit <= 0:
            break
        kept.append(piece[:limit])
        limit -= len(piece)
    if len(kept) % 2 == 1:  # the last piece is context
        kept.pop()
    return kept


@dataclass(kw_only=True)
class Examples(Reader):
    """Each row is make(prompt, replies with the best first, their labels)."""

    plain = "not questions"
    needs: Literal["reply", "ranking", None] = "reply"  # besides a prompt

    def options(self) -> layouts.Options:
        """One set of flags serves three kinds of file. Each takes those for its own parts."""
        options = super().options()
        own = {"reply": ["completion"], "ranking": ["chosen", "rejected"], None: []}[self.needs]
        named = {part: name for part, name in options.named.items() if part in ["prompt", *own]}
        return replace(options, named=named)

    def optional_columns(self) -> list[str]:
        return ["prompt"]

    def parts(self) -> list[str]:
        return ["prompt", "variables", self.needs] if self.needs else ["prompt", "variables"]

    def encode(self, record: Record) -> Entry:
        labelled = self._labelled_replies(record)
        self.require_prompt(record)
        labelled = [(label, reply) for label, reply in labelled if not turns.is_empty(reply)]
        labels = [label for label, _ in labelled]
        if self.needs == "reply" and not labels:
            raise BadRow("an empty reply")
        if self.needs == "ranking" and len(set(labels)) < 2:
            raise Unsuitable("one response or only ties")

        chat = self.chat(record)
        prompt = chat.prompt()
        limit = self.max_length
        room = limit - len(prompt)
        needed = self.room if self.needs is None else 1
        if room < needed:
            raise Unsuitable(f"no room to reply in --max-length {limit}")
        replies = [chat.reply(reply) for _, reply in labelled]
        if any(len(ids) > room for ids in replies):
            self.report.note(f"cut to --max-length {limit}")
        truncated = [ids[:room] for ids in replies]
        return [prompt, *truncated], labels

    def build(self, pieces: list[Ids], extra: list[float]) -> Any:
        return self.make(pieces[0], pieces[1:], extra)

    def _labelled_replies(self, record: Record) -> list[tuple[float, Row]]:
        """PPO writes its own replies. SFT takes the first of a ranking, if it has no other."""
        if self.needs is None:
            return []
        is_ranked = any(record.reply is reply for reply in record.ranking)
        if self.needs == "reply" and record.reply and not is_ranked:
            return [(0.0, record.reply)]
        if record.ranking_error:
            raise record.ranking_error
        if not record.ranking and self.needs == "ranking":
            raise self.no_column("responses or chosen", record, "chosen", "rejected")
        if not record.ranking:
            raise self.no_column("completion or messages", record, "completion")
        return list(zip(record.scores, record.ranking, strict=True))
