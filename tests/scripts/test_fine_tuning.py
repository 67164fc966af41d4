"""The usual settings of lora.py, dpo.py and tdpo.py, and LoRA under the other scripts."""

import copy
import math
import sys

import peft
import pytest
import torch
import transformers
from helpers import assert_same_run, flags, metrics, run_script, summary, weights, write_jsonl
from torch.testing import assert_close

import common
import dpo
import lora
import r1
import tdpo
from experiments import plot_runs, with_lora
from plumbing import pretrained

each_script = pytest.mark.parametrize("script", [lora, dpo, tdpo], ids=lambda s: s.__name__)


@pytest.fixture
def settings(tiny, tmp_path):
    """Twenty rows, of which eighteen are trained on."""
    prompts = [f"{a}+{b}?" for a in ("0", "1", "2", "3", "10") for b in range(4)]
    rows = [{"prompt": p, "chosen": "3", "rejected": "01", "answer": "3"} for p in prompts]
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    return dict(model=tiny, data=data, batch_size=4, output_dir=str(tmp_path / "out"))


def train(script, settings, **changes):
    config = script.Config(**settings | changes)
    script.train(config)
    return config.output_dir


def rates(run):
    return [record["learning_rate"] for record in metrics(run)]


def transformers_rates(kind, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    scheduler = transformers.get_scheduler(kind, optimizer, 0, steps)
    return [0.01 * scheduler.lr_lambdas[0](step) for step in range(steps)]


@each_script
@pytest.mark.parametrize("kind", ["constant", "linear", "cosine"])
def test_after_the_warm_up_a_schedule_is_that_of_transformers(script, kind, settings):
    schedule = dict(learning_rate=0.01, warmup_steps=2, lr_scheduler_type=kind)
    run = train(script, settings, max_steps=7, eval_size=0, **schedule)
    assert rates(run) == pytest.approx([0.005, 0.01, *transformers_rates(kind, 5)])


@each_script
def test_epochs_give_the_steps_and_a_resume_stretches_the_schedule(script, settings, capsys):
    settings |= dict(learning_rate=0.01, lr_scheduler_type="linear", eval_size=0)
    run = train(script, settings, num_train_epochs=1)
    assert "5 steps of 4 rows come to 1.11 epochs" in capsys.readouterr().out
    train(script, settings, num_train_epochs=2, resume=True)
    expected = transformers_rates("linear", 5) + transformers_rates("linear", 9)[5:]
    assert rates(run) == pytest.approx(expected)


@each_script
def test_weight_decay_shrinks_each_weight_by_the_rate_times_the_decay(script, settings, tmp_path):
    settings |= dict(max_steps=1, learning_rate=0.01) | ({"lora_r": 0} if script is lora else {})
    plain = weights(train(script, settings, output_dir=str(tmp_path / "plain")))
    decayed = weights(train(script, settings, weight_decay=2))
    start = pretrained.load(settings["model"])[0].lm_head.weight
    assert_close(plain["lm_head.weight"] - decayed["lm_head.weight"], 0.02 * start)


@pytest.mark.parametrize("script", [dpo, tdpo], ids=["dpo", "tdpo"])
def test_a_trained_model_is_scored_against_the_one_that_it_started_from(script, settings, tmp_path):
    trained = train(script, settings, max_steps=5)
    settings |= dict(model=f"{trained}/model", max_steps=0, reference=settings["model"])
    scored = train(script, settings, output_dir=str(tmp_path / "scored"))
    assert summary(scored)["after"] == pytest.approx(summary(trained)["after"])
    assert summary(scored)["after"]["rewards/accuracies"] == 1


def test_a_reference_must_share_the_tokenizer(settings, tiny_bytes):
    with pytest.raises(common.UserError, match="differ in tokenizer"):
        train(dpo, settings, reference=tiny_bytes)


def test_pairs_made_by_hand_each_get_their_own_reference_score(tiny):
    policy, _ = pretrained.load(tiny)
    reference = copy.deepcopy(policy).requires_grad_(False)
    pairs = [dpo.Pair([1], [2], [3, 4]), dpo.Pair([5, 6], [7, 7, 7], [0])]
    known = {}
    for batch in [pairs[:1], pairs]:
        figures = dpo.backward(
            policy, reference, batch, known, dpo.Config(beta=1, micro_batch_size=2)
        )
        assert figures["loss"] == pytest.approx(math.log(2))


@each_script
def test_a_merged_model_is_not_trained_in_vain(script, settings):
    model = lora.merge_lora(lora.add_lora(pretrained.load(settings["model"])[0]))
    with pytest.raises(common.UserError, match=r"merge_lora\(model, merged=False\)"):
        script.train(script.Config(**settings), model)


def test_samples_are_headed_before_and_after(settings, capsys):
    train(lora, settings, max_steps=2)
    headings = [line for line in capsys.readouterr().out.splitlines() if "Held-out" in line]
    assert headings == ["Held-out samples, before training:", "Held-out samples, after step 2:"]


def test_loras_demo_runs_with_no_evaluation(tmp_path, monkeypatch):
    monkeypatch.setattr(lora, "TOY_STEPS", 2)
    result = lora.train(lora.Config(max_steps=1, eval_size=0, output_dir=str(tmp_path)))
    assert result["after"] == {} and len(result["runs"]) == 4


def test_r1_zero_alone_pretrains_no_student(tmp_path, monkeypatch):
    monkeypatch.setitem(r1.TOY_PRETRAINING, "max_steps", 2)
    r1.train(r1.Config(stage="zero", max_steps=1, eval_size=0, output_dir=str(tmp_path)))
    assert (tmp_path / "base/model").exists() and not (tmp_path / "student").exists()


def test_runs_are_compared_by_their_results_and_the_flags_that_differ(settings, tmp_path, capsys):
    runs = [tmp_path / "a", tmp_path / "b"]
    for run, rank in zip(runs, [1, 2], strict=True):
        train(lora, settings, max_steps=2, lora_r=rank, output_dir=str(run))
    capsys.readouterr()
    plot_runs.main(runs, output=tmp_path / "both.png")
    _, *lines = capsys.readouterr().out.strip().splitlines()
    losses = {
        when: [f"{summary(run)[when]['loss']:.3f}" for run in runs] for when in ("before", "after")
    }
    assert [line.split() for line in lines] == [
        ["--lora-r", "1", "2"],
        ["loss,", "before", *losses["before"]],
        ["loss,", "after", *losses["after"]],
    ]


# ---- LoRA under another script ----


def through_lora(monkeypatch, *words, **settings):
    monkeypatch.setattr(sys, "argv", ["with_lora.py", *words, *flags(settings)])
    with_lora.main()
    return settings["output_dir"]


@pytest.mark.parametrize("name", with_lora.SCRIPTS)
def test_one_command_is_seeded_resumes_and_leaves_an_adapter(name, settings, tmp_path, monkeypatch):
    settings |= dict(lora_r=2, learning_rate=0.01)
    if name in ("grpo", "r1"):
        (tmp_path / "long.py").write_text("def f(completions):\n    return map(len, completions)\n")
        settings |= dict(reward=f"{tmp_path}/long.py:f", max_completion_length=4)
    if name == "r1":
        settings |= dict(stage="zero")
    whole = through_lora(
        monkeypatch, name, **settings | dict(output_dir=tmp_path / "a", max_steps=4)
    )
    run = through_lora(monkeypatch, name, **settings, max_steps=2)
    through_lora(monkeypatch, resume=True, output_dir=run, max_steps=4)
    assert_same_run(whole, run)

    ids = torch.tensor([[1, 2, 3]])
    base = transformers.AutoModelForCausalLM.from_pretrained(settings["model"])
    untrained = base(ids).logits
    adapted = peft.PeftModel.from_pretrained(base, f"{run}/adapter")(ids).logits
    merged = transformers.AutoModelForCausalLM.from_pretrained(f"{run}/model")(ids).logits
    assert_close(adapted, merged)
    assert not torch.allclose(adapted, untrained, atol=1e-3)


@pytest.mark.slow
def test_two_ranks_sharded_or_not_train_the_same_adapter(settings, tmp_path, monkeypatch):
    settings |= dict(learning_rate=0.01, max_steps=3)
    one = through_lora(monkeypatch, "dpo", **settings)
    for name, more in {"plain": {}, "sharded": {"fsdp": True}}.items():
        two = settings | more | dict(output_dir=tmp_path / name)
        done = run_script(["-m", "experiments.with_lora", "dpo"], two, ranks=2)
        assert done.returncode == 0, done.stderr
        assert_same_run(one, tmp_path / name, tolerance=1e-4)


def test_the_reference_shares_the_frozen_weights_and_no_others(tiny):
    policy = lora.add_lora(pretrained.load(tiny)[0])
    reference = dpo.make_reference(policy, None, dpo.Config())
    for own, theirs in zip(policy.parameters(), reference.parameters(), strict=True):
        assert (own.data_ptr() == theirs.data_ptr()) != own.requires_grad
    assert sum(p.requires_grad for p in policy.parameters()) == 8


# ---- On a model from transformers ----


@pytest.mark.parametrize("target", ["c_attn", "mlp.c_proj", "all-linear"])
def test_transformers_gpt2_is_adapted_as_by_peft_and_saves_as_a_plain_model(target, tmp_path):
    shape = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(shape).eval()
    keys, ids = model.state_dict().keys(), torch.tensor([[1, 5, 2]])
    targets = target if target == "all-linear" else [target]
    settings = peft.LoraConfig(r=2, lora_alpha=6, target_modules=targets, fan_in_fan_out=True)
    theirs = peft.get_peft_model(copy.deepcopy(model), settings).eval()

    lora.add_lora(model, r=2, alpha=6, target_modules=target)
    pairs = []
    for name, update in lora.get_adapter(model).items():
        layer = theirs.base_model.model.get_submodule(name)
        pairs += [(update.A, layer.lora_A.default.weight), (update.B, layer.lora_B.default.weight)]
    for own, other in pairs:
        other.data.copy_(torch.nn.init.normal_(own, std=0.1))
    expected = theirs(ids, labels=ids)
    expected.loss.backward()
    model(ids, labels=ids).loss.backward()
    assert_close([own.grad for own, _ in pairs], [other.grad for _, other in pairs])

    lora.merge_and_unload(model).save_pretrained(tmp_path)
    assert model.state_dict().keys() == keys
    assert_close(model(ids).logits, expected.logits)
    assert_close(type(model).from_pretrained(tmp_path)(ids).logits, expected.logits)
