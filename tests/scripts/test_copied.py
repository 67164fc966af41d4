"""Two files are enough: a script and common.py, copied elsewhere, run the script's demo."""

import math
import os
import re
import runpy
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from helpers import ROOT
from launching import SCRIPTS, linux_only, scripts
from packaging.requirements import Requirement

pytestmark = linux_only

SHORT = {  # the settings that a reader would type into the last line, to shorten each demo
    "zero": "max_steps=2, batch_size=4, max_length=16, eval_size=4, dtype='float32'",
    "lora": "max_steps=2, eval_size=4",
    "scaling": "widths=(8, 16, 24), tokens=('1k', '2k', '4k'), eval_size=8, bootstrap=0",
    "instructgpt": "max_steps=2, batch_size=4, eval_size=4",
    "grpo": "max_steps=2, batch_size=4, eval_size=4, max_completion_length=8",
    "r1": "max_steps=1, batch_size=2, eval_size=1, max_completion_length=8, rejection_prompts=200",
    "dpo": "max_steps=2, eval_size=4",
    "tdpo": "max_steps=2, eval_size=4",
}


def copy(script, folder, short=True, common="common"):
    """Copy the two files, and make a reader's edits. Returns every file that is then there."""
    text = (ROOT / f"{script}.py").read_text("utf-8")
    if short:
        assert text.count("demo(Config())") == 1
        text = text.replace("demo(Config())", f"demo(Config({SHORT[script]}))")
        text = re.sub(r"(?m)^TOY_STEPS = \d+", "TOY_STEPS = 2", text)
        text = re.sub(r"(?m)^(TOY_PRETRAINING.*max_steps=)\d+", r"\g<1>30", text)  # learns the tags
    if common != "common":
        text = text.replace("\nimport common\n", f"\nimport {common} as common\n")
        text = text.replace("\nfrom common import", f"\nfrom {common} import")
        (folder / "common.py").write_text("raise RuntimeError('this is another common.py')\n")
    (folder / f"{script}.py").write_text(text, "utf-8")
    (folder / f"{common}.py").write_bytes((ROOT / "common.py").read_bytes())
    return files_in(folder)


def files_in(folder):
    return {path for path in folder.iterdir() if path.name != "__pycache__"}


