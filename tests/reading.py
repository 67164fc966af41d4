"""Rows, tokenizers and ways to read them, for the tests of the data reader."""

import copy
import json
import re
import tempfile
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

from helpers import write_jsonl

import common
from plumbing import Job, data
from plumbing.models.tokenizer import Tokenizer, byte_tokenizer

TRL_TEMPLATES = Path(find_spec("trl").submodule_search_locations[0], "chat_templates")
BRACKETS = (
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)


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


@contextmanager
def open_job(**flags):
    """A job with no model, in a folder that is thrown away."""
    with tempfile.TemporaryDirectory() as folder, mock.patch("os.fsync"):
        config = common.Flags(**{"max_length": 4000} | flags, output_dir=folder, device="cpu")
        with Job("reading", config) as job:
            job.run.config = config
            job.run.begin(config)
            yield job


def part_for(job, kind, source, tokenizer, eval_source=None, **flags):
    """A file, with the reader that one script or one of InstructGPT's stages has for it."""

    def columns(*parts):
        return {part: flags.get(f"{part}_column") for part in parts}

    sampling = {"system": flags.get("system_prompt", ""), "room": 1}
    sampling["needs"] = flags.get("needs", "answer")
    if kind == "lora":
        reader = job.reader(data.Demonstrations, tokenizer, columns=columns("completion"))
    elif kind == "dpo":
        reader = job.reader(data.Pairs, tokenizer, columns=columns("chosen", "rejected"))
    elif kind == "grpo":
        reader = job.reader(data.Problems, tokenizer, columns=columns("answer"), **sampling)
    elif kind == "r1":
        tokenizer.adopt_transcript()
        if flags.get("stage") in ("cold-start", "distill"):
            sampling["needs"] = "completion"
        named = columns("answer", "completion")
        reader = job.reader(data.Reasoning, tokenizer, columns=named, **sampling)
    else:
        needs = {"sft": "reply", "rm": "ranking", "ppo": None}[kind]
        named = columns("completion", "chosen", "rejected")
        reader = job.reader(data.Examples, tokenizer, columns=named, needs=needs, room=1)
    return data.Part(str(source), reader, eval_source=eval_source)


def read(kind, source, tokenizer, eval_data=None, began_in=3, **flags):
    """The rows to train on and to test on that the reader gives to one kind of training."""
    shared = {key: flags[key] for key in flags if key in common.Flags.__dataclass_fields__}
    with open_job(**shared) as job:
        job.run.record["began_in"] = began_in
        if "chat_template_kwargs" in flags:
            tokenizer = copy.copy(tokenizer)
            tokenizer.set_template_kwargs(flags["chat_template_kwargs"])
        parts = {"data": part_for(job, kind, source, tokenizer, eval_data, **flags)}
        if "cold_start_data" in flags:
            traces = flags["cold_start_data"]
            parts["traces"] = part_for(job, kind, traces, tokenizer, **flags, stage="cold-start")
        rows, tests = job.read_parts(parts)
    return rows["data"], tests["data"]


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
