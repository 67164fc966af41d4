"""GRPO: Group Relative Policy Optimization. DeepSeekMath, Sec. 4 (arXiv:2402.03300).

PPO needs a second network, the value model, to tell whether a reward is better than expected.
GRPO samples a group of answers to each question and compares them with one another instead.
Answers that beat their group become more likely, while a KL term holds the policy near its start.

    torchrun grpo.py        # the demo: pretrains a tiny model on sums, then raises its accuracy
    torchrun --nproc-per-node 8 grpo.py --model Qwen/Qwen2.5-1.5B-Instruct --data openai/gsm8k:main

    Eqs. 3, 4     the objective and its KL      grpo_loss
    Sec. 4.1.2    outcome supervision           group_advantages
    Algorithm 1   the loop                      train, update_policy
    Sec. 4.1.3    process supervision           process_advantages     --process
    Sec. 4.1.4    iterative RL                  train_reward_model     --iterative

Where we differ from the paper:
- Rewards come from a rule. The paper always learns a reward model; ours, with --iterative, starts
  from the policy and fits the rule's outcomes by squared error.
- Where it is silent, we use the sample std, epsilon 0.2 and temperature 1. We read its 10% replay
  as a tenth of the reward model's data in each round.

Watch the reward: the loss stays near 0, since a group's outcome advantages sum to 0.
Shapes: G completions per group, B completions in a micro-batch, T tokens.
"""

import math
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from tqdm import trange

import common
from common import Ids, Row, Transformer
from plumbing import files, flags, pretrained
from plumbing.answers import accuracy_reward
from plumbing.command_line import launch
from plumbing.data import split
from plumbing.messages import require, say, say_samples
from plumbing.models import devices, sharding
from plumbing.models.tokenizer import Tokenizer, byte_tokenizer
from plumbing.rewards import completions
from plumbing.rewards.functions import RewardFunctions, mean_scores
from plumbing.runs.run import Run


@dataclass
class Config:
    """Train a language model with GRPO. Flags left at None are chosen to suit the model."""

    model: str | None = None  # hub id or folder; None runs the demo
    data: str | None = None  # a file, or the hub's NAME[:CONFIG[:SPLIT]]: prompts and answers
    eval_data: str | None = None  # None holds out a tenth of --data's prompts
    system_prompt: str = ""  # goes before every prompt that has none
    reward: tuple[str, ...] | None = None  # each FILE.py:FUNCTION, or accuracy, the default

    num_generations: int = 8  # G, completions per prompt (paper: 64)
    num_iterations: int = 1  # mu, updates on each batch of samples (paper: 1)
    beta: float = 0.04  # weight of the KL term (paper: 0.04); 0 needs no reference model
    epsilon: float = 0.2  # the ratio is clipped to 1 +- epsilon
    loss_type: Literal["grpo", "dr_grpo", "dapo"] = "grpo"  # the paper's, or a later loss
    temperature: float = 1.0  # of sampling; log-probabilities use it too
    process: bool = False  # reward each line against the "steps" column (--reward may give lists)
    iterative: bool = False  # learn a reward model, and refresh it and the reference each round
    round_steps: int = 20  # M, policy steps in a round of --iterative
    reward_steps: int = 40  # reward model steps before each round, each on a batch of new samples

    max_steps: int | None = None  # steps, each on a new batch of samples; 0 only evaluates
    learning_rate: float | None = None  # constant after the warm-up (paper: 1e-6)
    warmup_steps: int = 0  # steps over which the learning rate rises
    batch_size: int | None = None  # prompts per step, over all ranks (paper: 1024, or 1024 / G)
    micro_batch_size: int | None = None  # completions in one forward pass of training
    generation_batch_size: int | None = None  # completions sampled at once (whole groups)
    max_completion_length: int | None = None  # tokens (paper: 1024)
    max_length: int = 4096  # prompts that leave no room for a completion within this are skipped
    eval_size: int | None = None  # most held-out rows to evaluate; 0 skips evaluation
    eval_steps: int = 0  # also evaluate every so many steps
    save_steps: int = 50  # save a checkpoint every so many steps, and at the end

    output_dir: str | None = None  # None makes a new folder under runs/
    resume: bool = False  # continue the run in --output-dir
    seed: int = 0  # decides the order of the rows, the samples, and the demo's model
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"  # auto is CUDA where there is one
    dtype: Literal["float32", "bfloat16"] | None = None  # of matrix products; weights stay fp32
    gradient_checkpointing: bool = False  # recompute activations: less memory, more time
    compile: bool = False  # torch.compile

    reward_weights: tuple[float, ...] | None = None  # one per --reward; None is 1 for each
    reward_format: Literal["text", "messages"] = "text"  # how --reward is given the completions
    save_completions: int = 256  # most completions to save per step; 0 saves none
    prompt_column: str | None = None  # the prompt's column, if its name is unusual
    answer_column: str | None = None  # the answer's column, if its name is unusual
    chat_template_kwargs: str | None = None  # JSON, such as '{"enable_thinking": false}'
    fsdp: bool = False  # shard the models and the optimizer over the ranks, by FSDP2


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


