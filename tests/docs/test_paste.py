"""The functions that people paste work in an empty file, without common.py."""

import ast
import math
import re
import runpy
import sys

import pytest
import torch
from helpers import ROOT, run_script, snippets
from torch import nn, tensor

import common
from plumbing import pretrained
from plumbing.models.tokenizer import byte_tokenizer


def copied_source(script, last, first=None):
    """The script's imports of libraries, and its definitions from `first` to `last`."""
    body = ast.parse((ROOT / f"{script}.py").read_text("utf-8")).body
    imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
    imports = [node for node in imports if not re.search("common|plumbing", ast.unparse(node))]
    names = [getattr(node, "name", ast.unparse(node).split()[0]) for node in body]
    copied = body[names.index(first or last) : names.index(last) + 1]
    return ast.unparse(ast.Module(imports + copied, []))


def paste(script, last, first=None):
    pasted = {}
    exec(copied_source(script, last, first), pasted)
    return pasted if first else pasted[last]


def test_grpos_advantages_and_loss():
    advantages = paste("grpo", "group_advantages")(tensor([[1.0, 0, 0, 0]]))
    assert advantages.tolist() == [pytest.approx([1.5, -0.5, -0.5, -0.5])]
    zero, one = torch.zeros(1, 1), torch.ones(1, 1)
    loss, _ = paste("grpo", "grpo_loss")(zero, zero, one, one, one, beta=1, epsilon=0.2)
    assert loss.item() == pytest.approx(math.e - 2 - 1)


def test_the_accuracy_reward_is_one_file_that_needs_only_python():
    source = (ROOT / "plumbing" / "answers.py").read_text("utf-8")
    assert set(re.findall(r"^(?:from|import) (\w+)", source, re.M)) <= sys.stdlib_module_names
    reward = runpy.run_path(str(ROOT / "plumbing" / "answers.py"))["accuracy_reward"]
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


def test_zeros_classes_train_a_transformers_model_as_plain_sgd_does():
    import transformers

    shape = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=2, n_head=2)
    plain, model = (transformers.GPT2LMHeadModel(shape).eval() for _ in range(2))
    model.load_state_dict(plain.state_dict())
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    pasted = paste("zero", "ZeRO", "Ranks")
    rest = paste("zero", "Block", "Bucket")
    pasted |= {name: rest[name] for name in ("Bucket", "group", "Block")}
    ZeRO = pasted["ZeRO"]
    sharded = ZeRO(model, lambda slices: torch.optim.SGD(slices, lr=0.1), 3, model.transformer.h)
    for ids in torch.randint(9, (2, 3, 5)):
        sharded.backward(model(ids, labels=ids).loss)
        sharded.step()
        plain(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    sharded.unshard()
    torch.testing.assert_close(model(ids).logits, plain(ids).logits)


def test_lora_adapts_and_merges_a_strangers_module():
    pasted, x = paste("lora", "ending", "Adapter"), torch.ones(1, 2)
    model = nn.Sequential(nn.Linear(2, 1))
    base = model(x).item()
    pasted["add_lora"](model, r=1, alpha=3, target_modules=["0"])
    for matrix in model[0].A, model[0].B:
        nn.init.ones_(matrix)
    assert model(x).item() == pytest.approx(base + 6)
    assert pasted["merge_lora"](model)(x).item() == pytest.approx(base + 6)


def test_advantages_of_the_wrong_shape_are_refused_even_if_they_would_broadcast():
    logps, mask = torch.zeros(4, 4), torch.ones(4, 4)
    for script in "grpo", "r1":
        advantages = paste(script, "group_advantages")(tensor([[1.0, 0, 0, 0]]))  # (1, G), G = T
        loss = paste(script, "grpo_loss")
        with pytest.raises(ValueError, match=r"must be \(4, 4\) or \(4, 1\)"):
            loss(logps, logps, logps, advantages, mask, beta=0, epsilon=0.2)
        assert loss(logps, logps, logps, advantages.view(-1, 1), mask, beta=0, epsilon=0.2)[0] == 0


COPIED = {  # for each section of the page, in order: the last and first definition of each piece
    "grpo": [("group_advantages", "grpo_loss")],
    "dpo": [("dpo_loss", None)],
    "tdpo": [("tdpo_loss", "sequential_kl")],
    "lora": [("ending", "Adapter")],
    "zero": [("ZeRO", "Ranks"), ("Block", "Bucket")],
}
GAIN = "((logps_of(model, ids) - logps_of(reference, ids)) * mask).sum(1)"
CHECKS = {  # what each example must have done to the model
    "grpo": f"assert ({GAIN} * advantages.flatten()).sum() != 0",
    "dpo": f"assert {GAIN}[0] > {GAIN}[1]",
    "tdpo": f"assert {GAIN}[0] > {GAIN}[1]",
    "lora": f"model = AutoModelForCausalLM.from_pretrained('merged')\nassert {GAIN}[0] > 0",
    "zero": f"assert {GAIN}[0] > 0",
}


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """Each example of the page as a whole program, on a tiny GPT-2."""
    folder = tmp_path_factory.mktemp("gpt2")
    torch.manual_seed(0)
    model = common.Transformer(common.ModelConfig(257, 16, 32, 2, 2, model_type="gpt2"))
    pretrained.save(model, byte_tokenizer(), folder)
    start, *loops = snippets("pasting.md")
    start = start.replace("distilbert/distilgpt2", folder.as_posix())
    programs = {}
    for name, loop in zip(COPIED, loops, strict=True):
        pieces = [copied_source(name, last, first) for last, first in COPIED[name]]
        programs[name] = "\n".join([*pieces, start, loop, CHECKS[name]])
    return programs


@pytest.mark.parametrize("name", ["grpo", "dpo", "tdpo", "lora"])
def test_the_pages_loops_learn_without_the_project(name, examples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module in "common", "plumbing":
        monkeypatch.setitem(sys.modules, module, None)  # so that importing it fails
    torch.manual_seed(0)
    exec(examples[name], {})


def test_the_pages_zero_loop_learns_on_two_ranks_without_the_project(examples, tmp_path):
    without = "import sys\nsys.modules.update(common=None, plumbing=None)\n"
    ending = "\ntorch.distributed.barrier()\ntorch.distributed.destroy_process_group()"
    (tmp_path / "loop.py").write_text(without + examples["zero"] + ending)
    done = run_script("loop.py", {}, ranks=2, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
