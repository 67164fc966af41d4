"""The update, its analysis and its files, against hand calculations and PEFT."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn, tensor
from torch.testing import assert_close

import common
import lora
from plumbing import pretrained
from plumbing.models import adapters
from plumbing.models.tokenizer import byte_tokenizer

IDS = tensor([[1, 5, 2, 7, 3, 3, 0]])
TEXT = "The Mill is a cheap cafe near the bridge."


def update(A, B, scale=1.0):
    return lora.Update(nn.Parameter(tensor(A)), nn.Parameter(tensor(B)), scale)


def trained(model):
    """Give every B, ours or PEFT's, some values."""
    for name, p in model.named_parameters():
        if name.endswith((".B", "lora_B.default.weight")):
            nn.init.normal_(p, std=0.02)
    return model


def logits(model):
    return model.logits(model(IDS))


def precise_logits(model, ids):
    """Ours or transformers', in float64. In fp32, a real model's can differ by CPU by over 1e-3."""
    model = copy.deepcopy(model).double()
    ours = isinstance(model, common.Transformer)
    return model.logits(model(ids)) if ours else model(ids).logits.float()


def random_model(folder, kind, layers=2, width=16):
    torch.manual_seed(0)
    shape = common.ModelConfig(9, width, 24, layers, 4, 4 if kind == "gpt2" else 2, model_type=kind)
    pretrained.save(common.Transformer(shape), byte_tokenizer(b"abcdefgh"), folder)
    return str(folder)


