"""ZeRO: the Zero Redundancy Optimizer. Rajbhandari et al. (arXiv:1910.02054).

In data parallelism every process, or rank, holds the same weights, gradients and optimizer state:
16 bytes per parameter. ZeRO gives each rank one slice of them, and fetches the rest when needed.
The update is the same, each rank holds less, and it sends at most 1.5x as much per micro-batch.

    torchrun zero.py        # the demo: four CPU ranks train at each stage, and measure Fig. 1
    torchrun --nproc-per-node 8 zero.py --stage 3 --model Qwen/Qwen2.5-7B --data corpus.txt

    Sec. 3.1, Fig. 1    the bytes that a rank holds                 model_state_bytes
    Sec. 7              the bytes that it sends                     Ranks
    Sec. 5.1, P_os      stage 1 partitions optimizer states         Bucket, ZeRO.step
    Sec. 5.2, P_os+g    stage 2 also partitions gradients           ZeRO.on_gradient
    Sec. 5.3, P_os+g+p  stage 3 also partitions parameters          Block

A training step is `ZeRO.backward` and then `ZeRO.step`. The loop in `zero` is an ordinary one.

Where we differ from the paper:
- The 16-bit type is bf16, which needs no loss scaling. The gradient's norm is clipped to 1.
- The paper builds stage 2, and only analyses stage 3. Ours does not fetch a layer ahead of time.
- A rank owns a slice of every layer, not a run of whole layers. The traffic is the same.
- Of ZeRO-R we have bounded buffers (Sec. 6.2). Partitioned activations (Sec. 6.1) need tensor
  parallelism and are left out, and fragmentation (Sec. 6.3) is left to PyTorch's allocator.

Shapes: P is a bucket's elements, and N_d the number of ranks.
"""

import math
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import common
from common import Files, Free, Ids, Positive, Rate, Row, Run, Source, Tokenizer, Transformer


@dataclass
class Config(common.RunFlags):
    """Train a language model with ZeRO. Flags left at None are chosen to suit the model."""

    model: Source = None  # hub id or folder; None compares the stages on a tiny model
    data: Source = None  # a file, or the hub's NAME[:CONFIG[:SPLIT]], with a column "text"
    _: KW_ONLY
    stage: Literal[0, 1, 2, 3] | None = None  # 0 is plain data parallelism (paper: 2)
    dtype: Literal["float32", "bfloat16"] | None = None  # of weights and gradients (Sec. 3.1)

    max_steps: Free[int] | None = None  # 0 only evaluates
    learning_rate: Rate | None = None  # constant after the warm-up
    warmup_steps: int = 0  # steps over which the learning rate rises
    batch_size: Positive[int] | None = None  # rows per step, over all ranks
    micro_batch_size: Free[Positive[int]] = 4  # rows in one forward pass
    max_length: int | None = None  # the text is cut into rows of this many tokens

    # Only `train` reads these: they say how files become a model and rows.
    eval_data: Source = None  # None holds out a tenth of --data
    from_scratch: Files[bool] = False  # pretrain: take only --model's shape and tokenizer
    save_steps: int = 200  # save every so many steps, and every ten minutes

    def check(self) -> None:
        common.require(bool(self.model) == bool(self.data), "--model and --data go together")
        common.require(self.max_length != 1, "--max-length 1 leaves no token to predict")


DEFAULTS = {  # for a tiny model, a real model on a CPU, and a real model on a GPU
    "stage": (2, 2, 2),
    "dtype": ("bfloat16", None, None),
    "max_steps": (40, 20, 1000),
    "learning_rate": (3e-3, 5e-5, 2e-5),
    "batch_size": (16, 8, 64),
    "max_length": (64, 256, 1024),
    "eval_size": (64, 32, 1000),
}


def defaults_for(model: Transformer) -> Row:
    """GPT-2 gets fp32: its logits lie near -100, where bf16 can only step by 0.5."""
    return DEFAULTS | {"dtype": ("float32",) * 3} if model.config.gpt2 else DEFAULTS


# ---- Secs. 3.1 and 7: what a rank holds, and what it sends -------------------------------------


