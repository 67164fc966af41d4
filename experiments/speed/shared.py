"""What the sides of `experiments.speed` share: the work's description, and ways to equalise it."""

from collections.abc import Callable, Sequence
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
from plumbing.runs.run import Run


@dataclass
class Work:
    """Whatever is left at None is as in the work's USUAL."""

    name: tyro.conf.Positional[Literal["grpo", "dpo", "lora", "ppo", "sampling", "zero", "all"]]
    data: str = ""  # GSM8K; for dpo hh-rlhf, for lora E2E, and for zero none
    sides: tuple[str, ...] | None = None  # times are compared with the first one's
    model: str | None = None
    rows: int | None = None  # prompts, pairs or examples per step
    group: int | None = None  # samples of each prompt
    tokens: int | None = None  # of a sample; for dpo and lora, the most of a whole row
    micro_batch_size: int | None = None
    peer_micro_batch_size: int | None = None
    ranks: int = 2  # for zero, where `rows` are a rank's
    width: int = 512  # of zero's model
    layers: int = 8  # likewise
    steps: int | None = None  # timed, after one to warm up; usually 5
    device: Literal["cpu", "cuda"] = "cpu"
    dtype: Literal["float32", "bfloat16"] = "float32"
    output: Path | None = None  # a JSON file for every step's figures
    compile: bool = False  # give our scripts --compile
    shape: str | None = None  # of a random model: tiny, qwen2.5-1.5b and so on, or a config.json
    peak_tflops: float | None = None  # the device's, for MFU; None measures a large product
    trim_memory: bool = False  # free memory between turns, if the sides do not fit together

    def our_settings(self) -> Row:
        return {
            "batch_size": self.rows,
            "micro_batch_size": self.micro_batch_size,
            "max_steps": self.steps + 1,
            "device": self.device,
            "dtype": self.dtype,
            "compile": self.compile,
            "eval_size": 0,  # so that every row is trained on, as in the peer
        }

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


def in_our_order(rows: Sequence[Any], work: Work) -> list[Any]:
    """The batches that our scripts draw from `rows`, one after another."""
    return common.batch_at(rows, 1, (work.steps + 1) * work.rows, seed=0)


def end_turns_with_steps(turn: Turn, *keys: str) -> None:
    """A turn of ours ends with a step of the script's own loop."""
    end_step = Run.end_step

    def end_step_and_turn(run: Run, record: Row) -> None:
        end_step(run, record)
        turn(**{key: record[key] for key in keys})

    patch.object(Run, "end_step", end_step_and_turn).start()


def trl_callback(turn: Callable[..., None], **their_keys: str) -> Any:
    """TRL logs each step as it ends."""
    import transformers

    class EndTurn(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: Row, **__: Any) -> None:
            turn(**{ours: float(logs[theirs]) for ours, theirs in their_keys.items()})

    return EndTurn()


# Two samplers draw different tokens, and then their losses could not be compared. So each side
# does all the work of sampling, and is handed the same replies in place of its draws.

WARM_UP_TOKENS = 8  # of a reply in the first turn, which is not timed


def reply_length(work: Work, turn: Turn) -> int:
    return min(work.tokens, WARM_UP_TOKENS) if turn.is_warm_up else work.tokens


def fixed_replies(rng: np.random.Generator, vocab_size: int, count: int, length: int) -> list[Ids]:
    """Random ids from the middle of the vocabulary, where no reply ends."""
    low = vocab_size // 4
    high = vocab_size // 2
    return [rng.integers(low, high, length).tolist() for _ in range(count)]


def replay_ours(work: Work, turn: Turn) -> None:
    generate = common.generate
    rng = np.random.default_rng(0)

    def replay(model: Any, prompts: list, seeds: list, _: Ids, __: int, *args: Any) -> list[Ids]:
        length = reply_length(work, turn)
        drawn = generate(model, prompts, seeds, [], length, *args)  # with no token to stop at
        return fixed_replies(rng, model.config.vocab_size, len(drawn), length)

    patch.object(common, "generate", replay).start()


def replay_peer(work: Work, turn: Turn) -> None:
    import transformers

    generate = transformers.GenerationMixin.generate
    multinomial = torch.multinomial
    rng = np.random.default_rng(0)

    def replay(model: Any, input_ids: torch.Tensor, **settings: Any) -> Any:
        length = reply_length(work, turn)
        settings["generation_config"].max_new_tokens = length
        replies = fixed_replies(rng, model.config.vocab_size, len(input_ids), length)
        columns = iter(torch.tensor(replies).T[:, :, None])

        def draw(*args: Any, **kwargs: Any) -> torch.Tensor:
            return multinomial(*args, **kwargs).copy_(next(columns))

        with patch.object(torch, "multinomial", draw):
            return generate(model, input_ids=input_ids, **settings)

    patch.object(transformers.GenerationMixin, "generate", replay).start()
