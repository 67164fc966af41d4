"""Turn Ctrl-C and SIGTERM into a stop at a moment when no work is lost."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import common


class Stopped(KeyboardInterrupt):
    """A run was asked to stop, and can be resumed from `folder`."""

    def __init__(self, folder: str | Path) -> None:
        super().__init__(f"to continue, use resume=True and output_dir={str(folder)!r}")
        self.folder = Path(folder)


class Signals:
    """A signal raises KeyboardInterrupt at once, unless it arrives while signals are `held`."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._holds = 0
        self._process = os.getpid()

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Install our handler for SIGINT and SIGTERM, and restore the previous ones afterwards."""
        previous = {}
        if threading.current_thread() is threading.main_thread():  # Python allows it nowhere else
            for number in signal.SIGINT, signal.SIGTERM:
                previous[number] = signal.signal(number, self._receive)
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Inside this, a first signal is only recorded, for `on_any_rank` to report."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1

    def on_any_rank(self) -> bool:
        """Has any rank had a signal? All ranks must ask, and they get the same answer."""
        return any(common.gather([self.received is not None]))

    def _receive(self, number: int, frame: Any) -> None:
        if os.getpid() != self._process:  # a forked worker, such as a reward function's, just ends
            os._exit(128 + number)
        earlier = self.received
        self.received = number
        # A scheduler's SIGTERM may come twice, directly and through torchrun, so ignore a repeat.
        # But SIGTERM after SIGINT is how torchrun passes on a second Ctrl-C, which stops at once.
        if earlier == number == signal.SIGTERM:
            return
        if earlier is not None or not self._holds:
            raise KeyboardInterrupt
        if common.rank() == 0:  # not with print(), which this handler may have interrupted
            os.write(2, b"\nStopping after this step. Press Ctrl-C again to stop without saving.\n")
