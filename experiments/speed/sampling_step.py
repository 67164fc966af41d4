"""Sampling here and by `transformers.generate`, for `experiments.speed`.

No sample may stop early. The first turn is short and greedy, to check that both write the same.
"""

import zlib

import torch

import common
from common import Ids
from experiments.speed.shared import Work
from experiments.speed.timing import Turn
from plumbing import pretrained
from plumbing.data import sources
from plumbing.models import devices
from plumbing.models.tokenizer import Tokenizer

USUAL = dict(model="HuggingFaceTB/SmolLM2-135M", rows=2, group=8, tokens=64)
USUAL_ON_GPU = dict(rows=16, tokens=256, sides=("ours", "compiled"))  # without and with CUDA graphs


def batches(work: Work, tokenizer: Tokenizer) -> list[list[Ids]]:
    rows = sources.read_rows(work.data, [])
    steps = [common.batch_at(rows, step + 1, work.rows, 0) for step in range(work.steps + 1)]
    return [[tokenizer.encode_prompt(row["question"]) for row in batch] for batch in steps]


def fingerprint(work: Work, replies: list[Ids]) -> dict[str, float]:
    if work.dtype != "float32":  # rounding soon tips a greedy choice
        return {}
    return {"greedy_text": zlib.crc32(str(replies).encode())}


def ours(work: Work, _: str, turn: Turn) -> None:
    model, tokenizer = pretrained.load(work.model)
    flags = common.RunFlags(dtype=work.dtype, compile=work.compile)
    devices.place(model, common.join_ranks(work.device), flags)
    first, *rest = batches(work, tokenizer)
    seeds = range(work.rows)
    greedy = common.generate(model, first, seeds, [], 16, 0)
    turn(**fingerprint(work, greedy))
    for prompts in rest:
        replies = common.generate(model, prompts, seeds, [], work.tokens, 1.0, work.group)
        turn.tokens = sum(len(reply) for reply in replies)
        turn()


def peer(work: Work, _: str, turn: Turn) -> None:
    import transformers

    first, *rest = batches(work, pretrained.load_tokenizer(work.model))
    model = transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype=work.dtype)
    model.to(work.device)
    model.generation_config.eos_token_id = None

    def generate(prompts: list[Ids], tokens: int, **settings: object) -> list[Ids]:
        backwards = [prompt[::-1] for prompt in prompts]
        ids = common.pad(backwards, -1).flip(1).to(work.device)  # padded on the left
        with torch.inference_mode():
            written = model.generate(
                input_ids=ids.clamp(min=0),
                attention_mask=(ids >= 0).long(),
                pad_token_id=0,
                max_new_tokens=tokens,
                **settings,
            )
        return written[:, -tokens:].tolist()

    turn(**fingerprint(work, generate(first, 16, do_sample=False)))
    for prompts in rest:
        generate(prompts, work.tokens, do_sample=True, top_k=0, num_return_sequences=work.group)
        turn()


SIDES = {"ours": ours, "peer": peer}
