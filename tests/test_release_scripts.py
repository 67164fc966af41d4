"""People copied the released scripts. Unchanged, they give the same numbers on today's common."""

import importlib.util
import sys

import pytest
import torch
from release import cases


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The eight released scripts. They are imported under other names, to leave today's alone."""
    folder = tmp_path_factory.mktemp("released")
    scripts = {}
    for name in cases.SCRIPTS:
        source = cases.released_source(name)
        if source is None:
            pytest.skip(f"needs git and the commit {cases.COMMIT}, which a shallow clone lacks")
        file = folder / f"released_{name}.py"
        file.write_bytes(source)
        spec = importlib.util.spec_from_file_location(file.stem, file)
        scripts[name] = importlib.util.module_from_spec(spec)
        sys.modules[file.stem] = scripts[name]  # where dataclasses and pickle look for it
        spec.loader.exec_module(scripts[name])
    yield scripts
    for script in scripts.values():
        del sys.modules[script.__name__]


@pytest.mark.parametrize("case", cases.NUMBERS)
def test_a_released_script_gives_the_released_numbers(case, released, tmp_path):
    if case == "lora-dropout" and not torch.backends.mkl.is_available():
        pytest.skip("torch draws other dropout masks where it is built without MKL")
    changes = cases.changed_numbers(released[cases.script_of(case)], case, tmp_path)
    assert not changes, "\n".join(changes)


def test_a_released_script_resumes_its_run_from_the_command_line(released, tmp_path, monkeypatch):
    dpo = released["dpo"]
    with cases.workspace(tmp_path):
        cases.train(dpo, cases.NUMBERS["dpo"], "out", max_steps=1)
        command = "dpo.py --resume --output-dir out --max-steps 3"
        monkeypatch.setattr(sys, "argv", command.split())
        dpo.common.launch(dpo.train, dpo.Config)
    recorded = cases.read_json(cases.HERE / "numbers.json")["dpo"]
    changes = list(cases.differences(cases.results(tmp_path / "out"), recorded))
    assert not changes, "\n".join(changes)
