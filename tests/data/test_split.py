"""What a run tests on is a fair sample, and nothing trains on it."""

import json
import re
from collections import Counter
from random import Random

import pytest
from helpers import summary, write_jsonl
from reading import bot, open_job, part_for, prompt_of, read, real, system, user, with_template

import common
import dpo
import grpo
import instructgpt
import lora
import r1
import zero
from plumbing.models.tokenizer import byte_tokenizer

JOBS = ["lora", "dpo", "grpo", "r1", "sft", "rm", "ppo"]
REPLIES = {"chosen": "Yes", "rejected": "No", "answer": "1"}
QUESTIONS = [f"Q{i}?" for i in range(55)]
LOW = {question for question in QUESTIONS if Random(question.lower().encode()).random() < 0.1}


@pytest.fixture
def save(tmp_path):
    return lambda rows, name="rows.jsonl": write_jsonl(tmp_path / name, rows)


def rows_for(prompts):
    return [{"prompt": prompt} | REPLIES for prompt in prompts]


def prompts_in(job, rows, tokenizer):
    return [tokenizer.decode(prompt_of(job, row, tokenizer)) for row in rows]


def questions_in(job, rows, tokenizer):
    prompts = prompts_in(job, rows, tokenizer)
    return [re.search(r"Q\d+\?", prompt.upper())[0] for prompt in prompts]


# ---- The rule ----------------------------------------------------------------------------------


@pytest.mark.parametrize("job", JOBS)
def test_the_same_prompts_are_held_out_in_every_script_layout_and_tokenizer(job, save):
    assert 3 <= len(LOW) <= 9
    layouts = [
        (lambda question: {"prompt": question}, None, {}),
        (lambda question: {"prompt": question}, "qwen3", {"system_prompt": "Be brief."}),
        (lambda question: {"system": "S", "question": question}, "qwen3", {}),
        (lambda question: {"messages": [user(question), bot("Hm"), user("Well?")]}, None, {}),
    ]
    for layout, template, flags in layouts:
        tokenizer = real(template) if template else with_template(None)
        twins = [f"{question.lower()}  " for question in QUESTIONS]
        rows = [layout(question) | REPLIES for question in QUESTIONS + twins]
        train, test = read(job, save(rows), tokenizer, **flags)
        assert {*questions_in(job, test, tokenizer)} == LOW
        assert sorted(questions_in(job, train, tokenizer)) == sorted([*{*QUESTIONS} - LOW] * 2)


@pytest.mark.parametrize("template", ["llama3", "qwen2_5", "deepseek_r1_distill"])
@pytest.mark.parametrize("opening", [[], [system("S")]])
def test_a_rendered_chat_goes_by_its_question_too(template, opening, save):
    tokenizer = real(template)
    rows = [{"text": tokenizer.render([*opening, user(q), bot("A")])} for q in QUESTIONS]
    _, test = read("lora", save(rows), tokenizer)
    assert {re.search(r"Q\d+\?", tokenizer.decode(row[0][1]))[0] for row in test} == LOW


@pytest.mark.parametrize("job", JOBS)
def test_a_prompt_is_held_out_whatever_else_the_file_has(job, save):
    tokenizer = with_template()
    empty = [{"prompt": f"Q{i}?" * 9} | REPLIES for i in range(100, 130)]  # too long, so skipped
    for count in 30, 55:
        source = save(rows_for(QUESTIONS[:count]) + empty)
        _, test = read(job, source, tokenizer, max_length=30)
        assert {*questions_in(job, test, tokenizer)} == LOW & {*QUESTIONS[:count]}


def test_a_large_file_holds_out_what_the_demos_do_with_no_cap(save):
    rows = [{"prompt": f"{i}+1?", "answer": "1"} for i in range(11_000)]
    train, test = read("grpo", save(rows), byte_tokenizer())
    assert len(test) > 1000
    for ours, theirs in zip((train, test), common.hold_out(rows), strict=True):
        assert [row["prompt"] for row in ours] == [row["prompt"] for row in theirs]


@pytest.mark.parametrize("job", JOBS)
def test_a_small_file_has_rows_on_both_sides(job, save):
    high = [question for question in QUESTIONS if question not in LOW]
    for prompts, counts in (high[:1], (1, 0)), (high[:10], (9, 1)), ([*LOW][:2], (1, 1)):
        train, test = read(job, save(rows_for(prompts)), with_template())
        assert (len(train), len(test)) == counts


