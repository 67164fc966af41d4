"""A random model of a given shape, and random rows for it, so that nothing has to be downloaded.

A step's cost depends on the shapes of the weights and the lengths of the rows, not on their values.
"""

import json
import string
from pathlib import Path
from random import Random

import torch

from common import ModelConfig, Row, Transformer, require
from plumbing import files, pretrained
from plumbing.messages import blame
from plumbing.models.configs import parse_config
from plumbing.models.tokenizer import byte_tokenizer

QWEN = {
    "model_type": "qwen2",
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}


def qwen(width: int, inner: int, layers: int, heads: int, **more: int) -> Row:
    sizes = {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }
    return QWEN | sizes | more


SHAPES = {
    "tiny": qwen(width=32, inner=64, layers=2, heads=4, vocab_size=2048),
    "small": qwen(width=256, inner=512, layers=2, heads=4, head_dim=128, vocab_size=8192),
    "qwen2.5-0.5b": qwen(width=896, inner=4864, layers=24, heads=14),
    "qwen2.5-1.5b": qwen(width=1536, inner=8960, layers=28, heads=12),
}
PROMPT_LENGTH = 64  # tokens, at most


def read_shape(name: str) -> ModelConfig:
    """`name` is one of SHAPES, or the path of a model's config.json."""
    if name.lower() in SHAPES:
        return parse_config(dict(SHAPES[name.lower()]))
    known = ", ".join(SHAPES)
    require(Path(name).is_file(), f"the shape {name} is not a config.json, or one of {known}")
    with blame(name):
        return parse_config(files.read_json(Path(name)))


def write_model(shape: str, folder: Path) -> str:
    """Its tokenizer reads bytes. The rest of its vocabulary can be sampled, and spells nothing."""
    config = read_shape(shape)
    tokenizer = byte_tokenizer()
    least = tokenizer.vocab_size
    require(config.vocab_size >= least, f"the shape {shape} needs a vocabulary of {least} or more")
    torch.manual_seed(0)
    pretrained.save(Transformer(config), tokenizer, folder)
    return str(folder)


def letters(rng: Random, most: int) -> str:
    """Between half of `most` tokens and all of them, so that rows differ in length."""
    length = rng.randint(max(1, most // 2), max(1, most))
    return "".join(rng.choices(string.ascii_letters, k=length))


def write_rows(work: str, count: int, tokens: int, file: Path) -> str:
    """Rows with the columns of the work's real data. A row with a reply fits in `tokens`."""
    rng = Random(0)
    prompt_length = min(PROMPT_LENGTH, tokens // 4)
    reply_length = tokens - prompt_length - 2  # which leaves room for a space and the end token
    lines = []
    for _ in range(count):
        if work == "dpo":
            row = {
                "prompt": letters(rng, prompt_length),
                "chosen": letters(rng, reply_length),
                "rejected": letters(rng, reply_length),
            }
        elif work == "lora":
            row = {"mr": letters(rng, prompt_length), "ref": letters(rng, reply_length)}
        else:
            row = {"question": letters(rng, PROMPT_LENGTH)}
        lines.append(json.dumps(row) + "\n")
    file.write_text("".join(lines), "utf-8")
    return str(file)
