"""InstructGPT: training language models to follow instructions (arXiv:2203.02155).

A pretrained model continues text; it does not do as it is asked. Fig. 2 changes that in three
steps: imitate demonstrations, learn a reward from rankings, and maximise that reward with PPO.

    torchrun instructgpt.py     # offline: a tiny model, with a program in the labellers' place
    torchrun --nproc-per-node 8 instructgpt.py --model Qwen/Qwen2.5-0.5B --sft-data demos.jsonl \\
        --rm-data rankings.jsonl --ppo-data prompts.jsonl --pretrain-data text.txt

    Step 1            supervised fine-tuning     next_token_loss                --stage sft
    Step 2, Eq. 1     the reward model           RewardModel, ranking_loss      --stage rm
    Step 3, Eq. 2     PPO and PPO-ptx            token_rewards to ppo_step      --stage ppo

Where we differ from the paper:
- It gives no formulas for PPO. Ours follow arXiv:1707.06347, and whiten advantages over a rollout.
- Our pretraining term is a mean over tokens, so the paper's gamma of 27.8 does not carry over.
- SFT has no dropout or pretraining text, and PPO no weight average. We clip the gradient's norm.
- The alignment tax (Sec. 4.2), what PPO costs other skills, is for us a rise in pretraining loss.
Shapes: B rows, T tokens of a reply, K replies to one prompt.
"""

import copy
import json
import math
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim import AdamW
from tqdm import trange

import common
from common import Ids, Row, Tokenizer, Transformer, blame, require, say


@dataclass
class Config:
    """Align a language model in three steps. Flags left at None are chosen to suit the model."""

    model: str | None = None  # hub id or folder; None pretrains a tiny model on the toy task
    stage: Literal["all", "sft", "rm", "ppo"] = "all"  # run all three steps, or one
    data: str | None = None  # the rows of a single --stage: a file, or NAME[:CONFIG[:SPLIT]]
    sft_data: str | None = None  # demonstrations; they also set the reward's zero
    rm_data: str | None = None  # rankings, or chosen and rejected pairs
    ppo_data: str | None = None  # prompts; either file above will also do
    pretrain_data: str | None = None  # text, for PPO-ptx and to measure the tax
    reward_model: str | None = None  # a trained one, in place of step 2 or for it to go on from
    eval_data: str | None = None  # for the last stage; otherwise a tenth of the prompts is held out

    sft_epochs: int = 2  # paper: 2 for the model that PPO starts from
    rm_epochs: int = 1  # paper: 1, since more overfits
    sft_learning_rate: float | None = None  # falls to a tenth along a cosine (paper: up to 1.04e-5)
    rm_learning_rate: float | None = None  # likewise; the value model's is constant (paper: 9e-6)
    learning_rate: float | None = None  # the policy's in PPO; constant after the warm-up
    warmup_steps: int = 10  # of PPO (paper: 10)
    beta: float = 0.02  # weight of the KL penalty (paper: 0.02)
    ptx_coef: float = 1.0  # gamma, weight of the loss on any --pretrain-data; 0 is plain PPO
    ptx_ratio: int = 1  # pretraining examples an episode (paper: 8)
    epsilon: float = 0.2  # the ratio is clipped to 1 +- epsilon, and a value's change to +- epsilon
    lam: float = 0.95  # GAE's lambda, from arXiv:2009.01325
    num_mini_batches: int = 4  # updates that share one rollout out among them (paper: 8)
    missing_eos_penalty: float = 1.0  # taken from the score of a reply that never ends
    temperature: float = 1.0  # for sampling, and so for every log-probability in PPO

    ppo_steps: int | None = None  # rollouts (paper: 500); it lifts a CPU's cap on steps 1 and 2
    max_steps: int | None = None  # in place of that, and a cap on steps 1 and 2; 0 only evaluates
    batch_size: int | None = None  # prompts a step, over all ranks (paper: 32, 64 and 512)
    micro_batch_size: int | None = None  # rows in a training pass; 8 times as many are sampled
    max_completion_length: int | None = None  # tokens that PPO samples (paper: 1024)
    max_length: int | None = None  # tokens of a prompt and its reply, and of a pretraining example
    eval_size: int | None = None  # most held-out rows to evaluate; 0 skips evaluation
    eval_steps: int = 0  # also evaluate every so many steps
    save_steps: int = 50  # save a checkpoint every so many steps, and at each stage's end

    output_dir: str | None = None  # None makes a new folder under runs/
    resume: bool = False  # continue the run in --output-dir
    seed: int = 0  # decides the order of the rows, the samples, and the tiny model
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"  # auto is CUDA where there is one
    dtype: Literal["float32", "bfloat16"] | None = None  # of matrix products; weights stay fp32
    gradient_checkpointing: bool = False  # recompute activations: less memory, more time
    compile: bool = False  # torch.compile


