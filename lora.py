"""LoRA: Low-Rank Adaptation of Large Language Models (arXiv:2106.09685).

Fine-tuning changes a weight matrix by some dW, and that change needs only a low rank. So freeze the
matrix and learn dW = B A, for a thin B and A. They are a tiny share of the parameters, they can be
added into the matrix so that inference costs no more, and one base model can serve many tasks.

    torchrun lora.py        # offline: two tasks on one tiny base, beside full fine-tuning
    torchrun --nproc-per-node 8 lora.py --model Qwen/Qwen2.5-1.5B --data tatsu-lab/alpaca

    Eqs. 1, 2   the loss, on the target only        mean_loss
    Eq. 3       the low-rank update                 LoRALinear
    Sec. 4.1    merging, and switching tasks        merge_lora, set_adapter
    Sec. 4.2    which matrices to adapt             add_lora
    Eq. 4       do two updates share directions?    subspace_similarity
    Sec. 7.3    what does the update amplify?       amplification

Where we differ from the paper, whose values in Config are GPT-2's (Table 11):
- A starts uniform, as in the authors' code, and not Gaussian. Eq. 2's sum is a mean over tokens.
- We clip gradients, and have no decay, no label smoothing, and by default no warm-up or dropout.
Shapes: a matrix maps k inputs to d outputs, and r is the rank.
"""

import json
import math
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, product
from pathlib import Path
from random import Random
from timeit import repeat
from typing import Any, Literal, NamedTuple

import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.fsdp import fully_shard
from tqdm import trange

import common
from common import Ids, Row, Tokenizer, Transformer, blame, require, say


@dataclass
class Config:
    """Fine-tune a language model with LoRA. Flags left at None are chosen to suit the model."""

    model: str | None = None  # hub id or folder; None pretrains a tiny model for two toy tasks
    data: str | None = None  # a file, or the hub's NAME[:CONFIG[:SPLIT]]: replies, chats or text
    eval_data: str | None = None  # None holds out a tenth of --data's prompts
    prompt_column: str | None = None  # if it has none of the usual names
    completion_column: str | None = None  # likewise

    lora_r: int = 4  # the rank (paper: 4); 0 is full fine-tuning
    lora_alpha: float = 32  # the update is scaled by alpha / r (paper: 32)
    lora_dropout: float = 0.0  # on the update's input (paper: 0.1)
    target_modules: tuple[str, ...] = ("q_proj", "v_proj")  # the paper's; or all-linear
    adapter: str | None = None  # start from this one, ours or PEFT's, with its ranks and targets
    bf16_base: bool = False  # hold the blocks' frozen matrices in bf16; needs --dtype bfloat16

    max_steps: int | None = None  # 0 only evaluates; a GPU's default is one epoch
    learning_rate: float | None = None  # constant after the warm-up (paper: 2e-4)
    warmup_steps: int = 0  # steps over which the learning rate rises (paper: 500)
    batch_size: int | None = None  # rows a step, over all ranks (paper: 8)
    micro_batch_size: int | None = None  # rows in one forward pass
    max_length: int = 1024  # tokens of a row; the reply's end is cut
    eval_size: int | None = None  # most held-out rows to evaluate; 0 skips evaluation
    eval_steps: int = 0  # also evaluate every so many steps
    save_steps: int = 200  # save a checkpoint every so many steps, and at the end

    output_dir: str | None = None  # None makes a new folder under runs/
    resume: bool = False  # continue the run in --output-dir
    seed: int = 0  # decides A, the order of the rows, dropout, and the tiny model
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"  # auto is CUDA where there is one
    dtype: Literal["float32", "bfloat16"] | None = None  # of matrix products; A and B stay fp32
    gradient_checkpointing: bool = False  # recompute activations: less memory, more time
    compile: bool = False  # torch.compile
    fsdp: bool = False  # shard the model and the optimizer over the ranks, by FSDP2