def hugging_face(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


REAL = [
    pytest.param(name, marks=pytest.mark.slow, id=f"real_checkpoint-{name}")
    for name in ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M")
]


@pytest.fixture(params=["gpt2", "llama", *REAL])
def base(request, tmp_path):
    return request.param if "/" in request.param else random_model(tmp_path, request.param)


def test_equation_3_its_gradient_and_merging_by_hand():
    model, x = nn.Sequential(nn.Linear(2, 2, bias=False)), tensor([1.0, 0.0])
    nn.init.zeros_(model[0].weight)
    lora.set_adapter(model, {"0": update([[1.0, 0.0]], [[0.0], [1.0]], scale=3)})
    assert model(x).tolist() == [0, 3]
    model(x).sum().backward()
    assert model[0].A.grad.tolist() == [[3, 0]] and model[0].B.grad.tolist() == [[3], [3]]
    assert model[0].weight.grad is None and not model.eval()[0].weight.any()
    assert lora.merge_lora(lora.merge_lora(model))[0].weight.tolist() == [[0, 0], [3, 0]]
    assert model(x).tolist() == [0, 3]
    assert not lora.merge_lora(model, merged=False)[0].weight.any()


def test_a_new_adapter_changes_nothing_and_dropout_acts_only_on_it_in_training():
    model, x = nn.Sequential(nn.Linear(30, 5)), torch.randn(30)
    before = model(x)
    assert torch.equal(lora.add_lora(model, 2, 6, 0.5, "all-linear")(x), before)
    assert model[0].scale == 3 and not torch.equal(trained(model)(x), model(x))
    assert torch.equal(model.eval()(x), model(x))


def test_merging_into_bf16_keeps_a_small_update():
    model = nn.Sequential(nn.Linear(1, 1)).bfloat16()
    nn.init.ones_(model[0].weight)
    lora.set_adapter(model, {"0": update([[1.0]], [[0.001]])})
    assert model(torch.ones(1).bfloat16()).dtype == torch.bfloat16
    assert lora.merge_lora(model)[0].weight.item() == pytest.approx(1.001)


def test_adapters_of_other_ranks_and_targets_take_turns(tiny):
    model = pretrained.load(tiny)[0]
    saved, outputs = [{}], [logits(model)]
    for r, targets in (2, ["q_proj"]), (3, ["all-linear"]):
        outputs.append(logits(trained(lora.add_lora(model, r, target_modules=targets))))
        saved.append(lora.get_adapter(model))
        lora.set_adapter(model, {})
    assert not torch.allclose(outputs[1], outputs[2])
    for i in 1, 2, 0, 1:
        assert_close(logits(lora.merge_lora(lora.set_adapter(model, saved[i]))), outputs[i])


@pytest.mark.parametrize(
    ("layers", "width", "matrices", "r", "count"),
    [
        (96, 12288, "qv", 1, 4_718_592),
        (96, 12288, "v", 2, 4_718_592),
        (96, 12288, "qv", 4, 18_874_368),
        (96, 12288, "qkvo", 2, 18_874_368),
        (96, 12288, "qv", 8, 37_748_736),
        (96, 12288, "qkvo", 4, 37_748_736),
        (96, 12288, "qv", 64, 301_989_888),
        (24, 1024, "qv", 4, 393_216),
        (36, 1280, "qv", 4, 737_280),
    ],
)
def test_trainable_counts(layers, width, matrices, r, count):
    with torch.device("meta"):
        shape = common.ModelConfig(50257, width, 4 * width, layers, 16, model_type="gpt2")
        model = common.Transformer(shape)
        lora.add_lora(model, r, target_modules=[f"{x}_proj" for x in matrices])
    assert sum(p.numel() for p in model.parameters() if p.requires_grad) == count


def test_the_analysis_by_hand():
    A, other = tensor([[2.0, 0, 0], [0, 1, 0]]), tensor([[3.0, 0, 4], [0, 0.1, 0]])
    phi = [lora.subspace_similarity(A, other, i, j) for i, j in [(1, 1), (2, 1), (2, 2)]]
    assert phi == pytest.approx([0.36, 0.36, 0.68])
    W, delta = tensor([[9.0, 0.5], [7.0, 8.0]]), tensor([[0.0, 2.0], [0.0, 0.0]])
    assert lora.amplification(W, delta, 1) == pytest.approx(4)


@pytest.mark.parametrize("targets", [("q_proj", "v_proj"), ("all-linear",), ("0.mlp.down_proj",)])
def test_ours_loads_in_peft_and_in_ours_and_merges(base, targets, tmp_path):
    model, tokenizer = pretrained.load(base)
    ids = tensor([tokenizer.encode(TEXT)])
    plain = precise_logits(model, ids)
    expected = precise_logits(trained(lora.add_lora(model, 2, 4, target_modules=targets)), ids)
    assert (expected - plain).abs().max() > 2e-3
    lora.save_adapter(model, tmp_path / "adapter", base)
    theirs = peft.PeftModel.from_pretrained(hugging_face(base), tmp_path / "adapter")
    assert_close(precise_logits(theirs, ids), expected, atol=3e-4, rtol=1e-5)
    read = lora.read_adapter(model, tmp_path / "adapter")
    assert_close(read, lora.get_adapter(model), atol=0, rtol=0)  # k has none, even on GPT-2
    pretrained.save(model, tokenizer, tmp_path / "merged")
    for merged in hugging_face(tmp_path / "merged"), lora.merge_lora(model):
        assert_close(precise_logits(merged, ids), expected, atol=3e-4, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    "more", [{}, dict(target_modules="all-linear", use_rslora=True), dict(layers_to_transform=[1])]
)
def test_pefts_loads_here_with_its_outputs_and_gradients(base, more, tmp_path):
    config = peft.LoraConfig(r=2, lora_alpha=4, **more)
    theirs = trained(peft.get_peft_model(hugging_face(base), config)).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    model, tokenizer = pretrained.load(base)
    ids = tensor([tokenizer.encode(TEXT)])
    lora.set_adapter(model, lora.read_adapter(model, tmp_path / "adapter"))
    assert_close(precise_logits(model, ids), precise_logits(theirs, ids), atol=3e-4, rtol=1e-5)
    lora.save_adapter(model, tmp_path / "back", base)
    theirs.double()(ids, labels=ids).loss.backward()
    nn.functional.cross_entropy(model.double().logits(model(ids))[0, :-1], ids[0, 1:]).backward()
    adapter = lora.get_adapter(model)
    for name, ours in adapters.peft_names(model).items():
        if ours[0] in adapter:
            layer = theirs.get_submodule(f"base_model.model.{name}")
            found = [adapter[ours[0]].A.grad, torch.cat([adapter[n].B.grad for n in ours])]
            expected = [x["default"].weight.grad for x in (layer.lora_A, layer.lora_B)]
            assert_close(found, expected, atol=1e-4, rtol=1e-3)
    back = peft.PeftModel.from_pretrained(hugging_face(base), tmp_path / "back")
    assert_close(precise_logits(back, ids), precise_logits(theirs, ids))


@pytest.mark.parametrize(
    ("more", "shape", "message"),
    [
        (dict(use_dora=True), {}, "uses use_dora"),
        (dict(modules_to_save=["norm"]), {}, "uses modules_to_save"),
        (dict(init_lora_weights="pissa"), {}, "uses pissa"),
        ({}, dict(width=32), "q_proj does not fit this model; it is for .*other"),
        ({}, dict(layers=1), "lacks model.layers.1"),
        ({}, dict(layers=3), "layers.2.* does not fit"),
    ],
)
def test_an_adapter_that_cannot_be_loaded_whole_is_refused(tmp_path, more, shape, message):
    other = hugging_face(random_model(tmp_path / "other", "llama", **shape))
    peft.get_peft_model(other, peft.LoraConfig(r=2, **more)).save_pretrained(tmp_path / "adapter")
    model = pretrained.load(random_model(tmp_path / "base", "llama"))[0]
    with pytest.raises(common.UserError, match=message):
        lora.read_adapter(model, tmp_path / "adapter")


def test_a_second_adapter_takes_the_firsts_place(tiny):
    model = lora.add_lora(lora.add_lora(pretrained.load(tiny)[0], r=2), r=3)
    assert [len(update.A) for update in lora.get_adapter(model).values()] == [3] * 4


def test_a_tied_head_is_not_a_target(tmp_path):
    model = pretrained.load(random_model(tmp_path, "llama"))[0]
    with pytest.raises(ValueError, match="lm_head; there are down_proj, gate_proj, k_proj"):
        lora.add_lora(copy.deepcopy(model), target_modules=["lm_head"])


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
def test_merging_into_a_tied_head_leaves_the_embedding_alone(tmp_path):
    base = random_model(tmp_path / "base", "llama")
    config = peft.LoraConfig(r=2, target_modules=["lm_head"])
    theirs = trained(peft.get_peft_model(hugging_face(base), config))
    theirs.save_pretrained(tmp_path / "adapter")
    model, tokenizer = pretrained.load(base)
    plain = logits(model)
    lora.set_adapter(model, lora.read_adapter(model, tmp_path / "adapter"))
    assert_close(logits(lora.merge_lora(model)), theirs(IDS).logits)
    assert_close(logits(lora.set_adapter(copy.deepcopy(model), {})), plain)
    pretrained.save(lora.merge_and_unload(model), tokenizer, tmp_path / "merged")
    assert_close(hugging_face(tmp_path / "merged")(IDS).logits, theirs(IDS).logits)


def test_merging_leaves_alone_a_copy_that_shares_the_base(tiny):
    model = trained(lora.add_lora(pretrained.load(tiny)[0]))
    reference, expected = common.copy_of(model), logits(model)
    lora.merge_lora(model)
    assert torch.equal(logits(reference), expected)


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        (nn.TransformerEncoderLayer, "linear1"),
        (nn.TransformerDecoderLayer, "all-linear"),
        (nn.MultiheadAttention, "out_proj"),
    ],
)
def test_a_layer_that_torch_would_not_call_is_refused(kind, target):
    model = kind(8, 2, batch_first=True)
    with pytest.raises(ValueError, match=r"(linear1|out_proj) cannot be adapted"):
        lora.add_lora(model, target_modules=[target])
    assert all(p.requires_grad for p in model.parameters())


@torch.no_grad()
def test_torchs_decoder_layer_applies_an_adapter_in_inference():
    model, x = nn.TransformerDecoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(1, 3, 8)
    plain = model(x, x)
    adapted = trained(lora.add_lora(model, target_modules=["linear1", "linear2"]))(x, x)
    assert not torch.allclose(adapted, plain, atol=1e-3)
    assert_close(lora.merge_and_unload(model)(x, x), adapted)
