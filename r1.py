"""DeepSeek-R1: reasoning by RL (arXiv:2501.12948). Sections are v1's, settings v2's.

Reward right answers and nothing else, and a base model comes to reason at length: R1-Zero. But
its reasoning is hard to read. R1 mends that in four stages, and then teaches smaller models.

    torchrun r1.py      # offline: every stage, on a tiny model that mixes two languages
    torchrun --nproc-per-node 8 r1.py --stage zero --model Qwen/Qwen3-1.7B --data openai/gsm8k:main

    Sec.    --stage         starts from     learns from                     see
    2.2     zero            the base        accuracy and format rewards     grpo_loss (Eqs. 1-3)
    2.3.1   cold-start      the base        readable traces                 sft_backward
    2.3.2   reasoning-rl    cold-start      also language consistency       language_reward
    2.3.3   rejection-sft   the base        the best samples, general rows  reject
    2.3.4   final-rl        rejection-sft   also preferences, if general    Task.grade
    2.4     distill         the student     rejection-sft's rows            train

Where we differ from the paper:
- Its Eqs. 1-2 print ratios of whole outputs, which would overflow. We take GRPO's token mean.
- A rollout gives one update, not 16. Stages share settings. There is no top-p or safety reward.
"""

import copy
import json
import math
import os
import re
import runpy
import shutil
import time
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate
from pathlib import Path
from random import Random
from statistics import fmean, mode
from typing import Any, Literal, get_args

import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import trange

import common
from common import Row, Tokenizer, Transformer, blame, require, say

Stage = Literal["all", "zero", "cold-start", "reasoning-rl", "rejection-sft", "final-rl", "distill"]
LM = tuple[Transformer, Tokenizer]  # the student need not share the base's tokenizer


@dataclass
class Config:
    """Train a reasoning model as DeepSeek-R1 was. Flags left at None are chosen to suit it."""

    model: str | None = None  # hub id or folder; None pretrains a tiny model on the toy task
    stage: Stage = "all"  # run every stage, or one
    data: str | None = None  # questions and answers; traces, for cold-start or distill alone
    cold_start_data: str | None = None  # traces, or worked solutions; None filters R1-Zero's
    general_data: str | None = None  # prompts and replies that need no reasoning
    general_prompts: str | None = None  # for final-rl; None takes those of --general-data
    eval_data: str | None = None  # None holds out a tenth of --data's prompts
    reward: str | None = None  # FILE.py:FUNCTION, in place of the rule for maths
    general_reward: str | None = None  # FILE.py:FUNCTION, which sees only the summaries
    teacher: str | None = None  # the model to sample from, for rejection-sft alone
    student: str | None = None  # the smaller model to distil into; any tokenizer
    system_prompt: str | None = None  # None is TEMPLATE, and nothing for a tiny model

    num_generations: int = 8  # G, completions a prompt (paper: 16)
    beta: float = 0.001  # weight of the KL term (paper: 0.001)
    epsilon: float = 0.2  # of the clip (paper: 10); with one update, the ratio stays 1 anyway
    temperature: float = 1.0  # of training's samples; evaluation's is 0.6
    reference_steps: int = 400  # the reference becomes the policy every so many steps (paper: 400)
    language_weight: float = 1.0  # of the language reward (paper: 1)
    rejection_prompts: int | None = None  # to sample 4 times each, for a stage's SFT rows
    sft_epochs: int = 2  # paper: 2 to 3
    sft_learning_rate: float | None = None  # falls to a tenth along a cosine (paper: 5e-5)
    learning_rate: float | None = None  # of the RL stages (paper: 3e-6)
    warmup_steps: int = 0  # of the RL stages

    rl_steps: int | None = None  # of R1-Zero; later RL stages take a third (paper: 10,400)
    max_steps: int | None = None  # in place of that, and a cap on SFT; 0 only evaluates
    batch_size: int | None = None  # prompts a step, over all ranks (paper: 32, and 128 in SFT)
    micro_batch_size: int | None = None  # completions in a training pass; 8 times that are sampled
    max_completion_length: int | None = None  # tokens (paper: 32,768)
    max_length: int = 4096  # rows that leave no room for a completion within this are skipped
    eval_size: int | None = None  # most held-out rows to evaluate; 0 skips evaluation
    eval_samples: int | None = None  # k, for pass@1 and cons@k (paper: 4 to 64)
    eval_steps: int = 0  # also evaluate every so many steps
    save_steps: int = 50  # save a checkpoint every so many steps, and at each stage's end

    output_dir: str | None = None  # None makes a new folder under runs/
    resume: bool = False  # continue the run in --output-dir
    seed: int = 0  # decides the order of the rows, the samples, and the tiny model
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"  # auto is CUDA where there is one
    dtype: Literal["float32", "bfloat16"] | None = None  # of matrix products; weights stay fp32
    gradient_checkpointing: bool = False  # recompute activations: less memory, more time
    compile: bool = False  # torch.compile


