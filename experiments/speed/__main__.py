"""Time a step here and in the peer, and check that both compute the same. It needs Linux.

    python -m experiments.speed grpo --data openai/gsm8k:main        # needs the test extra
    python -m experiments.speed dpo --data Anthropic/hh-rlhf --sides ours plain --device cuda

The sides no-swap, no-packing and no-sharing are ours without one trick, and plain has none of them.
A side such as peer@8 has that micro-batch size.
"""

import tempfile
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import tyro

import common
from experiments.speed import sides, timing
from experiments.speed.shared import Work
from plumbing import files
from plumbing.messages import require


def main(work: Work) -> None:
    usual = {"sides": ("ours", "peer")} | sides.module_of(work).USUAL
    work = replace(work, **{k: v for k, v in usual.items() if getattr(work, k) is None})
    known, asked = sides.known(work), {name.partition("@")[0] for name in work.sides}
    require(asked <= {*known}, f"--sides must be among {', '.join(known)}")
    require(work.data or work.name == "zero", f"{work.name} needs --data")
    with tempfile.TemporaryDirectory() as scratch:
        runs: dict = {name: partial(sides.run, name, work, scratch) for name in work.sides}
        results = timing.take_turns(runs, work.steps)
    rate = timing.product_rate(work.device, work.dtype)
    timing.tabulate(results, rate)
    print(f"A large product runs at {rate / 1e9:,.0f} GFLOP/s.")
    if work.output:
        hidden = {"data": Path(work.data).name, "output": None}
        files.write_json(work.output, {"work": asdict(work) | hidden, "rate": rate} | results)
    timing.require_agreement(results, 1e-3 if work.dtype == "float32" else 0.1)


if __name__ == "__main__":
    try:
        main(tyro.cli(Work, description=__doc__))
    except common.UserError as error:
        raise SystemExit(f"error: {error}") from None
