"""InstructGPT: training language models to follow instructions (arXiv:2203.02155).

A pretrained model continues text; it does not do as it is asked. Fig. 2 changes that in three
steps: imitate demonstrations, learn a reward from rankings, and maximise that reward with PPO.

    torchrun instructgpt.py     # the demo: a tiny model, with a program in the labellers' place
    torchrun --nproc-per-node 8 instructgpt.py --model Qwen/Qwen2.5-0.5B --sft-data demos.jsonl \\
        --rm-data rankings.jsonl --ppo-data prompts.jsonl --pretrain-data text.txt

    Fig. 2            the three steps            train
    Step 1            supervised fine-tuning     train_sft                      --stage sft
    Step 2, Eq. 1     the reward model           ranking_loss, train_reward     --stage rm
    Step 3, Eq. 2     PPO and PPO-ptx            token_rewards, train_ppo       --stage ppo

Where we differ from the paper:
- It gives no formulas for PPO. Ours follow arXiv:1707.06347. We also clip the value model's
  change, as openai/lm-human-preferences does, and whiten advantages over a rollout.
- Our reward and value models start as copies of the SFT model. The paper's are 6B for every policy.
- Our pretraining term is a mean over tokens, so the paper's gamma of 27.8 does not carry over.
- SFT has no dropout or pretraining text, and PPO no weight average. We clip the gradient's norm.
- A reply that is cut off before it ends loses --missing-eos-penalty from its reward.
- PPO harms other skills (Sec. 4.2's alignment tax). We measure that by the pretraining loss.

Shapes: B rows, T tokens of a reply, N tokens in all, K replies to one prompt.
"""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim import AdamW

import common
from common import Ids, Row, Transformer
from plumbing import files, flags, pretrained
from plumbing.command_line import launch
from plumbing.data import split
from plumbing.messages import blame, require, say_samples, say_table
from plumbing.models import devices
from plumbing.models.tokenizer import Tokenizer, byte_tokenizer
from plumbing.runs.run import Run


@dataclass
class Config:
    """Align a language model in three steps. Flags left at None are chosen to suit the model."""

    model: str | None = None  # hub id or folder; None runs the demo
    stage: Literal["all", "sft", "rm", "ppo"] = "all"  # run all three steps, or one
    data: str | None = None  # the rows of a single --stage: a file, or NAME[:CONFIG[:SPLIT]]
    sft_data: str | None = None  # demonstrations; their mean reward is also set to 0
    rm_data: str | None = None  # rankings, or chosen and rejected pairs
    ppo_data: str | None = None  # prompts; a file of demonstrations or rankings also works
    pretrain_data: str | None = None  # text for PPO-ptx; its held-out loss is reported
    reward_model: str | None = None  # a trained one: skips step 2, or --stage rm trains it further
    eval_data: str | None = None  # for the last stage; otherwise a tenth of the prompts is held out

    sft_epochs: int = 2  # paper: 2 for the model that PPO starts from
    rm_epochs: int = 1  # paper: 1, since more overfits
    sft_learning_rate: float | None = None  # falls to a tenth along a cosine (paper: up to 1.04e-5)
    rm_learning_rate: float | None = None  # of the reward and value models (paper: 9e-6)
    learning_rate: float | None = None  # the policy's in PPO; constant after the warm-up
    warmup_steps: int = 10  # of PPO (paper: 10)
    beta: float = 0.02  # weight of the KL penalty (paper: 0.02)
    ptx_coef: float = 1.0  # gamma, weight of the loss on any --pretrain-data; 0 is plain PPO
    ptx_ratio: int = 1  # pretraining examples per episode (paper: 8)
    epsilon: float = 0.2  # the ratio is clipped to 1 +- epsilon, and a value's change to +- epsilon
    lam: float = 0.95  # GAE's lambda, from arXiv:2009.01325
    num_mini_batches: int = 4  # updates per rollout, each on its own part (paper: 8)
    missing_eos_penalty: float = 1.0  # taken from the score of a reply that never ends
    temperature: float = 1.0  # for sampling, and so for every log-probability in PPO

    ppo_steps: int | None = None  # PPO steps (paper: 500); overrides --max-steps' default
    max_steps: int | None = None  # PPO steps, and the most for SFT and RM; 0 only evaluates
    batch_size: int | None = None  # prompts, over all ranks (paper: SFT 32, RM 64 and PPO 512)
    micro_batch_size: int | None = None  # rows per forward pass (x8 when sampling)
    max_completion_length: int | None = None  # tokens that PPO samples (paper: 1024)
    max_length: int | None = None  # tokens of a prompt and its reply, and of a pretraining example
    eval_size: int | None = None  # most held-out rows to evaluate; 0 skips evaluation
    eval_steps: int = 0  # also evaluate every so many steps
    save_steps: int = 50  # save a checkpoint every so many steps, and at each stage's end

    output_dir: str | None = None  # None makes a new folder under runs/
    resume: bool = False  # continue the run in --output-dir
    seed: int = 0  # decides the order of the rows, the samples, and the demo's model
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"  # auto is CUDA where there is one
    dtype: Literal["float32", "bfloat16"] | None = None  # of matrix products; weights stay fp32
    gradient_checkpointing: bool = False  # recompute activations: less memory, more time
    compile: bool = False  # torch.compile

    chat_template_kwargs: str | None = None  # JSON, such as '{"enable_thinking": false}'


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
STAGES = ["sft", "rm", "ppo"]

