"""Every script on several ranks, sharded, killed at random moments, and short of disk or memory.

Ranks are forked from a server that has done the imports, so that a launch costs milliseconds.
"""

import importlib
import multiprocessing
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from random import Random
from unittest.mock import patch

import pytest
import torch
from helpers import ROOT, assert_same_run, flags, metrics, write_jsonl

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


def launch_here(script, settings):
    module, words = importlib.import_module(script), flags(settings | {"device": "cpu"})
    with patch.object(sys, "argv", [script, *words]):
        common.launch(module.train, module.Config)


def one_rank(rank, script, settings, ranks, port):
    world = dict(RANK=rank, WORLD_SIZE=ranks, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    os.environ.update({key: str(value) for key, value in world.items()})
    torch.set_num_threads(1)
    launch_here(script, settings)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def run(script, settings, ranks, kill_after=None, target=one_rank):
    """Returns the seconds from the output folder's making to the end, or to the kill."""
    context, job = multiprocessing.get_context("forkserver"), (script, settings, ranks, free_port())
    context.set_forkserver_preload([*SCRIPTS, "pytest", "torch._dynamo", "matplotlib.figure"])
    workers = [context.Process(target=target, args=(rank, *job)) for rank in range(ranks)]
    for worker in workers:
        worker.start()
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


@pytest.mark.parametrize(
    ("script", "more"),
    [
        ("lora", {}),
        ("lora", {"lora_r": 0, "gradient_checkpointing": True}),
        ("dpo", {"sft_steps": 1}),
        ("tdpo", {}),
    ],
)
def test_fsdp_gives_the_unsharded_run_and_resumes_on_other_ranks(script, more, settings, tmp_path):
    settings |= more | {"micro_batch_size": 2, "eval_steps": 2, "max_steps": 6}
    run(script, settings | {"output_dir": tmp_path / "plain"}, 1)
    sharded = {"output_dir": tmp_path / "sharded", "fsdp": True}
    run(script, settings | sharded | {"max_steps": 2}, 2)
    run(script, sharded | {"resume": True, "max_steps": 5}, 3)
    run(script, sharded | {"resume": True, "max_steps": 6}, 1)
    assert_same_run(tmp_path / "plain", tmp_path / "sharded", 1e-4)


def rank_that_holds_half(rank, script, *job):
    module, shares = importlib.import_module(script), []
    step, models = module.optimizer_step, []

    def measured(optimizer):
        weights = [p for model in models for p in model.layers.parameters()]
        held = [p.to_local() if hasattr(p, "to_local") else p for p in weights]
        shares.append(sum(p.numel() for p in held) / sum(p.numel() for p in weights))
        return step(optimizer)

    place = common.place
    common.place = lambda *args: models.append(place(*args)) or models[-1]
    module.optimizer_step = measured
    one_rank(rank, script, *job)
    assert len(models) == (1 if script == "lora" else 2) and shares == [0.5] * 3


@pytest.mark.parametrize("script", ["lora", "dpo", "tdpo"])
def test_fsdp_holds_half_of_each_block_even_after_an_evaluation(script, settings, tmp_path):
    settings |= {"fsdp": True, "eval_steps": 1, "max_steps": 3, "output_dir": tmp_path / "run"}
    run(script, settings, 2, target=rank_that_holds_half)


def test_bfloat16_and_recomputing_change_only_the_rounding(script, settings, tmp_path):
    changes = {"plain": {}, "recomputed": {"gradient_checkpointing": True}}
    for name, change in (changes | {"bf16": {"dtype": "bfloat16"}}).items():
        launch_here(script, settings | change | {"output_dir": tmp_path / name})
    assert_same_run(tmp_path / "plain", tmp_path / "recomputed", 1e-5)
    plain, rounded = (metrics(tmp_path / name) for name in ("plain", "bf16"))
    assert rounded != plain and rounded[0]["loss"] == pytest.approx(plain[0]["loss"], abs=0.05)


@pytest.mark.slow
def test_compiling_changes_only_the_rounding(script, settings, tmp_path):
    for name, change in ("plain", {}), ("compiled", {"compile": True}):
        run(script, settings | change | {"output_dir": tmp_path / name}, 1)
    assert_same_run(tmp_path / "plain", tmp_path / "compiled", 2e-3)


def torchrun(script, settings, *options):
    command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *options]
    command += [f"{script}.py", *flags(settings | {"device": "cpu"})]
    return subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True)


def two_nodes(script, settings):
    world = "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    return [torchrun(script, settings, *world, f"--node-rank={node}") for node in range(2)]


def wait_for_a_checkpoint(folder):
    deadline = time.monotonic() + 100
    while not (folder / "checkpoint" / "state.pt").exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.slow
