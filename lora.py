"""LoRA: Low-Rank Adaptation of Large Language Models (arXiv:2106.09685).

Fine-tuning changes a weight matrix by some dW, and that change needs only a low rank. So freeze the
matrix and learn dW = B A, for a thin B and A. They are a tiny share of the parameters, they can be
added into the matrix so that inference costs no more, and one base model can serve many tasks.

    torchrun lora.py        # the demo: two tasks on one tiny base, beside full fine-tuning
    torchrun --nproc-per-node 8 lora.py --model Qwen/Qwen2.5-1.5B-Instruct --data tatsu-lab/alpaca

    Eq. 3       the low-rank update                 LoRALinear
    Sec. 4.2    which matrices to adapt             add_lora
    Sec. 4.1    merging, and switching tasks        merge_lora, set_adapter
    Eqs. 1, 2   the loss, on the target only        train, target_logp
    Eq. 4       do two updates share directions?    subspace_similarity
    Sec. 7.3    what does the update amplify?       amplification

Where we differ from the paper, whose values in Config are GPT-2's (Table 11):
- A starts uniform, as in the authors' code, and not Gaussian. Eq. 2's sum is a mean over tokens.
- We clip gradients, and have no label smoothing. By default the learning rate is constant, and
  there is no weight decay or dropout.

Shapes: a matrix maps k inputs to d outputs, and r is the rank. A sequence has T tokens.
"""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from timeit import repeat
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import common
from common import Ids, Row, Transformer
from plumbing import files, flags, pretrained
from plumbing.command_line import launch
from plumbing.data import split
from plumbing.messages import blame, progress, require, say, say_samples, say_table
from plumbing.models import devices, sharding
from plumbing.models.adapters import read_updates, save_adapter  # noqa: F401, as lora.save_adapter
from plumbing.models.tokenizer import Tokenizer, byte_tokenizer
from plumbing.runs import plots, results
from plumbing.runs.run import Run


@dataclass
class Config:
    """Fine-tune a language model with LoRA. Flags left at None are chosen to suit the model."""

    model: str | None = None  # hub id or folder; None runs the demo
    data: str | None = None  # a file, or the hub's NAME[:CONFIG[:SPLIT]]: replies, chats or text
    eval_data: str | None = None  # None holds out a tenth of --data's prompts
    prompt_column: str | None = None  # the prompts' column, if its name is not a usual one
    completion_column: str | None = None  # the replies' column, if its name is not a usual one

    lora_r: int = 4  # the rank (paper: 4); 0 is full fine-tuning
    lora_alpha: float = 32  # the update is scaled by alpha / r (paper: 32)
    lora_dropout: float = 0.0  # on the update's input (paper: 0.1)
    target_modules: tuple[str, ...] = ("q_proj", "v_proj")  # layers to adapt, or all-linear
    adapter: str | None = None  # start from this adapter (PEFT's format), and use its settings
    bf16_base: bool = False  # hold the blocks' frozen matrices in bf16; needs --dtype bfloat16

    max_steps: int | None = None  # 0 only evaluates; on a GPU the default is one epoch
    learning_rate: float | None = None  # the peak, reached after the warm-up (paper: 2e-4)
    warmup_steps: int = 0  # steps over which the learning rate rises (paper: 500)
    batch_size: int | None = None  # rows per step, over all ranks (paper: 8)
    micro_batch_size: int | None = None  # rows in one forward pass
    max_length: int = 1024  # most tokens per row; the end of a longer reply is cut
    eval_size: int | None = None  # most held-out rows to evaluate; 0 skips evaluation
    eval_steps: int = 0  # also evaluate every so many steps
    save_steps: int = 200  # save a checkpoint every so many steps, and at the end

    output_dir: str | None = None  # None makes a new folder under runs/
    resume: bool = False  # continue the run in --output-dir
    seed: int = 0  # decides A, the order of the rows, dropout, and the demo's model
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"  # auto is CUDA where there is one
    dtype: Literal["float32", "bfloat16"] | None = None  # of matrix products; A and B stay fp32
    gradient_checkpointing: bool = False  # recompute activations: less memory, more time
    compile: bool = False  # torch.compile
    fsdp: bool = False  # shard the model and the optimizer over the ranks, by FSDP2

    num_train_epochs: float | None = None  # in place of --max-steps (paper: 5)
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = "constant"  # paper: linear
    weight_decay: float = 0.0  # AdamW's weight decay, on all trained weights (paper: 0.01)
    chat_template_kwargs: str | None = None  # JSON, such as '{"enable_thinking": false}'


