"""dpo.py and tdpo.py from flags and files to their output folders."""

import math
import shutil

import pytest
import torch
from helpers import ROOT, assert_same_run, metrics, run_script, summary, weights, write_jsonl

import common
import dpo
import tdpo
from plumbing import data, pretrained
from plumbing.models.tokenizer import Tokenizer, byte_tokenizer


@pytest.fixture(params=[dpo, tdpo], ids=["dpo", "tdpo"])
def script(request):
    return request.param


@pytest.fixture
def settings(tiny, tmp_path):
    prompts = [f"{a}+{b}?" for a in range(4) for b in range(3)]
    rows = [
        {"prompt": p, "chosen": "3" * (1 + i % 3), "rejected": "01"} for i, p in enumerate(prompts)
    ]
    files = dict(model=tiny, data=write_jsonl(tmp_path / "pairs.jsonl", rows))
    short = dict(max_steps=6, batch_size=5, learning_rate=3e-3, eval_steps=3, sample_length=8)
    return files | short | dict(output_dir=str(tmp_path / "out"))


def train(script, settings, **changes):
    config = script.Config(**settings | changes)
    script.train(config)
    return config.output_dir


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


def read(tmp_path, rows, max_length=100, template=None):
    plain = byte_tokenizer()
    tokenizer = Tokenizer(plain.spec, plain.settings | {"chat_template": template})
    reader = data.Pairs(tokenizer, max_length, make=dpo.Pair)
    pairs = reader.read(write_jsonl(tmp_path / "rows.jsonl", rows)).rows
    return [tuple(tokenizer.decode(ids, control=True) for ids in pair[:3]) for pair in pairs]


TALK = [user("Hi"), bot("Hello"), user("Ok?")]
HH = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Ok?\n\nAssistant:"
SHAREGPT = [{"from": {"user": "human"}.get(t["role"], "gpt"), "value": t["content"]} for t in TALK]
LAYOUTS = {
    "strings": dict(Prompt=TALK, Chosen="I am", Rejected="I ache"),
    "messages": dict(prompt=TALK, chosen=[bot("I am")], rejected=[bot("I ache")]),
    "whole": dict(chosen=[*TALK, bot("I am")], rejected=[*TALK, bot("I ache")]),
    "both": dict(prompt="Hi", chosen=[*TALK, bot("I am")], rejected=[*TALK, bot("I ache")]),
    "going on": dict(
        prompt="Hi", chosen=[*TALK[1:], bot("I am")], rejected=[*TALK[1:], bot("I ache")]
    ),
    "sharegpt": dict(
        conversations=SHAREGPT, chosen={"from": "gpt", "value": "I am"}, rejected="I ache"
    ),
    "hh-rlhf": dict(chosen=HH + " I am", rejected=HH + " I ache"),
}
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}a:{% endif %}"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_pair(tmp_path, layout):
    prompt = "u:Hi<|end|>a:Hello<|end|>u:Ok?<|end|>a:"
    expected = [(prompt, "I am<|end|>", "I ache<|end|>")]
    assert read(tmp_path, [LAYOUTS[layout]], template=TEMPLATE) == expected
    transcript = (
        HH if layout == "hh-rlhf" else "User: Hi\n\nAssistant: Hello\n\nUser: Ok?\n\nAssistant:"
    )
    assert read(tmp_path, [LAYOUTS[layout]]) == [(transcript, " I am<|end|>", " I ache<|end|>")]


def test_plain_text_stays_as_typed(tmp_path):
    row = dict(prompt="Answer: ", chosen="007", rejected=7)
    assert read(tmp_path, [row]) == [("Answer: ", "007<|end|>", "7<|end|>")]
    row = dict(chosen="It is hot", rejected="It is hazy")
    assert read(tmp_path, [row]) == [("It is", " hot<|end|>", " hazy<|end|>")]