def model_state_bytes(params: float, world_size: int, stage: int, *, mixed: bool = True) -> float:
    """Fig. 1: the bytes of weights, gradients and Adam's state on one of the N_d ranks."""
    # Per parameter. K = 12 is an fp32 master and two moments. An fp32 weight is its own master.
    weights: float = 2 if mixed else 4
    gradients: float = 2 if mixed else 4
    optimizer: float = 12 if mixed else 8

    if stage >= 1:
        optimizer /= world_size
    if stage >= 2:
        gradients /= world_size
    if stage >= 3:
        weights /= world_size
    return params * (optimizer + gradients + weights)


class Ranks:
    """The collectives. An all-reduce is a reduce-scatter and then an all-gather (Sec. 7.1).

    Stages 1 and 2 update the weights between those two halves, so they send nothing extra.
    Stage 3 gathers twice, for forward and for backward: three halves, or 1.5 times the traffic.
    That is for one micro-batch per step. With m of them, stages 0 and 1 still send 2 halves,
    but stage 2 sends m + 1, and stage 3 sends 3 m.
    """

    def __init__(self) -> None:
        self.count = dist.get_world_size() if dist.is_initialized() else 1  # N_d
        self.me = dist.get_rank() if dist.is_initialized() else 0
        self.bytes_sent = 0

    def average(self, whole: Tensor, scatter: bool) -> Callable[[], Tensor]:
        """Start averaging (P,) over the ranks. Returns a function that waits for the result.

        That is all of the average, or with `scatter` only our slice of it, (P / N_d,).
        """
        if self.count == 1:
            return lambda: whole
        others_slices = whole.nbytes - whole.nbytes // self.count

        if scatter:
            # Each rank sends slice i to rank i. (gloo's own reduce-scatter sends twice as much.)
            received = torch.empty_like(whole).view(self.count, -1)  # (N_d, P / N_d)
            transfer = dist.all_to_all_single(received.view(-1), whole, async_op=True)
            self.bytes_sent += others_slices
        else:
            transfer = dist.all_reduce(whole, async_op=True)  # a sum, in place
            self.bytes_sent += 2 * others_slices

        def wait() -> Tensor:
            transfer.wait()
            return received.mean(0) if scatter else whole.div_(self.count)

        return wait

    def all_gather(self, whole: Tensor, mine: Tensor) -> None:
        """Fill `whole` (P,) with each rank's slice."""
        if len(whole) == len(mine):  # one rank, or stage 0
            whole.copy_(mine)
        else:
            dist.all_gather(list(whole.chunk(self.count)), mine)
            self.bytes_sent += whole.nbytes - mine.nbytes


# ---- Sec. 5: the three stages ------------------------------------------------------------------


