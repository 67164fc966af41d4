"""Save and show what the policy wrote, with the rewards and advantages that it earned."""

from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean

import common
from common import Reward, Row
from plumbing import files
from plumbing.messages import say
from plumbing.rewards.functions import Note, Score, WeightedReward

_NO_SIGNAL = """No signal: each group's rewards have all been equal, so nothing is being learned.
Try larger groups, longer completions, or rows that are easier or harder."""


class Completions:
    """A run's watch on its rewards. All ranks make each call together."""

    def __init__(self) -> None:
        self.rewards: list[WeightedReward] = []
        self.limit = 0  # the most to save per step
        self.accuracy: Reward | None = None  # a rule to report on held-out rows that have an answer
        self.also: Callable[[list[Row], Path, int], None] | None = None  # gets a step's samples
        self._idle_steps = 0

    def begin(self, steps_done: int, total: int) -> None:
        self._step = steps_done + 1
        self._last_step = total
        for reward in self.rewards:
            reward.begin(steps_done, total)

    def held_out_figures(self) -> Row:
        notes = self._notes()
        figures = _means(note.scores for note in notes)
        rows = [note.arguments for note in notes if note.arguments.get("answer") is not None]
        if self.accuracy and rows:
            columns = {key: [row[key] for row in rows] for key in rows[0]}
            figures["accuracy"] = fmean(self.accuracy(**columns))
        return figures

    def write(self, groups: list[list[Row]], folder: Path) -> Row:
        """Write completions/STEP.jsonl, and print a first and a last group. Returns metrics."""
        samples = [sample for group in groups for sample in group]
        self._add_notes(samples)
        metrics = _means(sample["rewards"] for sample in samples)
        logged: dict[str, list[float]] = {}
        for name, value in common.gather([pair for r in self.rewards for pair in r.metrics]):
            logged.setdefault(name, []).append(value)
        metrics |= {name: fmean(values) for name, values in logged.items()}

        if self.limit and common.rank() == 0:
            size = len(groups[0])
            keys = ["prompt", "completion", "rewards", "reward", "advantage", "extra"]
            saved = samples[: size * max(1, self.limit // size)]  # whole groups
            records = [{key: sample[key] for key in keys if key in sample} for sample in saved]
            files.write_rows(records, folder / "completions" / f"{self._step}.jsonl")
        if self.also and common.rank() == 0:
            self.also(samples, folder, self._step)

        # A group of equal advantages teaches nothing.
        informative = [group for group in groups if any(sample["advantage"] for sample in group)]
        is_last = self._step == self._last_step
        if self._step == 1 or is_last:
            _show((informative or groups)[0], self._step)
        self._idle_steps = 0 if informative else self._idle_steps + 1
        if self._idle_steps >= min(5, self._step) and (self._step % 5 == 0 or is_last):
            say(_NO_SIGNAL)
        return metrics

    def _notes(self) -> list[Note]:
        return [note for reward in self.rewards for note in common.gather(reward.notes)]

    def _add_notes(self, samples: list[Row]) -> None:
        """Give each sample its functions' scores. They come from the step's latest calls."""
        notes: dict[str, list[Note]] = {}
        for note in self._notes():
            key = str([note.arguments["prompts"], note.arguments["completion_ids"]])
            notes.setdefault(key, []).append(note)
        for sample in reversed(samples):
            found = notes.get(str([sample["prompt"], sample["completion_ids"]]))
            note = found.pop() if found else Note({}, {}, {})
            sample["rewards"] = sample.get("rewards", {}) | note.scores
            if note.extra:
                sample["extra"] = note.extra


def _means(scores: Iterable[dict[str, Score]]) -> Row:
    """Each function's mean, over the completions that it applied to."""
    by_name: dict[str, list[float]] = {}
    for completion in scores:
        for name, score in completion.items():
            if isinstance(score, list):
                score = fmean(score)
            if score is not None:
                by_name.setdefault(name, []).append(score)
    return {f"rewards/{name}/mean": fmean(values) for name, values in by_name.items()}


def _show(group: list[Row], step: int) -> None:
    say(f"\nOne group at step {step}, for the prompt {_shortened(group[0]['prompt'])}")
    say("   reward  advantage  completion")
    for record in group:
        reward = _number(record["reward"])
        advantage = _number(record["advantage"])
        say(f"{reward:>9}{advantage:>11}  {_shortened(record['completion'])}")
    say("")


def _number(value: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:.2f}"


def _shortened(text: object) -> str:
    """On one line, with control characters escaped. The end is kept, since it has the answer."""
    quoted = repr(text)
    if len(quoted) <= 200:
        return quoted
    return f"{quoted[:100]} ... {quoted[-95:]}"
