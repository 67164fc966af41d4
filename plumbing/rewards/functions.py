"""Load reward functions, call them as TRL does, and add up what they give."""

import asyncio
import functools
import importlib
import inspect
import math
import os
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from common import Row, UserError, require
from plumbing.messages import blame

Function = Callable[..., Any]
Score = float | list[float] | None  # a list has one reward per line; None means "does not apply"


class WeightedReward:
    """One reward, the weighted sum of the functions that `given` lists.

    Each is a function, FILE.py:FUNCTION, MODULE:FUNCTION, or a name in `builtin`.
    """

    def __init__(
        self,
        given: str | Function | Sequence[str | Function],
        builtin: dict[str, Function],
        weights: Sequence[float] | None = None,
        as_messages: bool = False,  # how the user's own functions get prompts and completions
    ) -> None:
        self.builtin = builtin
        self.as_messages = as_messages
        self.functions: dict[str, Function] = {}
        for source in [given] if isinstance(given, str) or callable(given) else given:
            name, function = _find(source, builtin)
            self.functions[_unused_name(name, self.functions)] = function

        names = list(self.functions)
        self.weights = [float(weight) for weight in weights or [1] * len(names)]
        message = f"the rewards' weights must be one number for each of {names}, not {weights}"
        require(len(self.weights) == len(names) and all(map(math.isfinite, self.weights)), message)

        self.columns: set[str] = set()  # those that any row of the data has
        self.begin(0, 0)

    def uses(self, name: str) -> bool:
        """Whether the built-in function of this name is among them."""
        return self.builtin.get(name) in self.functions.values()

    def begin(self, steps_done: int, total: int) -> None:
        """A step or an evaluation begins. Until the next, we note what this rank's calls give."""
        self.state = SimpleNamespace(global_step=steps_done, max_steps=total)
        self.notes: list[Note] = []
        self.metrics: list[tuple[str, float]] = []  # from TRL's log_metric

    def __call__(self, **given: list) -> list[Score]:
        count = len(given["completions"])
        absent: Row = {column: [None] * count for column in self.columns}
        given = absent | {"completion_ids": [[]] * count} | given
        by_completion = zip(*given.values(), strict=True)
        notes = [Note(dict(zip(given, row, strict=True)), {}, {}) for row in by_completion]

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for note, value in zip(notes, values, strict=True):
                note.extra[column] = value

        def log_metric(name: str, value: float) -> None:
            self.metrics.append((name, float(value)))

        for name, function in self.functions.items():
            # Each function gets lists of its own, so that it may change them.
            arguments: Row = {column: list(values) for column, values in given.items()}
            arguments["completion_ids"] = [list(ids) for ids in given["completion_ids"]]
            arguments.update(trainer_state=self.state, log_extra=log_extra, log_metric=log_metric)
            if self.as_messages and function not in self.builtin.values():
                arguments["prompts"] = [_as_chat("user", text) for text in given["prompts"]]
                arguments["completions"] = [_as_chat("assistant", c) for c in given["completions"]]
            for note, score in zip(notes, _scores(name, function, arguments), strict=True):
                note.scores[name] = score
        self.notes += notes
        return [self._total(note.scores) for note in notes]

    def _total(self, scores: dict[str, Score]) -> Score:
        """Beside a reward for each line, one for the whole completion comes at the last line."""
        pairs = zip(self.weights, scores.values(), strict=True)
        applied = [(weight, score) for weight, score in pairs if score is not None]
        if not applied:
            return None
        lengths = {len(score) for _, score in applied if isinstance(score, list)}
        require(len(lengths) < 2, f"the reward functions count {sorted(lengths)} lines in one text")

        lines = [0.0] * max(lengths, default=1)
        for weight, score in applied:
            if isinstance(score, list):
                lines = [total + weight * line for total, line in zip(lines, score, strict=True)]
            else:
                lines[-1] += weight * score
        return lines if lengths else lines[0]


class Note(NamedTuple):
    """What became of one completion."""

    arguments: Row  # its item of each list that the functions were given
    scores: dict[str, Score]  # by function, before they are weighted
    extra: Row  # from TRL's log_extra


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


def _scores(name: str, function: Function, arguments: Row) -> list[Score]:
    count = len(arguments["completions"])
    with blame(f"the reward function {name}"):
        arguments = _accepted_by(function, arguments)
    with _users_code("the reward function"):
        results = function(**arguments)
        if inspect.isawaitable(results):
            results = asyncio.run_coroutine_threadsafe(_awaited(results), _event_loop()).result()
        if isinstance(results, Iterator):  # a generator's code runs only now
            results = list(results)
    with blame(f"the reward function {name}"):
        return _checked(results, count)


async def _awaited(results: Awaitable) -> Any:
    try:
        return await results
    except SystemExit as error:  # which would end the loop's thread, and leave us waiting
        raise RuntimeError(repr(error)).with_traceback(error.__traceback__) from None


@functools.cache  # an async client works only in the loop that first used it
def _event_loop() -> asyncio.AbstractEventLoop:
    """It has a thread, since a notebook runs a loop in this one. A stop does not wait for it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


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
        if numbers.numel() == 1:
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
