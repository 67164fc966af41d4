"""Why Kaplan found N ~ C^0.73 and Chinchilla C^0.5: Pearce and Song's sum (arXiv:2406.12907).

    python -m experiments.scaling_exponent

Let Chinchilla's law be true. Count parameters as Kaplan did, without the embeddings, at Kaplan's
sizes, where they are much of the model. Kaplan's exponent comes out, with no training at all.
"""

import numpy as np

import scaling

LAW = dict(E=1.8172, A=482.01, alpha=0.3478, B=2085.43, beta=0.3658)  # arXiv:2404.10102's refit


def exponent(embeddings: bool) -> float:
    """The slope of log best size on log budget, when both count the embeddings or neither does."""
    body = np.logspace(2.9, 9.2, 20)
    total = body + 47491 * body ** (1 / 3)  # embeddings grow with the width
    N, budgets = (total, (14, 20.7)) if embeddings else (body, (12.95, 20.7))
    C = np.logspace(budgets[0], budgets[1], 100)
    losses = scaling.chinchilla(total, C[:, None] / (6 * N), **LAW)  # (budgets, sizes)
    return float(np.polyfit(np.log(C), np.log(N[losses.argmin(1)]), 1)[0])


if __name__ == "__main__":
    print(f"Without the embeddings, N ~ C^{exponent(False):.2f}")
    print(f"With them, N ~ C^{exponent(True):.2f}")
