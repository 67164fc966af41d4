"""Time a GRPO step here and in TRL, on the same prompts, reward and objective, in fp32 on the CPU.

python -m experiments.grpo_speed --data train.jsonl        # GSM8K's; needs the test extra
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

import common
import grpo
from common import Row
from experiments import timing


@dataclass
class Work:
    data: str
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompts: int = 2
    num_generations: int = 8
    new_tokens: int = 64
    steps: int = 3  # timed, after one to warm up
    our_micro_batch_sizes: tuple[int, ...] = (4,)
    trl_micro_batch_sizes: tuple[int, ...] = (2,)  # 4 and 8 are no faster, and take more memory
    output: Path = Path("docs/results/grpo_speed.json")


BETA, LEARNING_RATE, LENGTH = 0.04, 1e-6, "completions/mean_length"


def run_ours(work: Work, micro_batch_size: int, folder: str) -> Row:
    config = grpo.Config(work.model, work.data, beta=BETA, learning_rate=LEARNING_RATE)
    config.batch_size, config.num_generations = work.prompts, work.num_generations
    config.max_completion_length, config.micro_batch_size = work.new_tokens, micro_batch_size
    config.max_steps, config.eval_size = work.steps + 1, 0
    config.device, config.output_dir = "cpu", folder
    grpo.train(config)
    log = common.read_rows(f"{folder}/metrics.jsonl", [])
    return {"seconds": [r["step_time"] for r in log], LENGTH: [r[LENGTH] for r in log]}


def run_trl(work: Work, micro_batch_size: int, folder: str) -> Row:
    import datasets
    import trl

    rows = common.read_rows(work.data, [])
    rows, _ = grpo.hold_out([{"prompt": r["question"], "answer": r["answer"]} for r in rows])
    ours = common.batch_at(rows, 1, (work.steps + 1) * work.prompts, seed=0)  # in our order
    chats = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ours]
    seconds: list[float] = []

    def reward(completions: list[list[Row]], answer: list[str], **_: Any) -> list[float]:
        return grpo.accuracy_reward([turns[0]["content"] for turns in completions], answer)

    config = trl.GRPOConfig(
        folder,
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=work.prompts * work.num_generations // micro_batch_size,
        num_generations=work.num_generations,
        max_completion_length=work.new_tokens,
        max_steps=work.steps + 1,
        learning_rate=LEARNING_RATE,
        beta=BETA,
        loss_type="grpo",
        use_bias_correction_kl=False,
        shuffle_dataset=False,
        **timing.TRL_SETTINGS,
    )
    data = datasets.Dataset.from_list(chats)
    trainer = trl.GRPOTrainer(work.model, reward, config, data, callbacks=[timing.clock(seconds)])
    trainer.train()
    log = [r for r in trainer.state.log_history if LENGTH in r]
    return {"seconds": seconds, LENGTH: [r[LENGTH] for r in log]}


if __name__ == "__main__":
    work = tyro.cli(Work, description=__doc__)
    ours = [("grpo.py", run_ours, size) for size in work.our_micro_batch_sizes]
    timing.compare([*ours, *[("TRL", run_trl, size) for size in work.trl_micro_batch_sizes]], work)
