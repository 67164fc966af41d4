"""Every layout on the real chat templates that TRL ships, against apply_chat_template."""

import json
import re
from functools import cache

import pytest
import tokenizers
import transformers
from reading import (
    BRACKETS,
    CALL,
    CALLS,
    FUNCTION_TURNS,
    RESULT,
    TOOLS,
    TRL_TEMPLATES,
    bot,
    exchanges,
    prompt_of,
    read_one,
    real,
    sharegpt,
    system,
    text,
    user,
    with_template,
)

import common

FAMILIES = "smollm2*", "llama3*", "qwen2*", "qwen3*", "deepseek_r1_distill*"
NAMES = sorted(path.stem for family in FAMILIES for path in TRL_TEMPLATES.glob(family))
NAMES = [name for name in NAMES if not re.match(r"qwen3_\d|.*_vl", name)]  # other architectures
THOUGHT = "<think>\nAdd.\n</think>\n\n6"
ONE = [user("Q"), bot("A")]
TWO = [user("Hi"), bot("Yes"), user("Q"), bot("A")]
MANY = [system("S"), *TWO, user("R"), bot("B"), user("T"), bot("C")]
USING = [user("Q"), bot("Checking.", tool_calls=CALLS), RESULT, bot("A")]
CALLING = [user("Q"), bot("", tool_calls=CALLS), RESULT, bot("A")]
HH = "\n\nHuman: Hi\n\nAssistant: Yes\n\nHuman: Q\n\nAssistant:"
PARTS = [{"type": "text", "text": "Q"}, {"type": "text", "text": "?"}]

# Each row, the conversation that it means, and how many of its last replies are trained on.
LAYOUTS = {
    "prompt and completion": ({"prompt": "Q", "completion": "A"}, ONE, 1),
    "TRL's messages": ({"prompt": TWO[:3], "completion": TWO[3:]}, TWO, 1),
    "chat": ({"messages": MANY}, MANY, 4),
    "parts": ({"messages": [user(PARTS), bot("A")]}, [user("Q?"), bot("A")], 1),
    "spaces": ({"messages": [user(" Q\n"), bot("\n A ")]}, [user(" Q\n"), bot("\n A ")], 1),
    "ShareGPT": (
        {"system": "S", "conversations": sharegpt(("human", "Q"), ("gpt", "A"))},
        [system("S"), *ONE],
        1,
    ),
    "Alpaca": (
        {"instruction": "Q", "input": "", "output": "A", "history": [["Hi", "Yes"]]},
        TWO,
        1,
    ),
    "hh-rlhf": ({"chosen": f"{HH} A", "rejected": f"{HH} B"}, TWO, 1),
    "UltraFeedback": (
        {"prompt": "Q", "chosen": ONE, "rejected": [user("Q"), bot("B")], "messages": ONE},
        ONE,
        1,
    ),
    "OpenR1": (
        {"problem": "Q", "solution": "6.", "answer": "6", "messages": [user("Q"), bot(THOUGHT)]},
        [user("Q"), bot(THOUGHT)],
        1,
    ),
    "verl": ({"prompt": [user("Q")], "reward_model": {"ground_truth": "6"}}, ONE, 0),
    "reasoning": (
        {"messages": [user("Q"), bot("6", reasoning_content="Add.")]},
        [user("Q"), bot("6", reasoning_content="Add.")],
        1,
    ),
    "tools": ({"tools": TOOLS, "messages": USING}, USING, 2),
    "a call alone": (
        {"tools": TOOLS, "messages": [user("Q"), bot(None, tool_calls=CALLS), RESULT, bot("A")]},
        CALLING,
        2,
    ),
    "ShareGPT's tools": ({"tools": json.dumps(TOOLS), "conversations": FUNCTION_TURNS}, CALLING, 2),
}


