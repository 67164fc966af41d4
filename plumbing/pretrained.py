"""Load and save models in the Hugging Face layout."""

from pathlib import Path

import torch

from common import Ids, Row, Transformer
from plumbing.files import read_json, write_json
from plumbing.messages import blame
from plumbing.models import weights
from plumbing.models.configs import parse_config, stored_config
from plumbing.models.hub import model_file, optional_json
from plumbing.models.tokenizer import Tokenizer


def load(
    name: str, ready: Transformer | None = None, lazy: bool = False
) -> tuple[Transformer, Tokenizer]:
    """A model from a folder or the hub, in fp32 on the CPU, and its tokenizer.

    A `ready` model takes the place of the stored one, whose weights are then not read.
    A `lazy` one has only shapes, until it is placed on a device or sharded.
    """
    if ready is not None:
        return ready, load_tokenizer(name)
    with blame(f"model {name}"):
        config = parse_config(read_json(model_file(name, "config.json", needed=True)))
        tokenizer = _read_tokenizer(name, config.other)
        with torch.device("meta"):  # which allocates nothing
            model = Transformer(config)
        weights.find_weights(name, model)
    if not lazy:
        weights.read_weights(model.parameters())
    return model, tokenizer


def load_tokenizer(name: str) -> Tokenizer:
    """A model's tokenizer, without its weights."""
    with blame(f"model {name}"):
        return _read_tokenizer(name, optional_json(name, "config.json"))


def save(model: Transformer, tokenizer: Tokenizer, folder: Path) -> None:
    """Write a folder that `load` and transformers both open, in fp32."""
    folder.mkdir(parents=True, exist_ok=True)
    weights.write(model, folder / "model.safetensors")

    stops = {"eos_token_id": tokenizer.stop_ids or None}
    write_json(folder / "config.json", stored_config(model.config) | stops)
    write_json(folder / "generation_config.json", tokenizer.generation_config | stops)
    write_json(folder / "tokenizer.json", tokenizer.spec)
    write_json(folder / "tokenizer_config.json", tokenizer.settings)


def _read_tokenizer(name: str, config: Row) -> Tokenizer:
    settings = optional_json(name, "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # older models have a file of special tokens
        for key, token in optional_json(name, "special_tokens_map.json").items():
            settings.setdefault(key, token["content"] if isinstance(token, dict) else token)
    template = model_file(name, "chat_template.jinja")
    if template.exists():
        settings["chat_template"] = template.read_text("utf-8-sig")

    generation_config = optional_json(name, "generation_config.json")
    stop_ids = _eos_ids(config) + _eos_ids(generation_config)
    spec = read_json(model_file(name, "tokenizer.json", needed=True))
    tokenizer = Tokenizer(spec, settings, stop_ids)
    tokenizer.generation_config = generation_config
    return tokenizer


def _eos_ids(config: Row) -> Ids:
    listed = config.get("eos_token_id")
    if isinstance(listed, int):
        return [listed]
    return listed or []
