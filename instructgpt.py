"""InstructGPT: training language models to follow instructions (arXiv:2203.02155).

A pretrained model continues text; it does not do as it is asked. Fig. 2 changes that in three
steps: imitate demonstrations, learn a reward from rankings, and maximise that reward with PPO.

    torchrun instructgpt.py     # the demo: a tiny model, with a program in the labellers' place
    torchrun --nproc-per-node 8 instructgpt.py --model Qwen/Qwen2.5-0.5B --sft-data demos.jsonl \\
        --rm-data rankings.jsonl --ppo-data prompts.jsonl --pretrain-data text.txt --batch-size 256

    Fig. 2            the three steps            instructgpt
    Step 1            supervised fine-tuning     train_sft                      --stage sft
    Step 2, Eq. 1     the reward model           ranking_loss, train_reward     --stage rm
    Step 3, Eq. 2     PPO and PPO-ptx            token_rewards, train_ppo       --stage ppo

Where we differ from the paper:
- It gives no formulas for PPO. Ours follow arXiv:1707.06347. We also clip the value model's
  change, as openai/lm-human-preferences does, and whiten advantages over each batch of samples.
- Our reward and value models start as copies of the SFT model. The paper's are 6B for every policy.
- Our pretraining term is a mean over tokens, so the paper's gamma of 27.8 does not carry over.
- SFT has no dropout or pretraining text, and PPO no weight average. Gradients are clipped to 1.
- SFT keeps its last weights, where the paper picks the checkpoint that the reward model likes best.
- A reply that is cut off before it ends loses --missing-eos-penalty from its reward.
- PPO harms other skills (Sec. 4.2's alignment tax). We measure that by the pretraining loss.
- No people judge the result: the demo's program does, or else the reward model itself.

Shapes: B rows, T tokens of a reply, N tokens in all, K replies to one prompt.
"""

import math
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import product
from random import Random
from statistics import fmean
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim import Optimizer

import common
from common import Files, Free, Ids, Positive, Rate, Row, Run, Source, Tokenizer, Transformer


@dataclass(kw_only=True)
class Config(common.Flags):
    """Align a language model in three steps. Flags left at None are chosen to suit the model."""

    stage: Literal["all", "sft", "rm", "ppo"] = "all"  # run all three steps, or one
    sft_epochs: Positive[int] = 2  # paper: 2 for the model that PPO starts from
    rm_epochs: Positive[int] = 1  # paper: 1, since more overfits
    sft_learning_rate: Rate | None = None  # falls to a tenth along a cosine (paper: up to 1.04e-5)
    rm_learning_rate: Rate | None = None  # of the reward and value models (paper: 9e-6)
    learning_rate: Rate | None = None  # the policy's in PPO; constant after the warm-up
    warmup_steps: int = 10  # of PPO (paper: 10)
    beta: float = 0.02  # weight of the KL penalty (paper: 0.02)
    ptx_coef: float = 1.0  # gamma, weight of the loss on any pretraining text; 0 is plain PPO
    ptx_ratio: Positive[int] = 1  # pretraining examples per episode (paper: 8)
    epsilon: Positive[float] = 0.2  # clips the ratio to 1 +- epsilon, and a value's change
    lam: float = 0.95  # lambda in `gae`: how far ahead an advantage looks (from arXiv:2009.01325)
    num_mini_batches: Positive[int] = 4  # PPO updates per step, each on a part of it (paper: 8)
    missing_eos_penalty: float = 1.0  # taken from the score of a reply that never ends
    temperature: Positive[float] = 1.0  # for sampling, and so for every log-probability in PPO

    ppo_steps: common.Duration[int] | None = None  # PPO steps (paper: 500)
    max_steps: Free[int] | None = None  # PPO steps, and the most for SFT and RM; 0 only evaluates
    batch_size: Positive[int] | None = None  # prompts per step (paper: SFT 32, RM 64 and PPO 512)
    micro_batch_size: Free[Positive[int]] | None = None  # rows per forward pass (x8 when sampling)
    max_completion_length: Positive[int] | None = None  # tokens that PPO samples (paper: 1024)

    # Only `train` reads these. --data is the file of a single --stage, and --eval-data is for the
    # last stage that runs.
    sft_data: Source = None  # demonstrations; their mean reward is also set to 0
    rm_data: Source = None  # rankings, or chosen and rejected pairs
    ppo_data: Source = None  # prompts; a file of demonstrations or rankings also works
    pretrain_data: Source = None  # text for PPO-ptx; its held-out loss is reported
    reward_model: Source = None  # a trained one: skips step 2, or --stage rm trains it further
    completion_column: Files[str] | None = None  # a demonstration's column, if its name is unusual
    chosen_column: Files[str] | None = None  # the better reply's column
    rejected_column: Files[str] | None = None  # the worse reply's column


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
}

