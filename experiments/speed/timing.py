"""Time several sides of a comparison fairly, on Linux.

Each side has a process to itself, so its memory is its own. They take turns, a step each, so that
a busy spell of the machine slows them all.
"""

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

from common import Row
from plumbing.messages import blame, require


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gb() -> float:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e9
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9


class Turn:
    """A side calls this as each step ends, with figures that the other sides should match."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe = pipe
        self.wait()

    def __call__(self, **figures: float) -> None:
        costs = {"seconds": now() - self.started, "peak_gb": peak_gb()}
        self.pipe.send(costs | {"flops": self.flops, "traffic": self.traffic, "figures": figures})
        self.wait()

    def wait(self) -> None:
        self.pipe.recv()
        self.started, self.flops, self.traffic = now(), 0, 0.0  # a side may set the last two


Side = Callable[[Turn], Any]


def serve(side: Side, pipe: Connection) -> None:
    tqdm.set_lock(threading.RLock())  # its usual lock would be left behind when we are killed
    side(Turn(pipe))


def take_turns(sides: dict[str, Side], steps: int) -> dict[str, list[Row]]:
    """Each side's steps. The first, which loads and warms up, comes on top of `steps`."""
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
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
    compared = set()
    for name, theirs in others:
        for step, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            for key in a["figures"].keys() & b["figures"].keys():
                x, y = a["figures"][key], b["figures"][key]
                close = math.isclose(x, y, rel_tol=tolerance, abs_tol=tolerance)
                require(close, f"step {step}: {key} is {x} for {first}, but {y} for {name}")
                compared.add(key)
    print(f"The sides agree on: {', '.join(sorted(compared)) or 'nothing, as none was compared'}.")


def product_rate(device: str, dtype: str) -> float:
    """FLOPs a second of a large matrix product."""
    x, w = (torch.randn(2048, 2048, device=device, dtype=getattr(torch, dtype)) for _ in range(2))
    seconds = []
    for _ in range(20):
        started = now()
        F.linear(x, w)
        seconds.append(now() - started)
    return 2 * 2048**3 / min(seconds)


def tabulate(results: dict[str, list[Row]], rate: float | None = None) -> None:
    """The share is of `rate`, for the products that the first side needed."""
    timed = {name: steps[1:] for name, steps in results.items()}
    first, table = next(iter(timed.values())), {}
    for name, steps in timed.items():
        seconds = [step["seconds"] for step in steps]
        row = {"s a step": median(seconds), "fastest": min(seconds), "slowest": max(seconds)}
        row["time ratio"] = median(s / f["seconds"] for s, f in zip(seconds, first, strict=True))
        row["peak GB"] = steps[-1]["peak_gb"]
        if rate and first[0]["flops"]:
            row["rate share"] = sum(step["flops"] for step in first) / sum(seconds) / rate
        if first[0]["traffic"]:
            row["traffic"] = median(step["traffic"] for step in steps)
        table[name] = row
    print(f"\n{'side':<14}" + "".join(f"{column:>12}" for column in row))
    for name, row in table.items():
        print(f"{name:<14}" + "".join(f"{value:>12.2f}" for value in row.values()))
