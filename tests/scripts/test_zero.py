import copy
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers
from helpers import ROOT, assert_same_run, flags, metrics, run_script, snippets, summary, weights

import common
import zero
from experiments import zero_plan
from plumbing import pretrained

TABLE_1 = {  # GB at stages 1, 2 and 3, for 7.5B, 128B and 1T parameters
    1: "120 120 120  2048 2048 2048  16000 16000 16000",
    4: "52.5 41.3 30  896 704 512  7000 5500 4000",
    16: "35.6 21.6 7.5  608 368 128  4750 2875 1000",
    64: "31.4 16.6 1.88  536 284 32  4187 2218 250",
    256: "30.4 15.4 0.47  518 263 8  4046 2054 62.5",
    1024: "30.1 15.1 0.12  513 257 2  4011 2013 15.6",
}


def test_the_formula_gives_figure_1_and_table_1():
    figure = [round(zero.model_state_bytes(7.5e9, 64, stage) / 1e9, 1) for stage in range(4)]
    assert figure == [120, 31.4, 16.6, 1.9]
    for ranks, row in TABLE_1.items():
        ours = [zero.model_state_bytes(n, ranks, s) for n in (7.5, 128, 1000) for s in (1, 2, 3)]
        for value, printed in zip(ours, row.split(), strict=True):
            assert abs(value - float(printed)) < 10 ** -len(printed.partition(".")[2])


def test_the_planner_gives_table_2():
    largest = [round(zero_plan.largest(32e9, 64, stage) / 1e9, 1) for stage in range(4)]
    assert largest == [2, 7.6, 14.4, 128]
    fits = [line.split()[3] for line in zero_plan.plan(7.5e9, 64, 20)[1:]]
    assert fits == ["no", "no", "yes", "yes"]


@pytest.mark.parametrize("ranks", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 4))])
def test_updates_bytes_and_traffic_on_several_ranks(ranks):
    done = run_script("tests/zero_ranks.py", {}, ranks, PYTHONPATH=str(ROOT))
    assert done.stdout.count("all checks ran") == ranks, done.stderr


def test_the_docs_loop_learns():
    [loop] = snippets("zero.md")
    names = {}
    exec(loop.replace("dist.init_process_group()", ""), names)
    assert names["loss"] < 0.05 and names["scheduler"].get_last_lr()[0] < 1e-6
    x = torch.eye(8)
    assert names["model"](x).flatten().tolist() == pytest.approx([1] * 8, abs=0.3)


