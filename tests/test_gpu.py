"""Each script on a GPU, against its own run on the CPU in fp32. See docs/gpu.md.

    pytest tests/test_gpu.py
    PAPERTRAIN_SHAPE=qwen2.5-0.5b pytest tests/test_gpu.py      # a name, or a config.json
    PAPERTRAIN_DEVICE=cpu pytest tests/test_gpu.py              # a rehearsal, with no GPU

The model and the data are random, so nothing is downloaded.
"""

import importlib
import json
import os
import shutil
import string
import sys
from functools import cache
from pathlib import Path
from random import Random
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import ROOT, interrupt, metrics, run_script, summary, weights, write_jsonl
from launching import DRAWING, SCRIPTS
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

import common
from experiments.speed import synthetic
from plumbing import pretrained
from plumbing.models import devices
from plumbing.models.tokenizer import byte_tokenizer
from plumbing.runs.stopping import Stopped

DEVICE = os.environ.get("PAPERTRAIN_DEVICE", "cuda")
SHAPE = os.environ.get("PAPERTRAIN_SHAPE", "small" if DEVICE == "cuda" else "tiny")
STEPS = 4

lacks_cuda = DEVICE == "cuda" and not torch.cuda.is_available()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(lacks_cuda, reason="needs CUDA")]
each_script = pytest.mark.parametrize("script", SCRIPTS)


class Tolerance(NamedTuple):
    figure: float  # of the log and the evaluation: relative, and also absolute
    gradient: float  # each tensor's error, as a share of its norm
    update: float  # the final weights' error, as a share of what training changed


# Adam moves a weight as far for a gradient near 0 as for any other, so the update is the noisiest.
TOLERANCES = {"float32": Tolerance(1e-3, 2e-3, 0.02), "bfloat16": Tolerance(0.05, 0.15, 0.3)}

# ---- The runs ----------------------------------------------------------------------------------


def letters(rng, most):
    return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(1, most)))


def write_inputs(folder):
    """A random model and random data. Returns the flags of a short run of each script on them."""
    rng = Random(0)
    rows = {"pairs": [], "replies": [], "problems": []}
    for i in range(40):
        prompt = f"{letters(rng, 12)} {i}?"
        good = f"yes {letters(rng, 12)}"
        bad = f"no {letters(rng, 12)}"
        rows["pairs"].append({"prompt": prompt, "chosen": good, "rejected": bad})
        rows["replies"].append({"prompt": prompt, "completion": good})
        rows["problems"].append({"prompt": prompt, "answer": rng.choice("01")})
    pairs, replies, problems = (write_jsonl(folder / f"{key}.jsonl", rows[key]) for key in rows)
    text = folder / "text.txt"
    text.write_text(" ".join(letters(rng, 8) for _ in range(2000)))
    reward = folder / "reward.py"
    reward.write_text("def ones(completions, **_):\n    return [c == '1' for c in completions]\n")
    model = synthetic.write_model(SHAPE, folder / "model")

    rate = 0.02 / synthetic.read_shape(SHAPE).hidden_size  # so that a few steps move the figures
    shared = dict(
        model=model,
        max_steps=STEPS,
        learning_rate=rate,
        warmup_steps=0,
        batch_size=5,  # which neither two ranks nor the micro-batches divide
        micro_batch_size=2,
        max_length=128,
        eval_size=3,
    )
    preferences = dict(shared, data=pairs, beta=0.1, eval_steps=0)
    # The gradient jumps where the ratio is clipped, and rounding could put a token on either side.
    rl = dict(shared, max_completion_length=48, epsilon=10)
    groups = dict(rl, data=problems, num_generations=4, batch_size=3, micro_batch_size=5)
    return {
        "zero": dict(shared, data=str(text), stage=3, max_length=32),
        "lora": dict(shared, data=replies),
        "scaling": dict(  # it makes models of its own
            data=str(text),
            widths=[32, 64],
            tokens=["512"],
            max_length=32,
            batch_size=4,
            micro_batch_size=3,
            learning_rate=0.05,
            eval_size=8,
            check_factor=0,
            bootstrap=0,
        ),
        "instructgpt": dict(
            rl,
            sft_data=replies,
            rm_data=pairs,
            ppo_data=problems,
            pretrain_data=str(text),
            sft_learning_rate=rate,
            rm_learning_rate=rate,
            num_mini_batches=2,
        ),
        "grpo": dict(groups, num_iterations=2),
        "r1": dict(
            groups,
            general_data=replies,
            general_reward=f"{reward}:ones",
            student=model,
            system_prompt="",
            sft_learning_rate=rate,
            rejection_prompts=8,
            eval_samples=2,
        ),
        "dpo": preferences,
        "tdpo": preferences,
    }


