"""The private parts of Hydra and OmegaConf are where compose/internals.py expects them, and only it names them."""

import inspect
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from steadybench.compose import internals
from steadybench.compose.composer import Composer


@pytest.mark.parametrize(
    ("owner", "name", "arguments"),
    [
        (internals.Container, "_resolve_interpolation_from_parse_tree", {"value"}),
        (internals.base, "parse", {"value"}),
        (internals.defaults_list, "_create_defaults_tree_impl", {"root"}),
        (internals.ConfigLoaderImpl, "_compose_config_from_defaults_list", {"defaults", "repo"}),
    ],
)
def test_what_is_wrapped_has_not_moved(owner, name, arguments):
    assert arguments <= inspect.signature(getattr(owner, name)).parameters.keys()


def test_no_other_module_imports_a_private_part():
    source = Path(internals.__file__)
    private = re.compile(r"\b(hydra|omegaconf)\._")
    assert [path for path in source.parents[1].rglob("*.py") if private.search(path.read_text())] == [source]


def test_threads_that_compose_at_once_leave_the_libraries_as_they_were():
    before = internals.base.parse, internals.defaults_list._create_defaults_tree_impl

    def name(seed):
        return Composer().experiment(["backend.model=a/b", f"backend.seed={seed}", "name=s${backend.seed}"]).name

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(name, range(3))) == ["s0", "s1", "s2"]
    assert (internals.base.parse, internals.defaults_list._create_defaults_tree_impl) == before
