"""What the sides of `experiments.speed` share: the work's description, and ways to equalise it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

import numpy as np
import torch
import tyro

import common
from common import Ids, Row
from experiments.speed.timing import Turn
from plumbing import files, pretrained
from plumbing.runs import Run


@dataclass
class Work:
    """Whatever is left at None is as in the work's USUAL."""

    name: tyro.conf.Positional[Literal["grpo", "dpo", "lora", "ppo", "sampling", "zero"]]
    data: str = ""  # GSM8K; for dpo hh-rlhf, for lora E2E, and for zero none
    sides: tuple[str, ...] | None = None  # times are compared with the first one's
    model: str | None = None
    rows: int | None = None  # prompts, pairs or examples a step
    group: int | None = None  # samples of each prompt
    tokens: int | None = None  # of a sample; for dpo and lora, the most of a whole row
    micro_batch_size: int | None = None
    peer_micro_batch_size: int | None = None
    ranks: int = 2  # for zero, where `rows` are a rank's
    width: int = 512  # of zero's model
    layers: int = 8  # likewise
    steps: int | None = None  # timed, after one to warm up
    device: Literal["cpu", "cuda"] = "cpu"
    dtype: Literal["float32", "bfloat16"] = "float32"
    output: Path | None = None  # a JSON file for every step's figures

    def our_settings(self) -> Row:
        sizes = dict(batch_size=self.rows, micro_batch_size=self.micro_batch_size, eval_size=0)
        return sizes | dict(max_steps=self.steps + 1, device=self.device, dtype=self.dtype)

    def trl_settings(self, rows: int) -> Row:
        """Its fastest settings, with our optimizer's."""
        return {
            "per_device_train_batch_size": self.peer_micro_batch_size,
            "gradient_accumulation_steps": rows // self.peer_micro_batch_size,
            "gradient_checkpointing": False,
            "bf16": self.dtype == "bfloat16",
            "use_cpu": self.device == "cpu",
            "lr_scheduler_type": "constant",
            "adam_beta2": 0.95,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }


def end_turns_on_log(turn: Turn, *keys: str) -> None:
    """Our scripts log each step as it ends."""

    def log(_: Any, record: Row) -> None:
        turn(**{key: record[key] for key in keys})

    patch.object(Run, "log", log).start()


def trl_callback(turn: Callable[..., None], **their_keys: str) -> Any:
    """So does TRL."""
    import transformers

    class EndTurn(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: Row, **__: Any) -> None:
            turn(**{ours: float(logs[theirs]) for ours, theirs in their_keys.items()})

    return EndTurn()


# Two samplers draw different tokens, and then their losses could not be compared. So each side
# does all the work of sampling, and is handed the same replies in place of its draws.


def fixed_replies(vocab_size: int, tokens: int) -> Iterator[Ids]:
    """Random ids from the middle of the vocabulary, where no reply ends."""
    rng = np.random.default_rng(0)
    while True:
        yield rng.integers(vocab_size // 4, vocab_size // 2, tokens).tolist()


def replay_ours(work: Work) -> None:
    generate = common.generate
    vocab_size = files.read_json(pretrained.model_file(work.model, "config.json"))["vocab_size"]
    replies = fixed_replies(vocab_size, work.tokens)

    def replay(model: Any, prompts: list, seeds: list, _: Ids, *args: Any) -> list[Ids]:
        return [next(replies) for _ in generate(model, prompts, seeds, [], *args)]

    patch.object(common, "generate", replay).start()


def replay_peer(work: Work) -> None:
    import transformers

    generate, multinomial = transformers.GenerationMixin.generate, torch.multinomial
    vocab_size = transformers.AutoConfig.from_pretrained(work.model).vocab_size
    replies = fixed_replies(vocab_size, work.tokens)

    def replay(model: Any, input_ids: torch.Tensor, **settings: Any) -> Any:
        columns = iter(torch.tensor([next(replies) for _ in input_ids]).T[:, :, None])

        def draw(*args: Any, **kwargs: Any) -> torch.Tensor:
            return multinomial(*args, **kwargs).copy_(next(columns))

        with patch.object(torch, "multinomial", draw):
            return generate(model, input_ids=input_ids, **settings)

    patch.object(transformers.GenerationMixin, "generate", replay).start()
