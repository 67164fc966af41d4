"""How often reflective words appear in the traces of an RL stage (Fig. 9 of DeepSeek-R1's v2).

python -m experiments.r1_reflection runs/r1-demo/zero
"""

import re
from pathlib import Path

import tyro

from experiments.plot_runs import keep, panels
from plumbing.data import sources

WORDS = ("wait", "mistake", "however", "but", "retry", "error", "verify", "wrong", "check")


def main(stage: Path, /, words: tuple[str, ...] = WORDS) -> None:
    """Writes reflection.png and reflection.json into the stage's folder."""
    rates, wanted = {}, {word.lower() for word in words}
    for file in sorted(stage.glob("traces/*.jsonl"), key=lambda file: int(file.stem)):
        text = " ".join(row["completion"] for row in sources.read_rows(str(file), []))
        said = re.findall(r"\w+", re.sub(r"</?(think|answer)>", " ", text).lower())
        rates[int(file.stem)] = 1000 * sum(word in wanted for word in said) / max(1, len(said))
    if not rates:
        raise SystemExit(f"error: {stage} holds no traces: name an RL stage's folder")
    figure, [axes] = panels(1)
    axes.plot([*rates], [*rates.values()])
    axes.set(xlabel="step", ylabel="reflective words per 1,000 words")
    keep(figure, rates, stage / "reflection")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
