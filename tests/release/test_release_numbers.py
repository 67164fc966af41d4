"""A few steps of each script and mode give the release's log and summary. Keys may be added."""

import importlib

import cases
import pytest
import torch


@pytest.mark.parametrize("case", cases.NUMBERS)
def test_a_few_steps_give_the_released_numbers(case, tmp_path):
    if case == "lora-dropout" and not torch.backends.mkl.is_available():
        pytest.skip("torch draws other dropout masks where it is built without MKL")
    name = cases.script_of(case)
    changes = cases.changed_numbers(importlib.import_module(name), case, tmp_path)
    assert not changes, "\n".join(changes)


def test_a_small_change_to_a_run_is_noticed(tmp_path, monkeypatch):
    nudged = cases.NUMBERS["dpo"] | {"beta": 0.501}  # from 0.5
    monkeypatch.setitem(cases.NUMBERS, "dpo", nudged)
    assert cases.changed_numbers(importlib.import_module("dpo"), "dpo", tmp_path)


def test_a_lost_key_or_step_is_noticed_and_a_new_key_is_allowed():
    recorded = [{"loss": 1.0, "step_time": cases.ANY}]
    assert not list(cases.differences([{"loss": 1.0, "step_time": 2.0, "new": 3}], recorded))
    assert list(cases.differences([{"loss": 1.0}], recorded))
    assert list(cases.differences([{"loss": float("nan"), "step_time": 2.0}], recorded))
    assert list(cases.differences([], recorded))