DEFAULTS = {  # for a tiny model, a real model on a CPU, and a real model on a GPU
    "sft_learning_rate": (1e-3, 5e-5, 1e-5),
    "rm_learning_rate": (2e-3, 5e-5, 9e-6),
    "learning_rate": (2e-4, 1e-5, 3e-6),
    "ppo_steps": (400, 10, 500),
    "max_steps": (None, 10, None),
    "batch_size": (32, 8, 64),
    "micro_batch_size": (256, 2, 4),
    "max_completion_length": (16, 32, 256),
    "max_length": (48, 256, 1024),
    "eval_size": (500, 16, 500),
    "dtype": ("float32", "float32", "bfloat16"),
}
STAGES, BETAS = ["sft", "rm", "ppo"], (0.9, 0.95)
HEAD = "reward_head.safetensors"  # a reward model's folder is a transformer's, and this file


class Example(NamedTuple):
    prompt: Ids
    replies: list[Ids]  # a demonstration has one, and a ranking has K
    labels: list[float]  # for each reply of a ranking: higher is better, and equal is a tie


# ---- Step 1: supervised fine-tuning ------------------------------------------------------------


def next_token_loss(model: Transformer, rows: list, config: Config, weight: float = 1) -> Row:
    """Mean -log pi of the replies' tokens. With grad on, adds `weight` times its gradient."""
    tokens = sum(len(row.replies[0]) for row in rows)

    def part(micro: Sequence[Example]) -> list[float]:
        prompts, replies = [row.prompt for row in micro], [row.replies[0] for row in micro]
        loss = -common.completion_logps(model, prompts, replies)[0].sum() / tokens
        if loss.requires_grad:
            (weight * loss).backward()
        return [loss.item()]

    return {"loss": sum(common.share_out(part, rows, config.micro_batch_size))}


# ---- Step 2: the reward model ------------------------------------------------------------------


class RewardModel(nn.Module):
    """A transformer whose unembedding gives way to one scalar. A copy is PPO's value model."""

    def __init__(self, body: Transformer) -> None:
        super().__init__()
        self.body, self.head = body, nn.Linear(body.config.hidden_size, 1, device=body.device)
        draws = torch.randn(self.head.weight.shape, generator=torch.Generator().manual_seed(0))
        self.head.weight.data.copy_(draws / math.sqrt(draws.numel() + 1))  # alike on every rank
        nn.init.zeros_(self.head.bias.requires_grad_(False))  # Eq. 1 cannot see it: see `centre`

    def values(self, prompts: Sequence[Ids], replies: Sequence[Ids]) -> Tensor:
        """(B, 1 + T): before each token of a reply is seen, and then after its last."""
        return self.head(common.completion_states(self.body, prompts, replies)).squeeze(-1)

    def forward(self, prompts: Sequence[Ids], replies: Sequence[Ids]) -> Tensor:
        """r(x, y), (B,), read at each reply's last token."""
        return self.values(prompts, replies)[range(len(replies)), [len(ids) for ids in replies]]

    @torch.no_grad()
    def score(self, tokenizer: Tokenizer, prompt: str | list[Row], reply: str) -> float:
        ids = tokenizer.encode(reply) + tokenizer.stop_ids[:1]
        return self([tokenizer.encode_prompt(prompt)], [ids]).item()


def ranking_loss(scores: Tensor, *, labels: Tensor | None = None) -> tuple[Tensor, dict]:
    """Eq. 1: -log sigmoid(r(x, y_w) - r(x, y_l)), averaged over a prompt's pairs, then prompts.

    `scores` (prompts, K) come best first, unless `labels` (prompts, K) give the order: higher is
    better, a tie makes no pair, and NaN pads a prompt that has fewer replies.
    """
    labels = -torch.arange(scores.size(1)).expand_as(scores) if labels is None else labels
    is_pair = (labels[:, :, None] > labels[:, None, :]).to(scores.device)  # [prompt, w, l]
    margins = (scores[:, :, None] - scores[:, None, :]).where(is_pair, 0)
    pairs = is_pair.sum((1, 2), keepdim=True)  # C(K, 2), less the ties
    weights = is_pair / pairs.clamp(min=1) / pairs.count_nonzero().clamp(min=1)
    right = (margins.detach().sign() + 1) / 2  # equal rewards count as half right
    return -(weights * F.logsigmoid(margins)).sum(), {"accuracy": (weights * right).sum()}


