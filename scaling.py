"""Scaling Laws for Neural Language Models. Kaplan et al. (arXiv:2001.08361).

Test loss falls as a power of model size N, of data D and of compute C. So a sweep of small runs
can tell what a large one will do, and how a budget is best split between N and D.

    torchrun scaling.py                    # the demo: sweep, fit, predict a larger run, and check
    torchrun --nproc-per-node 8 scaling.py --data my.txt --widths 64 128 256 --tokens 10M 30M 90M
    python scaling.py --table runs.csv --budget 1e21 --predict 7B 2T       # trains nothing

    Sec. 2.1          N, and C = 6 N D             count_params, count_flops
    Eqs. 1.1-1.6      the laws                     loss_of_n to loss_of_n_d, loss_of_n_s, fit
    Eqs. 4.3, 4.4     overfitting                  overfitting, tokens_to_avoid_overfitting
    Eqs. 5.1-5.5      the critical batch size      steps_to_target to least_flops
    Eqs. 1.7, 1.8     spending a budget            allocation_exponents, papers_plan
    Secs. 2.2, 3      the runs                     train_one, scaling

Chinchilla's form (arXiv:2203.15556) is fitted too, since people now plan with it: see best_split.

Where we differ from the paper:
- D counts tokens seen once, as in Chinchilla. The paper's D is reused until early stopping.
- The model is Llama's. Warm-up and learning rate follow its size, and decay ends with each run.
  The optimizer is AdamW, and the gradient's norm is clipped to 1.
- L(C) is at one batch size (Eq. 3.3), and L(N) is at the most data tried, short of convergence.
- Chinchilla's form gets Kaplan's N too, though Chinchilla's own N counts the embeddings.
- The sweep fits Eqs. 1.1-1.3 and 1.5. The laws of steps and batch size are here, but not measured.
- The fit is Chinchilla's: a Huber loss on log L. The paper does not say how it fitted.

Shapes: B sequences of T tokens; a fit has K starts, P constants and R runs.
"""

import math
import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import common
from common import Files, Free, Positive, Row, Run, Source, Tokenizer, Transformer

Number = Any  # a float, or a numpy array of them: the laws take either


@dataclass
class Config(common.RunFlags):
    """Fit scaling laws to a sweep, or to a table of finished runs. Counts may be typed as 1.3B."""

    data: Source = None  # text to sweep on; None is the Python standard library's source
    _: KW_ONLY
    widths: tuple[int, ...] = (8, 16, 24, 40, 64)  # the models' widths, in multiples of 8
    tokens: tuple[str, ...] = ("100k", "200k", "400k", "800k")  # each width trains on each of these
    layers: Positive[int] = 2  # the depth of every model
    max_length: int = 64  # tokens per sequence
    batch_size: Positive[int] = 16  # sequences per step
    micro_batch_size: Free[Positive[int]] = 16  # sequences in one forward pass
    learning_rate: Positive[float] = 0.3  # divided by the width: wider models need smaller steps
    dtype: Literal["float32", "bfloat16"] = "float32"  # of matrix products; weights stay fp32
    eval_size: Positive[int] = 1024  # held-out sequences
    check_factor: float = 3.5  # test the fit on a run with this many times the compute; 0 skips

    drop_highest: Free[int] = 0  # leave out this many runs, those with the highest loss
    predict: Free[tuple[str, ...]] = ()  # N D [N D ...]: the runs whose loss you want to know
    budget: Free[str] | None = None  # FLOPs, to split between N and D
    bootstrap: Free[int] = 200  # resamplings of the runs, for the 95% intervals

    # Only `train` reads these.
    tokenizer: Source = None  # a model whose tokenizer to use; None makes each byte a token
    table: Source = None  # a file of finished runs, to fit in place of a sweep
    params_column: Files[str] | None = None  # the table's column for N, if its name is unusual
    tokens_column: Files[str] | None = None  # its column for D; the table needs D or C
    flops_column: Files[str] | None = None  # its column for C, in FLOPs
    loss_column: Files[str] | None = None  # its column for held-out loss, in nats or bits per token
    save_steps: int = 1  # save every so many runs of the sweep

    def check(self) -> None:
        multiples = [width > 0 and width % 8 == 0 for width in self.widths]
        common.require(multiples and all(multiples), "--widths needs multiples of 8")
        common.require(not (self.table and self.data), "choose one of --table and --data")
        common.require(self.tokens, "--tokens needs at least one count")
        common.require(not 0 < self.check_factor < 1.5, "--check-factor must be 0, or at least 1.5")
        common.require(len(self.predict) % 2 == 0, "--predict takes pairs: N, then D")
        common.require(not self.eval_steps, "--eval-steps: each run is evaluated once, at its end")


