"""LoRA: Low-Rank Adaptation of Large Language Models (arXiv:2106.09685).

Fine-tuning changes a weight matrix by some dW, and that change needs only a low rank. So freeze the
matrix and learn dW = B A, for a thin B and A. They are a tiny share of the parameters, they can be
added into the matrix so that inference costs no more, and one base model can serve many tasks.

    torchrun lora.py        # the demo: two tasks on one tiny base, beside full fine-tuning
    torchrun --nproc-per-node 8 lora.py --model Qwen/Qwen2.5-1.5B-Instruct --data tatsu-lab/alpaca

    Eq. 3       the low-rank update                 LoRALinear
    Sec. 4.2    which matrices to adapt             add_lora
    Sec. 4.1    merging, and switching tasks        merge_lora, set_adapter
    Eqs. 1, 2   the loss, on the target only        lora, target_loss
    Eq. 4       do two updates share directions?    subspace_similarity
    Sec. 7.3    what does the update amplify?       amplification

Where we differ from the paper:
- A starts uniform, as in the authors' code, and not Gaussian. Eq. 2's sum is a mean over tokens.
- We clip the gradient's norm to 1, and have no label smoothing.
- By default a run is shorter, with no warm-up, decay of the learning rate, weight decay or dropout.
  Config's comments give the paper's settings for GPT-2 (Table 11).

Shapes: a matrix maps k inputs to d outputs, and r is the rank. A sequence has T tokens.
"""

import sys
import timeit
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from random import Random
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import Duration, Files, Free, Ids, Positive, Rate, Row, Run, Tokenizer, Transformer


@dataclass(kw_only=True)
class Config(common.Flags):
    """Fine-tune a language model with LoRA. Flags left at None are chosen to suit the model."""

    lora_r: int = 4  # the rank (paper: 4); 0 is full fine-tuning
    lora_alpha: Positive[float] = 32  # the update is scaled by alpha / r (paper: 32)
    lora_dropout: float = 0.0  # on the update's input (paper: 0.1)
    target_modules: tuple[str, ...] = ("q_proj", "v_proj")  # layers to adapt, or all-linear
    bf16_base: bool = False  # hold the blocks' frozen matrices in bf16; needs --dtype bfloat16

    max_steps: Free[int] | None = None  # 0 only evaluates; on a GPU the default is one epoch
    num_train_epochs: Free[Duration[float]] | None = None  # in place of --max-steps (paper: 5)
    learning_rate: Rate | None = None  # the peak, reached after the warm-up (paper: 2e-4)
    warmup_steps: int = 0  # steps over which the learning rate rises (paper: 500)
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = "constant"  # paper: linear
    weight_decay: float = 0.0  # AdamW's weight decay, on the matrices (paper: 0.01)
    batch_size: Positive[int] | None = None  # rows per step, over all ranks (paper: 8)
    micro_batch_size: Free[Positive[int]] | None = None  # rows in one forward pass

    # Only `train` reads these: they say how files become a model and rows.
    adapter: common.Source = None  # start from this adapter (PEFT's format), and use its settings
    completion_column: Files[str] | None = None  # the replies' column, if its name is unusual
    max_length: Files[int] = 1024  # most tokens per sequence; the end of a longer reply is cut
    save_steps: int = 200  # save every so many steps, and every ten minutes

    def check(self) -> None:
        common.require(bool(self.model) == bool(self.data), "--model and --data go together")
        common.require(self.lora_dropout < 1, "--lora-dropout must be under 1")
        common.require(self.lora_r or self.adapter or not self.bf16_base, "--bf16-base needs LoRA")


DEFAULTS = {  # for a tiny model, a real model on a CPU, and a real model on a GPU
    "max_steps": (200, 100, None),
    "num_train_epochs": (None, None, 1),
    "learning_rate": (2e-3, 1e-3, 2e-4),
    "batch_size": (32, 8, 32),
    "micro_batch_size": (256, 8, 8),
    "eval_size": (500, 128, 1000),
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
            # W0 may be shared, with a tied embedding or another model, so change a copy.
            layer.weight = nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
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

    for name in names:
        owner = model.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, nn.MultiheadAttention | nn.TransformerEncoderLayer):
            cause = f"{type(owner).__name__} reads its weight directly, and would skip the update"
            raise ValueError(f"{name} cannot be adapted: {cause}")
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


