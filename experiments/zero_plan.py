"""What fits: the model states of a size, on a number of devices, at each stage of ZeRO.

python -m experiments.zero_plan --params 7.5e9 --ranks 64 --device-gb 32
"""

import tyro

import zero


def largest(memory: float, ranks: int, stage: int, mixed: bool = True) -> float:
    """Table 2: the most parameters whose model states fit in `memory` bytes per rank."""
    return memory / zero.model_state_bytes(1, ranks, stage, mixed=mixed)


def plan(
    params: float, ranks: int, device_gb: float, reserve_gb: float = 0, fp32: bool = False
) -> list[str]:
    """Model states only, by the paper's formula.

    Args:
        params: the model's parameters
        ranks: the number of devices
        device_gb: one device's memory
        reserve_gb: what to set aside for activations, buckets and a gathered block
        fp32: pure fp32, and not mixed precision
    """
    room = (device_gb - reserve_gb) * 1e9
    if min(params, ranks, room) <= 0:
        raise SystemExit(
            "error: --params, --ranks and --device-gb less --reserve-gb must be over 0"
        )
    lines = ["stage  GB per rank  largest model  fits"]
    for stage in range(4):
        held = zero.model_state_bytes(params, ranks, stage, mixed=not fp32)
        most = largest(room, ranks, stage, mixed=not fp32)
        fits = "yes" if held <= room else "no"
        lines.append(f"{stage:<5}{held / 1e9:>13.2f}{most / 1e9:>14.1f}B{fits:>6}")
    return lines


if __name__ == "__main__":
    print(*tyro.cli(plan, description=__doc__), sep="\n")
