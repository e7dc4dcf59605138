import pytest
from support import zoo


@pytest.fixture
def live(live):
    """Without the memory pass, which no test here looks at."""
    return lambda *overrides: live("scenario.memory=false", *overrides)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The override that chooses a tiny model of the named class."""
    saved = {}

    def model(class_name):
        if class_name not in saved:
            saved[class_name] = zoo.save(tmp_path_factory.mktemp(class_name), class_name)
        return f"backend.model={saved[class_name]}"

    return model
