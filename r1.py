"""DeepSeek-R1: reasoning by RL (arXiv:2501.12948). Sections follow v1, settings v2.

Reward right answers and nothing else, and a base model comes to reason at length: R1-Zero. But
its reasoning is hard to read. R1 corrects that in four stages, and then teaches smaller models.

    torchrun r1.py      # the demo: every stage, on a tiny model that mixes two languages
    torchrun --nproc-per-node 8 r1.py --stage zero --model Qwen/Qwen3-1.7B --data openai/gsm8k:main

    Sec.    --stage         starts from     learns from                     by
    2.2     zero            the base        accuracy and format rewards     reinforce (Eqs. 1-3)
    2.3.1   cold-start      the base        readable traces                 fine_tune
    2.3.2   reasoning-rl    cold-start      also language consistency       reinforce
    2.3.3   rejection-sft   the base        the best samples, general rows  reject, fine_tune
    2.3.4   final-rl        rejection-sft   also rewards on general prompts reinforce
    2.4     distill         the student     rejection-sft's rows            fine_tune

Where we differ from the paper:
- Its Eqs. 1-2 use ratios of whole outputs, which would overflow. Ours are per token, as in GRPO.
- Our format reward also asks for <answer> tags. Our language reward sees only the writing system.
- A rollout gives one update, not 16. Stages share settings. There is no top-p or safety reward.
- The last RL stage mixes general prompts in all along, and the paper only late. Their reward is a
  function that you supply, where the paper learns a model of preferences.

Shapes: G completions per group, B completions in a micro-batch, T tokens.
"""

import math
import os
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from random import Random
from statistics import fmean, mode
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

import common
from common import Ids, Row, Transformer
from plumbing import files, flags, pretrained
from plumbing.answers import is_correct, stated_value
from plumbing.command_line import launch
from plumbing.data import sources, split
from plumbing.data.chat import encode_trace
from plumbing.messages import require, say, say_samples, say_table
from plumbing.models import devices, sharding
from plumbing.models.tokenizer import Tokenizer, with_words
from plumbing.rewards import completions
from plumbing.rewards.functions import RewardFunctions, mean_scores
from plumbing.runs.run import Run

Stage = Literal["all", "zero", "cold-start", "reasoning-rl", "rejection-sft", "final-rl", "distill"]
LM = tuple[Transformer, Tokenizer]  # a model and its own tokenizer, since the student's may differ


@dataclass
class Config:
    """Train a reasoning model as DeepSeek-R1 was. Flags left at None are chosen to suit it."""

    model: str | None = None  # hub id or folder; None runs the demo
    stage: Stage = "all"  # run every stage, or one
    data: str | None = None  # questions and answers; traces, for cold-start or distill alone
    cold_start_data: str | None = None  # traces, or worked solutions; None filters R1-Zero's
    general_data: str | None = None  # prompts and replies that need no reasoning
    general_prompts: str | None = None  # for final-rl; None takes those of --general-data
    eval_data: str | None = None  # None holds out a tenth of --data's prompts
    reward: tuple[str, ...] | None = None  # each FILE.py:FUNCTION, or accuracy, the default
    general_reward: str | None = None  # FILE.py:FUNCTION, which sees only the summaries
    teacher: str | None = None  # the model to sample from, for rejection-sft alone
    student: str | None = None  # the smaller model to distil into; any tokenizer
    system_prompt: str | None = None  # None is TEMPLATE, and nothing for a tiny model

    num_generations: int = 8  # G, completions per prompt (paper: 16)
    beta: float = 0.001  # weight of the KL term (paper: 0.001); 0 needs no reference model
    epsilon: float = 0.2  # clip range (paper: 10 in reasoning-rl); one update per batch never clips
    temperature: float = 1.0  # of sampling in training; evaluation uses 0.6
    reference_steps: int = 400  # the reference becomes the policy every so many steps (paper: 400)
    language_weight: float = 1.0  # of the language reward (paper: 1)
    rejection_prompts: int | None = None  # prompts for rejection sampling, with 4 samples each
    sft_epochs: int = 2  # paper: 2 to 3
    sft_learning_rate: float | None = None  # falls to a tenth along a cosine (paper: 5e-5)
    learning_rate: float | None = None  # of the RL stages (paper: 3e-6)
    warmup_steps: int = 0  # of the RL stages

    rl_steps: int | None = None  # of R1-Zero (paper: 10,400); our later RL stages take a third
    max_steps: int | None = None  # steps per RL stage, and the most per SFT stage; 0 only evaluates
    batch_size: int | None = None  # prompts per step, over all ranks (paper: 32, and 128 in SFT)
    micro_batch_size: int | None = None  # completions per forward pass (x8 when sampling)
    max_completion_length: int | None = None  # tokens (paper: 32,768)
    max_length: int = 4096  # rows that leave no room for a completion within this are skipped
    eval_size: int | None = None  # most held-out rows to evaluate; 0 skips evaluation
    eval_samples: int | None = None  # k, for pass@1 and cons@k (paper: 4 to 64)
    eval_steps: int = 0  # also evaluate every so many steps
    save_steps: int = 50  # save a checkpoint every so many steps, and at each stage's end

    output_dir: str | None = None  # None makes a new folder under runs/
    resume: bool = False  # continue the run in --output-dir
    seed: int = 0  # decides the order of the rows, the samples, and the demo's models
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"  # auto is CUDA where there is one
    dtype: Literal["float32", "bfloat16"] | None = None  # of matrix products; weights stay fp32
    gradient_checkpointing: bool = False  # recompute activations: less memory, more time
    compile: bool = False  # torch.compile

    reward_weights: tuple[float, ...] | None = None  # one per --reward; None is 1 for each
    reward_format: Literal["text", "messages"] = "text"  # how --reward is given the completions
    save_completions: int = 256  # most completions to save per step; 0 saves none
    prompt_column: str | None = None  # of --data, if it has none of the usual names
    answer_column: str | None = None  # the answer's column, if its name is unusual
    completion_column: str | None = None  # the trace's column, if its name is unusual
    chat_template_kwargs: str | None = None  # JSON, such as '{"enable_thinking": false}'
    fsdp: bool = False  # shard the models and the optimizer over the ranks, by FSDP2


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
    """Eq. 3: A_i = (r_i - mean(r)) / std(r) in each row of rewards (prompts, G).

    The other completions of a prompt are the baseline, so there is no value model to train.
    """
    # Equal rewards must give exactly 0, but their mean may round, and the std would magnify that.
    # So subtract one of them first, which changes nothing else.
    shifted = 1.0 * rewards - rewards[..., :1]  # as floats
    centred = shifted - shifted.mean(-1, keepdim=True)
    return centred / (shifted.std(-1, keepdim=True) + 1e-8)