# ---- Fig. 2: the three steps -------------------------------------------------------------------


class Example(NamedTuple):
    """Pretraining text fits here too: its first token is the prompt, and the rest is the reply."""

    prompt: Ids
    replies: list[Ids]  # a demonstration has one, and a ranking has K, best first
    labels: list[float]  # for each reply of a ranking: higher is better, and equal is a tie


@dataclass
class Models:
    tokenizer: Tokenizer
    policy: Transformer  # pi_SFT after step 1, and pi_RL after step 3
    reward: "RewardModel" = None  # no longer trained after step 2
    reference: Transformer = None  # pi_SFT, frozen
    value: "RewardModel" = None  # starts as the reward model, and is trained beside the policy


def train(config: Config, model: Transformer | None = None) -> Row:
    """Align `config.model`, or what requires grad in a ready `model` like it. Returns a summary."""
    stages, sources = check(config)
    device = devices.pick_device(config.device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():  # from torchrun
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")

    with Run(config, "instructgpt") as run:  # the output folder, with a subfolder for each stage
        is_demo = config.model is None
        if is_demo:
            run.prepare(make_toy)
            sources = {name: f"{run.path}/{name}.jsonl" for name in sources}
        models, config = load_models(config, model, device)
        # Each is a list of Examples by stage. No stage trains on a prompt that any tests on.
        rows, tests = split.read_stages(sources, config, models.tokenizer, Example, run)
        run.track(config)  # the flags alone: each stage has its own checkpoint
        if is_demo:
            pretrain(run, models, rows["pretrain"], config)

        # Step 1: imitate what the labellers wrote.
        if "sft" in stages:
            train_sft(run, "sft", models, rows, tests, config)

        # Step 2: learn to score replies as the labellers rank them.
        if "rm" in stages:
            models.reward = models.reward or RewardModel(common.copy_of(models.policy))
            train_reward(run, "rm", models, rows, tests, config)

        # Step 3: raise that score, without straying far from step 1's model.
        if "ppo" in stages:
            models.reference = common.copy_of(models.policy).requires_grad_(False)
            if is_demo:  # it runs twice, without the pretraining text and then with it
                train_ppo(run, "ppo", models, rows, tests, replace(config, ptx_coef=0.0))
                models.policy.load_state_dict(models.reference.state_dict())
            train_ppo(run, "ppo-ptx" if is_demo else "ppo", models, rows, tests, config)

        return report(run, models, tests, config)


# ---- Step 1: supervised fine-tuning ------------------------------------------------------------


def train_sft(run: Run, name: str, models: Models, rows: Row, tests: Row, config: Config) -> None:
    optimizer = make_optimizer(models.policy)
    planned = math.ceil(config.sft_epochs * len(rows["sft"]) / config.batch_size)

    with run.stage(name, extendable=config.stage == name) as stage:
        stage.track(config, policy=models.policy, optimizer=optimizer)
        if stage.finished:  # before --resume, which has restored the policy
            return
        if not stage.resumed:
            stage.before = evaluate("sft", models, tests, config)

        for step in stage.steps(capped(planned, config), show=["loss"]):
            batch = common.batch_at(rows["sft"], step, config.batch_size, config.seed)
            metrics = imitate(models.policy, batch, config)

            learning_rate = config.sft_learning_rate * cosine(step, planned)
            optimizer.param_groups[0]["lr"] = learning_rate
            grad_norm = optimizer_step(optimizer)

            stage.report(metrics | {"grad_norm": grad_norm, "learning_rate": learning_rate})
            if stage.evaluation_is_due():
                stage.report_evaluation(evaluate("sft", models, tests, config))

        stage.save_model(models.policy, models.tokenizer)
        stage.finish(stage.before, evaluate("sft", models, tests, config))


def imitate(model: Transformer, batch: list[Example], config: Config, weight: float = 1) -> Row:
    """Add `weight` times the gradient of -log pi, as a mean over the replies' tokens."""
    tokens = sum(len(row.replies[0]) for row in batch)
    parts = []
    for micro in common.my_chunks(batch, config.micro_batch_size):
        loss = -reply_logp(model, micro) / tokens
        (weight * loss).backward()
        parts.append({"loss": loss.detach()})
    return common.add_up(parts)


def reply_logp(model: Transformer, rows: Sequence[Example]) -> Tensor:
    """log pi(reply | prompt), summed over the rows."""
    prompts = [row.prompt for row in rows]
    logps, _ = common.completion_logps(model, prompts, [row.replies[0] for row in rows])  # (B, T)
    return logps.sum()


# ---- Step 2: the reward model ------------------------------------------------------------------

HEAD = "reward_head.safetensors"  # a reward model is saved as a transformer plus this file


class RewardModel(nn.Module):
    """A transformer with a scalar head in place of its logits. A copy is PPO's value model."""

    def __init__(self, body: Transformer) -> None:
        super().__init__()
        self.body = body
        width = body.config.hidden_size
        self.head = nn.Linear(width, 1, device=body.device)
        generator = torch.Generator().manual_seed(0)  # so that every rank draws the same head
        draws = torch.randn(1, width, generator=generator)
        self.head.weight.data.copy_(draws / math.sqrt(width + 1))
        nn.init.zeros_(self.head.bias)
        self.head.bias.requires_grad_(False)  # Eq. 1 sees only differences: `centre` sets it

    def values(self, prompts: Sequence[Ids], replies: Sequence[Ids]) -> Tensor:
        """(B, 1 + T): before each token of a reply is seen, and then after its last."""
        states = common.completion_states(self.body, prompts, replies)
        return self.head(states).squeeze(-1)

    def forward(self, prompts: Sequence[Ids], replies: Sequence[Ids]) -> Tensor:
        """r(x, y), (B,), read once the whole reply has been seen."""
        lengths = [len(reply) for reply in replies]
        return self.values(prompts, replies)[range(len(replies)), lengths]

    @torch.no_grad()
    def score(self, tokenizer: Tokenizer, prompt: str | list[Row], reply: str) -> float:
        """r(x, y) for one prompt and reply, given as text."""
        return self([tokenizer.encode_prompt(prompt)], [tokenizer.encode_reply(reply)]).item()


def ranking_loss(scores: Tensor, *, labels: Tensor | None = None) -> tuple[Tensor, dict]:
    """Eq. 1: -log sigmoid(r(x, y_w) - r(x, y_l)), averaged over a prompt's pairs, then prompts.

    `scores` (prompts, K) come best first, unless `labels` (prompts, K) give the order: higher is
    better, a tie makes no pair, and NaN pads a prompt that has fewer replies.
    """
    if labels is None:
        labels = -torch.arange(scores.size(1)).expand_as(scores)

    # Compare every reply w with every reply l: each of these is (prompts, K, K).
    is_pair = (labels[:, :, None] > labels[:, None, :]).to(scores.device)
    margins = (scores[:, :, None] - scores[:, None, :]).where(is_pair, 0)

    pairs = is_pair.sum((1, 2), keepdim=True)  # per prompt: C(K, 2), less the ties
    prompts = pairs.count_nonzero()
    weights = is_pair / pairs.clamp(min=1) / prompts.clamp(min=1)
    loss = -(weights * F.logsigmoid(margins)).sum()

    right = (margins.detach().sign() + 1) / 2  # equal rewards count as half right
    return loss, {"accuracy": (weights * right).sum()}


def train_reward(
    run: Run, name: str, models: Models, rows: Row, tests: Row, config: Config
) -> None:
    reward = models.reward
    optimizer = make_optimizer(reward)
    planned = math.ceil(config.rm_epochs * len(rows["rm"]) / config.batch_size)

    with run.stage(name, extendable=config.stage == name) as stage:
        stage.track(config, reward=reward, optimizer=optimizer)
        if stage.finished:  # before --resume, which has restored the reward model
            return
        if not stage.resumed:
            stage.before = evaluate("rm", models, tests, config)

        for step in stage.steps(capped(planned, config), show=["loss", "accuracy"]):
            batch = common.batch_at(rows["rm"], step, config.batch_size, config.seed)
            metrics = learn_rankings(reward, batch, config)

            learning_rate = config.rm_learning_rate * cosine(step, planned)
            optimizer.param_groups[0]["lr"] = learning_rate
            grad_norm = optimizer_step(optimizer)

            stage.report(metrics | {"grad_norm": grad_norm, "learning_rate": learning_rate})
            if stage.evaluation_is_due():
                stage.report_evaluation(evaluate("rm", models, tests, config))

        # Eq. 1 leaves the rewards' level free. Sec. 3.5 fixes it, here on up to 16 batches.
        demonstrations = rows.get("sft", rows["rm"])
        count = min(len(demonstrations), 16 * config.batch_size)
        centre(reward, [demonstrations[i] for i in range(count)], config)
        head = {HEAD: reward.head.state_dict()} if stage.history else {}  # only a trained one
        stage.save_model(reward.body, models.tokenizer, extra=head)
        stage.finish(stage.before, evaluate("rm", models, tests, config))


def learn_rankings(model: RewardModel, batch: list[Example], config: Config) -> Row:
    """Add Eq. 1's gradient. A prompt's pairs stay in one batch, or the model would overfit."""
    parts = []
    for micro in common.my_chunks(batch, config.micro_batch_size):
        loss, metrics = rank_replies(model, micro)
        share = len(micro) / len(batch)  # each has a pair: the reader skips a ranking of ties
        (share * loss).backward()
        parts.append({"loss": share * loss.detach(), "accuracy": share * metrics["accuracy"]})
    return common.add_up(parts)


def rank_replies(model: RewardModel, rows: Sequence[Example]) -> tuple[Tensor, dict]:
    """Eq. 1 on some rankings. It takes K forward passes per prompt, and not two per pair."""
    prompts = [row.prompt for row in rows for _ in row.replies]
    replies = [reply for row in rows for reply in row.replies]
    rewards = model(prompts, replies)  # one per reply

    # Prompts differ in K, so pad to (prompts, K). A label of NaN is in no pair.
    rewards_by_prompt = rewards.split([len(row.replies) for row in rows])
    labels_by_prompt = [torch.tensor(row.labels) for row in rows]
    scores = pad_sequence(list(rewards_by_prompt), batch_first=True)
    labels = pad_sequence(labels_by_prompt, batch_first=True, padding_value=math.nan)
    return ranking_loss(scores, labels=labels)


@torch.no_grad()
def centre(model: RewardModel, rows: list[Example], config: Config) -> None:
    """Set the bias so that demonstrations (or rankings' best replies) have a mean reward of 0."""
    rewards = []
    for micro in common.my_chunks(rows, config.micro_batch_size):
        prompts = [row.prompt for row in micro]
        rewards += model(prompts, [row.replies[0] for row in micro]).tolist()
    model.head.bias.sub_(fmean(common.gather(rewards)))


# ---- Step 3: PPO -------------------------------------------------------------------------------
#
# Eq. 2:  maximise  E[r(x, y) - beta log(pi_RL(y | x) / pi_SFT(y | x))] + gamma E[log pi_RL(text)]
#
# Here gamma is a weight, not a discount.
#
# An episode is one reply, and each of its tokens is an action. A value model V guesses the reward
# still to come, and a token's advantage is how much better things went after it than V expected.


def token_rewards(scores: Tensor, log_ratios: Tensor, mask: Tensor, *, beta: float) -> Tensor:
    """Eq. 2's first term, (B, T): -beta log(pi / pi_SFT) on each token, and r(x, y) on the last."""
    rewards = -beta * log_ratios.where(mask.bool(), 0)
    last = mask.sum(1).long() - 1  # (B,)
    rewards[range(len(rewards)), last] += scores
    return rewards


@torch.no_grad()
def gae(rewards: Tensor, values: Tensor, mask: Tensor, *, lam: float) -> tuple[Tensor, Tensor]:
    """Advantages A_t = delta_t + lambda A_(t+1), and the returns A + V. All are (B, T)."""
    # PPO's Eqs. 11-12, with no discount. After a reply ends, rewards and values are 0.
    rewards = rewards.where(mask.bool(), 0)
    values = values.where(mask.bool(), 0)
    next_values = F.pad(values[:, 1:], (0, 1))
    deltas = rewards + next_values - values  # the surprise at each token
    advantages = deltas.clone()
    for t in reversed(range(mask.size(1) - 1)):
        advantages[:, t] += lam * advantages[:, t + 1]
    return advantages, advantages + values


def policy_loss(logps: Tensor, old: Tensor, A: Tensor, *, epsilon: float) -> tuple[Tensor, dict]:
    """PPO's Eq. 7: the mean over tokens (N,) of -min(ratio * A, clip(ratio, 1 +- epsilon) * A)."""
    ratio = (logps - old).clamp(max=20).exp()  # the cap keeps exp finite
    # Once the ratio has moved epsilon in the advantage's direction, it earns no more.
    clipped = ratio.clamp(1 - epsilon, 1 + epsilon)
    surrogate = torch.minimum(ratio * A, clipped * A)
    was_clipped = surrogate < ratio * A
    return -surrogate.mean(), {"clip_ratio": was_clipped.float().mean()}


def value_loss(V: Tensor, old: Tensor, returns: Tensor, *, epsilon: float) -> Tensor:
    """The mean of half the squared error. Moving over epsilon from the old value earns no more."""
    error = (V - returns) ** 2
    clipped_error = (V.clamp(old - epsilon, old + epsilon) - returns) ** 2
    return 0.5 * torch.maximum(error, clipped_error).mean()


def train_ppo(run: Run, name: str, models: Models, rows: Row, tests: Row, config: Config) -> None:
    models.value = common.copy_of(models.reward)  # its head's bias stays fixed
    optimizer = make_optimizer(models.policy)
    value_optimizer = make_optimizer(models.value)
    value_optimizer.param_groups[0]["lr"] = config.rm_learning_rate
    steps = config.ppo_steps if config.max_steps is None else config.max_steps

    with run.stage(name, extendable=True) as stage:
        stage.track(
            config,
            policy=models.policy,
            value=models.value,
            optimizer=optimizer,
            value_optimizer=value_optimizer,
        )
        if not stage.resumed:
            stage.before = evaluate("ppo", models, tests, config)

        for step in stage.steps(steps, show=["reward", "kl"]):
            batch = common.batch_at(rows["ppo"], step, config.batch_size, config.seed)
            episodes = rollout(models, batch, step, config)
            texts = []
            if config.ptx_coef and "pretrain" in rows:
                count = config.ptx_ratio * config.batch_size
                texts = common.batch_at(rows["pretrain"], step, count, config.seed)

            learning_rate = config.learning_rate * min(1, step / max(1, config.warmup_steps))
            optimizer.param_groups[0]["lr"] = learning_rate
            metrics = ppo_step(models, [optimizer, value_optimizer], episodes, texts, config)

            stage.report(metrics | {"learning_rate": learning_rate})
            if stage.evaluation_is_due():
                stage.report_evaluation(evaluate("ppo", models, tests, config, step))

        stage.save_model(models.policy, models.tokenizer)
        stage.finish(stage.before, evaluate("ppo", models, tests, config, len(stage.history)))


class Episode(NamedTuple):
    prompt: Ids
    reply: Ids
    score: float  # r(x, y), less any missing_eos_penalty
    logps: Tensor  # (T,) under the policy that sampled them
    ref_logps: Tensor  # (T,)
    values: Tensor  # (T,)


@torch.no_grad()
def rollout(models: Models, rows: list[Example], step: int, config: Config) -> list[Episode]:
    """Sample one reply to each prompt, and see what the four models make of it."""
    stop_ids = models.tokenizer.stop_ids
    limit = config.max_completion_length
    episodes = []
    for chunk in common.my_chunks(range(len(rows)), 8 * config.micro_batch_size):
        prompts = [rows[i].prompt for i in chunk]
        seeds = [(config.seed, step, i) for i in chunk]
        replies = common.generate(
            models.policy, prompts, seeds, stop_ids, limit, config.temperature
        )

        inputs = (prompts, replies, config.temperature)
        logps, _ = common.completion_logps(models.policy, *inputs)
        ref_logps, _ = common.completion_logps(models.reference, *inputs)
        scores = models.reward(prompts, replies).tolist()
        values = models.value.values(prompts, replies)[:, :-1]  # (B, T), before each token

        for i, reply in enumerate(replies):
            if reply[-1] not in stop_ids:  # the reward model never saw a reply that was cut off
                scores[i] -= config.missing_eos_penalty
            unpadded = [x[i, : len(reply)].to("cpu", copy=True) for x in (logps, ref_logps, values)]
            episodes.append(Episode(prompts[i], reply, scores[i], *unpadded))
    return common.gather(episodes)


class Targets(NamedTuple):
    """What a rollout fixes for all its updates. Each is (episodes, T)."""

    mask: Tensor
    old_logps: Tensor
    old_values: Tensor
    advantages: Tensor
    returns: Tensor

    def tokens_of(self, episodes: Sequence[int]) -> "Targets":
        """Only these episodes' real tokens, each (N,)."""
        is_real = self.mask[episodes]  # (B, T)
        fields = [x[episodes][is_real] for x in self]
        return Targets(*fields)


def make_targets(episodes: list[Episode], device: torch.device, config: Config) -> Targets:
    """From each episode's one score to an advantage and a return for each of its tokens."""
    mask = common.pad([e.reply for e in episodes], -1).to(device) >= 0
    scores = torch.tensor([e.score for e in episodes], device=device)
    old_logps = pad_sequence([e.logps for e in episodes], batch_first=True).to(device)
    ref_logps = pad_sequence([e.ref_logps for e in episodes], batch_first=True).to(device)
    old_values = pad_sequence([e.values for e in episodes], batch_first=True).to(device)

    rewards = token_rewards(scores, old_logps - ref_logps, mask, beta=config.beta)
    advantages, returns = gae(rewards, old_values, mask, lam=config.lam)

    # Whitening makes the size of an update independent of the reward's scale.
    std, mean = torch.std_mean(advantages[mask], correction=0)
    advantages = (advantages - mean) / (std + 1e-8)
    return Targets(mask, old_logps, old_values, advantages, returns)


def ppo_step(
    models: Models, optimizers: list[AdamW], episodes: list[Episode], texts: list, config: Config
) -> Row:
    """One pass over a rollout, in M minibatches. Each adds Eq. 2's two gradients, and steps."""
    policy_optimizer, value_optimizer = optimizers
    targets = make_targets(episodes, models.policy.device, config)
    M = min(config.num_mini_batches, len(episodes))
    parts = []

    for m in range(M):
        minibatch = list(range(m, len(episodes), M))  # every M-th episode
        for micro in common.my_chunks(minibatch, config.micro_batch_size):
            prompts = [episodes[i].prompt for i in micro]
            replies = [episodes[i].reply for i in micro]
            logps, mask = common.completion_logps(
                models.policy, prompts, replies, config.temperature
            )
            values = models.value.values(prompts, replies)[:, :-1]  # (B, T), before each token

            fixed = targets.tokens_of(micro)
            epsilon = config.epsilon
            L_pi, metrics = policy_loss(
                logps[mask], fixed.old_logps, fixed.advantages, epsilon=epsilon
            )
            L_V = value_loss(values[mask], fixed.old_values, fixed.returns, epsilon=epsilon)

            # Both are means over tokens. The two models train no weight in common, so in one
            # backward pass each gets the gradient of its own loss.
            share = mask.sum() / targets.mask[minibatch].sum()
            (share * (L_pi + L_V)).backward()
            metrics = {"loss": L_pi, "value_loss": L_V} | metrics
            parts.append({key: share / M * value.detach() for key, value in metrics.items()})

        if texts:  # PPO-ptx: Eq. 2's second term is step 1's loss, on pretraining text
            imitate(models.policy, texts[m::M], config, weight=config.ptx_coef)
        grad_norm = optimizer_step(policy_optimizer)
        optimizer_step(value_optimizer)

    watched = {"explained_variance": explained_variance(targets), "grad_norm": grad_norm}
    return describe(episodes) | common.add_up(parts) | watched


# ---- The optimizer, for all three steps --------------------------------------------------------


def make_optimizer(model: nn.Module) -> AdamW:
    return AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0, fused=True)


