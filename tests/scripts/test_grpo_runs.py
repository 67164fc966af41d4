"""grpo.py from flags and files to its output folder."""

import shutil

import pytest
import torch
import transformers
from helpers import (
    ROOT,
    assert_same_run,
    interrupt,
    metrics,
    run_script,
    summary,
    weights,
    write_jsonl,
)

import common
import grpo
import r1
from plumbing import pretrained


@pytest.fixture
def settings(tiny, sums, tmp_path):
    short = dict(max_steps=6, batch_size=3, num_generations=4, max_completion_length=6)
    return short | dict(model=tiny, data=sums, output_dir=str(tmp_path / "out"))


def train(settings, **changes):
    config = grpo.Config(**settings | changes)
    grpo.train(config)
    return config.output_dir


def reward_file(folder, body):
    (folder / "mine.py").write_text(f"def reward(completions, **row):\n    {body}\n", "utf-8")
    return f"{folder / 'mine.py'}:reward"


def test_a_run_leaves_its_log_summary_plot_and_model(settings, tmp_path, capsys):
    out = train(settings, eval_steps=3, warmup_steps=2, learning_rate=1e-3)
    log = metrics(out)
    assert [record["step"] for record in log] == [1, 2, 3, 4, 5, 6]
    assert [record["learning_rate"] for record in log[:3]] == [5e-4, 1e-3, 1e-3]
    assert ["eval_accuracy" in record for record in log[:3]] == [False, False, True]
    assert log[0]["kl"] == log[0]["clip_ratio"] == 0 < log[-1]["kl"]
    assert log[0]["loss"] == pytest.approx(0, abs=1e-6)
    assert 1 < log[0]["entropy"] < 2.5 and 0 < log[0]["completions/clipped_ratio"] < 1
    assert summary(out)["after"]["accuracy"] == log[-1]["eval_accuracy"]
    assert summary(out)["config"]["micro_batch_size"] == 128  # as chosen, not None
    assert (tmp_path / "out/curves.png").read_bytes().startswith(b"\x89PNG")
    assert "9 rows to train on, 1 to test\n" in capsys.readouterr().out

    ours, tokenizer = pretrained.load(f"{out}/model")
    theirs = transformers.pipeline("text-generation", f"{out}/model")
    [ids] = common.generate(ours, [tokenizer.encode("1+2?")], [0], tokenizer.stop_ids, 5, 0)
    [reply] = theirs("1+2?", max_new_tokens=5, do_sample=False)
    assert reply["generated_text"] == "1+2?" + tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("body", "changes"),
    [
        ("return [c.count(w) for c, w in zip(completions, row['want'])]", {}),
        ("return [[float(s.count('3')) for s in c.split('\\n')] for c in completions]", {}),
        (
            "return [c.count('3') for c in completions]",
            dict(iterative=True, round_steps=10, reward_steps=40),
        ),
    ],
    ids=["outcome", "process", "iterative"],
)
def test_a_users_own_reward_is_learned(settings, tmp_path, body, changes):
    rows = [{"Prompt": f"{a}+{b}?", "Want": "3"} for a in range(4) for b in range(4)]
    data, reward = write_jsonl(tmp_path / "rows.jsonl", rows), reward_file(tmp_path, body)
    out = train(settings, data=data, reward=reward, max_steps=30, learning_rate=1e-2, **changes)
    assert "accuracy" not in summary(out)["after"]
    assert summary(out)["after"]["reward"] > summary(out)["before"]["reward"] + 2


@pytest.mark.parametrize(
    ("text", "lines", "ends"),
    [("ab\n\nc", 3, [2, 3, 5]), ("ab\ncde\n", 2, [2, 7]), ("ab\n", 2, [2, 3]), ("", 1, [0])],
)
def test_steps_end_on_the_tokens_that_hold_newlines(text, lines, ends):
    assert grpo.line_ends(grpo.BYTES, grpo.BYTES.encode_reply(text), lines) == ends


def test_later_updates_on_a_rollout_are_clipped(settings):
    once = metrics(train(settings, learning_rate=0.02))
    assert {record["clip_ratio"] for record in once} == {0}
    shutil.rmtree(settings["output_dir"])
    thrice = metrics(train(settings, learning_rate=0.02, num_iterations=3))
    assert thrice[0]["clip_ratio"] > 0 > thrice[0]["loss"]


def test_each_round_resets_the_reference(settings):
    log = metrics(train(settings, iterative=True, round_steps=2, reward_steps=3))
    assert [record["kl"] == 0 for record in log] == [True, False] * 3


ITERATIVE = dict(iterative=True, round_steps=2, reward_steps=2, num_iterations=2)


