"""Time several sides of a comparison fairly, on Linux.

Each side has a process to itself, so its memory is its own. They take turns, a step each, so that
a busy spell of the machine slows them all.
"""

import ctypes
import math
import multiprocessing
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from tqdm import tqdm

from common import Row, require
from plumbing.messages import blame


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gb() -> float:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e9
    status = Path("/proc/self/status").read_text()
    kilobytes = int(status.split("VmHWM:")[1].split()[0])
    return kilobytes * 1024 / 1e9


def trim_memory() -> None:
    """Allocators keep what has been freed. Give it back, so that the other sides have room."""
    ctypes.CDLL(None).malloc_trim(0)
    torch.cuda.empty_cache()


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    return f"{torch.get_num_threads()} CPU threads"


class Turn:
    """A side calls this as each step ends, with figures that the other sides should match."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe = pipe
        self.is_warm_up = True
        self.trims_memory = False
        self.wait()

    def __call__(self, **figures: float) -> None:
        record = {
            "seconds": now() - self.started,
            "peak_gb": peak_gb(),
            "tokens": self.tokens,
            "flops": self.flops,
            "traffic": self.traffic,
            "figures": figures,
        }
        if self.trims_memory:
            trim_memory()
        self.pipe.send(record)
        self.is_warm_up = False
        self.wait()

    def wait(self) -> None:
        self.pipe.recv()
        self.tokens = 0  # a side may count these three
        self.flops = 0
        self.traffic = 0.0
        self.started = now()


Side = Callable[[Turn], Any]


def serve(side: Side, pipe: Connection) -> None:
    tqdm.set_lock(threading.RLock())  # its usual lock would be left behind when we are killed
    side(Turn(pipe))


def take_turns(sides: dict[str, Side], steps: int) -> dict[str, list[Row]]:
    """Each side's steps. The first, which loads and warms up, comes on top of `steps`."""
    context = multiprocessing.get_context("spawn")
    pipes = {}
    processes = []
    for name, side in sides.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(side, theirs)))
        processes[-1].start()
        theirs.close()  # so that its death ends our wait
    results: dict[str, list[Row]] = {name: [] for name in sides}
    try:
        for _ in range(1 + steps):
            for name, pipe in pipes.items():
                with blame(f"the side {name} stopped"):
                    pipe.send("your turn")
                    results[name].append(pipe.recv())
    finally:
        for process in processes:
            process.kill()
            process.join()
    return results


def require_agreement(results: dict[str, list[Row]], tolerance: float) -> None:
    """Whatever figures a side reports must be the first side's, step by step, if it has them."""
    (first, ours), *others = results.items()
    for name, theirs in others:
        compared = set()
        for step, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            for key in a["figures"].keys() & b["figures"].keys():
                x = a["figures"][key]
                y = b["figures"][key]
                close = math.isclose(x, y, rel_tol=tolerance, abs_tol=tolerance)
                require(close, f"step {step}: {key} is {x} for {first}, but {y} for {name}")
                compared.add(key)
        agreed = ", ".join(sorted(compared)) or "nothing, as none was compared"
        print(f"{first} and {name} agree on: {agreed}.")


def product_rate(device: str, dtype: str) -> float:
    """FLOPs per second of a large matrix product."""
    size = 8192 if device == "cuda" else 2048
    x, w = torch.randn(2, size, size, device=device, dtype=getattr(torch, dtype))
    seconds: list[float] = []
    while len(seconds) < 20 and sum(seconds) < 2:  # a CPU may be very slow in bf16
        started = now()
        F.linear(x, w)
        seconds.append(now() - started)
    return 2 * size**3 / min(seconds)


def summarise(results: dict[str, list[Row]], rate: float | None = None) -> dict[str, Row]:
    """Each side's row of the table. All did the same work, so the first side's counts serve all.

    MFU, the model FLOP utilisation, is the model's FLOPs per second as a share of `rate`.
    """
    timed = {name: steps[1:] for name, steps in results.items()}
    first = next(iter(timed.values()))
    first_median = median(step["seconds"] for step in first)
    tokens = sum(step["tokens"] for step in first)
    flops = sum(step["flops"] for step in first)

    table = {}
    for name, steps in timed.items():
        seconds = [step["seconds"] for step in steps]
        row = {
            "s per step": median(seconds),
            "fastest": min(seconds),
            "slowest": max(seconds),
            "time ratio": median(seconds) / first_median,
            "peak GB": steps[-1]["peak_gb"],
        }
        if tokens:
            row["tokens/s"] = tokens / sum(seconds)
        if rate and flops:
            row["MFU %"] = 100 * flops / sum(seconds) / rate
        if first[0]["traffic"]:
            row["traffic"] = median(step["traffic"] for step in steps)
        table[name] = row
    return table


def tabulate(results: dict[str, list[Row]], rate: float | None = None) -> None:
    table = summarise(results, rate)
    columns = next(iter(table.values()))
    print(f"\n{'side':<14}" + "".join(f"{column:>12}" for column in columns))
    for name, row in table.items():
        print(f"{name:<14}" + "".join(f"{value:>12.2f}" for value in row.values()))
