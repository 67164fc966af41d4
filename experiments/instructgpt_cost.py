"""The time and memory of a step of PPO, of GRPO and of DPO, on the same replies.

    python -m experiments.instructgpt_cost --data text.txt

The replies are cut from a text, so sampling, which only DPO is spared, is left out. PPO and GRPO
both ask a reward model: GRPO drops the value model, and DPO the reward model too.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import tyro

import common
import dpo
import grpo
import instructgpt
from common import Ids
from experiments.speed import timing
from plumbing import files, pretrained
from plumbing.data import sources

RATE = 1e-6


@dataclass
class Work:
    data: str
    model: str = "distilbert/distilgpt2"
    prompts: int = 2  # each has 4 replies
    tokens: int = 32  # of a prompt, and of a reply
    steps: int = 9
    output: Path = Path("docs/results/instructgpt_cost.json")


def prepare(work: Work) -> tuple[instructgpt.Models, list[Ids], list[Ids]]:
    policy, tokenizer = pretrained.load(work.model)
    ids = tokenizer.encode(sources.read_rows(work.data, ["text"], whole=True)[0]["text"])
    pieces = [ids[i * work.tokens :][: work.tokens] for i in range(5 * work.prompts)]
    prompts = [prompt for prompt in pieces[: work.prompts] for _ in range(4)]
    reference = copy.deepcopy(policy).requires_grad_(False)
    return (
        instructgpt.Models(tokenizer, policy, reference=reference),
        prompts,
        pieces[work.prompts :],
    )


def repeat(step: Callable[[], object], turn: timing.Turn) -> None:
    while True:
        step()
        turn()


def run_ppo(work: Work, size: int, turn: timing.Turn) -> None:
    models, prompts, replies = prepare(work)
    models.reward = instructgpt.RewardModel(copy.deepcopy(models.policy))
    models.value = copy.deepcopy(models.reward)
    optimizers = common.make_optimizer(models.policy), common.make_optimizer(models.value)
    config = instructgpt.Config(micro_batch_size=size, num_mini_batches=1, rm_learning_rate=RATE)
    rows = [instructgpt.Example(prompt, [], []) for prompt in prompts]

    def step() -> None:
        with patch.object(common, "generate", return_value=replies):
            episodes = instructgpt.rollout(models, rows, 1, config)
        instructgpt.ppo_step(models, optimizers, RATE, episodes, [], config)

    repeat(step, turn)


def run_grpo(work: Work, size: int, turn: timing.Turn) -> None:
    models, prompts, replies = prepare(work)
    reward = grpo.RewardModel(models.policy)
    optimizer = common.make_optimizer(models.policy)
    config = grpo.Config(num_generations=4, micro_batch_size=size)
    pairs = zip(prompts, replies, strict=True)
    samples = [grpo.Sample({"prompt_ids": prompt}, reply, "", None) for prompt, reply in pairs]

    def step() -> None:
        groups = reward.rescore([samples], config)
        scored = grpo.flat([grpo.with_advantages(g, models.tokenizer, config) for g in groups])
        grpo.update_policy(models.policy, models.reference, optimizer, RATE, scored, config)

    repeat(step, turn)


def run_dpo(work: Work, size: int, turn: timing.Turn) -> None:
    models, prompts, replies = prepare(work)
    pairs = [dpo.Pair(prompts[i], replies[i], replies[i + 1], i) for i in range(0, len(prompts), 2)]
    optimizer = common.make_optimizer(models.policy)
    config = dpo.Config(beta=0.1, micro_batch_size=size // 2)

    def step() -> None:
        dpo.backward(models.policy, models.reference, pairs, {}, config)
        common.take_step(optimizer, RATE)

    repeat(step, turn)


def main(work: Work) -> None:
    runs = {"PPO": run_ppo, "GRPO": run_grpo, "DPO": run_dpo}
    sides: dict = {name: partial(run, work, 4 * work.prompts) for name, run in runs.items()}
    results = timing.take_turns(sides, work.steps)
    timing.tabulate(results)
    files.write_json(work.output, results)


if __name__ == "__main__":
    main(tyro.cli(Work, description=__doc__))
