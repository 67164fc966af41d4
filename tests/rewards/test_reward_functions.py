"""Loading users' reward functions, and calling them as TRL does."""

import asyncio
import functools
import math
import pickle
import runpy
import sys
from textwrap import dedent

import numpy as np
import pytest
import torch
from helpers import snippets

from common import UserError, call_reward
from plumbing.answers import accuracy_reward
from plumbing.rewards.completions import Completions
from plumbing.rewards.functions import WeightedReward

ROWS = [{"prompt": "1+1?", "answer": "2", "solution": r"\boxed{2}"}] * 2
TEXTS = ["<think>a</think> \\boxed{2}", "\\boxed{3}"]
IDS = [[1, 2, 3, 4], [5, 5, 5, 5, 5]]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def load(given, weights=None, reward_format="text"):
    as_messages = reward_format == "messages"
    return WeightedReward(given, {"accuracy": accuracy_reward}, weights, as_messages)


def scores_of(reward, rows=ROWS, texts=TEXTS, ids=IDS, step=1):
    """Each function's scores, in one call at this step of 50."""
    reward.begin(step - 1, 50)
    call_reward(reward, rows, texts, completion_ids=ids)
    return {name: [note.scores[name] for note in reward.notes] for name in reward.functions}


def score(given, reward_format="text", step=1):
    return scores_of(load(given, reward_format=reward_format), step=step)


def write(path, code):
    path.parent.mkdir(exist_ok=True)
    path.write_text(dedent(code), "utf-8")
    return path


def lengths(completion_ids, **_):
    return [len(ids) for ids in completion_ids]


# ---- Loading -----------------------------------------------------------------------------------


def test_the_rule_may_be_one_of_several():
    assert score("accuracy") == {"accuracy": [1, 0]}
    assert score(["accuracy", lengths]) == {"accuracy": [1, 0], "lengths": [4, 5]}
    assert load(["accuracy", lengths]).uses("accuracy")
    assert not load(lengths).uses("accuracy")


def test_every_function_gets_a_name_of_its_own():
    class Judge:
        def __call__(self, **_):
            return [0, 0]

    functions = load([lengths, functools.partial(lengths), Judge()], weights=(1, -0.5, 0))
    assert list(functions.functions) == ["lengths", "lengths_2", "Judge"]
    assert functions.weights == [1, -0.5, 0]


def test_a_file_is_an_ordinary_module(tmp_path):
    write(tmp_path / "mine" / "a_neighbour.py", "BONUS = 7")
    write(tmp_path / "mine" / "a_later_neighbour.py", "BONUS = 8")
    code = """
        from __future__ import annotations
        import dataclasses, pathlib, pickle
        from a_neighbour import BONUS

        with open(pathlib.Path(__file__).with_name("imports.txt"), "a") as file:
            file.write("once")

        @dataclasses.dataclass
        class Mark:
            value: float

        def f(completions, **_):
            return [pickle.loads(pickle.dumps(Mark(BONUS))).value for _ in completions]

        def g(completions, **_):
            import a_later_neighbour
            return [a_later_neighbour.BONUS for _ in completions]

        if __name__ == "__main__":
            raise SystemExit
    """
    write(tmp_path / "mine" / "marks.py", code)
    assert score(["mine/marks.py:f", "mine/marks.py:g"]) == {"f": [7, 7], "g": [8, 8]}
    assert (tmp_path / "mine" / "imports.txt").read_text() == "once"


def test_two_files_share_what_one_imports_from_the_other(tmp_path):
    write(tmp_path / "keeps_notes.py", "notes = []\ndef read(**_): return notes")
    writer = "from keeps_notes import notes\ndef add(**_): notes.extend([6, 7]); return [0, 0]"
    write(tmp_path / "adds_notes.py", writer)
    assert score(["adds_notes.py:add", "keeps_notes.py:read"])["read"] == [6, 7]


