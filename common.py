"""The language model that every papertrain script trains, and what a training step asks of it.

    The transformer      Transformer                       GPT-2, Llama, Qwen2 and Qwen3
    Sampling             generate                          with a KV cache
    Log-probabilities    completion_logps                  on packed rows
    Batches and ranks    batch_at, my_chunks, share_out    each rank's share of a step

This file needs only torch and numpy, so it can be copied by itself.

Shapes: B rows, T tokens per row, N tokens in all, D width, H heads, d width of a head,
V vocabulary. In sampling, each of P prompts has G samples.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import zip_longest
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Ids = list[int]  # a text, as token ids
Row = dict[str, Any]  # a row of data, or a step's metrics
Model = TypeVar("Model", bound=nn.Module)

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
    """RoPE: with q and k each turned by its position, q . k depends on their distance alone.

    A head's halves (a, b) become (a cos - b sin, b cos + a sin).
    """
    if cos.size(-1) < x.size(-1):  # they were given once per pair of channels
        cos, sin = for_both_halves(cos, sin)
    swapped = x.roll(x.size(-1) // 2, dims=-1)  # (b, a)
    return torch.addcmul(x * cos, swapped, sin).type_as(x)  # x cos + swapped sin


def for_both_halves(cos: Tensor, sin: Tensor) -> list[Tensor]:
    """(..., d / 2) -> (..., d), with `rotate`'s minus sign. It is done once, for all the layers."""
    return [torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)]


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """softmax(q k^T / sqrt(d)) v on (B, T, H, d). A token sees itself and those before it."""
    if q.is_cpu and torch.is_autocast_enabled("cpu"):  # a CPU's bf16 kernel has a slow backward
        with torch.autocast("cpu", enabled=False):
            return attention(q.float(), k.float(), v.float()).type_as(v)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # (B, H, T, d)
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2)


def recomputed(f: Callable[..., Tensor], *args: Any) -> Tensor:
    """f(*args), in less memory: only args are kept for backward, which runs f again."""
    if torch.is_grad_enabled():
        return checkpoint(f, *args, use_reentrant=False)
    return f(*args)


