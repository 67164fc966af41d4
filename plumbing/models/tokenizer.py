"""Turn text into token ids and back, by tiktoken, as a model's tokenizer.json says."""

import json
import re
import unicodedata
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import tiktoken

import common
from common import Ids, Row, UserError, require
from plumbing.messages import blame, say
from plumbing.models import templates
from plumbing.models.templates import BREAK

# tokenizer.json spells each byte as a visible character: itself if it is one, else from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
BYTE_OF = {chr(byte): byte for byte in _VISIBLE}
BYTE_OF |= {chr(256 + i): byte for i, byte in enumerate(_INVISIBLE)}

# These appear in data, and rewards look for them, so they are never treated as control tokens.
_TAGS = ("<think>", "</think>", "<answer>", "</answer>")


def split_pattern(spec: Row) -> str:
    """The one regular expression that cuts text into words as tokenizer.json's steps do."""
    words = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?[^\s\p{L}\p{N}]+|"
    match _steps(spec, "pre_tokenizer", "pretokenizers"):
        case [*first, {"type": "ByteLevel", "add_prefix_space": False} as last]:
            match first, last.get("use_regex", True):
                case [], True:  # GPT-2
                    return words + r" ?\p{N}+|\s+(?!\S)|\s+"
                case [{"individual_digits": True}], True:  # SmolLM2 sets each digit apart
                    return words + r"\p{N}|\s+(?![^\s\p{N}])|\s+"
                case [{"pattern": {"Regex": regex}, "behavior": "Isolated"}], False:  # Llama, Qwen
                    return rf"{regex}|(?:(?!{regex})[\s\S])+"  # what it skips is a word too
    raise UserError("the pre_tokenizer is not byte-level BPE as in GPT-2, SmolLM2, Llama 3 or Qwen")


def _refuse(settings: Row, keys: Iterable[str], whose: str) -> None:
    for key in keys:
        require(not settings.get(key), f"{key} is not supported, and {whose} has it")


def _merged(word: str, order: dict[tuple[str, ...], int]) -> list[str]:
    """BPE: from single characters, keep joining the two neighbours whose merge is listed first."""
    parts = list(word)
    while listed := [(order[pair], i) for i, pair in enumerate(pairwise(parts)) if pair in order]:
        _, i = min(listed)
        parts[i : i + 2] = [parts[i] + parts[i + 1]]
    return parts


def _steps(spec: Row, stage: str, plural: str) -> list[Row]:
    """A stage of tokenizer.json is absent, one step, or a sequence of steps."""
    step = spec.get(stage)
    return step.get(plural, [step]) if step else []


