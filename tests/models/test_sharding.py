"""--fsdp gives the unsharded run, and a rank holds and loads no more than its share."""

import gc
import json
import weakref
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from helpers import ROOT, assert_same_run, assert_same_update, interrupt, metrics, summary
from launching import launch_here, linux_only, resuming, run_on_ranks, short_run
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import common
import instructgpt
import lora
from experiments import sharded_memory
from plumbing import pretrained
from plumbing.models import devices, sharding
from plumbing.models.tokenizer import byte_tokenizer
from plumbing.models.weights import read_weights

pytestmark = linux_only
slow = pytest.mark.slow
# 25 completions divide among neither 2 ranks nor 3, and the ranks' micro-batches differ in number.
UNEVEN = dict(batch_size=5, num_generations=5, micro_batch_size=4, learning_rate=3e-3)


@pytest.fixture
def settings(script, request):
    return short_run(script, request)


def assert_same_result(a, b, settings):
    assert_same_update(a, b, settings)
    for moment in "before", "after":
        assert_close(summary(a)[moment], summary(b)[moment], rtol=1e-3, atol=2e-5)


# ---- The same run ------------------------------------------------------------------------------


@slow
@pytest.mark.parametrize(("script", "ranks"), [("grpo", 3), ("r1", 2)])
def test_shards_do_not_change_rl(script, ranks, settings, tmp_path):
    settings |= UNEVEN | {"eval_steps": 2, "max_steps": 4}
    plain = tmp_path / "plain"
    sharded = tmp_path / "sharded"
    launch_here(script, settings | {"output_dir": plain})
    run_on_ranks(script, settings | {"output_dir": sharded, "fsdp": True}, ranks)

    assert_same_result(plain, sharded, settings)
    if script == "r1":  # its own model is only the last stage's
        for stage in "zero", "cold-start", "reasoning-rl", "rejection-sft":
            assert_same_result(plain / stage, sharded / stage, settings)
        assert_same_result(plain / "distill", sharded / "distill", {"model": settings["student"]})

    lengths = [r.get("completions/mean_length") or r.get("length", 0) for r in metrics(plain)]
    assert any(length % 1 for length in lengths)  # so completions ended at different times


@slow
@pytest.mark.parametrize(("script", "ranks"), [("grpo", 2), ("r1", 3)])
def test_rl_on_the_other_number_of_ranks(script, ranks, settings, tmp_path):
    test_shards_do_not_change_rl(script, ranks, settings, tmp_path)


@pytest.mark.parametrize(
    ("script", "more"),
    [
        ("dpo", {"sft_steps": 1}),
        pytest.param("lora", {}, marks=slow),
        pytest.param("lora", {"lora_r": 0, "gradient_checkpointing": True}, marks=slow),
        pytest.param("tdpo", {}, marks=slow),
        pytest.param("grpo", {"num_iterations": 2, "loss_type": "dapo"}, marks=slow),
        pytest.param("grpo", {"iterative": True, "round_steps": 3, "reward_steps": 2}, marks=slow),
        pytest.param("r1", {"stage": "zero", "gradient_checkpointing": True}, marks=slow),
    ],
)
def test_fsdp_gives_the_unsharded_run_and_resumes_on_other_ranks(script, more, settings, tmp_path):
    settings |= more | {"micro_batch_size": 2, "eval_steps": 2, "max_steps": 6}
    launch_here(script, settings | {"output_dir": tmp_path / "plain"})
    sharded = tmp_path / "sharded"
    run_on_ranks(script, settings | {"output_dir": sharded, "fsdp": True, "max_steps": 2}, 2)
    run_on_ranks(script, resuming(sharded, max_steps=3, no_fsdp=True), 2)
    run_on_ranks(script, resuming(sharded, max_steps=5, fsdp=True), 3)
    launch_here(script, resuming(sharded, max_steps=6))
    assert_same_result(tmp_path / "plain", sharded, settings)


def launch_and_die(script, settings):
    stage = settings.pop("die_in")
    with pytest.MonkeyPatch.context() as dying, pytest.raises(SystemExit):
        interrupt(dying, stage, 3)
        launch_here(script, settings)


@pytest.mark.parametrize("script", ["instructgpt"])
@pytest.mark.parametrize("tied", [False, pytest.param(True, marks=slow)])
def test_fsdp_gives_instructgpts_three_stages_and_resumes_in_each(script, tied, settings, tmp_path):
    if tied:
        torch.manual_seed(0)
        model = common.Transformer(common.ModelConfig(9, 16, 32, 2, 2))
        pretrained.save(model, pretrained.load_tokenizer(settings["model"]), tmp_path / "tied")
        settings["model"] = tmp_path / "tied"
    settings |= {"micro_batch_size": 1, "eval_steps": 2}
    plain = tmp_path / "plain"
    sharded = tmp_path / "sharded"
    launch_here(script, settings | {"output_dir": plain})

    given = settings | {"output_dir": sharded, "fsdp": True}
    for stage in "sft", "rm", "ppo":
        run_on_ranks(script, given | {"die_in": stage}, 2, target=launch_and_die)
        assert len(metrics(sharded / stage)) == 2
        given = resuming(sharded)
    run_on_ranks(script, given, 2)

    for stage in "", "sft", "ppo":
        assert_same_result(plain / stage, sharded / stage, settings)
    assert_same_reward_model(plain, sharded)


