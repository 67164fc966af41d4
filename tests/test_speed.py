"""The benchmark compares like with like. No test here looks at a time."""

import sys

import pytest

import common
from experiments.speed import timing
from experiments.speed.__main__ import main
from experiments.speed.shared import Work
from plumbing import files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads memory from /proc")


def test_a_step_without_the_tricks_has_the_same_loss_and_gradient(tiny, sums, tmp_path):
    output = tmp_path / "speed.json"
    main(Work("grpo", sums, ("ours", "plain@3"), tiny, group=4, tokens=5, steps=1, output=output))
    ours, plain = (files.read_json(output)[side][-1] for side in ("ours", "plain@3"))
    assert ours["figures"] == pytest.approx(plain["figures"], abs=1e-5)
    assert ours["figures"]["grad_norm"] > 0 and ours["flops"] > 0


def test_sides_that_disagree_are_refused():
    results = {side: [{"figures": {"loss": loss}}] for side, loss in dict(a=1.0, b=1.1).items()}
    with pytest.raises(common.UserError, match="loss is 1.0 for a, but 1.1 for b"):
        timing.require_agreement(results, 1e-3)
