"""What a rank of `grpo.py --fsdp` holds: measured on CPU ranks, and by formula for larger models.

    python -m experiments.sharded_memory

It trains one short step in bf16, with gradient checkpointing, on each number of ranks. Its few
tokens take next to no memory, so what is measured is the models. It needs Linux.
"""

import gc
import os
import re
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import DEFAULT, patch

import torch
import torch.distributed as dist
import tyro
from torch.optim.optimizer import register_optimizer_step_post_hook

import common
import grpo
from common import ModelConfig, Row, Transformer
from plumbing import files, pretrained
from plumbing.messages import say, say_table
from plumbing.models import sharding
from plumbing.runs.run import Run

QWEN_7B = ModelConfig(
    vocab_size=152_064,
    hidden_size=3584,
    intermediate_size=18_944,
    num_hidden_layers=28,
    num_attention_heads=28,
    num_key_value_heads=4,
    model_type="qwen2",
    tie_word_embeddings=False,
)


def formula(shape: ModelConfig, ranks: int) -> Row:
    """The bytes on one rank. The peaks are upper estimates. docs/scale.md explains each term."""
    with torch.device("meta"):
        model = Transformer(shape)
    P = sum(weight.numel() for weight in model.parameters())
    block = sum(weight.numel() for weight in model.layers[0].parameters())
    E = P - len(model.layers) * block  # the embeddings and the head
    inputs = model.embed_tokens.weight.numel()
    rounded = 2 * (P - E) + 2 * inputs  # the copy that samples: its blocks and head are in bf16
    if ranks == 1:  # nothing is sharded
        return {"sampling": 16 * P + rounded, "update": 20 * P}

    return {
        "sampling": 16 * P / ranks + 4 * E + rounded + 4 * inputs,
        "update": 20 * P / ranks + 4 * E,
        "loading peak": 8 * P / ranks + 12 * E,
        "step peak": 20 * P / ranks + 20 * E + 16 * block,
    }


def tensor_bytes() -> int:
    """All that this process holds in tensors, found without asking the script where they are."""
    tensors = [thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    with torch.no_grad():
        storages = [sharding.local(t).untyped_storage() for t in tensors if not t.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def resident(field: str) -> int:
    """VmRSS is the process's memory now, and VmHWM is the most that it has been."""
    [kilobytes] = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def one_rank(rank: int, ranks: int, model: str, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    found: Row = {}
    trained: list[torch.Tensor] = []
    configure = Run.configure
    make_optimizer = common.make_optimizer
    update_policy = grpo.update_policy
    pick_tokens = common.pick_tokens

    def before_the_weights(*args: Any) -> Any:
        found["process"] = resident("VmRSS")  # the last call's stays, just before they are read
        return configure(*args)

    def zero_gradients() -> None:
        for weight in trained:
            weight.grad = torch.zeros_like(weight)

    def with_moments(policy: Transformer) -> torch.optim.Optimizer:
        found["loading peak"] = resident("VmHWM") - found["process"]
        trained.extend(policy.parameters())
        optimizer = make_optimizer(policy)
        zero_gradients()
        optimizer.step()  # Adam makes its moments in its first step
        optimizer.zero_grad()
        return optimizer

    def sampling(*args: Any) -> torch.Tensor:
        found["sampling"] = tensor_bytes()  # the last call's stays, which follows the update
        return pick_tokens(*args)

    def after_a_micro_batch(*args: Any) -> Row:
        Path("/proc/self/clear_refs").write_text("5")  # VmHWM starts again, without the sampling
        zero_gradients()  # the peak comes when an earlier micro-batch has left its gradients
        return update_policy(*args)

    def after_update(*_: Any) -> None:
        found["update"] = tensor_bytes()  # the gradients are still there
        found["step peak"] = resident("VmHWM") - found["process"]

    config = grpo.Config(
        model,
        f"{folder}/rows.jsonl",
        num_generations=2,
        max_steps=1,
        eval_size=1,
        batch_size=ranks,
        max_completion_length=1,
        output_dir=f"{folder}/run",
        device="cpu",
        dtype="bfloat16",
        gradient_checkpointing=True,
        fsdp=True,
    )
    with (
        patch.object(Run, "configure", before_the_weights),
        patch.object(common, "make_optimizer", with_moments),
        patch.object(common, "pick_tokens", sampling),
        patch.object(grpo, "update_policy", after_a_micro_batch),
        patch.multiple(Run, _save=DEFAULT, save_model=DEFAULT),  # nothing is kept
        register_optimizer_step_post_hook(after_update),
    ):
        grpo.train(config)
    files.write_json(Path(folder, f"{rank}.json"), found)
    dist.barrier()


def measure(model: str, ranks: int) -> Row:
    """Each figure's largest value over the ranks."""
    with tempfile.TemporaryDirectory() as folder:
        rows = [{"prompt": f"{i}+1=", "answer": str(i + 1)} for i in range(40)]
        files.write_rows(rows, Path(folder, "rows.jsonl"))
        # The C library must hand freed blocks back, or they would still count as memory.
        # Fresh memory is slow to get, and huge pages win some of that time back.
        with patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="250000", THP_MEM_ALLOC_ENABLE="1"):
            torch.multiprocessing.spawn(one_rank, (ranks, model, folder), ranks)
        each = [files.read_json(Path(folder, f"{rank}.json")) for rank in range(ranks)]
    return {key: max(found[key] for found in each) for key in each[0]}


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M",
    ranks: tuple[int, ...] = (1, 2, 4),
    output: Path = Path("docs/results/sharded_memory.json"),
) -> None:
    """Measure `model` on each number of `ranks`, and compare it with the formula.

    What `output` already holds for other numbers of ranks is kept.
    """
    shape = pretrained.load(model, lazy=True)[0].config
    earlier = files.read_json(output, optional=True)
    results = earlier["bytes"] if earlier.get("model") == model else {}
    for count in ranks:
        results[f"N = {count}, measured"] = measure(model, count)
        results[f"N = {count}, formula"] = formula(shape, count)
    files.write_json(output, {"model": model, "bytes": results})
    results["Qwen2.5-7B, N = 8, formula"] = formula(QWEN_7B, 8)

    table = {name: {key: size / 1e9 for key, size in row.items()} for name, row in results.items()}
    say_table(table, columns=["sampling", "update", "loading peak", "step peak", "process"])
    say("Gigabytes on one rank. The peaks are on top of what the process took before any weights.")


if __name__ == "__main__":
    tyro.cli(main)
