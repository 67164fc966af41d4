"""GRPO: Group Relative Policy Optimization. DeepSeekMath, Sec. 4 (arXiv:2402.03300).

PPO needs a second network, the value model, to tell whether a reward is better than expected.
GRPO samples a group of answers to each question and compares them with one another instead.
Answers that beat their group become more likely, while a KL term holds the policy near its start.

    torchrun grpo.py        # offline: pretrains a tiny model on sums, then raises its accuracy
    torchrun --nproc-per-node 8 grpo.py --model Qwen/Qwen2.5-1.5B-Instruct --data openai/gsm8k:main

    Eqs. 3, 4     the objective and its KL      grpo_loss
    Sec. 4.1.2    outcome supervision           group_advantages
    Sec. 4.1.3    process supervision           process_advantages     --process
    Sec. 4.1.4    iterative RL                  train_reward_model     --iterative
    Algorithm 1   the loop                      train

Where we differ from the paper:
- Rewards come from a rule. The paper always learns a reward model; ours, with --iterative, starts
  from the policy and fits the rule's outcomes by squared error.
- Where it is silent, we use the sample std, epsilon 0.2, temperature 1 and 10% replay in the mix.

Watch the reward: the loss stays near 0, since a group's outcome advantages sum to 0.
Shapes: G completions in a group, B completions in a micro-batch, T tokens.
"""

import copy
import json
import math
import os
import random
import re
import runpy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import trange

import common
from common import Ids, Row, Tokenizer, Transformer, blame, require, say


@dataclass
class Config:
    """Train a language model with GRPO. Flags left at None are chosen to suit the model."""

    model: str | None = None  # hub id or folder; None pretrains a tiny model on the toy task
    data: str | None = None  # a file, or the hub's NAME[:CONFIG[:SPLIT]]: prompts and answers
    eval_data: str | None = None  # None holds out a tenth of --data's prompts
    system_prompt: str = ""  # goes before every prompt that has none
    reward: str | None = None  # FILE.py:FUNCTION, in place of the rule for maths

    num_generations: int = 8  # G, completions a prompt (paper: 64)
    num_iterations: int = 1  # mu, updates on each rollout (paper: 1)
    beta: float = 0.04  # weight of the KL term (paper: 0.04); 0 needs no reference model
    epsilon: float = 0.2  # the ratio is clipped to 1 +- epsilon
    loss_type: Literal["grpo", "dr_grpo", "dapo"] = "grpo"  # the paper's, or a later variant
    temperature: float = 1.0  # for sampling, and so for every log-probability
    process: bool = False  # reward each line against the "steps" column (--reward may give lists)
    iterative: bool = False  # learn a reward model, and refresh it and the reference each round
    round_steps: int = 20  # M, policy steps in a round of --iterative
    reward_steps: int = 40  # reward model steps before each round, each on a batch of new samples

    max_steps: int | None = None  # rollouts to train on; 0 only evaluates
    learning_rate: float | None = None  # constant after the warm-up (paper: 1e-6)
    warmup_steps: int = 0  # steps over which the learning rate rises
    batch_size: int | None = None  # prompts a step, over all ranks (paper: 1024 prompts or outputs)
    micro_batch_size: int | None = None  # completions in one forward pass of training
    generation_batch_size: int | None = None  # completions sampled at once (whole groups)
    max_completion_length: int | None = None  # tokens (paper: 1024)
    max_length: int = 4096  # prompts that leave no room for a completion within this are skipped
    eval_size: int | None = None  # most held-out rows to evaluate; 0 skips evaluation
    eval_steps: int = 0  # also evaluate every so many steps
    save_steps: int = 50  # save a checkpoint every so many steps, and at the end

    output_dir: str | None = None  # None makes a new folder under runs/
    resume: bool = False  # continue the run in --output-dir
    seed: int = 0  # decides the order of the rows, the samples, and the tiny model
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"  # auto is CUDA where there is one
    dtype: Literal["float32", "bfloat16"] | None = None  # of matrix products; weights stay fp32
    gradient_checkpointing: bool = False  # recompute activations: less memory, more time
    compile: bool = False  # torch.compile