# ---- Fig. 2: the three steps -------------------------------------------------------------------


class Example(NamedTuple):
    """Pretraining text fits here too: its first token is the prompt, and the rest is the reply."""

    prompt: Ids
    replies: list[Ids]  # a demonstration has one, and a ranking has K, best first
    labels: list[float]  # for each reply of a ranking: higher is better, and equal is a tie


ByStage = dict[str, Sequence[Example]]  # under "sft", "rm", "ppo" and, for PPO-ptx, "pretrain"


@dataclass
class Models:
    """The steps fill these in as they go."""

    tokenizer: Tokenizer
    policy: Transformer  # pi_SFT after step 1, and pi_RL after step 3
    reward: "RewardModel" = None  # no longer trained after step 2
    reference: Transformer = None  # pi_SFT, frozen
    value: "RewardModel" = None  # starts as the reward model, and is trained beside the policy
    judge: Callable[[str, str], float] = None  # a true score of a reply, if evaluation has one


def instructgpt(models: Models, rows: ByStage, tests: ByStage, config: Config, run: Run) -> None:
    """Train `models.policy` in place. `tests` are the held-out rows."""
    config = run.configure(config, DEFAULTS, models.policy)
    run.place(models.policy)

    # Step 1: imitate what the labellers wrote.
    if config.stage in ("all", "sft"):
        with run.stage("sft", extendable=config.stage == "sft") as stage:
            train_sft(models, rows["sft"], tests["sft"], config, stage)

    # Step 2: learn to score replies as the labellers rank them.
    if config.stage == "rm" or (config.stage == "all" and not models.reward):
        models.reward = models.reward or RewardModel(common.copy_of(models.policy))
        with run.stage("rm", extendable=config.stage == "rm") as stage:
            train_reward(models, rows, tests["rm"], config, stage)

    # Step 3: raise that score, without straying far from step 1's model.
    if config.stage in ("all", "ppo"):
        models.reference = common.copy_of(models.policy).requires_grad_(False)
        with run.stage("ppo", extendable=True) as stage:
            train_ppo(models, rows, tests, config, stage)


# ---- Step 1: supervised fine-tuning -------------------------------------------------------------


def train_sft(models: Models, rows: Sequence, tests: Sequence, config: Config, run: Run) -> None:
    policy = models.policy
    optimizer = common.make_optimizer(policy)
    run.track(policy=policy, optimizer=optimizer)
    planned = math.ceil(config.sft_epochs * len(rows) / config.batch_size)

    @torch.no_grad()
    def evaluate() -> Row:
        return imitate(policy, tests[: config.eval_size], config)

    for step in run.steps(capped(planned, config), evaluate, show=["loss"]):
        batch = common.batch_at(rows, step, config.batch_size, config.seed)
        run.log(imitate(policy, batch, config))
        decay = common.cosine((step - 1) / planned, floor=0.1)
        run.log(common.take_step(optimizer, decay * config.sft_learning_rate))
    run.save_model(policy, models.tokenizer)


