"""Sampling here and by `transformers.generate`, for `experiments.speed`.

No sample may stop early. The first turn is short and greedy, to check that both write the same.
"""

import zlib

import torch

import common
from common import Ids
from experiments.speed.shared import Work
from experiments.speed.timing import Turn
from plumbing import files, pretrained
from plumbing.tokenizer import Tokenizer

USUAL = dict(model="HuggingFaceTB/SmolLM2-135M", rows=2, group=8, tokens=256, steps=3)


def batches(work: Work, tokenizer: Tokenizer) -> list[list[Ids]]:
    rows = files.read_rows(work.data, [])
    steps = [common.batch_at(rows, step + 1, work.rows, 0) for step in range(work.steps + 1)]
    return [[tokenizer.encode_prompt(row["question"]) for row in batch] for batch in steps]


def fingerprint(work: Work, replies: list[Ids]) -> dict[str, float]:
    """In bf16, rounding soon tips a greedy choice."""
    return {"greedy_text": zlib.crc32(str(replies).encode())} if work.dtype == "float32" else {}


def ours(work: Work, _: str, turn: Turn) -> None:
    model, tokenizer = pretrained.load(work.model)
    model.to(work.device).mixed_precision = work.dtype == "bfloat16"
    first, *rest = batches(work, tokenizer)
    turn(**fingerprint(work, common.generate(model, first, range(work.rows), [], 16, 0)))
    for prompts in rest:
        common.generate(model, prompts, range(work.rows), [], work.tokens, 1.0, work.group)
        turn()


def peer(work: Work, _: str, turn: Turn) -> None:
    import transformers

    first, *rest = batches(work, pretrained.load(work.model)[1])
    model = transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype=work.dtype)
    model.to(work.device).generation_config.eos_token_id = None

    def generate(prompts: list[Ids], tokens: int, **settings: object) -> list[Ids]:
        ids = common.pad([prompt[::-1] for prompt in prompts], -1).flip(1).to(work.device)
        inputs = dict(input_ids=ids.clamp(min=0), attention_mask=(ids >= 0).long(), pad_token_id=0)
        with torch.inference_mode():
            return model.generate(**inputs, max_new_tokens=tokens, **settings)[:, -tokens:].tolist()

    turn(**fingerprint(work, generate(first, 16, do_sample=False)))
    for prompts in rest:
        generate(prompts, work.tokens, do_sample=True, top_k=0, num_return_sequences=work.group)
        turn()


SIDES = {"ours": ours, "peer": peer}
