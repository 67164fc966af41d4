"""Ctrl-C, SIGTERM, kill -9 and torchrun's restarts. Tests signal only processes that they start."""

import importlib
import multiprocessing
import os
import shlex
import signal
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import product
from random import Random
from types import SimpleNamespace

import pytest
from helpers import assert_same_run, metrics
from launching import (
    exit_codes,
    forked,
    launch_here,
    launch_words,
    linux_only,
    resuming,
    run_on_ranks,
    saved_steps,
    scripts,
    short_run,
    torchrun,
    wait_until,
)

import common
import dpo
import grpo
from plumbing import Job
from plumbing.runs import checkpoints
from plumbing.runs.run import Run

pytestmark = linux_only
POLITE = [signal.SIGINT, signal.SIGTERM]


@pytest.fixture
def settings(script, request):
    return short_run(script, request)


def signalling(function, *numbers, call=1):
    """`function`, except that this process gets these signals at the start of one of its calls."""
    calls = []

    def wrapped(*args, **kwargs):
        calls.append(None)
        if len(calls) == call:
            for number in numbers:
                signal.raise_signal(number)
        return function(*args, **kwargs)

    return wrapped


def stop_and_go_on(script, settings):
    """Launch a run that a signal stops, and then the command that it prints."""
    with pytest.raises(SystemExit, match=f"Stopped. To go on: python {script}.py") as stopped:
        launch_here(script, settings)
    launch_words(script, shlex.split(str(stopped.value).partition(".py ")[2]))


def signal_in(monkeypatch, owner, name, *numbers, call=1):
    monkeypatch.setattr(owner, name, signalling(getattr(owner, name), *numbers, call=call))


BEFORE_THE_UPDATE = common, "batch_at"
AFTER_THE_UPDATE = Run, "end_step"


@pytest.mark.parametrize(
    ("script", "where", "numbers", "saved"),
    [
        ("lora", BEFORE_THE_UPDATE, [signal.SIGINT], 2),
        ("lora", BEFORE_THE_UPDATE, [signal.SIGTERM], 2),
        ("lora", AFTER_THE_UPDATE, [signal.SIGINT], 3),
        ("lora", AFTER_THE_UPDATE, [signal.SIGTERM, signal.SIGTERM], 3),
        ("lora", AFTER_THE_UPDATE, [signal.SIGINT, signal.SIGHUP], 3),
        ("zero", BEFORE_THE_UPDATE, [signal.SIGINT], 3),  # sharded state waits for its step
    ],
)
def test_a_signal_waits_for_the_step_only_if_it_must(
    script, where, numbers, saved, settings, tmp_path, monkeypatch, capsys
):
    launch_here(script, settings | {"output_dir": tmp_path / "whole"})
    signal_in(monkeypatch, *where, *numbers, call=3)
    stop_and_go_on(script, settings | {"output_dir": tmp_path / "my run"})
    assert f"my run after step {saved}\n" in capsys.readouterr().out.partition("Resuming")[2]
    assert_same_run(tmp_path / "whole", tmp_path / "my run")


@pytest.mark.parametrize("script", ["lora"])
@pytest.mark.parametrize("second", POLITE)  # torchrun passes the second on as SIGTERM
@pytest.mark.parametrize("where", [AFTER_THE_UPDATE, (checkpoints, "save")])
def test_a_second_ctrl_c_stops_at_once(script, second, where, settings, monkeypatch, capsys):
    signal_in(monkeypatch, *where, signal.SIGINT, second)
    stop_and_go_on(script, settings)
    assert "from the start, since no step was saved" in capsys.readouterr().out


@pytest.mark.parametrize("script", ["grpo"])
def test_a_reward_that_swallows_the_signal_still_stops_the_run(script, settings):
    def reward(completions, trainer_state, **_):
        if trainer_state.global_step == 2:
            with suppress(BaseException):
                signal.raise_signal(signal.SIGTERM)
        return [len(text) for text in completions]

    with pytest.raises(KeyboardInterrupt):
        grpo.train(grpo.Config(**settings | {"reward": reward}))
    assert saved_steps(settings["output_dir"]) == 2