def reward_loss(model: RewardModel, rows: list[Example], config: Config) -> Row:
    """Eq. 1, with one forward pass a reply and not two a pair. With grad on, adds its gradient."""

    def part(micro: Sequence[Example]) -> list[Tensor]:
        prompts, replies = zip(*((r.prompt, y) for r in micro for y in r.replies), strict=True)
        labels = pad_sequence([torch.tensor(r.labels) for r in micro], True, math.nan)
        scores = model(prompts, replies).split([len(r.replies) for r in micro])
        loss, metrics = ranking_loss(pad_sequence(list(scores), True), labels=labels)
        if loss.requires_grad:
            (loss * len(micro) / len(rows)).backward()
        return [torch.stack([loss.detach(), metrics["accuracy"]]).cpu()] * len(micro)  # one a row

    loss, accuracy = torch.stack(common.share_out(part, rows, config.micro_batch_size)).mean(0)
    return {"loss": loss.item(), "accuracy": accuracy.item()}


@torch.no_grad()
def centre(model: RewardModel, rows: list[Example], config: Config) -> None:
    """Set the bias so that demonstrations (or rankings' best replies) have a mean reward of 0."""
    pairs, size = [(row.prompt, row.replies[0]) for row in rows], config.micro_batch_size
    rewards = common.share_out(lambda some: model(*zip(*some, strict=True)).tolist(), pairs, size)
    model.head.bias.sub_(fmean(rewards))


def load_reward_model(folder: str) -> tuple[RewardModel, Tokenizer]:
    with blame(f"{folder} holds no trained reward model, such as --stage rm leaves in model/"):
        head, (body, tokenizer) = load_file(Path(folder, HEAD)), common.load(folder)
        (model := RewardModel(body)).head.load_state_dict(head)
    return model, tokenizer


# ---- Step 3: PPO -------------------------------------------------------------------------------


def token_rewards(scores: Tensor, log_ratios: Tensor, mask: Tensor, *, beta: float) -> Tensor:
    """Eq. 2's first line, (B, T): -beta log(pi / pi_SFT) on each token, and r(x, y) on the last."""
    rewards = -beta * log_ratios.where(mask.bool(), 0)
    rewards[range(len(rewards)), mask.sum(1).long() - 1] += scores
    return rewards


@torch.no_grad()
def gae(rewards: Tensor, values: Tensor, mask: Tensor, *, lam: float) -> tuple[Tensor, Tensor]:
    """Advantages A_t = (R_t + V_t+1 - V_t) + lambda A_t+1, and returns A + V. All are (B, T)."""
    # PPO's Eqs. 11-12, with no discount. Nothing is to be had after a reply's end.
    rewards, values = rewards.where(mask.bool(), 0), values.where(mask.bool(), 0)
    advantages = rewards + F.pad(values[:, 1:], (0, 1)) - values
    for t in reversed(range(mask.size(1) - 1)):
        advantages[:, t] += lam * advantages[:, t + 1]
    return advantages, advantages + values


def policy_loss(logps: Tensor, old: Tensor, A: Tensor, *, epsilon: float) -> tuple[Tensor, Row]:
    """PPO's Eq. 7: the mean over tokens of -min(ratio * A, clip(ratio, 1 +- epsilon) * A)."""
    ratio = (logps - old).clamp(max=20).exp()  # (real tokens,); the cap keeps exp finite
    surrogate = torch.minimum(ratio * A, ratio.clamp(1 - epsilon, 1 + epsilon) * A)
    return -surrogate.mean(), {"clip_ratio": (surrogate < ratio * A).float().mean()}


def value_loss(V: Tensor, old: Tensor, returns: Tensor, *, epsilon: float) -> Tensor:
    """Half the squared error. A value that has come epsilon nearer its return earns no more."""
    error, clipped = (V - returns) ** 2, (V.clamp(old - epsilon, old + epsilon) - returns) ** 2
    return 0.5 * torch.maximum(error, clipped).mean()


@dataclass
class Models:
    tokenizer: Tokenizer
    policy: Transformer  # pi_RL
    reward: RewardModel = None  # frozen after step 2
    reference: Transformer = None  # pi_SFT, frozen
    value: RewardModel = None  # starts as the reward model, and is trained beside the policy


class Episode(NamedTuple):
    prompt: Ids
    reply: Ids
    score: float
    logps: Tensor  # (T,) under the policy that sampled them
    ref_logps: Tensor  # (T,)
    values: Tensor  # (T,)


