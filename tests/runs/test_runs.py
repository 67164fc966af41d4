"""The output folder: what a run refuses, what a resume accepts, and what is kept on disk."""

import errno
import importlib
import json
import os
import re
import shutil
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import assert_same_run, interrupt, metrics, summary, weights
from launching import (
    SCRIPTS,
    contents,
    exit_codes,
    forked,
    launch_here,
    linux_only,
    resuming,
    scripts,
    short_run,
    wait_until,
)
from safetensors.torch import save_file

import common
import dpo
import grpo
import lora
from common import UserError
from plumbing import pretrained
from plumbing.models import devices


@pytest.fixture
def settings(script, request):
    return short_run(script, request)


@pytest.fixture
def folder(settings):
    return settings["output_dir"]


def only(*names):
    return pytest.mark.parametrize("script", names)


def shorten_pretraining(script, monkeypatch):
    module = importlib.import_module(script)
    if script == "r1":
        monkeypatch.setitem(module.TOY_PRETRAINING, "max_steps", 2)
    elif hasattr(module, "TOY_STEPS"):
        monkeypatch.setattr(module, "TOY_STEPS", 2)


def assert_refused(script, settings, match):
    folder = Path(settings["output_dir"])
    before = contents(folder)
    with pytest.raises(SystemExit, match=match):
        launch_here(script, settings)
    assert contents(folder) == before


# ---- Nothing is damaged ------------------------------------------------------------------------


@scripts("lora", "instructgpt")
def test_a_finished_run_without_its_checkpoint_is_left_alone(script, settings, folder):
    launch_here(script, settings)
    nothing = {} if script == "scaling" else {"max_steps": 0}
    for checkpoint in list(folder.rglob("checkpoint")):  # the run's own, and each stage's
        aside = checkpoint.rename(folder.parent / "aside")
        assert_refused(script, resuming(folder, **nothing), "its checkpoint is gone")
        aside.rename(checkpoint)


@only("lora")
def test_an_older_checkpoint_does_not_replace_a_later_model(script, settings, folder):
    launch_here(script, settings | {"max_steps": 2})
    older = (folder / "checkpoint/state.pt").read_bytes()
    launch_here(script, resuming(folder, max_steps=4))
    (folder / "checkpoint/state.pt").write_bytes(older)
    assert_refused(script, resuming(folder, max_steps=3), "is from step 4")


@only("lora")
def test_a_run_that_only_evaluated_can_go_on_to_train(script, settings, folder, tmp_path):
    launch_here(script, settings | {"output_dir": tmp_path / "whole"})
    launch_here(script, settings | {"max_steps": 0})
    launch_here(script, resuming(folder, max_steps=6))
    assert_same_run(tmp_path / "whole", folder)


