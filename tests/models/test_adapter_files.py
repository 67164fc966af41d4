"""Adapters in PEFT's format, against PEFT."""

import copy

import peft
import pytest
import torch
import transformers
from test_model import FAMILIES

import common
import lora
from plumbing import files, pretrained
from plumbing.models import adapters
from plumbing.models.tokenizer import byte_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IDS = torch.arange(20)[None]


def make_base(family, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(FAMILIES[family]())
    model.save_pretrained(folder)
    files.write_json(folder / "tokenizer.json", byte_tokenizer().spec)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def trained(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


def make_adapter(family, folder, **settings):
    base = make_base(family, folder / "base")
    theirs = trained(peft.get_peft_model(base, peft.LoraConfig(r=2, **settings)))
    theirs.save_pretrained(folder / "adapter")
    return theirs(IDS).logits


def edit(folder, **changes):
    file = folder / "adapter" / "adapter_config.json"
    files.write_json(file, files.read_json(file) | changes)


def adapted(folder):
    model, _ = pretrained.load(str(folder / "base"))
    return lora.set_adapter(model, lora.read_adapter(model, folder / "adapter"))


@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_on_the_head_loads_and_is_saved_tied_or_not(family, tmp_path):
    expected = make_adapter(family, tmp_path, target_modules=["lm_head", "c_attn", "q_proj"])
    lazy, tokenizer = pretrained.load(str(tmp_path / "base"), lazy=True)
    assert "lm_head" in lora.read_adapter(lazy, tmp_path / "adapter")
    model = adapted(tmp_path)
    torch.testing.assert_close(model.logits(model(IDS)), expected)

    pretrained.save(model, tokenizer, tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert not merged.config.tie_word_embeddings
    torch.testing.assert_close(merged(IDS).logits, expected)
    adapters.save_adapter(model, tmp_path / "back", "base")
    back = peft.PeftModel.from_pretrained(make_base(family, tmp_path / "base"), tmp_path / "back")
    torch.testing.assert_close(back(IDS).logits, expected)


def test_an_adapter_that_brings_another_head_is_refused(tmp_path):
    make_adapter("qwen3", tmp_path, target_modules=["lm_head"])
    model, _ = pretrained.load(str(tmp_path / "base"))
    model.lm_head.weight.data[3] += 1
    with pytest.raises(common.UserError, match="lm_head that it holds does not fit"):
        lora.read_adapter(model, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("made", "edited"),
    [
        (dict(target_modules=r".*\.1\..*_proj"), {}),
        (dict(target_modules="all-linear"), dict(target_modules="all-linear")),
        (dict(init_lora_weights="gaussian", alpha_pattern={"v_proj": 3}), {}),
        (dict(init_lora_weights="orthogonal", rank_pattern={"v_proj": 4}), {}),
    ],
)
def test_settings_that_we_follow_give_pefts_logits(made, edited, tmp_path):
    expected = make_adapter("llama3", tmp_path, **made)
    edit(tmp_path, **edited)
    model = adapted(tmp_path)
    torch.testing.assert_close(model.logits(model(IDS)), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(init_lora_weights="OLoRA"), "OLoRA as init_lora_weights"),
        (dict(init_lora_weights="loftq"), "loftq as init_lora_weights"),
        (dict(bias="all"), "uses bias"),
        (dict(a_setting_of_next_year=True), "uses a_setting_of_next_year"),
        (dict(target_modules=["q_proj"]), "v_proj, which is not in its target_modules"),
    ],
)
def test_other_settings_are_refused_by_name(changes, message, tmp_path):
    make_adapter("llama3", tmp_path)
    edit(tmp_path, **changes)
    with pytest.raises(common.UserError, match=message):
        adapted(tmp_path)


def test_an_adapter_given_as_the_model_names_its_base_and_the_flag(tmp_path):
    make_adapter("llama3", tmp_path)
    with pytest.raises(common.UserError, match="--model .*base --adapter .*adapter"):
        pretrained.load(str(tmp_path / "adapter"))


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gpt2", ["all-linear"]),
        ("gpt2", ["mlp.c_proj"]),  # and not attn.c_proj
        ("llama3", ["q_proj", "lm_head"]),
        ("qwen2", ["0.mlp.down_proj"]),
    ],
)
def test_an_adapter_on_a_transformers_model_loads_in_peft(family, targets, tmp_path):
    base = make_base(family, tmp_path / "base")
    model = trained(lora.add_lora(copy.deepcopy(base), 2, 4, target_modules=targets))
    expected = model(IDS).logits
    assert (expected - base(IDS).logits).abs().max() > 0.01
    adapters.save_adapter(model, tmp_path / "adapter", str(tmp_path / "base"))
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(theirs(IDS).logits, expected)
    ours = adapted(tmp_path)
    torch.testing.assert_close(ours.logits(ours(IDS)), expected)