def test_a_file_may_use_worker_processes(tmp_path):
    code = """
        import multiprocessing

        def double(text):
            return 2 * len(text)

        def f(completions, **_):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.map(double, completions)
    """
    write(tmp_path / "pooled.py", code)
    assert score("pooled.py:f") == {"f": [2 * len(text) for text in TEXTS]}


def test_files_of_the_same_name_replace_nothing(tmp_path):
    for number in 1, 2:
        write(tmp_path / str(number) / "math.py", f"def f(**_): return [{number}] * 2")
    assert score(["1/math.py:f", "2/math.py:f"]) == {"f": [1, 1], "f_2": [2, 2]}
    assert sys.modules["math"] is math


def test_an_edited_file_is_read_again(tmp_path):
    for number in 1, 2:
        write(tmp_path / "edited.py", f"def f(**_): return [{number}] * 2")
        assert score("edited.py:f") == {"f": [number] * 2}


def test_a_module_of_a_package_in_the_working_folder(tmp_path):
    write(tmp_path / "my_graders" / "shared.py", "BONUS = 3")
    write(tmp_path / "my_graders" / "top.py", "from .shared import *\nf = lambda: [BONUS] * 2")
    assert score("my_graders.top:f") == {"f": [3, 3]}


@pytest.mark.parametrize(
    ("given", "weights", "message"),
    [
        ("absent.py:f", None, "there is no file absent.py"),
        ("absent_module:f", None, "No module named 'absent_module'"),
        ("acuracy", None, r"not among the built-in \['accuracy'\]"),
        ("present.py", None, "does not load as FILE.py:FUNCTION"),
        ("present.py:g", None, "has no attribute 'g'"),
        ("present.py:number", None, "number is not a function"),
        ("broken.py:f", None, r'broken.py", line 2'),
        ("quits.py:f", None, r'quits.py", line 1'),
        ("accuracy", (1, 2), "one number for each"),
        ("accuracy", (math.nan,), "one number for each"),
    ],
)
def test_a_mistake_in_loading_is_named(tmp_path, given, weights, message):
    write(tmp_path / "present.py", "number = 1")
    write(tmp_path / "broken.py", "x = 1\ndef f(:")
    write(tmp_path / "quits.py", "raise SystemExit(0)")
    with pytest.raises(UserError, match=message):
        load(given, weights)


# ---- Calling -----------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("returned", "scores"),
    [
        ([None, True], [None, 1]),
        (torch.tensor([0.5, 2]), [0.5, 2]),
        (np.array([1, 2]), [1, 2]),
        (iter([0.1, 2]), [0.1, 2]),
        ([[1, 0], []], [[1, 0], [0]]),
        (torch.tensor([[0.5], [2]]), [0.5, 2]),
    ],
)
def test_what_a_function_may_return(returned, scores):
    assert score(lambda **_: returned) == {"<lambda>": scores}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda **_: None, "must return a list"),
        (lambda **_: 1.0, "must return a list"),
        (lambda **_: [1], "1 rewards for 2 completions"),
        (lambda **_: [1, math.nan], "nan is not finite"),
        (lambda **_: [1, 1e60], "is not finite"),
        (lambda **_: [1, "good"], "the reward function <lambda>"),
        (lambda keyword, **_: [1, 1], "it takes keyword, which is not among .*'answer'"),
    ],
)
def test_a_mistake_in_a_function_is_named(function, message):
    with pytest.raises(UserError, match=message):
        score(function)


def test_trainer_state_counts_finished_steps():
    def progress(trainer_state):
        return [trainer_state.global_step, trainer_state.max_steps]

    assert score(progress, step=8) == {"progress": [7, 50]}


def test_a_function_cannot_change_what_is_trained_on():
    def careless(completions, completion_ids, **_):
        completions.clear()
        return [ids.pop() for ids in completion_ids]

    scores = score([careless, lengths, "accuracy"])
    assert scores == {"careless": [4, 5], "lengths": [4, 5], "accuracy": [1, 0]}