@torch.no_grad()
def rollout(models: Models, rows: list[Example], step: int, config: Config) -> list[Episode]:
    """Sample one reply to each prompt, and see what the four models make of it."""
    stop, limit, tau = models.tokenizer.stop_ids, config.max_completion_length, config.temperature

    def part(chunk: range) -> Iterator[Episode]:
        prompts, seeds = [rows[i].prompt for i in chunk], [(config.seed, step, i) for i in chunk]
        replies = common.generate(models.policy, prompts, seeds, stop, limit, tau)
        logps, _ = common.completion_logps(models.policy, prompts, replies, tau)
        ref, _ = common.completion_logps(models.reference, prompts, replies, tau)
        scores, values = models.reward(prompts, replies), models.value.values(prompts, replies)
        for i, reply in enumerate(replies):
            penalty = 0 if reply[-1] in stop else config.missing_eos_penalty
            per_token = (x[i, : len(reply)].to("cpu", copy=True) for x in (logps, ref, values))
            yield Episode(prompts[i], reply, scores[i].item() - penalty, *per_token)

    return common.share_out(part, range(len(rows)), 8 * config.micro_batch_size)


def describe(episodes: list[Episode]) -> Row:
    figures = {"reward": fmean(e.score for e in episodes)}
    figures["kl"] = fmean((e.logps - e.ref_logps).sum() for e in episodes)  # of a whole reply
    figures["entropy"] = -torch.cat([e.logps for e in episodes]).mean().item()  # of a token
    return figures | {"completions/mean_length": fmean(len(e.reply) for e in episodes)}


def ppo_step(
    models: Models, optimizers: list[AdamW], episodes: list[Episode], texts: list, config: Config
) -> Row:
    """One pass over a rollout. Each minibatch adds Eq. 2's two gradients, and takes one step."""
    prompts, replies, scores, *per_token = zip(*episodes, strict=True)
    device, M = models.policy.device, min(config.num_mini_batches, len(episodes))
    old_logps, ref_logps, old_values = (pad_sequence(list(x), True).to(device) for x in per_token)
    mask, score = common.pad(replies, -1).to(device) >= 0, torch.tensor(scores, device=device)
    rewards = token_rewards(score, old_logps - ref_logps, mask, beta=config.beta)
    advantages, returns = gae(rewards, old_values, mask, lam=config.lam)
    std, mean = torch.std_mean(advantages[mask], correction=0)
    advantages = (advantages - mean) / (std + 1e-8)  # whitened over the rollout's real tokens

    totals = torch.zeros(3, device=device)
    for m in range(M):
        minibatch = list(range(m, len(episodes), M))
        for micro in common.my_chunks(minibatch, config.micro_batch_size):
            inputs = [prompts[i] for i in micro], [replies[i] for i in micro]
            logps, real = common.completion_logps(models.policy, *inputs, config.temperature)
            values = models.value.values(*inputs)[:, :-1][real]
            fixed = old_logps, advantages, old_values, returns
            old, A, old_V, R = (x[micro][mask[micro]] for x in fixed)  # each (real tokens,)
            L_pi, clip = policy_loss(logps[real], old, A, epsilon=config.epsilon)
            L_V = value_loss(values, old_V, R, epsilon=config.epsilon)
            share = real.sum() / mask[minibatch].sum()  # both losses are means over tokens
            (share * (L_pi + L_V)).backward()  # the two models have no weight in common
            totals += share / M * torch.stack([L_pi, L_V, clip["clip_ratio"]]).detach()
        if texts:  # PPO-ptx: + gamma E[log pi(x)] over the pretraining text
            next_token_loss(models.policy, texts[m::M], config, weight=config.ptx_coef)
        grad_norm, _ = [optimizer_step(optimizer) for optimizer in optimizers]

    if dist.is_initialized():
        dist.all_reduce(totals)
    record = dict(zip(["loss", "value_loss", "clip_ratio"], totals.tolist(), strict=True))
    missed, spread = (x[mask].var(correction=0).item() for x in (returns - old_values, returns))
    record |= {"explained_variance": 1 - missed / (spread + 1e-8), "grad_norm": grad_norm}
    return describe(episodes) | record


# ---- Data --------------------------------------------------------------------------------------

PROMPTS = ["instruction", "prompt", "question", "problem", "text", "conversations"]
REPLIES = ["responses", "chosen", "completion", "output", "response", "solution", "answer"]
REPLIES += ["messages", "conversations"]


def as_turns(value: Any, role: str) -> list[Row]:
    """Text, messages (ShareGPT's too), or hh-rlhf's "Human: ... Assistant: ...", as messages."""
    if isinstance(value, str) and value.startswith("\n\nHuman:"):
        _, *parts = re.split(r"\n\n(Human|Assistant): ?", value)
        value = [{"from": parts[i].lower(), "value": parts[i + 1]} for i in range(0, len(parts), 2)]
    if isinstance(value, dict):
        who, text = value.get("role") or value["from"], value.get("content", value.get("value"))
        return [{"role": {"human": "user", "gpt": "assistant"}.get(who, who), "content": text}]
    if isinstance(value, list):  # if the user spoke last, the reply is still empty
        turns = [as_turns(dict(message), role)[0] for message in value]
        return turns + as_turns("", role) * (role == "assistant" and turns[-1]["role"] == "user")
    return [{"role": role, "content": "" if value is None else str(value)}]


