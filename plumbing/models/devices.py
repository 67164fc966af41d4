"""Choose the defaults for a device, put a model on it, and apply what is only for speed."""

from dataclasses import fields, replace

import torch
import torch.distributed as dist
from torch import Tensor, nn

import common
from common import Config, Model, Row, RunFlags, Transformer
from plumbing.messages import say
from plumbing.models import graphs, sharding
from plumbing.models.weights import read_weights


def fill_defaults(config: Config, defaults: Row, model: nn.Module, device: torch.device) -> Config:
    """`common.fill_defaults`, and then bf16 wherever it is faster. It prints what it chose."""
    filled = common.fill_defaults(config, defaults, model, device)
    if filled.dtype is None:
        is_faster = has_fast_bf16(device) and not common.is_tiny(model)
        filled = replace(filled, dtype="bfloat16" if is_faster else "float32")

    chosen = []
    for field in fields(config):
        value = getattr(filled, field.name)
        if value != getattr(config, field.name):
            is_one_word = isinstance(value, str) and value.isidentifier()
            chosen.append(f"{field.name} {value if is_one_word else repr(value)}")
    size = sum(weight.numel() for weight in model.parameters())
    if size:
        say(f"{size:,} parameters on {device}. {', '.join(chosen)}")
    if isinstance(model, Transformer):
        context = model.config.max_position_embeddings
        filled = replace(filled, max_length=min(filled.max_length or context, context))
    return filled


def has_fast_bf16(device: torch.device) -> bool:
    """Other hardware emulates it, which is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def place(model: Model, device: torch.device, config: RunFlags, alone: bool = False) -> Model:
    """Read any weights that are still in their files onto `device`, whole or sharded."""
    set_switches(model, config)
    if isinstance(config, common.Flags) and config.fsdp:
        sharding.shard(model, device)
    if not any(map(sharding.is_sharded, model.modules())):
        read_weights(model.parameters(), device)
        model.to(device)
        if dist.is_initialized() and not alone:
            for weight in model.parameters():  # new ones, such as adapters, may differ by rank
                dist.broadcast(weight.detach(), src=0)
    return model


def set_switches(model: Model, config: RunFlags) -> Model:
    """Apply --dtype, --gradient-checkpointing and --compile, and leave the weights as they are."""
    for name, module in model.named_modules():
        if isinstance(module, Transformer):
            module.mixed_precision = config.dtype == "bfloat16"
            module.gradient_checkpointing = config.gradient_checkpointing
            if config.compile and type(module) is Transformer:
                module.__class__ = graphs.Graphed  # which every copy of it will be too
        elif isinstance(module, common.MLP) and config.compile:  # attention's shapes vary too much
            torch._dynamo.config.recompile_limit = 32  # sampling and training take over the usual 8
            module.compile(dynamic=True)
        elif type(module) is nn.Linear:
            module.__class__ = Linear
            vars(module)["stays_transposed"] = name.endswith(("gate_proj", "up_proj"))
    return model.eval()  # no dropout, even in modules that a user added


class Linear(nn.Linear):
    """nn.Linear's x W^T, arranged in the ways that a CPU does best with decoding's few rows."""

    stays_transposed = False  # its output goes on to another product, which wants it that way

    def forward(self, x: Tensor) -> Tensor:
        is_sampling = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
        if not (is_sampling and x.is_cpu and self.bias is None and x.shape[:-1].numel() <= 64):
            return super().forward(x)

        # The rest is only for speed. Both branches compute (W x^T)^T, which is x W^T.
        weight = self.weight
        rows = x.reshape(-1, self.in_features)
        if len(rows) <= 12 and self.out_features % 32 == 0 and weight.dtype == torch.float32:
            slices = weight.view(-1, 32, self.in_features)  # each fits in the CPU's cache
            out = torch.bmm(rows.expand(len(slices), -1, -1), slices.mT).transpose(0, 1)
        else:
            out = torch.mm(weight, rows.T).T
        out = out.reshape(*x.shape[:-1], self.out_features)
        return out if self.stays_transposed else out.contiguous()
