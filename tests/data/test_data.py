"""The report, and the cost of reading."""

import json
import re
import tracemalloc

import pytest
import transformers
from helpers import write_jsonl
from reading import bot, open_job, read, read_one, real, text, user, with_template
from test_tokenizer import TEXT, ours, reference

import common
from plumbing import pretrained
from plumbing.data import text as documents
from plumbing.models.tokenizer import byte_tokenizer

JOBS = ["lora", "dpo", "grpo", "r1", "sft", "rm", "ppo"]
REPLIES = {"chosen": "Yes", "rejected": "No", "answer": "1"}
QUESTIONS = [f"Q{i}?" for i in range(55)]


# ---- The report --------------------------------------------------------------------------------


def test_the_report_names_columns_rows_and_the_trained_tokens(tmp_path, capsys):
    rows = [{"id": i, "question": f"Q{i}", "answer": "A", "note": ""} for i in range(1, 21)]
    for i in range(2, 9):
        rows[i]["answer"] = " "
    rows[10]["question"] = ""
    rows[11]["question"] = "long" * 9
    rows[12]["answer"] = "long" * 9
    source = write_jsonl(tmp_path / "rows.jsonl", rows)
    read("lora", source, with_template(), max_length=20, eval_size=0)
    assert capsys.readouterr().out.splitlines()[:8] == [
        f"{source}: skipped 9 of 20 rows",
        "  Columns used: question, answer. Ignored: id",
        "  7 skipped for an empty reply (rows 3, 4, 5, 6, 7, ...)",
        "  1 skipped for an empty prompt (row 11)",
        "  1 skipped for no room to reply in --max-length 20 (row 12)",
        "  1 cut to --max-length 20 (row 13)",
        "The model sees:",
        "[u]Q1<|end|>[a][[A<|end|>]]",
    ]


@pytest.mark.parametrize("job", JOBS)
def test_a_few_bad_rows_are_skipped_and_mostly_bad_ones_refused(job, tmp_path, capsys):
    good = [{"prompt": [user(question)]} | REPLIES for question in QUESTIONS[:9]]
    bad = {"prompt": [user(" ")]} | REPLIES
    train, test = read(job, write_jsonl(tmp_path / "a.jsonl", [*good, bad]), with_template())
    assert len(train) + len(test) == 9
    assert "1 skipped for an empty prompt (row 10)" in capsys.readouterr().out
    with pytest.raises(common.UserError, match="row 10: the prompt is empty. 10 of 19 rows"):
        read(job, write_jsonl(tmp_path / "a.jsonl", good + [bad] * 10), with_template())


def test_half_of_an_emoji_does_not_stop_a_run(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "Hi \ud83d", "answer": "1"}))
    tokenizer = byte_tokenizer()
    [row], _ = read("grpo", tmp_path / "a.jsonl", tokenizer)
    assert tokenizer.decode(row["prompt_ids"]) == "Hi \N{REPLACEMENT CHARACTER}"


def test_a_text_that_cannot_be_tokenized_is_named_with_its_row(tmp_path, capsys):
    rows = [{"text": "ab"}, {"text": "a" + " " * 2_000_000 + "b"}, {"text": "cd"}]
    source = write_jsonl(tmp_path / "rows.jsonl", rows)
    assert bytes(documents.read_ids(source, byte_tokenizer(), before=[45]).tolist()) == b"-ab-cd"
    read("lora", source, byte_tokenizer())
    assert len(re.findall(r"million spaces.*\(row 2\)", capsys.readouterr().out)) == 2


