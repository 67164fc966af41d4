"""RLOO: REINFORCE, with the other samples' mean reward as each one's baseline (arXiv:2402.14740).

A ninth paper, which uses only what docs/contributing.md describes.
"""

import sys
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch

import common
from common import Code, Free, Positive, Rate


@dataclass(kw_only=True)
class Config(common.Flags):
    """Train a language model with RLOO."""

    k: int = 4  # samples per prompt
    beta: float = 0.0  # weight of the KL penalty, which is part of the reward
    stop_reward: float = 0.5  # added for a completion that ends by itself
    reward: Code[str] = "sevens"  # FILE.py:FUNCTION
    max_steps: Free[int] | None = None  # 0 only evaluates
    learning_rate: Rate | None = None  # constant
    batch_size: Positive[int] = 8  # prompts per step, over all ranks
    micro_batch_size: Free[Positive[int]] = 2  # prompts in one forward pass
    max_completion_length: Positive[int] = 4  # tokens

    def check(self):
        common.require(self.k > 1, "--k must be 2 or more, to leave one out")


DEFAULTS = {"max_steps": (20, 5, 500), "learning_rate": (1e-2, 1e-5, 1e-6), "eval_size": (8, 8, 99)}


def rloo_loss(logps, rewards):
    """Each is (prompts, k), and `logps` are sums over a completion's tokens."""
    k = rewards.size(1)
    baselines = (rewards.sum(1, keepdim=True) - rewards) / (k - 1)
    loss = -((rewards - baselines) * logps).mean()
    return loss, {"loss": loss.detach(), "reward": rewards.mean()}


def rloo(policy, tokenizer, problems, held_out, reward, config, run):
    config = run.configure(config, DEFAULTS, policy)
    run.place(policy)
    reference = common.copy_of(policy).requires_grad_(False)
    optimizer = common.make_optimizer(policy)
    run.track(policy=policy, optimizer=optimizer, reference=reference)
    k = config.k
    stop_ids = tokenizer.stop_ids

    def rollout(rows, step):
        """For each row: its prompt, its k completions, and their rewards."""

        def sample(chunk):
            prompts = [rows[i]["prompt_ids"] for i in chunk]
            seeds = [(config.seed, step, i) for i in chunk]
            limit = config.max_completion_length
            return common.generate(policy, prompts, seeds, stop_ids, limit, samples=k)

        completions = common.share_out(sample, range(len(rows)), config.micro_batch_size)
        texts = [tokenizer.decode(ids) for ids in completions]
        repeated = [row for row in rows for _ in range(k)]
        scores = common.call_reward(reward, repeated, texts, completion_ids=completions)
        stopped = torch.tensor([ids[-1] in stop_ids for ids in completions])
        rewards = (torch.tensor(scores) + config.stop_reward * stopped).view(-1, k)
        groups = [completions[start : start + k] for start in range(0, len(completions), k)]
        return list(zip([row["prompt_ids"] for row in rows], groups, rewards, strict=True))

    def logps_under(model, micro):
        prompts = [prompt for prompt, group, _ in micro for _ in group]
        completions = [ids for _, group, _ in micro for ids in group]
        logps, _ = common.completion_logps(model, prompts, completions)
        return logps.sum(1).view(-1, k)

    def evaluate():
        rewards = [rewards for *_, rewards in rollout(held_out[: config.eval_size], step=0)]
        return {"reward": torch.stack(rewards).mean().item()} if rewards else {}

    for step in run.steps(config.max_steps, evaluate, show=["reward"]):
        batch = rollout(common.batch_at(problems, step, config.batch_size, config.seed), step)
        parts = []
        for micro, share in common.micro_batches(batch, config.micro_batch_size):
            logps = logps_under(policy, micro)
            kl = logps.detach() - logps_under(reference, micro)
            rewards = torch.stack([rewards for *_, rewards in micro]).to(logps.device)
            loss, metrics = rloo_loss(logps, rewards - config.beta * kl)
            (share * loss).backward()
            parts.append((share, metrics))
        run.log(common.mean_of(parts))
        run.log(common.take_step(optimizer, config.learning_rate))


DIGITS = common.Tokenizer(b"0123456789")


def sevens(completions, **_):
    return [text.count("7") for text in completions]


def make_toy(seed):
    torch.manual_seed(seed)
    model = common.Transformer(common.ModelConfig(DIGITS.vocab_size, 16, 32, 1, 2))
    return model, [{"prompt": str(number)} for number in range(100)]


def demo(config):
    policy, rows = make_toy(config.seed)
    rows = [row | {"prompt_ids": DIGITS.encode(row["prompt"])} for row in rows]
    run = common.Run()
    rloo(policy, DIGITS, *common.hold_out(rows), sevens, config, run)
    return run


def train(config, model=None):
    from plumbing import Job, data

    with Job("rloo", config) as job:
        if config.model is None:
            base, rows = job.write_toy(make_toy, DIGITS, ["base", "toy.jsonl"])
            config = replace(config, model=base, data=rows)
        policy, tokenizer = job.load(config.model, model)
        config = job.run.configure(config, DEFAULTS, policy)
        reward = job.load_reward(config.reward, {"sevens": sevens})
        room = config.max_completion_length
        problems, held_out = job.read(data.Problems, tokenizer, needs=None, room=room)
        rloo(policy, tokenizer, problems, held_out, reward, config, job.run)
        job.run.save_model(policy, tokenizer)
        return job.finish(["reward"])


if __name__ == "__main__":
    if find_spec("plumbing") and common.__name__ == "common":  # it needs common.py by that name
        import plumbing

        plumbing.launch(train, Config)
    elif sys.argv[1:]:
        sys.exit("Flags need papertrain's plumbing/. Without it, edit Config and run the demo.")
    else:  # this file was copied out with only common.py
        demo(Config())
