"""A row means the same thing to every script."""

import json

import datasets
import pytest
from helpers import write_jsonl
from reading import (
    BRACKETS,
    CALLS,
    RESULT,
    bot,
    exchanges,
    prompt_of,
    read,
    read_one,
    real,
    sharegpt,
    system,
    text,
    user,
    with_template,
)

import common

JOBS = ["lora", "dpo", "grpo", "sft", "rm", "ppo"]
REPLIES = {"chosen": "It is 6.", "rejected": "It is 3.", "answer": "6"}
TALK = [user("Hi"), bot("Yes"), user("Q")]
PARTS = [{"type": "text", "text": "Q"}, {"type": "text", "text": "?"}]
HH = "\n\nHuman: Hi\n\nAssistant: Yes\n\nHuman: Q\n\nAssistant:"
LONG = "[u]Hi$[a]Yes$[u]Q$[a]", "Hi\n\nAssistant: Yes\n\nUser: Q"
SHORT = "[u]Q$[a]", "Q"

# The columns of a prompt, what a chat model sees, and the question that r1.py makes of it.
PROMPTS = [
    *[({name: "Q"}, *SHORT) for name in ("prompt", "Question", "problem", "query", "input")],
    ({"instruction": "Q", "prompt": "Below is Q"}, *SHORT),
    ({"instruction": "", "input": "Q"}, *SHORT),
    ({"prompt": "Q", "input": "Q"}, *SHORT),
    ({"": "7", "prompt": "Q"}, *SHORT),  # the index of a table that pandas wrote
    ({"question": "Q", "history": "free text", "tools": "a hammer"}, *SHORT),
    ({"instruction": "Q", "input": "I"}, "[u]Q\n\nI$[a]", "Q\n\nI"),
    ({"instruction": "Q", "question": "I"}, "[u]Q\n\nI$[a]", "Q\n\nI"),
    ({"instruction": "Q", "problem": "I", "input": "I"}, "[u]Q\n\nI$[a]", "Q\n\nI"),
    ({"input": "Q", "text": "Q It is 6."}, *SHORT),
    ({"question": "Q", "context": "C"}, "[u]Q\n\nC$[a]", "Q\n\nC"),
    ({"question": "Q", "context": ["C", "D"]}, "[u]Q\n\nC\n\nD$[a]", "Q\n\nC\n\nD"),
    ({"question": "Q", "system": "S"}, "[s]S$[u]Q$[a]", "System: S\n\nUser: Q"),
    ({"prompt": [user("Q")], "system_prompt": "S"}, "[s]S$[u]Q$[a]", "System: S\n\nUser: Q"),
    ({"prompt": [system("S"), user("Q")], "system": "T"}, "[s]S$[u]Q$[a]", "System: S\n\nUser: Q"),
    ({"prompt": [user(PARTS)]}, "[u]Q?$[a]", "Q?"),
    ({"prompt": PARTS}, "[u]Q?$[a]", "Q?"),
    ({"instruction": "Q", "history": [["Hi", "Yes"]]}, *LONG),
    ({"instruction": "Q", "history": '[["Hi", "Yes"]]'}, *LONG),
    ({"question": "Q", "history": TALK[:2]}, *LONG),
    ({"prompt": TALK}, *LONG),
    ({"prompt": json.dumps(TALK)}, *LONG),
    ({"prompt": [TALK[0], {"role": "AI", "content": "Yes"}, TALK[2]]}, *LONG),
    ({"prompt": HH}, *LONG),
    ({"messages": TALK, "text": "A copy"}, *LONG),
    ({"conversations": TALK}, *LONG),
    ({"conversations": sharegpt(("human", "Hi"), ("gpt", "Yes"), ("Human", "Q"))}, *LONG),
    ({"conversations": sharegpt(("human", "Hi"), ("bing", "Yes"), ("human", "Q"))}, *LONG),
]


@pytest.mark.parametrize(("columns", "seen", "question"), PROMPTS, ids=lambda v: str(v)[:40])
def test_a_prompt_is_the_same_in_every_script(columns, seen, question, tmp_path):
    tokenizer = with_template()
    for job in JOBS:
        found = read_one(job, columns | REPLIES, tmp_path, tokenizer)
        assert text(tokenizer, prompt_of(job, found, tokenizer)) == seen, job
    assert read_one("r1", columns | REPLIES, tmp_path, tokenizer)["prompt"] == question


