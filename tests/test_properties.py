"""What must hold for any input. Hypothesis draws the same examples on every run."""

import csv
import json
import math
from functools import cache
from itertools import chain
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from helpers import gradients, plain_logps
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from test_tokenizer import ours, reference

import common
import grpo
import r1
import zero
from plumbing.data import sources, tables

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def mixtures(*pieces):
    """Any text, thick with the pieces that matter to the code under test."""
    return st.lists(st.sampled_from(pieces) | st.text(max_size=3), max_size=12).map("".join)


# ---- Graders -----------------------------------------------------------------------------------

MATHS = mixtures(*"{}$%,./-01 \ne", r"\boxed{", r"\frac", "####", "<think>", "</think>", "<answer>")
SPELLINGS = [
    "{}",
    "{:,}",
    "{}.00",
    "{}.",
    "x={}",
    "\\text{{{}}}",
    "{}%",
    "{}/1",
    "\\dfrac{{{}}}{{1}}",
]


@given(st.integers(-(10**30), 10**30), *[st.sampled_from(SPELLINGS)] * 2, st.integers(-1, 1))
def test_a_number_matches_itself_however_spelled_and_no_neighbour(n, mine, gold, error):
    boxed, answer = f"So 7, \\boxed{{{mine.format(n + error)}}}, not 9.", gold.format(n)
    assert grpo.accuracy_reward([boxed], [answer]) == [error == 0]
    tagged = f"<think>{answer}</think><answer>{mine.format(n + error)}</answer>"
    assert r1.accuracy_reward([tagged], [answer]) == [error == 0]


@given(st.fractions(), st.integers(1, 99))
def test_a_fraction_need_not_be_in_lowest_terms(value, k):
    text = f"\\boxed{{\\frac{{{k * value.numerator}}}{{{k * value.denominator}}}}}"
    if len(text) < 200:  # the most that is read
        assert grpo.accuracy_reward([text] * 2, [str(value), str(value + 1)]) == [1, 0]


@given(MATHS, MATHS)
def test_any_text_gets_a_reward_between_0_and_1(text, other):
    rewards = grpo.accuracy_reward, r1.accuracy_reward, r1.format_reward, r1.language_reward
    for reward in rewards:
        assert 0 <= reward(completions=[text], answer=[other], prompts=[other])[0] <= 1


# ---- Readers -----------------------------------------------------------------------------------

CELLS = mixtures(*',;\t"\n ', "007", "NA", "prompt").filter(lambda s: not {*s} & {*"\r\0"})
ROWS = st.fixed_dictionaries({"prompt": CELLS.filter(str.strip), "answer": CELLS})


@given(st.lists(ROWS, min_size=1), st.sampled_from(",;\t"), st.sampled_from(["\n", "\r\n"]))
def test_rows_come_back_as_they_were_written(tmp_path_factory, rows, mark, end):
    # In a TSV file, such a cell can look like several rows with stray quotes, which are refused.
    assume(mark != "\t" or not any({*"\t\n"} <= {*cell} for row in rows for cell in row.values()))
    folder = tmp_path_factory.getbasetemp()
    with open(folder / "a.csv", "w", encoding="utf-8-sig", newline=end) as file:
        table = [
            ["My rows"],
            ["Prompt", "Answer"],
            *([row["prompt"], row["answer"]] for row in rows),
        ]
        csv.writer(file, delimiter=mark, lineterminator="\n").writerows(table)
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    (folder / "a.jsonl").write_bytes(end.join(lines).encode())
    for name in "a.csv", "a.jsonl":
        assert sources.read_rows(str(folder / name), ["prompt", "answer"]) == rows


@given(st.integers(1000, 10**15))
def test_a_count_is_read_however_it_is_typed(n):
    for cell in n, str(n), f"{n:,}", f"{n:_}", f"{n:.16e}", f"{n / 1000:.4f}k":
        assert tables.parse_number(cell) == pytest.approx(n, rel=1e-12)


# ---- The tokenizer -----------------------------------------------------------------------------


@cache
def tokenizer_of(family):
    return ours(reference(family))


@pytest.mark.parametrize("family", ["gpt2", "smollm2", "llama3"])
@given(mixtures(*" \n\r\t1", "'s", "the", "<|im_end|>", "<think>"))
def test_text_survives_the_tokenizer(family, text):
    mine = tokenizer_of(family)
    assert mine.decode(ids := mine.encode(text)) == text
    assert not mine.control & {*ids}


# ---- Packing and sharding ----------------------------------------------------------------------

IDS = st.lists(st.integers(0, 2), min_size=1, max_size=4)  # so few that prompts often repeat


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@settings(max_examples=40)
@given(st.lists(st.tuples(IDS, IDS), min_size=1, max_size=8))
def test_packed_scoring_is_plain_scoring(kind, rows):
    torch.manual_seed(0)
    model = common.Transformer(common.ModelConfig(3, 8, 8, 2, 2, model_type=kind))
    logps, mask = common.completion_logps(model, *zip(*rows, strict=True))
    packed, plain = logps[mask], torch.cat([plain_logps(model, *row) for row in rows])
    torch.testing.assert_close(packed, plain)
    fast, slow = (gradients(model, x.square().mean()) for x in (packed, plain))
    torch.testing.assert_close(fast, slow, atol=1e-4, rtol=1e-4)


@given(st.integers(1, 3000), st.integers(1, 64), st.integers(1, 9))
def test_ranks_take_every_item_once_in_equally_many_micro_batches(count, ranks, size):
    by_rank = []
    for rank in range(ranks):
        world = dict(is_initialized=lambda: True, get_world_size=lambda: ranks)
        with patch.multiple(common.dist, **world, get_rank=rank.__int__):
            by_rank.append(list(common.micro_batches(range(count), size)))
    assert {*map(len, by_rank)} == {math.ceil(math.ceil(count / ranks) / size)}
    found = [*chain(*by_rank)]
    assert all(0 < len(micro) <= size for micro, _ in found)
    assert [item for micro, share in found if share for item in micro] == [*range(count)]
    assert sum(share for _, share in found) == pytest.approx(1)


@given(st.lists(st.lists(st.integers(1, 5), max_size=3), min_size=1), st.integers(1, 9))
def test_the_ranks_slices_of_a_bucket_are_equal_and_hold_every_weight_once(shapes, count):
    tensors, slices = [torch.rand(shape) for shape in shapes], []
    for me in range(count):
        ranks = SimpleNamespace(count=count, me=me)
        owner = SimpleNamespace(ranks=ranks, stage=3, device="cpu", dtype=torch.float32)
        with patch.object(zero.dist, "broadcast"):
            bucket = zero.Bucket(None, [torch.nn.Parameter(t.clone()) for t in tensors], owner)
        slices.append(bucket.slice)
    assert {*map(len, slices)} == {-(-sum(t.numel() for t in tensors) // count)}
    torch.testing.assert_close([*bucket.unflatten(torch.cat(slices)).values()], tensors)
