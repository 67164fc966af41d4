"""`Wrapped` computes what `transformers` does, or else refuses the model."""

import copy
import importlib
from statistics import fmean

import pytest
import torch
from launching import SCRIPTS, scripts, short_run
from transformers import AutoConfig, AutoModelForCausalLM, ByT5Tokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import common
import dpo
import grpo
import lora
import tdpo
from plumbing import any_model
from plumbing.any_model import Wrapped

SMALL = dict(vocab_size=16, hidden_size=32, intermediate_size=32, num_hidden_layers=2, head_dim=8)
SMALL |= dict(num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=64)
SMALL |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=15, ffn_dim=32, word_embed_proj_dim=32)
SMALL |= dict(num_local_experts=4, num_experts=4, n_routed_experts=4, num_experts_per_tok=2)
SMALL |= dict(moe_intermediate_size=16, shared_expert_intermediate_size=16)
PROMPTS = [[3, 4, 5], [3, 4, 5], [6], [7, 8, 9, 10, 11, 2]]
REPLIES = [[6, 7, 8, 9, 2, 3, 4], [9], [12, 13, 14], [2, 2, 5, 6, 7, 8]]
LETTERS = common.Tokenizer(b"abcdefghijklmno")
TAKE_A_MODEL = [script for script in SCRIPTS if script != "scaling"]


def random_model(family, std=0.0, **settings):
    """A random model, as `transformers` starts one, or with larger weights."""
    default = AutoConfig.for_model(family)
    has = vars(default).keys() | default.attribute_map.keys()
    sizes = {key: value for key, value in SMALL.items() if key in has}
    config = AutoConfig.for_model(family, **sizes | settings)
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(config).num_parameters() < 3e6
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for weight in model.parameters():
        weight.data += std * torch.randn_like(weight)
    return model


def their_logps(model, temperature=1.0):
    """One row at a time, through the model's own forward pass."""
    rows = []
    for prompt, reply in zip(PROMPTS, REPLIES, strict=True):
        logits = model(torch.tensor([prompt + reply]), use_cache=False).logits
        log_p = (logits[0, len(prompt) - 1 : -1] / temperature).log_softmax(-1)
        rows.append(log_p[range(len(reply)), reply])
    return torch.cat(rows)


def our_logps(policy, temperature=1.0):
    logps, mask = common.completion_logps(policy, PROMPTS, REPLIES, temperature)
    return logps[mask]


def assert_same_as_transformers(policy):
    model = policy.inner
    for temperature in 1.0, 0.7:
        ours, theirs = our_logps(policy, temperature), their_logps(model, temperature)
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-4)
    assert gap(gradient(model, ours), gradient(model, theirs)) < 1e-3

    sampled = common.generate(policy, PROMPTS, range(4), [], 10, temperature=0)
    for prompt, reply in zip(PROMPTS, sampled, strict=True):
        logits = model(torch.tensor([prompt + reply]), use_cache=False).logits
        assert logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == reply


def gradient(model, logps):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    found = torch.autograd.grad(logps.sum(), weights, materialize_grads=True)
    return torch.cat([part.flatten() for part in found])


def gap(ours, theirs):
    return (ours - theirs).norm() / theirs.norm()


def grpo_on(policy, **flags):
    """Reward the letter a. Returns the rise in reward from the first steps to the last."""

    def reward(completions, **_):
        return [text.count("a") for text in completions]

    problems = [{"prompt": "", "prompt_ids": prompt} for prompt in PROMPTS]
    sizes = dict(max_steps=10, batch_size=4, max_completion_length=4, learning_rate=0.01)
    run = common.Run()
    grpo.grpo(policy, LETTERS, problems, [], reward, grpo.Config(**sizes | flags), run)
    rewards = [record["reward"] for record in run.history]
    return fmean(rewards[-2:]) - rewards[0]


# ---- What it follows ---------------------------------------------------------------------------

FAMILIES = "gemma gemma3_text glm gpt_neox llama mistral mixtral olmo2 opt phi phi3 qwen3_moe"
FOLLOWED = {name: {} for name in [*FAMILIES.split(), "smollm3", "starcoder2"]}
FOLLOWED["gpt2"] = dict(scale_attn_by_inverse_layer_idx=True)
FOLLOWED["granite"] = dict(attention_multiplier=0.1, embedding_multiplier=3.0)


@pytest.mark.parametrize("family", FOLLOWED)
def test_it_gives_transformers_log_probabilities_gradients_and_greedy_samples(family):
    assert_same_as_transformers(Wrapped(random_model(family, std=0.3, **FOLLOWED[family])))


