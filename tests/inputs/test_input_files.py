"""An inputs file as people save it gives its rows, or a message with the cause and none of its text."""

import json
import os
import subprocess
import sys

import pytest
from support.workloads import read

from steadybench.core.errors import ConfigError, Unsupported
from steadybench.hf.data import files

TEXTS = ["Café, au lait", "NA", 'a "fine" film; really']
QUOTED = ['"Café, au lait"', "NA", '"a ""fine"" film; really"']
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
SAMPLING = """
import sys
from steadybench.config.experiment import Experiment
from steadybench.hf.data import rows, splits
from steadybench.measure.session import Session
from steadybench.system.memory import own_memory
point = Experiment.from_dict({"backend": {"model": "unread"}, "scenario": {"inputs": sys.argv[1], "input_rows": 100}})
before = own_memory("VmHWM")
found = rows.Rows(Session(point), point.scenario, "text")
splits.fingerprint(found.table.dataset)
print(len(found), found.available, own_memory("VmHWM") - before)
"""


def table(header, pattern, end="\n"):
    return end.join([header, *(pattern.format(cell) for cell in QUOTED)]) + end


def saved(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def texts(path, **keys):
    rows = read(path, **keys)
    return [" | ".join(rows.texts(index)) for index in range(len(rows))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\n\n".join(TEXTS) + "\n \n"),
        ("a.txt", "\r".join(TEXTS)),
        ("a.TXT", "\r\n".join(TEXTS).encode("utf-16")),
        ("a.txt", table("Text", "{}")),
        ("a.txt", table("id,text", "1,{}")),
        ("a.txt", table("My rows\t\nid\tPrompt", "1\t{}", "\r\n").encode("utf-16")),
        ("a.csv", table("text", "{}").encode("utf-8-sig")),
        ("a.csv", table("My rows\n\nprompt", "{}")),
        ("a.csv", table("Export of May;;\n;;\nid;Sentence;note", "1;{};", "\r\n") + ";;\r\n"),
        ("a.csv", table("modality,type,prompt", "text,question,{}")),
        ("a.csv", table("sep=|\nid|text", "1|{}")),
        ("a.tsv", table("text\tid", "{}\t1")),
        ("a.tsv", "text\tid\n" + "".join(f"{text}\t1\n" for text in TEXTS)),
        ("a.json", json.dumps(TEXTS)),
        ("a.json", json.dumps({"prompts": TEXTS}, indent=1)),
        ("a.json", json.dumps({"data": [{"anything": text} for text in TEXTS]})),
        ("a.jsonl", "\r\n".join(json.dumps({"id": 1, "prompt": text}) for text in TEXTS)),
        ("a.jsonl", "\n".join(map(json.dumps, TEXTS))),
    ],
)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name, content):
    assert texts(saved(tmp_path, name, content)) == TEXTS


