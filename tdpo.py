"""TDPO: Token-level Direct Preference Optimization (arXiv:2404.11999).

DPO holds a whole reply near the reference by a reverse KL, which seeks modes and costs diversity.
TDPO poses the same problem token by token, and a forward KL appears in the loss, on each reply's
own prefixes. The rest is DPO: `diff dpo.py tdpo.py` shows what the paper adds.

    torchrun tdpo.py        # the demo: a task so small that the best policy is known exactly
    torchrun --nproc-per-node 8 tdpo.py --model Qwen/Qwen2.5-1.5B --data Anthropic/hh-rlhf

    Eq. 10        the sequential KL                     sequential_kl, logratio_and_kl
    Eqs. 7-18     the derivation, TDPO1 and TDPO2       tdpo_loss           --variant, --alpha
    Algorithm 1   the loop, which is DPO's              train, backward
    DPO's Eq. 4   the best policy, in the demo          best_reward

The losses, their signs and the KL's direction agree with the authors' code. The equation numbers
are not checked against the paper's text: Eq. 7 is from that code's repository, Eqs. 10-18 are from
a secondary account, and Eqs. 8, 9 and Algorithm 1 are unconfirmed.

Where we differ from the paper: Adam replaces RMSprop, and the gradient's norm is clipped to 1.

The first loss is ln 2. TDPO2 keeps both replies' sequential KL below DPO's. TDPO1 need not: it is
rewarded for raising the chosen reply's. As in DPO, both replies' log-probabilities often fall.

Shapes: B pairs, T tokens per reply, N tokens in all, D width, V vocabulary.
"""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from pathlib import Path
from random import Random
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import common
from common import Ids, Row, Transformer
from plumbing import files, flags, pretrained
from plumbing.command_line import launch
from plumbing.data import split
from plumbing.messages import progress, require, say_samples
from plumbing.models import devices, sharding
from plumbing.models.tokenizer import Tokenizer, letter_tokenizer
from plumbing.runs.run import Run


@dataclass
class Config:
    """Train a language model with TDPO. Flags left at None are chosen to suit the model."""

    model: str | None = None  # hub id or folder; None runs the demo
    data: str | None = None  # a file, or the hub's NAME[:CONFIG[:SPLIT]]: chosen and rejected
    eval_data: str | None = None  # None holds out a tenth of --data's prompts

    beta: float | None = None  # how tightly the policy is held to the reference (paper: 0.1)
    variant: Literal[1, 2] = 2  # TDPO1 or TDPO2
    alpha: float = 0.5  # TDPO2's weight on the KL term, times beta (paper: 0.5); 0 is DPO
    sft_steps: int = 0  # steps of SFT on the chosen replies; that model is the reference
    sft_learning_rate: float = 2e-5  # the learning rate of --sft-steps

    max_steps: int | None = None  # 0 only evaluates; on a GPU the default is one epoch
    learning_rate: float | None = None  # the peak, reached after the warm-up (paper: 5e-6)
    warmup_steps: int | None = None  # steps over which the learning rate rises (paper: 150)
    batch_size: int | None = None  # pairs per step, over all ranks (paper: 64)
    micro_batch_size: int | None = None  # pairs in one forward pass
    max_length: int | None = None  # most tokens in a prompt plus a reply; the rest is cut
    eval_size: int | None = None  # most held-out pairs to evaluate; 0 skips evaluation
    eval_steps: int | None = None  # also evaluate every so many steps; 0 does not
    sample_length: int = 32  # most tokens per sample, when evaluation measures entropy
    save_steps: int = 200  # save a checkpoint every so many steps, and at the end

    output_dir: str | None = None  # None makes a new folder under runs/
    resume: bool = False  # continue the run in --output-dir
    seed: int = 0  # decides the order of the pairs, the samples, and the demo's model
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"  # auto is CUDA where there is one
    dtype: Literal["float32", "bfloat16"] | None = None  # of matrix products; weights stay fp32
    gradient_checkpointing: bool = False  # recompute activations: less memory, more time
    compile: bool = False  # torch.compile
    fsdp: bool = False  # shard both models and the optimizer over the ranks, by FSDP2

    reference: str | None = None  # hub id or folder; None is a frozen copy of --model
    num_train_epochs: float | None = None  # in place of --max-steps
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = "constant"  # after the warm-up
    weight_decay: float = 0.0  # AdamW's weight decay, on all trained weights
    chat_template_kwargs: str | None = None  # JSON, such as '{"enable_thinking": false}'


