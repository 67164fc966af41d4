"""DPO: Direct Preference Optimization (arXiv:2305.18290).

RLHF fits a reward model to preferences, and then maximises that reward by reinforcement learning.
But the best policy for a reward has a closed form, so a policy implies a reward. DPO fits that
implicit reward to the preferences: one classification loss, with no reward model and no sampling.

    torchrun dpo.py         # the demo: a task so small that the best policy is known exactly
    torchrun --nproc-per-node 8 dpo.py --model Qwen/Qwen2.5-1.5B --data Anthropic/hh-rlhf

    Eqs. 1-7    the derivation, and the loss        dpo_loss
    Sec. 4      the loop                            dpo, backward
    Sec. 4      a reference, if there is no SFT     fine_tune           --sft-steps
    Eq. 4       the best policy, in the demo        best_reward

Where we differ from the paper: AdamW replaces RMSprop, and we clip the gradient's norm to 1. The
paper's settings are the defaults on a GPU. The demo and a CPU have their own, in DEFAULTS.

The policy starts as the reference, so the first loss is ln 2. Only the margin is trained, so the
chosen replies' log-probability often falls, and the rejected replies' falls further.

Shapes: B pairs, T tokens per reply, N tokens in all, D width, V vocabulary.
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import pairwise, product
from random import Random
from statistics import fmean, pstdev
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from common import Duration, Files, Free, Ids, Positive, Rate, Row, Run, Tokenizer, Transformer


@dataclass(kw_only=True)
class Config(common.AdapterFlags):
    """Train a language model with DPO. Flags left at None are chosen to suit the model."""

    beta: Positive[float] | None = None  # how tightly the reference holds the policy (paper: 0.1)
    sft_steps: int = 0  # steps of SFT on the chosen replies; that model is the reference
    sft_learning_rate: Rate | None = None  # the learning rate of --sft-steps

    max_steps: Free[int] | None = None  # 0 only evaluates; on a GPU the default is one epoch
    num_train_epochs: Free[Duration[float]] | None = None  # in place of --max-steps
    learning_rate: Rate | None = None  # the peak, reached after the warm-up (paper: 1e-6)
    warmup_steps: int | None = None  # steps over which the learning rate rises (paper: 150)
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = "constant"  # after the warm-up
    weight_decay: float = 0.0  # AdamW's weight decay, on the matrices
    batch_size: Positive[int] | None = None  # pairs per step, over all ranks (paper: 64)
    micro_batch_size: Free[Positive[int]] | None = None  # pairs in one forward pass
    eval_steps: int | None = None  # also evaluate every so many steps; 0 does not
    sample_length: Positive[int] = 32  # most tokens per sample, when evaluation measures entropy

    # Only `train` reads these: they say how files become pairs and a reference.
    reference: common.Source = None  # hub id or folder; None is a frozen copy of --model
    chosen_column: Files[str] | None = None  # the better reply's column, if its name is unusual
    rejected_column: Files[str] | None = None  # the worse reply's column
    max_length: Files[int] | None = None  # most tokens in a prompt plus a reply; the rest is cut
    save_steps: int = 200  # save every so many steps, and every ten minutes

    def check(self) -> None:
        common.require(bool(self.model) == bool(self.data), "--model and --data go together")
        common.require(not (self.reference and self.sft_steps), "choose --reference or --sft-steps")


DEFAULTS = {  # for a tiny model, a real model on a CPU, and a real model on a GPU
    "beta": (0.5, 0.1, 0.1),
    "sft_learning_rate": (2e-5, 2e-5, 2e-5),
    "max_steps": (400, 15, None),
    "num_train_epochs": (None, None, 1),
    "learning_rate": (1e-3, 1e-5, 1e-6),
    "warmup_steps": (0, 0, 150),
    "batch_size": (256, 8, 64),
    "micro_batch_size": (256, 2, 4),
    "max_length": (512, 512, 1024),
    "eval_size": (1000, 64, 1000),
    "eval_steps": (40, 0, 0),
}
ADAPTER_DEFAULTS = {  # with --lora-r, since an adapter needs larger steps
    "sft_learning_rate": (2e-3, 1e-3, 2e-4),
    "learning_rate": (2e-3, 1e-4, 1e-5),
}

# ---- The loss ----------------------------------------------------------------------------------
#
# yw is the chosen reply, and yl the rejected. Everything is given the prompt x.
#
# Eqs. 1, 2  Preferences follow Bradley-Terry, p(yw > yl) = sigmoid(r(yw) - r(yl)), and RLHF fits
#            a reward model r to them by maximum likelihood.
# Eq. 3      It then looks for the policy that maximises E r(y) - beta KL(pi || pi_ref).
# Eq. 4      That policy is known: pi(y) = pi_ref(y) exp(r(y) / beta) / Z. But Z, which makes it
#            add up to 1, is a sum over all possible replies, and cannot be computed.
# Eq. 5      Solve for the reward: r(y) = beta log(pi(y) / pi_ref(y)) + beta log Z.
# Eqs. 6, 7  Both replies share Z, so it cancels in Eq. 1. What is left fits the policy directly.
# Sec. 4     The gradient raises yw and lowers yl with weight sigmoid(r(yl) - r(yw)), so the pairs
#            that the policy ranks wrongly count most.


def dpo_loss(
    chosen_logps: Tensor,  # (B,) log pi(yw | x): a sum over the reply's tokens, not a mean
    rejected_logps: Tensor,  # (B,) log pi(yl | x)
    ref_chosen_logps: Tensor,  # (B,) the same two under the frozen reference
    ref_rejected_logps: Tensor,
    *,
    beta: float,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Eq. 7:  L = the mean over pairs of -log sigmoid(r(yw) - r(yl)), for the implicit reward r."""
    chosen_rewards = beta * (chosen_logps - ref_chosen_logps.detach())  # Eq. 5, without Z
    rejected_rewards = beta * (rejected_logps - ref_rejected_logps.detach())
    margins = chosen_rewards - rejected_rewards
    loss = -F.logsigmoid(margins).mean()

    metrics = {
        "rewards/chosen": chosen_rewards,
        "rewards/rejected": rejected_rewards,
        "rewards/margins": margins,
        "rewards/accuracies": (margins.sign() + 1) / 2,  # a tie counts half
    }
    return loss, {key: values.detach().mean() for key, values in metrics.items()}