DEFAULTS = {  # for a tiny model, a real model on a CPU, and a real model on a GPU
    "max_steps": (200, 100, None),
    "learning_rate": (2e-3, 1e-3, 2e-4),
    "batch_size": (32, 8, 32),
    "micro_batch_size": (256, 8, 8),
    "eval_size": (500, 128, 1000),
    "dtype": ("float32", "float32", "bfloat16"),
}
FULL_DEFAULTS = {"learning_rate": (1e-3, 5e-5, 1e-5)}  # for --lora-r 0
TOY_STEPS = 800  # of pretraining, when there is no --model
AdamW = partial(torch.optim.AdamW, betas=(0.9, 0.95), weight_decay=0, fused=True)
UNSHARDED = dcp.StateDictOptions(full_state_dict=True, cpu_offload=True)  # as checkpoints are,
TRAINED = replace(UNSHARDED, ignore_frozen_params=True, strict=False)  # and they omit the base

# ---- Sec. 4: the method ------------------------------------------------------------------------

Adapter = dict[str, "Update"]  # by the name of the layer that it updates


class Update(NamedTuple):
    A: nn.Parameter  # (r, k)
    B: nn.Parameter  # (d, r)
    scale: float  # alpha / r


class LoRALinear(nn.Module):
    """Eq. 3:  h = W0 x + (alpha / r) B A x. It takes the place of a Linear, and shares its W0."""

    def __init__(self, base: nn.Linear, update: Update, dropout: float = 0.0) -> None:
        super().__init__()
        self.weight, self.bias = base.weight, base.bias
        self.A, self.B, self.scale = update
        self.dropout, self.merged = dropout, False
        self.to(base.weight.device).train(base.training)

    def forward(self, x: Tensor) -> Tensor:
        h = F.linear(x, self.weight, self.bias)  # (..., d)
        if self.merged:
            return h
        thin = F.linear(F.dropout(x.to(self.A.dtype), self.dropout, self.training), self.A)
        return h + F.linear(self.scale * thin, self.B).to(h.dtype)  # B A is never formed

    def delta(self) -> Tensor:
        return (self.scale * self.B @ self.A).detach()  # (d, k)

    def saved_weight(self) -> Tensor:
        """W0 + dW, which `common.save` writes as the weight, whichever script trained it."""
        return self.weight if self.merged else self.weight + self.delta()


def add_lora(
    model: nn.Module,
    r: int = 4,
    alpha: float = 32,
    dropout: float = 0.0,
    target_modules: Sequence[str] = ("q_proj", "v_proj"),  # ends of names, or all-linear
) -> nn.Module:
    """Freeze `model`, and give each target a new update. To paste, copy all of Sec. 4."""
    # A tied head is not on offer, since merging into it would change the embedding too.
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    layers, adapter = layers_of(model, (nn.Linear, LoRALinear)), {}
    linears = {name: layer for name, layer in layers.items() if uses[id(layer.weight)] == 1}
    for target in [target_modules] if isinstance(target_modules, str) else target_modules:
        everything = [name for name in linears if name != "lm_head"]
        if not (names := everything if target == "all-linear" else ending(linears, [target])):
            known = sorted({name.rpartition(".")[2] for name in linears})
            raise ValueError(f"no linear layer is named {target}; there are {', '.join(known)}")
        for name in names:  # B is zero, so training starts exactly at the pretrained model
            (d, k), device = linears[name].weight.shape, linears[name].weight.device
            A = torch.empty(r, k, device=device).uniform_(-(k**-0.5), k**-0.5)
            adapter[name] = Update(nn.Parameter(A), nn.Parameter(A.new_zeros(d, r)), alpha / r)
    return set_adapter(model, adapter, dropout)


def merge_lora(model: nn.Module, merged: bool = True) -> nn.Module:
    """Sec. 4.1: W = W0 + dW, which adds no latency. `merged=False` subtracts it again."""
    for layer in [m for m in layers_of(model, LoRALinear).values() if m.merged != merged]:
        if layer.weight.itemsize < 4:  # in 16 bits, a small dW would round away
            model.float()
        layer.weight.data.add_(layer.delta(), alpha=1 if merged else -1)
        layer.merged = merged
    return model


def get_adapter(model: nn.Module) -> Adapter:
    return {name: Update(m.A, m.B, m.scale) for name, m in layers_of(model, LoRALinear).items()}