def imitate(model: Transformer, batch: Sequence[Example], config: Config, weight: float = 1) -> Row:
    """The mean -log pi of the replies' tokens. Outside no_grad, add `weight` times its gradient."""
    parts = []
    size = config.micro_batch_size
    for micro, share in common.micro_batches(batch, size, lambda row: len(row.replies[0])):
        prompts = [row.prompt for row in micro]
        replies = [row.replies[0] for row in micro]
        logps, mask = common.completion_logps(model, prompts, replies)  # (B, T)
        loss = -logps.sum() / mask.sum()
        if torch.is_grad_enabled():
            (weight * share * loss).backward()
        parts.append((share, {"loss": loss.detach()}))
    return common.mean_of(parts)


def capped(planned: int, config: Config) -> int:
    return planned if config.max_steps is None else min(planned, config.max_steps)


# ---- Step 2: the reward model -------------------------------------------------------------------


class RewardModel(nn.Module):
    """A transformer with a scalar head in place of its logits. A copy is PPO's value model."""

    def __init__(self, body: Transformer) -> None:
        super().__init__()
        self.body = body
        width = body.config.hidden_size
        self.head = nn.Linear(width, 1)
        generator = torch.Generator().manual_seed(0)  # so that every run starts from the same head
        draws = torch.randn(1, width, generator=generator)
        self.head.weight.data.copy_(draws / math.sqrt(width + 1))  # rewards start about 1 in size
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
    def score(self, tokenizer: Any, prompt: str | list[Row], reply: str) -> float:
        """r(x, y) for one prompt and reply, given as text, by a real model's tokenizer."""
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


def train_reward(models: Models, rows: ByStage, tests: Sequence, config: Config, run: Run) -> None:
    reward = run.place(models.reward)
    optimizer = common.make_optimizer(reward)
    run.track(reward=reward, optimizer=optimizer)
    planned = math.ceil(config.rm_epochs * len(rows["rm"]) / config.batch_size)

    @torch.no_grad()
    def evaluate() -> Row:
        return learn_rankings(reward, tests[: config.eval_size], config)

    for step in run.steps(capped(planned, config), evaluate, show=["loss", "accuracy"]):
        batch = common.batch_at(rows["rm"], step, config.batch_size, config.seed)
        run.log(learn_rankings(reward, batch, config))
        decay = common.cosine((step - 1) / planned, floor=0.1)
        run.log(common.take_step(optimizer, decay * config.rm_learning_rate))

    # Eq. 1 leaves the rewards' level free. Sec. 3.5 fixes it, here on up to 16 batches.
    demonstrations = rows.get("sft", rows["rm"])
    centre(reward, demonstrations[: 16 * config.batch_size], config)
    run.save_model(reward, models.tokenizer)


def learn_rankings(model: RewardModel, batch: Sequence[Example], config: Config) -> Row:
    """Eq. 1 on a batch. Outside no_grad, add its gradient.

    A prompt's pairs stay in one batch, or the model would overfit.
    """
    parts = []
    for micro, share in common.micro_batches(batch, config.micro_batch_size):
        loss, metrics = rank_replies(model, micro)  # each has a pair: none is only ties
        if torch.is_grad_enabled():
            (share * loss).backward()
        parts.append((share, {"loss": loss.detach()} | metrics))
    return common.mean_of(parts)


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
def centre(model: RewardModel, rows: Sequence[Example], config: Config) -> None:
    """Set the bias so that demonstrations (or rankings' best replies) have a mean reward of 0."""

    def rewards_of(micro: Sequence[Example]) -> list[float]:
        return model([row.prompt for row in micro], [row.replies[0] for row in micro]).tolist()

    model.head.bias.zero_()
    mean = fmean(common.share_out(rewards_of, rows, config.micro_batch_size))
    model.head.bias.fill_(-mean)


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
    """Generalised advantage estimation: A_t = delta_t + lambda A_(t+1), and the returns A + V."""
    # PPO's Eqs. 11-12, with no discount. All are (B, T), and 0 after a reply ends.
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


