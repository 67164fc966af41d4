"""instructgpt.py as it is run: stages, rows, ranks, resuming and mistakes."""

from dataclasses import replace
from statistics import fmean

import pytest
from helpers import (
    assert_same_run,
    assert_same_update,
    interrupt,
    run_script,
    snippets,
    summary,
    write_jsonl,
)

import common
import instructgpt
import lora
from experiments import instructgpt_pairs, instructgpt_size, instructgpt_tax
from instructgpt import Config, train
from plumbing import files, pretrained
from plumbing.models.tokenizer import byte_tokenizer


@pytest.fixture(scope="module")
def settings(instructgpt_settings):
    return instructgpt_settings


@pytest.fixture(scope="module")
def whole(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    train(Config(**settings, output_dir=str(folder)))
    return folder


def test_the_summary_has_every_stage(whole):
    result = summary(whole)
    assert [*result["stages"]] == ["base", "sft", "rm", "ppo"]
    assert (
        result["before"] == result["stages"]["base"] != result["stages"]["ppo"] == result["after"]
    )
    assert result["stages"]["sft"]["kl"] == 0
    assert {"reward", "win_rate", "pretrain_loss"} <= result["after"].keys()


def test_the_stages_run_one_by_one_give_the_same_policy(settings, whole, tmp_path):
    config = Config(**settings)
    train(replace(config, stage="sft", output_dir=f"{tmp_path}/sft"))
    config.model = f"{tmp_path}/sft/model"
    train(replace(config, stage="rm", output_dir=f"{tmp_path}/rm"))
    config.reward_model, config.data = f"{tmp_path}/rm/model", config.ppo_data
    train(replace(config, stage="ppo", ppo_data=None, output_dir=f"{tmp_path}/ppo"))
    assert_same_run(tmp_path / "ppo", whole / "ppo")


@pytest.mark.slow
def test_two_ranks_and_small_micro_batches_change_nothing(settings, whole, tmp_path):
    changes = {"output_dir": tmp_path, "micro_batch_size": 1}
    done = run_script("instructgpt.py", settings | changes, ranks=2)
    assert done.returncode == 0, done.stderr
    assert_same_update(tmp_path, whole, settings)


@pytest.mark.parametrize("stage", instructgpt.STAGES)
def test_a_killed_run_resumes_in_its_stage(settings, whole, tmp_path, monkeypatch, stage):
    config = Config(**settings, output_dir=str(tmp_path))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, stage, 3)
        train(config)
    with pytest.raises(common.UserError, match="already holds a run"):
        train(config)
    train(replace(config, resume=True))
    assert_same_run(tmp_path, whole)


def test_a_run_that_only_evaluated_can_be_resumed_in_full(settings, whole, tmp_path):
    train(Config(**settings | {"max_steps": 0}, output_dir=str(tmp_path)))
    train(Config(**settings, output_dir=str(tmp_path), resume=True))
    assert_same_run(tmp_path, whole)


def test_demonstrations_have_a_mean_reward_of_zero_once_reloaded(settings, whole):
    model, tokenizer = instructgpt.load_reward_model(str(whole / "rm" / "model"))
    config = Config(**settings)
    rows, tests = instructgpt.read_data(instructgpt.check(config)[1], tokenizer, config)
    texts = [(tokenizer.decode(r.prompt), tokenizer.decode(r.replies[0])) for r in rows["sft"]]
    rewards = [model.score(tokenizer, *pair) for pair in texts]
    assert fmean(rewards) == pytest.approx(0, abs=1e-6) and max(rewards) > 1e-3
    seen, unseen = (
        {str(r.prompt) for k in instructgpt.STAGES for r in x[k]} for x in (rows, tests)
    )
    assert unseen and not seen & unseen


def test_the_docs_example_scores_text(whole, capsys):
    exec(snippets("instructgpt.md")[0].replace("runs/instructgpt-demo", str(whole)), {})
    assert float(capsys.readouterr().out) != 0


def test_with_lora_only_adapters_train_and_the_head_is_saved(settings, tiny, tmp_path):
    model = lora.add_lora(pretrained.load(tiny)[0], r=2)
    train(Config(**settings, output_dir=str(tmp_path)), model)
    base, after = pretrained.load(tiny)[0], pretrained.load(str(tmp_path / "model"))[0]
    changed = [n for n, p in after.named_parameters() if not p.equal(base.get_parameter(n))]
    assert {name.split(".")[-2] for name in changed} == {"q_proj", "v_proj"}
    assert instructgpt.load_reward_model(str(tmp_path / "rm" / "model"))[0].head.weight.any()


USER, ASSISTANT = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "a"}
HUMAN, GPT = {"from": "human", "value": "Hi"}, {"from": "gpt", "value": "a"}
CHAT, HH = "User: Hi\n\nAssistant:", "\n\nHuman: Hi\n\nAssistant:"


