"""What the release wrote still opens: stopped runs resume, and models and adapters load."""

import importlib
import shutil

import cases
import pytest
import torch
from safetensors.torch import load_file

import lora


@pytest.fixture(params=["format1", "format2", "format3"])
def stored(request):
    return cases.HERE / request.param


def assert_resumed_as_in_the_release(stored, case, folder):
    recorded = cases.read_json(stored / "resumed" / f"{case}.json")
    changes = list(cases.differences(cases.results(folder), recorded))
    assert not changes, "\n".join(changes)

    weights = load_file(folder / "model" / "model.safetensors")
    recorded_weights = load_file(stored / "resumed" / f"{case}.safetensors")
    torch.testing.assert_close(weights, recorded_weights, rtol=0, atol=3e-4)  # a tenth of a step

    # Starting afresh would give those numbers too, but not the saved steps' timings.
    stage = cases.STOPPED_IN_STAGE.get(case, "")
    saved = cases.read_log(stored / "stopped" / case / stage)[:3]
    kept = cases.read_log(folder / stage)[: len(saved)]
    assert [record["step_time"] for record in kept] == [record["step_time"] for record in saved]


@pytest.mark.parametrize("case", cases.STOPPED)
def test_a_stopped_run_resumes_from_the_command_line(stored, case, tmp_path):
    shutil.copytree(stored / "stopped" / case, tmp_path / case)
    with cases.workspace(tmp_path):
        cases.run_command(cases.script_of(case), "--resume", "--output-dir", case)
    assert_resumed_as_in_the_release(stored, case, tmp_path / case)


@pytest.mark.parametrize("case", cases.STOPPED)
def test_a_stopped_run_resumes_from_python(stored, case, tmp_path):
    script = importlib.import_module(cases.script_of(case))
    shutil.copytree(stored / "stopped" / case, tmp_path / case)
    with cases.workspace(tmp_path):
        cases.train(script, cases.STOPPED[case], case, resume=True)
    assert_resumed_as_in_the_release(stored, case, tmp_path / case)


@pytest.mark.parametrize("case", ["grpo-iterative", "dpo-sft", "lora", "zero"])
def test_a_second_resume_keeps_the_released_split_and_state(stored, case, tmp_path):
    script = importlib.import_module(cases.script_of(case))
    shutil.copytree(stored / "stopped" / case, tmp_path / case)
    with cases.workspace(tmp_path):
        cases.train(script, cases.STOPPED[case], case, resume=True, max_steps=4)
        cases.train(script, cases.STOPPED[case], case, resume=True)
    assert_resumed_as_in_the_release(stored, case, tmp_path / case)


@pytest.mark.parametrize("base", ["random", "gpt2"])
@pytest.mark.parametrize("part", ["model", "adapter"])
def test_a_released_folder_opens_with_the_loss_that_its_run_ended_on(base, part, tmp_path):
    flags = {"model": f"inputs/{base}", "max_steps": 0}
    flags[part] = f"inputs/{base}_lora/{part}"
    with cases.workspace(tmp_path):
        summary = cases.train(lora, cases.LORA | flags, "out")
    recorded = cases.read_json(cases.HERE / f"inputs/{base}_lora/held_out.json")
    assert summary["before"]["loss"] == pytest.approx(recorded["loss"], rel=cases.RELATIVE)
