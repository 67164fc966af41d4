import gzip
import json

import datasets
import pytest
from helpers import write_jsonl

import common
from plumbing import files
from plumbing.data import sources

ROWS = [{"prompt": 'Say "é中",\nthen; stop', "answer": "007"}, {"prompt": "NA", "answer": "1.50"}]
CELL = '"Say ""é中"",\nthen; stop"'
JSONL = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
FILES = {
    "plain.jsonl": JSONL,
    "windows.JSONL": "\ufeff" + JSONL.replace("\n", "\r\n\r\n").replace("prompt", "Prompt"),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "plain.csv": f"prompt,answer\n{CELL},007\nNA,1.50\n",
    "excel.csv": f"\ufeffPrompt; ANSWER ;\r\n{CELL};007;\r\n;;\r\n\r\nNA;1.50;\r\n",
    "titled.csv": f"My sums, 2026\nPrompt\n\nprompt,answer\n{CELL},007\nNA,1.50",
    "typed.csv": f'"prompt", "answer"\n{CELL}, "007"\nNA, 1.50\n',
    "tabs.tsv": f"prompt\tanswer\n{CELL}\t007\nNA\t1.50\n",
}


def read(path):
    return sources.read_rows(str(path), ["prompt", "answer"])


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them_give_the_same_rows(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name].encode())
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(FILES[name].encode()))
    assert read(tmp_path / name) == read(tmp_path / f"{name}.gz") == ROWS


def test_a_text_file_has_a_row_a_line(tmp_path):
    (tmp_path / "a.txt").write_bytes("one \u2028 1\r\n\r\n two".encode())
    assert read(tmp_path / "a.txt") == [{"text": "one \u2028 1"}, {"text": " two"}]


def test_parquet_and_data_sets_with_a_config_and_split(tmp_path):
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "rows.parquet")
    assert read(tmp_path / "rows.parquet") == ROWS
    folder = tmp_path / "set"
    folder.mkdir()
    write_jsonl(folder / "train.jsonl", ROWS[:1])
    write_jsonl(folder / "test.jsonl", ROWS[1:])
    assert read(folder) == ROWS[:1]
    assert read(f"{folder}:default:test") == read(f"{folder}::test") == ROWS[1:]
    write_jsonl(folder / "train.jsonl", ROWS * 3)
    assert read(f"{folder}::train[:3]") == (ROWS * 3)[:3]


def test_brackets_in_a_parquet_files_name_are_no_pattern(tmp_path):
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "x.parquet")
    (tmp_path / "x.parquet").rename(tmp_path / "x[1].parquet")
    datasets.Dataset.from_list(ROWS[:1]).to_parquet(tmp_path / "x1.parquet")
    assert read(tmp_path / "x[1].parquet") == ROWS


def test_folders_from_save_to_disk(tmp_path):
    train, test = datasets.Dataset.from_list(ROWS), datasets.Dataset.from_list(ROWS[1:])
    train.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "both")
    assert read(tmp_path / "one") == read(tmp_path / "both") == ROWS
    assert read(f"{tmp_path}/both::test") == ROWS[1:]
    for source in "one::test", "both::dev":
        with pytest.raises(common.UserError, match="save_to_disk"):
            read(f"{tmp_path}/{source}")


def test_spaces_and_indented_lines_in_cells_are_kept(tmp_path):
    (tmp_path / "a.csv").write_text('prompt,answer\nQ, A\nR," ""B"""\n"S\nT, U",C\n')
    assert [row["answer"] for row in read(tmp_path / "a.csv")] == [" A", ' "B"', "C"]
    (tmp_path / "a.tsv").write_text('prompt\tanswer\nQ\t"if a:\n\tb()"\n')
    assert read(tmp_path / "a.tsv") == [{"prompt": "Q", "answer": "if a:\n\tb()"}]


