"""A LoRA step here and in TRL with PEFT, for `experiments.speed`.

Both start from one adapter in PEFT's form, which treats GPT-2's q, k and v as a single matrix.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file

import lora
from experiments.speed import shared
from experiments.speed.shared import Work
from experiments.speed.timing import Turn
from plumbing import data, files, pretrained
from plumbing.models.configs import parse_config
from plumbing.models.hub import model_file

USUAL = dict(model="openai-community/gpt2", rows=8, tokens=1024)
USUAL |= dict(micro_batch_size=8, peer_micro_batch_size=2)  # its 8 is slower
USUAL_ON_GPU = dict(rows=32, micro_batch_size=8, tokens=512)
COLUMNS: dict = {"prompt": "mr", "completion": "ref"}  # E2E's
RANK = 4
LEARNING_RATE = 2e-4


def write_adapter(work: Work, folder: Path) -> str:
    file = model_file(work.model, "config.json")
    shape = parse_config(files.read_json(file))
    width = shape.hidden_size
    if shape.gpt2:
        attention = "transformer.h.{}.attn"
        outputs = {"c_attn": 3 * width}
    else:
        attention = "model.layers.{}.self_attn"
        outputs = {
            "q_proj": shape.num_attention_heads * shape.head_dim,
            "v_proj": shape.num_key_value_heads * shape.head_dim,
        }

    torch.manual_seed(0)
    weights = {}
    for layer in range(shape.num_hidden_layers):
        for target, size in outputs.items():
            name = f"base_model.model.{attention.format(layer)}.{target}"
            weights[f"{name}.lora_A.weight"] = torch.randn(RANK, width) / width**0.5
            weights[f"{name}.lora_B.weight"] = torch.zeros(size, RANK)
    folder.mkdir(parents=True)
    save_file(weights, folder / "adapter_model.safetensors")

    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": RANK,
        "lora_alpha": 32,
        "target_modules": list(outputs),
        "fan_in_fan_out": shape.gpt2,
    }
    files.write_json(folder / "adapter_config.json", settings)
    return str(folder)


def ours(work: Work, folder: str, turn: Turn) -> None:
    shared.end_turns_with_steps(turn, "loss", "grad_norm")
    config = lora.Config(
        work.model,
        work.data,
        prompt_column=COLUMNS["prompt"],
        completion_column=COLUMNS["completion"],
        adapter=write_adapter(work, Path(f"{folder}-start")),
        learning_rate=LEARNING_RATE,
        max_length=work.tokens,
        output_dir=folder,
        **work.our_settings(),
    )
    lora.train(config)


def peer(work: Work, folder: str, turn: Turn) -> None:
    import datasets
    import peft
    import transformers
    import trl

    adapter = write_adapter(work, Path(f"{folder}-start"))
    tokenizer = pretrained.load_tokenizer(work.model)
    reader = data.Demonstrations(tokenizer, work.tokens, make=lora.Span, columns=COLUMNS)
    spans = [row[0] for row in shared.in_our_order(reader.read(work.data).rows, work)]
    ids = [span.prompt + span.rest for span in spans]
    masks = [[0] * len(span.prompt) + [1] * len(span.rest) for span in spans]
    config = trl.SFTConfig(
        folder,
        num_train_epochs=1,
        learning_rate=LEARNING_RATE,
        completion_only_loss=True,
        train_sampling_strategy="sequential",
        **work.trl_settings(work.rows),
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype=torch.float32)
    for module in base.modules():
        if isinstance(module, torch.nn.Dropout):  # GPT-2 has it, and our transformer does not
            module.p = 0.0
    trl.SFTTrainer(
        peft.PeftModel.from_pretrained(base, adapter, is_trainable=True),
        args=config,
        train_dataset=datasets.Dataset.from_dict({"input_ids": ids, "completion_mask": masks}),
        callbacks=[shared.trl_callback(turn, loss="loss", grad_norm="grad_norm")],
    ).train()


SIDES = {"ours": ours, "peer": peer}