def test_a_prompt_is_never_lost_in_silence(tmp_path):
    replies = dict(chosen="The one", rejected="The other")
    rows = [dict(instruction="Pick.", input="1 or 2"), dict(system="Be brief.", input="Pick.")]
    prompts = [
        pair[0] for pair in read(tmp_path, [row | replies for row in [*rows, {"prompt": ""}]])
    ]
    assert prompts == ["Pick.\n\n1 or 2", "Be brief.\n\nPick."]
    with pytest.raises(common.UserError, match="most rows lack a prompt"):
        read(tmp_path, [replies] + [dict(ask="Pick.", chosen="One", rejected="Two")] * 10)
    with pytest.raises(common.UserError, match="no assistant's turn"):
        read(tmp_path, [dict(chosen=TALK, rejected=TALK)])


def test_unusable_pairs_are_counted_in_the_output(tmp_path, capsys):
    rows = [
        dict(prompt="ab", chosen="x" * 20, rejected="y"),
        dict(prompt="p" * 10, chosen="x", rejected="y"),
        dict(prompt="ab", chosen="x" * 9, rejected="x" * 8),
        dict(prompt="ab", chosen="x", rejected="x"),
        dict(prompt="ab", chosen="x", rejected=" "),
        dict(prompt="ab", chosen=None, rejected="y"),
        dict(chosen="Yes", rejected="Yonder"),
        dict(chosen=[user("a"), bot("x")], rejected=[user("b"), bot("y")]),
    ]
    assert read(tmp_path, rows, max_length=8) == [("ab", "xxxxxx", "y<|end|>")]
    printed = capsys.readouterr().out
    assert "skipped 7 of 8 rows" in printed
    assert "1 cut to --max-length 8 (row 1)" in printed
    assert "2 skipped for no difference that fits in --max-length 8 (rows 2, 3)" in printed
    assert "1 skipped for identical replies (row 4)" in printed
    assert "1 skipped for an empty reply (row 5)" in printed
    assert "1 skipped for nothing under chosen and rejected (row 6)" in printed
    assert "1 skipped for no prompt column, which earlier rows have (row 7)" in printed
    assert "1 skipped for no common prompt (row 8)" in printed
    with pytest.raises(common.UserError, match="all rows skipped: 1 skipped for identical"):
        read(tmp_path, rows[3:4])


def test_held_out_prompts_are_never_trained_on(script, tiny_bytes, tmp_path, monkeypatch):
    given, loop = [], getattr(script, script.__name__)

    def spy(policy, tokenizer, pairs, held_out, *rest):
        given.extend([pairs, held_out])
        loop(policy, tokenizer, pairs, held_out, *rest)

    monkeypatch.setattr(script, script.__name__, spy)
    rows = [{"prompt": f"{i % 50}?", "chosen": str(i), "rejected": "no"} for i in range(200)]
    file = write_jsonl(tmp_path / "pairs.jsonl", rows)
    script.train(script.Config(tiny_bytes, file, max_steps=0, output_dir=str(tmp_path / "out")))
    kept, held = given
    assert len(kept) + len(held) == 200 and 8 <= len(held) <= 40
    assert not {str(p.prompt) for p in kept} & {str(p.prompt) for p in held}


@pytest.mark.parametrize("sft_steps", [0, 5])
def test_a_run_starts_at_ln_2_and_learns(script, settings, sft_steps):
    out = train(script, settings, sft_steps=sft_steps, sft_learning_rate=0.01)
    first, before, after = metrics(out)[0], summary(out)["before"], summary(out)["after"]
    assert [first["loss"], before["loss"]] == pytest.approx([math.log(2)] * 2)
    assert (before["rewards/accuracies"], after["rewards/accuracies"]) == (0.5, 1)
    assert before["sequential_kl/chosen"] == 0 < after["sequential_kl/chosen"]
    assert after["loss"] < 0.6 and 0 < after["entropy"] < math.log(9) + 0.5
    assert (first["logps/chosen"] > -5) == bool(sft_steps)


