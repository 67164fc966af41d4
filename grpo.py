"""GRPO: Group Relative Policy Optimization. DeepSeekMath, Sec. 4 (arXiv:2402.03300).

PPO needs a second network, the value model, to tell whether a reward is better than expected.
GRPO samples a group of answers to each question and compares them with one another instead.
Answers that beat their group become more likely, while a KL term holds the policy near its start.

    torchrun grpo.py        # the demo: pretrains a tiny model on sums, then raises its accuracy
    torchrun --nproc-per-node 8 grpo.py --model Qwen/Qwen2.5-1.5B-Instruct \\
        --data openai/gsm8k:main --batch-size 128

    Eqs. 3, 4     the objective and its KL      grpo_loss
    Sec. 4.1.2    outcome supervision           group_advantages
    Algorithm 1   the loop                      grpo, update_policy
    Sec. 4.1.3    process supervision           process_advantages     --process
    Sec. 4.1.4    iterative RL                  RewardModel            --iterative

Where we differ from the paper:
- Rewards come from a rule, where the paper always learns a reward model. With --process, the rule
  compares each line with a worked solution.
- With --iterative we do learn one. It starts from the policy, not from a base model, and fits the
  rule's rewards by squared error. It is new, so it trains before each round instead of after it.
- Where the paper is silent, we use the sample std, epsilon 0.2, temperature 1, AdamW, and a
  gradient norm clipped to 1. We read its 10% replay as a tenth of each round's data.

Watch the reward: the loss stays near 0, since a group's outcome advantages sum to 0.
"Line 7" in a comment is that line of Algorithm 1.
Shapes: G completions per group, B completions in a micro-batch, T tokens.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import accumulate
from random import Random
from statistics import fmean, stdev
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import common
from common import Code, Files, Free, Ids, Positive, Rate, Reward, Row, Run, Tokenizer, Transformer


@dataclass(kw_only=True)
class Config(common.AdapterFlags):
    """Train a language model with GRPO. Flags left at None are chosen to suit the model."""

    num_generations: int = 8  # G, completions per prompt (paper: 64)
    num_iterations: Positive[int] = 1  # mu, updates on each batch of samples (paper: 1)
    beta: float = 0.04  # weight of the KL term (paper: 0.04); 0 needs no reference model
    epsilon: float = 0.2  # the ratio is clipped to 1 +- epsilon
    loss_type: Literal["grpo", "dr_grpo", "dapo"] = "grpo"  # the paper's, or a later loss
    temperature: Positive[float] = 1.0  # of sampling; log-probabilities use it too
    process: bool = False  # by default, reward each line against the "steps" column
    iterative: bool = False  # learn a reward model, and refresh it and the reference each round
    round_steps: Positive[int] = 20  # M, policy steps in a round of --iterative
    reward_steps: Positive[int] = 40  # reward model steps before each round, on new samples

    max_steps: Free[int] | None = None  # steps, each on a new batch of samples; 0 only evaluates
    learning_rate: Rate | None = None  # constant after the warm-up (paper: 1e-6)
    warmup_steps: int = 0  # steps over which the learning rate rises
    batch_size: Positive[int] | None = None  # prompts per step, over all ranks (paper: 1024)
    micro_batch_size: Free[Positive[int]] | None = None  # completions in one forward pass
    generation_batch_size: Free[Positive[int]] | None = None  # completions sampled at once
    max_completion_length: Positive[int] | None = None  # tokens (paper: 1024)

    # Only `train` reads these: they say how files become problems and a reward.
    reward: Code[tuple[str, ...]] | None = None  # each FILE.py:FUNCTION, or accuracy, the default
    reward_weights: Files[tuple[float, ...]] | None = None  # one per --reward; None is 1 for each
    reward_format: Files[Literal["text", "messages"]] = "text"  # how --reward gets completions
    system_prompt: Files[str] = ""  # goes before every prompt that has none
    answer_column: Files[str] | None = None  # the answer's column, if its name is unusual
    max_length: Files[int] = 4096  # prompts that leave no room for a completion in this are skipped
    save_completions: Files[Free[int]] = 256  # most completions to save per step; 0 saves none

    def check(self) -> None:
        common.require(bool(self.model) == bool(self.data), "--model and --data go together")
        common.require(self.num_generations > 1, "--num-generations must be 2 or more, to compare")
        common.require(not (self.process and self.iterative), "choose --process or --iterative")


DEFAULTS = {  # for a tiny model, a real model on a CPU, and a real model on a GPU
    "max_steps": (60, 5, 500),
    "learning_rate": (3e-4, 1e-5, 1e-6),
    "batch_size": (16, 2, 16),
    "micro_batch_size": (128, 4, 8),
    "generation_batch_size": (512, 64, 128),
    "max_completion_length": (48, 256, 512),
    "eval_size": (500, 32, 500),
}
ADAPTER_DEFAULTS = {"learning_rate": (1e-3, 1e-4, 1e-5)}  # with --lora-r

# ---- Sec. 4.1.1: the objective -----------------------------------------------------------------


def grpo_loss(
    logps: Tensor,  # (B, T) log pi(token), with gradient
    old_logps: Tensor,  # (B, T) under the policy that sampled the tokens
    ref_logps: Tensor,  # (B, T) under the reference
    advantages: Tensor,  # (B, T), or (B, 1) as from group_advantages(rewards).view(-1, 1)
    mask: Tensor,  # (B, T) true on a completion's tokens, false on padding
    *,
    beta: float,
    epsilon: float,
    loss_type: str = "grpo",
    max_completion_length: int | None = None,  # dr_grpo's divisor; None is T
) -> tuple[Tensor, dict[str, Tensor]]:
    """Minus Eq. 3:  J = the mean over completions of the mean over their tokens of

    min(ratio * A, clip(ratio, 1 - epsilon, 1 + epsilon) * A) - beta * KL
    """
    B, T = logps.shape
    if advantages.shape not in [(B, T), (B, 1)]:
        raise ValueError(f"advantages must be ({B}, {T}) or ({B}, 1), not {advantages.shape}")

    # Mask and cap before exp: after it, an overflow would turn the gradient into NaN.
    mask = mask.bool()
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
        loss = per_token.sum(1).mean() / (max_completion_length or T)
    elif loss_type == "dapo":  # arXiv:2503.14476, its loss alone: each token weighs the same
        loss = per_token.sum() / tokens
    else:
        raise ValueError(f"unknown loss_type {loss_type!r}")

    watched = {
        "kl": kl,
        "clip_ratio": surrogate < ratio * advantages,
        "entropy": -old_logps,  # estimated from the tokens that were sampled
    }
    metrics = {key: x.detach().where(mask, 0).sum() / tokens for key, x in watched.items()}
    return loss, metrics


# ---- Sec. 4.1.2: advantages, with no value model -----------------------------------------------


def group_advantages(rewards: Tensor, *, scale: bool = True) -> Tensor:
    """Outcome supervision: A_i = (r_i - mean(r)) / std(r) in each row of rewards (prompts, G).

    Every token of completion i gets A_i. Dr. GRPO leaves out the std (`scale=False`).
    """
    if rewards.size(-1) < 2:
        raise ValueError("a group needs at least 2 rewards to compare")

    # Equal rewards must give exactly 0, but their mean may round, and the std would magnify that.
    # So subtract one of them first, which changes nothing else.
    shifted = 1.0 * rewards - rewards[..., :1]  # as floats
    centred = shifted - shifted.mean(-1, keepdim=True)
    if not scale:
        return centred
    return centred / (shifted.std(-1, keepdim=True) + 1e-8)


# ---- Algorithm 1 --------------------------------------------------------------------------------


def grpo(
    policy: Transformer,  # it is trained in place, wherever it requires grad
    tokenizer: Tokenizer,
    problems: Sequence[Row],  # each has a "prompt", its "prompt_ids", and what `reward` reads
    held_out: Sequence[Row],
    reward: Reward,
    config: Config,
    run: Run,
) -> None:
    config = run.configure(config, DEFAULTS, policy)
    task = Task(tokenizer, reward, config)

    # Lines 1 and 3: the reference is a frozen copy of the policy as it starts.
    run.place(policy)
    reference = common.copy_of(policy).requires_grad_(False) if config.beta else None
    optimizer = common.make_optimizer(policy)
    learned = run.place(RewardModel(policy)) if config.iterative else None
    past: list = []  # the reward model's earlier training data
    run.track(
        policy=policy, optimizer=optimizer, reference=reference, reward_model=learned, past=past
    )

    def evaluate() -> Row:
        return task.evaluate(policy, held_out[: config.eval_size], run)

    for step in run.steps(config.max_steps, evaluate, show=["reward", "kl"]):
        # Lines 2-3 and 12, with --iterative: a round begins.
        if learned and (step - 1) % config.round_steps == 0:
            if reference:
                reference.load_state_dict(policy.state_dict())
            learned.fit(samples_for_round(policy, problems, task, step), past, config)

        # Lines 5-8: sample a group of completions for each question, and reward them.
        questions = common.batch_at(problems, step, config.batch_size, config.seed)
        groups = task.rollout(policy, questions, step)
        run.log(task.describe(groups) | describe_spread(groups))
        if learned:  # the policy learns from its scores, and the rule's are only logged
            groups = learned.rescore(groups, config)

        # Line 9: compare each completion with its group.
        groups = [with_advantages(group, tokenizer, config) for group in groups]
        run.show_groups([[sample.record() for sample in group] for group in groups])

        # Lines 10-11: update the policy.
        learning_rate = config.learning_rate * common.warm_up(step, config.warmup_steps)
        run.log(update_policy(policy, reference, optimizer, learning_rate, flat(groups), config))


# ---- Lines 7-8: sampling and rewards ------------------------------------------------------------


class Sample(NamedTuple):
    problem: Row
    completion: Ids
    text: str
    reward: float | None  # None if the reward does not apply to it
    line_rewards: list[float] | None = None  # only in Sec. 4.1.3, where `reward` is their mean
    advantages: Tensor | None = None  # (T,), from line 9

    def record(self) -> Row:
        """For the log, which shows the first token's advantage."""
        return {
            "prompt": self.problem["prompt"],
            "completion": self.text,
            "completion_ids": self.completion,
            "reward": self.reward,
            "advantage": None if self.advantages is None else self.advantages[0].item(),
        }


