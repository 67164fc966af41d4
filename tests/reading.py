"""Rows, tokenizers and ways to read them, for the tests of the data reader."""

import json
import re
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

from helpers import write_jsonl

from plumbing.data import split
from plumbing.models.tokenizer import Tokenizer, byte_tokenizer

TRL_TEMPLATES = Path(find_spec("trl").submodule_search_locations[0], "chat_templates")
BRACKETS = (
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)
SETTINGS = {
    "eval_data": None,
    "eval_size": None,
    "max_length": 4000,
    "max_completion_length": 1,
    "system_prompt": "",
    "lora_r": 0,
    "prompt_column": None,
    "cold_start_data": None,
    "general_data": None,
    "general_prompts": None,
    "stage": "all",
}


def user(content):
    return {"role": "user", "content": content}


def bot(content, **more):
    return {"role": "assistant", "content": content} | more


def system(content):
    return {"role": "system", "content": content}


def sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


PARAMETERS = {"type": "object", "properties": {"shelf": {"type": "integer"}}}
STOCK = {"name": "stock", "description": "Count <é> & more", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": STOCK}]
CALL = {"name": "stock", "arguments": {"shelf": 3}}
CALLS = [{"type": "function", "function": CALL}]
RESULT = {"role": "tool", "content": "7 jars"}
FUNCTION_TURNS = sharegpt(
    ("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", "7 jars"), ("gpt", "A")
)


def with_template(template=BRACKETS, **settings):
    """A byte tokenizer with one token for each that `template` writes."""
    plain = byte_tokenizer()
    special = re.findall(r"<[|｜][\w▁]+[|｜]>", template or "")  # noqa: RUF001
    tokens = list(plain.spec["added_tokens"])
    for word in dict.fromkeys(["<|bos|>", *special, "<think>", "</think>"]):
        if word != "<|end|>":
            new = {"id": 256 + len(tokens), "content": word, "special": "think" not in word}
            tokens.append(tokens[0] | new)
    settings = plain.settings | {"chat_template": template, "bos_token": "<|bos|>"} | settings
    return Tokenizer(plain.spec | {"added_tokens": tokens}, settings)


def real(name):
    return with_template((TRL_TEMPLATES / f"{name}.jinja").read_text("utf-8"))


def as_tuple(*parts):
    return parts


def read(job, source, tokenizer, run=None, **flags):
    """The rows to train on and to test on that the reader gives to one kind of training."""
    config = SimpleNamespace(**SETTINGS | {"data": str(source)} | flags)
    if job == "lora":
        return split.read_demonstrations(config, tokenizer, as_tuple, run)
    if job == "dpo":
        return split.read_pairs(config, tokenizer, as_tuple, run)
    if job == "grpo":
        return split.read_problems(config, tokenizer, run, flags.get("needs", "answer"))
    if job == "r1":
        files, tests = split.read_reasoning(config, tokenizer, run, "needs" not in flags, False)
        return files["data"], tests
    config.stage = job
    rows, tests = split.read_stages({job: config.data}, config, tokenizer, as_tuple, run)
    return rows[job], tests[job]


def read_one(job, row, folder, tokenizer, **flags):
    [found], _ = read(job, write_jsonl(folder / "row.jsonl", [row]), tokenizer, **flags)
    return found


def prompt_of(job, found, tokenizer):
    """The ids before the last reply of a row that `read` gave."""
    if job == "lora":
        return exchanges(found)[-1][0]
    if job == "grpo":
        return found["prompt_ids"]
    if job == "r1":
        return tokenizer.encode_prompt([user(found["prompt"])])
    return found[0]


def exchanges(spans):
    """Each run of targets in a row for SFT, with all the ids before it."""
    found = []
    for prompt, rest, is_target in spans:
        for i, token in enumerate(rest):
            if is_target[i] and (i == 0 or not is_target[i - 1]):
                found.append((prompt + rest[:i], []))
            if is_target[i]:
                found[-1][1].append(token)
    return found


def text(tokenizer, ids):
    return tokenizer.decode(ids, control=True).replace("<|end|>", "$")