def test_an_async_function_keeps_its_loop_even_inside_another():
    loops = []

    async def remote(completions, **_):
        loops.append(asyncio.get_running_loop())
        await asyncio.sleep(0)
        return [1, None]

    async def notebook():
        return score(remote)

    assert score(remote) == asyncio.run(notebook()) == {"remote": [1, None]}
    assert loops[0] is loops[1]


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize("failure", ["1 / 0", "sys.exit(0)"])
def test_a_failure_comes_with_the_users_traceback_alone(tmp_path, kind, failure):
    code = f"import sys\ndef helper():\n    {failure}\n{kind} f(**_):\n    helper()\n"
    write(tmp_path / "failing.py", code)
    with pytest.raises(UserError) as caught:
        score("failing.py:f")
    message = str(pickle.loads(pickle.dumps(caught.value)))  # as it travels between ranks
    frames = [line.rpartition("failing.py")[2] for line in message.splitlines() if "File" in line]
    assert frames == ['", line 5, in f', '", line 3, in helper']


def test_means_leave_out_none():
    watch = Completions()
    watch.rewards.append(load([lambda: [1, None], lambda: [None, None], lambda: [[0, 1], [1]]]))
    scores_of(watch.rewards[0])
    assert watch.held_out_figures() == {"rewards/<lambda>/mean": 1, "rewards/<lambda>_3/mean": 0.75}


def test_a_reward_for_the_whole_completion_joins_its_last_line():
    reward = load([lambda: [[1, 2], [3, 4, 5]], lambda: [10, None]], weights=(2, 0.5))
    assert call_reward(reward, ROWS, TEXTS, completion_ids=IDS) == [[2, 9], [6, 8, 10]]


def test_messages_are_for_users_functions_alone():
    def chat(prompts, completions):
        assert prompts[1] == [{"role": "user", "content": "1+1?"}]
        assert completions[1] == [{"role": "assistant", "content": TEXTS[1]}]
        return [5, 5]

    assert score(["accuracy", chat], "messages") == {"accuracy": [1, 0], "chat": [5, 5]}


def test_the_example_in_the_docs(tmp_path):
    [code] = [code for code in snippets("rewards.md") if "def mentions" in code]
    functions = load(f"{write(tmp_path / 'my_reward.py', code)}:mentions")
    rows = [{"prompt": "?", "keyword": "think"}] * 2
    assert scores_of(functions, rows) == {"mentions": [1, 0]}


# ---- TRL's own ---------------------------------------------------------------------------------


def test_without_messages_the_error_names_the_flag():
    pytest.importorskip("trl")
    with pytest.raises(UserError, match="--reward-format messages"):
        score("trl.rewards:think_format_reward")


def test_trls_functions_of_form(tmp_path):
    shipped = pytest.importorskip("trl.rewards")
    [code] = [code for code in snippets("rewards.md") if "trl.rewards" in code]
    repetition = runpy.run_path(str(write(tmp_path / "shaping.py", code)))["repetition"]
    overlong = shipped.get_soft_overlong_punishment(max_completion_len=6, soft_punish_cache=2)
    assert score(["trl.rewards:think_format_reward", repetition, overlong], "messages") == {
        "think_format_reward": [1, 0],
        "repetition_penalty_reward": [0, pytest.approx(-2 / 3)],
        "soft_overlong_punishment_reward": [0, -0.5],
    }


@pytest.mark.slow  # TRL grades in a process of its own
def test_trls_functions_of_accuracy():
    pytest.importorskip("math_verify")
    shipped = pytest.importorskip("trl.rewards")
    named = ["trl.rewards:accuracy_reward", "trl.rewards:reasoning_accuracy_reward"]
    functions = load([*named, shipped.get_cosine_scaled_reward(8)], reward_format="messages")
    rows = [*ROWS, {"prompt": "?", "solution": "unreadable"}]
    assert scores_of(functions, rows, [*TEXTS, TEXTS[0]], [IDS[0]] * 3) == {
        "accuracy_reward": [1, 0, None],
        "reasoning_accuracy_reward": [1, 0, None],
        "cosine_scaled_reward": pytest.approx([0.75, -0.75, None]),
    }
    assert functions.notes[2].extra["gold_parsed"] == "[unparseable]"
