"""Write the inputs and records in this folder, by running the release.

    git worktree add ../release ec2dcc3
    PYTHONPATH=../release python tests/release/record.py

The release does not change, so this is needed only for a new case in cases.py. It rewrites:

    inputs/         tiny models, adapters and data
    names.json      the flags, functions, classes and constants of the nine modules
    numbers.json    the log and summary of each of cases.NUMBERS
    stopped/        the format-1 folder of each of cases.STOPPED
    resumed/        the log, summary and weights to which the release resumes those folders
"""

import ast
import importlib
import inspect
import json
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import fields, replace
from itertools import product
from pathlib import Path
from random import Random
from unittest import mock

import cases
import torch

import common

RELEASE = Path(common.__file__).parent
INPUTS = cases.HERE / "inputs"
MODULES = {name: importlib.import_module(name) for name in ["common", *cases.SCRIPTS]}


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n", "utf-8")


def train(case, settings, output_dir, **changes):
    return cases.train(MODULES[cases.script_of(case)], settings, output_dir, **changes)


# ---- Inputs ------------------------------------------------------------------------------------

ALPHABET = b"0123+=? \n"
WORDS = ["<think>", "</think>", "<answer>", "</answer>", "User: ", "\n\nAssistant:", "#### "]
WORDS += ["add ", "say ", "so ", "итак "]  # reasoning in two writing systems, for r1.py's reward
CHAT_TEMPLATE = (
    "{% for turn in messages %}"
    "{{ 'User: ' if turn.role == 'user' else '\n\nAssistant:' }}{{ turn.content }}<|end|>"
    "{% endfor %}"
    "{{ '\n\nAssistant:' if add_generation_prompt }}"
)
DIGIT_PAIRS = list(product(range(4), repeat=2))
EVAL_PAIRS = [(10, 1), (2, 10), (11, 3), (12, 12)]
LONG_PROMPTS = [f"{digit}+3+3+3+3+3+3?" for digit in range(4)]


def write_rows(name, rows):
    lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows]
    (INPUTS / f"{name}.jsonl").write_text("".join(lines), "utf-8")


def sum_row(a, b):
    answer = (a + b) % 2
    return {"prompt": f"{a}+{b}?", "answer": str(answer), "steps": f"={answer}\n#### {answer}"}


def question_row(a, b):
    return {"prompt": f"add {a}+{b}", "answer": str((a + b) % 2)}


def in_tags(reasoning, answer):
    return f"<think>{reasoning}</think><answer>{answer}</answer>"


def digits(rng):
    return "".join(rng.choices("0123", k=rng.randint(1, 5)))


def different_digits(rng, count):
    replies = []
    while len(replies) < count:
        reply = digits(rng)
        if reply not in replies:
            replies.append(reply)
    return replies


def write_data():
    rng = Random(0)
    for suffix, numbers in ("", DIGIT_PAIRS), ("_eval", EVAL_PAIRS):
        sums = [sum_row(a, b) for a, b in numbers]
        prompts = [row["prompt"] for row in sums]
        write_rows(f"questions{suffix}", [question_row(a, b) for a, b in numbers])
        write_rows(f"replies{suffix}", [{"prompt": p, "completion": digits(rng)} for p in prompts])
        pairs = []
        for prompt in prompts:
            chosen, rejected = different_digits(rng, 2)
            pairs.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
        write_rows(f"pairs{suffix}", pairs)

        # grpo.py's released split differs from today's only in coming after rows are skipped.
        if not suffix:
            sums += [sum_row(1, 1) | {"prompt": prompt} for prompt in LONG_PROMPTS]
        write_rows(f"sums{suffix}", sums)
        write_rows(f"prompts{suffix}", [{"prompt": row["prompt"]} for row in sums])

    questions = [question_row(a, b) for a, b in DIGIT_PAIRS]
    write_rows("traces", [q | {"completion": in_tags("so ", q["answer"])} for q in questions])
    general = [{"prompt": f"say {a}{b}", "completion": str(a % 2)} for a, b in DIGIT_PAIRS[:10]]
    write_rows("general", general)
    chats = []
    for exchanges in [1, 2] * 4:
        roles = ["user", "assistant"] * exchanges
        chats.append({"messages": [{"role": role, "content": digits(rng)} for role in roles]})
    write_rows("chats", chats)
    for name, count in ("text", 200), ("text_eval", 12):
        text = " ".join(digits(rng) for _ in range(count))
        (INPUTS / f"{name}.txt").write_text(text + "\n", "utf-8")


