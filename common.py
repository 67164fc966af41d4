"""The language model that every papertrain script trains, and the plumbing that makes it usable.

Only the first section, the transformer, is needed to follow a paper.
Shapes: B batch, T time, D width, H heads, d width of a head, V vocabulary, N packed tokens.
"""

import csv
import gzip
import json
import os
import re
import sys
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from itertools import chain, product, zip_longest
from pathlib import Path
from typing import Any
from zlib import crc32

import huggingface_hub as hub
import numpy as np
import safetensors.torch
import tiktoken
import torch
import torch.distributed as dist
import torch.nn.functional as F
import tyro
from huggingface_hub.errors import EntryNotFoundError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

Ids = list[int]
Row = dict[str, Any]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor] | None  # (layer, q, k, v): see `attention`

# ---- The transformer ---------------------------------------------------------------------------


@dataclass
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int = 0  # fewer than the query heads in grouped-query attention
    head_dim: int = 0
    max_position_embeddings: int = 1024
    model_type: str = "llama"  # or gpt2, qwen2 (biases on q, k, v), qwen3 (norms on q, k)
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: Row | None = None  # Llama 3's
    tie_word_embeddings: bool = True
    other: Row = field(default_factory=dict)  # the rest of config.json, kept for saving

    def __post_init__(self) -> None:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        self.gpt2 = self.model_type == "gpt2"  # learned positions, LayerNorm, GELU and biases
        self.norm = partial(nn.LayerNorm if self.gpt2 else nn.RMSNorm, eps=self.rms_norm_eps)


def rope_frequencies(config: ModelConfig, device: torch.device) -> Tensor:
    """The angle (d / 2,) by which each pair of a head's channels turns with each position."""
    exponents = torch.arange(0, config.head_dim, 2, device=device) / config.head_dim
    frequencies = 1 / config.rope_theta**exponents
    if scaling := config.rope_scaling:  # Llama 3 slows the slow pairs down, and keeps the fast
        turns = frequencies * scaling["original_max_position_embeddings"] / (2 * np.pi)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling["factor"])
    return frequencies


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1).to(x.dtype)


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention on (B, T, H, d). Sampling and scoring wrap it, in an `Attend` each."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def recomputed(f: Callable[..., Tensor], *args: Any) -> Tensor:
    """f(*args), keeping only args for backward, which works out the rest again."""
    return checkpoint(f, *args, use_reentrant=False) if torch.is_grad_enabled() else f(*args)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda or self.bias is not None or x.shape[:-1].numel() > 64:
            return super().forward(x)
        # With the few rows of a decoding step, a CPU is up to twice as fast at (W x^T)^T as x W^T.
        return (self.weight @ x.reshape(-1, x.size(-1)).T).T.contiguous().view(*x.shape[:-1], -1)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.head_dim = layer, config.head_dim
        width, d, bias = config.hidden_size, config.head_dim, config.model_type in ("gpt2", "qwen2")
        self.q_proj = Linear(width, config.num_attention_heads * d, bias)
        self.k_proj = Linear(width, config.num_key_value_heads * d, bias)
        self.v_proj = Linear(width, config.num_key_value_heads * d, bias)
        self.o_proj = Linear(config.num_attention_heads * d, width, bias=config.gpt2)
        self.q_norm = config.norm(d) if config.model_type == "qwen3" else None
        self.k_norm = config.norm(d) if config.model_type == "qwen3" else None

    def forward(self, x: Tensor, rope: list[Tensor], attend: Attend) -> Tensor:
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (p(x).unflatten(-1, (-1, self.head_dim)) for p in projections)  # (B, T, H, d)
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q.type_as(x)).type_as(v), self.k_norm(k.type_as(x)).type_as(v)
        if rope:
            q, k = rotate(q, *rope), rotate(k, *rope)
        out = attend(self.layer, q, k, v) if attend else attention(q, k, v)
        return self.o_proj(out.flatten(2))  # (B, T, D)


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.gate_proj = None if config.gpt2 else Linear(width, inner, bias=False)
        self.up_proj = Linear(width, inner, bias=config.gpt2)
        self.down_proj = Linear(inner, width, bias=config.gpt2)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate_proj is None:
            return self.down_proj(F.gelu(self.up_proj(x), approximate="tanh"))
        gate, up = self.gate_proj(x), self.up_proj(x)  # SwiGLU is cheap to redo, and big to keep
        return recomputed(lambda gate, up: self.down_proj(F.silu(gate) * up), gate, up)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.input_layernorm = config.norm(config.hidden_size)
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = config.norm(config.hidden_size)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, rope: list[Tensor], attend: Attend) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rope, attend)
        return x + self.mlp(self.post_attention_layernorm(x))