def lora(
    model: Transformer,  # it gets an adapter as `config` says, unless it `is_ready` to train
    tokenizer: Tokenizer,
    rows: Sequence[list[Span]],
    held_out: Sequence[list[Span]],
    config: Config,
    run: Run,
    is_ready: bool = False,
) -> Row:
    """Returns the size of what was trained."""
    config = run.configure(config, defaults_for(config), model)
    epochs = config.num_train_epochs
    steps = common.count_steps(config.max_steps, epochs, len(rows), config.batch_size)

    if not is_ready:
        adapt(model, config, config.lora_dropout)
    run.place(model)
    optimizer = common.make_optimizer(model, config.weight_decay)
    run.track(model=model, optimizer=optimizer)

    def test() -> Row:
        return evaluate(model, tokenizer, held_out[: config.eval_size], config, run)

    for step in run.steps(steps, test, show=["loss"]):
        model.train()  # which turns on any dropout
        torch.manual_seed(hash((config.seed, step, common.rank())))  # for its masks
        batch = common.batch_at(rows, step, config.batch_size, config.seed)
        run.log(batch_loss(model, batch, config))
        fraction = common.schedule(step, steps, config.warmup_steps, config.lr_scheduler_type)
        run.log(common.take_step(optimizer, fraction * config.learning_rate))
    return sizes_of(optimizer)


def defaults_for(config: Config) -> Row:
    return DEFAULTS if config.lora_r or config.adapter else DEFAULTS | FULL_DEFAULTS


def adapt(model: Transformer, config: Config | common.AdapterFlags, dropout: float = 0.0) -> None:
    """Give the model the adapter that the flags ask for, if any. Other scripts call this too."""
    common.require(not get_adapter(model), "the model already has an adapter, so give it no other")
    torch.manual_seed(config.seed)  # for A
    if config.adapter:
        set_adapter(model, read_adapter(model, config.adapter), dropout)
    elif config.lora_r:
        targets = ",".join(config.target_modules).split(",")  # split at commas or spaces
        try:
            add_lora(model, config.lora_r, config.lora_alpha, dropout, targets)
        except ValueError as error:
            raise common.UserError(f"--target-modules: {error}") from None

    if config.bf16_base:  # a frozen weight takes no small updates, so it needs no fp32
        common.require(config.dtype == "bfloat16", "--bf16-base needs --dtype bfloat16")
        for p in model.layers.parameters():
            if p.dim() == 2 and not p.requires_grad:
                p.data = p.data.bfloat16()


# ---- The loss, for a step and for evaluation ----------------------------------------------------


def target_loss(model: Transformer, rows: Sequence[list[Span]]) -> Tensor:
    """Eq. 2: the mean of -log p(token | all before it) over the rows' target tokens."""
    spans = [span for row in rows for span in row]
    prompts = [span.prompt for span in spans]
    logps, _ = common.completion_logps(model, prompts, [span.rest for span in spans])
    is_target = common.pad([span.is_target for span in spans], False)  # (spans, T), as logps
    return -logps[is_target].mean()


def count_targets(row: list[Span]) -> int:
    return sum(sum(span.is_target) for span in row)


def batch_loss(model: Transformer, batch: Sequence[list[Span]], config: Config) -> Row:
    """The batch's loss. Outside no_grad, the model also gets this rank's part of its gradient."""
    parts = []
    # A micro-batch's share is that of its targets, so every token weighs the same.
    for micro, share in common.micro_batches(batch, config.micro_batch_size, count_targets):
        loss = target_loss(model, micro)
        if torch.is_grad_enabled():
            (share * loss).backward()
        parts.append((share, {"loss": loss.detach()}))
    return common.mean_of(parts)


