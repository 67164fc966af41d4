"""Every script on several ranks, in other precisions, and short of disk or memory."""

import os
import signal
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from helpers import assert_same_run, assert_same_update, metrics
from launching import (
    SCRIPTS,
    free_port,
    launch_here,
    linux_only,
    resuming,
    run_on_ranks,
    scripts,
    short_run,
    torchrun,
    wait_until,
)

import common

pytestmark = linux_only


@pytest.fixture
def settings(script, request):
    return short_run(script, request)


@scripts("zero", "lora", "instructgpt", "grpo", "dpo")
def test_three_ranks_equal_one(script, settings, tmp_path):
    if script != "scaling":
        settings |= {"batch_size": 2, "max_steps": 3}  # fewer rows than ranks
    launch_here(script, settings | {"output_dir": tmp_path / "1"})
    run_on_ranks(script, settings | {"output_dir": tmp_path / "3"}, 3)
    assert_same_update(tmp_path / "1", tmp_path / "3", settings)


@scripts("zero", "lora", "grpo", "tdpo")
def test_bfloat16_and_recomputing_change_only_the_rounding(script, settings, tmp_path):
    launch_here(script, settings | {"output_dir": tmp_path / "plain"})
    launch_here(
        script, settings | {"output_dir": tmp_path / "again", "gradient_checkpointing": True}
    )
    launch_here(script, settings | {"output_dir": tmp_path / "bf16", "dtype": "bfloat16"})
    assert_same_run(tmp_path / "plain", tmp_path / "again", 1e-5)
    plain = metrics(tmp_path / "plain")
    rounded = metrics(tmp_path / "bf16")
    assert rounded != plain
    assert rounded[0]["loss"] == pytest.approx(plain[0]["loss"], abs=0.05)


@scripts()
def test_compiling_changes_only_the_rounding(script, settings, tmp_path):
    launch_here(script, settings | {"output_dir": tmp_path / "plain"})
    run_on_ranks(script, settings | {"output_dir": tmp_path / "compiled", "compile": True}, 1)
    assert_same_update(tmp_path / "plain", tmp_path / "compiled", settings)


def node(script, settings, number, port):
    world = "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    return torchrun(script, settings, *world, f"--node-rank={number}")


@scripts()
def test_two_nodes_equal_one_rank(script, settings, tmp_path):
    launch_here(script, settings | {"output_dir": tmp_path / "1"})
    port = free_port()
    with node(script, settings, 0, port) as first, node(script, settings, 1, port) as second:
        for process in first, second:
            _, errors = process.communicate(timeout=200)
            assert process.returncode == 0, errors
    assert_same_update(tmp_path / "1", settings["output_dir"], settings)


@scripts(among=["grpo", "dpo"])
def test_a_dead_rank_ends_the_other_node(script, settings):
    settings |= {"max_steps": 10**6, "save_steps": 1}
    port = free_port()
    with node(script, settings, 0, port) as first, node(script, settings, 1, port) as second:
        wait_until((settings["output_dir"] / "checkpoint" / "state.pt").exists)
        worker = Path(f"/proc/{second.pid}/task/{second.pid}/children").read_text()
        os.kill(int(worker), signal.SIGKILL)
        for process in first, second:
            process.communicate(timeout=60)
            assert process.returncode != 0


@scripts("zero", "dpo", among=["zero", "lora", "grpo", "dpo", "tdpo"])
def test_a_full_disk_leaves_the_last_checkpoint(script, settings, tmp_path):
    folder = settings["output_dir"]
    launch_here(script, settings | {"output_dir": tmp_path / "whole"})
    launch_here(script, settings | {"max_steps": 2})
    drafts = [".settings.json.tmp", "checkpoint/.state.pt.tmp"]
    if script == "zero":
        drafts.append("checkpoint/step-6/.rank-0.pt.tmp")

    for draft in reversed(drafts):
        (folder / draft).parent.mkdir(exist_ok=True)
        (folder / draft).symlink_to("/dev/full")  # where every write fails for lack of space
        with pytest.raises(SystemExit, match="the disk is full"):
            launch_here(script, resuming(folder, max_steps=6))
        (folder / draft).unlink()
    launch_here(script, resuming(folder, max_steps=6))
    assert_same_run(tmp_path / "whole", folder)


@scripts(*SCRIPTS, among=[name for name in SCRIPTS if name != "scaling"])
def test_a_loss_that_is_not_finite_leaves_the_last_checkpoint(script, settings, tmp_path):
    stage = {"instructgpt": "sft", "r1": "zero"}.get(script)
    settings |= {"max_steps": 4} | ({"stage": stage} if stage else {})
    launch_here(script, settings | {"output_dir": tmp_path / "whole"})
    launch_here(script, settings | {"max_steps": 2})
    forward = common.Block.forward

    def overflowing(*args):
        return forward(*args) * (torch.inf if torch.is_grad_enabled() else 1)

    broken = patch.object(common.Block, "forward", overflowing)
    with broken, pytest.raises(SystemExit, match="not finite"):
        launch_here(script, resuming(settings["output_dir"], max_steps=4))
    launch_here(script, resuming(settings["output_dir"], max_steps=4))
    assert_same_run(tmp_path / "whole", settings["output_dir"])


@scripts(*SCRIPTS)
def test_running_out_of_memory_gives_the_cause_and_names_the_flags(script, settings, monkeypatch):
    monkeypatch.setattr(common.Block, "forward", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(SystemExit, match=f"{2**60} bytes.*\n.*--gradient-checkpointing"):
        launch_here(script, settings)
