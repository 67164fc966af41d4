"""Every flag, function, class and constant that the release offered can be used as it was then."""

import importlib
import inspect
import re
from dataclasses import fields
from functools import reduce
from typing import get_type_hints

import pytest
from release import cases

NAMES = cases.read_json(cases.HERE / "names.json")


@pytest.mark.parametrize("name", cases.SCRIPTS)
def test_config_keeps_its_fields_in_order_with_their_defaults_and_choices(name):
    config = importlib.import_module(name).Config
    released = list(NAMES[name]["flags"].items())
    flags = [(field.name, cases.as_json(field.default)) for field in fields(config)]
    assert flags[: len(released)] == released  # new fields may follow

    types = get_type_hints(config)
    for flag, values in NAMES[name]["choices"].items():
        assert set(cases.choices(types[flag])) >= set(values), flag


@pytest.mark.parametrize("name", cases.SCRIPTS)
def test_the_command_line_offers_every_flag(name, capsys):
    with pytest.raises(SystemExit) as stopped:
        cases.run_command(name, "--help")
    assert not stopped.value.code

    # A flag's own entry begins a line, unlike a mention of it in another flag's help.
    help_text = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)
    offered = re.findall(r"^\W{0,4}--([\w-]+)", help_text, re.MULTILINE)
    assert set(offered) >= {flag.replace("_", "-") for flag in NAMES[name]["flags"]}


def broken_calls(function, released):
    """Describe how calls that fitted the `released` arguments would now go wrong."""
    signature = inspect.signature(function)
    by_position = list(released["positional"])
    by_keyword = list(released.get("keyword_only", {}))
    defaults = released["positional"] | released.get("keyword_only", {})
    required = [name for name, default in defaults.items() if default == cases.REQUIRED]

    # Each argument's value is its own name, which shows where it lands.
    calls = [(by_position, by_keyword), ([], by_position + by_keyword), ([], required)]
    for args, keywords in calls:
        try:
            bound = signature.bind(*args, **{name: name for name in keywords})
        except TypeError as error:
            yield str(error)
            continue
        for name, value in bound.arguments.items():
            if isinstance(value, str) and value != name:
                yield f"{name} has taken the place of {value}"

    now = cases.arguments_of(function)
    for stars in released.get("any_number", []):
        if stars not in now.get("any_number", []):
            yield f"it no longer takes {stars}arguments"
    for name, default in (now["positional"] | now.get("keyword_only", {})).items():
        if name in defaults and name not in required and default != defaults[name]:
            yield f"the default of {name} is no longer {defaults[name]}"


@pytest.mark.parametrize("name", NAMES)
def test_functions_classes_and_methods_take_their_released_arguments(name):
    module = importlib.import_module(name)
    faults = []
    for path, arguments in NAMES[name]["callables"].items():
        try:
            found = reduce(getattr, path.split("."), module)
        except AttributeError:
            faults.append(f"{name}.{path} is gone")
            continue
        if arguments is not None:
            faults += [f"{name}.{path}: {fault}" for fault in broken_calls(found, arguments)]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("name", NAMES)
def test_constants_keep_their_values(name):
    module = importlib.import_module(name)
    released = NAMES[name]["constants"]
    found = {key: cases.as_json(getattr(module, key)) for key in released if hasattr(module, key)}
    changes = list(cases.differences(found, released, where=name))
    assert not changes, "\n".join(changes)


@pytest.mark.parametrize(
    ("function", "is_compatible"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a=0, b=1, c=2, new=3: None, True),
        (lambda *args, **kwargs: None, True),
        (lambda a, new=3, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=2, new: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda renamed, b=1, *, c=2: None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_only_a_compatible_signature_passes(function, is_compatible):
    released = cases.arguments_of(lambda a, b=1, *, c=2: None)
    assert (not list(broken_calls(function, released))) == is_compatible
