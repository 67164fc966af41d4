"""Draw a run's curves."""

from collections.abc import Sequence
from pathlib import Path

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
