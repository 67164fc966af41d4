"""Time a step of lora.py and of TRL with PEFT on the same rows, in fp32 on the CPU.

    python -m experiments.lora_speed --data trainset.csv        # E2E; needs the test extra

PEFT adapts GPT-2's fused q, k and v as one matrix, so the two losses agree only at the start.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import tyro

import common
import lora
from common import Row
from experiments import timing


@dataclass
class Work:
    data: str
    model: str = "openai-community/gpt2"
    rows: int = 8
    steps: int = 7  # timed, after one to warm up
    our_micro_batch_sizes: tuple[int, ...] = (8,)
    trl_micro_batch_sizes: tuple[int, ...] = (2, 8)
    output: Path = Path("docs/results/lora_speed.json")


def settings(work: Work) -> lora.Config:
    config = lora.Config(work.model, work.data, prompt_column="mr", completion_column="ref")
    config.batch_size, config.max_steps, config.learning_rate = work.rows, work.steps + 1, 1e-3
    config.eval_size, config.device = 0, "cpu"
    return config


def run_ours(work: Work, micro_batch_size: int, folder: str) -> Row:
    lora.train(replace(settings(work), micro_batch_size=micro_batch_size, output_dir=folder))
    log = common.read_rows(f"{folder}/metrics.jsonl", [])
    return {"seconds": [r["step_time"] for r in log], "loss": [r["loss"] for r in log]}


def run_trl(work: Work, micro_batch_size: int, folder: str) -> Row:
    import datasets
    import peft
    import trl

    ours = settings(work)
    examples, _ = lora.read_data(ours, common.load(work.model)[1])
    spans = [row[0] for row in common.batch_at(examples, 1, (work.steps + 1) * work.rows, seed=0)]
    ids = [span.prompt + span.rest for span in spans]
    masks = [[0] * len(span.prompt) + [1] * len(span.rest) for span in spans]
    config = trl.SFTConfig(
        folder,
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=work.rows // micro_batch_size,
        max_steps=ours.max_steps,
        learning_rate=ours.learning_rate,
        lr_scheduler_type="constant",
        completion_only_loss=True,
        train_sampling_strategy="sequential",
        **timing.TRL_SETTINGS,
    )
    config.model_init_kwargs |= dict(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    seconds: list[float] = []
    trainer = trl.SFTTrainer(
        work.model,
        args=config,
        train_dataset=datasets.Dataset.from_dict({"input_ids": ids, "completion_mask": masks}),
        peft_config=peft.LoraConfig(r=4, lora_alpha=32, fan_in_fan_out=True, task_type="CAUSAL_LM"),
        callbacks=[timing.clock(seconds)],
    )
    trainer.train()
    losses = [r["loss"] for r in trainer.state.log_history if "loss" in r]
    return {"seconds": seconds, "loss": losses}


if __name__ == "__main__":
    work = tyro.cli(Work, description=__doc__)
    contenders: list = [("TRL", run_trl, size) for size in work.trl_micro_batch_sizes]
    contenders += [("lora.py", run_ours, size) for size in work.our_micro_batch_sizes]
    timing.compare(contenders, work)