@pytest.mark.parametrize("script", ["grpo"])
def test_a_stop_while_the_reference_is_refreshed_resumes(script, settings, tmp_path, monkeypatch):
    settings |= {"iterative": True, "round_steps": 2, "reward_steps": 1, "max_steps": 3}
    launch_here(script, settings | {"output_dir": tmp_path / "whole"})
    signal_in(monkeypatch, common.MLP, "_load_from_state_dict", signal.SIGINT, call=4)
    stop_and_go_on(script, settings)
    assert_same_run(tmp_path / "whole", settings["output_dir"])


@pytest.mark.parametrize("script", ["dpo"])
def test_the_command_works_after_a_stop_while_data_loads(script, settings, tmp_path, monkeypatch):
    launch_here(script, settings | {"output_dir": tmp_path / "whole"})
    signal_in(monkeypatch, Job, "read", signal.SIGINT)
    stop_and_go_on(script, settings)
    assert_same_run(tmp_path / "whole", settings["output_dir"])


def test_the_command_works_after_a_stop_while_a_demo_pretrains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(grpo, "TOY_STEPS", 2)
    signal_in(monkeypatch, common, "take_step", signal.SIGINT)
    stop_and_go_on("grpo", {"max_steps": 1, "eval_size": 2, "batch_size": 2})
    [folder] = tmp_path.glob("runs/*")
    assert len(metrics(folder)) == 1


@pytest.mark.parametrize("script", ["dpo"])
@pytest.mark.parametrize(("where", "call"), [(AFTER_THE_UPDATE, 2), ((dpo, "evaluate"), 1)])
def test_no_sft_step_is_repeated(script, where, call, settings, tmp_path, monkeypatch):
    settings |= {"sft_steps": 3}
    launch_here(script, settings | {"output_dir": tmp_path / "whole"})
    steps = []
    step = common.take_step
    monkeypatch.setattr(common, "take_step", lambda *args: steps.append(None) or step(*args))
    signal_in(monkeypatch, *where, signal.SIGINT, call=call)
    stop_and_go_on(script, settings)
    assert len(steps) == 3 + 6
    assert_same_run(tmp_path / "whole", settings["output_dir"])


def launch_and_signal_the_last_rank(script, settings):
    if os.environ["RANK"] == "1":
        common.take_step = signalling(common.take_step, signal.SIGTERM, call=2)
    launch_here(script, settings)


@pytest.mark.parametrize("script", ["dpo"])
@pytest.mark.parametrize(("fsdp", "saved"), [({}, 1), ({"fsdp": True}, 2)])
def test_one_ranks_signal_stops_all(script, fsdp, saved, settings):
    with forked(script, settings | fsdp, 2, launch_and_signal_the_last_rank) as workers:
        assert exit_codes(workers) == [1, 1]
    assert saved_steps(settings["output_dir"]) == saved


@pytest.mark.parametrize("script", ["lora"])
@pytest.mark.parametrize(("save_seconds", "expected"), [(1, [3, 6, 9, 10]), (200, [3, 10])])
def test_a_run_saves_every_ten_minutes_unless_saving_is_slow(
    script, save_seconds, expected, settings, monkeypatch
):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    batch_at = common.batch_at
    saved = []

    def slow_step(*args):
        clock.now += 250
        return batch_at(*args)

    def slow_save(folder, parts, metadata, *_):
        clock.now += save_seconds
        saved.append(len(metadata["history"]))

    monkeypatch.setattr("plumbing.runs.run.time", clock)
    monkeypatch.setattr(common, "batch_at", slow_step)
    monkeypatch.setattr(checkpoints, "save", slow_save)
    launch_here(script, settings | {"max_steps": 10})
    assert saved == expected


