"""Rewards on two ranks, with files, with --fsdp, and with a Run in memory."""

import importlib
from collections import Counter
from pathlib import Path

import pytest
from launching import linux_only, run_on_ranks, short_run

import common
import grpo
import r1

pytestmark = linux_only
GROUP = 4


def in_memory(script, config, reward):
    tokenizer = r1.TOY_TOKENIZER
    model = common.Transformer(common.ModelConfig(tokenizer.vocab_size, 16, 32, 1, 2))
    rows = [{"prompt": f"{i}?", "prompt_ids": [i], "is_general": False} for i in range(9)]
    if script == "grpo":
        grpo.grpo(model, tokenizer, rows[1:], rows[:1], reward, config, common.Run())
    else:
        task = r1.Task(config, reward, None, rows[:1])
        r1.one_stage((model, tokenizer), None, {"data": rows[1:]}, task, common.Run())


def one_rank(script, job):
    """Train, and write down each prompt that this rank graded, and the error that it ended with."""
    settings, folder, fault = job
    graded = []

    def reward(prompts, completions, **_):
        graded.extend(prompts)
        if fault and common.rank() == 1:
            return [1 / 0 if fault == "raises" else float("nan") for _ in completions]
        return [len(text) for text in completions]

    module = importlib.import_module(script)
    try:
        if "model" in settings:
            module.train(module.Config(**settings, reward=reward))
        else:
            in_memory(script, module.Config(**settings), reward)
    except common.UserError as error:
        (folder / f"error-{common.rank()}").write_text(str(error))
    (folder / f"graded-{common.rank()}").write_text("\n".join(graded))


@pytest.fixture(params=["grpo", pytest.param("r1", marks=pytest.mark.slow)])
def script(request):
    return request.param


@pytest.fixture(params=["files", pytest.param("fsdp", marks=pytest.mark.slow), "memory"])
def settings(script, request):
    """Each rank samples one prompt at a time, and there is one to test on."""
    sizes = dict(max_steps=1, num_generations=GROUP, max_completion_length=4, device="cpu")
    own = {
        "grpo": dict(generation_batch_size=1),
        "r1": dict(stage="zero", micro_batch_size=1, num_generations=8, eval_samples=1),
    }
    if request.param == "memory":
        return sizes | own[script]
    files = {key: short_run(script, request)[key] for key in ("model", "data", "output_dir")}
    return files | sizes | own[script] | dict(eval_size=1, fsdp=request.param == "fsdp")


def written(folder, name):
    return [Path(folder, f"{name}-{rank}").read_text() for rank in range(2)]


@pytest.mark.parametrize("batch_size", [1, 3])
def test_each_completion_is_graded_once_and_no_filler_is(script, settings, batch_size, tmp_path):
    """The last rank has no row to test on, and one row fewer to train on, which may be none."""
    run_on_ranks(script, (settings | dict(batch_size=batch_size), tmp_path, None), 2, one_rank)
    assert not list(tmp_path.glob("error-*"))
    first, last = (Counter(text.split()) for text in written(tmp_path, "graded"))
    G = settings["num_generations"]
    assert sorted(first.values()) == [2] + [G] * (batch_size - batch_size // 2)
    assert sorted(last.values()) == [G] * (batch_size // 2)
    assert not first.keys() & last.keys()


@pytest.mark.parametrize(("fault", "message"), [("raises", "ZeroDivisionError"), ("nan", "nan")])
def test_a_fault_on_one_rank_ends_both_with_its_message(script, settings, fault, message, tmp_path):
    run_on_ranks(script, (settings | dict(batch_size=2), tmp_path, fault), 2, one_rank)
    first, last = written(tmp_path, "error")
    assert first == last and message in first and "reward" in first