def write_ten_prompts(tokenizer):
    """Files whose lowest hash is the same prompt's, whether its text or its ids are hashed."""
    rng = Random(1)
    while True:
        prompts = [f"{a}+{b}?" for a, b in rng.sample(DIGIT_PAIRS, 10)]
        by_ids = min(prompts, key=lambda prompt: Random(str(tokenizer.encode(prompt))).random())
        if todays_split(prompts) == {by_ids}:
            break
    write_rows("ten_replies", [{"prompt": p, "completion": digits(rng)} for p in prompts])
    rankings = []
    for prompt in prompts:
        scores = [1, 0, 2, 1][: rng.randint(2, 4)]  # out of order, and sometimes with a tie
        responses = different_digits(rng, len(scores))
        rankings.append({"prompt": prompt, "responses": responses, "scores": scores})
    write_rows("ten_rankings", rankings)


def write_table():
    """Runs that lie on Chinchilla's published law."""
    lines = ["params,tokens,loss\n"]
    for params, tokens in product([1e7, 1e8, 1e9], [1e9, 7e9, 5e10]):
        loss = 1.69 + 406.4 / params**0.34 + 410.7 / tokens**0.28
        lines.append(f"{params:.0f},{tokens:.0f},{loss:.6f}\n")
    (INPUTS / "runs.csv").write_text("".join(lines), "utf-8")


def make_tokenizer(**settings):
    plain = common.byte_tokenizer(ALPHABET)
    added = plain.spec["added_tokens"]
    for word in WORDS:
        added.append(added[0] | {"id": added[-1]["id"] + 1, "content": word, "special": False})
    return common.Tokenizer(plain.spec, plain.settings | settings)


def guess(rng, tokenizer):
    """A prompt's ids and a well-formed guess at its answer, in grpo.py's form or in r1.py's."""
    a, b = rng.choice(DIGIT_PAIRS + EVAL_PAIRS)
    answer = rng.choice("01")
    if rng.random() < 0.5:
        prompt = rng.choice([f"{a}+{b}?"] * 4 + [rng.choice(LONG_PROMPTS)])
        reply = rng.choice(["", "=0\n", "=1\n"]) + f"#### {answer}"
    else:
        prompt = [{"role": "user", "content": rng.choice([f"add {a}+{b}", f"say {a}{b}"])}]
        reply = " " + in_tags(rng.choice(["", "so ", "итак "]), answer)
    return tokenizer.encode_prompt(prompt), tokenizer.encode(reply) + tokenizer.stop_ids


