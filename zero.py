"""ZeRO: the Zero Redundancy Optimizer (arXiv:1910.02054).

In data parallelism every rank holds the same weights, gradients and optimizer state: 16 bytes a
parameter. ZeRO gives each rank one slice of them to own, and fetches the rest only when needed.
The update is the same, memory falls with the ranks, and a micro-batch's traffic is 1.5x at most.

    torchrun zero.py        # offline: four CPU ranks train at each stage, and measure it
    torchrun --nproc-per-node 8 zero.py --stage 3 --model Qwen/Qwen2.5-7B --data corpus.txt

    Sec. 3.1, Fig. 1    the bytes that a rank holds                 model_state_bytes
    Sec. 7              the bytes that it sends                     Ranks
    Sec. 5.1, P_os      stage 1 partitions optimizer states         Bucket, ZeRO.step
    Sec. 5.2, P_os+g    stage 2 also partitions gradients           ZeRO.on_gradient
    Sec. 5.3, P_os+g+p  stage 3 also partitions parameters          Block

Where we differ from the paper:
- The 16-bit type is bf16, which needs no loss scaling.
- A rank owns a slice of every layer, not a run of whole layers. The traffic is the same.
- Of ZeRO-R we have bounded buffers (Sec. 6.2). Partitioned activations (6.1) need tensor
  parallelism and are left out, and fragmentation (6.3) is left to PyTorch's allocator.
"""

import math
import os
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from tqdm import trange

import common
from common import Ids, Row, Tokenizer, Transformer, blame, require, say


@dataclass
class Config:
    """Train a language model with ZeRO. Flags left at None are chosen to suit the model."""

    model: str | None = None  # hub id or folder; None compares the stages on a tiny model
    data: str | None = None  # a file, or the hub's NAME[:CONFIG[:SPLIT]], with a column "text"
    eval_data: str | None = None  # None holds out the last tenth of --data
    from_scratch: bool = False  # pretrain: take only --model's shape and tokenizer

    stage: Literal[0, 1, 2, 3] | None = None  # 0 is plain data parallelism (paper's runs: 2)
    dtype: Literal["float32", "bfloat16"] | None = None  # of weights and gradients (Sec. 3.1)

    max_steps: int | None = None  # 0 only evaluates
    learning_rate: float | None = None  # constant after the warm-up
    warmup_steps: int = 0  # steps over which the learning rate rises
    batch_size: int | None = None  # rows a step, over all ranks
    micro_batch_size: int = 4  # rows in one forward pass
    max_length: int | None = None  # the text is cut into rows of this many tokens
    eval_size: int | None = None  # most held-out rows to evaluate; 0 skips evaluation
    eval_steps: int = 0  # also evaluate every so many steps
    save_steps: int = 200  # save a checkpoint every so many steps, and at the end

    output_dir: str | None = None  # None makes a new folder under runs/
    resume: bool = False  # continue the run in --output-dir, on as many ranks
    seed: int = 0  # decides the order of the rows, and any new weights
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"  # auto is CUDA where there is one
    gradient_checkpointing: bool = False  # recompute activations: less memory, more time
    compile: bool = False  # torch.compile


DEFAULTS = {  # for a tiny model, a real model on a CPU, and a real model on a GPU
    "stage": (2, 2, 2),
    "dtype": ("bfloat16", "float32", "bfloat16"),
    "max_steps": (40, 20, 1000),
    "learning_rate": (3e-3, 5e-5, 2e-5),
    "batch_size": (16, 8, 64),
    "max_length": (64, 256, 1024),
    "eval_size": (64, 32, 1000),
}

# ---- Secs. 3.1 and 7: what a rank holds, and what it sends -------------------------------------


def model_state_bytes(params: float, world_size: int, stage: int, *, mixed: bool = True) -> float:
    """Fig. 1: the bytes of weights, gradients and Adam's state on one of the N_d ranks."""
    # Mixed precision's K = 12 is an fp32 master and two moments. An fp32 weight is its own master.
    weights, gradients, optimizer = (2, 2, 12) if mixed else (4, 4, 8)
    optimizer_share = optimizer / (world_size if stage >= 1 else 1)
    gradient_share = gradients / (world_size if stage >= 2 else 1)
    weight_share = weights / (world_size if stage >= 3 else 1)
    return params * (optimizer_share + gradient_share + weight_share)


