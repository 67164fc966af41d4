"""DPO's and TDPO's equations, against hand calculations, a plain computation and TRL."""

import ast
import copy
import math

import pytest
import torch
from helpers import ROOT, gradients, plain_logps
from torch import tensor
from torch.testing import assert_close

import common
import dpo
import tdpo
from plumbing import pretrained

PAIRS = [
    dpo.Pair([1, 2, 3], [4, 8], [5, 6, 0, 8], row=1),
    dpo.Pair([7], [0, 1, 2, 3, 8], [8], row=2),
    dpo.Pair([1, 2, 3], [4, 4, 8], [4, 8], row=3),
]


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def leaves(*rows):
    return [tensor(row, requires_grad=True) for row in rows]


@pytest.fixture
def models(tiny):
    policy, _ = pretrained.load(tiny)
    reference = copy.deepcopy(policy).requires_grad_(False)
    reference.lm_head.weight.mul_(0.5)
    return policy, reference


def test_dpo_loss_and_gradient_by_hand():
    inputs = leaves([-1.0, -5.0], [-4.0, -2.0], [-2.0, -3.0], [-3.0, -3.0])  # h = 2 and -3
    loss, metrics = dpo.dpo_loss(*inputs, beta=0.1)
    assert loss.item() == pytest.approx((0.5981 + 0.8544) / 2, abs=1e-4)
    loss.backward()
    weights = 0.1 * tensor([sigmoid(-0.2), sigmoid(0.3)]) / 2  # Sec. 4: how wrong each pair is
    assert_close([x.grad for x in inputs], [-weights, weights, None, None])
    assert [x.item() for x in metrics.values()] == pytest.approx([-0.05, 0, -0.05, 0.5], abs=1e-7)


@pytest.mark.parametrize(
    ("variant", "alpha", "value", "logit", "kl_slopes"),
    [(1, 0.5, 0.6444, 0.1, [-1, 1]), (2, 0.5, 0.6210, 0.15, [0, 0.5]), (2, 0, 0.5981, 0.2, [0, 0])],
)
def test_tdpo_loss_and_gradient_by_hand(variant, alpha, value, logit, kl_slopes):
    inputs = leaves([1.5], [-0.5], [0.5], [1.5])
    loss, _ = tdpo.tdpo_loss(*inputs, beta=0.1, alpha=alpha, variant=variant)
    assert loss.item() == pytest.approx(value, abs=1e-4)
    slopes = torch.autograd.grad(loss, inputs, materialize_grads=True)
    assert_close(torch.cat(slopes), 0.1 * sigmoid(-logit) * tensor([-1.0, 1.0, *kl_slopes]))


def test_the_authors_accuracy_counts_the_kl():
    _, metrics = tdpo.tdpo_loss(*leaves([1.0], [0.0], [0.0], [2.0]), beta=0.1)
    assert (metrics["rewards/accuracies"], metrics["rewards/accuracies_with_kl"]) == (1, 0)


def test_sequential_kl_points_from_the_reference_and_sums_over_the_reply():
    logits = tensor([[[0.9, 0.1]] * 3]).log().requires_grad_()
    kl = tdpo.sequential_kl(logits, torch.zeros(1, 3, 2), tensor([[1, 0, 1]]))
    assert kl.tolist() == pytest.approx([2 * 0.5108], abs=1e-4)  # the other way round is 0.3681
    kl.backward()
    assert_close(logits.grad, tensor([[[0.4, -0.4], [0, 0], [0.4, -0.4]]]))  # pi - pi_ref
    far = tdpo.sequential_kl(torch.zeros(1, 1, 2), tensor([[[0.0, -200]]]), torch.ones(1, 1))
    assert far.item() == pytest.approx(math.log(2))


