"""TDPO: Token-level Direct Preference Optimization (arXiv:2404.11999).

DPO holds a whole reply near the reference by a reverse KL, which seeks modes and costs diversity.
TDPO poses the same problem token by token, and a forward KL appears in the loss, on each reply's
own prefixes. The rest is DPO: `diff dpo.py tdpo.py` shows what the paper adds.

    torchrun tdpo.py        # offline: a task so small that the best policy is known exactly
    torchrun --nproc-per-node 8 tdpo.py --model Qwen/Qwen2.5-1.5B --data Anthropic/hh-rlhf

    Eq. 10        the sequential KL                     sequential_kl, logratio_and_kl
    Eqs. 7-18     the derivation, TDPO1 and TDPO2       tdpo_loss           --variant, --alpha
    DPO's Eq. 4   the best policy, on the toy task      best_reward
    Algorithm 1   the loop, which is DPO's              train

The losses, their signs and the KL's direction agree with the authors' code. The equation numbers
are not checked against the paper's text: Eq. 7 is from that code's repository, Eqs. 10-18 are from
a secondary account, and Eqs. 8, 9 and Algorithm 1 are unconfirmed.

Where we differ from the paper: Adam replaces RMSprop, and the gradient's norm is clipped to 1.

The first loss is ln 2. TDPO2 keeps both replies' sequential KL below DPO's. TDPO1 need not: it is
rewarded for raising the chosen reply's. As in DPO, both replies' log-probabilities often fall.

Shapes: B pairs, T tokens, D width, V vocabulary.
"""

import copy
import json
import math
import os
import re
import string
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from random import Random
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from tqdm import trange

import common
from common import Ids, Row, Tokenizer, Transformer, blame, require, say


@dataclass
class Config:
    """Train a language model with TDPO. Flags left at None are chosen to suit the model."""

    model: str | None = None  # hub id or folder; None makes a tiny model for the toy task
    data: str | None = None  # a file, or the hub's NAME[:CONFIG[:SPLIT]]: chosen and rejected
    eval_data: str | None = None  # None holds out a tenth of --data's prompts

    beta: float | None = None  # how tightly the policy is held to the reference (paper: 0.1)
    variant: Literal[1, 2] = 2  # TDPO1 or TDPO2
    alpha: float = 0.5  # TDPO2's weight on the KL term, times beta (paper: 0.5); 0 is DPO
    sft_steps: int = 0  # first fit the chosen replies, and take that model as the reference
    sft_learning_rate: float = 2e-5  # for those steps

    max_steps: int | None = None  # 0 only evaluates; a GPU's default is one epoch
    learning_rate: float | None = None  # constant after the warm-up (paper: 5e-6)
    warmup_steps: int | None = None  # steps over which the learning rate rises (paper: 150)
    batch_size: int | None = None  # pairs a step, over all ranks (paper: 64)
    micro_batch_size: int | None = None  # pairs in one forward pass
    max_length: int | None = None  # tokens of a prompt and one reply; the reply's end is cut
    eval_size: int | None = None  # most held-out pairs to evaluate; 0 skips evaluation
    eval_steps: int | None = None  # also evaluate every so many steps; 0 does not
    sample_length: int = 32  # most tokens of the samples whose entropy evaluation reports
    save_steps: int = 200  # save a checkpoint every so many steps, and at the end

    output_dir: str | None = None  # None makes a new folder under runs/
    resume: bool = False  # continue the run in --output-dir
    seed: int = 0  # decides the order of the pairs, the samples, and the toy
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"  # auto is CUDA where there is one
    dtype: Literal["float32", "bfloat16"] | None = None  # of matrix products; weights stay fp32
    gradient_checkpointing: bool = False  # recompute activations: less memory, more time
    compile: bool = False  # torch.compile
    fsdp: bool = False  # shard both models and the optimizer over the ranks, by FSDP2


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
UNSHARDED = dcp.StateDictOptions(full_state_dict=True, cpu_offload=True)  # as checkpoints are

