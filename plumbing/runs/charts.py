"""Draw the first figures of the ZeRO and scaling-laws papers, which are not training curves."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import common
from common import Row


def memory_by_stage(stages: dict[str, Row], path: Path) -> None:
    """A stacked bar of the bytes that each ZeRO stage held, and a tick at the predicted total."""
    if common.rank() > 0:
        return
    from matplotlib.figure import Figure

    def megabytes(kind: str) -> np.ndarray:
        return np.array([record[f"bytes/{kind}"] / 1e6 for record in stages.values()])

    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="MB on one rank", ylabel="stage", yinverted=True)
    left = np.zeros(len(stages))
    for kind in ["weights", "gradients", "optimizer"]:
        axes.barh(list(stages), megabytes(kind), left=left, label=kind)
        left = left + megabytes(kind)
    axes.plot(megabytes("formula"), list(stages), "k|", markersize=24, label="formula")
    axes.legend()
    figure.savefig(path, dpi=120)


class LawPanel(NamedTuple):
    title: str
    column: str  # of the runs, for the x axis
    fitted: list[Row]  # the runs that the law was fitted to
    law: Callable[[np.ndarray], np.ndarray] | None  # None if the fit failed


def power_laws(runs: list[Row], panels: list[LawPanel], checked: Row, path: Path) -> None:
    """Loss on log-log axes. Fitted runs are dark, other runs grey, and `checked` is a star."""
    if common.rank() > 0:
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 * len(panels), 3.5), layout="constrained")
    for i, panel in enumerate(panels, 1):
        axes = figure.add_subplot(1, len(panels), i, xlabel=panel.column, ylabel="test loss")
        axes.set_title(panel.title)
        groups = [(runs, ".", "0.7"), (panel.fitted, "o", "C0")]
        if checked:
            groups.append(([checked], "*", "C3"))
        for points, marker, colour in groups:
            x = [point[panel.column] for point in points]
            y = [point["loss"] for point in points]
            axes.loglog(x, y, marker, c=colour)
        if panel.law:
            ends = np.array(axes.get_xlim())
            axes.loglog(ends, panel.law(ends), "C1")
        axes.yaxis.set_minor_formatter("{x:g}")
    figure.savefig(path, dpi=120)
