"""GRPO's equations and its rule reward, against hand calculations."""

import copy
import math
import random

import pytest
import torch
from helpers import gradients, plain_logps
from torch import tensor
from torch.testing import assert_close

import common
import grpo
from plumbing import pretrained


def example():
    """Ratios 1.5, 1 and 0.5 with A = 1, then 1.25 with A = -2. Only the first has u = 2, not 1."""
    logps = tensor([[0.3, 0.2, 0.1], [0.25, 0.9, 0.9]]).log().requires_grad_()
    old = tensor([[0.2, 0.2, 0.2], [0.2, 0.1, 0.1]]).log()
    ref = tensor([[0.6, 0.2, 0.1], [0.25, 0.1, 0.1]]).log()
    return logps, old, ref, tensor([[1.0] * 3, [-2.0] * 3]), tensor([[1, 1, 1], [1, 0, 0]])


KL = 2 - math.log(2) - 1


@pytest.mark.parametrize(
    ("loss_type", "top", "first", "second"),
    [("grpo", 1.2, 1 / 6, 1 / 2), ("dr_grpo", 1.2, 1 / 20, 1 / 20), ("dapo", 1.28, 1 / 4, 1 / 4)],
)
def test_loss_and_gradient_by_hand(loss_type, top, first, second):
    logps, *rest = example()
    options = dict(beta=0.1, epsilon=0.2, loss_type=loss_type, max_completion_length=10)
    loss, metrics = grpo.grpo_loss(logps, *rest, **options)
    assert loss.item() == pytest.approx(-first * (top + 1 + 0.5 - 0.1 * KL) + second * 2.5)
    loss.backward()
    # The clipped token keeps only the KL's gradient, beta * (1 - u).
    expected = [[-0.1 * first, -first, -0.5 * first], [2.5 * second, 0, 0]]
    assert_close(logps.grad, tensor(expected))
    by_hand = {"kl": KL / 4, "clip_ratio": 1 / 4, "entropy": -math.log(0.2)}
    assert {key: value.item() for key, value in metrics.items()} == pytest.approx(by_hand)


def test_a_falling_ratio_is_clipped_only_for_a_negative_advantage():
    logps, zero = tensor([[0.5, 0.5]]).log().requires_grad_(), torch.zeros(1, 2)
    loss, _ = grpo.grpo_loss(logps, zero, zero, tensor([[-1, 1]]), zero == 0, beta=0, epsilon=0.2)
    loss.backward()
    assert loss.item() == pytest.approx((0.8 - 0.5) / 2)
    assert_close(logps.grad, tensor([[0, -0.25]]))


@pytest.mark.parametrize("micro_batch_size", [1, 3, 4])
@pytest.mark.parametrize("loss_type", ["grpo", "dr_grpo", "dapo"])
def test_an_update_has_the_gradient_of_equation_20(tiny, monkeypatch, loss_type, micro_batch_size):
    policy, _ = pretrained.load(tiny)
    reference = copy.deepcopy(policy).requires_grad_(False)
    reference.lm_head.weight.mul_(0.5)
    drawn = [
        ([1, 2], [3], 1.0),
        ([1, 2], [4, 5, 6], 0.0),
        ([7], [1, 1], 3.0),
        ([7], [2, 0, 2], 7.0),
    ]
    samples = [grpo.Sample({"prompt_ids": p}, c, "", reward) for p, c, reward in drawn]
    advantages = (
        [0.5, -0.5, -2, 2] if loss_type == "dr_grpo" else [x / 2**0.5 for x in (1, -1, -1, 1)]
    )

    objective = 0
    for (prompt, completion, _), advantage in zip(drawn, advantages, strict=True):
        logps = plain_logps(policy, prompt, completion, 0.8)
        u = (plain_logps(reference, prompt, completion, 0.8) - logps).exp().detach()
        divisor = {"grpo": 4 * len(completion), "dr_grpo": 4 * 5, "dapo": 9}[loss_type]
        objective += ((advantage + 0.3 * (u - 1)) * logps).sum() / divisor  # Eq. 21's coefficient

    monkeypatch.setattr(common, "take_step", lambda *_: {})
    config = grpo.Config(num_generations=2, beta=0.3, temperature=0.8, max_completion_length=5)
    config.loss_type, config.micro_batch_size = loss_type, micro_batch_size
    groups = [grpo.with_advantages(group, None, config) for group in grpo.groups_of(samples, 2)]
    grpo.update_policy(policy, reference, None, 0, grpo.flat(groups), config)
    assert_close([p.grad for p in policy.parameters()], list(gradients(policy, -objective)))


