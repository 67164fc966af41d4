"""Read and write config.json, and refuse the settings that common.Transformer does not have."""

import re
from dataclasses import asdict, fields

from common import ModelConfig, Row, require

FAMILIES = {"gpt2": "GPT2", "llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3"}
FIXED = {  # settings of which we implement one value only
    "hidden_act": "silu",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "is_causal": True,
    "partial_rotary_factor": 1,
}
HARMLESS = re.compile(  # settings for training, sampling and bookkeeping, which change no logit
    r"_.*|.*_version|transformers\.js_config|unsloth_.*|architectures|(torch_)?dtype|use_cache"
    r"|.*_token_id|.*dropout|.*_pdrop|initializer_range|gradient_checkpointing|pretraining_tp"
    r"|output_.*|return_dict|summary_.*|id2label|label2id|num_labels|problem_type|reply_ending"
    r"|task_specific_params|do_sample|temperature|top_[kp]|typical_p|.*_penalty|m(ax|in)_length"
    r"|num_beams|num_beam_groups|num_return_sequences|tokenizer_class|is_llama_config|n_ctx"
    r"|max_window_layers|predict_special_tokens|reorder_and_upcast_attn"
)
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
    kind = raw.get("model_type", "null")
    require(kind in FAMILIES, f"model_type {kind} is not one of {', '.join(FAMILIES)}")

    # transformers 5 has rope_parameters. Version 4 had rope_theta, and rope_scaling, which wins.
    parameters = raw.pop("rope_parameters", None)
    rope = raw.get("rope_scaling") or parameters or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    require(rope_type in ("default", "llama3"), f"RoPE type {rope_type} is not supported")
    _refuse_unknown(raw, kind)
    require(rope.get("partial_rotary_factor", 1) == 1, "partial_rotary_factor is not supported")
    raw["rope_theta"] = rope.pop("rope_theta", raw.get("rope_theta", 10000.0))
    raw["rope_scaling"] = rope if rope_type == "llama3" else None

    raw.setdefault("tie_word_embeddings", kind == "gpt2")
    if kind == "gpt2":
        raw.setdefault("layer_norm_epsilon", 1e-5)
        raw["n_inner"] = raw.get("n_inner") or 4 * raw["n_embd"]
        raw |= {ours: raw[theirs] for ours, theirs in GPT2.items() if theirs in raw}
    names = [field.name for field in fields(ModelConfig)]
    used = {name: raw.pop(name) for name in names if name in raw}
    return ModelConfig(**used, other=raw)


def _refuse_unknown(settings: Row, kind: str) -> None:
    """A setting that we do not know must be off: false, null or empty."""
    known = {*GPT2.values(), *(field.name for field in fields(ModelConfig))}
    if kind.startswith("qwen"):  # where it takes use_sliding_window to turn the window on
        known.add("sliding_window")
    for key, value in settings.items():
        if key in FIXED:
            is_fine = value == FIXED[key]
        elif key == "layer_types":
            is_fine = set(value or []) <= {"full_attention"}
        else:
            is_fine = not value or key in known or HARMLESS.fullmatch(key)
        require(is_fine, f"config.json's {key} = {value} is not supported")


def stored_config(config: ModelConfig) -> Row:
    used = asdict(config)
    other = used.pop("other")
    if config.gpt2:
        used = {GPT2.get(key, key): value for key, value in used.items() if "rope" not in key}
    head = "LMHeadModel" if config.gpt2 else "ForCausalLM"
    architecture = {"architectures": [FAMILIES[config.model_type] + head]}
    return other | used | architecture | {"dtype": "float32", "torch_dtype": "float32"}