class ZeRO:
    """Shard `model` in place. Call it as usual, and then `backward(loss)` and `step()`.

    All ranks must run the same modules in the same order. Gradients are averaged over ranks.
    To paste, copy Ranks, ZeRO, Bucket, group and Block. None of them needs common.py.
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
        bucket_size: int = 2**23,  # elements (Sec. 6.2); a larger parameter gets its own bucket
        read: Callable[[list], None] | None = None,  # fills parameters that are on the meta device
    ) -> None:
        if stage not in range(4):
            raise ValueError(f"stage must be 0, 1, 2 or 3, not {stage!r}")
        self.model = model
        self.stage = stage
        self.dtype = dtype
        self.device = torch.device(device or next(model.parameters()).device)
        self.ranks = Ranks()

        # A Bucket is a few parameters as one flat tensor, of which each rank owns an equal slice:
        #   weights (P,)        what the model computes with. Its parameters are views of this.
        #   slice   (P / N_d,)  our part: a view of `weights`, or at stage 3 a separate copy.
        #   master  (P / N_d,)  what the optimizer updates: `slice` in fp32, or an fp32 copy of it.
        #   grad    (P / N_d,)  the slice's gradient, averaged over the ranks.
        # At stage 0 the slice is the whole bucket.
        self.buckets: list[Bucket] = []
        for block, params in group(model, set(blocks), bucket_size):
            if read:  # a bucket at a time, so that the model is never whole
                read(params)
            self.buckets.append(Bucket(block, params, self))
        self.trained = [bucket for bucket in self.buckets if bucket.params[0].requires_grad]
        self.in_flight: dict[Bucket, Callable[[], Tensor]] = {}  # each maps to its wait()
        model.to(self.device)  # the buckets have moved the weights, and this moves the buffers

        # Stage 1: the optimizer sees only our slices, so it keeps moments for them alone.
        self.masters = [bucket.master for bucket in self.trained]
        self.optimizer = make_optimizer(self.masters)

        # Stage 2: a gradient leaves for its owner as soon as backward has made it.
        self.hooks = []
        if stage >= 2:
            for bucket in self.trained:
                hook = partial(self.on_gradient, bucket)
                self.hooks += [p.register_post_accumulate_grad_hook(hook) for p in bucket.params]

        # Stage 3: a block's weights are gathered only while it runs.
        self.blocks: list[Block] = []
        if stage == 3:
            for module in dict.fromkeys(bucket.block for bucket in self.buckets):
                its_buckets = [bucket for bucket in self.buckets if bucket.block is module]
                self.blocks.append(Block(module, its_buckets))
                self.hooks += self.blocks[-1].hooks

    def backward(self, loss: Tensor) -> None:
        """Call it several times before `step` to accumulate. Stages 0 and 1 do that locally."""
        loss.backward()
        if self.stage >= 2:
            self.flush()

    def step(self, max_norm: float = math.inf) -> float:
        """Sec. 5.1: update our slices, then share them. Returns the norm before clipping."""
        # 1. Reduce-scatter: each rank gets the average gradient of the slices that it owns.
        # Stage 0 all-reduces instead, and stages 2 and 3 have sent theirs during backward.
        self.flush()

        # 2. Clip. The norm is that of the whole gradient, so it adds up every rank's slices.
        squares = torch.zeros((), device=self.device)
        for bucket in self.trained:
            if bucket.grad is not None:
                grad = bucket.grad.float()  # (P / N_d,)
                squares += grad.dot(grad)
                bucket.master.grad = grad
                bucket.grad = None
        if self.stage >= 1 and self.ranks.count > 1:
            dist.all_reduce(squares)
        norm = squares.sqrt()
        if norm > max_norm:
            nn.utils.clip_grads_with_norm_(self.masters, max_norm, norm)

        # 3. Update. Adam treats each element by itself, so a slice needs nothing from the others.
        self.optimizer.step()
        self.optimizer.zero_grad()

        # 4. All-gather the new weights.
        self.publish()
        return norm.item()

    def publish(self) -> None:
        """From the masters to the model. Stage 3 gathers later, when a block next runs."""
        for bucket in self.trained:
            bucket.slice.copy_(bucket.master)  # rounds to 16 bits; in fp32 they are one tensor
            if self.stage in (1, 2):
                self.ranks.all_gather(bucket.weights, bucket.slice)

    def on_gradient(self, bucket: "Bucket", _: Tensor) -> None:
        """Sec. 5.2: autograd calls this in the middle of backward, for each new gradient."""
        if all(p.grad is not None for p in bucket.params):
            self.send(bucket)

    def send(self, bucket: "Bucket") -> None:
        self.receive()  # only one bucket travels, while backward works on the next
        gradients = bucket.take_gradients()  # (P,)
        self.in_flight[bucket] = self.ranks.average(gradients, scatter=self.stage >= 1)

    def receive(self) -> None:
        while self.in_flight:
            bucket, wait = self.in_flight.popitem()
            average = wait()
            if bucket.grad is None:
                bucket.grad = average
            else:  # an earlier micro-batch has left its gradient here
                bucket.grad += average

    def flush(self) -> None:
        """Free all weights that are still gathered, and send all gradients that are still here."""
        # A block frees its weights when backward reaches its inputs. Token ids have no gradient,
        # so the block that takes them is never told.
        for block in self.blocks:
            block.release(*block.calls)
        for bucket in self.trained:
            if any(p.grad is not None for p in bucket.params):
                self.send(bucket)
        self.receive()

    # The rest of this class measures and saves. A training step needs none of it.

    def bytes_held(self) -> dict[str, int]:
        """What `model_state_bytes` predicts, measured on the tensors that are alive now."""
        weights: list[Any] = list(self.model.parameters())
        gradients = [p.grad for p in weights]
        for bucket in self.buckets:
            weights += [bucket.weights, bucket.slice]
            gradients.append(bucket.grad)
        states = tree_leaves([self.masters, *self.optimizer.state.values()])
        kinds = {"weights": weights, "gradients": gradients, "optimizer": states}

        held = dict.fromkeys(kinds, 0)
        counted = set()  # views share a storage, which must count only once
        for kind, tensors in kinds.items():
            for storage in [t.untyped_storage() for t in tensors if isinstance(t, Tensor)]:
                if storage.data_ptr() not in counted:
                    counted.add(storage.data_ptr())
                    held[kind] += storage.nbytes()
        return held | {"total": sum(held.values())}

    @property
    def place(self) -> str:
        return f"rank {self.ranks.me} of {self.ranks.count} at stage {self.stage}"

    def state_dict(self) -> dict[str, Any]:
        """This rank's shard, for the same model, stage and number of ranks."""
        tensors = [*self.masters, *self.model.buffers()]
        return {
            "place": self.place,
            "tensors": [tensor.to("cpu", copy=True) for tensor in tensors],
            "optimizer": self.optimizer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["place"] != self.place:
            raise ValueError(f"this shard is for {state['place']}, not {self.place}")
        tensors = [*self.masters, *self.model.buffers()]
        for tensor, saved in zip(tensors, state["tensors"], strict=True):
            tensor.copy_(saved)
        self.optimizer.load_state_dict(state["optimizer"])
        self.publish()

    def full_state_dict(self, every_rank: bool = False) -> dict[str, Tensor]:
        """The model's ordinary state, in fp32 on rank 0's CPU. All ranks call it; others get {}."""
        wanted = every_rank or self.ranks.me == 0
        full: dict[Any, Tensor] = {}
        for bucket in self.buckets:
            whole = bucket.master.new_empty(len(bucket.weights))  # (P,)
            self.ranks.all_gather(whole, bucket.master)
            if wanted:
                full |= bucket.unflatten(whole.cpu().float())
        if not wanted:
            return {}
        named = self.model.state_dict(keep_vars=True)  # parameters, and buffers too
        return {name: full.get(tensor, tensor).cpu() for name, tensor in named.items()}

    def unshard(self, every_rank: bool = True) -> None:
        """End ZeRO: leave an ordinary model, in fp32 on the CPU. All ranks call it."""
        for hook in self.hooks:
            hook.remove()
        weights = self.full_state_dict(every_rank)
        if weights:
            for name, p in self.model.named_parameters():
                p.data = weights[name]
            self.model.cpu()


# ---- The loop ----------------------------------------------------------------------------------


def zero(
    model: Transformer,  # it is trained in place, wherever it requires grad
    rows: Sequence[Ids],
    held_out: Sequence[Ids],
    config: Config,
    run: Run,
    read: Callable[[list], None] | None = None,  # fills weights that are still in their files
) -> ZeRO:
    """The model stays sharded, until the result's `unshard` is called."""
    config = run.configure(config, defaults_for(model), model)
    mixed = config.dtype == "bfloat16"
    model.mixed_precision = mixed
    model.gradient_checkpointing = config.gradient_checkpointing
    sharded = ZeRO(
        Loss(model).eval(),
        partial(torch.optim.AdamW, betas=(0.9, 0.95), weight_decay=0, fused=True),
        config.stage,
        blocks=model.layers,
        dtype=torch.bfloat16 if mixed else torch.float32,
        device=run.device,
        read=read,
    )
    run.track(per_rank=sharded)  # each rank saves its own shard

    @torch.no_grad()
    def evaluate() -> Row:
        tests = held_out[: config.eval_size]
        return batch_loss(sharded, tests, config.micro_batch_size) if tests else {}

    for step in run.steps(config.max_steps, evaluate, show=["loss"]):
        sharded.ranks.bytes_sent = 0
        learning_rate = config.learning_rate * common.warm_up(step, config.warmup_steps)
        sharded.optimizer.param_groups[0]["lr"] = learning_rate

        # Forward and backward on this rank's share of the batch, and then the update.
        batch = common.batch_at(rows, step, config.batch_size, config.seed)
        run.log(batch_loss(sharded, batch, config.micro_batch_size))
        held = sharded.bytes_held()  # with the gradients; Adam has its moments from step 2 on
        grad_norm = sharded.step(max_norm=1.0)
        if not math.isfinite(grad_norm):
            raise FloatingPointError("the loss is not finite: try a lower learning rate")

        run.log({"grad_norm": grad_norm, "learning_rate": learning_rate})
        counts = held | {"sent": sharded.ranks.bytes_sent}
        run.log({f"bytes/{kind}": count for kind, count in counts.items()})
    return sharded


def batch_loss(sharded: ZeRO, batch: Sequence[Ids], size: int) -> Row:
    """The batch's loss per token. Outside no_grad, it also runs backward on this rank's rows."""
    parts = []
    # Nothing predicts a row's first token, so the others decide a micro-batch's share.
    for micro, share in common.micro_batches(batch, size, weight=lambda ids: len(ids) - 1):
        loss = sharded.model(micro)
        if torch.is_grad_enabled():
            # The shares of all the ranks add up to 1, but ZeRO takes the ranks' mean. Undo that.
            sharded.backward(sharded.ranks.count * share * loss)
        parts.append((share, {"loss": loss.detach()}))
    return common.mean_of(parts)


class Loss(nn.Module):
    """The mean next-token loss. It is a module so that stage 3 sees the head in a forward."""

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.model = model

    def forward(self, rows: Sequence[Ids]) -> Tensor:
        firsts = [ids[:1] for ids in rows]
        targets = [ids[1:] for ids in rows]
        logps, mask = common.completion_logps(self.model, firsts, targets)  # (rows, tokens)
        return -logps.sum() / mask.sum()


# ---- Buckets: what a rank owns -----------------------------------------------------------------


class Bucket:
    """A few parameters, laid end to end and padded, so that each rank can own an equal slice."""

    def __init__(self, block: nn.Module, params: list[nn.Parameter], zero: ZeRO) -> None:
        self.block = block
        self.params = params
        self.shapes = [p.shape for p in params]
        self.ranks = zero.ranks

        full = self.flatten([p.detach() for p in params])  # (P,)
        full = full.to(zero.device, torch.float32)
        if self.ranks.count > 1:
            dist.broadcast(full, src=0)  # every rank starts from rank 0's weights
        mine = slice(None)  # at stage 0, every rank owns everything
        if zero.stage >= 1:
            size = len(full) // self.ranks.count
            mine = slice(size * self.ranks.me, size * (self.ranks.me + 1))

        self.weights = full.to(zero.dtype)  # (P,)
        self.slice = self.weights[mine]  # (P / N_d,)
        self.grad: Tensor | None = None  # (P / N_d,)
        self.lend()
        if zero.stage == 3:  # keep our slice, and nothing else
            self.slice = self.slice.clone()
            self.free()

        # Sec. 3.1: small updates would round away in 16 bits, so the optimizer gets an fp32 copy.
        needs_master = params[0].requires_grad and zero.dtype != torch.float32
        self.master = full[mine].clone() if needs_master else self.slice

    def flatten(self, tensors: list[Tensor]) -> Tensor:
        elements = sum(tensor.numel() for tensor in tensors)
        padding = tensors[0].new_zeros(-elements % self.ranks.count)  # up to a multiple of N_d
        return torch.cat([tensor.flatten() for tensor in tensors] + [padding])

    def unflatten(self, flat: Tensor) -> dict[nn.Parameter, Tensor]:
        """Each parameter's part of `flat` (P,), as a view with the parameter's shape."""
        views = {}
        start = 0
        for p, shape in zip(self.params, self.shapes, strict=True):
            views[p] = flat[start : start + shape.numel()].view(shape)
            start += shape.numel()
        return views

    def lend(self) -> None:
        """Make the model's parameters views of `weights`, so that one collective fills them all."""
        for p, view in self.unflatten(self.weights).items():
            p.data = view

    def take_gradients(self) -> Tensor:
        """This rank's own gradients as one tensor (P,). The parameters no longer hold them."""
        grads = []
        for p, shape in zip(self.params, self.shapes, strict=True):
            unused = p.grad is None
            grads.append(self.slice.new_zeros(shape) if unused else p.grad)
            p.grad = None
        return self.flatten(grads)

    def gather(self) -> None:
        """Undo `free`. The same storage fills again, so autograd's views of it are good again."""
        self.weights.untyped_storage().resize_(self.weights.nbytes)
        self.ranks.all_gather(self.weights, self.slice)
        self.lend()

    def free(self) -> None:
        """Autograd keeps views of the weights for backward, so empty the storage under them."""
        self.weights.untyped_storage().resize_(0)
        for p in self.params:
            p.data = self.slice.new_empty(0)


def group(model: nn.Module, blocks: set[nn.Module], size: int) -> list[tuple[nn.Module, list]]:
    """Each bucket's parameters: up to `size` elements of one block, all trained or all frozen."""
    # A parameter belongs to the nearest block around it. One that two blocks share, such as a
    # tied embedding, belongs to the whole model.
    owners: dict[nn.Parameter, nn.Module] = {}

    def visit(module: nn.Module, block: nn.Module) -> None:
        for p in module.parameters(recurse=False):
            shared = p in owners and owners[p] is not block
            owners[p] = model if shared else block
        for child in module.children():
            visit(child, child if child in blocks else block)

    visit(model, model)

    alike: dict[tuple[nn.Module, bool], list[nn.Parameter]] = {}
    for p, block in owners.items():
        alike.setdefault((block, p.requires_grad), []).append(p)

    groups: list[tuple[nn.Module, list]] = []
    for (block, _), params in alike.items():
        filled = math.inf  # so that the first parameter starts a new bucket
        for p in params:
            if filled + p.numel() > size:
                groups.append((block, []))
                filled = 0
            _, newest = groups[-1]
            newest.append(p)
            filled += p.numel()
    return groups


# ---- Sec. 5.3: stage 3 gathers each block as it runs -------------------------------------------


class Block:
    """Sec. 5.3: a module whose weights exist only while its forward or its backward runs.

    Forward gathers at the inputs and frees at the outputs. Backward runs the other way, so it
    gathers when a gradient reaches the outputs, and frees when one reaches the inputs.
    This is not `common.Block`, the transformer's layer, but the hooks around any such module.
    """

    def __init__(self, module: nn.Module, buckets: list[Bucket]) -> None:
        self.buckets = buckets
        # The calls that need the weights now. Gradient checkpointing reruns a forward inside a
        # backward, and the end of that forward must not free what the backward still needs.
        self.calls: set[object] = set()
        self.hooks = [
            module.register_forward_pre_hook(self.before_forward, with_kwargs=True, prepend=True),
            module.register_forward_hook(self.after_forward, always_call=True),
        ]

    def before_forward(self, _: nn.Module, *inputs: Any) -> None:
        self.call = object()  # a name for this forward and its backward
        self.hold(self.call)
        self.in_backward(inputs, partial(self.release, self.call))

    def after_forward(self, _: nn.Module, inputs: Any, outputs: Any) -> None:
        self.release(self.call)
        self.in_backward(outputs, partial(self.hold, self.call))

    def hold(self, call: object) -> None:
        if not self.calls:
            for bucket in self.buckets:
                bucket.gather()
        self.calls.add(call)

    def release(self, *calls: object) -> None:
        self.calls -= set(calls)
        if not self.calls:
            for bucket in self.buckets:
                bucket.free()

    @staticmethod
    def in_backward(values: Any, action: Callable[[], None]) -> None:
        """Do `action` when backward reaches any tensor among `values`."""
        tensors = [x for x in tree_leaves(values) if isinstance(x, Tensor)]
        # A view loses its hook if it is changed in place, so the tensor under it gets one too.
        bases = [x._base for x in tensors if x._base is not None]
        for x in tensors + bases:
            if x.grad_fn:
                x.register_hook(lambda _: action())


# ---- The demo: Fig. 1, measured ----------------------------------------------------------------

BYTES = Tokenizer()


def make_toy(seed: int) -> tuple[Transformer, str]:
    """A random model of four layers, and a module of the standard library for it to learn."""
    torch.manual_seed(seed)
    sizes: Row = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
    model = Transformer(common.ModelConfig(BYTES.vocab_size, num_hidden_layers=4, **sizes))
    return model, Path(shutil.__file__).read_text("utf-8")


def stages_of(config: Config) -> list[Any]:
    return [0, 1, 2, 3] if config.stage is None else [config.stage]


def last_step(sharded: ZeRO, run: Run) -> Row:
    """The last step's record, and beside it the bytes that Fig. 1 predicts."""
    params = sum(shape.numel() for bucket in sharded.buckets for shape in bucket.shapes)
    mixed = sharded.dtype == torch.bfloat16
    formula = model_state_bytes(params, sharded.ranks.count, sharded.stage, mixed=mixed)
    return run.history[-1] | {"bytes/formula": formula}


def megabytes(record: Row) -> Row:
    """What one rank held and sent in a step."""
    kinds = ["weights", "gradients", "optimizer", "total", "formula", "sent"]
    return {kind: record[f"bytes/{kind}"] / 1e6 for kind in kinds}


def demo(config: Config) -> None:
    """The demo, in memory. ZeRO needs several ranks, so it starts four unless torchrun has."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        compare_stages(config)
        return
    with tempfile.TemporaryDirectory() as folder:
        meeting_place = Path(folder, "ranks").as_uri()
        torch.multiprocessing.spawn(one_of_four, (meeting_place, config), nprocs=4)


def one_of_four(rank: int, meeting_place: str, config: Config) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", meeting_place, rank=rank, world_size=4)
    compare_stages(replace(config, device="cpu"))


def compare_stages(config: Config) -> None:
    """Train the same tiny model at each stage."""
    results = {}
    for stage in stages_of(config):
        common.say(f"\n---- stage {stage}")
        model, text = make_toy(config.seed)
        run = Run()
        settings = run.configure(replace(config, stage=stage), DEFAULTS, model)

        ids = BYTES.encode_reply(text)
        length = settings.max_length
        rows = [ids[start : start + length] for start in range(0, len(ids) - 1, length)]
        kept = len(rows) * 9 // 10
        sharded = zero(model, rows[:kept], rows[kept:], settings, run)
        results[stage] = megabytes(last_step(sharded, run)) | run.after

    common.say(f"\nMegabytes on one of {common.world_size()} ranks, and the held-out loss")
    for stage, figures in results.items():
        common.say(f"stage {stage}", figures)
    dist.barrier()  # gloo can abort a rank that exits straight after sending a tensor


# ---- Real checkpoints and files. Only what follows needs plumbing/ ------------------------------


def train(config: Config, model: Transformer | None = None) -> Row:
    """Train `config.model`, or what requires grad in a ready `model` like it. Returns a summary."""
    from plumbing import Job
    from plumbing.models import devices, weights

    if config.model is None:
        return demo_with_files(config)

    with Job("zero", config) as job:
        torch.manual_seed(config.seed)
        network, tokenizer = job.load(config.model, model)
        if config.from_scratch and model is None and common.rank() == 0:
            network = Transformer(network.config)  # the other ranks start from its weights
        config = job.run.configure(config, defaults_for(network), network)
        rows, held_out = job.read_text(config.data, tokenizer, config.eval_data)

        devices.set_switches(network, config)
        sharded = zero(network, rows, held_out, config, job.run, read=weights.read_weights)
        sharded.unshard(every_rank=model is not None)  # to save it, one whole copy is enough
        job.run.save_model(network, tokenizer)
        last = {str(config.stage): last_step(sharded, job.run)} if job.run.history else {}
        return finish(job, last)


def demo_with_files(config: Config) -> Row:
    """The demo again, where each stage is an ordinary run in a subfolder."""
    from plumbing import Job
    from plumbing.runs import ranks

    job = Job("zero", config)
    if common.world_size() == 1:
        return ranks.on_cpu_ranks(demo_with_files, config, "zero", count=4)

    with job:
        base, text = job.write_toy(make_toy, BYTES, ["base", "toy.txt"])
        toy = replace(config, model=base, data=text)
        runs = {f"stage-{stage}": replace(toy, stage=stage) for stage in stages_of(config)}
        stages: Row = {}
        for summary in job.run_each(train, runs).values():
            stages |= summary["stages"]

        table = {}
        for stage, last in stages.items():
            table[stage] = megabytes(last) | {key: last[key] for key in ("step_time", "loss")}
        job.say_table(table, corner="stage")
        common.say(f"Megabytes on one of {common.world_size()} ranks, in the last step.")
        return finish(job, stages)


def finish(job: Any, stages: dict[str, Row]) -> Row:
    """Draw Fig. 1, from the last step of each stage."""
    from plumbing.runs import plots

    bars = {f"stage {stage}": megabytes(last) for stage, last in stages.items()}
    parts = ["weights", "gradients", "optimizer"]
    plots.stacked_bars(bars, parts, "formula", "MB on one rank", job.plot_file)
    return job.finish([], stages=stages)


if __name__ == "__main__":
    if find_spec("plumbing") and common.__name__ == "common":  # it needs common.py by that name
        import plumbing

        plumbing.launch(train, Config)
    elif sys.argv[1:]:
        sys.exit("Flags need papertrain's plumbing/. Without it, edit Config and run the demo.")
    else:  # this file was copied out with only common.py
        demo(Config())