def set_adapter(model: nn.Module, adapter: Adapter, dropout: float = 0.0) -> nn.Module:
    """Sec. 4.1: switch tasks. Any earlier adapter is unmerged and taken off; {} leaves the base."""
    for name, layer in layers_of(merge_lora(model, merged=False), LoRALinear).items():
        base = nn.Linear(layer.weight.size(1), len(layer.weight), device="meta")
        base.weight, base.bias = layer.weight, layer.bias
        model.set_submodule(name, base.train(layer.training))
    linears = layers_of(model.requires_grad_(False), nn.Linear)
    for name, update in adapter.items():
        model.set_submodule(name, LoRALinear(linears[name], update, dropout))
    return model


def layers_of(model: nn.Module, kind: type | tuple[type, ...]) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def ending(names: Iterable[str], ends: Iterable[str]) -> list[str]:
    return [name for name in names if f".{name}".endswith(tuple(f".{end}" for end in ends))]


# ---- Sec. 7: why a small rank is enough --------------------------------------------------------


def subspace_similarity(A: Tensor, other: Tensor, i: int, j: int) -> float:
    """Eq. 4: how much A's top i input directions overlap the other's top j, from 0 to 1."""
    own, others = (torch.linalg.svd(x.detach(), full_matrices=False).Vh for x in (A, other))
    return (own[:i] @ others[:j].T).square().sum().item() / min(i, j)


def amplification(W: Tensor, delta: Tensor, r: int) -> float:
    """Sec. 7.3: the size of dW, over ||U^T W V^T||, what W had along dW's r singular vectors."""
    U, _, V = torch.linalg.svd(delta.detach(), full_matrices=False)
    return (delta.norm() / (U[:, :r].T @ W @ V[:r].T).norm()).item()


# ---- Adapters on disk, in PEFT's format --------------------------------------------------------

LACKED = r"use_(?!rslora).*|modules_to_save|lora_bias|layer_replication|trainable_token_indices"
LACKED += r"|target_parameters|alora_invocation_tokens|(?!eva).*_config"  # of PEFT's features


def peft_names(model: Transformer) -> dict[str, list[str]]:
    """Our linear layers by their name in transformers. GPT-2's c_attn is q, k and v."""
    groups = groupby(layers_of(model, (nn.Linear, LoRALinear)), partial(common.stored_name, model))
    return {theirs: list(ours) for theirs, ours in groups}


def save_adapter(model: Transformer, folder: Path, base: str) -> None:
    adapter, names, tensors, ranks, alphas = get_adapter(model), peft_names(model), Row(), {}, {}
    for theirs, ours in names.items():
        if updates := [adapter[name] for name in ours if name in adapter]:
            # A fused matrix gets one wider update: the As stacked, and each B in its own block.
            rows = len(model.get_parameter(f"{ours[0]}.weight"))
            blocks = [adapter[n].B.cpu() if n in adapter else torch.zeros(rows, 0) for n in ours]
            A, B = torch.cat([update.A.cpu() for update in updates]), torch.block_diag(*blocks)
            if len(updates) == 3 and updates[0].A is updates[1].A:  # unless they share an A
                A, B = A.chunk(3)[0], torch.cat(blocks)
            tensors[f"base_model.model.{theirs}.lora_A.weight"] = A.detach().contiguous()
            tensors[f"base_model.model.{theirs}.lora_B.weight"] = B.detach().contiguous()
            ranks[theirs], alphas[theirs] = len(A), updates[0].scale * len(A)
    short, first = sorted({name.rpartition(".")[2] for name in ranks}), next(iter(ranks))
    settings: Row = dict(peft_type="LORA", task_type="CAUSAL_LM", base_model_name_or_path=base)
    settings |= dict(r=ranks[first], lora_alpha=alphas[first], fan_in_fan_out=model.config.gpt2)
    settings["target_modules"] = short if ending(names, short) == [*ranks] else [*ranks]
    for key, values in ("rank_pattern", ranks), ("alpha_pattern", alphas):
        settings[key] = {name: value for name, value in values.items() if value != values[first]}
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    common.write_json(folder / "adapter_config.json", settings)


