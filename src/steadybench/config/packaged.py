"""Where the packaged YAML configs are."""

from pathlib import Path

DEFAULT_CONFIG = "steadybench"


def packaged_configs() -> Path:
    """Inside the package once it is installed from a wheel; at the top of the repository in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"