class Linear(nn.Linear):
    """nn.Linear's x W^T, arranged in the ways that a CPU does best with decoding's few rows."""

    def forward(self, x: Tensor) -> Tensor:
        is_sampling = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
        if not (is_sampling and x.is_cpu and self.bias is None and x.shape[:-1].numel() <= 64):
            return super().forward(x)

        # The rest is only for speed. Both branches compute (W x^T)^T, which is x W^T.
        weight = self.weight
        rows = x.reshape(-1, self.in_features)
        if len(rows) <= 12 and self.out_features % 32 == 0 and weight.dtype == torch.float32:
            slices = weight.view(-1, 32, self.in_features)  # each fits in the CPU's cache
            out = torch.bmm(rows.expand(len(slices), -1, -1), slices.mT).transpose(0, 1)
        else:
            out = torch.mm(weight, rows.T).T
        return out.reshape(*x.shape[:-1], self.out_features)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.head_dim = config.head_dim
        q_width = config.num_attention_heads * config.head_dim
        kv_width = config.num_key_value_heads * config.head_dim
        bias = config.model_type in ("gpt2", "qwen2")
        self.q_proj = Linear(config.hidden_size, q_width, bias)
        self.k_proj = Linear(config.hidden_size, kv_width, bias)
        self.v_proj = Linear(config.hidden_size, kv_width, bias)
        self.o_proj = Linear(q_width, config.hidden_size, bias=config.gpt2)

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
            both = rotate(torch.cat([q, k], dim=-2), *rope)  # all their heads in one go
            q, k = both.split([q.size(-2), k.size(-2)], dim=-2)
        out = attend(self.layer, q, k, v) if attend else attention(q, k, v)
        return self.o_proj(out.flatten(2))  # (B, T, D)


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.hidden_size
        inner = config.intermediate_size
        self.gate_proj = None if config.gpt2 else Linear(width, inner, bias=False)
        self.up_proj = Linear(width, inner, bias=config.gpt2)
        self.down_proj = Linear(inner, width, bias=config.gpt2)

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
        self.lm_head = Linear(width, config.vocab_size, bias=False)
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
            angles = at[..., None, None] * rope_frequencies(self.config, ids.device)
            rope = for_both_halves(angles.cos(), angles.sin())  # (B, T, 1, d)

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
            return self.lm_head(states).float().contiguous()

    def autocast(self, allow: bool = True) -> torch.autocast:
        """Matrix products may run in bf16. Weights stay fp32, or small updates would round away."""
        enabled = self.mixed_precision and allow
        return torch.autocast(self.device.type, torch.bfloat16, enabled)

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
    model runs on each new token alone. P prompts are kept once, for their G samples to share:

        a b c | x y _ _       a sample attends to its prompt, which is padded to width T,
              | z w _ _       and then to the t tokens of its own
        d . . | u v _ _
              | u x _ _

    Here H counts the heads of keys and values, and each of those serves n heads of queries.
    """

    def __init__(self, lengths: Tensor, heads: int, samples: int, max_new_tokens: int) -> None:
        self.room = (samples, max_new_tokens)
        self.prompt_keys: list[Tensor] = []  # per layer (P H, T, d)
        self.prompt_values: list[Tensor] = []
        self.own: list[Tensor] = []  # per layer (2, P, H, G, max_new_tokens, d): keys, and values
        self.t = 0
        self.lengths = lengths[:, None]  # (P, 1)
        is_real = torch.arange(int(lengths.max()), device=lengths.device) < self.lengths  # (P, T)
        mask = torch.where(is_real, 0, -math.inf)  # added to scores, it hides the padding
        self.mask = mask.repeat_interleave(heads, dim=0)[:, None]  # (P H, 1, T)

    def prefill(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attention over the prompts, (P, T, H, d)."""
        P, _, H, d = k.shape
        self.prompt_keys.append(k.transpose(1, 2).contiguous().flatten(0, 1).float())
        self.prompt_values.append(v.transpose(1, 2).contiguous().flatten(0, 1))
        self.own.append(k.new_empty(2, P, H, *self.room, d))
        return attention(q, k, v)

    def advance(self) -> Tensor:
        """Begin a new token in every sample. Returns its position (P, 1)."""
        self.t += 1
        return self.lengths + (self.t - 1)

    def decode(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attention from each sample's new token: q is (P, G, H n, d), and k and v (P, G, H, d)."""
        P, G, H, d = k.shape
        own = self.own[layer][..., : self.t, :]  # a view into the cache
        own[..., -1, :] = torch.stack([k, v]).transpose(2, 3)  # store this token's, (2, P, H, G, d)
        own_keys, own_values = own.flatten(1, 3)  # (P H G, t, d)

        # Queries that share keys go in together, so that those keys are read only once.
        # A prompt's keys serve G n queries, and a sample's own keys serve n.
        queries = q.view(P, G, H, -1).transpose(1, 2).float() / math.sqrt(d)
        by_prompt = queries.reshape(P * H, -1, d)  # (P H, G n, d)
        by_sample = by_prompt.reshape(P * H * G, -1, d)  # (P H G, n, d)
        with torch.autocast(q.device.type, enabled=False):  # scores can be too large for bf16
            on_prompt = torch.baddbmm(self.mask, by_prompt, self.prompt_keys[layer].mT)  # m + q k^T
            on_own = torch.bmm(by_sample, own_keys.float().mT)

        # One softmax spans the two parts, and then their weighted values are added up.
        T = on_prompt.size(-1)
        scores = torch.cat([on_prompt.view(P * H * G, -1, T), on_own], dim=-1)  # (P H G, n, T + t)
        prompt_weights, own_weights = scores.softmax(-1).type_as(v).split([T, self.t], dim=-1)
        from_own = torch.bmm(own_weights, own_values).view_as(by_prompt)  # (P H, G n, d)
        out = torch.baddbmm(from_own, prompt_weights.view_as(on_prompt), self.prompt_values[layer])
        return out.view(P, H, G, -1).transpose(1, 2).reshape(q.shape)  # (P, G, H n, d)

    def keep(self, prompts: Tensor, samples: Tensor) -> None:
        """Drop all but some prompts (P,), and some samples (P, G) of each."""
        H = self.own[0].size(2)  # in (P H, ...), prompt p has the H rows from p H on
        heads = (H * prompts[:, None] + torch.arange(H, device=prompts.device)).flatten()
        self.mask = self.mask[heads]
        self.lengths = self.lengths[prompts]
        for layer, own in enumerate(self.own):
            self.prompt_keys[layer] = self.prompt_keys[layer][heads]
            self.prompt_values[layer] = self.prompt_values[layer][heads]
            by_sample = own.transpose(2, 3)  # (2, P, G, H, max_new_tokens, d)
            kept = by_sample[:, prompts[:, None], samples]
            self.own[layer] = kept.transpose(2, 3).contiguous()


def pick_tokens(logits: Tensor, uniform: Tensor, temperature: float) -> Tensor:
    """Draw from softmax(logits / temperature), (..., V) -> (...), given uniform draws (...)."""
    if temperature == 0:
        return logits.argmax(-1)
    # Take the first token at which the cumulative probability passes the draw.
    cumulative = (logits / temperature).softmax(-1).cumsum(-1)
    threshold = uniform[..., None] * cumulative[..., -1:]  # the total is 1 but for rounding
    tokens = torch.searchsorted(cumulative, threshold, right=True)
    return tokens.squeeze(-1).clamp(max=logits.size(-1) - 1)


@contextmanager
def cast_once(model: Transformer) -> Iterator[None]:
    """Lend the linear layers bf16 weights, which autocast would make again for every token."""
    stay_fp32: list[nn.Module | None] = [model.embed_tokens, model.embed_positions]
    if model.config.gpt2:
        stay_fp32.append(model.lm_head)

    originals = []
    for layer in model.modules():
        weights = dict(layer.named_parameters(recurse=False))
        # FSDP's slices are of another type, and are left alone.
        has_matrix = any(type(w) is nn.Parameter and w.ndim == 2 for w in weights.values())
        if model.mixed_precision and has_matrix and layer not in stay_fp32:
            originals += [(layer, name, weight) for name, weight in weights.items()]
    try:
        for layer, name, weight in originals:
            setattr(layer, name, nn.Parameter(weight.bfloat16(), requires_grad=False))
        yield
    finally:
        for layer, name, weight in originals:
            setattr(layer, name, weight)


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
    uniform = torch.from_numpy(np.concatenate(draws)).to(device)  # (P * G, max_new_tokens)
    written = torch.full(uniform.shape, -1, device=device)  # -1 after a completion's end
    rows = torch.arange(len(written), device=device).view(-1, samples)  # (P, G): which is whose
    ended = torch.zeros_like(rows, dtype=torch.bool)
    stops = torch.tensor(list(stop_ids), dtype=torch.long, device=device)

    ids = pad(prompts, 0).to(device)
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
    cache = KVCache(lengths, model.config.num_key_value_heads, samples, max_new_tokens)

    # Inference mode is a faster no_grad, but what FSDP gathers in it could not be trained later.
    is_sharded = hasattr(model, "unshard")
    with torch.inference_mode(not is_sharded), torch.no_grad(), cast_once(model):
        states = model(ids, None, cache.prefill)
        states = states[range(len(ids)), lengths - 1]  # at each prompt's last token
        states = states[:, None].expand(-1, samples, -1)  # (P, G, D)

        for t in range(max_new_tokens):
            tokens = pick_tokens(model.logits(states), uniform[rows, t], temperature)  # (P, G)
            written[rows, t] = tokens.masked_fill(ended, -1)
            ended |= (tokens[..., None] == stops).any(-1)
            if t + 1 == max_new_tokens:
                break

            if t % 8 == 7:  # only now and then, since a GPU must stop and wait for us to look
                kept_prompts, kept_samples = still_going(ended)
                if len(kept_prompts) == 0:
                    break
                if kept_samples.numel() <= 0.75 * rows.numel():  # enough have ended to pay for it
                    cache.keep(kept_prompts, kept_samples)
                    kept = (kept_prompts[:, None], kept_samples)
                    rows = rows[kept]
                    tokens = tokens[kept]
                    ended = ended[kept]

            # The model takes (P, G) for its (B, T). Only attention could tell, and that is ours.
            positions = cache.advance().masked_fill(ended, 0)  # or those might pass the context
            states = model(tokens, positions, cache.decode)
    return [[token for token in row if token >= 0] for row in written.tolist()]


def still_going(ended: Tensor) -> tuple[Tensor, Tensor]:
    """The unfinished prompts (P,), and which samples (P, G) of each to keep.

    Each keeps as many as the busiest has left, so some that have ended stay to fill the grid.
    """
    on_host = ended.cpu()
    going = (~on_host).sum(1)  # (P,)
    prompts = going.nonzero().flatten()
    samples = on_host[prompts].argsort(dim=1, stable=True)[:, : going.max()]  # unfinished first
    return prompts.to(ended.device), samples.to(ended.device)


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


def token_logps(model: Transformer, states: Tensor, targets: Tensor) -> Tensor:
    """States (N, D), and the token (N,) that follows each, to its log-probability (N,)."""
    most_logits = 2**28 if states.is_cuda else 2**25  # 1 GB on a GPU, and 128 MB on a CPU
    size = most_logits // model.config.vocab_size  # tokens
    if len(states) <= size:
        return -F.cross_entropy(model.logits(states), targets, reduction="none")

    # All the logits at once could outweigh the model, so only a chunk's exist at a time.
    chunks = zip(states.split(size), targets.split(size), strict=True)
    return torch.cat([recomputed(token_logps, model, *chunk) for chunk in chunks])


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

    # The head is linear, so dividing its input by the temperature divides the logits.
    logps = token_logps(model, states / temperature, targets[mask])  # (N,)
    return logps.new_zeros(mask.shape).masked_scatter(mask, logps), mask


# ---- Batches and ranks -------------------------------------------------------------------------
#
# torchrun starts one process, a rank, per device. Every rank draws the same batch, computes the
# gradient of its own share in micro-batches, and then the ranks add their gradients up.


class UserError(Exception):
    """A mistake in the flags or files. A script prints it as a message, with no traceback."""


def batch_at(rows: Sequence[Any], step: int, size: int, seed: int) -> list[Any]:
    """The batch of step 1, 2, ... It depends on no earlier step, so a run can resume anywhere."""
    batch = []
    for count in range((step - 1) * size, step * size):
        epoch, i = divmod(count, len(rows))
        batch.append(rows[_shuffled(len(rows), seed, epoch)[i]])
    return batch


@lru_cache(maxsize=4)
def _shuffled(length: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(length)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def my_chunks(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    """This rank's share of `items`, `size` at a time. With few items, a rank may get none."""
    start = math.ceil(len(items) * rank() / world_size())
    end = math.ceil(len(items) * (rank() + 1) / world_size())
    mine = items[start:end]
    return [mine[i : i + size] for i in range(0, len(mine), size)]


def in_equal_shares(batch: list) -> list:
    """With FSDP, ranks gather each block together, so all must run as many micro-batches.

    The batch is repeated until it divides among them, which leaves every mean as it was.
    """
    return batch * (world_size() // math.gcd(len(batch), world_size()))


def gradient_buckets(weights: Sequence[Tensor], size: int = 2**25) -> Iterator[Tensor]:
    """The gradients, joined into flat tensors of about `size` elements, to be changed in place.

    Each message between ranks has a fixed cost, so a few large ones beat one for each weight.
    """
    groups: list[list[Tensor]] = []
    filled = math.inf  # so that the first gradient starts a group
    for weight in weights:
        if weight.grad is None:  # this rank had no share of the batch
            weight.grad = torch.zeros_like(weight)
        if hasattr(weight, "device_mesh"):  # it is sharded, and FSDP has taken the ranks' mean
            weight.grad *= world_size()  # which makes that their sum, with nothing left to send
            continue
        if filled + weight.numel() > size:
            groups.append([])
            filled = 0
        groups[-1].append(weight.grad)
        filled += weight.numel()

    for grads in groups:
        bucket = torch.cat([grad.flatten() for grad in grads])
        yield bucket
        parts = bucket.split([grad.numel() for grad in grads])
        for grad, part in zip(grads, parts, strict=True):
            grad.copy_(part.view_as(grad))


def gather(mine: list) -> list:
    """All the ranks' lists, joined in order, on every rank."""
    if not dist.is_initialized():
        return mine
    lists: list = [None] * world_size()
    dist.all_gather_object(lists, mine)
    return [item for items in lists for item in items]


def add_up(parts: list[Row]) -> Row:
    """Each metric's sum over the micro-batches of all the ranks."""
    numbers = [{key: float(value) for key, value in part.items()} for part in parts]
    numbers = gather(numbers)
    return {key: sum(part[key] for part in numbers) for key in numbers[0]}


def share_out(work: Callable[[Any], Any], items: Sequence[Any], size: int = 1) -> list:
    """Each rank does `work` on its chunks of `items`, and all get all the results, in order."""
    results: list = []
    try:
        for chunk in my_chunks(items, size):
            results += work(chunk) or []
    except UserError as error:  # every rank must hear of it, or the others would wait for ever
        results = [error]

    results = gather(results)
    for result in results:
        if isinstance(result, UserError):
            raise result
    return results


def on_first_rank(work: Callable[..., Any], *args: Any) -> Any:
    """Rank 0 calls `work` while the others wait, and all get its result."""
    [result] = share_out(lambda _: [work(*args)], ["once"])  # a single item is rank 0's share
    return result
