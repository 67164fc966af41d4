"""The transformer and its checkpoints, against transformers."""

import json
import shutil

import pytest
import tokenizers
import torch
import transformers
from helpers import ROOT, gradients, plain_logps
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import common
from plumbing import files, pretrained
from plumbing.models.configs import parse_config
from plumbing.models.tokenizer import byte_tokenizer

SHAPE = dict(vocab_size=257, hidden_size=32, num_hidden_layers=2, num_attention_heads=4)
SHAPE |= dict(bos_token_id=None, eos_token_id=256)
GROUPED = SHAPE | dict(intermediate_size=48, num_key_value_heads=2)
LLAMA3 = dict(rope_type="llama3", rope_theta=5e5, factor=32.0, low_freq_factor=1.0)
LLAMA3 |= dict(high_freq_factor=4.0, original_max_position_embeddings=64)
FAMILIES = {
    "gpt2": lambda: transformers.GPT2Config(**SHAPE),
    "llama3": lambda: transformers.LlamaConfig(**GROUPED, head_dim=16, rope_parameters=LLAMA3),
    "qwen2": lambda: transformers.Qwen2Config(**GROUPED, tie_word_embeddings=True),
    "qwen3": lambda: transformers.Qwen3Config(**GROUPED, head_dim=16),
}


def edit_config(folder, **changes):
    files.write_json(folder / "config.json", files.read_json(folder / "config.json") | changes)


