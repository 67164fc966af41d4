"""--report-to: a board gets each step of the log once, in a pipeline and after a resume too."""

import sys
from contextlib import nullcontext
from importlib import metadata
from types import SimpleNamespace

import pytest
from helpers import interrupt, metrics
from launching import launch_here, resuming, run_on_ranks, scripts, short_run
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import lora


@pytest.fixture
def settings(script, request):
    return short_run(script, request) | {"report_to": "tensorboard"}


def assert_tensorboard_has_the_log(folder):
    board = EventAccumulator(str(folder / "tensorboard"), size_guidance={"tensors": 0}).Reload()
    log = metrics(folder)
    keys = {key for record in log for key in record} - {"step"}
    assert keys
    for key in keys:
        shown = [(event.step, event.tensor_proto.float_val[0]) for event in board.Tensors(key)]
        assert shown == [(r["step"], pytest.approx(r[key], rel=1e-6)) for r in log if key in r]


@scripts("grpo", "scaling", "instructgpt")
def test_tensorboard_has_the_log_of_every_run_and_stage(script, settings):
    launch_here(script, settings)
    folder = settings["output_dir"]
    stages = [log.parent for log in folder.glob("*/metrics.jsonl")]
    for run in stages or [folder]:
        assert_tensorboard_has_the_log(run)


def test_each_run_inside_a_demo_reports(tmp_path, monkeypatch):
    monkeypatch.setattr(lora, "TOY_STEPS", 2)
    short = {"max_steps": 2, "eval_size": 2, "batch_size": 2}
    launch_here("lora", short | {"output_dir": tmp_path, "report_to": "tensorboard"})
    logs = list(tmp_path.glob("*/metrics.jsonl"))
    assert len(logs) > 1
    for log in logs:
        assert_tensorboard_has_the_log(log.parent)


@pytest.mark.parametrize("script", ["lora"])
def test_only_the_first_rank_reports(script, settings):
    run_on_ranks(script, settings, 2)
    assert len(list(settings["output_dir"].glob("tensorboard/*"))) == 1
    assert_tensorboard_has_the_log(settings["output_dir"])


def lose_step_3_and_resume(script, settings, monkeypatch, **changes):
    with monkeypatch.context() as patched, pytest.raises(SystemExit, match="Stopped"):
        interrupt(patched, None, 4)
        launch_here(script, settings | {"save_steps": 2, "eval_steps": 2})
    launch_here(script, resuming(settings["output_dir"], **changes))


@pytest.mark.parametrize("script", ["lora"])
@pytest.mark.parametrize("at_first", ["tensorboard", None])
def test_tensorboard_has_each_step_once_after_a_resume(script, at_first, settings, monkeypatch):
    settings["report_to"] = at_first
    changes = {"report_to": "tensorboard", "learning_rate": 0.5}
    lose_step_3_and_resume(script, settings, monkeypatch, **changes)
    assert_tensorboard_has_the_log(settings["output_dir"])


@pytest.mark.parametrize("script", ["lora"])
def test_a_resume_continues_the_same_wandb_run(script, settings, monkeypatch):
    runs = {}  # a stand-in for the server: what it has been sent, by each run's id

    def init(id, config, **_):
        assert config["batch_size"] == 5
        sent = runs.setdefault(id, [])
        next_step = sent[-1][0] + 1 if sent else 0

        def log(figures, step, commit):
            sent.append((step, figures["loss"]))

        return nullcontext(SimpleNamespace(step=next_step, log=log))

    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=init))
    monkeypatch.setattr("plumbing.runs.boards.require_installed", lambda _: None)
    lose_step_3_and_resume(script, settings | {"report_to": "wandb"}, monkeypatch)
    [sent] = runs.values()
    assert sent == [(record["step"], record["loss"]) for record in metrics(settings["output_dir"])]


@pytest.mark.parametrize("script", ["lora"])
@pytest.mark.parametrize("kind", ["tensorboard", "wandb"])
def test_a_missing_package_is_named_before_anything_loads(script, kind, settings, monkeypatch):
    monkeypatch.setattr(metadata.Distribution, "discover", lambda **_: iter([]))
    with pytest.raises(SystemExit, match=f"pip install {kind}$"):
        launch_here(script, settings | {"report_to": kind, "model": "absent/"})
    assert not settings["output_dir"].exists()
