"""Turn Ctrl-C, SIGTERM and a closed terminal into a stop at a moment when no work is lost."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
        self.are_held = False  # a first signal is then only recorded, for `on_any_rank` to report
        self.hold_was_broken = False  # by a second Ctrl-C, which means "do not save"
        self._process = os.getpid()

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Install our handler, and restore the previous ones afterwards."""
        numbers = [signal.SIGINT, signal.SIGTERM]
        if os.name != "nt" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as by nohup
            numbers.append(signal.SIGHUP)
        previous = {}
        if threading.current_thread() is threading.main_thread():  # Python allows it nowhere else
            previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        were_held = self.are_held
        self.are_held = True
        try:
            yield
        finally:
            self.are_held = were_held

    def on_any_rank(self) -> bool:
        """Has any rank had a signal? All ranks must ask, and they get the same answer."""
        return any(common.gather([self.received is not None]))

    def _receive(self, number: int, frame: Any) -> None:
        if os.getpid() != self._process:  # a forked worker, such as a reward function's, just ends
            os._exit(128 + number)
        earlier = self.received
        self.received = earlier or number
        if earlier is None:
            if common.rank() == 0:
                with suppress(OSError):  # not with print(), which this handler may have interrupted
                    os.write(2, b"\nStopping. Press Ctrl-C again to stop without saving.\n")
            if not self.are_held:
                raise KeyboardInterrupt
        # A scheduler's SIGTERM or a hang-up may come twice, directly and through torchrun. But
        # SIGTERM after SIGINT is how torchrun passes on a second Ctrl-C.
        elif number == signal.SIGINT or (earlier, number) == (signal.SIGINT, signal.SIGTERM):
            self.hold_was_broken = self.are_held
            raise KeyboardInterrupt
