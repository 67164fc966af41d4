"""Short runs of every script, and ways to launch them: here, on forked ranks, or by torchrun.

Ranks are forked from a server that has done the imports, so that a launch costs milliseconds.
"""

import importlib
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from helpers import ROOT, flags, write_jsonl

from plumbing.command_line import launch

SCRIPTS = ["zero", "lora", "scaling", "instructgpt", "grpo", "r1", "dpo", "tdpo"]
DRAWING = "matplotlib.figure.Figure.savefig"  # which would take most of a short run's time
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="forks after importing torch")


def scripts(*quick, among=SCRIPTS):
    """Run a test on each script. All but the `quick` ones are left to the slow tier."""
    cases = [pytest.param(s, marks=[] if s in quick else [pytest.mark.slow]) for s in among]
    return pytest.mark.parametrize("script", cases)


def short_run(script, request):
    """The flags of a run that takes about a second."""
    fixture = request.getfixturevalue
    fixture("monkeypatch").setattr(DRAWING, lambda *_, **__: None)
    folder = fixture("tmp_path") / "inputs"
    folder.mkdir(exist_ok=True)
    output = {"output_dir": fixture("tmp_path") / "run"}
    if script in ("instructgpt", "r1"):
        return fixture(f"{script}_settings") | output

    text = folder / "text.txt"
    text.write_text("".join(f"{i % 3}+1? {i % 4}\n" for i in range(900)))
    if script == "scaling":
        ladder = dict(widths=(8, 16), tokens=("1k", "2k"), max_length=16, eval_size=8)
        return ladder | dict(data=text, bootstrap=0, check_factor=1.5) | output

    rows = [{"prompt": f"{i:04b}?", "completion": "3" * (1 + i % 3)} for i in range(16)]
    pairs = [{"prompt": r["prompt"], "chosen": r["completion"], "rejected": "01"} for r in rows]
    sums = [{"prompt": f"{a}+{b}?", "answer": str(a + b)} for a in range(4) for b in range(4 - a)]
    preferences = dict(data=write_jsonl(folder / "pairs.jsonl", pairs), sample_length=4)
    own = {
        "zero": dict(data=text, stage=3, max_length=9, eval_size=4, dtype="float32"),
        "lora": dict(data=write_jsonl(folder / "rows.jsonl", rows)),
        "grpo": dict(
            data=write_jsonl(folder / "sums.jsonl", sums),
            num_generations=4,
            max_completion_length=6,
        ),
    }
    shared = dict(model=fixture("tiny"), max_steps=6, batch_size=5)
    return shared | own.get(script, preferences) | output


def resuming(folder, **changes):
    return {"resume": True, "output_dir": folder} | changes


def contents(folder):
    """Every file under `folder`, to show that nothing has changed."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saved_steps(folder):
    return len(torch.load(folder / "checkpoint/state.pt")["history"])


def wait_until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def launch_words(script, words):
    module = importlib.import_module(script)
    with patch.object(sys, "argv", [f"{script}.py", *words]), patch(DRAWING):
        launch(module.train, module.Config)


def launch_here(script, settings):
    launch_words(script, flags(settings | {"device": "cpu"}))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def _one_rank(rank, ranks, port, target, *job):
    world = dict(RANK=rank, WORLD_SIZE=ranks, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    os.environ.update({key: str(value) for key, value in world.items()})
    torch.set_num_threads(1)
    target(*job)


@contextmanager
def forked(script, settings, ranks, target=launch_here):
    """Start the ranks, each of which calls `target(script, settings)`. None outlives the block."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*SCRIPTS, "pytest", "torch._dynamo", "matplotlib.figure"])
    job = ranks, free_port(), target, script, settings
    workers = [context.Process(target=_one_rank, args=(rank, *job)) for rank in range(ranks)]
    for worker in workers:
        worker.start()
    try:
        yield workers
    finally:
        for worker in workers:
            worker.kill()
            worker.join()


def exit_codes(workers, seconds=200):
    wait_until(lambda: not any(worker.is_alive() for worker in workers), seconds)
    return [worker.exitcode for worker in workers]


def run_on_ranks(script, settings, ranks, target=launch_here):
    with forked(script, settings, ranks, target) as workers:
        assert exit_codes(workers) == [0] * ranks


@contextmanager
def torchrun(script, settings, *options, cwd=ROOT):
    command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *options]
    command += [str(ROOT / f"{script}.py"), *flags(settings | {"device": "cpu"})]
    with subprocess.Popen(command, cwd=cwd, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()