def test_a_base_model_is_saved_with_the_chat_format_that_it_was_taught(tmp_path):
    tokenizer = ours(reference("llama3"))
    chat = [user("Q"), bot("A")]
    [(prompt, reply, _)] = read_one("lora", {"messages": chat}, tmp_path, tokenizer)
    assert text(tokenizer, prompt + reply) == "<|bos|>User: Q\n\nAssistant: A<|endoftext|>"
    model = common.Transformer(common.ModelConfig(tokenizer.vocab_size, 8, 8, 1, 1))
    pretrained.save(model, tokenizer, tmp_path / "model")

    saved = pretrained.load_tokenizer(str(tmp_path / "model"))
    pair = read_one("dpo", {"prompt": "Q", "chosen": "A", "rejected": "B"}, tmp_path, saved)
    assert pair[:2] == (prompt, reply)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "model")
    assert theirs.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"] == prompt
    assert theirs.apply_chat_template(chat)["input_ids"] == prompt + reply


# ---- Size --------------------------------------------------------------------------------------


@pytest.mark.parametrize("max_length", [100, 10**6])
def test_the_work_on_a_chat_is_linear_in_its_turns(max_length, tmp_path):
    def messages_rendered(exchanges):
        tokenizer, counts = real("qwen2_5"), []
        render = tokenizer.render
        tokenizer.render = lambda chat, **more: counts.append(len(chat)) or render(chat, **more)
        row = {"messages": [user("Q"), bot("A")] * exchanges}
        read_one("lora", row, tmp_path, tokenizer, max_length=max_length + 100)
        return sum(counts)

    assert messages_rendered(400) <= 4.2 * messages_rendered(100)


@pytest.mark.parametrize("family", ["gpt2", "smollm2", "llama3", "qwen"])
def test_a_text_read_in_blocks_has_the_tokens_of_the_whole(family, tmp_path, monkeypatch):
    theirs = reference(family)
    whole = TEXT[:6000] + "中文。\n\n字，e\u0301 it's  12345 \n" * 20  # noqa: RUF001
    (tmp_path / "a.txt").write_text(whole + "\n", "utf-8")  # a file's last newline is not text
    monkeypatch.setattr("plumbing.data.sources._BLOCK", 23)
    monkeypatch.setattr("plumbing.data.text._BLOCK", 23)
    for source in str(tmp_path / "a.txt"), write_jsonl(tmp_path / "a.jsonl", [{"text": whole}]):
        ids = documents.read_ids(source, ours(theirs)).tolist()
        assert ids == theirs.encode(whole, add_special_tokens=False).ids


@pytest.mark.parametrize("family", ["llama3", "qwen2_5"])
def test_pretraining_text_that_the_template_rendered_keeps_its_control_tokens(family, tmp_path):
    tokenizer = real(family)
    rendered = tokenizer.render([user("Q"), bot("A")])
    end = tokenizer.stop_ids[-1:]
    spelled = "It ends in " + tokenizer.decode(end, control=True)
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": rendered}, {"text": spelled}])
    ids = documents.read_ids(source, tokenizer, after=end).tolist()
    assert ids == [*tokenizer.encode(rendered, control=True), *spelled.encode(), *end]


@pytest.mark.parametrize("kind", ["chats.jsonl", "pairs.json", "text.txt"])
def test_each_byte_of_input_takes_at_most_three_of_memory(kind, tmp_path, monkeypatch):
    """One token for each byte is the worst case: a real tokenizer needs a quarter as many."""
    monkeypatch.setattr("plumbing.data.sources._BLOCK", 4096)
    words = "some words " * 50
    chat = json.dumps({"messages": [user(words), bot(words)]}) + "\n"
    pair = {"prompt": words, "chosen": words, "rejected": words + "!"}
    contents = {"chats.jsonl": chat * 300, "pairs.json": json.dumps([pair] * 200)}
    path = tmp_path / kind
    path.write_text(contents.get(kind, words * 600))
    tokenizer = with_template()

    tracemalloc.start()
    if kind == "text.txt":
        with open_job(max_length=100, eval_size=1) as job:
            job.read_text(str(path), tokenizer, None)
    else:
        read("lora" if "chats" in kind else "dpo", path, tokenizer, eval_size=1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert path.stat().st_size < peak < 3 * path.stat().st_size
