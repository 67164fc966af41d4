"""What trained adapters share (Figs. 3 and 4), and what they amplify (Table 7).

    python -m experiments.lora_subspaces runs/e2e/qv-{8-seed0,64-seed0,64-seed1}/adapter

It takes a low-rank adapter, a high-rank one, and the latter from another seed.
"""

from pathlib import Path

import torch
import tyro
from matplotlib.figure import Figure
from torch import Tensor

import lora
from common import Row
from plumbing import files, pretrained


def similarities(A: Tensor, other: Tensor) -> list[list[float]]:
    rows, columns = range(1, min(A.shape) + 1), range(1, min(other.shape) + 1)
    return [[lora.subspace_similarity(A, other, i, j) for j in columns] for i in rows]


def projected_norm(W: Tensor, directions: Tensor, r: int) -> float:
    """||U^T W V^T||, the part of W along another matrix's top r singular vectors."""
    U, _, V = torch.linalg.svd(directions, full_matrices=False)
    return (U[:, :r].T @ W @ V[:r].T).norm().item()


def table_7(W: Tensor, update: lora.Update) -> Row:
    delta, r = (update.scale * update.B @ update.A).detach(), len(update.A)
    sources = {"along_dW": delta, "along_W": W, "along_random": torch.randn_like(W)}
    row: Row = {name: projected_norm(W, source, r) for name, source in sources.items()}
    row |= {"r": r, "norm_dW": delta.norm().item(), "norm_W": W.norm().item()}
    return row | {"amplification": lora.amplification(W, delta, r)}


def main(
    low: Path,
    high: Path,
    again: Path,
    /,
    model: str = "distilbert/distilgpt2",
    output: Path = Path("docs/results/lora_subspaces"),
) -> None:
    torch.manual_seed(0)
    base, _ = pretrained.load(model)
    adapters = [lora.read_adapter(base, folder) for folder in (low, high, again)]
    q, v = (f"layers.{len(base.layers) // 2}.self_attn.{x}_proj" for x in "qv")  # the middle layer
    maps = {}
    for letter, name in ("q", q), ("v", v):
        small, large, other = (adapter[name].A for adapter in adapters)
        maps[f"{letter}: two ranks"] = similarities(small, large)
        maps[f"{letter}: two seeds"] = similarities(large, other)
    maps["two Gaussians"] = similarities(torch.randn_like(large), torch.randn_like(large))

    figure = Figure(figsize=(13, 2.8), layout="constrained")
    for i, (title, phi) in enumerate(maps.items(), 1):
        axes = figure.add_subplot(1, len(maps), i, title=title, xlabel="j", ylabel="i")
        extent = 0.5, len(phi[0]) + 0.5, len(phi) + 0.5, 0.5
        image = axes.imshow(phi, vmin=0, vmax=1, aspect="auto", extent=extent)
    figure.colorbar(image, label="similarity")
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output.with_suffix(".png"), dpi=120)
    W = base.get_parameter(f"{q}.weight").detach()
    results: Row = {"top_direction": {title: phi[0][0] for title, phi in maps.items()}}
    results["table_7"] = [table_7(W, adapter[q]) for adapter in adapters[:2]]
    files.write_json(output.with_suffix(".json"), results)
    print(output.with_suffix(".json").read_text("utf-8"))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