class Transformer(nn.Module):
    """GPT-2, Llama, Qwen2 or Qwen3. It has no dropout, so a sequence always scores the same."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.mixed_precision, self.gradient_checkpointing = config, False, False
        width, context = config.hidden_size, config.max_position_embeddings
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.embed_positions = nn.Embedding(context, width) if config.gpt2 else None
        self.layers = nn.ModuleList(Block(config, i) for i in range(config.num_hidden_layers))
        self.norm = config.norm(width)
        self.lm_head = Linear(width, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.embed_tokens.weight
        for matrix in (weight for weight in self.parameters() if weight.dim() == 2):
            nn.init.normal_(matrix, std=0.8 / width**0.5)

    def forward(self, ids: Tensor, at: Tensor | None = None, attend: Attend = None) -> Tensor:
        """Ids (B, T) -> states (B, T, D). Give `logits` only those that predict something."""
        at = torch.arange(ids.size(1), device=ids.device) if at is None else at  # the positions
        x, rope = self.embed_tokens(ids), []
        if self.embed_positions:
            x = x + self.embed_positions(at)
        else:
            angles = at[..., None, None] * rope_frequencies(self.config, ids.device)
            rope = [angles.cos(), angles.sin()]  # (B, T, 1, d / 2)
        with self.autocast():
            for block in self.layers:
                run = partial(recomputed, block) if self.gradient_checkpointing else block
                x = run(x, rope, attend)
        return self.norm(x)

    def logits(self, states: Tensor) -> Tensor:
        with self.autocast(not self.config.gpt2):  # GPT-2's lie near -100, where bf16 steps by 0.5
            return self.lm_head(states).float()  # (..., V)

    def autocast(self, allow: bool = True) -> torch.autocast:
        """Matrix products may run in bf16. Weights stay fp32, or small updates would round away."""
        return torch.autocast(self.device.type, torch.bfloat16, self.mixed_precision and allow)

    @property
    def device(self) -> torch.device:
        return self.embed_tokens.weight.device


# ---- Reading files, and users' mistakes --------------------------------------------------------


class UserError(Exception):
    """A mistake in the flags or files. `launch` prints it as one line, with no traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@contextmanager
def blame(what: object) -> Iterator[None]:
    """Whatever goes wrong inside, report it as a UserError about `what`."""
    try:
        yield
    except Exception as error:
        why = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        why = "not UTF-8 text; save it as UTF-8" if type(error) is UnicodeDecodeError else why
        raise UserError(f"{what}: {' '.join(why.split())[:400]}") from error


def read_json(path: Path, optional: bool = False) -> Any:
    with blame(path.name):
        return {} if optional and not path.exists() else json.loads(path.read_text("utf-8-sig"))


def write_json(path: Path, value: Any) -> None:
    path.with_suffix(".tmp").write_text(json.dumps(value, indent=2, default=str) + "\n", "utf-8")
    path.with_suffix(".tmp").replace(path)  # so that a kill or a full disk leaves the old file


def read_rows(source: str, columns: Sequence[str], whole: bool = False) -> list[Row]:
    """A file's rows, or the hub's NAME[:CONFIG[:SPLIT]]. A .txt has one a line, unless `whole`."""
    kind = Path(source.lower().removesuffix(".gz")).suffix
    with blame(source):
        if kind in (".jsonl", ".json", ".csv", ".tsv", ".txt"):
            opener = gzip.open if source.lower().endswith(".gz") else open
            with opener(source, "rt", encoding="utf-8-sig") as file:
                lines = [file.read()] if whole and kind == ".txt" else list(file)
            rows = parse_rows(lines, kind, columns)
        else:
            import datasets

            name, subset, split = [*source.split(":"), None, None][:3]
            if kind == ".parquet":
                rows = datasets.Dataset.from_parquet(source).to_list()
            else:
                require(not Path(source).is_file(), "not .jsonl, .json, .csv, .tsv, .txt, .parquet")
                rows = datasets.load_dataset(name, subset or None, split=split or "train").to_list()
        require(all(isinstance(row, dict) for row in rows), "a row is not an object with columns")
        rows = [{key.strip().lower(): value for key, value in row.items()} for row in rows]
        rows = [row for row in rows if any(v is not None and str(v).strip() for v in row.values())]
        require(rows, "it has no rows")
    return rows


