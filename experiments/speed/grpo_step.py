"""A GRPO step here and in TRL, for `experiments.speed`: the same prompts, replies and objective."""

from typing import Any

import grpo
from common import Ids, Row
from experiments.speed import shared
from experiments.speed.shared import Work
from experiments.speed.timing import Turn
from plumbing.data import sources

USUAL = dict(model="HuggingFaceTB/SmolLM2-135M-Instruct", rows=2, group=8, tokens=64)
USUAL |= dict(micro_batch_size=4, peer_micro_batch_size=2)  # its 4 and 8 are no faster
USUAL_ON_GPU = dict(rows=16, micro_batch_size=16, tokens=128)


def reward(completion_ids: list[Ids], **_: Any) -> list[float]:
    """It differs within a group, so that there is a gradient to compare."""
    return [float(sum(ids) % 5) for ids in completion_ids]


def objective(work: Work) -> Row:
    sizes = dict(num_generations=work.group, max_completion_length=work.tokens)
    return sizes | dict(beta=0.04, learning_rate=1e-6, loss_type="grpo")


def ours(work: Work, folder: str, turn: Turn) -> None:
    shared.replay_ours(work, turn)
    shared.end_turns_with_steps(turn, "loss", "kl", "grad_norm")
    settings: Row = work.our_settings() | objective(work) | {"reward": f"{__file__}:reward"}
    grpo.train(grpo.Config(work.model, work.data, output_dir=folder, **settings))


def peer(work: Work, folder: str, turn: Turn) -> None:
    import datasets
    import trl

    shared.replay_peer(work, turn)
    rows = shared.in_our_order(sources.read_rows(work.data, []), work)
    chats = [{"prompt": [{"role": "user", "content": row["question"]}]} for row in rows]
    config = trl.GRPOConfig(
        folder,
        num_train_epochs=1,
        use_bias_correction_kl=False,
        shuffle_dataset=False,
        model_init_kwargs={"dtype": "float32"},
        **objective(work),
        **work.trl_settings(work.rows * work.group),
    )
    callback = shared.trl_callback(turn, loss="loss", kl="kl", grad_norm="grad_norm")
    data = datasets.Dataset.from_list(chats)
    trainer = trl.GRPOTrainer(work.model, reward, config, data, callbacks=[callback])
    # transformers gives the padding token's embedding no gradient, but a chat's prompt has it too.
    trainer.model.get_input_embeddings().padding_idx = None
    trainer.train()


SIDES = {"ours": ours, "peer": peer}