def plain_scores(policy, reference, prompt, reply):
    ids = tensor([prompt + reply])
    own, ref = (m.logits(m(ids))[0, len(prompt) - 1 : -1] for m in (policy, reference))
    kl = torch.distributions.kl_divergence(
        torch.distributions.Categorical(logits=ref), torch.distributions.Categorical(logits=own)
    )
    logps, ref_logps = (plain_logps(m, prompt, reply).sum() for m in (policy, reference))
    return logps - ref_logps, kl.sum()


@pytest.mark.parametrize("micro_batch_size", [1, 2, 3])
@pytest.mark.parametrize("method", ["dpo", "alpha 0", "tdpo1", "tdpo2"])
def test_a_batch_has_the_plain_loss_and_gradient(models, method, micro_batch_size):
    policy, reference = models
    expected = 0
    for prompt, *replies, _ in PAIRS:
        (w, w_kl), (lose, l_kl) = (plain_scores(*models, prompt, reply) for reply in replies)
        delta = {"tdpo1": l_kl - w_kl, "tdpo2": 0.5 * (l_kl - w_kl.detach())}.get(method, 0)
        expected -= torch.sigmoid(0.3 * (w - lose - delta)).log() / len(PAIRS)

    config = tdpo.Config(beta=0.3, micro_batch_size=micro_batch_size)
    config.variant, config.alpha = (1 if method == "tdpo1" else 2), 0.5 * (method != "alpha 0")
    if method == "dpo":
        record = dpo.backward(policy, reference, PAIRS, {}, config)
    else:
        record = tdpo.backward(policy, reference, PAIRS, config)
    assert record["loss"] == pytest.approx(expected.item(), abs=1e-6)
    assert_close([p.grad for p in policy.parameters()], list(gradients(policy, expected)))


def test_logits_are_never_kept_for_backward():
    torch.manual_seed(0)
    head, ref_head = torch.nn.Linear(4, 1000), torch.nn.Linear(4, 1000)
    states, ref_states = torch.randn(2, 20, 4, requires_grad=True), torch.randn(2, 20, 4)
    targets = torch.randint(1000, (2, 20))
    targets[0, 7:] = -1
    logits, ref_logits, mask = head(states), ref_head(ref_states), targets >= 0
    logratio = (logits.log_softmax(-1) - ref_logits.log_softmax(-1)).gather(
        2, targets.relu()[..., None]
    )
    plain = (logratio[..., 0] * mask).sum(1), tdpo.sequential_kl(logits, ref_logits, mask)

    kept, rows = [], []
    head.register_forward_hook(lambda _, x, out: rows.append(len(out)))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        fast = tdpo.logratio_and_kl(states, ref_states, head, ref_head, targets, chunk_size=8)[:2]
    assert_close(fast, plain)
    slopes = [
        torch.autograd.grad(a.sum() + 2 * b.sum(), [states, head.weight]) for a, b in (fast, plain)
    ]
    assert_close(*slopes)
    assert kept and not any(1000 in shape for shape in kept)
    assert sorted(rows) == [3, 3] + [8] * 6  # each chunk once forward and once backward


def test_the_reference_scores_a_pair_once_for_all_epochs(models):
    policy, reference = models
    calls, known, config = [], {}, dpo.Config(beta=0.1, micro_batch_size=3)
    reference.register_forward_hook(lambda _, inputs, out: calls.append(inputs[0].numel()))
    first = dpo.backward(policy, reference, PAIRS, known, config)
    assert dpo.backward(policy, reference, PAIRS[::-1], known, config) == pytest.approx(first)
    assert calls == [4 + 11]  # two prompts, and six replies without their last tokens


def test_the_best_reward_at_a_kl_by_hand():
    # Moving a fair coin to 0.9 costs a KL of 0.3681, and nothing within that KL does better.
    ref_logps, rewards = tensor([[0.5, 0.5]]).log().double(), tensor([[1.0, 0.0]]).double()
    assert dpo.best_reward(ref_logps, rewards, 0.3681) == pytest.approx(0.9, abs=1e-4)
    assert dpo.true_rewards()[0, dpo.REPLIES.index("abaf")] == 2 + 1