def train_ppo(models: Models, rows: ByStage, tests: ByStage, config: Config, run: Run) -> None:
    models.value = common.copy_of(run.place(models.reward))  # its head's bias stays fixed
    optimizer = common.make_optimizer(models.policy)
    value_optimizer = common.make_optimizer(models.value)
    run.track(
        policy=models.policy,
        reference=models.reference,
        optimizer=optimizer,
        value=models.value,
        value_optimizer=value_optimizer,
    )
    steps = config.ppo_steps if config.max_steps is None else config.max_steps

    def evaluate() -> Row:
        return evaluate_policy(models, tests, config, run)

    for step in run.steps(steps, evaluate, show=["reward", "kl"]):
        batch = common.batch_at(rows["ppo"], step, config.batch_size, config.seed)
        episodes = rollout(models, batch, step, config)
        texts = []
        if config.ptx_coef and "pretrain" in rows:
            count = config.ptx_ratio * config.batch_size
            texts = common.batch_at(rows["pretrain"], step, count, config.seed)

        learning_rate = config.learning_rate * common.warm_up(step, config.warmup_steps)
        optimizers = (optimizer, value_optimizer)
        run.log(ppo_step(models, optimizers, learning_rate, episodes, texts, config))
    run.save_model(models.policy, models.tokenizer)


class Episode(NamedTuple):
    """One sampled reply. A step's episodes together are its rollout."""

    prompt: Ids
    reply: Ids
    score: float  # r(x, y), less any missing_eos_penalty
    logps: Tensor  # (T,) under the policy that sampled them
    ref_logps: Tensor  # (T,)
    values: Tensor  # (T,)


@torch.no_grad()
def rollout(models: Models, rows: Sequence[Example], step: int, config: Config) -> list[Episode]:
    """Sample one reply to each prompt, and see what the four models make of it."""
    stop_ids = models.tokenizer.stop_ids
    limit = config.max_completion_length
    temperature = config.temperature

    def play(chunk: range) -> list[Episode]:
        prompts = [rows[i].prompt for i in chunk]
        seeds = [(config.seed, step, i) for i in chunk]
        replies = common.generate(models.policy, prompts, seeds, stop_ids, limit, temperature)

        logps, _ = common.completion_logps(models.policy, prompts, replies, temperature)
        ref_logps, _ = common.completion_logps(models.reference, prompts, replies, temperature)
        scores = models.reward(prompts, replies).tolist()
        values = models.value.values(prompts, replies)[:, :-1]  # (B, T), before each token

        episodes = []
        for i, reply in enumerate(replies):
            if reply[-1] not in stop_ids:  # the reward model never saw a reply that was cut off
                scores[i] -= config.missing_eos_penalty
            unpadded = [x[i, : len(reply)].to("cpu", copy=True) for x in (logps, ref_logps, values)]
            episodes.append(Episode(prompts[i], reply, scores[i], *unpadded))
        return episodes

    size = 8 * config.micro_batch_size  # with no gradients to keep, more rows fit
    return common.share_out(play, range(len(rows)), size)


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
    models: Models,
    optimizers: tuple[Optimizer, Optimizer],  # the policy's, and the value model's
    learning_rate: float,
    episodes: list[Episode],
    texts: list[Example],
    config: Config,
) -> Row:
    """One pass over a rollout, in M minibatches. Each adds Eq. 2's two gradients, and steps."""
    policy_optimizer, value_optimizer = optimizers
    targets = make_targets(episodes, models.policy.device, config)
    M = min(config.num_mini_batches, len(episodes))
    size = config.micro_batch_size
    parts = []

    for m in range(M):
        minibatch = list(range(m, len(episodes), M))  # every M-th episode
        for micro, share in common.micro_batches(minibatch, size, lambda i: len(episodes[i].reply)):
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
            (share * (L_pi + L_V)).backward()
            parts.append((share, {"loss": L_pi.detach(), "value_loss": L_V.detach()} | metrics))

        if texts:  # PPO-ptx: Eq. 2's second term is step 1's loss, on pretraining text
            imitate(models.policy, texts[m::M], config, weight=config.ptx_coef)
        stepped = common.take_step(policy_optimizer, learning_rate)
        common.take_step(value_optimizer, config.rm_learning_rate)

    watched = {"explained_variance": explained_variance(targets)}
    return describe(episodes) | common.mean_of(parts) | watched | stepped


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
def evaluate_policy(models: Models, tests: ByStage, config: Config, run: Run) -> Row:
    """The held-out reward, the win rate against SFT (Fig. 1), and the pretraining loss."""
    rows = tests["ppo"][: config.eval_size]
    if not rows:
        return {}

    # The policy and the SFT model each reply to the same prompts.
    ours = rollout(models, rows, 0, config)
    other_draws = 2**31  # a step number, which only seeds the samples
    rivals = rollout(replace(models, policy=models.reference), rows, other_draws, config)
    decode = models.tokenizer.decode
    run.show([{"prompt": decode(e.prompt), "completion": decode(e.reply)} for e in ours])
    figures = describe(ours)

    def mark(episode: Episode) -> float:
        """Where there is no true judge, the reward model picks the winners."""
        if models.judge:
            return models.judge(decode(episode.prompt), decode(episode.reply))
        return episode.score

    if models.judge:
        figures["judge"] = fmean(map(mark, ours))
    matches = zip(map(mark, ours), map(mark, rivals), strict=True)
    figures["win_rate"] = fmean((a > b) + (a == b) / 2 for a, b in matches)  # a tie counts half
    if tests.get("pretrain"):
        texts = tests["pretrain"][: config.eval_size]
        figures["pretrain_loss"] = imitate(models.policy, texts, config)["loss"]
    return figures