@cache
def both(name):
    """Our tokenizer for a template, and a function that gives the ids by transformers."""
    mine = real(name)
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(mine.spec)),
        bos_token="<|bos|>",
        eos_token="<|end|>",
        chat_template=mine.settings["chat_template"],
    )
    return mine, lambda chat, **more: theirs.apply_chat_template(chat, **more)["input_ids"]


def expected_exchanges(name, chat, count, **variables):
    mine, render = both(name)
    replies = [i for i, turn in enumerate(chat) if turn["role"] == "assistant"]
    expected = []
    for i in replies[len(replies) - count :]:
        prompt = render(chat[:i], add_generation_prompt=True, **variables)
        whole = render(chat[: i + 1], **variables)
        if whole[: len(prompt)] == prompt:
            turn = whole[len(prompt) :]
        else:  # R1-Distill's prompt opens <think>, and its past turns lose their reasoning
            assert name.startswith("deepseek")
            is_thought = chat[i]["content"] == THOUGHT
            reply = THOUGHT if is_thought else "<think>\n\n</think>\n\n" + chat[i]["content"]
            turn = mine.encode_reply(reply.removeprefix("<think>\n"))
        if chat[i]["content"] == THOUGHT and "Add." not in mine.decode(turn):
            turn = mine.encode_reply(THOUGHT)
        expected.append((prompt, turn[: turn.index(mine.stop_ids[0]) + 1]))
    return expected


@pytest.mark.parametrize("name", NAMES)
def test_every_layout_has_the_tokens_that_transformers_renders(name, tmp_path):
    mine, render = both(name)
    for layout, (row, chat, count) in LAYOUTS.items():
        variables = {"tools": TOOLS} if "tools" in row else {}
        if variables and '"shelf": 3' not in tool_text(name, chat).replace(
            "=shelf>\n", '"shelf": '
        ):
            continue  # see the tests of templates that know no tools

        prompt = render(chat[:-1], add_generation_prompt=True, **variables)
        for job in ["grpo", "ppo"] + ["sft"] * bool(count) + ["dpo", "rm"] * ("chosen" in row):
            found = read_one(job, row, tmp_path, mine, needs=None)
            assert prompt_of(job, found, mine) == prompt, (layout, job)
        if count:
            expected = expected_exchanges(name, chat, count, **variables)
            assert exchanges(read_one("lora", row, tmp_path, mine)) == expected, layout
            assert read_one("sft", row, tmp_path, mine)[1][0] == expected[-1][1], layout
        if "chosen" in row:
            assert read_one("dpo", row, tmp_path, mine)[1] == expected[-1][1], layout


def tool_text(name, chat):
    mine, render = both(name)
    try:
        return mine.decode(render(chat, tools=TOOLS))
    except TypeError:  # R1-Distill's joins the arguments to a string
        return ""


def test_the_templates_are_found_and_most_know_tools():
    assert {"smollm2", "llama3_2", "qwen2_5", "qwen3", "deepseek_r1_distill"} <= {*NAMES}
    for name in "llama3_2", "qwen2_5", "qwen3":
        assert '"shelf": 3' in tool_text(name, CALLING)


def test_a_call_is_trained_on_and_its_result_is_not(tmp_path):
    tokenizer = real("qwen2_5")
    [span] = read_one("lora", LAYOUTS["a call alone"][0], tmp_path, tokenizer)
    assert [text(tokenizer, ids) for _, ids in exchanges([span])] == [
        f"<tool_call>\n{json.dumps(CALL)}\n</tool_call><|im_end|>",
        "A<|im_end|>",
    ]
    assert "7 jars" in tokenizer.decode(span[1])


@pytest.mark.parametrize("name", ["smollm2", "llama3", "deepseek_r1_distill"])
def test_a_template_that_knows_no_tools_drops_nothing_in_silence(name, tmp_path):
    with pytest.raises(common.UserError, match="function_call, which the chat template leaves out"):
        read_one("lora", {"conversations": FUNCTION_TURNS}, tmp_path, real(name))
    with pytest.raises(common.UserError, match="function_call, which the chat template leaves out"):
        read_one("lora", {"messages": USING}, tmp_path, real(name))
    row = {"tools": TOOLS, "messages": ONE}
    with pytest.raises(common.UserError, match="--ignore-columns tools"):
        read_one("lora", row, tmp_path, real(name))
    assert read_one("lora", row, tmp_path, real(name), ignore_columns=["tools"])