@torch.no_grad()
def evaluate(
    model: Transformer, tokenizer: Tokenizer, rows: Sequence, config: Config, run: Run
) -> Row:
    """The held-out loss per target token. It also shows how two replies begin."""
    model.eval()
    if not rows:
        return {}
    shown = []
    for row in rows[:2]:
        prompt = row[0].prompt
        limit = min(24, model.config.max_position_embeddings - len(prompt))
        [reply] = common.generate(model, [prompt], [0], tokenizer.stop_ids, limit, temperature=0)
        shown.append({"prompt": tokenizer.decode(prompt), "completion": tokenizer.decode(reply)})
    run.show(shown)
    return batch_loss(model, rows, config)


def sizes_of(optimizer: torch.optim.Optimizer) -> Row:
    """Sec. 4.2: Adam keeps two numbers per trained weight, and that is where LoRA saves memory."""
    weights = [p for group in optimizer.param_groups for p in group["params"]]
    moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
    return {
        "trainable_parameters": sum(p.numel() for p in weights),
        "optimizer_bytes": sum(tensor.nbytes for tensor in moments),
    }


# ---- Sec. 7: why a small rank is enough. Try these on a trained adapter ------------------------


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
LETTERS = Tokenizer(b"abcdefghABCDEFGH0123?=")


def make_toy(seed: int) -> tuple[Transformer, list[Row], list[Row]]:
    """A base model, and each task's rows.

    It is pretrained on prompts that start with a skill's digit. A task has "?" in its place.
    """
    rng = Random(0)
    drawn = ["".join(rng.choices("abcdefgh", k=6)) for _ in range(30_000)]
    words = list(dict.fromkeys(drawn))  # each once

    torch.manual_seed(seed)
    sizes: Row = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = Transformer(common.ModelConfig(LETTERS.vocab_size, num_hidden_layers=2, **sizes))
    optimizer = common.make_optimizer(model)
    common.say(f"Pretraining the toy model for {TOY_STEPS} steps")
    for _ in range(TOY_STEPS):
        batch = rng.sample(words[5000:], 8)  # other words than the tasks have
        prompts = []
        replies = []
        for sign, skill in enumerate(SKILLS.values()):
            prompts += [LETTERS.encode(f"{sign}{word}=") for word in batch]
            replies += [LETTERS.encode_reply("".join(skill(word))) for word in batch]
        logps, _ = common.completion_logps(model, prompts, replies)
        (-logps.mean()).backward()
        common.take_step(optimizer, 3e-3, alone=True)

    def rows_for(task: str) -> list[Row]:
        return [{"prompt": f"?{w}=", "completion": "".join(SKILLS[task](w))} for w in words[:5000]]

    return model, rows_for("reverse"), rows_for("sort")


def take_turns(model: Transformer, adapters: dict[str, Adapter]) -> dict[str, str]:
    """Sec. 4.1: one base is in memory, and its adapters take turns. Merged, they cost nothing."""
    prompt = LETTERS.encode("?headge=")

    def answer() -> Ids:
        return common.generate(model, [prompt], [0], LETTERS.stop_ids, 7, temperature=0)[0]

    def milliseconds() -> float:
        """The fastest of 50 answers."""
        return 1000 * min(timeit.repeat(answer, number=1, repeat=50))

    replies = {}
    for task, adapter in adapters.items():
        set_adapter(model, adapter)
        times = {"ms": milliseconds()}
        merge_lora(model)
        times["ms when merged"] = milliseconds()
        replies[task] = LETTERS.decode(answer())
        common.say(f"{task}: headge -> {replies[task]}", times)
    return replies