def test_kl_is_finite_however_far_the_models_differ():
    def kl_loss(gaps, mask):
        logps = torch.zeros(1, len(gaps), requires_grad=True)
        inputs = logps, logps, tensor([gaps]), 0 * logps.detach(), tensor([mask])
        loss, _ = grpo.grpo_loss(*inputs, beta=1, epsilon=0.2)
        loss.backward()
        assert logps.grad.isfinite().all()
        return loss.item()

    assert kl_loss([0.0], [True]) == 0
    assert kl_loss([1.0], [True]) == pytest.approx(0.71828, abs=1e-5)
    assert kl_loss([1.0, 100.0, math.inf], [True, False, False]) == kl_loss([1.0], [True])
    assert 1e6 < kl_loss([100.0], [True]) < math.inf


def test_advantages_are_relative_to_each_group():
    advantages = grpo.group_advantages(tensor([[1, 0, 0, 0], [11, 10, 10, 10]]))
    assert_close(advantages, tensor([[1.5, -0.5, -0.5, -0.5]] * 2))
    assert grpo.group_advantages(torch.full((1, 7), 0.35)).tolist() == [[0] * 7]
    assert grpo.group_advantages(tensor([[4.0, 0.0]]), scale=False).tolist() == [[2, -2]]
    with pytest.raises(ValueError, match="at least 2"):
        grpo.group_advantages(torch.ones(3, 1))


def test_process_advantages_by_hand():
    # The pooled rewards 1, 0, 0, 0 normalise to 1.5, -0.5, -0.5, -0.5.
    first, second = grpo.process_advantages([[1, 0, 0], [0]], [[1, 2, 4], [1]])
    assert_close(first, tensor([0.5, 0.5, -1, -0.5, -0.5]))
    assert_close(second, tensor([-0.5, -0.5]))


def test_step_reward_checks_each_line():
    completions = ["1+2=3\n3+4=7\n#### 7", "1+2=4\n4+4=8\n#### 7", "#### 7", "1+2=3\n3+4=7\n\n"]
    rewards = grpo.step_reward(completions, [completions[0]] * 4, cut_off=[False] * 4)
    assert rewards == [[1, 1, 1], [0, 0, 1], [1], [1, 1, 0, 0]]


def test_the_reward_model_learns_and_replays_a_tenth(tiny):
    model, seen = grpo.RewardModel(pretrained.load(tiny)[0]), []
    problem = {"prompt_ids": [1]}
    new = [grpo.Sample(problem, [2] * (i % 3) + [3 + i % 2], "", i % 2) for i in range(450)]
    past = [([5], [6], 0.5)] * 200
    hook = model.register_forward_pre_hook(lambda _, args: seen.extend(args[0]))
    config = grpo.Config(batch_size=5, num_generations=2, micro_batch_size=4, learning_rate=0.02)
    model.fit(new, past, config)
    hook.remove()
    assert (len(seen), seen.count([5]), len(past)) == (500, 50, 650)
    scores = [s.reward for s in grpo.flat(model.rescore([new[:6]], config))]
    assert scores == pytest.approx([0, 1, 0, 1, 0, 1], abs=0.2)
    assert scores == pytest.approx([model([[1]], [s.completion]).item() for s in new[:6]], abs=1e-5)