def parse_rows(lines: list[str], kind: str, columns: Sequence[str]) -> list[Row]:
    if kind == ".txt":
        return [{"text": line.removesuffix("\n")} for line in lines]
    if kind in (".json", ".jsonl"):
        if "".join(lines).lstrip().startswith("["):
            return json.loads("".join(lines))
        numbered = enumerate((line.strip() or "{}" for line in lines), 1)
        return [blame(f"line {number}")(json.loads)(line) for number, line in numbered]

    # A table's header and separator are the line and the character that show most of `columns`.
    csv.field_size_limit(2**30)
    tries = product(range(min(20, len(lines))), "\t,;" if kind == ".tsv" else ",;\t")
    split = {(i, mark): next(csv.reader([lines[i]], delimiter=mark)) for i, mark in tries}
    headers = {key: [cell.strip().lower() for cell in cells] for key, cells in split.items()}
    start, mark = max(headers, key=lambda k: len({*headers[k]} & {*columns}), default=(0, ","))
    header = headers.get((start, mark), [])
    require(all(header.count(name) < 2 for name in columns), f"a column repeats in {header}")
    rows, reader = [], csv.reader(lines[start + 1 :], delimiter=mark, strict=True)
    for cells in reader:
        extra = f"line {start + 1 + reader.line_num} has more cells than the header {header}"
        require(not "".join(cells[len(header) :]).strip(), extra)
        rows.append({name: cell for name, cell in zip_longest(header, cells) if name})
    return rows


# ---- The tokenizer -----------------------------------------------------------------------------

# tokenizer.json spells each byte as a visible character: itself if it is one, else from U+0100 on.
BYTE_OF = {chr(byte): byte for byte in [*range(33, 127), *range(161, 173), *range(174, 256)]}
BYTE_OF |= {chr(256 + i): byte for i, byte in enumerate([*range(33), *range(127, 161), 173])}
BREAK = "\ud800"  # no UTF-8 text holds this; put inside a control token, it makes it plain text


def split_pattern(spec: Row) -> str:
    """The one regular expression that cuts text into words as tokenizer.json's steps do."""
    words = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?[^\s\p{L}\p{N}]+|"
    steps = spec.get("pre_tokenizer") or {}
    match steps.get("pretokenizers", [steps]) if "merges" in spec["model"] else None:
        case [{"type": "ByteLevel", "add_prefix_space": False}]:  # GPT-2
            return words + r" ?\p{N}+|\s+(?!\S)|\s+"
        case [{"individual_digits": True}, {"type": "ByteLevel", "add_prefix_space": False}]:
            return words + r"\p{N}|\s+(?![^\s\p{N}])|\s+"  # SmolLM2 first sets each digit apart
        case [{"pattern": {"Regex": regex}}, {"type": "ByteLevel", "use_regex": False}]:
            return regex  # Llama 3 and Qwen
    raise UserError("tokenizer.json is not byte-level BPE as in GPT-2, SmolLM2, Llama 3 or Qwen")


