"""Talking to a trained model."""

import io

import transformers

import common
from experiments import chat


def test_chat_answers_as_transformers_does(tiny, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("1+2?\n\n3+0?\n"))
    chat.main(tiny, max_completion_length=6, device="cpu")
    theirs = transformers.pipeline("text-generation", tiny, device="cpu")
    settings = dict(max_new_tokens=6, do_sample=False, return_full_text=False)
    replies = [theirs(text, **settings)[0]["generated_text"].strip() for text in ("1+2?", "3+0?")]
    assert any(replies) and capsys.readouterr().out == "".join(f"{r}\n\n" for r in replies)


def test_a_dialogue_is_remembered_until_an_empty_line_or_a_full_context(tiny_bytes, monkeypatch):
    heard = []

    def generate(model, prompts, *_):
        heard.append(bytes(prompts[0]).decode())
        return [list(b" ok")]

    monkeypatch.setattr(common, "generate", generate)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"a\nb\n\nc\n{'x' * 2000}\nd\n"))
    chat.main(tiny_bytes, dialogue=True, device="cpu")
    assert heard[1] == "User: a\n\nAssistant: ok\n\nUser: b\n\nAssistant:"
    assert heard[2:] == ["User: c\n\nAssistant:", "User: d\n\nAssistant:"]
