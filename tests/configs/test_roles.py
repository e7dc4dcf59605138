"""A field's role decides what names a point, what `compare` pairs across, and what is never stored."""

import json
from dataclasses import dataclass

import pytest

from steadybench.config.experiment import Experiment, role_of, without
from steadybench.config.launcher import ProcessConfig
from steadybench.config.schema import Role, option


@dataclass(kw_only=True)
class RemoteConfig(ProcessConfig):
    _target_: str = f"{__name__}.RemoteConfig"
    name: str = "remote"

    door_code: str | None = option(None, "Opens the door.", role=Role.SECRET)
    retries: int = option(0, "Attempts to connect.", role=Role.INCIDENTAL)


def remote(**keys):
    return Experiment.from_dict({"backend": {"model": "a/b"}, "launcher": {"_target_": RemoteConfig._target_, **keys}})


@pytest.mark.parametrize(
    ("key", "role"),
    [
        ("scenario.input_shapes.batch_size", Role.IDENTITY),
        ("scenario.dataset.data_keys.primary", Role.IDENTITY),
        ("backend.key_of_a_later_release", Role.IDENTITY),
        ("scenario.trials", Role.EFFORT),
        ("launcher.env.OMP_NUM_THREADS", Role.PLACE),
        ("launcher.rdzv_configs.rank", Role.INCIDENTAL),
        ("launcher.door_code", Role.SECRET),
    ],
)
def test_a_dotted_key_has_the_role_of_its_field(key, role):
    assert role_of(key) is role


def test_settings_can_be_taken_without_a_role():
    settings = {"scenario.trials": 3, "backend.seed": 1, "launcher.env.A": "1"}
    assert without(settings, Role.EFFORT, Role.PLACE) == {"backend.seed": 1}


def test_a_plug_in_says_which_of_its_fields_are_secret_or_incidental():
    experiment = remote(door_code="4711", retries=3)
    assert experiment.point() == remote().point()
    assert experiment.launcher.door_code == "4711"
    assert "4711" not in json.dumps([experiment.stored(), experiment.settings()])