TEMPLATE = """Solve the user's problem. Work it out between <think> and </think>, and then give \
the result between <answer> and </answer>."""  # like Table 1's, it asks for a form and no method
DEFAULTS = {  # for a tiny model, a real model on a CPU, and a real model on a GPU
    "system_prompt": ("", TEMPLATE, TEMPLATE),
    "rejection_prompts": (1500, 16, 10_000),
    "sft_learning_rate": (1e-3, 1e-4, 5e-5),
    "learning_rate": (3e-4, 1e-5, 3e-6),
    "rl_steps": (60, 5, 1500),
    "max_steps": (None, 5, None),
    "batch_size": (16, 2, 32),
    "micro_batch_size": (128, 4, 8),
    "max_completion_length": (48, 192, 1024),
    "eval_size": (200, 16, 500),
    "eval_samples": (8, 2, 8),
    "dtype": ("float32", "float32", "bfloat16"),
}

# ---- Sec. 2.2.1: GRPO --------------------------------------------------------------------------


def group_advantages(rewards: Tensor) -> Tensor:
    """Eq. 3: A_i = (r_i - mean(r)) / std(r) in each row of rewards (prompts, G)."""
    shifted = rewards - rewards[..., :1]  # so that the mean of equal rewards cannot round
    return (shifted - shifted.mean(-1, keepdim=True)) / (shifted.std(-1, keepdim=True) + 1e-8)


def grpo_loss(
    logps: Tensor, old: Tensor, ref: Tensor, A: Tensor, mask: Tensor, *, beta: float, epsilon: float
) -> tuple[Tensor, Row]:
    """Minus Eq. 1, from log pi, log pi_old, log pi_ref and advantages: (completions, tokens)."""
    # Mask and cap before exp: after it, an overflow would turn the gradient into NaN.
    ratio = (logps - old.detach()).where(mask, 0).clamp(max=20).exp()
    log_u = (ref.detach() - logps).where(mask, 0).clamp(max=20)
    surrogate = torch.minimum(ratio * A, ratio.clamp(1 - epsilon, 1 + epsilon) * A)
    kl = log_u.exp() - log_u - 1  # Eq. 2
    loss = ((beta * kl - surrogate).where(mask, 0).sum(1) / mask.sum(1)).mean()  # a mean of means
    return loss, {"kl": kl.detach().sum() / mask.sum()}


# ---- Secs. 2.2.2 and 2.3.2: rewards, by rule ---------------------------------------------------

NUMBER = r"(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|\.\d+)(?:/\d+)?|\\d?frac\{\d+\}\{\d+\}"
# Not a bare answer: several lines, a very long one, or words that come before any LaTeX.
PROSE = re.compile(r"\n|.{200}|^[^\\]*([a-z]{2}:? +[a-z]{2}|[a-z]{2}:? \$?\d)", re.IGNORECASE)
UNIT = r"(\s*\\(text|mbox|mathrm)\{[a-z /.]*\}| +(?!pi)[a-z][a-z /]+)(\^\d)?"
REWRITES = [  # toward one spelling of each answer
    (r"(?<!\\)\\[!,;: ()]|\\(left|right|displaystyle)|\\?[$%]|\^\{?\\circ\}?|[~°€£]|\*\*", " "),
    (r"^\s*[a-z]\s*(=|\\in\b)|\.\s*$", ""),  # "x =" before it, or a full stop after it
    (rf"(?<=[\d}}]){UNIT}\s*$", ""),
    (r"\\(?:text\w*|mbox|math\w+)\{([^{}]*)\}", r"\1"),
    (r"(?<=\d) +(\d+)/(\d+)", r"\\frac{\1}{\2}"),  # 1 1/2
    (r"\s|(?<=\\)[dt](?=frac)", ""),  # spaces, and the d of \dfrac
    (r"\{([\w,]|\\pi)\}|^\((\w)\)$", r"\1\2"),  # \sqrt{2}, 10{,}000 and the choice (c)
]


def final_answer(text: str) -> str:
    """What the last \\boxed{} holds, else what follows the last ####, else the last number."""
    if "\\boxed{" in text:
        rest = text.rpartition("\\boxed{")[2][:200]
        depths = list(accumulate((char == "{") - (char == "}") for char in rest))
        return rest[: depths.index(-1)] if -1 in depths else ""
    if "####" in text:
        text = text.rpartition("####")[2].strip()
        line = text.partition("\n")[0]
        if not PROSE.search(line):
            return line
        text = line if re.match(r"\W*\d", line) else text  # "18 eggs a day", or a Markdown heading
    text = text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",")
    return ["", *re.findall(rf"(?:(?<![\w)])-\\?\$?)?(?:{NUMBER})", text)][-1]  # 5-3 is not -3