class Tokenizer:
    """Byte-level BPE by tiktoken, from the contents of tokenizer.json and tokenizer_config.json."""

    def __init__(self, spec: Row, settings: Row, stop_ids: Iterable[int] = ()) -> None:
        self.spec, self.settings, pattern = spec, settings, split_pattern(spec)
        normalizer = spec.get("normalizer") or {}
        self.forms = [s["type"] for s in normalizer.get("normalizers", [normalizer]) if s]
        require({*self.forms} <= {"NFC"}, f"the normalizers {self.forms} are not supported")
        self.added = {token["content"]: token["id"] for token in spec["added_tokens"]}
        self.control = {token["id"] for token in spec["added_tokens"] if token["special"]}
        longest_first = map(re.escape, sorted(self.added, key=len, reverse=True))
        self.added_regex = re.compile(f"({'|'.join(longest_first) or '(?!)'})")

        vocab = {word: i for word, i in spec["model"]["vocab"].items() if word not in self.added}
        ranks = {bytes(BYTE_OF[char] for char in word): i for word, i in vocab.items()}
        self.bytes = {i: word for word, i in ranks.items()}
        self.bytes |= {i: word.encode() for word, i in self.added.items()}
        self.vocab_size = max(self.bytes) + 1
        # tiktoken needs all 256 bytes. Those that the vocabulary lacks get ids that we then drop.
        ranks = {bytes([byte]): self.vocab_size + byte for byte in range(256)} | ranks
        self.bpe = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})

        post = spec.get("post_processor") or {}
        firsts = [step["single"][0] for step in post.get("processors", [post]) if "single" in step]
        self.bos = [self.added[t["SpecialToken"]["id"]] for t in firsts if "SpecialToken" in t]
        named = {key: settings.get(key) or "" for key in ("bos_token", "eos_token")}
        named = {key: t if isinstance(t, str) else t["content"] for key, t in named.items()}
        self.template, closing = None, ""
        if source := settings.get("chat_template"):
            jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
            jinja.globals["raise_exception"] = partial(require, False)
            self.template = jinja.from_string(source, named)
            turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\0"}]
            closing = self.template.render(messages=turns).split("\0")[-1]
        # A reply ends as the template ends one (train on that, the first), or on any listed EOS.
        ends = [i for i in self.encode(closing + named["eos_token"], True) if i in self.control]
        self.stop_ids = list(dict.fromkeys([*ends[:1], *ends[-1:], *stop_ids]))

    @blame("a text could not be tokenized")
    def encode(self, text: str, control: bool = False) -> Ids:
        """Adds no BOS or EOS. Text that spells a control token stays text, unless `control`."""
        ids: Ids = []
        for piece in self.added_regex.split(text if control else self.escape(text)):
            plain = piece.replace(BREAK, "")
            plain = unicodedata.normalize("NFC", plain) if self.forms else plain
            ids += [self.added[piece]] if piece in self.added else self.bpe.encode(plain)
        return [i for i in ids if i < self.vocab_size]

    def escape(self, text: str) -> str:
        pieces = self.added_regex.split(text)
        return "".join(BREAK.join(p) if self.added.get(p) in self.control else p for p in pieces)

    def encode_prompt(self, prompt: str | list[Row], system: str = "") -> Ids:
        """A string or role/content messages, as the ids after which the model's reply begins."""
        turns = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
        typed = all(isinstance(t, dict) and isinstance(t.get("content"), str) for t in turns)
        require(typed and turns and turns[-1]["content"].strip(), "the prompt is empty or not text")
        if system and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": system}, *turns]
        if self.template:
            safe = [turn | {"content": self.escape(turn["content"])} for turn in turns]
            text = self.template.render(messages=safe, add_generation_prompt=True)
            return self.encode(text, control=True)
        if isinstance(prompt, str):
            return self.bos + self.encode("\n\n".join(turn["content"] for turn in turns))
        lines = [f"{turn['role'].title()}: {turn['content']}\n\n" for turn in turns]
        return self.bos + self.encode("".join(lines) + "Assistant:")

    def decode(self, ids: Ids, control: bool = False) -> str:
        pieces = [self.bytes.get(i, b"") for i in ids if control or i not in self.control]
        return b"".join(pieces).decode(errors="replace")


def byte_tokenizer(alphabet: bytes = bytes(range(256))) -> Tokenizer:
    """One token for each byte of `alphabet`, in its order, and then <|end|>."""
    vocab = {char: alphabet.index(byte) for char, byte in BYTE_OF.items() if byte in alphabet}
    end = {"id": len(vocab), "content": "<|end|>", "special": True}
    end |= dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    spec = {"version": "1.0", "added_tokens": [end], "pre_tokenizer": level, "decoder": level}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>"}
    return Tokenizer(spec | {"model": {"type": "BPE", "vocab": vocab, "merges": []}}, settings)


# ---- Checkpoints in the Hugging Face layout ----------------------------------------------------

