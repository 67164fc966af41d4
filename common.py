"""The language model that every papertrain script trains, and what a training step asks of it.

    The transformer      Transformer                   GPT-2, Llama, Qwen2 and Qwen3
    Sampling             generate                      with a KV cache
    Log-probabilities    completion_logps              on packed rows
    A step               micro_batches, take_step      the same gradient on any number of ranks
    A run                Flags, Run                    settings, steps and their metrics
    For the demos        Tokenizer, hold_out

A script and this file need only torch and numpy.

Shapes: B rows, T tokens per row, N tokens in all, D width, H heads, d width of a head,
V vocabulary.
"""

import copy
import math
import os
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import timedelta
from functools import lru_cache
from itertools import groupby, zip_longest
from random import Random
from typing import Annotated, Any, Literal, TypeVar, get_args, get_type_hints

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Ids = list[int]  # a text, as token ids
Row = dict[str, Any]  # a row of data, or a step's metrics
Model = TypeVar("Model", bound=nn.Module)
Reward = Callable[..., list]  # as in TRL: (completions, prompts, **columns) -> a score for each

# Attention is the only place where tokens meet. So the KV cache and packing, further down, each
# change that alone: they give the model a function (layer, q, k, v) to call in its place.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor] | None

# ---- The transformer ---------------------------------------------------------------------------