@pytest.fixture
def settings(tiny, tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{i % 3}+1? {i % 3 + 1}\n\n" for i in range(40)))
    small = dict(max_steps=4, batch_size=5, max_length=9, dtype="float32", learning_rate=1e-3)
    return dict(model=tiny, data=str(tmp_path / "a.txt"), output_dir=str(tmp_path / "out"), **small)


def train(settings, **changes):
    return Path(zero.train(zero.Config(**settings | changes))["config"]["output_dir"])


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_the_held_out_loss_is_that_of_transformers(settings, tmp_path):
    text = "1+1? 2\n0+1? 1\n2+1? 3\n1+1? 2\n0+1?"  # in another order than the training text
    (tmp_path / "b.txt").write_text(text)
    out = train(settings, eval_data=str(tmp_path / "b.txt"))
    rows = torch.tensor([pretrained.load_tokenizer(settings["model"]).encode_reply(text)])
    rows = rows.split(9, dim=1)  # three of 9 tokens, and one of 6
    model = transformers.AutoModelForCausalLM.from_pretrained(out / "model")
    total = sum(model(row, labels=row).loss.item() * (row.size(1) - 1) for row in rows)
    assert summary(out)["after"]["loss"] == pytest.approx(total / (8 * 3 + 5), rel=1e-5)
    assert summary(out)["after"]["loss"] < summary(out)["before"]["loss"]


@pytest.mark.slow
def test_two_ranks_at_stage_3_resume_and_equal_one_at_stage_0(settings, tmp_path):
    one, out = train(settings, stage=0, output_dir=str(tmp_path / "one")), settings["output_dir"]
    split = settings | dict(stage=3, micro_batch_size=2, gradient_checkpointing=True)
    for more in dict(max_steps=2, save_steps=1), dict(resume=True):
        done = run_script("zero.py", split | more, ranks=2)
        assert done.returncode == 0, done.stderr
    for key in "loss", "grad_norm":
        assert [r[key] for r in metrics(out)] == pytest.approx([r[key] for r in metrics(one)], 1e-5)
    torch.testing.assert_close(weights(out), weights(one))
    saved = sorted(path.name for path in files(Path(out, "checkpoint")))
    assert saved == ["rank-0.pt", "rank-1.pt", "state.pt"]

    kept = files(out)
    with pytest.raises(common.UserError, match="needs 2 ranks"):
        train(split, resume=True)
    assert files(out) == kept


@pytest.mark.parametrize("stage", range(4))
def test_a_resumed_run_in_mixed_precision_is_the_unbroken_one(settings, tmp_path, stage):
    settings |= dict(stage=stage, dtype="bfloat16")
    whole = train(settings, output_dir=str(tmp_path / "whole"))
    train(settings, max_steps=2)
    assert_same_run(whole, train(settings, resume=True))


@pytest.mark.parametrize("harm", ["missing", "cut", "stage"])
def test_a_bad_shard_is_named_and_nothing_is_overwritten(settings, harm):
    shard = train(settings, stage=1) / "checkpoint/step-4/rank-0.pt"
    if harm == "missing":
        shard.unlink()
    elif harm == "cut":
        shard.write_bytes(shard.read_bytes()[:5000])
    kept = files(settings["output_dir"])
    with pytest.raises(common.UserError, match="stage 1" if harm == "stage" else r"rank-0\.pt"):
        train(settings, resume=True, max_steps=6, stage=2 if harm == "stage" else 1)
    assert files(settings["output_dir"]) == kept


@pytest.mark.parametrize("kind", ["gpt2", "qwen2", "qwen3"])
def test_every_family_trains_in_mixed_precision(settings, kind):
    model = common.Transformer(common.ModelConfig(9, 16, 32, 2, 2, model_type=kind))
    config = zero.Config(**settings | dict(stage=3, dtype="bfloat16", learning_rate=0.01))
    result = zero.train(config, model)
    assert result["after"]["loss"] < result["before"]["loss"]


@pytest.mark.parametrize(("kind", "dtype"), [("gpt2", "float32"), ("llama", "bfloat16")])
def test_gpt2_is_not_rounded_to_bf16_by_default(settings, kind, dtype):
    model = common.Transformer(common.ModelConfig(9, 16, 32, 2, 2, model_type=kind))
    result = zero.train(zero.Config(**settings | dict(dtype=None, max_steps=1)), model)
    assert result["config"]["dtype"] == dtype


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("stage", range(4))
def test_a_model_that_was_passed_in_comes_back_as_an_ordinary_trained_one(settings, stage, dtype):
    model, _ = pretrained.load(settings["model"])
    start = copy.deepcopy(model.state_dict())
    zero.train(zero.Config(**settings | dict(stage=stage, dtype=dtype)), model)
    saved, _ = pretrained.load(f"{settings['output_dir']}/model")
    saved.mixed_precision = model.mixed_precision
    assert not torch.equal(saved.lm_head.weight, start["lm_head.weight"])

    # Sample from both and train both further. The one from the disk has never met ZeRO.
    samples = []
    for one in model, saved:
        samples.append(common.generate(one, [[1, 2]], [0], [], max_new_tokens=6))
        optimizer = torch.optim.SGD(one.parameters(), lr=0.1)
        for _ in range(2):
            zero.Loss(one)([[1, 2, 3, 4]]).backward()
            optimizer.step()
    assert samples[0] == samples[1]
    torch.testing.assert_close(model.state_dict(), saved.state_dict())


def test_from_scratch_forgets_the_weights(settings):
    out = train(settings, from_scratch=True, max_steps=0, seed=1)
    old = pretrained.load(settings["model"])[0].lm_head.weight
    assert not torch.allclose(weights(out)["lm_head.weight"], old)


@pytest.mark.slow
def test_when_a_rank_dies_the_other_exits(settings):
    """With no torchrun to clean up after them."""
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
    env = os.environ | dict(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port))
    env |= dict(TORCHELASTIC_USE_AGENT_STORE="True", OMP_NUM_THREADS="1")
    command = [sys.executable, "zero.py", *flags(settings | dict(stage=3, max_steps=10**6))]
    first, second = (
        subprocess.Popen(command, cwd=ROOT, env=env | {"RANK": rank}, stderr=subprocess.PIPE)
        for rank in "01"
    )
    try:
        first.stderr.read(300)  # the progress bar is moving
        assert first.poll() is None
        second.kill()
        first.communicate(timeout=60)
        assert first.returncode > 0
    finally:
        first.kill()
        second.kill()


@pytest.mark.slow
def test_the_demo_starts_four_ranks_and_measures_each_stage(tmp_path):
    done = run_script("zero.py", dict(output_dir=tmp_path, eval_size=8), timeout=600)
    assert done.returncode == 0 and re.search(r"on one of 4 ranks", done.stdout), done.stderr
    stages = summary(tmp_path)["stages"]
    assert list(stages) == list("0123") and (tmp_path / "curves.png").exists()
    for last in stages.values():
        assert last["bytes/total"] == pytest.approx(last["bytes/formula"], rel=0.02)
        assert last["loss"] == pytest.approx(stages["0"]["loss"], rel=0.02)
    assert summary(tmp_path)["after"]["loss"] < summary(tmp_path)["before"]["loss"]


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="sends POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_the_demo_saves_on_a_signal_and_resumes_after_a_move(tmp_path, number):
    settings = dict(output_dir=tmp_path / "run", stage=3, max_steps=10**6, eval_size=4)
    command = [sys.executable, "zero.py", *flags(settings)]
    demo = subprocess.Popen(
        command, cwd=ROOT, stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    try:
        log = tmp_path / "run/stage-3/metrics.jsonl"
        while demo.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.1)
        os.killpg(demo.pid, number)  # as a terminal or a scheduler does
        assert f"--resume --output-dir {tmp_path / 'run'}\n" in demo.communicate(timeout=120)[1]
    finally:
        demo.kill()

    before = metrics(log.parent)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    more = dict(output_dir=moved, resume=True, max_steps=len(before) + 1)
    done = run_script("zero.py", more, timeout=300)
    assert f"after step {len(before)}" in done.stdout, done.stderr
    assert metrics(moved)[:-1] == before


@pytest.mark.slow
def test_a_mistake_in_the_demos_ranks_is_one_line(tmp_path):
    done = run_script("zero.py", dict(output_dir=tmp_path, learning_rate=1e30))
    assert done.stderr.endswith("error: the loss is not finite: try a lower learning rate\n")
    assert "Traceback" not in done.stderr