# ---- The loss ----------------------------------------------------------------------------------
#
# yw is the chosen reply, and yl the rejected. Everything is given the prompt x.
# Eq. 7     At each prefix s, maximise the reference's advantage of the next token z, within a KL:
#           E A(s, z) - beta KL(pi || pi_ref). Here Q(s, z) is the reward that pi_ref can expect
#           after z, and A(s, z) is Q(s, z) less the value of s, which is Q's mean under pi_ref.
# Eqs. 8, 9 As in DPO, the best policy is pi = pi_ref exp(Q / beta) / Z(s), and so
#           Q(s, z) = beta log(pi / pi_ref) + beta log Z(s).
#           Two replies pass through different prefixes, so this Z does not cancel between them.
#           But subtracting the value removes it, and leaves a KL in its place:
#           A(s, z) = beta log(pi / pi_ref) + beta KL(pi_ref || pi), the forward direction.
# Eq. 11    Bradley-Terry compares two replies' sums of advantages: log-ratio plus sequential KL.
# Eq. 12    So p(yw > yl) = sigmoid(u - delta): u is DPO's margin, and delta the gap between KLs.


def sequential_kl(logits: Tensor, ref_logits: Tensor, mask: Tensor) -> Tensor:
    """Eq. 10: the sum over a reply's positions of KL(pi_ref || pi), (B, T, V) -> (B,).

    It is exact, over the whole vocabulary. `mask` (B, T) is true where a reply token is predicted.
    """
    log_p, ref_log_p = logits.float().log_softmax(-1), ref_logits.detach().float().log_softmax(-1)
    kl = (ref_log_p.exp() * (ref_log_p - log_p)).sum(-1)  # (B, T)
    return kl.where(mask.bool(), 0).sum(1)


