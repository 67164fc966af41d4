"""A task that tiny models do not master, for `grpo_supervision`, `r1_stages` and `beside_trl`.

A maze has 50 rooms, and each room has 26 doors that lead to other rooms. A question lists eight
doors and the room to start in, and asks where the walk ends:

    a c a b k a d a 23?<think>41\\n17\\n...\\n56\\n</think><answer>56</answer>

The model must learn the maze by heart. Some doors are so rare that pretraining leaves it unsure of
them. As in the demos, many of the replies in the pretraining text skip the work.
"""

from dataclasses import dataclass
from pathlib import Path
from random import Random
from string import ascii_lowercase

import torch

import common
import lora
import r1
from common import Row
from experiments.pieces import trained
from plumbing import files, pretrained
from plumbing.models.tokenizer import Tokenizer, from_toy

ROOMS = [str(number) for number in range(10, 60)]
DOORS = ascii_lowercase
HOW_OFTEN = [rank**-1.5 for rank in range(1, len(DOORS) + 1)]  # z is 130 times as rare as a
LEADS_TO = {door: Random(door).sample(ROOMS, len(ROOMS)) for door in DOORS}

SIZES = {"pretrain": 25_000, "train": 10_000, "validation": 300, "test": 500}  # questions
PRETRAINING_STEPS = 800
WIDTHS = {"base": 96, "student": 48}
MAX_REPLY = 28  # tokens; a worked solution has 22
TEMPLATE = (  # a question ends with "?", and a reply with the end token
    "{% for turn in messages %}{{ turn.content }}"
    "{{ '?' if turn.role == 'user' else eos_token }}{% endfor %}"
)


def problem(rng: Random) -> Row:
    doors = rng.choices(DOORS, HOW_OFTEN, k=8)
    room = rng.choice(ROOMS)
    prompt = " ".join([*doors, room])
    work = ""
    for door in doors:
        room = LEADS_TO[door][ROOMS.index(room)]
        work += f"{room}\n"
    return {"prompt": prompt, "answer": room, "steps": reply(work, room)}


def reply(work: str, answer: str) -> str:
    return f"<think>{work}</think><answer>{answer}</answer>"


@dataclass
class Task:
    """The task's files and models, in one folder."""

    folder: Path

    def __post_init__(self) -> None:
        if not Path(self.file("pretrain")).exists():  # which is written last
            self.write_files()

    def file(self, name: str) -> str:
        return str(self.folder / f"{name}.jsonl")

    def write_files(self) -> None:
        """No question is in two files."""
        rng = Random(0)
        drawn = [problem(rng) for _ in range(2 * sum(SIZES.values()))]
        distinct = iter({row["prompt"]: row for row in drawn}.values())
        rows = {name: [next(distinct) for _ in range(size)] for name, size in SIZES.items()}
        rows["general"] = [r1.sloppy_echo(rng) for _ in range(SIZES["train"] // 10)]

        text = [r1.sloppy_echo(rng) for _ in range(SIZES["pretrain"] // 20)]
        for row in rows.pop("pretrain"):
            written = row["steps"] if rng.random() < 0.5 else reply("\n", row["answer"])
            text.append({"prompt": row["prompt"], "completion": written})
        for name, content in (rows | {"pretrain": text}).items():
            files.write_rows(content, Path(self.file(name)))

    def model(self, name: str, seed: int) -> str:
        """The folder of the pretrained base or student."""
        untrained = self.folder / f"untrained-{name}-{seed}"
        if not untrained.exists():
            write_model(untrained, WIDTHS[name], seed)
        config = lora.Config(
            str(untrained),
            self.file("pretrain"),
            lora_r=0,
            max_steps=PRETRAINING_STEPS,
            learning_rate=3e-3,
            lr_scheduler_type="cosine",
            eval_size=0,
            seed=seed,
        )
        folder = self.folder / f"{name}-{seed}"
        trained(lora, config, folder)
        return str(folder / "model")


def write_model(folder: Path, width: int, seed: int) -> None:
    words = ["<think>", "</think>", "<answer>", "</answer>", "echo", *ROOMS]
    plain = from_toy(common.Tokenizer(words=words))
    tokenizer = Tokenizer(plain.spec, plain.settings | {"chat_template": TEMPLATE})
    shape = common.ModelConfig(
        tokenizer.vocab_size,
        hidden_size=width,
        intermediate_size=8 * width // 3,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    torch.manual_seed(seed)
    pretrained.save(common.Transformer(shape), tokenizer, folder)