def value_of(answer: str) -> Fraction | str:
    """An exact number if the answer is one, else its text. Nothing is ever evaluated."""
    text = answer[:200].lower().replace("\N{MINUS SIGN}", "-")
    for pattern, replacement in REWRITES:
        text = re.sub(pattern, replacement, text)
    text = text.replace(",", "") if re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d+)?", text) else text
    if found := re.fullmatch(r"(-?)(\d*)\\frac(\d|\{-?\d+\})([1-9]|\{[1-9]\d+\})", text):
        sign, whole, top, bottom = (part.strip("{}") for part in found.groups())
        return int(sign + "1") * (int(whole or 0) + Fraction(int(top), int(bottom)))
    is_number = re.fullmatch(r"[+-]?(\d*\.?\d+(e[+-]?\d\d?)?|\d+/0*[1-9]\d*)", text)
    return Fraction(text) if is_number else text


def gold_value(answer: object) -> Fraction | str:
    """A gold answer may be bare, or a worked solution. One that is unusable gives ""."""
    text = str(answer).strip() if isinstance(answer, str | int | float) and answer == answer else ""
    worked = "\\boxed{" in text or "####" in text or PROSE.search(text)
    return value_of(final_answer(text) if worked else text)


def split_reply(text: str) -> tuple[str, str]:
    """The reasoning, and the summary after it. Reasoning that never ends has no summary."""
    reasoning, closed, rest = text.rpartition("</think>")
    if "<think>" in rest:
        reasoning, rest = text, ""
    summary = rest.rpartition("<answer>")[2].partition("</answer>")[0]
    return reasoning.replace("<think>", ""), summary.strip()