def optimizer_step(optimizer: AdamW) -> float:
    """Add up the ranks' gradients, clip their norm to 1, and step. Returns that norm."""
    weights = [p for p in optimizer.param_groups[0]["params"] if p.requires_grad]
    if dist.is_initialized():
        for bucket in common.gradient_buckets(weights):
            dist.all_reduce(bucket)

    norm = nn.utils.clip_grad_norm_(weights, 1.0).item()
    require(math.isfinite(norm), "the loss is not finite: try a lower learning rate")
    optimizer.step()
    optimizer.zero_grad()
    return norm


def cosine(step: int, planned: int) -> float:
    """Falls from 1 to 0.1 over the planned steps."""
    return 0.55 + 0.45 * math.cos(math.pi * (step - 1) / planned)


def capped(planned: int, config: Config) -> int:
    return planned if config.max_steps is None else min(planned, config.max_steps)


# ---- Setting up, and --stage -------------------------------------------------------------------


def check(config: Config) -> tuple[list[str], Row]:
    """The stages to run, and their files. Whatever one lacks is named before any starts."""
    flags.check(config, may_be_zero={"beta", "lam", "ptx_coef", "missing_eos_penalty"})
    sources = {name: getattr(config, f"{name}_data") for name in [*STAGES, "pretrain"]}
    if config.data:
        require(config.stage != "all", "--data is for a single --stage")
        sources[config.stage] = config.data
    require(config.model or not any([*sources.values(), config.eval_data]), "data needs a --model")

    stages: list[str] = [config.stage]
    if config.stage == "all":
        stages = ["sft", "ppo"] if config.reward_model else STAGES
    elif config.stage == "ppo" and not config.reward_model:
        require(config.model is None, "no --reward-model: --stage rm makes one")
        stages = STAGES  # the demo makes its own

    missing = [f"--{stage}-data" for stage in stages if config.model and not sources[stage]]
    require(not missing, f"missing {' and '.join(missing)}")
    return stages, sources