def fixed_replies(generate):
    """Rounding changes what is sampled, and then two runs could not be compared.

    So the sampler runs, but each run is handed replies that depend on the seeds alone.
    They have R1's form, and half are right.
    """
    tokenizer = byte_tokenizer()

    def replay(model, prompts, seeds, stop_ids, limit, temperature=1.0, samples=1):
        generate(model, prompts, seeds, stop_ids, min(limit, 3), temperature, samples)
        replies = []
        for seed in seeds:
            rng = Random(str(seed))
            for _ in range(samples):
                text = f"<think>{letters(rng, 12)}</think><answer>{rng.choice('01')}</answer>"
                replies.append(tokenizer.encode_reply(text)[:limit])
        return replies

    return replay


def train(script, settings):
    module = importlib.import_module(script)
    with patch.object(common, "generate", fixed_replies(common.generate)), patch(DRAWING):
        module.train(module.Config(**settings))
    if common.rank() == 0:  # the comparisons need no checkpoint and no stage's folder
        for path in Path(settings["output_dir"]).iterdir():
            if path.is_dir() and path.name != "model":
                shutil.rmtree(path)


def folded(gradient, length=65521):
    """A long gradient is cut into pieces that are added up, so that any model's fit in memory.

    The length is a prime, so that a matrix's columns do not line up.
    """
    flat = gradient.detach().flatten().float()
    if len(flat) > length:
        flat = F.pad(flat, (0, -len(flat) % length)).view(-1, length).sum(0)
    return flat.to("cpu", copy=True)


class Result(NamedTuple):
    folder: Path
    gradients: list  # for each step of any optimizer, each of its weights' gradients


def record(script, settings, folder, device=DEVICE, **changes):
    """Train, and keep every gradient that an optimizer was given."""
    gradients = []

    def keep(optimizer, *_):
        held = [p for group in optimizer.param_groups for p in group["params"]]
        trained = [p for p in held if p.grad is not None]
        assert {p.grad.device.type for p in trained} == {device}
        gradients.append([folded(p.grad) for p in trained])

    with register_optimizer_step_pre_hook(keep):
        train(script, settings[script] | changes | {"device": device, "output_dir": str(folder)})
    return Result(folder, gradients)


@pytest.fixture(scope="module", autouse=True)
def without_the_peers():
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in "datasets", "transformers", "tokenizers", "trl", "peft":
            monkeypatch.setitem(sys.modules, name, None)  # so that importing it fails
        yield


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    """pytest would keep its folders, and checkpoints are large."""
    folder = tmp_path_factory.mktemp("gpu")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def folder(scratch):
    yield scratch / "run"
    shutil.rmtree(scratch / "run", ignore_errors=True)


@pytest.fixture(scope="module")
def settings(scratch):
    return write_inputs(scratch)


@pytest.fixture(scope="module")
def on_cpu(settings, scratch):
    """Each script's run on the CPU in fp32, made when a test first asks for it."""

    @cache
    def run(script):
        return record(script, settings, scratch / script, device="cpu", dtype="float32")

    return run


# ---- The comparisons ---------------------------------------------------------------------------


def assert_same_gradients(found, expected, dtype):
    assert len(found) == len(expected) > 1
    for step, (ours, theirs) in enumerate(zip(found, expected, strict=True), 1):
        typical = torch.stack([gradient.norm() for gradient in theirs]).mean()
        assert typical > 0, f"update {step} has no gradient to compare"
        for i, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            # Some gradients, such as a key's bias's, are hardly more than rounding.
            error = (a - b).norm() / b.norm().clamp(min=0.1 * typical)
            message = f"update {step}: gradient {i} is off by {error:.1%}"
            assert error < TOLERANCES[dtype].gradient, message


