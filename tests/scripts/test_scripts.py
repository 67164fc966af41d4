"""What holds for every script."""

import importlib
import re
import shutil
from dataclasses import replace

import pytest
import torch
from helpers import ROOT, run_script
from torch.distributed.run import get_args_parser

import common
import dpo

SCRIPTS = sorted(path.stem for path in ROOT.glob("*.py") if path.stem != "common")
PROJECT = {*SCRIPTS, "common", "plumbing", "experiments"}


@pytest.mark.parametrize("name", SCRIPTS)
def test_no_flag_abbreviates_one_of_torchruns(name):
    ours = [f"--{key.replace('_', '-')}" for key in vars(importlib.import_module(name).Config())]
    theirs = get_args_parser()._option_string_actions.keys()
    assert not [(a, b) for a in ours for b in theirs if b.startswith(a)]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_star_import_works(name):
    imported = {}
    exec(f"from {name} import *", imported)
    assert {"Config", "train"} <= imported.keys()


def test_importing_a_script_loads_no_file_of_the_project_but_common():
    code = f"""
import importlib, sys
for name in {SCRIPTS}:
    importlib.import_module(name)
    del sys.modules[name]
    print(*{{module.partition(".")[0] for module in sys.modules}} & {PROJECT})
"""
    done = run_script(["-c", code], {})
    assert done.stdout.splitlines() == ["common"] * len(SCRIPTS), done.stderr


def in_memory(**flags):
    """Four steps of DPO. Returns the run, and the types in which a layer gave its results."""
    torch.manual_seed(0)
    model = common.Transformer(common.ModelConfig(6, 16, 16, 1, 2))
    dtypes = set()
    model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, out: dtypes.add(out.dtype))
    pairs = [dpo.Pair([0], [1, 2], [3])]
    config = dpo.Config(max_steps=4, batch_size=1, sample_length=2, device="cpu")
    run = common.Run()
    dpo.dpo(model, dpo.LETTERS, pairs, pairs, replace(config, **flags), run)
    return run, dtypes


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_in_memory_honours_dtype(dtype):
    _, dtypes = in_memory(dtype=dtype)
    assert dtypes == {getattr(torch, dtype)}


def test_a_run_in_memory_honours_eval_steps():
    run, _ = in_memory(eval_steps=2)
    assert [record["step"] for record in run.history if "eval_loss" in record] == [2, 4]
    assert run.history[-1]["eval_loss"] == run.after["loss"] < run.before["loss"]


FOR_FILES = dict(output_dir="out", resume=True, save_steps=7, report_to="wandb", compile=True)
FOR_FILES |= dict(fsdp=True, eval_data="a.csv", prompt_column="q", adapter="a", reward=("a.py:f",))


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_run_in_memory_refuses_by_name_what_needs_files(name):
    config = importlib.import_module(name).Config()
    model = torch.nn.Linear(1, 1)
    for key in FOR_FILES.keys() & vars(config).keys():
        with pytest.raises(common.UserError, match=f"cannot honour {key}"):
            common.Run().configure(replace(config, **{key: FOR_FILES[key]}), {}, model)


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_mistake_is_one_line_and_a_failing_exit_with_no_other_script(name, tiny, tmp_path):
    for file in f"{name}.py", "common.py":
        shutil.copy(ROOT / file, tmp_path)
    shutil.copytree(ROOT / "plumbing", tmp_path / "plumbing")
    settings = {"model": tiny} if name != "scaling" else {}
    settings |= {"instructgpt": {"stage": "sft"}, "r1": {"stage": "zero"}}.get(name, {})
    done = run_script(f"{name}.py", settings | {"data": "absent.csv"}, cwd=tmp_path)
    assert done.returncode == 1
    assert re.fullmatch(r"error: absent.csv: .*No such file.*\n", done.stderr)
