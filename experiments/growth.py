"""How a step's time and the peak memory grow at ten times the rows, the length and the group.

    python -m experiments.growth

The model is small, but its vocabulary is as large as a real one's, so that logits would show. It is
random and hardly ever stops, so samples reach their limit. Each run has a process to itself.

    python -m experiments.growth --reading

measures instead the time and the memory that it takes to read large files of chats, pairs and text.
"""

import importlib
import json
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from random import Random
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
import tyro

import common
from common import Row
from plumbing import files, pretrained
from plumbing.data import sources
from plumbing.models.tokenizer import byte_tokenizer
from plumbing.runs.results import peak_memory_bytes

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
        tokenizer = byte_tokenizer()
        tokenizer.spec["added_tokens"][0]["id"] = vocabulary - 1
        model = common.Transformer(common.ModelConfig(vocabulary, 64, 168, 2, 4))
        pretrained.save(model, tokenizer, Path(folder, "model"))
        summary = module.train(module.Config(**flags_for(script, Path(folder), **size)))
        last = sources.read_rows(f"{folder}/run/metrics.jsonl", [])[-1]
    return {"seconds": last["step_time"], "peak_gb": summary["peak_memory_bytes"] / 1e9}


# ---- Reading large files -----------------------------------------------------------------------

READERS = {"chats": "lora", "pairs": "dpo", "text": "zero"}
PROSE = " ".join(" ".join(topics.values()).split())  # Python's manual, which every Python has


def lines_of(kind: str) -> Iterator[str]:
    """Lines of about 1,000 bytes without end. A chat has two exchanges."""
    rng = Random(0)

    def passage(length: int) -> str:
        start = rng.randrange(len(PROSE) - length)
        return PROSE[start : start + length]

    while True:
        if kind == "text":
            yield passage(1000)
        elif kind == "pairs":
            pair = {"prompt": passage(150), "chosen": passage(400), "rejected": passage(400)}
            yield json.dumps(pair)
        else:
            turns = [("user", 100), ("assistant", 330)] * 2
            messages = [{"role": role, "content": passage(length)} for role, length in turns]
            yield json.dumps({"messages": messages})


def measure_reading(kind: str, megabytes: float, tokenizer_name: str) -> Row:
    """The time and the peak memory up to a run's first batch, and the time of its steps."""
    figures: Row = {}
    batch_at = common.batch_at

    def note_the_first_batch(*arguments: Any) -> Any:
        figures.setdefault("seconds", time.perf_counter() - started)
        figures.setdefault("peak_bytes", peak_memory_bytes())
        return batch_at(*arguments)

    script: Any = importlib.import_module(READERS[kind])
    tokenizer = pretrained.load_tokenizer(tokenizer_name)
    model = common.Transformer(common.ModelConfig(tokenizer.vocab_size, 16, 32, 1, 2))
    with tempfile.TemporaryDirectory() as folder:
        pretrained.save(model, tokenizer, Path(folder, "model"))
        data = Path(folder, "data.txt" if kind == "text" else "data.jsonl")
        lines = lines_of(kind)
        size = 0
        with open(data, "wb") as file:
            while size < megabytes * 1e6:
                size += file.write(next(lines).encode() + b"\n")

        paths = dict(model=f"{folder}/model", data=str(data), output_dir=f"{folder}/run")
        short = dict(max_steps=5, batch_size=1, max_length=384, eval_size=0, device="cpu")
        started = time.perf_counter()
        with patch.object(common, "batch_at", note_the_first_batch):
            script.train(script.Config(**paths, **short))
        steps = [row["step_time"] for row in sources.read_rows(f"{folder}/run/metrics.jsonl", [])]
    return figures | {"bytes": size, "step_seconds": median(steps)}


def compare_reading(megabytes: tuple[float, ...], tokenizer: str) -> Row:
    """Print a table in Markdown. Memory is counted above that of a run on a file of 0.1 MB."""
    results: Row = {}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for kind in READERS:
            sizes = [0.1, *megabytes]
            results[kind] = [pool.apply(measure_reading, (kind, mb, tokenizer)) for mb in sizes]

    print("\n| File | To the first step | Peak memory | Added per byte of input | One step |")
    print("|---|---|---|---|---|")
    for kind, (small, *runs) in results.items():
        for run in runs:
            added = (run["peak_bytes"] - small["peak_bytes"]) / run["bytes"]
            cells = [
                f"{run['bytes'] / 1e6:.0f} MB of {kind}, `{READERS[kind]}.py`",
                f"{run['seconds']:.0f} s",
                f"{run['peak_bytes'] / 1e9:.2f} GB",
                f"{added:.1f} bytes",
                f"{run['step_seconds']:.2f} s",
            ]
            print(f"| {' | '.join(cells)} |")
    return results


def main(
    scripts: tuple[str, ...] = SCRIPTS,
    factor: int = 10,
    vocabulary: int = 32768,
    output: Path = Path("docs/results/growth.json"),
    reading: bool = False,
    megabytes: tuple[float, ...] = (20, 200),
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    if reading:
        results = compare_reading(megabytes, tokenizer)
        files.write_json(output.with_stem(f"{output.stem}_reading"), results)
        return

    sizes = {"usual": USUAL} | {key: USUAL | {key: factor * USUAL[key]} for key in USUAL}
    results = {script: {} for script in scripts}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for script in scripts:
            for name in sizes if script in ("grpo", "r1") else [*sizes][:-1]:
                results[script][name] = pool.apply(measure, (script, sizes[name], vocabulary))
    print(f"\n{'':<12}" + "".join(f"{name:>20}" for name in sizes))
    for script, runs in results.items():
        cells = ("{seconds:>10.2f} s{peak_gb:>5.2f} GB".format(**run) for run in runs.values())
        print(f"{script:<12}" + "".join(cells))
    files.write_json(output, results)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
