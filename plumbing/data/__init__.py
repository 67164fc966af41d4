"""Files of data in, rows of token ids out."""

from plumbing.data.kinds import Demonstrations, Examples, Pairs, Problems, Reasoning
from plumbing.data.split import Part

__all__ = ["Demonstrations", "Examples", "Pairs", "Part", "Problems", "Reasoning"]
