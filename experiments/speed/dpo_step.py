"""A DPO step here and in TRL, for `experiments.speed`.

It is in the first epoch, so the reference's work counts.
"""

import dpo
import tdpo as tdpo_script
from common import Row
from experiments.speed import shared
from experiments.speed.shared import Work
from experiments.speed.timing import Turn
from plumbing import pretrained
from plumbing.data.split import read_pairs

USUAL = dict(model="HuggingFaceTB/SmolLM2-135M", rows=8, tokens=256)
USUAL |= dict(micro_batch_size=2, peer_micro_batch_size=1)  # its 2 is no faster
USUAL_ON_GPU = dict(rows=32, micro_batch_size=4, tokens=512)


def objective(work: Work) -> Row:
    return dict(beta=0.1, learning_rate=1e-6, warmup_steps=0, max_length=work.tokens)


def ours(work: Work, folder: str, turn: Turn) -> None:
    shared.end_turns_on_log(turn, "loss", "grad_norm")
    settings = work.our_settings() | objective(work)
    config = dpo.Config(work.model, work.data, output_dir=folder, **settings)
    dpo.train(shared.holding_nothing_out(config))


def tdpo(work: Work, folder: str, turn: Turn) -> None:
    shared.end_turns_on_log(turn)  # its loss is another
    settings = work.our_settings() | objective(work)
    config = tdpo_script.Config(work.model, work.data, output_dir=folder, **settings)
    tdpo_script.train(shared.holding_nothing_out(config))


def peer(work: Work, folder: str, turn: Turn) -> None:
    import datasets
    import transformers
    import trl

    tokenizer = pretrained.load_tokenizer(work.model)
    settings = dpo.Config(work.model, work.data, max_length=work.tokens, **work.our_settings())
    pairs, _ = read_pairs(shared.holding_nothing_out(settings), tokenizer, dpo.Pair)
    pairs = shared.in_our_order(pairs, work)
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
    data = datasets.Dataset.from_list(rows)
    # This class follows tokenizer.json, as we do. AutoTokenizer's splits some text differently.
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(work.model)
    trainer = trl.DPOTrainer(
        work.model, args=config, train_dataset=data, processing_class=theirs, callbacks=[callback]
    )
    trainer.train()


SIDES = {"ours": ours, "peer": peer, "tdpo": tdpo}
