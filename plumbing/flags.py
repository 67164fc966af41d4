"""Refuse a Config whose values are of the wrong type, or out of range."""

import math
import os
from dataclasses import fields
from numbers import Integral, Real
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from common import AdapterFlags, RunFlags, UserError, require

# For a field of each type, the values from Python that we convert to it.
_ACCEPTED: dict = {bool: Integral, int: Integral, float: Real, str: (str, os.PathLike, Real)}


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def kinds_of(config_type: type[RunFlags]) -> dict[str, tuple]:
    """Each flag's type without its marks, and then NoneType if it may be None."""
    kinds = {}
    for key, annotation in get_type_hints(config_type).items():
        is_union = get_origin(annotation) in (Union, UnionType)
        kinds[key] = get_args(annotation) if is_union else (annotation,)
    return kinds


def check(config: RunFlags) -> None:
    """Values from Python become what the command line would have delivered, in place."""
    kinds = kinds_of(type(config))
    positive = config.marked("positive")
    code = config.marked("code")
    for field in fields(config):
        key = field.name
        value = getattr(config, key)
        if key in code and not isinstance(value, os.PathLike):
            continue  # from Python it may hold functions, and their loader checks it
        if value is None:
            require(type(None) in kinds[key], f"{flag(key)} cannot be None")
            continue
        kind = kinds[key][0]
        value = _as_type(value, kind, flag(key))
        setattr(config, key, value)

        if kind in (int, float):
            is_allowed = 0 < value < math.inf or (value == 0 and key not in positive)
            require(is_allowed, f"{flag(key)} cannot be {value}")
    require(config.seed < 2**64, f"--seed cannot be {config.seed}: it must be under 2^64")
    if isinstance(config, AdapterFlags) and not (config.lora_r or config.adapter):
        for key in AdapterFlags.__annotations__:
            is_unset = getattr(config, key) == getattr(AdapterFlags, key)
            require(is_unset, f"{flag(key)} is for an adapter: give --lora-r too")
    config.check()


def _as_type(value: Any, kind: Any, name: str) -> Any:
    if get_origin(kind) is Literal:
        choices = ", ".join(map(str, get_args(kind)))
        require(value in get_args(kind), f"{name} cannot be {value!r}: choose from {choices}")
        return value
    if get_origin(kind) is tuple:
        items = [value] if isinstance(value, str | Real) else value
        return tuple(_as_type(item, get_args(kind)[0], name) for item in items)

    if kind not in _ACCEPTED:  # a field that a user added, of a type that we know nothing about
        return value
    if not isinstance(value, _ACCEPTED[kind]):
        raise UserError(f"{name} cannot be {value!r}: it takes {kind.__name__}")
    return kind(value)
