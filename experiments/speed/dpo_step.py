"""A DPO step here and in TRL, for `experiments.speed`.

It is in the first epoch, so the reference's work counts.
"""

import dpo
import tdpo as tdpo_script
from common import Row
from experiments.speed import shared
from experiments.speed.shared import Work
from experiments.speed.timing import Turn
from plumbing import data, pretrained

USUAL = dict(model="HuggingFaceTB/SmolLM2-135M", rows=8, tokens=256)
USUAL |= dict(micro_batch_size=2, peer_micro_batch_size=1)  # its 2 is no faster
USUAL_ON_GPU = dict(rows=32, micro_batch_size=4, tokens=512)


def objective(work: Work) -> Row:
    return dict(beta=0.1, learning_rate=1e-6, warmup_steps=0, max_length=work.tokens)


def ours(work: Work, folder: str, turn: Turn) -> None:
    shared.end_turns_with_steps(turn, "loss", "grad_norm")
    settings = work.our_settings() | objective(work)
    dpo.train(dpo.Config(work.model, work.data, output_dir=folder, **settings))


def tdpo(work: Work, folder: str, turn: Turn) -> None:
    shared.end_turns_with_steps(turn)  # its loss is another
    settings = work.our_settings() | objective(work)
    tdpo_script.train(tdpo_script.Config(work.model, work.data, output_dir=folder, **settings))


def peer(work: Work, folder: str, turn: Turn) -> None:
    import datasets
    import transformers
    import trl

    tokenizer = pretrained.load_tokenizer(work.model)
    file = data.Pairs(tokenizer, work.tokens, make=dpo.Pair).read(work.data)
    pairs = shared.in_our_order(file.rows, work)
    columns = "prompt", "chosen", "rejected"
    rows = [{key: tokenizer.decode(getattr(pair, key)) for key in columns} for pair in pairs]
    config = trl.DPOConfig(
        folder,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        model_init_kwargs={"dtype": "float32"},
        **objective(work),
        **work.trl_settings(work.rows),
    )
    callback = shared.trl_callback(turn, loss="loss", grad_norm="grad_norm")
    table = datasets.Dataset.from_list(rows)
    # This class follows tokenizer.json, as we do. AutoTokenizer's splits some text differently.
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(work.model)
    trainer = trl.DPOTrainer(
        work.model, args=config, train_dataset=table, processing_class=theirs, callbacks=[callback]
    )
    trainer.train()


SIDES = {"ours": ours, "peer": peer, "tdpo": tdpo}
