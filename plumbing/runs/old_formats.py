"""Read the output folders of formats 1 and 2 as if they were today's."""

import re
from pathlib import Path
from statistics import fmean

from safetensors.torch import load_file

from common import Row
from plumbing.files import read_json

# Format 1 did not record which script ran. But each script has a flag that the later ones in this
# table lack, so the first flag that is present identifies it.
_TELLTALE_FLAGS = {
    "tdpo": "variant",
    "dpo": "sample_length",
    "grpo": "num_iterations",
    "r1": "rejection_prompts",
    "instructgpt": "ptx_coef",
    "lora": "lora_r",
    "zero": "from_scratch",
    "scaling": "widths",
}
_DEMO_FILES = {
    "zero": "base toy.txt",
    "lora": "base reverse.jsonl sort.jsonl",
    "instructgpt": "pretrain.jsonl sft.jsonl rm.jsonl ppo.jsonl",
    "r1": "untrained-model untrained-student sums.jsonl echoes.jsonl",
}


def record(folder: Path) -> Row:
    """What run.json would say, or {} if the folder holds no run."""
    settings = read_json(folder / "settings.json", optional=True)
    if not isinstance(settings, dict) or not {"output_dir", "resume"} <= settings.keys():
        return {}
    scripts = [script for script, flag in _TELLTALE_FLAGS.items() if flag in settings]
    script = scripts[0] if scripts else "another script"
    found: Row = {"script": script, "began_in": 1}
    found["files"] = ["settings.json", "summary.json", "curves.png", "runs.csv"]
    found["files"] += [file.parent.name for file in folder.glob("*/settings.json")]
    if not settings.get("model"):  # a demo
        found["files"] += _DEMO_FILES.get(script, "").split()

    # Say whether a demo's model and data exist. grpo.py, dpo.py and tdpo.py wrote them
    # before settings.json, and lora.py and zero.py before their first inner run. The other demos'
    # files are quick to write again.
    has_inner_run = script in ("lora", "zero") and any(folder.glob("*/settings.json"))
    if script in ("grpo", "dpo", "tdpo") or has_inner_run:
        found["prepared"] = True

    log = folder / "metrics.jsonl"
    has_result = (folder / "summary.json").exists() or (folder / "model").exists()
    if has_result and log.exists() and not has_inner_run:
        found["result_step"] = len(log.read_bytes().splitlines())
    return found


def upgrade(state: Row, folder: Path, script: str, extendable: bool) -> Row:
    """An older checkpoint in today's format. `script` is like "grpo", or "r1/zero" for a stage."""
    if state["format"] == 1:
        state = _from_format_1(state, folder, script, extendable)
    parts = state["parts"]
    if "past" in parts:  # its samples had a reward for each step, and where each step ended
        parts["past"] = [(prompt, ids, fmean(steps)) for prompt, ids, steps, _ in parts["past"]]
    return state | {"moments_count_frozen": script.startswith("instructgpt")}


def renumber_moments(state: Row, parts: Row) -> None:
    """One script gave its optimizers the frozen weights too, so its moments have other numbers."""
    owners = {"optimizer": parts.get("policy") or parts.get("reward")}
    owners["value_optimizer"] = parts.get("value")
    for name, model in owners.items():
        if state.get("moments_count_frozen") and name in state["parts"] and model:
            saved = state["parts"][name]
            trained = [i for i, weight in enumerate(model.parameters()) if weight.requires_grad]
            state["parts"][name] = {new: saved[i] for new, i in enumerate(trained) if i in saved}


def _from_format_1(state: Row, folder: Path, script: str, extendable: bool) -> Row:
    config = dict(state["config"])
    checksums = {}
    for key, value in config.items():
        pinned = re.fullmatch(r"(.*) unedited, CRC (\d+)", str(value))  # a file and its checksum
        if pinned:
            config[key], checksums[key] = pinned.groups()

    upgraded: Row = {"config": config, "checksums": checksums, "frozen": {}, "changes": []}
    upgraded |= {key: state.get(key) for key in ("history", "before", "ranks")}
    parts = _parts(state, script)
    for name in parts:
        if name.endswith("optimizer"):
            parts[name] = _moments(parts[name])

    if not extendable and (folder / "summary.json").exists():
        upgraded["summary"] = read_json(folder / "summary.json")
        if "reward" in parts:  # the reward model was centred after its last checkpoint
            head = load_file(folder / "model" / "reward_head.safetensors")
            parts["reward"] |= {f"head.{name}": weight for name, weight in head.items()}
    return upgraded | {"parts": parts}


def _parts(state: Row, script: str) -> Row:
    """The saved models and optimizers, by name. Each script stored them in its own way."""
    script, _, stage = script.partition("/")
    if script == "grpo":
        names = ["policy", "optimizer", "reference", "reward_model", "past"]
        return {name: state[name] for name in names if name in state}
    if script == "lora":
        saved = state["parts"]
        return {"model": saved["model_state_dict"], "optimizer": saved["optim_state_dict"]}
    if script in ("dpo", "tdpo"):  # drop `known`, a cache keyed by row numbers that may now differ
        parts = dict(zip(["policy", "optimizer"], state["policy"], strict=True))
        if "reference" in state:
            parts["reference"] = state["reference"][0]
        return parts

    names = ["policy", "optimizer", "reference"]
    if script == "instructgpt" and stage == "rm":
        names = ["reward", "optimizer"]
    elif script == "instructgpt" and stage.startswith("ppo"):
        names = ["policy", "value", "optimizer", "value_optimizer"]
    return dict(zip(names, state.get("parts", []), strict=False))


def _moments(optimizer: Row) -> dict[int, Row]:
    """An optimizer's state, keyed by each weight's position. Some scripts keyed it by name."""
    keys = [key for group in optimizer["param_groups"] for key in group["params"]]
    return {i: optimizer["state"][key] for i, key in enumerate(keys) if key in optimizer["state"]}
