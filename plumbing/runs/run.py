"""A run and its output folder: count the steps, log them, save, stop and resume.

The script owns the loop. A Run only keeps what the script names, and never trains anything.
"""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

import common
from common import Row, Transformer, UserError
from plumbing import files
from plumbing.messages import progress, require, say
from plumbing.models import adapters, sharding
from plumbing.runs import checkpoints, folders, plots, results, resuming
from plumbing.runs.stopping import Signals, Stopped

_open_run: ContextVar["Run | None"] = ContextVar("open_run", default=None)


class Run:
    """Use it as `with Run(config, "grpo") as run`. Every rank makes each call; the first writes."""

    def __init__(self, config: Any, script: str) -> None:
        self.history: list[Row] = []  # one record for each finished step
        self.before: Row = {}  # the held-out figures before training, which checkpoints keep
        self.summary: Row = {}
        self.summaries: dict[str, Row] = {}  # of the stages inside this run, as they end
        self.step = 0  # the number of the current step
        self.resumed = False  # `track` restored a checkpoint
        self.finished = False  # this is a stage that had ended, and that later ones build on

        self._config = config
        self._script = script
        self._given = resuming.as_json(config)
        self._stage = script.partition("/")[2]  # a stage's script is like "r1/zero"
        self._extendable = True  # whether a resume may train it further once it has ended
        self._parts: Row = {}  # what checkpoints hold, set by `track`
        self._identity: Row = {}  # the flags and inputs that a resume must match, set by `track`
        self._saved_step = 0
        self._log_is_current = False
        self._current: _Step | None = None
        self._started = time.perf_counter()

    # ---- Opening and closing -------------------------------------------------------------------

    def __enter__(self) -> "Run":
        outer = _open_run.get()
        self._outer = outer
        self._signals: Signals = outer._signals if outer else Signals()
        with ExitStack() as cleanup:
            if not outer:
                cleanup.enter_context(self._signals.handled())
            with self._signals.held():
                claimed = common.on_first_rank(self._claim, cleanup)
                self.path, self._record, self._resume, self.has_checkpoint = claimed
                self.released_split: bool = self._record.get("released_split", False)
                if self._signals.on_any_rank():
                    raise Stopped(self.path)
            token = _open_run.set(self)
            cleanup.callback(_open_run.reset, token)
            self._cleanup = cleanup.pop_all()  # nothing failed, so leave the cleanup to __exit__
        return self

    def _claim(self, cleanup: ExitStack) -> tuple[Path, Row, bool, bool]:
        path, record, resume = folders.claim(self._script, self._given, cleanup)
        if not resume:  # from here on --resume works, even if the run is stopped while it loads
            record["released_split"] = bool(self._outer and self._outer.released_split)
            record["places"] = resuming.places(self._given, path)
            folders.write_record(path, record)
            files.write_json(path / "settings.json", self._given)
        return path, record, resume, folders.has_checkpoint(path)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self._cleanup:
            if error is None:
                self._keep_only_weights()
                if self._outer:
                    self._outer.summaries[self.path.name] = self.summary
                return
            with self._signals.held():
                if not isinstance(error, KeyboardInterrupt):
                    self._save_after_error(error)
                for part in self._parts.values():
                    if isinstance(part, nn.Module):  # the caller may train this model again
                        part.zero_grad()

        # A rank that is waiting for another fails when a signal ends that one.
        lost_a_rank = isinstance(error, RuntimeError) and common.world_size() > 1
        if isinstance(error, KeyboardInterrupt) or (lost_a_rank and self._signals.received):
            raise Stopped(self.path) from error
        if not self._resume and common.rank() == 0:
            folders.withdraw(self.path, self._record)

    def _save_after_error(self, error: BaseException) -> None:
        """Save the finished steps, unless the step that failed has already changed the state."""
        step = self._current
        if step is None:
            return
        if "per_rank" in self._parts:  # we cannot tell whether the step has changed that part
            return
        if "loss is not finite" in str(error):  # the last steps may have ruined the weights
            return
        if step.is_evaluating:  # the step itself is complete
            self.log(step.record)
        elif step.has_updated or step.lengths != _lengths(self._parts):
            return

        alone = not checkpoints.needs_all_ranks(self._parts)
        if alone:
            can_save = common.rank() == 0
        else:  # all ranks raise a UserError together, but another error may be this rank's alone
            can_save = isinstance(error, UserError) or common.world_size() == 1
        if can_save and len(self.history) > self._saved_step:
            try:
                self.save(alone)
                say(f"Saved {self.path} after step {len(self.history)}, so --resume can continue")
            except UserError as second_error:  # it must not hide the first one
                say(str(second_error))

    def _keep_only_weights(self) -> None:
        """A stage that later ones build on never trains again, so it keeps only its weights."""
        if self._extendable or self.finished or not self.history:
            return
        kept = {name: part for name, part in self._parts.items() if not isinstance(part, Optimizer)}
        kept.pop("reference", None)
        checkpoints.save(self.path, kept, self._metadata() | {"summary": self.summary})

    def _update_record(self, **entries: Any) -> None:
        """Add to run.json."""
        self._record |= entries
        common.on_first_rank(folders.write_record, self.path, self._record)

    # ---- Starting and resuming -----------------------------------------------------------------

    def prepare(self, make: Callable[..., Any], *args: Any) -> Any:
        """Have the first rank call `make(path, *args)`, unless it did so before a resume."""
        folder = self.path.absolute()
        # The folder may move before a resume, so the stored result has <run> in place of its path.
        folder_in_json = json.dumps(str(folder))[1:-1]  # without the quotes
        if "prepared" not in self._record:
            result = common.on_first_rank(make, folder, *args)
            stored = json.dumps(result, default=str).replace(folder_in_json, "<run>")
            self._update_record(prepared=stored)
        return json.loads(self._record["prepared"].replace("<run>", folder_in_json))

    def track(self, config: Any, **parts: Any) -> None:
        """Name what checkpoints hold. A resume checks `config`, and restores the parts in place."""
        self._config = config
        self._parts = {name: part for name, part in parts.items() if part is not None}
        model = parts.get("policy") or parts.get("model")
        if model:
            adapters.require_trainable(model)

        top = self._outer if self._outer and self._stage else self  # the pipeline, for a stage
        recorded = resuming.without_own_files(resuming.as_json(config), top._given, top.path)
        checksums = common.on_first_rank(resuming.fingerprints, recorded)
        self._identity = {"config": recorded, "checksums": checksums, "changes": []}

        if self.has_checkpoint:
            self._restore()
        elif self._resume:
            say(f"Resuming {self.path} from the start, since no step was saved")

        if not self.finished:
            self._update_record(places=resuming.places(recorded, self.path))
            common.on_first_rank(files.write_json, self.path / "settings.json", recorded)
        if common.rank() == 0:
            (self.path / "metrics.jsonl").touch()  # so that it can be followed from the start

    def _restore(self) -> None:
        state = checkpoints.read(self.path, self._script, self._extendable)
        changes = []
        outer_has_checked = self._outer and self._outer.has_checkpoint
        if not outer_has_checked:
            changes = resuming.changes(state, self._identity, type(self._config))
        checkpoints.restore(self.path, self._parts, state)

        self.resumed = True
        self.history = state["history"]
        self.before = state["before"] or {}
        self._saved_step = len(self.history)
        self._identity["changes"] = state["changes"]
        for change in changes:
            say(f"--resume: {change}")
            self._identity["changes"].append({"after_step": self._saved_step, "change": change})

        if "summary" in state:
            self.finished = True
            self.summary = state["summary"]
            self._write_log()
        elif self.history:
            say(f"Resuming {self.path} after step {self._saved_step}")

    # ---- Steps ---------------------------------------------------------------------------------

    def steps(self, total: int, show: Sequence[str] = ()) -> Iterator[int]:
        """The steps that are still to do. Each is logged when its body ends, and saved if due."""
        done = len(self.history)
        if self.finished:
            return
        result_step = self._record.get("result_step", 0)
        message = (
            f"the model in {self.path} is from step {result_step}: "
            f"raise --max-steps to at least {result_step}"
        )
        require(max(done, total) >= result_step, message)
        if done and total <= done:
            say(f"Nothing is left to do: {done} steps have run, and {total} were asked for")
            return

        bar = progress(None, self._stage or self._script, initial=done, total=total, leave=True)
        with bar, self._signals.held(), register_optimizer_step_pre_hook(self._on_optimizer_step):
            for number in range(done + 1, total + 1):
                self.step = number
                step = _Step(self._stage, number, _lengths(self._parts))
                self._current = step
                yield number  # the body of the script's loop runs here
                self._current = None

                self.log(step.record)
                shown = {key: step.record[key] for key in show if key in step.record}
                bar.set_postfix(shown, refresh=False)
                bar.update()

                if self.step == total or _is_due(self.step, self._config.save_steps):
                    self.save()
                if self._signals.on_any_rank():
                    self._stop()
        if self._signals.on_any_rank():  # a signal may have come just after the last step's check
            self._stop()

    def _stop(self) -> None:
        if self._saved_step < len(self.history):
            self.save()
        say(f"Saved {self.path} after step {len(self.history)}")
        raise KeyboardInterrupt

    def _on_optimizer_step(self, *hook_arguments: Any) -> None:
        if self._current:
            self._current.has_updated = True

    def report(self, metrics: Row) -> None:
        """Add to the current step's record. `step_time` is measured up to the first call."""
        assert self._current, "report() belongs inside the loop over steps()"
        self._current.record |= metrics
        self._current.record.setdefault("step_time", time.perf_counter() - self._current.started)

    def evaluation_is_due(self) -> bool:
        """Whether to evaluate at this step. Call it only after the step's last update."""
        assert self._current, "evaluation_is_due() belongs inside the loop over steps()"
        self._current.is_evaluating = _is_due(self.step, self._config.eval_steps)
        return self._current.is_evaluating

    def report_evaluation(self, figures: Row) -> None:
        self.report({f"eval_{key}": value for key, value in figures.items()})

    def log(self, record: Row) -> None:
        """Count a step as finished. Only a script that does not use `steps` calls this."""
        if not self._log_is_current:
            self._write_log()
        self.history.append(_plain(record))
        if common.rank() == 0:
            results.append_to_log(self.path, record)

    def _write_log(self) -> None:
        if common.rank() == 0:
            results.write_log(self.path, self.history)
        self._log_is_current = True

    def save(self, alone: bool = False) -> None:
        """Write a checkpoint. Only a script that does not use `steps` calls this."""
        checkpoints.save(self.path, self._parts, self._metadata(), alone)
        self._saved_step = len(self.history)

    def _metadata(self) -> Row:
        return self._identity | {"history": self.history, "before": _plain(self.before)}

    # ---- Results -------------------------------------------------------------------------------

    def save_model(self, model: Transformer, tokenizer: Any, extra: Row | None = None) -> None:
        """Write model/, with `extra` files of tensors, and adapter/ if the model has one."""
        say(f"Saving the model to {self.path / 'model'}")
        model = sharding.whole_on_first_rank(model)
        self._update_record(result_step=len(self.history))
        base = getattr(self._config, "model", None)
        common.on_first_rank(results.write_model, self.path, model, tokenizer, base, extra or {})

    def plot(self, panels: Sequence[plots.Panel]) -> None:
        plots.curves(self.history, panels, self.path / "curves.png")

    def finish(self, before: Row, after: Row, **more: Any) -> Row:
        """Write summary.json, and print the held-out figures."""
        summary = {"config": self._identity["config"], "before": before, "after": after, **more}
        if self._identity["changes"]:
            summary["changes"] = self._identity["changes"]
        summary["seconds"] = time.perf_counter() - self._started
        summary["peak_memory_bytes"] = results.peak_memory_bytes()

        self._write_log()
        self._update_record(result_step=len(self.history))
        common.on_first_rank(files.write_json, self.path / "summary.json", summary)
        results.say_summary(summary, self.path)
        self.summary = _plain(summary)
        return summary

    # ---- Runs inside this one ------------------------------------------------------------------

    def inner(self, config: Any, name: str) -> Any:
        """`config` for a whole run in the subfolder `name`, which resumes if it has begun."""
        # A pipeline tracks no parts. Its checkpoint has its flags, and its stages save the rest.
        if self._identity and not self._parts:
            self.save()
        folder = self.path / name
        has_begun = common.on_first_rank((folder / "settings.json").exists)
        return replace(config, output_dir=str(folder), resume=has_begun)

    def stage(self, name: str, config: Any = None, extendable: bool = False) -> "Run":
        """A stage of a pipeline. Once it has ended it stays as it is, unless it is `extendable`."""
        stage = Run(self.inner(config or self._config, name), f"{self._script}/{name}")
        stage._extendable = extendable
        return stage

    def combine(self, names: Sequence[str], model_from: str) -> None:
        """Take these stages' logs, one after another, and one stage's model."""
        self.history = []
        for name in names:
            self.history += common.on_first_rank(results.read_log, self.path / name)
        self._write_log()
        common.on_first_rank(results.copy_model, self.path / model_from, self.path)


class _Step:
    """The current step: its record so far, and how far it has come."""

    def __init__(self, stage: str, number: int, lengths: list[int]) -> None:
        self.record: Row = {"stage": stage, "step": number} if stage else {"step": number}
        self.started = time.perf_counter()
        self.lengths = lengths  # of the tracked lists, when it began
        self.has_updated = False  # some optimizer has stepped
        self.is_evaluating = False


def _plain(figures: Row) -> Row:
    """Only JSON's types. A checkpoint could load others, such as numpy's, only by unpickling."""
    return json.loads(json.dumps(figures, default=str))


def _lengths(parts: Row) -> list[int]:
    return [len(part) for part in parts.values() if isinstance(part, list)]


def _is_due(step: int, interval: int | None) -> bool:
    return bool(interval and step % interval == 0)