@dataclass
class ModelConfig:
    """A model's shape, under the names that a Llama's config.json has."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int = 0  # fewer than the query heads in grouped-query attention
    head_dim: int = 0  # 0 divides the width among the heads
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

    def norm(self, width: int) -> nn.Module:
        kind = nn.LayerNorm if self.gpt2 else nn.RMSNorm
        return kind(width, eps=self.rms_norm_eps)


def rope_frequencies(config: ModelConfig, device: torch.device) -> Tensor:
    """The angle (d / 2,) by which each pair of a head's channels turns with each position."""
    exponents = torch.arange(0, config.head_dim, 2, device=device) / config.head_dim
    frequencies = 1 / config.rope_theta**exponents
    scaling = config.rope_scaling
    if not scaling:
        return frequencies

    # Llama 3 stretches its context: it slows the slow pairs down, and keeps the fast ones.
    turns = frequencies * scaling["original_max_position_embeddings"] / (2 * math.pi)
    low = scaling["low_freq_factor"]
    high = scaling["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return frequencies * (kept + (1 - kept) / scaling["factor"])


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE: with q and k each turned by its position, q . k depends on their distance alone."""
    a, b = x.chunk(2, dim=-1)  # a channel of the first half is paired with one of the second
    return (x * cos + torch.cat([-b, a], dim=-1) * sin).type_as(x)


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """softmax(q k^T / sqrt(d)) v on (B, T, H, d). A token sees itself and those before it."""
    if q.is_cpu and torch.is_autocast_enabled("cpu"):  # a CPU's bf16 kernel has a slow backward
        with torch.autocast("cpu", enabled=False):
            return attention(q.float(), k.float(), v.float()).type_as(v)
    if not q.is_cpu and q.dtype == torch.float32:  # a GPU's fp32 kernel cannot share key heads
        k, v = (x.repeat_interleave(q.size(2) // x.size(2), dim=2) for x in (k, v))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # (B, H, T, d)
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2)


def recomputed(f: Callable[..., Tensor], *args: Any) -> Tensor:
    """f(*args), in less memory: only args are kept for backward, which runs f again."""
    if torch.is_grad_enabled():
        return checkpoint(f, *args, use_reentrant=False)
    return f(*args)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.head_dim = config.head_dim
        q_width = config.num_attention_heads * config.head_dim
        kv_width = config.num_key_value_heads * config.head_dim
        bias = config.model_type in ("gpt2", "qwen2")
        self.q_proj = nn.Linear(config.hidden_size, q_width, bias)
        self.k_proj = nn.Linear(config.hidden_size, kv_width, bias)
        self.v_proj = nn.Linear(config.hidden_size, kv_width, bias)
        self.o_proj = nn.Linear(q_width, config.hidden_size, bias=config.gpt2)

        has_norms = config.model_type == "qwen3"
        self.q_norm = config.norm(config.head_dim) if has_norms else None
        self.k_norm = config.norm(config.head_dim) if has_norms else None

    def forward(self, x: Tensor, rope: list[Tensor], attend: Attend) -> Tensor:
        heads = (-1, self.head_dim)
        q = self.q_proj(x).unflatten(-1, heads)  # (B, T, H, d)
        k = self.k_proj(x).unflatten(-1, heads)
        v = self.v_proj(x).unflatten(-1, heads)
        if self.q_norm and self.k_norm:  # in x's fp32, even if the projections ran in bf16
            q = self.q_norm(q.type_as(x)).type_as(v)
            k = self.k_norm(k.type_as(x)).type_as(v)
        if rope:
            q = rotate(q, *rope)
            k = rotate(k, *rope)
        out = attend(self.layer, q, k, v) if attend else attention(q, k, v)
        return self.o_proj(out.flatten(2))  # (B, T, D)


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.hidden_size
        inner = config.intermediate_size
        self.gate_proj = None if config.gpt2 else nn.Linear(width, inner, bias=False)
        self.up_proj = nn.Linear(width, inner, bias=config.gpt2)
        self.down_proj = nn.Linear(inner, width, bias=config.gpt2)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate_proj is None:
            return self.down_proj(F.gelu(self.up_proj(x), approximate="tanh"))
        # SwiGLU's activations are cheap to compute again, and large to keep.
        return recomputed(self.swiglu, self.gate_proj(x), self.up_proj(x))

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.down_proj(F.silu(gate) * up)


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
        self.config = config
        self.mixed_precision = False  # --dtype bfloat16
        self.gradient_checkpointing = False

        width = config.hidden_size
        context = config.max_position_embeddings
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.embed_positions = nn.Embedding(context, width) if config.gpt2 else None
        self.layers = nn.ModuleList(Block(config, i) for i in range(config.num_hidden_layers))
        self.norm = config.norm(width)
        self.lm_head = nn.Linear(width, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.embed_tokens.weight

        for weight in self.parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=0.8 / width**0.5)

    def forward(self, ids: Tensor, at: Tensor | None = None, attend: Attend = None) -> Tensor:
        """Ids (B, T), `at` these positions, to the last layer's states (B, T, D).

        Logits are far larger than states, so `logits` is called apart, on only those needed.
        """
        if at is None:
            at = torch.arange(ids.size(1), device=ids.device)
        x = self.embed_tokens(ids)  # (B, T, D)
        if self.embed_positions:
            x = x + self.embed_positions(at)
            rope = []
        else:
            angles = at[..., None, None] * rope_frequencies(self.config, ids.device).repeat(2)
            rope = [angles.cos(), angles.sin()]  # (B, T, 1, d)

        with self.autocast():
            for block in self.layers:
                if self.gradient_checkpointing:
                    x = recomputed(block, x, rope, attend)
                else:
                    x = block(x, rope, attend)
        return self.norm(x)

    def logits(self, states: Tensor) -> Tensor:
        """States (..., D) to scores for the next token (..., V), in fp32."""
        # GPT-2's logits lie near -100, where bf16 can only step by 0.5.
        with self.autocast(allow=not self.config.gpt2):
            return self.lm_head(states).float()

    def autocast(self, allow: bool = True) -> torch.autocast:
        """Matrix products may run in bf16. Weights stay fp32, or small updates would round away."""
        enabled = self.mixed_precision and allow
        return torch.autocast(self.device.type, torch.bfloat16, enabled, cache_enabled=False)

    def for_sampling(self) -> "Transformer":
        """In mixed precision, a copy whose matrices are rounded once, and not for every token."""
        if not self.mixed_precision:
            return self
        clone = copy.deepcopy(self, memo={id(weight): weight for weight in self.parameters()})
        for path, layer in clone.named_modules():
            if path.endswith("_proj") or (path == "lm_head" and not self.config.gpt2):
                for name, weight in layer.named_parameters(recurse=False):
                    setattr(layer, name, nn.Parameter(weight.bfloat16()))
        return clone

    @property
    def device(self) -> torch.device:
        return self.embed_tokens.weight.device


def copy_of(model: Model) -> Model:
    """A copy that can be trained apart. Frozen weights, such as LoRA's base, are shared."""
    frozen = {id(p): p for p in model.parameters() if not p.requires_grad}
    return copy.deepcopy(model, memo=frozen)


def pad(rows: Sequence[Sequence[int]], value: int) -> Tensor:
    """Rows of unequal length as one tensor (B, T), filled out with `value` on the right."""
    columns = list(zip_longest(*rows, fillvalue=value))
    return torch.tensor(columns).T.contiguous()


# ---- Sampling ----------------------------------------------------------------------------------


class KVCache:
    """Each layer's keys and values for the tokens so far.

    A token never sees those after it, so its keys and values never change. With them kept, the
    model runs on each new token alone.

        a b c x y _ _       Two prompts are padded to one width, and each has two samples.
        a b c z w _ _       A sample's tokens follow the padding.
        d . . u v _ _       `visible` hides the padding (.) and the columns still to come (_).
        d . . u x _ _

    A GPU can record the work for one token and replay it, if its shapes and Python numbers stay
    the same. So the column to write is a tensor, and attention widens by 32 columns at a time.
    """

    def __init__(self, lengths: Tensor, samples: int, max_new_tokens: int) -> None:
        self.samples = samples
        self.filled = int(lengths.max())  # how many columns are in use
        self.column = lengths.new_tensor([self.filled - 1])  # the last of those
        self.layers: list[Tensor] = []  # each (2, B, H, columns, d): keys, and values
        columns = torch.arange(self.filled + max_new_tokens, device=lengths.device)
        self.visible = columns < lengths.repeat_interleave(samples)[:, None]  # (B, columns)

    def prefill(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attention over the prompts. Each is computed once, and stored for all its samples."""
        stored = torch.stack([k, v]).transpose(2, 3)
        room = self.visible.size(1) - self.filled
        self.layers.append(F.pad(stored, (0, 0, 0, room)).repeat_interleave(self.samples, dim=1))
        return attention(q, k, v)

    def advance(self) -> None:
        """Open the next column, for each row's new token."""
        self.filled += 1
        self.column += 1
        self.visible.index_fill_(1, self.column, True)
        self.width = 32 * math.ceil(self.filled / 32)

    def decode(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attention from each row's one new token."""
        stored = self.layers[layer]
        stored.index_copy_(3, self.column, torch.stack([k, v]).transpose(2, 3))
        keys, values = stored[..., : self.width, :]

        # Query heads that share a key head go in as if they were tokens, so it is read only once.
        grouped = q.reshape(len(q), k.size(2), -1, q.size(3))
        mask = self.visible[:, None, None, : self.width]
        return F.scaled_dot_product_attention(grouped, keys, values, mask).reshape(q.shape)

    def keep(self, rows: Tensor) -> None:
        self.visible = self.visible[rows]
        for layer, stored in enumerate(self.layers):
            self.layers[layer] = stored[:, rows]


def pick_tokens(logits: Tensor, uniform: Tensor, temperature: float) -> Tensor:
    """Draw from softmax(logits / temperature), (..., V) -> (...), given uniform draws (...)."""
    if temperature == 0:
        return logits.argmax(-1)
    if temperature != 1:
        logits = logits / temperature
    # Take the first token at which the cumulative probability passes the draw.
    cumulative = logits.softmax(-1).cumsum(-1)
    threshold = uniform[..., None] * cumulative[..., -1:]  # the total is 1 but for rounding
    tokens = torch.searchsorted(cumulative, threshold, right=True)
    return tokens.squeeze(-1).clamp(max=logits.size(-1) - 1)


def generate(
    model: Transformer,
    prompts: Sequence[Ids],
    seeds: Sequence[Any],  # an int or a tuple of ints per prompt
    stop_ids: Ids,
    max_new_tokens: int,
    temperature: float = 1.0,  # 0 is greedy
    samples: int = 1,
) -> list[Ids]:
    """`samples` completions of each prompt in turn. One that ended includes its stop token."""
    device = model.device

    # A prompt's random draws come from its own seed, whatever its batch or rank.
    shape = (samples, max_new_tokens)
    draws = [np.random.default_rng(seed).random(shape, np.float32) for seed in seeds]
    uniform = torch.from_numpy(np.concatenate(draws)).to(device)  # (B, max_new_tokens)
    written = torch.full(uniform.shape, -1, device=device)  # -1 after a completion's end
    rows = torch.arange(len(written), device=device)  # those still in the cache
    ended = torch.zeros_like(rows, dtype=torch.bool)
    stops = torch.tensor(list(stop_ids), dtype=torch.long, device=device)

    lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
    cache = KVCache(lengths, samples, max_new_tokens)
    model = model.for_sampling()
    with torch.inference_mode():
        states = model(pad(prompts, 0).to(device), None, cache.prefill)
        states = states[range(len(prompts)), lengths - 1]  # at each prompt's last token
        states = states.repeat_interleave(samples, dim=0)  # (B, D)
        lengths = lengths.repeat_interleave(samples)

        for t in range(max_new_tokens):
            tokens = pick_tokens(model.logits(states), uniform[rows, t], temperature)  # (B,)
            written[rows, t] = tokens.masked_fill(ended, -1)
            ended |= (tokens[:, None] == stops).any(1)

            # Drop the rows that have ended. Look only now and then, since a GPU waits while we do.
            if t % 8 == 7 and ended.float().mean() >= 0.25:
                going = (~ended).nonzero().flatten()
                cache.keep(going)
                rows, tokens, ended = rows[going], tokens[going], ended[going]
            if len(rows) == 0 or t + 1 == max_new_tokens:
                break

            cache.advance()
            positions = (lengths[rows] + t).masked_fill(ended, 0)  # or those might pass the context
            states = model(tokens[:, None], positions[:, None], cache.decode)[:, 0]
    return [[token for token in row if token >= 0] for row in written.tolist()]


# ---- Log-probabilities -------------------------------------------------------------------------


class Packing:
    """Runs a batch with no padding, and with a prompt that several rows share only once.

        rows        cells       stand-ins       packed      cells that are kept
        a b c .     0 1 2 3     0 1 2 0         a b c d e   0 1 2 6 7
        a b d e     4 5 6 7     0 1 6 7

    Here both rows have the prompt "a b". A cell's stand-in is the cell that is computed in its
    place. Padding takes cell 0: it comes last in a row, so causal attention never reads it.

    Most of a transformer treats each token by itself, and runs on the packed sequence. Attention
    alone needs rows, so it unpacks them, and packs its result.
    """

    def __init__(self, prompts: Sequence[Ids], tails: Sequence[Ids], device: torch.device) -> None:
        rows = [prompt + tail for prompt, tail in zip(prompts, tails, strict=True)]
        ids = pad(rows, 0)  # (B, T)
        stand_ins = torch.arange(ids.numel()).view_as(ids)
        for i, prompt in enumerate(prompts):
            first = prompts.index(prompt)  # the first row that has this prompt
            stand_ins[i, : len(prompt)] = stand_ins[first, : len(prompt)]
            stand_ins[i, len(rows[i]) :] = 0

        kept, places = stand_ins.unique(return_inverse=True)
        self.kept = kept.to(device)  # (N,), the cell that each packed token comes from
        self.places = places.to(device)  # (B, T), where each cell is in the packed sequence
        self.ids = self.pack(ids.to(device))  # (1, N)
        self.positions = self.kept[None] % ids.size(1)  # (1, N)

    def pack(self, x: Tensor) -> Tensor:
        """(B, T, ...) -> (1, N, ...)"""
        return x.flatten(0, 1).index_select(0, self.kept)[None]

    def unpack(self, x: Tensor, columns: Tensor | None = None) -> Tensor:
        """(1, N, ...) -> (B, T, ...), or only some `columns` of each row."""
        places = self.places if columns is None else self.places.gather(1, columns)
        return x.squeeze(0).index_select(0, places.flatten()).unflatten(0, places.shape)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.pack(attention(self.unpack(q), self.unpack(k), self.unpack(v)))


def completion_states(model: Transformer, prompts: Sequence[Ids], tails: Sequence[Ids]) -> Tensor:
    """States (B, 1 + T, D) at each prompt's last token, and along the tail that follows it.

    Past the end of a shorter tail they mean nothing, so mask them.
    """
    packing = Packing(prompts, tails, model.device)
    states = model(packing.ids, packing.positions, packing.attend)  # (1, N, D)
    columns = [
        range(len(prompt) - 1, len(prompt) + len(tail))
        for prompt, tail in zip(prompts, tails, strict=True)
    ]
    return packing.unpack(states, pad(columns, 0).to(model.device))


def token_logps(
    model: Transformer, states: Tensor, targets: Tensor, temperature: float = 1.0
) -> Tensor:
    """States (N, D), and the token (N,) that follows each, to its log-probability (N,)."""
    most_logits = 2**25 if states.is_cpu else 2**28  # 128 MB on a CPU, and 1 GB on a GPU
    size = most_logits // model.config.vocab_size  # tokens
    if len(states) <= size:
        logits = model.logits(states)  # (N, V)
        if temperature != 1:
            logits = logits / temperature
        return -F.cross_entropy(logits, targets, reduction="none")

    # All the logits at once could outweigh the model, so only a chunk's exist at a time.
    chunks = zip(states.split(size), targets.split(size), strict=True)
    return torch.cat([recomputed(token_logps, model, *chunk, temperature) for chunk in chunks])


def completion_logps(
    model: Transformer,
    prompts: Sequence[Ids],
    completions: Sequence[Ids],
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Each completion token's log-probability (B, T), 0 on padding, and the real tokens' mask."""
    targets = pad(completions, -1).to(model.device)  # (B, T)
    mask = targets >= 0

    # Each token is predicted from the state before it, so the last one need not be read.
    tails = [ids[:-1] for ids in completions]
    states = completion_states(model, prompts, tails)[mask]  # (N, D)
    logps = token_logps(model, states, targets[mask], temperature)  # (N,)
    return logps.new_zeros(mask.shape).masked_scatter(mask, logps), mask


# ---- A step ------------------------------------------------------------------------------------
#
# torchrun starts one process, a rank, per device. Every rank draws the same batch, computes the
# gradient of its own share in micro-batches, and then the ranks add their gradients up.


class UserError(Exception):
    """A mistake in the flags or files. A script prints it as a message, with no traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def join_ranks(name: str = "auto", timeout: timedelta | None = None) -> torch.device:
    """Meet any other ranks, and return this one's device. Rank i of a node takes its GPU i."""
    if name in ("auto", "cuda") and torch.cuda.is_available():
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        torch.cuda.set_device(name)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it makes a new plan for every new shape
    device = torch.device("cpu" if name == "auto" else name)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timeout)
    return device


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gather(mine: list) -> list:
    """All the ranks' lists, joined in order, on every rank."""
    if not dist.is_initialized():
        return mine
    lists: list = [None] * world_size()
    dist.all_gather_object(lists, mine)
    return [item for items in lists for item in items]


def batch_at(rows: Sequence[Any], step: int, size: int, seed: int) -> list[Any]:
    """The batch of step 1, 2, ... It depends on no earlier step, so a run can resume anywhere."""
    require(len(rows), "there are no rows to train on")
    batch = []
    for count in range((step - 1) * size, step * size):
        epoch, i = divmod(count, len(rows))
        batch.append(rows[_shuffled(len(rows), seed, epoch)[i]])
    return batch


@lru_cache(maxsize=4)
def _shuffled(length: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(length)


def my_part(items: Sequence[Any]) -> Sequence[Any]:
    per_rank = math.ceil(len(items) / world_size())
    return items[rank() * per_rank : (rank() + 1) * per_rank]


def micro_batches(
    batch: Sequence[Any], size: int, weight: Callable[[Any], float] = lambda _: 1
) -> Iterator[tuple[Sequence[Any], float]]:
    """This rank's part of `batch`, `size` at a time, each with its share of the whole batch.

    For a mean over tokens, let an item's `weight` be its number of tokens. Ranks that hold a model
    in pieces must run it equally often, so one that has run out gets a filler, with a share of 0.
    """
    mine = my_part(batch)
    total = sum(map(weight, batch))
    for start in range(0, math.ceil(len(batch) / world_size()), size):
        micro = mine[start : start + size]
        yield micro or batch[:1], sum(map(weight, micro)) / total


def share_out(work: Callable[[Any], list], items: Sequence[Any], size: int) -> list:
    """Each rank runs a model on its micro-batches of `items`, and all get the results, in order."""
    results = []
    for micro, share in micro_batches(items, size):
        found = work(micro)
        results += found if share else []
    return gather(results)


def divide(work: Callable[[Any], list], items: Sequence[Any]) -> list:
    """`share_out` for other work, such as grading: one call per rank, and no fillers."""
    mine = my_part(items)
    try:
        results = work(mine) if mine else []
    except Exception as error:  # every rank must hear of it, or the others would wait for ever
        if world_size() == 1:
            raise
        results = [error if isinstance(error, UserError) else UserError(traceback.format_exc())]

    results = gather(results)
    for result in results:
        if isinstance(result, UserError):
            raise result
    return results


def call_reward(reward: Reward, rows: Sequence[Row], texts: list[str], **more: Any) -> list:
    """A score for each text. As in TRL, `reward` gets each column of their rows as a list."""
    columns = {key: [row.get(key) for row in rows] for key in set().union(*rows)}
    scores = reward(**columns | more | {"prompts": columns["prompt"], "completions": texts})
    require(len(scores) == len(texts), f"{len(scores)} rewards for {len(texts)} completions")
    for score in scores:  # None means that the reward does not apply
        require(score is None or torch.as_tensor(score).isfinite().all(), f"a reward is {score}")
    return scores


def mean_of(parts: list[tuple[Any, Row]]) -> Row:
    """Each metric's mean over the (weight, metrics) of all the ranks."""
    plain = [(float(w), {key: float(x) for key, x in metrics.items()}) for w, metrics in parts]
    plain = gather(plain)
    total = sum(w for w, _ in plain)
    keys = plain[0][1] if plain else []
    return {key: sum(w * metrics[key] for w, metrics in plain) / total for key in keys}


def make_optimizer(model: nn.Module, weight_decay: float = 0) -> torch.optim.Optimizer:
    """AdamW, for the weights that require grad. Matrices decay, and norms and biases do not."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    by_decay = groupby(weights, lambda weight: weight_decay if weight.dim() > 1 else 0)
    groups = [{"params": list(alike), "weight_decay": decay} for decay, alike in by_decay]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)


def take_step(optimizer: torch.optim.Optimizer, learning_rate: float, alone: bool = False) -> Row:
    """Add up the ranks' gradients, unless this one trains `alone`. Clip to norm 1, and update."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    if dist.is_initialized() and not alone:
        transfers = []
        for weight in weights:
            if type(weight) is nn.Parameter:  # a weight in pieces has had its gradients added up
                if weight.grad is None:  # this rank did not use it
                    weight.grad = torch.zeros_like(weight)
                transfers.append(dist.all_reduce(weight.grad, async_op=True))
        for transfer in transfers:
            transfer.wait()

    norm = nn.utils.clip_grad_norm_(weights, 1.0).item()
    if not math.isfinite(norm):
        raise FloatingPointError("the loss is not finite: try a lower learning rate")
    for group in optimizer.param_groups:
        group["lr"] = learning_rate
    optimizer.step()
    optimizer.zero_grad()
    return {"grad_norm": norm, "learning_rate": learning_rate}


def count_steps(steps: int | None, epochs: float, rows: int, batch_size: int) -> int:
    """`steps`, if they are given, or else enough for `epochs` passes over so many rows."""
    if steps is None:
        steps = math.ceil(epochs * rows / batch_size)
    if steps and rows:
        epochs = steps * batch_size / rows
        say(f"{steps:,} steps of {batch_size:,} rows come to {epochs:.3g} epochs")
    return steps


def warm_up(step: int, warmup_steps: float) -> float:
    """The learning rate as a fraction of its peak: it rises to 1, and stays there."""
    return min(1, step / max(1, warmup_steps))


def cosine(done: float, floor: float = 0) -> float:
    """Falls from 1 to `floor`, as `done` goes from 0 to 1."""
    return floor + (1 - floor) * (1 + math.cos(math.pi * done)) / 2


def schedule(step: int, steps: int, warmup_steps: int, shape: str) -> float:
    """A warm-up, and then a decay of this shape."""
    if step <= warmup_steps:
        return warm_up(step, warmup_steps)
    done = (step - 1 - warmup_steps) / (steps - warmup_steps)
    return {"constant": 1, "linear": 1 - done, "cosine": cosine(done)}[shape]


# ---- A run -------------------------------------------------------------------------------------

# A flag's type may carry marks, which say how the flag is checked. No number may be negative.
T = TypeVar("T")
Positive = Annotated[T, "positive"]  # nor may this one be 0
Free = Annotated[T, "free"]  # --resume may change it, since it does not affect the objective
Rate = Annotated[float, "positive", "noted"]  # --resume may change it, and then says so
Duration = Annotated[T, "positive", "duration"]  # if it is given, --max-steps has no default
Files = Annotated[T, "files"]  # it is about files, so only plumbing/ can honour it
Source = Annotated[str | None, "files", "source"]  # a model or data, which must not change
Code = Annotated[T, "files", "code"]  # FILE.py:FUNCTION, whose file may be corrected


@dataclass(kw_only=True)
class RunFlags:
    """The flags of every script: where and how to compute, and when to evaluate and save."""

    seed: int = 0  # decides the order of the rows, the samples, and any new weights
    device: Free[Literal["auto", "cpu", "cuda", "mps"]] = "auto"  # auto is CUDA where there is one
    dtype: Free[Literal["float32", "bfloat16"]] | None = None  # of products; weights stay fp32
    gradient_checkpointing: Free[bool] = False  # recompute activations: less memory, more time
    max_length: Positive[int] | None = None  # most tokens in a prompt and its reply
    eval_size: int | None = None  # most held-out rows to evaluate; 0 holds none out
    eval_steps: Free[int] = 0  # also evaluate every so many steps

    output_dir: Files[Free[str]] | None = None  # None makes a new folder under runs/
    resume: Files[Free[bool]] = False  # continue the run in --output-dir
    save_steps: Files[Free[int]] = 50  # save every so many steps, and every ten minutes
    report_to: Files[Free[Literal["tensorboard", "wandb"]]] | None = None  # also log there
    compile: Files[Free[bool]] = False  # torch.compile, and CUDA graphs for sampling

    def check(self) -> None:
        """A script's Config refuses here the flags that cannot go together."""

    def marked(self, mark: str) -> set[str]:
        """The flags whose type carries `mark`, in this class or in one that it extends."""

        def carries(kind: Any) -> bool:
            return mark in getattr(kind, "__metadata__", ()) or any(map(carries, get_args(kind)))

        hints = [get_type_hints(cls, include_extras=True) for cls in type(self).__mro__]
        return {name for kinds in hints for name, kind in kinds.items() if carries(kind)}


@dataclass
class Flags(RunFlags):
    """The flags of a script that trains a model on prompts."""

    model: Source = None  # hub id or folder; None runs the demo
    data: Source = None  # a file, or the hub's NAME[:CONFIG[:SPLIT]]
    _: KW_ONLY
    eval_data: Source = None  # None holds out a tenth of --data's prompts
    prompt_column: Files[str] | None = None  # the prompt's column, if its name is unusual
    ignore_columns: Files[tuple[str, ...]] = ()  # labels or scores to pass over
    chat_template_kwargs: Files[str] | None = None  # JSON, such as '{"enable_thinking": false}'
    fsdp: Files[Free[bool]] = False  # shard the models and the optimizer over the ranks


@dataclass(kw_only=True)
class AdapterFlags(Flags):
    """The flags of a script that can also train through an adapter from lora.py."""

    lora_r: Files[int] = 0  # train a LoRA adapter of this rank; 0 trains all the weights
    lora_alpha: Files[Positive[float]] = 32  # its update is scaled by alpha / r
    target_modules: Files[tuple[str, ...]] = ("q_proj", "v_proj")  # layers to adapt, or all-linear
    adapter: Source = None  # start from this adapter (PEFT's format), and use its settings
    bf16_base: Files[bool] = False  # hold the frozen matrices in bf16; needs --dtype bfloat16


Config = TypeVar("Config", bound=RunFlags)


def is_tiny(model: nn.Module) -> bool:
    return sum(weight.numel() for weight in model.parameters()) < 5e6


def fill_defaults(config: Config, defaults: Row, model: nn.Module, device: torch.device) -> Config:
    """Replace each None by its default for a tiny model, a real one on a CPU, or one on a GPU."""
    column = 0 if is_tiny(model) else 2 if device.type == "cuda" else 1
    chosen = {key: row[column] for key, row in defaults.items() if getattr(config, key) is None}
    if any(getattr(config, key) for key in config.marked("duration")):
        chosen.pop("max_steps", None)
    return replace(config, **chosen)


class Run:
    """Counts the steps and prints their metrics. plumbing's Run also saves, resumes and shards."""

    def __init__(self) -> None:
        self.config: Any = None
        self.history: list[Row] = []  # a record for each step
        self.before: Row = {}  # the held-out figures
        self.after: Row = {}
        self.stages: dict[str, Run] = {}

    def configure(self, config: Config, defaults: Row, model: nn.Module) -> Config:
        """Check the flags, meet the other ranks, and fill in the defaults that suit `model`."""
        if self.config is None:
            config.check()
            for key in config.marked("files"):
                is_unset = getattr(config, key) == getattr(type(config), key)
                require(is_unset, f"a Run in memory cannot honour {key}: call train(config)")
            self.device = join_ranks(config.device)
        self.config = fill_defaults(config, defaults, model, self.device)
        return self.config

    def place(self, model: Model, alone: bool = False) -> Model:
        """Put a model where it will train. Unless it trains `alone`, it gets rank 0's weights."""
        for module in model.modules():
            if hasattr(module, "mixed_precision"):
                vars(module)["mixed_precision"] = self.config.dtype == "bfloat16"
                vars(module)["gradient_checkpointing"] = self.config.gradient_checkpointing
        model.to(self.device)
        if dist.is_initialized() and not alone:
            for weight in model.parameters():
                dist.broadcast(weight.detach(), src=0)
        return model.eval()  # which turns off any dropout

    def steps(self, total: int, evaluate: Callable[[], Row], show: list[str]) -> Iterator[int]:
        """Steps 1 to `total`, with an evaluation before and after them."""
        self.before = evaluate()
        for step in range(1, total + 1):
            self.history.append({"step": step})
            yield step  # the body of the script's loop runs here
            if self.config.eval_steps and step % self.config.eval_steps == 0:
                self.log({f"eval_{key}": value for key, value in evaluate().items()})
            if step % math.ceil(total / 10) == 0:
                say(f"step {step}", {key: self.history[-1][key] for key in show})
        self.after = evaluate()
        if self.after:
            say("held out, before", self.before)
            say("held out, after ", self.after)

    def log(self, metrics: Row) -> None:
        """Add to the current step's record."""
        self.history[-1] |= metrics

    @contextmanager
    def stage(self, name: str, extendable: bool = False) -> Iterator["Run"]:
        """A run inside this one. It is `extendable` on --resume if no later one builds on it."""
        say(f"\n---- {name}")
        stage = self.stages[name] = Run()
        stage.config, stage.device = self.config, self.device
        yield stage

    # A script offers the rest to be written down. This Run has no files, and lets it pass.

    def track(self, **parts: Any) -> None:
        """What a checkpoint must hold: models, optimizers, lists and dicts."""

    def show(self, samples: list[Row]) -> None:
        """What the model wrote in an evaluation: each a "prompt" and its "completion"."""

    def show_groups(self, groups: list[list[Row]]) -> None:
        """What it wrote in a step. These also have "completion_ids", "reward" and "advantage"."""

    def save_model(self, model: nn.Module, tokenizer: "Tokenizer") -> None:
        """The result."""

    def remember(self, file: str, make: Callable[[], list[Row]]) -> list[Row]:
        """Rows that are costly to make, so that a resume should read them back."""
        return make()


def say(text: str, figures: Row | None = None) -> None:
    if rank() == 0:
        print(text, *(f"{key} {value:.4g}" for key, value in (figures or {}).items()), sep="   ")


# ---- For the demos -----------------------------------------------------------------------------


class Tokenizer:
    """A token for each byte, then an end token, then any `words`. A real model brings its own."""

    def __init__(
        self, alphabet: bytes = bytes(range(256)), words: Sequence[str] = (), can_stop: bool = True
    ) -> None:
        self.stop_ids = [len(alphabet)] if can_stop else []
        self.pieces = [bytes([byte]) for byte in alphabet]
        self.pieces += [b""] * can_stop + [word.encode() for word in words]
        self.vocab_size = len(self.pieces)
        self.ids = {piece: i for i, piece in enumerate(self.pieces) if piece}
        longest_first = sorted(self.ids, key=len, reverse=True)
        self.pattern = re.compile(b"|".join(map(re.escape, longest_first)))

    def encode(self, text: str) -> Ids:
        return [self.ids[piece] for piece in self.pattern.findall(text.encode())]

    def encode_reply(self, text: str) -> Ids:
        return self.encode(text) + self.stop_ids

    def decode(self, ids: Ids) -> str:
        return b"".join(self.pieces[i] for i in ids).decode(errors="replace")


def hash_of(prompt: str) -> float:
    """A number in [0, 1) that is the same in every process, whatever the case and the spacing."""
    words = " ".join(prompt.casefold().split())
    return Random(words.encode(errors="surrogatepass")).random()


def hold_out(rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """Rows to train on, and one row for each prompt that its hash holds out: about a tenth."""
    held = {row["prompt"]: row for row in rows if hash_of(row["prompt"]) < 0.1}
    rest = [row for row in rows if row["prompt"] not in held]
    return rest, [held[prompt] for prompt in sorted(held, key=hash_of)]
