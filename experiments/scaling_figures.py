"""More of Kaplan's figures, from small models that read a text as bytes.

    python -m experiments.scaling_figures --data novels.txt

Shape at fixed N (Fig. 5), early stopping on limited data (Fig. 9), learning curves and L(N, S)
(Figs. 2 and 4), and steps against examples (Fig. 10).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice, product
from pathlib import Path

import torch
import tyro

import scaling
from common import ModelConfig, Row, Transformer
from experiments.plot_runs import keep, panels
from plumbing.data import text
from plumbing.models.tokenizer import byte_tokenizer
from scaling import LAWS, count_params

# Width, layers and heads
SHAPES = [(64, 1, 4), (48, 2, 3), (32, 4, 2), (24, 7, 3), (48, 2, 1), (48, 2, 6)]


@dataclass
class Settings:
    data: str
    steps: int = 700  # of a learning curve
    widths: tuple[int, ...] = (16, 32, 64)
    sequences: tuple[int, ...] = (100, 300, 900)  # in the limited data sets
    batches: tuple[int, ...] = (2, 4, 8, 16, 32, 64)
    targets: tuple[float, ...] = (2.6, 2.45, 2.3, 2.15)  # losses that the batch sizes race to
    seed: int = 0
    output: Path = Path("docs/results/scaling_figures")


class Study:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.every = max(1, settings.steps // 50)  # steps between the points of a curve
        self.config = scaling.Config(settings.data, eval_size=256, seed=settings.seed)
        ids = text.read_ids(settings.data, byte_tokenizer())
        spare = self.config.eval_size + self.config.batch_size  # sequences; training gets the rest
        need = (len(ids) // 65 - spare) * 64
        self.text, self.test = scaling.split_text(ids, need, self.config)

    def curve(self, width: int, batch: int = 16, sequences: int | None = None) -> Iterator[Row]:
        """An endless run at a constant learning rate, so that any point of it could be the end."""
        model = scaling.make_model(257, width, 2, self.settings.seed)
        rate = 0.2 / width * (batch / 16) ** 0.5
        pool = self.text[:sequences]
        optimizer = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.95), weight_decay=0)
        for step in count(1):
            optimizer.param_groups[0]["lr"] = rate * min(1, step / 20)
            scaling.sequence_loss(model, pool[torch.randint(len(pool), (batch,))]).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % self.every == 0:
                loss = scaling.held_out_loss(model, self.test, 256)
                yield {"params": count_params(model), "steps": step, "batch": batch, "loss": loss}

    def shapes(self) -> list[Row]:
        runs = []
        for width, layers, heads in SHAPES:  # the MLP takes up what attention leaves of 55,000
            inner = round((55_000 / layers - 4 * width**2) / (3 * width))
            torch.manual_seed(self.settings.seed)
            model = Transformer(ModelConfig(257, width, inner, layers, heads))
            run = scaling.train_one(
                model, 512 * self.settings.steps, self.text, self.test, self.config
            )
            runs.append(run | {"layers": layers, "heads": heads})
        return runs

    def limited_data(self) -> Row:
        runs = []
        for width, sequences in product(self.settings.widths, self.settings.sequences):
            best: Row = {}
            for point in islice(self.curve(width, sequences=sequences), 100):
                best = point if not best or point["loss"] < best["loss"] else best
                if point["steps"] >= best["steps"] + 8 * self.every:
                    break
            runs.append(best | {"tokens": 64 * sequences})
        return {"runs": runs, "fit": scaling.fit(LAWS["L(N,D)"], runs)}

    def batch_sizes(self) -> Row:
        """Eq. 5.1 at each target gives a critical batch, and those give Eq. 5.3."""
        reached: dict[float, dict[int, Row]] = {target: {} for target in self.settings.targets}
        for batch in self.settings.batches:  # one that never reaches a target is left out
            for point in islice(self.curve(32, batch), 250):
                for target in (target for target in reached if point["loss"] <= target):
                    reached[target].setdefault(batch, point)
                if batch in reached[min(reached)]:
                    break
        runs = {target: [*points.values()] for target, points in reached.items()}
        critical = []
        for target, points in runs.items():
            found = scaling.fit(LAWS["S(B)"], points)
            if not found["problem"]:
                Smin, Emin = found["constants"].values()
                critical.append({"loss": target, "batch": Emin / Smin})
        return {"runs": runs, "critical": critical, "fit": scaling.fit(LAWS["Bcrit(L)"], critical)}

    def learning_curves(self) -> Row:
        """L(N, S) is fitted to the curves' first 30%, after warm-up, and asked for their ends.

        S is plain steps: Eq. 5.4's adjustment would need the very loss that is to be predicted.
        """
        curves = [[*islice(self.curve(width), 50)] for width in self.settings.widths]
        found = scaling.fit(LAWS["L(N,S)"], [point for curve in curves for point in curve[2:15]])
        if not found["problem"]:
            for *_, end in curves:
                N, S = end["params"], end["steps"]
                end["predicted"] = scaling.loss_of_n_s(N, S, **found["constants"])
        return {"curves": curves, "fit": found}


def main(settings: Settings) -> None:
    study = Study(settings)
    shapes, limited = study.shapes(), study.limited_data()
    learning, batches = study.learning_curves(), study.batch_sizes()

    figure, (shape, capped, curves, trade) = panels(4)
    names = ["{layers} x {width}, {heads} heads".format(**run) for run in shapes]
    shape.plot([run["loss"] for run in shapes], names, "o")
    shape.set(xlabel="loss at N = 55,000")
    for curve in learning["curves"]:
        N, end = curve[0]["params"], curve[-1]
        runs = [run for run in limited["runs"] if run["params"] == N]
        capped.loglog([run["tokens"] for run in runs], [run["loss"] for run in runs], "o-")
        [line] = curves.loglog(
            [p["steps"] for p in curve], [p["loss"] for p in curve], label=f"N = {N:,}"
        )
        curves.loglog(end["steps"], end.get("predicted", math.nan), "*", color=line.get_color())
    capped.set(xlabel="tokens in the data set", ylabel="early-stopped loss")
    curves.set(xlabel="step (star: predicted)", ylabel="loss")
    curves.legend()
    for target, runs in batches["runs"].items():
        examples = [run["steps"] * run["batch"] for run in runs]
        trade.loglog(examples, [run["steps"] for run in runs], "o-", label=f"loss {target}")
    trade.set(xlabel="sequences read", ylabel="steps")
    trade.legend()
    for axes in capped, curves:  # on so short a log scale, the default labels collide
        axes.xaxis.set_minor_formatter("")
        axes.yaxis.set_minor_formatter("{x:g}")
    sizes = [64 * n for n in settings.sequences]
    capped.set_xticks(sizes, [f"{n:,}" for n in sizes])
    results = {"shapes": shapes, "limited_data": limited, "curves": learning, "batches": batches}
    keep(figure, results, settings.output)


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