def load_models(
    config: Config, model: Transformer | None, device: torch.device
) -> tuple[Models, Config]:
    """The policy and any --reward-model, and the flags that suit them."""
    if config.model:
        policy, tokenizer = pretrained.load(config.model, ready=model, lazy=True)
    else:
        torch.manual_seed(config.seed)
        policy = model or Transformer(TOY_SHAPE)
        tokenizer = byte_tokenizer()

    defaults = dict(DEFAULTS)
    if config.ppo_steps:  # the default --max-steps on a CPU must not override it
        del defaults["max_steps"]
    config = flags.fill_defaults(config, defaults, policy, device)

    models = Models(tokenizer, devices.place(policy, device, config))
    if config.reward_model:
        models.reward, theirs = load_reward_model(config.reward_model)
        require(theirs.bytes == tokenizer.bytes, "--reward-model and --model differ in tokenizer")
        models.reward.to(device)
        devices.place(models.reward.body, device, config)
    return models, config


def load_reward_model(folder: str) -> tuple[RewardModel, Tokenizer]:
    with blame(f"{folder} holds no trained reward model, such as --stage rm leaves in model/"):
        head = load_file(Path(folder, HEAD))
        body, tokenizer = pretrained.load(folder)
        model = RewardModel(body)
        model.head.load_state_dict(head)
    return model, tokenizer


