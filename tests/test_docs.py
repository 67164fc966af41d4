"""The docs name only flags, files and headings that exist."""

import importlib
import inspect
import re
import shlex

import pytest
import tyro
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = sorted([*ROOT.glob("*.py"), *ROOT.glob("experiments/*.py")])
OTHERS_FLAGS = {"help", "no-build-isolation", "index-url", "logdir", "check"}
OTHERS_FLAGS |= {"nnodes", "nproc-per-node", "rdzv-backend", "rdzv-endpoint"}  # torchrun's
OTHERS_FLAGS |= {"nodes", "ntasks-per-node", "gpus-per-node", "time"}  # Slurm's
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def interface(name):
    """The dataclass or function that a module makes its flags of, if it has any."""
    module = importlib.import_module(name)
    found = re.search(r"(?:tyro.cli\(|common.launch\(train, )(\w+)", inspect.getsource(module))
    return found and getattr(module, found[1], None)


def flags_of(name):
    target = interface(name)
    return {key.replace("_", "-") for key in inspect.signature(target).parameters} if target else {}


def commands(path):
    """Each documented command of ours, as its module and the words that follow."""
    text = re.sub(r"\\+\n", " ", path.read_text("utf-8"))
    launch = r"(?:torchrun|python)(?: --[\w-]+[ =]\S+)* (?:-m (experiments\.\w+)|(\w+)\.py)"
    for experiment, script, rest in re.findall(rf"{launch}([^`#\n]*)", text):
        yield experiment or script, rest


@pytest.mark.parametrize("path", PAGES + SOURCES, ids=lambda path: path.name)
def test_documented_commands_parse(path):
    for name, rest in commands(path):
        assert {*re.findall(r"--([\w-]+)", rest)} <= {*flags_of(name)}, name + rest
        if "." not in name:  # a script's values are checked too
            tyro.cli(interface(name), args=shlex.split(rest))


@each_page
def test_every_flag_that_is_mentioned_exists(page):
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in SOURCES]
    known = OTHERS_FLAGS.union(*map(flags_of, modules))
    assert {*re.findall(r"(?<![\w-])--([a-z][\w-]*)", page.read_text("utf-8"))} <= known


@each_page
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