RATED = [{"response": "B", "overall_score": 2}, {"response": "A", "overall_score": 7.5}]
CAPYBARA = [{"input": "Hi", "output": "Yes"}, {"input": "Q", "output": "A"}]
RANKINGS = [
    {"conversation": CAPYBARA, "chosen": [*TALK, bot("A")], "rejected": [*TALK, bot("B")]},
    {"prompt": TALK[:2], "chosen": [TALK[2], bot("A")], "rejected": [TALK[2], bot("B")]},
    {"prompt": TALK[:2], "chosen": [*TALK, bot("A")], "rejected": [*TALK, bot("B")]},
    {"prompt": HH, "chosen": " A", "rejected": " B"},
    {"prompt": TALK, "responses": ["B", "C", "A"], "chosen": "A", "rejected": "B"},
    {"prompt": TALK, "responses": ["B", "A"], "rewards": [0, 1]},
    {"prompt": TALK, "chosen": "A", "rejected": "B"},
    {"prompt": TALK, "chosen": [bot("A")], "rejected": {"from": "gpt", "value": "B"}},
    {"chosen": [*TALK, bot("A")], "rejected": [*TALK, bot("B")]},
    {"prompt": "Hi", "chosen": [*TALK, bot("A")], "rejected": [*TALK, bot("B")]},
    {"prompt": "Hi", "chosen": [*TALK[1:], bot("A")], "rejected": [*TALK[1:], bot("B")]},
    {"chosen": f"{HH} A", "rejected": f"{HH} B"},
    {"chosen": f"{HH} A".lstrip(), "rejected": f"{HH} B".lstrip()},
    {"prompt": TALK, "responses": ["A", "B"]},
    {"prompt": TALK, "responses": ["B", "A"], "scores": [1, "3"]},
    {"prompt": TALK, "completions": RATED},
    {"prompt": TALK, "responses": ["B", "A"], "score": [1, 9]},
    {"prompt": TALK, "responses": ["B", "A"], "reward": [-1, 0.5]},
    {"prompt": TALK, "responses": ["B", "A"], "ranks": [2, 1]},
    {"prompt": TALK, "responses": '["B", "A"]', "rating": "[1, 9]"},
    {"messages": [*TALK, bot("A")], "rejected_response": "B"},
    {"messages": [*TALK, bot("A")], "rejected_messages": [*TALK, bot("B")]},
    {"query": "Q", "history": [["Hi", "Yes"]], "response": "A", "rejected_response": "B"},
    {"chosen": json.dumps([*TALK, bot("A")]), "rejected": json.dumps([*TALK, bot("B")])},
    {"prompt": TALK, "chosen": json.dumps(bot("A")), "rejected": json.dumps([bot("B")])},
    {
        "input": {"messages": TALK},
        "preferred_output": [bot("A")],
        "non_preferred_output": [bot("B")],
    },
]


@pytest.mark.parametrize("row", RANKINGS, ids=range(len(RANKINGS)))
def test_a_ranking_is_the_same_in_every_script(row, tmp_path):
    tokenizer = with_template()
    expected = [LONG[0], "A$", "B$"]
    assert [
        text(tokenizer, ids) for ids in read_one("dpo", row, tmp_path, tokenizer)[:3]
    ] == expected
    prompt, replies, labels = read_one("rm", row, tmp_path, tokenizer)
    assert [text(tokenizer, ids) for ids in [prompt, *replies]] == expected
    assert labels[0] > labels[1]
    best = exchanges(read_one("lora", row, tmp_path, tokenizer))[-1]
    assert [text(tokenizer, ids) for ids in best] == expected[:2]


TURN = "User: Q\n\nAssistant:"


@pytest.mark.parametrize(
    ("row", "sft", "others"),
    [
        ({"prompt": "Q"}, "Q", "Q"),
        ({"prompt": "Q", "system": "S"}, "S\n\nQ", "S\n\nQ"),
        ({"question": "Q"}, TURN, "Q"),
        ({"problem": "Q", "messages": [user("Q"), bot("A")]}, TURN, "Q"),
        ({"prompt": [user("Q")]}, TURN, TURN),
    ],
)
def test_without_a_template_each_script_has_its_rule_for_strings(row, sft, others, tmp_path):
    for job in JOBS:
        tokenizer = with_template(None)
        prompt = prompt_of(job, read_one(job, row | REPLIES, tmp_path, tokenizer), tokenizer)
        assert text(tokenizer, prompt) == (others if job in ("dpo", "grpo") else sft), job
        assert bool(tokenizer.template) == (text(tokenizer, prompt) == TURN)


