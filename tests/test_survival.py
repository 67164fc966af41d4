"""Every script on three ranks, and killed at random moments.

Ranks are forked from a server that has done the imports, so that a launch costs milliseconds.
"""

import importlib
import multiprocessing
import os
import socket
import sys
import time
from random import Random

import pytest
import torch
from helpers import assert_same_run, flags, write_jsonl

import common

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks after importing torch")
SCRIPTS = ["zero", "lora", "scaling", "instructgpt", "grpo", "r1", "dpo", "tdpo"]


@pytest.fixture(params=SCRIPTS)
def script(request):
    return request.param


@pytest.fixture
def settings(script, request, tiny, sums, tmp_path):
    """A short run that saves after every step, so that many kills fall inside a save."""
    if script in ("instructgpt", "r1"):
        return request.getfixturevalue(f"{script}_settings") | {"save_steps": 1}
    (text := tmp_path / "text.txt").write_text("".join(f"{i % 3}+1? {i % 4}\n" for i in range(900)))
    if script == "scaling":
        ladder = dict(widths=(8, 16), tokens=("1k", "2k"), max_length=16, eval_size=8)
        return ladder | dict(data=text, bootstrap=0, check_factor=1.5)
    rows = [{"prompt": f"{i:04b}?", "completion": "3" * (1 + i % 3)} for i in range(16)]
    pairs = [{"prompt": r["prompt"], "chosen": r["completion"], "rejected": "01"} for r in rows]
    preferences = dict(data=write_jsonl(tmp_path / "pairs.jsonl", pairs), sample_length=4)
    own = {
        "zero": dict(data=text, stage=3, max_length=9, eval_size=4, dtype="float32"),
        "lora": dict(data=write_jsonl(tmp_path / "rows.jsonl", rows)),
        "grpo": dict(data=sums, num_generations=4, max_completion_length=6),
    }
    short = dict(model=tiny, max_steps=8, batch_size=5, save_steps=1)
    return short | own.get(script, preferences)


def one_rank(script, words, environment):
    os.environ.update(environment)
    torch.set_num_threads(1)
    module, sys.argv = importlib.import_module(script), [script, *words]
    common.launch(module.train, module.Config)


def run(script, settings, ranks, kill_after=None):
    """Returns the seconds from the output folder's making to the end, or to the kill."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*SCRIPTS, "pytest", "torch._dynamo", "matplotlib.figure"])
    with socket.create_server(("127.0.0.1", 0)) as free:
        world = dict(WORLD_SIZE=ranks, MASTER_ADDR="127.0.0.1", MASTER_PORT=free.getsockname()[1])
    workers = []
    for rank in range(ranks):
        environment = {key: str(value) for key, value in (world | {"RANK": rank}).items()}
        words = flags(settings | {"device": "cpu"})
        workers.append(context.Process(target=one_rank, args=(script, words, environment)))
        workers[-1].start()
    deadline = time.monotonic() + 200
    while not settings["output_dir"].exists() and workers[0].is_alive():
        assert time.monotonic() < deadline
        time.sleep(0.001)
    started = time.monotonic()
    for worker in workers:
        worker.join(max(0, (started + kill_after if kill_after else deadline) - time.monotonic()))
    codes = [worker.exitcode for worker in workers]
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.join()
    assert kill_after or codes == [0] * ranks
    return time.monotonic() - started


def test_three_ranks_equal_one(script, settings, tmp_path):
    if script != "scaling":
        settings |= {"batch_size": 2}  # fewer rows than ranks
    for ranks in 1, 3:
        run(script, settings | {"output_dir": tmp_path / str(ranks)}, ranks)
    assert_same_run(tmp_path / "1", tmp_path / "3", 2e-3, ignore="bytes/")


@pytest.mark.parametrize(("ranks", "kills"), [(1, 1), pytest.param(2, 20, marks=pytest.mark.slow)])
def test_a_killed_run_resumes_to_the_unbroken_one(script, settings, tmp_path, ranks, kills):
    seconds = run(script, settings | {"output_dir": tmp_path / "whole"}, ranks)
    for kill in range(kills):
        folder, moment = tmp_path / str(kill), Random(f"{script}{kill}").uniform(0.001, seconds)
        run(script, settings | {"output_dir": folder}, ranks, kill_after=moment)
        began = (folder / "settings.json").exists()
        run(script, ({"resume": True} if began else settings) | {"output_dir": folder}, ranks)
        assert_same_run(tmp_path / "whole", folder)