def read_adapter(model: Transformer, source: str | Path) -> Adapter:
    """An adapter from a folder or the hub, checked in full, for `set_adapter`."""
    with blame(f"adapter {source}"):
        file = partial(common.model_file, str(source), needed=True)
        settings = common.read_json(file("adapter_config.json"))
        require(settings["peft_type"] == "LORA", f"{settings['peft_type']} is not LoRA")
        lacked = [key for key, value in settings.items() if value and re.fullmatch(LACKED, key)]
        lacked += re.findall("pissa|olora|lora_ga", str(settings.get("init_lora_weights")))
        require(not lacked, f"it uses {', '.join(lacked)}, which is not supported")
        tensors = safetensors.torch.load_file(file("adapter_model.safetensors"))
        names, adapter = peft_names(model), Adapter()
        misfit = f"does not fit this model; it is for {settings.get('base_model_name_or_path')}"
        some = settings.get("layers_to_transform") is not None or settings.get("exclude_modules")
        promised = [] if some else ending(names, settings["target_modules"])
        for theirs, ours in names.items():
            keys = [f"base_model.model.{theirs}.lora_{x}.weight" for x in "AB"]
            if keys[0] in tensors or theirs in promised:
                require(tensors.keys() >= {*keys}, f"it lacks {theirs}, so it {misfit}")
                A, B = (nn.Parameter(tensors.pop(key).float()) for key in keys)
                d, k = model.get_parameter(f"{ours[0]}.weight").shape
                require((len(B), A.size(1)) == (d * len(ours), k), f"{theirs} {misfit}")
                patterns = (settings.get("alpha_pattern") or {}).items()
                alphas = [a for name, a in patterns if re.fullmatch(rf"(.*\.)?({name})", theirs)]
                divisor = len(A) ** 0.5 if settings.get("use_rslora") else len(A)
                adapter |= unfuse(ours, A, B, [*alphas, settings["lora_alpha"]][0] / divisor)
        require(adapter and not tensors, f"{next(iter(tensors), 'it')} {misfit}")
    return adapter


def unfuse(names: list[str], A: nn.Parameter, B: Tensor, scale: float) -> Adapter:
    """Cut a fused matrix's update into its parts, which share A unless B is made of blocks."""
    parts = dict(zip(names, B.detach().chunk(len(names)), strict=True))
    used = {name: part.any(0) for name, part in parts.items()}
    if not (torch.stack([*used.values()]).sum(0) == 1).all():
        return {name: Update(A, nn.Parameter(part.clone()), scale) for name, part in parts.items()}
    own = {name: (A[mask], parts[name][:, mask]) for name, mask in used.items() if mask.any()}
    return {name: Update(nn.Parameter(a), nn.Parameter(b), scale) for name, (a, b) in own.items()}


# ---- Data --------------------------------------------------------------------------------------

PROMPTS = ["instruction", "prompt", "question", "problem"]
REPLIES = ["completion", "output", "response", "solution", "answer"]


class Span(NamedTuple):
    prompt: Ids
    rest: Ids
    is_target: list[bool]  # for each token of the rest: a chat's user turns are not


def as_turns(value: Any, role: str) -> list[Row]:
    """A string or a list of messages (ShareGPT's too), as role/content messages."""
    turns = []
    for turn in value if isinstance(value, list) else [{"role": role, "content": str(value)}]:
        require(isinstance(turn, dict), f"the {role}'s column is a list, but not of messages")
        who, text = turn.get("role") or turn.get("from"), turn.get("content", turn.get("value"))
        require(who and isinstance(text, str), f"{turn} is not a message of text")
        turns.append({"role": dict(human="user", gpt="assistant").get(who, who), "content": text})
    return turns


