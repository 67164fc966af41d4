"""What the speed comparisons share. Each contender runs alone, in a process of its own."""

import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

import torch

import common
from common import Row

# (work, micro-batch size, scratch folder) -> each step's "seconds", and whatever shows its work
Runner = Callable[[Any, int, str], Row]

TRL_SETTINGS: Row = {  # its fastest on a CPU, in fp32
    "model_init_kwargs": {"dtype": "float32"},
    "bf16": False,
    "gradient_checkpointing": False,
    "use_cpu": True,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
}


def clock(seconds: list[float]) -> Any:
    """A callback for TRL that appends each step's time to `seconds`."""
    import transformers

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds.append(time.perf_counter() - self.started)

    return Clock()


def measure(side: str, run: Runner, micro_batch_size: int, work: Any) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        steps = {key: values[1:] for key, values in run(work, micro_batch_size, folder).items()}
    return steps | {
        "side": side,
        "micro_batch_size": micro_batch_size,
        "median_seconds": median(steps["seconds"]),  # the first step only warmed up
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,  # Linux's unit
    }


def compare(contenders: list[tuple[str, Runner, int]], work: Any, peer: str = "TRL") -> None:
    jobs = [(*c, work) for c in sorted(contenders, key=lambda c: c[2])]  # the sides take turns
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        results = pool.starmap(measure, jobs, chunksize=1)
    best = min(r["median_seconds"] for r in results if r["side"] == peer)
    print(f"\nside        micro-batch   s a step   against {peer}'s best   peak GB")
    for r in results:
        seconds = r["median_seconds"]
        print(f"{r['side']:<12}{r['micro_batch_size']:>11}{seconds:>11.1f}", end="")
        print(f"{best / seconds:>20.2f}x{r['peak_gb']:>10.2f}")
    settings = asdict(work) | {"data": Path(work.data).name, "threads": torch.get_num_threads()}
    del settings["output"]
    work.output.parent.mkdir(parents=True, exist_ok=True)
    common.write_json(work.output, {"work": settings, "results": results})
