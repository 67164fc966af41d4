"""Reward models in files, against AutoModelForSequenceClassification and TRL."""

from dataclasses import replace

import datasets
import pytest
import torch
import torch.nn.functional as F
import transformers
import trl
from helpers import ROOT, metrics, write_jsonl
from launching import DRAWING
from safetensors.torch import load_file
from test_model import FAMILIES
from test_tokenizer import CHATML, ours, reference

import common
import instructgpt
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


@pytest.mark.parametrize(
    ("family", "template", "pad", "ending"),
    [
        ("gpt2", None, "eos", 0),  # which transformers skips, so the text's last token is scored
        ("llama3", None, "added", 1),
        ("qwen3", CHATML, "its own", 2),
    ],
)
def test_instructgpt_takes_trls_reward_model_with_its_scores_and_keeps_them(
    family, template, pad, ending, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(DRAWING, lambda *_, **__: None)
    named = PLAIN if pad == "its own" else {"tokenizer_class": PLAIN["tokenizer_class"]}
    tokenizer = ours(reference("qwen"), chat_template=template, **named)
    config = parse_config(FAMILIES[family]().to_dict() | {"vocab_size": tokenizer.vocab_size})
    pretrained.save(common.Transformer(config), tokenizer, tmp_path / "base")
    row = {"prompt": "the", "chosen": " policy", "rejected": " reward"}
    if template:
        roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        row = {key: [{"role": roles[key], "content": text}] for key, text in row.items()}
    settings = trl.RewardConfig(str(tmp_path / "run"), max_steps=1, use_cpu=True, bf16=False)
    data = datasets.Dataset.from_list([row])
    encode = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    if pad == "added":
        assert encode.add_special_tokens({"pad_token": "[PAD]"}) == 1
    model = Classifier.from_pretrained(tmp_path / "base", num_labels=1)
    model.resize_token_embeddings(len(encode), mean_resizing=False)
    trainer = trl.RewardTrainer(model, settings, train_dataset=data, processing_class=encode)
    trainer.train()
    trainer.save_model(str(tmp_path / "trl"))
    ids = torch.tensor([trainer.train_dataset[0]["chosen_ids"]])
    expected = trainer.model.eval()(ids).logits.item()

    reward, tokenizer = instructgpt.load_reward_model(str(tmp_path / "trl"))
    assert len(reward.body.config.other["reply_ending"]) == ending
    assert reward.score(tokenizer, row["prompt"], " policy") == pytest.approx(expected, abs=1e-6)

    # PPO runs with it, and --stage rm trains it further.
    file = write_jsonl(tmp_path / "rows.jsonl", [row])
    config = instructgpt.Config(str(tmp_path / "base"), file, reward_model=str(tmp_path / "trl"))
    config = replace(config, max_steps=1, batch_size=2, eval_size=0, max_completion_length=3)
    for stage in "ppo", "rm":
        instructgpt.train(replace(config, stage=stage, output_dir=str(tmp_path / stage)))
    [step] = metrics(tmp_path / "rm")
    margin = expected - trainer.model(torch.tensor([trainer.train_dataset[0]["rejected_ids"]]))[0]
    assert step["loss"] == pytest.approx(-F.logsigmoid(margin).item(), abs=1e-6)

    folder = tmp_path / "rm" / "model"
    again, tokenizer = instructgpt.load_reward_model(str(folder))
    theirs = Classifier.from_pretrained(folder)
    score = again.score(tokenizer, row["prompt"], " policy") - again.head.bias.item()
    assert score == pytest.approx(theirs(ids).logits.item(), abs=1e-5)
    padding = transformers.AutoTokenizer.from_pretrained(folder).pad_token_id
    assert padding == theirs.config.pad_token_id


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