DEFAULTS = {  # for a tiny model, a real model on a CPU, and a real model on a GPU
    "max_steps": (60, 5, 500),
    "learning_rate": (3e-4, 1e-5, 1e-6),
    "batch_size": (16, 2, 16),
    "micro_batch_size": (128, 4, 8),
    "generation_batch_size": (512, 64, 128),
    "max_completion_length": (48, 256, 512),
    "eval_size": (500, 32, 500),
    "dtype": ("float32", "float32", "bfloat16"),
}
TOY_STEPS = 1200  # of pretraining, when there is no --model
NO_SIGNAL = """No signal: lately all rewards within each group are equal, so nothing is learned.
Try a larger --num-generations or --max-completion-length, or rows that are easier or harder."""

# ---- Sec. 4.1.1: the objective -----------------------------------------------------------------


def grpo_loss(
    logps: Tensor,  # (B, T) log pi(token), with gradient
    old_logps: Tensor,  # (B, T) under the policy that sampled the tokens
    ref_logps: Tensor,  # (B, T) under the reference
    advantages: Tensor,  # (B, T)
    mask: Tensor,  # (B, T) true on a completion's tokens, false on padding
    *,
    beta: float,
    epsilon: float,
    loss_type: str = "grpo",
    max_completion_length: int | None = None,  # dr_grpo's divisor; None is T
) -> tuple[Tensor, dict[str, Tensor]]:
    """Minus Eq. 3:  J = mean over completions of the mean over their tokens of

    min(ratio * A, clip(ratio, 1 - epsilon, 1 + epsilon) * A) - beta * KL
    """
    mask = mask.bool()
    # Mask and cap before exp: after it, an overflow would turn the gradient into NaN.
    log_ratio = (logps - old_logps.detach()).where(mask, 0).clamp(max=20)
    log_u = (ref_logps.detach() - logps).where(mask, 0).clamp(max=20)

    # Eq. 3: once the ratio has moved epsilon in the advantage's direction, it earns no more.
    ratio = log_ratio.exp()
    epsilon_high = 1.4 * epsilon if loss_type == "dapo" else epsilon  # DAPO: 0.28 beside 0.2
    clipped = ratio.clamp(1 - epsilon, 1 + epsilon_high)
    surrogate = torch.minimum(ratio * advantages, clipped * advantages)

    # Eq. 4: u - log u - 1, with u = pi_ref / pi, estimates KL(pi || pi_ref) and is never negative.
    kl = log_u.exp() - log_u - 1
    per_token = (beta * kl - surrogate).where(mask, 0)  # (B, T)

    tokens = mask.sum().clamp(min=1)
    if loss_type == "grpo":  # each completion weighs the same, so a long one's tokens weigh less
        loss = (per_token.sum(1) / mask.sum(1).clamp(min=1)).mean()
    elif loss_type == "dr_grpo":  # arXiv:2503.20783: divide by a constant instead
        loss = per_token.sum(1).mean() / (max_completion_length or mask.size(1))
    elif loss_type == "dapo":  # arXiv:2503.14476: each token weighs the same
        loss = per_token.sum() / tokens
    else:
        raise ValueError(f"unknown loss_type {loss_type!r}")

    # Metrics are means over tokens. The entropy is estimated from the sampled ones, as -log pi.
    watched = {"kl": kl, "clip_ratio": surrogate < ratio * advantages, "entropy": -old_logps}
    return loss, {key: x.detach().where(mask, 0).sum() / tokens for key, x in watched.items()}


# ---- Secs. 4.1.2 and 4.1.3: advantages, with no value model ------------------------------------


def group_advantages(rewards: Tensor, *, scale: bool = True) -> Tensor:
    """Outcome supervision: A_i = (r_i - mean(r)) / std(r) in each row of rewards (prompts, G).

    Equal rewards give exactly 0. Dr. GRPO leaves out the std (`scale=False`).
    """
    if rewards.size(-1) < 2:
        raise ValueError("a group needs at least 2 rewards to compare")
    shifted = 1.0 * rewards - rewards[..., :1]  # floats, whose mean cannot round if all are equal
    centred = shifted - shifted.mean(-1, keepdim=True)
    return centred / (shifted.std(-1, keepdim=True) + 1e-8) if scale else centred


