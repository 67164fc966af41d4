"""What a script's `train` asks of plumbing/: its models, rows and rewards, and an output folder."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch

import common
from common import Reward, Row, RunFlags, Transformer, require
from plumbing import files, flags, pretrained
from plumbing.data import split
from plumbing.data.reader import Reader
from plumbing.data.report import show_example
from plumbing.messages import blame, say_table
from plumbing.models.tokenizer import from_toy
from plumbing.rewards.functions import WeightedReward
from plumbing.runs import plots, results
from plumbing.runs.ranks import on_first_rank
from plumbing.runs.run import Run
from plumbing.runs.splits import Splits

Kind = TypeVar("Kind", bound=Reader)


class Job:
    """Use it as `with Job(name, config) as job`, and give `job.run` to the paper's loop.

    The order is: any demo's files, the model, `job.run.configure`, rewards, rows, and the loop.
    """

    def __init__(self, name: str, config: RunFlags, timeout: timedelta | None = None) -> None:
        """A rank waits for the others for up to `timeout`. None is torch's default."""
        flags.check(config)
        self.run = Run(config, name)
        self._splits = Splits(self.run)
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
        rows, tests = self._splits.read_parts(parts)
        for reward in self.run.completions.rewards:  # a function may ask for a column of any row
            for some in [*rows.values(), *tests.values()]:
                reward.columns.update(column for row in some for column in row)
        return rows, tests

    def read_text(self, source: str, tokenizer: Any, eval_source: str | None) -> tuple[Any, list]:
        """Plain text, as rows of --max-length tokens to train on, and rows to test on."""
        rows, tests = self._splits.read_text("data", source, tokenizer, eval_source, list)
        for first in rows[:1]:  # all but its first token are targets
            show_example(tokenizer, [[first[:1], first[1:]]])
        return rows, tests

    def read_pretraining(self, source: str, tokenizer: Any, make: Callable) -> tuple[Any, list]:
        """The same, for text to mix in with the rows that were read before. A row is make(ids)."""
        return self._splits.read_text("pretrain", source, tokenizer, None, make)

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
        self._splits.counts = summaries[last]["rows"]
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
        return self.run.finish(rows=self._splits.counts, **more)
