"""Draw curves.png: a run's curves, stacked bars, or points and laws on log-log axes."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import common
from common import Row

Panel = str | tuple[str, list[str]]  # a logged key against the step, or (x's key, y's keys)


def curves(history: list[Row], panels: Sequence[Panel], path: Path) -> None:
    """Draw each panel for which something was logged. Each stage gets a line of its own."""
    if common.rank() > 0:
        return
    from matplotlib.figure import Figure

    drawn = []
    for panel in panels:
        if isinstance(panel, str):
            x = "step"
            keys = [panel]
        else:
            x, keys = panel
        lines = _lines(history, x, keys)
        if lines:
            drawn.append((x, keys, lines))

    figure = Figure(figsize=(4 * max(1, len(drawn)), 3), layout="constrained")
    for i, (x, keys, lines) in enumerate(drawn, 1):
        axes = figure.add_subplot(1, len(drawn), i, xlabel=x)
        for label, points in lines.items():
            xs, ys = zip(*sorted(points), strict=True)
            axes.plot(xs, ys, label=label)
        if len(keys) == 1:
            axes.set_ylabel(keys[0])
        if len(keys) > 1 or len(lines) > 1:
            axes.legend()
    figure.savefig(path, dpi=120)


def _lines(history: list[Row], x: str, keys: list[str]) -> dict[str, list[tuple[float, float]]]:
    lines: dict[str, list[tuple[float, float]]] = {}
    for key in keys:
        for record in history:
            if key in record:
                label = record.get("stage", key)
                lines.setdefault(label, []).append((record[x], record[key]))
    return lines


def stacked_bars(rows: dict[str, Row], parts: list[str], tick: str, unit: str, path: Path) -> None:
    """A bar for each named row, made of these `parts`, and a mark at its value for `tick`."""
    if common.rank() > 0:
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.add_subplot(xlabel=unit, yinverted=True)
    left = np.zeros(len(rows))
    for part in parts:
        lengths = [row[part] for row in rows.values()]
        axes.barh(list(rows), lengths, left=left, label=part)
        left = left + lengths
    axes.plot([row[tick] for row in rows.values()], list(rows), "k|", markersize=24, label=tick)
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
