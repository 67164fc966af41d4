"""Each experiment, at a size that takes seconds."""

import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from helpers import write_jsonl

import common
import grpo
import lora
import r1
from experiments import (
    dpo_frontier,
    dpo_hh,
    dpo_sentiment,
    grpo_mawps,
    grpo_pass_at_k,
    grpo_supervision,
    kl_direction,
    lora_e2e,
    lora_vs_full,
    maze,
    pieces,
    plot_runs,
    r1_stages,
)
from plumbing import files
from plumbing.data import sources


def test_majority_and_pass_by_hand():
    answers = [1, 2, 2, "", "", "", 1, 3]
    assert grpo_pass_at_k.majority_and_pass(answers, 1, 1) == (0.25, 0.25)
    assert grpo_pass_at_k.majority_and_pass(answers, 1, 4) == (0.5, 1.0)


def test_intervals_by_hand():
    assert pieces.interval([1, 2, 3]) == pytest.approx({"mean": 2, "error": 4.30 / 3**0.5})
    assert pieces.interval([0, 1] * 50)["error"] == pytest.approx(1.96 * 0.5 / 99**0.5)
    assert pieces.interval([4]) == {"mean": 4, "error": None}
    assert pieces.gain([10, 20, 30], [11, 21, 31]) == {"mean": 1, "error": 0}


def test_a_stopped_piece_resumes_and_a_finished_one_is_kept(tiny, sums, tmp_path, monkeypatch):
    config = grpo.Config(tiny, sums, max_steps=3, batch_size=2, save_steps=1, eval_size=1)
    whole = pieces.trained(grpo, config, tmp_path / "whole")

    update = grpo.update_policy
    calls = []

    def stop_at_the_third_call(*args):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return update(*args)

    monkeypatch.setattr(grpo, "update_policy", stop_at_the_third_call)
    with pytest.raises(KeyboardInterrupt):
        pieces.trained(grpo, config, tmp_path / "parts")
    for _ in range(2):
        assert pieces.trained(grpo, config, tmp_path / "parts")["after"] == whole["after"]
        assert len(calls) == 4
    with pytest.raises(common.UserError, match="another max_steps: use a new --runs"):
        pieces.trained(grpo, replace(config, max_steps=4), tmp_path / "parts")


def test_word_problems_are_marked_by_hand():
    greedy = {"answer": "7", "text": "It is 7. Or is it 9", "cut": "It is 7", "tokens": 9}
    greedy |= {"ended": True, "ended in time": False}
    sampled = [{"text": text, "ended": True} for text in "37337777"]
    marks = grpo_mawps.marks([greedy], sampled)
    assert marks["right number anywhere"] == [1]
    assert marks["right in the training length"] == marks["right in ample length"] == [0]
    boxed = grpo_mawps.marks([greedy | {"cut": r"It is \boxed{7}"}], sampled)
    assert boxed["right in the training length"] == [1]
    assert [marks[f"Maj@{k}"] for k in (1, 4, 8)] == [[5 / 8], [0.5], [1]]
    assert [marks[f"Pass@{k}"] for k in (1, 2, 4)] == [[5 / 8], [0.75], [1]]


@pytest.mark.slow
def test_grpo_on_word_problems_is_scored_before_and_after(tiny, sums, tmp_path):
    sizes = dict(steps=2, training_length=4, ample_length=12)
    places = dict(runs=tmp_path, output=tmp_path / "out")
    grpo_mawps.main(grpo_mawps.Settings(sums, sums, tiny, **sizes, **places))
    results = files.read_json(tmp_path / "out.json")
    assert 4 < results["tokens"]["before"]["mean"] <= 12
    assert 0 < results["Pass@1"]["after"]["mean"] < results["Pass@8"]["after"]["mean"]


@pytest.fixture
def task(tmp_path, monkeypatch):
    sizes = {"pretrain": 200, "train": 100, "validation": 4, "test": 4}
    monkeypatch.setattr(maze, "SIZES", sizes)
    monkeypatch.setattr(maze, "PRETRAINING_STEPS", 60)
    return maze.Task(tmp_path / "task")


def test_the_walks_follow_the_maze_and_no_question_is_in_two_files(task):
    prompts = []
    for name in maze.SIZES:
        rows = sources.read_rows(task.file(name), [])
        prompts += [row["prompt"] for row in rows]
        for row in rows:
            if "answer" in row:
                *doors, start = row["prompt"].split()
                walk = [start, *re.findall(r"(\d+)\n", row["steps"])]
                for door, (here, there) in zip(doors, pairwise(walk), strict=True):
                    assert maze.LEADS_TO[door][int(here) - 10] == there
                assert row["answer"] == walk[-1]
    questions = [prompt for prompt in prompts if not prompt.startswith("echo")]
    assert len(set(questions)) == len(questions) == 308


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
def test_several_steps_agree_with_trl(task, tmp_path):
    from experiments import beside_trl

    beside_trl.main(5, tmp_path, task.folder, tmp_path / "out")
    results = files.read_json(tmp_path / "out.json")
    for method in "SFT", "DPO", "GRPO":
        assert max(results[method]["grad_norm"]["ours"]) > 0.01
        assert results[method]["loss"]["largest_gap"] < 1e-4
        assert results[method]["weights_apart"] < 0.01


@pytest.mark.slow
def test_the_student_gets_the_rate_that_was_best_on_validation(task, tmp_path, monkeypatch):
    monkeypatch.setitem(r1.DEFAULTS, "batch_size", (4, 4, 4))
    r1_stages.main((0,), 3, tmp_path, task.folder, tmp_path / "out")
    validation = files.read_json(tmp_path / "out.json")["validation"]
    for method, (flag, _) in r1_stages.STUDENT_RATES.items():
        settings = files.read_json(tmp_path / f"{method}-0/settings.json")
        assert validation[method][str(settings[flag])] == max(validation[method].values())
        assert settings["eval_data"] == task.file("test")


