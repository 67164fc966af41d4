"""Read and write config.json, and refuse the settings that common.Transformer does not have."""

from dataclasses import asdict, fields

from common import ModelConfig, Row
from plumbing.messages import require

ARCHITECTURES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
FIXED = {  # settings of which we implement one value only
    "hidden_act": "silu",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "quantization_config": False,
}
GPT2 = {  # our names are Llama's, and these are GPT-2's for the same settings and modules
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
    "rms_norm_eps": "layer_norm_epsilon",
    "embed_tokens": "wte",
    "embed_positions": "wpe",
    "layers": "h",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "norm": "ln_f",
    "self_attn": "attn",
    "q_proj": "c_attn",
    "k_proj": "c_attn",
    "v_proj": "c_attn",
    "o_proj": "c_proj",
    "up_proj": "c_fc",
    "down_proj": "c_proj",
}


def parse_config(raw: Row) -> ModelConfig:
    """The contents of config.json. What we do not use is kept in `other`."""
    kind = raw.get("model_type")
    require(kind in ARCHITECTURES, f"model_type {kind} is not one of {', '.join(ARCHITECTURES)}")
    for key in raw.keys() & FIXED:
        value = raw[key] or False  # null means that the feature is off
        require(value == FIXED[key], f"{key} = {raw[key]} is not supported")

    # transformers 5 has rope_parameters where version 4 had rope_theta and rope_scaling.
    rope = raw.pop("rope_parameters", None) or raw.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    require(rope_type in ("default", "llama3"), f"RoPE type {rope_type} is not supported")
    raw["rope_theta"] = rope.pop("rope_theta", raw.get("rope_theta", 10000.0))
    raw["rope_scaling"] = rope if rope_type == "llama3" else None

    raw.setdefault("tie_word_embeddings", kind == "gpt2")
    if kind == "gpt2":
        raw["n_inner"] = raw.get("n_inner") or 4 * raw["n_embd"]
        raw |= {ours: raw[theirs] for ours, theirs in GPT2.items() if theirs in raw}
    names = [field.name for field in fields(ModelConfig)]
    used = {name: raw.pop(name) for name in names if name in raw}
    return ModelConfig(**used, other=raw)


def stored_config(config: ModelConfig) -> Row:
    used = asdict(config)
    other = used.pop("other")
    if config.gpt2:
        used = {GPT2.get(key, key): value for key, value in used.items() if "rope" not in key}
    architecture = {"architectures": [ARCHITECTURES[config.model_type]]}
    return other | used | architecture | {"dtype": "float32", "torch_dtype": "float32"}
