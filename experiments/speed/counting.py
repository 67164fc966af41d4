"""Count the tokens and the model FLOPs of our step, from the calls that it makes to `common`.

Model FLOPs are those of the products with weights: 2 per weight and token in forward, 2 more for
the input's gradient, and 2 more if the weight is trained. Attention's own products and anything
that is recomputed are left out, and a prompt that several rows share counts once.

Nothing is added inside a layer or a decoding step, where it would slow down what is being timed.
"""

from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

import common
from common import Ids, Transformer
from experiments.speed.timing import Turn


def flops_per_token(module: nn.Module, backward: bool = False) -> int:
    matrices = [weight for weight in module.parameters() if weight.dim() == 2]
    forward = 2 * sum(weight.numel() for weight in matrices)
    if not backward:
        return forward
    trained = sum(weight.numel() for weight in matrices if weight.requires_grad)
    return 2 * forward + 2 * trained


def length_of(rows: Any) -> int:
    return sum(len(ids) for ids in rows)


def count(turn: Turn) -> None:
    """From here on, add to the turn's `flops`, and to its `tokens` those that are trained on."""
    generate = common.generate
    completion_states = common.completion_states
    completion_logps = common.completion_logps

    def counted_generate(model: Transformer, prompts: Sequence[Ids], *args: Any) -> list[Ids]:
        replies = generate(model, prompts, *args)
        read = length_of(prompts) + length_of(replies) - len(replies)  # all but the last tokens
        turn.flops += read * flops_per_token(model.layers)
        turn.flops += length_of(replies) * flops_per_token(model.lm_head)
        return replies

    def counted_states(model: Transformer, prompts: Sequence[Ids], tails: Sequence[Ids]) -> Tensor:
        states = completion_states(model, prompts, tails)
        distinct = {tuple(prompt) for prompt in prompts}
        read = length_of(distinct) + length_of(tails)
        turn.flops += read * flops_per_token(model.layers, states.requires_grad)
        return states

    def counted_logps(
        model: Transformer, prompts: Sequence[Ids], replies: Sequence[Ids], *args: Any
    ) -> tuple[Tensor, Tensor]:
        logps, mask = completion_logps(model, prompts, replies, *args)  # which counts its states
        turn.flops += length_of(replies) * flops_per_token(model.lm_head, logps.requires_grad)
        if logps.requires_grad:
            turn.tokens += length_of(replies)
        return logps, mask

    patch.object(common, "generate", counted_generate).start()
    patch.object(common, "completion_states", counted_states).start()
    patch.object(common, "completion_logps", counted_logps).start()
