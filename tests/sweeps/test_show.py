import csv
import io
import json
import re

import pytest
from support import records

from steadybench.views import units

GIB = 2**30


def save(root, latencies, peak=GIB, **groups):
    trials = [records.trial(records.rank([latency] * 10, memory={"memory.peak": [peak]})) for latency in latencies]
    return records.save(root, trials, **groups)


@pytest.fixture
def grid(tmp_path):
    root = tmp_path / "grid"
    save(root, [0.030], 1 * GIB, backend={"torch_dtype": "float16"})
    save(root, [0.010], 3 * GIB, backend={"torch_dtype": "float32"})
    save(root, [0.011], 1.5 * GIB, backend={"torch_dtype": "bfloat16"})
    records.save(root, [], ("crashed", "It broke."), backend={"torch_dtype": "auto"})
    return root


def column(table, name):
    header, rule, *rows = table[table.index("\n#") + 1 :].partition("\n\n")[0].splitlines()
    span = next(match for match in re.finditer("-+", rule) if header[match.start() : match.end()].strip() == name)
    return [row[span.start() : span.end()].strip() for row in rows]


def test_the_fastest_point_under_two_gib(bench, grid):
    run = bench("show", grid, "--where", "memory.peak<2GiB", "--sort", "latency", "--limit", "1")
    assert (run.code, column(run.out, "torch_dtype")) == (0, ["bfloat16"])


@pytest.mark.parametrize(
    ("flags", "dtypes"),
    [
        (["--sort", "forward.throughput"], ["float32", "bfloat16", "float16", "auto"]),
        (["--sort", "forward.throughput.mean", "--limit", "1"], ["float32"]),
        (["--sort", "memory.peak", "--reverse"], ["float32", "bfloat16", "float16", "auto"]),
        (["--where", "latency>=11ms", "--where", "backend.torch_dtype!=bf16"], ["float16"]),
        (["--where", "status=crashed"], ["auto"]),
        (["--where", "latency = null"], ["auto"]),
    ],
)
def test_sorting_and_filtering(bench, grid, flags, dtypes):
    lines = bench("show", grid, "--format", "jsonl", *flags).out.splitlines()
    assert [json.loads(line)["config"]["backend"]["torch_dtype"] for line in lines] == dtypes


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--sort", "memory.peek"], "Did you mean memory.peak?"),
        (["--where", "batch_size=1"], "Did you mean scenario.input_shapes.batch_size?"),
        (["--where", "memory.peak<lots"], "memory.peak<2GiB"),
        (["--where", "latency<5m"], "latency<=50ms"),
        (["--where", "memory.peak<2s"], "memory.peak<2GiB"),
        (["--where", "latency=>1ms"], "Did you mean 'latency>=1ms'?"),
        (["--where", "memory.peak = < 2GiB"], "Did you mean 'memory.peak<=2GiB'?"),
        (["--where", "status<>ok"], "Did you mean 'status!=ok'?"),
        (["--where", "status===ok"], "Valid signs"),
        (["--where", "latency=fast"], "latency<=50ms"),
        (["--where", "throughput>50ms"], "the key's unit"),
        (["--where", "forward.latency.p90<50%"], "the key's unit"),
        (["--format", "xml"], "markdown"),
        (["/no/such/folder"], "does not exist"),
    ],
)
def test_a_faulty_query_is_refused(bench, grid, flags, words):
    run = bench("show", grid, *flags)
    assert run.code == 2 and words in run.err


def test_every_format_holds_the_figures(bench, grid):
    rows = list(csv.DictReader(io.StringIO(bench("show", grid, "--format", "csv").out)))
    assert {row["backend.torch_dtype"]: row["forward.latency"] for row in rows} == {
        "float16": "0.03",
        "float32": "0.01",
        "bfloat16": "0.011",
        "auto": "",
    }
    documents = json.loads(bench("show", grid, "--format", "json").out)
    assert sorted(documents, key=str) == sorted((json.loads(p.read_text()) for p in grid.rglob("result.json")), key=str)
    assert "| float16 | ok | 30.0 ms |" in bench("show", grid, "--format", "markdown").out


def test_the_table_shows_only_what_varies_and_marks_noise(bench, grid):
    table = bench("show", grid, "--sort", "latency").out
    assert "seed" not in table and "batch_size" not in table
    assert column(table, "rank") == ["≈1", "≈1", "2", ""]
    assert "crashed (#4): It broke." in table


def test_trials_decide_what_is_noise(bench, tmp_path):
    save(tmp_path, [0.0100, 0.0101, 0.0099], backend={"seed": 1})
    save(tmp_path, [0.0105, 0.0106, 0.0104], backend={"seed": 2})
    save(tmp_path, [0.0090, 0.0140, 0.0200], backend={"seed": 3})
    assert column(bench("show", tmp_path, "--sort", "backend.seed").out, "rank") == ["≈1", "≈1", "≈1"]


def test_damaged_and_newer_files_are_named_and_the_rest_show(bench, grid):
    torn, newer, *_ = sorted(grid.rglob("result.json"))
    torn.write_text(torn.read_text()[:100])
    newer.write_text('{"schema_version": 99}')
    run = bench("show", grid)
    assert run.code == 1 and "2 points" in run.out
    assert f"{torn} cannot be read: it is damaged" in run.err and "format version 99" in run.err


def test_an_infinity_in_the_config_is_stored_as_strict_json(tmp_path):
    result = save(tmp_path, [1.0], scenario={"forward_kwargs": {"limit": [0.0, float("inf")]}})
    stored = json.loads(result.path.read_text(), parse_constant=pytest.fail)
    assert stored["config"]["scenario"]["forward_kwargs"] == {"limit": [0.0, "Infinity"]}


def test_a_spawned_worker_among_forked_ones_is_pointed_out(bench, tmp_path):
    forked = records.trial(records.rank([1.0], memory={"memory.peak": [GIB]})) | {"start_method": "forkserver"}
    records.save(tmp_path, [forked])
    save(tmp_path, [1.0], launcher={"start_method": "forkserver"})
    table = bench("show", tmp_path).out
    assert "alone makes their peak higher" in table and "[spawned]" in table


@pytest.mark.parametrize(
    ("key", "best"),
    [
        ("quality.accuracy", 0.9),
        ("quality.accuracy.low", 0.9),
        ("quality.perplexity", 0.5),
        ("efficiency.mfu", 0.9),
        ("efficiency.flops", 0.9),
    ],
)
def test_scores_and_shares_sort_with_the_best_first(bench, tmp_path, key, best):
    name = key.removesuffix(".low")
    for seed, value in enumerate((0.7, 0.9, 0.5)):
        result = save(tmp_path, [1.0], backend={"seed": seed})
        result.metrics[name] = {"unit": "", "value": value, "interval": [value - 0.1, value + 0.1]}
        result.path.write_text(json.dumps(result.to_dict()))

    def values(*flags):
        return [
            found["metrics"][name]["value"] for found in json.loads(bench("show", tmp_path, "-f", "json", *flags).out)
        ]

    assert values("--sort", key, "--limit", "1") == [best]
    assert sorted(values("--where", f"{name}>=70%")) == [0.7, 0.9]


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [
        (0.02134, "s", "21.3 ms"),
        (0.99996, "s", "1.00 s"),
        (4.2e-5, "s", "42.0 µs"),
        (104 * 2**20, "B", "104 MiB"),
        (0, "B", "0 B"),
        (134_515_008, "count", "135M"),
        (1234.5, "tokens/s", "1,234 tokens/s"),
    ],
)
def test_units(value, unit, text):
    assert units.quantity(value, unit) == text