DEFAULTS = {  # for a tiny model, a real model on a CPU, and a real model on a GPU
    "max_steps": (200, 100, None),
    "learning_rate": (2e-3, 1e-3, 2e-4),
    "batch_size": (32, 8, 32),
    "micro_batch_size": (256, 8, 8),
    "eval_size": (500, 128, 1000),
    "dtype": ("float32", "float32", "bfloat16"),
}
FULL_DEFAULTS = {"learning_rate": (1e-3, 5e-5, 1e-5)}  # for --lora-r 0

# ---- Sec. 4: the method. It works on any torch model: to paste it, copy this whole section -----

Adapter = dict[str, "Update"]  # by the name of the layer that it updates


class Update(NamedTuple):
    A: nn.Parameter  # (r, k)
    B: nn.Parameter  # (d, r)
    scale: float  # alpha / r


class LoRALinear(nn.Module):
    """Eq. 3, with the scale from the text after it:  h = W0 x + (alpha / r) B A x.

    It takes the place of a Linear, and shares its W0.
    """

    def __init__(self, base: nn.Linear, update: Update, dropout: float = 0.0) -> None:
        super().__init__()
        self.weight, self.bias = base.weight, base.bias
        self.A, self.B, self.scale = update
        self.dropout = dropout
        self.merged = False
        self.transposed = is_conv1d(base)  # only in transformers' GPT-2
        self.kind = type(base) if self.transposed else nn.Linear  # what `plain` turns back into
        self.train(base.training)
        if not base.weight.is_meta:  # a weight that is still to be read is on no device yet
            self.to(base.weight.device)

    def forward(self, x: Tensor) -> Tensor:
        h = F.linear(x, matrix_of(self), self.bias)  # (..., d)
        if self.merged:
            return h
        # A first and then B, so that the large B A is never formed.
        dropped = F.dropout(x.to(self.A.dtype), self.dropout, self.training)
        thin = F.linear(dropped, self.A)  # (..., r)
        return h + F.linear(self.scale * thin, self.B).to(h.dtype)

    def delta(self) -> Tensor:
        return (self.scale * self.B @ self.A).detach()  # dW, (d, k)

    def saved_weight(self) -> Tensor:
        """W0 + dW, which every script saves as this layer's weight."""
        return matrix_of(self) if self.merged else matrix_of(self) + self.delta()

    def plain(self) -> nn.Module:
        """A layer like the one that this replaced, on the same weights."""
        with torch.device("meta"):  # which allocates nothing
            layer = self.kind(self.weight.size(1), self.weight.size(0))
        layer.weight, layer.bias = self.weight, self.bias
        return layer.train(self.training)


def add_lora(
    model: nn.Module,
    r: int = 4,
    alpha: float = 32,
    dropout: float = 0.0,
    target_modules: Sequence[str] = ("q_proj", "v_proj"),  # ends of names, or all-linear
) -> nn.Module:
    """Freeze `model`, and give each target a new update."""
    adapter = {}
    for name in find_targets(model, target_modules):
        d, k = matrix_of(model.get_submodule(name)).shape
        A = torch.empty(r, k).uniform_(-(k**-0.5), k**-0.5)
        B = A.new_zeros(d, r)  # so B A is zero, and training starts at the pretrained model
        adapter[name] = Update(nn.Parameter(A), nn.Parameter(B), scale=alpha / r)
    return set_adapter(model, adapter, dropout)


