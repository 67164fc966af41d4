"""The usual settings of lora.py, dpo.py and tdpo.py, and their --lora-r."""

import copy
import math
from pathlib import Path

import peft
import pytest
import torch
import transformers
from helpers import assert_same_run, metrics, run_script, summary, weights, write_jsonl
from torch.testing import assert_close

import common
import dpo
import lora
import r1
import tdpo
from experiments import plot_runs
from plumbing import pretrained
from plumbing.runs import plots

each_script = pytest.mark.parametrize("script", [lora, dpo, tdpo], ids=lambda s: s.__name__)
each_twin = pytest.mark.parametrize("script", [dpo, tdpo], ids=["dpo", "tdpo"])


@pytest.fixture
def settings(tiny, tmp_path):
    """Twenty rows, some of which are held out."""
    prompts = [f"{a}+{b}?" for a in ("0", "1", "2", "3", "10") for b in range(4)]
    rows = [{"prompt": p, "chosen": "3", "rejected": "01", "answer": "3"} for p in prompts]
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    return dict(model=tiny, data=data, batch_size=4, output_dir=str(tmp_path / "out"))


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """Drawing one takes longer than these runs do."""
    monkeypatch.setattr(plots, "curves", lambda *arguments: None)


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
def test_epochs_give_the_steps_and_a_resume_stretches_them(script, settings, tmp_path, capsys):
    settings |= dict(learning_rate=0.01, lr_scheduler_type="linear", eval_size=0)
    rows = [{"prompt": "0?", "chosen": "3", "rejected": "01", "answer": "3"}]
    settings["eval_data"] = write_jsonl(tmp_path / "test.jsonl", rows)  # so all 20 are trained on
    run = train(script, settings, num_train_epochs=0.9)
    assert "5 steps of 4 rows come to 1 epochs" in capsys.readouterr().out
    train(script, settings, num_train_epochs=1.7, resume=True)
    expected = transformers_rates("linear", 5) + transformers_rates("linear", 9)[5:]
    assert rates(run) == pytest.approx(expected)


@pytest.mark.parametrize(("script", "family"), [(lora, "gpt2"), (dpo, "qwen2"), (tdpo, "qwen3")])
def test_weight_decay_shrinks_what_transformers_does(script, family, settings, tmp_path):
    model = common.Transformer(common.ModelConfig(9, 16, 32, 1, 2, model_type=family))
    pretrained.save(model, pretrained.load_tokenizer(settings["model"]), tmp_path / "base/model")
    settings |= dict(model=str(tmp_path / "base/model"), lora_r=0, eval_size=0)
    settings |= dict(max_steps=1, learning_rate=0.01)
    plain = weights(train(script, settings, output_dir=str(tmp_path / "plain")))
    decayed = weights(train(script, settings, weight_decay=2))

    theirs = transformers.AutoModelForCausalLM.from_pretrained(settings["model"])
    names = transformers.Trainer.get_decay_parameter_names(None, theirs)
    for name, start in weights(tmp_path / "base").items():
        assert_close(plain[name] - decayed[name], 0.02 * start * (name in names), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("script", "function"), [(dpo, "pair_logps"), (tdpo, "score"), (lora, "target_loss")]
)
def test_evaluation_follows_an_edit_to_the_scoring(script, function, tiny, monkeypatch):
    if script is lora:
        rows = [[lora.Span([1, 2], [3, 8], [True, True])], [lora.Span([4], [8], [True])]]
    else:
        rows = [script.Pair([1, 2], [3, 8], [0, 1, 8]), script.Pair([4], [8], [5, 8])]

    def losses():
        """On the same rows and weights: that of the evaluation after step 1, and of step 2."""
        run = common.Run()
        config = script.Config(max_steps=2, eval_steps=1, batch_size=2, learning_rate=0.01)
        getattr(script, script.__name__)(*pretrained.load(tiny), rows, rows, config, run)
        return run.history[0]["eval_loss"], run.history[1]["loss"]

    unedited, _ = losses()
    original = getattr(script, function)
    monkeypatch.setattr(script, function, lambda *arguments: 3 * original(*arguments))
    held_out, trained = losses()
    assert held_out == pytest.approx(trained, abs=1e-5)
    assert held_out != pytest.approx(unedited, abs=1e-3)


@each_twin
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


# ---- --lora-r ----


@each_script
def test_an_adapter_opens_in_peft_from_any_directory(script, settings, tmp_path, monkeypatch):
    base = Path(settings["model"])
    monkeypatch.chdir(base.parent)
    run = train(script, settings, model=base.name, lora_r=2, max_steps=3, learning_rate=0.01)
    monkeypatch.chdir(tmp_path)

    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{run}/adapter")
    ids = tokenizer("1+2?", return_tensors="pt").input_ids
    assert ids.tolist() == [[1, 4, 2, 5]]
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(f"{run}/adapter")(ids).logits
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert_close(adapted, load(f"{run}/model")(ids).logits)
    assert not torch.allclose(adapted, load(base)(ids).logits, atol=1e-3)


@each_twin
@pytest.mark.parametrize("sft_steps", [0, 2])
def test_a_run_with_an_adapter_resumes(script, sft_steps, settings, tmp_path):
    settings |= dict(lora_r=2, sft_steps=sft_steps)
    whole = train(script, settings, max_steps=4, output_dir=str(tmp_path / "whole"))
    train(script, settings, max_steps=2)
    assert_same_run(whole, train(script, settings, max_steps=4, resume=True))


@pytest.mark.slow
@each_twin
@pytest.mark.parametrize("more", [{}, {"fsdp": True}], ids=["plain", "fsdp"])
def test_two_ranks_train_the_same_adapter(script, more, settings, tmp_path):
    settings |= dict(lora_r=2, sft_steps=2, max_steps=3, micro_batch_size=1, batch_size=3)
    one = train(script, settings, output_dir=str(tmp_path / "one"))
    done = run_script(f"{script.__name__}.py", settings | more, ranks=2)
    assert done.returncode == 0, done.stderr
    assert_same_run(one, settings["output_dir"], tolerance=1e-4)


@each_twin
def test_the_reference_shares_the_frozen_weights_and_no_others(script, settings, monkeypatch):
    models = []
    monkeypatch.setattr(script, "evaluate", lambda *arguments: models.append(arguments[:2]))
    train(script, settings, lora_r=2, max_steps=1)
    policy, reference = models[-1]
    for own, theirs in zip(policy.parameters(), reference.parameters(), strict=True):
        assert (own.data_ptr() == theirs.data_ptr()) != own.requires_grad
    assert sum(p.requires_grad for p in policy.parameters()) == 8


@each_twin
def test_a_given_adapter_is_part_of_the_reference(script, settings, tmp_path):
    sft = train(lora, settings, max_steps=5, learning_rate=0.01, output_dir=str(tmp_path / "sft"))
    settings |= dict(max_steps=1)
    [first] = metrics(train(script, settings, adapter=f"{sft}/adapter"))
    [merged] = metrics(train(script, settings, model=f"{sft}/model", output_dir=f"{sft}-merged"))
    assert first["loss"] == pytest.approx(math.log(2))
    assert first["logps/chosen"] == pytest.approx(merged["logps/chosen"], abs=1e-5)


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