@pytest.mark.parametrize("block", [1, 7, 1000])
@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_is_read_in_blocks(tmp_path, monkeypatch, block, indent):
    monkeypatch.setattr(sources, "_BLOCK", block)
    rows = [*ROWS, {"prompt": "], [", "answer": [1.5, {"a": None}]}] * 3
    (tmp_path / "a.json").write_text("\n " + json.dumps(rows, indent=indent) + "\n")
    assert read(tmp_path / "a.json") == rows


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", ""), ("a.csv", ""), ("a.json", "[")])
def test_a_row_too_large_to_hold_is_refused_before_it_is_read(tmp_path, monkeypatch, name, start):
    monkeypatch.setattr(sources, "_LONGEST_ROW", 1000)
    monkeypatch.setattr(sources, "_BLOCK", 100)
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(f'{start}{{"a": "'.encode() + b"a" * 10**6))
    with pytest.raises(common.UserError, match=f"{name}.gz: (line|row) 1 is too long"):
        read(tmp_path / f"{name}.gz")


def test_written_rows_are_readable_text_and_come_back(tmp_path):
    rows = [*ROWS, {"prompt": "half a pair: \ud83d"}]
    files.write_rows(rows, tmp_path / "new" / "a.jsonl")
    assert read(tmp_path / "new" / "a.jsonl") == rows
    assert "é中" in (tmp_path / "new" / "a.jsonl").read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", None, "No such file"),
        ("a.jsonl", b"", "no rows"),
        ("a.csv", b"", "no rows"),
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": \n', "line 3"),
        ("a.json", b'[{"prompt": "a"}, {"prompt": "b"}', "row 2 is not JSON"),
        ("a.json", b'[{"prompt": "a"}] [{"prompt": "b"}]', "unexpected text after row 1"),
        ("a.json", b"[1, 2]", "not an object"),
        ("a.json", b"[" * 100_000, "recursion"),
        ("a.csv", "prompt\né".encode("latin-1"), "save it as UTF-8"),
        ("a.csv", "prompt\né".encode("utf-16"), "save it as UTF-8"),
        ("a.csv", b"prompt,answer\nAdd 1, 2,3\n", "line 2 has more cells"),
        ("a.csv", b'prompt,answer\n"open,3\nb,4\n', "line 2 has a stray quote"),
        ("a.csv", b'prompt,answer\n"a\nb",1\n"Hi" she said,4\n', "line 4 has a stray quote"),
        ("a.csv", b'prompt,answer,id\n"Hi, you", "I am Bo, a bot"\n', "line 2 .*a space"),
        ("a.tsv", b'prompt\tanswer\na\t1\nb\t"\nc\t3\nd\t"\n', "line 3 .* joins several"),
        ("a.tsv", b'prompt\tanswer\n"\t"\n', "line 2 .* joins several"),
        ("a.tsv", b'prompt\tanswer\na\t"Hi\nb\t5"\n', "line 2 .* joins several"),
        ("a.json", b'{"data": [{"prompt": "a"}]}', "one object per row"),
        ("a.json", b'{\n "data": [\n  {"prompt": "a"}\n ]\n}', "one object per row"),
        ("a.json", b'{"prompt": {"0": "a", "1": "b"}}', 'orient="records"'),
        ("a.csv", b"prompt,answer,Answer\na,1,2\n", "a column repeats"),
        ("a.xlsx", b"PK", "not .jsonl"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(common.UserError, match=f"{name}: .*{message}"):
        read(tmp_path / name)


def test_each_epoch_has_every_row_once_in_a_new_order():
    stream = [row for step in range(1, 8) for row in common.batch_at(range(7), step, 3, seed=0)]
    epochs = [tuple(stream[i : i + 7]) for i in (0, 7, 14)]
    assert all(sorted(epoch) == list(range(7)) for epoch in epochs)
    assert len(set(epochs)) == 3
    assert common.batch_at(range(7), 1, 21, seed=0) == stream
    assert common.batch_at(range(7), 1, 21, seed=1) != stream