def encode_row(row: Row, stage: str, tokenizer: Tokenizer) -> Example:
    """A demonstration, ranking, pair or bare prompt. Replies come best first, less empty ones."""
    asked, answered = (next((k for k in keys if k in row), "") for keys in (PROMPTS, REPLIES))
    needed = {"sft": REPLIES, "rm": REPLIES[:2], "ppo": PROMPTS + REPLIES}[stage]
    require(row.keys() & needed, f"no column {' or '.join(needed)} among {[*row]}")
    sides = row.get("responses") or [row[k] for k in (answered, "rejected") if k in row]
    labels = row.get("scores") or range(0, -len(sides), -1)
    fits = isinstance(sides, list) and len(labels) == len(sides)
    require(fits, "responses must be a list, and any scores a list as long: use JSONL or Parquet")
    chats = [as_turns(side, "assistant") for side in sides]

    prompt, context = row.get(asked) or "", row.get("input") or row.get("context")
    if context or asked not in ("prompt", "text") or isinstance(prompt, list):  # not text to extend
        prompt = as_turns(f"{prompt}\n\n{context}" if context else prompt, "user")
    if chats and len(chats[0]) > 1:  # whole dialogues, of which only the last turn is the reply
        prompt = chats[0][:-1] if all(chat[:-1] == chats[0][:-1] for chat in chats) else ""
    if not (prompt[-1]["content"] if isinstance(prompt, list) else prompt).strip():
        return Example([], [], [])
    space = "" if isinstance(prompt, str) or tokenizer.template else " "  # after "Assistant:"
    texts = [(float(label), chat[-1]["content"]) for label, chat in zip(labels, chats, strict=True)]
    texts = sorted((pair for pair in texts if pair[1].strip()), reverse=True)
    replies = [tokenizer.encode(space + text) + tokenizer.stop_ids[:1] for _, text in texts]
    return Example(tokenizer.encode_prompt(prompt), replies, [label for label, _ in texts])


def read_examples(source: str, stage: str, tokenizer: Tokenizer, config: Config) -> list[Example]:
    kept, counts = [], Counter[str]()
    for number, row in enumerate(common.read_rows(source, PROMPTS + REPLIES), 1):
        with blame(f"{source}, row {number}"):
            prompt, replies, labels = encode_row(row, stage, tokenizer)
        room = config.max_length - len(prompt)
        if not prompt or (stage == "sft" and not replies):
            counts["skipped for no prompt or reply"] += 1
        elif stage == "rm" and len(set(labels)) < 2:
            counts["skipped for one response or only ties"] += 1
        elif room < (config.max_completion_length if stage == "ppo" else 1):
            counts[f"skipped for no room to reply in --max-length {config.max_length}"] += 1
        else:
            counts["cut"] += stage != "ppo" and any(len(ids) > room for ids in replies)
            kept.append(Example(prompt, [ids[:room] for ids in replies], labels))
    report = "".join(f"; {count} {what}" for what, count in counts.items() if count)
    require(kept, f"{source}: no row is left{report}")
    say(f"{source}: {len(kept)} rows for {stage}{report}")
    return kept