def assert_same_reward_model(*runs):
    models = [instructgpt.load_reward_model(str(run / "rm" / "model"))[0] for run in runs]
    assert_close(
        *(model([[1, 4], [2]], [[3, 8], [0, 0, 8]]) for model in models), atol=1e-3, rtol=0
    )


@slow
@pytest.mark.parametrize("script", ["instructgpt"])
@pytest.mark.parametrize("stage", ["rm", "ppo"])
def test_fsdp_takes_a_reward_model_from_its_files(script, stage, settings, tmp_path):
    launch_here(script, settings | {"stage": "rm", "output_dir": tmp_path / "first"})
    settings |= {"stage": stage, "reward_model": tmp_path / "first" / "model"}
    plain = tmp_path / "plain"
    sharded = tmp_path / "sharded"
    launch_here(script, settings | {"output_dir": plain})
    run_on_ranks(script, settings | {"output_dir": sharded, "fsdp": True}, 2)
    if stage == "rm":
        assert_close(metrics(plain), metrics(sharded), rtol=1e-3, atol=2e-5)
        assert_same_reward_model(plain, sharded)
    else:
        assert_same_result(plain, sharded, settings)


def launch_small_demo(script, settings):
    files = [rows[:50] for rows in instructgpt.make_toy(0)]
    with patch.multiple(instructgpt, TOY_STEPS=2, make_toy=lambda seed: files):
        launch_here(script, settings)


@slow
def test_fsdp_gives_instructgpts_demo_which_goes_back_to_the_sft_model(tmp_path):
    settings = dict(max_steps=2, batch_size=4, eval_size=4)
    plain = tmp_path / "plain"
    sharded = tmp_path / "sharded"
    launch_small_demo("instructgpt", settings | {"output_dir": plain})
    settings |= {"output_dir": sharded, "fsdp": True}
    run_on_ranks("instructgpt", settings, 2, target=launch_small_demo)
    assert_same_result(plain, sharded, {"model": plain / "sft" / "model"})


@slow
@pytest.mark.parametrize("script", ["zero"])
def test_zero_from_scratch_starts_all_ranks_from_the_first_ones_weights(script, settings, tmp_path):
    settings |= {"from_scratch": True, "seed": 1, "max_steps": 2}
    launch_here(script, settings | {"output_dir": tmp_path / "1"})
    run_on_ranks(script, settings | {"output_dir": tmp_path / "2"}, 2)
    assert_same_run(tmp_path / "1", tmp_path / "2", tolerance=1e-4, ignore=("bytes/",))


# ---- What a rank holds -------------------------------------------------------------------------


def whole_matrices_of_blocks():
    """Those that this process holds, whichever model they belong to."""
    blocks = [thing for thing in gc.get_objects() if type(thing).__name__.endswith("Block")]
    weights = [p for b in blocks if isinstance(b, common.Block) for p in b.parameters()]
    return [p for p in weights if p.ndim == 2 and not p.is_meta and not isinstance(p, DTensor)]


def launch_and_watch(script, settings):
    take_step = common.take_step
    decode = common.KVCache.decode
    whole_weight = sharding._whole_weight
    sent = weakref.WeakKeyDictionary()  # for each cache, the collective calls before it decoded
    calls = set()
    matrices = 7 * pretrained.load(settings["model"], lazy=True)[0].config.num_hidden_layers

    def watched_loading(weight, device):
        assert len(whole_matrices_of_blocks()) <= 7  # one block's
        calls.add("load")
        return whole_weight(weight, device)

    def watched_step(optimizer, *args):
        assert not whole_matrices_of_blocks()
        weights = [p for group in optimizer.param_groups for p in group["params"]]
        assert all(2 * p.to_local().numel() == p.numel() for p in weights if len(p) % 2 == 0)
        calls.add("step")
        return take_step(optimizer, *args)

    def watched_decode(cache, *args):
        count = dist.group.WORLD._get_sequence_number_for_group()
        if cache not in sent:
            assert [p.dtype for p in whole_matrices_of_blocks()] == [torch.bfloat16] * matrices
        assert sent.setdefault(cache, count) == count > 0
        calls.add("sample")
        return decode(cache, *args)

    sharding._whole_weight = watched_loading
    common.take_step = watched_step
    common.KVCache.decode = watched_decode
    gc.freeze()  # so that only what the run makes is searched
    gc.disable()  # the gathered copy must go at once, and not when the collector next runs
    launch_here(script, settings)
    assert calls == {"load", "step", "sample"}


@slow
@pytest.mark.parametrize(
    ("script", "more"),
    [
        ("grpo", {}),
        ("r1", {"stage": "zero"}),
        ("dpo", {"sft_steps": 1}),
        ("lora", {"lora_r": 0}),
        ("instructgpt", {}),
    ],
)
def test_ranks_load_by_blocks_and_sample_from_a_copy_gone_by_the_update(script, more, settings):
    settings |= more | dict(fsdp=True, dtype="bfloat16", eval_steps=1, save_steps=1, max_steps=2)
    run_on_ranks(script, settings, 2, target=launch_and_watch)


