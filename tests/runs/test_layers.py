"""plumbing/'s imports only go down, and it knows no script."""

import ast
import re

import pytest
from helpers import ROOT
from launching import SCRIPTS

# From the bottom. A file may import from its own folder, and from what stands before it.
LAYERS = ["answers", "any_model", "messages", "files", "flags", "models", "pretrained"]
LAYERS += ["data", "rewards", "runs", "command_line", "job", "__init__"]
FILES = sorted(path.relative_to(ROOT) for path in (ROOT / "plumbing").rglob("*.py"))
each_file = pytest.mark.parametrize("file", FILES, ids=str)


def nodes_of(file):
    return list(ast.walk(ast.parse((ROOT / file).read_text("utf-8"))))


def imports_of(file):
    """Each as the parts of its dotted name, those inside functions too."""
    for node in nodes_of(file):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@each_file
def test_imports_only_go_down(file):
    own = LAYERS.index(file.parts[1].removesuffix(".py"))
    for package, *inside in imports_of(file):
        assert package not in [*SCRIPTS, "experiments"]
        if package == "plumbing":
            assert inside and inside[0] in LAYERS[: own + 1]


@each_file
def test_only_the_reader_of_old_formats_names_a_script(file):
    nodes = nodes_of(file)
    docstrings = [node.value for node in nodes if isinstance(node, ast.Expr)]
    constants = [n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings]
    script = "|".join(SCRIPTS)
    pattern = rf"^({script})(/.*)?$|\b({script})\.py\b"  # by itself, with a stage, or as a file
    named = [text for text in constants if isinstance(text, str) and re.search(pattern, text)]
    if file.name == "any_model.py":  # there it is the name that transformers gives an argument
        named = [text for text in named if text != "scaling"]
    assert bool(named) == (file.name == "old_formats.py"), named