@pytest.mark.parametrize("mode", [{}, ITERATIVE], ids=["rule", "iterative"])
def test_a_resumed_run_equals_an_unbroken_one(settings, tmp_path, monkeypatch, mode):
    whole = train(settings | mode, output_dir=str(tmp_path / "whole"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, None, 5)
        train(settings | mode, save_steps=3, max_steps=5)
    assert_same_run(whole, train(settings | mode, resume=True))


def test_resume_remembers_the_flags_and_refuses_others(settings, tmp_path):
    whole = train(settings, output_dir=str(tmp_path / "whole"))
    out = train(settings, max_steps=3)
    with pytest.raises(common.UserError, match="already holds a run"):
        train(settings)
    with pytest.raises(common.UserError, match=r"began with --beta 0\.04"):
        train(settings, resume=True, beta=0.1)
    done = run_script("grpo.py", dict(resume=True, output_dir=out, max_steps=6))
    assert done.returncode == 0, done.stderr
    assert_same_run(whole, out)


@pytest.mark.parametrize(
    ("ranks", "mode"),
    [(2, dict(loss_type="dapo")), (2, ITERATIVE), (3, dict(batch_size=1, num_generations=2))],
    ids=["dapo", "iterative", "a rank with nothing to do"],
)
@pytest.mark.slow
def test_ranks_and_micro_batches_do_not_change_the_run(settings, tmp_path, ranks, mode):
    settings |= mode | dict(reward=reward_file(tmp_path, "return map(len, completions)"))
    one = train(settings, output_dir=str(tmp_path / "one"))
    split = dict(micro_batch_size=5, generation_batch_size=1, gradient_checkpointing=True)
    done = run_script("grpo.py", settings | split, ranks)
    assert done.returncode == 0, done.stderr
    assert_same_run(one, settings["output_dir"], tolerance=1e-4)


@pytest.mark.slow
def test_a_reward_that_fails_on_one_rank_stops_all_ranks_with_its_message(settings, tmp_path):
    body = "import os; return [1 / (1 - int(os.environ['RANK'])) for _ in completions]"
    done = run_script("grpo.py", settings | dict(reward=reward_file(tmp_path, body)), ranks=2)
    assert done.returncode != 0
    assert "error: the reward function: ZeroDivisionError" in done.stderr
    assert 'grpo.py", line' not in done.stderr


def test_copied_files_and_plain_python_are_enough_in_any_locale(settings, tmp_path):
    for name in "grpo.py", "common.py":
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "plumbing", tmp_path / "plumbing")
    data = write_jsonl(
        tmp_path / "rows.jsonl", [{"prompt": f"é中{i}", "answer": i} for i in (1, 2)]
    )
    del settings["output_dir"]
    ascii_only = dict(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    done = run_script("grpo.py", settings | dict(data=data), cwd=tmp_path, **ascii_only)
    assert done.returncode == 0, done.stderr
    assert len(metrics(*tmp_path.glob("runs/grpo-*"))) == 6


@pytest.mark.parametrize("mode", [{}, {"process": True}, ITERATIVE], ids=str)
def test_the_demo_in_memory_starts_as_the_demo_with_files_does(tmp_path, monkeypatch, mode):
    monkeypatch.setattr(grpo, "TOY_STEPS", 20)
    short = mode | dict(max_steps=1, eval_size=4, batch_size=2, max_completion_length=8)
    run = grpo.demo(grpo.Config(**short))
    out = train(short, output_dir=str(tmp_path))
    assert run.before.items() <= summary(out)["before"].items()
    assert run.history[0].keys() <= metrics(out)[0].keys()


def test_the_toy_runs_and_can_be_run_again_from_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr(grpo, "TOY_STEPS", 20)
    short = dict(max_steps=2, eval_size=8, batch_size=2, process=True)
    first = train(short, output_dir=str(tmp_path / "first"))
    files = dict(model=f"{first}/base", data=f"{first}/toy.jsonl")
    assert_same_run(first, train(short | files, output_dir=str(tmp_path / "second")))


def test_a_ready_model_trains_only_what_requires_grad(settings, tiny):
    model, start = pretrained.load(tiny)[0], pretrained.load(tiny)[0]
    model.layers.requires_grad_(False)
    grpo.train(grpo.Config(**settings, beta=0, dtype="bfloat16"), model)
    for (name, now), then in zip(model.named_parameters(), start.parameters(), strict=True):
        assert torch.equal(now, then) == name.startswith("layers")


def test_no_steps_only_evaluates(settings, tiny):
    out = train(settings, max_steps=0)
    assert metrics(out) == [] and summary(out)["before"] == summary(out)["after"] != {}
    assert torch.equal(weights(out)["lm_head.weight"], pretrained.load(tiny)[0].lm_head.weight)


def test_the_toy_is_never_tested_on_what_it_was_pretrained_on(tmp_path, monkeypatch):
    monkeypatch.setattr(grpo, "TOY_STEPS", 1)
    drawn, batch_at = [], common.batch_at
    monkeypatch.setattr(common, "batch_at", lambda *a: drawn.append(a[0]) or batch_at(*a))
    tested = []

    def reward(prompts):
        tested.extend(prompts)
        return [0] * len(prompts)

    train(dict(max_steps=0, max_completion_length=1, reward=reward), output_dir=str(tmp_path))
    [pretraining] = drawn
    assert len(set(tested)) == 500 and not set(tested) & {row["prompt"] for row in pretraining}


def test_long_prompts_and_silent_groups_are_reported(settings, tmp_path, capsys):
    rows = [{"prompt": "1" * length, "answer": "999"} for length in (1, 2, 3, 50)]
    train(settings, data=write_jsonl(tmp_path / "rows.jsonl", rows), max_length=20, max_steps=2)
    printed = capsys.readouterr().out
    assert "skipped 1 of 4 rows" in printed and "No signal" in printed


@pytest.mark.parametrize("script", [grpo, r1])
def test_answers_that_a_spreadsheet_has_spoiled_are_pointed_out(script, settings, tmp_path, capsys):
    (file := tmp_path / "a.csv").write_text("prompt;answer\n1;2,5\n2;#DIV/0!\n3;1,200\n0;0\n")
    stage = {"stage": "zero"} if script is r1 else {}
    script.train(script.Config(**settings | stage | dict(data=str(file), max_steps=0)))
    assert "must match as text: ['2, 5', '#DIV/0!']" in capsys.readouterr().out


def test_a_loss_that_is_not_finite_leaves_the_last_checkpoint(settings, monkeypatch):
    out = train(settings, max_steps=2)
    monkeypatch.setattr(grpo, "group_advantages", lambda rewards, scale: rewards * torch.nan)
    with pytest.raises(FloatingPointError, match="not finite"):
        train(settings, resume=True, save_steps=1)
    assert len(torch.load(f"{out}/checkpoint/state.pt")["history"]) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(num_generations=1), "--num-generations must be 2 or more"),
        (dict(temperature=0), "--temperature cannot be 0"),
        (dict(beta=-1.0), "--beta cannot be -1"),
        (dict(learning_rate=float("nan")), "--learning-rate cannot be nan"),
        (dict(data=None), "--model and --data go together"),
        (dict(data="absent.jsonl"), "absent.jsonl: .*No such file"),
        (dict(model="./no/such/folder"), "no such folder"),
        (dict(max_length=8), "all rows skipped: 10 skipped for a prompt over 2 tokens"),
        (dict(process=True), "no column steps"),
        (dict(resume=True), "holds no run"),
        (dict(process=True, iterative=True), "choose --process or --iterative"),
        (dict(rows=[{"prompt": "1", "answer": ["18", "19"]}]), "row 1: unusable answer"),
        (dict(rows=[{"prompt": "1", "answer": float("nan")}]), "row 1: unusable answer"),
        (dict(reward="absent.py:f"), "does not load as FILE.py:FUNCTION"),
        (dict(rows=[{"riddle": "1", "answer": 1}]), "row 1: no column prompt or question"),
        (dict(rows=[{"prompt": "1"}]), "row 1: no column answer or solution"),
        (dict(rows=[{"prompt": " ", "answer": 1}]), "row 1: the prompt is empty"),
        (dict(body="raise KeyError('oops')"), "the reward function: KeyError: 'oops'"),
        (dict(body="return [1.0, 2.0]"), "2 rewards for 1 completions"),
        (dict(body="return [[1.0] * 9 for _ in completions]"), "9 step rewards for"),
        (dict(body="return [float('nan') for _ in completions]"), "nan is not finite"),
    ],
)
def test_a_mistake_is_named_before_training(settings, tmp_path, changes, message):
    if "rows" in changes:
        changes = dict(data=write_jsonl(tmp_path / "rows.jsonl", changes["rows"]))
    if "body" in changes:
        changes = dict(reward=reward_file(tmp_path, changes["body"]))
    with pytest.raises(common.UserError, match=message):
        train(settings, **changes)
    train(settings, max_steps=0)  # the folder is still free


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2], ids="seed{}".format)
def test_no_arguments_gains_30_points(tmp_path, seed):
    done = run_script("grpo.py", dict(seed=seed, output_dir=tmp_path), ranks=1, timeout=900)
    assert done.returncode == 0, done.stderr
    assert summary(tmp_path)["after"]["accuracy"] >= summary(tmp_path)["before"]["accuracy"] + 0.3
