"""Installed with its run-time dependencies alone, every script trains outside the checkout."""

import shutil
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, flags, metrics, write_jsonl

pytestmark = pytest.mark.slow
ROW = {"completion": "3", "answer": "3", "chosen": "3", "rejected": "21", "text": "0123 " * 20}
SMALL = {"max_steps": 1, "batch_size": 2, "max_length": 32}
SAMPLING = SMALL | {"max_completion_length": 4}
SETTINGS = dict.fromkeys(["zero", "lora", "dpo", "tdpo"], SMALL) | {
    "grpo": SAMPLING,
    "r1": SAMPLING | {"stage": "zero"},
    "instructgpt": SMALL | {"stage": "sft"},
    "scaling": {"widths": 8, "tokens": 512, "max_length": 16, "eval_size": 4, "check_factor": 0},
}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The bin/ of a new environment. pip builds the wheel from a copy, to leave no build/ here."""
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT, folder / "copy", ignore=shutil.ignore_patterns(".*", "runs", "build"))
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    same_torch = f"torch=={torch.__version__.split('+')[0]}"
    subprocess.run([folder / "venv/bin/pip", "install", same_torch, folder / "copy"], check=True)
    shutil.rmtree(folder / "copy")
    return folder / "venv/bin"


@pytest.mark.parametrize("script", SETTINGS)
def test_an_installed_script_trains(script, programs, tiny, tmp_path):
    rows = [ROW | {"prompt": f"{a}+{b}?"} for a in range(4) for b in range(4)]
    settings = SETTINGS[script] | {"data": write_jsonl(tmp_path / "rows.jsonl", rows)}
    settings |= {"output_dir": "run"} | ({} if script == "scaling" else {"model": tiny})
    command = [programs / "torchrun", "-m", script, *flags(settings)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert metrics(tmp_path / "run") and (tmp_path / "run/model/model.safetensors").exists()
