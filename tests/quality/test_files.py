"""Data as people save it gives the clean file's rows, or a message that names the cause."""

import json

import pytest
from PIL import Image
from support import readers

from steadybench.config.dataset import DatasetConfig
from steadybench.config.experiment import Experiment
from steadybench.core.errors import Unsupported
from steadybench.hf.data import cells, splits
from steadybench.hf.data.splits import fingerprint
from steadybench.measure.session import Session

ROWS = [("NA", "pos"), ('a "fine" café, really', "neg"), ("null", "pos")]
CLEAN = 'text,label\nNA,pos\n"a ""fine"" café, really",neg\nnull,pos\n'
LINES = "".join(json.dumps({"text": text, "label": label}, ensure_ascii=False) + "\n" for text, label in ROWS)
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


def opened(path, task="text-classification", **keys):
    session, dataset = Session(Experiment()), DatasetConfig(path=str(path), **keys)
    table = splits.read(session, dataset, task)
    return table, dataset, " ".join(notice["message"] for notice in session.warnings)


def rows(path, **keys):
    table, _, _ = opened(path, **keys)
    texts = table.cells(table.inputs("text-classification")[0], cells.text)
    return list(zip(texts, table.cells(table.labels("classes"), cells.label), strict=True))


def saved(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True, parents=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


SAME = {
    "clean.csv": CLEAN,
    "mark.csv": CLEAN.encode("utf-8-sig"),
    "utf16.csv": CLEAN.encode("utf-16"),
    "crlf.CSV": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": 'text;label\nNA;pos\n"a ""fine"" café, really";neg\nnull;pos',
    "hint.csv": 'sep=|\ntext|label\nNA|pos\na "fine" café, really|neg\nnull|pos\n',
    "bare.tsv": 'text\tlabel\nNA\tpos\na "fine" café, really\tneg\nnull\tpos\n',
    "excel.txt": 'text\tlabel\nNA\tpos\n"a ""fine"" café, really"\tneg\nnull\tpos\n'.encode("utf-16"),
    "blank.csv": "\n" + CLEAN.replace("pos\n", "pos\n\n,\n"),
    "title.csv": "Reviews, March 2024\nExported by Anna,\n\n" + CLEAN,
    "one-word-title.csv": "Sentiment\n" + CLEAN,
    "headers.csv": CLEAN.replace("text,label", " Text , LABEL"),
    "trailing.csv": CLEAN.replace("\n", ",,\n"),
    "indexed.csv": "".join(f"{number or ''},{line}\n" for number, line in enumerate(CLEAN.splitlines())),
    "clean.jsonl": LINES,
    "saved.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "lines.json": LINES,
    "list.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "columns.json": json.dumps({key: [row[key] for row in RECORDS] for key in RECORDS[0]}),
    "pandas.json": json.dumps({key: dict(enumerate(row[key] for row in RECORDS)) for key in RECORDS[0]}),
}
REFUSED = {
    "windows.csv": (CLEAN.encode("cp1252"), r"line 3: this is not utf-8 text.*dataset\.encoding"),
    "unquoted.csv": ("text,label\ngood,pos\nwell, no,neg\nfine,pos\n", "line 3 has 3 cells.*quotation marks"),
    "open.csv": ('text,label\n"good,pos\nbad,neg\n', "line 2: a quotation mark"),
    "unlabelled.csv": (CLEAN + "Total: 3\n", "line 5: the column label is empty"),
    "twice.csv": ("text,label,label\na,b,c\n", "2 columns are named label"),
    "other.csv": ("body,stars\na,1\n", r"data_keys\.primary.*Valid columns: body, stars"),
    "two.csv": ("text,label,class\na,b,c\n", "label and class. Choose one with scenario.dataset.ref_keys"),
    "header.csv": ("text,label\n", "has no rows"),
    "empty.csv": ("", "is empty"),
    "broken.jsonl": (LINES + "{'text': 1}\n", "line 4: this is not valid JSON"),
    "null.jsonl": (LINES + '\n{"text": null, "label": 1}\n', "line 5: the column text is empty"),
    "several.jsonl": (LINES + '{"text": "a", "label": [1, 2]}\n', "line 4.*one label"),
    "book.xlsx": ("PK", r"format of .* is not known.*\.csv"),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, name):
    assert rows(saved(tmp_path, name, SAME[name])) == ROWS


@pytest.mark.parametrize("name", REFUSED)
def test_a_doubtful_file_is_refused_with_the_cause(tmp_path, name):
    content, message = REFUSED[name]
    with pytest.raises(Unsupported, match=message):
        rows(saved(tmp_path, name, content))


def test_the_keys_give_a_way_out(tmp_path):
    assert rows(saved(tmp_path, "a.csv", CLEAN.encode("cp1252")), encoding="cp1252") == ROWS
    keys = {"delimiter": "~", "data_keys": {"primary": "body"}, "ref_keys": "stars"}
    assert rows(saved(tmp_path, "b.csv", "body~stars\na, b~1.0\n"), **keys) == [("a, b", "1")]
    with pytest.raises(Unsupported, match=r"names the column txt.*Did you mean text\? Valid columns: text, label"):
        rows(saved(tmp_path, "c.csv", CLEAN), data_keys={"primary": "txt"})


def test_whatever_is_not_read_as_a_row_is_reported(tmp_path):
    assert opened(saved(tmp_path, "a.csv", CLEAN))[2] == ""
    assert "Reviews, March 2024" in opened(saved(tmp_path, "b.csv", SAME["title.csv"]))[2]
    assert "blank rows (4)" in opened(saved(tmp_path, "c.csv", SAME["blank.csv"]))[2]
    assert "lines 2 to 3" in opened(saved(tmp_path, "d.csv", 'text,label\n"a,pos\nb",neg\n'))[2]


def test_quotation_marks_in_a_tsv_swallow_no_rows(tmp_path):
    path = saved(tmp_path, "dev.tsv", 'sentence\tlabel\n"so it\t1\ngoes\t0\non"\t1\n')
    assert rows(path) == [('"so it', "1"), ("goes", "0"), ('on"', "1")]


@pytest.mark.parametrize(
    ("split", "kept"),
    [("train[:3]", [0, 1, 2]), ("train[-2:]", [8, 9]), ("train[20%:40%]", [2, 3]), ("train[:1]+train[-10%:]", [0, 9])],
)
def test_slices(tmp_path, split, kept):
    path = readers.write(tmp_path / "a.csv", [{"text": "a", "label": index} for index in range(10)])
    assert [int(label) for _, label in rows(path, eval_split=split)] == kept


def test_a_folder_has_a_split_for_each_name(tmp_path):
    for name in ("train.csv", "dev.csv", "test/part.csv"):
        saved(tmp_path, name, f"text,label\nNA,{name}\n")
    assert rows(tmp_path) == rows(tmp_path, eval_split="dev") == [("NA", "dev.csv")]
    assert rows(tmp_path, eval_split="test") == [("NA", "test/part.csv")]
    with pytest.raises(Unsupported, match=r"no split tset\. Did you mean test\?"):
        rows(tmp_path, eval_split="tset")


def test_conll(tmp_path):
    text = "-DOCSTART- -X- O\n\n# sent_id = 1\nAnna NNP B-PER\n#\tSYM\tO\n\n\nRome I-LOC"
    table, _, _ = opened(saved(tmp_path, "eng.testa", text), "token-classification")
    assert list(table.cells("tokens", cells.words)) == [["Anna", "#"], ["Rome"]]
    assert list(table.cells("ner_tags", cells.words)) == [["B-PER", "O"], ["I-LOC"]]
    assert table.place(1).endswith("line 8")


def test_an_image_folder_loses_no_file_to_its_name(tmp_path):
    for name in ("cat/test.png", "cat/2.png", "dog/train_1.PNG"):
        Image.new("RGB", (4, 4)).save(saved(tmp_path, name, ""), "png")
    saved(tmp_path, "cat/notes.doc", "")
    table, _, notices = opened(tmp_path, "image-classification")
    assert list(table.cells("label", str)) == ["cat", "dog", "cat"] and "notes.doc" in notices


def test_the_fingerprint_follows_the_content(tmp_path):
    def of(content):
        saved(tmp_path, "a.csv", content)
        return [fingerprint(DatasetConfig(path=str(path))) for path in (tmp_path, tmp_path / "a.csv")]

    before = of(CLEAN)
    assert of(CLEAN) == before and not set(of(CLEAN.replace("neg", "pos"))) & set(before)


@pytest.mark.parametrize(("text", "value"), [("3,5", 3.5), ("−1e-1", -0.1), ("0,125", 0.125), (4, 4)])
def test_numbers(text, value):
    assert cells.number(text) == value


@pytest.mark.parametrize("text", ["1,250", "nan", "high", ""])
def test_doubtful_numbers(text):
    with pytest.raises(ValueError):
        cells.number(text)


@pytest.mark.slow
def test_what_the_datasets_library_reads(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    data = datasets.Dataset.from_list(RECORDS).class_encode_column("label")
    numbered = [(text, str(int(label == "pos"))) for text, label in ROWS]
    data.to_parquet(saved(tmp_path, "repository/test.parquet", ""))
    datasets.DatasetDict(train=data.select([0]), validation=data).save_to_disk(tmp_path / "disk")
    for path in ("repository/test.parquet", "repository", "disk"):
        assert rows(tmp_path / path) == numbered
        assert opened(tmp_path / path)[0].classes("label") == ["neg", "pos"]

    def hub(path, name, revision):
        if (path, name) != ("someone/reviews", "short"):
            raise ValueError("Config name is missing.")
        return datasets.DatasetDict(test=data if revision == "v1" else data.select([1]))

    monkeypatch.setattr(datasets, "load_dataset", hub)
    assert rows("someone/reviews", name="short", revision="v1", eval_split="test[:2]") == numbered[:2]
    each = [DatasetConfig(path="someone/reviews", name="short", revision=revision) for revision in ("v1", "v2")]
    assert fingerprint(each[0]) != fingerprint(each[1])
    with pytest.raises(Unsupported, match=r"Config name is missing\. .*taken as a hub name"):
        rows("someone/reviews")