def marked(row, folder, template=BRACKETS, **flags):
    """Each sequence of a row for SFT, with its targets between braces."""
    tokenizer = with_template(template)
    texts = []
    for prompt, rest, is_target in read_one("lora", row, folder, tokenizer, **flags):
        pieces = [text(tokenizer, [i]) for i in rest]
        pieces = [f"{{{piece}}}" if is_target[i] else piece for i, piece in enumerate(pieces)]
        texts.append(text(tokenizer, prompt) + "".join(pieces).replace("}{", ""))
    return texts


def test_which_turns_are_trained_on(tmp_path):
    chat = [*TALK, bot("A"), user("R"), bot("B")]
    assert marked({"messages": chat}, tmp_path) == ["[u]Hi$[a]{Yes$}[u]Q$[a]{A$}[u]R$[a]{B$}"]
    assert marked({"messages": TALK}, tmp_path) == ["[u]Hi$[a]{Yes$}"]
    assert marked({"prompt": TALK, "completion": chat[3:]}, tmp_path) == [
        "[u]Hi$[a]Yes$[u]Q$[a]{A$}[u]R$[a]{B$}"
    ]
    for unwanted in bot("A", weight=0), bot(""):
        [found] = marked({"messages": [*TALK, unwanted, *chat[4:]]}, tmp_path)
        assert found == f"[u]Hi$[a]{{Yes$}}[u]Q$[a]{unwanted['content']}$[u]R$[a]{{B$}}"
    assert marked({"messages": chat}, tmp_path, max_length=15) == ["[u]Hi$[a]{Yes$}"]
    assert marked({"messages": chat}, tmp_path, max_length=22) == ["[u]Hi$[a]{Yes$}[u]Q$[a]{A}"]
    assert marked({"text": "abc", "label": 1}, tmp_path) == ["a{bc$}"]


def test_a_template_that_rewrites_earlier_turns_gives_a_sequence_for_each_reply(tmp_path):
    chat = {"messages": [*TALK, bot("A"), user("R"), bot("B")]}
    numbered = BRACKETS.replace("{{ m.role[0] }}", "{{ loop.index if m.role == 'user' else 'a' }}")
    assert marked(chat, tmp_path, numbered)[-1] == "[1]Hi$[a]Yes$[3]Q$[a]A$[5]R$[a]{B$}"
    assert marked(chat, tmp_path, None)[:2] == [
        "User: Hi\n\nAssistant:{ Yes$}",
        "User: Hi\n\nAssistant: Yes\n\nUser: Q\n\nAssistant:{ A$}",
    ]


def test_capybara_is_a_chat(tmp_path):
    assert marked({"conversation": CAPYBARA}, tmp_path) == ["[u]Hi$[a]{Yes$}[u]Q$[a]{A$}"]


def test_a_function_call_is_a_tool_call(tmp_path):
    older, newer = (
        read_one("lora", {"messages": [user("Q"), call]}, tmp_path, real("qwen2_5"))
        for call in (bot(None, function_call=CALLS[0]["function"]), bot(None, tool_calls=CALLS))
    )
    assert older == newer


def test_a_reply_is_not_mistaken_for_the_turn_before_it(tmp_path):
    row = {"messages": [user("Q"), bot("Earlier"), bot("A")]}
    with pytest.raises(common.UserError, match="rewrite the turn before it"):
        read_one("lora", row, tmp_path, real("qwen3"))


def test_a_chat_is_preferred_to_a_solution_and_a_completion_to_both(tmp_path):
    row = {"problem": "Q", "solution": "Terse", "messages": [user("Q"), bot("Full")]}
    assert marked(row, tmp_path) == ["[u]Q$[a]{Full$}"]
    assert marked(row | {"completion": "Given"}, tmp_path) == ["[u]Q$[a]{Given$}"]
    assert marked(row, tmp_path, completion_column="Solution") == ["[u]Q$[a]{Terse$}"]
    samples = {"problem": "Q", "solution": "Terse", "responses": ["Guess", {"odd": 1}]}
    assert marked(samples, tmp_path) == ["[u]Q$[a]{Terse$}"]
    assert text(with_template(), read_one("sft", row, tmp_path, with_template())[1][0]) == "Full$"


@pytest.mark.parametrize(
    ("reply", "work", "result"),
    [
        (bot("<think>\nAdd.\n</think>\n\n\\boxed{6}"), "\nAdd.\n", "\\boxed{6}"),
        (bot("Add.</think>6"), "Add.", "6"),
        (bot("6", reasoning_content="Add."), "Add.", "6"),
        (bot("<think>Add.</think> So: <answer>6</answer>"), "Add. So:", "6"),
        (bot("Add. <answer>6</answer>"), "Add.", "6"),
        (bot("<think>Add.</think><answer>6</answer>"), "Add.", "6"),
        (bot("3+3=<<3+3=6>>6\n#### 6"), "3+3=6", "6"),
        (bot("Hello"), "", "Hello"),
    ],
)
def test_traces_get_the_tags_of_the_format_reward(reply, work, result, tmp_path):
    row = {"problem": "Q", "solution": "\\boxed{6}", "messages": [user("Q"), reply]}
    found = read_one("r1", row, tmp_path, with_template(), stage="cold-start")
    assert found["completion"] == f"<think>{work}</think><answer>{result}</answer>"