def merge_lora(model: nn.Module, merged: bool = True) -> nn.Module:
    """Sec. 4.1: W = W0 + dW, which adds no latency. `merged=False` subtracts dW again.

    A 16-bit model becomes fp32, since a small dW would round away.
    """
    for layer in layers_of(model, LoRALinear).values():
        if layer.merged != merged:
            if layer.weight.itemsize < 4:
                model.float()
            matrix_of(layer).data.add_(layer.delta(), alpha=1 if merged else -1)
            layer.merged = merged
    return model


def merge_and_unload(model: nn.Module) -> nn.Module:
    """Merge for good, and leave a model with no trace of LoRA, to save or serve."""
    merge_lora(model)
    for name, layer in layers_of(model, LoRALinear).items():
        model.set_submodule(name, layer.plain())
    return model


def get_adapter(model: nn.Module) -> Adapter:
    layers = layers_of(model, LoRALinear)
    return {name: Update(layer.A, layer.B, layer.scale) for name, layer in layers.items()}


def set_adapter(model: nn.Module, adapter: Adapter, dropout: float = 0.0) -> nn.Module:
    """Sec. 4.1: switch tasks. Any earlier adapter is unmerged and taken off; {} leaves the base."""
    merge_lora(model, merged=False)
    for name, layer in layers_of(model, LoRALinear).items():
        model.set_submodule(name, layer.plain())

    model.requires_grad_(False)  # W0 is frozen. A and B are attached after this, so they train
    for name, update in adapter.items():
        base: Any = model.get_submodule(name)
        model.set_submodule(name, LoRALinear(base, update, dropout))
    return model


def find_targets(model: nn.Module, targets: Sequence[str]) -> list[str]:
    """The names of the layers to adapt. A tied head is never one: it is the embedding too."""
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    linears = []
    for name, layer in model.named_modules():
        is_linear = isinstance(layer, nn.Linear | LoRALinear) or is_conv1d(layer)
        if is_linear and uses[id(layer.weight)] == 1:
            linears.append(name)

    if isinstance(targets, str):
        targets = [targets]
    names = []
    for target in targets:
        if target == "all-linear":
            found = [name for name in linears if name != "lm_head"]
        else:
            found = ending(linears, [target])
        if not found:
            known = sorted({name.rpartition(".")[2] for name in linears})
            raise ValueError(f"no linear layer is named {target}; there are {', '.join(known)}")
        names += found
    return names


def is_conv1d(layer: nn.Module) -> bool:
    """transformers builds GPT-2 from these: linear layers that store their matrix transposed."""
    return type(layer).__name__ == "Conv1D" or getattr(layer, "transposed", None) is True


def matrix_of(layer: Any) -> Tensor:
    return layer.weight.T if is_conv1d(layer) else layer.weight  # (d, k)


def layers_of(model: nn.Module, kind: type | tuple[type, ...]) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def ending(names: Iterable[str], ends: Iterable[str]) -> list[str]:
    """The names whose last parts are one of `ends`: q_proj finds layers.0.self_attn.q_proj."""
    dotted = tuple(f".{end}" for end in ends)
    return [name for name in names if f".{name}".endswith(dotted)]


# ---- The loop: ordinary fine-tuning, of whatever is not frozen ---------------------------------


class Span(NamedTuple):
    """A row of data is a list of these: usually one, but a chat template may rewrite old turns."""

    prompt: Ids
    rest: Ids
    is_target: list[bool]  # for each token of `rest`; False in a chat's user turns


