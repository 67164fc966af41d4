"""Have one rank act for all, and start several CPU ranks for a demo, as torchrun would."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, start_processes

import common
from common import Row, UserError
from plumbing.runs import folders
from plumbing.runs.stopping import Signals, Stopped


def on_first_rank(work: Callable[..., Any], *args: Any) -> Any:
    """Rank 0 calls `work` while the others wait, and all get its result."""
    [result] = common.divide(lambda _: [work(*args)], ["once"])  # a single item is rank 0's part
    return result


def on_cpu_ranks(main: Callable[[Any], Row], config: Any, script: str, count: int) -> Row:
    """Run `main(config)` in `count` new processes of one process group. Returns its summary."""
    folder = config.output_dir or str(folders.new_folder(script))
    config = replace(config, output_dir=folder, device="cpu")
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)  # where the ranks will meet
    ranks = start_processes(as_rank, (config, store.port, main, count), count, join=False)

    signals = _ForwardedSignals(ranks.processes)
    with signals.handled():
        try:
            while not ranks.join():
                pass
        except ProcessException as error:  # its text is the traceback of a rank
            if "UserError: " in str(error):
                message = str(error).rpartition("UserError: ")[2]
                raise UserError(message.strip()) from None
            if not signals.received:
                raise
    if not store.check(["summary"]):
        raise Stopped(folder)
    return json.loads(store.get("summary"))


def as_rank(rank: int, config: Any, port: int, main: Callable[[Any], Row], count: int) -> None:
    if os.name != "nt":
        # Leave the terminal's process group. Otherwise Ctrl-C would arrive both directly and from
        # the parent, and a second one means "stop without saving".
        os.setsid()
        # Talk over the loopback interface. gloo would look up the host's name, which may fail.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count)
    summary = main(config)
    if rank == 0:
        store.set("summary", json.dumps(summary))
    dist.barrier()  # gloo can abort a rank that exits straight after sending a tensor


class _ForwardedSignals(Signals):
    """This process only waits. The ranks get its signals, and they save and stop."""

    def __init__(self, processes: list[Any]) -> None:
        super().__init__()
        self.processes = processes

    def _receive(self, number: int, frame: Any) -> None:
        self.received = number
        for process in self.processes:
            if os.name != "nt" and process.is_alive():  # a Windows console tells them itself
                os.kill(process.pid, number)