def read_data(sources: Row, tokenizer: Tokenizer, config: Config) -> tuple[Row, Row]:
    """Each stage's rows to train on, and to test on. No stage trains on a prompt of any test."""
    rows, tests, last = {}, {}, config.stage.replace("all", "ppo")
    for stage in filter(sources.get, STAGES):  # hold out a tenth, the same whatever the seed
        rows[stage] = read_examples(sources[stage], stage, tokenizer, config)
        prompts = sorted({str(r.prompt) for r in rows[stage]}, key=lambda p: Random(p).random())
        held = set(prompts[: min(math.ceil((len(prompts) - 1) / 10), 1000)])
        tests[stage] = [row for row in rows[stage] if str(row.prompt) in held]
    if config.eval_data:
        tests[last] = read_examples(config.eval_data, last, tokenizer, config)
    held = {str(row.prompt) for examples in tests.values() for row in examples}
    for stage in rows:
        rows[stage] = [row for row in rows[stage] if str(row.prompt) not in held]
        require(rows[stage], f"{sources[stage]}: all its prompts are held out, to be tested on")

    if source := sources["pretrain"]:  # one stream, cut into examples; its last tenth is held out
        documents, n = common.read_rows(source, ["text"], whole=True), config.max_length
        with blame(f"{source} needs a column of text"):
            ids = [i for d in documents for i in tokenizer.encode(d["text"] + "\n")]
        texts = [Example([ids[i]], [ids[i + 1 : i + n]], []) for i in range(0, len(ids) - 1, n)]
        require(cut := len(texts) * 9 // 10, f"{source} has too few tokens for --max-length {n}")
        rows["pretrain"], tests["pretrain"] = texts[:cut], texts[cut:]
    return rows, {stage: examples[: config.eval_size] for stage, examples in tests.items()}


# ---- The toy task, and a program in the labellers' place ---------------------------------------

TOPICS = {"digits": "1 2 3 4 5 6", "vowels": "a e i o u y", "capitals": "A B C D E F"}
WORDS = " ".join(TOPICS.values()).split()
VERBS = ["list", "name", "give", "say", "pick", "tell", "show", "find", "write", "type", "get"]
TOY_SHAPE, TOY_STEPS = common.ModelConfig(257, 64, 192, 2, 4), 1000


def judge(prompt: str, reply: str) -> float:
    """For "list 3 vowels, not e:", 1 at best. Wrong, repeated and surplus words cost half."""
    _, count, topic, _, banned = re.findall(r"\w+", prompt)
    right = min(int(count), len(set(reply.split()) & set(TOPICS[topic].split()) - {banned}))
    return (right - (len(reply.split()) - right) / 2) / int(count)


def write(prompt: str, care: float, rng: Random) -> str:
    """A reply in which the length, and each word, heeds the prompt with probability `care`."""
    _, count, topic, _, banned = re.findall(r"\w+", prompt)
    length = int(count) if rng.random() < care else rng.randint(1, 5)
    right = rng.sample([word for word in TOPICS[topic].split() if word != banned], length)
    slips = [rng.choice(rng.choice([WORDS, right])) for _ in right]  # any word, or a repeat
    return "".join(f" {b if rng.random() > care else a}" for a, b in zip(right, slips, strict=True))


def make_toy(folder: Path) -> None:
    """Write text that seldom heeds its prompts, hasty demonstrations, and noisy rankings."""
    rng, parts = Random(0), product(VERBS, "234", TOPICS, WORDS)
    prompts = [f"{verb} {count} {topic}, not {word}:" for verb, count, topic, word in parts]
    files: Row = {"pretrain": [], "rm": [], "ppo": [{"prompt": p} for p in prompts]}
    for prompt in rng.choices(prompts, k=20_000):
        a, b = rng.randrange(10), rng.randrange(10)
        story = rng.choice([f"{a} plus {b} makes {a + b}. ", f"{a} times {b} makes {a * b}. "])
        files["pretrain"].append({"text": story + prompt + write(prompt, rng.random() ** 2, rng)})
    files["sft"] = [{"prompt": p, "completion": write(p, 0.6, rng)} for p in prompts]
    for prompt in rng.choices(prompts, k=30_000):
        replies = [write(prompt, rng.random(), rng) for _ in range(rng.randint(4, 9))]
        scores = [round(judge(prompt, reply) + rng.gauss(0, 0.2), 1) for reply in replies]
        files["rm"].append({"prompt": prompt, "responses": replies, "scores": scores})
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows), "utf-8")


# ---- Evaluation and training -------------------------------------------------------------------


@torch.no_grad()
def evaluate(stage: str, models: Models, tests: Row, config: Config) -> Row:
    """Held-out figures. PPO's include the win rate against SFT (Fig. 1), and the tax."""
    if not (rows := tests[stage]):
        return {}
    if stage == "sft":
        return next_token_loss(models.policy, rows, config)
    if stage == "rm":
        return reward_loss(models.reward, rows, config)
    ours, decode = rollout(models, rows, 0, config), models.tokenizer.decode
    rivals = rollout(replace(models, policy=models.reference), rows, 2**31, config)  # other draws
    say("\n".join(f"  {decode(e.prompt)[-200:]!r} -> {decode(e.reply)!r}" for e in ours[:3]))
    figures, marks = describe(ours), [[e.score for e in side] for side in (ours, rivals)]
    if config.model is None:  # the toy has a true judge; elsewhere the reward model picks winners
        marks = [[judge(decode(e.prompt), decode(e.reply)) for e in s] for s in (ours, rivals)]
        figures["judge"] = fmean(marks[0])
    figures["win_rate"] = fmean((a > b) + (a == b) / 2 for a, b in zip(*marks, strict=True))
    if texts := tests.get("pretrain"):
        figures["pretrain_loss"] = next_token_loss(models.policy, texts, config)["loss"]
    return figures


def plot(runs: Row, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3 * len(runs), 3), layout="constrained")
    for i, (name, run) in enumerate(runs.items(), 1):
        key = "reward" if "ppo" in name else "loss"
        axes = figure.add_subplot(1, len(runs), i, title=name, xlabel="step", ylabel=key)
        axes.plot([record[key] for record in run["history"]])
    figure.savefig(path, dpi=120)