@pytest.mark.parametrize("job", JOBS)
def test_an_eval_size_of_0_trains_on_every_row(job, save):
    source = save(rows_for(QUESTIONS))
    for eval_data in None, source:
        train, test = read(job, source, with_template(), eval_data, eval_size=0)
        assert (len(train), test) == (55, [])


@pytest.mark.parametrize("job", JOBS)
def test_articles_under_a_few_instructions_are_split_by_article(job, save):
    chats = [[system(f"Article {i}."), user(f"Q{i % 3}?")] for i in range(900)]
    tokenizer = with_template()
    train, test = read(job, save(rows_for(chats)), tokenizer)
    assert 60 < len(test) < 120 and len(train) + len(test) == 900
    assert min(Counter(questions_in(job, test, tokenizer))[f"Q{i}?"] for i in range(3)) > 15


@pytest.mark.parametrize("job", ["dpo", "rm"])
def test_pairs_of_a_few_prompts_are_split_by_pair(job, save):
    rng = Random(0)
    rows = []
    for i in range(2100):
        chosen, rejected = map(str, rng.sample(range(60), 2))
        rows.append({"prompt": f"Q{i % 4}?", "chosen": chosen, "rejected": rejected})

    def unordered(row):
        replies = row[1:3] if job == "dpo" else row[1]
        return str(row[0]), *sorted(map(str, replies))

    source = save(rows[100:])
    for eval_data, least, most in (None, 150, 250), (save(rows[:100], "eval.jsonl"), 100, 100):
        train, test = read(job, source, with_template(), eval_data)
        assert least <= len(test) <= most and len(train) > 1700
        assert len({str(row[0]) for row in test}) == 4
        assert not {*map(unordered, train)} & {*map(unordered, test)}


def test_the_pieces_of_a_document_stay_together(save):
    rows = [{"text": chr(ord("A") + i) * 100} for i in range(26)]
    train, test = read("lora", save(rows), byte_tokenizer(), max_length=11)
    trained, tested = ({row[0][0][0] for row in side} for side in (train, test))
    assert tested and not trained & tested and len(test) == 10 * len(tested)


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("is_given", [False, True])
def test_the_evaluated_rows_are_a_random_sample_for_every_seed(job, is_given, save):
    source = save(rows_for(f"Q{i}?" for i in range(100 if is_given else 1000)))
    files = [save(rows_for(["other"]), "train.jsonl"), source] if is_given else [source, None]
    tokenizer = with_template()
    found = [read(job, files[0], tokenizer, files[1], eval_size=32, seed=s)[1] for s in (0, 1)]
    assert found[0] == found[1]
    numbers = [int(question[1:-1]) for question in questions_in(job, found[0], tokenizer)]
    assert 8 <= sum(number < (50 if is_given else 500) for number in numbers) <= 24


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("job", ["lora", "dpo", "sft", "rm"])
def test_no_evaluated_reply_is_in_any_training_row(job, seed, save):
    """Chats that were saved after each exchange, with repeats, twins and swapped pairs."""
    rng = Random(seed)
    rows = []
    for chat in range(150):
        past = rng.choice([[], [system("Be kind.")], [system(f"Note {chat}")]])
        for turn in range(rng.randint(1, 3)):
            greets = turn == 0 and rng.random() < seed % 3 / 4  # up to half of them open alike
            question = "Hello there" if greets else f"What is {chat} plus {turn}?"
            good, bad = (f"#{chat}.{turn}.{side}#" for side in "ab")
            for _ in range(rng.randint(1, 2)):
                twin = rng.choice([question, question.lower(), question.replace(" ", "  ")])
                pair = {"chosen": good, "rejected": bad}
                if job in ("dpo", "rm") and not greets and rng.random() < 0.2:
                    pair = {"chosen": bad, "rejected": good}
                rows.append({"prompt": [*past, user(twin)]} | pair)
            past = [*past, user(question), bot(good)]
    rng.shuffle(rows)

    def flat(value):
        if isinstance(value, list | tuple):
            return [number for item in value for number in flat(item)]
        return [value] if type(value) is int else []

    def replies_in(rows):
        ids = flat([row if job == "lora" else row[: 3 if job == "dpo" else 2] for row in rows])
        return {*re.findall(r"#\d+\.\d\.[ab]#", tokenizer.decode(ids))}

    tokenizer = with_template()
    train, test = read(job, save(rows), tokenizer)
    assert replies_in(test) and not replies_in(test) & replies_in(train)
    assert 0.03 < len(test) / len(rows) < 0.2 and len(train) > 0.75 * len(rows)