DEFAULTS = {  # for a tiny model, a real model on a CPU, and a real model on a GPU
    "beta": (0.5, 0.1, 0.1),
    "max_steps": (400, 15, None),
    "learning_rate": (1e-3, 1e-5, 5e-6),
    "warmup_steps": (0, 0, 150),
    "batch_size": (256, 8, 64),
    "micro_batch_size": (256, 2, 4),
    "max_length": (512, 512, 1024),
    "eval_size": (1000, 64, 1000),
    "eval_steps": (40, 0, 0),
    "dtype": ("float32", "float32", "bfloat16"),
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


def train(config: Config, model: Transformer | None = None) -> Row:
    """Train `config.model`, or what requires grad in a ready `model` like it. Returns a summary."""
    check(config)
    device = devices.pick_device(config.device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():  # from torchrun
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")

    with Run(config, "tdpo") as run:  # the output folder: log, checkpoints and results
        if config.model is None:
            run.prepare(make_toy, config.seed)
            config = replace(config, model=f"{run.path}/base", data=f"{run.path}/toy.jsonl")
        policy, tokenizer = pretrained.load(config.model, ready=model, lazy=True)
        config = flags.fill_defaults(config, DEFAULTS, policy, device)
        pairs, held_out = split.read_pairs(config, tokenizer, Pair, run)
        config = flags.count_steps(config, len(pairs))

        if config.fsdp:
            sharding.shard(policy, device)
        policy = devices.place(policy, device, config)
        if config.sft_steps and not run.has_checkpoint:
            fine_tune(run, policy, pairs, config)
        reference = make_reference(policy, tokenizer, config)
        optimizer = make_optimizer(policy, config.learning_rate, config.weight_decay)

        # --resume can load the reference again, unless it was fine-tuned or came from `model`.
        reference_to_save = reference if config.sft_steps or model else None
        run.track(  # what a checkpoint holds, and --resume restores
            config,
            policy=policy,
            optimizer=optimizer,
            reference=reference_to_save,
        )
        if not run.resumed:
            run.before = evaluate(policy, reference, tokenizer, held_out, config)

        for step in run.steps(config.max_steps, show=["loss", "rewards/margins"]):
            batch = common.batch_at(pairs, step, config.batch_size, config.seed)
            if config.fsdp:
                batch = common.in_equal_shares(batch)
            metrics = backward(policy, reference, batch, config)

            learning_rate = config.learning_rate * schedule(step, config)
            optimizer.param_groups[0]["lr"] = learning_rate
            grad_norm = optimizer_step(optimizer)

            run.report(metrics | {"grad_norm": grad_norm, "learning_rate": learning_rate})
            if run.evaluation_is_due():
                figures = evaluate(policy, reference, tokenizer, held_out, config, step)
                run.report_evaluation(figures)

        after = run.before
        if run.history:
            after = evaluate(policy, reference, tokenizer, held_out, config, len(run.history))
        run.save_model(policy, tokenizer)
        run.plot(CURVES)
        return run.finish(run.before, after)


def check(config: Config) -> None:
    flags.check(config, may_be_zero={"sft_steps", "alpha"})
    require((config.model is None) == (config.data is None), "--model and --data go together")
    require(not (config.reference and config.sft_steps), "choose --reference or --sft-steps")


def make_reference(policy: Transformer, tokenizer: Tokenizer, config: Config) -> Transformer:
    """pi_ref is a frozen copy of the policy as it starts, unless --reference names another."""
    if config.reference:
        reference, theirs = pretrained.load(config.reference, lazy=True)
        require(theirs.bytes == tokenizer.bytes, "--reference and --model differ in tokenizer")
        if config.fsdp:
            sharding.shard(reference, policy.device)
    else:
        reference = sharding.copy_of(policy)
    return devices.place(reference.requires_grad_(False), policy.device, config)


# ---- One step ----------------------------------------------------------------------------------


def backward(
    policy: Transformer,
    reference: Transformer,
    batch: list[Pair],
    config: Config,
) -> Row:
    """Give the policy this rank's part of the batch's gradient. Returns the batch's metrics."""
    parts = []
    for micro in common.my_chunks(batch, config.micro_batch_size):
        # The KL needs the reference's whole distribution, too large to keep between epochs.
        logratio, kl, logps = score(policy, reference, micro)  # each (2, B)
        loss, metrics = pair_loss(logratio, kl, logps, config)

        # Weighted by their shares, the micro-batches' means add up to the whole batch's mean.
        share = len(micro) / len(batch)
        (share * loss).backward()
        parts.append({key: share * value for key, value in metrics.items()})
    return common.add_up(parts)


def both_sides(pairs: Sequence[Pair]) -> tuple[list[Ids], list[Ids]]:
    """2B prompts and replies, the chosen first. `common` computes a repeated prompt only once."""
    prompts = [pair.prompt for pair in pairs]
    chosen = [pair.chosen for pair in pairs]
    rejected = [pair.rejected for pair in pairs]
    return prompts + prompts, chosen + rejected


def pair_loss(logratio: Tensor, kl: Tensor, logps: Tensor, config: Config) -> tuple[Tensor, Row]:
    """The loss, and all that is logged. Each input is (2, B): the chosen, and the rejected."""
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


def schedule(step: int, config: Config) -> float:
    """The learning rate as a fraction of its peak: a warm-up, and then any decay."""
    if step <= config.warmup_steps:
        return step / config.warmup_steps
    done = (step - 1 - config.warmup_steps) / (config.max_steps - config.warmup_steps)
    shapes = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return shapes[config.lr_scheduler_type]


def make_optimizer(
    model: nn.Module, learning_rate: float, weight_decay: float = 0
) -> torch.optim.Optimizer:
    weights = [p for p in model.parameters() if p.requires_grad]
    return torch.optim.AdamW(
        weights, learning_rate, betas=(0.9, 0.95), weight_decay=weight_decay, fused=True
    )


def optimizer_step(optimizer: torch.optim.Optimizer) -> float:
    """Add up the ranks' gradients, clip their norm to 1, and step. Returns that norm."""
    weights = optimizer.param_groups[0]["params"]
    if dist.is_initialized():
        for bucket in common.gradient_buckets(weights):
            dist.all_reduce(bucket)

    norm = nn.utils.clip_grad_norm_(weights, 1.0).item()
    require(math.isfinite(norm), "the loss is not finite: try a lower --learning-rate")
    optimizer.step()
    optimizer.zero_grad()
    return norm


# ---- Each reply's log-ratio and sequential KL, for the loss and for evaluation -----------------


def score(policy: Transformer, reference: Transformer, pairs: Sequence[Pair]) -> Tensor:
    """`logratio_and_kl` for the chosen and for the rejected replies, (3, 2, B)."""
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
        # The KL now has a gradient, so backward computes each chunk's logits again.
        by_token.append(checkpoint(per_token, own, ref, ids, use_reentrant=False))

    by_reply = torch.cat(by_token).split(mask.sum(1).tolist())
    sums = torch.stack([reply.sum(0) for reply in by_reply])  # (B, 3)
    return sums[:, 0], sums[:, 1], sums[:, 2]


# ---- With --sft-steps: a reference that knows the data -----------------------------------------


def fine_tune(run: Run, model: Transformer, pairs: Sequence[Pair], config: Config) -> None:
    """DPO assumes that pi_ref could have written the pairs, so fit it to the chosen replies."""
    optimizer = make_optimizer(model, config.sft_learning_rate)
    with run.stage("sft") as stage:
        stage.track(config, policy=model, optimizer=optimizer)
        for step in stage.steps(config.sft_steps, show=["loss"]):
            batch = common.batch_at(pairs, step, config.batch_size, config.seed)
            if config.fsdp:
                batch = common.in_equal_shares(batch)
            metrics = sft_backward(model, batch, config)
            stage.report(metrics | {"grad_norm": optimizer_step(optimizer)})
        stage.finish({}, {})


def sft_backward(model: Transformer, batch: list[Pair], config: Config) -> Row:
    """The gradient of -log pi, as a mean over the tokens of the batch's chosen replies."""
    tokens = sum(len(pair.chosen) for pair in batch)
    parts = []
    for micro in common.my_chunks(batch, config.micro_batch_size):
        prompts = [pair.prompt for pair in micro]
        chosen = [pair.chosen for pair in micro]
        logps, _ = common.completion_logps(model, prompts, chosen)
        loss = -logps.sum() / tokens
        loss.backward()
        parts.append({"loss": loss.detach()})
    return common.add_up(parts)


# ---- Evaluation --------------------------------------------------------------------------------

CURVES: list = [  # each plot's x and y keys; the last is reward against KL, as in DPO's Fig. 2
    ("step", ["loss", "eval_loss"]),
    ("step", ["rewards/chosen", "rewards/rejected"]),
    ("step", ["sequential_kl/chosen", "sequential_kl/rejected"]),  # Fig. 3
    ("step", ["eval_sequential_kl/chosen", "eval_sequential_kl/rejected"]),
    ("eval_exact/kl", ["eval_exact/reward", "eval_exact/best_reward_at_kl"]),
]


@torch.no_grad()
def evaluate(
    policy: Transformer,
    reference: Transformer,
    tokenizer: Tokenizer,
    pairs: list[Pair],
    config: Config,
    step: int = 0,
) -> Row:
    """The held-out pairs' loss, rewards and sequential KL, and the entropy of samples."""
    if not pairs:
        return {}
    policy = sharding.whole(policy)  # with --fsdp, a copy that this rank can run by itself
    reference = sharding.whole(reference)

    micro_batches = common.my_chunks(pairs, config.micro_batch_size)
    mine = [score(policy, reference, micro).cpu() for micro in progress(micro_batches, "scoring")]
    logratio, kl, logps = torch.cat(common.gather(mine), dim=2)  # each (2, pairs)
    _, metrics = pair_loss(logratio, kl, logps, config)

    wins = ((logratio[0] - logratio[1]).sign() + 1) / 2  # each pair's part in rewards/accuracies
    metrics["rewards/accuracies_stderr"] = wins.std(correction=0) / math.sqrt(len(pairs))
    figures = {key: value.item() for key, value in metrics.items()}
    figures["entropy"] = sample_entropy(policy, tokenizer, pairs, config, step)
    if tokenizer.spec == TOY_SPEC:
        figures |= exact_figures(policy, reference, tokenizer)
    return figures


def sample_entropy(
    policy: Transformer, tokenizer: Tokenizer, pairs: list[Pair], config: Config, step: int
) -> float:
    """The mean -log pi per token of the policy's own replies: how varied they are."""
    room = policy.config.max_position_embeddings - max(len(pair.prompt) for pair in pairs)
    limit = min(config.sample_length, room)
    size = 8 * config.micro_batch_size  # with no gradients to keep, more rows fit
    chunks = common.my_chunks(range(len(pairs)), size)
    replies = []
    logps = []
    for chunk in progress(chunks, "sampling"):
        prompts = [pairs[i].prompt for i in chunk]
        seeds = [(config.seed, i) for i in chunk]
        sampled = common.generate(policy, prompts, seeds, tokenizer.stop_ids, limit)
        by_token, _ = common.completion_logps(policy, prompts, sampled)  # (chunk, T)
        replies += sampled
        logps += by_token.sum(1).tolist()
    replies = common.gather(replies)
    logps = common.gather(logps)

    shown = zip(pairs[:2], replies, strict=False)
    say_samples(step, [(tokenizer.decode(p.prompt), tokenizer.decode(ids)) for p, ids in shown])
    return -sum(logps) / sum(len(ids) for ids in replies)


# ---- The demo, where every reply can be listed -------------------------------------------------

# A question is one letter, and a reply is four. The vocabulary has six letters and no end token,
# so these R = 1,296 replies are all that the model can say.
QUESTIONS = "abcd"
REPLIES = ["".join(letters) for letters in product("abcdef", repeat=4)]
TOY_SPEC: Row = letter_tokenizer(b"abcdef").spec


def true_rewards() -> Tensor:
    """(4, R): 1 for each use of the question's letter, and 1/2 for each step up the alphabet."""
    matches = [[reply.count(question) for reply in REPLIES] for question in QUESTIONS]
    rising = [sum(a < b for a, b in pairwise(reply)) / 2 for reply in REPLIES]
    return torch.tensor(matches).double() + torch.tensor(rising)


@torch.no_grad()
def every_logp(model: Transformer, tokenizer: Tokenizer) -> Tensor:
    """log pi(reply | question), (4, R)."""
    replies = [tokenizer.encode(reply) for reply in REPLIES]
    rows = []
    for question in QUESTIONS:
        prompts = [tokenizer.encode(question)] * len(replies)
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


def exact_figures(policy: Transformer, reference: Transformer, tokenizer: Tokenizer) -> Row:
    """Sums over every reply, with no sampling."""
    logps = every_logp(policy, tokenizer)
    ref_logps = every_logp(reference, tokenizer)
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


def make_toy(folder: Path, seed: int) -> None:
    """Write a random model as the reference, and Bradley-Terry labels on pairs of its samples."""
    torch.manual_seed(seed)
    tokenizer = letter_tokenizer(b"abcdef")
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
    chances = every_logp(model, tokenizer).exp()

    rows = []  # 60,000 pairs to train on, and 1,000 to hold out
    for question, p, r in zip(QUESTIONS, chances, true_rewards(), strict=True):
        first, second = p.multinomial(2 * 15_250, replacement=True).view(2, -1)
        first_wins = torch.rand(len(first)) < torch.sigmoid(r[first] - r[second])  # DPO's Eq. 1
        winners = first.where(first_wins, second).tolist()
        losers = second.where(first_wins, first).tolist()
        for winner, loser in zip(winners, losers, strict=True):
            rows.append({"prompt": question, "chosen": REPLIES[winner], "rejected": REPLIES[loser]})

    Random(seed).shuffle(rows)
    pretrained.save(model, tokenizer, folder / "base")
    files.write_rows(rows[1000:], folder / "toy.jsonl")
    files.write_rows(rows[:1000], folder / "toy_eval.jsonl")  # the reader holds these pairs out


if __name__ == "__main__":
    launch(train, Config)
