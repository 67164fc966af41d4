"""The runs that hold the release in place, and how their results are compared with the records.

record.py has run these cases on a release, and the tests here run them on today's code.
A case's name begins with its script's. Paths are relative to a copy of this folder.
"""

import json
import math
import os
import runpy
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent

# ---- Settings that several cases share ---------------------------------------------------------

# The model "taught" writes only well-formed answers, so no case meets a corner of the grader.
# The model "random" seldom repeats a reply, so no two scores are tied but for rounding.
STEPS = dict(max_steps=3, batch_size=3, micro_batch_size=2, learning_rate=0.01, eval_steps=2)
GRPO = STEPS | dict(
    model="inputs/taught",
    data="inputs/sums.jsonl",
    eval_data="inputs/sums_eval.jsonl",
    num_generations=4,
    micro_batch_size=5,
    max_completion_length=12,
    learning_rate=0.003,
)
GRPO_OWN = GRPO | dict(
    model="inputs/random",
    data="inputs/prompts.jsonl",
    eval_data="inputs/prompts_eval.jsonl",
    reward="inputs/own_rewards.py:ones",
    max_completion_length=6,
    learning_rate=0.01,
)
ITERATIVE = GRPO_OWN | dict(iterative=True, round_steps=2, reward_steps=2)
PAIR_FILES = dict(data="inputs/pairs.jsonl", eval_data="inputs/pairs_eval.jsonl")
PAIRS = STEPS | PAIR_FILES | dict(model="inputs/random", sample_length=4)
SFT_FIRST = dict(sft_steps=2, sft_learning_rate=0.01)
REPLY_FILES = dict(data="inputs/replies.jsonl", eval_data="inputs/replies_eval.jsonl")
LORA = STEPS | REPLY_FILES | dict(model="inputs/random")
ZERO = STEPS | dict(
    model="inputs/random",
    data="inputs/text.txt",
    eval_data="inputs/text_eval.txt",
    max_length=12,
    dtype="float32",
)
SWEEP = dict(  # two runs and a larger one: too few to fit a law, which would magnify rounding
    data="inputs/text.txt",
    tokenizer="inputs/random",
    widths=(8, 16),
    tokens=("320",),
    layers=1,
    max_length=8,
    batch_size=4,
    micro_batch_size=3,
    eval_size=8,
    check_factor=2.5,
)
TABLE = dict(table="inputs/runs.csv", predict=("7B", "2T"), budget="1e21", bootstrap=0)
INSTRUCTGPT = STEPS | dict(
    model="inputs/random",
    batch_size=4,
    sft_learning_rate=0.01,
    rm_learning_rate=0.02,
    warmup_steps=2,
    num_mini_batches=2,
    max_length=12,
    max_completion_length=5,
)
TEN_PROMPTS = dict(
    sft_data="inputs/ten_replies.jsonl",
    rm_data="inputs/ten_rankings.jsonl",
    ppo_data="inputs/ten_replies.jsonl",
    pretrain_data="inputs/text.txt",
)
PPO = INSTRUCTGPT | dict(
    stage="ppo",
    data="inputs/prompts.jsonl",
    eval_data="inputs/prompts_eval.jsonl",
    reward_model="inputs/reward_model",
)
R1 = STEPS | dict(
    model="inputs/taught",
    data="inputs/questions.jsonl",
    eval_data="inputs/questions_eval.jsonl",
    num_generations=4,
    micro_batch_size=5,
    max_completion_length=10,
    learning_rate=0.003,
    sft_learning_rate=0.003,
    beta=0.1,
    reference_steps=2,
    rejection_prompts=8,
    eval_samples=3,
)
R1_TRACES = R1 | dict(data="inputs/traces.jsonl")
R1_GENERAL = dict(general_data="inputs/general.jsonl", general_reward="inputs/own_rewards.py:ones")
R1_ALL = R1 | R1_GENERAL | dict(student="inputs/taught")

# ---- A few steps of each script and mode -------------------------------------------------------