@pytest.mark.parametrize(
    ("script", "file"),
    [
        ("dpo", "checkpoint/state.pt"),
        ("zero", "checkpoint/step-6/rank-0.pt"),
        ("zero", "checkpoint/state.pt"),
        ("instructgpt", "ppo/checkpoint/state.pt"),
    ],
)
def test_a_damaged_checkpoint_is_refused(script, file, settings, folder):
    launch_here(script, settings)
    file = folder / file
    whole = file.read_bytes()
    start = len(whole) // 3
    holed = whole[:start] + bytes(start // 4) + whole[start + start // 4 :]
    for damaged in holed, whole[:start], b"":
        file.write_bytes(damaged)
        assert_refused(script, resuming(folder, max_steps=8), f"{file.name} is damaged")


@pytest.mark.parametrize(
    ("script", "name", "is_demo"),
    [
        ("scaling", "runs.csv", False),
        ("lora", "adapter/adapter_config.json", False),
        ("lora", "settings.json", False),
        ("lora", "run.json", False),
        ("dpo", "model/notes.txt", False),
        ("dpo", "summary.json", False),
        ("grpo", "completions/1.jsonl", False),
        ("instructgpt", "sft/rows.jsonl", False),
        ("grpo", "base/config.json", True),
        ("dpo", "toy.jsonl", True),
        ("r1", "sums.jsonl", True),
    ],
)
def test_a_users_file_is_never_overwritten(script, name, is_demo, settings, folder):
    (folder / name).parent.mkdir(parents=True)
    (folder / name).write_text('{"mine": 1}')
    settings = {"output_dir": folder} if is_demo else settings
    assert_refused(script, settings, f"would overwrite {folder / name.split('/')[0]}")


@scripts("lora", "scaling", "grpo")
def test_a_run_claims_every_name_that_it_writes(script, settings, folder):
    launch_here(script, settings | ({"sft_steps": 1} if "dpo" in script else {}))
    claimed = json.loads((folder / "run.json").read_text())["files"]
    assert set(os.listdir(folder)) - {".lock"} <= set(claimed)


@scripts(among=[name for name in SCRIPTS if name not in ("scaling", "zero")])
def test_a_demo_claims_every_name_that_it_writes(script, tmp_path, monkeypatch):
    shorten_pretraining(script, monkeypatch)
    short = {"stage": "zero"} if script == "r1" else {}
    launch_here(script, short | {"output_dir": tmp_path, "max_steps": 1, "eval_size": 2})
    claimed = json.loads((tmp_path / "run.json").read_text())["files"]
    assert set(os.listdir(tmp_path)) - {".lock"} <= set(claimed)


@only("lora")
def test_a_users_other_files_stay_beside_the_run_and_inside_its_model(script, settings, folder):
    shutil.copytree(settings["model"], folder / "base")
    launch_here(script, settings | {"model": folder / "base", "max_steps": 1})
    (folder / "model/README.md").write_text("my model card")
    first = weights(folder)
    launch_here(script, resuming(folder, max_steps=2))
    assert (folder / "model/README.md").read_text() == "my model card"
    assert any(not torch.equal(first[name], weight) for name, weight in weights(folder).items())


@only("lora")
def test_a_failure_while_saving_the_model_leaves_the_last_one(
    script, settings, folder, monkeypatch
):
    launch_here(script, settings | {"max_steps": 1})
    before = contents(folder / "model")

    def half_saved(model, tokenizer, place):
        place.mkdir(exist_ok=True)
        (place / "model.safetensors").write_bytes(b"half")
        raise OSError("the disk went away")

    monkeypatch.setattr(pretrained, "save", half_saved)
    with pytest.raises(SystemExit, match="the disk went away"):
        launch_here(script, resuming(folder, max_steps=2))
    assert contents(folder / "model") == before


@linux_only
@only("lora")
def test_a_checkpoint_reaches_the_disk_before_it_is_renamed(script, settings, folder, monkeypatch):
    flushed = []
    monkeypatch.setattr(
        os, "fsync", lambda file: flushed.append(os.readlink(f"/proc/self/fd/{file}"))
    )
    launch_here(script, settings)
    draft = flushed.index(f"{folder}/checkpoint/.state.pt.tmp")
    assert flushed[draft + 1] == f"{folder}/checkpoint"
    assert f"{folder}/.model.tmp/model.safetensors" in flushed


@only("lora")
def test_a_file_system_that_cannot_sync_a_folder_still_saves(script, settings, folder, monkeypatch):
    def fsync(file):
        if stat.S_ISDIR(os.fstat(file).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    launch_here(script, settings | {"max_steps": 2})
    launch_here(script, resuming(folder, max_steps=3))
    assert len(metrics(folder)) == 3


@linux_only
@only("lora")
def test_a_live_run_locks_its_folder_until_it_dies(script, settings, folder):
    with forked(script, settings | {"max_steps": 10**6, "save_steps": 1}, 1):
        wait_until((folder / "checkpoint/state.pt").exists)
        for second in settings, resuming(folder):
            with pytest.raises(SystemExit, match="is in use by a run that is still going"):
                launch_here(script, second)
    launch_here(script, resuming(folder, max_steps=1))  # after kill -9
    steps = [record["step"] for record in metrics(folder)]
    assert steps == list(range(1, len(steps) + 1))


@only("lora")
def test_an_unwritable_folder_is_named_before_anything_loads(script, settings, tmp_path):
    (tmp_path / "file").touch()
    places = [tmp_path / "file" / "run"]
    (tmp_path / "closed").mkdir(mode=0o555)
    if not os.access(tmp_path / "closed", os.W_OK):  # root may write anywhere
        places.append(tmp_path / "closed")
    for place in places:
        with pytest.raises(SystemExit, match=f"cannot write to --output-dir {place}"):
            launch_here(script, settings | {"output_dir": place, "model": tmp_path})


@only("lora")
def test_a_run_that_was_killed_during_its_first_write_can_start_again(script, settings, folder):
    folder.mkdir()
    (folder / ".run.json.tmp").write_text('{"scr')
    launch_here(script, settings)
    assert len(metrics(folder)) == 6


@only("lora")
def test_a_mistake_leaves_no_run_behind(script, settings, folder):
    with pytest.raises(SystemExit, match="absent.csv"):
        launch_here(script, settings | {"data": "absent.csv"})
    assert not folder.exists()


# ---- Resume means what it says -----------------------------------------------------------------


@only("grpo")
def test_a_run_resumes_from_another_directory_and_after_a_move(
    script, settings, tmp_path, monkeypatch, capsys
):
    project = tmp_path / "project"
    shutil.copytree(settings["model"], project / "tiny")
    shutil.copy(settings["data"], project / "sums.jsonl")
    (project / "mine.py").write_text("def f(completions, **_): return [*map(len, completions)]")
    monkeypatch.chdir(project)
    settings |= {"model": "tiny", "data": "sums.jsonl", "reward": "mine.py:f"}
    launch_here(script, settings | {"output_dir": tmp_path / "whole"})
    launch_here(script, settings | {"output_dir": "runs/a", "max_steps": 1})

    monkeypatch.chdir(tmp_path)
    Path("sums.jsonl").write_text("another file of the same name")
    launch_here(script, resuming("project/runs/a", max_steps=2))
    assert "Resuming project/runs/a after step 1\n" in capsys.readouterr().out
    project.rename("moved")  # the run together with its inputs
    launch_here(script, resuming("moved/runs/a", max_steps=4))
    Path("moved/runs/a").rename("alone")  # the run without them
    launch_here(script, resuming("alone", max_steps=6))
    assert_same_run(tmp_path / "whole", "alone")


@scripts("grpo", among=["grpo", "dpo", "lora", "instructgpt", "r1", "zero"])
def test_a_demo_resumes_after_its_folder_is_renamed(script, tmp_path, monkeypatch):
    shorten_pretraining(script, monkeypatch)
    small = {"eval_size": 2, "batch_size": 2} | ({"stage": "zero"} if script == "r1" else {})
    launch_here(script, small | {"output_dir": tmp_path / "a", "max_steps": 1})
    (tmp_path / "a").rename(tmp_path / "b")
    launch_here(script, resuming(tmp_path / "b", max_steps=2))
    assert metrics(tmp_path / "b")[-1]["step"] == 2
    assert summary(tmp_path / "b")["config"]["model"] is None


@scripts("lora", "grpo")
def test_another_objective_file_or_model_is_refused(script, settings, folder, tmp_path):
    key = "sft_data" if script == "instructgpt" else "data"
    data = Path(shutil.copy(settings[key], tmp_path))
    settings[key] = data
    if script != "scaling":
        settings["model"] = shutil.copytree(settings["model"], tmp_path / "model")
    launch_here(script, settings)

    others = dict(zero={"max_length": 7}, lora={"lora_r": 2})
    others |= dict(scaling={"layers": 1, "learning_rate": 0.1})
    others |= dict(instructgpt={"beta": 0.25, "num_mini_batches": 3})
    for name, value in others.get(script, {"beta": 0.25}).items():
        began = f"began with --{name.replace('_', '-')} "
        assert_refused(script, resuming(folder, **{name: value}), began)

    text = data.read_text()
    data.write_text(text.replace("0", "1", 1))
    assert_refused(script, resuming(folder), f"began with .*{re.escape(data.name)} unedited")
    data.write_text(text)

    if script != "scaling":
        other = {name: weight + 1e-3 for name, weight in weights(tmp_path).items()}
        save_file(other, tmp_path / "model/model.safetensors")
        assert_refused(script, resuming(folder), "began with --model")


@only("instructgpt")
def test_a_refused_pipeline_claims_no_new_names(script, settings, folder):
    launch_here(script, settings | {"stage": "sft"})
    assert_refused(script, resuming(folder, stage="all"), "began with --stage sft")


@only("lora")
@pytest.mark.parametrize("file", ["train.jsonl", "train-more.jsonl"])
def test_a_folder_of_data_may_not_change(script, file, settings, folder, tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    shutil.copy(settings["data"], data / "train.jsonl")
    launch_here(script, settings | {"data": data, "max_steps": 1})
    (data / ".DS_Store").write_text("a hidden file is no change")
    launch_here(script, resuming(folder, max_steps=2))

    with open(data / file, "a") as rows:
        rows.write('{"prompt": "33?", "completion": "3"}\n')
    assert_refused(script, resuming(folder, max_steps=3), "began with --data .* unedited")


@scripts("lora", "instructgpt", among=["lora", "instructgpt", "grpo"])
@pytest.mark.parametrize("from_python", [False, True])
def test_a_resume_keeps_its_dtype_where_another_is_the_default(
    script, from_python, settings, folder, tmp_path, monkeypatch
):
    module = importlib.import_module(script)
    same_column = {key: [row[0]] * 3 for key, row in module.DEFAULTS.items()}
    monkeypatch.setattr(module, "DEFAULTS", same_column)
    monkeypatch.setattr(common, "is_tiny", lambda _: False)  # a tiny model is always in fp32
    monkeypatch.setattr(devices, "has_fast_bf16", lambda _: False)
    launch_here(script, settings | {"output_dir": tmp_path / "whole"})
    with monkeypatch.context() as patched, pytest.raises(SystemExit, match="Stopped"):
        interrupt(patched, "ppo" if script == "instructgpt" else None, 4)
        launch_here(script, settings | {"save_steps": 2})

    monkeypatch.setattr(devices, "has_fast_bf16", lambda _: True)
    if from_python:
        module.train(module.Config(**settings, resume=True))
    else:
        launch_here(script, resuming(folder))
    assert summary(folder)["config"]["dtype"] == "float32"
    assert_same_run(tmp_path / "whole", folder)

    launch_here(script, settings | {"output_dir": tmp_path / "new", "max_steps": 0})
    assert summary(tmp_path / "new")["config"]["dtype"] == "bfloat16"


@only("dpo")
def test_another_scripts_run_is_refused(script, settings, folder):
    launch_here("dpo", settings)
    assert_refused("tdpo", resuming(folder, max_steps=8), "holds a run of dpo")
    assert_refused("grpo", resuming(folder, max_steps=8), "of dpo")


@only("lora")
def test_a_lower_learning_rate_goes_on_from_before_the_loss_blew_up(
    script, settings, folder, capsys
):
    launch_here(script, settings | {"max_steps": 2, "learning_rate": 0.01})
    with pytest.raises(SystemExit, match="not finite"):
        launch_here(script, resuming(folder, max_steps=6, learning_rate=1e30))
    lost = metrics(folder)[2:]
    launch_here(script, resuming(folder, learning_rate=0.001))

    assert [record["learning_rate"] for record in metrics(folder)] == [0.01] * 2 + [0.001] * 4
    change = "--learning-rate has changed from 0.01 to 0.001"
    assert change in capsys.readouterr().out
    assert summary(folder)["changes"] == [{"after_step": 2, "change": change}]
    assert len((folder / "unsaved.jsonl").read_text().splitlines()) == len(lost) > 0


@only("lora")
def test_fewer_steps_than_have_run_change_neither_log_nor_model(script, settings, folder, capsys):
    launch_here(script, settings)
    before = contents(folder / "model"), metrics(folder)
    launch_here(script, resuming(folder, max_steps=2))
    assert "Nothing is left to do: 6 steps have run" in capsys.readouterr().out
    assert (contents(folder / "model"), metrics(folder)) == before


# ---- Errors ------------------------------------------------------------------------------------

REWARD = """import sys
def reward(completions, trainer_state, **_):
    if trainer_state.global_step == 3:
        {}
    return [len(text) for text in completions]
"""


@only("grpo")
@pytest.mark.parametrize(
    ("ranks", "mistake"), [(1, "1 / 0"), pytest.param(2, "sys.exit(0)", marks=linux_only)]
)
def test_a_failing_reward_keeps_the_finished_steps_and_can_be_mended(
    script, ranks, mistake, settings, folder, tmp_path, capfd
):
    file = tmp_path / "mine.py"
    file.write_text(REWARD.format(mistake))
    settings |= {"reward": f"{file}:reward"}
    if ranks == 1:
        with pytest.raises(SystemExit, match=r'mine\.py", line 4'):
            launch_here(script, settings)
    else:
        with forked(script, settings, ranks) as workers:
            assert exit_codes(workers) == [1, 1]

    done = len(metrics(folder))
    assert done == 3  # TRL counts the steps that are done
    file.write_text(REWARD.format("pass"))
    launch_here(script, resuming(folder))
    output = capfd.readouterr().out
    assert f"Resuming {folder} after step {done}\n" in output
    assert "mine.py:reward has changed" in output
    assert summary(folder)["changes"][0]["after_step"] == done
    launch_here(script, settings | {"output_dir": tmp_path / "whole"})
    assert_same_run(tmp_path / "whole", folder, 1e-5)


@only("lora")
@pytest.mark.parametrize(
    ("owner", "name", "call", "saved"), [(common, "take_step", 4, 2), (lora, "evaluate", 2, 4)]
)
def test_an_error_after_the_update_saves_only_a_step_that_is_complete(
    script, owner, name, call, saved, settings, folder, tmp_path, monkeypatch
):
    settings |= {"save_steps": 2 if name == "take_step" else 0, "eval_steps": 4}
    launch_here(script, settings | {"output_dir": tmp_path / "whole"})
    original = getattr(owner, name)
    results = []

    def failing(*args):
        results.append(original(*args))
        assert len(results) != call, "a bug"
        return results[-1]

    with monkeypatch.context() as patched, pytest.raises(AssertionError, match="a bug"):
        patched.setattr(owner, name, failing)
        launch_here(script, settings)
    assert len(torch.load(folder / "checkpoint/state.pt")["history"]) == saved
    launch_here(script, resuming(folder))
    torch.testing.assert_close(weights(folder), weights(tmp_path / "whole"), atol=0, rtol=0)


@only("lora")
@pytest.mark.parametrize("cause", ["the judge's server is out of memory", "No space after a comma"])
def test_advice_never_hides_the_cause(script, cause, settings, monkeypatch):
    def failing(*_):
        raise ValueError(cause)

    monkeypatch.setattr(common, "take_step", failing)
    with pytest.raises(SystemExit, match=f"ValueError: {cause}\nIf the"):
        launch_here(script, settings)


# ---- Disk --------------------------------------------------------------------------------------


def numbers_in(value):
    if isinstance(value, dict):
        return sum(map(numbers_in, value.values()))
    return value.numel() if isinstance(value, torch.Tensor) and value.ndim else 0


def adapted(name, rank=2):
    model, _ = pretrained.load(name)
    torch.manual_seed(0)
    lora.add_lora(model, rank, target_modules=["q_proj"])
    return model


@only("grpo", "dpo")
def test_frozen_weights_are_not_saved_and_the_run_resumes(script, settings, folder, tmp_path):
    module = {"grpo": grpo, "dpo": dpo}[script]

    def train(model, **changes):
        module.train(module.Config(**settings | changes), model)

    train(adapted(settings["model"]), output_dir=tmp_path / "whole")
    train(adapted(settings["model"]), max_steps=3)
    # Two layers, each with A and B of 2 x 16: in the policy, the reference and AdamW's moments.
    assert numbers_in(torch.load(folder / "checkpoint/state.pt")["parts"]) == 4 * (2 * 2 * 2 * 16)

    assert_refused(script, resuming(folder), r"began with train\(config, model\)")
    before = contents(folder)
    with pytest.raises(UserError, match="not the one that this run began with"):
        train(adapted(settings["model"], rank=3), resume=True)
    other = adapted(settings["model"])
    other.embed_tokens.weight += 1
    with pytest.raises(UserError, match="its frozen weights differ"):
        train(other, resume=True)
    assert contents(folder) == before

    train(adapted(settings["model"]), resume=True)
    assert_same_run(tmp_path / "whole", folder)


@only("instructgpt")
def test_a_finished_stage_keeps_its_optimizer_only_if_it_can_go_on(script, settings, folder):
    launch_here(script, settings)
    size = numbers_in(weights(folder))
    saved = {}
    for stage in "sft", "rm", "ppo":
        saved[stage] = round(numbers_in(torch.load(folder / stage / "checkpoint/state.pt")) / size)
    assert saved == {"sft": 1, "rm": 1, "ppo": 6}


@only("instructgpt")
def test_finished_stages_come_back_exactly_as_they_ended(script, settings, folder, tmp_path):
    launch_here(script, settings)
    whole = shutil.copytree(folder, tmp_path / "whole")
    shutil.rmtree(folder / "ppo")  # as if it had been stopped just before that stage
    launch_here(script, resuming(folder))
    assert_same_run(whole, folder)


# ---- From Python -------------------------------------------------------------------------------


@only("dpo")
def test_train_runs_off_the_main_thread_and_again_with_the_same_model(
    script, settings, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    config = dpo.Config(**settings | {"output_dir": None, "max_steps": 1})
    model, _ = pretrained.load(config.model)
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    with ThreadPoolExecutor() as pool:
        pool.submit(dpo.train, config, model).result()
    dpo.train(config, model)

    first, second = sorted(Path("runs").iterdir())
    assert not torch.equal(weights(first)["lm_head.weight"], weights(second)["lm_head.weight"])
    assert torch.equal(weights(second)["lm_head.weight"], model.lm_head.weight)
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == handlers


@only("dpo")
def test_an_error_leaves_no_gradient_on_the_callers_model(script, settings, monkeypatch):
    model, _ = pretrained.load(settings["model"])
    monkeypatch.setattr(common, "take_step", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        dpo.train(dpo.Config(**settings), model)
    assert all(weight.grad is None for weight in model.parameters())