@pytest.mark.slow
def test_the_grpo_figures_are_drawn_from_runs(task, tmp_path, monkeypatch):
    monkeypatch.setitem(grpo.DEFAULTS, "batch_size", (2, 2, 2))
    runs = tmp_path / "$\\notmaths$"
    grpo_supervision.main((0,), 2, runs, tmp_path / "modes", (1e-4,), task.folder)
    assert len(files.read_json(tmp_path / "modes.json")["iterative"]["accuracy"][0]) == 3
    grpo_pass_at_k.main([runs / "outcome-0"], rows=2, output=tmp_path / "k")
    passed = files.read_json(tmp_path / "k.json")["after"][0]["Pass@K"]
    assert passed == sorted(passed) and len(passed) == 7
    plot_runs.main(sorted(runs.glob("*-0")), ("reward", "eval_accuracy"), tmp_path / "all.png")
    assert len(list(tmp_path.glob("*.png"))) == 3
    with pytest.raises(common.UserError, match="no run logged rewad"):
        plot_runs.main([runs / "outcome-0"], ("rewad",))


def test_forward_kl_covers_both_modes_and_reverse_kl_picks_one():
    # Forward KL matches the target's moments: a variance of 2.5^2 + 0.6^2, less the grid's edges.
    assert kl_direction.fit(forward=True) == pytest.approx((0, 2.57), abs=0.15)
    assert kl_direction.fit(forward=False) == pytest.approx((2.5, 0.6), abs=0.02)


@pytest.mark.slow
def test_no_run_lies_above_the_exact_frontier(tmp_path):
    dpo_frontier.main((0,), (0.5,), 10, tmp_path / "frontier")
    results = files.read_json(tmp_path / "frontier.json")
    assert [r["method"] for r in results] == list(dpo_frontier.METHODS)
    assert all(0 < r["exact/share_of_best_gain"] <= 1 for r in results)


@pytest.mark.slow
def test_the_sentiment_experiment_follows_its_judge(tiny, tmp_path, monkeypatch):
    def judge(texts):
        return [text.count("3") / 8 for text in texts]

    monkeypatch.setattr(dpo_sentiment, "load_judge", lambda _: judge)
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": f"{i:08b}"} for i in range(256)])
    small = dict(prompts=40, test_prompts=20, new_tokens=6, steps=(5, 20), learning_rate=0.01)
    settings = dpo_sentiment.Settings(data, tiny, output=tmp_path / "out", runs=tmp_path, **small)
    dpo_sentiment.main(settings)
    curves = files.read_json(tmp_path / "out.json")
    for start, _, end in curves.values():
        assert start["kl"] == 0 < end["kl"] and end["reward"] > start["reward"]

    monkeypatch.setattr(common, "completion_states", None)  # a second call computes nothing
    dpo_sentiment.main(settings)
    assert files.read_json(tmp_path / "out.json") == curves


def test_a_curve_is_read_at_the_kl_budget():
    points = [{"kl": 0, "reward": 0.5}, {"kl": 2, "reward": 0.6}, {"kl": 6, "reward": 1.0}]
    assert dpo_sentiment.within_budget(points) == pytest.approx(0.7)
    assert dpo_sentiment.within_budget(points[:2]) == 0.6


@pytest.mark.slow
def test_both_methods_learn_a_plain_preference_at_their_best_rate(tiny, tmp_path):
    rows = [{"prompt": f"{i}?", "chosen": "1 1 1", "rejected": "2"} for i in range(140)]
    train = write_jsonl(tmp_path / "train.jsonl", rows[:100])
    test = write_jsonl(tmp_path / "test.jsonl", rows[100:])
    small = dict(sft_steps=1, tuning_steps=2, steps=4, rates=(1e-6, 1e-3), max_length=32)
    dpo_hh.main(dpo_hh.Settings(train, test, tiny, **small, runs=tmp_path, output=tmp_path / "out"))
    results = files.read_json(tmp_path / "out.json")
    assert results["test pairs"] == 40
    for method in dpo_hh.METHODS:
        assert results[method]["learning_rate"] == 1e-3
        assert results[method]["accuracy"]["mean"] == 1
        assert results[method]["accuracy of the longer reply"]["mean"] == 1


@pytest.mark.slow
def test_the_long_lora_study_scores_bleu_as_sacrebleu_does(tiny, tmp_path):
    rows = [{"mr": f"{i % 3}?", "ref": f"{i} 1 2 3 4"} for i in range(6)]
    data = write_jsonl(tmp_path / "e2e.jsonl", rows)
    places = dict(runs=tmp_path / "runs", output=tmp_path / "out")
    held = write_jsonl(tmp_path / "held.jsonl", [{"mr": "3?", "ref": "3 1 2 3 4"}])
    lora_vs_full.main(lora_vs_full.Settings(data, held, data, tiny, 1, 3, **places))
    results = files.read_json(tmp_path / "out.json")
    assert results["LoRA, rank 4"]["table_7"]["norm_dW"] > 0

    config = lora.Config(tiny, data, lora_r=0, max_steps=25, learning_rate=0.01, eval_size=0)
    config.prompt_column, config.completion_column = "mr", "ref"
    lora.train(replace(config, output_dir=str(tmp_path / "fitted")))
    model = str(tmp_path / "fitted/model")
    bleu, _ = lora_vs_full.scores(np.array(lora_vs_full.counts_by_prompt(data, model)))
    assert 0 < bleu == pytest.approx(lora_e2e.bleu(model, lora_e2e.Settings(data, data)))