@pytest.mark.parametrize("row", [{"completion": "<think>Add"}, {"answer": "6"}])
def test_unfinished_reasoning_and_a_bare_answer_are_no_traces(row, tmp_path):
    with pytest.raises(common.UserError, match="row 1: no completion"):
        read_one("r1", {"prompt": "Q"} | row, tmp_path, with_template(), stage="distill")


@pytest.mark.parametrize("job", ["grpo", "r1"])
def test_where_the_gold_answer_is_found(job, tmp_path):
    def answer(row, **flags):
        return read_one(job, row, tmp_path, with_template(), **flags)["answer"]

    verl = {"prompt": [user("Q")], "reward_model": {"ground_truth": "6"}, "info": {"gold": "7"}}
    assert answer(verl) == answer(verl | {"solution": "5"}) == "6"
    assert answer(verl, answer_column="info.gold") == "7"
    assert answer({"Ask": "Q", "Gold": "8"}, prompt_column="ASK", answer_column="gold") == "8"
    assert answer({"messages": [user("Q"), bot("<think>5</think>\\boxed{6}")]}) == "6"
    assert answer({"prompt": "Q", "answer": [1, "2"]}, needs=None) == [1, "2"]
    with pytest.raises(common.UserError, match="no column absent among .*'prompt'"):
        answer(verl, answer_column="absent")
    with pytest.raises(common.UserError, match="no column answer or solution"):
        answer({"messages": [user("Q"), bot("I have 6 ideas")]})


def test_problems_and_traces_need_not_share_their_named_columns(tmp_path):
    traces = write_jsonl(tmp_path / "traces.jsonl", [{"question": "R", "work": "\\boxed{2}"}])
    names = {"prompt_column": "ask", "answer_column": "gold", "completion_column": "work"}
    row = {"ask": "Q", "gold": 1}
    found = read_one("r1", row, tmp_path, with_template(), cold_start_data=traces, **names)
    assert (found["prompt"], found["answer"]) == ("Q", "1")


def test_pairs_may_have_any_names(tmp_path):
    tokenizer = with_template()
    names = {"prompt_column": "Ask", "chosen_column": "text", "rejected_column": "worse"}
    row = {"ask": "Q", "text": "A", "worse": "B", "chosen": "No", "rejected": "Nor"}
    pair = read_one("dpo", row, tmp_path, tokenizer, **names)[:3]
    assert [text(tokenizer, ids) for ids in pair] == ["[u]Q$[a]", "A$", "B$"]
    assert read_one("rm", row, tmp_path, tokenizer, **names)[:2] == (pair[0], [*pair[1:]])
    chat = {"messages": [user("Q"), bot("A")], "rejected_response": "B"}
    assert read_one("dpo", chat, tmp_path, tokenizer, prompt_column="messages")[:3] == pair
    with pytest.raises(common.UserError, match="with --chosen-column and --rejected-column"):
        unnamed = dict.fromkeys(names)
        read_one("dpo", {"prompt": "Q", "a": "A", "b": "B"}, tmp_path, tokenizer, **unnamed)


def test_each_kind_of_example_takes_only_the_named_columns_that_it_needs(tmp_path):
    tokenizer = with_template()
    names = {"prompt_column": "ask", "completion_column": "text", "chosen_column": "better"}
    rows = {
        "sft": ({"ask": "Q", "text": "A"}, ["A$"]),
        "rm": ({"question": "Q", "better": "A", "rejected": "B"}, ["A$", "B$"]),
        "ppo": ({"text": "Q"}, []),
    }
    for job, (row, expected) in rows.items():
        prompt, replies, _ = read_one(job, row, tmp_path, tokenizer, **names)
        assert [text(tokenizer, ids) for ids in [prompt, *replies]] == ["[u]Q$[a]", *expected]
    with pytest.raises(common.UserError, match="no column text"):
        read_one("sft", {"ask": "Q", "output": "A"}, tmp_path, tokenizer, **names)


def test_json_that_is_no_chat_stays_text(tmp_path):
    for reply in '{"role": "user", "name": "Bo"}', '[{"content": "x", "id": 1}]':
        assert marked({"prompt": "Q", "output": reply}, tmp_path) == [f"[u]Q$[a]{{{reply}$}}"]