def encode_row(row: Row, tokenizer: Tokenizer, prompts: list, replies: list) -> list[Span]:
    """A row in any layout. Each reply follows exactly the ids that it would when generating."""
    if cases := row.pop("instances", None):  # Self-Instruct's inputs and outputs for an instruction
        return [s for case in cases for s in encode_row(row | case, tokenizer, prompts, replies)]
    stop, system = tokenizer.stop_ids[:1], row.get("system") or ""
    asked, answered = ([k for k in keys if row.get(k) is not None] for keys in (prompts, replies))
    if asked and answered:
        prompt, reply = row[asked[0]], row[answered[0]]
        if asked[0] == "instruction" and (extra := row.get("input") or row.get("context")):
            prompt = f"{prompt}\n\n{extra}"
        plain = isinstance(prompt, str) and asked[0] not in ("instruction", "question", "problem")
        given = as_turns(prompt, "user")
        turns, first = given + as_turns(reply, "assistant"), len(given)
    elif chat := row.get("messages") or row.get("conversations"):
        turns, first, plain = as_turns(chat, "user"), 1, False
    else:
        known = "text" in row or (row.keys() & prompts and row.keys() & replies)
        require(known, f"set --prompt-column and --completion-column to two of {[*row]}")
        ids = tokenizer.bos + tokenizer.encode(str(row.get("text") or "")) + stop
        return [Span(ids[:1], ids[1:], [True] * len(ids[1:]))] if row.get("text") else []

    spans: list[Span] = []
    for i, turn in enumerate(turns):
        empty = not (turn["content"].strip() and turns[i - 1]["content"].strip())
        if i < first or turn["role"] != "assistant" or empty:
            continue
        space = "" if plain or tokenizer.template else " "  # after "Assistant:"
        before = tokenizer.encode_prompt(turns[0]["content"] if plain else turns[:i], system)
        target = tokenizer.encode(space + turn["content"]) + stop
        so_far = spans[-1].prompt + spans[-1].rest if spans else []
        if spans and before[: len(so_far)] == so_far:  # the chat goes on in the same sequence
            between = before[len(so_far) :]
            spans[-1].rest.extend(between + target)
            spans[-1].is_target.extend([False] * len(between) + [True] * len(target))
        else:  # it begins, or the template has rewritten an earlier turn
            spans.append(Span(before, target, [True] * len(target)))
    return spans


def read_examples(source: str, tokenizer: Tokenizer, config: Config) -> list[list[Span]]:
    prompts = [config.prompt_column.lower()] if config.prompt_column else PROMPTS
    replies = [config.completion_column.lower()] if config.completion_column else REPLIES
    rows, examples, cut = common.read_rows(source, [*prompts, *replies, "text"]), [], 0
    for name in filter(None, [config.prompt_column, config.completion_column]):
        require(name.lower() in rows[0], f"{source}: no column {name} among {[*rows[0]]}")
    for number, row in enumerate(rows, 1):
        with blame(f"{source}, row {number}"):
            spans = encode_row(row, tokenizer, prompts, replies)
        rooms = [(span, config.max_length - len(span.prompt)) for span in spans]
        if kept := [Span(s.prompt, s.rest[:n], s.is_target[:n]) for s, n in rooms if n > 0]:
            examples.append(kept)
            cut += kept != spans
    lost = f"{source}: {len(rows) - len(examples)} of {len(rows)} rows skipped as empty or too long"
    require(examples, report := f"{lost}, and {cut} cut, at --max-length {config.max_length}")
    say(report)
    return examples


