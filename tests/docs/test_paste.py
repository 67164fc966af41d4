"""What people paste works: a function in an empty file, and the programs of docs/pasting.md."""

import ast
import math
import re
import runpy
import shutil
import sys

import pytest
import torch
from helpers import ROOT, run_script, snippets
from safetensors.torch import load_file
from torch import nn, tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import common
from plumbing import pretrained
from plumbing.models.tokenizer import byte_tokenizer


def copied_source(script, last, first=None):
    """The script's imports of libraries, and its definitions from `first` to `last`.

    A `last` that starts with "Sec." is a heading, and stands for that whole section.
    """
    text = (ROOT / f"{script}.py").read_text("utf-8")
    body = ast.parse(text).body
    imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
    imports = [node for node in imports if not re.search("common|plumbing", ast.unparse(node))]
    if last.startswith("Sec."):
        [section] = [part for part in text.split("\n# ---- ") if part.startswith(last)]
        return ast.unparse(ast.Module(imports, [])) + "\n# " + section
    names = [getattr(node, "name", ast.unparse(node).split()[0]) for node in body]
    copied = body[names.index(first or last) : names.index(last) + 1]
    return ast.unparse(ast.Module(imports + copied, []))


def paste(script, last, first=None):
    pasted = {}
    exec(copied_source(script, last, first), pasted)
    return pasted if first or last.startswith("Sec.") else pasted[last]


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
    pasted = {}
    for last, first in COPIED["zero"]:
        exec(copied_source("zero", last, first), pasted)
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
    pasted, x = paste("lora", "Sec. 4:"), torch.ones(1, 2)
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


# ---- The page ----------------------------------------------------------------------------------

WHOLE_GRPO, WHOLE_DPO, SETUP, *LOOPS = snippets("pasting.md")
COPIED = {  # for each section of the page, in order: the last and first definition of each piece
    "grpo": [("group_advantages", "grpo_loss")],
    "dpo": [("dpo_loss", None)],
    "tdpo": [("tdpo_loss", "sequential_kl")],
    "lora": [("Sec. 4:", None)],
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
def checkpoint(tmp_path_factory):
    """A tiny GPT-2 with a chat template. It is stored in bf16, and asks to be sampled narrowly."""
    folder = tmp_path_factory.mktemp("gpt2")
    torch.manual_seed(0)
    model = common.Transformer(common.ModelConfig(257, 16, 32, 2, 2, model_type="gpt2"))
    pretrained.save(model, byte_tokenizer(), folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }}\n{% endfor %}"
    tokenizer.save_pretrained(folder)

    stored = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    narrow = dict(do_sample=True, temperature=0.1, top_k=2, top_p=0.5, repetition_penalty=2.0)
    stored.generation_config = GenerationConfig(eos_token_id=tokenizer.eos_token_id, **narrow)
    stored.save_pretrained(folder)
    assert AutoModelForCausalLM.from_pretrained(folder).dtype == torch.bfloat16
    return folder


def on(checkpoint, program):
    return re.sub(r'(?m)^name = ".*"', f'name = "{checkpoint.as_posix()}"', program)


def share_that_moved(checkpoint, trained):
    """Of the blocks' matrices. In bf16 it would be under 1%, at a learning rate of 1e-6."""
    start = load_file(checkpoint / "model.safetensors")
    names = [name for name in start if ".h." in name and start[name].dim() == 2]
    return torch.cat([(start[name] != trained[name]).flatten() for name in names]).float().mean()


def project(folder, *scripts):
    for file in "common.py", "plumbing/any_model.py", *scripts:
        shutil.copy(ROOT / file, folder)


WHOLE = {"grpo": WHOLE_GRPO, "dpo": WHOLE_DPO, "tdpo": WHOLE_DPO.replace("dpo", "tdpo")}


@pytest.fixture
def run_whole(tmp_path, monkeypatch):
    """Run a program beside the copied any_model.py, and return the variables that it leaves."""
    project(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "plumbing", None)  # so that importing it fails

    def run(checkpoint, program):
        left = {}
        exec(on(checkpoint, program), left)
        return left

    return run