@pytest.mark.parametrize("family", FOLLOWED)
def test_grpo_raises_a_reward(family):
    assert grpo_on(Wrapped(random_model(family, **FOLLOWED[family])), temperature=0.8) > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("family", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_whatever_passes_on_small_weights_is_right_on_large_ones(family):
    try:
        model = random_model(family)
        their_logps(model)
    except Exception:
        pytest.skip("these sizes do not make a tiny model of this family")
    try:
        policy = Wrapped(model)
    except common.UserError:
        pytest.skip("it is refused")
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    assert_same_as_transformers(policy)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_a_real_checkpoint_is_followed(name):
    assert_same_as_transformers(Wrapped(AutoModelForCausalLM.from_pretrained(name)))


def test_samples_follow_the_models_probabilities_at_a_temperature():
    model = random_model("olmo2", std=0.3)
    sampled = common.generate(Wrapped(model), [[3]], [0], [], 2, temperature=0.5, samples=4000)
    counts = torch.bincount(torch.tensor(sampled) @ torch.tensor([16, 1]), minlength=256)
    p = (model(torch.tensor([[3, first] for first in range(16)])).logits / 0.5).softmax(-1)
    expected = p[0, 0, :, None] * p[:, 1]
    assert (counts / 4000 - expected.flatten()).abs().max() < 0.02 < expected.max() / 3


@pytest.mark.parametrize("script", [dpo, tdpo], ids=["dpo", "tdpo"])
def test_a_preference_loop_trains_a_model_as_it_trains_ours(script):
    model = random_model("llama", std=0.1)
    shape = common.ModelConfig(16, 32, 32, 2, 4, 2, 8, 64, tie_word_embeddings=False)
    ours = common.Transformer(shape)
    ours.load_state_dict({k.removeprefix("model."): x for k, x in model.state_dict().items()})

    pairs = [script.Pair(p, reply, [5, 15]) for p, reply in zip(PROMPTS, REPLIES, strict=True)]
    config = script.Config(max_steps=3, batch_size=3, sft_steps=1)
    runs = common.Run(), common.Run()
    for policy, run in zip([Wrapped(model), ours], runs, strict=True):
        getattr(script, script.__name__)(policy, LETTERS, pairs, pairs, config, run)
    assert runs[0].after["rewards/margins"] > 0
    assert runs[0].after == pytest.approx(runs[1].after, abs=1e-3)


def test_grpo_trains_only_an_adapter_which_then_merges():
    model = lora.add_lora(random_model("mistral", std=0.1), target_modules=["all-linear"])
    frozen = {name: p.clone() for name, p in model.named_parameters() if not p.requires_grad}
    policy = Wrapped(model)
    assert grpo_on(policy) > 0.5
    assert all(model.get_parameter(name).equal(start) for name, start in frozen.items())
    trained = our_logps(policy)
    torch.testing.assert_close(their_logps(lora.merge_and_unload(model)), trained)


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "olmo2"])
def test_bfloat16_is_for_the_products_and_the_weights_stay_fp32(family):
    policy = Wrapped(random_model(family).bfloat16())
    exact = our_logps(policy)
    grpo_on(policy, dtype="bfloat16", max_steps=1, learning_rate=1e-12)
    assert 1e-6 < gap(our_logps(policy), exact) < 1e-2
    assert {weight.dtype for weight in policy.parameters()} == {torch.float32}


def test_the_tokenizer_stops_at_every_end_token_and_leaves_them_out_of_the_text():
    model = random_model("llama")
    tokenizer = ByT5Tokenizer()  # its end token is 1
    a, stop = tokenizer.encode("a!", add_special_tokens=False)
    for ends, expected in [(None, {1}), (stop, {1, stop}), ([2, stop], {1, 2, stop})]:
        model.generation_config.eos_token_id = ends
        words = any_model.WrappedTokenizer(tokenizer, model)
        assert set(words.stop_ids) == expected
    assert words.decode([a, a, stop]) == words.decode([a, a, 1]) == "aa"


# ---- What it refuses ---------------------------------------------------------------------------

REFUSED = {  # a family, its settings, and the reason
    "a soft cap on logits": ("gemma2", dict(attn_logit_softcapping=None), "capped or scaled"),
    "a soft cap on attention": ("gemma2", dict(final_logit_softcapping=None), "softcap"),
    "scaled logits": ("cohere", {}, "capped or scaled"),
    "slightly scaled logits": ("granite", dict(logits_scaling=1.01), "capped or scaled"),
    "sinks": ("gpt_oss", {}, "s_aux"),
    "chunks": ("llama4_text", dict(attention_chunk_size=4, intermediate_size_mlp=8), "chunked"),
    "convolutions": ("lfm2", dict(full_attn_idxs=[1]), "conv"),
    "recurrence": ("recurrent_gemma", dict(num_hidden_layers=3, lru_width=32), "linear|outside"),
    "no causal mask": ("gemma", dict(use_bidirectional_attention=True, is_causal=False), "differ"),
    "its own attention": ("bloom", {}, "outside attention"),
}