# ---- Secs. 2.1 and 1.2: what is counted, and the laws ------------------------------------------


def count_params(model: Transformer) -> int:
    """N leaves out the embeddings and the head. Only then do all shapes fall on one line."""
    return sum(p.numel() for part in (model.layers, model.norm) for p in part.parameters())


def count_flops(N: Number, D: Number) -> Number:
    """A weight is multiplied and added once per token going forward, and twice going backward."""
    return 6 * N * D


def loss_of_n(N: Number, Nc: Number, aN: Number) -> Number:
    """Eq. 1.1: when neither data nor steps are the limit. aN is the paper's alpha_N."""
    return (Nc / N) ** aN


def loss_of_d(D: Number, Dc: Number, aD: Number) -> Number:
    """Eq. 1.2: when the model's size is not the limit."""
    return (Dc / D) ** aD


def loss_of_c(C: Number, Cc: Number, aC: Number) -> Number:
    """Eqs. 1.3 and 3.3: for the best model that the compute can train."""
    return (Cc / C) ** aC


def loss_of_n_d(N: Number, D: Number, Nc: Number, aN: Number, Dc: Number, aD: Number) -> Number:
    """Eq. 1.5. It becomes Eq. 1.1 as D grows, and Eq. 1.2 as N does."""
    size_term = (Nc / N) ** (aN / aD)
    data_term = Dc / D
    return (size_term + data_term) ** aD


def chinchilla(
    N: Number, D: Number, E: Number, A: Number, alpha: Number, B: Number, beta: Number
) -> Number:
    """Chinchilla's Eq. 2. Unlike Kaplan's laws it has a floor E: the text's own entropy.

    A and B are only fitted constants: this B is not a batch size.
    """
    return E + A / N**alpha + B / D**beta


# ---- Secs. 4 and 6: overfitting, and spending a budget -----------------------------------------


def overfitting(N: Number, D: Number, Nc: float, aN: float, Dc: float, aD: float) -> Number:
    """Eq. 4.3: L(N, D) / L(N, infinity) - 1. It depends only on the ratio N^(aN / aD) / D."""
    ratio = (N / Nc) ** (aN / aD) * Dc / D  # Eq. 1.5's data term over its size term
    return (1 + ratio) ** aD - 1


PF_DAY = 8.64e19  # FLOPs in a petaflop/s-day, the paper's unit of compute


def papers_plan(C: float) -> Row:
    """Eq. 1.7 as the paper measured it on its own text (Table 6): C is Cmin, S is Smin."""
    days = C / PF_DAY
    return {
        "params": 1.3e9 * days**0.73,  # nearly all new compute should go to a larger model
        "batch": 2e6 * days**0.24,  # in tokens
        "steps": 5.4e3 * days**0.03,
    }


def best_split(C: float, constants: Row) -> tuple[float, float]:
    """The N and D that minimise A / N^alpha + B / D^beta at 6 N D = C: Chinchilla's Eq. 4."""
    if "E" in constants:
        A, alpha = constants["A"], constants["alpha"]
        B, beta = constants["B"], constants["beta"]
    else:  # Kaplan's L(N, D): the bracket of Eq. 1.5 has the same shape
        alpha = constants["aN"] / constants["aD"]
        A = constants["Nc"] ** alpha
        B, beta = constants["Dc"], 1

    # At the minimum, 1% more N gains just what 1% less D loses: alpha A/N^alpha = beta B/D^beta.
    balance = alpha * A / (beta * B)
    N = (balance * (C / 6) ** beta) ** (1 / (alpha + beta))
    return N, C / (6 * N)