def compare(base: Transformer, models: Models, tests: ByStage, config: Config, run: Run) -> Row:
    """The held-out figures after each stage, and those of the `base` model before them all."""
    figures = {name: stage.after for name, stage in run.stages.items() if name != "base"}
    if config.stage != "all":
        return figures
    # Only now is there a reward model to measure the first two by. PPO began with the SFT model.
    figures["sft"] = figures["sft"] | run.stages["ppo"].before
    untrained = replace(models, policy=run.place(base))
    return {"base": evaluate_policy(untrained, tests, config, run)} | figures


# ---- The demo, with a program in the labellers' place ------------------------------------------

TOPICS = {"digits": "1 2 3 4 5 6", "vowels": "a e i o u y", "capitals": "A B C D E F"}
WORDS = " ".join(TOPICS.values()).split()
VERBS = ["list", "name", "give", "say", "pick", "tell", "show", "find", "write", "type", "get"]
TOY_STEPS = 1000  # of pretraining
BYTES = Tokenizer()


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


def make_toy(seed: int) -> tuple[list[Row], ...]:
    """Text that seldom heeds its prompts, hasty demonstrations, noisy rankings, and prompts."""
    rng = Random(0)  # the data is the same for every seed
    parts = product(VERBS, "234", TOPICS, WORDS)
    prompts = [f"{verb} {count} {topic}, not {word}:" for verb, count, topic, word in parts]
    prompt_rows = [{"prompt": prompt} for prompt in prompts]
    seen, _ = common.hold_out(prompt_rows)  # pretraining must not see the prompts that we test on

    texts = []
    for row in rng.choices(seen, k=20_000):
        a, b = rng.randrange(10), rng.randrange(10)  # arithmetic is the skill that PPO may cost
        story = rng.choice([f"{a} plus {b} makes {a + b}. ", f"{a} times {b} makes {a * b}. "])
        texts.append({"text": story + row["prompt"] + write(row["prompt"], rng.random() ** 2, rng)})

    demonstrations = [{"prompt": p, "completion": write(p, 0.6, rng)} for p in prompts]

    rankings = []
    for prompt in rng.choices(prompts, k=30_000):
        replies = [write(prompt, rng.random(), rng) for _ in range(rng.randint(4, 9))]
        scores = [round(judge(prompt, reply) + rng.gauss(0, 0.2), 1) for reply in replies]
        rankings.append({"prompt": prompt, "responses": replies, "scores": scores})
    return texts, demonstrations, rankings, prompt_rows


