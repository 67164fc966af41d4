"""Every script on several ranks, in other precisions, and short of disk or memory."""

import errno
import importlib
import os
import re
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
from safetensors.torch import load_file

import common
from plumbing.models import devices
from plumbing.runs import memory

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
        drafts.append("checkpoint/step-4/.rank-0.pt.tmp")

    for draft in reversed(drafts):
        (folder / draft).parent.mkdir(exist_ok=True)
        (folder / draft).symlink_to("/dev/full")  # where every write fails for lack of space
        with pytest.raises(SystemExit, match="the disk is full"):
            launch_here(script, resuming(folder, max_steps=6, save_steps=4))
        (folder / draft).unlink()
    launch_here(script, resuming(folder, max_steps=6))
    assert_same_run(tmp_path / "whole", folder)


@scripts("lora", "zero", "instructgpt")
def test_the_model_is_written_even_if_the_last_checkpoint_is_too_large(
    script, settings, tmp_path, monkeypatch, capsys
):
    launch_here(script, settings | {"output_dir": tmp_path / "whole"})
    save = torch.save

    def save_only_flags(state, file):
        if state.get("history", True):
            raise OSError(errno.ENOSPC, "No space left on device")
        save(state, file)

    monkeypatch.setattr(torch, "save", save_only_flags)
    launch_here(script, settings | {"save_steps": 0})
    assert "The last checkpoint was not saved" in capsys.readouterr().out
    assert_same_run(tmp_path / "whole", settings["output_dir"])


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
    with pytest.raises(SystemExit, match=f"{2**60} bytes.*\n.*--gradient-checkpointing") as end:
        launch_here(script, settings)
    named = {name.replace("-", "_") for name in re.findall(r"--([\w-]+)", str(end.value))}
    has = set(vars(importlib.import_module(script).Config()))
    assert named <= has
    assert has & {"lora_r", "fsdp"} <= named


@pytest.mark.parametrize("script", ["dpo"])
def test_a_model_that_cannot_fit_is_announced_before_it_loads(
    script, settings, monkeypatch, capsys
):
    tensors = load_file(f"{settings['model']}/model.safetensors").values()
    needed = 16 * sum(tensor.numel() for tensor in tensors)

    def place(model, *_):
        assert all(weight.is_meta for weight in model.layers[0].mlp.parameters())
        raise KeyboardInterrupt

    def said(capacity, **more):
        monkeypatch.setattr(memory, "capacity", lambda _: capacity)
        with pytest.raises(SystemExit, match="Stopped"):
            launch_here(script, settings | more)
        return capsys.readouterr().out

    monkeypatch.setattr(devices, "place", place)
    assert re.search("needs at least .* GB .*: see --lora-r, --fsdp", said(needed - 1))
    assert "needs at least" not in said(needed)
    assert "needs at least" not in said(needed // 2, lora_r=1)


def test_the_need_is_16_bytes_for_each_weight_and_is_shared_under_fsdp(monkeypatch, capsys):
    model = torch.nn.Linear(10**6, 10**6, bias=False, device="meta")
    monkeypatch.setattr(common, "world_size", lambda: 4)
    cpu = torch.device("cpu")
    memory.say_if_too_large(model, cpu, common.Flags())
    assert re.search(r"at least 16,000.0 GB .*: see --fsdp$", capsys.readouterr().out)
    memory.say_if_too_large(model, cpu, common.Flags(fsdp=True))
    assert "at least 4,000.0 GB" in capsys.readouterr().out
    memory.say_if_too_large(model, cpu, common.RunFlags())
    assert "--" not in capsys.readouterr().out
