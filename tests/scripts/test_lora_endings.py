"""With LoRA, a base model learns to stop, though it never wrote its template's closing token."""

import shutil
from pathlib import Path
from random import Random

import peft
import pytest
import torch
import transformers
from helpers import write_jsonl
from huggingface_hub import snapshot_download
from reading import bot, real, user

import common
import dpo
import lora
import tdpo
from plumbing import data, files, pretrained

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHAT = [user("Q"), bot("a"), user("R"), bot("b")]


def base_model(folder, family="qwen2_5", ends=("<|end|>",)):
    """A random model with a real template, which lists only `ends` as its end tokens."""
    tokenizer = real(family)
    tokenizer.stop_ids = [tokenizer.added[word] for word in ends]
    shape = common.ModelConfig(tokenizer.vocab_size, 16, 32, 1, 2)
    pretrained.save(common.Transformer(shape), tokenizer, folder)
    return str(folder)


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "llama3"])
def test_every_reply_ends_with_eos_and_follows_the_templates_own_prompt(family, tmp_path):
    model, tokenizer = pretrained.load(base_model(tmp_path, family))
    prompts = [tokenizer.encode_prompt(CHAT[:turns]) for turns in (1, 3)]
    tokenizer.suit_endings_to(lora.add_lora(model))
    file = write_jsonl(tmp_path / "chat.jsonl", [{"messages": CHAT}])
    [spans] = data.Demonstrations(tokenizer, 1000, make=lora.Span).read(file).rows
    assert [span.prompt for span in spans] == prompts

    pretrained.save_tokenizer(tokenizer, tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for span, turns in zip(spans, [CHAT[:2], CHAT], strict=True):
        text = tokenizer.decode(span.prompt + span.rest, control=True)
        assert text.endswith(turns[-1]["content"] + "<|end|>") and all(span.is_target)
        assert text == theirs.apply_chat_template(turns, tokenize=False)


@pytest.mark.parametrize("script", [lora, dpo, tdpo], ids=lambda script: script.__name__)
@pytest.mark.parametrize(
    ("lora_r", "ends", "expected"),
    [
        (2, ["<|end|>"], "<|end|>"),
        (0, ["<|end|>"], "<|im_end|>\n"),  # the output layer can learn it
        (2, ["<|end|>", "<|im_end|>"], "<|im_end|>\n"),  # an instruct model has learned it
    ],
)
def test_only_an_unlearnable_ending_is_replaced(script, lora_r, ends, expected, tmp_path):
    rows = [{"prompt": f"{i}?", "chosen": "3", "rejected": "0", "answer": "3"} for i in range(4)]
    inputs = base_model(tmp_path / "base", ends=ends), write_jsonl(tmp_path / "rows.jsonl", rows)
    short = dict(max_steps=0, eval_size=0, output_dir=str(tmp_path / "out"))
    script.train(script.Config(*inputs, lora_r=lora_r, **short))
    assert pretrained.load_tokenizer(str(tmp_path / "out/model")).closing == expected


@pytest.mark.slow
def test_real_checkpoint_learns_to_stop_here_and_in_transformers(tmp_path):
    base = tmp_path / "base"
    cached = snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "*.safe*"])
    shutil.copytree(cached, base)
    settings = base / "tokenizer_config.json"
    files.write_json(settings, files.read_json(settings) | {"chat_template": CHATML})

    sums = Random(0).sample([(a, b) for a in range(10) for b in range(10)], 100)
    rows = [{"prompt": f"Add {a} and {b}.", "completion": f"It is {a + b}."} for a, b in sums]
    file = write_jsonl(tmp_path / "rows.jsonl", rows[20:])
    short = dict(max_steps=25, eval_size=0, dtype="float32", output_dir=str(tmp_path / "out"))
    lora.train(lora.Config(str(base), file, **short))
    adapter = Path(tmp_path, "out/adapter")
    chats = [[user(row["prompt"])] for row in rows[:20]]

    model, tokenizer = pretrained.load(str(tmp_path / "out/model"))
    prompts = [tokenizer.encode_prompt(chat) for chat in chats]
    replies = common.generate(model, prompts, range(20), tokenizer.stop_ids, 12)
    here = sum(ids[-1] in tokenizer.stop_ids for ids in replies)

    # Nothing tells transformers where to stop but the base model's own generation config.
    model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")
    torch.manual_seed(0)
    written = model.generate(**inputs, max_new_tokens=12, do_sample=True, top_k=0)
    there = (written[:, -1] == model.generation_config.eos_token_id).sum().item()
    print(f"Of 20 samples, {here} stop here, and {there} in transformers")
    assert min(here, there) >= 19