def teach(model, tokenizer):
    rng = Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
    for _ in range(1000):
        prompts, replies = zip(*(guess(rng, tokenizer) for _ in range(16)), strict=True)
        logps, mask = common.completion_logps(model, prompts, replies)
        (-logps.sum() / mask.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def write_models(tokenizer):
    torch.manual_seed(0)
    shape = common.ModelConfig(tokenizer.vocab_size, 8, 16, 1, 2, 1, tie_word_embeddings=False)
    model = common.Transformer(shape)
    common.save(model, tokenizer, INPUTS / "random")
    common.save(model, make_tokenizer(chat_template=CHAT_TEMPLATE), INPUTS / "chat")

    gpt2 = common.ModelConfig(tokenizer.vocab_size, 8, 16, 2, 2, model_type="gpt2")
    gpt2 = replace(gpt2, max_position_embeddings=32)
    common.save(common.Transformer(gpt2), tokenizer, INPUTS / "gpt2")

    model = common.Transformer(replace(shape, hidden_size=16, head_dim=8))
    teach(model, tokenizer)
    common.save(model, tokenizer, INPUTS / "taught")


def write_trained_models():
    """Folders as finished runs leave them: models, adapters, and a reward model."""
    with tempfile.TemporaryDirectory() as folder, cases.workspace(folder):
        for base in "random", "gpt2":
            summary = train("lora", cases.LORA, base, model=f"inputs/{base}")
            for part in "model", "adapter":
                shutil.copytree(Path(base, part), INPUTS / f"{base}_lora" / part)
            write_json(INPUTS / f"{base}_lora" / "held_out.json", summary["after"])
        train("instructgpt", cases.NUMBERS["instructgpt-rm"], "rm")
        shutil.copytree("rm/model", INPUTS / "reward_model")


def write_inputs():
    for folder in [path for path in INPUTS.iterdir() if path.is_dir()]:
        shutil.rmtree(folder)
    tokenizer = make_tokenizer()
    write_data()
    write_ten_prompts(tokenizer)
    write_table()
    write_models(tokenizer)
    write_trained_models()


# ---- Names -------------------------------------------------------------------------------------

# Tests reach these by getattr. Their values are not pinned, since the grader may be corrected.
NAMED_IN_STRINGS = ["NUMBER", "PROSE", "REWRITES", "Adapter"]


def callables_of(module, tree):
    """The arguments of each function, class and method. Properties and errors have None."""
    found = {}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef):
            found[node.name] = cases.arguments_of(getattr(module, node.name))
        elif isinstance(node, ast.ClassDef) and node.name != "Config":
            found |= members_of(getattr(module, node.name), node)
    return found


def members_of(cls, node):
    found = {node.name: None if issubclass(cls, Exception) else cases.arguments_of(cls)}
    for member in node.body:
        if isinstance(member, ast.FunctionDef) and not member.name.startswith("__"):
            method = getattr(cls, member.name)
            arguments = cases.arguments_of(method) if callable(method) else None
            found[f"{node.name}.{member.name}"] = arguments
    return found


def constants_of(module, tree):
    """The top-level values that the release's docs, tests or experiments name."""
    patterns = ["README.md", "docs/*.md", "tests/*.py", "experiments/**/*.py"]
    files = [file for pattern in patterns for file in RELEASE.glob(pattern)]
    text = "\n".join(file.read_text("utf-8") for file in files)
    targets = []
    for node in tree.body:
        if isinstance(node, ast.Assign):
            targets += node.targets
        elif isinstance(node, ast.AnnAssign):
            targets.append(node.target)
    names = [n.id for target in targets for n in ast.walk(target) if isinstance(n, ast.Name)]

    owner = rf"\b(?:{module.__name__}|script|module)"  # the last two stand for any script
    ways = rf'{owner}\.|{owner}, "|from {module.__name__} import .*\b|`'
    used = [name for name in names if re.search(rf"(?:{ways}){name}\b", text)]
    constants = {name: cases.as_json(getattr(module, name)) for name in used}
    return constants | {name: cases.ANY for name in names if name in NAMED_IN_STRINGS}


def record_names():
    names = {}
    for name, module in MODULES.items():
        tree = ast.parse(inspect.getsource(module))
        names[name] = {"callables": callables_of(module, tree)}
        names[name]["constants"] = constants_of(module, tree)
        if name in cases.SCRIPTS:
            flags = fields(module.Config)
            choices = {flag.name: cases.choices(flag.type) for flag in flags}
            names[name]["flags"] = {flag.name: cases.as_json(flag.default) for flag in flags}
            names[name]["choices"] = {flag: values for flag, values in choices.items() if values}
    write_json(cases.HERE / "names.json", names)


# ---- Numbers -----------------------------------------------------------------------------------

VARYING = ["step_time", "seconds", "peak_memory_bytes", "config"]