@pytest.mark.parametrize("script", ["grpo"])
def test_a_reward_can_end_the_processes_that_it_forks(script, settings):
    def reward(completions, **_):
        context = multiprocessing.get_context("fork")
        worker = context.Process(target=time.sleep, args=[30])
        worker.start()
        time.sleep(0.1)
        worker.terminate()
        worker.join()
        assert worker.exitcode != 0
        return [len(text) for text in completions]

    grpo.train(grpo.Config(**settings | {"reward": reward, "max_steps": 1, "eval_size": 0}))


# ---- Under torchrun ----------------------------------------------------------------------------

TWO_RANKS = "--standalone", "--nproc-per-node=2"


@pytest.mark.slow
@pytest.mark.parametrize("script", ["instructgpt"])
@pytest.mark.parametrize("number", POLITE)
def test_torchrun_passes_a_signal_on(script, number, settings, capsys):
    folder = settings["output_dir"]
    log = folder / "ppo" / "metrics.jsonl"
    with torchrun(script, settings | {"max_steps": 10**6, "save_steps": 0}, *TWO_RANKS) as process:
        wait_until(lambda: log.exists() and log.stat().st_size)
        process.send_signal(number)
        _, errors = process.communicate(timeout=60)
    assert f"{script}.py --resume --output-dir {folder}\n" in errors
    assert "To go on: torchrun --nproc-per-node 2 " in errors

    logged = len(metrics(log.parent))
    launch_here(script, resuming(folder, max_steps=1))
    assert f"Resuming {log.parent} after step {logged}\n" in capsys.readouterr().out


DIES_ONCE = """import os
def reward(completions, trainer_state, **_):
    if trainer_state.global_step == 4 and os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0":
        os.kill(os.getpid(), 9)
    return [len(text) for text in completions]
"""


@pytest.mark.slow
@pytest.mark.parametrize("script", ["grpo"])
@pytest.mark.parametrize("has_output_dir", [True, False])
def test_torchruns_restart_resumes(script, has_output_dir, settings, tmp_path):
    (tmp_path / "mine.py").write_text(DIES_ONCE)
    settings |= {"reward": f"{tmp_path}/mine.py:reward", "save_steps": 2}
    launch_here(script, settings | {"output_dir": tmp_path / "whole"})
    settings["output_dir"] = "runs/mine" if has_output_dir else None
    with torchrun(script, settings, "--standalone", "--max-restarts=1", cwd=tmp_path) as process:
        _, errors = process.communicate(timeout=200)
    assert process.returncode == 0, errors
    assert "exitcode: -9" in errors
    [folder] = tmp_path.glob("runs/*")
    assert_same_run(tmp_path / "whole", folder)


@pytest.mark.parametrize("script", ["lora"])
def test_a_restart_resumes_only_the_run_that_its_own_launch_began(script, settings, monkeypatch):
    def attempt(launch, number, **changes):
        monkeypatch.setattr("plumbing.runs.folders._runs_opened", iter([0]))  # as in a new process
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(number))
        error_file = settings["output_dir"].parent / launch / f"attempt_{number}/0/error.json"
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(error_file))
        launch_here(script, settings | changes)

    attempt("first", 0, max_steps=2)
    attempt("first", 1)
    assert len(metrics(settings["output_dir"])) == 6
    with pytest.raises(SystemExit, match="already holds a run"):
        attempt("second", 1)


@pytest.mark.slow
@pytest.mark.parametrize("script", ["grpo"])
def test_torchruns_report_ends_with_the_cause(script, settings, tmp_path):
    (tmp_path / "mine.py").write_text("def reward(**_):\n    raise KeyError('the cause')\n")
    with torchrun(
        script, settings | {"reward": f"{tmp_path}/mine.py:reward"}, *TWO_RANKS
    ) as process:
        _, errors = process.communicate(timeout=200)
    assert "KeyError: 'the cause'" in errors.strip().splitlines()[-2]


# ---- At random moments -------------------------------------------------------------------------

PHASES = ["loading", "training", "evaluating", "saving"]


