import json
import os
import re
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from plumbing.runs.run import Run

ROOT = Path(__file__).parent.parent


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return str(path)


def snippets(page):
    """The Python examples of a page of the docs."""
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)


def flags(settings):
    words = []
    for key, value in settings.items():
        values = value if isinstance(value, tuple) else () if value is True else (value,)
        words += [f"--{key.replace('_', '-')}", *map(str, values)]
    return words


def run_script(script, settings, ranks=0, timeout=120, cwd=ROOT, **env):
    """Run a script as a user would: with plain python, or with torchrun on `ranks` ranks."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, f"--nproc-per-node={ranks}"] if ranks else []
    words = [script] if isinstance(script, str) else script
    return subprocess.run(
        [sys.executable, *launcher, *words, *flags(settings)],
        cwd=cwd,
        env=os.environ | env,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=timeout,
    )


def metrics(folder):
    """The log without its timings and names of stages."""
    lines = Path(folder, "metrics.jsonl").read_text("utf-8").splitlines()
    records = [json.loads(line) for line in lines]
    return [{k: v for k, v in r.items() if k not in ("step_time", "stage")} for r in records]


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text("utf-8"))


def weights(folder):
    return load_file(Path(folder, "model", "model.safetensors"))


def assert_same_run(a, b, tolerance=0.0, ignore=()):
    """`ignore` holds the beginnings of logged keys that may differ."""
    assert metrics(a)
    close = {"atol": tolerance, "rtol": tolerance}
    logs = (
        [{k: v for k, v in record.items() if not k.startswith(ignore)} for record in metrics(run)]
        for run in (a, b)
    )
    torch.testing.assert_close(*logs, **close)
    torch.testing.assert_close(weights(a), weights(b), **close)
    torch.testing.assert_close(summary(a)["after"], summary(b)["after"], **close)


def assert_same_update(a, b, settings):
    """Two runs differ by under 1% of what training changed, and so do the gradients' norms."""
    logs = []
    for run in a, b:
        records = metrics(run)
        logs.append([{k: v for k, v in r.items() if not k.startswith("bytes/")} for r in records])
    torch.testing.assert_close(*logs, rtol=1e-3, atol=2e-5)

    def flat(tensors):
        return torch.cat([tensors[name].flatten() for name in sorted(tensors)])

    ours = flat(weights(a))
    # scaling.py starts from random weights that it does not save, and moves them far.
    start = flat(load_file(f"{settings['model']}/model.safetensors")) if "model" in settings else 0
    update = (ours - start).norm()
    assert update > 0
    assert (ours - flat(weights(b))).norm() < 0.01 * update


def interrupt(monkeypatch, stage, step):
    """Make the run stop dead as it is about to log this step of this stage."""
    log = Run.end_step

    def dying(self, record):
        if (record.get("stage"), record["step"]) == (stage, step):
            raise KeyboardInterrupt
        log(self, record)

    monkeypatch.setattr(Run, "end_step", dying)


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


def plain_logps(model, prompt, completion, temperature=1.0):
    """One sequence, every logit, and no packing."""
    logits = model.logits(model(torch.tensor([prompt + completion])))[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(completion)), completion]