@pytest.mark.parametrize("script", WHOLE)
def test_a_whole_loop_trains_a_bf16_checkpoint(script, checkpoint, run_whole, capsys):
    run_whole(checkpoint, WHOLE[script])
    assert share_that_moved(checkpoint, load_file("trained/model.safetensors")) > 0.95
    assert AutoModelForCausalLM.from_pretrained("trained").generation_config.top_k == 2
    if script != "grpo":
        margin = re.search(r"after .* rewards/margins (\S+)", capsys.readouterr().out)[1]
        assert float(margin) > 0


def test_whole_grpo_ignores_the_checkpoints_sampling_settings(checkpoint, run_whole, tmp_path):
    plain = shutil.copytree(checkpoint, tmp_path / "plain")
    (plain / "generation_config.json").unlink()
    trained = [run_whole(folder, WHOLE_GRPO)["model"] for folder in (checkpoint, plain)]
    torch.testing.assert_close(*(model.state_dict() for model in trained), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("script", ["grpo", "dpo"])
def test_a_whole_loop_on_two_ranks_gives_the_same_model(script, checkpoint, run_whole, tmp_path):
    on_one = run_whole(checkpoint, WHOLE[script])["model"].state_dict()
    shutil.rmtree("trained")
    project(tmp_path, f"{script}.py")
    (tmp_path / "loop.py").write_text(on(checkpoint, WHOLE[script]))
    done = run_script("loop.py", {}, ranks=2, cwd=tmp_path)
    assert done.returncode == 0, done.stderr

    start = load_file(checkpoint / "model.safetensors")
    on_two = load_file("trained/model.safetensors")
    name = "transformer.h.0.mlp.c_fc.weight"
    assert (on_one[name] - on_two[name]).norm() < 0.02 * (on_one[name] - start[name]).norm()


@pytest.mark.slow
@pytest.mark.parametrize("script", ["grpo", "dpo"])
def test_a_whole_loop_runs_on_the_real_checkpoint_that_it_names(script, run_whole):
    left = {}
    exec(WHOLE[script], left)
    start = AutoModelForCausalLM.from_pretrained(left["name"]).model.layers[0].mlp.up_proj.weight
    assert (left["model"].model.layers[0].mlp.up_proj.weight != start).float().mean() > 0.95


@pytest.fixture(scope="module")
def examples(checkpoint):
    """Each example that pastes one piece, as a whole program."""
    programs = {}
    for name, loop in zip(COPIED, LOOPS, strict=True):
        pieces = [copied_source(name, last, first) for last, first in COPIED[name]]
        programs[name] = "\n".join([*pieces, on(checkpoint, SETUP), loop, CHECKS[name]])
    return programs


@pytest.mark.parametrize("name", ["grpo", "dpo", "tdpo", "lora"])
def test_the_pages_loops_learn_without_the_project(name, examples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module in "common", "plumbing":
        monkeypatch.setitem(sys.modules, module, None)  # so that importing it fails
    torch.manual_seed(0)
    exec(examples[name], {})


def test_a_pasted_loss_moves_a_bf16_checkpoint_at_a_small_learning_rate(examples, checkpoint):
    left = {}
    exec(examples["dpo"].replace("lr=1e-4", "lr=1e-6"), left)
    assert share_that_moved(checkpoint, left["model"].state_dict()) > 0.95


def test_pasted_grpo_samples_from_the_distribution_that_it_scores(examples):
    left = {}
    exec(examples["grpo"], left)
    model, prompt = left["model"], torch.tensor([left["prompt"]])
    out = model.generate(prompt, max_new_tokens=3, output_scores=True, return_dict_in_generate=True)
    scored = model(out.sequences).logits[0, prompt.size(1) - 1 : -1]
    torch.testing.assert_close(torch.cat(out.scores), scored)


def test_the_pages_zero_loop_learns_on_two_ranks_without_the_project(examples, tmp_path):
    without = "import sys\nsys.modules.update(common=None, plumbing=None)\n"
    ending = "\ntorch.distributed.barrier()\ntorch.distributed.destroy_process_group()"
    (tmp_path / "loop.py").write_text(without + examples["zero"] + ending)
    done = run_script("loop.py", {}, ranks=2, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
