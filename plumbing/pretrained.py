"""Load and save models in the Hugging Face layout."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from common import Ids, ModelConfig, Row, Transformer, require
from plumbing.files import read_json, write_json
from plumbing.messages import blame
from plumbing.models import weights
from plumbing.models.configs import FAMILIES, parse_config, stored_config
from plumbing.models.hub import model_file, optional_json
from plumbing.models.tokenizer import Tokenizer

HEAD = "reward_head.safetensors"  # a reward model's head, with the bias that a classifier lacks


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
        config, stored, tokenizer = _open(name)
        require("score.weight" not in stored, "it is a classifier, which writes no text")
        return weights.build(config, stored, lazy), tokenizer


def load_tokenizer(name: str) -> Tokenizer:
    """A model's tokenizer, without its weights."""
    with blame(f"model {name}"):
        return _read_tokenizer(name, optional_json(name, "config.json"))


def save(
    model: Transformer, tokenizer: Tokenizer, folder: Path, score: Tensor | None = None
) -> None:
    """Write a folder that `load` and transformers both open, in fp32."""
    folder.mkdir(parents=True, exist_ok=True)
    weights.write(model, folder / "model.safetensors", score)

    stops = {"eos_token_id": tokenizer.stop_ids or None}
    tied = {"tie_word_embeddings": weights.is_tied(model)}
    write_json(folder / "config.json", stored_config(model.config) | tied | stops)
    write_json(folder / "generation_config.json", tokenizer.generation_config | stops)
    save_tokenizer(tokenizer, folder)


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    write_json(folder / "tokenizer.json", tokenizer.spec)
    write_json(folder / "tokenizer_config.json", tokenizer.settings)


def load_reward_model(name: str, lazy: bool = False) -> tuple[Transformer, Row, Tokenizer]:
    """The body, head and tokenizer of a classifier with one label, or of a model with a HEAD.

    One from another trainer may give its score at another token than the stop token. Its config
    then has `other["reply_ending"]`: the ids that follow a reply's text, in the stop token's place.
    """
    with blame(f"{name} holds no trained reward model"):
        config, stored, tokenizer = _open(name)
        file = model_file(name, HEAD)
        head = load_file(file) if file.exists() else {"bias": torch.zeros(1)}
        if "score.weight" in stored:
            head["weight"] = weights.mapped(*stored.pop("score.weight")).float().clone()
        require("weight" in head, f"it has neither a score.weight nor a {HEAD}")
        require(head["weight"].shape == (1, config.hidden_size), "its head must give one score")

        if not file.exists():  # transformers scores the last token that is not padding
            ending = tokenizer.encode(tokenizer.closing, control=True) or tokenizer.eos_ids
            is_padding = ending[-1:] == [config.other.get("pad_token_id")]
            config.other["reply_ending"] = ending[:-1] if is_padding else ending
        if not config.tie_word_embeddings:  # the output layer is never run, so any values will do
            embedding = "wte.weight" if config.gpt2 else "embed_tokens.weight"
            stored.setdefault("lm_head.weight", stored[embedding])
        return weights.build(config, stored, lazy), head, tokenizer


def save_reward_model(body: Transformer, head: Row, tokenizer: Tokenizer, folder: Path) -> None:
    """Write a folder that `load_reward_model` and AutoModelForSequenceClassification both open."""
    save(body, tokenizer, folder, score=head["weight"])
    save_file({name: weight.detach().cpu() for name, weight in head.items()}, folder / HEAD)

    config = read_json(folder / "config.json")
    config["architectures"] = [f"{FAMILIES[body.config.model_type]}ForSequenceClassification"]
    config |= {"id2label": {0: "reward"}, "label2id": {"reward": 0}}
    vocab = tokenizer.spec["model"]["vocab"] | tokenizer.added
    words = [word for word in vocab if vocab[word] == config.get("pad_token_id")]
    if not words or "reply_ending" not in config:  # with that, it keeps the pad that it came with
        # transformers would skip a stop token that also pads. So pad with another control token,
        # or else with the longest word, whose spelling in the vocabulary no text is likely to hold.
        words = [word for word in vocab if vocab[word] not in tokenizer.stop_ids]
    pad = max(words, key=lambda word: (vocab[word] in tokenizer.control, len(word)))
    write_json(folder / "config.json", config | {"pad_token_id": vocab[pad]})
    settings = tokenizer.settings | {"pad_token": pad, "padding_side": "right"}
    write_json(folder / "tokenizer_config.json", settings)


def _open(name: str) -> tuple[ModelConfig, weights.Stored, Tokenizer]:
    model_file(name, "config.json")  # first, so that a failure of the hub names this file
    adapter = optional_json(name, "adapter_config.json")
    base = adapter.get("base_model_name_or_path")
    require(not adapter, f"it is an adapter: use --model {base} --adapter {name}, or merge it")
    config = parse_config(read_json(model_file(name, "config.json", needed=True)))
    tokenizer = _read_tokenizer(name, config.other)
    return config, weights.find(name), tokenizer


def _read_tokenizer(name: str, config: Row) -> Tokenizer:
    settings = optional_json(name, "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # older models have a file of special tokens
        for key, token in optional_json(name, "special_tokens_map.json").items():
            settings[key] = token["content"] if isinstance(token, dict) else token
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