# ---- The loop ----------------------------------------------------------------------------------


class Pair(NamedTuple):
    prompt: Ids
    chosen: Ids  # a reply ends with the stop token, which is scored too
    rejected: Ids
    row: int = 0  # its place in its file


def dpo(
    policy: Transformer,  # it is trained in place, wherever it requires grad
    tokenizer: Tokenizer,
    pairs: Sequence[Pair],
    held_out: Sequence[Pair],
    config: Config,
    run: Run,
    reference: Transformer | None = None,
    measure: Callable[[Transformer, Transformer], Row] | None = None,  # more held-out figures
) -> None:
    config = run.configure(config, DEFAULTS, policy)
    epochs = config.num_train_epochs
    steps = common.count_steps(config.max_steps, epochs, len(pairs), config.batch_size)

    run.place(policy)
    if config.sft_steps:
        with run.stage("sft") as stage:
            fine_tune(policy, pairs, config, stage)

    # pi_ref is a frozen copy of the policy as it starts, unless another is given.
    reference = run.place(reference or common.copy_of(policy)).requires_grad_(False)
    optimizer = common.make_optimizer(policy, config.weight_decay)
    known: dict = {}  # the reference's log-probabilities of the pairs so far
    run.track(policy=policy, optimizer=optimizer, reference=reference, known=known)

    def test() -> Row:
        figures = evaluate(policy, reference, tokenizer, held_out[: config.eval_size], config, run)
        if figures and measure:
            figures |= measure(policy, reference)
        return figures

    for step in run.steps(steps, test, show=["loss", "rewards/margins"]):
        batch = common.batch_at(pairs, step, config.batch_size, config.seed)
        run.log(backward(policy, reference, batch, known, config))
        fraction = common.schedule(step, steps, config.warmup_steps, config.lr_scheduler_type)
        run.log(common.take_step(optimizer, fraction * config.learning_rate))


