"""A step at each ZeRO stage here and in DeepSpeed, and in DDP and FSDP2, for `experiments.speed`.

All train the same Llama from transformers with the same AdamW, on gloo. Rank 0 takes the turns.
"""

import multiprocessing
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor

import zero
from common import Row, require
from experiments.speed.shared import Work
from experiments.speed.timing import Turn

NAMES = "DDP", "FSDP2", *(f"zero.py-{s}" for s in "0123"), *(f"DeepSpeed-{s}" for s in "123")
USUAL = dict(sides=("zero.py-3", "FSDP2"), rows=2, tokens=128, steps=10)
ADAM = partial(torch.optim.AdamW, lr=1e-4, fused=True)


def wrap(model: Any, side: str, work: Work) -> tuple[Any, Callable[[Tensor], Any], Callable]:
    """What to call for forward, for backward, and to step."""
    name, _, stage = side.partition("-")
    if name == "zero.py":
        sharded = zero.ZeRO(model, ADAM, int(stage), model.model.layers)
        return model, sharded.backward, sharded.step
    if name == "DeepSpeed":
        import deepspeed

        buckets = {"reduce_bucket_size": 2**22, "allgather_bucket_size": 2**22}  # 2 GB by default
        settings: Row = {"train_micro_batch_size_per_gpu": work.rows, "gradient_clipping": 0}
        settings["zero_optimization"] = {"stage": int(stage)} | buckets
        optimizer = ADAM(model.parameters())
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
        return engine, engine.backward, engine.step
    if name == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        from torch.distributed.fsdp import fully_shard

        for block in [*model.model.layers, model]:
            fully_shard(block, mesh=dist.device_mesh.init_device_mesh("cpu", (work.ranks,)))
    optimizer = ADAM(model.parameters())
    optimizer.register_step_post_hook(lambda *_: optimizer.zero_grad())
    return model, Tensor.backward, optimizer.step


def loopback_bytes() -> int:
    dist.barrier()
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def run_rank(rank: int, side: str, work: Work, port: int, turn: Turn | None = None) -> None:
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(work.ranks))
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=work.ranks)
    torch.manual_seed(0)
    shape = transformers.LlamaConfig(
        vocab_size=1024,
        hidden_size=work.width,
        intermediate_size=work.width * 43 // 16,
        num_hidden_layers=work.layers,
        num_attention_heads=work.width // 64,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(shape)
    size = sum(p.numel() for p in model.parameters())
    batches = torch.randint(1024, (1 + work.steps, work.ranks, work.rows, work.tokens))[:, rank]
    model, backward, step = wrap(model, side, work)
    Path("/proc/self/clear_refs").write_text("5")  # the peak counts from here, as training starts

    for ids in batches:
        sent = loopback_bytes()  # here the other ranks wait for rank 0's turn
        loss = model(ids, labels=ids).loss
        backward(loss)
        step()
        traffic = (loopback_bytes() - sent) / (4 * size)
        if turn:
            turn.tokens = work.ranks * ids.numel()
            turn.flops = 6 * size * turn.tokens
            turn.traffic = traffic
            turn(loss=loss.item())


def run_ranks(side: str, work: Work, _: str, turn: Turn) -> None:
    require((work.device, work.dtype) == ("cpu", "float32"), "zero is timed on a CPU, in float32")
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    for rank in range(1, work.ranks):
        job = rank, side, work, store.port
        multiprocessing.get_context("spawn").Process(target=run_rank, args=job, daemon=True).start()
    run_rank(0, side, work, store.port, turn)


SIDES = {name: partial(run_ranks, name) for name in NAMES}