# ---- Evaluation --------------------------------------------------------------------------------


def describe(episodes: list[Episode]) -> Row:
    return {
        "reward": fmean(e.score for e in episodes),
        "kl": fmean((e.logps - e.ref_logps).sum() for e in episodes),  # of a whole reply
        "entropy": -torch.cat([e.logps for e in episodes]).mean().item(),  # per token
        "completions/mean_length": fmean(len(e.reply) for e in episodes),
    }


def explained_variance(targets: Targets) -> float:
    """1 if the value model foresaw the returns, and 0 if it did no better than their mean."""
    returns = targets.returns[targets.mask]
    missed = returns - targets.old_values[targets.mask]
    return 1 - missed.var(correction=0).item() / (returns.var(correction=0).item() + 1e-8)


@torch.no_grad()
def evaluate(stage: str, models: Models, tests: Row, config: Config, step: int = 0) -> Row:
    """Held-out figures. PPO's include the win rate (Fig. 1) and the pretraining loss."""
    rows = tests[stage]
    if not rows:
        return {}
    if stage == "sft":
        return held_out_loss(models.policy, rows, config)
    if stage == "rm":
        return held_out_rankings(models.reward, rows, config)

    # The policy and the SFT model each reply to the same prompts.
    ours = rollout(models, rows, 0, config)
    other_draws = 2**31  # a step number, which only seeds the samples
    rivals = rollout(replace(models, policy=models.reference), rows, other_draws, config)
    decode = models.tokenizer.decode
    say_samples(step, [(decode(e.prompt), decode(e.reply)) for e in ours[:3]])
    figures = describe(ours)

    def mark(episode: Episode) -> float:
        """The demo has a true judge. Elsewhere, the reward model picks the winners."""
        if config.model is None:
            return judge(decode(episode.prompt), decode(episode.reply))
        return episode.score

    if config.model is None:
        figures["judge"] = fmean(map(mark, ours))
    matches = zip(map(mark, ours), map(mark, rivals), strict=True)
    figures["win_rate"] = fmean((a > b) + (a == b) / 2 for a, b in matches)  # a tie counts half
    if tests.get("pretrain"):
        figures["pretrain_loss"] = held_out_loss(models.policy, tests["pretrain"], config)["loss"]
    return figures


