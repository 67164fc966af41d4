"""Time, peak memory and loopback traffic of each ZeRO stage, beside DDP, FSDP2 and DeepSpeed.

    python -m experiments.zero_speed        # Linux; needs transformers and deepspeed

All train the same Llama from transformers with the same AdamW, each in fresh processes on gloo.
"""

import os
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
import transformers
import tyro
from torch import Tensor

import common
import zero
from common import Row

ADAM = partial(torch.optim.AdamW, lr=1e-4, fused=True)
OURS = tuple(f"zero.py-{stage}" for stage in range(4))


@dataclass
class Work:
    sides: tuple[str, ...] = (*OURS, "DDP", "FSDP2", "DeepSpeed-1", "DeepSpeed-2", "DeepSpeed-3")
    ranks: int = 2
    width: int = 512
    layers: int = 8
    rows: int = 2  # on each rank
    tokens: int = 128
    steps: int = 10  # timed, after two to warm up
    output: Path = Path("docs/results/zero_speed.json")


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


def run(rank: int, side: str, work: Work, port: int, results: Any) -> None:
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
    batches = torch.randint(1024, (2 + work.steps, work.ranks, work.rows, work.tokens))[:, rank]
    model, backward, step = wrap(model, side, work)
    Path("/proc/self/clear_refs").write_text("5")  # the peak counts from here, as training starts

    seconds, sent = [], []
    for ids in batches:
        sent.append(loopback_bytes())
        started = time.perf_counter()
        loss = model(ids, labels=ids).loss
        backward(loss)
        step()
        seconds.append(time.perf_counter() - started)
    figures: Row = {"side": side, "parameters": size, "last_loss": loss.item()}
    figures["traffic"] = (loopback_bytes() - sent[2]) / work.steps / (4 * size)
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    figures |= {"peak_gb": int(peak) * 1024 / 1e9, "seconds": sorted(seconds[2:])}
    if rank == 0:
        results.put(figures)
    dist.barrier()


def main(work: Work) -> None:
    queue, results = torch.multiprocessing.get_context("spawn").SimpleQueue(), []
    for side in work.sides:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        torch.multiprocessing.spawn(run, (side, work, store.port, queue), nprocs=work.ranks)
        results.append(queue.get())
    print(f"\n{results[0]['parameters']:,} parameters. Traffic is in model sizes, over all ranks.")
    print("side         s a step   (fastest, slowest)   peak GB   traffic   last loss")
    for r in results:
        times = f"{median(r['seconds']):>9.2f}{r['seconds'][0]:>11.2f}{r['seconds'][-1]:>9.2f}"
        print(f"{r['side']:<12}{times}{r['peak_gb']:>11.2f}{r['traffic']:>10.2f}", end="")
        print(f"{r['last_loss']:>12.5f}")
    work.output.parent.mkdir(parents=True, exist_ok=True)
    common.write_json(work.output, {"work": asdict(work), "results": results})


if __name__ == "__main__":
    main(tyro.cli(Work, description=__doc__))
