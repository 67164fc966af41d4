"""What is chosen for hardware that the machine may not have."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import common
from plumbing.models import devices


def chosen_dtype(device, width=1024, **flags):
    with torch.device("meta"):
        model = common.Transformer(common.ModelConfig(4096, width, width, 1, 2))
    return devices.fill_defaults(common.Flags(**flags), {}, model, torch.device(device)).dtype


@pytest.mark.parametrize(("has_bf16", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_a_cpu_gets_bf16_if_it_has_the_instructions(has_bf16, expected, monkeypatch):
    capabilities = {"avx512_f": True, "avx512_bf16": has_bf16}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert chosen_dtype("cpu") == expected
    assert chosen_dtype("cpu", width=64) == "float32"  # as small as a demo's model
    assert chosen_dtype("cpu", dtype="float32") == "float32"
    assert chosen_dtype("mps") == "float32"


@pytest.mark.parametrize(("generation", "expected"), [(7, "float32"), (8, "bfloat16")])
def test_a_gpu_gets_bf16_unless_it_would_emulate_it(generation, expected, monkeypatch):
    """A T4 and a V100 are of generation 7, and an A100 of 8."""
    properties = SimpleNamespace(major=generation)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "_check_bf16_tensor_supported", lambda _: True)
    assert chosen_dtype("cuda") == expected
    assert chosen_dtype("cuda", width=64) == "float32"


class OffTheCpu(torch.Tensor):
    is_cpu = False


@pytest.mark.parametrize(("dtype", "key_heads"), [(torch.float32, 6), (torch.bfloat16, 2)])
def test_a_gpu_repeats_the_key_heads_only_in_fp32(dtype, key_heads, monkeypatch):
    """CUDA's one fused kernel for fp32 needs as many key heads as query heads."""
    torch.manual_seed(0)
    inputs = [torch.randn(2, 5, heads, 8, dtype=dtype, requires_grad=True) for heads in (6, 2, 2)]
    expected = common.attention(*inputs)
    kernel = F.scaled_dot_product_attention
    seen = []

    def watched(q, k, v, **options):
        seen.extend([k.size(1), v.size(1)])
        return kernel(q, k, v, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    found = common.attention(*(x.as_subclass(OffTheCpu) for x in inputs)).as_subclass(torch.Tensor)
    assert seen == [key_heads, key_heads]
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(out.square().sum(), inputs) for out in (found, expected)]
    torch.testing.assert_close(*gradients)
