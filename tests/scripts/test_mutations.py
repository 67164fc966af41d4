"""Break each loss on purpose, in a copy of the project, and see a test of its maths fail."""

import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

TESTS = {
    "grpo": "test_grpo_maths.py",
    "dpo": "test_dpo_maths.py",
    "tdpo": "test_dpo_maths.py",
    "instructgpt": "test_instructgpt_maths.py",
    "r1": "test_r1_rewards.py",
    "lora": "test_lora_maths.py",
    "zero": "test_zero.py",
    "scaling": "test_scaling.py",
}
MUTATIONS = {  # the script and the kind of fault: what is written, and what replaces it
    "grpo-sign": ("beta * kl - surrogate", "beta * kl + surrogate"),
    "grpo-mask": ("(beta * kl - surrogate).where(mask, 0)", "(beta * kl - surrogate)"),
    "grpo-detach": ("logps - old_logps.detach()", "logps - old_logps"),
    "grpo-denominator": ("per_token.sum(1) / mask.sum(1).clamp(min=1)", "per_token.mean(1)"),
    "grpo-direction": ("ref_logps.detach() - logps", "logps - ref_logps.detach()"),
    "grpo-clip": ("torch.minimum(", "torch.maximum("),
    "grpo-std": ("shifted.std(-1,", "shifted.std(-1, correction=0,"),
    "grpo-steps": ("torch.tensor(index) >= t", "torch.tensor(index) > t"),
    "dpo-sign": ("F.logsigmoid(margins)", "F.logsigmoid(-margins)"),
    "dpo-detach": ("ref_chosen_logps.detach()", "ref_chosen_logps"),
    "dpo-denominator": ("F.logsigmoid(margins).mean()", "F.logsigmoid(margins).sum()"),
    "dpo-reference": ("rejected_logps - ref_rejected_logps", "rejected_logps - ref_chosen_logps"),
    "tdpo-sign": ("margins - delta", "margins + delta"),
    "tdpo-mask": ("kl.where(mask.bool(), 0).sum(1)", "kl.sum(1)"),
    "tdpo-detach": ("chosen_kl.detach()", "chosen_kl"),
    "tdpo-denominator": ("kl.where(mask.bool(), 0).sum(1)", "kl.where(mask.bool(), 0).mean(1)"),
    "tdpo-direction": (
        "ref_log_p.exp() * (ref_log_p - log_p)",
        "log_p.exp() * (log_p - ref_log_p)",
    ),
    "tdpo-alpha": ("delta = alpha * beta *", "delta = alpha *"),
    "instructgpt-sign": ("F.logsigmoid(margins)", "F.logsigmoid(-margins)"),
    "instructgpt-ties": ("labels[:, :, None] > labels", "labels[:, :, None] >= labels"),
    "instructgpt-denominator": ("is_pair / pairs.clamp(min=1)", "is_pair / scores.size(1)"),
    "instructgpt-direction": ("scores, old_logps - ref_logps", "scores, ref_logps - old_logps"),
    "instructgpt-mask": ("values.where(mask.bool(), 0)", "values"),
    "instructgpt-lambda": ("+= lam * advantages", "+= advantages"),
    "instructgpt-clip": ("torch.minimum(", "torch.maximum("),
    "instructgpt-value": ("torch.maximum(error,", "torch.minimum(error,"),
    "instructgpt-ptx": ("weight=config.ptx_coef", "weight=-config.ptx_coef"),
    "r1-sign": ("beta * kl - surrogate", "beta * kl + surrogate"),
    "r1-mask": ("(beta * kl - surrogate).where(mask, 0)", "(beta * kl - surrogate)"),
    "r1-detach": ("logps - old.detach()", "logps - old"),
    "r1-denominator": ("per_token.sum(1) / mask.sum(1).clamp(min=1)", "per_token.mean(1)"),
    "r1-direction": ("ref.detach() - logps", "logps - ref.detach()"),
    "lora-scale": ("self.scale * thin", "thin"),
    "lora-rank": ("scale=alpha / r", "scale=alpha"),
    "lora-start": ("A.new_zeros(d, r)", "A.new_ones(d, r)"),
    "lora-sign": ("1 if merged else -1", "-1 if merged else 1"),
    "zero-denominator": ("received.mean(0)", "received.sum(0)"),
    "zero-norm": ("dist.all_reduce(squares)", "pass"),
    "zero-accumulation": ("bucket.grad += average", "bucket.grad = average"),
    "scaling-flops": ("return 6 * N * D", "return 2 * N * D"),
    "scaling-exponent": ("(Nc / N) ** (aN / aD)", "(Nc / N) ** (aD / aN)"),
    "scaling-embeddings": (
        "(model.layers, model.norm)",
        "(model.layers, model.norm, model.lm_head)",
    ),
}


def mutated(name):
    old, new = MUTATIONS[name]
    source = (ROOT / f"{name.split('-')[0]}.py").read_text("utf-8")
    assert source.count(old) == 1, name
    return source.replace(old, new)


def test_every_mutation_still_has_its_place():
    for name in MUTATIONS:
        compile(mutated(name), name, "exec")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*TESTS, *MUTATIONS])
def test_a_broken_loss_is_caught(name, tmp_path):
    """A script's bare name is its control: in the same kind of copy, unbroken, its tests pass."""
    script, copy = name.split("-")[0], tmp_path / "copy"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "runs", "__pycache__"))
    if name in MUTATIONS:
        (copy / f"{script}.py").write_text(mutated(name), "utf-8")
    command = [sys.executable, "-m", "pytest", "-qx", f"tests/scripts/{TESTS[script]}"]
    done = subprocess.run(command, cwd=copy, capture_output=True, encoding="utf-8")
    assert done.returncode == (name in MUTATIONS), done.stdout