# ---- Secs. 2.2 and 3: one run, and the experiment ----------------------------------------------


def sequence_loss(model: Transformer, ids: Tensor) -> Tensor:
    """L: the next-token loss on `ids` (B, T + 1), in nats per token."""
    ids = ids.to(model.device, torch.long)
    states = model(ids[:, :-1]).flatten(0, 1)  # (B * T, width)
    targets = ids[:, 1:].flatten()  # (B * T,)
    return -common.token_logps(model, states, targets).mean()


def train_one(model: Transformer, tokens: float, text: Tensor, test: Tensor, config: Config) -> Row:
    """Train on the first `tokens` of `text` (sequences, T + 1). Returns one point for the fits."""
    started = time.perf_counter()
    batch_tokens = config.batch_size * config.max_length
    steps = math.ceil(tokens / batch_tokens)
    N = count_params(model)
    D = steps * batch_tokens

    # A law measures the recipe as well as the model, so the recipe must suit every size. A long
    # fixed warm-up handicaps small models (arXiv:2406.19146), so ours lasts N tokens.
    width = model.config.hidden_size
    peak = config.learning_rate / width
    warmup = max(20, N / batch_tokens)  # in steps: at least 20,
    warmup = min(warmup, steps / 5)  # but never more than a fifth of the run
    optimizer = common.make_optimizer(model)

    batches = text[: steps * config.batch_size].split(config.batch_size)  # no token comes twice
    for step, batch in enumerate(batches, 1):
        for micro in batch.split(config.micro_batch_size):
            loss = sequence_loss(model, micro) * len(micro) / len(batch)
            loss.backward()

        # As in Chinchilla, the learning rate decays to a tenth just as this run ends.
        fraction = common.warm_up(step, warmup) * common.cosine(step / steps, floor=0.1)
        common.take_step(optimizer, fraction * peak, alone=True)  # each rank has a run of its own

    L = held_out_loss(model, test, 4 * config.micro_batch_size)
    common.require(math.isfinite(L), f"width {width} diverged: try a lower --learning-rate")
    return {
        "params": N,
        "tokens": D,
        "flops": count_flops(N, D),
        "loss": L,
        "width": width,
        "learning_rate": peak,
        "step_time": time.perf_counter() - started,  # in the log, a step is a whole run
    }


def scaling(ids: np.ndarray, tokenizer: Tokenizer, config: Config, run: Run) -> Row:
    """Sweep on one long text, fit the laws, and predict. Returns the fits and the predictions."""
    common.join_ranks(config.device, PATIENCE)
    config = run.configure(config, {}, nn.Module())  # no default depends on a model

    # 1. Get (N, D, loss) for a ladder of small runs, and for a larger one that the fits never see.
    ladder, larger = plan_sweep(config)
    count = len(ladder)
    common.require(config.drop_highest < count, f"--drop-highest leaves none of the {count} runs")
    points = sweep([*ladder, *larger], ids, tokenizer, config, run)

    # 2. Fit the laws to the ladder, test them on the larger run, and use them.
    return analyse(points[:count], config, *points[count:])


def analyse(runs: list[Row], config: Config, larger: Row | None = None) -> Row:
    """Fit the laws to `runs`, test them on a `larger` one, and answer --predict and --budget."""
    count = len(runs)
    common.require(config.drop_highest < count, f"--drop-highest leaves none of the {count} runs")
    runs = sorted(runs, key=lambda run: run["loss"])[: count - config.drop_highest]
    fits = fit_all(runs, config)

    checked: Row = {}
    if larger:
        predicted = predict(larger["params"], larger["tokens"], runs, fits)
        common.say(f"  The run itself reached {larger['loss']:.4f}")
        for name in fits:
            if name in predicted:
                common.say(f"  {name} was off by {predicted[name] / larger['loss'] - 1:+.1%}")
        checked = larger | {"predicted": predicted}

    counts = [count_of(text) for text in config.predict]
    wanted = zip(counts[::2], counts[1::2], strict=True)
    predictions = [predict(N, D, runs, fits) for N, D in wanted]
    plans = plan(count_of(config.budget), runs, fits) if config.budget else {}
    return dict(runs=runs, laws=fits, check=checked, predictions=predictions, plans=plans)