def test_a_role_that_the_template_drops_is_named(tmp_path):
    row = {"messages": [user("Q"), {"role": "critic", "content": "Hm"}, bot("A")]}
    with pytest.raises(common.UserError, match="the role critic"):
        read_one("lora", row, tmp_path, real("qwen3"))


@pytest.mark.parametrize(("name", "used"), [("qwen3", True), ("qwen2_5", False)])
def test_reasoning_is_trained_on_or_said_to_be_unused(name, used, tmp_path, capsys):
    tokenizer = real(name)
    [(_, reply)] = exchanges(read_one("lora", LAYOUTS["reasoning"][0], tmp_path, tokenizer))
    assert ("Add." in tokenizer.decode(reply)) == used
    assert ("reasoning_content unused" in capsys.readouterr().out) != used


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "llama3_2"])
def test_arguments_in_a_string_are_not_quoted_again(name, tmp_path):
    calls = [{"type": "function", "function": CALL | {"arguments": '{"shelf": 3}'}}]
    row = {"messages": [user("Q"), bot("", tool_calls=calls)]}
    found = exchanges(read_one("lora", row, tmp_path, real(name)))
    assert found == expected_exchanges(name, CALLING[:2], 1)


@pytest.mark.parametrize("name", NAMES)
def test_text_that_the_template_has_rendered_has_the_tokens_of_transformers(name, tmp_path):
    mine, render = both(name)
    whole = render(MANY)
    [(first, rest, _)] = read_one(
        "lora", {"text": mine.decode(whole, control=True)}, tmp_path, mine
    )
    assert first + rest == whole

    prompt = render(ONE[:1], add_generation_prompt=True)
    stop = mine.decode(mine.stop_ids[:1], control=True)
    row = {"prompt": mine.decode(prompt, control=True), "chosen": f"A{stop}\n", "rejected": "B"}
    for job in "lora", "dpo", "grpo", "sft", "rm", "ppo":
        assert prompt_of(job, read_one(job, row, tmp_path, mine, needs=None), mine) == prompt, job
    replies = read_one("dpo", row, tmp_path, mine)[1:3]
    assert replies == (mine.encode_reply("A"), mine.encode_reply("B"))


def test_a_rendered_pair_with_no_prompt_column_has_the_tokens_of_transformers(tmp_path):
    mine, render = both("qwen2_5")
    sides = {"chosen": render(ONE), "rejected": render([user("Q"), bot("B")])}
    row = {name: mine.decode(ids, control=True) for name, ids in sides.items()}
    prompt, chosen, rejected, _ = read_one("dpo", row, tmp_path, mine)
    assert [prompt + chosen, prompt + rejected] == [ids[:-1] for ids in sides.values()]  # no "\n"


ASKED = "<|im_start|>user\nQ<|im_end|>\n"
OPENED = ASKED + "<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("job", "row", "message"),
    [
        ("r1", {"prompt": OPENED, "answer": "6"}, "give the bare question"),
        ("grpo", {"prompt": ASKED, "answer": "6"}, "add_generation_prompt=True"),
        ("grpo", {"prompt": OPENED, "system": "S", "answer": "6"}, "no system prompt"),
        ("dpo", {"prompt": "Q", "chosen": OPENED + "A", "rejected": "B"}, "though not its prompt"),
    ],
)
def test_rendered_text_that_cannot_be_right_is_refused(job, row, message, tmp_path):
    with pytest.raises(common.UserError, match=message):
        read_one(job, row, tmp_path, real("qwen2_5"))


