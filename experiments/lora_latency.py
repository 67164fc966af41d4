"""One forward pass with LoRA, merged or not, and with bottleneck adapters (Table 1).

python -m experiments.lora_latency
"""

import copy
from functools import partial
from pathlib import Path
from statistics import median
from timeit import timeit

import torch
import tyro
from torch import Tensor, nn

import lora
from plumbing import files, pretrained


class Bottleneck(nn.Module):
    """Houlsby et al.'s adapter. It runs after a layer, and its nonlinearity prevents merging."""

    def __init__(self, layer: nn.Linear, r: int) -> None:
        super().__init__()
        width = layer.out_features
        self.layer, self.down, self.up = layer, nn.Linear(width, r), nn.Linear(r, width)

    def forward(self, x: Tensor) -> Tensor:
        h = self.layer(x)
        return h + self.up(self.down(h).relu())


@torch.no_grad()
def main(
    model: str = "distilbert/distilgpt2",
    lengths: tuple[int, ...] = (1, 128),
    r: int = 64,
    repeats: int = 40,
    output: Path = Path("docs/results/lora_latency.json"),
) -> None:
    models = {"base": pretrained.load(model)[0]}
    for name in "LoRA, merged", "LoRA, unmerged", "bottleneck":
        models[name] = copy.deepcopy(models["base"])
    lora.merge_lora(lora.add_lora(models["LoRA, merged"], r))
    lora.add_lora(models["LoRA, unmerged"], r)
    linears = lora.layers_of(models["bottleneck"], nn.Linear)
    for name in lora.ending(linears, ["o_proj", "down_proj"]):  # as many parameters as LoRA has
        models["bottleneck"].set_submodule(name, Bottleneck(linears[name], r))

    results = {}
    for length in lengths:
        ids = torch.zeros(1, length, dtype=torch.long)
        turns = [
            [timeit(partial(m, ids), number=1) for m in models.values()] for _ in range(repeats)
        ]
        medians = [1000 * median(seconds) for seconds in zip(*turns, strict=True)]
        results[f"ms at length {length}"] = dict(zip(models, medians, strict=True))
    output.parent.mkdir(parents=True, exist_ok=True)
    files.write_json(output, results)
    print(output.read_text("utf-8"))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
