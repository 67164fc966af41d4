import pytest
import torch
from helpers import write_jsonl

import common


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random model over a few characters, so that it stops, breaks lines and is often right."""
    folder = tmp_path_factory.mktemp("tiny")
    torch.manual_seed(0)
    tokenizer = common.byte_tokenizer(b"0123+? \n")
    config = common.ModelConfig(tokenizer.vocab_size, 16, 32, 2, 2, 1, tie_word_embeddings=False)
    common.save(common.Transformer(config), tokenizer, folder)
    return str(folder)


@pytest.fixture(scope="session")
def tiny_bytes(tmp_path_factory):
    """A random model that can read any text."""
    folder = tmp_path_factory.mktemp("tiny_bytes")
    torch.manual_seed(0)
    model = common.Transformer(common.ModelConfig(257, 16, 32, 1, 2))
    common.save(model, common.byte_tokenizer(), folder)
    return str(folder)


@pytest.fixture(scope="session")
def sums(tmp_path_factory):
    pairs = [(a, b) for a in range(4) for b in range(4) if a + b < 4]
    rows = [{"question": f"{a}+{b}?", "answer": str(a + b)} for a, b in pairs]
    return write_jsonl(tmp_path_factory.mktemp("data") / "sums.jsonl", rows)