def test_a_semicolon_table_of_chats_is_read(tmp_path):
    cell = json.dumps([user("Q"), bot("A")]).replace('"', '""')
    (tmp_path / "a.csv").write_text(f'id;messages\n1;"{cell}"\n')
    [[(_, reply, _)]], _ = read("lora", tmp_path / "a.csv", with_template())
    assert text(with_template(), reply) == "A$"


def test_a_row_of_totals_is_skipped(tmp_path):
    with pytest.raises(common.UserError, match="1 skipped for being a spreadsheet's total"):
        read_one("grpo", {"question": "Total", "answer": 12}, tmp_path, with_template())


@pytest.mark.parametrize("max_length", [2, 4, 5, 11, 12])
def test_every_token_of_a_long_document_is_a_target_once(max_length, tmp_path):
    tokenizer = with_template()
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "abcdefghij"}])
    rows, _ = read("lora", source, tokenizer, max_length=max_length)
    targets = ""
    for [(prompt, rest, is_target)] in rows:
        assert all(is_target) and len(prompt + rest) <= max_length
        assert text(tokenizer, prompt + rest) in "abcdefghij$"
        targets += text(tokenizer, rest)
    assert targets == "bcdefghij$"


def test_a_document_that_spells_its_end_token_ends_once(tmp_path):
    [(_, rest, _)] = read_one("lora", {"text": "ab<|end|>"}, tmp_path, with_template())
    assert rest == [98, 256]


def test_parquet_gives_the_tokens_that_json_does(tmp_path):
    other = [{"type": "function", "function": {"name": "open", "arguments": {"door": "left"}}}]
    gold = {"reward_model": {"ground_truth": "6"}}
    rows = [
        {"messages": [user("Q"), bot("", tool_calls=calls), RESULT, bot("A")]} | gold
        for calls in (CALLS, other)
    ]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    sources = tmp_path / "rows.parquet", write_jsonl(tmp_path / "rows.jsonl", rows)
    first, second = (read("lora", source, real("llama3_1"))[0][:] for source in sources)
    assert first == second
    assert read("grpo", sources[0], real("llama3_1"))[0][0]["answer"] == "6"


@pytest.mark.parametrize(
    ("job", "row", "message"),
    [
        ("lora", {"messages": [user([{"type": "image"}]), bot("A")]}, "not a message of text"),
        ("lora", {"prompt": "Q", "output": [{"type": "thinking", "text": "T"}]}, "reasoning as"),
        ("lora", {"messages": ["Q", "A"]}, "not a message"),
        ("lora", {"messages": [{"content": "Q"}, bot("A")]}, "no role"),
        ("lora", {"messages": "[{'role': 'user'}]"}, "messages column that is not JSON"),
        ("lora", {"ask": "Q", "say": "A"}, "--completion-column to two of .'ask', 'say'"),
        ("lora", {"instruction": "Q", "output": "A", "history": [["Hi"]]}, "a history"),
        ("dpo", {"prompt": "Q", "chosen": str([bot("A")]), "rejected": "B"}, "not JSON"),
        ("dpo", {"chosen": f"{HH} A{HH} C", "rejected": f"{HH} B"}, "sides part"),
        ("dpo", {"prompt": None, "chosen": "It is 6", "rejected": "It is 3"}, "no column prompt"),
        *[(job, {"prompt": TALK[:2]} | REPLIES, "ends in a turn of 'assistant'") for job in JOBS],
        ("grpo", {"prompt": [user("Q"), {"role": "Bo", "content": "6"}]}, "a turn of 'bo'"),
        ("dpo", {"chosen": TALK, "rejected": TALK}, "no assistant's turn"),
        ("dpo", {"chosen": [user("a"), bot("x")], "rejected": [user("b"), bot("y")]}, "sides part"),
        ("dpo", {"prompt": "Q", "completion": "A"}, "no column chosen and rejected"),
        ("rm", {"prompt": "Q", "responses": ["A", "B"], "scores": None}, "one number for each"),
        ("rm", {"prompt": "Q", "responses": ["A", "B"], "scores": [1]}, "one number for each"),
        ("rm", {"prompt": "Q", "responses": ["A", "B"], "scores": [1, "nan"]}, "one number"),
    ],
)
def test_a_row_that_cannot_be_read_is_named(job, row, message, tmp_path):
    with pytest.raises(common.UserError, match=f"row.jsonl, row 1: .*{message}"):
        read_one(job, row, tmp_path, with_template())
