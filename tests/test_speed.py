"""The benchmark compares like with like. No test here looks at a time."""

import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from helpers import run_script
from torch.utils.flop_counter import FlopCounterMode

import common
import lora
from experiments.speed import counting, synthetic, timing
from experiments.speed.__main__ import ALL, main, with_usual_sizes
from experiments.speed.shared import Work
from plumbing import files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads memory from /proc")


def test_two_micro_batch_sizes_do_the_same_work(tiny, sums, tmp_path):
    output = tmp_path / "speed.json"
    main(Work("grpo", sums, ("ours", "ours@3"), tiny, group=4, tokens=9, steps=1, output=output))
    ours, other = (files.read_json(output)[side][-1] for side in ("ours", "ours@3"))
    assert ours["figures"] == pytest.approx(other["figures"], abs=1e-5)
    assert ours["figures"]["grad_norm"] > 0
    assert ours["tokens"] == 2 * 4 * 9  # only the warm-up has shorter replies


def test_a_gpu_samples_with_and_without_graphs():
    work = with_usual_sizes(Work("sampling", shape="tiny", device="cuda"))
    assert work.sides == ("ours", "compiled")


@pytest.mark.slow
def test_every_work_runs_on_a_random_model_with_no_hub_and_no_peer(tmp_path):
    absent = ["datasets", "transformers", "tokenizers", "trl", "peft"]
    hide = f"import sys\nsys.modules.update(dict.fromkeys({absent}))\n"
    (tmp_path / "sitecustomize.py").write_text(hide)  # which every new process runs
    output = tmp_path / "speed.json"
    settings = dict(shape="tiny", tokens=16, steps=1, dtype="bfloat16", output=output)
    command = ["-m", "experiments.speed", "all"]
    done = run_script(command, settings, timeout=600, PYTHONPATH=str(tmp_path), HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stderr
    for name in ALL:
        step = files.read_json(output)[name]["ours"][-1]
        assert step["tokens"] > 0 and step["flops"] > 0 and step["peak_gb"] > 0


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (Work("grpo", "a.jsonl", ("theirs",)), "--sides must be among ours, peer, compiled"),
        (Work("grpo"), "needs --data or --shape"),
        (Work("all", "a.jsonl"), "all needs --shape"),
        (Work("dpo", shape="huge"), "not a config.json, or one of tiny"),
        (Work("dpo", shape="tiny", model="a"), "choose one of --model and --shape"),
    ],
)
def test_a_mistake_is_named(work, message):
    with pytest.raises(common.UserError, match=message):
        main(work)


def test_sides_that_disagree_are_refused():
    results = {side: [{"figures": {"loss": loss}}] for side, loss in dict(a=1.0, b=1.1).items()}
    with pytest.raises(common.UserError, match="loss is 1.0 for a, but 1.1 for b"):
        timing.require_agreement(results, 1e-3)


def test_the_table_has_the_ratio_of_the_medians_and_leaves_out_the_warm_up():
    def steps(*seconds):
        return [dict(seconds=s, peak_gb=1, tokens=70, flops=7, traffic=0) for s in seconds]

    table = timing.summarise({"a": steps(99, 1, 2, 4), "b": steps(99, 8, 3, 5)}, rate=12)
    assert table["b"]["time ratio"] == 5 / 2  # the median of the steps' ratios is 1.5
    assert table["a"]["tokens/s"] == 30
    assert table["a"]["MFU %"] == 25


@pytest.mark.parametrize("trained", ["all", "lora", "none"])
def test_the_flops_are_those_that_torch_counts_in_the_products_with_weights(trained):
    torch.manual_seed(0)
    model = common.Transformer(common.ModelConfig(300, 64, 128, 8, 4))
    if trained == "lora":
        lora.add_lora(model, r=2)
    elif trained == "none":
        model.requires_grad_(False)
    prompts = [[1, 2, 3, 4], [1, 2, 3, 4], [5, 6]]
    replies = [[7, 8, 9], [10], [11, 12]]

    turn = SimpleNamespace(tokens=0, flops=0)
    counting.count(turn)
    try:
        without_recomputing = patch.object(common, "recomputed", lambda f, *args: f(*args))
        with without_recomputing, FlopCounterMode(display=False) as counter:
            logps, _ = common.completion_logps(model, prompts, replies)
            if logps.requires_grad:
                logps.sum().backward()
    finally:
        patch.stopall()

    by_operator = counter.get_flop_counts()["Global"]
    products = sum(by_operator.get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm))
    # Under LoRA, the first layer's input needs no gradient, which the count does not know.
    assert turn.flops == pytest.approx(products, rel=0.03 if trained == "lora" else 0)
    assert turn.tokens == (0 if trained == "none" else 6)


@pytest.mark.parametrize(("name", "billions"), [("qwen2.5-0.5b", 0.49), ("Qwen2.5-1.5B", 1.54)])
def test_a_named_shape_has_the_published_size(name, billions):
    with torch.device("meta"):
        model = common.Transformer(synthetic.read_shape(name))
    assert round(sum(p.numel() for p in model.parameters()) / 1e9, 2) == billions
