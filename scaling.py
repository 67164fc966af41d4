"""Scaling Laws for Neural Language Models. Kaplan et al. (arXiv:2001.08361).

Test loss falls as a power of model size N, of data D and of compute C. So a ladder of small runs
can tell what a large one will do, and how a budget is best split between N and D.

    torchrun scaling.py                    # offline: sweep, fit, predict a larger run, and check
    torchrun --nproc-per-node 8 scaling.py --data my.txt --widths 64 128 256 --tokens 10M 30M 90M
    python scaling.py --table runs.csv --budget 1e21 --predict 7B 2T       # trains nothing

    Sec. 2.1          N, and C = 6 N D             count_params, count_flops
    Secs. 2.2, 3      the runs                     train_one, Sweep
    Eqs. 1.1-1.6      the laws                     loss_of_n to loss_of_n_s, fit
    Eqs. 4.3, 4.4     overfitting                  overfitting, tokens_to_avoid_overfitting
    Eqs. 5.1-5.5      the critical batch size      steps_to_target to least_flops
    Eqs. 1.7, 1.8     spending a budget            allocation_exponents, papers_plan

Chinchilla's form (arXiv:2203.15556) is fitted too, since people now plan with it: see best_split.

Where we differ from the paper:
- D counts tokens seen once, as in Chinchilla. The paper's D is reused until early stopping.
- The model is Llama's. Warm-up and learning rate follow its size, and decay ends with each run.
- L(C) is at one batch size (Eq. 3.3), and L(N) is at the most data tried, short of convergence.
- Chinchilla's form gets Kaplan's N too, though Chinchilla's own N counts the embeddings.
- The fit is Chinchilla's: a Huber loss on log L. The paper does not say how it fitted.
"""

import csv
import math
import os
import re
import sysconfig
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm

import common
from common import Row, Tokenizer, Transformer, blame, require, say

Number = Any  # a float, or a numpy array of them: the laws take either


@dataclass
class Config:
    """Fit scaling laws to a sweep, or to a table of finished runs. Counts may be typed as 1.3B."""

    data: str | None = None  # text to sweep on; None is the Python standard library's source
    tokenizer: str | None = None  # a model whose tokenizer to use; None reads bytes
    widths: tuple[int, ...] = (8, 16, 24, 40, 64)  # of the ladder's models; multiples of 8
    tokens: tuple[str, ...] = ("100k", "200k", "400k", "800k")  # each width trains on each of these
    layers: int = 2  # of every model
    max_length: int = 64  # tokens of a sequence
    batch_size: int = 16  # sequences a step
    micro_batch_size: int = 16  # sequences in one forward pass
    learning_rate: float = 0.3  # divided by the width, since wider models need smaller steps
    eval_size: int = 1024  # held-out sequences
    check_factor: float = 3.5  # then predict and train a run of this much more compute; 0 does not

    table: str | None = None  # a file of finished runs, to fit in place of a sweep
    params_column: str | None = None  # the table's names, where they are not ours
    tokens_column: str | None = None  # needed unless there are FLOPs
    flops_column: str | None = None  # needed unless there are tokens
    loss_column: str | None = None  # held-out loss, in nats or bits a token
    drop_highest: int = 0  # leave out this many runs, those with the highest loss

    predict: tuple[str, ...] = ()  # N D [N D ...]: the runs whose loss you want to know
    budget: str | None = None  # FLOPs, to split between N and D
    bootstrap: int = 200  # resamplings of the runs, for the 95% intervals

    output_dir: str | None = None  # None makes a new folder under runs/
    resume: bool = False  # continue the sweep in --output-dir
    seed: int = 0  # decides the weights, the order of the text, and the fitter's starts
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"  # auto is CUDA where there is one
    dtype: Literal["float32", "bfloat16"] = "float32"  # of matrix products; weights stay fp32
    gradient_checkpointing: bool = False  # recompute activations: less memory, more time
    compile: bool = False  # torch.compile


# ---- Sec. 2.1: counting ------------------------------------------------------------------------