def toy_model(seed: int) -> Transformer:
    torch.manual_seed(seed)
    sizes: Row = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4}
    return Transformer(common.ModelConfig(BYTES.vocab_size, num_hidden_layers=2, **sizes))


def align_toy(models: Models, rows: ByStage, tests: ByStage, config: Config, run: Run) -> Row:
    """Pretrain, and take the three steps. PPO runs twice: without the text, and then with it."""
    with run.stage("base") as stage:  # pretraining is step 1's loop, on text
        run.place(models.policy)
        settings = replace(config, sft_learning_rate=3e-3, max_steps=TOY_STEPS)
        train_sft(models, rows["pretrain"], [], settings, stage)
    base = common.copy_of(models.policy)

    if config.stage == "ppo" and not models.reward:  # PPO needs what the first two steps make
        config = replace(config, stage="all")
    instructgpt(models, rows, tests, replace(config, ptx_coef=0.0), run)
    if "ppo" in run.stages:
        models.policy.load_state_dict(models.reference.state_dict())
        with run.stage("ppo-ptx", extendable=True) as stage:
            train_ppo(models, rows, tests, config, stage)
    return compare(base, models, tests, config, run)


def example_of(row: Row) -> Example:
    """One of `make_toy`'s rows, as token ids."""
    replies = row.get("responses", [row["completion"]] if "completion" in row else [])
    labelled = zip(row.get("scores", [0] * len(replies)), replies, strict=True)
    best_first = sorted(labelled, key=lambda pair: -pair[0])
    encoded = [BYTES.encode_reply(reply) for _, reply in best_first]
    return Example(BYTES.encode(row["prompt"]), encoded, [label for label, _ in best_first])


def text_example(ids: Ids) -> Example:
    return Example(ids[:1], [ids[1:]], [])


def demo(config: Config) -> Run:
    """The demo, in memory."""
    models = Models(BYTES, toy_model(config.seed), judge=judge)
    run = Run()
    config = run.configure(config, DEFAULTS, models.policy)

    texts, demonstrations, rankings, prompts = make_toy(config.seed)
    rankings = [row for row in rankings if len(set(row["scores"])) > 1]
    rows: ByStage = {}
    tests: ByStage = {}
    for name, file in {"sft": demonstrations, "rm": rankings, "ppo": prompts}.items():
        rows[name], tests[name] = (list(map(example_of, part)) for part in common.hold_out(file))

    ids = [token for row in texts for token in BYTES.encode_reply(row["text"])]
    length = config.max_length
    chunks = [text_example(ids[i : i + length]) for i in range(0, len(ids) - 1, length)]
    kept = len(chunks) * 9 // 10
    rows["pretrain"], tests["pretrain"] = chunks[:kept], chunks[kept:]

    figures = align_toy(models, rows, tests, config, run)
    common.say("\nHeld out:")
    for name, row in figures.items():
        shown = ["accuracy", "judge", "win_rate", "pretrain_loss"]
        common.say(f"{name:<8}", {key: row[key] for key in shown if key in row})
    return run


# ---- Real checkpoints and files. Only what follows needs plumbing/ ------------------------------


class ImportedRewardModel(RewardModel):
    """One from another trainer, such as TRL, which learned to give its score at another token."""

    stop_ids: Ids

    def forward(self, prompts: Sequence[Ids], replies: Sequence[Ids]) -> Tensor:
        ending = self.body.config.other["reply_ending"]  # it takes the stop token's place
        ended = [ids[:-1] + ending if ids[-1] in self.stop_ids else ids for ids in replies]
        return super().forward(prompts, ended)


def load_reward_model(name: str, lazy: bool = False) -> tuple[RewardModel, Any]:
    """What --stage rm leaves in model/, or a classifier with one label, and its tokenizer."""
    from plumbing import pretrained

    body, head, tokenizer = pretrained.load_reward_model(name, lazy)
    if body.config.other.get("reply_ending") is None:
        model = RewardModel(body)
    else:
        model = ImportedRewardModel(body)
        model.stop_ids = tokenizer.stop_ids
    model.head.load_state_dict(head)
    return model, tokenizer