def test_parquet_gives_the_same_sample_as_text(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    import pyarrow

    lines = [f"row {number}" for number in range(3000)]
    parquet.write_table(pyarrow.table({"id": range(3000), "text": lines}), tmp_path / "a.parquet", row_group_size=700)
    sample = texts(saved(tmp_path, "a.txt", "\n".join(lines)), input_rows=50)
    assert texts(tmp_path / "a.parquet", input_rows=50) == sample == sorted(set(sample), key=lines.index)
    assert len(sample) == 50 and lines.index(sample[10]) < 1500 < lines.index(sample[40])


def test_the_keys_settle_what_a_file_leaves_open(tmp_path):
    path = saved(tmp_path, "a.csv", "left:right\nCafé:b\n".encode("cp1252"))
    keys = {"input_encoding": "cp1252", "input_delimiter": ":"}
    assert texts(path, input_columns="right", **keys) == ["b"]
    assert texts(path, input_columns=["right", "left"], pairs=True, **keys) == ["b | Café"]
    assert texts(saved(tmp_path, "b.csv", "query,passage\na,b"), pairs=True) == ["a | b"]
    with pytest.raises(Unsupported, match="takes one input for each row"):
        read(path, input_columns=["right", "left"], **keys)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json.dumps({"messages": CHAT})),
        ("a.jsonl", json.dumps(CHAT) + "\n" + json.dumps(CHAT)),
        ("a.json", json.dumps(CHAT)),
        ("a.json", json.dumps([{"prompt": "Hello", "messages": CHAT}])),
        ("a.csv", 'id,messages\n1,"' + json.dumps(CHAT).replace('"', '""') + '"'),
        ("a.json", json.dumps([[CHAT[0], {"role": "user", "content": [{"type": "text", "text": "Hello"}]}]])),
        (
            "a.json",
            '[{"conversations": [{"from": "system", "value": "Be brief."}, {"from": "human", "value": "Hello"}]}]',
        ),
    ],
)
def test_every_layout_of_a_chat_gives_the_same_messages(tmp_path, name, content):
    rows = read(saved(tmp_path, name, content))
    assert rows.is_chat and rows.messages(len(rows) - 1) == CHAT


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "SECRET words,1\nmore,2\n", "no column with a usual name.*no header"),
        ("a.csv", "SECRET,SECRET\nmore,2\n", "line 1: 2 columns are named alike"),
        ("a.csv", "text,id\na,1\nSECRET, with a comma,2\n", "line 3 has 3 cells"),
        ("a.csv", 'text,id\na,1\n"SECRET,2\n', "line 3: a quotation mark"),
        ("a.csv", "text,id\nSECRET,1\n,2\n", "line 3: the column text is empty"),
        ("a.csv", "text,prompt\nSECRET,b\n", "columns text and prompt. Choose with scenario.input_columns"),
        ("a.csv", "text\n", "has no rows"),
        ("a.txt", "\n", "is empty"),
        ("a.txt", "a\nSECRET é".encode("cp1252"), "line 2: this is not utf-8.*scenario.input_encoding"),
        ("a.xlsx", "SECRET", "format .* is not known"),
        ("a.parquet", "SECRET", "cannot be read as Parquet"),
        ("a.jsonl", '{"text": "a"}\n{"text": SECRET}\n', "line 2: this is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": ["SECRET"]}\n', "line 2: the column text holds something other than"),
        ("a.jsonl", '{"text": "SECRET \\ud83d"}', "half of a character"),
        ("a.json", '[{"a": "SECRET", "b": 1}]', "Valid columns: a, b"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", '[[{"role": "SECRET", "content": "SECRET"}]]', "row 1: .* known role or its text in message 1"),
        ("a.json", '[[{"role": "user", "content": [{"image_url": "SECRET"}]}]]', "other than text in message 1"),
        ("a.txt", "a\n" + "SECRET " * 150_000, "line 2 is longer than the limit of 1,000,000"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_names_the_cause_and_quotes_no_text(tmp_path, name, content, words):
    with pytest.raises(Unsupported, match=words) as caught:
        list(read(saved(tmp_path, name, content)).contents())
    assert "SECRET" not in str(caught.value).replace(str(tmp_path), "")


def test_a_title_is_noted_and_not_quoted(tmp_path):
    (notice,) = read(saved(tmp_path, "a.csv", "SECRET,\ntext,id\na,1\n")).session.warnings
    assert "above the header in line 2" in notice["message"] and "SECRET" not in notice["message"]


def test_what_is_past_a_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(Unsupported, match="the limit is 2 GiB"):
        read(tmp_path / "a.txt")
    with pytest.raises(ConfigError, match="from 1 to 100,000"):
        read(tmp_path / "a.txt", input_rows=100_001)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(Unsupported, match="is a stream"):
        read(tmp_path / "pipe")


def test_a_long_json_list_is_read_item_by_item(tmp_path, monkeypatch):
    lines = [f"row {number}" for number in range(500)]
    whole = json.dumps([{"text": line} for line in lines], indent=1)
    monkeypatch.setattr(files, "_CHUNK", 7)
    monkeypatch.setattr(files, "_LONGEST_DOCUMENT", 100)
    assert texts(saved(tmp_path, "a.json", whole)) == lines
    for content, words in (
        (whole[:-2], "line 1501: this is not valid JSON"),
        (whole.replace('"row 300"', "row 300"), "line 903: this is not valid JSON"),
        (whole + whole, "holds more after its list"),
        (f'{{"data": {whole}}}', "longer than the limit of 100 characters"),
    ):
        with pytest.raises(Unsupported, match=words):
            read(saved(tmp_path, "a.json", content))


@pytest.mark.parametrize(
    ("name", "header", "row"), [("a.csv", "text,id\n", "{},1\n"), ("a.jsonl", "", '{{"text": "{}"}}\n')]
)
@pytest.mark.parametrize("count", [20_000, pytest.param(10**6, marks=pytest.mark.slow)])
def test_a_large_file_is_sampled_in_bounded_memory(tmp_path, name, header, row, count):
    with (tmp_path / name).open("w") as file:
        file.write(header)
        file.writelines(row.format(f"{number} {'word ' * 30}") for number in range(count))
    done = subprocess.run([sys.executable, "-c", SAMPLING, tmp_path / name], capture_output=True, check=True)
    rows, available, growth = map(int, done.stdout.split())
    assert (rows, available) == (100, count) and growth < 2 * 2**20 < (tmp_path / name).stat().st_size
