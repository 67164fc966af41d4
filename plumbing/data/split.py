"""Give each script its rows to train on and its rows to test on."""

from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from common import Ids, Row
from plumbing.data import held_out, kinds, text
from plumbing.data.compact import Chunks, CompactRows
from plumbing.data.reader import File, Reader
from plumbing.data.text import read_text, read_tokens
from plumbing.messages import require, say
from plumbing.models.tokenizer import Tokenizer, letter_tokenizer

__all__ = [
    "hold_out",
    "read_demonstrations",
    "read_pairs",
    "read_problems",
    "read_reasoning",
    "read_stages",
    "read_text",
    "read_tokens",
]


_NEEDS = {"sft": "reply", "rm": "ranking", "ppo": None}


def _reader(kind: Any, config: Any, tokenizer: Tokenizer, make: Any, run: Any) -> Any:
    tokenizer.set_template_kwargs(getattr(config, "chat_template_kwargs", None))
    flags = {key: value for key, value in vars(config).items() if key.endswith("_column")}
    return kind(
        tokenizer,
        config.max_length,
        make=make,
        columns={key.removesuffix("_column"): value for key, value in flags.items()},
        ignored=getattr(config, "ignore_columns", ()),
        system=getattr(config, "system_prompt", None) or "",
        room=getattr(config, "max_completion_length", 0),
        released_split=bool(run and run.released_split),
    )


def read_problems(
    config: Any, tokenizer: Tokenizer, run: Any = None, needs: str | None = "answer"
) -> tuple[Sequence[Row], list[Row]]:
    """Dicts of a row's columns, with "prompt", "prompt_ids" and any "answer"."""
    reader = _reader(kinds.Problems, config, tokenizer, None, run)
    reader.needs = needs
    train, test = _split(reader, config.data, config.eval_data)
    if not config.eval_data:
        test = _pick(test, held_out.one_row_each(test.hashes, test.held))
    return _announce(train, test, config.eval_size)


def read_pairs(
    config: Any, tokenizer: Tokenizer, make: Callable, run: Any = None
) -> tuple[Sequence[Any], list[Any]]:
    """Each pair is make(prompt ids, chosen ids, rejected ids, row number)."""
    eval_data = config.eval_data
    path = Path(config.data)
    if path.name == "toy.jsonl" and tokenizer.spec == letter_tokenizer(b"abcdef").spec:
        # The demo has only four prompts, so it holds out pairs instead.
        eval_data = eval_data or str(path.with_name("toy_eval.jsonl"))
    train, test = _split(_reader(kinds.Pairs, config, tokenizer, make, run), config.data, eval_data)
    return _announce(train, test, config.eval_size)


def read_demonstrations(
    config: Any, tokenizer: Tokenizer, make: Callable, run: Any = None
) -> tuple[Sequence[list[Any]], list[list[Any]]]:
    """Each row is a list of make(prompt ids, the ids that follow, which of those are targets)."""
    train, test = _split(
        _reader(kinds.Demonstrations, config, tokenizer, make, run), config.data, config.eval_data
    )
    _warn_of_unlearned_stop(config, tokenizer)
    count = len(test.rows)
    shuffled = _pick(test, Random(0).sample(range(count), count))
    return _announce(train, shuffled, config.eval_size)


def read_stages(
    sources: dict[str, str | None],
    config: Any,
    tokenizer: Tokenizer,
    make: Callable,
    run: Any = None,
) -> tuple[Row, Row]:
    """instructgpt.py's training rows and test rows, each by stage.

    A row is make(prompt ids, replies, labels). No stage trains on a prompt that any stage tests on.
    """
    reader = _reader(kinds.Examples, config, tokenizer, make, run)
    _announce_released_split(reader)
    files: dict[str, File] = {}
    for stage in "sft", "rm", "ppo":
        source = sources.get(stage)
        if source:
            reader.needs = _NEEDS[stage]
            is_first_file = not files
            files[stage] = reader.read(source, sets_format=is_first_file)

    held = {stage: _pick(file, _is_held_out(file)) for stage, file in files.items()}
    if config.eval_data:  # it is for the last stage that runs
        last = "ppo" if config.stage == "all" else config.stage
        reader.needs = _NEEDS[last]
        held[last] = reader.read(config.eval_data)

    rows: Row = {}
    for stage, file in files.items():
        rows[stage] = _without(file, list(held.values()), f"{stage} ({sources[stage]})")
    tests: Row = {stage: file.rows for stage, file in held.items()}

    pretraining = sources.get("pretrain")
    if pretraining:
        chunks = _read_pretraining(pretraining, tokenizer, config.max_length, make)
        kept = len(chunks) * 9 // 10
        require(kept, f"{pretraining} has too few tokens for --max-length {config.max_length}")
        rows["pretrain"] = chunks[:kept]
        tests["pretrain"] = chunks[kept:]
    return rows, {stage: list(found[: config.eval_size]) for stage, found in tests.items()}