# ---- One step ----------------------------------------------------------------------------------


def backward(
    policy: Transformer,
    reference: Transformer,
    batch: list[Pair],
    known: dict,
    config: Config,
) -> Row:
    """Give the policy this rank's part of the batch's gradient. Returns the batch's metrics."""
    score_new_pairs(reference, batch, known, config)

    parts = []
    for micro, share in common.micro_batches(batch, config.micro_batch_size):
        logps = pair_logps(policy, micro)  # (2, B)
        looked_up = [known[key_of(pair)] for pair in micro]
        ref_logps = logps.new_tensor(looked_up).T  # (2, B)
        loss, metrics = pair_loss(logps, ref_logps, config)

        # Weighted by their shares, the micro-batches' means add up to the whole batch's mean.
        (share * loss).backward()
        parts.append((share, metrics))
    return common.mean_of(parts)


def both_sides(pairs: Sequence[Pair]) -> tuple[list[Ids], list[Ids]]:
    """2B prompts and replies, the chosen first. `common` computes a repeated prompt only once."""
    prompts = [pair.prompt for pair in pairs]
    chosen = [pair.chosen for pair in pairs]
    rejected = [pair.rejected for pair in pairs]
    return prompts + prompts, chosen + rejected


def pair_logps(model: Transformer, pairs: Sequence[Pair]) -> Tensor:
    """log pi(reply | prompt) of the chosen and of the rejected replies, (2, B).

    Training and evaluation both go through this and `pair_loss`, so a change here reaches both.
    """
    logps, _ = common.completion_logps(model, *both_sides(pairs))  # (2B, T), 0 on padding
    return logps.sum(1).view(2, -1)


def pair_loss(logps: Tensor, ref_logps: Tensor, config: Config) -> tuple[Tensor, Row]:
    """The loss, and all that is logged. Each input is (2, B): the chosen, and the rejected."""
    chosen, rejected = logps
    ref_chosen, ref_rejected = ref_logps
    loss, metrics = dpo_loss(chosen, rejected, ref_chosen, ref_rejected, beta=config.beta)
    metrics["logps/chosen"], metrics["logps/rejected"] = logps.detach().mean(1)
    return loss, {"loss": loss.detach()} | metrics


@torch.no_grad()
def score_new_pairs(reference: Transformer, batch: list[Pair], known: dict, config: Config) -> None:
    """The reference is frozen, so it scores each pair once, and `known` keeps the result."""

    def work(micro: Sequence[Pair]) -> list[list[float]]:
        return pair_logps(reference, micro).T.tolist()  # [chosen, rejected] for each pair

    new = [pair for pair in batch if key_of(pair) not in known]
    scores = common.share_out(work, new, config.micro_batch_size)
    for pair, logps in zip(new, scores, strict=True):
        known[key_of(pair)] = logps


def key_of(pair: Pair) -> int:
    return hash((tuple(pair.prompt), tuple(pair.chosen), tuple(pair.rejected)))


# ---- With --sft-steps: a reference that knows the data -----------------------------------------


def fine_tune(model: Transformer, pairs: Sequence[Pair], config: Config, run: Run) -> None:
    """DPO assumes that pi_ref could have written the pairs, so fit it to the chosen replies."""
    optimizer = common.make_optimizer(model)
    run.track(policy=model, optimizer=optimizer)
    for step in run.steps(config.sft_steps, evaluate=lambda: {}, show=["loss"]):
        batch = common.batch_at(pairs, step, config.batch_size, config.seed)
        run.log(sft_backward(model, batch, config))
        run.log(common.take_step(optimizer, config.sft_learning_rate))