def count_of(text: str) -> float:
    """A count as it is typed: 2e10, 100k or 1.3B."""
    suffixes = {"k": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}
    return float(text[:-1]) * suffixes[text[-1]] if text[-1] in suffixes else float(text)


# ---- The sweep ----------------------------------------------------------------------------------

Rung = tuple[int, float]  # a run to train: its model's width, and its tokens
PATIENCE = timedelta(days=7)  # a rank may have to wait for the whole of another's run


def plan_sweep(config: Config) -> tuple[list[Rung], list[Rung]]:
    """The ladder of runs, and the larger run that checks the fit, if there is one."""
    # Every width on every amount of text, cheapest first. N goes as the square of the width.
    rungs = set(product(config.widths, map(count_of, config.tokens)))
    ladder = sorted(rungs, key=lambda rung: (rung[0] ** 2 * rung[1], rung))
    if not config.check_factor:
        return ladder, []

    # The larger run grows about equally in N and D, so its width grows by the fourth root, to a
    # multiple of 8. Its tokens make up the rest.
    width, tokens = ladder[-1]
    wider = 8 * math.ceil(width * config.check_factor**0.25 / 8)
    return ladder, [(wider, tokens * config.check_factor * (width / wider) ** 2)]


def sweep(
    rungs: list[Rung], ids: np.ndarray, tokenizer: Tokenizer, config: Config, run: Run
) -> list[Row]:
    """Train a model for each rung. A step of `run` is one of them, and each is one rank's work."""
    text, test = split_text(ids, max(tokens for _, tokens in rungs), config)

    def train_mine(mine: Sequence[Rung]) -> list[tuple[Row, Transformer | None]]:
        [(width, tokens)] = mine
        model = make_model(tokenizer.vocab_size, width, config.layers, config.seed)
        point = train_one(run.place(model, alone=True), tokens, text, test, config)
        is_last = (width, tokens) == rungs[-1]  # only that model is kept
        return [(point, model.cpu() if is_last else None)]

    finished: list = []
    for step in run.steps(len(rungs), evaluate=lambda: {}, show=["params", "tokens", "loss"]):
        if not finished:  # the ranks train the next few side by side
            finished = common.divide(train_mine, rungs[step - 1 :][: common.world_size()])
        point, model = finished.pop(0)
        run.log(point)
        if model:
            run.save_model(model, tokenizer)
    return run.history


