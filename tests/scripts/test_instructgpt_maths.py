"""InstructGPT's losses, against hand calculations and plain loops."""

import copy
import math
from itertools import combinations

import pytest
import torch
import torch.nn.functional as F
from helpers import gradients, plain_logps
from torch.testing import assert_close

import common
import instructgpt
from instructgpt import Config, Example, Models, RewardModel
from plumbing import pretrained

NAN = math.nan


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def random_reward_model(body):
    torch.manual_seed(1)
    model = RewardModel(copy.deepcopy(body))
    torch.nn.init.normal_(model.head.weight)
    return model


def plain_values(model, prompt, reply):
    return model.head(model.body(torch.tensor([prompt + reply])))[0, len(prompt) - 1 :, 0]


def test_ranking_loss_and_its_gradient_by_hand():
    scores = torch.tensor([[2.0, 0.0, 1.0]], requires_grad=True)  # margins 2, 1 and -1
    loss, metrics = instructgpt.ranking_loss(scores)
    assert loss.item() == pytest.approx((0.126928 + 0.313262 + 1.313262) / 3)
    assert metrics["accuracy"].item() == pytest.approx(2 / 3)
    loss.backward()
    a, b, c = sigmoid(-2), sigmoid(-1), sigmoid(1)
    assert_close(scores.grad, torch.tensor([[-a - b, a - c, b + c]]) / 3)


def test_ties_and_padding_make_no_pair_and_each_prompt_weighs_the_same():
    scores = torch.tensor([[2.0, 0, 1], [0, 1, NAN], [5, 6, 7]], requires_grad=True)
    labels = torch.tensor([[1.0, 0, 0], [3, 2, NAN], [1, 1, 1]])
    loss, _ = instructgpt.ranking_loss(scores, labels=labels)
    assert loss.item() == pytest.approx(((0.126928 + 0.313262) / 2 + 1.313262) / 2)
    loss.backward()
    assert scores.grad[1, 2] == 0 and not scores.grad[2].any()


@pytest.mark.parametrize("micro_batch_size", [1, 2])
def test_one_pass_a_reply_equals_one_pass_a_pair(tiny, micro_batch_size):
    model = random_reward_model(pretrained.load(tiny)[0])
    rows = [
        Example([1, 2], [[3, 8], [0], [2, 2, 8], [1, 8]], [3.0, 2, 1, 0]),
        Example([4], [[1, 8], [2, 8]], [1.0, 0]),
        Example([0, 0, 5], [[5], [6, 8], [7, 7]], [2.0, 1, 0]),
    ]
    expected = 0
    for prompt, replies, _ in rows:
        pairs = list(combinations(replies, 2))
        for pair in pairs:
            better, worse = (plain_values(model, prompt, reply)[-1] for reply in pair)
            expected -= F.logsigmoid(better - worse) / len(pairs) / len(rows)
    found = instructgpt.learn_rankings(model, rows, Config(micro_batch_size=micro_batch_size))
    assert found["loss"] == pytest.approx(expected.item(), rel=1e-5)
    weights = [model.head.weight, model.body.embed_tokens.weight]
    assert_close([w.grad for w in weights], list(torch.autograd.grad(expected, weights)))


def test_the_reward_is_read_at_the_last_token_though_it_looks_like_padding(tiny):
    model = random_reward_model(pretrained.load(tiny)[0])
    batched = model([[5], [1]], [[0, 7, 0], [2, 2, 2, 2, 2]])[0]
    assert_close(batched, plain_values(model, [5], [0, 7, 0])[-1])


def test_token_rewards_by_hand():
    log_ratios, mask = torch.tensor([[1.0, -2, 99], [0, 0, 4]]), torch.tensor([[1, 1, 0], [1] * 3])
    rewards = instructgpt.token_rewards(torch.tensor([1.0, -1]), log_ratios, mask, beta=0.1)
    assert_close(rewards, torch.tensor([[-0.1, 1.2, 0], [0, 0, -1.4]]))


def test_gae_by_hand_reads_nothing_from_padding():
    rewards, values = torch.tensor([[0.0, 1, 7]]), torch.tensor([[0.5, 0.25, 99]])
    advantages, returns = instructgpt.gae(rewards, values, torch.tensor([[1, 1, 0]]), lam=0.95)
    assert_close(advantages, torch.tensor([[0.4625, 0.75, 0]]))
    assert_close(returns, torch.tensor([[0.9625, 1, 0]]))


