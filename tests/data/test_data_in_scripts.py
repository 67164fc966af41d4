"""What one script reads, trains on and saves, as the next script and transformers see it."""

import json

import pytest
import torch
import transformers
from helpers import write_jsonl
from reading import bot, real, user

import common
import dpo
import grpo
import instructgpt
import lora
import r1
from experiments import growth
from plumbing import pretrained

QUESTIONS = [f"Q{i:02}" for i in range(20)]
SHORT = {"max_steps": 1, "batch_size": 20, "max_length": 300}


@pytest.fixture
def seen(monkeypatch):
    """The text of every prompt and completion that a model is trained on."""
    found, states = [], common.completion_states

    def spy(model, prompts, completions, *rest, **more):
        for prompt, completion in zip(prompts, completions, strict=True):
            if torch.is_grad_enabled():
                texts = [bytes(i for i in ids if i < 256).decode() for ids in (prompt, completion)]
                found.append(texts)
        return states(model, prompts, completions, *rest, **more)

    monkeypatch.setattr(common, "completion_states", spy)
    return found


def test_dpo_after_sft_keeps_the_chat_format_and_the_held_out_prompts(tiny_bytes, seen, tmp_path):
    chats = [{"messages": [user(question), bot("A")]} for question in QUESTIONS]
    files = {"data": write_jsonl(tmp_path / "chats.jsonl", chats), "output_dir": f"{tmp_path}/sft"}
    lora.train(lora.Config(tiny_bytes, **files, **SHORT))
    kept = [question for question in QUESTIONS if common.hash_of(question) >= 0.1]
    taught = {prompt for prompt, _ in seen}
    assert len(kept) < 20 and taught == {f"User: {q}\n\nAssistant:" for q in kept}

    seen.clear()
    pairs = [{"prompt": question, "chosen": "A", "rejected": "B"} for question in QUESTIONS]
    files = {"data": write_jsonl(tmp_path / "pairs.jsonl", pairs), "output_dir": f"{tmp_path}/dpo"}
    dpo.train(dpo.Config(f"{tmp_path}/sft/model", **files, **SHORT))
    assert {prompt for prompt, _ in seen} == taught
    assert {reply for _, reply in seen} == {" A", " B"}

    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "dpo" / "model")
    rendered = theirs.apply_chat_template(chats[0]["messages"], tokenize=False)
    assert rendered == "User: Q00\n\nAssistant: A<|end|>"


@pytest.mark.parametrize("template", [None, "deepseek_r1_distill", "qwen3"])
def test_cold_start_targets_earn_the_format_reward(template, tiny_bytes, monkeypatch, tmp_path):
    tokenizer = real(template) if template else pretrained.load_tokenizer(tiny_bytes)
    model = common.Transformer(common.ModelConfig(tokenizer.vocab_size, 8, 8, 1, 1))
    pretrained.save(model, tokenizer, tmp_path / "base")
    trace = bot("<think>\nAdd.\n</think>\n\n\\boxed{6}")
    row = {"problem": "Q", "solution": "6.", "answer": "6", "messages": [user("Q"), trace]}
    scored, score = [], common.completion_logps
    monkeypatch.setattr(common, "completion_logps", lambda *a: scored.append(a[1:3]) or score(*a))

    data = write_jsonl(tmp_path / "rows.jsonl", [row])
    settings = {"max_steps": 1, "eval_size": 0, "output_dir": f"{tmp_path}/out"}
    r1.train(r1.Config(f"{tmp_path}/base", data, stage="cold-start", **settings))
    prompt, reply = (tokenizer.decode(batch[0]) for batch in scored[0])
    assert "Add." in reply and r1.format_reward([reply], [prompt]) == [1]
    assert r1.accuracy_reward([reply], ["6"]) == [1]


@pytest.mark.parametrize("script", [lora, dpo, grpo, instructgpt], ids=lambda s: s.__name__)
def test_template_kwargs_reach_the_template(script, tmp_path, capsys):
    tokenizer = real("qwen3")
    model = common.Transformer(common.ModelConfig(tokenizer.vocab_size, 8, 8, 1, 1))
    pretrained.save(model, tokenizer, tmp_path / "base")
    rows = [{"prompt": q, "chosen": "A", "rejected": "B", "answer": "1"} for q in QUESTIONS]
    config = script.Config(model=f"{tmp_path}/base", output_dir=f"{tmp_path}/out", eval_size=0)
    config.data = write_jsonl(tmp_path / "rows.jsonl", rows)
    config.max_steps, config.chat_template_kwargs = 0, '{"enable_thinking": false}'
    if script is instructgpt:
        config.stage = "sft"
    script.train(config)
    printed = capsys.readouterr().out
    assert "Q00<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n" in printed


@pytest.mark.slow
def test_the_cost_of_reading_is_measured(tiny_bytes, tmp_path, capsys):
    growth.main(output=tmp_path / "a.json", reading=True, megabytes=(1,), tokenizer=tiny_bytes)
    results = json.loads((tmp_path / "a_reading.json").read_text("utf-8"))
    assert [round(runs[-1]["bytes"] / 1e6) for runs in results.values()] == [1, 1, 1]
    assert "| 1 MB of pairs, `dpo.py` |" in capsys.readouterr().out
