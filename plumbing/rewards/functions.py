"""Loading reward functions, and calling them as TRL does. The script combines what they give."""

import asyncio
import functools
import importlib
import inspect
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

import common
from common import Ids, Row, UserError
from plumbing.messages import blame, require

Function = Callable[..., Any]
Score = float | list[float] | None  # a list has one reward per line; None means "does not apply"


class RewardFunctions:
    """The reward functions that `given` lists, with their `names` and `weights`.

    Each is a function, FILE.py:FUNCTION, MODULE:FUNCTION, or a name in `builtin`. With none given,
    it is the first of `builtin`.
    """

    def __init__(
        self,
        given: str | Function | Sequence[str | Function] | None,
        config: Any,
        builtin: dict[str, Function],
        weights: Sequence[float] | None = None,
    ) -> None:
        self._config = config
        self._builtin = builtin
        self.max_steps = config.max_steps  # for trainer_state; a stage may set its own
        if not given:
            given = list(builtin)[:1]
        elif isinstance(given, str) or callable(given):
            given = [given]

        self._functions: dict[str, Function] = {}
        for source in given:
            name, function = _find(source, builtin)
            self._functions[_unused_name(name, self._functions)] = function
        self.names = list(self._functions)
        self.functions = list(self._functions.values())

        if not weights:
            weights = [1.0] * len(self.names)
        self.weights = [float(weight) for weight in weights]
        require(
            len(self.weights) == len(self.names),
            f"--reward-weights needs one number for each of {self.names}, not {self.weights}",
        )
        require(all(map(math.isfinite, self.weights)), f"--reward-weights cannot be {self.weights}")

        # What the functions gave to TRL's log_metric and log_extra, on this rank in one step.
        self._step = 0
        self._metrics: list[tuple[str, float]] = []
        self._extras: list[tuple[tuple[str, str], str, Any]] = []

    def uses(self, name: str) -> bool:
        """Whether the built-in function of this name is among them."""
        return self._builtin.get(name) in self._functions.values()

    def call(
        self,
        rows: Sequence[Row],
        texts: Sequence[str],
        completion_ids: Sequence[Ids],
        step: int,
    ) -> dict[str, list[Score]]:
        """Each function's score for each completion. `rows` has the row of each completion."""
        if step != self._step:
            self._step = step
            self._metrics.clear()
            self._extras.clear()

        scores = {}
        for name, function in self._functions.items():
            # Each function gets lists of its own, so that it may change them.
            arguments = self._arguments(rows, texts, completion_ids, step)
            if self._config.reward_format == "messages" and function not in self._builtin.values():
                arguments["prompts"] = [_as_chat("user", row["prompt"]) for row in rows]
                arguments["completions"] = [_as_chat("assistant", text) for text in texts]

            with blame(f"the reward function {name}"):
                arguments = _accepted_by(function, arguments)
            with _users_code("the reward function"):
                results = _call(function, arguments)
            with blame(f"the reward function {name}"):
                scores[name] = _checked(results, len(texts))
        return scores

    def logged(self, step: int) -> tuple[dict[str, float], dict[tuple[str, str], Row]]:
        """The means of log_metric, and log_extra's columns by prompt and completion.

        All ranks must call this together.
        """
        is_current = step == self._step  # this rank may have had no share of the step
        metrics: dict[str, list[float]] = {}
        for name, value in common.gather(self._metrics if is_current else []):
            metrics.setdefault(name, []).append(value)
        extras: dict[tuple[str, str], Row] = {}
        for key, column, value in common.gather(self._extras if is_current else []):
            extras.setdefault(key, {})[column] = value
        self._step = -1  # the next stage of a pipeline counts its steps again
        return {name: fmean(values) for name, values in metrics.items()}, extras

    def _arguments(
        self, rows: Sequence[Row], texts: Sequence[str], completion_ids: Sequence[Ids], step: int
    ) -> Row:
        def log_metric(name: str, value: float) -> None:
            self._metrics.append((name, float(value)))

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for row, text, value in zip(rows, texts, values, strict=True):
                self._extras.append(((str(row["prompt"]), text), column, value))

        columns = {column for row in rows for column in row}
        arguments: Row = {column: [row.get(column) for row in rows] for column in columns}
        arguments["prompts"] = [row["prompt"] for row in rows]
        arguments["completions"] = list(texts)
        arguments["completion_ids"] = [list(ids) for ids in completion_ids]
        arguments["trainer_state"] = SimpleNamespace(
            global_step=max(step - 1, 0),  # TRL counts the steps that have finished
            max_steps=self.max_steps,
        )
        arguments["log_extra"] = log_extra
        arguments["log_metric"] = log_metric
        return arguments


def mean_scores(scores: Sequence[dict[str, Score]]) -> dict[str, float]:
    """Each function's mean, over the completions that it applied to."""
    by_name: dict[str, list[float]] = {}
    for completion in scores:
        for name, score in completion.items():
            if isinstance(score, list):
                score = fmean(score)
            if score is not None:
                by_name.setdefault(name, []).append(score)
    return {f"rewards/{name}/mean": fmean(values) for name, values in by_name.items()}


