"""What holds for every script."""

import importlib
import re
import shutil

import pytest
from helpers import ROOT, run_script
from torch.distributed.run import get_args_parser

SCRIPTS = sorted(path.stem for path in ROOT.glob("*.py") if path.stem != "common")


@pytest.mark.parametrize("name", SCRIPTS)
def test_no_flag_abbreviates_one_of_torchruns(name):
    ours = [f"--{key.replace('_', '-')}" for key in vars(importlib.import_module(name).Config())]
    theirs = get_args_parser()._option_string_actions.keys()
    assert not [(a, b) for a in ours for b in theirs if b.startswith(a)]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_star_import_works(name):
    imported = {}
    exec(f"from {name} import *", imported)
    assert {"Config", "train"} <= imported.keys()


def test_common_samples_by_itself_with_only_torch_and_numpy(tmp_path):
    shutil.copy(ROOT / "common.py", tmp_path)
    (tmp_path / "alone.py").write_text(
        "import sys\n"
        "for name in 'plumbing', 'tiktoken', 'tyro', 'safetensors', 'huggingface_hub':\n"
        "    sys.modules[name] = None\n"
        "from common import *\n"
        "model = Transformer(ModelConfig(7, 8, 8, 1, 2))\n"
        "print(*map(len, generate(model, [[1, 2], [3]], [0, 1], [], 5)))\n"
    )
    done = run_script("alone.py", {}, cwd=tmp_path)
    assert done.stdout == "5 5\n", done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_mistake_is_one_line_and_a_failing_exit_with_no_other_script(name, tiny, tmp_path):
    text = (ROOT / f"{name}.py").read_text("utf-8")
    assert not re.search(rf"^ *(import|from) ({'|'.join(SCRIPTS)})\b", text, re.MULTILINE)
    for file in f"{name}.py", "common.py":
        shutil.copy(ROOT / file, tmp_path)
    shutil.copytree(ROOT / "plumbing", tmp_path / "plumbing")
    settings = {"model": tiny} if name != "scaling" else {}
    settings |= {"instructgpt": {"stage": "sft"}, "r1": {"stage": "zero"}}.get(name, {})
    done = run_script(f"{name}.py", settings | {"data": "absent.csv"}, cwd=tmp_path)
    assert done.returncode == 1
    assert re.fullmatch(r"error: absent.csv: .*No such file.*\n", done.stderr)