def held_out_loss(model: Transformer, rows: list[Example], config: Config) -> Row:
    tokens = sum(len(row.replies[0]) for row in rows)
    micro_batches = common.my_chunks(rows, config.micro_batch_size)
    return common.add_up([{"loss": -reply_logp(model, micro) / tokens} for micro in micro_batches])


def held_out_rankings(model: RewardModel, rows: list[Example], config: Config) -> Row:
    parts = []
    for micro in common.my_chunks(rows, config.micro_batch_size):
        loss, metrics = rank_replies(model, micro)
        share = len(micro) / len(rows)
        parts.append({"loss": share * loss, "accuracy": share * metrics["accuracy"]})
    return common.add_up(parts)


def report(run: Run, models: Models, tests: Row, config: Config) -> Row:
    """Compare the steps' held-out figures, and take the last one's model as the result."""
    names = [name for name in run.summaries if name != "base"]  # not the demo's pretraining
    last = names[-1]
    before = run.summaries[last]["before"]
    figures = {name: run.summaries[name]["after"] for name in names}

    if config.stage == "all":  # only now is there a reward model to measure the first two by
        figures["sft"] = figures["sft"] | before  # PPO began with the SFT model
        base, _ = pretrained.load(config.model or f"{run.path}/base/model", lazy=True)
        models.policy = devices.place(base, models.reference.device, config)
        before = evaluate("ppo", models, tests, config)
        figures = {"base": before} | figures
        columns = [key for key in ("reward", "judge", "win_rate", "pretrain_loss") if key in before]
        say_table({name: row for name, row in figures.items() if name != "rm"}, columns)

    run.combine(names, model_from=last)
    run.plot(["loss", "accuracy", "reward", "kl"])
    return run.finish(before, figures[last], stages=figures)


