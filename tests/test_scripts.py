"""What holds for every script."""

import importlib
import re
import shutil

import pytest
from helpers import ROOT, run_script
from torch.distributed.run import get_args_parser

SCRIPTS = sorted(path.stem for path in ROOT.glob("*.py") if path.stem != "common")


@pytest.mark.parametrize("name", SCRIPTS)
def test_every_flag_has_help_and_none_abbreviates_one_of_torchruns(name):
    ours = set(re.findall(r"--[\w-]+", run_script(f"{name}.py", {"help": True}).stdout))
    config = importlib.import_module(name).Config()
    assert {f"--{key.replace('_', '-')}" for key in vars(config)} <= ours
    theirs = get_args_parser()._option_string_actions.keys() - {"--help"}
    assert not [(a, b) for a in ours for b in theirs if b.startswith(a)]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_mistake_is_one_line_and_a_failing_exit_with_only_common_beside(name, tiny, tmp_path):
    text = (ROOT / f"{name}.py").read_text("utf-8")
    assert not re.search(rf"^ *(import|from) ({'|'.join(SCRIPTS)})\b", text, re.MULTILINE)
    for file in f"{name}.py", "common.py":
        shutil.copy(ROOT / file, tmp_path)
    settings = {"model": tiny} if name != "scaling" else {}
    settings |= {"instructgpt": {"stage": "sft"}, "r1": {"stage": "zero"}}.get(name, {})
    done = run_script(f"{name}.py", settings | {"data": "absent.csv"}, cwd=tmp_path)
    assert done.returncode == 1
    assert re.fullmatch(r"error: absent.csv: .*No such file.*\n", done.stderr)