def process_advantages(
    rewards: Sequence[list[float]],  # for each completion of one group, its steps' rewards
    ends: Sequence[list[int]],  # and index(j), the last token of each step j
    *,
    scale: bool = True,
) -> list[Tensor]:
    """Process supervision: A_it = the sum of the normalised r_ij over steps with index(j) >= t.

    All steps of the group are normalised together, by `group_advantages`. When each completion
    is a single step, this is outcome supervision: all its tokens get the same A_i.
    """
    pooled = group_advantages(torch.tensor([r for steps in rewards for r in steps]), scale=scale)
    advantages = []
    for normalised, index in zip(pooled.split([len(e) for e in ends]), ends, strict=True):
        t = torch.arange(index[-1] + 1)[:, None]
        advantages.append((normalised * (torch.tensor(index) >= t)).sum(1))  # (T,)
    return advantages


# ---- Sec. 4.1.4: a learned reward model --------------------------------------------------------


class Sample(NamedTuple):
    prompt: Ids
    completion: Ids
    rewards: list[float]  # one for each step; under outcome supervision there is a single step
    ends: list[int]  # the last token of each step


class RewardModel(nn.Module):
    """A copy of the starting policy, with a scalar head on a completion's last token."""

    def __init__(self, policy: Transformer) -> None:
        super().__init__()
        self.body = copy.deepcopy(policy)
        self.head = nn.Parameter(torch.zeros(policy.config.hidden_size, device=policy.device))

    def forward(self, samples: Sequence[Sample]) -> Tensor:
        prompts, completions, _, _ = zip(*samples, strict=True)
        states = common.completion_states(self.body, prompts, completions)  # (B, 1 + T, D)
        return states[range(len(samples)), [len(ids) for ids in completions]] @ self.head  # (B,)

    @torch.no_grad()
    def rescore(self, samples: Sequence[Sample]) -> list[Sample]:
        scores = zip(samples, self(samples).tolist(), strict=True)
        return [Sample(s.prompt, s.completion, [score], s.ends[-1:]) for s, score in scores]