# ---- The demo, with a program in the labellers' place ------------------------------------------

TOPICS = {"digits": "1 2 3 4 5 6", "vowels": "a e i o u y", "capitals": "A B C D E F"}
WORDS = " ".join(TOPICS.values()).split()
VERBS = ["list", "name", "give", "say", "pick", "tell", "show", "find", "write", "type", "get"]
TOY_STEPS = 1000  # of pretraining
TOY_SHAPE = common.ModelConfig(
    vocab_size=257,
    hidden_size=64,
    intermediate_size=192,
    num_hidden_layers=2,
    num_attention_heads=4,
)


def wishes(prompt: str) -> tuple[int, list[str]]:
    """How many words "list 3 vowels, not e:" asks for, and which would do."""
    _, count, topic, _, banned = re.findall(r"\w+", prompt)
    return int(count), [word for word in TOPICS[topic].split() if word != banned]


def judge(prompt: str, reply: str) -> float:
    """1 at best. A word that is wrong, repeated or surplus costs half of what a right one earns."""
    count, allowed = wishes(prompt)
    words = reply.split()
    right = min(count, len(set(words) & set(allowed)))
    return (right - (len(words) - right) / 2) / count


def write(prompt: str, care: float, rng: Random) -> str:
    """A reply in which the length, and each word, heeds the prompt with probability `care`."""
    count, allowed = wishes(prompt)
    length = count if rng.random() < care else rng.randint(1, 5)
    right = rng.sample(allowed, length)
    slips = [rng.choice(rng.choice([WORDS, right])) for _ in right]  # any word, or a repeat
    reply = ""
    for word, slip in zip(right, slips, strict=True):
        reply += " " + (slip if rng.random() > care else word)
    return reply