def unchecked(model, monkeypatch):
    """What `Wrapped` would be if it refused nothing."""
    # A test that imports a copy of the file registers that copy's attention in place of this one's.
    any_model.AttentionInterface.register("papertrain", any_model.our_attention)
    monkeypatch.setattr(any_model, "require", lambda *_: None)
    monkeypatch.setattr(any_model, "longest_row", lambda _: 0)
    monkeypatch.setattr(Wrapped, "check", lambda _: None)
    return Wrapped(model)


@pytest.mark.parametrize("case", REFUSED)
def test_it_refuses_on_small_weights_what_would_be_wrong_on_large_ones(case, monkeypatch):
    family, settings, reason = REFUSED[case]
    with pytest.raises(common.UserError, match=reason):
        Wrapped(random_model(family, **settings))

    model = random_model(family, std=1.0, **settings)
    if family == "llama4_text":  # it names a body that it does not have
        model.base_model_prefix = "model"
    assert (our_logps(unchecked(model, monkeypatch)) - their_logps(model)).abs().max() > 0.01


def test_it_refuses_at_once_a_model_on_which_sampling_would_fail(monkeypatch):
    narrow_values = dict(qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=8, head_dim=8)
    models = {
        "differ in width": random_model("deepseek_v3", num_key_value_heads=4, **narrow_values),
        "do not hand our attention on": random_model("stablelm"),
    }
    for reason, model in models.items():
        with pytest.raises(common.UserError, match=reason):
            Wrapped(model)
    for model in models.values():
        with pytest.raises((RuntimeError, KeyError), match="equal size|ours"):
            common.generate(unchecked(model, monkeypatch), PROMPTS, range(4), [], 2)


def test_it_refuses_tokens_that_meet_outside_attention_however_faintly():
    model = random_model("llama")
    mlp = model.model.layers[0].mlp
    mlp.register_forward_hook(lambda _, __, x: x + 1e-12 * x.cumsum(1))
    with pytest.raises(common.UserError, match="outside attention"):
        Wrapped(model)


def test_it_refuses_a_model_that_counts_positions_for_itself():
    model = random_model("llama")
    rope = model.model.rotary_emb
    forward = rope.forward
    rope.forward = lambda x, position_ids: forward(x, torch.arange(x.size(1))[None])
    with pytest.raises(common.UserError, match="outside attention"):
        Wrapped(model)


LONG_ROPE = dict(rope_type="longrope", short_factor=[1.0] * 4, long_factor=[4.0] * 4, factor=8.0)
LIMITED = {  # each to 8 tokens
    "mistral": dict(sliding_window=8),
    "gemma3_text": dict(sliding_window=8),
    "phi3": dict(rope_parameters=LONG_ROPE, original_max_position_embeddings=8),
    "llama": dict(rope_parameters=dict(rope_type="dynamic", factor=4.0), max_position_embeddings=8),
}


@pytest.mark.parametrize("family", LIMITED)
def test_a_row_may_fill_the_window_and_may_not_pass_it(family, monkeypatch):
    model = random_model(family, std=0.3, **copy.deepcopy(LIMITED[family]))
    policy = Wrapped(model)
    ids = torch.arange(8)[None]
    assert gap(policy.logits(policy(ids)), model(ids).logits) < 1e-5
    common.generate(policy, [[1, 2, 3]], [0], [], 6)  # the last token is not read
    with pytest.raises(common.UserError, match="8 tokens"):
        common.generate(policy, [[1, 2, 3]], [0], [], 7)
    with pytest.raises(common.UserError, match="8 tokens"):
        our_logps(policy)
    assert gap(our_logps(unchecked(model, monkeypatch)), their_logps(model)) > 1e-3


def test_gradient_checkpointing_is_refused():
    with pytest.raises(common.UserError, match="gradient_checkpointing"):
        grpo_on(Wrapped(random_model("llama")), gradient_checkpointing=True)
    model = random_model("llama")
    model.gradient_checkpointing_enable()
    with pytest.raises(common.UserError, match="gradient_checkpointing"):
        Wrapped(model)


@scripts("zero", "lora", "instructgpt", "grpo", "dpo", "tdpo", among=TAKE_A_MODEL)
def test_train_names_this_way_when_it_gets_a_transformers_model(script, request):
    module = importlib.import_module(script)
    config = module.Config(**short_run(script, request))
    with pytest.raises(common.UserError, match=r"plumbing/any_model\.py and docs/pasting\.md"):
        module.train(config, random_model("llama"))
