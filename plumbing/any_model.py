"""Lets a `transformers` model stand in for common.Transformer. See docs/pasting.md.

It needs only common.py and `transformers`. The model keeps its own layers, and our attention takes
the place of its own, which gives it our KV cache and packing. A model that does more is refused.
"""

from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

import common
from common import Attend, Ids, require


class Wrapped(nn.Module):
    """Training this trains `inner`, which becomes fp32: in bf16, small updates would round away."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner.float().eval()
        self.config = inner.config.get_text_config()
        self.mixed_precision = False
        self.gradient_checkpointing = False
        self.longest_row = longest_row(self.config)
        try:
            self.check()
        except Exception as error:  # a model that is built in another way may fail anywhere
            message = f"Wrapped cannot follow this {self.config.model_type}: {error}"
            raise common.UserError(message) from error

    def forward(self, ids: Tensor, at: Tensor | None = None, attend: Attend = None) -> Tensor:
        body = self.inner.base_model
        recomputes = self.gradient_checkpointing or getattr(body, "gradient_checkpointing", False)
        require(not recomputes, "Wrapped cannot honour gradient_checkpointing")
        length = ids.size(1) if at is None else int(at.max()) + 1
        limit = f"the model's sliding window or original context, {self.longest_row} tokens"
        require(length <= self.longest_row, f"Wrapped cannot follow a row longer than {limit}")
        layers = count()

        def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return attend(next(layers), q, k, v) if attend else common.attention(q, k, v)

        usual = self.config._attn_implementation
        self.config._attn_implementation = "papertrain"
        try:
            with torch.autocast(self.device.type, torch.bfloat16, self.mixed_precision):
                out = body(ids, position_ids=at, use_cache=False, ours=ours)
        finally:  # so that `inner` stays an ordinary model
            self.config._attn_implementation = usual
        return out.last_hidden_state.float()

    def logits(self, states: Tensor) -> Tensor:
        return self.inner.get_output_embeddings()(states)

    def for_sampling(self) -> "Wrapped":
        return self

    @property
    def device(self) -> torch.device:
        return self.inner.device

    @torch.no_grad()
    def check(self) -> None:
        """Small weights would hide a difference, so these probes bring their own large values."""
        kinds = set(getattr(self.config, "layer_types", None) or [])
        others = kinds - {"full_attention", "sliding_attention"}
        require(not others, f"it has layers of the kinds {sorted(others)}")

        # With attention shut off, two equal tokens at one position must end up equal, and a NaN in
        # the token before them must reach neither.
        ids = torch.tensor([[3, 4, 4]], device=self.device)
        at = torch.tensor([[0, 1, 1]], device=self.device)
        embedding = self.inner.get_input_embeddings()
        with embedding.register_forward_hook(lambda _, __, x: x.where(at.mT > 0, torch.nan)):
            _, second, third = self(ids, at, attend=lambda layer, q, k, v: q)[0]
        require(is_close(second, third), "its tokens meet, or are counted, outside attention")

        with self.inner.get_output_embeddings().register_forward_hook(lambda _, __, x: 1e4 * x):
            is_same = is_close(self.logits(self(ids)), self.inner(ids, use_cache=False).logits)
        require(is_same, "its logits are capped or scaled, or differ from ours in another way")


def our_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """`transformers` calls this with (B, H, T, d), and hands on `ours` from the forward pass."""
    require("ours" in options, "its layers do not hand our attention on")
    ours = options.pop("ours")
    known = {"scaling", "dropout", "sliding_window", "position_ids", "is_causal"}
    known |= {"use_cache", "output_attentions", "output_hidden_states", "output_router_logits"}
    more = [key for key in options.keys() - known if options[key] is not None]
    require(not more, f"its attention takes {more}")
    require(attention_mask is None, "its attention has a mask of its own")
    require(k.shape == v.shape, "its keys and values differ in width")
    if options.get("scaling"):  # ours divides by sqrt(d)
        q = q * (options["scaling"] * q.size(-1) ** 0.5)
    return ours(*(x.transpose(1, 2).type_as(v) for x in (q, k, v))), None


AttentionInterface.register("papertrain", our_attention)


def longest_row(config: Any) -> float:
    """Past this, a window hides tokens, or RoPE may change with the longest row of the batch."""
    limits = [getattr(config, key, None) for key in ("max_position_embeddings", "sliding_window")]
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in [rope, *rope.values()]:  # each kind of layer may have its own
        if isinstance(settings, dict):
            limits.append(settings.get("original_max_position_embeddings"))
    return min(filter(None, limits), default=torch.inf)


def is_close(ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours - theirs).norm() <= 1e-3 * ours.norm())


class WrappedTokenizer:
    """What the loops ask of a tokenizer: the tokens that end a reply, and a reply's text."""

    def __init__(self, inner: Any, model: Any) -> None:
        self.inner = inner
        ends = model.generation_config.eos_token_id  # a chat model may list several
        ends = ends if isinstance(ends, list) else [ends]
        self.stop_ids = [end for end in [inner.eos_token_id, *ends] if end is not None]

    def decode(self, ids: Ids) -> str:
        kept = [token for token in ids if token not in self.stop_ids]
        return self.inner.decode(kept, skip_special_tokens=True, clean_up_tokenization_spaces=False)
