"""Sampling by CUDA graphs, with a recorder in the graph's place.

Like a graph, it keeps a list of operations with their tensors and Python numbers, and its replay
runs no line of the model. So whatever a step takes from the host goes stale in both.
"""

import gc
import weakref
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.distributed as dist
from launching import linux_only, run_on_ranks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import common
import lora
from plumbing.models import devices, graphs

CPU = torch.device("cpu")
PROMPTS = [[5, 9, 2, 7, 1], [3], [8, 8, 4]]
NEED_THE_HOST = ["item", "_local_scalar_dense", "is_nonzero", "nonzero", "lift_fresh"]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket.__name__ not in NEED_THE_HOST, "it cannot be captured"
        result = operation(*args, **kwargs or {})
        self.operations.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        for operation, args, kwargs, recorded in self.operations:
            results = operation(*args, **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(results), strict=True):
                if old.data_ptr() != new.data_ptr():  # it is no view, and was not changed in place
                    old.copy_(new)


def record_in_place_of_cuda(monkeypatch):
    """Returns a list that gets a weak reference to each graph."""
    made = []

    @contextmanager
    def capture(graph, **_):
        assert not any(earlier() for earlier in made), "an earlier graph still holds its memory"
        made.append(weakref.ref(graph))
        with graph:
            yield
        *_, states = graph.operations[-1]
        states.fill_(torch.nan)  # a real capture computes nothing

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Recorder)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(graphs, "_side_stream", lambda: None)
    monkeypatch.setattr(graphs, "has_graphs", lambda _: True)
    monkeypatch.setattr(common.MLP, "compile", lambda *_, **__: None)  # which takes a minute
    return made


@pytest.fixture
def made(monkeypatch):
    return record_in_place_of_cuda(monkeypatch)


def placed(family="llama", adapted=False, **flags):
    torch.manual_seed(0)
    scaling = dict(factor=8, low_freq_factor=1, high_freq_factor=4)
    scaling["original_max_position_embeddings"] = 64
    shape = common.ModelConfig(48, 32, 64, 1, 4, 4 if family == "gpt2" else 2, model_type=family)
    shape.rope_scaling = scaling if family == "llama" else None
    model = common.Transformer(shape)
    if adapted:
        lora.add_lora(model, r=2, alpha=2)
    for weight in model.parameters():  # large enough for attention to matter
        weight.data += 0.2 * torch.randn_like(weight)
    return devices.place(model, CPU, common.Flags(**flags))


def sample(model, stop_ids=(0,), tokens=40):
    return common.generate(model, PROMPTS, [1, 2, 3], stop_ids, tokens, 2.0, 3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gpt2"])
def test_replayed_steps_give_the_ordinary_samples(family, dtype, made):
    adapted = family == "qwen2"
    expected = sample(placed(family, adapted, dtype=dtype))
    assert not made
    assert sample(placed(family, adapted, dtype=dtype, compile=True)) == expected
    assert 2 < len(made) < 8, "the cache widens once, and rows that end are dropped"


def test_a_python_position_gives_other_samples(made, monkeypatch):
    expected = sample(placed())
    decode = common.KVCache.decode

    def at_a_python_column(self, layer, q, k, v):
        column = self.column
        self.column = torch.full_like(column, self.filled - 1)
        out = decode(self, layer, q, k, v)
        self.column = column
        return out

    monkeypatch.setattr(common.KVCache, "decode", at_a_python_column)
    assert sample(placed()) == expected  # it is right, as long as it is not replayed
    assert sample(placed(compile=True)) != expected


def test_a_read_by_the_host_cannot_be_captured(made):
    model = placed(compile=True)
    model.norm.register_forward_hook(lambda _, __, states: states / states.max().item())
    with pytest.raises(AssertionError, match="cannot be captured"):
        sample(model)


def test_a_cache_that_moves_is_captured_again(made, monkeypatch):
    expected = sample(placed(), tokens=6)
    advance = common.KVCache.advance

    def move_and_advance(self):
        self.keep(torch.arange(len(self.visible)))  # the same shapes, in new memory
        advance(self)

    monkeypatch.setattr(common.KVCache, "advance", move_and_advance)
    assert sample(placed(compile=True), tokens=6) == expected
    assert len(made) == 5


def test_256_tokens_take_at_most_ten_different_steps(made):
    assert sample(placed(compile=True), [], 256) == sample(placed(), [], 256)
    assert 0 < len(made) <= 10


def test_no_graph_outlives_its_samples_even_without_the_garbage_collector(made):
    model = placed(compile=True)
    gc.disable()
    try:
        sample(model, tokens=3)
        assert [graph() for graph in made] == [None]
    finally:
        gc.enable()


def test_a_copy_uses_graphs_of_its_own_weights(made):
    model = placed(compile=True, dtype="bfloat16")
    clone = common.copy_of(model)
    model.norm.weight.data.neg_()
    assert sample(clone, tokens=9) == sample(placed(dtype="bfloat16"), tokens=9)
    assert made


def test_a_cpu_uses_no_graph(monkeypatch):
    monkeypatch.setattr(common.MLP, "compile", lambda *_, **__: None)
    assert sample(placed(compile=True), tokens=9) == sample(placed(), tokens=9)


def sample_from_shards(*_):
    common.join_ranks("cpu")
    made = record_in_place_of_cuda(pytest.MonkeyPatch())
    expected = sample(placed(dtype="bfloat16"), tokens=9)
    model = placed(dtype="bfloat16", compile=True, fsdp=True)
    for sharded in model, common.copy_of(model):
        made.clear()
        assert sample(sharded, tokens=9) == expected
        assert made
    dist.barrier()


@linux_only
def test_a_sharded_model_and_its_copy_use_graphs():
    run_on_ranks(None, None, 2, target=sample_from_shards)