def test_the_toy_lists_everything_that_its_model_can_say():
    model, rows, _ = dpo.make_toy(seed=0)
    replies = [dpo.LETTERS.encode(reply) for reply in dpo.REPLIES]
    logps, _ = common.completion_logps(model, [[0]] * len(replies), replies)
    assert logps.sum(1).exp().sum().item() == pytest.approx(1, abs=1e-5)

    # Labels follow Bradley-Terry: a reply that is better by 1 wins sigmoid(1) of the time.
    rewards, index = dpo.true_rewards().tolist(), {r: i for i, r in enumerate(dpo.REPLIES)}
    gaps = []
    for row in rows:
        reward = rewards[dpo.QUESTIONS.index(row["prompt"])]
        gaps.append(reward[index[row["chosen"]]] - reward[index[row["rejected"]]])
    assert gaps.count(1) / (gaps.count(1) + gaps.count(-1)) == pytest.approx(sigmoid(1), abs=0.02)


def test_evaluation_gives_each_pairs_plain_figures(models):
    config = tdpo.Config(beta=0.3)
    for script in dpo, tdpo:
        rows = script.figures_by_pair(*models, PAIRS, config)
        for row, (prompt, *replies, _) in zip(rows, PAIRS, strict=True):
            for side, reply in zip(["chosen", "rejected"], replies, strict=True):
                logratio, kl = plain_scores(*models, prompt, reply)
                found = row[f"rewards/{side}"], row[f"sequential_kl/{side}"]
                assert found == pytest.approx((0.3 * logratio.item(), kl.item()), abs=1e-5)


def definitions(script):
    """The source of each function and class, with the script's own name made DPO's."""
    source = (ROOT / f"{script}.py").read_text("utf-8").replace("tdpo", "dpo")
    named = [node for node in ast.parse(source).body if hasattr(node, "name")]
    return {node.name: ast.get_source_segment(source, node) for node in named}


def test_the_twins_differ_only_where_the_papers_do():
    first, second = definitions("dpo"), definitions("tdpo")
    differing = {name for name in first | second if first.get(name) != second.get(name)}
    loss = {"Config", "dpo_loss", "pair_loss", "figures_by_pair"}
    scoring = {"pair_logps", "score", "logratio_and_kl", "sequential_kl"}
    cache = {"dpo", "backward", "score_new_pairs", "key_of"}  # TDPO's loss cannot use one
    assert differing == loss | scoring | cache


@pytest.mark.slow
def test_real_checkpoint_has_trls_log_probs_and_loss(tmp_path):
    import datasets
    import transformers
    import trl

    names = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
    (policy, tokenizer), (reference, _) = map(pretrained.load, names)
    rows = [
        {"prompt": "The capital of France is", "chosen": " Paris.", "rejected": " a big city."},
        {"prompt": "Q: Is ice cold?\nA:", "chosen": " Yes, below 0 degrees.", "rejected": " No"},
    ]
    config = trl.DPOConfig(tmp_path, beta=0.1, bf16=False, use_cpu=True, report_to="none")
    load = transformers.AutoModelForCausalLM.from_pretrained
    theirs = [load(name, dtype=torch.float32) for name in names]
    for row in rows:
        data = datasets.Dataset.from_list([row])
        trainer = trl.DPOTrainer(*theirs, config, train_dataset=data, eval_dataset=data)
        trainer.evaluate()
        replies = [
            tokenizer.encode(row[side]) + tokenizer.stop_ids[:1] for side in ("chosen", "rejected")
        ]
        pair = dpo.Pair(tokenizer.encode_prompt(row["prompt"]), *replies)
        ours = dpo.backward(policy, reference, [pair], {}, dpo.Config(beta=0.1, micro_batch_size=1))
        for key, value in ours.items():
            expected = trainer.state.log_history[-1][f"eval_{key}"]
            assert value == pytest.approx(expected, rel=1e-5, abs=5e-5), key
