"""--report-to: send each record of a run's log to TensorBoard or to Weights & Biases.

A resumed run sends its whole log again, and the board ends up with each step once.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from common import Row, UserError

Report = Callable[[Row], None]


def require_installed(kind: str | None) -> None:
    try:
        if kind:
            metadata.version(kind)  # an import would also find a run's folder of that name
    except metadata.PackageNotFoundError:
        raise UserError(f"--report-to {kind} needs its package: pip install {kind}") from None


@contextmanager
def _tensorboard(folder: Path, run_id: str, settings: Row) -> Iterator[Report]:
    from torch.utils.tensorboard import SummaryWriter

    def report(record: Row) -> None:
        for key, value in _figures(record).items():
            writer.add_scalar(key, value, record["step"])

    for earlier in folder.glob("tensorboard/events.*"):
        earlier.unlink()
    with SummaryWriter(folder / "tensorboard", purge_step=0, flush_secs=5) as writer:
        yield report


@contextmanager
def _wandb(folder: Path, run_id: str, settings: Row) -> Iterator[Report]:
    import wandb

    def report(record: Row) -> None:
        if record["step"] >= first_new_step:  # it cannot take back the steps that it has
            board.log(_figures(record), step=record["step"], commit=True)

    same_run = {"id": run_id, "resume": "allow", "allow_val_change": True}
    with wandb.init(
        name=folder.as_posix(), dir=folder, config=settings, reinit="create_new", **same_run
    ) as board:
        first_new_step = board.step
        yield report


def _figures(record: Row) -> Row:
    return {key: x for key, x in record.items() if isinstance(x, int | float) and key != "step"}


BOARDS = {"tensorboard": _tensorboard, "wandb": _wandb}  # each writes a subfolder of that name