def accuracy_reward(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """1 if the summary, never the reasoning, has the gold value. To paste, copy from NUMBER on."""
    given = [gold_value(split_reply(text)[1]) for text in completions]
    return [float(a != "" and a == gold_value(gold)) for a, gold in zip(given, answer, strict=True)]


def format_reward(completions: list[str], prompts: Any = None, **_: Any) -> list[float]:
    """1 for <think>...</think><answer>...</answer> and no more. A prompt may open the first."""
    rewards = []
    for prompt, text in zip(prompts or [""] * len(completions), completions, strict=True):
        text = "<think>" + text if str(prompt).rstrip().endswith("<think>") else text
        parts = [part.strip() for part in re.split(r"(</?(?:think|answer)>)", text)]
        tags, outside, answer = parts[1::2], parts[::4], parts[6:7]  # text and tags take turns
        tagged = tags == ["<think>", "</think>", "<answer>", "</answer>"]
        rewards.append(float(tagged and any(answer) and not any(outside)))
    return rewards


def scripts_of(text: str) -> list[str]:
    """The writing system of each word. Maths has none, and a Chinese or Japanese sign is a word."""
    maths = r"\$\S(?:[^$\n]{0,200}[^$\s])?\$|\\[(\[].{0,200}?\\[)\]]|\\[a-z]+|\b[a-zA-Zα-ω]\b"
    words = re.findall(r"[ぁ-ヺ一-鿿]|[^\W\d_ぁ-ヺ一-鿿]+", re.sub(maths, " ", text))
    names = [unicodedata.name(word[0], "?").split()[0] for word in words if word[0].isalpha()]
    return ["CJK" if name in ("HIRAGANA", "KATAKANA") else name for name in names]


def language_reward(completions: list[str], prompts: list[str], **_: Any) -> list[float]:
    """The share of the reasoning's words in the prompt's writing system; 1 if it has no words."""
    rewards = []
    for prompt, text in zip(prompts, completions, strict=True):
        words = scripts_of(split_reply(text)[0])
        rewards.append(words.count(mode(scripts_of(prompt) or words)) / len(words) if words else 1)
    return rewards


# ---- Sampling, grading and evaluation ----------------------------------------------------------


@dataclass
class Task:
    config: Config
    reward: Any  # the function that grades a reply to a reasoning prompt
    general_reward: Any  # and the one for the summary of a reply to a general one
    tests: list[Row]

    def ask(self, tokenizer: Tokenizer, row: Row) -> tuple[list[int], str]:
        """A prompt's ids in the template, and "<think>" if a chat template has opened it."""
        turns = [{"role": "user", "content": row["prompt"]}]
        ids = tokenizer.encode_prompt(turns, self.config.system_prompt)
        return ids, "<think>" if tokenizer.decode(ids[-8:]).rstrip().endswith("<think>") else ""

    def rollout(self, model: LM, rows: list, G: int, temperature: float, key: list) -> list[Row]:
        """G graded samples of each row, seeded by `key`."""
        (policy, tokenizer), config = model, self.config

        def sample(chunk: range) -> list[Row]:
            prompts, openings = zip(*(self.ask(tokenizer, rows[i]) for i in chunk), strict=True)
            seeds, stop = [(config.seed, i, *key) for i in chunk], tokenizer.stop_ids
            limit, samples = config.max_completion_length, []
            replies = common.generate(policy, prompts, seeds, stop, limit, temperature, G)
            for j, i in enumerate(chunk):
                group = replies[j * G : (j + 1) * G]
                texts = [openings[j] + tokenizer.decode(ids).strip() for ids in group]
                for ids, marks in zip(group, self.grade(rows[i], texts), strict=True):
                    samples.append(rows[i] | marks | {"ids": (prompts[j], ids), "length": len(ids)})
            return samples

        return common.share_out(sample, range(len(rows)), max(1, 8 * config.micro_batch_size // G))

    def grade(self, row: Row, texts: list[str]) -> list[Row]:
        """One row's completions, with their rewards. A function gets every column as a list."""
        columns = {name: [value] * len(texts) for name, value in row.items()}
        columns["prompts"], summaries = columns["prompt"], [split_reply(t)[1] for t in texts]
        marks: Row = {"completion": texts, "format": format_reward(texts)}
        marks["consistency"] = language_reward(texts, columns["prompts"])
        with blame("the reward function"):
            if row["is_general"]:
                key, scores = "general", self.general_reward(completions=summaries, **columns)
            else:
                key, scores = "accuracy", self.reward(completions=texts, **columns)
            marks[key] = scores = [float(score) for score in scores]
            sound = len(scores) == len(texts) and all(map(math.isfinite, scores))
            require(sound, f"{scores} is not one finite number for each of {len(texts)} replies")
        return [{key: values[i] for key, values in marks.items()} for i in range(len(texts))]

    def evaluate(self, model: LM) -> Row:
        """Sec. 3: "accuracy" is pass@1, the mean over k samples. cons@k is that of their vote."""
        k, winners = self.config.eval_samples, []
        samples = self.rollout(model, self.tests, k, 0.6, key=[0])
        reasoning = [s for s in samples if not s["is_general"]]
        for group in (reasoning[i : i + k] for i in range(0, len(reasoning), k)):
            votes = [gold_value(split_reply(s["completion"])[1]) for s in group]
            winners.append(group[votes.index(mode([v for v in votes if v != ""] or votes))])
        for s in winners[:2]:
            say(f"  {s['prompt']!r:.200} -> {s['completion']!r:.400}")
        voted = {f"cons@{k}": fmean(s["accuracy"] for s in winners)} if winners else {}
        return describe(samples) | describe(reasoning) | voted  # general rows add only a score


def describe(samples: list[Row]) -> Row:
    keys = "accuracy", "format", "consistency", "length", "general"
    return {key: fmean(found) for key in keys if (found := [s[key] for s in samples if key in s])}


def reject(task: Task, teacher: LM, rows: list[Row], general: list[Row], file: Path) -> list[Row]:
    """Sec. 2.3.3: sample, keep what is right and readable, add `general`, and save the rows."""
    if file.exists() or task.config.max_steps == 0:  # the run was resumed, or only evaluates
        return common.read_rows(str(file), []) if file.exists() else []
    rows = common.batch_at(rows, 1, min(task.config.rejection_prompts, len(rows)), task.config.seed)
    counts, kept = Counter[str](), dict[tuple, Row]()
    for s in task.rollout(teacher, rows, 4, task.config.temperature, key=[0, 1]):
        text = s["completion"]
        faults = {"ill-formed": not s["format"], "wrong": s["accuracy"] <= 0}
        faults |= {"in mixed languages": s["consistency"] < 1, "with code": "```" in text}
        faults["with a long paragraph"] = max(map(len, text.split("\n"))) > 1000
        counts[next((fault for fault in faults if faults[fault]), "kept")] += 1
        if not any(faults.values()):
            kept[s["prompt"], text] = s  # only once, if it was sampled again
    say(report := "Of the samples, " + ", ".join(f"{n} {what}" for what, n in counts.items()))
    require(kept, f"{report}. None is kept: try --stage cold-start, or more --rejection-prompts")
    write_rows(rows := [*kept.values(), *general], "prompt completion answer", file)
    return rows


def write_rows(rows: list[Row], keys: str, file: Path) -> None:
    if common.rank() == 0:
        lines = (json.dumps({key: row.get(key) for key in keys.split()}) + "\n" for row in rows)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.with_suffix(".tmp").write_text("".join(lines), "utf-8")
        file.with_suffix(".tmp").replace(file)


# ---- Data --------------------------------------------------------------------------------------

PROMPTS, ANSWERS = ["instruction", "prompt", "question", "problem"], ["answer", "solution"]
REPLIES = ["completion", "output", "response", "messages", "chosen"]


def tidy(row: Row) -> Row:
    """Give a row a "prompt", an "answer" and a "completion" in tags. It may lack the last two."""
    kinds = PROMPTS, ANSWERS, REPLIES
    prompt, answer, reply = (next((row[k] for k in keys if k in row), "") for keys in kinds)
    if chat := row.get("conversations"):  # ShareGPT's, with any chosen reply after it
        who, chat = dict(human="user", gpt="assistant"), [*chat, row.get("chosen")]
        reply = [{"role": who.get(t["from"], t["from"]), "content": t["value"]} for t in chat if t]
    if isinstance(reply, str) and reply.startswith("\n\nHuman:"):  # hh-rlhf's whole dialogues
        start, _, reply = reply.replace("\n\nHuman:", "\n\nUser:").rpartition("\n\nAssistant:")
        prompt = start.removeprefix("\n\nUser:").strip()
    elif isinstance(reply, list) and reply and isinstance(reply[-1], dict):  # messages
        is_open = reply[-1].get("role") == "user"  # nobody has answered yet
        prompt, reply = (reply, "") if is_open else (reply[:-1] or prompt, reply[-1]["content"])
    if isinstance(prompt, list):  # earlier turns become part of one question
        turns = [f"{turn['role'].title()}: {turn['content']}" for turn in prompt]
        prompt = "\n\n".join(turns).removeprefix("User: ")
    require(str(prompt or "").strip(), f"no prompt in {' or '.join(PROMPTS)}, among {[*row]}")
    prompt = "\n\n".join(filter(None, [str(prompt), row.get("input") or row.get("context")]))
    answer, reply = (str(x) if isinstance(x, str | int | float) else "" for x in (answer, reply))
    worked = reply or str(row.get("solution") or answer)
    if "</think>" not in worked and re.search(r"\\boxed\{|#### .+\s*$", worked):  # make it a trace
        work = re.sub(r"<<.*?>>|####.*\s*$", "", worked).strip()  # <<2+2=4>> is GSM8K's calculator
        reply = f"<think>{work}</think><answer>{final_answer(worked)}</answer>"
    if reply.strip() and "</think>" not in reply:
        reply = f"<think></think><answer>{reply.strip()}</answer>"
    return row | {"prompt": prompt, "answer": answer, "completion": reply.strip()}


def read(source: str, needed: str, task: Task, tokenizer: Tokenizer, general: bool) -> list[Row]:
    """The rows of `source` that have the `needed` part, and leave room to reply."""
    rows, config = common.read_rows(source, PROMPTS + ANSWERS + REPLIES), task.config
    for i, row in enumerate(rows):
        with blame(f"{source}, row {i + 1}"):
            rows[i] = row = tidy(row) | {"is_general": general}
            usable = needed != "answer" or gold_value(row["answer"]) != ""
            require(usable, f"no usable answer or solution: {row['answer']!r:.80} among {[*row]}")
    room = config.max_length - config.max_completion_length
    kept = [row for row in rows if row[needed] and len(task.ask(tokenizer, row)[0]) <= room]
    why = f"skipped for no {needed}, or a prompt over {room} tokens (see --max-length)"
    require(kept, f"{source}: all rows {why}")
    say(f"{source}: {len(rows) - len(kept)} of {len(rows)} rows {why}")
    if texts := [v for row in kept if (v := gold_value(row["answer"])) and type(v) is str]:
        say(f"{len(texts)} answers are not read as numbers, and must match as text: {texts[:5]}")
    return kept


def read_data(task: Task, tokenizer: Tokenizer, config: Config) -> Row:
    """Each file's rows, less every prompt that is held out in `task.tests`."""
    gold, sft = "prompt" if config.reward else "answer", config.stage in ("cold-start", "distill")
    needs = dict(data="completion" if sft else gold, eval_data=gold, general_prompts="prompt")
    needs |= dict(cold_start_data="completion", general_data="completion")
    given = {name: source for name in needs if (source := getattr(config, name))}
    files = {k: read(given[k], needs[k], task, tokenizer, general="general" in k) for k in given}
    files.setdefault("general_prompts", files.get("general_data", []))
    held = []
    for rows in files["data"], files["general_prompts"] if task.general_reward else []:
        by_prompt = {row["prompt"]: row for row in rows}  # a tenth, the same whatever the seed
        hashed = sorted(by_prompt, key=lambda prompt: Random(prompt).random())
        held.append([by_prompt[p] for p in hashed[: min(math.ceil((len(hashed) - 1) / 10), 1000)]])
    held[0] = files.pop("eval_data", held[0])
    task.tests = [row for rows in held for row in rows[: task.config.eval_size]]
    unseen = {row["prompt"] for rows in held for row in rows}
    for name, rows in files.items():
        files[name] = [row for row in rows if row["prompt"] not in unseen]
        require(files[name] or not rows, f"all the prompts of {name} are held out, to be tested on")
    return files


# ---- The toy task ------------------------------------------------------------------------------

LANGUAGES = {"add": " is ", "сложи": " будет "}  # how to ask for a sum, and how to state one
WORDS = ["<think>", "</think>", "<answer>", "</answer>", "User: ", "\n\nAssistant:", "echo"]
TOY_PRETRAINING: Row = dict(max_steps=1200, sft_epochs=4, batch_size=32, sft_learning_rate=2e-3)


def echo_reward(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    """The toy's stand-in for a preference model: the share of letters echoed in their places."""
    pairs = zip((prompt.split()[-1] for prompt in prompts), completions, strict=True)
    return [sum(map(str.__eq__, asked, said)) / max(len(asked), len(said)) for asked, said in pairs]


def make_toy(folder: Path, seed: int) -> Row:
    """Write sums modulo 5 and words to echo, with sloppy replies to pretrain on. Returns flags.

    Most replies skip the work, which so small a model needs. Some lack tags, or mix languages.
    """
    say("The toy's general reward is a program, which stands in for a preference model")
    rng, sums, echoes = Random(0), [], []
    for _ in range(10_000):
        verb, digits = rng.choice([*LANGUAGES]), rng.choices(range(5), k=rng.randint(4, 6))
        totals, work = [total % 5 for total in accumulate(digits)], ""
        for j in range(1, len(digits)) if rng.random() < 0.35 else []:
            word = LANGUAGES[verb if rng.random() < 0.4 else rng.choice([*LANGUAGES])]
            work += f"{totals[j - 1]}+{digits[j]}{word}{totals[j]}\n"
        summary = f"<answer>{totals[-1]}</answer>" if rng.random() < 0.7 else totals[-1]
        row = {"prompt": f"{verb} {'+'.join(map(str, digits))}", "answer": str(totals[-1])}
        sums.append(row | {"completion": f"<think>{work}</think>{summary}"})
    for word in ("".join(rng.choices("wxyz", k=5)) for _ in range(1500)):
        said = "".join(c if rng.random() < 0.5 else rng.choice("wxyz") for c in word)
        echoes.append({"prompt": f"echo {word}", "completion": said})
    write_rows(sums, "prompt answer completion", data := folder / "sums.jsonl")
    write_rows(echoes, "prompt completion", general := folder / "echoes.jsonl")

    torch.manual_seed(seed)
    tokenizer = common.byte_tokenizer()
    added, paths = tokenizer.spec["added_tokens"], dict(data=data, general_data=general)
    for word in *WORDS, *LANGUAGES, *LANGUAGES.values():  # a token each, to keep replies short
        added.append(added[0] | {"id": 256 + len(added), "content": word, "special": False})
    for flag, width in ("model", 96), ("student", 64):
        model = Transformer(common.ModelConfig(256 + len(added), width, 8 * width // 3, 2, 4))
        paths[flag] = folder / f"untrained-{flag}"
        common.save(model, tokenizer, paths[flag])
    return {flag: str(path) for flag, path in paths.items()}


# ---- Training ----------------------------------------------------------------------------------


def rl_backward(policy: Transformer, reference: Transformer, samples: list, config: Config) -> Row:
    """Eq. 1's gradient. A sample's rewards are simply added."""
    weights = {"accuracy": 1, "format": 1, "consistency": config.language_weight, "general": 1}
    rewards = torch.tensor([math.fsum(weights[k] * s.get(k, 0) for k in weights) for s in samples])
    A = group_advantages(rewards.view(-1, config.num_generations)).view(-1, 1).to(policy.device)

    def part(micro: range) -> list[Tensor]:
        inputs: Any = *zip(*(samples[i]["ids"] for i in micro), strict=True), config.temperature
        logps, mask = common.completion_logps(policy, *inputs)
        ref = common.completion_logps(reference, *inputs)[0] if config.beta else logps
        settings = {"beta": config.beta, "epsilon": config.epsilon}
        loss, metrics = grpo_loss(logps, logps, ref, A[micro], mask, **settings)  # pi is pi_old
        (loss := loss * len(micro) / len(samples)).backward()
        return [torch.stack([loss.detach(), metrics["kl"] * mask.sum()]).cpu()]

    parts = common.share_out(part, range(len(samples)), config.micro_batch_size)
    (loss, kl), tokens = torch.stack(parts).sum(0).tolist(), sum(s["length"] for s in samples)
    return {"loss": loss, "reward": rewards.mean().item(), "kl": kl / tokens} | describe(samples)


def sft_backward(model: LM, rows: list[Row], task: Task) -> Row:
    """The gradient of the mean next-token loss on the completions. It counts those it cuts."""
    (policy, tokenizer), pairs, cut = model, [], 0
    for row in rows:
        prompt, opening = task.ask(tokenizer, row)
        space, stop = "" if tokenizer.template else " ", tokenizer.stop_ids[:1]  # after Assistant:
        reply = tokenizer.encode(space + row["completion"].removeprefix(opening)) + stop
        pairs.append((prompt, reply[: task.config.max_length - len(prompt)]))
        cut += len(pairs[-1][1]) < len(reply)

    def part(micro: list) -> list[float]:
        logps, _ = common.completion_logps(policy, [p for p, _ in micro], [r for _, r in micro])
        (loss := -logps.sum() / sum(len(reply) for _, reply in pairs)).backward()
        return [loss.item()]

    return {"loss": sum(common.share_out(part, pairs, task.config.micro_batch_size)), "cut": cut}


def optimizer_step(optimizer: torch.optim.Optimizer, learning_rate: float) -> Row:
    """Add up the ranks' gradients, clip their norm to 1, and step."""
    weights = optimizer.param_groups[0]["params"]
    for p in weights if dist.is_initialized() else []:
        p.grad = torch.zeros_like(p) if p.grad is None else p.grad  # this rank had no share
        dist.all_reduce(p.grad)
    norm = nn.utils.clip_grad_norm_(weights, 1.0).item()
    require(math.isfinite(norm), "the loss is not finite: try a lower learning rate")
    optimizer.param_groups[0]["lr"] = learning_rate
    optimizer.step()
    optimizer.zero_grad()
    return {"grad_norm": norm, "learning_rate": learning_rate}


def run_stage(name: str, model: LM, rows: list[Row], task: Task, config: Config) -> Row:
    """Train a model in place, by RL or SFT, as an ordinary run in the subfolder `name`."""
    (policy, tokenizer), folder, size = model, Path(config.output_dir, name), config.batch_size
    config = replace(config, output_dir=str(folder), resume=(folder / "settings.json").exists())
    out, is_rl = common.OutputFolder(config, name), name == "zero" or name.endswith("-rl")
    common.place(policy, common.pick_device(config.device), config)
    weights = [p for p in policy.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(weights, betas=(0.9, 0.95), weight_decay=0, fused=True)
    reference = copy.deepcopy(policy).requires_grad_(False) if is_rl else None
    parts: list[Any] = [policy, optimizer, reference] if is_rl else [policy, optimizer]
    for part, saved in zip(parts, (state := out.start(config)).pop("parts", []), strict=False):
        part.load_state_dict(saved)
    if config.stage != name and state and (folder / "summary.json").exists():  # done, and built on
        return common.read_json(folder / "summary.json") | {"history": out.history}
    before = state["before"] if state else task.evaluate(model)

    planned = math.ceil(config.sft_epochs * len(rows) / size)
    steps = math.ceil(config.rl_steps / (1 if name == "zero" else 3)) if is_rl else planned
    if config.max_steps is not None:
        steps = config.max_steps if is_rl else min(planned, config.max_steps)
    for step in trange(len(out.history) + 1, steps + 1, desc=name, disable=common.rank() > 0):
        started, batch = time.perf_counter(), common.batch_at(rows, step, size, config.seed)
        if is_rl:
            if (step - 1) % config.reference_steps == 0:
                reference.load_state_dict(policy.state_dict())
            samples = task.rollout(model, batch, config.num_generations, config.temperature, [step])
            write_rows(samples[::8], "prompt completion accuracy", folder / f"traces/{step}.jsonl")
            record = rl_backward(policy, reference, samples, config)
            rate = config.learning_rate * min(1, step / max(1, config.warmup_steps))
        else:
            record = sft_backward(model, batch, task)
            rate = config.sft_learning_rate * (0.55 + 0.45 * math.cos(math.pi * step / planned))
        record |= optimizer_step(optimizer, rate) | {"step_time": time.perf_counter() - started}
        if config.eval_steps and step % config.eval_steps == 0:
            record |= {f"eval_{key}": value for key, value in task.evaluate(model).items()}
        out.log({"stage": name, "step": step} | record)
        if name == "zero" and step == min(5, steps) and not any(r["reward"] for r in out.history):
            say("The base model has earned no reward, so it learns nothing: try --stage cold-start")
        if step == steps or (config.save_steps and step % config.save_steps == 0):
            out.save(before=before, parts=[part.state_dict() for part in parts])
    if common.rank() == 0:
        common.save(policy, tokenizer, folder / "model")
    return out.finish(before, task.evaluate(model) if steps else before) | {"history": out.history}


def train(config: Config, model: Transformer | None = None) -> Row:
    """Train `config.model`, or what requires grad in a ready `model` like it. Returns a summary."""
    check(config)
    device, toy, alone = common.pick_device(config.device), not config.model, config.stage != "all"
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():  # from torchrun
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    out = common.OutputFolder(config, "r1")
    [files] = common.share_out(lambda _: [make_toy(out.path, config.seed) if toy else {}], ["once"])
    inputs = replace(config, **files)  # rank 0 made any toy, while the others waited
    base, tokenizer = common.load(inputs.model)
    base, other = model or base, inputs.teacher or inputs.student
    second = common.load(other) if other else (base, tokenizer)  # the student, or the teacher
    n = min(config.max_length, *(m.config.max_position_embeddings for m in (base, second[0])))
    config = fill_defaults(replace(config, output_dir=str(out.path), max_length=n), base, device)
    reward, preference = load_function(config.reward), load_function(config.general_reward)
    task = Task(config, reward or accuracy_reward, echo_reward if toy else preference, [])
    data = read_data(task, tokenizer, inputs)
    problems, general = data["data"], data.get("general_data", [])
    out.start(config)
    out.save()  # the settings alone, for --resume to check: each stage has its own checkpoint

    for name, net in [("base", base), ("student", second[0])] if toy else []:  # pretraining
        settings = replace(config, **TOY_PRETRAINING)
        run_stage(name, (net, tokenizer), problems + general, replace(task, tests=[]), settings)
    runs, policy, taught = {}, (copy.deepcopy(base), tokenizer), problems
    for name in [config.stage] if alone else get_args(Stage)[1:]:  # Secs. 2.2 to 2.4: the recipe
        rows, file = problems, out.path / name / "rows.jsonl"
        if name == "cold-start" and not alone:  # the base again, on R1-Zero's readable traces
            rows = data.get("cold_start_data") or reject(task, policy, problems, [], file)
            policy = copy.deepcopy(base), tokenizer
        elif name == "rejection-sft":  # the base again, on the best that its teacher writes
            teacher = (common.place(second[0], device, config), second[1]) if alone else policy
            rows = taught = reject(task, teacher, problems, general, file)
            policy = copy.deepcopy(base), tokenizer
        elif name == "final-rl":  # we mix general prompts in all along, and the paper only late
            rows = problems + data["general_prompts"]
        elif name == "distill":
            policy, rows = second, taught
        settings = replace(config, language_weight=0) if name == "zero" else config
        runs[name] = run_stage(name, policy, rows, task, settings)

    first, last = ([config.stage] * 2) if alone else ("zero", "final-rl")
    figures = {"base": runs[first]["before"]} | {name: run["after"] for name, run in runs.items()}
    figures |= {} if alone else {"student": runs["distill"]["before"]}
    say(" " * 14 + "".join(f"{key:>13}" for key in figures["base"]))
    for name, values in figures.items():
        say(f"{name:<14}" + "".join(f"{value:>13.3f}" for value in values.values()))
    for record in (record for run in runs.values() for record in run["history"]):
        out.log(record)
    if common.rank() == 0:
        shutil.copytree(out.path / last / "model", out.path / "model", dirs_exist_ok=True)
        plot(runs[first]["history"], out.path / "curves.png")
    return out.finish(figures["base"], figures[last], stages=figures)


def plot(history: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3), layout="constrained")
    for i, key in enumerate(["accuracy", "length", "consistency", "loss"], 1):  # Figs. 2 and 3
        figure.add_subplot(1, 4, i, xlabel="step", ylabel=key).plot([r.get(key) for r in history])
    figure.savefig(path, dpi=120)


def load_function(name: str | None) -> Any:
    with blame(f"{name} does not load as FILE.py:FUNCTION"):
        return name and runpy.run_path(name.rpartition(":")[0] or name)[name.rpartition(":")[2]]


def check(config: Config) -> None:
    """Whatever a stage lacks is named before any starts."""
    needs = {"all": "general_data general_reward student", "rejection-sft": "teacher"}
    needs["final-rl"] = "general_reward" + ("" if config.general_data else " general_prompts")
    needed = ["model", "data", *needs.get(config.stage, "").split()]
    missing = [f"--{key.replace('_', '-')}" for key in needed if not getattr(config, key)]
    toy = not any(getattr(config, key) for key in needed + needs["all"].split())
    require(toy or not missing, f"missing {', '.join(missing)}")
    require(config.stage == "rejection-sft" or not config.teacher, "--teacher is for rejection-sft")
    require(config.num_generations > 1, "--num-generations must be 2 or more, to compare a group")
    may_be_zero = "beta|seed|language_weight|eval_size|(max|warmup|eval|save)_steps"
    for key, value in vars(config).items():
        if type(value) in (int, float) and not (value == 0 and re.fullmatch(may_be_zero, key)):
            require(0 < value < math.inf, f"--{key.replace('_', '-')} cannot be {value}")


def fill_defaults(config: Config, policy: Transformer, device: torch.device) -> Config:
    size = sum(p.numel() for p in policy.parameters())
    column = 0 if size < 5e6 else 2 if device.type == "cuda" else 1
    chosen: Row = {k: row[column] for k, row in DEFAULTS.items() if getattr(config, k) is None}
    chosen |= {"max_steps": config.max_steps} if config.rl_steps else {}  # do not overrule it
    say(f"{size:,} parameters on {device}. " + ", ".join(f"{k} {v!r}" for k, v in chosen.items()))
    return replace(config, **chosen)


if __name__ == "__main__":
    common.launch(train, Config)
