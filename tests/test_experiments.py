"""Each experiment, at a size that takes seconds."""

import pytest
from helpers import write_jsonl

import common
import grpo
from experiments import (
    dpo_frontier,
    dpo_sentiment,
    grpo_pass_at_k,
    grpo_supervision,
    kl_direction,
    plot_runs,
)
from plumbing import files


def test_majority_and_pass_by_hand():
    answers = [1, 2, 2, "", "", "", 1, 3]
    assert grpo_pass_at_k.majority_and_pass(answers, 1, 1) == (0.25, 0.25)
    assert grpo_pass_at_k.majority_and_pass(answers, 1, 4) == (0.5, 1.0)


@pytest.mark.slow
def test_the_grpo_figures_are_drawn_from_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(grpo, "TOY_STEPS", 5)
    for key in "batch_size", "eval_size", "max_completion_length":
        monkeypatch.setitem(grpo.DEFAULTS, key, (2, 2, 2))
    runs = tmp_path / "$\\notmaths$"
    grpo_supervision.main((0,), 2, runs, tmp_path / "modes")
    assert len(files.read_json(tmp_path / "modes.json")["iterative"]["accuracy"][0]) == 3
    grpo_pass_at_k.main([runs / "outcome-0"], rows=2, output=tmp_path / "k")
    passed = files.read_json(tmp_path / "k.json")["after"][0]["Pass@K"]
    assert passed == sorted(passed) and len(passed) == 7
    plot_runs.main(sorted(runs.iterdir()), ("reward", "eval_accuracy"), tmp_path / "all.png")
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
    dpo_sentiment.main(dpo_sentiment.Settings(data, tiny, output=tmp_path / "out", **small))
    for start, _, end in files.read_json(tmp_path / "out.json").values():
        assert start["kl"] == 0 < end["kl"] and end["reward"] > start["reward"]
