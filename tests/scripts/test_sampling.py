"""Decoding's fast paths against the plain ones, and the counts that predict a GPU's speed."""

from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import common
import lora
from plumbing.models import devices

PROMPTS = [[5, 9, 2, 7, 1], [3], [8, 8, 4]]
FAMILIES = ["llama", "qwen2", "qwen3", "gpt2"]


def make_model(family="llama", layers=2, vocabulary=32, kv_heads=2):
    torch.manual_seed(0)
    kv_heads = 4 if family == "gpt2" else kv_heads
    shape = common.ModelConfig(vocabulary, 32, 64, layers, 4, kv_heads, model_type=family)
    model = common.Transformer(shape).eval()
    for weight in model.parameters():  # large enough for attention to matter
        weight.data += 0.2 * torch.randn_like(weight)
    return model


def with_lora(model):
    model.requires_grad_(False)
    for block in model.layers:
        update = torch.nn.Parameter(torch.randn(2, 32)), torch.nn.Parameter(torch.randn(32, 2)), 0.1
        block.self_attn.q_proj = lora.LoRALinear(block.self_attn.q_proj, update)
    return model


@torch.no_grad()
def plain_sample(model, prompt, draws, stop_ids, temperature):
    """No cache and no batch: the whole text is read again for each token."""
    completion = []
    for draw in draws:
        state = model(torch.tensor([prompt + completion]))[0, -1].double()
        probabilities = (model.lm_head.weight.double() @ state / temperature).softmax(-1)
        completion.append(int((probabilities.cumsum(0) <= draw).sum()))
        if completion[-1] in stop_ids:
            break
    return completion


@pytest.mark.parametrize("family", FAMILIES)
def test_groups_that_end_at_different_times_get_the_plain_samples(family):
    model = make_model(family)
    shapes = []
    model.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    found = common.generate(model, PROMPTS, [1, 2, 3], [0, 6], 60, 2.0, 5)
    assert len({rows for rows, _ in shapes[1:]}) > 1, "finished samples should be dropped"

    expected = []
    for prompt, seed in zip(PROMPTS, [1, 2, 3], strict=True):
        for draws in np.random.default_rng(seed).random((5, 60), np.float32):
            expected.append(plain_sample(model, prompt, draws, [0, 6], 2.0))
    assert found == expected


@pytest.mark.parametrize("prompts", [PROMPTS, PROMPTS[:1], [[3]]])
@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_a_batch_of_any_shape_gets_the_plain_samples(prompts, samples, kv_heads):
    model = make_model(kv_heads=kv_heads)
    expected = []
    for seed, prompt in enumerate(prompts):
        for draws in np.random.default_rng(seed).random((samples, 6), np.float32):
            expected.append(plain_sample(model, prompt, draws, [], 1.0))
    assert common.generate(model, prompts, range(len(prompts)), set(), 6, 1.0, samples) == expected


