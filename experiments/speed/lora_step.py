"""A LoRA step on GPT-2 here and in TRL with PEFT, for `experiments.speed`.

Both start from one adapter in PEFT's form, which treats q, k and v as a single matrix.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file

import common
import lora
from experiments.speed import shared
from experiments.speed.shared import Work
from experiments.speed.timing import Turn
from plumbing import files, pretrained
from plumbing.data import read_demonstrations

USUAL = dict(model="openai-community/gpt2", rows=8, tokens=1024, steps=7)
USUAL |= dict(micro_batch_size=8, peer_micro_batch_size=2)  # its 8 is slower
RANK, LEARNING_RATE = 4, 2e-4


def write_adapter(work: Work, folder: Path) -> str:
    shape = pretrained.parse_config(
        files.read_json(pretrained.model_file(work.model, "config.json"))
    )
    torch.manual_seed(0)
    weights, width = {}, shape.hidden_size
    for layer in range(shape.num_hidden_layers):
        name = f"base_model.model.transformer.h.{layer}.attn.c_attn"
        weights[f"{name}.lora_A.weight"] = torch.randn(RANK, width) / width**0.5
        weights[f"{name}.lora_B.weight"] = torch.zeros(3 * width, RANK)
    folder.mkdir(parents=True)
    save_file(weights, folder / "adapter_model.safetensors")
    settings = dict(peft_type="LORA", task_type="CAUSAL_LM", r=RANK, lora_alpha=32)
    settings |= dict(target_modules=["c_attn"], fan_in_fan_out=True)
    files.write_json(folder / "adapter_config.json", settings)
    return str(folder)


def our_config(work: Work, folder: str) -> lora.Config:
    config = lora.Config(work.model, work.data, None, "mr", "ref", **work.our_settings())
    config.learning_rate, config.max_length, config.output_dir = LEARNING_RATE, work.tokens, folder
    config.adapter = write_adapter(work, Path(folder, "start"))
    return config


def ours(work: Work, folder: str, turn: Turn) -> None:
    shared.end_turns_on_log(turn, "loss", "grad_norm")
    lora.train(our_config(work, folder))


def peer(work: Work, folder: str, turn: Turn) -> None:
    import datasets
    import peft
    import transformers
    import trl

    settings = our_config(work, folder)
    examples, _ = read_demonstrations(settings, pretrained.load_tokenizer(work.model), lora.Span)
    spans = [row[0] for row in common.batch_at(examples, 1, (work.steps + 1) * work.rows, seed=0)]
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
    no_dropout = dict(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    base = transformers.AutoModelForCausalLM.from_pretrained(work.model, **no_dropout)
    trl.SFTTrainer(
        peft.PeftModel.from_pretrained(base, settings.adapter, is_trainable=True),
        args=config,
        train_dataset=datasets.Dataset.from_dict({"input_ids": ids, "completion_mask": masks}),
        callbacks=[shared.trl_callback(turn, loss="loss", grad_norm="grad_norm")],
    ).train()


SIDES = {"ours": ours, "peer": peer}