def sft_backward(model: Transformer, batch: list[Pair], config: Config) -> Row:
    """The gradient of -log pi, as a mean over the tokens of the batch's chosen replies."""
    size = config.micro_batch_size
    parts = []
    for micro, share in common.micro_batches(batch, size, weight=lambda pair: len(pair.chosen)):
        prompts = [pair.prompt for pair in micro]
        chosen = [pair.chosen for pair in micro]
        logps, mask = common.completion_logps(model, prompts, chosen)
        loss = -logps.sum() / mask.sum()
        (share * loss).backward()
        parts.append((share, {"loss": loss.detach()}))
    return common.mean_of(parts)


# ---- Evaluation --------------------------------------------------------------------------------


@torch.no_grad()
def evaluate(
    policy: Transformer,
    reference: Transformer,
    tokenizer: Tokenizer,
    pairs: Sequence[Pair],
    config: Config,
    run: Run,
) -> Row:
    """The held-out pairs' loss, rewards and sequential KL, and the entropy of samples."""
    if not pairs:
        return {}

    def work(micro: Sequence[Pair]) -> list[Row]:
        return figures_by_pair(policy, reference, micro, config)

    by_pair = common.share_out(work, pairs, config.micro_batch_size)
    figures = {key: fmean(row[key] for row in by_pair) for key in by_pair[0]}
    wins = [row["rewards/accuracies"] for row in by_pair]
    figures["rewards/accuracies_stderr"] = pstdev(wins) / math.sqrt(len(pairs))
    figures["entropy"] = sample_entropy(policy, tokenizer, pairs, config, run)
    return figures


def figures_by_pair(
    policy: Transformer, reference: Transformer, pairs: Sequence[Pair], config: Config
) -> list[Row]:
    """What a step would log, for each pair by itself."""
    logps = pair_logps(policy, pairs).cpu()  # (2, B)
    ref_logps = pair_logps(reference, pairs).cpu()
    kl = sequential_kl(policy, reference, pairs).cpu()
    rows = []
    for i in range(len(pairs)):
        _, metrics = pair_loss(logps[:, [i]], ref_logps[:, [i]], config)
        metrics["sequential_kl/chosen"], metrics["sequential_kl/rejected"] = kl[:, i]
        rows.append({key: value.item() for key, value in metrics.items()})
    return rows


def sequential_kl(policy: Transformer, reference: Transformer, pairs: Sequence[Pair]) -> Tensor:
    """The sum over each reply's tokens of KL(pi_ref || pi), (2, B). DPO only watches it."""
    prompts, replies = both_sides(pairs)
    mask = common.pad(replies, -1).to(policy.device) >= 0  # (2B, T)
    tails = [ids[:-1] for ids in replies]  # each token is predicted from the state before it
    ref_states = common.completion_states(reference, prompts, tails)[mask]  # (N, D)
    states = common.completion_states(policy, prompts, tails)[mask]

    # Logits are large, so they exist for only a chunk of tokens at a time.
    by_token = []
    for own, ref in zip(states.split(256), ref_states.split(256), strict=True):
        log_p = policy.logits(own).log_softmax(-1)  # (chunk, V)
        ref_log_p = reference.logits(ref).log_softmax(-1)
        by_token.append((ref_log_p.exp() * (ref_log_p - log_p)).sum(-1))

    by_reply = torch.cat(by_token).split([len(ids) for ids in replies])
    return torch.stack([reply.sum() for reply in by_reply]).view(2, -1)