def train_reward_model(model: RewardModel, new: list[Sample], past: list, config: Config) -> None:
    """One pass of regression on the rule's rewards. A tenth of the data is replayed from `past`."""
    replayed = random.Random(config.seed).sample(past, min(len(past), len(new) // 9))
    samples = new + [Sample(*old) for old in replayed]
    past += map(tuple, new)  # as plain tuples, which a checkpoint can hold
    optimizer = make_optimizer(model, max(2e-5, config.learning_rate))  # the paper's, at least
    size = config.batch_size * config.num_generations
    for step in range(1, math.ceil(len(samples) / size) + 1):
        batch = common.batch_at(samples, step, size, config.seed)
        for micro in common.my_chunks(batch, config.micro_batch_size):
            labels = torch.tensor([fmean(s.rewards) for s in micro], device=model.head.device)
            ((model(micro) - labels).square().sum() / size).backward()
        optimizer_step(optimizer)


# ---- Rule rewards ------------------------------------------------------------------------------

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


def accuracy_reward(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """1 if the final answer has the gold one's value, else 0. To paste, copy from NUMBER on."""
    pairs = zip(completions, map(gold_value, answer), strict=True)
    return [float(gold != "" and value_of(final_answer(text)) == gold) for text, gold in pairs]


def step_reward(completions: list[str], steps: list[str], **_: Any) -> list[list[bool]]:
    """1 for each line that the worked solution has in that place. Last is compared with last."""
    rewards = []
    for text, worked in zip(completions, steps, strict=True):
        (*lines, last), (*right, answer) = text.split("\n"), worked.strip().split("\n")
        marks = [j < len(right) and line == right[j] for j, line in enumerate(lines)]
        rewards.append([*marks, last == answer])
    return rewards


# ---- The task: questions, rollouts and evaluation ----------------------------------------------


def read_problems(source: str, tokenizer: Tokenizer, config: Config) -> list[Row]:
    """The rows of `source`, each with "prompt", "prompt_ids" and, if there is one, "answer"."""
    prompts, answers = ["prompt", "question", "problem", "text"], ["answer", "solution"]
    needed = [prompts] if config.reward else [prompts, ["steps"] if config.process else answers]
    rows = common.read_rows(source, prompts + answers)
    for number, row in enumerate(rows, 1):
        with blame(f"{source}, row {number}"):
            for names in needed:
                require(row.keys() & names, f"no column {' or '.join(names)} among {[*row]}")
            for names in prompts, answers:  # the first name that the row has stands for them all
                if found := [name for name in names if name in row]:
                    row[names[0]] = row[found[0]]
            if answers in needed:
                require(gold_value(row["answer"]) != "", f"unusable answer {row['answer']!r}")
            row["prompt_ids"] = tokenizer.encode_prompt(row["prompt"], config.system_prompt)
    room = config.max_length - config.max_completion_length
    kept = [row for row in rows if len(row["prompt_ids"]) <= room]
    why = f"prompts exceed {room} tokens (max length {config.max_length} - --max-completion-length)"
    require(kept, f"{source}: all {why}")
    say(f"{source}: skipped {len(rows) - len(kept)} of {len(rows)} rows, whose {why}")
    if texts := [v for row in kept if (v := gold_value(row.get("answer"))) and type(v) is str]:
        say(f"{len(texts)} answers are not read as numbers, and must match as text: {texts[:5]}")
    return kept


def hold_out(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """Keep back a tenth of the distinct prompts (1,000 at most), the same whatever the seed."""
    by_prompt = {str(row["prompt"]): row for row in rows}
    count = min(max(len(by_prompt) // 10, 1), 1000, len(by_prompt) - 1)
    hashed = sorted(by_prompt, key=lambda prompt: random.Random(prompt).random())
    held = {prompt: by_prompt[prompt] for prompt in hashed[:count]}
    return [row for row in rows if str(row["prompt"]) not in held], list(held.values())


class Task:
    def __init__(self, data: str, tokenizer: Tokenizer, config: Config) -> None:
        self.tokenizer, self.config = tokenizer, config
        self.reward: Callable[..., Any] = step_reward if config.process else accuracy_reward
        if config.reward:
            file, _, name = config.reward.rpartition(":")
            with blame(f"--reward {config.reward} does not load as FILE.py:FUNCTION"):
                self.reward = runpy.run_path(file or name)[name]
        self.rows = read_problems(data, tokenizer, config)
        if config.eval_data:
            self.held_out = read_problems(config.eval_data, tokenizer, config)
        else:
            self.rows, self.held_out = hold_out(self.rows)
        del self.held_out[config.eval_size :]
        seen, unseen = ({str(row["prompt"]) for row in rows} for rows in (self.rows, self.held_out))
        say(f"{len(seen)} prompts to train on, {len(unseen)} to test, {len(seen & unseen)} in both")
        say(f"The model sees:\n{tokenizer.decode(self.rows[0]['prompt_ids'], control=True)}\n")

    def rollout(self, policy: Transformer, rows: list[Row], key: Ids | None) -> list[Sample]:
        """Lines 7-8: G rewarded samples of each row, seeded by `key`. None gives one, greedy."""
        config, stop_ids = self.config, self.tokenizer.stop_ids
        G, temperature = (config.num_generations, config.temperature) if key else (1, 0)

        def sample(chunk: range) -> list[Sample]:
            prompts, limit = [rows[i]["prompt_ids"] for i in chunk], config.max_completion_length
            seeds = [(config.seed, i, *(key or [])) for i in chunk]
            completions = common.generate(policy, prompts, seeds, stop_ids, limit, temperature, G)
            with blame("the reward function"):
                return self.grade([rows[i] for i in chunk for _ in range(G)], completions)

        return common.share_out(sample, range(len(rows)), max(1, config.generation_batch_size // G))

    def grade(self, rows: list[Row], completions: list[Ids]) -> list[Sample]:
        """Call the reward as TRL would. It gives a number a completion, or a list, one a line."""
        columns = {name: [row.get(name) for row in rows] for name in set().union(*rows)}
        texts = [self.tokenizer.decode(ids) for ids in completions]
        columns |= dict(prompts=columns["prompt"], completions=texts, completion_ids=completions)
        results, samples = list(self.reward(**columns)), []
        require(len(results) == len(texts), f"{len(results)} rewards for {len(texts)} completions")
        for row, ids, text, result in zip(rows, completions, texts, results, strict=True):
            result, ends = torch.as_tensor(result, dtype=torch.float32), [len(ids) - 1]
            require(result.isfinite().all(), f"{result.tolist()} is not finite")
            rewards = result.flatten().tolist() or [0.0]
            if result.dim():  # a line ends on the token that holds its newline
                breaks = [self.tokenizer.decode([token]).count("\n") for token in ids]
                ends = [t for t, count in enumerate(breaks) for _ in range(count)] + ends
                if text.endswith("\n") and len(rewards) < len(ends):
                    del ends[-2]  # an empty last line need not be rewarded
            require(len(rewards) == len(ends), f"{len(rewards)} step rewards for {len(ends)} lines")
            samples.append(Sample(row["prompt_ids"], ids, rewards, ends))
        return samples

    def describe(self, samples: list[Sample], G: int = 1) -> Row:
        figures = {"reward": fmean(fmean(s.rewards) for s in samples)}
        if G > 1:
            groups = [samples[start : start + G] for start in range(0, len(samples), G)]
            stds = [stdev(reward for s in group for reward in s.rewards) for group in groups]
            figures |= dict(reward_std=fmean(stds), frac_reward_zero_std=stds.count(0) / len(stds))
        figures["completions/mean_length"] = fmean(len(s.completion) for s in samples)
        cut_off = [s.completion[-1] not in self.tokenizer.stop_ids for s in samples]
        return figures | {"completions/clipped_ratio": fmean(cut_off)}

    def evaluate(self, policy: Transformer) -> Row:
        """Answer each held-out row once, greedily, and show the first few."""
        samples = self.rollout(policy, self.held_out, key=None)
        texts = [self.tokenizer.decode(s.completion) for s in samples]
        for row, text in zip(self.held_out[:3], texts, strict=False):
            say(f"  {row['prompt']!r:.200} -> {text!r:.400}")
        if samples and "answer" in self.held_out[0]:
            right = accuracy_reward(texts, [row.get("answer") for row in self.held_out])
            return {"accuracy": fmean(right)} | self.describe(samples)
        return self.describe(samples) if samples else {}


def make_toy(folder: Path, seed: int) -> None:
    """Write sums of digits modulo 5, and a tiny model that has half learned them.

    Its pretraining mostly states the answer at once, which so small a model gets wrong, and
    sometimes shows the work, which it gets right. GRPO has to find that the work pays.
    """
    rng, rows = random.Random(0), []
    for _ in range(10_000):
        digits = [rng.randrange(5) for _ in range(rng.randint(4, 6))]
        sums = [total % 5 for total in accumulate(digits)]
        work = "".join(f"{sums[j - 1]}+{digits[j]}={sums[j]}\n" for j in range(1, len(digits)))
        prompt, answer = "+".join(map(str, digits)) + "?", f"#### {sums[-1]}"
        rows.append({"prompt": prompt, "answer": answer, "steps": work + answer})

    torch.manual_seed(seed)
    tokenizer, (seen, _) = common.byte_tokenizer(), hold_out(rows)
    model = Transformer(common.ModelConfig(tokenizer.vocab_size, 96, 256, 2, 4))
    optimizer = make_optimizer(model, 2e-3)
    for step in trange(1, TOY_STEPS + 1, desc="pretraining"):
        batch = common.batch_at(seen, step, 32, seed)
        replies = [row["steps" if rng.random() < 0.3 else "answer"] for row in batch]
        completions = [tokenizer.encode(reply) + tokenizer.stop_ids for reply in replies]
        prompts = [tokenizer.encode(row["prompt"]) for row in batch]
        logps, mask = common.completion_logps(model, prompts, completions)
        (-logps.sum() / mask.sum()).backward()
        optimizer_step(optimizer, across_ranks=False)
    common.save(model, tokenizer, folder / "base")
    (folder / "toy.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")


def plot(history: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3), layout="constrained")
    for i, key in enumerate(["reward", "completions/mean_length", "kl", "entropy"], 1):
        axes = figure.add_subplot(1, 4, i, xlabel="step", ylabel=key)
        axes.plot([record["step"] for record in history], [record[key] for record in history])
    figure.savefig(path, dpi=120)


# ---- Algorithm 1 -------------------------------------------------------------------------------


def make_optimizer(model: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
    weights = [p for p in model.parameters() if p.requires_grad]
    return torch.optim.AdamW(weights, learning_rate, (0.9, 0.95), weight_decay=0, fused=True)


def optimizer_step(optimizer: torch.optim.Optimizer, across_ranks: bool = True) -> float:
    """Add up the ranks' gradients, clip their norm to 1, and step. Returns that norm."""
    weights = optimizer.param_groups[0]["params"]
    if across_ranks and dist.is_initialized():
        for p in weights:
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad  # this rank had no share
            dist.all_reduce(p.grad)
    norm = nn.utils.clip_grad_norm_(weights, 1.0).item()
    require(math.isfinite(norm), "the loss is not finite: try a lower --learning-rate")
    optimizer.step()
    optimizer.zero_grad()
    return norm


def update(
    policy: Transformer,
    reference: Transformer | None,
    optimizer: torch.optim.Optimizer,
    samples: list[Sample],
    config: Config,
) -> Row:
    """Lines 9-11: advantages, then mu updates on one rollout. Returns their mean metrics."""
    G, advantages = config.num_generations, []
    for start in range(0, len(samples), G):  # an outcome reward counts as one step, the whole reply
        _, _, rewards, ends = zip(*samples[start : start + G], strict=True)
        advantages += process_advantages(rewards, ends, scale=config.loss_type != "dr_grpo")

    settings: Row = dict(beta=config.beta, epsilon=config.epsilon, loss_type=config.loss_type)
    settings["max_completion_length"] = config.max_completion_length
    old_logps: dict[Any, Tensor] = {}  # of each micro-batch, computed once for all mu updates
    ref_logps: dict[Any, Tensor] = {}
    names, totals = ["loss", "kl", "clip_ratio", "entropy"], torch.zeros(4, device=policy.device)
    for _ in range(config.num_iterations):
        for micro in common.my_chunks(range(len(samples)), config.micro_batch_size):
            prompts, completions, _, _ = zip(*(samples[i] for i in micro), strict=True)
            inputs = prompts, completions, config.temperature
            if reference and micro not in ref_logps:
                ref_logps[micro], _ = common.completion_logps(reference, *inputs)
            logps, mask = common.completion_logps(policy, *inputs)
            old = old_logps.setdefault(micro, logps.detach())  # line 6: before the first update
            ref = ref_logps.get(micro, old)  # with beta 0 there is no reference
            A = nn.utils.rnn.pad_sequence([advantages[i] for i in micro], batch_first=True)
            loss, metrics = grpo_loss(logps, old, ref, A.to(logps.device), mask, **settings)

            # Weigh each mean by its share of the rollout, counted in what it is a mean over.
            token_share = mask.sum() / sum(len(s.completion) for s in samples)
            loss = loss * (token_share if config.loss_type == "dapo" else len(micro) / len(samples))
            loss.backward()
            totals += torch.stack([loss.detach(), *(token_share * metrics[k] for k in names[1:])])
        grad_norm = optimizer_step(optimizer)

    if dist.is_initialized():
        dist.all_reduce(totals)
    means = (totals / config.num_iterations).tolist()
    return dict(zip(names, means, strict=True), grad_norm=grad_norm)


def train(config: Config, model: Transformer | None = None) -> Row:
    """Train `config.model`, or what requires grad in a ready `model` like it. Returns a summary."""
    check(config)
    device = common.pick_device(config.device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():  # from torchrun
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    out = common.OutputFolder(config, "grpo")
    if config.model is None and not config.resume:  # rank 0 makes the toy, and the others wait
        common.share_out(lambda _: make_toy(out.path, config.seed), ["once"])
    policy, tokenizer = common.load(config.model or str(out.path / "base"))
    config = fill_defaults(config, model or policy, device)
    task = Task(config.data or str(out.path / "toy.jsonl"), tokenizer, config)

    policy = common.place(model or policy, device, config)  # line 1
    reference = copy.deepcopy(policy).requires_grad_(False) if config.beta else None
    reward_model = RewardModel(policy) if config.iterative else None
    optimizer = make_optimizer(policy, config.learning_rate)
    saved: Row = {"policy": policy, "optimizer": optimizer}
    if config.iterative or model:  # otherwise the reference is --model, and need not be saved
        saved |= {k: m for k, m in [("reference", reference), ("reward_model", reward_model)] if m}
    state = out.start(config)
    for key in saved.keys() & state.keys():  # --resume
        saved[key].load_state_dict(state.pop(key))
    before, past = (state["before"], state["past"]) if state else (task.evaluate(policy), [])

    bar = trange(len(out.history) + 1, config.max_steps + 1, desc="GRPO", disable=common.rank() > 0)
    for step in bar:
        started = time.perf_counter()
        if reward_model and (step - 1) % config.round_steps == 0:  # line 2: a round begins
            if reference:
                reference.load_state_dict(policy.state_dict())  # line 3
            rows = common.batch_at(task.rows, 1, config.reward_steps * config.batch_size, seed=step)
            new = task.rollout(policy, rows, key=[step, 1])  # other draws than line 7's
            train_reward_model(reward_model, new, past, config)  # line 12 of the round before

        rows = common.batch_at(task.rows, step, config.batch_size, config.seed)  # line 5
        samples = task.rollout(policy, rows, key=[step])  # lines 7-8
        record = {"step": step} | task.describe(samples, config.num_generations)
        if reward_model:  # the policy then learns from the model's scores; the rule's are logged
            samples = common.share_out(reward_model.rescore, samples, config.micro_batch_size)
        learning_rate = config.learning_rate * min(1, step / max(1, config.warmup_steps))
        optimizer.param_groups[0]["lr"] = learning_rate
        record |= update(policy, reference, optimizer, samples, config)  # lines 9-11
        record |= {"learning_rate": learning_rate, "step_time": time.perf_counter() - started}

        if config.eval_steps and step % config.eval_steps == 0:
            record |= {f"eval_{key}": value for key, value in task.evaluate(policy).items()}
        out.log(record)
        bar.set_postfix(reward=record["reward"], kl=record["kl"])
        idle = all(earlier["frac_reward_zero_std"] == 1 for earlier in out.history[-5:])
        if idle and (step % 5 == 0 or step == config.max_steps):
            say(NO_SIGNAL)
        if step == config.max_steps or (config.save_steps and step % config.save_steps == 0):
            out.save(before=before, past=past, **{k: v.state_dict() for k, v in saved.items()})

    after = task.evaluate(policy) if out.history else before
    if common.rank() == 0:
        common.save(policy, tokenizer, out.path / "model")
        plot(out.history, out.path / "curves.png")
    return out.finish(before, after)


def check(config: Config) -> None:
    require((config.model is None) == (config.data is None), "--model and --data go together")
    require(config.num_generations > 1, "--num-generations must be 2 or more, to compare a group")
    require(not (config.process and config.iterative), "choose one of --process and --iterative")
    may_be_zero = "beta epsilon seed max_steps warmup_steps eval_size eval_steps save_steps"
    for key, value in vars(config).items():
        if type(value) in (int, float) and not (value == 0 and key in may_be_zero.split()):
            require(0 < value < math.inf, f"--{key.replace('_', '-')} cannot be {value}")


def fill_defaults(config: Config, policy: Transformer, device: torch.device) -> Config:
    size = sum(p.numel() for p in policy.parameters())
    column = 0 if size < 5e6 else 2 if device.type == "cuda" else 1
    chosen: Row = {k: row[column] for k, row in DEFAULTS.items() if getattr(config, k) is None}
    say(f"{size:,} parameters on {device}. " + ", ".join(f"{k} {v}" for k, v in chosen.items()))
    chosen["max_length"] = min(config.max_length, policy.config.max_position_embeddings)
    return replace(config, **chosen)


if __name__ == "__main__":
    common.launch(train, Config)