RIGHT = [
    ("$18.00", "18"),
    ("It is 1,000.", "1000"),
    (r"\boxed{\frac{3}{4}}", "0.75"),
    (r"\boxed{1} no, \boxed{\dfrac 34} of 5", "3/4"),
    (r"so $\frac{1}{2}$.", ".5"),
    ("3 + 4 = 7\n#### 7 apples a day\n12", "She has 3 + 4 = <<3+4=7>>7.\n#### 7"),
    ("#### The answer is 1,234", "2 more\nA: 1234"),
    ("She lost -$5", "-5"),
    ("\N{MINUS SIGN}5", -5),
    (r"\boxed{18}", ["18"]),
    ("25", "025"),
    (r"\boxed{10000}", "10{,}000"),
    (r"\boxed{\$3,\!250}", r"Thus $\boxed{3250}$."),
    (r"\boxed{120^{\circ}}", r"120^\circ"),
    (r"\boxed{25\%}", "25"),
    (r"\boxed{12 \text{ cm}^2}", "12 square units"),
    (r"\boxed{x = 5}", "5"),
    (r"\boxed{-1\frac{9}{10}}", "-1.9"),
    (r"\boxed{1 1/2}", "1.5"),
    (r"\boxed{(3,\frac{\pi}2)}", r"\left( 3, \frac{\pi}{2} \right)"),
    (r"\boxed{2\sqrt5 + x^2}", r"2 \sqrt{5}+x^{2}"),
    (r"\boxed{\dfrac{\sqrt{21}}{5}}", r"\frac{\sqrt{21}}5"),
    (r"\boxed{C}", r"\text{(C)}"),
    ("#### 0", 0),
    ("#### Step 3: add them up\nThat makes 18.", "18"),
]
WRONG = [
    ("-5", "5"),
    ("pages 2-5", "5"),
    (r"\boxed{18}", ["18", "19"]),
    (r"\boxed{\frac{3}{4}}", r"\frac{3}{5}"),
    (r"\frac{1}{12}", r"\frac{11}{2}"),
    (r"\boxed{4t}", "4"),
    (r"\boxed{7\pi}", "7"),
    (r"\boxed{1,2}", "12"),
    (r"\boxed{3 \text{ or } 4}", "3"),
    (r"\boxed{2^{10}}", "210"),
    (r"\boxed{0.333}", "1/3"),
    (r"\boxed{2} and 18", "18"),
    (r"\boxed{1+1}", "2"),
    (r"\boxed{18", "18"),
    ("18 or 19", "18"),
    ("1/0", "1"),
    ("", ""),
    (r"\boxed{}", None),
]


@pytest.mark.parametrize(("completion", "gold"), RIGHT + WRONG)
def test_answers_are_compared_as_values(completion, gold):
    expected = (completion, gold) in RIGHT
    assert grpo.accuracy_reward([completion], answer=[gold], other=[1]) == [float(expected)]


@pytest.mark.slow
def test_no_completion_makes_the_grader_raise_or_hang():
    bits = [r"\boxed{", "}", "{", "####", r"\frac", "9" * 150, "0", "/", ",", ".", "-", "e", " "]
    bits += ["\n", r"\text{", "٣", "²", "\ud800", "9**9**9", "1e999999999", "$", "_"]
    rng = random.Random(0)
    texts = ["".join(rng.choices(bits, k=rng.randint(1, 8))) for _ in range(5000)]
    texts += [r"\boxed{" + text + "}" for text in texts]
    # A pattern that backtracked over these would not finish within any test run.
    floods = [bit * (300_000 // len(bit)) for bit in [*bits, "1,", "1,000", "ab ", r"\frac{1"]]
    texts += floods + ["#### " + flood for flood in floods]
    assert set(grpo.accuracy_reward(texts, ["-12345"] * len(texts))) == {0.0}


def test_the_policy_may_stand_in_for_the_old_one():
    """The ratio is then 1, and its gradient must not cancel: it is the policy gradient, -A / T."""
    logps, ones = torch.tensor([[-1.0, -2.0]], requires_grad=True), torch.ones(1, 2)
    loss, _ = grpo.grpo_loss(logps, logps, logps, 3 * ones, ones, beta=0.04, epsilon=0.2)
    assert torch.autograd.grad(loss, logps)[0].tolist() == [[-1.5, -1.5]]
