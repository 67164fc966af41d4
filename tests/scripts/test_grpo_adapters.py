"""grpo.py and r1.py with --lora-r or --adapter."""

from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers
from helpers import assert_same_run, assert_same_update, interrupt, metrics, summary, weights
from launching import linux_only, run_on_ranks, short_run
from safetensors.torch import load_file

import grpo
import lora
import r1
from plumbing import files, pretrained
from plumbing.runs.run import Run

SCRIPTS = {"grpo": grpo, "r1": r1}
ITERATIVE = dict(iterative=True, round_steps=2, reward_steps=2)
IDS = torch.tensor([[1, 2, 3, 4, 0]])

both_scripts = pytest.mark.parametrize("script", SCRIPTS)


@pytest.fixture
def settings(script, request):
    return short_run(script, request) | dict(lora_r=2)


def train(script, settings, ready=None, **changes):
    config = SCRIPTS[script].Config(**settings | changes)
    SCRIPTS[script].train(config, ready)
    return Path(config.output_dir)


@torch.no_grad()
def logits_of(folder):
    model, _ = pretrained.load(str(folder))
    return model.logits(model(IDS))


@torch.no_grad()
def assert_peft_opens(run):
    """PEFT finds the base by the adapter's own word, and then agrees with the merged model."""
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(str(run / "adapter"))
    torch.testing.assert_close(theirs(IDS).logits, logits_of(run / "model"), atol=1e-4, rtol=1e-4)
    with theirs.disable_adapter():
        assert not torch.allclose(theirs(IDS).logits, logits_of(run / "model"), atol=1e-3)

    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "adapter")
    assert tokenizer.encode("1+2?") == pretrained.load_tokenizer(str(run / "model")).encode("1+2?")


@both_scripts
def test_peft_opens_each_adapter_from_another_directory(script, settings, tmp_path, monkeypatch):
    base = Path(settings["model"])
    monkeypatch.chdir(base.parent)
    out = train(script, settings, model=base.name)
    monkeypatch.chdir(tmp_path)

    adapters = sorted(out.rglob("adapter"))
    assert len(adapters) == (6 if script == "r1" else 1)  # r1.py's student has none
    for adapter in adapters:
        assert_peft_opens(adapter.parent)
    start = load_file(base / "model.safetensors")
    changed = [name for name, weight in weights(out).items() if not weight.equal(start[name])]
    assert {name.split(".")[-2] for name in changed} == {"q_proj", "v_proj"}
    assert summary(out)["config"]["learning_rate"] == 1e-3


@pytest.mark.parametrize(
    ("script", "mode", "stage"),
    [("grpo", {}, None), ("grpo", ITERATIVE, None), ("r1", {}, "reasoning-rl")],
)
def test_a_resumed_run_equals_an_unbroken_one(script, mode, stage, settings, tmp_path, monkeypatch):
    settings |= mode | dict(save_steps=1)
    whole = train(script, settings, output_dir=tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, stage, 4)
        train(script, settings)
    assert_same_run(whole, train(script, settings, resume=True))


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [{}, {"fsdp": True}], ids=["whole", "fsdp"])
@pytest.mark.parametrize(("script", "mode"), [("grpo", {}), ("grpo", ITERATIVE), ("r1", {})])
def test_two_ranks_agree_with_one(script, mode, fsdp, settings, tmp_path):
    one = train(script, settings | mode, output_dir=tmp_path / "one")
    run_on_ranks(script, settings | mode | fsdp, 2)
    assert_same_update(one, settings["output_dir"], settings)
    assert_peft_opens(settings["output_dir"])


@pytest.mark.parametrize(("script", "mode", "count"), [("grpo", ITERATIVE, 3), ("r1", {}, 8)])
def test_every_copy_shares_one_frozen_base(script, mode, count, settings, monkeypatch):
    """The policy, reference and reward model, or else five stages' policies and three references.

    Two of those stages go on with the policy of the stage before.
    """
    models = []
    track = Run.track

    def spy(self, **parts):
        adapted = [part for part in parts.values() if isinstance(part, torch.nn.Module)]
        models.extend(getattr(part, "body", part) for part in adapted if lora.get_adapter(part))
        track(self, **parts)

    monkeypatch.setattr(Run, "track", spy)
    train(script, settings | mode)
    layers = [model.layers[0].self_attn.q_proj for model in models]
    assert len(layers) == count
    assert len({layer.weight.data_ptr() for layer in layers}) == 1
    assert len({model.embed_tokens.weight.data_ptr() for model in models}) == 1
    assert len({layer.B.data_ptr() for layer in layers}) == len(set(models)) >= 3


@pytest.mark.parametrize("script", ["grpo"])
def test_each_round_resets_the_references_adapter(script, settings):
    log = metrics(train(script, settings | ITERATIVE))
    assert [record["kl"] == 0 for record in log] == [True, False] * 3


@both_scripts
def test_with_an_adapter_the_reference_is_the_base_and_that_adapter(script, settings, tmp_path):
    settings |= dict(stage="zero") if script == "r1" else {}
    first = train(script, settings, learning_rate=0.02, output_dir=tmp_path / "first")
    del settings["lora_r"]
    second = train(script, settings, adapter=first / "adapter")
    assert metrics(first)[2]["kl"] > 1e-4  # so the adapter is far from its base
    assert metrics(second)[0]["kl"] == 0 < metrics(second)[1]["kl"]
    assert summary(second)["before"] == summary(first)["after"]
    assert_peft_opens(second)


@both_scripts
def test_a_ready_model_gets_the_adapter_too(script, settings, tmp_path):
    settings |= dict(stage="zero") if script == "r1" else {}
    ready, _ = pretrained.load(settings["model"])
    given = train(script, settings, ready, output_dir=tmp_path / "given")
    assert_same_run(given, train(script, settings))


@pytest.mark.parametrize("script", ["r1"])
def test_a_student_can_be_distilled_through_an_adapter(script, settings):
    changes = dict(model=settings["student"], data=settings["general_data"], student=None)
    assert_peft_opens(train(script, settings | changes, stage="distill", general_data=None))


def test_in_r1s_demo_the_adapter_names_the_pretrained_base(tmp_path, monkeypatch):
    monkeypatch.setitem(r1.TOY_PRETRAINING, "max_steps", 3)
    sizes = dict(max_steps=3, batch_size=2, eval_size=1, max_completion_length=4, save_steps=1)
    config = r1.Config(stage="cold-start", lora_r=2, output_dir=str(tmp_path), **sizes)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, "cold-start", 2)
        r1.train(config)
    r1.train(replace(config, resume=True))
    base = files.read_json(tmp_path / "adapter/adapter_config.json")["base_model_name_or_path"]
    assert Path(base) == tmp_path / "base/model"
    assert_peft_opens(tmp_path)