def _any_of(words: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(words, key=len, reverse=True)
    choices = "|".join(map(re.escape, longest_first)) or "(?!)"  # with no words, match nothing
    return re.compile(f"({choices})")


def without_opened_tag(prompt: str, reply: str) -> str:
    """Where the prompt has opened the reasoning, the reply must not open it again."""
    if not prompt.rstrip().endswith("<think>"):
        return reply
    newline = "\n?" if prompt.endswith("\n") else ""
    return re.sub(rf"\A\s*<think>{newline}", "", reply)


def _broken(token: re.Match[str]) -> str:
    """The matched token, with BREAK between its characters."""
    return BREAK.join(token[0])


class Tokenizer(common.Tokenizer):
    """Byte-level BPE, from the contents of tokenizer.json and tokenizer_config.json.

    A control token is one that those files mark as special, such as <|im_end|>.
    """

    def __init__(self, spec: Row, settings: Row, stop_ids: Iterable[int] = ()) -> None:
        self.spec = spec
        self.settings = settings
        self.generation_config: Row = {}  # the model's own, kept for saving
        self.template_kwargs: Row = {}

        pattern = split_pattern(spec)
        _refuse(settings, ["add_prefix_space", "split_special_tokens"], "tokenizer_config.json")
        self.forms = [step["type"] for step in _steps(spec, "normalizer", "normalizers")]
        require(set(self.forms) <= {"NFC"}, f"the normalizers {self.forms} are not supported")
        self._read_added_tokens()
        self._read_vocabulary(pattern)
        self._read_template(list(stop_ids))

    def _read_added_tokens(self) -> None:
        tokens = list(self.spec["added_tokens"])
        for number, token in self.settings.get("added_tokens_decoder", {}).items():
            tokens.append(token | {"id": int(number)})
        for token in tokens:
            word = token["content"]
            _refuse(token, ["lstrip", "rstrip", "single_word"], f"the token {word}")
            if self.forms and not unicodedata.is_normalized("NFD", word):  # it has two spellings
                _refuse(token, ["normalized"], f"the token {word}")
        self.added = {token["content"]: token["id"] for token in tokens}
        self.added_regex = _any_of(self.added)

        special = {token["content"] for token in tokens if token.get("special")} - set(_TAGS)
        self.control = {self.added[word] for word in special}
        self.control_regex = _any_of(special)

        self.bos: Ids = []
        for step in _steps(self.spec, "post_processor", "processors"):
            match step.get("single", step["type"]):
                case [{"SpecialToken": token}, {"Sequence": _}]:
                    self.bos.append(self.added[token["id"]])
                case [{"Sequence": _}] | "ByteLevel":
                    pass
                case _:
                    raise UserError("tokenizer.json's post_processor adds more than a BOS token")

    def _read_vocabulary(self, pattern: str) -> None:
        model = self.spec["model"]
        vocab = model["vocab"]
        require("merges" in model, f"tokenizer.json has {model.get('type')}, not byte-level BPE")
        known = {"type", "vocab", "merges", "ignore_merges", "fuse_unk"}
        if BYTE_OF.keys() <= vocab.keys():  # then no text is unknown
            known |= {"unk_token", "byte_fallback"}
        _refuse(model, model.keys() - known, "tokenizer.json")

        # tiktoken has no list of merges. It joins any two parts that make a token, lowest id first.
        # That gives the same ids if the list is in that order, and each token is one that it makes.
        merges = [tuple(m.split(" ") if isinstance(m, str) else m) for m in model["merges"]]
        made = [vocab[left + right] for left, right in merges]
        require(made == sorted(made), "tokenizer.json's merges are not in the order of their ids")
        order = {pair: i for i, pair in enumerate(merges)}
        self.bytes: dict[int, bytes] = {}
        ranks = {}
        for word, number in vocab.items():
            if word in self.added and (word.isascii() or set(word) - BYTE_OF.keys()):
                continue  # only `added_regex` finds it
            self.bytes[number] = bytes(BYTE_OF[char] for char in word)
            parts = len(_merged(word, order))
            if parts == 1 or model.get("ignore_merges"):  # which looks a whole word up first
                require(parts != 2, f"tokenizer.json's merges lack {word}")
                ranks[self.bytes[number]] = number
        self.bytes |= {number: word.encode() for word, number in self.added.items()}
        self.vocab_size = max(self.bytes) + 1

        # tiktoken needs all 256 bytes. Those that the vocabulary lacks get ids that we then drop.
        for byte in range(256):
            ranks.setdefault(bytes([byte]), self.vocab_size + byte)
        self.bpe = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})

    def _read_template(self, listed_stop_ids: Ids) -> None:
        named = {"bos_token": "", "eos_token": ""}
        for key, token in self.settings.items():
            if key.endswith("_token") and isinstance(token, str | dict):
                named[key] = token if isinstance(token, str) else token["content"]
        for word in named["bos_token"], named["eos_token"]:
            require(not word or word in self.added, f"tokenizer.json's added_tokens lack {word}")

        source = self.settings.get("chat_template")
        if isinstance(source, list):  # several, by name
            source = {entry["name"]: entry["template"] for entry in source}["default"]
        self.template = templates.compile_template(source, named) if source else None
        self._source = source or ""

        # What the template writes after a reply, found by rendering a placeholder reply.
        self.closing = ""
        if self.template:
            turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\0"}]
            self.closing = self.render(turns).rpartition("\0")[2]

        # Generation stops at the template's closing token, the EOS token, or any that the model's
        # config lists. Training ends each reply with the first of these.
        ends = self._control_ids(self.closing + named["eos_token"])
        self.stop_ids = list(dict.fromkeys([*ends[:1], *ends[-1:], *listed_stop_ids]))
        self.eos_ids = self._control_ids(named["eos_token"])
        self._learned_ends = self.eos_ids + listed_stop_ids

        bos = self.decode(self.bos, control=True)
        eos = self.decode(self.stop_ids[:1], control=True)
        self._transcript_source = templates.transcript(bos, eos)
        self._transcript = templates.compile_template(self._transcript_source, named)
        # What lies between a prompt and its reply: a transcript's prompt ends in "Assistant:".
        self.space = " " if source in (None, "", self._transcript_source) else ""

    def _control_ids(self, text: str) -> Ids:
        return [i for i in self.encode(text, control=True) if i in self.control]

    def encode(self, text: str, control: bool = False) -> Ids:
        """Adds no BOS or EOS. Text that spells a control token stays text, unless `control`."""
        ids: Ids = []
        for piece in self.added_regex.split(text if control else self.escape(text)):
            if piece in self.added:
                ids.append(self.added[piece])
            elif piece:
                ids += self._encode_words(piece.replace(BREAK, ""))
        return ids

    def _encode_words(self, text: str) -> Ids:
        if self.forms:
            text = unicodedata.normalize("NFC", text)
        try:
            ids = self.bpe.encode(text, disallowed_special=())
        except ValueError:  # tiktoken's pattern matcher has run out of stack
            cause = "it has about a million spaces, or other characters of one kind, in a row"
            raise UserError(f"a text could not be tokenized: {cause}") from None
        if max(ids, default=0) >= self.vocab_size:
            return [i for i in ids if i < self.vocab_size]
        return ids

    def encode_reply(self, text: str) -> Ids:
        """A reply's ids, and the token that ends it."""
        return self.encode(text) + self.stop_ids[:1]

    def encode_trace(self, prompt: Ids, trace: str) -> Ids:
        """The ids that follow `prompt` for a reply in tags, which no template may change."""
        prompt_end = self.decode(prompt[-16:])  # enough to see whether it opens <think>
        return self.encode_reply(self.space + without_opened_tag(prompt_end, trace))

    def escape(self, text: Any) -> Any:
        """Break up each control token that `text` spells. It may be a list or a dict of texts."""
        if isinstance(text, str):
            return self.control_regex.sub(_broken, text)
        if isinstance(text, list):
            return [self.escape(item) for item in text]
        if isinstance(text, dict):
            return {self.escape(key): self.escape(item) for key, item in text.items()}
        return text

    def render(self, messages: list[Row], add_generation_prompt: bool = False, **more: Any) -> str:
        """Escaped messages in the model's template, or as a transcript if it has none."""
        variables = {"tools": None, "documents": None} | self.template_kwargs | more
        variables |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
        return (self.template or self._transcript).render(variables)

    def encode_prompt(self, prompt: str | list[Row], system: str = "") -> Ids:
        """A string or role/content messages, as the ids after which the model's reply begins."""
        turns = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
        is_text = all(isinstance(t, dict) and isinstance(t.get("content"), str) for t in turns)
        is_usable = is_text and turns and turns[-1]["content"].strip()
        require(is_usable, "the prompt is empty or not text")
        if system and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": system}, *turns]

        if isinstance(prompt, str) and not self.template:
            return self.bos + self.encode("\n\n".join(turn["content"] for turn in turns))
        text = self.render(self.escape(turns), add_generation_prompt=True)
        return self.encode(text, control=True)

    def decode(self, ids: Ids, control: bool = False) -> str:
        pieces = [self.bytes.get(i, b"") for i in ids if control or i not in self.control]
        return b"".join(pieces).decode(errors="replace")

    def adopt_transcript(self) -> None:
        """Give a model with no template "User: ... Assistant: ...", which is then saved with it."""
        if not self.template:
            self.template = self._transcript
            self.settings = self.settings | {"chat_template": self._transcript_source}

    def suit_endings_to(self, model: common.Transformer) -> None:
        """End replies with the EOS token, if `model` could not learn the template's closing token.

        A base model may have a template whose closing token it never wrote, and does not list as
        an end. That token's row of the output layer is untrained, and stays so if it is frozen.
        """
        is_frozen = not any(weight.requires_grad for weight in model.lm_head.parameters())
        if is_frozen and self.eos_ids and self.stop_ids[0] not in self._learned_ends:
            eos = self.decode(self.eos_ids, control=True)
            source = templates.with_last_ending(self._source, self.closing, eos)
            self.settings = self.settings | {"chat_template": source}
            self._read_template(self.stop_ids)
            say(f"Replies end with {eos}, since the output layer is frozen")

    def set_template_kwargs(self, text: str | None) -> None:
        """Give the template the variables in --chat-template-kwargs."""
        with blame("--chat-template-kwargs"):
            variables = json.loads(text or "{}")
            example = '{"enable_thinking": false}'
            require(isinstance(variables, dict), f"give a JSON object, such as '{example}'")
        self.template_kwargs = self.escape(variables)


# ---- The demos' tokenizers ---------------------------------------------------------------------


def from_toy(toy: common.Tokenizer) -> Tokenizer:
    """A demo's tokenizer as one that can be saved, with the same ids."""
    spelled = {bytes([byte]): char for char, byte in BYTE_OF.items()}
    vocab = {}
    added = []
    for number, piece in enumerate(toy.pieces):
        if piece in spelled:
            vocab[spelled[piece]] = number
        else:  # the end token, or a word
            token = {"id": number, "content": piece.decode() or "<|end|>", "special": not piece}
            token |= dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
            added.append(token)

    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    spec: Row = {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
    end = {"eos_token": "<|end|>"} if toy.stop_ids else {}
    return Tokenizer(spec, {"tokenizer_class": "PreTrainedTokenizerFast"} | end)


def byte_tokenizer(alphabet: bytes = bytes(range(256))) -> Tokenizer:
    """One token for each byte of `alphabet`, in its order, and then <|end|>."""
    return from_toy(common.Tokenizer(alphabet))