# ---- Several files -----------------------------------------------------------------------------


@pytest.mark.parametrize("job", JOBS)
def test_the_prompts_of_the_eval_data_leave_the_training_rows(job, save, capsys):
    tokenizer = with_template()
    source = save(rows_for(QUESTIONS[:50]))
    others = [row | {"chosen": "Sure"} for row in rows_for(q.lower() for q in QUESTIONS[47:])]
    train, test = read(job, source, tokenizer, save(others, "eval.jsonl"))
    assert questions_in(job, train, tokenizer) == QUESTIONS[:47]
    assert questions_in(job, test, tokenizer) == QUESTIONS[47:]
    assert "47 rows to train on, 8 to test, 3 removed" in capsys.readouterr().out
    with pytest.raises(common.UserError, match="nothing is left to train on"):
        read(job, source, tokenizer, source)


@pytest.mark.parametrize("script", [lora, dpo, grpo, instructgpt, r1], ids=lambda s: s.__name__)
def test_a_file_can_be_scored_against_itself_with_no_steps(script, tiny_bytes, save, tmp_path):
    source = save(rows_for(QUESTIONS[:4]))
    flags = {"eval_data": source, "max_steps": 0, "output_dir": f"{tmp_path}/out"}
    flags |= {
        lora: {},
        dpo: {"sample_length": 2},
        grpo: {"max_completion_length": 2},
        instructgpt: {"stage": "sft"},
        r1: {"stage": "zero", "max_completion_length": 2, "eval_samples": 1},
    }[script]
    found = script.train(script.Config(tiny_bytes, source, **flags))
    assert found["before"] and found["before"] == found["after"]
    assert [*found["rows"].values()] == [dict(trained=0, evaluated=4, held_out=0, removed=4)]


def test_no_stage_trains_on_the_test_prompts_of_another(save):
    high = [question for question in QUESTIONS if question not in LOW]
    prompts = {"sft": QUESTIONS, "rm": high[:10], "ppo": QUESTIONS[25:]}
    tokenizer = with_template()
    with open_job() as job:
        sources = {name: save(rows_for(prompts[name]), f"{name}.jsonl") for name in prompts}
        sides = job.read_parts({n: part_for(job, n, sources[n], tokenizer) for n in sources})
        counts = job.finish([])["rows"]
    trained, tested = ([row for rows in side.values() for row in rows] for side in sides)
    assert not {*questions_in("rm", trained, tokenizer)} & {*questions_in("rm", tested, tokenizer)}
    held = len(LOW)
    assert counts["sft"] == dict(trained=54 - held, evaluated=held, held_out=held, removed=1)
    assert counts["rm"] == dict(trained=9, evaluated=1, held_out=1, removed=0)


# ---- Pretraining text --------------------------------------------------------------------------


def documents(count):
    rng = Random(0)
    return [f"<{i:03}> " + "".join(rng.choices("abcdefg ", k=500)) + "." for i in range(count)]


def texts_of(source, eval_source=None, **flags):
    with open_job(**{"max_length": 64} | flags) as job:
        sides = job.read_text(source, byte_tokenizer(), eval_source)
    return ["".join(chr(i) for row in side for i in row).replace(chr(256), "$") for side in sides]


def test_whole_documents_are_held_out_by_their_hashes(save):
    texts = documents(60)
    train, test = texts_of(save([{"text": text} for text in texts * 2]))
    low = [text for text in texts if common.hash_of(text) < 0.1]
    assert low and test == "$".join(low * 2) + "$"
    assert train == "".join(text + "$" for text in texts * 2 if text not in low)