# ---- Algorithm 1 -------------------------------------------------------------------------------


def train(config: Config, model: Transformer | None = None) -> Row:
    """Train `config.model`, or what requires grad in a ready `model` like it. Returns a summary."""
    check(config)
    device = devices.pick_device(config.device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():  # from torchrun
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")

    with Run(config, "grpo") as run:  # the output folder: log, checkpoints and results
        if config.model is None:
            run.prepare(make_toy, config.seed)
            config = replace(config, model=f"{run.path}/base", data=f"{run.path}/toy.jsonl")
        policy, tokenizer = pretrained.load(config.model, ready=model, lazy=True)
        config = flags.fill_defaults(config, DEFAULTS, policy, device)
        env = Environment(tokenizer, config)
        problems, held_out = split.read_problems(config, tokenizer, run, needs=env.gold_column)

        # Algorithm 1, lines 1 and 3. The reference is a frozen copy of the policy as it starts.
        if config.fsdp:
            sharding.shard(policy, device)
        policy = devices.place(policy, device, config)
        reference = sharding.copy_of(policy).requires_grad_(False) if config.beta else None
        optimizer = make_optimizer(policy, config.learning_rate)
        reward_model = RewardModel(policy) if config.iterative else None
        past: list = []  # the reward model's earlier training data

        # --resume can load the reference again, unless it changes or came from `model`.
        reference_to_save = reference if config.iterative or model else None
        run.track(  # what a checkpoint holds, and --resume restores
            config,
            policy=policy,
            optimizer=optimizer,
            reference=reference_to_save,
            reward_model=reward_model,
            past=past,
        )
        if not run.resumed:
            run.before = evaluate(policy, env, held_out)

        for step in run.steps(config.max_steps, show=["reward", "kl"]):
            # Lines 2-3 and 12, with --iterative: a round begins.
            if reward_model and (step - 1) % config.round_steps == 0:
                if reference:
                    reference.load_state_dict(policy.state_dict())
                count = config.reward_steps * config.batch_size
                questions = common.batch_at(problems, 1, count, seed=step)  # alike for every --seed
                new, _ = env.rollout(policy, questions, key=[step, 1])  # other draws than line 7's
                train_reward_model(reward_model, new, past, config)

            # Lines 5-8: sample a group of completions for each question, and reward them.
            questions = common.batch_at(problems, step, config.batch_size, config.seed)
            samples, scores = env.rollout(policy, questions, key=[step])
            metrics = env.describe(samples, scores) | describe_groups(samples, config)
            if reward_model:  # the policy learns from its scores, and the rule's are only logged
                samples = rescore_all(reward_model, samples, config)

            # Line 9: compare each completion with its group.
            advantages = []
            for group in groups_of(samples, config.num_generations):
                advantages += token_advantages(group, config)

            # Lines 10-11: update the policy.
            learning_rate = config.learning_rate * min(1, step / max(1, config.warmup_steps))
            optimizer.param_groups[0]["lr"] = learning_rate
            metrics |= update_policy(policy, reference, optimizer, samples, advantages, config)

            run.report(metrics | {"learning_rate": learning_rate})
            records = env.records(questions, samples, scores, advantages)
            completions.save(run, records, config, config.max_steps, env.functions)
            warn_if_no_signal([*run.history[-4:], metrics], step, config)
            if run.evaluation_is_due():
                run.report_evaluation(evaluate(policy, env, held_out, step))

        after = evaluate(policy, env, held_out, len(run.history)) if run.history else run.before
        run.save_model(policy, tokenizer)
        run.plot(["reward", "completions/mean_length", "kl", "entropy"])
        return run.finish(run.before, after)


def check(config: Config) -> None:
    flags.check(config, may_be_zero={"beta", "epsilon"})
    require((config.model is None) == (config.data is None), "--model and --data go together")
    require(config.num_generations > 1, "--num-generations must be 2 or more, to compare a group")
    require(not (config.process and config.iterative), "choose one of --process and --iterative")


# ---- Lines 7-8: sampling and rewards -----------------------------------------------------------


class Sample(NamedTuple):
    """A completion is rewarded step by step. Under outcome supervision, it is a single step."""

    prompt: Ids
    completion: Ids
    rewards: list[float]  # one per step, or none if no reward function applied
    ends: list[int]  # the last token of each step


class Environment:
    """Puts questions to a policy, and rewards what it writes."""

    def __init__(self, tokenizer: Tokenizer, config: Config) -> None:
        self.tokenizer = tokenizer
        self.config = config
        # accuracy_reward is 1 if the final answer has the gold one's value, and otherwise 0.
        rules: Row = {"accuracy": accuracy_reward, "steps": step_reward}
        default = "steps" if config.process else "accuracy"
        chosen = config.reward or default
        self.functions = RewardFunctions(chosen, config, rules, config.reward_weights)

        self.gold_column = None  # what each row must have, for those rules to grade it
        if self.functions.uses("accuracy"):
            self.gold_column = "answer"
        elif self.functions.uses("steps"):
            self.gold_column = "steps"

    def rollout(
        self,
        policy: Transformer,
        questions: list[Row],
        key: list[int],  # begins with the step; it seeds the samples
        greedy: bool = False,  # one completion per question, for evaluation
    ) -> tuple[list[Sample], list[Row]]:
        """G completions of each question in turn, and every reward function's score for each."""
        config = self.config
        G = 1 if greedy else config.num_generations
        temperature = 0 if greedy else config.temperature
        stop_ids = self.tokenizer.stop_ids
        limit = config.max_completion_length
        policy = sharding.whole(policy)  # with --fsdp, a copy that lasts until we return

        def sample_and_grade(chunk: range) -> list[tuple[Sample, Row]]:
            prompts = [questions[i]["prompt_ids"] for i in chunk]
            seeds = [(config.seed, i, *key) for i in chunk]
            completions = common.generate(policy, prompts, seeds, stop_ids, limit, temperature, G)
            rows = [questions[i] for i in chunk for _ in range(G)]
            return self.grade(rows, completions, step=key[0])

        # Each rank samples whole groups for its share of the questions, and all get the results.
        size = max(1, config.generation_batch_size // G)
        graded = common.share_out(sample_and_grade, range(len(questions)), size)
        return [sample for sample, _ in graded], [scores for _, scores in graded]

    def grade(self, rows: list[Row], completions: list[Ids], step: int) -> list[tuple[Sample, Row]]:
        texts = [self.tokenizer.decode(ids) for ids in completions]
        by_function = self.functions.call(rows, texts, completions, step)
        graded = []
        for i, ids in enumerate(completions):
            scores = {name: values[i] for name, values in by_function.items()}
            rewards, ends = self.combine(scores, ids)
            graded.append((Sample(rows[i]["prompt_ids"], ids, rewards, ends), scores))
        return graded

    def combine(self, scores: Row, completion: Ids) -> tuple[list[float], list[int]]:
        """The weighted sum of the functions' scores. None means that a function does not apply."""
        pairs = zip(self.functions.weights, scores.values(), strict=True)
        applied = [(weight, score) for weight, score in pairs if score is not None]
        ends = [len(completion) - 1]  # an outcome is one step, which ends with the completion
        if not applied:
            return [], ends

        # Under process supervision a score is a list, with a reward per line.
        lengths = {len(score) for _, score in applied if isinstance(score, list)}
        require(len(lengths) < 2, f"the reward functions count {sorted(lengths)} lines in one text")
        if lengths:
            [count] = lengths
            ends = line_ends(self.tokenizer, completion, count)

        rewards = [0.0] * len(ends)
        for weight, score in applied:
            if isinstance(score, list):
                rewards = [r + weight * line for r, line in zip(rewards, score, strict=True)]
            else:  # an outcome's reward comes at the last step
                rewards[-1] += weight * score
        return rewards, ends

    def describe(self, samples: list[Sample], scores: list[Row]) -> Row:
        rewards = [fmean(s.rewards) for s in samples if s.rewards]
        cut_off = [s.completion[-1] not in self.tokenizer.stop_ids for s in samples]
        return {
            "reward": fmean(rewards or [0]),
            **mean_scores(scores),
            "completions/mean_length": fmean(len(s.completion) for s in samples),
            "completions/clipped_ratio": fmean(cut_off),
        }

    def records(
        self, questions: list[Row], samples: list[Sample], scores: list[Row], advantages: list
    ) -> list[Row]:
        """What happened to each completion, for people to read."""
        records = []
        for i, sample in enumerate(samples):
            record = {
                "prompt": questions[i // self.config.num_generations]["prompt"],
                "completion": self.tokenizer.decode(sample.completion),
                "rewards": scores[i],
                "reward": fmean(sample.rewards) if sample.rewards else None,  # over its steps
                "advantage": advantages[i][0].item(),  # its first token's
            }
            records.append(record)
        return records


# ---- Lines 9-11: the update --------------------------------------------------------------------


def groups_of(samples: list[Sample], G: int) -> list[list[Sample]]:
    return [samples[start : start + G] for start in range(0, len(samples), G)]


def token_advantages(group: list[Sample], config: Config) -> list[Tensor]:
    """For each completion of one group, its tokens' advantages (T,)."""
    advantages = [torch.zeros(len(sample.completion)) for sample in group]
    scored = [i for i, sample in enumerate(group) if sample.rewards]  # any others keep 0
    if len(scored) < 2:
        return advantages

    rewards = [group[i].rewards for i in scored]
    scale = config.loss_type != "dr_grpo"
    if all(len(steps) == 1 for steps in rewards):
        # Outcome supervision, the default: one advantage per completion, for each of its tokens.
        found = list(group_advantages(torch.tensor(rewards).flatten(), scale=scale))
    else:
        found = process_advantages(rewards, [group[i].ends for i in scored], scale=scale)

    for i, advantage in zip(scored, found, strict=True):
        advantages[i] += advantage
    return advantages


def update_policy(
    policy: Transformer,
    reference: Transformer | None,
    optimizer: torch.optim.Optimizer,
    samples: list[Sample],
    advantages: list[Tensor],
    config: Config,
) -> Row:
    """mu updates on one rollout. Returns their mean metrics."""
    if config.fsdp:
        samples = common.in_equal_shares(samples)
        advantages = common.in_equal_shares(advantages)
    micro_batches = common.my_chunks(range(len(samples)), config.micro_batch_size)
    all_tokens = sum(len(sample.completion) for sample in samples)
    old_logps = {}  # by micro-batch: these two stay the same for all mu updates
    ref_logps = {}
    parts = []

    for iteration in range(config.num_iterations):
        for micro in micro_batches:
            prompts = [samples[i].prompt for i in micro]
            completions = [samples[i].completion for i in micro]
            inputs = (prompts, completions, config.temperature)
            if iteration == 0 and reference:
                ref_logps[micro], _ = common.completion_logps(reference, *inputs)
            logps, mask = common.completion_logps(policy, *inputs)  # (B, T)
            if iteration == 0:  # line 6: until its first update, the policy is the old policy
                old_logps[micro] = logps.detach()

            # So at first the ratio is 1 and nothing is clipped. But the ratio's gradient is not 0:
            # it is that of log pi, which makes this the policy gradient.
            old = old_logps[micro]
            ref = ref_logps[micro] if reference else old  # with no reference, beta is 0
            A = pad_sequence([advantages[i] for i in micro], batch_first=True)  # (B, T)
            loss, metrics = grpo_loss(
                logps,
                old,
                ref,
                A.to(logps.device),
                mask,
                beta=config.beta,
                epsilon=config.epsilon,
                loss_type=config.loss_type,
                max_completion_length=config.max_completion_length,
            )

            # Weigh each mean by its share of the rollout, so that the micro-batches of all the
            # ranks add up to one large batch. DAPO's loss and the metrics are means over tokens.
            token_share = mask.sum() / all_tokens
            share = token_share if config.loss_type == "dapo" else len(micro) / len(samples)
            (share * loss).backward()
            weighted = {key: token_share * value for key, value in metrics.items()}
            parts.append({"loss": share * loss.detach()} | weighted)
        grad_norm = optimizer_step(optimizer)

    means = {key: total / config.num_iterations for key, total in common.add_up(parts).items()}
    return means | {"grad_norm": grad_norm}


def make_optimizer(model: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
    weights = [p for p in model.parameters() if p.requires_grad]
    return torch.optim.AdamW(weights, learning_rate, betas=(0.9, 0.95), weight_decay=0, fused=True)


def optimizer_step(optimizer: torch.optim.Optimizer, across_ranks: bool = True) -> float:
    """Add up the ranks' gradients, clip their norm to 1, and step. Returns that norm."""
    weights = optimizer.param_groups[0]["params"]
    if across_ranks and dist.is_initialized():
        for bucket in common.gradient_buckets(weights):
            dist.all_reduce(bucket)

    norm = nn.utils.clip_grad_norm_(weights, 1.0).item()
    require(math.isfinite(norm), "the loss is not finite: try a lower --learning-rate")
    optimizer.step()
    optimizer.zero_grad()
    return norm


# ---- Sec. 4.1.3, with --process: a reward for each step of the reasoning -----------------------


def process_advantages(
    rewards: Sequence[list[float]],  # for each completion of one group, its steps' rewards
    ends: Sequence[list[int]],  # and index(j), the last token of each step j
    *,
    scale: bool = True,
) -> list[Tensor]:
    """A_it = the sum of the normalised rewards r_ij over the steps j with index(j) >= t."""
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


def step_reward(completions: list[str], steps: list[str], **_: Any) -> list[list[bool]]:
    """1 for each line that the worked solution has in that place. Last is compared with last."""
    rewards = []
    for text, solution in zip(completions, steps, strict=True):
        *lines, last = text.split("\n")
        *right, answer = solution.strip().split("\n")
        marks = [j < len(right) and line == right[j] for j, line in enumerate(lines)]
        rewards.append([*marks, last == answer])
    return rewards


def line_ends(tokenizer: Tokenizer, completion: Ids, count: int) -> list[int]:
    """index(j): a line ends on the token that holds its newline, and the last on the last token."""
    ends = []
    for t, token in enumerate(completion):
        ends += [t] * tokenizer.decode([token]).count("\n")
    if tokenizer.decode(completion).endswith("\n") and count <= len(ends):
        ends.pop()  # an empty last line need not be rewarded
    ends.append(len(completion) - 1)

    mismatch = f"the reward function: {count} step rewards for {len(ends)} lines"
    require(count == len(ends), mismatch)
    return ends


# ---- Sec. 4.1.4, with --iterative: a learned reward model --------------------------------------


class RewardModel(nn.Module):
    """A copy of the starting policy, with a scalar head on a completion's last token."""

    def __init__(self, policy: Transformer) -> None:
        super().__init__()
        self.body = sharding.copy_of(policy)
        self.head = nn.Parameter(torch.zeros(policy.config.hidden_size, device=policy.device))
        if sharding.is_sharded(policy):  # then so is the body, and the head must match it
            sharding.shard(self, policy.device)

    def forward(self, samples: Sequence[Sample]) -> Tensor:
        prompts = [sample.prompt for sample in samples]
        completions = [sample.completion for sample in samples]
        states = common.completion_states(self.body, prompts, completions)  # (B, 1 + T, D)
        last = states[range(len(samples)), [len(ids) for ids in completions]]  # (B, D)
        return last @ self.head  # (B,)

    @torch.no_grad()
    def rescore(self, samples: Sequence[Sample]) -> list[Sample]:
        """The same samples, with this model's rewards in place of the rule's."""
        scores = self(samples).tolist()
        return [
            sample._replace(rewards=[score], ends=sample.ends[-1:])
            for sample, score in zip(samples, scores, strict=True)
        ]


def rescore_all(model: RewardModel, samples: list[Sample], config: Config) -> list[Sample]:
    """Each rank scores its share of the samples, and all get the results."""
    return common.share_out(sharding.whole(model).rescore, samples, config.micro_batch_size)


def train_reward_model(model: RewardModel, new: list[Sample], past: list, config: Config) -> None:
    """One pass of regression on the rule's rewards. A tenth of the data is replayed from `past`."""
    new = [sample for sample in new if sample.rewards]
    count = min(len(past), len(new) // 9)  # one old sample for every nine new ones
    replayed = random.Random(config.seed).sample(past, count)
    samples = new + [Sample(*old) for old in replayed]
    past += [tuple(sample) for sample in new]  # as plain tuples, which a checkpoint can hold

    learning_rate = max(2e-5, config.learning_rate)  # the paper's, or the policy's if higher
    optimizer = make_optimizer(model, learning_rate)
    size = config.batch_size * config.num_generations
    for step in range(1, math.ceil(len(samples) / size) + 1):
        batch = common.batch_at(samples, step, size, config.seed)
        if config.fsdp:
            batch = common.in_equal_shares(batch)
        for micro in common.my_chunks(batch, config.micro_batch_size):
            labels = torch.tensor([fmean(s.rewards) for s in micro], device=model.head.device)
            loss = (model(micro) - labels).square().sum() / len(batch)
            loss.backward()
        optimizer_step(optimizer)


# ---- Evaluation --------------------------------------------------------------------------------

NO_SIGNAL = """No signal: each group's rewards have all been equal, so nothing is being learned.
Try a larger --num-generations or --max-completion-length, or rows that are easier or harder."""


def describe_groups(samples: list[Sample], config: Config) -> Row:
    """How much rewards differ within a group. A group of equal rewards teaches nothing."""
    stds = []
    for group in groups_of(samples, config.num_generations):
        rewards = [reward for sample in group for reward in sample.rewards]
        stds.append(stdev(rewards) if len(rewards) > 1 else 0)
    return {"reward_std": fmean(stds), "frac_reward_zero_std": stds.count(0) / len(stds)}


def warn_if_no_signal(recent: list[Row], step: int, config: Config) -> None:
    is_idle = all(metrics["frac_reward_zero_std"] == 1 for metrics in recent)
    if is_idle and (step % 5 == 0 or step == config.max_steps):
        say(NO_SIGNAL)


def evaluate(policy: Transformer, env: Environment, held_out: list[Row], step: int = 0) -> Row:
    """Answer each held-out question once, greedily, and show the first few."""
    if not held_out:
        return {}
    samples, scores = env.rollout(policy, held_out, key=[step], greedy=True)
    texts = [env.tokenizer.decode(sample.completion) for sample in samples]
    say_samples(step, [(row["prompt"], texts[i]) for i, row in enumerate(held_out[:3])])

    figures = {}
    if "answer" in held_out[0]:  # by the rule, whichever rewards were trained on
        answers = [row.get("answer") for row in held_out]
        figures["accuracy"] = fmean(accuracy_reward(texts, answers))
    return figures | env.describe(samples, scores)


# ---- The demo ----------------------------------------------------------------------------------

TOY_STEPS = 1200  # of pretraining


def make_toy(folder: Path, seed: int) -> None:
    """Write sums of digits modulo 5, and a tiny model that has half learned them.

    Its pretraining mostly states the answer at once, which so small a model gets wrong, and
    sometimes shows the work, which it gets right. GRPO teaches it to show the work.
    """
    rng = random.Random(0)
    rows = []
    for _ in range(10_000):
        digits = [rng.randrange(5) for _ in range(rng.randint(4, 6))]
        sums = [total % 5 for total in accumulate(digits)]
        work = "".join(f"{sums[j - 1]}+{digits[j]}={sums[j]}\n" for j in range(1, len(digits)))
        prompt = "+".join(map(str, digits)) + "?"
        answer = f"#### {sums[-1]}"
        rows.append({"prompt": prompt, "answer": answer, "steps": work + answer})
    seen, _ = split.hold_out(rows)  # pretraining must not see the questions that we test on

    torch.manual_seed(seed)
    tokenizer = byte_tokenizer()
    shape = common.ModelConfig(
        tokenizer.vocab_size,
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    model = Transformer(shape)
    optimizer = make_optimizer(model, 2e-3)
    for step in trange(1, TOY_STEPS + 1, desc="pretraining"):
        batch = common.batch_at(seen, step, 32, seed)
        prompts = [tokenizer.encode(row["prompt"]) for row in batch]
        replies = [row["steps" if rng.random() < 0.3 else "answer"] for row in batch]
        completions = [tokenizer.encode_reply(reply) for reply in replies]
        logps, mask = common.completion_logps(model, prompts, completions)
        loss = -logps.sum() / mask.sum()
        loss.backward()
        optimizer_step(optimizer, across_ranks=False)

    pretrained.save(model, tokenizer, folder / "base")
    files.write_rows(rows, folder / "toy.jsonl")


if __name__ == "__main__":
    launch(train, Config)
