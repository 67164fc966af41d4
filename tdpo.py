"""TDPO: Token-level Direct Preference Optimization (arXiv:2404.11999).

DPO holds a whole reply near the reference by a reverse KL, which seeks modes and costs diversity.
TDPO poses the same problem token by token, and a forward KL appears in the loss, on each reply's
own prefixes. The rest is DPO: `diff dpo.py tdpo.py` shows what the paper adds.

    torchrun tdpo.py        # the demo: a task so small that the best policy is known exactly
    torchrun --nproc-per-node 8 tdpo.py --model Qwen/Qwen2.5-1.5B --data Anthropic/hh-rlhf

    Eq. 10        the sequential KL                     sequential_kl, logratio_and_kl
    Eqs. 7-18     the derivation, TDPO1 and TDPO2       tdpo_loss           --variant, --alpha
    Algorithm 1   the loop, which is DPO's              tdpo, backward
    DPO's Eq. 4   the best policy, in the demo          best_reward

The losses, their signs and the KL's direction agree with the authors' code. The equation numbers
are not checked against the paper's text: Eq. 7 is from that code's repository, Eqs. 10-18 are from
a secondary account, and Eqs. 8, 9 and Algorithm 1 are unconfirmed.

Where we differ from the paper: AdamW replaces RMSprop, and we clip the gradient's norm to 1. The
paper's settings are the defaults on a GPU. The demo and a CPU have their own, in DEFAULTS.

The first loss is ln 2. TDPO2 keeps both replies' sequential KL below DPO's. TDPO1 need not: it is
rewarded for raising the chosen reply's. As in DPO, both replies' log-probabilities often fall.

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
    """Train a language model with TDPO. Flags left at None are chosen to suit the model."""

    beta: Positive[float] | None = None  # how tightly the reference holds the policy (paper: 0.1)
    variant: Literal[1, 2] = 2  # TDPO1 or TDPO2
    alpha: float = 0.5  # TDPO2's weight on the KL term, times beta (paper: 0.5); 0 is DPO
    sft_steps: int = 0  # steps of SFT on the chosen replies; that model is the reference
    sft_learning_rate: Rate | None = None  # the learning rate of --sft-steps

    max_steps: Free[int] | None = None  # 0 only evaluates; on a GPU the default is one epoch
    num_train_epochs: Free[Duration[float]] | None = None  # in place of --max-steps
    learning_rate: Rate | None = None  # the peak, reached after the warm-up (paper: 5e-6)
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
    "learning_rate": (1e-3, 1e-5, 5e-6),
    "warmup_steps": (0, 0, 150),
    "batch_size": (256, 8, 64),
    "micro_batch_size": (256, 2, 4),
    "max_length": (512, 512, 1024),
    "eval_size": (1000, 64, 1000),
    "eval_steps": (40, 0, 0),
}
ADAPTER_DEFAULTS = {  # with --lora-r, since an adapter needs larger steps
    "sft_learning_rate": (2e-3, 1e-3, 2e-4),
    "learning_rate": (2e-3, 1e-4, 5e-5),
}

# ---- The loss ----------------------------------------------------------------------------------
#
# yw is the chosen reply, and yl the rejected. Everything is given the prompt x.
#
# Eq. 7     At each prefix s, maximise the reference's advantage of the next token z, less a KL:
#           E A(s, z) - beta KL(pi || pi_ref). Here Q(s, z) is the reward that pi_ref can expect
#           after z, and A(s, z) is Q(s, z) less the value of s, which is Q's mean under pi_ref.
# Eqs. 8, 9 As in DPO, the best policy is pi = pi_ref exp(Q / beta) / Z(s), and so
#           Q(s, z) = beta log(pi / pi_ref) + beta log Z(s).
#           Two replies pass through different prefixes, so this Z does not cancel between them.
#           But subtracting the value removes it, and leaves a KL in its place:
#           A(s, z) = beta log(pi / pi_ref) + beta KL(pi_ref || pi), the forward direction.
# Eq. 11    Bradley-Terry compares two replies' sums of advantages: log-ratio plus sequential KL.
# Eq. 12    So p(yw > yl) = sigmoid(u - delta): u is DPO's margin, and delta is beta times
#           yl's sequential KL less yw's.


def sequential_kl(logits: Tensor, ref_logits: Tensor, mask: Tensor) -> Tensor:
    """Eq. 10: the sum over a reply's positions of KL(pi_ref || pi), (B, T, V) -> (B,).

    It is exact, over the whole vocabulary. `mask` (B, T) is true where a reply token is predicted.
    """
    log_p = logits.float().log_softmax(-1)
    ref_log_p = ref_logits.detach().float().log_softmax(-1)
    kl = (ref_log_p.exp() * (ref_log_p - log_p)).sum(-1)  # (B, T)
    return kl.where(mask.bool(), 0).sum(1)


def tdpo_loss(
    chosen_logratio: Tensor,  # (B,) log(pi / pi_ref) of yw: a sum over the reply's tokens
    rejected_logratio: Tensor,  # (B,) of yl
    chosen_kl: Tensor,  # (B,) their sequential KLs
    rejected_kl: Tensor,
    *,
    beta: float,
    alpha: float = 0.5,
    variant: int = 2,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Eqs. 15 and 17:  L = the mean over pairs of -log sigmoid(u - delta), for DPO's margin u."""
    chosen_rewards = beta * chosen_logratio
    rejected_rewards = beta * rejected_logratio
    margins = chosen_rewards - rejected_rewards  # Eq. 13
    if variant == 1:  # Eq. 14. Its gradient lowers the rejected reply's KL, but raises the chosen's
        delta = beta * (rejected_kl - chosen_kl)
    elif variant == 2:  # Eqs. 17, 18: no gradient passes through the chosen reply's KL
        delta = alpha * beta * (rejected_kl - chosen_kl.detach())
    else:
        raise ValueError(f"variant must be 1 or 2, not {variant!r}")
    loss = -F.logsigmoid(margins - delta).mean()

    with_kl = margins - beta * (rejected_kl - chosen_kl)  # the margin that the authors' code logs
    metrics = {
        "rewards/chosen": chosen_rewards,
        "rewards/rejected": rejected_rewards,
        "rewards/margins": margins,
        "rewards/accuracies": (margins.sign() + 1) / 2,  # a tie counts half
        "rewards/accuracies_with_kl": (with_kl.sign() + 1) / 2,
    }
    return loss, {key: values.detach().mean() for key, values in metrics.items()}