def split_text(ids: np.ndarray, need: float, config: Config) -> tuple[Tensor, Tensor]:
    """Shuffled sequences (n, T + 1): `need` tokens to train on, and those to test on."""
    width = config.max_length + 1
    sequences = ids[: len(ids) // width * width].reshape(-1, width)
    order = np.random.default_rng(0).permutation(len(sequences))  # one test set for every seed
    test = order[: config.eval_size]
    train = np.random.default_rng(config.seed).permutation(order[config.eval_size :])

    batch_tokens = config.batch_size * config.max_length
    have = len(train) // config.batch_size * batch_tokens
    advice = f"the text has {have:,}: use more text, or lower --tokens or --eval-size"
    common.require(have >= need, f"a run needs {need:,.0f} tokens, and {advice}")
    train = train[: math.ceil(need / batch_tokens) * config.batch_size]
    text, held_out = (torch.from_numpy(sequences[rows].astype(np.int32)) for rows in (train, test))
    return text, held_out


def make_model(vocab_size: int, width: int, layers: int, seed: int) -> Transformer:
    """About 12 * layers * width^2 weights (Eq. 2.1): SwiGLU has 3 matrices of 8/3 the width."""
    head_dim = 8
    for size in (16, 32, 64):  # the widest heads of which there are at least four
        if width % size == 0 and width // size >= 4:
            head_dim = size
    shape = common.ModelConfig(
        vocab_size,
        hidden_size=width,
        intermediate_size=8 * width // 3,
        num_hidden_layers=layers,
        num_attention_heads=width // head_dim,
    )
    torch.manual_seed(seed)
    return Transformer(shape)


@torch.no_grad()
def held_out_loss(model: Transformer, test: Tensor, size: int) -> float:
    sums = [sequence_loss(model, ids).item() * len(ids) for ids in test.split(size)]
    return sum(sums) / len(test)


# ---- Secs. 4 to 6: the paper's other laws, for your own use. The sweep calls none of them ------

# Here a batch is counted in tokens, and the paper's E is the tokens read, not Chinchilla's floor.


def loss_of_n_s(N: Number, S: Number, Nc: Number, aN: Number, Sc: Number, aS: Number) -> Number:
    """Eq. 1.6: a learning curve. S is `least_steps`, as if the batch were very large."""
    return (Nc / N) ** aN + (Sc / S) ** aS


def tokens_to_avoid_overfitting(N: Number, Nc: float, aN: float, Dc: float, aD: float) -> Number:
    """Eq. 4.4: the D at which Eq. 4.3 is 0.02, the paper's noise from seed to seed."""
    ratio = 1.02 ** (1 / aD) - 1  # as in `overfitting`
    return (N / Nc) ** (aN / aD) * Dc / ratio


def steps_to_target(batch: Number, Smin: Number, Emin: Number) -> Number:
    """Eq. 5.1, (S / Smin - 1)(E / Emin - 1) = 1 with E = batch * S, solved for S.

    A small batch saves data, and a large one steps. The critical batch is Emin / Smin (Eq. 5.2).
    """
    return Smin + Emin / batch


def critical_batch(L: Number, Bstar: Number, aB: Number) -> Number:
    """Eqs. 1.4 and 5.3: the critical batch grows as the loss falls, at any model size."""
    return Bstar / L ** (1 / aB)


def least_steps(S: Number, batch: Number, critical: Number) -> Number:
    """Eq. 5.4: the steps that a far larger batch would have needed."""
    return S / (1 + critical / batch)


def least_flops(C: Number, batch: Number, critical: Number) -> Number:
    """Eq. 5.5: the compute that a far smaller batch would have needed."""
    return C / (1 + batch / critical)


def allocation_exponents(aN: float = 0.076, aS: float = 0.76, aB: float = 0.21) -> Row:
    """Eqs. 1.7 and 1.8: the powers of compute by which size, batch and steps should grow."""
    aC = 1 / (1 / aS + 1 / aB + 1 / aN)  # 0.052 from these rounded values; the paper prints 0.054
    return {"params": aC / aN, "batch": aC / aB, "steps": aC / aS}


# ---- Fitting a law -----------------------------------------------------------------------------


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
# A constant that ends on one of its bounds is one that the runs do not decide.
BOUNDS = dict.fromkeys(["aN", "aD", "aC", "aS", "aB", "alpha", "beta"], (0.005, 3.0))
BOUNDS |= dict(E=(1e-3, 100), A=(1e-2, 1e15), B=(1e-2, 1e15))
BOUNDS |= dict(Smin=(0.1, 1e9), Emin=(0.1, 1e15))
SCALE = (1e-6, 1e99)  # the bounds of any other constant
HUBER = 1e-3  # Chinchilla's delta: a run that misses by more counts linearly, and not squared
STARTS = 200  # a fit has local minima, so it starts from this many random points


def fit_all(runs: list[Row], config: Config) -> Row:
    """Fit and print each law that a table of N, D and loss can give."""
    fits = {}
    for name in ["L(N)", "L(D)", "L(C)", "L(N,D)", "Chinchilla"]:
        law = LAWS[name]
        # A law of one variable holds only where the others are not the limit (Sec. 1.2).
        chosen = frontier(runs, law.inputs[0]) if len(law.inputs) == 1 else runs
        fits[name] = fit(law, chosen, config.bootstrap, config.seed)
        say_fit(name, fits[name], law.paper)
    return fits


def say_fit(name: str, found: Row, published: Row) -> None:
    """Print a law's fitted constants beside the published ones, or why there are none."""
    if found["problem"]:
        common.say(f"\n{name} is not fitted: {found['problem']}")
        return
    common.say(f"\n{name} on {found['runs']} runs, with a mean error of {found['error']:.2%}")
    intervals = found.get("intervals", {})
    for key, value in found["constants"].items():
        interval = span(intervals.get(key))
        common.say(f"  {key:<6}{value:<11.4g}published {published[key]:<10.3g}{interval}")


def span(interval: Sequence[float] | None) -> str:
    if not interval:
        return "no interval"
    return f"95%: {interval[0]:.4g} to {interval[1]:.4g}"


def frontier(runs: Sequence[Row], column: str) -> list[Row]:
    """The runs with a lower loss than every other run that has as much `column` or less."""
    best: list[Row] = []
    for run in sorted(runs, key=lambda run: (run[column], run["loss"])):
        if not best or run["loss"] < best[-1]["loss"]:
            best.append(run)
    return best


@np.errstate(all="ignore")  # a far-off start may overflow: it then costs infinity, and loses
def fit(law: Law, runs: Sequence[Row], bootstrap: int = 0, seed: int = 0) -> Row:
    """Chinchilla's Eq. 3, in float64, on the logs of the constants. Heed any "problem"."""
    names = list(law.paper)
    inputs = [np.array([run[column] for run in runs], float) for column in law.inputs]  # (R,) each
    problem = too_few_runs(law, inputs)
    if problem:
        return {"problem": problem}
    log_targets = np.log([float(run[law.output]) for run in runs])  # (R,)

    def residuals(x: Number) -> Number:  # (K, P) -> (K, R)
        constants = np.exp(x.T[:, :, None])  # (P, K, 1)
        return np.log(law.function(*inputs, *constants)) - log_targets

    rng = np.random.default_rng(seed)
    bounds = np.log([BOUNDS.get(name, SCALE) for name in names]).T  # (2, P)
    highest = np.minimum(bounds[1], 40)  # no constant starts above e^40, about 2e17
    starts = rng.uniform(bounds[0], highest, (STARTS, len(names)))  # (K, P)
    ends, costs, converged = descend(residuals, starts, counts=1, bounds=bounds)  # each run once
    best = ends[costs.argmin()]  # (P,)

    # Even the best end may mean nothing, for one of three reasons.
    to_bound = abs(bounds - best).min(0)  # (P,)
    stuck = [name for name, gap in zip(names, to_bound, strict=True) if gap < 1e-3]
    if len(inputs) == 2 and abs(np.corrcoef(np.log(inputs))[0, 1]) > 0.999:
        problem = f"{' and '.join(law.inputs)} grow together, so the fit cannot separate them"
    elif stuck:
        problem = f"{' and '.join(stuck)} ended on a bound: these runs do not determine the fit"
    elif not converged[costs.argmin()]:
        problem = "it did not converge"
    found: Row = {
        "constants": dict(zip(names, np.exp(best).tolist(), strict=True)),
        "problem": problem,
        "runs": len(runs),
        "error": abs(residuals(best[None])).mean(),
    }

    # The bootstrap: draw the runs again with replacement, refit, and see how the constants move.
    if bootstrap and not problem and len(runs) >= 3 * len(names):  # fewer give false confidence
        counts = rng.multinomial(len(runs), [1 / len(runs)] * len(runs), bootstrap)  # (K, R)
        ends, _, _ = descend(residuals, np.tile(best, (bootstrap, 1)), counts, bounds)
        intervals = np.exp(np.percentile(ends, [2.5, 97.5], axis=0)).T  # (P, 2)
        found["resampled"] = np.exp(ends).tolist()
        found["intervals"] = dict(zip(names, intervals.tolist(), strict=True))
    return found


def too_few_runs(law: Law, inputs: list[Number]) -> str | None:
    needed = 3 if "E" in law.paper else 2  # two points give a slope, and a floor takes a third
    for column, values in zip(law.inputs, inputs, strict=True):
        if len(set(values)) < needed or values.max() < 1.2 * values.min():
            return f"it needs {needed} different values of {column}"
    constants = len(law.paper)
    if len(set(zip(*inputs, strict=True))) <= constants:
        return f"its {constants} constants need more than {constants} different runs"
    return None


def descend(residuals: Callable, x: Number, counts: Number, bounds: Number) -> tuple[Number, ...]:
    """A general optimiser, which you can skip: Levenberg-Marquardt on the Huber loss.

    It descends from K starts x (K, P) at once. `counts` says how often each of the `residuals`
    (K, R) counts. Returns each start's end, cost and convergence.
    """

    def cost(x: Number) -> Number:  # (K,)
        r = abs(residuals(x))
        huber = np.where(r < HUBER, r**2 / 2, HUBER * (r - HUBER / 2))
        return np.nan_to_num((counts * huber).sum(1), nan=np.inf, posinf=np.inf)

    eye = np.eye(x.shape[1])
    damping = np.ones(len(x))  # (K,) the more of it, the shorter the step
    costs = [cost(x)]
    for _ in range(400):
        r = residuals(x)  # (K, R)
        slopes = [(residuals(x + 1e-7 * axis) - r) / 1e-7 for axis in eye]
        jacobian = np.stack(slopes, 1)  # (K, P, R)

        # Huber's loss is least squares, with less weight on the runs that lie far off.
        weights = counts * HUBER / np.maximum(abs(r), HUBER)  # (K, R)
        weighted = jacobian * weights[:, None]
        gradient = (weighted * r[:, None]).sum(2)  # (K, P)
        hessian = weighted @ jacobian.transpose(0, 2, 1)  # (K, P, P)

        # A damped Newton step, in the constants that are not pressing on a bound.
        free = np.where(gradient > 0, x > bounds[0], x < bounds[1])  # (K, P)
        hessian = hessian * free[:, None] * free[:, :, None]
        hessian = hessian + damping[:, None, None] * eye * (hessian + 1e-9)
        hessian = np.nan_to_num(hessian) + 1e-30 * eye  # never singular
        step = np.linalg.solve(hessian, (gradient * free)[..., None])[..., 0]
        trial = np.clip(x - step, *bounds)

        # Keep a step that helped, and be bolder. Drop one that did not, and be more careful.
        trial_cost = cost(trial)
        better = trial_cost < costs[-1]
        x = np.where(better[:, None], trial, x)
        costs.append(np.minimum(trial_cost, costs[-1]))
        damping = np.clip(damping * np.where(better, 0.3, 4), 1e-9, 1e9)

    converged = costs[-50] - costs[-1] <= 1e-4 * costs[-1] + 1e-15
    return x, costs[-1], converged


# ---- Using the fits ----------------------------------------------------------------------------


def predict(N: float, D: float, runs: list[Row], fits: Row) -> Row:
    """What the laws expect of a run, and how far outside the fitted runs it lies."""
    C = count_flops(N, D)
    point: Row = {"params": N, "tokens": D, "flops": C}
    reach = {key: point[key] / max(run[key] for run in runs) for key in point}
    multiples = ", ".join(f"{value:.3g} x the {key}" for key, value in reach.items())
    common.say(f"\nN = {N:.3g}, D = {D:.3g}. Compared with the largest fitted run: {multiples}")

    # A fit that had a problem predicts nothing. Our best guess, under "loss", is Chinchilla's,
    # or failing that Kaplan's L(N, D), or failing that L(C).
    sound = {name: found["constants"] for name, found in fits.items() if not found["problem"]}
    for name in ["L(N,D)", "Chinchilla"]:
        if name in sound:
            law = LAWS[name].function
            point["loss"] = point[name] = law(N, D, **sound[name])
            resampled = [law(N, D, *constants) for constants in fits[name].get("resampled", [])]
            interval = np.percentile(resampled, [2.5, 97.5]).tolist() if resampled else None
            common.say(f"  {name} predicts a loss of {point[name]:.4f}  ({span(interval)})")

    if "loss" not in point and "L(C)" in sound:
        point["loss"] = point["L(C)"] = loss_of_c(C, **sound["L(C)"])
        common.say(f"  L(C) predicts {point['loss']:.4f}, if N and D grow as in the fitted runs")
    if "L(N,D)" in sound:
        point["overfitting"] = overfitting(N, D, **sound["L(N,D)"])
        common.say(f"  By Eq. 4.3, L(N,D) is {point['overfitting']:.1%} above L(N, unlimited data)")
    return point | {"reach": reach}


def plan(C: float, runs: list[Row], fits: Row) -> Row:
    """Sec. 6: how to spend C FLOPs, by the paper's constants and by ours."""
    plans = {"paper": papers_plan(C)}
    figures = ", ".join(f"{key} {value:.3g}" for key, value in plans["paper"].items())
    common.say(f"\nFor {C:.3g} FLOPs, Eq. 1.7 with the paper's own constants gives {figures}")
    for name in ["L(N,D)", "Chinchilla"]:
        if not fits[name]["problem"]:
            common.say(f"\nThe best split under our fit of {name}:")
            N, D = best_split(C, fits[name]["constants"])
            plans[name] = predict(N, D, runs, fits)
    return plans


# ---- The demo -----------------------------------------------------------------------------------


def python_source(tokenizer: Tokenizer) -> np.ndarray:
    """The source of Python's standard library is text that every machine has."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    end = tokenizer.stop_ids[-1:]
    return np.concatenate([tokenizer.encode(file.read_text("utf-8")) + end for file in files])


def demo(config: Config) -> Row:
    """The demo, in memory."""
    tokenizer = Tokenizer()
    return scaling(python_source(tokenizer), tokenizer, config, Run())


# ---- Real checkpoints and files. Only what follows needs plumbing/ ------------------------------


def train(config: Config) -> Row:
    """Sweep or read the runs, fit the laws, and predict. Returns a summary."""
    from plumbing import Job
    from plumbing.data import tables

    with Job("scaling", config, PATIENCE) as job:
        # Users type counts in more ways than `count_of` knows.
        counts: Row = {}
        for key in "tokens", "predict":
            typed = getattr(config, key)
            counts[key] = tuple(str(tables.parse_flag(f"--{key}", text)) for text in typed)
        counts["budget"] = config.budget and str(tables.parse_flag("--budget", config.budget))
        config = replace(job.run.configure(config, {}, nn.Module()), **counts)

        if config.table:
            columns = {key: getattr(config, f"{key}_column") for key in tables.COLUMNS}
            found = analyse(tables.read_table(config.table, columns), config)
        else:
            found = sweep_with_files(config, job)

        fits = found["laws"]
        plot(found.pop("runs"), fits, found["check"], job.plot_file)
        for law in fits.values():
            law.pop("resampled", None)  # too long for a summary, which has the intervals

        # The summary has every fit under "laws", and Chinchilla's again under "fit".
        usual = fits["Chinchilla"].get("constants", {}) | {"problem": fits["Chinchilla"]["problem"]}
        return job.finish([], fit=usual, **found)


def sweep_with_files(config: Config, job: Any) -> Row:
    from plumbing import pretrained
    from plumbing.data import tables, text
    from plumbing.models.tokenizer import byte_tokenizer

    [table] = job.run.reserve("runs.csv")
    name = config.tokenizer
    tokenizer = pretrained.load_tokenizer(name) if name else byte_tokenizer()
    if config.data:
        ids = text.read_ids(config.data, tokenizer, after=tokenizer.stop_ids[-1:])
    else:
        ids = python_source(tokenizer)

    try:
        return scaling(ids, tokenizer, config, job.run)
    finally:  # a sweep that was stopped leaves the table of its finished runs too
        if job.run.history and common.rank() == 0:
            tables.write_table(job.run.history, table)


def plot(runs: list[Row], fits: Row, checked: Row, path: Path) -> None:
    """Fig. 1: every run, the frontier that each line was fitted to, and the larger run."""
    from plumbing.runs import plots

    panels = []
    for name in ["L(C)", "L(D)", "L(N)"]:
        [column] = LAWS[name].inputs
        line = None
        if not fits[name]["problem"]:
            line = partial(LAWS[name].function, **fits[name]["constants"])
        panels.append(plots.LawPanel(name, column, frontier(runs, column), line))
    plots.power_laws(runs, panels, checked, path)


if __name__ == "__main__":
    if find_spec("plumbing") and common.__name__ == "common":  # it needs common.py by that name
        import plumbing

        plumbing.launch(train, Config)
    elif sys.argv[1:]:
        sys.exit("Flags need papertrain's plumbing/. Without it, edit Config and run the demo.")
    else:  # this file was copied out with only common.py
        demo(Config())