@pytest.fixture(params=FAMILIES)
def theirs(request, tmp_path):
    """A random transformers model, with no weight at its neutral start, saved in shards."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(FAMILIES[request.param]()).eval()
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    files.write_json(tmp_path / "tokenizer.json", byte_tokenizer().spec)
    return model


def test_logits_and_gradients_match_transformers(theirs, tmp_path):
    ours, _ = pretrained.load(str(tmp_path))
    ids = torch.randint(257, (2, 80))
    mine, expected = ours.logits(ours(ids)), theirs(ids).logits
    torch.testing.assert_close(mine, expected, atol=3e-5, rtol=1e-5)
    mine.square().mean().backward()
    expected.square().mean().backward()
    torch.testing.assert_close(
        ours.embed_tokens.weight.grad, theirs.get_input_embeddings().weight.grad
    )


def test_saved_model_opens_here_and_in_transformers(theirs, tmp_path):
    ours, tokenizer = pretrained.load(str(tmp_path))
    pretrained.save(ours, tokenizer, tmp_path / "saved")
    again, info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "saved", output_loading_info=True
    )
    assert not any(info.values())
    ids = torch.randint(257, (2, 80))
    assert torch.equal(again(ids).logits, theirs(ids).logits)
    assert torch.equal(pretrained.load(str(tmp_path / "saved"))[0](ids), ours(ids))


def test_cached_padded_decoding_matches_one_prompt_at_a_time(theirs, tmp_path):
    ours, _ = pretrained.load(str(tmp_path))
    prompts = [[5, 6], [1, 2, 3, 4, 9], [7], [8, 8, 8]]
    seen, logits = [], ours.logits
    ours.logits = lambda states: seen.append(logits(states)) or seen[-1]
    completions = common.generate(ours, prompts, range(4), [], 12, samples=2)
    decoded = torch.stack(seen, dim=1)
    for i, completion in enumerate(completions):
        expected = theirs(torch.tensor([prompts[i // 2] + completion[:-1]])).logits[0, -12:]
        torch.testing.assert_close(decoded[i], expected, atol=3e-5, rtol=1e-5)


@pytest.mark.parametrize("recompute", [False, True])
def test_packed_scoring_matches_plain_scoring(theirs, tmp_path, recompute):
    model, _ = pretrained.load(str(tmp_path))
    prompts = [[5, 0, 6], [5, 0, 6], [9], [5, 0, 6], [1, 2, 3, 4, 5, 6]]
    completions = [[7, 0], [3], [1, 2, 3, 4, 5], [7, 0, 8, 8], [0]]
    plain = [plain_logps(model, p, c, 0.7) for p, c in zip(prompts, completions, strict=True)]
    plain = torch.nn.utils.rnn.pad_sequence(plain, batch_first=True)
    model.gradient_checkpointing = recompute
    tokens = []
    model.embed_tokens.register_forward_hook(lambda _, ids, out: tokens.append(ids[0].numel()))
    logps, mask = common.completion_logps(model, prompts, completions, 0.7)
    assert tokens == [3 + 1 + 6 + 8]  # each prompt once, and no padding or last token
    assert mask.sum(1).tolist() == [2, 1, 5, 4, 1]  # id 0 is a token like any other
    torch.testing.assert_close(logps, plain)
    mix = torch.randn_like(plain)
    fast, slow = gradients(model, (logps * mix).sum()), gradients(model, (plain * mix).sum())
    torch.testing.assert_close(fast, slow, atol=1e-4, rtol=1e-4)


def test_a_large_vocabulary_is_scored_in_chunks():
    model = common.Transformer(common.ModelConfig(2**19, 8, 8, 1, 1))
    completion, sizes = torch.randint(2**19, (100,)).tolist(), []
    plain = plain_logps(model, [1], completion)
    model.lm_head.register_forward_hook(lambda _, x, logits: sizes.append(len(logits)))
    logps = common.completion_logps(model, [[1]], [completion])[0][0]
    assert sizes == [64, 36]
    torch.testing.assert_close(logps, plain)
    fast, slow = gradients(model, logps.mean()), gradients(model, plain.mean())
    torch.testing.assert_close(fast, slow, atol=1e-5, rtol=1e-4)


def constant_model(logits):
    model = common.Transformer(common.ModelConfig(len(logits), 8, 8, 1, 1))
    model.norm.register_forward_hook(lambda _, x, states: torch.ones_like(states))
    model.lm_head.weight = torch.nn.Parameter(torch.tensor(logits)[:, None].repeat(1, 8) / 8)
    return model


def test_sampling_and_scoring_use_the_same_temperature():
    model = constant_model([1.0, 0.0, -1e9])
    logps, _ = common.completion_logps(model, [[1]], [[0]], 0.5)
    assert logps.item() == pytest.approx(-0.1269, abs=1e-4)
    drawn = torch.tensor(common.generate(model, [[1]], [0], [], 20, 0.5, samples=500))
    assert drawn.max() == 1
    assert (drawn == 0).float().mean() == pytest.approx(logps.exp().item(), abs=0.01)
    assert common.generate(model, [[1]], [0], [], 3, 0) == [[0, 0, 0]]


def test_a_completion_ends_with_its_first_stop_token():
    completions = common.generate(constant_model([0.0] * 6), [[0]], [0], [0, 5], 6, samples=200)
    assert {len(ids) for ids in completions} == {1, 2, 3, 4, 5, 6}
    for ids in completions:
        assert not {0, 5} & {*ids[:-1]}
        assert ids[-1] in (0, 5) or len(ids) == 6


def test_samples_depend_on_their_seed_and_not_on_the_batch(tiny):
    model, _ = pretrained.load(tiny)
    both = common.generate(model, [[1, 2, 3], [1], [1]], [0, 1, 2], [], 16, samples=2)
    assert both[2:4] == common.generate(model, [[1]], [1], [], 16, samples=2)
    assert len({tuple(ids) for ids in both}) == 6


def test_bfloat16_keeps_weights_and_log_probs_in_fp32(theirs, tmp_path):
    theirs.bfloat16().save_pretrained(tmp_path)
    model, _ = pretrained.load(str(tmp_path))
    assert {p.dtype for p in model.parameters()} == {torch.float32}
    exact, _ = common.completion_logps(model, [[1, 2]], [[3, 4]])
    model.mixed_precision = True
    rough, _ = common.completion_logps(model, [[1, 2]], [[3, 4]])
    assert rough.dtype == torch.float32
    assert 0 < (rough - exact).abs().max() < 0.2
    assert len(common.generate(model, [[1, 2]], [0], [], 4)[0]) == 4


def test_gradient_checkpointing_keeps_no_bf16_copies_of_earlier_blocks():
    torch.manual_seed(0)
    model = common.Transformer(common.ModelConfig(9, 16, 24, 4, 2))
    model.mixed_precision = model.gradient_checkpointing = True
    matrices = {weight.data_ptr() for weight in model.layers.parameters() if weight.dim() == 2}
    copies = []

    class WatchCasts(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if operation is torch.ops.aten._to_copy.default and args[0].data_ptr() in matrices:
                copies.append(StorageWeakRef(result.untyped_storage()))
            return result

    def run():
        """How many copies are alive as the last block ends, and the gradient."""
        alive = []

        def count(*_):
            alive.append(sum(not copy.expired() for copy in copies))

        copies.clear()
        with model.layers[-1].register_forward_hook(count), WatchCasts():
            logps, _ = common.completion_logps(model, [[1, 2]], [[3, 4, 5]])
        return alive[0], gradients(model, logps.sum())

    alive, gradient = run()
    model.autocast = lambda allow=True: torch.autocast("cpu", torch.bfloat16)  # which has a cache
    cached, expected = run()
    assert (alive, cached) == (0, len(matrices))
    torch.testing.assert_close(gradient, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    "layout",
    [{"rope_theta": 1e6}, {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}],
)
def test_rope_theta_is_read_from_both_layouts(layout):
    config = parse_config(GROUPED | layout | {"model_type": "llama", "head_dim": 4})
    assert common.rope_frequencies(config, "cpu").tolist() == pytest.approx([1, 0.001])


def test_gpt2_small_has_its_published_size():
    with torch.device("meta"):
        model = common.Transformer(common.ModelConfig(50257, 768, 3072, 12, 12, model_type="gpt2"))
    assert sum(p.numel() for p in model.parameters()) == 124_439_808
    assert sum(p.numel() for n, p in model.named_parameters() if "embed" not in n) == 85_056_000


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mistral"}, "model_type mistral is not one of"),
        ({"rope_scaling": {"type": "yarn"}}, "RoPE type yarn"),
        ({"rope_scaling": {"type": "yarn"}, "rope_parameters": {"rope_theta": 1e6}}, "type yarn"),
        ({"rope_parameters": LLAMA3 | {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"is_causal": False}, "is_causal = False"),
        ({"sliding_window": 4}, "sliding_window = 4"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"attention_bias": True}, "attention_bias"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"a_setting_of_next_year": 2}, "a_setting_of_next_year = 2"),
        ({"num_hidden_layers": 1}, "no place for layers.1"),
        ({"hidden_act": "relu"}, "hidden_act = relu"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"num_hidden_layers": 3}, "holds model.layers.2"),
        ({"intermediate_size": 8}, "does not fit config.json"),
    ],
)
def test_a_model_that_we_would_get_wrong_is_refused(tiny, tmp_path, changes, message):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, **changes)
    with pytest.raises(common.UserError, match=message):
        pretrained.load(str(tmp_path))


def add_tensors(folder, tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")


def assert_same_logits(folder):
    ours, _ = pretrained.load(str(folder))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.randint(ours.config.vocab_size, (2, 80))
    torch.testing.assert_close(ours.logits(ours(ids)), theirs(ids).logits, atol=3e-5, rtol=1e-5)
    return ours


@pytest.mark.parametrize("shift", [0, 1])
def test_a_tied_head_that_the_file_holds_is_kept_if_it_differs(tiny_bytes, tmp_path, shift):
    shutil.copytree(tiny_bytes, tmp_path, dirs_exist_ok=True)
    embedding = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"]
    add_tensors(tmp_path, {"lm_head.weight": embedding.roll(shift, 0)})
    ours = assert_same_logits(tmp_path)
    assert (ours.lm_head.weight is ours.embed_tokens.weight) == (shift == 0)
    pretrained.save(ours, byte_tokenizer(), tmp_path / "saved")
    assert torch.equal(assert_same_logits(tmp_path / "saved").lm_head.weight, ours.lm_head.weight)


@pytest.mark.parametrize("key", ["lm_head.bias", "model.layers.0.self_attn.q_proj.weight_scale"])
def test_a_tensor_that_we_would_ignore_is_refused(tiny, tmp_path, key):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    add_tensors(tmp_path, {key: torch.ones(9)})
    with pytest.raises(common.UserError, match=f"no place for {key.removeprefix('model.')}"):
        pretrained.load(str(tmp_path))


def test_an_old_gpt2_with_buffers_and_no_epsilon_loads(tmp_path):
    transformers.GPT2LMHeadModel(FAMILIES["gpt2"]()).save_pretrained(tmp_path)
    files.write_json(tmp_path / "tokenizer.json", byte_tokenizer().spec)
    config = files.read_json(tmp_path / "config.json") | {"n_ctx": 1024, "_num_labels": 1}
    del config["layer_norm_epsilon"]
    files.write_json(tmp_path / "config.json", config)
    buffers = [f"transformer.h.0.attn.{name}" for name in ("bias", "masked_bias")]
    add_tensors(tmp_path, {key: torch.ones(1) for key in [*buffers, "v_head.summary.bias"]})
    assert_same_logits(tmp_path)


def test_rope_scaling_wins_over_rope_parameters(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, rope_scaling=LLAMA3, rope_parameters={"rope_theta": 100.0})
    assert assert_same_logits(tmp_path).config.rope_scaling


@pytest.mark.parametrize("family", FAMILIES)
def test_every_default_setting_of_transformers_is_known(family):
    assert parse_config(FAMILIES[family]().to_dict()).hidden_size == 32


def test_cut_weights_are_refused(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(common.UserError, match="SafetensorError"):
        pretrained.load(str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_checkpoint_matches_transformers(name, tmp_path):
    ours, tokenizer = pretrained.load(name)
    spec = tokenizers.Tokenizer.from_str(json.dumps(tokenizer.spec))
    spec.encode_special_tokens = True
    texts = [path.read_text("utf-8") for path in [*ROOT.glob("docs/*.md"), *ROOT.glob("*.py")]]
    for text in [*texts, "a\x04b", "a  1 \n2", "<|endoftext|>"]:
        assert tokenizer.encode(text) == spec.encode(text).ids

    pretrained.save(ours, tokenizer, tmp_path)
    prompt = tokenizer.encode_prompt("Why is the sky blue?")
    ids = torch.tensor([prompt])
    for source in name, tmp_path:
        theirs = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        torch.testing.assert_close(ours.logits(ours(ids)), theirs(ids).logits, atol=5e-4, rtol=1e-5)
    expected = theirs.generate(ids, max_new_tokens=16, do_sample=False)[0, len(prompt) :].tolist()
    assert common.generate(ours, [prompt], [0], tokenizer.stop_ids, 16, 0) == [expected]
    if tokenizer.template:
        chat = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
            [{"role": "user", "content": "Why is the sky blue?"}], add_generation_prompt=True
        )
        assert prompt == chat["input_ids"]