def logratio_and_kl(
    states: Tensor,  # (B, T, D) the policy's last hidden states
    ref_states: Tensor,  # (B, T, D) the reference's
    head: Callable[[Tensor], Tensor],  # the policy's states -> logits
    ref_head: Callable[[Tensor], Tensor],
    targets: Tensor,  # (B, T) the token that each state predicts, or -1 outside the reply
    *,
    chunk_size: int = 256,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each reply's log(pi / pi_ref), its `sequential_kl`, and for the log, its log pi. All (B,).

    Logits exist for `chunk_size` tokens at a time, and backward computes them again.
    """

    def per_token(own: Tensor, ref: Tensor, ids: Tensor) -> Tensor:
        logits, ref_logits = head(own).float(), ref_head(ref).detach().float()  # (chunk, V)
        logps = -F.cross_entropy(logits, ids, reduction="none")
        ref_logps = -F.cross_entropy(ref_logits, ids, reduction="none")
        kl = sequential_kl(logits[:, None], ref_logits[:, None], ids[:, None] >= 0)  # with T = 1
        return torch.stack([logps - ref_logps, kl, logps], dim=1)

    mask = targets >= 0
    chunks = zip(*(x[mask].split(chunk_size) for x in (states, ref_states, targets)), strict=True)
    tokens = torch.cat([checkpoint(per_token, *chunk, use_reentrant=False) for chunk in chunks])
    replies = torch.stack([reply.sum(0) for reply in tokens.split(mask.sum(1).tolist())])
    return replies[:, 0], replies[:, 1], replies[:, 2]  # summed over each reply's tokens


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
    elif variant == 2:  # Eq. 18 stops that second gradient. Eq. 17's alpha multiplies beta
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


# ---- Scoring pairs -----------------------------------------------------------------------------


class Pair(NamedTuple):
    prompt: Ids
    chosen: Ids
    rejected: Ids
    row: int = 0  # in its file


def score(policy: Transformer, reference: Transformer, pairs: Sequence[Pair]) -> Tensor:
    """Each reply's log(pi / pi_ref), sequential KL and log pi, (3, 2, B)."""
    prompts, chosen, rejected, _ = zip(*pairs, strict=True)
    prompts, replies = 2 * prompts, chosen + rejected  # a repeated prompt is computed only once
    targets, tails = common.pad(replies, -1).to(policy.device), [ids[:-1] for ids in replies]
    ref_states, states = (common.completion_states(m, prompts, tails) for m in (reference, policy))
    scores = logratio_and_kl(states, ref_states, policy.logits, reference.logits, targets)
    return torch.stack(scores).view(3, 2, -1)


def pair_loss(logratio: Tensor, kl: Tensor, logps: Tensor, config: Config) -> tuple[Tensor, Row]:
    settings: Row = dict(beta=config.beta, alpha=config.alpha, variant=config.variant)
    loss, metrics = tdpo_loss(*logratio, *kl, **settings)
    metrics["logps/chosen"], metrics["logps/rejected"] = logps.detach().mean(1)
    metrics["sequential_kl/chosen"], metrics["sequential_kl/rejected"] = kl.detach().mean(1)
    return loss, {"loss": loss.detach()} | metrics


# ---- Data --------------------------------------------------------------------------------------

PROMPTS = ["prompt", "conversations", "question", "query", "instruction", "input"]
ROLES = {"human": "user", "gpt": "assistant"}


def as_turns(value: Any, role: str) -> list[Row]:
    """A string, a message or a list of messages (ShareGPT's too), as role/content messages."""
    turns = []
    for turn in (value or [""]) if isinstance(value, list) else [value]:
        if not isinstance(turn, dict):
            turn = {"role": role, "content": "" if turn is None else str(turn)}
        speaker, text = turn.get("role") or turn.get("from"), turn.get("content", turn.get("value"))
        require(speaker and isinstance(text, str), f"{turn} is not a message of text")
        turns.append({"role": ROLES.get(speaker, speaker), "content": text})
    return turns


def common_start(chosen: str, rejected: str) -> str:
    """What two texts share, up to hh-rlhf's last "Assistant:", or else up to a word's end."""
    start = os.path.commonprefix([chosen, rejected])
    turns, marker, _ = start.rpartition("\n\nAssistant:")
    return turns + marker if marker else start.rstrip(string.ascii_letters + string.digits).rstrip()


def split_row(row: Row, tokenizer: Tokenizer) -> tuple[Ids, str, str]:
    """A row in any layout, as its prompt's ids (none if it has no prompt) and its two replies."""
    require(row.keys() >= {"chosen", "rejected"}, f"no columns chosen and rejected among {[*row]}")
    *earlier, last = as_turns(row["chosen"], "assistant")
    *others, other = as_turns(row["rejected"], "assistant")
    require(last["role"] == other["role"] == "assistant", "a side ends in no assistant's turn")
    chosen, rejected = last["content"], other["content"]
    prompt = next((row[name] for name in PROMPTS if row.get(name)), "")
    if prompt == row.get("instruction") and row.get("input"):  # Alpaca's prompt has two parts
        prompt = f"{prompt}\n\n{row['input']}"

    if earlier != others:  # the sides part before their last turn
        return [], chosen, rejected
    if earlier:  # they go on from the prompt, or repeat it
        opening = as_turns(prompt, "user") if prompt else []
        goes_on = earlier[0]["role"] == "assistant" or (opening and opening[-1]["role"] == "system")
        prompt = opening + earlier if goes_on else earlier
    elif not row.keys() & PROMPTS:  # whole texts, which begin with the prompt
        start = common_start(chosen, rejected)
        chosen, rejected = chosen[len(start) :], rejected[len(start) :]
        lead, *parts = re.split(r"\n\n(Human|Assistant): ?", start)
        if lead or not parts or not tokenizer.template:
            return (tokenizer.bos + tokenizer.encode(start) if start else []), chosen, rejected
        said = zip(parts[:-2:2], parts[1::2], strict=False)  # a chat model gets hh-rlhf as turns
        prompt = [{"from": speaker.lower(), "value": text} for speaker, text in said]
        chosen, rejected = chosen.lstrip(), rejected.lstrip()

    if not prompt:
        return [], chosen, rejected
    if not isinstance(prompt, str):
        prompt = as_turns(prompt, "user")
        if not tokenizer.template:  # the prompt then ends in "Assistant:"
            chosen, rejected = " " + chosen, " " + rejected
    return tokenizer.encode_prompt(prompt, row.get("system") or ""), chosen, rejected


def read_pairs(source: str, tokenizer: Tokenizer, max_length: int) -> list[Pair]:
    """Replies are encoded apart from their prompt, so that no token straddles the two."""
    rows = common.read_rows(source, [*PROMPTS, "chosen", "rejected"])
    pairs, counts = [], Counter[str]()
    for number, row in enumerate(rows, 1):
        with blame(f"{source}, row {number}"):
            prompt, *texts = split_row(row, tokenizer)
        replies = [tokenizer.encode(text) + tokenizer.stop_ids[:1] for text in texts]
        room = max(0, max_length - len(prompt))
        if replies[0] == replies[1]:
            counts["skipped for identical replies"] += 1
        elif not prompt:
            counts["skipped for no common prompt"] += 1
        elif not all(text.strip() for text in texts):
            counts["skipped for an empty reply"] += 1
        elif replies[0][:room] == replies[1][:room]:
            counts[f"skipped as no difference fits in --max-length {max_length}"] += 1
        else:
            counts[f"cut to --max-length {max_length}"] += max(map(len, replies)) > room
            pairs.append(Pair(prompt, replies[0][:room], replies[1][:room], number))
    report = "".join(f"; {count} {what}" for what, count in counts.items() if count)
    require(pairs, f"{source}: no pair is left of {len(rows)}{report}")
    lost = counts["skipped for no common prompt"]
    require(lost < len(pairs) or lost < 10, f"{source}: most rows lack a prompt; name it 'prompt'")
    say(f"{source}: {len(pairs)} pairs from {len(rows)} rows{report}")
    return pairs


def read_data(config: Config, tokenizer: Tokenizer, folder: Path) -> tuple[list[Pair], list[Pair]]:
    """The pairs to train on and to evaluate. The toy's four prompts are shared, its pairs not."""
    data = Path(config.data or folder / "toy.jsonl")
    pairs = read_pairs(config.data or str(data), tokenizer, config.max_length)
    if config.eval_data or (tokenizer.spec == TOY_SPEC and data.name == "toy.jsonl"):
        source = config.eval_data or str(data.with_name("toy_eval.jsonl"))
        held_out = read_pairs(source, tokenizer, config.max_length)
    else:  # keep back a tenth of the distinct prompts (1,000 at most), the same whatever the seed
        prompts = sorted({tuple(p.prompt) for p in pairs}, key=lambda p: Random(str(p)).random())
        held = set(prompts[: min(max(len(prompts) // 10, 1), 1000, len(prompts) - 1)])
        held_out = [pair for pair in pairs if tuple(pair.prompt) in held]
        pairs = [pair for pair in pairs if tuple(pair.prompt) not in held]
    held_out, seen = held_out[: config.eval_size], {tuple(pair.prompt) for pair in pairs}
    both = sum(tuple(pair.prompt) in seen for pair in held_out)
    say(f"{len(pairs)} pairs to train on, {len(held_out)} to test ({both} with a trained prompt)")
    say(f"The model sees:\n{tokenizer.decode(pairs[0].prompt + pairs[0].chosen, True)}\n")
    return pairs, held_out


# ---- The toy task, where every reply can be listed ---------------------------------------------

# A question is one letter, and a reply is four. The vocabulary has six letters and no end token,
# so these R = 1,296 replies are all that the model can say.
QUESTIONS, REPLIES = "abcd", ["".join(letters) for letters in product("abcdef", repeat=4)]
TOY_SPEC: Row = common.byte_tokenizer(b"abcdef").spec | {"added_tokens": []}


def true_rewards() -> Tensor:
    """(4, R): 1 for each use of the question's letter, and 1/2 for each step up the alphabet."""
    rising = [sum(a < b for a, b in pairwise(reply)) / 2 for reply in REPLIES]
    matches = [[reply.count(question) for reply in REPLIES] for question in QUESTIONS]
    return torch.tensor(matches).double() + torch.tensor(rising)


@torch.no_grad()
def every_logp(model: Transformer, tokenizer: Tokenizer) -> Tensor:
    """log pi(reply | question), (4, R)."""
    replies = [tokenizer.encode(reply) for reply in REPLIES]
    asked = [[tokenizer.encode(question)] * len(replies) for question in QUESTIONS]
    logps = [common.completion_logps(model, prompts, replies)[0].sum(1) for prompts in asked]
    return torch.stack(logps).cpu().double().log_softmax(1)  # which only removes rounding


def expected(logps: Tensor, values: Tensor) -> float:
    return (logps.exp() * values).sum(1).mean().item()


def best_reward(ref_logps: Tensor, rewards: Tensor, kl: float) -> float:
    """The most reward that any policy has within this KL: DPO's Eq. 4, with beta by bisection."""
    low, high = 1e-3, 1e6
    for _ in range(50):
        beta = math.sqrt(low * high)
        best = (ref_logps + rewards / beta).log_softmax(1)
        low, high = (beta, high) if expected(best, best - ref_logps) > kl else (low, beta)
    return expected(best, rewards)


def exact_figures(policy: Transformer, reference: Transformer, tokenizer: Tokenizer) -> Row:
    """Sums over every reply, with no sampling."""
    logps, ref_logps = every_logp(policy, tokenizer), every_logp(reference, tokenizer)
    rewards = true_rewards()
    kl = expected(logps, logps - ref_logps)  # KL(pi || pi_ref), the reverse direction
    start, now = expected(ref_logps, rewards), expected(logps, rewards)
    best = best_reward(ref_logps, rewards, kl)
    # The implicit reward is the true one only up to a constant a question, so centre both.
    implicit, true = ((x - x.mean(1, keepdim=True)).flatten() for x in (logps - ref_logps, rewards))
    figures = dict(reward=now, kl=kl, best_reward_at_kl=best, entropy=-expected(logps, logps))
    figures["share_of_best_gain"] = (now - start) / (best - start)
    figures["reward_correlation"] = F.cosine_similarity(implicit, true, dim=0).item()
    return {f"exact/{key}": value for key, value in figures.items()}


def make_toy(folder: Path, seed: int) -> None:
    """Write a random model as the reference, and Bradley-Terry labels on pairs of its samples."""
    torch.manual_seed(seed)
    tokenizer = Tokenizer(TOY_SPEC, {"tokenizer_class": "PreTrainedTokenizerFast"})
    shape = common.ModelConfig(6, 32, 64, 1, 4, max_position_embeddings=5, model_type="gpt2")
    model = Transformer(replace(shape, tie_word_embeddings=False))  # one layer, of width 32
    model.lm_head.weight.data *= 0.1  # nearly uniform, so that the pairs cover all the replies
    chances, rewards, rows = every_logp(model, tokenizer).exp(), true_rewards(), []
    for question, p, r in zip(QUESTIONS, chances, rewards, strict=True):
        i, j = p.multinomial(2 * 15_250, replacement=True).view(2, -1)
        first_wins = torch.rand(len(i)) < torch.sigmoid(r[i] - r[j])
        for a, b in torch.stack([i.where(first_wins, j), j.where(first_wins, i)], dim=1).tolist():
            rows.append({"prompt": question, "chosen": REPLIES[a], "rejected": REPLIES[b]})
    Random(seed).shuffle(rows)
    common.save(model, tokenizer, folder / "base")
    for name, part in ("toy.jsonl", rows[1000:]), ("toy_eval.jsonl", rows[:1000]):
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in part), "utf-8")


# ---- Evaluation --------------------------------------------------------------------------------


@torch.no_grad()
def evaluate(
    policy: Transformer, reference: Transformer, tokenizer: Tokenizer, pairs: list, config: Config
) -> Row:
    """The held-out pairs' loss, rewards and sequential KL, and the entropy of samples."""
    keep_whole(policy, True)  # also for saving it, after the last evaluation
    if not pairs:
        return {}
    keep_whole(reference, True)
    room = policy.config.max_position_embeddings - max(len(pair.prompt) for pair in pairs)
    limit, size = min(config.sample_length, room), config.micro_batch_size

    def sample(chunk: range) -> list[tuple[Ids, float]]:
        prompts, seeds = [pairs[i].prompt for i in chunk], [(config.seed, i) for i in chunk]
        replies = common.generate(policy, prompts, seeds, tokenizer.stop_ids, limit)
        logps = common.completion_logps(policy, prompts, replies)[0].sum(1)
        return list(zip(replies, logps.tolist(), strict=True))

    scores = common.share_out(lambda micro: [score(policy, reference, micro).cpu()], pairs, size)
    logratio, kl, logps = torch.cat(scores, dim=2)  # each (2, pairs)
    _, metrics = pair_loss(logratio, kl, logps, config)
    figures = {key: value.item() for key, value in metrics.items()}
    wins = ((logratio[0] - logratio[1]).sign() + 1) / 2
    figures["rewards/accuracies_stderr"] = wins.std(correction=0).item() / math.sqrt(len(pairs))

    samples = common.share_out(sample, range(len(pairs)), 8 * size)
    figures["entropy"] = -sum(logp for _, logp in samples) / sum(len(ids) for ids, _ in samples)
    for pair, (ids, _) in zip(pairs[:2], samples, strict=False):
        say(f"  {tokenizer.decode(pair.prompt)[-200:]!r} -> {tokenizer.decode(ids)!r}")
    exact = exact_figures(policy, reference, tokenizer) if tokenizer.spec == TOY_SPEC else {}
    return figures | exact


def plot(history: list[Row], path: Path) -> None:
    """The loss and implicit rewards, and whatever was evaluated along the way (Fig. 3)."""
    from matplotlib.figure import Figure

    panels = [
        ("step", ["loss", "eval_loss"]),
        ("step", ["rewards/chosen", "rewards/rejected"]),
        ("step", ["sequential_kl/chosen", "sequential_kl/rejected"]),
        ("eval_exact/kl", ["eval_exact/reward", "eval_exact/best_reward_at_kl"]),
    ]
    panels = [(x, keys) for x, keys in panels if any(keys[0] in record for record in history)]
    figure = Figure(figsize=(4 * max(1, len(panels)), 3), layout="constrained")
    for i, (x, keys) in enumerate(panels, 1):
        axes = figure.add_subplot(1, len(panels), i, xlabel=x)
        for key in keys:
            if points := sorted((record[x], record[key]) for record in history if key in record):
                axes.plot(*zip(*points, strict=True), label=key)
        axes.legend()
    figure.savefig(path, dpi=120)


# ---- Training ----------------------------------------------------------------------------------


def shard(model: Transformer, ranks: int) -> Transformer:
    """--fsdp: each rank keeps a slice of every weight, and gathers a block only while it runs."""
    for module in [*model.layers, model] if ranks > 1 else []:
        fully_shard(module, mesh=dist.init_device_mesh(model.device.type, (ranks,)))
    return model


def keep_whole(model: Any, whole: bool) -> None:
    """While a sharded model is kept whole, a rank can sample from it, or save it, by itself."""
    for module in [*model.layers, model] if hasattr(model, "unshard") else []:
        module.set_reshard_after_forward(not whole and module is not model, recurse=False)
        module.unshard() if whole else module.reshard()


def make_optimizer(model: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
    weights = [p for p in model.parameters() if p.requires_grad]
    return torch.optim.AdamW(weights, learning_rate, (0.9, 0.95), weight_decay=0, fused=True)


def optimizer_step(optimizer: torch.optim.Optimizer) -> float:
    """Add up the ranks' gradients, clip their norm to 1, and step. Returns that norm."""
    weights = optimizer.param_groups[0]["params"]
    for p in weights if dist.is_initialized() else []:
        p.grad = torch.zeros_like(p) if p.grad is None else p.grad  # this rank had no share
        if hasattr(p, "device_mesh"):  # it is sharded, and FSDP2 has taken the ranks' mean
            p.grad *= dist.get_world_size()
        else:
            dist.all_reduce(p.grad)
    norm = nn.utils.clip_grad_norm_(weights, 1.0).item()
    require(math.isfinite(norm), "the loss is not finite: try a lower learning rate")
    optimizer.step()
    optimizer.zero_grad()
    return norm


def sft(model: Transformer, pairs: list[Pair], config: Config) -> None:
    """Maximum likelihood on the chosen replies, as a mean over their tokens."""
    optimizer = make_optimizer(model, config.sft_learning_rate)
    for step in trange(1, config.sft_steps + 1, desc="SFT", disable=common.rank() > 0):
        batch = common.batch_at(pairs, step, config.batch_size, config.seed)
        for micro in common.my_chunks(batch, config.micro_batch_size):
            prompts, chosen, _, _ = zip(*micro, strict=True)
            logps, _ = common.completion_logps(model, prompts, chosen)
            (-logps.sum() / sum(len(pair.chosen) for pair in batch)).backward()
        optimizer_step(optimizer)


def backward(policy: Transformer, reference: Transformer, batch: list[Pair], config: Config) -> Row:
    """Give the policy this rank's part of the batch's gradient. Returns the batch's metrics."""
    keep_whole(policy, False)
    keep_whole(reference, False)

    # The KL needs the reference's whole distribution, which is too large to keep between epochs.
    def learn(micro: Sequence[Pair]) -> list[Row]:
        logratio, kl, logps = score(policy, reference, micro)
        loss, metrics = pair_loss(logratio, kl, logps, config)
        share = len(micro) / len(batch)
        (share * loss).backward()
        return [{key: share * value.item() for key, value in metrics.items()}]

    parts = common.share_out(learn, batch, config.micro_batch_size)
    return {key: sum(part[key] for part in parts) for key in parts[0]}


def train(config: Config, model: Transformer | None = None) -> Row:
    """Train `config.model`, or what requires grad in a ready `model` like it. Returns a summary."""
    check(config)
    device = common.pick_device(config.device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():  # from torchrun
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    out = common.OutputFolder(config, "tdpo")
    if config.model is None and not config.resume:  # rank 0 makes the toy, and the others wait
        common.share_out(lambda _: make_toy(out.path, config.seed), ["once"])
    policy, tokenizer = common.load(config.model or str(out.path / "base"))
    policy = model or policy
    config = fill_defaults(config, policy, device)
    pairs, held_out = read_data(config, tokenizer, out.path)
    if config.max_steps is None:
        config = replace(config, max_steps=math.ceil(len(pairs) / config.batch_size))

    state, policy = out.start(config), common.place(policy, device, config)
    if config.sft_steps and not state:
        sft(policy, pairs, config)
    reference = common.place(copy.deepcopy(policy).requires_grad_(False), device, config)
    shards = dist.get_world_size() if config.fsdp and dist.is_initialized() else 1
    policy, reference = shard(policy, shards), shard(reference, shards)
    optimizer = make_optimizer(policy, config.learning_rate)
    saved: Row = {"policy": (policy, [optimizer])}
    if config.sft_steps or model:  # otherwise the reference is --model, and need not be saved
        saved["reference"] = reference, []
    for key in saved.keys() & state.keys():  # --resume
        parts = dict(zip(["model_state_dict", "optim_state_dict"], state.pop(key), strict=True))
        dcp.set_state_dict(*saved[key], **parts, options=UNSHARDED)
    test = partial(evaluate, policy, reference, tokenizer, held_out, config)
    before = state["before"] if state else test()  # the reference's figures, after any SFT

    bar = trange(len(out.history) + 1, config.max_steps + 1, desc="TDPO", disable=common.rank() > 0)
    for step in bar:
        started = time.perf_counter()
        batch = common.batch_at(pairs, step, config.batch_size, config.seed)
        batch *= shards // math.gcd(len(batch), shards)  # --fsdp needs even shares; the mean stays
        record = {"step": step} | backward(policy, reference, batch, config)
        learning_rate = config.learning_rate * min(1, step / max(1, config.warmup_steps))
        optimizer.param_groups[0]["lr"] = learning_rate
        record["grad_norm"] = optimizer_step(optimizer)
        record |= {"learning_rate": learning_rate, "step_time": time.perf_counter() - started}

        if config.eval_steps and step % config.eval_steps == 0:
            record |= {f"eval_{key}": value for key, value in test().items()}
        out.log(record)
        bar.set_postfix(loss=record["loss"], margin=record["rewards/margins"], refresh=False)
        if step == config.max_steps or (config.save_steps and step % config.save_steps == 0):
            parts = {key: dcp.get_state_dict(*saved[key], options=UNSHARDED) for key in saved}
            out.save(before=before, **parts)

    after = test() if out.history else before
    if common.rank() == 0:
        common.save(policy, tokenizer, out.path / "model")
        plot(out.history, out.path / "curves.png")
    return out.finish(before, after)


def check(config: Config) -> None:
    require((config.model is None) == (config.data is None), "--model and --data go together")
    may_be_zero = "alpha seed sft_steps max_steps warmup_steps eval_size eval_steps save_steps"
    for key, value in vars(config).items():
        if type(value) in (int, float) and not (value == 0 and key in may_be_zero.split()):
            require(0 < value < math.inf, f"--{key.replace('_', '-')} cannot be {value}")


def fill_defaults(config: Config, policy: Transformer, device: torch.device) -> Config:
    size = sum(p.numel() for p in policy.parameters())
    column = 0 if size < 5e6 else 2 if device.type == "cuda" else 1
    chosen: Row = {k: row[column] for k, row in DEFAULTS.items() if getattr(config, k) is None}
    say(f"{size:,} parameters on {device}. " + ", ".join(f"{k} {v}" for k, v in chosen.items()))
    config = replace(config, **chosen)
    return replace(config, max_length=min(config.max_length, policy.config.max_position_embeddings))


if __name__ == "__main__":
    common.launch(train, Config)
