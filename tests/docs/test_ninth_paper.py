"""rloo.py follows docs/contributing.md, and gets all that the eight scripts get from plumbing/."""

import re

import pytest
import rloo
import torch
from helpers import ROOT, assert_same_run, metrics, summary
from launching import launch_here, launch_words, linux_only, resuming, run_on_ranks

FLAGS = dict(beta=0.1, stop_reward=0.25, batch_size=5, max_steps=6)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rloo")
    launch_here("rloo", FLAGS | {"output_dir": folder})
    return folder


def test_it_calls_only_what_the_page_names_and_plumbing_does_not_know_it():
    page = (ROOT / "docs/contributing.md").read_text("utf-8")
    source = (ROOT / "tests/docs/rloo.py").read_text("utf-8")
    called = set(re.findall(r"\b(?:common|run|job)\.(\w+)\(", source))
    assert len(called) > 15 and called <= set(re.findall(r"\w+", page))
    for path in ROOT.glob("plumbing/**/*.py"):
        assert not re.search("rloo|stop_reward", path.read_text("utf-8"))


def test_each_samples_baseline_is_the_mean_of_the_others():
    logps = torch.zeros(1, 3, requires_grad=True)
    loss, _ = rloo.rloo_loss(logps, torch.tensor([[6.0, 0, 0]]))
    loss.backward()
    assert logps.grad.tolist() == [pytest.approx([-2, 1, 1])]


def test_its_demo_learns_in_memory():
    run = rloo.demo(rloo.Config())
    assert run.after["reward"] > run.before["reward"] + 2


def test_it_gets_flags_with_help_and_checks(tmp_path, capsys):
    with pytest.raises(SystemExit):
        launch_words("rloo", ["--help"])
    assert "--stop-reward" in capsys.readouterr().out
    mistakes = {"--beta cannot be -1": {"beta": -1}, "--batch-size cannot be 0": {"batch_size": 0}}
    for message, flags in (mistakes | {"--k must be 2": {"k": 1}}).items():
        with pytest.raises(SystemExit, match=message):
            launch_here("rloo", flags | {"output_dir": tmp_path})

    launch_here("rloo", dict(beta=0, stop_reward=0, max_steps=1, output_dir=tmp_path))
    assert summary(tmp_path)["config"]["stop_reward"] == 0


def test_it_gets_a_log_a_summary_and_a_model(unbroken):
    assert [record["step"] for record in metrics(unbroken)] == [1, 2, 3, 4, 5, 6]
    assert {"loss", "reward", "grad_norm"} <= metrics(unbroken)[0].keys()
    assert summary(unbroken)["after"]["reward"] > summary(unbroken)["before"]["reward"]
    assert (unbroken / "model" / "model.safetensors").exists()


def test_it_resumes_and_its_new_flags_may_not_change(unbroken, tmp_path):
    launch_here("rloo", FLAGS | dict(max_steps=3, output_dir=tmp_path))
    for key in "stop_reward", "beta":
        with pytest.raises(SystemExit, match=key.replace("_", ".")):
            launch_here("rloo", resuming(tmp_path, max_steps=6, **{key: 1}))
    launch_here("rloo", resuming(tmp_path, max_steps=6))
    assert_same_run(unbroken, tmp_path)


@linux_only
def test_fsdp_on_two_ranks_gives_the_same_run(unbroken, tmp_path):
    run_on_ranks("rloo", FLAGS | dict(fsdp=True, output_dir=tmp_path), ranks=2)
    assert_same_run(unbroken, tmp_path, tolerance=1e-4)


def test_its_demo_does_not_overwrite_a_users_file(tmp_path):
    (tmp_path / "toy.jsonl").write_text("mine")
    with pytest.raises(SystemExit, match="toy.jsonl"):
        launch_here("rloo", {"output_dir": tmp_path})
    assert (tmp_path / "toy.jsonl").read_text() == "mine"
