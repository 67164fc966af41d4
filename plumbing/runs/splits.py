"""A run's rows to train on and to test on. It chooses them once, and keeps that in split.json."""

from collections.abc import Callable, Sequence
from typing import Any

from common import Row, require
from plumbing import files
from plumbing.data import split, text
from plumbing.data.reader import Reader
from plumbing.messages import say
from plumbing.runs import folders, old_splits
from plumbing.runs.ranks import on_first_rank
from plumbing.runs.run import Run


class Splits:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.counts: Row = {}  # of the rows that were trained on, evaluated and so on, by file
        self._splits: Row = {}  # what split.json holds
        self._tested: list[tuple[Reader, str, set[int]]] = []  # files, and their evaluated rows

    def read_parts(self, parts: dict[str, split.Part]) -> tuple[Row, Row]:
        """Each file's rows to train on, and its rows to test on, under its name."""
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
        return rows, tests

    def read_text(
        self, name: str, source: str, tokenizer: Any, eval_source: str | None, make: Callable
    ) -> tuple[Any, list]:
        """The same for plain text, which must not hold the prompts that are tested on."""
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
        self.counts[name] = {"trained": len(rows), "evaluated": len(tests)} | counts
        line = f"{source}: {len(rows):,} rows to train on, {len(tests):,} to test"
        say(f"{line}, {counts['removed']:,} removed as overlapping" if counts["removed"] else line)