def optimizer_step(optimizer: AdamW) -> float:
    """Add up the ranks' gradients, clip their norm to 1, and step. Returns that norm."""
    weights = [p for p in optimizer.param_groups[0]["params"] if p.requires_grad]
    for p in weights if dist.is_initialized() else []:
        p.grad = torch.zeros_like(p) if p.grad is None else p.grad  # this rank had no share
        dist.all_reduce(p.grad)
    norm = nn.utils.clip_grad_norm_(weights, 1.0).item()
    require(math.isfinite(norm), "the loss is not finite: try a lower learning rate")
    optimizer.step()
    optimizer.zero_grad()
    return norm


def run_stage(name: str, stage: str, models: Models, rows: Row, tests: Row, config: Config) -> Row:
    """One step of Fig. 2, as an ordinary run in the subfolder `name`. Returns its summary."""
    folder, size = Path(config.output_dir, name), config.batch_size
    config = replace(config, output_dir=str(folder), resume=(folder / "settings.json").exists())
    out = common.OutputFolder(config, name)
    learners: Row = dict(sft=[models.policy], rm=[models.reward], ppo=[models.policy, models.value])
    trained = learners[stage]
    optimizers = [AdamW(m.parameters(), betas=BETAS, weight_decay=0, fused=True) for m in trained]
    parts, state = trained + optimizers, out.start(config)
    for part, saved in zip(parts, state.pop("parts", []), strict=False):
        part.load_state_dict(saved)
    before = state["before"] if state else evaluate(stage, models, tests, config)

    planned = math.ceil(getattr(config, f"{stage}_epochs", 0) * len(rows[stage]) / size)
    asked = (planned or config.ppo_steps) if config.max_steps is None else config.max_steps
    steps = asked if stage == "ppo" else min(planned, asked)  # PPO has no epochs to cap it
    if stage != "ppo" and config.stage == "all" and state and (folder / "summary.json").exists():
        steps = 0  # later stages build on this one, so a resumed run must leave it as it is
    for step in trange(len(out.history) + 1, steps + 1, desc=name, disable=common.rank() > 0):
        started, batch = time.perf_counter(), common.batch_at(rows[stage], step, size, config.seed)
        if stage == "ppo":  # step 3
            rate = config.learning_rate * min(1, step / max(1, config.warmup_steps))
            optimizers[0].param_groups[0]["lr"] = rate
            optimizers[1].param_groups[0]["lr"] = config.rm_learning_rate
            count = size * config.ptx_ratio if config.ptx_coef and "pretrain" in rows else 0
            texts = common.batch_at(rows.get("pretrain"), step, count, config.seed)
            episodes = rollout(models, batch, step, config)
            record = ppo_step(models, optimizers, episodes, texts, config)
        else:  # steps 1 and 2
            peak = config.sft_learning_rate if stage == "sft" else config.rm_learning_rate
            rate = peak * (0.55 + 0.45 * math.cos(math.pi * (step - 1) / planned))
            optimizers[0].param_groups[0]["lr"] = rate
            record = (reward_loss if stage == "rm" else next_token_loss)(trained[0], batch, config)
            record["grad_norm"] = optimizer_step(optimizers[0])
        record |= {"learning_rate": rate, "step_time": time.perf_counter() - started}
        if config.eval_steps and step % config.eval_steps == 0:
            record |= {f"eval_{k}": v for k, v in evaluate(stage, models, tests, config).items()}
        out.log({"stage": name, "step": step} | record)
        if step == steps or (config.save_steps and step % config.save_steps == 0):
            out.save(before=before, parts=[part.state_dict() for part in parts])

    if stage == "rm":
        centre(models.reward, rows.get("sft", rows["rm"])[: 16 * size], config)
    if common.rank() == 0:
        common.save(getattr(trained[0], "body", trained[0]), models.tokenizer, folder / "model")
        if stage == "rm" and out.history:  # a head that had no training must not pass for one
            save_file(models.reward.head.state_dict(), folder / "model" / HEAD)
    return out.finish(before, evaluate(stage, models, tests, config)) | {"history": out.history}


