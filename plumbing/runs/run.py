"""A run and its output folder: count the steps, log them, save, stop and resume.

The script owns the loop. A Run only keeps what the script names, and never trains anything.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

import common
from common import Config, Model, Row, RunFlags, UserError, require
from plumbing import files
from plumbing.data.sources import read_rows
from plumbing.messages import blame, forgiving_output, progress, say, say_samples
from plumbing.models import adapters, devices, sharding
from plumbing.rewards.completions import Completions
from plumbing.runs import boards, checkpoints, folders, memory, results, resuming
from plumbing.runs.ranks import on_first_rank
from plumbing.runs.stopping import Signals, Stopped

_open_run: ContextVar["Run | None"] = ContextVar("open_run", default=None)
_SAVE_SECONDS = 600


class Run(common.Run):
    """Use it as `with Run(config, name) as run`. Every rank makes each call; the first writes."""

    def __init__(self, config: RunFlags, script: str, extendable: bool = True) -> None:
        super().__init__()
        self.given = config  # before its defaults were filled in
        self.script = script
        self.model_was_given = False  # to `train`, so that a resume cannot load it again
        self.completions = Completions()
        self.summary: Row = {}

        self._stage = script.partition("/")[2]  # a stage's script is like "SCRIPT/STAGE"
        self._extendable = extendable  # whether a resume may train it further once it has ended
        self._finished = False  # it is a stage that had ended, and that later ones build on
        self._identity: Row = {}  # the flags and inputs that a resume must match
        self._checkpoint: Row = {}  # the one to resume from, until `track` restores it
        self._has_placed = False
        self._parts: Row = {}  # what checkpoints hold
        self._rebuilt: set[str] = set()  # except for these, which a resume builds again
        self._step: Row = {}  # the record of the step that is under way
        self._is_updating = False  # that step has begun to change the weights
        self._report: boards.Report = lambda record: None  # to the board of --report-to
        self._saved_step = 0
        self._started = time.perf_counter()
        self._save_by = self._started + _SAVE_SECONDS

    # ---- Opening and closing -------------------------------------------------------------------

    def __enter__(self) -> "Run":
        self._outer = outer = _open_run.get()
        self._signals: Signals = outer._signals if outer else Signals()
        with ExitStack() as cleanup:
            if not outer:
                cleanup.enter_context(forgiving_output())
                cleanup.enter_context(self._signals.handled())
            with self._signals.held():
                self.path, self.record, self._resume = on_first_rank(self._claim, cleanup)
                # While a resume is checked against its checkpoint, it writes nothing.
                self._may_be_refused = on_first_rank(folders.has_checkpoint, self.path)
                self._stop_if_asked()
            cleanup.callback(_open_run.reset, _open_run.set(self))
            cleanup.enter_context(register_optimizer_step_pre_hook(self._before_update))
            self._cleanup = cleanup.pop_all()  # nothing failed, so leave the cleanup to __exit__
        return self

    def _claim(self, cleanup: ExitStack) -> tuple[Path, Row, bool]:
        boards.require_installed(self.given.report_to)
        path, record, resume = folders.claim(self.script, self.given, cleanup)
        if not resume:  # from here on --resume works, even if the run is stopped while it loads
            record["began_in"] = self._outer.record["began_in"] if self._outer else folders.FORMAT
            record["places"] = resuming.places(self.given, path)
            folders.write_record(path, record)
            files.write_json(path / "settings.json", resuming.as_json(self.given))
        return path, record, resume

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self._cleanup:
            if error is None:
                return
            self._signals.are_held = False
            with self._signals.held(), suppress(KeyboardInterrupt):  # as from a second Ctrl-C
                self._save_after(error)
            for model in self._models():  # the caller may train these again
                model.zero_grad()

        # A rank that is waiting for another fails when a signal ends that one.
        lost_a_rank = isinstance(error, RuntimeError) and common.world_size() > 1
        if isinstance(error, KeyboardInterrupt) or (lost_a_rank and self._signals.received):
            raise Stopped(self.path) from error
        if not self._resume and common.rank() == 0:
            folders.withdraw(self.path, self.record)

    def _save_after(self, error: BaseException) -> None:
        """Save the finished steps, unless the step that failed has already changed the weights."""
        may_be_ruined = self._is_updating or isinstance(error, FloatingPointError)
        if may_be_ruined or self._signals.hold_was_broken:
            return

        alone = not checkpoints.needs_all_ranks(self._parts)
        if alone:
            can_save = common.rank() == 0
        else:  # all ranks raise these two together, but another error may be this rank's alone
            can_save = isinstance(error, UserError | Stopped) or common.world_size() == 1
        if can_save and len(self.history) > self._saved_step:
            try:
                self._save(alone)
                self._write_log()
                say(f"Saved {self.path} after step {len(self.history)}, so --resume can continue")
            except UserError as second_error:  # it must not hide the first one
                say(str(second_error))

    def update_record(self, **entries: Any) -> None:
        """Add to run.json."""
        self.record |= entries
        if not self._may_be_refused:
            on_first_rank(folders.write_record, self.path, self.record)

    def reserve(self, *names: str) -> list[Path]:
        """Take more names in the folder, or refuse to overwrite what someone else put there."""
        on_first_rank(folders.require_free, self.path, names, self.record)
        self.update_record(files=sorted({*self.record["files"], *names}))
        return [self.path / name for name in names]

    # ---- Starting and resuming -----------------------------------------------------------------

    def configure(self, config: Config, defaults: Row, model: nn.Module) -> Config:
        """The first call settles the flags, and a resume checks them against its checkpoint."""
        if self.config is None:
            began = {}
            if self._resume:  # it keeps its precision, whatever this machine's default is
                began = on_first_rank(files.read_json, self.path / "settings.json")
            config = replace(config, dtype=config.dtype or began.get("dtype"))
            self.config = config = devices.fill_defaults(config, defaults, model, self.device)
            self.begin(resuming.without_own_files(config, self.given, self.path))
        return config

    def begin(self, recorded: RunFlags, checksums: Row | None = None) -> None:
        """Record the flags and inputs, and read any checkpoint."""
        if checksums is None:
            checksums = on_first_rank(resuming.fingerprints, recorded)
        if recorded.report_to:
            self.reserve(recorded.report_to)
        self._recorded = recorded
        self._identity = {"config": resuming.as_json(recorded), "checksums": checksums}
        self._identity |= {"changes": [], "model_was_given": self.model_was_given}
        if self._may_be_refused:
            self._read_checkpoint()
        else:
            if self._resume:
                say(f"Resuming {self.path} from the start, since no step was saved")
            self._write_flags()

    def _accept(self) -> None:
        """A resume has passed its checks, and may now change the folder."""
        if self._may_be_refused:
            self._may_be_refused = False
            self._write_flags()

    def _write_flags(self) -> None:
        self.update_record(places=resuming.places(self._recorded, self.path))
        on_first_rank(files.write_json, self.path / "settings.json", self._identity["config"])
        if self._outer:
            self._outer._accept()
            if not self._outer.history:  # its checkpoint has only its flags, for a resume to check
                self._outer._save()

    def _read_checkpoint(self) -> None:
        state = self._checkpoint = checkpoints.read(self.path, self.script, self._extendable)
        self.history = state["history"]
        self.before = state["before"] or {}
        self._saved_step = len(self.history)
        self._identity["changes"] = state["changes"]

        if not (self._outer and self._outer._checkpoint):  # or that one has checked the flags
            message = "--resume: this run began with train(config, model), and needs that again"
            require(self.model_was_given or not state.get("model_was_given"), message)
            for change in resuming.changes(state, self._recorded, self._identity["checksums"]):
                say(f"--resume: {change}")
                self._identity["changes"].append({"after_step": self._saved_step, "change": change})

        if "summary" in state:
            self._finished = True
            self.summary = state["summary"]
            self.after = self.summary["after"]
        elif self.history:
            say(f"Resuming {self.path} after step {self._saved_step}")

    def place(self, model: Model, alone: bool = False) -> Model:
        if not self._has_placed:  # later ones may be only for scoring, such as a reference
            memory.say_if_too_large(model, self.device, self.config)
        self._has_placed = True
        return devices.place(model, self.device, self.config, alone)

    def track(self, **parts: Any) -> None:
        """Name what checkpoints hold. A resume restores these parts in place."""
        self._parts = {name: part for name, part in parts.items() if part is not None}
        for model in self._models():
            adapters.require_trainable(model)

        # A resume builds the reference again, as it was built this time, unless it has changed.
        if "reference" in self._parts and not self.model_was_given:
            self._rebuilt = {"reference"}
            # The hook is no method of ours, or a deep copy of the reference would copy this run.
            reference = parts["reference"]
            hook = reference.register_load_state_dict_pre_hook(lambda *_: self._rebuilt.clear())
            self._cleanup.enter_context(hook)
        if self.history:
            checkpoints.restore(self.path, self._parts, self._checkpoint)
        self._checkpoint = {}

    def _models(self) -> list[nn.Module]:
        return [part for part in self._parts.values() if isinstance(part, nn.Module)]

    # ---- Steps ---------------------------------------------------------------------------------

    def steps(self, total: int, evaluate: Callable[[], Row], show: list[str]) -> Iterator[int]:
        """The steps that are still to do. Each is logged when its body ends, and saved if due."""
        if self._finished:
            return
        done = len(self.history)
        result_step = self.record.get("result_step", 0)
        message = f"the model in {self.path} is from step {result_step}"
        require(max(done, total) >= result_step, f"{message}: ask for at least so many steps")
        self._accept()
        if self.config.report_to:
            on_first_rank(self._open_board)
        if not done:
            self.before = self._evaluate(evaluate, total)
        elif total <= done:
            say(f"Nothing is left to do: {done} steps have run, and {total} were asked for")
        self._evaluate_if_due(evaluate, total)  # a stop may have cut the last evaluation short
        self._write_log()
        for record in self.history:
            self._report(record)

        # Sharded state can be saved only by all the ranks together, so they finish their step.
        is_sharded = checkpoints.needs_all_ranks(self._parts)
        bar = progress(None, self._stage or self.script, initial=done, total=total, leave=True)
        self._cleanup.enter_context(bar)
        for step in range(done + 1, total + 1):
            self._signals.are_held = is_sharded
            self._step = {"stage": self._stage, "step": step} if self._stage else {"step": step}
            self.completions.begin(step - 1, total)
            started = time.perf_counter()
            yield step  # the body of the script's loop runs here
            self._step.setdefault("step_time", time.perf_counter() - started)
            self.end_step(self._step)
            bar.set_postfix({key: self.history[-1][key] for key in show}, refresh=False)
            bar.update()

            self._signals.are_held = is_sharded
            self._stop_if_asked()
            self._evaluate_if_due(evaluate, total)
            if common.rank() == 0:
                results.append_to_log(self.path, self.history[-1])
            self._report(self.history[-1])
            if step < total:
                self._save_if_due()
            else:
                self._save_last()
            self._stop_if_asked()
        self._signals.are_held = False
        self._stop_if_asked()
        bar.close()
        self.after = self._evaluate(evaluate, total) if self.history else self.before

    def _open_board(self) -> None:
        with blame(f"--report-to {self.config.report_to}"):
            board = boards.BOARDS[self.config.report_to]
            opened = board(self.path, self.record["id"], self._identity["config"])
            self._report = self._cleanup.enter_context(opened)

    def log(self, metrics: Row) -> None:
        self._step |= metrics

    def _before_update(self, *hook_arguments: Any) -> None:
        """An optimizer is about to step. From here a stop must wait, on all ranks or on none."""
        is_ours = _open_run.get() is self and self._step and self._parts  # the hook is global
        if is_ours and not self._is_updating:
            if not self._signals.are_held:
                self._signals.are_held = True
                self._stop_if_asked()  # which also fails if a rank has already left
            self._is_updating = True

    def end_step(self, record: Row) -> None:
        self._signals.are_held = True
        self.history.append(_plain(record))
        self._step = {}
        self._is_updating = False

    def _stop_if_asked(self) -> None:
        if self._signals.on_any_rank():
            raise Stopped(self.path)

    def _evaluate(self, evaluate: Callable[[], Row], total: int) -> Row:
        self.completions.begin(len(self.history), total)
        figures = evaluate()
        sharding.release(self._models())
        return _plain(figures | self.completions.held_out_figures()) if figures else {}

    def _evaluate_if_due(self, evaluate: Callable[[], Row], total: int) -> None:
        if _is_due(len(self.history), self.config.eval_steps):
            record = self.history[-1]
            if not any(key.startswith("eval_") for key in record):
                figures = self._evaluate(evaluate, total)
                record |= {f"eval_{key}": value for key, value in figures.items()}

    def _save_if_due(self) -> None:
        is_late = any(common.gather([time.perf_counter() > self._save_by]))
        if is_late or _is_due(len(self.history), self.config.save_steps):
            with self._signals.held():
                self._save()

    def _save_last(self, **more: Any) -> None:
        """The model matters more than this checkpoint, and is smaller. So a failure is no error."""
        try:
            with self._signals.held():
                self._save(**more)
        except UserError as error:
            say(f"{error}\nThe last checkpoint was not saved, but the run goes on to its results")
            self._saved_step = len(self.history)  # or a stop would try again

    def _save(self, alone: bool = False, **more: Any) -> None:
        started = time.perf_counter()
        metadata = self._identity | {"history": self.history, "before": self.before} | more
        checkpoints.save(self.path, self._parts, metadata, self._rebuilt, alone)
        self._saved_step = len(self.history)
        seconds = time.perf_counter() - started  # saving may take up to a tenth of the time
        self._save_by = time.perf_counter() + max(_SAVE_SECONDS, 9 * seconds)

    def _write_log(self) -> None:
        if common.rank() == 0:
            results.write_log(self.path, self.history)

    # ---- Results -------------------------------------------------------------------------------

    def show(self, samples: list[Row]) -> None:
        say_samples(len(self.history), [(row["prompt"], row["completion"]) for row in samples[:3]])

    def show_groups(self, groups: list[list[Row]]) -> None:
        self.log(self.completions.write(groups, self.path))

    def remember(self, file: str, make: Callable[[], list[Row]]) -> list[Row]:
        path = self.path / file
        if on_first_rank(path.exists):
            return read_rows(str(path), [])
        rows = make()
        if rows:
            self._accept()
            on_first_rank(files.write_rows, rows, path)
        return rows

    def save_model(self, model: nn.Module, tokenizer: Any) -> None:
        """Write model/, and adapter/ if the model has one."""
        if self._finished:
            return
        say(f"Saving the model to {self.path / 'model'}")
        whole = sharding.whole_on_first_rank(model)
        self.update_record(result_step=len(self.history))
        base = getattr(self.config, "model", None)
        on_first_rank(results.write_model, self.path, whole, tokenizer, base, bool(self.history))

    def finish(self, **more: Any) -> Row:
        """Write summary.json, and print the held-out figures."""
        summary = {"config": self._identity["config"], "before": self.before, "after": self.after}
        summary |= more
        if self._identity["changes"]:
            summary["changes"] = self._identity["changes"]
        summary["seconds"] = time.perf_counter() - self._started
        summary["peak_memory_bytes"] = results.peak_memory_bytes()

        self._accept()
        self._write_log()
        self.update_record(result_step=len(self.history))
        on_first_rank(files.write_json, self.path / "summary.json", summary)
        results.say_summary(summary, self.path)
        self.summary = _plain(summary)
        return summary

    # ---- Runs inside this one ------------------------------------------------------------------

    def inner(self, config: Config, name: str) -> Config:
        """`config` for a whole run in the subfolder `name`, which resumes if it has begun."""
        [folder] = self.reserve(name)
        has_begun = on_first_rank((folder / "settings.json").exists)
        if not has_begun:
            self._accept()
        return replace(config, output_dir=str(folder), resume=has_begun)

    @contextmanager
    def stage(self, name: str, extendable: bool = False) -> Iterator["Run"]:
        config = self.inner(self._recorded, name)
        with Run(config, f"{self.script}/{name}", extendable) as stage:
            self.stages[name] = stage
            stage.config, stage.device = self.config, self.device
            stage.model_was_given, stage.completions = self.model_was_given, self.completions
            stage.begin(config, self._identity["checksums"])
            yield stage
            stage._end_stage()

    def _end_stage(self) -> None:
        if not self._finished:
            self.finish()
            if self.history and not self._extendable:  # it never trains again: keep its weights
                unneeded = [key for key, part in self._parts.items() if isinstance(part, Optimizer)]
                for name in [*unneeded, "reference"]:
                    self._parts.pop(name, None)
                self._save_last(summary=self.summary)
                self._stop_if_asked()
        self._parts = {}  # so that their memory can be freed

    def combine(self, names: list[str], model_from: str) -> None:
        """Take the logs in these subfolders, one after another, and one's model."""
        self.history = []
        for name in names:
            self.history += on_first_rank(results.read_log, self.path / name)
        self._saved_step = len(self.history)  # each has saved its own steps
        on_first_rank(results.copy_model, self.path / model_from, self.path)


def _plain(figures: Row) -> Row:
    """Only JSON's types. A checkpoint could load others, such as numpy's, only by unpickling."""
    return json.loads(json.dumps(figures, default=float))


def _is_due(step: int, interval: int | None) -> bool:
    return bool(step and interval and step % interval == 0)
