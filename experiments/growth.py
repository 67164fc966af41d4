"""How a step's time and the peak memory grow at ten times the rows, the length and the group.

    python -m experiments.growth

The model is small, but its vocabulary is as large as a real one's, so that logits would show. It is
random and hardly ever stops, so samples reach their limit. Each run has a process to itself.
"""

import importlib
import json
import multiprocessing
import tempfile
from pathlib import Path
from random import Random
from typing import Any

import torch
import tyro

import common
from common import Row

SCRIPTS = "zero", "lora", "scaling", "instructgpt", "grpo", "r1", "dpo", "tdpo"
USUAL = {"rows": 4, "length": 48, "group": 4}  # rows are a batch's, and the file has 50 batches


def flags_for(script: str, folder: Path, rows: int, length: int, group: int) -> Row:
    def text(size: int) -> str:
        return "".join(rng.choices("abcdefgh", k=size))

    rng, data = Random(0), str(folder / "rows.jsonl")
    with open(data, "w", encoding="utf-8") as file:
        for _ in range(50 * rows):
            row = {name: text(length) for name in ("completion", "chosen", "rejected", "text")}
            print(json.dumps(row | {"prompt": text(8), "answer": "1"}), file=file)
    flags: Row = dict(batch_size=rows, micro_batch_size=4, output_dir=f"{folder}/run", device="cpu")
    if script == "scaling":
        flags |= dict(widths=(64,), tokens=(str(2 * rows * length),), check_factor=0, eval_size=1)
        return flags | dict(data=data, tokenizer=f"{folder}/model", max_length=length)

    flags |= dict(model=f"{folder}/model", max_steps=2, eval_size=0, max_length=length + 32)
    sampling = dict(max_completion_length=length, num_generations=group, data=data)
    own: dict[str, Row] = {
        "zero": dict(data=data, max_length=length, dtype="float32"),
        "instructgpt": dict(sft_data=data, rm_data=data, ppo_data=data),
        "grpo": sampling | dict(generation_batch_size=32),
        "r1": sampling | dict(stage="zero"),
    }
    own["instructgpt"] |= dict(max_completion_length=length, num_mini_batches=1)
    return flags | own.get(script, {"data": data})


def measure(script: str, size: dict[str, int], vocabulary: int) -> Row:
    module: Any = importlib.import_module(script)
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        tokenizer = common.byte_tokenizer()
        tokenizer.spec["added_tokens"][0]["id"] = vocabulary - 1
        model = common.Transformer(common.ModelConfig(vocabulary, 64, 168, 2, 4))
        common.save(model, tokenizer, Path(folder, "model"))
        summary = module.train(module.Config(**flags_for(script, Path(folder), **size)))
        last = common.read_rows(f"{folder}/run/metrics.jsonl", [])[-1]
    return {"seconds": last["step_time"], "peak_gb": summary["peak_memory_bytes"] / 1e9}


def main(
    scripts: tuple[str, ...] = SCRIPTS,
    factor: int = 10,
    vocabulary: int = 32768,
    output: Path = Path("docs/results/growth.json"),
) -> None:
    sizes = {"usual": USUAL} | {key: USUAL | {key: factor * USUAL[key]} for key in USUAL}
    results: Row = {script: {} for script in scripts}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for script in scripts:
            for name in sizes if script in ("grpo", "r1") else [*sizes][:-1]:
                results[script][name] = pool.apply(measure, (script, sizes[name], vocabulary))
    print(f"\n{'':<12}" + "".join(f"{name:>20}" for name in sizes))
    for script, runs in results.items():
        cells = ("{seconds:>10.2f} s{peak_gb:>5.2f} GB".format(**run) for run in runs.values())
        print(f"{script:<12}" + "".join(cells))
    common.write_json(output, results)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
