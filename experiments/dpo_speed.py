"""Time a step of dpo.py, tdpo.py and TRL's DPO on the same pairs, in fp32 on the CPU.

    python -m experiments.dpo_speed --data helpful_train.jsonl      # hh-rlhf; needs the test extra

It is the first epoch, so the reference's work counts. The two DPO losses are saved, and agree.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tyro

import common
import dpo
import tdpo
from common import Row
from experiments import timing


@dataclass
class Work:
    data: str
    model: str = "HuggingFaceTB/SmolLM2-135M"
    pairs: int = 8
    max_length: int = 256
    steps: int = 3  # timed, after one to warm up
    our_micro_batch_sizes: tuple[int, ...] = (2,)
    trl_micro_batch_sizes: tuple[int, ...] = (1, 2)
    output: Path = Path("docs/results/dpo_speed.json")


BETA, LEARNING_RATE = 0.1, 1e-5


def run_ours(train: Any, config_type: Any, work: Work, micro_batch_size: int, folder: str) -> Row:
    config = config_type(work.model, work.data, beta=BETA, learning_rate=LEARNING_RATE)
    config.batch_size, config.micro_batch_size = work.pairs, micro_batch_size
    config.max_length, config.max_steps, config.eval_size = work.max_length, work.steps + 1, 0
    config.device, config.output_dir = "cpu", folder
    train(config)
    log = common.read_rows(f"{folder}/metrics.jsonl", [])
    return {"seconds": [r["step_time"] for r in log], "loss": [r["loss"] for r in log]}


def run_trl(work: Work, micro_batch_size: int, folder: str) -> Row:
    import datasets
    import trl

    tokenizer = common.load(work.model)[1]
    settings = dpo.Config(data=work.data, max_length=work.max_length)
    pairs, _ = dpo.read_data(settings, tokenizer, Path(folder))
    pairs = common.batch_at(pairs, 1, (work.steps + 1) * work.pairs, seed=0)  # in our order
    columns = "prompt", "chosen", "rejected"
    rows = [{key: tokenizer.decode(getattr(pair, key)) for key in columns} for pair in pairs]
    config = trl.DPOConfig(
        folder,
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=work.pairs // micro_batch_size,
        max_length=work.max_length,
        max_steps=work.steps + 1,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        beta=BETA,
        train_sampling_strategy="sequential",
        **timing.TRL_SETTINGS,
    )
    seconds: list[float] = []
    data, callbacks = datasets.Dataset.from_list(rows), [timing.clock(seconds)]
    trainer = trl.DPOTrainer(work.model, args=config, train_dataset=data, callbacks=callbacks)
    trainer.train()
    return {
        "seconds": seconds,
        "loss": [r["loss"] for r in trainer.state.log_history if "loss" in r],
    }


if __name__ == "__main__":
    work = tyro.cli(Work, description=__doc__)
    contenders: list = [("TRL", run_trl, size) for size in work.trl_micro_batch_sizes]
    for script in dpo, tdpo:
        run = partial(run_ours, script.train, script.Config)
        contenders += [(f"{script.__name__}.py", run, size) for size in work.our_micro_batch_sizes]
    timing.compare(contenders, work)