def sample_entropy(
    policy: Transformer, tokenizer: Tokenizer, pairs: Sequence[Pair], config: Config, run: Run
) -> float:
    """The mean -log pi per token of the policy's own replies: how varied they are."""
    room = policy.config.max_position_embeddings - max(len(pair.prompt) for pair in pairs)
    limit = min(config.sample_length, room)

    def sample(chunk: range) -> list[tuple[Ids, float]]:
        prompts = [pairs[i].prompt for i in chunk]
        seeds = [(config.seed, i) for i in chunk]
        sampled = common.generate(policy, prompts, seeds, tokenizer.stop_ids, limit)
        by_token, _ = common.completion_logps(policy, prompts, sampled)  # (chunk, T)
        return list(zip(sampled, by_token.sum(1).tolist(), strict=True))

    size = 8 * config.micro_batch_size  # with no gradients to keep, more rows fit
    replies, logps = zip(*common.share_out(sample, range(len(pairs)), size), strict=True)

    decode = tokenizer.decode
    shown = zip(pairs[:2], replies, strict=False)
    run.show([{"prompt": decode(pair.prompt), "completion": decode(ids)} for pair, ids in shown])
    return -sum(logps) / sum(len(ids) for ids in replies)


# ---- The demo, where every reply can be listed -------------------------------------------------

# A question is one letter, and a reply is four. The vocabulary has six letters and no end token,
# so these R = 1,296 replies are all that the model can say.
QUESTIONS = "abcd"
REPLIES = ["".join(letters) for letters in product("abcdef", repeat=4)]
LETTERS = Tokenizer(b"abcdef", can_stop=False)


def true_rewards() -> Tensor:
    """(4, R): 1 for each use of the question's letter, and 1/2 for each step up the alphabet."""
    matches = [[reply.count(question) for reply in REPLIES] for question in QUESTIONS]
    rising = [sum(a < b for a, b in pairwise(reply)) / 2 for reply in REPLIES]
    return torch.tensor(matches).double() + torch.tensor(rising)


@torch.no_grad()
def every_logp(model: Transformer) -> Tensor:
    """log pi(reply | question), (4, R)."""
    replies = [LETTERS.encode(reply) for reply in REPLIES]
    rows = []
    for question in QUESTIONS:
        prompts = [LETTERS.encode(question)] * len(replies)
        logps, _ = common.completion_logps(model, prompts, replies)
        rows.append(logps.sum(1))
    return torch.stack(rows).cpu().double().log_softmax(1)  # which only removes rounding


def expected(logps: Tensor, values: Tensor) -> float:
    """The mean of `values` (4, R) under a policy, and over the questions."""
    return (logps.exp() * values).sum(1).mean().item()


def best_reward(ref_logps: Tensor, rewards: Tensor, kl: float) -> float:
    """The most reward that any policy has within this KL: DPO's Eq. 4, with beta by bisection."""
    low, high = 1e-3, 1e6
    for _ in range(50):
        beta = math.sqrt(low * high)
        best = (ref_logps + rewards / beta).log_softmax(1)
        if expected(best, best - ref_logps) > kl:
            low = beta
        else:
            high = beta
    return expected(best, rewards)


def exact_figures(policy: Transformer, reference: Transformer) -> Row:
    """Sums over every reply, with no sampling."""
    logps = every_logp(policy)
    ref_logps = every_logp(reference)
    logratio = logps - ref_logps
    rewards = true_rewards()
    kl = expected(logps, logratio)  # KL(pi || pi_ref), the reverse direction
    start = expected(ref_logps, rewards)
    now = expected(logps, rewards)
    best = best_reward(ref_logps, rewards, kl)

    # The implicit reward is the true one only up to a constant per question, so centre both.
    implicit = (logratio - logratio.mean(1, keepdim=True)).flatten()
    true = (rewards - rewards.mean(1, keepdim=True)).flatten()
    return {
        "exact/reward": now,
        "exact/kl": kl,
        "exact/best_reward_at_kl": best,
        "exact/entropy": -expected(logps, logps),
        "exact/share_of_best_gain": (now - start) / (best - start),
        "exact/reward_correlation": F.cosine_similarity(implicit, true, dim=0).item(),
    }


