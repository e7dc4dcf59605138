"""An entry of the cache that is damaged is built again."""

import pytest
from support import readers

from steadybench.core import cache

DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "deleted": lambda path: path.unlink(),
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STEADYBENCH_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pattern", ["*/facts.json", "*/inner/weights", "*.sums"])
def test_a_damaged_entry_is_built_again_and_a_whole_one_is_not(pattern, damage):
    built = []

    def build(folder):
        built.append((folder / "inner").mkdir())
        (folder / "inner" / "weights").write_bytes(b"weights" * 100_000)
        (folder / "facts.json").write_text('{"a": 1}')

    folder = cache.entry("kind", 1, build)
    DAMAGE[damage](next(folder.parent.glob(pattern)))
    assert cache.entry("kind", 1, build) == cache.entry("kind", 1, build) == folder and len(built) == 2
    assert (folder / "inner" / "weights").read_bytes() == b"weights" * 100_000
    assert (folder / "facts.json").read_text() == '{"a": 1}'


@pytest.mark.parametrize("name", ["model.onnx", "facts.json", "0.npz"])
@pytest.mark.slow
def test_a_point_runs_as_before_when_its_cached_file_is_truncated(tmp_path, name):
    model = readers.save(tmp_path / "model", "BertForSequenceClassification", ["BAD", "GOOD"], initializer_range=0.1)
    (tmp_path / "passages.txt").write_text("\n".join(readers.sentences(3)))
    scenario = {"drift": True, "drift_data": str(tmp_path / "passages.txt"), "memory": False, "efficiency": False}
    scenario |= {"iterations": 1, "duration": 0, "warmup_runs": 0}
    backend = {"_target_": "steadybench.config.onnx.OnnxRuntimeConfig"}
    before = readers.run(model, scenario, backend=backend).value("quality.kl")
    DAMAGE["truncated"](next(cache.root().rglob(name)))
    assert before is not None and readers.run(model, scenario, backend=backend).value("quality.kl") == before