def make_toy(folder: Path) -> None:
    """Write text that seldom heeds its prompts, hasty demonstrations, and noisy rankings."""
    rng = Random(0)
    parts = product(VERBS, "234", TOPICS, WORDS)
    prompts = [f"{verb} {count} {topic}, not {word}:" for verb, count, topic, word in parts]
    files.write_rows([{"prompt": prompt} for prompt in prompts], folder / "ppo.jsonl")

    texts = []
    for prompt in rng.choices(prompts, k=20_000):
        a, b = rng.randrange(10), rng.randrange(10)  # arithmetic is the skill that PPO may cost
        story = rng.choice([f"{a} plus {b} makes {a + b}. ", f"{a} times {b} makes {a * b}. "])
        texts.append({"text": story + prompt + write(prompt, rng.random() ** 2, rng)})
    files.write_rows(texts, folder / "pretrain.jsonl")

    demonstrations = [{"prompt": p, "completion": write(p, 0.6, rng)} for p in prompts]
    files.write_rows(demonstrations, folder / "sft.jsonl")

    rankings = []
    for prompt in rng.choices(prompts, k=30_000):
        replies = [write(prompt, rng.random(), rng) for _ in range(rng.randint(4, 9))]
        scores = [round(judge(prompt, reply) + rng.gauss(0, 0.2), 1) for reply in replies]
        rankings.append({"prompt": prompt, "responses": replies, "scores": scores})
    files.write_rows(rankings, folder / "rm.jsonl")


def pretrain(run: Run, models: Models, texts: Sequence[Example], config: Config) -> None:
    """Pretraining is step 1's loop, on text."""
    settings = replace(config, sft_learning_rate=3e-3, max_steps=TOY_STEPS)
    train_sft(run, "base", models, {"sft": texts}, {"sft": []}, settings)


if __name__ == "__main__":
    launch(train, Config)