# These numbers do not depend on the rule for held-out rows. Where --eval-data cannot replace the
# split, a file has ten prompts, of which the released rule and today's hold out the same one.
# Only the pretraining text of instructgpt-all is split by today's rule.
NUMBERS = {
    "grpo": GRPO,
    "grpo-process": GRPO | dict(process=True),
    "grpo-process-own-reward": GRPO_OWN | dict(reward="inputs/own_rewards.py:line_lengths"),
    "grpo-two-iterations": GRPO_OWN | dict(num_iterations=2, temperature=0.8, warmup_steps=2),
    "grpo-dr-grpo": GRPO_OWN | dict(loss_type="dr_grpo"),
    "grpo-dapo": GRPO_OWN | dict(loss_type="dapo", num_iterations=2, beta=0.0),
    "grpo-iterative": ITERATIVE,
    "dpo": PAIRS | dict(batch_size=8, micro_batch_size=3, warmup_steps=2),  # into a second epoch
    "dpo-sft": PAIRS | SFT_FIRST,
    "dpo-chat-template": PAIRS | dict(model="inputs/chat"),
    "tdpo-1": PAIRS | dict(variant=1),
    "tdpo-2": PAIRS | dict(warmup_steps=2),
    "tdpo-sft": PAIRS | SFT_FIRST | dict(alpha=2.0),
    "lora": LORA | dict(warmup_steps=2),
    "lora-full": LORA | dict(lora_r=0, gradient_checkpointing=True),
    "lora-all-linear": LORA | dict(model="inputs/gpt2", target_modules=("all-linear",), lora_r=2),
    "lora-from-adapter": LORA | dict(adapter="inputs/random_lora/adapter"),
    "lora-dropout": LORA | dict(lora_dropout=0.25),
    "lora-chats": LORA | dict(model="inputs/chat", data="inputs/chats.jsonl"),
    "zero-0": ZERO | dict(stage=0),
    "zero-1": ZERO | dict(stage=1, warmup_steps=2),
    "zero-2": ZERO | dict(stage=2, from_scratch=True),
    "zero-3": ZERO | dict(stage=3, model="inputs/gpt2"),
    "zero-bfloat16": ZERO | dict(dtype="bfloat16", learning_rate=0.001),
    "scaling-sweep": SWEEP,
    "scaling-table": TABLE,
    "instructgpt-sft": INSTRUCTGPT | REPLY_FILES | dict(stage="sft"),
    "instructgpt-rm": INSTRUCTGPT | PAIR_FILES | dict(stage="rm"),
    "instructgpt-ppo": PPO | dict(temperature=0.8),
    "instructgpt-all": INSTRUCTGPT | TEN_PROMPTS | dict(ptx_coef=0.5),
    "r1-zero": R1 | dict(stage="zero", beta=0.0, warmup_steps=2),
    "r1-cold-start": R1_TRACES | dict(stage="cold-start"),
    "r1-reasoning-rl": R1 | dict(stage="reasoning-rl", language_weight=0.5, temperature=0.8),
    "r1-rejection-sft": R1 | dict(stage="rejection-sft", teacher="inputs/taught"),
    "r1-final-rl": R1 | R1_GENERAL | dict(stage="final-rl"),
    "r1-distill": R1_TRACES | dict(stage="distill"),
    "r1-all": R1_ALL,
}

# ---- Runs that the release began, and that were stopped part way -------------------------------