def figures(folder):
    """The log and the last evaluation, less the counts that rounding can tip."""
    tipped = ("bytes/", "accuracy", "rewards/accuracies", "clip_ratio", "win_rate")
    records = [*metrics(folder), summary(folder)["after"]]
    return [{k: v for k, v in record.items() if not k.startswith(tipped)} for record in records]


def assert_same_outcome(found, expected, settings, dtype):
    """Two output folders have the same figures at every step, and the same final weights."""
    tolerance = TOLERANCES[dtype]
    slack = tolerance.figure
    if "ppo_data" in settings:  # PPO's KL adds up the rounding of a whole reply
        slack *= 3
    for ours, theirs in zip(figures(found), figures(expected), strict=True):
        assert ours == pytest.approx(theirs, rel=slack, abs=slack)

    def distance(a, b):
        return torch.stack([(a[name] - b[name]).norm() for name in b]).norm()

    if "model" in settings:  # scaling.py does not save the weights that it starts from
        start = load_file(Path(settings["model"], "model.safetensors"))
        end = weights(expected)
        assert distance(weights(found), end) < tolerance.update * distance(start, end)


# ---- One device --------------------------------------------------------------------------------


@each_script
def test_bfloat16_follows_the_cpu_in_every_gradient_and_figure(script, settings, on_cpu, folder):
    expected = on_cpu(script)
    found = record(script, settings, folder, dtype="bfloat16")
    assert_same_gradients(found.gradients, expected.gradients, "bfloat16")
    assert_same_outcome(folder, expected.folder, settings[script], "bfloat16")
    with pytest.raises(AssertionError, match="is off by"):  # or it did not run in bf16
        assert_same_gradients(found.gradients, expected.gradients, "float32")


@each_script
def test_a_wrong_gradient_is_caught(script, settings, on_cpu, folder, monkeypatch):
    expected = on_cpu(script)
    attention = common.attention

    def wrong(q, k, v):
        return attention(q, k, (v + v.detach()) / 2)  # the same values, with half their gradient

    monkeypatch.setattr(common, "attention", wrong)
    found = record(script, settings, folder, dtype="bfloat16")
    with pytest.raises(AssertionError, match="update 1: gradient .* is off by"):
        assert_same_gradients(found.gradients, expected.gradients, "bfloat16")


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("temperature", [0, 0.002])
@pytest.mark.parametrize("compiled", [False, True])
def test_sampling_picks_the_cpus_likeliest_tokens(compiled, dtype, temperature, settings):
    reference, tokenizer = pretrained.load(settings["grpo"]["model"])
    flags = common.RunFlags(dtype=dtype, compile=compiled)
    model = devices.place(common.copy_of(reference), common.join_ranks(DEVICE), flags)
    prompts = [tokenizer.encode(text) for text in ["a", "several words", "then", "the last one"]]
    seeds = range(len(prompts))

    # Stop at tokens that some rows write early, so that those rows are dropped from the cache.
    starts = common.generate(model, prompts, seeds, [], 3, temperature=0)
    stop_ids = [ids[-1] for ids in starts[:2]]
    replies = common.generate(model, prompts, seeds, stop_ids, 40, temperature, samples=3)
    assert min(map(len, replies)) < 8 < max(map(len, replies))

    for i, reply in enumerate(replies):
        prompt = prompts[i // 3]
        with torch.no_grad():  # with no cache and no padding
            states = reference(torch.tensor([prompt + reply]))[0, len(prompt) - 1 : -1]
            logits = reference.logits(states)
        shortfall = logits.amax(-1) - logits[range(len(reply)), reply]
        assert shortfall.max() < 0.1  # a token picked at random falls short by about 3


@pytest.mark.skipif(DEVICE != "cuda", reason="tests/devices/test_graphs.py rehearses this")
def test_graphs_give_the_ordinary_samples_and_keep_no_memory(settings):
    model, _ = pretrained.load(settings["grpo"]["model"])
    device = common.join_ranks(DEVICE)

    def sample():
        return common.generate(model, [[1, 2, 3], [4]], [0, 1], [], 100, 1.0, 4)

    devices.place(model, device, common.RunFlags(dtype="bfloat16"))
    expected = sample()
    devices.place(model, device, common.RunFlags(dtype="bfloat16", compile=True))
    replay = torch.cuda.CUDAGraph.replay
    replays = []
    with patch.object(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph))):
        assert sample() == expected  # the kernels are the same, and so is their rounding
    assert len(replays) == 99

    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    for _ in range(3):
        sample()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved


@each_script
def test_a_resumed_run_follows_the_unbroken_one(script, settings, on_cpu, folder, monkeypatch):
    """It runs in fp32, where rounding is too small to hide a lost optimizer state."""
    expected = on_cpu(script)
    flags = {"dtype": "float32"}
    if script != "scaling":  # which saves after each of its runs
        flags["save_steps"] = 1
    stage = {"instructgpt": "ppo", "r1": "final-rl"}.get(script)
    with monkeypatch.context() as stopping, pytest.raises(Stopped):
        interrupt(stopping, stage, step=2)
        record(script, settings, folder, **flags)

    rest = record(script, settings, folder, resume=True, **flags).gradients
    assert 0 < len(rest) < len(expected.gradients)
    assert_same_gradients(rest, expected.gradients[-len(rest) :], "float32")
    assert_same_outcome(folder, expected.folder, settings[script], "float32")


@each_script
def test_compiling_changes_only_the_rounding(script, settings, on_cpu, folder):
    from torch._dynamo.utils import counters

    expected = on_cpu(script)
    torch.compiler.reset()  # or earlier tests' graphs would count toward its limit
    counters.clear()
    found = record(script, settings, folder, dtype="bfloat16", compile=True)
    assert counters["stats"]["unique_graphs"] > 0
    assert_same_gradients(found.gradients, expected.gradients, "bfloat16")
    assert_same_outcome(folder, expected.folder, settings[script], "bfloat16")


# ---- Two devices, over NCCL --------------------------------------------------------------------

ON_RANKS = {f"zero-{stage}": ("zero", {"stage": stage}) for stage in range(4)}
for name in SCRIPTS:
    if name != "zero":
        ON_RANKS[name] = (name, {})
    if hasattr(importlib.import_module(name).Config, "fsdp"):
        ON_RANKS[f"{name}-fsdp"] = (name, {"fsdp": True})


@pytest.fixture(scope="module")
def launched(request, settings, scratch):
    """One torchrun trains the chosen cases in turn, since a launch takes longer than a case."""
    if DEVICE == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    jobs = []
    for test in request.session.items:
        if "launched" in test.fixturenames:
            case = test.callspec.params["case"]
            dtype = test.callspec.params["dtype"]
            script, flags = ON_RANKS[case]
            place = dict(device=DEVICE, dtype=dtype, output_dir=str(scratch / f"{case}-{dtype}"))
            jobs.append((script, settings[script] | flags | place))
    file = scratch / "jobs.json"
    file.write_text(json.dumps(jobs))
    torch.cuda.empty_cache()  # which leaves the first GPU's memory to its rank
    return run_script([__file__, str(file)], {}, ranks=2, timeout=1800, PYTHONPATH=str(ROOT))


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("case", ON_RANKS)
def test_two_ranks_follow_one(case, dtype, launched, settings, on_cpu, scratch):
    script, _ = ON_RANKS[case]
    found = scratch / f"{case}-{dtype}"
    assert (found / "summary.json").exists(), f"this or an earlier case failed:\n{launched.stderr}"
    assert_same_outcome(found, on_cpu(script).folder, settings[script], dtype)


if __name__ == "__main__":  # a rank of `launched`
    for script, flags in json.loads(Path(sys.argv[1]).read_text()):
        train(script, flags)
        assert dist.get_world_size() == 2
    dist.barrier()
    dist.destroy_process_group()