def count_params(model: Transformer) -> int:
    """N leaves out the embeddings and the head. Only then do all shapes fall on one line."""
    return sum(p.numel() for part in (model.layers, model.norm) for p in part.parameters())


def count_flops(N: Number, D: Number) -> Number:
    """A weight is multiplied and added once a token going forward, and twice going backward."""
    return 6 * N * D


# ---- Secs. 2.2 and 3: the runs -----------------------------------------------------------------


def make_model(vocab_size: int, width: int, layers: int, seed: int) -> Transformer:
    """About 12 * layers * width^2 weights (Eq. 2.1): SwiGLU has 3 matrices of 8/3 the width."""
    torch.manual_seed(seed)
    head = max([8, *(size for size in (16, 32, 64) if width % size == 0 and 4 * size <= width)])
    return Transformer(common.ModelConfig(vocab_size, width, 8 * width // 3, layers, width // head))


def sequence_loss(model: Transformer, ids: Tensor) -> Tensor:
    ids = ids.to(model.device, torch.long)
    return -common.token_logps(model, model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).mean()


@torch.no_grad()
def held_out_loss(model: Transformer, test: Tensor, size: int) -> float:
    return sum(sequence_loss(model, ids).item() * len(ids) for ids in test.split(size)) / len(test)


def train_one(model: Transformer, tokens: float, text: Tensor, test: Tensor, config: Config) -> Row:
    """Train on the first `tokens` of `text` (sequences, T + 1). Returns a row of the table."""
    started, N, width = time.perf_counter(), count_params(model), model.config.hidden_size
    batch_tokens = config.batch_size * config.max_length
    steps, peak = math.ceil(tokens / batch_tokens), config.learning_rate / width
    # A long fixed warm-up handicaps small models (arXiv:2406.19146), so take N tokens, in limits.
    warmup = max(1, min(max(20, N / batch_tokens), steps / 5))
    optimizer = torch.optim.AdamW(model.parameters(), peak, (0.9, 0.95), weight_decay=0, fused=True)
    for step, ids in enumerate(text[: steps * config.batch_size].split(config.batch_size), 1):
        cosine = 0.55 + 0.45 * math.cos(math.pi * step / steps)
        optimizer.param_groups[0]["lr"] = peak * min(1, step / warmup) * cosine
        for micro in ids.split(config.micro_batch_size):
            (sequence_loss(model, micro) * len(micro) / len(ids)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    loss, D = held_out_loss(model, test, 4 * config.micro_batch_size), steps * batch_tokens
    require(math.isfinite(loss), f"width {width} diverged: try a lower --learning-rate")
    run = {"params": N, "tokens": D, "flops": count_flops(N, D), "loss": loss, "width": width}
    return run | {"learning_rate": peak, "step_time": time.perf_counter() - started}


def read_text(config: Config, tokenizer: Tokenizer) -> tuple[Tensor, Tensor]:
    """Shuffled sequences (n, T + 1) to train on, and others to test on, whatever the seed."""
    if config.data:
        rows = common.read_rows(config.data, ["text"], whole=True)
        require("text" in rows[0], f"{config.data}: no column text among {[*rows[0]]}")
        documents = [str(row.get("text") or "") for row in rows]
    else:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        documents = [file.read_text("utf-8") for file in files]
    ids = [np.array(tokenizer.encode(d) + tokenizer.stop_ids[-1:], np.int32) for d in documents]
    stream, T = torch.from_numpy(np.concatenate(ids)), config.max_length
    sequences = stream[: len(stream) // (T + 1) * (T + 1)].view(-1, T + 1)
    order = np.random.default_rng(0).permutation(len(sequences))
    rest = np.random.default_rng(config.seed).permutation(order[config.eval_size :])
    return sequences[rest], sequences[order[: config.eval_size]]


# ---- Sec. 1.2: the laws ------------------------------------------------------------------------


def loss_of_n(N: Number, Nc: Number, aN: Number) -> Number:
    """Eq. 1.1: when neither data nor steps are the limit."""
    return (Nc / N) ** aN


def loss_of_d(D: Number, Dc: Number, aD: Number) -> Number:
    """Eq. 1.2: when the model's size is not the limit."""
    return (Dc / D) ** aD


def loss_of_c(C: Number, Cc: Number, aC: Number) -> Number:
    """Eqs. 1.3 and 3.3: for the best model that the compute can train."""
    return (Cc / C) ** aC


def loss_of_n_d(N: Number, D: Number, Nc: Number, aN: Number, Dc: Number, aD: Number) -> Number:
    """Eq. 1.5. It becomes Eq. 1.1 as D grows, and Eq. 1.2 as N does."""
    return ((Nc / N) ** (aN / aD) + Dc / D) ** aD


def loss_of_n_s(N: Number, S: Number, Nc: Number, aN: Number, Sc: Number, aS: Number) -> Number:
    """Eq. 1.6: a learning curve. S is `least_steps`, as if the batch were very large."""
    return (Nc / N) ** aN + (Sc / S) ** aS


def chinchilla(
    N: Number, D: Number, E: Number, A: Number, alpha: Number, B: Number, beta: Number
) -> Number:
    """Chinchilla's Eq. 2. Unlike Kaplan's laws it has a floor E: the text's own entropy."""
    return E + A / N**alpha + B / D**beta


# ---- Sec. 4: overfitting -----------------------------------------------------------------------


def overfitting(N: Number, D: Number, Nc: float, aN: float, Dc: float, aD: float) -> Number:
    """Eq. 4.3: L(N, D) / L(N, infinity) - 1. It depends only on the ratio N^(aN / aD) / D."""
    return (1 + (N / Nc) ** (aN / aD) * Dc / D) ** aD - 1


def tokens_to_avoid_overfitting(N: Number, Nc: float, aN: float, Dc: float, aD: float) -> Number:
    """Eq. 4.4: the D at which Eq. 4.3 is 0.02, the paper's noise from seed to seed."""
    return (N / Nc) ** (aN / aD) * Dc / (1.02 ** (1 / aD) - 1)


# ---- Sec. 5.1: the critical batch size ---------------------------------------------------------


def steps_to_target(batch: Number, Smin: Number, Emin: Number) -> Number:
    """Eq. 5.1, (S / Smin - 1)(E / Emin - 1) = 1 with E = batch * S, solved for S.

    A small batch saves examples, and a large one steps. Eq. 5.2's compromise is Emin / Smin.
    """
    return Smin + Emin / batch


def critical_batch(L: Number, Bstar: Number, aB: Number) -> Number:
    """Eqs. 1.4 and 5.3: the compromise grows as the loss falls, whatever the model's size."""
    return Bstar / L ** (1 / aB)


def least_steps(S: Number, batch: Number, critical: Number) -> Number:
    """Eq. 5.4: the steps that a far larger batch would have needed."""
    return S / (1 + critical / batch)


def least_flops(C: Number, batch: Number, critical: Number) -> Number:
    """Eq. 5.5: the compute that a far smaller batch would have needed."""
    return C / (1 + batch / critical)


# ---- Sec. 6: spending a budget -----------------------------------------------------------------

PF_DAY = 8.64e19  # FLOPs


def allocation_exponents(aN: float = 0.076, aS: float = 0.76, aB: float = 0.21) -> Row:
    """Eqs. 1.7 and 1.8: the powers of compute by which size, batch and steps should grow."""
    aC = 1 / (1 / aS + 1 / aB + 1 / aN)  # 0.052 from these rounded values; the paper prints 0.054
    return {"params": aC / aN, "batch": aC / aB, "steps": aC / aS}


def papers_plan(C: float) -> Row:
    """Eq. 1.7 as the paper measured it on its own text (Table 6): C is Cmin, S is Smin."""
    days = C / PF_DAY
    return {"params": 1.3e9 * days**0.73, "batch": 2e6 * days**0.24, "steps": 5.4e3 * days**0.03}


def best_split(C: float, constants: Row) -> tuple[float, float]:
    """The N and D with the least loss at 6 N D = C: Chinchilla's Eq. 4, for either L(N, D)."""
    if "E" in constants:
        A, alpha, B, beta = (constants[name] for name in ("A", "alpha", "B", "beta"))
    else:  # the bracket of Eq. 1.5 has the same shape
        alpha = constants["aN"] / constants["aD"]
        A, B, beta = constants["Nc"] ** alpha, constants["Dc"], 1
    N = (alpha * A / (beta * B) * (C / 6) ** beta) ** (1 / (alpha + beta))
    return N, C / (6 * N)


# ---- One fitter for every law: the numerics, which a reader of the paper can skip --------------


class Law(NamedTuple):
    function: Callable[..., Number]
    inputs: list[str]  # the columns that are its first arguments
    paper: dict[str, float | None]  # its constants, in order, with the published values
    output: str = "loss"


LAWS = {
    "L(N)": Law(loss_of_n, ["params"], dict(Nc=8.8e13, aN=0.076)),
    "L(D)": Law(loss_of_d, ["tokens"], dict(Dc=5.4e13, aD=0.095)),
    "L(C)": Law(loss_of_c, ["flops"], dict(Cc=1.6e7 * PF_DAY, aC=0.057)),
    "L(N,D)": Law(
        loss_of_n_d, ["params", "tokens"], dict(Nc=6.4e13, aN=0.076, Dc=1.8e13, aD=0.103)
    ),
    "Chinchilla": Law(
        chinchilla, ["params", "tokens"], dict(E=1.69, A=406.4, alpha=0.34, B=410.7, beta=0.28)
    ),
    "L(N,S)": Law(loss_of_n_s, ["params", "steps"], dict(Nc=6.5e13, aN=0.077, Sc=2.1e3, aS=0.76)),
    "S(B)": Law(steps_to_target, ["batch"], dict(Smin=None, Emin=None), "steps"),
    "Bcrit(L)": Law(critical_batch, ["loss"], dict(Bstar=2.1e8, aB=0.21), "batch"),
}
BOUNDS = dict.fromkeys(["aN", "aD", "aC", "aS", "aB", "alpha", "beta"], (0.005, 3.0))
BOUNDS |= dict(E=(1e-3, 100), A=(1e-2, 1e15), B=(1e-2, 1e15), Smin=(0.1, 1e9), Emin=(0.1, 1e15))
SCALE = 1e-6, 1e99  # the bounds of any other constant
HUBER, STARTS = 1e-3, 200  # Chinchilla's delta, and how many random starts a fit gets


def descend(residuals: Callable, x: Number, counts: Number, bounds: Number) -> tuple[Number, ...]:
    """Levenberg-Marquardt on the Huber loss, from many starts x (starts, P) at once.

    `counts` weighs the `residuals` (starts, runs). Returns each start's end, cost and convergence.
    """

    def cost(x: Number) -> Number:
        r = abs(residuals(x))
        huber = np.where(r < HUBER, r**2 / 2, HUBER * (r - HUBER / 2))
        return np.nan_to_num((counts * huber).sum(1), nan=np.inf, posinf=np.inf)

    eye, damping, costs = np.eye(x.shape[1]), np.ones(len(x)), [cost(x)]
    for _ in range(400):
        r = residuals(x)
        J = np.stack([(residuals(x + 1e-7 * e) - r) / 1e-7 for e in eye], 1)  # (starts, P, runs)
        # Huber's loss is least squares, with less weight on the runs that lie far off.
        weighted = J * (counts * HUBER / np.maximum(abs(r), HUBER))[:, None]
        gradient = (weighted * r[:, None]).sum(2)
        free = np.where(gradient > 0, x > bounds[0], x < bounds[1])  # not pressing on a bound
        H = weighted @ J.transpose(0, 2, 1) * free[:, None] * free[:, :, None]
        H = H + damping[:, None, None] * eye * (H + 1e-9)  # more damping, a more cautious step
        step = np.linalg.solve(np.nan_to_num(H) + 1e-30 * eye, (gradient * free)[..., None])[..., 0]
        trial = np.clip(x - step, *bounds)
        better = (trial_cost := cost(trial)) < costs[-1]
        x = np.where(better[:, None], trial, x)
        costs.append(np.minimum(trial_cost, costs[-1]))
        damping = np.clip(damping * np.where(better, 0.3, 4), 1e-9, 1e9)
    return x, costs[-1], costs[-50] - costs[-1] <= 1e-4 * costs[-1] + 1e-15


@np.errstate(all="ignore")  # a far-off start may overflow: it then costs infinity, and loses
def fit(law: Law, runs: Sequence[Row], bootstrap: int = 0, seed: int = 0) -> Row:
    """Fit in float64, on the logs of the loss and of the constants. Heed any "problem"."""
    names, needed = list(law.paper), 3 if "E" in law.paper else 2
    inputs = [np.array([run[column] for run in runs], float) for column in law.inputs]
    for column, values in zip(law.inputs, inputs, strict=True):
        if len(set(values)) < needed or values.max() < 1.2 * values.min():
            return {"problem": f"it needs {needed} different values of {column}"}
    if len(set(zip(*inputs, strict=True))) <= len(names):
        return {"problem": f"its {len(names)} constants need more than {len(names)} different runs"}
    targets, rng = np.log([float(run[law.output]) for run in runs]), np.random.default_rng(seed)
    bounds = np.log([BOUNDS.get(name, SCALE) for name in names]).T  # (2, P)

    def residuals(x: Number) -> Number:
        return np.log(law.function(*inputs, *np.exp(x.T[:, :, None]))) - targets

    starts = rng.uniform(bounds[0], np.minimum(bounds[1], 40), (STARTS, len(names)))
    ends, costs, settled = descend(residuals, starts, 1, bounds)
    best, problem = ends[costs.argmin()], None if settled[costs.argmin()] else "it did not converge"
    if stuck := [n for n, x in zip(names, abs(bounds - best).min(0), strict=True) if x < 1e-3]:
        problem = f"{' and '.join(stuck)} ended on a bound, so these runs cannot find it"
    if len(inputs) == 2 and abs(np.corrcoef(np.log(inputs))[0, 1]) > 0.999:
        problem = f"{' and '.join(law.inputs)} move in step, so their effects cannot be told apart"
    result: Row = {"constants": dict(zip(names, np.exp(best).tolist(), strict=True))}
    result |= {"problem": problem, "runs": len(runs), "error": abs(residuals(best[None])).mean()}
    if bootstrap and not problem and len(runs) >= 3 * len(names):  # fewer give false confidence
        counts = rng.multinomial(len(runs), [1 / len(runs)] * len(runs), bootstrap)
        ends, _, _ = descend(residuals, np.tile(best, (bootstrap, 1)), counts, bounds)
        result["resampled"] = np.exp(ends).tolist()
        intervals = np.exp(np.percentile(ends, [2.5, 97.5], axis=0)).T.tolist()
        result["intervals"] = dict(zip(names, intervals, strict=True))
    return result


def frontier(runs: Sequence[Row], column: str) -> list[Row]:
    """The runs that beat all with no more of `column`: those that little else is holding back."""
    best: list[Row] = []
    for run in sorted(runs, key=lambda run: (run[column], run["loss"])):
        if not best or run["loss"] < best[-1]["loss"]:
            best.append(run)
    return best


def span(interval: Sequence[float] | None) -> str:
    return f"95%: {interval[0]:.4g} to {interval[1]:.4g}" if interval else "no interval"


def fit_all(runs: list[Row], config: Config) -> Row:
    """Fit and print each law that a table of N, D and loss can give."""
    fits = {}
    for name in "L(N)", "L(D)", "L(C)", "L(N,D)", "Chinchilla":
        law = LAWS[name]
        chosen = frontier(runs, *law.inputs) if len(law.inputs) == 1 else runs
        fits[name] = found = fit(law, chosen, config.bootstrap, config.seed)
        if found["problem"]:
            say(f"\n{name} is not fitted: {found['problem']}")
            continue
        say(f"\n{name} on {len(chosen)} runs, which it misses by {found['error']:.2%} on average")
        for key, value in found["constants"].items():
            interval = span(found.get("intervals", {}).get(key))
            say(f"  {key:<6}{value:<11.4g}published {law.paper[key]:<10.3g}{interval}")
    return fits


def predict(N: float, D: float, runs: list[Row], fits: Row) -> Row:
    """Each sound L(N, D)'s answer, and how far out it lies. "loss" is Chinchilla's, if sound."""
    point: Row = {"params": N, "tokens": D, "flops": count_flops(N, D)}
    reach = {key: value / max(run[key] for run in runs) for key, value in point.items()}
    multiples = ", ".join(f"{value:.3g} x the {key}" for key, value in reach.items())
    say(f"\nN = {N:.3g}, D = {D:.3g}. Against the most that was fitted: {multiples}")
    for name in "L(N,D)", "Chinchilla":
        if not fits[name]["problem"]:
            point[name] = point["loss"] = LAWS[name].function(N, D, **fits[name]["constants"])
            others = [LAWS[name].function(N, D, *x) for x in fits[name].get("resampled", [])]
            interval = span(np.percentile(others, [2.5, 97.5]).tolist() if others else None)
            say(f"  {name} predicts a loss of {point[name]:.4f}  ({interval})")
    if "loss" not in point and not fits["L(C)"]["problem"]:
        point["loss"] = point["L(C)"] = loss_of_c(point["flops"], **fits["L(C)"]["constants"])
        say(f"  L(C) predicts {point['loss']:.4f}, but only if N and D grow as in the fitted runs")
    if not fits["L(N,D)"]["problem"]:
        point["overfitting"] = overfitting(N, D, **fits["L(N,D)"]["constants"])
        say(f"  By Eq. 4.3, L(N,D) is {point['overfitting']:.1%} above L(N, unlimited data)")
    return point | {"reach": reach}


def plan(C: float, runs: list[Row], fits: Row) -> Row:
    plans = {"paper": papers_plan(C)}
    figures = ", ".join(f"{key} {value:.3g}" for key, value in plans["paper"].items())
    say(f"\nFor {C:.3g} FLOPs, Eq. 1.7 with the paper's own constants gives {figures}")
    for name in "L(N,D)", "Chinchilla":
        if not fits[name]["problem"]:
            say(f"\nThe best split under our fit of {name}:")
            plans[name] = predict(*best_split(C, fits[name]["constants"]), runs, fits)
    return plans


# ---- Tables of finished runs -------------------------------------------------------------------

COLUMNS = {
    "params": ["params", "parameters", "model size", "n"],
    "tokens": ["tokens", "training tokens"],
    "flops": ["flops", "flop", "training flops", "training flop", "compute", "c"],
    "loss": ["loss", "test loss", "val loss", "val_loss", "eval_loss"],
}
SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}


def parse_number(cell: object, is_count: bool = True) -> float:
    """2e10, 1.3B, 125 M, 1,000,000, or 3,25 with a decimal comma. A doubtful one is refused."""
    text = re.sub(r"[\s_]", "", str(cell).lower())
    if is_count and isinstance(cell, str):
        doubtful = re.fullmatch(r"\d{1,3}(\.\d{3}|,\d{3}[a-z].*)", text)
        require(not doubtful, f"{cell!r} may have a decimal mark or a thousands mark")
        text = text.replace(",", "") if re.fullmatch(r"\d{1,3}(,\d{3})+(\.\d+)?", text) else text
    found = re.fullmatch(r"([+-]?\d*[.,]?\d+(?:e[+-]?\d+)?)([kmbgt]?)", text)
    if not found or (found[2] and not is_count):
        raise common.UserError(f"{cell!r} is not a finite number")
    value = float(found[1].replace(",", ".")) * SUFFIXES[found[2]]
    require(0 < value < 1e100, f"{cell!r} is not positive and finite")
    require(value >= 100 or not is_count, f"{cell!r} is too few: give the whole count, as in 125M")
    return value


def read_table(config: Config) -> list[Row]:
    given = {key: getattr(config, f"{key}_column") for key in COLUMNS}
    names = {key: [given[key].strip().lower()] if given[key] else COLUMNS[key] for key in COLUMNS}
    rows = common.read_rows(str(config.table), [name for key in names for name in names[key]])
    rows = [row for row in rows if str([*row.values()][0]).strip().lower() != "total"]
    header = [*dict.fromkeys(name for row in rows for name in row)]
    found = {key: next((name for name in names[key] if name in header), "") for key in names}
    for key in COLUMNS:
        optional = key == "flops" or (key == "tokens" and found["flops"])
        known = found[key] or (optional and not given[key])
        require(known, f"{config.table}: set --{key}-column to one of {header}")
    runs, mistakes = [], []
    for number, row in enumerate(rows, 1):
        cells, run = {key: row.get(name) for key, name in found.items() if name}, {}
        amount = "flops" if found["flops"] and cells.get("tokens") in (None, "") else "tokens"
        for key in "params", amount, "loss":
            try:
                run[key] = parse_number(cells[key], is_count=key != "loss")
            except common.UserError as error:
                mistakes.append(f"row {number}, {found[key]}: {error}")
        runs.append(run)
    more = f"; and {len(mistakes) - 10} more" if len(mistakes) > 10 else ""
    require(not mistakes, f"{config.table}: {'; '.join(mistakes[:10])}{more}")
    for run in runs:  # C = 6 N D gives whichever was not read
        run.setdefault("tokens", run.get("flops", 0) / (6 * run["params"]))
        run["flops"] = count_flops(run["params"], run["tokens"])
        require(run["tokens"] >= 100, f"{config.table}: {found['flops']} is too small to be FLOPs")
    say(f"The first of {len(runs)} runs: " + ", ".join(f"{k} {v:.4g}" for k, v in runs[0].items()))
    return runs


def write_table(runs: list[Row], path: Path) -> None:
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([[*COLUMNS], *([run[key] for key in COLUMNS] for run in runs)])


def plot(runs: list[Row], fits: Row, checked: Row, path: Path) -> None:
    """Fig. 1. Dark points are the frontier that the line was fitted to; the star was not fitted."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.5), layout="constrained")
    for i, name in enumerate(["L(C)", "L(D)", "L(N)"], 1):
        [column] = LAWS[name].inputs
        axes = figure.add_subplot(1, 3, i, xlabel=column, ylabel="test loss", title=name)
        groups = [(runs, ".", "0.7"), (frontier(runs, column), "o", "C0")]
        for points, mark, colour in [*groups, ([checked] if checked else [], "*", "C3")]:
            axes.loglog([p[column] for p in points], [p["loss"] for p in points], mark, c=colour)
        if not fits[name]["problem"]:
            x = np.array(axes.get_xlim())
            axes.loglog(x, LAWS[name].function(x, **fits[name]["constants"]), "C1")
        axes.yaxis.set_minor_formatter("{x:g}")
    figure.savefig(path, dpi=120)


# ---- Sweep, fit, predict, check ----------------------------------------------------------------


class Sweep:
    """The ladder of runs, and the larger one that checks the fit. Each run is one rank's work."""

    def __init__(self, config: Config, device: torch.device, out: common.OutputFolder) -> None:
        self.config, self.device, self.out = config, device, out
        name = config.tokenizer
        self.tokenizer = common.load(name)[1] if name else common.byte_tokenizer()
        with blame("--tokens"):
            ladder = set(product(config.widths, map(parse_number, config.tokens)))
        self.ladder = sorted(ladder, key=lambda run: (run[0] ** 2 * run[1], run))  # cheapest first
        # The larger run grows about equally in N and D, and N goes as the square of the width.
        (width, tokens), factor = self.ladder[-1], config.check_factor
        wider = 8 * math.ceil(width * factor**0.25 / 8)
        self.larger = wider, tokens * factor * (width / wider) ** 2 if factor else 0

        self.text, self.test = read_text(config, self.tokenizer)
        need = max(tokens, self.larger[1])
        have = len(self.text) // config.batch_size * config.batch_size * config.max_length
        advice = f"the text leaves {have:,}: bring more, or lower --tokens or --eval-size"
        require(have >= need, f"a run needs {need:,.0f} tokens, and {advice}")

    def model(self, width: int) -> Transformer:
        model = make_model(self.tokenizer.vocab_size, width, self.config.layers, self.config.seed)
        return common.place(model, None, self.config).to(self.device)

    def run(self, jobs: list[tuple[int, float]]) -> list[Row]:
        """Train the jobs that the log does not hold yet, one a rank at a time."""

        def work(chunk: Sequence[tuple[int, float]]) -> list[Row]:
            [(width, tokens)] = chunk
            run = train_one(model := self.model(width), tokens, self.text, self.test, self.config)
            if (width, tokens) == jobs[-1]:
                common.save(model, self.tokenizer, self.out.path / "model")
            return [run]

        out, ranks = self.out, dist.get_world_size() if dist.is_initialized() else 1
        for start in tqdm(range(len(out.history), len(jobs), ranks), disable=common.rank() > 0):
            for run in common.share_out(work, jobs[start : start + ranks]):
                out.log({"step": len(out.history) + 1} | run)
                say("N {params:>11,}   D {tokens:>13,}   loss {loss:.4f}".format(**run))
            out.save()
            if common.rank() == 0:
                write_table(out.history, out.path / "runs.csv")
        return out.history[: len(jobs)]


def train(config: Config) -> Row:
    """Sweep or read the runs, fit the laws, and predict. Returns a summary."""
    wanted, budget = check(config)
    device = common.pick_device(config.device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():  # from torchrun
        dist.init_process_group("gloo", timeout=timedelta(days=7))  # ranks wait for whole runs
    out = common.OutputFolder(config, "scaling")
    out.MUTABLE += "|predict|budget|bootstrap|drop_highest"  # a finished sweep can be asked more
    sweep = None if config.table else Sweep(config, device, out)
    runs: list = sweep.ladder if sweep else read_table(config)
    require(config.drop_highest < len(runs), f"--drop-highest leaves none of the {len(runs)} runs")
    out.start(config)
    runs = sweep.run(runs) if sweep else runs
    runs = sorted(runs, key=lambda run: run["loss"])[: len(runs) - config.drop_highest]

    fits, checked = fit_all(runs, config), {}
    if sweep and config.check_factor:  # the prediction is printed before the run exists
        (width, tokens), batch = sweep.larger, config.batch_size * config.max_length
        N, D = count_params(sweep.model(width)), batch * math.ceil(tokens / batch)
        expected = predict(N, D, runs, fits)
        checked = sweep.run([*sweep.ladder, sweep.larger])[-1] | {"predicted": expected}
        for name in [name for name in fits if name in expected]:
            say(f"  {name} was off by {expected[name] / checked['loss'] - 1:+.1%}")
    results: Row = {"check": checked, "predictions": [predict(*run, runs, fits) for run in wanted]}
    results["plans"] = plan(budget, runs, fits) if budget else {}

    if common.rank() == 0:
        plot(runs, fits, checked, out.path / "curves.png")
    laws = {name: {k: v for k, v in fits[name].items() if k != "resampled"} for name in fits}
    usual = laws["Chinchilla"].get("constants", {}) | {"problem": laws["Chinchilla"]["problem"]}
    return out.finish({}, {}, fit=usual, laws=laws, **results)


def check(config: Config) -> tuple[list[tuple[float, float]], float | None]:
    """Refuse flags that cannot work, and read --predict and --budget."""
    require(not (config.table and config.data), "choose one of --table and --data")
    sound = config.widths and all(width > 0 and width % 8 == 0 for width in config.widths)
    require(sound and config.tokens, "--widths needs multiples of 8, and --tokens a count or more")
    require(not 0 < config.check_factor < 1.5, "--check-factor must be 0, or at least 1.5")
    may_be_zero = ["check_factor", "drop_highest", "bootstrap", "seed"]
    for key, value in vars(config).items():
        if type(value) in (int, float) and not (value == 0 and key in may_be_zero):
            require(0 < value < math.inf, f"--{key.replace('_', '-')} cannot be {value}")
    require(len(config.predict) % 2 == 0, "--predict takes pairs: N, then D")
    with blame("--predict"):
        counts = [parse_number(cell) for cell in config.predict]
    with blame("--budget"):
        budget = parse_number(config.budget) if config.budget else None
    return list(zip(counts[::2], counts[1::2], strict=True)), budget


if __name__ == "__main__":
    common.launch(train, Config)