def lasting(value, key=None):
    """Results without what changes from run to run, or is only the wording of a message."""
    if key in VARYING or (key == "problem" and value):
        return cases.ANY
    if isinstance(value, dict):
        return {key: lasting(part, key) for key, part in value.items()}
    if isinstance(value, list):
        return [lasting(part) for part in value]
    return float(f"{value:.8g}") if isinstance(value, float) else value


def record_of(folder):
    results = cases.results(folder)
    norms = [record["grad_norm"] for record in results["log"] if "grad_norm" in record]
    assert all(norm > 0.01 for norm in norms), f"{folder} has a step that learns nothing: {norms}"
    return lasting(results)


def record_numbers():
    numbers = {}
    with tempfile.TemporaryDirectory() as folder, cases.workspace(folder):
        for case, settings in cases.NUMBERS.items():
            train(case, settings, case)
            numbers[case] = record_of(case)
    write_json(cases.HERE / "numbers.json", numbers)


# ---- Stopped runs ------------------------------------------------------------------------------


def todays_split(prompts):
    count = max(len(prompts) // 10, 1)
    return set(sorted(prompts, key=lambda prompt: Random(prompt).random())[:count])


def check_that_the_split_matters(case, settings):
    """Under today's split the run must differ, or a resume could use that split unnoticed."""
    if case in ("zero", "scaling"):  # they split a stream of text, which has no prompts
        return
    if "rm_data" in settings:  # the three files share their prompts, so one can stand for all
        settings = cases.NUMBERS["instructgpt-rm"] | cases.OWN_SPLIT
    lines = Path(settings["data"]).read_text("utf-8").splitlines(keepends=True)
    by_prompt = {json.loads(line)["prompt"]: line for line in lines}
    held = todays_split(list(by_prompt))
    for name, is_held in ("train.jsonl", False), ("test.jsonl", True):
        part = [line for prompt, line in by_prompt.items() if (prompt in held) == is_held]
        Path(name).write_text("".join(part), "utf-8")
    train(case, settings, f"released-split/{case}")
    train(case, settings, f"todays-split/{case}", data="train.jsonl", eval_data="test.jsonl")
    released = lasting(cases.read_log(f"released-split/{case}"))
    todays = cases.read_log(f"todays-split/{case}")
    changes = cases.differences(todays[3:], released[3:], relative=100 * cases.RELATIVE)
    assert any("grad_norm" in change for change in changes), f"{case}: the splits agree"


def train_and_stop(case, settings):
    """Press Ctrl-C as the last step is about to be logged, or a sweep's second run."""
    last = (cases.STOPPED_IN_STAGE.get(case), 2 if case == "scaling" else settings["max_steps"])
    log = common.OutputFolder.log

    def log_or_stop(self, record):
        if (record.get("stage"), record["step"]) == last:
            raise KeyboardInterrupt
        log(self, record)

    with mock.patch.object(common.OutputFolder, "log", log_or_stop), suppress(KeyboardInterrupt):
        train(case, settings, case)
    assert not Path(case, "summary.json").exists(), f"{case} was not stopped"


def record_stopped_runs():
    stopped, resumed = cases.HERE / "stopped", cases.HERE / "resumed"
    for old in stopped, resumed:
        shutil.rmtree(old, ignore_errors=True)
        old.mkdir()
    with tempfile.TemporaryDirectory() as folder, cases.workspace(folder):
        for case, settings in cases.STOPPED.items():
            check_that_the_split_matters(case, settings)
            train_and_stop(case, settings)
            shutil.copytree(case, stopped / case)
            train(case, settings, case, resume=True)
            write_json(resumed / f"{case}.json", record_of(case))
            shutil.copy(Path(case, "model", "model.safetensors"), resumed / f"{case}.safetensors")


if __name__ == "__main__":
    for name, module in MODULES.items():
        is_released = Path(module.__file__).read_bytes() == cases.released_source(name)
        assert is_released, f"{module.__file__} is not the release's: set PYTHONPATH"
    write_inputs()
    record_names()
    record_numbers()
    record_stopped_runs()