def compare_copies(_, folders):
    dist.init_process_group("gloo")
    cpu = torch.device("cpu")
    config = lora.Config(dtype="bfloat16", bf16_base=True)
    ids = torch.tensor([[1, 5, 2, 7]])
    for folder in folders:
        plain, _ = pretrained.load(folder)
        lora.adapt(plain, config)
        devices.place(plain, cpu, config)
        model, _ = pretrained.load(folder, lazy=True)
        lora.adapt(model, replace(config, seed=dist.get_rank()))  # all must get the first one's A
        sharding.shard(model, cpu)
        devices.place(model, cpu, config)

        twin = common.copy_of(model)
        for copy in twin, model.for_sampling():
            assert torch.equal(copy.logits(copy(ids)), plain.logits(plain(ids)))
        saved = sharding.whole_on_first_rank(model)
        if dist.get_rank() == 0:
            assert_close(saved.state_dict(), plain.state_dict(), rtol=0, atol=0)
        else:
            assert all(weight.is_meta for weight in saved.parameters())

    # r1.py drops a model at each stage, and must have its memory back for the next.
    dropped = weakref.ref(twin)
    twin = copy = None
    common.copy_of(model)
    assert dropped() is None
    dist.barrier()


@slow
def test_copies_on_three_ranks_compute_what_the_unsharded_model_does(tmp_path):
    folders = []
    for kind, tied in [("gpt2", True), ("gpt2", False), ("qwen2", False), ("qwen3", True)]:
        shape = common.ModelConfig(257, 16, 32, 2, 2, model_type=kind, tie_word_embeddings=tied)
        folders.append(tmp_path / f"{kind}-{tied}")
        pretrained.save(common.Transformer(shape), byte_tokenizer(), folders[-1])
    run_on_ranks(None, folders, 3, target=compare_copies)


# ---- In one process ----------------------------------------------------------------------------


def test_a_lazy_model_and_its_copy_are_read_apart_when_they_are_placed(tiny):
    lazy, _ = pretrained.load(tiny, lazy=True)
    lazy.layers[0].requires_grad_(False)  # frozen weights are shared, and so read for both
    twin = devices.place(common.copy_of(lazy), torch.device("cpu"), lora.Config())
    assert all(weight.is_meta == weight.requires_grad for weight in lazy.parameters())
    assert_close(twin.state_dict(), pretrained.load(tiny)[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("script", ["zero"])
def test_zero_reads_a_bucket_only_when_the_last_has_been_sliced(script, settings, monkeypatch):
    model, tokenizer = pretrained.load(settings["model"], lazy=True)
    buckets = []

    def watched(params):
        read_weights(params)
        whole = [p for p in model.parameters() if not p.is_meta and p.numel() > 0]
        assert set(whole) == set(params)
        buckets.append(params)

    monkeypatch.setattr(pretrained, "load", lambda _, ready, lazy: lazy and (model, tokenizer))
    monkeypatch.setattr("plumbing.models.weights.read_weights", watched)
    launch_here(script, settings | {"max_steps": 1})
    assert len(buckets) == 3  # two blocks, and the rest


def test_a_merged_matrix_leaves_the_device_before_the_next_is_made(tiny, tmp_path):
    model, tokenizer = pretrained.load(tiny)
    lora.add_lora(model, target_modules=["all-linear"])
    fold = lora.LoRALinear.saved_weight
    waiting = set()
    counts = []

    def folding(layer):
        merged = fold(layer)
        waiting.add(merged.data_ptr())
        counts.append(len(waiting))
        return merged

    def moving(tensor):
        waiting.discard(tensor.data_ptr())
        return tensor

    with patch.object(lora.LoRALinear, "saved_weight", folding), patch("torch.Tensor.cpu", moving):
        pretrained.save(model, tokenizer, tmp_path)
    assert counts == [1] * 14


def test_choosing_a_gpu_turns_cudnn_attention_off():
    torch.backends.cuda.enable_cudnn_sdp(True)
    with patch("torch.cuda.is_available", return_value=True), patch("torch.cuda.set_device"):
        assert common.join_ranks().type == "cuda"
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_the_documented_memory_is_what_was_measured_and_follows_the_formula():
    results = json.loads((ROOT / "docs/results/sharded_memory.json").read_text("utf-8"))["bytes"]
    page = (ROOT / "docs/scale.md").read_text("utf-8")
    smollm2 = common.ModelConfig(49_152, 576, 1536, 30, 9, 3)
    for ranks in 1, 2, 4:
        measured = results[f"N = {ranks}, measured"]
        for moment, computed in sharded_memory.formula(smollm2, ranks).items():
            assert f"{measured[moment] / 1e9:.2f} ({computed / 1e9:.2f})" in page
            if "peak" in moment:
                assert measured[moment] < computed
            else:
                assert measured[moment] == pytest.approx(computed, rel=0.01)
