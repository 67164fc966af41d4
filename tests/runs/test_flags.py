"""Flags: their help, their ranges, their defaults, and a Config that is built in Python."""

import ast
import importlib
import json
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, metrics, summary
from launching import SCRIPTS, launch_here, launch_words, resuming, short_run

import common
import grpo
import lora
from common import UserError
from plumbing.command_line import launch
from plumbing.models import devices


def squeezed(text):
    """Letters and digits alone, since --help wraps its lines and draws boxes around them."""
    return re.sub(r"[\W_]", "", text)


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_shows_the_comment_that_stands_beside_each_flag(script, capsys):
    with pytest.raises(SystemExit) as ended:
        launch_words(script, ["--help"])
    assert ended.value.code == 0
    entries = re.split(r"\n\W{0,2}(?=--)", re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out))

    source = (ROOT / f"{script}.py").read_text("utf-8")
    [config] = [node for node in ast.parse(source).body if getattr(node, "name", "") == "Config"]
    fields = [node for node in config.body if isinstance(node, ast.AnnAssign)]
    fields = [node for node in fields if node.target.id != "_"]  # which is `_: KW_ONLY`
    comments = {
        f.target.id: source.split("\n")[f.end_lineno - 1].partition("  # ")[2] for f in fields
    }
    assert sum(map(bool, comments.values())) > len(fields) / 2
    for key, comment in comments.items():
        [entry] = [e for e in entries if re.match(rf"--{key.replace('_', '-')}[ ,\n]", e)]
        assert squeezed(comment) in squeezed(entry)


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("dtype", "bf16"),
        ("device", "gpu"),
        ("batch_size", 0),
        ("batch_size", 2.5),
        ("batch_size", "8"),
        ("learning_rate", math.nan),
        ("learning_rate", math.inf),
        ("learning_rate", -1e-3),
        ("seed", -1),
        ("seed", 10**22),
        ("seed", None),
        ("compile", "no"),
        ("output_dir", ["a"]),
    ],
)
def test_python_refuses_what_the_command_line_would(script, key, value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(script)
    with pytest.raises(UserError, match=f"--{key.replace('_', '-')} cannot be"):
        module.train(module.Config(**{key: value}))
    assert not list(tmp_path.iterdir())


def test_a_config_takes_paths_and_numpys_numbers(request):
    settings = short_run("lora", request)
    settings |= {"model": Path(settings["model"]), "data": Path(settings["data"])}
    settings |= {"max_steps": np.int64(1), "learning_rate": np.float32(0.5)}
    recorded = lora.train(lora.Config(**settings, target_modules=["q_proj"]))["config"]
    assert recorded["data"] == str(settings["data"])
    assert (recorded["max_steps"], recorded["learning_rate"]) == (1, 0.5)
    assert recorded["target_modules"] == ["q_proj"]


def test_the_largest_seed_works(request):
    settings = short_run("lora", request) | {"seed": 2**64 - 1, "max_steps": 1}
    launch_here("lora", settings)
    assert len(metrics(settings["output_dir"])) == 1


def test_files_named_like_a_flags_value_are_not_taken_for_inputs(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["1", "cpu", "None", "float32"]
    for name in names:
        Path(name).write_text("before")
    launch_here("lora", short_run("lora", request) | {"max_steps": 1})
    for name in names:
        Path(name).write_text("after")
    launch_here("lora", resuming("run", max_steps=2))
    assert len(metrics("run")) == 2


@pytest.mark.parametrize(
    ("width", "device", "expected"), [(16, "cuda", 1), (1024, "cpu", 2), (1024, "cuda", 3)]
)
def test_defaults_go_by_the_models_size_and_the_device(width, device, expected):
    with torch.device("meta"):
        model = common.Transformer(common.ModelConfig(9, width, width, 1, 2, 0, 0, 100))
    table = {"max_steps": (1, 2, 3), "batch_size": (1, 2, 3)}
    config = grpo.Config(batch_size=7, dtype="float32")
    config = devices.fill_defaults(config, table, model, torch.device(device))
    assert (config.max_steps, config.batch_size, config.max_length) == (expected, 7, 100)


@pytest.mark.parametrize(
    ("max_steps", "epochs", "steps"), [(None, 1, 4), (None, 2.6, 9), (3, 2.6, 3), (0, None, 0)]
)
@pytest.mark.parametrize("script", ["lora", "dpo"])
def test_epochs_are_rounded_up_to_whole_steps(script, max_steps, epochs, steps, request):
    settings = short_run(script, request)  # 16 rows, 5 per step
    first = Path(settings["data"]).read_text().splitlines()[0]
    settings["eval_data"] = Path(settings["data"]).with_stem("held-out")  # so that all 16 train
    settings["eval_data"].write_text(first.replace("0000?", "33?"))
    launch_here(script, settings | {"max_steps": max_steps, "num_train_epochs": epochs})
    assert len(metrics(settings["output_dir"])) == steps


def test_a_resume_can_ask_for_more_epochs(request):
    settings = short_run("lora", request) | {"num_train_epochs": 1}
    del settings["max_steps"]
    folder = settings["output_dir"]
    launch_here("lora", settings)
    assert len(metrics(folder)) == 3  # 15 rows, 5 per step
    launch_here("lora", resuming(folder, num_train_epochs=2))
    assert len(metrics(folder)) == 6
    launch_here("lora", resuming(folder, max_steps=7))
    launch_here("lora", resuming(folder))
    assert summary(folder)["config"]["max_steps"] == len(metrics(folder)) == 7


@pytest.mark.parametrize(
    "words",
    [
        "--reward a:f b:g --reward-weights 1 -2 --seed 3",
        "--reward a:f --reward-weights 1 --seed 3 --reward b:g --reward-weights -2",
        "--reward=a:f --reward_weights=1 --reward=b:g --reward_weights=-2 --seed=3",
    ],
)
def test_repeated_rewards_add_up(words, monkeypatch):
    parsed = []
    monkeypatch.setattr("sys.argv", ["grpo.py", *words.split()])
    launch(parsed.append, grpo.Config)
    assert parsed == [replace(grpo.Config(seed=3), reward=("a:f", "b:g"), reward_weights=(1, -2))]


def parsed(config_type, words, monkeypatch):
    configs = []
    monkeypatch.setattr("sys.argv", ["script.py", *words.split()])
    launch(configs.append, config_type)
    return configs[0]


@pytest.mark.parametrize("config_type", [lora.Config, grpo.Config])
def test_any_repeated_list_adds_up(config_type, monkeypatch):
    words = "--target-modules q_proj --seed 1 --target-modules v_proj o_proj"
    config = parsed(config_type, words, monkeypatch)
    assert config.target_modules == ("q_proj", "v_proj", "o_proj")


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("--data a --data b", "--data"),
        ("--max-steps=1 --max_steps 2", "--max-steps"),
        ("--fsdp --no-fsdp", "--fsdp"),
    ],
)
def test_any_other_repeated_flag_is_refused(words, name, monkeypatch):
    with pytest.raises(SystemExit, match=f"{name} is given twice"):
        parsed(grpo.Config, words, monkeypatch)