class Ranks:
    """The collectives. An all-reduce is a reduce-scatter and then an all-gather (Sec. 7.1).

    Stages 1 and 2 update the weights between those two halves, so they send nothing extra.
    Stage 3 gathers twice, for forward and for backward: three halves, or 1.5 times the traffic.
    """

    def __init__(self) -> None:
        self.count = dist.get_world_size() if dist.is_initialized() else 1
        self.me = dist.get_rank() if dist.is_initialized() else 0
        self.bytes_sent = 0

    def average(self, whole: Tensor, scatter: bool) -> Callable[[], Tensor]:
        """Start averaging over ranks. Returns a function that waits for our slice, or for all."""
        if self.count == 1:
            return lambda: whole
        self.bytes_sent += (1 if scatter else 2) * (whole.nbytes - whole.nbytes // self.count)
        if scatter:  # as all-to-all and a sum, since gloo's reduce-scatter is an all-reduce inside
            slices = torch.empty_like(whole).view(self.count, -1)
            work = dist.all_to_all_single(slices.view(-1), whole, async_op=True)
        else:
            work = dist.all_reduce(whole, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return slices.mean(0) if scatter else whole.div_(self.count)

        return wait

    def all_gather(self, whole: Tensor, mine: Tensor) -> None:
        """Fill `whole` with each rank's slice."""
        if len(whole) == len(mine):
            whole.copy_(mine)
        else:
            self.bytes_sent += whole.nbytes - mine.nbytes
            dist.all_gather(list(whole.chunk(self.count)), mine)


# ---- Sec. 5: the three stages ------------------------------------------------------------------


class Bucket:
    """A few parameters, laid end to end and padded, so that each rank can own an equal slice."""

    def __init__(self, block: nn.Module, params: list[nn.Parameter], zero: "ZeRO") -> None:
        self.block, self.params, self.shapes = block, params, [p.shape for p in params]
        self.ranks = zero.ranks
        full = self.flatten([p.detach() for p in params]).to(zero.device, torch.float32)
        if self.ranks.count > 1:
            dist.broadcast(full, src=0)
        size, me = (len(full) // self.ranks.count, self.ranks.me) if zero.stage else (len(full), 0)
        mine = slice(size * me, size * (me + 1))

        self.weights = full.to(zero.dtype)  # what the model computes with
        self.slice = self.weights[mine].clone() if zero.stage == 3 else self.weights[mine]
        # Small updates would round away in 16 bits, so the optimizer gets an fp32 master copy.
        needs_master = params[0].requires_grad and zero.dtype != torch.float32
        self.master = full[mine].clone() if needs_master else self.slice
        self.grad: Tensor | None = None  # of our slice, averaged over ranks
        self.lend()
        if zero.stage == 3:
            self.free()

    def flatten(self, tensors: list[Tensor]) -> Tensor:
        padding = tensors[0].new_zeros(-sum(t.numel() for t in tensors) % self.ranks.count)
        return torch.cat([t.flatten() for t in tensors] + [padding])

    def unflatten(self, flat: Tensor) -> dict[nn.Parameter, Tensor]:
        sizes = [shape.numel() for shape in self.shapes]
        pieces = zip(self.params, flat[: sum(sizes)].split(sizes), self.shapes, strict=True)
        return {p: piece.view(shape) for p, piece, shape in pieces}

    def lend(self) -> None:
        for p, view in self.unflatten(self.weights).items():
            p.data = view

    def take_gradients(self) -> Tensor:
        """This rank's own gradients as one tensor. The parameters no longer hold them."""
        grads = []
        for p, shape in zip(self.params, self.shapes, strict=True):
            grads.append(self.slice.new_zeros(shape) if p.grad is None else p.grad)
            p.grad = None
        return self.flatten(grads)

    def gather(self) -> None:
        self.weights.untyped_storage().resize_(self.weights.nbytes)
        self.ranks.all_gather(self.weights, self.slice)
        self.lend()

    def free(self) -> None:
        """Autograd keeps views of the weights for backward, so empty the storage under them."""
        self.weights.untyped_storage().resize_(0)
        for p in self.params:
            p.data = self.slice.new_empty(0)


class Block:
    """Sec. 5.3: a module whose weights exist only while its forward or its backward runs.

    Forward gathers, runs and frees. Backward gathers at the outputs, and frees at the inputs.
    """

    def __init__(self, module: nn.Module, buckets: list[Bucket]) -> None:
        self.buckets, self.calls = buckets, set[object]()  # the calls that need the weights now
        module.register_forward_pre_hook(self.before_forward, with_kwargs=True, prepend=True)
        module.register_forward_hook(self.after_forward, always_call=True)

    def before_forward(self, _: nn.Module, *inputs: Any) -> None:
        self.call = object()  # calls overlap when a checkpoint reruns forward inside backward
        self.hold(self.call)
        self.in_backward(inputs, partial(self.release, self.call))  # backward ends at the inputs

    def after_forward(self, _: nn.Module, inputs: Any, outputs: Any) -> None:
        self.release(self.call)
        self.in_backward(outputs, partial(self.hold, self.call))  # and it begins at the outputs

    @staticmethod
    def in_backward(values: Any, action: Callable[[], None]) -> None:
        tensors = [x for x in tree_leaves(values) if isinstance(x, Tensor)]
        for x in tensors + [x._base for x in tensors]:  # a view loses its hook if changed in place
            if x is not None and x.grad_fn:
                x.register_hook(lambda _: action())

    def hold(self, call: object) -> None:
        for bucket in self.buckets if not self.calls else []:
            bucket.gather()
        self.calls.add(call)

    def release(self, *calls: object) -> None:
        self.calls -= set(calls)
        for bucket in self.buckets if not self.calls else []:
            bucket.free()


def group(model: nn.Module, blocks: set[nn.Module], size: int) -> list[tuple[nn.Module, list]]:
    """Each bucket's parameters: up to `size` elements of one block, all trained or all frozen."""
    owners: dict[nn.Parameter, nn.Module] = {}

    def visit(module: nn.Module, block: nn.Module) -> None:
        for p in module.parameters(recurse=False):  # one that two blocks share is the model's
            owners[p] = block if owners.get(p, block) is block else model
        for child in module.children():
            visit(child, child if child in blocks else block)

    visit(model, model)
    runs: dict[tuple[nn.Module, bool], list[list[Tensor]]] = {}
    for p, block in owners.items():
        alike = runs.setdefault((block, p.requires_grad), [[]])
        if alike[-1] and sum(q.numel() for q in alike[-1]) + p.numel() > size:
            alike.append([])
        alike[-1].append(p)
    return [(block, run) for (block, _), alike in runs.items() for run in alike]


class ZeRO:
    """Shard `model` in place. Call it as ever, and then `backward(loss)` and `step()`.

    All ranks must run the same modules in the same order. Gradients are averaged over ranks.
    To paste, copy from Ranks to the end of this class. None of that needs common.py.
    """

    def __init__(
        self,
        model: nn.Module,  # it may be on the CPU: one bucket at a time goes to `device`
        make_optimizer: Callable[[list[Tensor]], torch.optim.Optimizer],  # gets flat slices
        stage: int,
        blocks: Iterable[nn.Module] = (),  # stage 3 gathers by these; all else is one more block
        *,
        dtype: torch.dtype = torch.float32,  # bfloat16 is mixed precision
        device: torch.device | str | None = None,  # None is where the model is
        bucket_size: int = 2**23,  # elements; a larger parameter has a bucket to itself
    ) -> None:
        if stage not in range(4):
            raise ValueError(f"stage must be 0, 1, 2 or 3, not {stage!r}")
        self.model, self.stage, self.dtype, self.ranks = model, stage, dtype, Ranks()
        self.device = torch.device(device or next(model.parameters()).device)
        self.buckets = [Bucket(*run, self) for run in group(model, set(blocks), bucket_size)]
        model.to(self.device)  # its buffers
        self.trained = [bucket for bucket in self.buckets if bucket.params[0].requires_grad]
        self.in_flight: dict[Bucket, Callable[[], Tensor]] = {}  # and what waits for each

        # Stage 1: the optimizer sees only our slices, so it keeps moments for them alone.
        self.masters = [bucket.master for bucket in self.trained]
        self.optimizer = make_optimizer(self.masters)
        # Stage 2: a gradient leaves for its owner as soon as backward has made it.
        for bucket in self.trained if stage >= 2 else []:
            for p in bucket.params:
                p.register_post_accumulate_grad_hook(partial(self.on_gradient, bucket))
        # Stage 3: a block's weights are gathered when it runs.
        owners = dict.fromkeys(bucket.block for bucket in self.buckets if stage == 3)
        self.blocks = [Block(m, [b for b in self.buckets if b.block is m]) for m in owners]

    def on_gradient(self, bucket: Bucket, _: Tensor) -> None:
        if all(p.grad is not None for p in bucket.params):
            self.send(bucket)

    def send(self, bucket: Bucket) -> None:
        self.receive()  # one bucket travels while backward works on the next
        self.in_flight[bucket] = self.ranks.average(bucket.take_gradients(), scatter=self.stage > 0)

    def receive(self) -> None:
        while self.in_flight:
            bucket, wait = self.in_flight.popitem()
            bucket.grad = wait() if bucket.grad is None else bucket.grad.add_(wait())

    def flush(self) -> None:
        """Send all gradients that are still here, and free all weights that are still gathered."""
        for block in self.blocks:
            block.release(*block.calls)
        for bucket in self.trained:
            if any(p.grad is not None for p in bucket.params):
                self.send(bucket)
        self.receive()

    def backward(self, loss: Tensor) -> None:
        """Call it several times before `step` to accumulate. Stages 0 and 1 do that locally."""
        loss.backward()
        if self.stage >= 2:
            self.flush()

    def step(self, max_norm: float = math.inf) -> float:
        """Sec. 5.1: update our slices, then share them. Returns the norm before clipping."""
        self.flush()
        squares = torch.zeros((), device=self.device)
        for bucket in self.trained:
            if bucket.grad is not None:
                bucket.master.grad, bucket.grad = bucket.grad.float(), None
                squares += bucket.master.grad.dot(bucket.master.grad)
        if self.stage >= 1 and self.ranks.count > 1:  # the norm is over every rank's slices
            dist.all_reduce(squares)
        if (norm := squares.sqrt()) > max_norm:
            nn.utils.clip_grads_with_norm_(self.masters, max_norm, norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.publish()
        return norm.item()

    def publish(self) -> None:
        for bucket in self.trained:
            bucket.slice.copy_(bucket.master)  # rounds to 16 bits; in fp32 they are one tensor
            if self.stage in (1, 2):
                self.ranks.all_gather(bucket.weights, bucket.slice)

    def bytes_held(self) -> dict[str, int]:
        """The sizes of the storages that are alive now, each counted once."""
        params, buckets = list(self.model.parameters()), self.buckets
        kinds = {
            "weights": [*params, *(t for b in buckets for t in (b.weights, b.slice))],
            "gradients": [p.grad for p in params] + [b.grad for b in buckets],
            "optimizer": tree_leaves([self.masters, *self.optimizer.state.values()]),
        }
        held, seen = dict.fromkeys(kinds, 0), set()
        for kind, tensors in kinds.items():
            for storage in (t.untyped_storage() for t in tensors if isinstance(t, Tensor)):
                held[kind] += storage.nbytes() * (storage.data_ptr() not in seen)
                seen.add(storage.data_ptr())
        return held | {"total": sum(held.values())}

    def state_dict(self) -> dict[str, Any]:
        """This rank's shard, for the same model, stage and number of ranks."""
        place = f"rank {self.ranks.me} of {self.ranks.count} at stage {self.stage}"
        tensors = [t.to("cpu", copy=True) for t in [*self.masters, *self.model.buffers()]]
        return {"place": place, "tensors": tensors, "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["place"] != (place := self.state_dict()["place"]):
            raise ValueError(f"this shard is for {state['place']}, not {place}")
        for t, saved in zip([*self.masters, *self.model.buffers()], state["tensors"], strict=True):
            t.copy_(saved)
        self.optimizer.load_state_dict(state["optimizer"])
        self.publish()

    def full_state_dict(self) -> dict[str, Tensor]:
        """The model's ordinary state, in fp32 on rank 0's CPU. All ranks call it; others get {}."""
        full: dict[Any, Tensor] = {}
        for bucket in self.buckets:
            whole = bucket.master.new_empty(len(bucket.weights))
            self.ranks.all_gather(whole, bucket.master)
            full |= bucket.unflatten(whole.cpu().float()) if self.ranks.me == 0 else {}
        named = self.model.state_dict(keep_vars=True) if self.ranks.me == 0 else {}
        return {name: full.get(tensor, tensor).cpu() for name, tensor in named.items()}


# ---- Text, and its loss ------------------------------------------------------------------------


def read_text(source: str, tokenizer: Tokenizer, max_length: int) -> list[Ids]:
    """Join the documents, each followed by an end token, and cut them into rows."""
    ids: Ids = []
    for number, row in enumerate(common.read_rows(source, ["text"], whole=True), 1):
        require("text" in row, f"{source}, row {number}: no column text among {[*row]}")
        ids += tokenizer.bos + tokenizer.encode(str(row["text"] or "")) + tokenizer.stop_ids[-1:]
    require(len(ids) > 1, f"{source} has no token to predict")
    return [ids[i : i + max_length] for i in range(0, len(ids) - 1, max_length)]


def read_data(config: Config, tokenizer: Tokenizer) -> tuple[list[Ids], list[Ids]]:
    rows = read_text(config.data, tokenizer, config.max_length)
    if config.eval_data:
        held_out = read_text(config.eval_data, tokenizer, config.max_length)
    else:
        kept = max(1, len(rows) - min(math.ceil(len(rows) / 10), 1000))
        rows, held_out = rows[:kept], rows[kept:]
    say(f"{len(rows)} rows to train on, {len(held_out[: config.eval_size])} to test")
    return rows, held_out[: config.eval_size]


class Loss(nn.Module):
    """The summed next-token loss. At stage 3, every use of a weight must be inside one forward."""

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.model = model

    def forward(self, rows: Sequence[Ids]) -> Tensor:
        firsts, rests = [ids[:1] for ids in rows], [ids[1:] for ids in rows]
        return -common.completion_logps(self.model, firsts, rests)[0].sum()


def mean_loss(zero: ZeRO, rows: list[Ids], size: int, learn: bool = False) -> float:
    """The loss a token over all ranks' rows, `size` at a time. With `learn`, also its gradient."""
    tokens, total = sum(len(ids) - 1 for ids in rows), torch.zeros((), device=zero.device)
    mine = common.my_chunks(rows, size)
    for turn in range(math.ceil(len(rows) / zero.ranks.count / size)):
        with torch.set_grad_enabled(learn):  # a rank with no rows left takes part with a dummy
            loss = zero.model(mine[turn]) if turn < len(mine) else 0 * zero.model([[0, 0]])
        if learn:
            zero.backward(loss * zero.ranks.count / tokens)  # since ZeRO averages over ranks
        total += loss.detach() / tokens
    if dist.is_initialized():
        dist.all_reduce(total)
    return total.item()


# ---- Training ----------------------------------------------------------------------------------


def train(config: Config, model: Transformer | None = None) -> Row:
    """Train `config.model`, or what requires grad in a ready `model` like it. Returns a summary."""
    check(config)
    device = common.pick_device(config.device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():  # from torchrun
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    if config.model is None:
        return compare_stages(config)
    out = common.OutputFolder(config, "zero")
    torch.manual_seed(config.seed)
    loaded, tokenizer = common.load(config.model)  # on the CPU, where it stays until it is sliced
    model = loaded = model or (Transformer(loaded.config) if config.from_scratch else loaded)
    config, size = fill_defaults(config, model, device), sum(p.numel() for p in model.parameters())
    rows, held_out = read_data(config, tokenizer)

    adam = partial(torch.optim.AdamW, betas=(0.9, 0.95), weight_decay=0, fused=True)
    net, dtype = Loss(common.place(model, None, config)), getattr(torch, config.dtype)
    zero = ZeRO(net, adam, config.stage, model.layers, dtype=dtype, device=device)
    if out.checkpoint.exists():
        load_shard(zero, out.checkpoint)
    state = out.start(config)

    def evaluate() -> Row:
        return {"loss": mean_loss(zero, held_out, config.micro_batch_size)} if held_out else {}

    before = state["before"] if state else evaluate()
    bar = trange(len(out.history) + 1, config.max_steps + 1, desc="ZeRO", disable=common.rank() > 0)
    for step in bar:
        started, zero.ranks.bytes_sent = time.perf_counter(), 0
        batch = common.batch_at(rows, step, config.batch_size, config.seed)
        loss = mean_loss(zero, batch, config.micro_batch_size, learn=True)  # forward and backward
        held = zero.bytes_held()  # with the gradients; Adam has its moments from step 2 on
        learning_rate = config.learning_rate * min(1, step / max(1, config.warmup_steps))
        zero.optimizer.param_groups[0]["lr"] = learning_rate
        grad_norm = zero.step(max_norm=1.0)
        require(math.isfinite(grad_norm), "the loss is not finite: try a lower --learning-rate")

        record: Row = dict(step=step, loss=loss, grad_norm=grad_norm, learning_rate=learning_rate)
        record |= {f"bytes/{kind}": count for kind, count in held.items()}
        record |= {"bytes/sent": zero.ranks.bytes_sent, "step_time": time.perf_counter() - started}
        if config.eval_steps and step % config.eval_steps == 0:
            record |= {f"eval_{key}": value for key, value in evaluate().items()}
        out.log(record)
        bar.set_postfix(loss=record["loss"], refresh=False)
        if step == config.max_steps or (config.save_steps and step % config.save_steps == 0):
            save_shard(zero, out, step, before)

    after = evaluate() if out.history else before
    formula = model_state_bytes(size, zero.ranks.count, config.stage, mixed=dtype != torch.float32)
    stages = {str(config.stage): last | {"bytes/formula": formula} for last in out.history[-1:]}
    if weights := zero.full_state_dict():
        for name, p in net.named_parameters():
            p.data = weights[name]
        common.save(model, tokenizer, out.path / "model")
        plot(stages, out.path / "curves.png")
    return out.finish(before, after, stages=stages)


def save_shard(zero: ZeRO, out: common.OutputFolder, step: int, before: Row) -> None:
    """Each rank writes its shard. Only when all have does the checkpoint move on to this step."""
    folder = out.checkpoint.with_name(f"step-{step}")
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(zero.state_dict(), folder / f"rank-{zero.ranks.me}.pt")
    common.share_out(list, [])  # waits for the others
    out.save(before=before, step=step, ranks=zero.ranks.count)
    for old in set(folder.parent.glob("step-*")) - {folder} if zero.ranks.me == 0 else []:
        shutil.rmtree(old)


def load_shard(zero: ZeRO, checkpoint: Path) -> None:
    def read(file: Path) -> Row:
        with blame(f"--resume: {file}"):
            return torch.load(file, map_location="cpu", weights_only=True)

    saved = read(checkpoint)
    require(saved["ranks"] == zero.ranks.count, f"--resume: this run needs {saved['ranks']} ranks")
    files = [checkpoint.parent / f"step-{saved['step']}/rank-{r}.pt" for r in range(saved["ranks"])]
    common.share_out(lambda mine: [len(read(*mine))], files)  # if one is bad, all ranks stop
    with blame("--resume"):
        zero.load_state_dict(read(files[zero.ranks.me]))


def check(config: Config) -> None:
    require((config.model is None) == (config.data is None), "--model and --data go together")
    require(config.max_length != 1, "--max-length 1 leaves no token to predict")
    may_be_zero = "stage seed max_steps warmup_steps eval_size eval_steps save_steps"
    for key, value in vars(config).items():
        if type(value) in (int, float) and not (value == 0 and key in may_be_zero.split()):
            require(0 < value < math.inf, f"--{key.replace('_', '-')} cannot be {value}")


def fill_defaults(config: Config, model: Transformer, device: torch.device) -> Config:
    size = sum(p.numel() for p in model.parameters())
    column = 0 if size < 5e6 else 2 if device.type == "cuda" else 1
    chosen: Row = {k: row[column] for k, row in DEFAULTS.items() if getattr(config, k) is None}
    say(f"{size:,} parameters on {device}. " + ", ".join(f"{k} {v}" for k, v in chosen.items()))
    config = replace(config, **chosen)
    return replace(config, max_length=min(config.max_length, model.config.max_position_embeddings))


# ---- Fig. 1, measured --------------------------------------------------------------------------


def compare_stages(config: Config) -> Row:
    """Train one tiny model on Python source at each stage, as an ordinary run in a subfolder."""
    out = common.OutputFolder(config, "zero")
    if not dist.is_initialized():
        config = replace(config, output_dir=str(out.path), device="cpu")
        store = dist.TCPStore("127.0.0.1", 0, is_master=True)  # where the four will meet
        try:
            torch.multiprocessing.spawn(one_of_four, (config, store.port), nprocs=4)
        except torch.multiprocessing.ProcessRaisedException as error:
            raise common.UserError(str(error).strip().splitlines()[-1]) from error
        return common.read_json(out.path / "summary.json")
    out.start(config)
    common.share_out(lambda _: make_toy(out.path, config.seed), ["once"])
    toy, stages = replace(config, model=f"{out.path}/base", data=f"{out.path}/toy.txt"), Row()
    for stage in (0, 1, 2, 3) if config.stage is None else (config.stage,):
        folder = out.path / f"stage-{stage}"
        begun = (folder / "settings.json").exists() and config.resume
        summary = train(replace(toy, stage=stage, output_dir=str(folder), resume=begun))
        stages |= summary["stages"]

    say("\nstage   weights gradients optimizer     total   formula      sent  s a step      loss")
    for name, last in stages.items():
        kinds = "weights", "gradients", "optimizer", "total", "formula", "sent"
        cells = [last[f"bytes/{kind}"] / 1e6 for kind in kinds] + [last["step_time"], last["loss"]]
        say(f"{name:<5}" + "".join(f"{cell:>10.3f}" for cell in cells))
    say(f"Megabytes on one of {dist.get_world_size()} ranks, in the last step.")
    if common.rank() == 0:
        shutil.copytree(folder / "model", out.path / "model", dirs_exist_ok=True)
        shutil.copy(folder / "metrics.jsonl", out.path)
        plot(stages, out.path / "curves.png")
    return out.finish(summary["before"], summary["after"], stages=stages)


def one_of_four(rank: int, config: Config, port: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=4)
    compare_stages(config)
    dist.barrier()


def make_toy(folder: Path, seed: int) -> None:
    torch.manual_seed(seed)
    model = Transformer(common.ModelConfig(257, 64, 256, 4, 4))
    common.save(model, common.byte_tokenizer(), folder / "base")
    shutil.copy(shutil.__file__, folder / "toy.txt")


def plot(stages: dict[str, Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3), layout="constrained")
    bars = figure.add_subplot(xlabel="MB on one rank", ylabel="stage", yinverted=True)
    left = torch.zeros(len(stages))
    for kind in "weights", "gradients", "optimizer":
        sizes = torch.tensor([last[f"bytes/{kind}"] / 1e6 for last in stages.values()])
        bars.barh(list(stages), sizes, left=left, label=kind)
        left = left + sizes
    formulas = [last["bytes/formula"] / 1e6 for last in stages.values()]
    bars.plot(formulas, list(stages), "k|", markersize=24, label="formula")
    bars.legend()
    figure.savefig(path, dpi=120)


if __name__ == "__main__":
    common.launch(train, Config)
