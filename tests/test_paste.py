"""The functions that people paste work in an empty file, without common.py."""

import ast
import math

import pytest
import torch
from helpers import ROOT
from torch import nn, tensor


def paste(script, last, first=None):
    """The script's imports of libraries, and its definitions from `first` to `last`."""
    body = ast.parse((ROOT / f"{script}.py").read_text("utf-8")).body
    imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
    imports = [node for node in imports if "common" not in ast.unparse(node).split()]
    names = [getattr(node, "name", ast.unparse(node).split()[0]) for node in body]
    copied = body[names.index(first or last) : names.index(last) + 1]
    pasted = {}
    exec(ast.unparse(ast.Module(imports + copied, [])), pasted)
    return pasted if first else pasted[last]


def test_grpos_advantages_and_loss():
    advantages = paste("grpo", "group_advantages")(tensor([[1.0, 0, 0, 0]]))
    assert advantages.tolist() == [pytest.approx([1.5, -0.5, -0.5, -0.5])]
    zero, one = torch.zeros(1, 1), torch.ones(1, 1)
    loss, _ = paste("grpo", "grpo_loss")(zero, zero, one, one, one, beta=1, epsilon=0.2)
    assert loss.item() == pytest.approx(math.e - 2 - 1)


@pytest.mark.parametrize("script", ["grpo", "r1"])
def test_the_accuracy_reward(script):
    reward = paste(script, "accuracy_reward", "NUMBER")["accuracy_reward"]
    assert reward([r"\boxed{\frac{3}{4}}", "0.7"], ["0.75", "0.75"]) == [1, 0]


def test_the_format_reward():
    assert paste("r1", "format_reward")(["<think>a</think><answer>4</answer>", "4"]) == [1, 0]


def test_dpos_and_tdpos_losses():
    zero, two = tensor([0.0]), tensor([2.0])
    loss, _ = paste("dpo", "dpo_loss")(two, zero, zero, zero, beta=0.1)
    assert loss.item() == pytest.approx(0.5981, abs=1e-4)
    loss, _ = paste("tdpo", "tdpo_loss")(two, zero, tensor([0.5]), tensor([1.5]), beta=0.1)
    assert loss.item() == pytest.approx(0.6210, abs=1e-4)
    logits = tensor([[[0.9, 0.1]]]).log()
    kl = paste("tdpo", "sequential_kl")(logits, torch.zeros(1, 1, 2), torch.ones(1, 1))
    assert kl.item() == pytest.approx(0.5108, abs=1e-4)


def test_instructgpts_ranking_loss_and_gae():
    loss, _ = paste("instructgpt", "ranking_loss")(tensor([[1.0, 0]]))
    assert loss.item() == pytest.approx(math.log(1 + 1 / math.e))
    rewards, values = tensor([[0.0, 1]]), tensor([[0.5, 0.25]])
    advantages, _ = paste("instructgpt", "gae")(rewards, values, torch.ones(1, 2), lam=0.95)
    assert advantages.tolist() == [pytest.approx([0.4625, 0.75])]


def test_zeros_formula():
    assert paste("zero", "model_state_bytes")(100, 4, 1) == 200 + 200 + 1200 / 4


def test_lora_adapts_and_merges_a_strangers_module():
    pasted, x = paste("lora", "ending", "Adapter"), torch.ones(1, 2)
    model = nn.Sequential(nn.Linear(2, 1))
    base = model(x).item()
    pasted["add_lora"](model, r=1, alpha=3, target_modules=["0"])
    for matrix in model[0].A, model[0].B:
        nn.init.ones_(matrix)
    assert model(x).item() == pytest.approx(base + 6)
    assert pasted["merge_lora"](model)(x).item() == pytest.approx(base + 6)