def test_policy_loss_and_its_gradient_by_hand():
    logps = torch.tensor([1.5, 1.5, 0.5, 0.5]).log().requires_grad_()
    A = torch.tensor([1.0, -1, 2, -2])  # the first and the last have gone far enough
    loss, metrics = instructgpt.policy_loss(logps, torch.zeros(4), A, epsilon=0.2)
    assert loss.item() == pytest.approx(-(1.2 - 1.5 + 1 - 1.6) / 4)
    assert metrics["clip_ratio"] == 0.5
    assert_close(torch.autograd.grad(loss, logps)[0], torch.tensor([0, 1.5, -1, 0]) / 4)


def test_value_loss_and_its_gradient_by_hand():
    values = torch.tensor([0.5, -0.5, 0.1], requires_grad=True)
    loss = instructgpt.value_loss(values, torch.zeros(3), torch.ones(3), epsilon=0.2)
    assert loss.item() == pytest.approx((0.8**2 + 1.5**2 + 0.9**2) / 6)
    assert_close(torch.autograd.grad(loss, values)[0], torch.tensor([0, -1.5, -0.9]) / 3)


@pytest.fixture
def models(tiny):
    policy, tokenizer = pretrained.load(tiny)
    reference, reward = copy.deepcopy(policy), random_reward_model(policy)
    reference.lm_head.weight.data *= 0.5
    return Models(tokenizer, policy, reward, reference, copy.deepcopy(reward))


PROMPTS = [Example([i % 4, 4, 1][: 1 + i % 3], [], []) for i in range(6)]


def test_a_reply_that_never_ends_loses_the_penalty(models):
    config = Config(max_completion_length=6, micro_batch_size=1, missing_eos_penalty=3)
    episodes = instructgpt.rollout(models, PROMPTS * 2, 1, config)
    ended = [e.reply[-1] == 8 for e in episodes]
    assert any(ended) and not all(ended)
    for episode, has_ended in zip(episodes, ended, strict=True):
        reward = plain_values(models.reward, episode.prompt, episode.reply)[-1].item()
        assert episode.score == pytest.approx(reward - 3 * (not has_ended), abs=1e-4)


@pytest.mark.parametrize(("gamma", "micro_batch_size"), [(0, 6), (1, 1), (2, 4)])
def test_a_step_has_eq_2s_gradient(models, monkeypatch, gamma, micro_batch_size):
    config = Config(max_completion_length=6, micro_batch_size=micro_batch_size, temperature=0.7)
    config.ptx_coef, config.num_mini_batches, config.beta = gamma, 1, 0.3
    episodes = instructgpt.rollout(models, PROMPTS, 1, config)
    texts = [Example([1], [[2, 3, 4]], []), Example([3], [[5]], [])]

    logps, advantages, errors = [], [], []
    for prompt, reply, score, *_ in episodes:
        logps.append(plain_logps(models.policy, prompt, reply, 0.7))
        R = (-0.3 * (logps[-1] - plain_logps(models.reference, prompt, reply, 0.7))).tolist()
        R[-1] += score
        values = plain_values(models.value, prompt, reply)[:-1]
        V = [*values.tolist(), 0]
        deltas = [R[t] + V[t + 1] - V[t] for t in range(len(R))]
        A = [sum(0.95**k * delta for k, delta in enumerate(deltas[t:])) for t in range(len(R))]
        advantages += A
        errors.append(values - (values.detach() + torch.tensor(A)))
    A = torch.tensor(advantages)
    ppo = -((A - A.mean()) / A.std(correction=0) * torch.cat(logps)).mean()
    ptx = -torch.cat([plain_logps(models.policy, t.prompt, t.replies[0]) for t in texts]).mean()
    expected = gradients(models.policy, ppo + gamma * ptx)
    [head] = torch.autograd.grad(torch.cat(errors).square().mean() / 2, models.value.head.weight)

    steps = []
    monkeypatch.setattr(common, "take_step", lambda *step: steps.append(step) or {})
    config.rm_learning_rate = 0.2
    record = instructgpt.ppo_step(models, ("policy", "value"), 0.1, episodes, texts, config)
    assert steps == [("policy", 0.1), ("value", 0.2)] and record["clip_ratio"] == 0
    assert_close(tuple(p.grad for p in models.policy.parameters()), expected, atol=1e-5, rtol=1e-4)
    assert_close(models.value.head.weight.grad, head, atol=1e-4, rtol=1e-4)
    assert all(p.grad is None for m in (models.reference, models.reward) for p in m.parameters())


@pytest.mark.parametrize(
    ("reply", "score"),
    [(" a i", 1), (" a", 0.5), (" a a", 0.25), (" a e", 0.25), (" a i o", 0.75), (" 1 B", -0.5)],
)
def test_the_toys_judge(reply, score):
    assert instructgpt.judge("list 2 vowels, not e:", reply) == score
