"""R1's rewards as tables, and its GRPO beside grpo.py's."""

import pytest
import torch
from torch.testing import assert_close

import grpo
import r1


@pytest.mark.parametrize(
    ("text", "reward"),
    [
        ("<think>a\nb</think>\n<answer>4</answer>", 1),
        (" <think></think><answer>4</answer>\n", 1),
        ("<think>a</think><think>b</think><answer>4</answer>", 0),
        ("<think>a</think><answer>4</answer><answer>5</answer>", 0),
        ("<think>a</think><answer>4</answer> Done.", 0),
        ("So <think>a</think><answer>4</answer>", 0),
        ("<think>a</think> so <answer>4</answer>", 0),
        ("<answer>4</answer><think>a</think>", 0),
        ("<think>a</think><answer> </answer>", 0),
        ("<think>a</think><answer>4", 0),
        ("2+2</think><answer>4</answer>", 0),
        ("", 0),
    ],
)
def test_format_reward(text, reward):
    assert r1.format_reward([text]) == [reward]


def test_a_prompt_may_open_the_reasoning():
    assert r1.format_reward(["2+2</think><answer>4</answer>"], prompts=["Q <think>\n"]) == [1]


@pytest.mark.parametrize(
    ("text", "gold", "reward"),
    [
        ("<think>5</think><answer>4</answer>", "4", 1),
        ("<think>\\boxed{4}</think><answer>5</answer>", "4", 0),
        ("<think>it is 4", "4", 0),
        ("<think>4</think>", "4", 0),
        ("<think>a</think> So it is 4.", "4", 1),
        ("<think>a</think><answer>She makes $18.00 a day.</answer>", "9 * 2\n#### 18", 1),
        ("<think>a</think><answer>\\frac{3}{4}</answer>", "0.75", 1),
        ("<think>a</think><answer>\\boxed{25}</answer>", "025", 1),
        ("<think>a</think><answer>-5</answer>", "5", 0),
        ("<think>a</think><answer>4</answer><answer>5</answer>", "4", 0),
        ("<think>a</think><answer></answer>", "", 0),
        ("The answer is 4", 4, 1),
        ("<think>a</think><answer>3x</answer>", "$3 x$", 1),
        ("<think>a</think><answer>3</answer>", "$3 x$", 0),
        ("<think>a</think><answer>9 and 3</answer>", "3 and 9", 1),
        ("<think>a</think><answer>9</answer>", "3 and 9", 0),
        ("<think>a</think><answer>5 million</answer>", "5", 0),
        ("<think>a</think><answer>36+10</answer>", "10", 0),
        ("<think>a</think><answer>All real numbers.</answer>", "all real numbers", 1),
    ],
)
def test_accuracy_reward(text, gold, reward):
    assert r1.accuracy_reward([text], [gold]) == [reward]


@pytest.mark.parametrize("reward", [r1.exact_reward, r1.accuracy_reward])
@pytest.mark.parametrize(
    ("text", "if_cut_off"),
    [
        ("<think>a</think><answer>4</answer>", 1),
        ("<think>a</think><answer>4</answer> And then", 1),
        ("<think>a</think><answer>4", 0),
        ("<think>a</think>4", 0),
        ("<answer>5</answer></think>4", 0),
    ],
)
def test_a_reply_that_was_cut_off_must_have_closed_its_answer(reward, text, if_cut_off):
    assert reward([text] * 2, ["4"] * 2, cut_off=[False, True]) == [1, if_cut_off]


@pytest.mark.parametrize(
    ("prompt", "reasoning", "reward"),
    [
        ("Add them", "First add the café's bills", 1),
        ("Add them", "First add 两个", 0.5),
        ("Add them", "First потом then then", 0.75),
        ("Сложи их", "First потом then then", 0.25),
        ("求 $x + yz$ 的值", "所以 $\\sin ab$ = x + \\alpha, 3.5!", 1),
        ("答えは", "まず計算 okay", 0.8),
        ("Add them", "angle θ is \\(длина\\)", 1),
        ("Add them", "costs $5 и еще $6", 1 / 3),
        ("Add them", "2 + 2 = 4", 1),
    ],
)
def test_language_reward(prompt, reasoning, reward):
    text = f"<think>{reasoning}</think><answer>ответ answer</answer>"
    assert r1.language_reward([text], [prompt]) == [pytest.approx(reward)]


def test_the_toys_general_reward():
    assert r1.echo_reward(["echo wxyz"] * 4, ["wxyz", "wxzz", "wxyzwxyz", ""]) == [1, 0.75, 0.5, 0]


@pytest.mark.parametrize("mask_type", [torch.bool, torch.int64, torch.float32])
def test_advantages_loss_and_gradient_are_grpos(mask_type):
    torch.manual_seed(0)
    rewards = torch.tensor([[1.0, 0, 2], [0.35] * 3])
    assert_close(A := r1.group_advantages(rewards), grpo.group_advantages(rewards))
    logps, old, ref = torch.randn(3, 6, 5).unbind()
    ref[0, 0] = 100
    lengths = torch.tensor([5, 1, 0, 2, 4, 5])  # one row is empty
    mask = (torch.arange(5) < lengths[:, None]).to(mask_type)
    inputs = logps.requires_grad_(), old, ref, A.view(6, 1).expand(6, 5), mask
    ours, theirs = (m.grpo_loss(*inputs, beta=0.1, epsilon=0.2) for m in (r1, grpo))
    assert_close((ours[0], ours[1]["kl"]), (theirs[0], theirs[1]["kl"]))
    assert_close(torch.autograd.grad(ours[0], logps), torch.autograd.grad(theirs[0], logps))


def test_the_first_update_is_the_policy_gradient_on_real_tokens_alone():
    logps = torch.tensor([[-1.0, -2.0, 0.0]], requires_grad=True)
    mask, A = torch.tensor([[True, True, False]]), torch.full((1, 3), 3.0)
    loss, _ = r1.grpo_loss(logps, logps, logps, A, mask, beta=0.04, epsilon=0.2)
    assert loss.item() == -3 and torch.autograd.grad(loss, logps)[0].tolist() == [[-1.5, -1.5, 0]]
