"""Stops in bad conditions: no terminal, no reader of the output, or a reward that never returns."""

import os
import signal
import sys
from functools import partial

import pytest
from helpers import assert_same_run, metrics
from launching import (
    exit_codes,
    forked,
    launch_here,
    linux_only,
    resuming,
    run_on_ranks,
    saved_steps,
    short_run,
    torchrun,
    wait_until,
)

pytestmark = linux_only
GRACE = 25  # seconds: torchrun kills its workers after 30

# In step 4, the rank that the file `gate` names waits for as long as that file exists.
REWARD = """import asyncio, os, pathlib, time
gate = pathlib.Path(__file__).with_name("gate")

def must_wait(state):
    if state.global_step != 3 or not gate.exists():
        return False
    is_mine = gate.read_text() == os.environ.get("RANK", "0")
    if is_mine:
        gate.with_name("waiting").touch()
    return is_mine

def plain(completions, trainer_state, **_):
    while must_wait(trainer_state):
        time.sleep(0.05)
    print("the user's own line", flush=True)
    return [len(text) for text in completions]

async def awaited(completions, trainer_state, **_):
    while must_wait(trainer_state):
        await asyncio.sleep(0.05)
    return [len(text) for text in completions]
"""


@pytest.fixture
def settings(request, tmp_path):
    (tmp_path / "mine.py").write_text(REWARD)
    (tmp_path / "gate").write_text("0")
    return short_run("grpo", request) | {"reward": f"{tmp_path}/mine.py:plain"}


def assert_ends_as_an_unbroken_run(settings, ranks=1):
    folder = settings["output_dir"]
    whole = folder.with_name("whole")
    run_on_ranks("grpo", settings | {"output_dir": whole}, ranks)
    assert_same_run(whole, folder)


def assert_kept_and_resumes(settings, ranks=1):
    folder = settings["output_dir"]
    assert saved_steps(folder) == len(metrics(folder)) == 3
    folder.with_name("gate").unlink()
    run_on_ranks("grpo", resuming(folder), ranks)
    assert_ends_as_an_unbroken_run(settings, ranks)


def launch_into(file, script, settings, nohup=False):
    """Print to `file`. If that is a terminal, closing it sends this process SIGHUP."""
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else signal.SIG_DFL)
    descriptor = os.open(file, os.O_RDWR if file.startswith("/dev/") else os.O_WRONLY)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    launch_here(script, settings)
    sys.stdout.flush()  # as Python does when it exits


@pytest.fixture
def terminal():
    """The name of a new terminal, and its window, which can be closed."""
    window, inside = os.openpty()
    with open(window, "rb") as window, open(inside, "rb"):
        yield os.ttyname(inside), window


@pytest.fixture
def pipe(tmp_path):
    """The name of a new pipe, and its only reader."""
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        yield str(tmp_path / "pipe"), reader


def test_closing_the_terminal_saves_the_run(settings, terminal, tmp_path):
    name, window = terminal
    with forked("grpo", settings, 1, partial(launch_into, name)) as workers:
        wait_until(lambda: read_until(window, tmp_path / "waiting"))
        window.close()
        assert exit_codes(workers, GRACE) == [1]
    assert_kept_and_resumes(settings)


def test_under_nohup_the_run_goes_on_to_the_end(settings, terminal, tmp_path):
    name, window = terminal
    with forked("grpo", settings, 1, partial(launch_into, name, nohup=True)) as workers:
        wait_until(lambda: read_until(window, tmp_path / "waiting"))
        window.close()
        (tmp_path / "gate").unlink()
        assert exit_codes(workers) == [0]
    assert_ends_as_an_unbroken_run(settings)


def read_until(window, file):
    """Whether `file` exists. Meanwhile the terminal is read, since a full one blocks its writer."""
    os.set_blocking(window.fileno(), False)
    window.read()
    return file.exists()


def test_ctrl_c_saves_the_run_when_it_has_also_ended_the_reader(settings, pipe, tmp_path):
    name, reader = pipe
    with forked("grpo", settings, 1, partial(launch_into, name)) as workers:
        wait_until((tmp_path / "waiting").exists)
        reader.close()
        os.kill(workers[0].pid, signal.SIGINT)
        assert exit_codes(workers, GRACE) == [1]
    assert_kept_and_resumes(settings)


def test_a_run_outlives_the_reader_of_its_output(settings, pipe, tmp_path):
    name, reader = pipe
    with forked("grpo", settings, 1, partial(launch_into, name)) as workers:
        wait_until((tmp_path / "waiting").exists)
        reader.close()
        (tmp_path / "gate").unlink()
        assert exit_codes(workers) == [0]
    assert_ends_as_an_unbroken_run(settings)


@pytest.mark.parametrize("function", ["plain", "awaited"])
def test_sigterm_does_not_wait_for_a_reward_that_hangs(function, settings, tmp_path):
    settings["reward"] = f"{tmp_path}/mine.py:{function}"
    with forked("grpo", settings, 1) as workers:
        wait_until((tmp_path / "waiting").exists)
        workers[0].terminate()
        assert exit_codes(workers, GRACE) == [1]
    assert_kept_and_resumes(settings)


@pytest.mark.parametrize(
    ("hung_rank", "number"),
    [("1", signal.SIGTERM), pytest.param("0", signal.SIGHUP, marks=pytest.mark.slow)],
)
def test_nor_does_it_under_torchrun_on_two_ranks(hung_rank, number, settings, tmp_path):
    (tmp_path / "gate").write_text(hung_rank)
    with torchrun("grpo", settings, "--standalone", "--nproc-per-node=2") as process:
        wait_until((tmp_path / "waiting").exists)
        process.send_signal(number)
        _, errors = process.communicate(timeout=GRACE)
    assert "To go on: torchrun --nproc-per-node 2 " in errors
    assert_kept_and_resumes(settings, ranks=2)