def train(config: Config, model: Transformer | None = None) -> Row:
    """Align `config.model`, or what requires grad in a ready `model` like it. Returns a summary."""
    stages, sources = check(config)
    device, toy = common.pick_device(config.device), config.model is None
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():  # from torchrun
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    out = common.OutputFolder(config, "instructgpt")
    if toy:
        common.share_out(lambda _: make_toy(out.path), ["once"])  # on rank 0; the others wait
        sources = {name: str(out.path / f"{name}.jsonl") for name in sources}
        torch.manual_seed(config.seed)
        policy, tokenizer = Transformer(TOY_SHAPE), common.byte_tokenizer()
    else:
        policy, tokenizer = common.load(config.model)
    config = fill_defaults(replace(config, output_dir=str(out.path)), model or policy, device)
    models = Models(tokenizer, common.place(model or policy, device, config))
    if config.reward_model:
        models.reward, theirs = load_reward_model(config.reward_model)
        require(theirs.bytes == tokenizer.bytes, "--reward-model and --model differ in tokenizer")
        common.place(models.reward.to(device).body, device, config)
    rows, tests = read_data(sources, tokenizer, config)
    out.start(config)
    out.save()  # the settings alone, for --resume to check: each stage has its own checkpoint

    if toy:  # pretraining is step 1's loop, on text
        settings = replace(config, sft_learning_rate=3e-3, max_steps=TOY_STEPS)
        run_stage("base", "sft", models, {"sft": rows["pretrain"]}, {"sft": []}, settings)
    runs = {"sft": run_stage("sft", "sft", models, rows, tests, config)} if "sft" in stages else {}
    if "rm" in stages:
        models.reward = models.reward or RewardModel(copy.deepcopy(models.policy))
        runs["rm"] = run_stage("rm", "rm", models, rows, tests, config)
    if "ppo" in stages:
        models.reference = copy.deepcopy(models.policy)
        gammas = {"ppo": 0.0, "ppo-ptx": config.ptx_coef} if toy else {"ppo": config.ptx_coef}
        for name, gamma in gammas.items():
            models.policy.load_state_dict(models.reference.state_dict())
            models.value, settings = copy.deepcopy(models.reward), replace(config, ptx_coef=gamma)
            runs[name] = run_stage(name, "ppo", models, rows, tests, settings)

    last = [*runs][-1]
    before, figures = runs[last]["before"], {name: run["after"] for name, run in runs.items()}
    if config.stage == "all":  # only now is there a reward model to measure the base model by
        base, _ = common.load(config.model or str(out.path / "base" / "model"))
        figures["sft"] = figures["sft"] | before  # PPO began with the SFT model
        models.policy = common.place(base, device, config)
        figures = {"base": (before := evaluate("ppo", models, tests, config))} | figures
        keys = [key for key in ("reward", "judge", "win_rate", "pretrain_loss") if key in before]
        say(" " * 8 + "".join(f"{key:>15}" for key in keys))
        for name in [name for name in figures if name != "rm"]:
            say(f"{name:<8}" + "".join(f"{figures[name][key]:>15.3f}" for key in keys))
    for record in (record for run in runs.values() for record in run["history"]):
        out.log(record)
    if common.rank() == 0:
        shutil.copytree(out.path / last / "model", out.path / "model", dirs_exist_ok=True)
        plot(runs, out.path / "curves.png")
    return out.finish(before, figures[last], stages=figures)


def check(config: Config) -> tuple[list[str], Row]:
    """The stages to run, and their files. Whatever one lacks is named before any starts."""
    stages = ["sft", "ppo"] if config.reward_model else STAGES
    stages = stages if config.stage == "all" else [config.stage]
    sources = {name: getattr(config, f"{name}_data") for name in [*STAGES, "pretrain"]}
    require(not (config.data and config.stage == "all"), "--data is for a single --stage")
    sources |= {config.stage: config.data} if config.data else {}
    missing = [f"--{stage}-data" for stage in stages if config.model and not sources[stage]]
    require(stages != ["ppo"] or config.reward_model, "no --reward-model: --stage rm makes one")
    require(not missing, f"missing {' and '.join(missing)}")
    require(config.model or not any([*sources.values(), config.eval_data]), "data needs a --model")
    may_be_zero = "beta|lam|seed|ptx_coef|.+_penalty|eval_size|(max|warmup|eval|save)_steps"
    for key, value in vars(config).items():
        if type(value) in (int, float) and not (value == 0 and re.fullmatch(may_be_zero, key)):
            require(0 < value < math.inf, f"--{key.replace('_', '-')} cannot be {value}")
    return stages, sources


def fill_defaults(config: Config, policy: Transformer, device: torch.device) -> Config:
    size = sum(p.numel() for p in policy.parameters())
    column = 0 if size < 5e6 else 2 if device.type == "cuda" else 1
    chosen: Row = {k: row[column] for k, row in DEFAULTS.items() if getattr(config, k) is None}
    chosen |= {"max_steps": config.max_steps} if config.ppo_steps else {}  # do not overrule it
    say(f"{size:,} parameters on {device}. " + ", ".join(f"{k} {v}" for k, v in chosen.items()))
    config = replace(config, **chosen)
    return replace(config, max_length=min(config.max_length, policy.config.max_position_embeddings))


if __name__ == "__main__":
    common.launch(train, Config)