def test_two_nodes_equal_one_rank(script, settings, tmp_path):
    run(script, settings | {"output_dir": tmp_path / "1"}, 1)
    for node in two_nodes(script, settings | {"output_dir": tmp_path / "2"}):
        _, errors = node.communicate(timeout=200)
        assert node.returncode == 0, errors
    assert_same_run(tmp_path / "1", tmp_path / "2", 2e-3, ignore="bytes/")


@pytest.mark.slow
@pytest.mark.parametrize("script", ["grpo", "dpo"])
def test_a_dead_rank_ends_the_other_node(script, settings, tmp_path):
    first, second = two_nodes(script, settings | {"max_steps": 10**6, "output_dir": tmp_path / "a"})
    wait_for_a_checkpoint(tmp_path / "a")
    worker = Path(f"/proc/{second.pid}/task/{second.pid}/children").read_text()
    os.kill(int(worker), signal.SIGKILL)
    for node in first, second:
        node.communicate(timeout=60)
        assert node.returncode != 0


@pytest.mark.parametrize("script", ["instructgpt"])
def test_ctrl_c_says_how_to_resume(script, settings, tmp_path):
    folder = tmp_path / "run"
    process = torchrun(script, settings | {"max_steps": 10**6, "output_dir": folder})
    wait_for_a_checkpoint(folder / "ppo")
    process.send_signal(signal.SIGINT)
    assert f"--resume --output-dir {folder}\n" in process.communicate(timeout=60)[1]


@pytest.mark.parametrize("script", ["zero", "lora", "grpo", "dpo", "tdpo"])
def test_a_full_disk_leaves_the_last_checkpoint(script, settings, tmp_path):
    launch_here(script, settings | {"output_dir": tmp_path / "whole"})
    launch_here(script, settings | {"output_dir": (folder := tmp_path / "run"), "max_steps": 2})
    if script == "zero":
        (folder / "checkpoint/step-3").mkdir()
    next_file = "step-3/rank-0.pt" if script == "zero" else "state.tmp"
    for file in folder / "checkpoint" / next_file, folder / "settings.tmp":
        file.symlink_to("/dev/full")  # where every write fails for lack of space
        with pytest.raises(SystemExit, match="the disk is full"):
            launch_here(script, {"output_dir": folder, "resume": True, "max_steps": 8})
        file.unlink()
    launch_here(script, {"output_dir": folder, "resume": True, "max_steps": 8})
    assert_same_run(tmp_path / "whole", folder)


@pytest.mark.parametrize("script", [name for name in SCRIPTS if name != "scaling"])
def test_a_loss_that_is_not_finite_leaves_the_last_checkpoint(script, settings, tmp_path):
    stage = {"instructgpt": "sft", "r1": "zero"}.get(script)
    settings |= {"max_steps": 4} | ({"stage": stage} if stage else {})
    launch_here(script, settings | {"output_dir": tmp_path / "whole"})
    launch_here(script, settings | {"output_dir": tmp_path / "run", "max_steps": 2})
    go_on, forward = {"output_dir": tmp_path / "run", "resume": True}, common.Block.forward

    def overflowing(*args):
        return forward(*args) * (torch.inf if torch.is_grad_enabled() else 1)

    broken = patch.object(common.Block, "forward", overflowing)
    with broken, pytest.raises(SystemExit, match="not finite"):
        launch_here(script, go_on | {"max_steps": 4})
    launch_here(script, go_on | {"max_steps": 4})
    assert_same_run(tmp_path / "whole", tmp_path / "run")


def test_running_out_of_memory_names_the_flags(script, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(common.Block, "forward", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(SystemExit, match="out of memory: .*--gradient-checkpointing"):
        launch_here(script, settings | {"output_dir": tmp_path / "run"})


def test_resuming_with_another_model_file_or_objective_is_refused(script, settings, tmp_path):
    flag = "sft_data" if script == "instructgpt" else "data"
    text, copy = Path(settings[flag]).read_text(), tmp_path / f"copy{Path(settings[flag]).suffix}"
    copy.write_text(text)
    launch_here(script, settings | {flag: copy, "output_dir": tmp_path / "run"})
    others = dict(zero={"max_length": 7}, scaling={"layers": 1}, lora={"lora_r": 2})
    others = others.get(script, {"beta": 0.25}) | {flag: settings[flag]}
    if script == "instructgpt":
        others["num_mini_batches"] = 3
    if script != "scaling":
        others["model"] = shutil.copytree(settings["model"], tmp_path / "another")
    for key, value in others.items():
        with pytest.raises(SystemExit, match=f"began with --{key.replace('_', '-')} "):
            launch_here(script, {"output_dir": tmp_path / "run", "resume": True, key: value})
    copy.write_text(text.replace("0", "1", 1))
    with pytest.raises(SystemExit, match=f"began with .*{re.escape(copy.name)} unedited"):
        launch_here(script, {"output_dir": tmp_path / "run", "resume": True})