def test_a_rendered_chat_inside_a_message_or_a_question_stays_text(tmp_path):
    tokenizer = real("qwen2_5")
    for prompt in [user(OPENED)], f"Explain {OPENED}":
        found = read_one("grpo", {"prompt": prompt, "answer": "6"}, tmp_path, tokenizer)
        assert OPENED in tokenizer.decode(found["prompt_ids"])


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3_thinking_2507", "qwen3"])
def test_think_is_opened_once(name, tmp_path):
    tokenizer = real(name)
    row = {"prompt": "Q", "chosen": THOUGHT, "rejected": [bot(THOUGHT.replace("Add", "Guess"))]}
    prompt, chosen, rejected, _ = read_one("dpo", row, tmp_path, tokenizer)
    assert tokenizer.decode(prompt + chosen).endswith(THOUGHT)
    assert "<think>\nGuess.\n</think>" in tokenizer.decode(prompt + rejected)
    assert tokenizer.decode(prompt + chosen).count("<think>") == 1


def test_template_kwargs_come_from_the_flag_or_the_row(tmp_path):
    mine, _ = both("qwen3")
    off = {"enable_thinking": False}
    expected = expected_exchanges("qwen3", TWO, 2, **off)
    assert expected != expected_exchanges("qwen3", TWO, 2)
    by_flag = read_one(
        "lora", {"messages": TWO}, tmp_path, mine, chat_template_kwargs=json.dumps(off)
    )
    by_row = read_one("lora", {"messages": TWO, "chat_template_kwargs": off}, tmp_path, mine)
    assert exchanges(by_flag) == exchanges(by_row) == expected

    with pytest.raises(common.UserError, match="is thinking off"):
        read_one("lora", LAYOUTS["OpenR1"][0] | {"chat_template_kwargs": off}, tmp_path, mine)
    for wrong in "{enable_thinking: False}", "[1]":
        with pytest.raises(common.UserError, match="^--chat-template-kwargs"):
            read_one("lora", {"messages": TWO}, tmp_path, mine, chat_template_kwargs=wrong)


@pytest.mark.parametrize("name", ["qwen3", "llama3_2"])
def test_control_tokens_stay_text_in_every_field(name, tmp_path, capsys):
    tokenizer = real(name)

    def controls(word):
        calls = [{"type": "function", "function": {"name": word, "arguments": {word: [word]}}}]
        reply = bot(word, reasoning_content=word, tool_calls=calls)
        chat = [user(word), reply, RESULT | {"content": word}, bot(word)]
        row = {"system": word, "tools": [{"name": word}], "messages": chat}
        spans = read_one("lora", row, tmp_path, tokenizer)
        return [i for prompt, rest, _ in spans for i in prompt + rest if i in tokenizer.control]

    harmless = controls("word")
    assert "control tokens" not in capsys.readouterr().out
    assert controls(tokenizer.decode(tokenizer.stop_ids, control=True)) == harmless
    assert "control tokens spelled out" in capsys.readouterr().out


def test_templates_have_the_helpers_of_transformers():
    source = (
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% break %}"
        "{% endfor %} {{ strftime_now('%Y') | length }} {{ pad_token }}"
        " {{ {'b': 'é<', 'a': 1} | tojson }} {{ messages[0].content | tojson(ensure_ascii=True) }}"
    )
    tokenizer = with_template(source, pad_token={"content": "PAD"})
    ids = tokenizer.encode_prompt("<|end|>")
    assert tokenizer.decode(ids) == '<|end|> 4 PAD {"b": "é<", "a": 1} "<|end|>"'


def test_the_default_of_several_named_templates_is_used():
    plain = with_template(None)
    named = [{"name": "rag", "template": "?"}, {"name": "default", "template": BRACKETS}]
    tokenizer = type(plain)(plain.spec, plain.settings | {"chat_template": named})
    assert text(tokenizer, tokenizer.encode_prompt("Q")) == "[u]Q$[a]"
