"""Checks that need several ranks. test_zero.py starts this file under torchrun."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import common
import zero

# A large eps keeps Adam sensitive to the gradient's scale, and calm where the gradient is 0.
ADAM = partial(torch.optim.AdamW, lr=0.01, eps=1e-3, weight_decay=0.1)
close = partial(torch.testing.assert_close, atol=2e-6, rtol=1e-4)


class Awkward(nn.Module):
    """Odd sizes, a block used twice, an in-place activation, and both kinds of checkpoint."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 7)
        self.layers = nn.ModuleList(nn.Linear(7, 7) for _ in range(5))
        self.layers[1].requires_grad_(False)
        self.layers[2].bias.requires_grad_(False)

    def forward(self, ids):
        a, b, c, d, e = self.layers
        x = a(a(self.embed(ids))).relu_()
        x = checkpoint(lambda x: c(b(x).tanh()), x, use_reentrant=False)
        return e(checkpoint(d, x, use_reentrant=True))


def ours(checkpointing=False, kind="llama"):
    model = common.Transformer(common.ModelConfig(11, 12, 19, 3, 2, model_type=kind))
    model.gradient_checkpointing = checkpointing
    model.layers[1].requires_grad_(False)
    return zero.Loss(model), lambda m, ids: m(ids.tolist()), lambda m: m.model.layers


def mlp():
    model = nn.Sequential(nn.Linear(5, 13), nn.Tanh(), nn.Linear(13, 3))
    return model, lambda m, ids: m(ids.float()).square().mean(), list


def awkward():
    return Awkward(), lambda m, ids: m(ids).square().mean(), lambda m: m.layers


def theirs():
    import transformers

    sizes = dict(hidden_size=12, intermediate_size=19, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.LlamaConfig(vocab_size=11, tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(config)
    return model, lambda m, ids: m(ids, labels=ids).loss, lambda m: m.model.layers


def every_stage_is_one_process_adamw(make):
    torch.manual_seed(0)
    start, loss_of, blocks_of = make()
    batches = torch.randint(11, (3, 2, RANKS, 2, 5))  # steps, micro-batches, ranks, rows, tokens
    plain, expected = copy.deepcopy(start), []
    optimizer = ADAM(plain.parameters())
    for batch in batches:
        loss = loss_of(plain, batch.flatten(0, 2))
        loss.backward()
        expected.append([loss.item(), nn.utils.clip_grad_norm_(plain.parameters(), 0.2).item()])
        optimizer.step()
        optimizer.zero_grad()
    assert expected[0][1] > 0.2  # so clipping acts

    for stage in range(4):
        model, found = copy.deepcopy(start), []
        for p in model.parameters():
            p.data += RANK  # rank 0's weights must win
        sharded = zero.ZeRO(model, ADAM, stage, blocks_of(model), bucket_size=400)
        for batch in batches:
            total = torch.zeros(())
            for micro in batch:
                loss = loss_of(model, micro[RANK]) / len(batch)
                sharded.backward(loss)
                total += loss.detach() / RANKS
            dist.all_reduce(total)
            found.append([total.item(), sharded.step(max_norm=0.2)])
        close(found, expected)
        if weights := sharded.full_state_dict():
            close(weights, dict(plain.state_dict()))
            frozen = [(k, p) for k, p in start.named_parameters() if not p.requires_grad]
            assert all(torch.equal(weights[name], p) for name, p in frozen)

        # Every rank is left with an ordinary model, which no longer waits for the others.
        sharded.unshard()
        plain.zero_grad()
        for _ in range(1 + RANK):
            for one in model, plain:
                loss_of(one, batches[0, 0, 0]).backward()
        close(model.state_dict(), plain.state_dict())
        for p, q in zip(model.parameters(), plain.parameters(), strict=True):
            close(p.grad, q.grad, atol=1e-4)


class Line(nn.Module):
    """Its gradient is its input."""

    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x):
        return (self.weight * x).sum()


def by_hand(stage):
    def run(size, make_optimizer, steps, max_norm=float("inf"), **more):
        sharded = zero.ZeRO(Line(size), make_optimizer, stage, **more)
        for inputs in steps:
            for x in inputs:
                sharded.backward(sharded.model(torch.tensor(x)))
            norm = sharded.step(max_norm)
        weights = [sharded.full_state_dict()]
        dist.broadcast_object_list(weights)
        return norm, weights[0]["weight"].tolist()

    sgd = partial(torch.optim.SGD, lr=1)
    assert run(3, sgd, [[1.0, 3.0]])[1] == [-3, -3, -3]  # accumulated, with a padded slice
    close(run(2, sgd, [[[3.0, 4.0]]], max_norm=1), (5.0, [0.4, 0.2]))
    adam = partial(torch.optim.Adam, lr=1e-4)  # in bf16 alone, the weight would stay at 1
    close(run(1, adam, [[1.0]] * 100, dtype=torch.bfloat16)[1], [0.99])


def bytes_held_and_sent(stage, dtype):
    model = nn.Sequential(*(nn.Linear(96, 96) for _ in range(6)))
    size, seen = sum(p.numel() for p in model.parameters()), []
    sharded = zero.ZeRO(model, ADAM, stage, model, dtype=dtype)

    def look(*_):
        seen.append(sharded.bytes_held())

    for layer in model:
        layer.register_forward_pre_hook(look)
        layer.weight.register_hook(look)
    for _ in range(2):
        sharded.ranks.bytes_sent = 0
        sharded.backward(model(torch.ones(1, 96, dtype=dtype)).sum())
        held = sharded.bytes_held()["total"]
        sharded.step()

    n = RANKS
    mixed = [16, 4 + 12 / n, 2 + 14 / n, 16 / n]
    formula = mixed if dtype == torch.bfloat16 else [16, 8 + 8 / n, 4 + 12 / n, 16 / n]
    assert held == pytest.approx(size * formula[stage], rel=0.001)
    whole = size * dtype.itemsize
    assert sharded.ranks.bytes_sent * n == (3 if stage == 3 else 2) * (n - 1) * whole
    if stage == 3:  # in the middle of forward and of backward, one layer of the six is gathered
        assert {moment["weights"] for moment in seen} == {whole // n + whole // 6}
    if stage >= 2:
        assert max(moment["gradients"] for moment in seen) <= whole / n + whole / 6


if __name__ == "__main__":
    dist.init_process_group("gloo")
    RANK, RANKS = dist.get_rank(), dist.get_world_size()
    for make in ours, partial(ours, True, "gpt2"), mlp, awkward:
        every_stage_is_one_process_adamw(make)
    if RANKS != 3:  # the slow tests only, since every rank must import transformers
        every_stage_is_one_process_adamw(theirs)
    for stage in range(4):
        by_hand(stage)
        for dtype in torch.float32, torch.bfloat16:
            bytes_held_and_sent(stage, dtype)
    dist.barrier()
    print("all checks ran")