def test_a_completion_that_has_ended_does_not_run_past_the_context():
    [completion] = common.generate(make_model("gpt2"), [[1] * 1022], [0], range(32), 50)
    assert len(completion) == 1


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-4), (True, 0.2)])
def test_decoding_computes_the_states_of_a_whole_pass(family, bf16, tolerance):
    model = with_lora(make_model(family))
    model.mixed_precision = bf16
    weights = dict(model.named_parameters(remove_duplicate=False))
    states = []
    hook = model.register_forward_hook(lambda _, inputs, output: states.append(output))
    completions = common.generate(model, PROMPTS, [1, 2, 3], [], 12, 1.0, 2)
    hook.remove()
    decoded = torch.cat(states[1:], dim=1)

    model.mixed_precision = False
    for i, completion in enumerate(completions):
        whole = model(torch.tensor([PROMPTS[i // 2] + completion[:-1]]))[0, -11:]
        torch.testing.assert_close(decoded[i], whole, atol=tolerance, rtol=0)
    after = model.named_parameters(remove_duplicate=False)
    assert all(weight is weights[name] for name, weight in after)


def test_the_weights_stay_in_fp32_when_sampling_fails():
    model = make_model()
    model.mixed_precision = True
    with pytest.raises(IndexError):
        common.generate(model, [[999]], [0], [], 4)
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert model.lm_head.weight is model.embed_tokens.weight


@pytest.mark.parametrize("shape", [(), (1,), (2, 6), (13,), (8, 8), (65,)])
@pytest.mark.parametrize("width", [64, 50])
def test_every_arrangement_of_a_product_is_the_plain_one(shape, width):
    layer = devices.Linear(24, width, bias=False)
    x = torch.randn(*shape, 24)
    with torch.inference_mode():
        torch.testing.assert_close(layer(x), F.linear(x, layer.weight))


def test_rope_multiplies_each_pair_by_a_complex_unit():
    x = torch.randn(3, 8)
    angles = torch.randn(3, 4)
    turned = torch.complex(x[:, :4], x[:, 4:]) * torch.exp(1j * angles)
    expected = torch.cat([turned.real, turned.imag], dim=-1)
    angles = angles.repeat(1, 2)
    torch.testing.assert_close(common.rotate(x, angles.cos(), angles.sin()), expected)


def test_a_draw_never_lands_on_an_impossible_token():
    logits = torch.tensor([0, 0.25, 0, 0.75, 0]).log().expand(4, 5)
    draws = torch.tensor([0, 0.24, 0.26, 1 - 2**-24])
    assert common.pick_tokens(logits, draws, 1.0).tolist() == [1, 1, 3, 3]


# ---- Counts ------------------------------------------------------------------------------------


def test_a_prompt_is_computed_once_for_all_its_samples():
    model = make_model()
    shapes = []
    model.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    common.generate(model, [[1] * 100], [0], [], 3, 1.0, 8)
    assert shapes == [(1, 100), (8, 1), (8, 1)]


@pytest.mark.parametrize("stop_ids", [[], [0]])
def test_the_host_reads_once_in_eight_tokens(stop_ids):
    reads = "item tolist cpu numpy nonzero __bool__ __int__ __float__ __index__"
    passes = []
    read_after = set()

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in reads.split():
                read_after.add(len(passes))
            return function(*args, **kwargs or {})

    model = make_model(vocabulary=256)
    model.register_forward_hook(lambda *_: passes.append(1))
    with Watch():
        common.generate(model, PROMPTS, [1, 2, 3], stop_ids, 256, 2.0, 4)
    assert len(passes) > 200
    assert read_after == set(range(0, len(passes) + 1, 8))


class Operations(TorchDispatchMode):
    """Counts the operations that compute, each a kernel or so on a GPU, and the weights' casts."""

    def __init__(self, model):
        super().__init__()
        self.names = {weight.data_ptr(): name for name, weight in model.named_parameters()}
        self.casts = Counter()
        self.count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        first = result[0] if isinstance(result, list | tuple) else result
        if not (args and torch.is_tensor(args[0]) and torch.is_tensor(first)):
            return result
        is_view = first.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr()
        self.count += not is_view or operation._schema.is_mutable
        is_cast = first.dtype != args[0].dtype and first.shape == args[0].shape
        if is_cast and args[0].data_ptr() in self.names:
            self.casts[self.names[args[0].data_ptr()]] += 1
        return result


@pytest.mark.parametrize("family", FAMILIES)
def test_a_weight_is_cast_once_per_rollout_even_if_frozen(family):
    model = with_lora(make_model(family))
    model.mixed_precision = True
    with Operations(model) as operations:
        common.generate(model, PROMPTS, [1, 2, 3], [], 10)
    assert set(operations.casts.values()) == {1}
    assert {"layers.1.mlp.up_proj.weight", "layers.0.self_attn.q_proj.A"} <= set(operations.casts)


def operations_per_layer(bf16):
    def count(layers, tokens):
        model = make_model(layers=layers)
        model.mixed_precision = bf16
        # Inference mode would count a norm as one operation, however many it takes.
        with patch.object(torch, "inference_mode", torch.no_grad), Operations(model) as operations:
            common.generate(model, PROMPTS, [1, 2, 3], [], tokens, 1.0, 24)
        return operations.count

    return (count(3, 3) - count(3, 2)) - (count(2, 3) - count(2, 2))


@pytest.mark.parametrize(("bf16", "most"), [(False, 36), (True, 45)])
def test_a_layer_takes_few_operations_per_token(bf16, most):
    assert 7 < operations_per_layer(bf16) <= most
