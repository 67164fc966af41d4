"""Saving and showing what the policy wrote, with the rewards and advantages that it earned."""

from typing import Any

import common
from common import Row
from plumbing import files
from plumbing.messages import say
from plumbing.rewards.functions import RewardFunctions


def save(
    run: Any,
    records: list[Row],
    config: Any,
    last_step: int,
    functions: RewardFunctions | None = None,  # to keep what they logged during the step
) -> None:
    """Write completions/STEP.jsonl, and print one group at the first step and at the last.

    There is one record per completion, with "prompt", "completion", "rewards" (by name), "reward"
    and "advantage". The completions of a group are adjacent.
    """
    if functions is not None:
        metrics, extras = functions.logged(run.step)
        run.report(metrics)
        for record in records:
            key = (str(record["prompt"]), record["completion"])
            if key in extras:
                record["extra"] = extras[key]
    if common.rank() > 0:
        return
    size = config.num_generations

    if config.save_completions:
        groups = max(1, config.save_completions // size)
        files.write_rows(records[: groups * size], run.path / "completions" / f"{run.step}.jsonl")

    if run.step in (1, last_step):
        _show(_informative_group(records, size), run.step)


def _informative_group(records: list[Row], size: int) -> list[Row]:
    """The first group whose rewards differ, since a group of equal rewards teaches nothing."""
    for start in range(0, len(records), size):
        group = records[start : start + size]
        if any(record["reward"] != group[0]["reward"] for record in group):
            return group
    return records[:size]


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
