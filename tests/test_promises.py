"""What the first release named and stored still means the same.

samples/points.v1.json was written by that release: the defaults of each `_target_`, and for some commands the point's
name, its settings, and what its stored config holds besides the defaults. Never write it again with a later release.
"""

import json
from functools import cache
from pathlib import Path

import pytest

from steadybench.compose.composer import Composer
from steadybench.config.experiment import GROUPS, Experiment, flatten
from steadybench.config.schema import locate

SAMPLE = json.loads((Path(__file__).parent / "samples" / "points.v1.json").read_text())
DEFAULTS = {defaults["_target_"]: defaults for defaults in SAMPLE["defaults"]}
composer = cache(Composer)
each_point = pytest.mark.parametrize("then", SAMPLE["points"], ids=lambda point: point["point"][-12:])


def assert_holds(now, then):
    """A later release may add keys."""
    now, then = flatten(now), flatten(then)
    assert {key: now.get(key, "absent") for key in then} == then


def stored_config(point):
    config = SAMPLE["root"] | point["config"]
    return config | {group: DEFAULTS[config[group]["_target_"]] | config[group] for group in GROUPS}


@pytest.mark.parametrize("target", DEFAULTS)
def test_a_target_is_found_with_the_same_keys_and_defaults(target):
    choice = locate(target)
    assert DEFAULTS[target].keys() <= choice.defaults().keys()
    assert_holds(choice.defaults(), DEFAULTS[target])


def test_the_root_keys_have_the_same_defaults():
    assert_holds(Experiment.defaults(), SAMPLE["root"])


@each_point
def test_the_same_command_names_and_stores_the_same_point(then):
    words = then["command"].split()
    name = words.pop(0).removeprefix("--config-name=") if words[0].startswith("--") else None
    experiment = composer(name).experiment(words)
    assert experiment.refusal is None
    assert (experiment.point(), experiment.settings()) == (then["point"], then["settings"])
    assert_holds(experiment.stored(), stored_config(then))


@pytest.mark.parametrize(
    "then", [point for point in SAMPLE["points"] if point["reopened"]], ids=lambda point: point["point"][-12:]
)
def test_a_stored_config_opens_as_the_point_that_it_did(then):
    experiment = Experiment.from_dict(stored_config(then))
    assert (experiment.refusal, experiment.point()) == (None, then["reopened"])


def test_a_stored_config_runs_as_a_file(tmp_path):
    then = SAMPLE["points"][1]
    (tmp_path / "stored.json").write_text(json.dumps(stored_config(then)))
    assert Composer(str(tmp_path / "stored.json")).experiment([]).point() == then["point"]