def test_the_dropout_that_a_config_asks_for_stays_off(script, settings, tmp_path):
    dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.1)
    shape = common.ModelConfig(257, 16, 32, 1, 2, model_type="gpt2", other=dropout)
    pretrained.save(common.Transformer(shape), byte_tokenizer(), tmp_path / "gpt2")
    [first] = metrics(train(script, settings, model=str(tmp_path / "gpt2"), max_steps=1))
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_tdpo2_with_alpha_0_is_dpo(settings, tmp_path):
    a, b = train(dpo, settings), train(tdpo, settings, alpha=0, output_dir=str(tmp_path / "b"))
    for ours, theirs in zip(metrics(a), metrics(b), strict=True):
        assert ours == pytest.approx({key: theirs[key] for key in ours}, abs=1e-4)
    torch.testing.assert_close(weights(a), weights(b), atol=1e-4, rtol=0)


def test_a_ready_model_is_its_own_reference(script, settings, tiny):
    model, _ = pretrained.load(tiny)
    model.lm_head.weight.data.mul_(2)  # as a trained adapter would have changed it
    model.layers.requires_grad_(False)
    script.train(script.Config(**settings), model)
    assert metrics(settings["output_dir"])[0]["loss"] == pytest.approx(math.log(2))


@pytest.mark.parametrize("sft_steps", [0, 2])
def test_a_resumed_run_equals_an_unbroken_one(script, settings, tmp_path, sft_steps):
    settings |= dict(sft_steps=sft_steps, sft_learning_rate=0.01)
    whole = train(script, settings, output_dir=str(tmp_path / "whole"))
    train(script, settings, max_steps=2)
    assert_same_run(whole, train(script, settings, resume=True))


@pytest.mark.slow
def test_ranks_and_micro_batches_do_not_change_the_run(script, settings, tmp_path):
    tests = [{"prompt": f"{i}?", "chosen": "3" * (1 + i), "rejected": "01"} for i in range(5)]
    settings |= dict(sft_steps=2, eval_data=write_jsonl(tmp_path / "tests.jsonl", tests))
    one = train(script, settings, output_dir=str(tmp_path / "one"))
    for name in f"{script.__name__}.py", "common.py":  # with plumbing/, no other script is needed
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "plumbing", tmp_path / "plumbing")
    done = run_script(f"{script.__name__}.py", settings | dict(micro_batch_size=2), 2, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert_same_run(one, settings["output_dir"], tolerance=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(beta=0.0), "--beta cannot be 0"),
        (dict(beta=-0.1), "--beta cannot be -0.1"),
        (dict(bf16_base=True), "--bf16-base is for an adapter"),
        (dict(max_length=3), "all rows skipped: .* no difference that fits"),
        (dict(rows=[{"prompt": "1", "chosen": "2"}]), "row 1: no column chosen and rejected"),
        (dict(rows=[{"chosen": "2", "rejected": "1"}]), "no common prompt|lack a prompt"),
    ],
)
def test_a_mistake_is_named_before_training(script, settings, tmp_path, changes, message):
    if "rows" in changes:
        changes = dict(data=write_jsonl(tmp_path / "rows.jsonl", changes["rows"]))
    with pytest.raises(common.UserError, match=message):
        train(script, settings, **changes)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2], ids="seed{}".format)
def test_no_arguments_shows_both_papers_claims(tmp_path, seed):
    for name in "dpo", "tdpo":
        done = run_script(f"{name}.py", dict(seed=seed, output_dir=tmp_path / name), 1, timeout=600)
        assert done.returncode == 0, done.stderr
    plain, token_level = (summary(tmp_path / name)["after"] for name in ("dpo", "tdpo"))
    assert plain["exact/share_of_best_gain"] >= 0.95
    for key in "sequential_kl/chosen", "sequential_kl/rejected":
        assert token_level[key] < plain[key]
    for key in "entropy", "exact/entropy":
        assert token_level[key] > plain[key]
