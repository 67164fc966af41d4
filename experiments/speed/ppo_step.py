"""A PPO step here and in TRL 0.24, for `experiments.speed`: one rollout, and one update on it.

The two weigh and clip their gradients differently, so only the first step's figures are compared.
"""

from pathlib import Path
from typing import Any

import torch

import instructgpt
from common import require
from experiments.speed import shared
from experiments.speed.shared import Work
from experiments.speed.timing import Turn
from plumbing import data, pretrained

USUAL = dict(model="HuggingFaceTB/SmolLM2-135M", rows=8, tokens=48)
USUAL |= dict(micro_batch_size=8, peer_micro_batch_size=8)  # 2 is slower for both
USUAL_ON_GPU = dict(rows=32, micro_batch_size=4, tokens=128)
MAX_LENGTH = 1024
BETA = 0.02
LEARNING_RATE = 1e-6


def write_reward_model(work: Work, folder: Path) -> str:
    """The model's own body, with a new head."""
    body, tokenizer = pretrained.load(work.model)
    head = instructgpt.RewardModel(body).head.state_dict()
    pretrained.save_reward_model(body, head, tokenizer, folder)
    return str(folder)


def ours(work: Work, folder: str, turn: Turn) -> None:
    shared.replay_ours(work, turn)
    shared.end_turns_with_steps(turn, "reward", "value_loss")
    config = instructgpt.Config(
        work.model,
        work.data,
        stage="ppo",
        reward_model=write_reward_model(work, Path(f"{folder}-reward")),
        beta=BETA,
        learning_rate=LEARNING_RATE,
        rm_learning_rate=LEARNING_RATE,
        warmup_steps=0,
        num_mini_batches=1,
        max_length=MAX_LENGTH,
        max_completion_length=work.tokens,
        missing_eos_penalty=0,
        output_dir=folder,
        **work.our_settings(),
    )
    instructgpt.train(config)


def peer(work: Work, folder: str, turn: Turn) -> None:
    import datasets
    import transformers
    import trl

    def load(kind: str, **settings: int) -> Any:
        auto = getattr(transformers, f"AutoModelFor{kind}")
        return auto.from_pretrained(work.model, dtype=torch.float32, **settings)

    require(trl.__version__ < "1", "this peer is TRL 0.24: see docs/speed.md")
    body, tokenizer = pretrained.load(work.model)
    reader = data.Examples(tokenizer, MAX_LENGTH, needs=None, room=work.tokens)
    prompts = [prompt for prompt, *_ in shared.in_our_order(reader.read(work.data).rows, work)]
    head = instructgpt.RewardModel(body).head.weight
    del body
    shared.replay_peer(work, turn)
    reward = load("SequenceClassification", num_labels=1)
    value = load("SequenceClassification", num_labels=1)
    reward.score.weight.data = head.data
    value.score.weight.data = head.data.clone()
    padder = transformers.AutoTokenizer.from_pretrained(work.model, padding_side="left")
    padder.pad_token = padder.eos_token
    config = trl.PPOConfig(
        folder,
        total_episodes=len(prompts),
        response_length=work.tokens,
        num_ppo_epochs=1,
        temperature=1.0,
        kl_coef=BETA,
        learning_rate=LEARNING_RATE,
        num_sample_generations=0,
        **work.trl_settings(work.rows),
    )

    def end_turn(**figures: float) -> None:
        if turn.is_warm_up:
            turn(**figures)
        else:
            turn()

    callback = shared.trl_callback(end_turn, reward="objective/scores", value_loss="loss/value_avg")
    table = datasets.Dataset.from_dict({"input_ids": prompts})
    models = load("CausalLM"), load("CausalLM"), reward
    trainer = trl.PPOTrainer(config, padder, *models, table, value, callbacks=[callback])
    collate = trainer.data_collator  # and in our order:
    trainer.dataloader = torch.utils.data.DataLoader(table, work.rows, collate_fn=collate)
    trainer.train()


SIDES = {"ours": ours, "peer": peer}
