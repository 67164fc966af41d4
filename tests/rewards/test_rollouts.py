"""Rewards as grpo.py and r1.py combine, log and save them, and the advantages beside TRL's."""

import json
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch
from helpers import metrics, run_script, summary, write_jsonl

import common
import grpo
import r1
from plumbing import pretrained
from plumbing.data import sources
from plumbing.models.tokenizer import Tokenizer, from_toy

TAGS = ["<think>", "</think>", "<answer>", "</answer>"]
RIGHT = "<think>é</think><answer>4</answer>"
WRONG = "<think>4</think><answer>5</answer>"
UNCLOSED = "<think>aaaaaaa 4"
BARE = "4"
GROUP = [RIGHT, WRONG, UNCLOSED, BARE]

both_scripts = pytest.mark.parametrize("script", [grpo, r1], ids=["grpo", "r1"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A random model whose think and answer tags are special tokens."""
    plain = from_toy(common.Tokenizer(words=TAGS))
    special = [token | {"special": True} for token in plain.spec["added_tokens"]]
    tokenizer = Tokenizer(plain.spec | {"added_tokens": special}, plain.settings)
    torch.manual_seed(0)
    network = common.Transformer(common.ModelConfig(tokenizer.vocab_size, 16, 32, 1, 2))
    folder = tmp_path_factory.mktemp("tagged")
    pretrained.save(network, tokenizer, folder)
    return str(folder)


def ids_of(text):
    """Its bytes, with one token for each tag, and then the end token, unless it ends in "…"."""
    end = [] if text.endswith("…") else [256]
    text = text.removesuffix("…")
    for number, tag in enumerate(TAGS):
        text = text.replace(tag, chr(1 + number))
    return [256 + byte if byte <= len(TAGS) else byte for byte in text.encode()] + end


@pytest.fixture
def settings(model, tmp_path):
    rows = [{"prompt": f"{i}-{i}+4?", "answer": "4"} for i in range(10)]
    return dict(
        model=model,
        data=write_jsonl(tmp_path / "rows.jsonl", rows),
        output_dir=str(tmp_path / "out"),
        max_steps=1,
        batch_size=2,
        num_generations=len(GROUP),
        max_completion_length=12,
        eval_size=0,
    )


@pytest.fixture
def train(settings, monkeypatch):
    """Runs a script whose every group is `group`, and returns the folder of its stage."""

    def train(script, group=GROUP, stage="zero", **changes):
        def generate(model, prompts, seeds, stop_ids, max_new_tokens, temperature, samples):
            return [ids_of(text) for _ in prompts for text in islice(cycle(group), samples)]

        monkeypatch.setattr(common, "generate", generate)
        stage = {"stage": stage} if script is r1 else {}
        script.train(script.Config(**settings | stage | changes))
        return Path(settings["output_dir"], *stage.values())

    monkeypatch.setattr("plumbing.runs.plots.curves", lambda *args: None)  # it is slow
    return train


def saved(folder, step=1):
    lines = Path(folder, "completions", f"{step}.jsonl").read_bytes().splitlines()
    return [json.loads(line) for line in lines]


def column(records, key):
    return [record[key] for record in records]


def normalised(rewards):
    return [(reward - fmean(rewards)) / stdev(rewards) for reward in rewards]


def tagged(completions, **_):
    return [text.count("<") for text in completions]


def unless_bare(completions, **_):
    return [None if text == BARE else len(text) for text in completions]


@both_scripts
def test_rewards_are_weighted_logged_and_saved(train, script):
    folder = train(script, reward=["accuracy", tagged, unless_bare], reward_weights=(2, -0.5, 0.25))
    # grpo.py takes the last number, while r1.py looks past the reasoning and adds a format reward.
    accuracy = [1, 0, 0, 1] if script is r1 else [1, 0, 1, 1]
    form = [1, 1, 0, 0] if script is r1 else [0] * 4
    others = [-2 + 34 / 4, -2 + 34 / 4, -0.5 + 16 / 4, 0]
    totals = [2 * a + f + other for a, f, other in zip(accuracy, form, others, strict=True)]

    records = saved(folder)
    assert column(records, "completion") == GROUP * 2
    assert [record["rewards"]["accuracy"] for record in records] == accuracy * 2
    assert [record["rewards"]["unless_bare"] for record in records] == [34, 34, 16, None] * 2
    assert column(records, "reward") == pytest.approx(totals * 2)
    assert column(records, "advantage") == pytest.approx(normalised(totals) * 2, abs=1e-5)
    prompts = column(records, "prompt")
    assert prompts == [prompts[0]] * 4 + [prompts[4]] * 4 and prompts[0] != prompts[4]
    assert "é" in (folder / "completions/1.jsonl").read_text("utf-8")

    [logged] = metrics(folder)
    assert logged["reward"] == pytest.approx(fmean(totals))
    assert logged["rewards/accuracy/mean"] == fmean(accuracy)
    assert logged["rewards/tagged/mean"] == 9 / 4
    assert logged["rewards/unless_bare/mean"] == 28


def test_r1s_accuracy_stays_the_rules_among_other_rewards(train):
    [logged] = metrics(train(r1, reward=["accuracy", tagged]))
    assert logged["accuracy"] == 0.5


def test_a_completion_with_no_reward_is_left_out_of_its_group(train):
    records = saved(train(grpo, reward=unless_bare))[:4]
    assert column(records, "reward") == [34, 34, 16, None]
    assert column(records, "advantage") == pytest.approx([*normalised([34, 34, 16]), 0], abs=1e-5)


@both_scripts
def test_a_reward_that_never_applies(train, script):
    folder = train(script, reward=lambda completions: [None] * len(completions), eval_size=1)
    assert "rewards/<lambda>/mean" not in metrics(folder)[0]
    expected = normalised([1, 1, 0, 0]) if script is r1 else [0] * 4  # r1.py's format reward
    assert column(saved(folder), "advantage") == pytest.approx(expected * 2, abs=1e-5)


@both_scripts
def test_trls_format_reward_sees_the_special_tags(train, script):
    pytest.importorskip("trl")
    folder = train(script, reward="trl.rewards:think_format_reward", reward_format="messages")
    scores = [record["rewards"]["think_format_reward"] for record in saved(folder)]
    assert scores == [1, 1, 0, 0] * 2


@both_scripts
def test_what_trl_passes_besides_the_completions(train, script):
    def chatty(completions, trainer_state, log_metric, log_extra, **_):
        log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
        log_extra("size", [len(text) for text in completions])
        return [0] * len(completions)

    steps = dict(max_steps=None, rl_steps=2) if script is r1 else dict(max_steps=2)
    folder = train(script, reward=chatty, eval_size=1, eval_steps=1, **steps)
    assert column(metrics(folder), "progress") == [0, 0.5]
    assert column(saved(folder, 2), "extra") == [{"size": len(text)} for text in GROUP * 2]


@both_scripts
@pytest.mark.parametrize(("limit", "count"), [(0, 0), (1, 4), (11, 8), (99, 12)])
def test_whole_groups_are_saved_up_to_a_limit(train, script, limit, count):
    folder = train(script, batch_size=3, save_completions=limit)
    if count:
        assert len(saved(folder)) == count
    else:
        assert not (folder / "completions").exists()


@both_scripts
def test_one_group_is_printed_at_the_start_and_one_at_the_end(train, script, capsys):
    folder = train(script, max_steps=3)
    lines = capsys.readouterr().out.splitlines()
    shown = [line.split()[:2] for line in lines if line.endswith(repr(WRONG))]
    wrong = saved(folder, 3)[1]
    assert shown == [[f"{wrong['reward']:.2f}", f"{wrong['advantage']:.2f}"]] * 2


# ---- What is paid for ---------------------------------------------------------------------------


@both_scripts
@pytest.mark.parametrize(
    ("gold", "unpaid", "paid"),
    [
        ("5", "It is equivalent to 5 kph whirlwind of…", "It is equivalent to 5 kph"),
        ("5", "<think></think><answer>5…", "So \\boxed{5} and then…"),
        ("5", "<answer>4</answer></think>Or 5 of…", "<think></think><answer>\\boxed{5}</answer>…"),
        ("2", "#### 2. Subtract the eaten ones\n7-1=6, so 6 are left.", "#### 2"),
        ("6", "#### 6. Subtract\n7-5=2, so 2 are left.", "#### 2. Subtract\n7-1=6, so 6 are left."),
        ("5", "The answer is \N{EN DASH}5", "The answer is 5"),
        ("-4", "所以结果是4。", "所以结果是-4。"),
        ("5", "Das Ergebnis ist 2,5.", "Das Ergebnis ist 5."),
        ("30", "The answer is 3:30", "The answer is 30"),
        (["12"], "\\boxed{1}", "\\boxed{12}"),
        ("B", "The answer is C.", "The answer is B."),
    ],
)
def test_only_a_whole_right_answer_is_paid_or_reported(train, script, gold, unpaid, paid, tmp_path):
    data = write_jsonl(tmp_path / "one.jsonl", [{"prompt": "Well?", "answer": gold}])
    tests = write_jsonl(tmp_path / "test.jsonl", [{"prompt": "And?", "answer": gold}])
    files = dict(data=data, eval_data=tests, eval_size=1)
    folder = train(script, [unpaid, paid], num_generations=2, **files)
    assert [record["rewards"]["accuracy"] for record in saved(folder)] == [0, 1] * 2
    # grpo.py is tested on one completion, the first, and r1.py on eight.
    assert summary(folder)["after"]["accuracy"] == (0.5 if script is r1 else 0)


@pytest.mark.parametrize(("text", "accuracy"), [("So 4 of…", 0), ("So 4 of", 1)])
def test_grpos_reported_accuracy_knows_what_was_cut_off_under_any_reward(train, text, accuracy):
    folder = train(grpo, [text], reward=tagged, eval_size=1)
    assert summary(folder)["after"]["accuracy"] == accuracy


@both_scripts
def test_a_users_function_is_told_what_was_cut_off(train, script):
    folder = train(script, ["a", "b…"], reward=lambda cut_off: cut_off)
    assert [record["rewards"]["<lambda>"] for record in saved(folder)] == [0, 1] * 4


def test_a_line_that_was_cut_off_earns_no_step_reward(train, tmp_path):
    data = write_jsonl(tmp_path / "steps.jsonl", [{"prompt": "?", "steps": "a\n#### 1"}])
    folder = train(grpo, ["a\n#### 1", "a\n#### 1…"], data=data, eval_data=data, process=True)
    assert [record["rewards"]["steps"] for record in saved(folder)] == [[1, 1], [1, 0]] * 4


OPEN = "<think></think><answer>"


@pytest.mark.parametrize(
    ("group", "is_right"),
    [
        ([OPEN + "5…", OPEN + "5…", RIGHT], 1),
        ([OPEN + "5", OPEN + "5", RIGHT], 0),
        (["So \\boxed{4} and…", "So \\boxed{4} and…", WRONG], 1),
        ([OPEN + "4…"] * 3, 0),
    ],
)
def test_in_r1_an_answer_that_was_not_closed_has_no_vote(train, group, is_right):
    folder = train(r1, group, max_steps=0, eval_size=1, eval_samples=3)
    assert summary(folder)["after"]["cons@3"] == is_right


def test_in_r1_an_answer_that_was_not_closed_is_not_kept(train, model):
    closed = OPEN + "4</answer>"
    group = [OPEN + "4…", "<think>so 4…", closed + "…", WRONG]
    folder = train(r1, group, "rejection-sft", teacher=model)
    assert set(column(sources.read_rows(str(folder / "rows.jsonl"), []), "completion")) == {closed}


@both_scripts
def test_a_column_that_few_rows_have_is_none_in_the_others(train, script, tmp_path):
    rows = [{"prompt": f"{i}?"} for i in range(30)] + [{"prompt": "rare?", "hint": 3}]
    files = dict(data=write_jsonl(tmp_path / "rare.jsonl", rows))
    files["eval_data"] = write_jsonl(tmp_path / "test.jsonl", [{"prompt": "other?"}])
    folder = train(script, reward=lambda hint: hint, batch_size=31, eval_size=1, **files)
    scores = {record["prompt"]: record["rewards"]["<lambda>"] for record in saved(folder)}
    assert scores == {row["prompt"]: row.get("hint") for row in rows}


@both_scripts
def test_a_tensor_with_one_column_has_one_reward_per_completion(train, script):
    def like_a_classifier(completions):
        return torch.tensor([[float(len(text))] for text in completions])

    folder = train(script, ["a\nb", "a\nbc\nd"], reward=like_a_classifier)
    assert column(saved(folder), "reward") == [3, 6] * 4


def test_in_r1_a_column_of_the_data_never_passes_for_a_reward(train, tmp_path):
    rows = [{"prompt": f"{i}?", "answer": "4", "general": "maths"} for i in range(10)]
    folder = train(r1, data=write_jsonl(tmp_path / "more.jsonl", rows))
    assert column(saved(folder), "reward") == [2, 1, 0, 1] * 2


# ---- Failures -----------------------------------------------------------------------------------

FAILING = """import sys

def f(completions, trainer_state, **_):
    if trainer_state.global_step == 2:
        {}
    return [len(text) for text in completions]
"""


@both_scripts
@pytest.mark.parametrize("failure", ["1 / 0", "sys.exit(0)"])
def test_a_failing_reward_loses_no_step(train, script, failure, tmp_path, capsys):
    file = tmp_path / "fragile.py"
    file.write_text(FAILING.format(failure))
    with pytest.raises(common.UserError, match='fragile.py", line 5, in f'):
        train(script, reward=f"{file}:f", max_steps=4)

    file.write_text(FAILING.format("assert trainer_state.max_steps == 4"))
    capsys.readouterr()
    folder = train(script, reward=f"{file}:f", max_steps=4, resume=True)
    assert "after step 2" in capsys.readouterr().out
    assert column(metrics(folder), "step") == [1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize("script", ["grpo", "r1"])
def test_from_the_command_line_on_two_ranks(settings, script, tmp_path):
    """The flag is repeated, both ranks log, and one of them exits with 0 at the third step."""
    file = tmp_path / "two.py"
    second = """
import os

def g(completions, log_metric, **_):
    log_metric("rank", int(os.environ["RANK"]))
    return [1] * len(completions)
"""
    file.write_text(FAILING.format("os.environ['RANK'] == '1' and sys.exit(0)") + second)
    settings |= dict(max_steps=4, reward=(f"{file}:f", "--reward", f"{file}:g"))
    settings |= dict(reward_weights=(0, -2)) | ({"stage": "zero"} if script == "r1" else {})
    done = run_script(f"{script}.py", settings, ranks=2)
    assert done.returncode != 0
    assert 'two.py", line 5, in f' in done.stderr

    folder = Path(settings["output_dir"], settings.get("stage", ""))
    assert "after step 2" in done.stdout
    assert column(metrics(folder), "rank") == [0.5, 0.5]
    assert column(saved(folder, 2), "reward") == [-2] * 8
    assert {"f", "g"} <= saved(folder, 2)[0]["rewards"].keys()


# ---- Beside TRL ---------------------------------------------------------------------------------


def repeating(scores):
    return lambda completions, **_: list(islice(cycle(scores), len(completions)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
@both_scripts
@pytest.mark.parametrize("with_none", [False, True])
def test_advantages_are_those_of_trls_trainer(train, model, tmp_path, script, with_none):
    trl = pytest.importorskip("trl")
    from datasets import Dataset
    from trl.rewards import get_repetition_penalty_reward, get_soft_overlong_punishment

    functions = [get_repetition_penalty_reward(2), get_soft_overlong_punishment(12, 8)]
    weights = [1.0, 0.5]
    if with_none:  # TRL would strip the special tags from the text, so these go by position
        functions = [repeating([5, None, 2, None]), repeating([None, 3, 1, None])]
    ours = saved(train(script, reward=functions, reward_weights=tuple(weights)))
    if script is r1:  # which always adds this one
        functions = [*functions, repeating([1, 1, 0, 0])]
        weights = [*weights, 1.0]

    def rollout(prompts, trainer):
        completions = [ids_of(text) for text in GROUP * 2]
        return {"prompt_ids": [[1]] * 8, "completion_ids": completions, "logprobs": None}

    arguments = trl.GRPOConfig(
        str(tmp_path / "trl"),
        per_device_train_batch_size=8,
        per_device_eval_batch_size=8,
        num_generations=4,
        reward_weights=weights,
        use_cpu=True,
        bf16=False,
        report_to="none",
    )
    rows = [{"prompt": prompt} for prompt in column(ours, "prompt")]
    trainer = trl.GRPOTrainer(
        model, functions, arguments, Dataset.from_list(rows), rollout_func=rollout
    )
    theirs = trainer._generate_and_score_completions(rows)["advantages"].tolist()
    assert max(theirs) > 0.5
    assert column(ours, "advantage") == pytest.approx(theirs, abs=1e-3)