def grpo_loss(
    logps: Tensor,  # (B, T) log pi(token), with gradient
    old: Tensor,  # (B, T) under the policy that sampled the tokens
    ref: Tensor,  # (B, T) under the reference
    A: Tensor,  # (B, T), or (B, 1) as from group_advantages(rewards).view(-1, 1)
    mask: Tensor,  # (B, T) true on a completion's tokens, false on padding
    *,
    beta: float,
    epsilon: float,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Minus Eq. 1, token by token as in DeepSeekMath: a mean over completions, of their means of

    min(ratio * A, clip(ratio, 1 - epsilon, 1 + epsilon) * A) - beta * KL
    """
    B, T = logps.shape
    if A.shape not in [(B, T), (B, 1)]:
        raise ValueError(f"advantages must be ({B}, {T}) or ({B}, 1), not {A.shape}")

    # Mask and cap before exp: after it, an overflow would turn the gradient into NaN.
    mask = mask.bool()
    log_ratio = (logps - old.detach()).where(mask, 0).clamp(max=20)
    log_u = (ref.detach() - logps).where(mask, 0).clamp(max=20)

    # Eq. 1: once the ratio has moved epsilon in the advantage's direction, it earns no more.
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - epsilon, 1 + epsilon)
    surrogate = torch.minimum(ratio * A, clipped * A)

    # Eq. 2: u - log u - 1, with u = pi_ref / pi, estimates KL(pi || pi_ref) and is never negative.
    kl = log_u.exp() - log_u - 1
    per_token = (beta * kl - surrogate).where(mask, 0)  # (B, T)
    per_completion = per_token.sum(1) / mask.sum(1).clamp(min=1)  # (B,)
    return per_completion.mean(), {"kl": kl.detach().sum() / mask.sum().clamp(min=1)}


# ---- Sec. 2: the recipe ------------------------------------------------------------------------


def train(config: Config, model: Transformer | None = None) -> Row:
    """Train `config.model`, or copies of a ready `model` like it. Returns a summary."""
    check(config)
    device = devices.pick_device(config.device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():  # from torchrun
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")

    with Run(config, "r1") as run:  # the output folder, with a subfolder for each stage
        base, student, task, rows = set_up(run, config, model, device)
        if config.stage != "all":
            return train_one_stage(run, base, student, task, rows)
        problems = rows["data"]

        # Sec. 2.2: R1-Zero is RL straight from the base model. Nothing rewards readable reasoning.
        policy = fresh(base)
        reinforce(run, "zero", policy, problems, task)

        # Secs. 2.3.1 and 2.3.2: a few readable traces give RL a better place to start.
        traces = rows["cold_start_data"]
        if not traces:
            traces = reject(task, policy, problems, [], run.path / "cold-start/rows.jsonl")
        policy = fresh(base)
        fine_tune(run, "cold-start", policy, traces, task)
        reinforce(run, "reasoning-rl", policy, problems, task)

        # Secs. 2.3.3 and 2.3.4: start again from the base, on the best that this policy writes,
        # and on replies that need no reasoning. Then RL teaches it both kinds of prompt.
        file = run.path / "rejection-sft/rows.jsonl"
        best = reject(task, policy, problems, rows["general_data"], file)
        policy = fresh(base)
        fine_tune(run, "rejection-sft", policy, best, task)
        reinforce(run, "final-rl", policy, problems + rows["general_prompts"], task)

        # Sec. 2.4: a smaller model learns from the same rows, with no RL.
        fine_tune(run, "distill", student, best, task)
        return report(run, first="zero", last="final-rl")


def fresh(model: LM) -> LM:
    network, tokenizer = model
    return sharding.copy_of(network), tokenizer


# ---- Secs. 2.2.2 and 2.3.2: rewards, by rule ---------------------------------------------------


def split_reply(text: str) -> tuple[str, str]:
    """The reasoning, and the summary after it.

    Reasoning that never ends has no summary, and a reply with no tags is all summary.
    """
    reasoning, _, rest = text.rpartition("</think>")
    if "<think>" in rest:
        reasoning = text
        rest = ""
    _, _, answer = rest.rpartition("<answer>")  # all of `rest`, if it has no such tag
    summary, _, _ = answer.partition("</answer>")
    return reasoning.replace("<think>", ""), summary.strip()


def accuracy_reward(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """1 if the summary, never the reasoning, has the gold answer's value."""
    summaries = [split_reply(text)[1] for text in completions]
    return [float(is_correct(given, gold)) for given, gold in zip(summaries, answer, strict=True)]


def format_reward(completions: list[str], prompts: Any = None, **_: Any) -> list[float]:
    """1 for <think>...</think><answer>...</answer> and no more. A prompt may open the first."""
    rewards = []
    for i, text in enumerate(completions):
        if prompts and str(prompts[i]).rstrip().endswith("<think>"):  # some chat templates do this
            text = "<think>" + text
        parts = re.split(r"(</?(?:think|answer)>)", text)  # text and tags take turns
        if parts[1::2] == ["<think>", "</think>", "<answer>", "</answer>"]:
            before, _reasoning, between, answer, after = (part.strip() for part in parts[::2])
            outside = before + between + after
            rewards.append(float(answer != "" and outside == ""))
        else:
            rewards.append(0.0)
    return rewards


def language_reward(completions: list[str], prompts: list[str], **_: Any) -> list[float]:
    """The share of the reasoning's words in the prompt's writing system; 1 if it has no words."""
    rewards = []
    for prompt, text in zip(prompts, completions, strict=True):
        reasoning, _summary = split_reply(text)
        scripts = scripts_of(reasoning)
        if scripts:
            wanted = mode(scripts_of(prompt) or scripts)  # a prompt with no words allows any one
            rewards.append(scripts.count(wanted) / len(scripts))
        else:
            rewards.append(1.0)
    return rewards


MATHS = [  # which belongs to no language
    r"\$\S(?:[^$\n]{0,200}[^$\s])?\$",  # $...$
    r"\\[(\[].{0,200}?\\[)\]]",  # \(...\) and \[...\]
    r"\\[a-z]+",  # a LaTeX command
    r"\b[a-zA-Zα-ω]\b",  # a variable
]
# A word is one Chinese or Japanese sign, or a run of other letters.
WORD = r"[ぁ-ヺ一-鿿]|[^\W\d_ぁ-ヺ一-鿿]+"


def scripts_of(text: str) -> list[str]:
    """The writing system of each word, which begins the Unicode name of its first letter."""
    prose = re.sub("|".join(MATHS), " ", text)
    letters = [word[0] for word in re.findall(WORD, prose) if word[0].isalpha()]
    names = [unicodedata.name(letter, "?").split()[0] for letter in letters]
    return ["CJK" if name in ("HIRAGANA", "KATAKANA") else name for name in names]


def total_reward(sample: Row, config: Config) -> float:
    """The rewards are simply added. A sample has an accuracy or a general reward, and not both."""
    weights = {
        "accuracy": 1,
        "format": 1,
        "consistency": config.language_weight,
        "general": 1,
        "bonus": 1,  # what any other --reward adds to the accuracy
    }
    return math.fsum(weight * sample.get(key, 0) for key, weight in weights.items())


# ---- Sampling and grading ----------------------------------------------------------------------


@dataclass
class Task:
    """Puts prompts to a model, and grades what it writes.

    A row has a "prompt", perhaps an "answer", and "is_general" if it needs no reasoning.
    A sample is a row with more columns, so that a good one can serve as a row for SFT. They are
    its "completion" as text, the "ids" of its prompt and reply, its "length", the rewards that
    `total_reward` adds up, and for the log, each function's raw score under "rewards".
    """

    config: Config
    reward: Any  # what grades a reply to a reasoning prompt; None is accuracy_reward
    general_reward: Any  # and what grades the summary of a reply to a general one
    tests: list[Row]  # the held-out rows

    def __post_init__(self) -> None:
        config = self.config
        rules: Row = {"accuracy": accuracy_reward}
        functions = RewardFunctions(self.reward, config, rules, config.reward_weights)
        self.graders = {"accuracy": functions}
        if self.general_reward:
            self.graders["general"] = RewardFunctions(self.general_reward, config, {})

    def ask(self, tokenizer: Tokenizer, row: Row) -> tuple[Ids, str]:
        """A prompt's ids in Table 1's template, and "<think>" if a chat template has opened it."""
        turns = [{"role": "user", "content": row["prompt"]}]
        ids = tokenizer.encode_prompt(turns, self.config.system_prompt)
        is_open = tokenizer.decode(ids[-8:]).rstrip().endswith("<think>")
        return ids, "<think>" if is_open else ""

    def rollout(self, model: LM, rows: list, G: int, temperature: float, key: list) -> list[Row]:
        """G graded samples of each row in turn. `key` begins with the step, and seeds them."""
        policy, tokenizer = model
        policy = sharding.whole(policy)  # with --fsdp, a copy that lasts until we return
        stop_ids = tokenizer.stop_ids
        limit = self.config.max_completion_length

        def sample_and_grade(chunk: range) -> list[Row]:
            asked = [self.ask(tokenizer, rows[i]) for i in chunk]
            prompts = [prompt for prompt, _ in asked]
            seeds = [(self.config.seed, i, *key) for i in chunk]
            replies = common.generate(policy, prompts, seeds, stop_ids, limit, temperature, G)

            samples = []
            for j, group in enumerate(groups_of(replies, G)):
                row = rows[chunk[j]]
                prompt, opening = asked[j]
                texts = [opening + tokenizer.decode(ids).strip() for ids in group]
                graded = self.grade(row, texts, group, step=key[0])
                for reply, marks in zip(group, graded, strict=True):
                    samples.append(row | marks | {"ids": (prompt, reply), "length": len(reply)})
            return samples

        # Each rank samples whole groups for its share of the rows, and all get the results.
        size = max(1, 8 * self.config.micro_batch_size // G)  # with no gradients, more rows fit
        return common.share_out(sample_and_grade, range(len(rows)), size)

    def grade(self, row: Row, texts: list[str], ids: Any = None, step: int = 0) -> list[Row]:
        """The rewards of one row's completions."""
        if row["is_general"]:
            # Sec. 2.3.4: a general reply is judged by its summary, which leaves the reasoning free.
            kind = "general"
            judged = [split_reply(text)[1] for text in texts]
        else:
            kind = "accuracy"
            judged = texts

        grader = self.graders[kind]  # one function, or a user's several, each with a weight
        ids = ids or [[]] * len(texts)  # a user's function may ask for the tokens
        by_function = grader.call([row] * len(texts), judged, ids, step)
        formats = format_reward(texts)
        languages = language_reward(texts, [row["prompt"]] * len(texts))

        graded = []
        for i, text in enumerate(texts):
            by_rule = {"format": formats[i], "consistency": languages[i]}
            scores: Row = {name: values[i] for name, values in by_function.items()}
            sample: Row = {"completion": text, **by_rule, "rewards": by_rule | scores}
            sample[kind] = weighted_sum(grader.weights, scores)
            if grader.uses("accuracy"):  # pass@1 and `reject` must go by that rule's verdict alone
                sample["bonus"] = sample["accuracy"] - scores["accuracy"]
                sample["accuracy"] = scores["accuracy"]
            graded.append(sample)
        return graded

    def evaluate(self, model: LM, step: int = 0) -> Row:
        """Sec. 3: "accuracy" is pass@1, the mean over k samples. cons@k is that of their vote."""
        k = self.config.eval_samples
        samples = self.rollout(model, self.tests, k, temperature=0.6, key=[0])
        reasoning = [sample for sample in samples if not sample["is_general"]]
        figures = describe(samples) | describe(reasoning)  # general rows add only their reward

        winners = [vote(group) for group in groups_of(reasoning, k)]
        if winners:
            figures[f"cons@{k}"] = fmean(sample["accuracy"] for sample in winners)
            say_samples(step, [(sample["prompt"], sample["completion"]) for sample in winners[:2]])
        return figures


def weighted_sum(weights: list[float], scores: Row) -> float:
    total = 0.0
    for weight, (name, score) in zip(weights, scores.items(), strict=True):
        require(not isinstance(score, list), f"the reward {name} must give one number per reply")
        if score is not None:  # None means that the function does not apply
            total += weight * score
    return total


def groups_of(items: list, G: int) -> list[list]:
    return [items[start : start + G] for start in range(0, len(items), G)]


def vote(group: list[Row]) -> Row:
    """A sample that has the group's most common answer."""
    answers = [stated_value(split_reply(sample["completion"])[1]) for sample in group]
    given = [answer for answer in answers if answer != ""]
    return group[answers.index(mode(given or answers))]


def describe(samples: list[Row]) -> Row:
    means = {}
    for key in ["accuracy", "format", "consistency", "length", "general"]:
        values = [sample[key] for sample in samples if key in sample]
        if values:
            means[key] = fmean(values)
    return means


# ---- A stage of RL -----------------------------------------------------------------------------


def reinforce(run: Run, name: str, model: LM, rows: list[Row], task: Task) -> None:
    """Train the model in place by GRPO, in the subfolder `name`."""
    config = task.config
    steps = math.ceil(config.rl_steps / 3)
    if name == "zero":  # R1-Zero is the long stage, and has no reward for keeping to one language
        config = replace(config, language_weight=0)
        steps = config.rl_steps
    if config.max_steps is not None:
        steps = config.max_steps

    policy, tokenizer = model
    place(policy, config)
    reference = sharding.copy_of(policy).requires_grad_(False) if config.beta else None
    optimizer = make_optimizer(policy)
    G = config.num_generations
    for grader in task.graders.values():
        grader.max_steps = steps  # a reward function may ask how far training has come

    with run.stage(name, extendable=config.stage == name) as stage:
        stage.track(config, policy=policy, optimizer=optimizer, reference=reference)
        if stage.finished:  # before --resume, which has restored the policy
            return
        if not stage.resumed:
            stage.before = task.evaluate(model)

        for step in stage.steps(steps, show=["reward", "length"]):
            # Reset the reference now and then, so that the KL does not hold a long run back.
            if reference and (step - 1) % config.reference_steps == 0:
                reference.load_state_dict(policy.state_dict())

            batch = common.batch_at(rows, step, config.batch_size, config.seed)
            samples = task.rollout(model, batch, G, config.temperature, key=[step])
            rewards = torch.tensor([total_reward(sample, config) for sample in samples])
            advantages = group_advantages(rewards.view(-1, G)).view(-1, 1)

            metrics = grpo_backward(policy, reference, samples, advantages, config)
            learning_rate = config.learning_rate * min(1, step / max(1, config.warmup_steps))
            metrics |= optimizer_step(optimizer, learning_rate)

            stage.report(metrics | {"reward": rewards.mean().item()} | describe(samples))
            show_rollout(stage, samples, rewards, advantages, task, last_step=steps)
            if stage.evaluation_is_due():
                stage.report_evaluation(task.evaluate(model, step))

        if name == "zero" and steps and not any(record["reward"] for record in stage.history):
            say("The base model has earned no reward, so it learns nothing: try --stage cold-start")
        stage.save_model(policy, tokenizer)
        stage.finish(stage.before, task.evaluate(model, steps) if steps else stage.before)


def grpo_backward(
    policy: Transformer,
    reference: Transformer | None,
    samples: list[Row],
    advantages: Tensor,  # (samples, 1)
    config: Config,
) -> Row:
    """Give the policy this rank's part of Eq. 1's gradient."""
    batch = list(range(len(samples)))
    if config.fsdp:
        batch = common.in_equal_shares(batch)
    all_tokens = sum(samples[i]["length"] for i in batch)
    parts = []
    for micro in common.my_chunks(batch, config.micro_batch_size):
        pairs = [samples[i]["ids"] for i in micro]
        prompts = [prompt for prompt, _ in pairs]
        replies = [reply for _, reply in pairs]
        logps, mask = common.completion_logps(policy, prompts, replies, config.temperature)
        ref = logps  # with no reference, beta is 0
        if reference:
            ref, _ = common.completion_logps(reference, prompts, replies, config.temperature)

        # There is one update per rollout, so the old policy is the policy. The ratio is then 1,
        # but its gradient is not 0: it is that of log pi.
        old = logps.detach()
        A = advantages[list(micro)].to(policy.device)
        loss, metrics = grpo_loss(
            logps, old, ref, A, mask, beta=config.beta, epsilon=config.epsilon
        )

        # Weighted by their shares, the micro-batches' means add up to the whole rollout's mean.
        share = len(micro) / len(batch)
        (share * loss).backward()
        kl = metrics["kl"] * mask.sum() / all_tokens  # a mean over tokens, so its share is theirs
        parts.append({"loss": share * loss.detach(), "kl": kl})
    return common.add_up(parts)


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    weights = [p for p in model.parameters() if p.requires_grad]
    return torch.optim.AdamW(weights, betas=(0.9, 0.95), weight_decay=0, fused=True)


def optimizer_step(optimizer: torch.optim.Optimizer, learning_rate: float) -> Row:
    """Add up the ranks' gradients, clip their norm to 1, and step."""
    weights = optimizer.param_groups[0]["params"]
    if dist.is_initialized():
        for bucket in common.gradient_buckets(weights):
            dist.all_reduce(bucket)

    norm = nn.utils.clip_grad_norm_(weights, 1.0).item()
    require(math.isfinite(norm), "the loss is not finite: try a lower learning rate")
    optimizer.param_groups[0]["lr"] = learning_rate
    optimizer.step()
    optimizer.zero_grad()
    return {"grad_norm": norm, "learning_rate": learning_rate}


# ---- Secs. 2.3.1, 2.3.3 and 2.4: a stage of SFT, and its rows ----------------------------------


def reject(task: Task, teacher: LM, rows: list[Row], general: list[Row], file: Path) -> list[Row]:
    """Rejection sampling: keep the samples that are right and readable, and add `general`.

    Nothing asks for reasoning as such: a right answer with an empty <think> passes too.
    """
    config = task.config
    if file.exists():  # from before --resume
        return sources.read_rows(str(file), [])
    if config.max_steps == 0:
        return []

    prompts = common.batch_at(rows, 1, min(config.rejection_prompts, len(rows)), config.seed)
    samples = task.rollout(teacher, prompts, G=4, temperature=config.temperature, key=[0, 1])
    verdicts = Counter(verdict(sample) for sample in samples)
    counts = "Of the samples, " + ", ".join(f"{n} {what}" for what, n in verdicts.items())
    say(counts)

    # One that was sampled twice is kept once.
    kept = {(s["prompt"], s["completion"]): s for s in samples if verdict(s) == "kept"}
    require(kept, f"{counts}. None is kept: try --stage cold-start, or more --rejection-prompts")
    rows = [*kept.values(), *general]
    files.write_rows(only(["prompt", "completion", "answer"], rows), file)
    return rows


def verdict(sample: Row) -> str:
    text = sample["completion"]
    if not sample["format"]:
        return "ill-formed"
    if sample["accuracy"] <= 0:
        return "wrong"
    # The paper also drops three kinds of reasoning that are hard to read.
    if sample["consistency"] < 1:
        return "in mixed languages"
    if "```" in text:
        return "with code"
    if any(len(line) > 1000 for line in text.split("\n")):
        return "with a long paragraph"
    return "kept"


def fine_tune(run: Run, name: str, model: LM, rows: list[Row], task: Task) -> None:
    """Train the model in place to write the rows' completions, in the subfolder `name`."""
    config = task.config
    planned = math.ceil(config.sft_epochs * len(rows) / config.batch_size)
    steps = planned if config.max_steps is None else min(planned, config.max_steps)

    policy, tokenizer = model
    place(policy, config)
    optimizer = make_optimizer(policy)

    with run.stage(name, extendable=config.stage == name) as stage:
        stage.track(config, policy=policy, optimizer=optimizer)
        if stage.finished:  # before --resume, which has restored the policy
            return
        if not stage.resumed:
            stage.before = task.evaluate(model)

        for step in stage.steps(steps, show=["loss"]):
            batch = common.batch_at(rows, step, config.batch_size, config.seed)
            metrics = sft_backward(model, batch, task)
            decay = 0.55 + 0.45 * math.cos(math.pi * step / planned)  # ends at 0.1
            metrics |= optimizer_step(optimizer, config.sft_learning_rate * decay)

            stage.report(metrics)
            if stage.evaluation_is_due():
                stage.report_evaluation(task.evaluate(model, step))

        stage.save_model(policy, tokenizer)
        stage.finish(stage.before, task.evaluate(model, steps) if steps else stage.before)


def sft_backward(model: LM, rows: list[Row], task: Task) -> Row:
    """The gradient of -log pi, as a mean over the completions' tokens. Also counts cut traces."""
    policy, tokenizer = model
    prompts = []
    replies = []
    cut = 0
    for row in rows:
        prompt, _ = task.ask(tokenizer, row)
        reply = encode_trace(tokenizer, prompt, row["completion"])
        room = task.config.max_length - len(prompt)
        prompts.append(prompt)
        replies.append(reply[:room])
        cut += len(reply) > room

    if task.config.fsdp:
        prompts = common.in_equal_shares(prompts)
        replies = common.in_equal_shares(replies)
    tokens = sum(len(reply) for reply in replies)
    parts = []
    for micro in common.my_chunks(range(len(prompts)), task.config.micro_batch_size):
        micro_prompts = [prompts[i] for i in micro]
        micro_replies = [replies[i] for i in micro]
        logps, _ = common.completion_logps(policy, micro_prompts, micro_replies)
        loss = -logps.sum() / tokens
        loss.backward()
        parts.append({"loss": loss.detach()})
    return common.add_up(parts) | {"cut": cut}


# ---- Setting up, and --stage -------------------------------------------------------------------


def check(config: Config) -> None:
    """Whatever a stage lacks is named before any starts."""
    flags.check(config, may_be_zero={"beta", "language_weight"})
    require(config.num_generations > 1, "--num-generations must be 2 or more, to compare a group")
    require(config.stage == "rejection-sft" or not config.teacher, "--teacher is for rejection-sft")

    general_rows = "general_data" if config.general_data else "general_prompts"  # either will do
    needs = {
        "all": ["general_data", "general_reward", "student"],
        "rejection-sft": ["teacher"],
        "final-rl": ["general_reward", general_rows],
    }
    needed = ["model", "data", *needs.get(config.stage, [])]
    missing = ["--" + key.replace("_", "-") for key in needed if not getattr(config, key)]
    is_demo = not any(getattr(config, key) for key in needed + needs["all"])
    require(is_demo or not missing, f"missing {', '.join(missing)}")


def set_up(
    run: Run, config: Config, model: Transformer | None, device: torch.device
) -> tuple[LM, LM, Task, Row]:
    """The base model, the other one, the task, and the rows to train on, by the flag of their file.

    The other model is --student or --teacher, or else the base again.
    """
    is_demo = config.model is None
    if is_demo:
        config = replace(config, **run.prepare(make_toy, config.seed))
    base = pretrained.load(config.model, ready=model, lazy=True)
    network, tokenizer = base

    other = base
    if config.teacher or config.student:
        other = pretrained.load(config.teacher or config.student, lazy=True)
        other_network, other_tokenizer = other
        other_tokenizer.adopt_transcript()  # if it has no chat template
        other_tokenizer.set_template_kwargs(config.chat_template_kwargs)
        context = other_network.config.max_position_embeddings
        config = replace(config, max_length=min(config.max_length, context))

    defaults = dict(DEFAULTS)
    if config.rl_steps:  # the default --max-steps on a CPU must not override it
        del defaults["max_steps"]
    config = flags.fill_defaults(config, defaults, network, device)

    general_reward = echo_reward if is_demo else config.general_reward
    task = Task(config, config.reward, general_reward, tests=[])
    rows, task.tests = split.read_reasoning(
        config,
        tokenizer,
        run,
        needs_answer=task.graders["accuracy"].uses("accuracy"),
        test_general="general" in task.graders,
    )
    run.track(config)  # the flags alone: each stage has its own checkpoint
    if is_demo:
        pretrain(run, base, other, rows["data"] + rows["general_data"], task)
    return base, other, task, rows


def place(model: Transformer, config: Config) -> None:
    """Put a model on this rank's device. Until then, its weights have stayed in their files."""
    device = devices.pick_device(config.device)
    if config.fsdp:
        sharding.shard(model, device)
    devices.place(model, device, config)


def train_one_stage(run: Run, model: LM, other: LM, task: Task, rows: Row) -> Row:
    """One line of the recipe. It starts from --model, and `other` is its student or teacher."""
    name = task.config.stage
    if name in ("zero", "reasoning-rl"):
        reinforce(run, name, fresh(model), rows["data"], task)
    elif name == "final-rl":
        reinforce(run, name, fresh(model), rows["data"] + rows["general_prompts"], task)
    elif name == "cold-start":
        fine_tune(run, name, fresh(model), rows["data"], task)
    elif name == "rejection-sft":
        teacher, _ = other
        place(teacher, task.config)
        file = run.path / "rejection-sft/rows.jsonl"
        best = reject(task, other, rows["data"], rows["general_data"], file)
        fine_tune(run, name, fresh(model), best, task)
    else:  # distill
        fine_tune(run, name, other, rows["data"], task)
    return report(run, first=name, last=name)


# ---- Results -----------------------------------------------------------------------------------


def show_rollout(
    stage: Run,
    samples: list[Row],
    rewards: Tensor,
    advantages: Tensor,
    task: Task,
    last_step: int,
) -> None:
    """Log each reward's mean, and save what the policy wrote, for people to read."""
    stage.report(mean_scores([sample["rewards"] for sample in samples]))
    records = only(["prompt", "completion", "rewards"], samples)
    for record, reward, advantage in zip(records, rewards, advantages, strict=True):
        record |= {"reward": reward.item(), "advantage": advantage.item()}
    completions.save(stage, records, task.config, last_step, task.graders["accuracy"])

    traces = only(["prompt", "completion", "accuracy"], samples[::8])  # every eighth sample
    files.write_rows(traces, stage.path / f"traces/{stage.step}.jsonl")


def only(columns: list[str], rows: list[Row]) -> list[Row]:
    return [{column: row.get(column) for column in columns} for row in rows]


def report(run: Run, first: str, last: str) -> Row:
    """Compare the stages' held-out figures, and take the `last` one's model as the result."""
    names = [name for name in run.summaries if name not in ("base", "student")]  # not pretraining
    figures = {"base": run.summaries[first]["before"]}
    for name in names:
        figures[name] = run.summaries[name]["after"]
    if len(names) > 1:
        figures["student"] = run.summaries["distill"]["before"]
    say_table(figures, columns=figures["base"])

    run.combine(names, model_from=last)
    run.plot(["accuracy", "length", "consistency", "loss"])  # Figs. 2 and 3
    return run.finish(figures["base"], figures[last], stages=figures)


# ---- The demo ----------------------------------------------------------------------------------

LANGUAGES = {"add": " is ", "сложи": " будет "}  # how to ask for a sum, and how to state one
WORDS = ["<think>", "</think>", "<answer>", "</answer>", "User: ", "\n\nAssistant:", "echo"]
TOY_PRETRAINING: Row = dict(max_steps=1200, sft_epochs=4, batch_size=32, sft_learning_rate=2e-3)


def echo_reward(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    """The demo's stand-in for a preference model: the share of letters echoed in their places."""
    rewards = []
    for prompt, said in zip(prompts, completions, strict=True):
        asked = prompt.split()[-1]
        right = sum(a == b for a, b in zip(asked, said, strict=False))
        rewards.append(right / max(len(asked), len(said)))
    return rewards


def sloppy_sum(rng: Random) -> Row:
    """Most replies skip the work, which a tiny model needs. Some lack tags, or mix languages."""
    verb = rng.choice(list(LANGUAGES))
    digits = rng.choices(range(5), k=rng.randint(4, 6))
    totals = [total % 5 for total in accumulate(digits)]
    work = ""
    if rng.random() < 0.35:
        for j in range(1, len(digits)):
            language = verb if rng.random() < 0.4 else rng.choice(list(LANGUAGES))
            work += f"{totals[j - 1]}+{digits[j]}{LANGUAGES[language]}{totals[j]}\n"

    answer = str(totals[-1])
    summary = f"<answer>{answer}</answer>" if rng.random() < 0.7 else answer
    prompt = f"{verb} {'+'.join(map(str, digits))}"
    return {"prompt": prompt, "answer": answer, "completion": f"<think>{work}</think>{summary}"}


def sloppy_echo(rng: Random) -> Row:
    word = "".join(rng.choices("wxyz", k=5))
    said = "".join(letter if rng.random() < 0.5 else rng.choice("wxyz") for letter in word)
    return {"prompt": f"echo {word}", "completion": said}


def make_toy(folder: Path, seed: int) -> Row:
    """Write sums modulo 5, words to echo, and two untrained models. Returns the flags for them."""
    say("The demo's general reward is a program, which stands in for a preference model")
    rng = Random(0)
    paths = {"data": folder / "sums.jsonl", "general_data": folder / "echoes.jsonl"}
    files.write_rows([sloppy_sum(rng) for _ in range(10_000)], paths["data"])
    files.write_rows([sloppy_echo(rng) for _ in range(1500)], paths["general_data"])

    torch.manual_seed(seed)
    tokenizer = with_words([*WORDS, *LANGUAGES, *LANGUAGES.values()])  # to keep replies short
    for flag, width in [("model", 96), ("student", 64)]:
        shape = common.ModelConfig(
            tokenizer.vocab_size,
            hidden_size=width,
            intermediate_size=8 * width // 3,
            num_hidden_layers=2,
            num_attention_heads=4,
        )
        paths[flag] = folder / f"untrained-{flag}"
        pretrained.save(Transformer(shape), tokenizer, paths[flag])
    return {flag: str(path) for flag, path in paths.items()}


def pretrain(run: Run, base: LM, student: LM, rows: list[Row], task: Task) -> None:
    """SFT on the sloppy replies stands in for pretraining on the web."""
    untested = replace(task, config=replace(task.config, **TOY_PRETRAINING), tests=[])
    fine_tune(run, "base", base, rows, untested)
    if task.config.stage in ("all", "rejection-sft", "distill"):  # the others have no use for it
        fine_tune(run, "student", student, rows, untested)


if __name__ == "__main__":
    launch(train, Config)
