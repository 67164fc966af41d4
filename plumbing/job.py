"""What a script's `train` asks of plumbing/: its models, rows and rewards, and an output folder."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch

import common
from common import Reward, Row, RunFlags, Transformer, require
from plumbing import files, flags, pretrained
from plumbing.data import split, text
from plumbing.data.reader import Reader
from plumbing.data.report import show_example
from plumbing.messages import blame, say, say_table
from plumbing.models.tokenizer import from_toy
from plumbing.rewards.functions import WeightedReward
from plumbing.runs import folders, old_splits, plots, results
from plumbing.runs.ranks import on_first_rank
from plumbing.runs.run import Run

Kind = TypeVar("Kind", bound=Reader)


class Job:
    """Use it as `with Job(name, config) as job`, and give `job.run` to the paper's loop.

    The order is: any demo's files, the model, `job.run.configure`, rewards, rows, and the loop.
    """

    def __init__(self, name: str, config: RunFlags, timeout: timedelta | None = None) -> None:
        """A rank waits for the others for up to `timeout`. None is torch's default."""
        flags.check(config)
        self.run = Run(config, name)
        self._counts: Row = {}  # of the rows that were trained on, evaluated and so on, by file
        self._splits: Row = {}  # what split.json holds
        self._tested: list[tuple[Reader, str, set[int]]] = []  # files, and their evaluated rows
        with blame(f"--device {config.device} cannot be used"):
            self.run.device = common.join_ranks(config.device, timeout)
            torch.zeros(1, device=self.run.device)  # which fails if there is no such device

    def __enter__(self) -> "Job":
        self.run.__enter__()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.run.__exit__(kind, error, traceback)

    def write_toy(
        self, make: Callable[[int], tuple], tokenizer: common.Tokenizer, names: list[str]
    ) -> list[str]:
        """Write a demo's files once, under these `names`, and return their paths.

        `make(seed)` gives a model, a list of rows or a text for each name.
        """
        paths = self.run.reserve(*names)

        def write() -> None:
            for path, made in zip(paths, make(self.run.given.seed), strict=True):
                if isinstance(made, list):
                    files.write_rows(made, path)
                elif isinstance(made, str):
                    path.write_text(made, "utf-8")
                else:
                    pretrained.save(made, from_toy(tokenizer), path)

        if not self.run.record.get("prepared"):
            on_first_rank(write)
            self.run.update_record(prepared=True)
        return [str(path) for path in paths]

    # ---- Models --------------------------------------------------------------------------------

    def load(self, name: str, ready: Transformer | None = None) -> tuple[Transformer, Any]:
        """A model and its tokenizer. The weights stay in their files until `run.place`."""
        if ready is not None:
            advice = "for a transformers model, see plumbing/any_model.py and docs/pasting.md"
            found = f"train takes a common.Transformer, not a {type(ready).__name__}"
            require(isinstance(ready, Transformer), f"{found}: {advice}")
            self.run.model_was_given = True
        model, tokenizer = pretrained.load(name, ready, lazy=True)
        if isinstance(self.run.given, common.Flags):
            tokenizer.set_template_kwargs(self.run.given.chat_template_kwargs)
        return model, tokenizer

    def load_beside(self, name: str, tokenizer: Any) -> Transformer:
        """A second model, which must read the same tokens as the first."""
        model, theirs = self.load(name)
        require(theirs.bytes == tokenizer.bytes, f"{name} and --model differ in tokenizer")
        return model

    # ---- Rewards and rows ----------------------------------------------------------------------

    def load_reward(
        self,
        given: Any,
        rules: dict[str, Reward],
        weights: Sequence[float] | None = None,
        form: Literal["text", "messages"] = "text",  # in which the functions get completions
    ) -> WeightedReward:
        """The functions that `given` lists, as one reward. The run logs each of them by name."""
        reward = WeightedReward(given, rules, weights, as_messages=form == "messages")
        self.run.completions.rewards.append(reward)
        return reward

    def reader(self, kind: type[Kind], tokenizer: Any, **options: Any) -> Kind:
        """One of the readers in plumbing.data, with the options that `common.Flags` decides."""
        config = self.run.config
        options["columns"] = {"prompt": config.prompt_column} | options.get("columns", {})
        options["ignored"] = config.ignore_columns
        return kind(tokenizer, config.max_length, **options)

    def read(self, kind: type[Reader], tokenizer: Any, **options: Any) -> tuple[Sequence, list]:
        """The rows of --data to train on, and the rows to test on."""
        config = self.run.config
        reader = self.reader(kind, tokenizer, **options)
        part = split.Part(config.data, reader, eval_source=config.eval_data)
        rows, tests = self.read_parts({"data": part})
        return rows["data"], tests["data"]

    def read_parts(self, parts: dict[str, split.Part]) -> tuple[Row, Row]:
        """The same for several files, each under its name."""
        began_in = self.run.record["began_in"]
        size = self.run.config.eval_size
        if began_in < 3:
            parts = {name: old_splits.restore(part, began_in) for name, part in parts.items()}
        found, test_files = split.read(parts, may_adopt=began_in > 1)

        def choose() -> Row:
            if began_in < 3:
                return old_splits.choose(parts, found, test_files, size, began_in)
            return split.choose(parts, found, test_files, size)

        rows, tests = {}, {}
        for name, stored in self._stored_splits([*parts], choose).items():
            part, chosen = parts[name], split.Split(**stored)
            rows[name], tests[name], counts = split.apply(chosen, found[name], test_files[name])
            self._count(name, part.source, rows[name], tests[name], counts)
            numbers = {number for number, _ in chosen.evaluated}
            self._tested.append((part.eval_reader or part.reader, test_files[name].source, numbers))
        for reward in self.run.completions.rewards:  # a function may ask for a column of any row
            for some in [*rows.values(), *tests.values()]:
                reward.columns.update(column for row in some for column in row)
        return rows, tests

    def read_text(self, source: str, tokenizer: Any, eval_source: str | None) -> tuple[Any, list]:
        """Plain text, as rows of --max-length tokens to train on, and rows to test on."""
        rows, tests = self._read_text("data", source, tokenizer, eval_source, list)
        for first in rows[:1]:  # all but its first token are targets
            show_example(tokenizer, [[first[:1], first[1:]]])
        return rows, tests

    def read_pretraining(self, source: str, tokenizer: Any, make: Callable) -> tuple[Any, list]:
        """The same, for text to mix in with the rows that were read before. A row is make(ids)."""
        return self._read_text("pretrain", source, tokenizer, None, make)

    def _read_text(
        self, name: str, source: str, tokenizer: Any, eval_source: str | None, make: Callable
    ) -> tuple[Any, list]:
        length, size = self.run.config.max_length, self.run.config.eval_size
        is_old = self.run.record["began_in"] < 3
        is_mixed_in = bool(self._tested)
        around = (tokenizer.bos, tokenizer.stop_ids[-1:], "")
        if is_old and is_mixed_in:  # its held-out sequences were cut from lines
            around = ([], [], "\n")
        found = text.read(source, tokenizer, *around)
        test_text = text.read(eval_source, tokenizer, *around) if eval_source else None

        def choose() -> Row:
            if is_old:
                return {name: old_splits.choose_text(found, test_text, length, size, is_mixed_in)}
            prompts = []
            for reader, file, numbers in self._tested:
                records = [record for number, record in reader.records(file) if number in numbers]
                prompts += [record.prompt[-1]["content"] for record in records]
            return {name: text.choose(found, test_text, prompts, tokenizer, length, size)}

        chosen = text.TextSplit(**self._stored_splits([name], choose)[name])
        rows, tests, counts = text.apply(chosen, found, test_text, length, make)
        self._count(name, source, rows, tests, counts)
        return rows, tests

    def _stored_splits(self, names: list[str], choose: Callable[[], Row]) -> Row:
        """The splits that the run's checkpoint was trained with, or else new ones."""
        [path] = self.run.reserve("split.json")

        def find() -> Row:
            if folders.has_checkpoint(self.run.path):
                self._splits |= files.read_json(path, optional=True)
            if not self._splits.keys() >= {*names}:
                self._splits |= {name: found._asdict() for name, found in choose().items()}
                files.write_json(path, self._splits)
            return {name: self._splits[name] for name in names}

        return on_first_rank(find)

    def _count(self, name: str, source: str, rows: Sequence, tests: list, counts: Row) -> None:
        only_scores = getattr(self.run.config, "max_steps", None) == 0
        cause = "it overlaps with what is held out for testing, and nothing is left to train on"
        require(len(rows) or only_scores, f"{source}: {cause}. Take that out, or set --eval-size 0")
        self._counts[name] = {"trained": len(rows), "evaluated": len(tests)} | counts
        line = f"{source}: {len(rows):,} rows to train on, {len(tests):,} to test"
        say(f"{line}, {counts['removed']:,} removed as overlapping" if counts["removed"] else line)

    # ---- Results -------------------------------------------------------------------------------

    @property
    def plot_file(self) -> Path:
        return self.run.path / "curves.png"

    def run_each(self, train: Callable[[Any], Row], configs: Row) -> dict[str, Row]:
        """Whole runs in subfolders, and their summaries. The last one's results are this job's."""
        run = self.run
        run.reserve(*configs)
        run.begin(run.given)
        summaries = {name: train(run.inner(config, name)) for name, config in configs.items()}
        *_, last = configs
        run.combine([last], model_from=last)
        run.before = summaries[last]["before"]
        run.after = summaries[last]["after"]
        self._counts = summaries[last]["rows"]
        return summaries

    def say_table(self, rows: dict[str, Row], corner: str) -> None:
        say_table(rows, dict.fromkeys(key for row in rows.values() for key in row), corner)

    def plot_runs(self, names: list[str], curves: Sequence[plots.Panel]) -> None:
        """Draw the logs in these subfolders together."""
        history = []
        for name in names:
            log = on_first_rank(results.read_log, self.run.path / name)
            history += [record | {"stage": name} for record in log]
        plots.curves(history, curves, self.plot_file)

    def finish_stages(
        self, names: list[str], last: str, figures: dict[str, Row], curves: Sequence[plots.Panel]
    ) -> Row:
        """End a pipeline: join these stages' logs, and take the `last` one's model as the result.

        `figures` has the held-out figures to compare, by stage, and perhaps for the "base" model.
        """
        run = self.run
        run.before = figures.get("base", run.stages[last].before)
        run.after = figures[last]
        columns = [key for key in run.before if "/" not in key]
        if len(figures) > 1 and columns:
            say_table({name: row for name, row in figures.items() if columns[0] in row}, columns)
        run.combine(names, model_from=last)
        return self.finish(curves, stages=figures)

    def finish(self, curves: Sequence[plots.Panel], **more: Any) -> Row:
        """Draw any `curves`, and write the summary, with `more` in it. Returns that summary."""
        if curves:
            plots.curves(self.run.history, curves, self.plot_file)
        return self.run.finish(rows=self._counts, **more)