def demo(config: Config) -> Run:
    """The demo, in memory: each task by full fine-tuning, and by LoRA."""

    def spans_of(row: Row) -> list[Span]:
        reply = LETTERS.encode_reply(row["completion"])
        return [Span(LETTERS.encode(row["prompt"]), reply, is_target=[True] * len(reply))]

    base, *files = make_toy(config.seed)
    adapters = {}
    for task, file in zip(TASKS, files, strict=True):
        rows, held_out = ([spans_of(row) for row in part] for part in common.hold_out(file))
        for name, r in [(f"{task}-full", 0), (f"{task}-lora", config.lora_r)]:
            common.say(f"\n---- {name}")
            model = common.copy_of(base)
            run = Run()
            sizes = lora(model, LETTERS, rows, held_out, replace(config, lora_r=r), run)
            common.say("trained", sizes)
        adapters[task] = get_adapter(model)
    take_turns(base, adapters)
    return run


# ---- Real checkpoints and files. Only what follows needs plumbing/ ------------------------------


def save_adapter(model: nn.Module, folder: str | Path, base: str) -> None:
    """Write only A and B, in PEFT's format, with the name of the `base` model that they fit."""
    from plumbing.models import adapters

    adapters.save_adapter(model, Path(folder), base)


def read_adapter(model: Transformer, source: str | Path) -> Adapter:
    """An adapter in PEFT's format, from a folder or the hub, for `set_adapter`."""
    from plumbing.models import adapters

    return {name: Update(*update) for name, update in adapters.read_updates(model, source).items()}


def train(config: Config, model: Transformer | None = None) -> Row:
    """Adapt `config.model`, or train what requires grad in a ready `model`. Returns a summary."""
    from plumbing import Job, data

    with Job("lora", config) as job:
        if config.model is None:
            return demo_with_files(config, job)
        base, tokenizer = job.load(config.model, model)
        config = job.run.configure(config, defaults_for(config), base)
        if model is None:
            adapt(base, config, config.lora_dropout)
        tokenizer.suit_endings_to(base)

        columns = {"completion": config.completion_column}
        rows, held_out = job.read(data.Demonstrations, tokenizer, make=Span, columns=columns)

        sizes = lora(base, tokenizer, rows, held_out, config, job.run, is_ready=True)
        job.run.save_model(base, tokenizer)  # adapter/ has only A and B, and model/ is merged
        return job.finish([("step", ["loss", "eval_loss"])], **sizes)


def demo_with_files(config: Config, job: Any) -> Row:
    """The demo again, where each of the four is an ordinary run in a subfolder."""
    from plumbing import pretrained

    common.require(config.lora_r and config.max_steps != 0, "--lora-r and --max-steps cannot be 0")
    base, *files = job.write_toy(make_toy, LETTERS, ["base", "reverse.jsonl", "sort.jsonl"])
    runs = {}
    for task, file in zip(TASKS, files, strict=True):
        runs[f"{task}-full"] = replace(config, model=base, data=file, lora_r=0)
        runs[f"{task}-lora"] = replace(config, model=base, data=file)
    summaries = job.run_each(train, runs)

    table = {}
    for name, summary in summaries.items():
        saved = min((job.run.path / name).glob("*/*.safetensors"))  # adapter/ sorts before model/
        table[name] = {
            "loss before": summary["before"].get("loss"),
            "after": summary["after"].get("loss"),
            "trainable": summary["trainable_parameters"],
            "optimizer bytes": summary["optimizer_bytes"],
            "checkpoint bytes": saved.stat().st_size,
        }
    job.say_table(table, corner="run")
    job.plot_runs(list(runs), ["loss"])

    model, _ = pretrained.load(base)
    adapters = {task: read_adapter(model, job.run.path / f"{task}-lora/adapter") for task in TASKS}
    return job.finish([], runs=summaries, replies=take_turns(model, adapters))


if __name__ == "__main__":
    if find_spec("plumbing") and common.__name__ == "common":  # it needs common.py by that name
        import plumbing

        plumbing.launch(train, Config)
    elif sys.argv[1:]:
        sys.exit("Flags need papertrain's plumbing/. Without it, edit Config and run the demo.")
    else:  # this file was copied out with only common.py
        demo(Config())
