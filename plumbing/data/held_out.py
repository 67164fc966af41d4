"""Choose the prompts to test on, the same in every script, layout, tokenizer and seed."""

import math
from random import Random

import numpy as np
from numpy.typing import ArrayLike

from common import Row


def key_of(prompt: str | list[Row]) -> str:
    """A prompt's text, which is the same in every layout and under any system prompt."""
    if not isinstance(prompt, list):
        return str(prompt).strip()
    return "\n\n".join(turn["content"].strip() for turn in prompt if turn["role"] != "system")


def hash_of(text: str) -> float:
    """A number in [0, 1) that, unlike hash(), is the same in every process."""
    seed = text.encode(errors="surrogatepass")  # scraped JSON may hold half of an emoji
    return Random(seed).random()


def lowest(hashes: ArrayLike, round_up: bool = False) -> np.ndarray:
    """The lowest tenth of the distinct hashes: at least one and at most 1,000, but never all.

    `round_up` is how instructgpt.py and r1.py counted in runs of format 1.
    """
    distinct = np.unique(hashes)
    all_but_one = max(0, len(distinct) - 1)
    if round_up:
        tenth = math.ceil(all_but_one / 10)
    else:
        tenth = max(1, len(distinct) // 10)
    return distinct[: min(tenth, 1000, all_but_one)]


def one_row_each(hashes: np.ndarray, held: np.ndarray) -> list[int]:
    """The index of the last row with each of the `held` hashes, lowest hash first."""
    last = {hashes[i]: int(i) for i in np.flatnonzero(np.isin(hashes, held))}
    return [last[value] for value in sorted(last)]
