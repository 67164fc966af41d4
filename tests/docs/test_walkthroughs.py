"""The walkthroughs print what they say they print, and quote the scripts as they are.

On a page of docs/walkthroughs:
- A python block is typed by the reader. The blocks run in order, in one namespace.
- A text block directly after it is exactly what it prints. A block that prints must have one.
- A python block directly after the line `<!-- quoted from SCRIPT.py -->` is not run. Its lines
  stand consecutively in that file, indentation aside, and a line of just `...` skips ahead.
"""

import codeop
import io
import re
from contextlib import redirect_stdout
from typing import NamedTuple

import pytest
import torch
from helpers import ROOT

WALKTHROUGHS = sorted(ROOT.glob("docs/walkthroughs/*.md"))
PAGES = [*WALKTHROUGHS, ROOT / "docs/course.md", ROOT / "README.md"]
BLOCK = re.compile(
    r"(?:^<!-- quoted from (?P<source>\S+) -->\n)?"
    r"^```python\n(?P<code>.*?)^```$"
    r"(?:\n+```text\n(?P<output>.*?)^```$)?",
    re.MULTILINE | re.DOTALL,
)


class Block(NamedTuple):
    line: int  # of the page
    code: str
    output: str
    source: str | None  # the file that it quotes


def blocks_of(page):
    blocks = []
    for found in BLOCK.finditer(page):
        line = page.count("\n", 0, found.start("code")) + 1
        blocks.append(Block(line, found["code"], found["output"] or "", found["source"]))

    # Otherwise a slip in the markup would leave a block unchecked.
    assert len(blocks) == page.count("```py"), "a block must open with ```python, unindented"
    quotes = sum(block.source is not None for block in blocks)
    assert quotes == page.count("<!-- quoted"), "a quote's marker must be directly above its block"
    return blocks


def check_quotes(page):
    def unindented(text):
        return "".join(f"\n{line.strip()}" for line in text.splitlines()) + "\n"

    for block in blocks_of(page):
        if block.source:
            rest = unindented((ROOT / block.source).read_text("utf-8"))
            for passage in re.split(r"^ *\.\.\.$", block.code, flags=re.MULTILINE):
                if passage.strip():
                    lines = unindented(passage.strip())
                    assert lines in rest, f"line {block.line}: {block.source} lacks{lines}"
                    rest = rest[rest.index(lines) + len(lines) - 1 :]


def statements(block):
    """Read a block as the prompt does: a blank line, and nothing else, ends an indented body."""
    pending = []
    for line in [*block.code.splitlines(), ""]:
        pending.append(line)
        source = "\n".join(pending)
        try:
            is_complete = codeop.compile_command(source) is not None
        except SyntaxError as error:
            message = f"line {block.line}: cannot be typed at a prompt ({error.msg}):\n{source}"
            raise AssertionError(message) from None
        if is_complete:
            yield source
            pending = []
    assert not pending, f"line {block.line}: the block ends inside a statement"


def check_output(page):
    namespace = {"__name__": "__main__"}
    for block in blocks_of(page):
        if not block.source:
            with redirect_stdout(io.StringIO()) as printed:
                for statement in statements(block):
                    exec(compile(statement, f"<the block at line {block.line}>", "exec"), namespace)
            assert printed.getvalue() == block.output, f"line {block.line} prints something else"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_quoted_code_is_still_the_scripts(page):
    check_quotes(page.read_text("utf-8"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_prints_what_it_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        check_output(page.read_text("utf-8"))
    finally:  # a page may set these for its reader
        torch.set_printoptions(profile="default", sci_mode=None)
        torch.set_default_dtype(torch.float32)


# ---- The checks can fail -----------------------------------------------------------------------


def typed(code, output=None):
    shown = f"\n```text\n{output}\n```\n" if output else ""
    return f"```python\n{code}\n```\n{shown}"


def quoted(code):
    return "<!-- quoted from tests/docs/test_walkthroughs.py -->\n" + typed(code)


def test_a_sound_page_passes():
    page = typed("def twice(x):\n    return 2 * x\n\n\ny = twice(2)") + typed("print(y)", "4")
    page += quoted("import codeop\n  import io\n...\nimport torch\nfrom helpers import ROOT\n...")
    check_quotes(page)
    check_output(page)


FAULTS = {
    "a wrong number": (typed("print(2 + 2)", "5"), "prints something else"),
    "output left out": (typed("print(4)"), "prints something else"),
    "output made up": (typed("x = 4", "4"), "prints something else"),
    "a blank line in a body": (typed("if True:\n    x = 1\n\n    y = 2"), "at a prompt"),
    "no blank line after a body": (typed("if True:\n    x = 1\ny = 2"), "at a prompt"),
    "an open bracket": (typed("x = ["), "inside a statement"),
    "an indented block": ("  ```python\n  print(4)\n  ```\n", "unindented"),
    "a changed line": (quoted("import codeop as c"), "lacks"),
    "part of a line": (quoted("import code"), "lacks"),
    "a line left out": (quoted("import codeop\nimport re"), "lacks"),
    "lines out of order": (quoted("import re\n...\nimport codeop"), "lacks"),
    "a stray marker": (quoted("import io").replace("-->", "-->\n"), "directly above"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_page_fails(fault):
    page, message = FAULTS[fault]
    with pytest.raises(AssertionError, match=message):
        check_quotes(page)
        check_output(page)
