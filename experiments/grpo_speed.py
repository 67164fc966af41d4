"""Time a GRPO step here and in TRL, on the same prompts, reward and objective, in fp32 on the CPU.

    python -m experiments.grpo_speed --data train.jsonl        # GSM8K's; needs the benchmark extra

Each side and micro-batch size runs alone in a fresh process, so that its peak memory is its own.
"""

import multiprocessing
import resource
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
import tyro

import common
import grpo
from common import Row


@dataclass
class Work:
    data: str
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompts: int = 2
    num_generations: int = 8
    new_tokens: int = 64
    steps: int = 3  # timed, after one to warm up
    our_micro_batch_sizes: tuple[int, ...] = (4, 8)
    trl_micro_batch_sizes: tuple[int, ...] = (2, 4, 8)
    output: Path = Path("docs/results/grpo_speed.json")


BETA, LEARNING_RATE = 0.04, 1e-6


def run_ours(work: Work, micro_batch_size: int, folder: str) -> tuple[list[float], list[float]]:
    config = grpo.Config(work.model, work.data, beta=BETA, learning_rate=LEARNING_RATE)
    config.batch_size, config.num_generations = work.prompts, work.num_generations
    config.max_completion_length, config.micro_batch_size = work.new_tokens, micro_batch_size
    config.max_steps, config.eval_size = work.steps + 1, 0
    config.device, config.output_dir = "cpu", folder
    grpo.train(config)
    log = common.read_rows(f"{folder}/metrics.jsonl", [])
    return [r["step_time"] for r in log], [r["completions/mean_length"] for r in log]


def run_trl(work: Work, micro_batch_size: int, folder: str) -> tuple[list[float], list[float]]:
    import datasets
    import transformers
    import trl

    rows = common.read_rows(work.data, [])
    rows, _ = grpo.hold_out([{"prompt": r["question"], "answer": r["answer"]} for r in rows])
    ours = common.batch_at(rows, 1, (work.steps + 1) * work.prompts, seed=0)  # in our order
    chats = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ours]
    times: list[float] = []

    def reward(completions: list[list[Row]], answer: list[str], **_: Any) -> list[float]:
        return grpo.accuracy_reward([turns[0]["content"] for turns in completions], answer)

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter() - self.started)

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
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    data = datasets.Dataset.from_list(chats)
    trainer = trl.GRPOTrainer(work.model, reward, config, data, callbacks=[Clock()])
    trainer.train()
    return times, [r["completions/mean_length"] for r in trainer.state.log_history if "reward" in r]


def measure(side: str, work: Work, micro_batch_size: int) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        times, lengths = (run_trl if side == "TRL" else run_ours)(work, micro_batch_size, folder)
    return {
        "side": side,
        "micro_batch_size": micro_batch_size,
        "median_seconds": median(times[1:]),
        "seconds": times[1:],
        "mean_completion_length": fmean(lengths[1:]),
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,  # Linux's unit
    }


def main(work: Work) -> None:
    jobs = [("papertrain", work, size) for size in work.our_micro_batch_sizes]
    jobs += [("TRL", work, size) for size in work.trl_micro_batch_sizes]
    jobs.sort(key=lambda job: job[2])  # so that the two sides take turns
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        results = pool.starmap(measure, jobs, chunksize=1)
    best = min(r["median_seconds"] for r in results if r["side"] == "TRL")
    print("\nside        micro-batch   s a step   against TRL's best   peak GB")
    for r in results:
        seconds = r["median_seconds"]
        print(f"{r['side']:<12}{r['micro_batch_size']:>11}{seconds:>11.1f}", end="")
        print(f"{best / seconds:>20.2f}x{r['peak_gb']:>10.2f}")
    settings = asdict(work) | {"data": Path(work.data).name, "threads": torch.get_num_threads()}
    work.output.parent.mkdir(parents=True, exist_ok=True)
    common.write_json(work.output, {"work": settings, "results": results})


if __name__ == "__main__":
    main(tyro.cli(Work, description=__doc__))