# ---- Loading -----------------------------------------------------------------------------------


def _find(source: str | Function, builtin: dict[str, Function]) -> tuple[str, Function]:
    """The name to log a reward under, and its function."""
    for name, function in builtin.items():
        if source is function or source == name:
            return name, function
    if callable(source):
        inner = source.func if isinstance(source, functools.partial) else source
        return getattr(inner, "__name__", type(inner).__name__), source

    problem = f"the reward {source} does not load as FILE.py:FUNCTION or MODULE:FUNCTION"
    place, _, name = str(source).rpartition(":")
    require(place and name, f"{problem}, and is not among the built-in {list(builtin)}")

    file = Path(place).expanduser()
    if file.suffix == ".py" or file.is_file():
        require(file.is_file(), f"{problem}: there is no file {file}")
        with _users_code(problem):
            module = _import_file(file.resolve(), file.read_bytes())
    else:
        if os.getcwd() not in sys.path:  # Python looks beside the script, but not here
            sys.path.append(os.getcwd())
        with _users_code(problem):
            module = importlib.import_module(place)

    with _users_code(problem):
        function = getattr(module, name)
    require(callable(function), f"{problem}: {name} is not a function")
    return name, function


@functools.cache  # the file runs once, like any module, or again if its `source` has changed
def _import_file(file: Path, source: bytes) -> ModuleType:
    """Import a file, which can then import those beside it, and be found by pickle."""
    known = sys.modules.get(file.stem)
    if known and known.__spec__ and known.__spec__.origin == str(file):
        return known  # an import statement has loaded it already

    sys.path.insert(0, str(file.parent))
    importlib.invalidate_caches()

    # A reward file called math.py must not replace Python's.
    module = ModuleType(_unused_name(file.stem, sys.modules))
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    exec(compile(source, file, "exec"), vars(module))
    return module


def _unused_name(name: str, taken: dict[str, Any]) -> str:
    """The first of name, name_2, name_3, ... that is not taken."""
    candidate = name
    number = 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


# ---- Calling -----------------------------------------------------------------------------------


def _as_chat(role: str, content: str | list[Row]) -> list[Row]:
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    return content


def _accepted_by(function: Function, arguments: Row) -> Row:
    """The arguments that `function` takes: all of them, if it has **kwargs."""
    parameters = inspect.signature(function).parameters
    for name, parameter in parameters.items():
        is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if is_named and parameter.default is parameter.empty:
            require(name in arguments, f"it takes {name}, which is not among {sorted(arguments)}")

    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def _call(function: Function, arguments: Row) -> Any:
    results = function(**arguments)
    if inspect.isawaitable(results):
        # In another thread, because a notebook already runs an event loop in this one.
        with ThreadPoolExecutor(1) as thread:
            results = thread.submit(_event_loop().run_until_complete, results).result()
    if isinstance(results, Iterator):  # a generator's code runs only now
        results = list(results)
    return results


@functools.cache  # an async client works only in the loop that first used it
def _event_loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


def _checked(results: Any, count: int) -> list[Score]:
    """Plain numbers, from a list, an array or a tensor."""
    is_list = hasattr(results, "__len__") and not isinstance(results, str | dict)
    require(is_list, f"it must return a list with one reward per completion, not {results!r:.80}")
    require(len(results) == count, f"{len(results)} rewards for {count} completions")

    scores: list[Score] = []
    for result in results:
        if result is None:
            scores.append(None)
            continue
        numbers = torch.as_tensor(result, dtype=torch.float64)
        require(numbers.float().isfinite().all(), f"{numbers.tolist()} is not finite")
        if numbers.dim() == 0:
            scores.append(numbers.item())
        else:
            scores.append(numbers.flatten().tolist() or [0.0])  # an empty completion has no lines
    return scores


@contextmanager
def _users_code(what: str) -> Iterator[None]:
    """Report a failure with the user's own traceback. sys.exit(0) is a failure too."""
    try:
        yield
    except (Exception, SystemExit) as error:
        message = f"{what}: {type(error).__name__}: {error}"
        if "string ind" in message or "'str' object" in message:
            message += (
                "\nIf it reads completions as lists of messages, add --reward-format messages"
            )

        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [frame for frame in report.stack if not _is_ours(frame.filename)]
        if report.stack or isinstance(error, SyntaxError):
            message += "\n" + "".join(report.format()).rstrip()
        raise UserError(message) from error


def _is_ours(file: str) -> bool:
    """Whether a traceback's frame is ours or Python's, on the way to the user's code."""
    machinery = {"asyncio", "concurrent", "importlib"}
    if file == __file__ or file.startswith("<frozen importlib"):
        return True
    folders = Path(file).parts[-3:-1]  # the two above the file, as in concurrent/futures/thread.py
    return file.endswith("contextlib.py") or any(folder in machinery for folder in folders)
