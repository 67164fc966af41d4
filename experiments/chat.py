"""Talk to a model that any script trained. An empty line starts afresh, and Ctrl-D ends.

    python -m experiments.chat runs/first/model

A model with a chat template hears the whole conversation. Any other gets each line by itself, as
it got a prompt in training, unless you give --dialogue.
"""

import sys
from contextlib import suppress

import tyro

import common
from common import Row, require
from plumbing import pretrained
from plumbing.messages import say


def main(
    folder: str,
    /,
    system_prompt: str = "",
    dialogue: bool = False,
    max_completion_length: int = 256,
    temperature: float = 0.0,
    seed: int = 0,
    device: str = "auto",
) -> None:
    """Answer each line of the standard input.

    Args:
        folder: a run's model/, or a hub id
        system_prompt: the one that the model was trained with, if any
        dialogue: write turns as "User:" and "Assistant:", for a model without a chat template
        max_completion_length: tokens of a reply
        temperature: 0 is greedy
        seed: decides the samples
        device: auto is CUDA where there is one
    """
    require(temperature >= 0, "--temperature must not be negative")
    require(max_completion_length > 0, "--max-completion-length must be at least 1")
    model, tokenizer = pretrained.load(folder)
    model.to(common.join_ranks(device))
    print("Type a prompt. An empty line starts afresh, and Ctrl-D ends.", file=sys.stderr)
    turns: list[Row] = []
    for number, line in enumerate(sys.stdin):
        if not (text := line.removesuffix("\n")).strip():
            turns = []
            continue
        turns.append({"role": "user", "content": text})
        ids = tokenizer.encode_prompt(
            turns if dialogue or tokenizer.template else text, system_prompt
        )
        limit = min(max_completion_length, model.config.max_position_embeddings - len(ids))
        if limit < 1:
            print("That is more than the model's context holds. Starting afresh.", file=sys.stderr)
            turns = []
            continue
        [reply] = common.generate(
            model, [ids], [(seed, number)], tokenizer.stop_ids, limit, temperature
        )
        turns.append({"role": "assistant", "content": tokenizer.decode(reply).strip()})
        say(turns[-1]["content"] + "\n")
        sys.stdout.flush()


if __name__ == "__main__":
    try:
        with suppress(KeyboardInterrupt):
            tyro.cli(main, description=__doc__)
    except common.UserError as error:
        raise SystemExit(f"error: {error}") from None