ARCHITECTURES = {"gpt2": "GPT2LMHeadModel", "llama": "LlamaForCausalLM"}
ARCHITECTURES |= {"qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
FIXED = dict(hidden_act="silu", activation_function="gelu_new", scale_attn_weights=True)
FIXED |= dict.fromkeys(["attention_bias", "mlp_bias", "use_sliding_window"], False)
FIXED |= dict.fromkeys(["scale_attn_by_inverse_layer_idx", "quantization_config"], False)
# Our names are Llama's. These are GPT-2's for the same settings and modules.
GPT2 = dict(hidden_size="n_embd", intermediate_size="n_inner", num_hidden_layers="n_layer")
GPT2 |= dict(num_attention_heads="n_head", max_position_embeddings="n_positions", layers="h")
GPT2 |= dict(rms_norm_eps="layer_norm_epsilon", embed_tokens="wte", embed_positions="wpe")
GPT2 |= dict(input_layernorm="ln_1", post_attention_layernorm="ln_2", norm="ln_f", self_attn="attn")
GPT2 |= dict(q_proj="c_attn", k_proj="c_attn", v_proj="c_attn", o_proj="c_proj")
GPT2 |= dict(up_proj="c_fc", down_proj="c_proj")


def parse_config(raw: Row) -> ModelConfig:
    kind = raw.get("model_type")
    require(kind in ARCHITECTURES, f"model_type {kind} is not one of {', '.join(ARCHITECTURES)}")
    for key in raw.keys() & FIXED:  # settings of which we implement one value only
        require((raw[key] or False) == FIXED[key], f"{key} = {raw[key]} is not supported")
    # transformers 5 gathers in rope_parameters what version 4 kept in rope_theta and rope_scaling.
    rope = raw.pop("rope_parameters", None) or raw.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    require(rope_type in ("default", "llama3"), f"RoPE type {rope_type} is not supported")
    raw["rope_theta"] = rope.pop("rope_theta", raw.get("rope_theta", 10000.0))
    raw["rope_scaling"] = rope if rope_type == "llama3" else None
    raw.setdefault("tie_word_embeddings", kind == "gpt2")
    if kind == "gpt2":
        raw["n_inner"] = raw.get("n_inner") or 4 * raw["n_embd"]
        raw |= {ours: raw[theirs] for ours, theirs in GPT2.items() if theirs in raw}
    ours = {f.name: raw.pop(f.name) for f in fields(ModelConfig) if f.name in raw}
    return ModelConfig(**ours, other=raw)


def stored_name(model: Transformer, name: str) -> str:
    in_gpt2 = "transformer." + ".".join(GPT2.get(part, part) for part in name.split("."))
    return name if "lm_head" in name else in_gpt2 if model.config.gpt2 else f"model.{name}"


def stored_weights(model: Transformer) -> dict[str, list[Tensor]]:
    """Each tensor of a checkpoint, as the views of our weights that lie side by side in it."""
    stored: dict[str, list[Tensor]] = {}
    for name, weight in model.named_parameters():  # a tied head is not listed again
        owner, _, kind = name.rpartition(".")
        if fold := getattr(model.get_submodule(owner), f"saved_{kind}", None):
            weight = fold()  # a layer that a script changed has a saved_weight() that folds it in
        if kind in ("weight", "bias"):  # GPT-2 fuses q, k and v, and transposes its projections
            view = weight.t() if model.config.gpt2 and "_proj" in name else weight
            stored.setdefault(stored_name(model, name), []).append(view.detach())
    return stored


def model_file(model: str, name: str, needed: bool = False) -> Path:
    """Where a model's file is, or would be. The hub is asked by name: a mirror may list none."""
    excused = [] if needed else [EntryNotFoundError]
    with blame("no such folder, and the hub did not give it"), suppress(*excused):
        return Path(model, name) if Path(model).is_dir() else Path(hub.hf_hub_download(model, name))
    return Path(model, name)


def load(name: str) -> tuple[Transformer, Tokenizer]:
    """A model from a folder or the hub, in fp32 on the CPU, and its tokenizer."""
    with blame(f"model {name}"):
        file = partial(model_file, name)
        config = parse_config(read_json(file("config.json", needed=True)))
        settings = read_json(file("tokenizer_config.json"), optional=True)
        if (template := file("chat_template.jinja")).exists():
            settings["chat_template"] = template.read_text("utf-8-sig")
        listed = config.other, read_json(file("generation_config.json"), optional=True)
        ends = np.hstack([some.get("eos_token_id", []) for some in listed])  # each one, or a list
        stop_ids = [int(i) for i in ends if i is not None]
        tokenizer = Tokenizer(read_json(file("tokenizer.json", True)), settings, stop_ids)

        with torch.device("meta"):  # do not draw weights only to overwrite them
            model = Transformer(config).to_empty(device="cpu")
        if config.tie_word_embeddings:
            model.lm_head.weight = model.embed_tokens.weight
        wanted, whole = stored_weights(model), file("model.safetensors")
        index = {} if whole.exists() else read_json(file(f"{whole.name}.index.json"), optional=True)
        for shard in {*index["weight_map"].values()} if index else [whole.name]:
            for key, tensor in safetensors.torch.load_file(file(shard, needed=True)).items():
                views = wanted.pop(key, None) or wanted.pop(f"transformer.{key}", [])
                for view, part in zip(views, tensor.chunk(len(views) or 1, -1), strict=False):
                    require(view.shape == part.shape, f"{key} does not fit config.json")
                    view.copy_(part)
        require(not wanted, f"no safetensors file holds {next(iter(wanted), '')}")
    return model, tokenizer


def save(model: Transformer, tokenizer: Tokenizer, folder: Path) -> None:
    """Write a folder that `load` and transformers both open, in fp32."""
    folder.mkdir(parents=True, exist_ok=True)
    weights = {key: torch.cat(vs, -1).cpu().float() for key, vs in stored_weights(model).items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    raw, stops = asdict(model.config), {"eos_token_id": tokenizer.stop_ids or None}
    if model.config.gpt2:
        raw = {GPT2.get(key, key): value for key, value in raw.items() if "rope" not in key}
    raw = raw.pop("other") | raw | stops | {"architectures": [ARCHITECTURES[raw["model_type"]]]}
    write_json(folder / "config.json", raw | {"dtype": "float32", "torch_dtype": "float32"})
    write_json(folder / "generation_config.json", stops)
    write_json(folder / "tokenizer.json", tokenizer.spec)
    write_json(folder / "tokenizer_config.json", tokenizer.settings)


# ---- Sampling and scoring ----------------------------------------------------------------------


def pad(rows: Sequence[Sequence[int]], value: int) -> Tensor:
    return torch.tensor(list(zip_longest(*rows, fillvalue=value))).T.contiguous()


@torch.no_grad()
def generate(
    model: Transformer,
    prompts: Sequence[Ids],
    seeds: Sequence[Any],  # an int or a tuple of ints a prompt; its samples depend on nothing else
    stop_ids: Ids,
    max_new_tokens: int,
    temperature: float = 1.0,  # 0 is greedy
    samples: int = 1,
) -> list[Ids]:
    """`samples` completions of each prompt in turn. One that ended includes its stop token."""
    ids, device = pad(prompts, 0).to(model.device), model.device
    lengths, width = torch.tensor([len(prompt) for prompt in prompts], device=device), ids.size(1)
    draws = [np.random.default_rng(s).random((samples, max_new_tokens), np.float32) for s in seeds]
    uniform = torch.from_numpy(np.concatenate(draws)).to(device)
    cache = []  # a layer's keys and values (2, B, H, T, d): the padded prompts, then the new tokens

    def prefill(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:  # once for all the samples
        roomy = F.pad(torch.stack([k, v]).transpose(2, 3), (0, 0, 0, max_new_tokens))
        cache.append(roomy.repeat_interleave(samples, dim=1))
        return attention(q, k, v)

    def decode(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = cache[layer][:, :, :, : mask.size(-1)]
        keys[:, :, -1], values[:, :, -1] = k[:, 0], v[:, 0]
        shared = q.view(len(q), k.size(2), -1, k.size(3))  # heads that share keys read them once
        return F.scaled_dot_product_attention(shared, keys, values, mask).reshape(q.shape)

    completions: list[Ids] = [[] for _ in uniform]
    rows = list(range(len(completions)))  # the completion that each row of the cache extends
    with model.autocast():  # one context for the whole loop, so that weights are cast once
        states = model(ids, None, prefill)[range(len(ids)), lengths - 1]
        states, lengths = states.repeat_interleave(samples, 0), lengths.repeat_interleave(samples)
        for t in range(max_new_tokens):
            logits = model.logits(states)
            if temperature == 0:
                tokens = logits.argmax(-1)
            else:  # the first token at which the cumulative probability passes the uniform draw
                cdf = (logits / temperature).softmax(-1).cumsum(-1)
                tokens = (cdf[:, :-1] <= uniform[rows, t, None] * cdf[:, -1:]).sum(-1)
            for row, token in zip(rows, tokens.tolist(), strict=True):
                if t == 0 or completions[row][-1] not in stop_ids:
                    completions[row].append(token)
            going = [i for i, row in enumerate(rows) if completions[row][-1] not in stop_ids]
            if not going or t + 1 == max_new_tokens:
                break
            if len(going) <= 0.75 * len(rows):  # enough rows have ended to pay for a copy
                rows, tokens, lengths = [rows[i] for i in going], tokens[going], lengths[going]
                for layer in range(len(cache)):
                    cache[layer] = cache[layer][:, going].contiguous()
            slots = torch.arange(width + t + 1, device=device)
            mask = (slots < lengths[:, None, None, None]) | (slots >= width)  # hide the padding
            states = model(tokens[:, None], lengths[:, None] + t, decode)[:, 0]
    return completions


def completion_states(model: Transformer, prompts: Sequence[Ids], tails: Sequence[Ids]) -> Tensor:
    """States (B, 1 + T, D) at each prompt's last token and along the tail that follows it.

    The model runs on one packed sequence, with no padding and a shared prompt only once.
    Attention alone unpacks it into rows, so it needs no mask and its cost is linear in B.
    For the rows ab|c and ab|de, `cells` is [[0, 1, 2, 0], [0, 1, 6, 7]], and we run abcde.
    """
    ids = pad([prompt + tail for prompt, tail in zip(prompts, tails, strict=True)], 0)
    cells = torch.arange(ids.numel()).view_as(ids)  # for each cell, the cell that stands in for it
    for row, (prompt, tail) in enumerate(zip(prompts, tails, strict=True)):
        cells[row, : len(prompt)] = cells[prompts.index(prompt), : len(prompt)]
        cells[row, len(prompt) + len(tail) :] = 0
    pack, unpack = (index.to(model.device) for index in cells.unique(return_inverse=True))

    def take(x: Tensor, index: Tensor) -> Tensor:  # (1, N, ...) -> (B, T, ...)
        return x.squeeze(0).index_select(0, index.flatten()).unflatten(0, index.shape)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = attention(take(q, unpack), take(k, unpack), take(v, unpack))
        return out.flatten(0, 1).index_select(0, pack)[None]

    states = model(ids.to(model.device).flatten()[None, pack], pack[None] % ids.size(1), attend)
    at = [list(range(len(p) - 1, len(p) + len(t))) for p, t in zip(prompts, tails, strict=True)]
    return take(states, unpack.gather(1, pad(at, 0).to(model.device)))


def token_logps(model: Transformer, states: Tensor, targets: Tensor) -> Tensor:
    """States (N, D) -> log p(target), (N,). Logits past 128 MB go in chunks, redone in backward."""
    if len(states) <= (size := 2**25 // model.config.vocab_size):
        return -F.cross_entropy(model.logits(states), targets, reduction="none")
    chunks = zip(states.split(size), targets.split(size), strict=True)
    return torch.cat([recomputed(token_logps, model, *chunk) for chunk in chunks])


def completion_logps(
    model: Transformer, prompts: Sequence[Ids], completions: Sequence[Ids], temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Each completion token's log-probability (B, T), 0 on padding, and the real tokens' mask."""
    mask = (targets := pad(completions, -1).to(model.device)) >= 0
    states = completion_states(model, prompts, [ids[:-1] for ids in completions])[mask]  # (N, D)
    logps = token_logps(model, states / temperature, targets[mask])  # the head is linear
    return logps.new_zeros(mask.shape).masked_scatter(mask, logps), mask


# ---- Batches, ranks and the output folder ------------------------------------------------------


def batch_at(rows: Sequence[Any], step: int, size: int, seed: int) -> list[Any]:
    """The batch of step 1, 2, ..., from epochs that are each shuffled afresh. It keeps no state."""
    places = [divmod(i, len(rows)) for i in range((step - 1) * size, step * size)]
    orders = {e: np.random.default_rng([seed, e]).permutation(len(rows)) for e in dict(places)}
    return [rows[orders[epoch][i]] for epoch, i in places]


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def say(text: str) -> None:
    if rank() == 0:
        encoding = sys.stdout.encoding or "utf-8"  # a terminal may not have a model's characters
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding))


def my_chunks(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    """This rank's stretch of `items`, `size` at a time. A later rank may get none."""
    share = len(items) / (dist.get_world_size() if dist.is_initialized() else 1)
    mine = items[int(np.ceil(share * rank())) : int(np.ceil(share * (rank() + 1)))]
    return [mine[i : i + size] for i in range(0, len(mine), size)]


def share_out(work: Callable[[Any], Any], items: Sequence[Any], size: int = 1) -> list:
    """Each rank does `work` on its chunks of `items`, and all get all the results, in order."""
    try:
        results = [result for chunk in my_chunks(items, size) for result in work(chunk) or []]
    except UserError as error:  # every rank must hear of it, or the others would wait for ever
        results = [error]
    if dist.is_initialized():
        dist.all_gather_object(gathered := [results] * dist.get_world_size(), results)
        results = list(chain(*gathered))
    if errors := [result for result in results if isinstance(result, UserError)]:
        raise errors[0]
    return results


def pick_device(name: str) -> torch.device:
    """The default, auto, is CUDA where there is one. Rank i of a node takes its GPU i."""
    with blame(f"--device {name} cannot be used"):
        if name in ("auto", "cuda") and torch.cuda.is_available():
            torch.cuda.set_device(name := f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        return torch.zeros(1, device=name.replace("auto", "cpu")).device


def place(model: Transformer, device: torch.device | None, config: Any) -> Transformer:
    """Apply --dtype, --gradient-checkpointing and --compile, and move the model to any `device`."""
    model.mixed_precision = config.dtype == "bfloat16"
    model.gradient_checkpointing = config.gradient_checkpointing
    for block in model.layers if config.compile else []:
        block.get_submodule("mlp").compile(dynamic=True)  # attention's shapes change too often
    for weight in model.to(device).parameters() if device and dist.is_initialized() else []:
        dist.broadcast(weight.detach(), src=0)  # new ones, such as adapters, may differ by rank
    return model.to(device).eval()  # no dropout, even in modules that a user added


class OutputFolder:
    """Where a run leaves its log, checkpoint and summary. Every rank reads; rank 0 writes."""

    FORMAT, outermost = 1, ""  # the checkpoint's version; the run that any stages are inside
    MUTABLE = "output_dir|resume|(max|save|eval)_steps|.+_batch_.+|device|dtype|compile|fsdp|grad.+"

    def __init__(self, config: Any, script: str) -> None:
        new = f"runs/{script}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        path = Path(config.output_dir or new)
        results = chain(*map(path.glob, ["metrics.jsonl", "checkpoint/*", "model/*"]))
        used = any(file.stat().st_size for file in results)
        require(config.resume or not used, f"{path} already holds a run: --resume, or use another")
        require(not config.resume or (path / "settings.json").exists(), f"{path} holds no run")
        self.path = share_out(list, [path])[0]  # rank 0's choice
        OutputFolder.outermost = OutputFolder.outermost or str(self.path)
        self.checkpoint, self.started = self.path / "checkpoint" / "state.pt", time.perf_counter()

    def start(self, config: Any) -> Row:
        """Record the settings. Returns what was last given to `save`, or {} for a new run."""
        self.config, state = json.loads(json.dumps(asdict(config), default=str)), {}  # no tuples
        files = [(k, Path(v)) for k, v in self.config.items() if os.path.isfile(str(v))]
        self.pin = self.config | {k: f"{f} unedited, CRC {crc32(f.read_bytes())}" for k, f in files}
        if self.checkpoint.exists():
            with blame(self.checkpoint):  # mapped, so that a node's ranks share one copy
                state = torch.load(self.checkpoint, "cpu", weights_only=True, mmap=os.name != "nt")
                require(state["format"] <= self.FORMAT, "a newer papertrain wrote it")
            for key, old in state["config"].items():
                same = self.pin[key] == old or re.fullmatch(self.MUTABLE, key)
                require(same, f"--resume: this run began with --{key.replace('_', '-')} {old}")
        self.history: list[Row] = state.get("history", [])  # any later steps will run again
        if rank() == 0:
            self.checkpoint.parent.mkdir(parents=True, exist_ok=True)
            write_json(self.path / "settings.json", self.config)
            lines = [json.dumps(record) + "\n" for record in self.history]
            (self.path / "metrics.jsonl").write_text("".join(lines), "utf-8")
        return state

    def log(self, record: Row) -> None:
        self.history.append(record)
        if rank() == 0:
            with open(self.path / "metrics.jsonl", "a", encoding="utf-8") as file:
                print(json.dumps(record), file=file)

    def save(self, **state: Any) -> None:
        """Write beside the last checkpoint and rename, so that a kill leaves one or the other."""
        if rank() == 0:
            state |= {"format": self.FORMAT, "config": self.pin, "history": self.history}
            torch.save(state, self.checkpoint.with_suffix(".tmp"))
            self.checkpoint.with_suffix(".tmp").replace(self.checkpoint)

    def finish(self, before: Row, after: Row, **more: Any) -> Row:
        """Write summary.json, and print the held-out figures."""
        peak = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else None
        if peak is None and sys.platform != "win32":
            from resource import RUSAGE_SELF, getrusage

            peak = getrusage(RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        summary = {"config": self.config, "before": before, "after": after, **more}
        summary |= {"seconds": time.perf_counter() - self.started, "peak_memory_bytes": peak}
        if rank() == 0:
            write_json(self.path / "summary.json", summary)
        table = "".join(f"{key:<28}{before[key]:>10.3f}{after[key]:>10.3f}\n" for key in after)
        table = table and f"{'held out':<28}{'before':>10}{'after':>10}\n{table}"
        say(f"\n{table}\n{summary['seconds']:.0f} s. Results are in {self.path}")
        return summary


def launch(train: Callable[[Any], object], config_type: Any) -> None:
    """Make flags of a Config's fields and train. With --resume, flags default to the run's own."""
    memory = "out of memory: see --micro-batch-size, --max-length and --gradient-checkpointing"
    mishaps = {"(out of|allocate) memory": memory, "No space|unexpected pos": "the disk is full"}
    try:
        config = tyro.cli(config_type)
        if config.resume and config.output_dir:
            with blame(f"--resume: {config.output_dir} holds no run of this script"):
                saved = read_json(Path(config.output_dir, "settings.json"))
                saved = {key: tuple(v) if type(v) is list else v for key, v in saved.items()}
                config = tyro.cli(config_type, default=config_type(**saved))
        train(config)
    except KeyboardInterrupt:
        sys.exit(f"Stopped. To go on: --resume --output-dir {OutputFolder.outermost}")
    except Exception as error:  # libraries have their own types for mishaps, so go by their words
        advice = [text for words, text in mishaps.items() if re.search(words, repr(error))]
        if not advice and not isinstance(error, UserError | OSError):
            raise
        sys.exit(f"error: {advice[0] if advice else error}")
    if dist.is_initialized():  # not after a failure, when it could wait for ranks that wait for us
        dist.barrier()  # gloo can abort a rank that exits straight after sending a tensor
        dist.destroy_process_group()