# ---- The loop ----------------------------------------------------------------------------------


class Pair(NamedTuple):
    prompt: Ids
    chosen: Ids  # a reply ends with the stop token, which is scored too
    rejected: Ids
    row: int = 0  # its place in its file


def tdpo(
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
    run.track(policy=policy, optimizer=optimizer, reference=reference)

    def test() -> Row:
        figures = evaluate(policy, reference, tokenizer, held_out[: config.eval_size], config, run)
        if figures and measure:
            figures |= measure(policy, reference)
        return figures

    for step in run.steps(steps, test, show=["loss", "rewards/margins"]):
        batch = common.batch_at(pairs, step, config.batch_size, config.seed)
        run.log(backward(policy, reference, batch, config))
        fraction = common.schedule(step, steps, config.warmup_steps, config.lr_scheduler_type)
        run.log(common.take_step(optimizer, fraction * config.learning_rate))


# ---- One step ----------------------------------------------------------------------------------


def backward(
    policy: Transformer,
    reference: Transformer,
    batch: list[Pair],
    config: Config,
) -> Row:
    """Give the policy this rank's part of the batch's gradient. Returns the batch's metrics."""
    parts = []
    for micro, share in common.micro_batches(batch, config.micro_batch_size):
        # The KL needs the reference's whole distribution, which is too large to keep for later.
        loss, metrics = pair_loss(score(policy, reference, micro), config)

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


def score(policy: Transformer, reference: Transformer, pairs: Sequence[Pair]) -> Tensor:
    """The log-ratio, sequential KL and log pi of the chosen and of the rejected replies, (3, 2, B).

    Training and evaluation both go through this and `pair_loss`, so a change here reaches both.
    """
    prompts, replies = both_sides(pairs)
    targets = common.pad(replies, -1).to(policy.device)  # (2B, T)
    tails = [ids[:-1] for ids in replies]  # each token is predicted from the state before it
    ref_states = common.completion_states(reference, prompts, tails)  # (2B, T, D)
    states = common.completion_states(policy, prompts, tails)
    scores = logratio_and_kl(states, ref_states, policy.logits, reference.logits, targets)
    return torch.stack(scores).view(3, 2, -1)


def logratio_and_kl(
    states: Tensor,  # (B, T, D) the policy's last hidden states
    ref_states: Tensor,  # (B, T, D) the reference's
    head: Callable[[Tensor], Tensor],  # the policy's states -> logits
    ref_head: Callable[[Tensor], Tensor],
    targets: Tensor,  # (B, T) the token that each state predicts, or -1 outside the reply
    *,
    chunk_size: int = 256,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sums over each reply's tokens, (B,), of log(pi / pi_ref), KL(pi_ref || pi) and log pi."""

    def per_token(own: Tensor, ref: Tensor, ids: Tensor) -> Tensor:
        logits = head(own).float()  # (chunk, V)
        ref_logits = ref_head(ref).detach().float()
        logps = -F.cross_entropy(logits, ids, reduction="none")
        ref_logps = -F.cross_entropy(ref_logits, ids, reduction="none")
        # Each token goes in as a reply of its own, and Eq. 10's sum is taken below.
        kl = sequential_kl(logits[:, None], ref_logits[:, None], mask=ids[:, None] >= 0)
        return torch.stack([logps - ref_logps, kl, logps], dim=1)  # (chunk, 3)

    # Logits are large, so they exist for only a chunk of tokens at a time.
    mask = targets >= 0
    chunks = [x[mask].split(chunk_size) for x in (states, ref_states, targets)]
    by_token = []
    for own, ref, ids in zip(*chunks, strict=True):
        # The KL has a gradient, so backward computes each chunk's logits again.
        by_token.append(common.recomputed(per_token, own, ref, ids))

    by_reply = torch.cat(by_token).split(mask.sum(1).tolist())
    sums = torch.stack([reply.sum(0) for reply in by_reply])  # (B, 3)
    return sums[:, 0], sums[:, 1], sums[:, 2]


def pair_loss(scores: Tensor, config: Config) -> tuple[Tensor, Row]:
    """The loss, and all that is logged."""
    logratio, kl, logps = scores  # each (2, B): the chosen, and the rejected
    chosen, rejected = logratio
    chosen_kl, rejected_kl = kl
    loss, metrics = tdpo_loss(
        chosen,
        rejected,
        chosen_kl,
        rejected_kl,
        beta=config.beta,
        alpha=config.alpha,
        variant=config.variant,
    )
    metrics["logps/chosen"], metrics["logps/rejected"] = logps.detach().mean(1)
    metrics["sequential_kl/chosen"], metrics["sequential_kl/rejected"] = kl.detach().mean(1)
    return loss, {"loss": loss.detach()} | metrics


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
    scores = score(policy, reference, pairs).cpu()  # (3, 2, B)
    rows = []
    for i in range(len(pairs)):
        _, metrics = pair_loss(scores[:, :, [i]], config)
        rows.append({key: value.item() for key, value in metrics.items()})
    return rows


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
    tdpo(policy, LETTERS, pairs, held_out, config, run, measure=exact_figures)
    return run


# ---- Real checkpoints and files. Only what follows needs plumbing/ -----------------------------

CURVES: list = [  # each plot's x and y keys; the last is reward against KL, as in DPO's Fig. 2
    ("step", ["loss", "eval_loss"]),
    ("step", ["rewards/chosen", "rewards/rejected"]),
    ("step", ["sequential_kl/chosen", "sequential_kl/rejected"]),  # Fig. 3
    ("step", ["eval_sequential_kl/chosen", "eval_sequential_kl/rejected"]),
    ("eval_exact/kl", ["eval_exact/reward", "eval_exact/best_reward_at_kl"]),
]


def train(config: Config, model: Transformer | None = None) -> Row:
    """Train `config.model`, or what requires grad in a ready `model` like it. Returns a summary."""
    from plumbing import Job, data

    with Job("tdpo", config) as job:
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
        tdpo(policy, tokenizer, pairs, held_out, config, job.run, reference, measure)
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