@dataclass(kw_only=True)
class Extended(grpo.Config):
    """A reader's own flags, whose names look like some of ours."""

    bonus_steps: int = 0
    bonus_batch_size: int = 0
    bonus_reward: str = "a"
    bonus_learning_rate: float = 0.0


def test_a_readers_new_flags_may_be_0_and_may_not_change_on_resume(request):
    config = Extended(**short_run("grpo", request) | {"max_steps": 1})
    grpo.train(config)
    for key, value in ("bonus_reward", "b"), ("bonus_learning_rate", 0.1), ("bonus_steps", 1):
        with pytest.raises(UserError, match=f"began with --{key.replace('_', '-')} "):
            grpo.train(replace(config, resume=True, **{key: value}))


def test_a_copied_scripts_demo_spares_the_users_file(tmp_path, monkeypatch):
    source = (ROOT / "grpo.py").read_text("utf-8")
    assert 'Job("grpo"' in source
    (tmp_path / "rloo.py").write_text(source.replace('Job("grpo"', 'Job("rloo"'), "utf-8")
    (tmp_path / "toy.jsonl").write_text("mine")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SystemExit, match="would overwrite .*toy.jsonl"):
        launch_here("rloo", {"output_dir": tmp_path})
    assert (tmp_path / "toy.jsonl").read_text() == "mine"


def length(completions, **_):
    return [len(text) for text in completions]


def test_a_function_is_recorded_by_name_and_its_run_resumes(request):
    settings = short_run("grpo", request) | {"reward": length, "max_steps": 1}
    grpo.train(grpo.Config(**settings))
    recorded = json.loads((settings["output_dir"] / "settings.json").read_text())
    assert recorded["reward"] in ("test_flags:length", ["test_flags:length"])
    grpo.train(grpo.Config(**settings | {"resume": True, "max_steps": 2}))
    launch_here("grpo", resuming(settings["output_dir"], max_steps=3))
    assert len(metrics(settings["output_dir"])) == 3