def with_dependencies(name, extras=()):
    found = {name}
    for text in distribution(name).requires or []:
        needed = Requirement(text)
        if not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in ["", *extras]):
            found |= with_dependencies(needed.name, needed.extras)
    return found


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """A Python that has only what `pip install torch numpy` brings."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for package in map(distribution, with_dependencies("torch") | {"numpy"}):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(package.locate_file(top))
    return folder / "bin" / "python"


def printed_by(*words, cwd):
    env = os.environ | {"PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(words, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def figures(printed, start):
    """The named numbers on each line that starts so."""
    lines = re.findall(rf"(?m)^{re.escape(start)}(.*)", printed)
    assert lines, f"no line starts with {start!r} in:\n{printed}"
    rows = [re.findall(r"   (\w\S*(?: [a-z]+)*) (-?[\d.]+(?:e[-+]\d+)?)", line) for line in lines]
    return [{key: float(value) for key, value in row} for row in rows]


# ---- Each demo's point. Its figures are always there, and at full length they show it ----------


def zero_saves_memory_for_the_same_loss(printed, whole):
    stages = [figures(printed, f"stage {stage}")[0] for stage in range(4)]
    totals = [stage["total"] for stage in stages]
    assert totals == pytest.approx([stage["formula"] for stage in stages], rel=0.01)
    assert totals[3] == pytest.approx(totals[0] / 4, rel=0.01)
    assert [stage["loss"] for stage in stages] == pytest.approx([stages[0]["loss"]] * 4, rel=0.02)


def lora_learns_with_few_weights(printed, whole):
    full, adapter, *_ = figures(printed, "trained")
    assert adapter["trainable_parameters"] < full["trainable_parameters"] / 20
    losses = [row["loss"] for row in figures(printed, "held out, after")]
    replies = re.findall(r"headge -> (\S*)", printed)
    assert len(losses) == 4 and len(replies) == 2
    if whole:
        assert max(losses) < 0.1
        assert replies == ["egdaeh", "adeegh"]


def scaling_predicts_a_larger_run(printed, whole):
    assert re.search(r"aD +0\.\d+ +published 0.095", printed)
    errors = re.findall(r"was off by ([-+][\d.]+)%", printed)
    assert min(abs(float(error)) for error in errors) < (10 if whole else math.inf)


def instructgpt_pleases_the_judge(printed, whole):
    base, sft, ppo, ptx = (figures(printed, f"{n} ")[0] for n in ["base", "sft", "ppo", "ppo-ptx"])
    assert all({"judge", "win_rate", "pretrain_loss"} <= row.keys() for row in [base, ppo, ptx])
    assert "accuracy" in figures(printed, "rm ")[0]
    if whole:
        assert base["judge"] < sft["judge"] < min(ppo["judge"], ptx["judge"])
        assert ptx["pretrain_loss"] < ppo["pretrain_loss"]


def grpo_raises_the_reward(printed, whole):
    before, after = (row["reward"] for row in figures(printed, "held out"))
    if whole:
        assert before < 0.6 and after > 0.9


def r1_passes_through_every_stage(printed, whole):
    stages = ["zero", "cold-start", "reasoning-rl", "rejection-sft", "final-rl", "distill"]
    by_stage = {text.split()[0]: text for text in printed.split("\n---- ")[1:]}
    after = {stage: figures(by_stage[stage], "held out, after")[0]["accuracy"] for stage in stages}
    before = figures(by_stage["zero"], "held out, before")[0]["accuracy"]
    if whole:
        assert before + 0.3 < min(after["zero"], after["final-rl"])


def the_policy_nears_the_best_one(printed, whole):
    before, after = figures(printed, "held out")
    assert after["exact/reward"] > before["exact/reward"]
    assert after["exact/share_of_best_gain"] > (0.9 if whole else 0)


POINTS = {
    "zero": zero_saves_memory_for_the_same_loss,
    "lora": lora_learns_with_few_weights,
    "scaling": scaling_predicts_a_larger_run,
    "instructgpt": instructgpt_pleases_the_judge,
    "grpo": grpo_raises_the_reward,
    "r1": r1_passes_through_every_stage,
    "dpo": the_policy_nears_the_best_one,
    "tdpo": the_policy_nears_the_best_one,
}

# ---- Alone -------------------------------------------------------------------------------------


def test_the_bare_python_lacks_the_project_and_its_other_dependencies(bare_python, tmp_path):
    names = ["torch", "numpy", "common", "plumbing", "tyro", "matplotlib", "tqdm", "safetensors"]
    code = f"from importlib.util import find_spec; print(*filter(find_spec, {names}))"
    assert printed_by(bare_python, "-c", code, cwd=tmp_path) == "torch numpy\n"


@pytest.mark.parametrize("length", ["short", pytest.param("whole", marks=pytest.mark.slow)])
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_copy_runs_its_demo_and_writes_nothing(script, length, bare_python, tmp_path):
    copied = copy(script, tmp_path, short=length == "short")
    printed = printed_by(bare_python, f"{script}.py", cwd=tmp_path)
    print(printed)
    POINTS[script](printed, whole=length == "whole")
    assert files_in(tmp_path) == copied


def test_a_copy_of_grpo_runs_on_two_ranks_as_on_one(bare_python, tmp_path, monkeypatch, capsys):
    copy("grpo", tmp_path)
    file = tmp_path / "grpo.py"  # a model this young is never right, so reward something else
    text = file.read_text("utf-8")
    text = text.replace('text.split("\\n")[-1] == gold', "sum(map(str.isdigit, text))")
    file.write_text(text, "utf-8")

    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    on_two = printed_by(bare_python, *torchrun.split(), "grpo.py", cwd=tmp_path)
    run_here(file, monkeypatch, hide_plumbing=True)
    on_one = capsys.readouterr().out
    assert figures(on_one, "step")[-1]["kl"] > 0
    for start in "step", "held out":
        expected = [pytest.approx(row, rel=0.01) for row in figures(on_one, start)]
        assert figures(on_two, start) == expected


# ---- In a project that has a common.py of its own ----------------------------------------------


def run_here(file, monkeypatch, *flags, hide_plumbing):
    """As `python FILE` does, but with torch already imported, which saves seconds."""
    monkeypatch.chdir(file.parent)
    monkeypatch.syspath_prepend(file.parent)
    monkeypatch.setattr(sys, "argv", [file.name, *flags])
    for name in "common", "paper_common":  # forget them, and put back after the test what was there
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]
    if hide_plumbing:
        monkeypatch.setitem(sys.modules, "plumbing", None)
    runpy.run_path(str(file), run_name="__main__")


def test_every_script_ends_alike_and_imports_common_in_two_lines():
    """So what the quick cases below show for one script holds for the others."""
    texts = [(ROOT / f"{script}.py").read_text("utf-8") for script in SCRIPTS]
    assert len({text.partition('\nif __name__ == "__main__":')[2] for text in texts}) == 1
    for text in texts:
        imports = re.findall(r"(?m)^ *(?:import|from) common\b", text)
        assert imports == ["import common", "from common"]


@pytest.mark.parametrize("hide_plumbing", [False, True], ids=["installed", "not_installed"])
@scripts("grpo", "dpo")
def test_a_renamed_copy_runs_its_demo(script, hide_plumbing, tmp_path, monkeypatch, capfd):
    copied = copy(script, tmp_path, common="paper_common")
    run_here(tmp_path / f"{script}.py", monkeypatch, hide_plumbing=hide_plumbing)
    POINTS[script](capfd.readouterr().out, whole=False)
    assert files_in(tmp_path) == copied


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_copy_refuses_flags_that_it_would_ignore(script, tmp_path, monkeypatch):
    copy(script, tmp_path)
    with pytest.raises(SystemExit, match="Flags need papertrain's plumbing/"):
        run_here(tmp_path / f"{script}.py", monkeypatch, "--seed", "1", hide_plumbing=True)
