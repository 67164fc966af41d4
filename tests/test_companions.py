"""Talking to a trained model, and following a run's log."""

import io

import pytest
import transformers
from helpers import write_jsonl
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import common
from experiments import chat, follow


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


def test_tensorboard_reads_what_was_logged(tmp_path):
    log = [{"step": 1, "loss": 2.5}, {"step": 2, "loss": 1.5}]
    write_jsonl(tmp_path / "metrics.jsonl", [*log, {"step": 1, "stage": "ppo", "loss": 0.25}])
    follow.main(tmp_path, once=True)
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    curves = {k: [(e.step, e.value) for e in board.Scalars(k)] for k in board.Tags()["scalars"]}
    assert curves == {"loss": [(1, 2.5), (2, 1.5)], "ppo/loss": [(1, 0.25)]}
    with pytest.raises(common.UserError, match="holds no metrics.jsonl"):
        follow.main(tmp_path / "absent")


def test_following_waits_for_whole_lines_and_survives_a_resume(tmp_path, monkeypatch):
    log = tmp_path / "metrics.jsonl"
    log.write_text('{"step": 1}\n{"step": 2}\n{"st')
    later = iter(['{"step": 1}\n', '{"step": 1}\n{"step": 2}\n{"step": 3}\n'])
    monkeypatch.setattr(follow.time, "sleep", lambda _: log.write_text(next(later)))
    records = follow.records(log, once=False)
    assert [next(records)["step"] for _ in range(3)] == [1, 2, 3]