def test_one_long_text_is_tested_all_along_its_length(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{i:07} " for i in range(1000)))
    train, test = (text.split() for text in texts_of(f"{tmp_path}/a.txt", max_length=8))
    assert [int(word) for word in test] == [i for i in range(1000) if i % 100 >= 90]
    assert [int(word) for word in train] == [i for i in range(1000) if i % 100 < 90]


def test_a_document_that_is_evaluated_is_not_trained_on(save, tmp_path):
    texts = [*documents(5), "Short"]
    source = save([{"text": text} for text in texts])
    (tmp_path / "eval.txt").write_text("\n".join(texts[3:5])[77:])
    assert texts_of(source, f"{tmp_path}/eval.txt")[0] == "$".join([*texts[:3], "Short$"])
    eval_source = save([{"text": text.upper()} for text in texts[4:]], "eval.jsonl")
    assert texts_of(source, eval_source)[0] == "$".join(texts[:4]) + "$"


def test_a_text_file_that_contains_the_evaluated_text_is_refused(tiny_bytes, tmp_path):
    whole = "\n".join(documents(5))
    (tmp_path / "a.txt").write_text(whole)
    (tmp_path / "eval.txt").write_text(whole[-333:])
    files = {"data": f"{tmp_path}/a.txt", "eval_data": f"{tmp_path}/eval.txt"}
    config = zero.Config(tiny_bytes, **files, output_dir=f"{tmp_path}/out", max_length=16)
    with pytest.raises(common.UserError, match="a.txt: it overlaps with what is held out"):
        zero.train(config)
    assert not (tmp_path / "out").exists()
    config.max_steps = 0
    assert zero.train(config)["before"]["loss"] > 0


def test_text_to_mix_in_has_end_tokens_and_no_evaluated_prompt(save):
    prompts = [f"Tell me all about number {i}." for i in range(40)]
    low = [prompt for prompt in prompts if common.hash_of(prompt) < 0.1]
    text = save([{"text": f"He said: {prompt.upper()} So I did"} for prompt in prompts], "a.jsonl")
    tokenizer = byte_tokenizer()
    with open_job(max_length=32) as job:
        job.read_parts({"ppo": part_for(job, "ppo", save(rows_for(prompts)), tokenizer)})
        train, test = job.read_pretraining(text, tokenizer, list)
        assert job.finish([])["rows"]["pretrain"]["removed"] == len(low) > 0
    ids = [i for row in [*train, *test] for i in row]
    assert ids.count(256) == 40 - len(low)
    assert not any(prompt.upper() in tokenizer.decode(ids) for prompt in low)


# ---- Stored splits -----------------------------------------------------------------------------


def test_a_resume_takes_the_stored_split_whatever_the_rule(tiny_bytes, save, tmp_path, monkeypatch):
    source = save([{"prompt": "", "answer": "1"}, *rows_for(QUESTIONS)])
    config = lora.Config(tiny_bytes, source, max_steps=1, output_dir=f"{tmp_path}/out")
    began = lora.train(config)
    stored = json.loads((tmp_path / "out" / "split.json").read_text())["data"]
    assert {QUESTIONS[number - 2] for number in stored["held_out"]} == LOW

    monkeypatch.setattr("plumbing.data.split.is_held_out", lambda hashes: hashes > 0.5)
    config.resume = True
    lora.train(config)
    assert summary(tmp_path / "out")["after"] == began["after"]
    assert summary(tmp_path / "out")["rows"] == began["rows"]


@pytest.mark.parametrize(
    ("began_in", "job", "count", "key"),
    [
        (1, "lora", 5, lambda question: str(list(question.encode()))),
        (1, "dpo", 5, lambda question: str(tuple(question.encode()))),
        (1, "sft", 6, lambda question: str(list(question.encode()))),
        (1, "grpo", 5, str),
        (1, "r1", 6, str),
        *[(2, job, 5, str) for job in JOBS],
    ],
)
def test_a_run_of_an_older_format_keeps_its_split(began_in, job, count, key, save):
    tokenizer = byte_tokenizer()
    train, test = read(job, save(rows_for(QUESTIONS)), tokenizer, began_in=began_in)
    lowest = sorted(QUESTIONS, key=lambda question: Random(key(question)).random())[:count]
    assert {*questions_in(job, test, tokenizer)} == {*lowest} and len(train) == 55 - count


def test_in_format_2_skipped_rows_counted_towards_the_tenth(save):
    lowest = sorted(QUESTIONS, key=lambda question: Random(question).random())[:5]
    rows = [{"prompt": q, "answer": "" if q in lowest[:2] else "1"} for q in QUESTIONS]
    tokenizer = byte_tokenizer()
    _, test = read("grpo", save(rows), tokenizer, began_in=2)
    assert questions_in("grpo", test, tokenizer) == lowest[2:]