@pytest.mark.parametrize(
    ("row", "prompt", "replies"),
    [
        ({"prompt": "Hi", "completion": "a"}, "Hi", ["a"]),
        ({"instruction": "Hi", "context": "", "response": "a"}, CHAT, [" a"]),
        ({"messages": [USER, ASSISTANT]}, CHAT, [" a"]),
        ({"messages": [USER]}, CHAT, []),
        ({"conversations": [HUMAN, GPT]}, CHAT, [" a"]),
        ({"conversations": [HUMAN], "chosen": GPT, "rejected": "b"}, CHAT, [" a", " b"]),
        ({"problem": "Hi", "solution": "a"}, CHAT, [" a"]),
        ({"prompt": "1 - 1", "completion": 0}, "1 - 1", ["0"]),
        ({"prompt": [USER], "chosen": [ASSISTANT], "rejected": "b"}, CHAT, [" a", " b"]),
        ({"chosen": f"{HH} a", "rejected": f"{HH} b"}, CHAT, [" a", " b"]),
        ({"prompt": HH, "chosen": " a", "rejected": " b"}, HH, [" a", " b"]),
        ({"prompt": "Hi", "responses": ["a", "", "c"], "scores": [1, 2, "3"]}, "Hi", ["c", "a"]),
    ],
)
def test_row_layouts(row, prompt, replies):
    tokenizer = byte_tokenizer()
    example = instructgpt.encode_row(row, "sft", tokenizer)
    assert tokenizer.decode(example.prompt) == prompt
    expected = [f"{text}<|end|>" for text in replies]
    assert [tokenizer.decode(ids, control=True) for ids in example.replies] == expected


def test_rankings_with_no_pair_are_counted_and_skipped(tmp_path, capsys):
    rows = [{"responses": ["a"]}, {"responses": ["a", "b"], "scores": [1, 1]}]
    rows = [{"prompt": "p"} | row for row in [*rows, {"responses": ["a", "b"]}]]
    source, config = write_jsonl(tmp_path / "a.jsonl", rows), Config(max_length=9)
    assert len(instructgpt.read_examples(source, "rm", byte_tokenizer(), config)) == 1
    assert "2 skipped for one response or only ties" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rm_data": None, "ppo_data": None}, "missing --rm-data and --ppo-data"),
        ({"stage": "ppo"}, "no --reward-model: --stage rm makes one"),
        ({"reward_model": "{whole}/model"}, "holds no trained reward model"),
        ({"reward_model": "{whole}/rm/model", "model": "{tiny_bytes}"}, "differ in tokenizer"),
        ({"rm_data": "{sft_data}"}, "row 1: no column responses or chosen"),
        ({"data": "{sft_data}"}, "--data is for a single --stage"),
        ({"max_length": 6}, "no room to reply in --max-length 6"),
        ({"beta": -1.0}, "--beta cannot be -1"),
    ],
)
def test_mistakes_are_named_before_any_stage(
    settings, whole, tiny_bytes, tmp_path, changes, message
):
    names = settings | {"whole": whole, "tiny_bytes": tiny_bytes}
    changes = {k: v.format(**names) if isinstance(v, str) else v for k, v in changes.items()}
    with pytest.raises(common.UserError, match=message):
        train(Config(**settings | changes, output_dir=str(tmp_path)))
    assert not [*tmp_path.iterdir()]


def test_a_head_that_was_never_trained_is_refused(settings, tmp_path):
    train(Config(**settings | {"max_steps": 0}, stage="rm", output_dir=str(tmp_path)))
    with pytest.raises(common.UserError, match="holds no trained reward model"):
        instructgpt.load_reward_model(str(tmp_path / "model"))


def make_less(folder, make_toy=instructgpt.make_toy):
    make_toy(folder)
    for file in folder.glob("*.jsonl"):
        file.write_text("\n".join(file.read_text().splitlines()[:50]))


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(instructgpt, "TOY_STEPS", 2)
        patch.setattr(instructgpt, "make_toy", make_less)
        train(Config(max_steps=2, batch_size=4, eval_size=4, output_dir=str(folder)))
    return folder


def test_the_toy_runs_ppo_twice_from_one_start(toy):
    plain, mixed = summary(toy / "ppo"), summary(toy / "ppo-ptx")
    assert plain["before"] == mixed["before"] and "judge" in plain["after"]
    assert mixed["after"]["pretrain_loss"] < plain["after"]["pretrain_loss"]


def test_the_demo_prepares_what_ppo_alone_needs(tmp_path, monkeypatch):
    monkeypatch.setattr(instructgpt, "TOY_STEPS", 2)
    monkeypatch.setattr(instructgpt, "make_toy", make_less)
    result = train(Config(stage="ppo", max_steps=2, batch_size=4, output_dir=str(tmp_path)))
    assert list(result["stages"]) == ["sft", "rm", "ppo", "ppo-ptx"]
    assert result["before"]["kl"] == 0 != result["after"]["kl"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3), ids="seed{}".format)
def test_no_arguments_shows_alignment_and_its_tax(tmp_path, seed):
    done = run_script("instructgpt.py", {"seed": seed, "output_dir": tmp_path}, timeout=900)
    assert done.returncode == 0, done.stderr
    base, sft, _, ppo, ptx = summary(tmp_path)["stages"].values()
    assert base["judge"] < sft["judge"] < ppo["judge"] and ppo["win_rate"] >= 0.65
    for start in base, sft:
        tax, rest = (run["pretrain_loss"] - start["pretrain_loss"] for run in (ppo, ptx))
        assert tax > 0 and rest <= tax / 2


def test_the_experiments_run_from_a_toy_run(toy, tmp_path):
    instructgpt_tax.main(toy, (0, 1), (0.5,), 1, tmp_path / "tax")
    plain, mixed = files.read_json(tmp_path / "tax.json")["PPO-ptx, by gamma"].values()
    assert mixed["pretrain_loss"] < plain["pretrain_loss"]
    instructgpt_pairs.main(toy, (1,), tmp_path / "pairs")
    [together], [shuffled] = files.read_json(tmp_path / "pairs.json").values()
    assert together["passes"] < shuffled["passes"]
    instructgpt_size.main(toy, 1, tmp_path / "size.json")
    small, large = files.read_json(tmp_path / "size.json").values()
    assert large["params"] > 10 * small["params"]