def read_data(config: Config, tokenizer: Tokenizer) -> tuple[list[list[Span]], list[list[Span]]]:
    """Without --eval-data, keep back a tenth of the prompts, the same whatever the seed."""
    rows = read_examples(config.data, tokenizer, config)
    if config.eval_data:
        held_out = read_examples(config.eval_data, tokenizer, config)
    else:
        keys = [str(s.prompt if len(s.prompt) > 1 else s.rest) for s, *_ in rows]
        distinct = sorted(set(keys), key=lambda key: Random(key).random())
        held = set(distinct[: min(max(len(distinct) // 10, 1), 1000, len(distinct) - 1)])
        held_out = [row for row, key in zip(rows, keys, strict=True) if key in held]
        rows = [row for row, key in zip(rows, keys, strict=True) if key not in held]
    held_out = Random(0).sample(held_out, len(held_out))[: config.eval_size]
    say(f"{len(rows)} rows to train on, {len(held_out)} to test")
    say(f"The model sees:\n{tokenizer.decode(rows[0][0].prompt + rows[0][0].rest, True)}\n")
    return rows, held_out


# ---- Training ----------------------------------------------------------------------------------


def shard(model: Transformer, ranks: int) -> None:
    """--fsdp: each rank keeps a slice of every weight, and gathers a block only while it runs."""
    for module in [*model.layers, model] if ranks > 1 else []:
        fully_shard(module, mesh=dist.init_device_mesh(model.device.type, (ranks,)))


def keep_whole(model: Any, whole: bool) -> None:
    """While a sharded model is kept whole, a rank can sample from it, or save it, by itself."""
    for module in [*model.layers, model] if hasattr(model, "unshard") else []:
        module.set_reshard_after_forward(not whole and module is not model, recurse=False)
        module.unshard() if whole else module.reshard()


def mean_loss(model: Transformer, rows: list[list[Span]], size: int) -> float:
    """Minus Eq. 2, as a mean over all ranks' target tokens. With grad on, adds its gradient."""
    targets = sum(sum(span.is_target) for row in rows for span in row)

    def part(micro: Sequence[list[Span]]) -> list[float]:
        prompts, rests, is_target = zip(*(span for row in micro for span in row), strict=True)
        logps, _ = common.completion_logps(model, prompts, rests)
        loss = -logps[common.pad(is_target, False)].sum() / targets
        if loss.requires_grad:
            loss.backward()
        return [loss.item()]

    return sum(common.share_out(part, rows, size))


def optimizer_step(optimizer: torch.optim.Optimizer, across_ranks: bool = True) -> float:
    """Add up the ranks' gradients, clip their norm to 1, and step. Returns that norm."""
    weights = optimizer.param_groups[0]["params"]
    for p in weights if across_ranks and dist.is_initialized() else []:
        p.grad = torch.zeros_like(p) if p.grad is None else p.grad  # this rank had no share
        if hasattr(p, "device_mesh"):  # it is sharded, and FSDP2 has taken the ranks' mean
            p.grad *= dist.get_world_size()
        else:
            dist.all_reduce(p.grad)
    norm = nn.utils.clip_grad_norm_(weights, 1.0).item()
    require(math.isfinite(norm), "the loss is not finite: try a lower --learning-rate")
    optimizer.step()
    optimizer.zero_grad()
    return norm


@torch.no_grad()
def evaluate(model: Transformer, tokenizer: Tokenizer, rows: list, config: Config) -> Row:
    keep_whole(model, True)  # also for saving it, after the last evaluation
    for prompt, _, _ in (row[0] for row in rows[:2]):
        limit = min(24, config.max_length - len(prompt))
        [ids] = common.generate(model, [prompt], [0], tokenizer.stop_ids, limit, temperature=0)
        say(f"  {tokenizer.decode(prompt)[-200:]!r} -> {tokenizer.decode(ids)!r}")
    return {"loss": mean_loss(model, rows, config.micro_batch_size)} if rows else {}


def adapt(model: Transformer, config: Config) -> Transformer:
    if config.adapter:
        set_adapter(model, read_adapter(model, config.adapter), config.lora_dropout)
    elif config.lora_r:
        with blame("--target-modules"):
            targets = ",".join(config.target_modules).split(",")
            add_lora(model, config.lora_r, config.lora_alpha, config.lora_dropout, targets)
    require(not config.bf16_base or config.dtype != "float32", "--bf16-base needs --dtype bfloat16")
    for p in model.layers.parameters() if config.bf16_base else []:
        p.data = p.data.bfloat16() if p.dim() == 2 and not p.requires_grad else p.data
    return model


def train(config: Config, model: Transformer | None = None) -> Row:
    """Adapt `config.model`, or train what requires grad in a ready `model`. Returns a summary."""
    check(config)
    device = common.pick_device(config.device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():  # from torchrun
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    out = common.OutputFolder(config, "lora")
    if config.model is None:
        return compare_on_toy(config, out)
    base, tokenizer = common.load(config.model)
    config = fill_defaults(config, base, device)
    torch.manual_seed(config.seed)
    shards = dist.get_world_size() if config.fsdp and dist.is_initialized() else 1
    model = base = model or adapt(base, config)  # a ready model takes the place of the loaded one
    shard(common.place(model, device, config), shards)
    rows, held_out = read_data(config, tokenizer)
    if config.max_steps is None:  # one epoch
        config = replace(config, max_steps=math.ceil(len(rows) / config.batch_size))

    optimizer = AdamW(trained := [p for p in model.parameters() if p.requires_grad])
    if state := out.start(config):  # --resume
        dcp.set_state_dict(model, optimizer, **state.pop("parts"), options=TRAINED)
    before = state["before"] if state else evaluate(model, tokenizer, held_out, config)

    bar = trange(len(out.history) + 1, config.max_steps + 1, desc="LoRA", disable=common.rank() > 0)
    for step in bar:
        started = time.perf_counter()
        torch.manual_seed(hash((config.seed, step, common.rank())))  # for dropout
        batch = common.batch_at(rows, step, config.batch_size, config.seed)
        batch *= shards // math.gcd(len(batch), shards)  # --fsdp needs even shares; the mean stays
        keep_whole(model, False)
        record = {"step": step, "loss": mean_loss(model.train(), batch, config.micro_batch_size)}
        learning_rate = config.learning_rate * min(1, step / max(1, config.warmup_steps))
        optimizer.param_groups[0]["lr"] = learning_rate
        record["grad_norm"] = optimizer_step(optimizer)
        record |= {"learning_rate": learning_rate, "step_time": time.perf_counter() - started}

        if held_out and config.eval_steps and step % config.eval_steps == 0:
            record["eval_loss"] = evaluate(model.eval(), tokenizer, held_out, config)["loss"]
        out.log(record)
        bar.set_postfix(loss=record["loss"], refresh=False)
        if step == config.max_steps or (config.save_steps and step % config.save_steps == 0):
            weights, moments = dcp.get_state_dict(model, optimizer, options=TRAINED)
            out.save(before=before, parts=dict(model_state_dict=weights, optim_state_dict=moments))

    after = evaluate(model.eval(), tokenizer, held_out, config) if out.history else before
    if common.rank() == 0:
        if get_adapter(model):
            save_adapter(model, out.path / "adapter", config.model)
        common.save(model, tokenizer, out.path / "model")  # merged
        plot({"training loss": out.history}, out.path / "curves.png")
    sizes = {"trainable_parameters": sum(p.numel() for p in trained)}
    sizes["optimizer_bytes"] = sum(t.nbytes for s in optimizer.state.values() for t in s.values())
    return out.finish(before, after, **sizes)


def check(config: Config) -> None:
    require((config.model is None) == (config.data is None), "--model and --data go together")
    require(config.lora_dropout < 1, "--lora-dropout must be under 1")
    may_be_zero = "lora_r lora_dropout seed max_steps warmup_steps eval_size eval_steps save_steps"
    for key, value in vars(config).items():
        if type(value) in (int, float) and not (value == 0 and key in may_be_zero.split()):
            require(0 < value < math.inf, f"--{key.replace('_', '-')} cannot be {value}")


def fill_defaults(config: Config, model: Transformer, device: torch.device) -> Config:
    size = sum(p.numel() for p in model.parameters())
    column = 0 if size < 5e6 else 2 if device.type == "cuda" else 1
    table: Row = DEFAULTS if config.lora_r or config.adapter else DEFAULTS | FULL_DEFAULTS
    chosen: Row = {k: row[column] for k, row in table.items() if getattr(config, k) is None}
    say(f"{size:,} parameters on {device}. " + ", ".join(f"{k} {v}" for k, v in chosen.items()))
    chosen["max_length"] = min(config.max_length, model.config.max_position_embeddings)
    return replace(config, **chosen)


def plot(logs: dict[str, list[Row]], path: Path) -> None:
    from matplotlib.figure import Figure

    axes: Any = Figure((6, 3), layout="constrained").add_subplot(xlabel="step", ylabel="loss")
    for name, log in logs.items():
        axes.plot(range(1, len(log) + 1), [record["loss"] for record in log], label=name)
    axes.legend()
    axes.figure.savefig(path, dpi=120)


# ---- The toy: one base, two tasks --------------------------------------------------------------

SKILLS: dict[str, Any] = {"copy": str, "reverse": reversed, "sort": sorted, "shout": str.upper}
TASKS = "reverse", "sort"


def make_toy(folder: Path, seed: int) -> None:
    """Pretrain on words whose first sign names a skill. A task then wants one, with no sign."""
    rng, tokenizer = Random(0), common.byte_tokenizer(b"abcdefghABCDEFGH0123?=")
    words = list(dict.fromkeys("".join(rng.choices("abcdefgh", k=6)) for _ in range(30_000)))
    for task in TASKS:
        rows = [{"prompt": f"?{w}=", "completion": "".join(SKILLS[task](w))} for w in words[:5000]]
        (folder / f"{task}.jsonl").write_text("\n".join(map(json.dumps, rows)) + "\n", "utf-8")
    torch.manual_seed(seed)
    model = Transformer(common.ModelConfig(tokenizer.vocab_size, 64, 128, 2, 4))
    optimizer = AdamW(model.parameters(), 3e-3)
    for _ in trange(TOY_STEPS, desc="pretraining"):
        batch = list(product(enumerate(SKILLS.values()), rng.sample(words[5000:], 8)))
        prompts = [tokenizer.encode(f"{sign}{word}=") for (sign, _), word in batch]
        replies = [tokenizer.encode("".join(do(w))) + tokenizer.stop_ids for (_, do), w in batch]
        (-common.completion_logps(model, prompts, replies)[0].mean()).backward()
        optimizer_step(optimizer, across_ranks=False)
    common.save(model, tokenizer, folder / "base")


def compare_on_toy(config: Config, out: common.OutputFolder) -> Row:
    """Each task, by full fine-tuning and by LoRA, is an ordinary run in a subfolder."""
    require(config.lora_r and config.max_steps != 0, "the toy needs a rank and a step at least")
    out.start(config)
    common.share_out(lambda _: make_toy(out.path, config.seed), ["once"])
    runs, toy = {}, replace(config, model=f"{out.path}/base")
    for task, (method, r) in product(TASKS, [("full", 0), ("lora", config.lora_r)]):
        run = out.path / f"{task}-{method}"
        toy.data, toy.resume = f"{out.path}/{task}.jsonl", config.resume and run.exists()
        runs[run.name] = last = train(replace(toy, lora_r=r, output_dir=str(run)))
    if common.rank() > 0:
        return last
    model, tokenizer = common.load(toy.model)
    say("\nrun           loss before     after  trainable  optimizer bytes  checkpoint bytes")
    for name, result in runs.items():
        file = min((out.path / name).glob("*/*.safetensors"))  # the adapter, or else the model
        losses = f"{result['before']['loss']:>12.3f}{result['after']['loss']:>10.3f}"
        sizes = f"{result['trainable_parameters']:>11,}{result['optimizer_bytes']:>17,}"
        say(f"{name:<13}{losses}{sizes}{file.stat().st_size:>18,}")
    prompt, replies = tokenizer.encode("?headge="), {}
    answer = partial(common.generate, model, [prompt], [0], tokenizer.stop_ids, 7, temperature=0)
    for task in TASKS:  # one base in memory, and its adapters take turns
        set_adapter(model, read_adapter(model, out.path / f"{task}-lora/adapter"))
        unmerged = 1000 * min(repeat(answer, number=1, repeat=50))
        merged = 1000 * min(repeat(answer, setup=lambda: merge_lora(model), number=1, repeat=50))
        replies[task] = tokenizer.decode(answer()[0])
        say(f"{task}: headge -> {replies[task]}, in {unmerged:.1f} ms, or {merged:.1f} ms merged")
    own = shutil.ignore_patterns("settings.json", "checkpoint")
    shutil.copytree(run, out.path, ignore=own, dirs_exist_ok=True)  # the last run's results
    logs = {name: common.read_rows(f"{out.path}/{name}/metrics.jsonl", []) for name in runs}
    plot(logs, out.path / "curves.png")
    return out.finish(last["before"], last["after"], runs=runs, replies=replies)


if __name__ == "__main__":
    common.launch(train, Config)