def train(config: Config, model: Transformer | None = None) -> Row:
    """Adapt `config.model`, or train what requires grad in a ready `model`. Returns a summary."""
    check(config)
    device = devices.pick_device(config.device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():  # from torchrun
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")

    with Run(config, "lora") as run:  # the output folder: log, checkpoints and results
        if config.model is None:
            return demo(config, run)
        base, tokenizer = pretrained.load(config.model, ready=model, lazy=True)
        uses_lora = config.lora_r or config.adapter
        defaults = DEFAULTS if uses_lora else DEFAULTS | FULL_DEFAULTS
        config = flags.fill_defaults(config, defaults, base, device)
        rows, held_out = split.read_demonstrations(config, tokenizer, Span, run)
        config = flags.count_steps(config, len(rows))

        torch.manual_seed(config.seed)  # for A
        model = model or adapt(base, config)
        if config.fsdp:
            sharding.shard(model, device)
        devices.place(model, device, config)
        optimizer = make_optimizer(model, config.learning_rate, config.weight_decay)

        run.track(config, model=model, optimizer=optimizer)  # what a checkpoint holds
        if not run.resumed:
            run.before = evaluate(model, tokenizer, held_out, config)

        for step in run.steps(config.max_steps, show=["loss"]):
            torch.manual_seed(hash((config.seed, step, common.rank())))  # for dropout
            batch = common.batch_at(rows, step, config.batch_size, config.seed)
            if config.fsdp:
                batch = common.in_equal_shares(batch)
            metrics = backward(model, batch, config)

            learning_rate = config.learning_rate * schedule(step, config)
            optimizer.param_groups[0]["lr"] = learning_rate
            grad_norm = optimizer_step(optimizer)

            run.report(metrics | {"grad_norm": grad_norm, "learning_rate": learning_rate})
            if run.evaluation_is_due():
                run.report_evaluation(evaluate(model, tokenizer, held_out, config, step))

        after = run.before
        if run.history:
            after = evaluate(model, tokenizer, held_out, config, len(run.history))
        run.save_model(model, tokenizer)  # adapter/ has only A and B, and model/ is merged
        run.plot([("step", ["loss", "eval_loss"])])
        return run.finish(run.before, after, **sizes_of(optimizer))


def check(config: Config) -> None:
    flags.check(config, may_be_zero={"lora_r", "lora_dropout"})
    require((config.model is None) == (config.data is None), "--model and --data go together")
    require(config.lora_dropout < 1, "--lora-dropout must be under 1")


def adapt(model: Transformer, config: Config) -> Transformer:
    """Give the model the adapter that the flags ask for, if any."""
    if config.adapter:
        set_adapter(model, read_adapter(model, config.adapter), config.lora_dropout)
    elif config.lora_r:
        targets = ",".join(config.target_modules).split(",")  # split at commas or spaces
        with blame("--target-modules"):
            add_lora(model, config.lora_r, config.lora_alpha, config.lora_dropout, targets)

    if config.bf16_base:  # a frozen weight takes no small updates, so it needs no fp32
        require(config.dtype != "float32", "--bf16-base needs --dtype bfloat16")
        for p in model.layers.parameters():
            if p.dim() == 2 and not p.requires_grad:
                p.data = p.data.bfloat16()
    return model


def read_adapter(model: Transformer, source: str | Path) -> Adapter:
    """An adapter in PEFT's format, from a folder or the hub, for `set_adapter`."""
    return {name: Update(*update) for name, update in read_updates(model, source).items()}


# ---- One step ----------------------------------------------------------------------------------


def target_logp(model: Transformer, rows: Sequence[list[Span]]) -> Tensor:
    """Eq. 2: the sum of log p(token | all before it) over the rows' target tokens."""
    spans = [span for row in rows for span in row]
    prompts = [span.prompt for span in spans]
    logps, _ = common.completion_logps(model, prompts, [span.rest for span in spans])
    is_target = common.pad([span.is_target for span in spans], False)  # (spans, T), as logps
    return logps[is_target].sum()


def count_targets(rows: Sequence[list[Span]]) -> int:
    return sum(sum(span.is_target) for row in rows for span in row)


def backward(model: Transformer, batch: list[list[Span]], config: Config) -> Row:
    """Give the model this rank's part of the batch's gradient. Returns the batch's loss."""
    model.train()  # which turns on any dropout

    # Dividing by the whole batch's count makes every token weigh the same, in any micro-batch.
    targets = count_targets(batch)
    parts = []
    for micro in common.my_chunks(batch, config.micro_batch_size):
        loss = -target_logp(model, micro) / targets
        loss.backward()
        parts.append({"loss": loss.detach()})
    return common.add_up(parts)


def schedule(step: int, config: Config) -> float:
    """The learning rate as a fraction of its peak: a warm-up, and then any decay."""
    if step <= config.warmup_steps:
        return step / config.warmup_steps
    done = (step - 1 - config.warmup_steps) / (config.max_steps - config.warmup_steps)
    shapes = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return shapes[config.lr_scheduler_type]


def make_optimizer(
    model: nn.Module, learning_rate: float, weight_decay: float = 0
) -> torch.optim.Optimizer:
    weights = [p for p in model.parameters() if p.requires_grad]
    return torch.optim.AdamW(
        weights, learning_rate, betas=(0.9, 0.95), weight_decay=weight_decay, fused=True
    )


def optimizer_step(optimizer: torch.optim.Optimizer, across_ranks: bool = True) -> float:
    """Add up the ranks' gradients, clip their norm to 1, and step. Returns that norm."""
    weights = optimizer.param_groups[0]["params"]
    if across_ranks and dist.is_initialized():
        for bucket in common.gradient_buckets(weights):
            dist.all_reduce(bucket)

    norm = nn.utils.clip_grad_norm_(weights, 1.0).item()
    require(math.isfinite(norm), "the loss is not finite: try a lower --learning-rate")
    optimizer.step()
    optimizer.zero_grad()
    return norm


# ---- Evaluation --------------------------------------------------------------------------------


@torch.no_grad()
def evaluate(
    model: Transformer, tokenizer: Tokenizer, rows: list, config: Config, step: int = 0
) -> Row:
    """The held-out loss per target token. It also shows how two replies begin."""
    model.eval()
    if not rows:
        return {}
    model = sharding.whole(model)  # with --fsdp, a copy that this rank can run by itself

    shown = []
    for row in rows[:2]:
        prompt = row[0].prompt
        limit = min(24, config.max_length - len(prompt))
        [reply] = common.generate(model, [prompt], [0], tokenizer.stop_ids, limit, temperature=0)
        shown.append((tokenizer.decode(prompt), tokenizer.decode(reply)))
    say_samples(step, shown)

    targets = count_targets(rows)
    micro_batches = progress(common.my_chunks(rows, config.micro_batch_size), "scoring")
    return common.add_up([{"loss": -target_logp(model, m) / targets} for m in micro_batches])


def sizes_of(optimizer: torch.optim.Optimizer) -> Row:
    """Sec. 4.2: Adam keeps two numbers per trained weight, and that is where LoRA saves memory."""
    weights = optimizer.param_groups[0]["params"]
    moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
    return {
        "trainable_parameters": sum(p.numel() for p in weights),
        "optimizer_bytes": sum(tensor.nbytes for tensor in moments),
    }


# ---- Sec. 7: why a small rank is enough. experiments/lora_subspaces.py uses these --------------


def subspace_similarity(A: Tensor, other: Tensor, i: int, j: int) -> float:
    """Eq. 4: how much A's top i input directions overlap the other's top j, from 0 to 1."""
    own = torch.linalg.svd(A.detach(), full_matrices=False).Vh[:i]  # (i, k)
    others = torch.linalg.svd(other.detach(), full_matrices=False).Vh[:j]  # (j, k)
    return (own @ others.T).square().sum().item() / min(i, j)


def amplification(W: Tensor, delta: Tensor, r: int) -> float:
    """Sec. 7.3: ||dW|| / ||U^T W V^T||, where U and V hold dW's top r singular vectors."""
    U, _, V = torch.linalg.svd(delta.detach(), full_matrices=False)
    along = U[:, :r].T @ W @ V[:r].T  # (r, r)
    return (delta.norm() / along.norm()).item()


# ---- The demo: one base, two tasks -------------------------------------------------------------

SKILLS: dict[str, Callable] = {"copy": str, "reverse": reversed, "sort": sorted, "shout": str.upper}
TASKS = "reverse", "sort"
TOY_STEPS = 800  # of pretraining


def demo(config: Config, run: Run) -> Row:
    """Each task, by full fine-tuning and by LoRA, is an ordinary run in a subfolder."""
    require(config.lora_r and config.max_steps != 0, "--lora-r and --max-steps cannot be 0")
    run.prepare(make_toy, config.seed)
    run.track(config)

    summaries = {}
    for task in TASKS:
        toy = replace(config, model=f"{run.path}/base", data=f"{run.path}/{task}.jsonl")
        for name, r in [(f"{task}-full", 0), (f"{task}-lora", config.lora_r)]:
            summaries[name] = train(run.inner(replace(toy, lora_r=r), name))

    common.on_first_rank(compare_runs, run.path, summaries)
    replies = common.on_first_rank(take_turns, run.path)
    run.combine([name], model_from=name)  # the last run's log and model stand for the demo's
    last = summaries[name]
    return run.finish(last["before"], last["after"], runs=summaries, replies=replies)


def compare_runs(folder: Path, summaries: Row) -> None:
    table = {}
    history = []
    for name, summary in summaries.items():
        file = min((folder / name).glob("*/*.safetensors"))  # adapter/ sorts before model/
        table[name] = {
            "loss before": summary["before"].get("loss"),
            "after": summary["after"].get("loss"),
            "trainable": summary["trainable_parameters"],
            "optimizer bytes": summary["optimizer_bytes"],
            "checkpoint bytes": file.stat().st_size,
        }
        log = results.read_log(folder / name)
        history += [record | {"stage": name} for record in log]
    say_table(table, columns=table[name], corner="run")
    plots.curves(history, ["loss"], folder / "curves.png")


def take_turns(folder: Path) -> dict[str, str]:
    """Sec. 4.1: one base is in memory, and its adapters take turns. Merged, they cost nothing."""
    model, tokenizer = pretrained.load(f"{folder}/base")
    prompt = tokenizer.encode("?headge=")

    def answer() -> Ids:
        return common.generate(model, [prompt], [0], tokenizer.stop_ids, 7, temperature=0)[0]

    def milliseconds() -> float:
        """The fastest of 50 answers."""
        return 1000 * min(repeat(answer, number=1, repeat=50))

    replies = {}
    for task in TASKS:
        set_adapter(model, read_adapter(model, folder / f"{task}-lora/adapter"))
        unmerged = milliseconds()
        merge_lora(model)
        merged = milliseconds()
        replies[task] = tokenizer.decode(answer())
        say(f"{task}: headge -> {replies[task]}, in {unmerged:.1f} ms, or {merged:.1f} ms merged")
    return replies


def make_toy(folder: Path, seed: int) -> None:
    """Pretrain on prompts that start with a skill's digit. A task has "?" in its place."""
    rng = Random(0)
    drawn = ["".join(rng.choices("abcdefgh", k=6)) for _ in range(30_000)]
    words = list(dict.fromkeys(drawn))  # each once
    for task in TASKS:
        rows = [{"prompt": f"?{w}=", "completion": "".join(SKILLS[task](w))} for w in words[:5000]]
        files.write_rows(rows, folder / f"{task}.jsonl")

    torch.manual_seed(seed)
    tokenizer = byte_tokenizer(b"abcdefghABCDEFGH0123?=")
    shape = common.ModelConfig(
        tokenizer.vocab_size,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    model = Transformer(shape)
    optimizer = make_optimizer(model, 3e-3)
    for _ in trange(TOY_STEPS, desc="pretraining"):
        batch = rng.sample(words[5000:], 8)  # other words than the tasks have
        prompts = []
        replies = []
        for sign, skill in enumerate(SKILLS.values()):
            prompts += [tokenizer.encode(f"{sign}{word}=") for word in batch]
            replies += [tokenizer.encode_reply("".join(skill(word))) for word in batch]
        logps, _ = common.completion_logps(model, prompts, replies)
        (-logps.mean()).backward()
        optimizer_step(optimizer, across_ranks=False)
    pretrained.save(model, tokenizer, folder / "base")


if __name__ == "__main__":
    launch(train, Config)
