"""True reward against KL on the enumerable task, for DPO and TDPO, beside the exact best.

    python -m experiments.dpo_frontier

Each point is a finished run. For each seed, all runs share a reference and pairs.
"""

from pathlib import Path

import numpy as np
import tyro

import dpo
import tdpo
from common import Row
from experiments.plot_runs import panels
from plumbing.files import write_json

METHODS: dict[str, Row] = {
    "DPO": {"alpha": 0.0},
    "TDPO1": {"variant": 1},
    "TDPO2, alpha 0.2": {"alpha": 0.2},
    "TDPO2, alpha 0.5": {"alpha": 0.5},
}


def main(
    seeds: tuple[int, ...] = (0, 1, 2),
    betas: tuple[float, ...] = (0.25, 0.5, 1.0),
    max_steps: int = 160,
    output: Path = Path("docs/results/dpo_frontier"),
) -> None:
    results: list[Row] = []
    for seed in seeds:
        for beta in betas:
            for method, flags in METHODS.items():
                config = tdpo.Config(beta=beta, seed=seed, max_steps=max_steps, **flags)
                config.eval_steps, config.eval_size = 0, 256
                after = tdpo.demo(config).after
                results.append({"method": method, "beta": beta, "seed": seed} | after)

    reference, *_ = dpo.make_toy(seeds[-1])
    figure, (left, right) = panels(2)
    kls = np.linspace(0, 1.1 * max(r["exact/kl"] for r in results), 50)
    ref_logps, rewards = dpo.every_logp(reference), dpo.true_rewards()
    left.plot(kls, [dpo.best_reward(ref_logps, rewards, kl) for kl in kls], "k", label="exact best")
    for method in METHODS:
        runs = [r for r in results if r["method"] == method]
        for axes, key in (left, "exact/reward"), (right, "exact/share_of_best_gain"):
            axes.scatter([r["exact/kl"] for r in runs], [r[key] for r in runs], 14, label=method)
    left.set(xlabel="KL(policy || reference)", ylabel="true reward")
    right.set(xlabel="KL(policy || reference)", ylabel="share of the best gain at that KL")
    left.legend()
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output.with_suffix(".png"), dpi=120)
    write_json(output.with_suffix(".json"), results)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