def make_toy(seed: int) -> tuple[Transformer, list[Row], list[Row]]:
    """A random model as the reference, and Bradley-Terry labels on pairs of its samples."""
    torch.manual_seed(seed)
    shape = common.ModelConfig(
        vocab_size=6,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
        max_position_embeddings=5,
        model_type="gpt2",
        tie_word_embeddings=False,
    )
    model = Transformer(shape)
    model.lm_head.weight.data *= 0.1  # nearly uniform, so that the pairs cover all the replies
    chances = every_logp(model).exp()

    rows = []  # 15,250 pairs for each question: 60,000 to train on, and 1,000 to hold out
    for question, p, r in zip(QUESTIONS, chances, true_rewards(), strict=True):
        first, second = p.multinomial(2 * 15_250, replacement=True).view(2, -1)
        first_wins = torch.rand(len(first)) < torch.sigmoid(r[first] - r[second])  # DPO's Eq. 1
        winners = first.where(first_wins, second).tolist()
        losers = second.where(first_wins, first).tolist()
        for winner, loser in zip(winners, losers, strict=True):
            rows.append({"prompt": question, "chosen": REPLIES[winner], "rejected": REPLIES[loser]})

    Random(seed).shuffle(rows)
    return model, rows[1000:], rows[:1000]


def demo(config: Config) -> Run:
    """The demo, in memory."""

    def pair_of(row: Row) -> Pair:
        encode = LETTERS.encode
        return Pair(encode(row["prompt"]), encode(row["chosen"]), encode(row["rejected"]))

    policy, rows, tests = make_toy(config.seed)
    pairs = [pair_of(row) for row in rows]
    held_out = [pair_of(row) for row in tests]
    run = Run()
    dpo(policy, LETTERS, pairs, held_out, config, run, measure=exact_figures)
    return run


# ---- Real checkpoints and files. Only what follows needs plumbing/ -----------------------------

CURVES: list = [  # each plot's x and y keys; the last is reward against KL, as in DPO's Fig. 2
    ("step", ["loss", "eval_loss"]),
    ("step", ["rewards/chosen", "rewards/rejected"]),
    ("step", ["eval_sequential_kl/chosen", "eval_sequential_kl/rejected"]),
    ("eval_exact/kl", ["eval_exact/reward", "eval_exact/best_reward_at_kl"]),
]


def train(config: Config, model: Transformer | None = None) -> Row:
    """Train `config.model`, or what requires grad in a ready `model` like it. Returns a summary."""
    from plumbing import Job, data

    with Job("dpo", config) as job:
        if config.model is None:
            names = ["base", "toy.jsonl", "toy_eval.jsonl"]
            base, rows, tests = job.write_toy(make_toy, LETTERS, names)
            config = replace(config, model=base, data=rows, eval_data=config.eval_data or tests)
        policy, tokenizer = job.load(config.model, model)
        uses_lora = config.lora_r or config.adapter
        defaults = DEFAULTS | ADAPTER_DEFAULTS if uses_lora else DEFAULTS
        config = job.run.configure(config, defaults, policy)
        if uses_lora:
            import lora

            lora.adapt(policy, config)
        tokenizer.suit_endings_to(policy)
        reference = job.load_beside(config.reference, tokenizer) if config.reference else None

        columns = {"chosen": config.chosen_column, "rejected": config.rejected_column}
        pairs, held_out = job.read(data.Pairs, tokenizer, make=Pair, columns=columns)
        is_toy = sorted(tokenizer.bytes.values()) == LETTERS.pieces  # also as --model RUN/base
        measure = exact_figures if is_toy else None
        dpo(policy, tokenizer, pairs, held_out, config, job.run, reference, measure)
        job.run.save_model(policy, tokenizer)
        return job.finish(CURVES)


if __name__ == "__main__":
    if find_spec("plumbing") and common.__name__ == "common":  # it needs common.py by that name
        import plumbing

        plumbing.launch(train, Config)
    elif sys.argv[1:]:
        sys.exit("Flags need papertrain's plumbing/. Without it, edit Config and run the demo.")
    else:  # this file was copied out with only common.py
        demo(Config())