# Each holds out its own split, by the rule of its release.
# A run saved after step 3, logged step 4 and was stopped in step 5; the sweep, in its second run.
OWN_SPLIT = dict(eval_data=None, max_steps=5, save_steps=3)
ALL_STEPS = dict(
    sft_data="inputs/replies.jsonl",
    rm_data="inputs/pairs.jsonl",
    ppo_data="inputs/prompts.jsonl",
    pretrain_data="inputs/text.txt",
    rm_epochs=2,
)
STOPPED = {
    "grpo": GRPO | OWN_SPLIT | dict(max_length=20),
    "grpo-iterative": ITERATIVE | OWN_SPLIT | dict(max_length=14),
    "dpo": PAIRS | OWN_SPLIT | dict(batch_size=6),
    "dpo-sft": PAIRS | OWN_SPLIT | SFT_FIRST,
    "tdpo": PAIRS | OWN_SPLIT,
    "lora": LORA | OWN_SPLIT,
    "lora-from-adapter": LORA | OWN_SPLIT | dict(adapter="inputs/random_lora/adapter"),
    "lora-full": LORA | OWN_SPLIT | dict(lora_r=0),
    "zero": ZERO | OWN_SPLIT,
    "scaling": SWEEP,
    "instructgpt-in-rm": INSTRUCTGPT | OWN_SPLIT | ALL_STEPS,
    "instructgpt-in-ppo": INSTRUCTGPT | OWN_SPLIT | ALL_STEPS,
    "r1": R1_ALL | OWN_SPLIT | dict(seed=1),  # with seed 0, one token is decided by rounding
}
STOPPED_IN_STAGE = {"instructgpt-in-rm": "rm", "instructgpt-in-ppo": "ppo", "r1": "final-rl"}

# ---- Running a case ----------------------------------------------------------------------------


def script_of(case):
    return case.partition("-")[0]


@contextmanager
def workspace(folder):
    """Work in `folder`, beside a copy of the inputs. Plots are left empty, to save time."""
    shutil.copytree(HERE / "inputs", Path(folder, "inputs"))
    previous = os.getcwd()
    os.chdir(folder)
    try:
        with mock.patch("matplotlib.figure.Figure.savefig", _save_empty_figure):
            yield
    finally:
        os.chdir(previous)


def _save_empty_figure(figure, path, **_):
    Path(path).touch()


def train(script, settings, output_dir, **changes):
    config = script.Config(**settings | changes, output_dir=output_dir, device="cpu")
    return script.train(config)


def run_command(name, *words):
    """Do what `python NAME.py WORDS` does, in this process."""
    file = str(ROOT / f"{name}.py")
    with mock.patch.object(sys, "argv", [file, *words]):
        runpy.run_path(file, run_name="__main__")


# ---- Reading and comparing results -------------------------------------------------------------

ANY = "any value"  # in a record, for what differs from run to run: only its key is pinned

# Far above what another CPU's rounding does in a few steps, and far below a step's effect.
RELATIVE, ABSOLUTE = 1e-4, 1e-5
COARSER = {"zero-bfloat16": 0.01}  # bf16 keeps three digits, and each CPU rounds it differently


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def read_log(folder):
    lines = Path(folder, "metrics.jsonl").read_text("utf-8").splitlines()
    return [json.loads(line) for line in lines]


def results(folder):
    return {"log": read_log(folder), "summary": read_json(Path(folder, "summary.json"))}


def differences(found, recorded, relative=RELATIVE, where="results"):
    """Describe each place where `found` departs from the record. It may have more keys."""
    if isinstance(recorded, dict) and isinstance(found, dict):
        for key, value in recorded.items():
            if key in found:
                yield from differences(found[key], value, relative, f"{where}[{key!r}]")
            else:
                yield f"{where} has lost the key {key!r}"
    elif isinstance(recorded, list) and isinstance(found, list) and len(found) == len(recorded):
        for i, value in enumerate(recorded):
            yield from differences(found[i], value, relative, f"{where}[{i}]")
    elif not _agree(found, recorded, relative):
        yield f"{where} is {found!r}, and was {recorded!r} in the release"


def _agree(found, recorded, relative):
    if isinstance(recorded, float) and isinstance(found, int | float):
        return math.isclose(found, recorded, rel_tol=relative, abs_tol=ABSOLUTE)
    return recorded == ANY or found == recorded


def changed_numbers(script, case, folder):
    """Run a case of NUMBERS in `folder`, and list how it departs from the release's results."""
    with workspace(folder):
        returned = train(script, NUMBERS[case], "out")
    found = results(Path(folder, "out"))
    recorded = read_json(HERE / "numbers.json")[case]
    relative = COARSER.get(case, RELATIVE)
    changes = list(differences(found, recorded, relative))
    return changes or list(differences(returned, recorded["summary"], relative, "returned"))