def read_reasoning(
    config: Any, tokenizer: Tokenizer, run: Any, needs_answer: bool, test_general: bool
) -> tuple[dict[str, list[Row]], list[Row]]:
    """The rows of each of r1.py's files, without any held-out prompt, and the rows to test on."""
    reader = _reader(kinds.Reasoning, config, tokenizer, None, run)
    _announce_released_split(reader)
    tokenizer.adopt_transcript()  # r1.py's prompts are always turns
    gold = "answer" if needs_answer else None
    needs = {  # for each flag that names a file, what its rows must have besides a prompt
        "data": "completion" if config.stage in ("cold-start", "distill") else gold,
        "cold_start_data": "completion",
        "general_data": "completion",
        "general_prompts": None,
        "eval_data": gold,
    }
    files: dict[str, File] = {}
    for name in needs:
        source = getattr(config, name)
        if source:
            reader.needs = needs[name]
            reader.is_general = name.startswith("general")
            files[name] = reader.read(source, sets_format=name in ("data", "cold_start_data"))

    tested = [files["data"]]
    general = files.get("general_prompts") or files.get("general_data")
    if general and test_general:
        tested.append(general)
    held = [_pick(file, held_out.one_row_each(file.hashes, file.held)) for file in tested]
    if "eval_data" in files:  # it takes the place of the rows held out from --data
        held[0] = files.pop("eval_data")

    rows: dict[str, list[Row]] = {name: [] for name in needs if name != "eval_data"}
    for name, file in files.items():
        rows[name] = list(_without(file, held, f"{name} ({getattr(config, name)})"))
    rows["general_prompts"] = rows["general_prompts"] or rows["general_data"]
    tests = [row for file in held for row in file.rows[: config.eval_size]]
    return rows, tests


def hold_out(rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """Split rows that are already in memory. The test rows have one for each held-out prompt."""
    hashes = np.array([held_out.hash_of(held_out.key_of(row["prompt"])) for row in rows])
    held = held_out.lowest(hashes)
    is_held = np.isin(hashes, held)
    train = [rows[i] for i in np.flatnonzero(~is_held).tolist()]
    test = [rows[i] for i in held_out.one_row_each(hashes, held)]
    return train, test


def _split(reader: Reader, source: str, eval_data: str | None) -> tuple[File, File]:
    _announce_released_split(reader)
    file = reader.read(source, sets_format=True)
    if eval_data:
        return file, reader.read(eval_data)
    is_held = _is_held_out(file)
    require(not is_held.all(), f"{source}: all its usable prompts are held out for testing")
    return _pick(file, ~is_held), _pick(file, is_held)


def _is_held_out(file: File) -> np.ndarray:
    return np.isin(file.hashes, file.held)


def _pick(file: File, which: Any) -> File:
    """The rows that a slice, a mask or some indices select."""
    return File(file.rows.select(which), file.hashes[which], file.held)


def _announce(train: File, test: File, eval_size: int | None) -> tuple[CompactRows, list[Any]]:
    """Keep the first `eval_size` test rows, print the counts, and return both sets of rows."""
    test = _pick(test, slice(eval_size))
    both = np.isin(test.hashes, train.hashes).sum()
    overlap = f", {both:,} of them with a prompt that is also trained on" if both else ""
    say(f"{len(train.rows):,} rows to train on, {len(test.rows):,} to test{overlap}")
    return train.rows, list(test.rows)


def _without(file: File, tests: list[File], name: str) -> CompactRows:
    """The rows of `file` whose prompt is in none of `tests`."""
    test_hashes = np.concatenate([test.hashes for test in tests])
    is_held = np.isin(file.hashes, test_hashes)
    message = f"{name}: all its prompts are held out, since they overlap with the test rows"
    require(not is_held.all(), message)
    removed = f"{is_held.sum():,} held out because their prompts are in the test rows"
    say(f"{name}: {(~is_held).sum():,} rows to train on, {removed}")
    return file.rows.select(~is_held)


def _read_pretraining(source: str, tokenizer: Tokenizer, length: int, make: Callable) -> Chunks:
    def build(ids: Ids) -> Any:
        return make(ids[:1], [ids[1:]], [])  # the first token is the prompt, and the rest a reply

    ids = text.read_ids(source, tokenizer, ending="\n")
    return Chunks(ids, range(0, len(ids) - 1, length), length, build)


def _announce_released_split(reader: Reader) -> None:
    if reader.released_split:
        say(
            "This run began in format 1, and keeps its rule for the held-out rows. Where rows are"
            " now read differently (system and context columns, tool calls, reasoning), the"
            " training and test rows change with them."
        )


def _warn_of_unlearned_stop(config: Any, tokenizer: Tokenizer) -> None:
    """Qwen's base models come with a chat template whose closing token they never learned."""
    stop = tokenizer.stop_ids[:1]
    trains_head = config.lora_r == 0 or "lm_head" in config.target_modules
    if tokenizer.eos_ids and stop != tokenizer.eos_ids and not trains_head:
        token = tokenizer.decode(stop, control=True)
        say(
            f"Warning: the chat template ends replies with {token}, which is not the model's end"
            " token. If this is a base model, LoRA may not teach it to stop there. Start from the"
            " Instruct model, use --lora-r 0, or add an untied lm_head to --target-modules."
        )