def train(config: Config, model: Transformer | None = None) -> Row:
    """Align `config.model`, or what requires grad in a ready `model` like it. Returns a summary."""
    from plumbing import Job
    from plumbing.models.tokenizer import from_toy

    job = Job("instructgpt", config)
    sources = files_of(config)
    with job:
        job.run.reserve(*(["sft", "rm", "ppo"] if config.stage == "all" else [config.stage]))
        if config.model:
            policy, tokenizer = job.load(config.model, model)
            tokenizer.suit_endings_to(policy)
            models = Models(tokenizer, policy)
        else:
            paths = job.write_toy(make_toy, BYTES, [f"{name}.jsonl" for name in sources])
            sources = dict(zip(sources, paths, strict=True))
            tokenizer = from_toy(BYTES)
            models = Models(tokenizer, model or toy_model(config.seed), judge=judge)
        config = job.run.configure(config, DEFAULTS, models.policy)
        if config.reward_model:
            models.reward, theirs = load_reward_model(config.reward_model, lazy=True)
            is_same = tokenizer.bytes.items() <= theirs.bytes.items()  # theirs may add a pad token
            common.require(is_same, "--reward-model and --model differ in tokenizer")
        rows, tests = read_rows(job, sources, tokenizer, config)

        if config.model:
            instructgpt(models, rows, tests, config, job.run)
            base, _ = job.load(config.model)
            figures = compare(base, models, tests, config, job.run)
        else:
            figures = align_toy(models, rows, tests, config, job.run)
        names = [name for name in figures if name != "base"]
        return job.finish_stages(names, names[-1], figures, ["loss", "accuracy", "reward", "kl"])


def files_of(config: Config) -> Row:
    """Each stage's file. Whatever one lacks is named before any starts."""
    sources = {name: getattr(config, f"{name}_data") for name in ["pretrain", "sft", "rm", "ppo"]}
    if config.data:
        common.require(config.stage != "all", "--data is for a single --stage")
        sources[config.stage] = config.data
    if not config.model:  # the demo
        common.require(not any([*sources.values(), config.eval_data]), "data needs a --model")
        return sources

    stages: list[str] = [config.stage]
    if config.stage == "all":
        stages = ["sft", "ppo"] if config.reward_model else ["sft", "rm", "ppo"]
    elif config.stage == "ppo":
        common.require(config.reward_model, "no --reward-model: --stage rm makes one")
    missing = [f"--{stage}-data" for stage in stages if not sources[stage]]
    common.require(not missing, f"missing {' and '.join(missing)}")
    return sources


def read_rows(job: Any, sources: Row, tokenizer: Any, config: Config) -> tuple[Row, Row]:
    """Examples to train on and to test on, by stage. None trains on a prompt that any tests on."""
    from plumbing import data

    columns = {"chosen": config.chosen_column, "rejected": config.rejected_column}
    columns["completion"] = config.completion_column
    options = {"make": Example, "columns": columns, "room": config.max_completion_length}
    last = "ppo" if config.stage == "all" else config.stage
    parts = {}
    for name, needs in {"sft": "reply", "rm": "ranking", "ppo": None}.items():
        if sources[name]:
            reader = job.reader(data.Examples, tokenizer, needs=needs, **options)
            eval_source = config.eval_data if name == last else None
            parts[name] = data.Part(sources[name], reader, eval_source=eval_source)
    rows, tests = job.read_parts(parts)

    if sources["pretrain"]:
        text = job.read_pretraining(sources["pretrain"], tokenizer, text_example)
        rows["pretrain"], tests["pretrain"] = text
    return rows, tests


if __name__ == "__main__":
    if find_spec("plumbing") and common.__name__ == "common":  # it needs common.py by that name
        import plumbing

        plumbing.launch(train, Config)
    elif sys.argv[1:]:
        sys.exit("Flags need papertrain's plumbing/. Without it, edit Config and run the demo.")
    else:  # this file was copied out with only common.py
        demo(Config())
