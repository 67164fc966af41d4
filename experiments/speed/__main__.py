"""Time a step here and in the peer, and check that both compute the same. It needs Linux.

    python -m experiments.speed grpo --data openai/gsm8k:main        # needs the test extra
    python -m experiments.speed dpo --data Anthropic/hh-rlhf --sides ours peer tdpo
    python -m experiments.speed all --shape qwen2.5-1.5b --device cuda --dtype bfloat16

The side compiled is ours with --compile, which on a GPU samples by CUDA graphs.
A side such as peer@8 has that micro-batch size.
With --shape, the model and the rows are random, and nothing is downloaded.
"""

import tempfile
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch
import tyro

import common
from common import Row, require
from experiments.speed import sides, synthetic, timing
from experiments.speed.shared import Work
from plumbing import files

ALL = ["sampling", "grpo", "ppo", "dpo", "lora"]


def main(asked: Work) -> None:
    names: list = ALL if asked.name == "all" else [asked.name]
    works = [with_usual_sizes(replace(asked, name=name)) for name in names]
    check(asked, works)

    reports = {}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        model = synthetic.write_model(asked.shape, scratch / "model") if asked.shape else None
        for work in works:
            reports[work.name] = measure(work, model, scratch)

    if asked.output:
        files.write_json(asked.output, reports if asked.name == "all" else reports[asked.name])
    tolerance = 1e-3 if asked.dtype == "float32" else 0.1
    for work in works:
        if len(work.sides) > 1:
            results = {side: reports[work.name][side] for side in work.sides}
            timing.require_agreement(results, tolerance)


def with_usual_sizes(work: Work) -> Work:
    module = sides.module_of(work)
    usual = {"sides": ("ours",) if work.shape else ("ours", "peer"), "steps": 5} | module.USUAL
    if work.device == "cuda":
        usual |= getattr(module, "USUAL_ON_GPU", {})
    if work.shape:
        usual["model"] = None
    missing = {key: value for key, value in usual.items() if getattr(work, key) is None}
    return replace(work, **missing)


def check(asked: Work, works: list[Work]) -> None:
    if asked.shape:
        require(asked.name != "zero", "zero takes --width and --layers, and no --shape")
        require(not asked.model, "choose one of --model and --shape")
    else:
        require(asked.name != "all", "all needs --shape, since each work has data of its own")
        require(asked.data or asked.name == "zero", f"{asked.name} needs --data or --shape")
    for work in works:
        known = sides.known(work)
        require(sides.kinds_in(work) <= {*known}, f"--sides must be among {', '.join(known)}")
        require(work.steps > 0, "--steps must be 1 or more")
    require(asked.device == "cpu" or torch.cuda.is_available(), "--device cuda needs a GPU")


def measure(work: Work, random_model: str | None, scratch: Path) -> Row:
    """Run the sides of one work, and print their table. Returns every step's figures."""
    described = asdict(work) | {"data": Path(work.data).name, "output": None}
    if random_model:
        work = replace(work, model=random_model)
    if random_model and not work.data:
        count = (1 + work.steps) * work.rows
        file = scratch / f"{work.name}.jsonl"
        work = replace(work, data=synthetic.write_rows(work.name, count, work.tokens, file))

    runs: dict = {name: partial(sides.run, name, work, scratch) for name in work.sides}
    results = timing.take_turns(runs, work.steps)

    rate = timing.product_rate(work.device, work.dtype)
    peak = 1e12 * work.peak_tflops if work.peak_tflops else rate
    hardware = timing.hardware(work.device)
    samples = f" x {work.group} samples" if work.group else ""
    print(f"\n{work.name}: {work.rows} rows{samples} of up to {work.tokens} tokens")
    print(f"in {work.dtype}, on {hardware}")
    timing.tabulate(results, peak)
    print(f"MFU is a share of {peak / 1e9:,.0f} GFLOP/s.", end=" ")
    print(f"A large matrix product runs at {rate / 1e9:,.0f} GFLOP/s.", flush=True)
    return {"work": described, "hardware": hardware, "rate": rate} | results


if __name__ == "__main__":
    try:
        main(tyro.cli(Work, description=__doc__))
    except common.UserError as error:
        raise SystemExit(f"error: {error}") from None
