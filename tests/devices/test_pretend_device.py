"""Every script gives its recorded numbers on a second device, which keeps CUDA's rules.

That device cannot be uninstalled, so the cases run in processes of their own: this file's end.
"""

import importlib
import json
import os
import shutil
import sys
import traceback
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from helpers import ROOT, run_script
from release import cases

import common

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not torch.__version__.startswith("2.13."),
    reason="the device is made from private parts of torch 2.13, on Linux",
)

BF16 = {"dtype": "bfloat16", "max_steps": 1, "eval_size": 0}
ONE_RANK = {  # each is a case of cases.NUMBERS, and changes to its flags
    "zero": ("zero-3", {}),
    "lora": ("lora", {}),
    "scaling": ("scaling-sweep", {}),
    "instructgpt": ("instructgpt-all", {}),
    "grpo": ("grpo", {}),
    "r1": ("r1-final-rl", {}),
    "dpo": ("dpo", {}),
    "tdpo": ("tdpo-2", {}),
    "zero in bf16": ("zero-3", BF16),
    "lora in bf16": ("lora", BF16),
    "instructgpt in bf16": ("instructgpt-ppo", BF16 | {"eval_size": 2}),
    "grpo in bf16": ("grpo", BF16),
    "dpo in bf16": ("dpo", BF16),
    "tdpo in bf16": ("tdpo-2", BF16),
}
TWO_RANKS = {"zero-3 on two": ("zero-3", {}), "grpo on two": ("grpo", {"fsdp": True})}


def outcomes(folder, ranks):
    """For each case, its log and summary, or else its traceback."""
    shutil.copytree(cases.HERE / "inputs", folder / "inputs")
    path = f"{ROOT}:{ROOT / 'tests'}"
    words = [__file__, str(folder)]
    done = run_script(words, {}, ranks, timeout=600, PYTHONPATH=path, OMP_NUM_THREADS="1")
    assert done.returncode == 0, done.stderr
    return cases.read_json(folder / "outcomes.json")


@pytest.fixture(scope="module")
def on_one_rank(tmp_path_factory):
    return outcomes(tmp_path_factory.mktemp("one"), ranks=0)


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    return outcomes(tmp_path_factory.mktemp("two"), ranks=2)


def recorded(case):
    return cases.read_json(cases.HERE / "numbers.json")[case]


@pytest.mark.parametrize("name", ONE_RANK)
def test_a_script_gives_its_recorded_numbers(name, on_one_rank):
    case, changes = ONE_RANK[name]
    found = on_one_rank[name]
    assert isinstance(found, dict), found
    if not changes:
        assert not list(cases.differences(found, recorded(case)))
        return

    # Rounding may change a sample. That moves the gradient far more than it moves the entropy.
    [step] = found["log"]
    key = "entropy" if "entropy" in step else "grad_norm"
    in_fp32 = recorded(case)["log"][0][key]
    assert step[key] == pytest.approx(in_fp32, rel=0.2 if key == "entropy" else 0.02)
    assert step[key] != pytest.approx(in_fp32, rel=1e-6), "it did not run in bf16"


@pytest.mark.parametrize("name", TWO_RANKS)
def test_sharding_gives_the_recorded_numbers(name, on_two_ranks):
    expected = recorded(TWO_RANKS[name][0])
    for record in expected["log"]:  # what a rank holds and sends depends on the number of ranks
        record |= {key: cases.ANY for key in record if key.startswith("bytes/")}
    found = on_two_ranks[name]
    assert not list(cases.differences(found["log"], expected["log"]))
    assert not list(cases.differences(found["summary"]["after"], expected["summary"]["after"]))


def test_a_tensor_that_is_left_on_the_cpu_is_caught(on_one_rank):
    assert "expected all tensors on pretend, but one is on cpu" in on_one_rank["planted"]


# ---- In the other processes --------------------------------------------------------------------


class PackingWithAMistake(common.Packing):
    def __init__(self, *args):
        super().__init__(*args)
        self.kept = self.kept.cpu()


def train(name, case, changes):
    script = importlib.import_module(cases.script_of(case))
    cases.train(script, cases.NUMBERS[case], name, **changes)
    return cases.results(name) if common.rank() == 0 else None


def train_or_explain(*job):
    try:
        return train(*job)
    except Exception:
        return traceback.format_exc()


def main(folder):
    import pretend_device

    device = pretend_device.install()
    common.join_ranks("cpu")
    common.join_ranks = lambda *_: device

    os.chdir(folder)
    with patch("matplotlib.figure.Figure.savefig"):
        if common.world_size() > 1:
            found = {name: train(name, *job) for name, job in TWO_RANKS.items()}
        else:
            found = {name: train_or_explain(name, *job) for name, job in ONE_RANK.items()}
            with patch.object(common, "Packing", PackingWithAMistake):
                found["planted"] = train_or_explain("planted", "lora", {"eval_size": 0})
    if common.rank() == 0:
        (folder / "outcomes.json").write_text(json.dumps(found))
    if dist.is_initialized():
        dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