def launch_and_tell_phases(diary, script, settings):
    """The first rank writes a line to `diary` whenever it begins one of the PHASES."""

    def tell(phase):
        if common.rank() == 0:
            with open(diary, "a") as file:
                file.write(f"{phase} {time.monotonic()}\n")

    def telling(owner, name, before):
        function = getattr(owner, name)

        def wrapped(*args, **kwargs):
            tell(before)
            return function(*args, **kwargs)

        setattr(owner, name, wrapped)

    def steps(run, *args, steps=Run.steps, **kwargs):
        for step in steps(run, *args, **kwargs):
            tell("training")
            yield step
        tell("evaluating")

    Run.steps = steps
    telling(Run, "__enter__", before="loading")
    telling(Run, "_evaluate", before="evaluating")
    telling(Run, "save_model", before="saving")
    telling(Run, "finish", before="saving")
    telling(checkpoints, "save", before="saving")
    if script == "scaling":  # whose step is a whole model, and whose evaluation is the fit
        telling(importlib.import_module(script), "train_one", before="training")
        telling(importlib.import_module(script), "fit_all", before="evaluating")
    launch_here(script, settings)


def phases_in(diary):
    lines = diary.read_text().split("\n")[:-1] if diary.exists() else []
    return [(line.split()[0], float(line.split()[1])) for line in lines]


def steps_in(diary):
    return sum(phase == "training" for phase, _ in phases_in(diary))


def signal_at_random(script, settings, ranks, number, diary, timeline, phase):
    """Signal all ranks at a random moment of `phase`. Returns the phase that they were in."""
    rng = Random(f"{script} {ranks} {number} {phase}")
    index = rng.choice([i for i, (name, _) in enumerate(timeline[:-1]) if name == phase])
    seconds = timeline[index + 1][1] - timeline[index][1]
    with forked(script, settings, ranks, partial(launch_and_tell_phases, diary)) as workers:
        wait_until(lambda: len(phases_in(diary)) > index)
        time.sleep(rng.uniform(0, seconds))
        reached = phases_in(diary)[-1][0]
        for worker in workers:
            if worker.is_alive():
                os.kill(worker.pid, number)
        return reached if any(exit_codes(workers)) else "after the end"


def survive(script, settings, ranks, trials, tmp_path):
    if script != "scaling":
        settings |= {"max_steps": 4, "save_steps": 3, "eval_steps": 2}
    if "dpo" in script:
        settings["sft_steps"] = 2
    if script == "tdpo":
        settings["fsdp"] = True
    whole = tmp_path / "whole"
    unbroken = tmp_path / "whole.txt"
    target = partial(launch_and_tell_phases, unbroken)
    run_on_ranks(script, settings | {"output_dir": whole}, ranks, target)

    counts = Counter()
    for number, phase in trials:
        folder = tmp_path / f"{number.name}-{phase}"
        diary = folder.with_suffix(".txt")
        settings["output_dir"] = folder
        reached = signal_at_random(
            script, settings, ranks, number, diary, phases_in(unbroken), phase
        )
        again = resuming(folder) if (folder / "settings.json").exists() else settings
        run_on_ranks(script, again, ranks, partial(launch_and_tell_phases, diary))

        assert_same_run(whole, folder)
        repeated = steps_in(diary) - steps_in(unbroken)
        if number in POLITE:  # only the step that was under way, or one per rank in a sweep
            assert repeated <= (ranks if script == "scaling" else 1)
        counts[f"{number.name} {reached}"] += 1
        counts[f"{number.name} repeated steps"] += repeated
    return counts


@pytest.mark.parametrize("script", ["zero", "lora"])
def test_a_run_that_is_killed_while_it_saves_resumes(script, settings, tmp_path):
    survive(script, settings, 1, [(signal.SIGKILL, "saving")], tmp_path)


@scripts()
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_at_a_random_moment_changes_nothing(script, ranks, settings, tmp_path):
    trials = product([*POLITE, signal.SIGKILL], PHASES)
    print("signals:", dict(survive(script, settings, ranks, trials, tmp_path)))  # see them with -rP
