"""Reward models in files, against AutoModelForSequenceClassification and TRL."""

import datasets
import pytest
import torch
import transformers
import trl
from helpers import ROOT
from safetensors.torch import load_file
from test_model import FAMILIES
from test_tokenizer import CHATML, ours, reference

import common
from plumbing import files, pretrained
from plumbing.models.configs import parse_config
from plumbing.models.tokenizer import Tokenizer, byte_tokenizer

Classifier = transformers.AutoModelForSequenceClassification
TEXTS = ["yes!", "the policy and the reward", "no"]
PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<|endoftext|>"}


def scores(body, head, rows):
    states = torch.stack([body(torch.tensor([ids]))[0, -1] for ids in rows])
    return (states @ head["weight"].T + head["bias"]).squeeze(1)


def only_one_control_token():
    """As GPT-2 has."""
    spec = ours(reference("gpt2")).spec
    return Tokenizer(
        spec | {"added_tokens": spec["added_tokens"][:1]}, PLAIN | {"eos_token": "<|endoftext|>"}
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "make", [byte_tokenizer, only_one_control_token, lambda: ours(reference("qwen"), **PLAIN)]
)
def test_a_saved_reward_model_gives_the_same_margins_in_transformers(family, make, tmp_path):
    torch.manual_seed(0)
    tokenizer = make()
    config = FAMILIES[family]().to_dict() | {"vocab_size": tokenizer.vocab_size}
    body = common.Transformer(parse_config(config | {"pad_token_id": tokenizer.stop_ids[0]}))
    head = {"weight": torch.randn(1, 32), "bias": torch.tensor([2.0])}
    rows = [tokenizer.encode_reply(text) for text in TEXTS]
    expected = scores(body, head, rows)
    pretrained.save_reward_model(body, head, tokenizer, tmp_path)

    theirs, info = Classifier.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert theirs.config.architectures == [type(theirs).__name__]
    alone = torch.cat([theirs(torch.tensor([ids])).logits[0] for ids in rows])
    stop = tokenizer.decode(tokenizer.stop_ids[:1], control=True)
    encode = transformers.AutoTokenizer.from_pretrained(tmp_path)
    batch = encode([text + stop for text in TEXTS], padding=True, return_tensors="pt")
    padded = theirs(batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, 0]
    for found in alone, padded:
        torch.testing.assert_close(found + 2, expected, atol=1e-4, rtol=1e-4)

    again, same_head, same_tokenizer = pretrained.load_reward_model(str(tmp_path))
    assert torch.equal(scores(again, same_head, rows), expected)
    assert same_tokenizer.bytes == tokenizer.bytes and "reply_ending" not in again.config.other
    assert dict(again.named_parameters()).keys() == dict(body.named_parameters()).keys()
    with pytest.raises(common.UserError, match="it is a classifier"):
        pretrained.load(str(tmp_path))


@pytest.mark.parametrize(("family", "template"), [("gpt2", None), ("qwen3", CHATML)])
def test_trls_reward_model_loads_with_its_scores_and_keeps_them(
    family, template, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    tokenizer = ours(reference("qwen"), chat_template=template, **PLAIN)
    config = parse_config(FAMILIES[family]().to_dict() | {"vocab_size": tokenizer.vocab_size})
    pretrained.save(common.Transformer(config), tokenizer, tmp_path / "base")
    row = {"prompt": "the", "chosen": " policy", "rejected": " reward"}
    if template:
        roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        row = {key: [{"role": roles[key], "content": text}] for key, text in row.items()}
    settings = trl.RewardConfig(str(tmp_path / "run"), max_steps=1, use_cpu=True, bf16=False)
    data = datasets.Dataset.from_list([row])
    trainer = trl.RewardTrainer(str(tmp_path / "base"), settings, train_dataset=data)
    trainer.train()
    trainer.save_model(str(tmp_path / "trl"))
    ids = torch.tensor([trainer.train_dataset[0]["chosen_ids"]])
    expected = trainer.model.eval()(ids).logits[0]

    body, head, tokenizer = pretrained.load_reward_model(str(tmp_path / "trl"))
    text = tokenizer.encode_prompt(row["prompt"]) + tokenizer.encode(" policy")
    found = scores(body, head, [text + body.config.other["reply_ending"]])
    torch.testing.assert_close(found, expected)
    pretrained.save_reward_model(body, head, tokenizer, tmp_path / "again")
    torch.testing.assert_close(Classifier.from_pretrained(tmp_path / "again")(ids).logits[0], found)
    again, _, _ = pretrained.load_reward_model(str(tmp_path / "again"), lazy=True)
    assert again.config.other["reply_ending"] == body.config.other["reply_ending"]
    assert again.device.type == "meta"


def test_a_language_model_with_a_head_file_loads_whole():
    folder = ROOT / "tests/release/inputs/reward_model"
    body, head, _ = pretrained.load_reward_model(str(folder))
    torch.testing.assert_close(head, load_file(folder / "reward_head.safetensors"))
    torch.testing.assert_close(body.state_dict(), pretrained.load(str(folder))[0].state_dict())


@pytest.mark.parametrize(
    ("kind", "labels", "message"),
    [
        (transformers.AutoModelForCausalLM, 1, "neither a score.weight nor"),
        (Classifier, 2, "must give one score"),
        (transformers.AutoModelForTokenClassification, 1, "no place for score.bias"),
    ],
)
def test_anything_else_is_no_reward_model(kind, labels, message, tmp_path):
    config = FAMILIES["qwen2"]()
    config.num_labels = labels
    kind.from_config(config).save_pretrained(tmp_path)
    files.write_json(tmp_path / "tokenizer.json", byte_tokenizer().spec)
    with pytest.raises(common.UserError, match=message):
        pretrained.load_reward_model(str(tmp_path))