Group = list[Sample]  # the G samples of one question


def groups_of(items: list, G: int) -> list[list]:
    return [items[start : start + G] for start in range(0, len(items), G)]


def flat(groups: Sequence[list]) -> list:
    return [item for group in groups for item in group]


@dataclass
class Task:
    """Puts questions to a policy, and rewards what it writes."""

    tokenizer: Tokenizer
    reward: Reward
    config: Config

    def rollout(
        self,
        policy: Transformer,
        questions: Sequence[Row],
        step: int,
        draw: int = 0,  # another number gives other samples in the same step
        greedy: bool = False,  # one completion per question, for evaluation
    ) -> list[Group]:
        config = self.config
        G = 1 if greedy else config.num_generations
        temperature = 0 if greedy else config.temperature
        stop_ids = self.tokenizer.stop_ids
        limit = config.max_completion_length

        def sample(chunk: range) -> list[Ids]:
            prompts = [questions[i]["prompt_ids"] for i in chunk]
            seeds = [(config.seed, i, step, draw) for i in chunk]
            return common.generate(policy, prompts, seeds, stop_ids, limit, temperature, G)

        # Each rank samples and grades whole groups, and all get the results.
        size = max(1, config.generation_batch_size // G)
        completions = common.share_out(sample, range(len(questions)), size)
        written = list(zip(questions, groups_of(completions, G), strict=True))
        return groups_of(common.divide(self.grade, written), G)

    def grade(self, written: list[tuple[Row, list[Ids]]]) -> list[Sample]:
        """One call of the reward, on some questions and each one's completions."""
        problems = [problem for problem, group in written for _ in group]
        completions = [ids for _, group in written for ids in group]
        texts = [self.tokenizer.decode(ids) for ids in completions]
        cut_off = [self.is_cut_off(ids) for ids in completions]
        scores = common.call_reward(
            self.reward, problems, texts, completion_ids=completions, cut_off=cut_off
        )

        samples = []
        for problem, ids, text, score in zip(problems, completions, texts, scores, strict=True):
            if isinstance(score, list):
                samples.append(Sample(problem, ids, text, fmean(score), line_rewards=score))
            else:
                samples.append(Sample(problem, ids, text, None if score is None else float(score)))
        return samples

    def is_cut_off(self, completion: Ids) -> bool:
        return completion[-1] not in self.tokenizer.stop_ids

    def describe(self, groups: list[Group]) -> Row:
        samples = flat(groups)
        return {
            "reward": fmean([s.reward for s in samples if s.reward is not None] or [0]),
            "completions/mean_length": fmean(len(s.completion) for s in samples),
            "completions/clipped_ratio": fmean(self.is_cut_off(s.completion) for s in samples),
        }

    def evaluate(self, policy: Transformer, held_out: Sequence[Row], run: Run) -> Row:
        """Answer each held-out question once, greedily."""
        if not held_out:
            return {}
        groups = self.rollout(policy, held_out, step=0, greedy=True)
        run.show([sample.record() for sample in flat(groups)])
        return self.describe(groups)


def describe_spread(groups: list[Group]) -> Row:
    """How much rewards differ within a group. A group of equal rewards teaches nothing."""
    stds = []
    for group in groups:
        rewards = flat([s.line_rewards or [s.reward] for s in group if s.reward is not None])
        stds.append(stdev(rewards) if len(rewards) > 1 else 0)
    return {"reward_std": fmean(stds), "frac_reward_zero_std": stds.count(0) / len(stds)}


# ---- Lines 9-11: the update ---------------------------------------------------------------------


def with_advantages(group: Group, tokenizer: Tokenizer, config: Config) -> Group:
    """The same samples, each with an advantage for each of its tokens. The unscored get 0."""
    group = [s._replace(advantages=torch.zeros(len(s.completion))) for s in group]
    scored = [sample for sample in group if sample.reward is not None]
    scale = config.loss_type != "dr_grpo"
    if len(scored) < 2:  # there is nothing to compare
        return group

    if any(sample.line_rewards for sample in scored):
        found = advantages_by_line(scored, tokenizer, scale)
    else:  # outcome supervision, the default: one advantage serves all of a completion's tokens
        found = list(group_advantages(torch.tensor([s.reward for s in scored]), scale=scale))
    for sample, advantage in zip(scored, found, strict=True):
        sample.advantages.add_(advantage)
    return group


def update_policy(
    policy: Transformer,
    reference: Transformer | None,
    optimizer: torch.optim.Optimizer,
    learning_rate: float,
    samples: list[Sample],
    config: Config,
) -> Row:
    """mu updates on one rollout. Returns their mean metrics."""

    def logps_under(model: Transformer, micro: Sequence[Sample]) -> tuple[Tensor, Tensor]:
        prompts = [sample.problem["prompt_ids"] for sample in micro]
        completions = [sample.completion for sample in micro]
        return common.completion_logps(model, prompts, completions, config.temperature)

    def weight(sample: Sample) -> int:
        """DAPO's loss is a mean over tokens, and the others are means over completions."""
        return len(sample.completion) if config.loss_type == "dapo" else 1

    # The old and the reference log-probabilities stay the same for all mu updates.
    micro_batches = list(common.micro_batches(samples, config.micro_batch_size, weight))
    ref_logps = [logps_under(reference, micro)[0] for micro, _ in micro_batches if reference]
    old_logps = []
    losses = []
    watched = []

    for iteration in range(config.num_iterations):
        for i, (micro, share) in enumerate(micro_batches):
            logps, mask = logps_under(policy, micro)  # (B, T)

            # Line 6: until its first update, the policy is the old policy, so the ratio is 1. But
            # the ratio's gradient is not 0: it is that of log pi, as in any policy gradient.
            if iteration == 0:
                old_logps.append(logps.detach())

            advantages = pad_sequence([sample.advantages for sample in micro], batch_first=True)
            loss, metrics = grpo_loss(
                logps,
                old_logps[i],
                ref_logps[i] if reference else old_logps[i],  # with no reference, beta is 0
                advantages.to(logps.device),
                mask,
                beta=config.beta,
                epsilon=config.epsilon,
                loss_type=config.loss_type,
                max_completion_length=config.max_completion_length,
            )

            # Weighted by their shares, the micro-batches of all the ranks add up to one batch.
            (share * loss).backward()
            losses.append((share, {"loss": loss.detach()}))
            watched.append((mask.sum() if share else 0, metrics))  # these are means over tokens
        stepped = common.take_step(optimizer, learning_rate)
    return common.mean_of(losses) | common.mean_of(watched) | stepped


# ---- Sec. 4.1.3, with --process: a reward for each step of the reasoning -----------------------


def process_advantages(
    rewards: Sequence[list[float]],  # for each completion of one group, its steps' rewards
    ends: Sequence[list[int]],  # and index(j), the last token of each step j
    *,
    scale: bool = True,
) -> list[Tensor]:
    """A_it = the sum of the normalised rewards r_ij over the steps j with index(j) >= t.

    The loop comes here whenever the reward gives a completion a list, with one number per line.
    """
    # All the steps of the group are normalised together.
    pooled = torch.tensor([reward for steps in rewards for reward in steps])
    normalised = group_advantages(pooled, scale=scale)
    by_completion = normalised.split([len(index) for index in ends])

    advantages = []
    for steps, index in zip(by_completion, ends, strict=True):
        t = torch.arange(index[-1] + 1)[:, None]  # (T, 1)
        is_ahead = torch.tensor(index) >= t  # (T, steps)
        advantages.append((steps * is_ahead).sum(1))  # (T,)
    return advantages


def advantages_by_line(samples: list[Sample], tokenizer: Tokenizer, scale: bool) -> list[Tensor]:
    """Each line is a step. A sample that has only one reward is a single step."""
    rewards = []
    ends = []
    for sample in samples:
        if sample.line_rewards:
            rewards.append(sample.line_rewards)
            ends.append(line_ends(tokenizer, sample.completion, len(sample.line_rewards)))
        else:
            rewards.append([sample.reward])
            ends.append([len(sample.completion) - 1])
    return process_advantages(rewards, ends, scale=scale)


def line_ends(tokenizer: Tokenizer, completion: Ids, count: int) -> list[int]:
    """index(j): a line ends on the token that holds its newline, and the last on the last token."""
    ends = []
    for t, token in enumerate(completion):
        ends += [t] * tokenizer.decode([token]).count("\n")
    if tokenizer.decode(completion).endswith("\n") and count <= len(ends):
        ends.pop()  # an empty last line need not be rewarded
    ends.append(len(completion) - 1)

    common.require(count == len(ends), f"the reward: {count} step rewards for {len(ends)} lines")
    return ends


def step_reward(
    completions: list[str], steps: list[str], cut_off: list[bool], **_: Any
) -> list[list[float]]:
    """1 for each line that the worked solution has in that place. Last is compared with last."""
    rewards = []
    for text, solution, is_cut_off in zip(completions, steps, cut_off, strict=True):
        *lines, last = text.split("\n")
        *right, answer = solution.strip().split("\n")
        marks = [j < len(right) and line == right[j] for j, line in enumerate(lines)]
        marks.append(last == answer and not is_cut_off)  # or "1" might be the start of 12
        rewards.append([float(mark) for mark in marks])
    return rewards


# ---- Sec. 4.1.4, with --iterative: a learned reward model --------------------------------------


class RewardModel(nn.Module):
    """A copy of the starting policy, with a scalar head on a completion's last token."""

    def __init__(self, policy: Transformer) -> None:
        super().__init__()
        self.body = common.copy_of(policy)
        self.head = nn.Parameter(torch.zeros(policy.config.hidden_size))

    def forward(self, prompts: Sequence[Ids], completions: Sequence[Ids]) -> Tensor:
        states = common.completion_states(self.body, prompts, completions)  # (B, 1 + T, D)
        last = states[range(len(prompts)), [len(ids) for ids in completions]]  # (B, D)
        return last @ self.head  # (B,)

    @torch.no_grad()
    def rescore(self, groups: list[Group], config: Config) -> list[Group]:
        """The same samples, with this model's rewards in place of the rule's."""

        def score(micro: Sequence[Sample]) -> list[Sample]:
            rewards = self([s.problem["prompt_ids"] for s in micro], [s.completion for s in micro])
            pairs = zip(micro, rewards.tolist(), strict=True)
            return [sample._replace(reward=r, line_rewards=None) for sample, r in pairs]

        samples = common.share_out(score, flat(groups), config.micro_batch_size)
        return groups_of(samples, config.num_generations)

    def fit(self, samples: list[Sample], past: list, config: Config) -> None:
        """One pass of regression on the rule's rewards. A tenth is replayed from `past`."""
        scored = [sample for sample in samples if sample.reward is not None]
        new = [(s.problem["prompt_ids"], s.completion, s.reward) for s in scored]
        count = min(len(past), len(new) // 9)  # one old sample for every nine new ones
        rows = new + Random(config.seed).sample(past, count)

        optimizer = common.make_optimizer(self)
        size = config.batch_size * config.num_generations
        for step in range(1, math.ceil(len(rows) / size) + 1):
            batch = common.batch_at(rows, step, size, config.seed)
            for micro, share in common.micro_batches(batch, config.micro_batch_size):
                prompts, completions, rewards = zip(*micro, strict=True)
                scores = self(prompts, completions)
                (share * (scores - scores.new_tensor(rewards)).square().mean()).backward()
            common.take_step(optimizer, max(2e-5, config.learning_rate))  # the paper's, at least
        past += new


def samples_for_round(
    policy: Transformer, problems: Sequence[Row], task: Task, step: int
) -> list[Sample]:
    """What the policy writes now, graded by the rule, for the reward model to learn from."""
    config = task.config
    count = config.reward_steps * config.batch_size
    questions = common.batch_at(problems, 1, count, seed=config.seed + step)
    return flat(task.rollout(policy, questions, step, draw=1))


# ---- The demo -----------------------------------------------------------------------------------

BYTES = Tokenizer()
TOY_STEPS = 1200  # of pretraining


def make_toy(seed: int) -> tuple[Transformer, list[Row]]:
    """A tiny model that has half learned sums of digits modulo 5, and those sums.

    Its pretraining mostly states the answer at once, which so small a model gets wrong, and
    sometimes shows the work, which it gets right. GRPO teaches it to show the work.
    """
    rng = Random(0)
    rows = []
    for _ in range(10_000):
        digits = [rng.randrange(5) for _ in range(rng.randint(4, 6))]
        sums = [total % 5 for total in accumulate(digits)]
        work = "".join(f"{sums[j - 1]}+{digits[j]}={sums[j]}\n" for j in range(1, len(digits)))
        prompt = "+".join(map(str, digits)) + "?"
        answer = f"#### {sums[-1]}"
        rows.append({"prompt": prompt, "answer": answer, "steps": work + answer})
    seen, _ = common.hold_out(rows)  # pretraining must not see the questions that we test on

    torch.manual_seed(seed)
    sizes: Row = {"hidden_size": 96, "intermediate_size": 256, "num_attention_heads": 4}
    model = Transformer(common.ModelConfig(BYTES.vocab_size, num_hidden_layers=2, **sizes))
    optimizer = common.make_optimizer(model)
    common.say(f"Pretraining the toy model for {TOY_STEPS} steps")
    for step in range(1, TOY_STEPS + 1):
        batch = common.batch_at(seen, step, 32, seed)
        prompts = [BYTES.encode(row["prompt"]) for row in batch]
        replies = [row["steps" if rng.random() < 0.3 else "answer"] for row in batch]
        completions = [BYTES.encode_reply(reply) for reply in replies]
        logps, mask = common.completion_logps(model, prompts, completions)
        (-logps.sum() / mask.sum()).backward()
        common.take_step(optimizer, 2e-3, alone=True)
    return model, rows


def last_line_reward(completions: list[str], answer: list[str], **_: Any) -> list[bool]:
    """The demo's answers have one digit, so it does not matter here if a text was cut off."""
    return [text.split("\n")[-1] == gold for text, gold in zip(completions, answer, strict=True)]


def demo(config: Config) -> Run:
    """The demo, in memory. Its reward is the share of right answers."""
    policy, rows = make_toy(config.seed)
    rows = [row | {"prompt_ids": BYTES.encode(row["prompt"])} for row in rows]
    problems, held_out = common.hold_out(rows)
    reward: Reward = step_reward if config.process else last_line_reward
    run = Run()
    grpo(policy, BYTES, problems, held_out, reward, config, run)
    return run


# ---- Real checkpoints and files. Only what follows needs plumbing/ ------------------------------


def accuracy_reward(
    completions: list[str], answer: list[str], cut_off: list[bool] | None = None, **_: Any
) -> list[float]:
    """1 if the final answer has the gold one's value. A cut-off text must have closed it."""
    from plumbing import answers

    return answers.accuracy_reward(completions, answer, cut_off=cut_off)


def train(config: Config, model: Transformer | None = None) -> Row:
    """Train `config.model`, or what requires grad in a ready `model` like it. Returns a summary."""
    from plumbing import Job, data

    with Job("grpo", config) as job:
        if config.model is None:
            base, sums = job.write_toy(make_toy, BYTES, ["base", "toy.jsonl"])
            config = replace(config, model=base, data=sums)
        policy, tokenizer = job.load(config.model, model)
        uses_lora = config.lora_r or config.adapter
        defaults = DEFAULTS | ADAPTER_DEFAULTS if uses_lora else DEFAULTS
        config = job.run.configure(config, defaults, policy)
        if uses_lora:
            import lora

            lora.adapt(policy, config)

        rules: Row = {"accuracy": accuracy_reward, "steps": step_reward}
        chosen = config.reward or ("steps" if config.process else "accuracy")
        reward = job.load_reward(chosen, rules, config.reward_weights, config.reward_format)
        job.run.completions.limit = config.save_completions
        job.run.completions.accuracy = accuracy_reward  # it is reported, whatever the reward

        gold = "answer" if reward.uses("accuracy") else "steps" if reward.uses("steps") else None
        problems, held_out = job.read(
            data.Problems,
            tokenizer,
            needs=gold,  # the column that a rule grades by
            columns={"answer": config.answer_column},
            system=config.system_prompt,
            room=config.max_completion_length,
        )
        grpo(policy, tokenizer, problems, held_out, reward, config, job.run)
        job.run.save_model(policy, tokenizer)
        return job.finish(curves=["reward", "completions/mean_length", "kl", "entropy"])


if __name__ == "__main__":
    if find_spec("plumbing") and common.__name__ == "common":  # it needs common.py by that name
        import plumbing

        plumbing.launch(train, Config)
    elif sys.argv[1:]:
        sys.exit("Flags need papertrain's plumbing/. Without it, edit Config and run the demo.")
    else:  # this file was copied out with only common.py
        demo(Config())
