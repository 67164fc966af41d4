"""Keep rows of token ids in flat arrays: a Python list takes up to 36 bytes for each id."""

import copy
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from common import Ids
from plumbing.models.tokenizer import Tokenizer


def id_array(tokenizer: Tokenizer) -> array:
    """An empty array with 2 bytes for each id, or 4 if the vocabulary needs them."""
    return array("H" if tokenizer.vocab_size <= 2**16 else "I")


class CompactRows(Sequence):
    """Each row is some lists of ids and one extra value. `build` assembles it when it is read."""

    def __init__(self, tokenizer: Tokenizer, build: Callable[[list[Ids], Any], Any]) -> None:
        self.build = build
        self.ids = id_array(tokenizer)  # all the pieces of all the rows, end to end
        self.piece_starts = array("q", [0])  # where each piece starts in `ids`; "q" is int64
        self.row_starts = array("q", [0])  # where each row starts in `piece_starts`
        self.extras: list[Any] = []
        self.order: Any = array("q")  # the indices of the stored rows that are in this view

    def append(self, pieces: list[Ids], extra: Any) -> None:
        for piece in pieces:
            self.ids.fromlist(piece)
            self.piece_starts.append(len(self.ids))
        self.row_starts.append(len(self.piece_starts) - 1)
        self.order.append(len(self.extras))
        self.extras.append(extra)

    def select(self, which: Any) -> "CompactRows":
        """The rows that a slice, a mask or some indices pick. Nothing is copied."""
        view = copy.copy(self)
        view.order = np.asarray(self.order)[which]
        return view

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self.select(index))
        return self.build(*self.entry(index))

    def entry(self, index: int) -> tuple[list[Ids], Any]:
        """A row as it was appended."""
        row = self.order[index]
        pieces = []
        for i in range(self.row_starts[row], self.row_starts[row + 1]):
            start = self.piece_starts[i]
            end = self.piece_starts[i + 1]
            pieces.append(self.ids[start:end].tolist())
        return pieces, self.extras[row]


class Chunks(Sequence):
    """One long array of ids, as rows of `length` that begin at `starts`."""

    def __init__(self, ids: np.ndarray, starts: np.ndarray, length: int, build: Callable) -> None:
        self.ids = ids
        self.starts = starts
        self.length = length
        self.build = build

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Chunks(self.ids, self.starts[index], self.length, self.build)
        start = self.starts[index]
        return self.build(self.ids[start : start + self.length].tolist())
