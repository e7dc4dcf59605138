"""Makes a process import from a checkout whatever it would have imported from the working tree."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.machinery import BuiltinImporter, FrozenImporter, ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from steadybench.config.custom import CustomConfig
from steadybench.core.errors import Unsupported
from steadybench.measure.own_code import OURS


@dataclass(frozen=True)
class Checkout:
    """A commit's files. Both folders are real paths."""

    commit: str
    folder: str
    working_tree: str
    left_alone: tuple[str, ...]  # folders of the working tree that no commit stands in for, such as .venv
    packages: tuple[str, ...]  # the folders of its top-level packages

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(data["commit"], data["folder"], data["working_tree"], (*data["left_alone"],), (*data["packages"],))

    def twin(self, path: str) -> str | None:
        """What stands in for this path, whether or not it exists. None for a path that stays as it is."""
        real = os.path.join(os.path.realpath(path), "")
        stays = (os.path.join(self.folder, ""), OURS, *self.left_alone)
        if not real.startswith(os.path.join(self.working_tree, "")) or real.startswith(stays):
            return None
        return os.path.normpath(os.path.join(self.folder, os.path.relpath(real, self.working_tree)))

    def package(self, name: str) -> str | None:
        return next((folder for folder in self.packages if os.path.basename(folder) == name), None)

    def replaces(self, loaded: dict[str, str]) -> bool:
        """Whether it is too late for a process that has these `top_modules`."""
        return any(self.package(name) or self.twin(place) for name, place in loaded.items())


def place_of(module: object) -> str | None:
    own = getattr(module, "__dict__", {})  # a lazy module would import whatever is asked of it
    place = own.get("__file__")
    return place if isinstance(place, str) and os.path.isabs(place) else None


def top_modules() -> dict[str, str]:
    """A file of each top-level package that has been imported."""
    places = ((name.partition(".")[0], place_of(module)) for name, module in reversed([*sys.modules.items()]))
    known = sys.stdlib_module_names | {"steadybench"}
    return {name: place for name, place in places if place and name not in known}


class _Editable:
    """Around a finder that is not Python's own. That of an editable install knows the working tree's paths."""

    def __init__(self, finder: Any, checkout: Checkout) -> None:
        self._finder, self._checkout = finder, checkout

    def __getattr__(self, name: str) -> Any:
        return getattr(self._finder, name)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec: ModuleSpec | None = self._finder.find_spec(name, path, target)
        if spec and spec.has_location and spec.origin and (twin := self._checkout.twin(spec.origin)):
            return spec_from_file_location(name, twin) if os.path.isfile(twin) else None
        return spec


class Redirect:
    def __init__(self, checkout: Checkout) -> None:
        self._checkout = checkout
        self._beside: Path | None = None  # the folder of a factory that is no part of the commit
        own = (BuiltinImporter, FrozenImporter, PathFinder)
        for index, finder in enumerate(sys.meta_path):
            if finder not in own and hasattr(finder, "find_spec"):
                sys.meta_path[index] = _Editable(finder, checkout)
        sys.meta_path.insert(0, self)
        self._hooks = list(sys.path_hooks)
        sys.path_hooks.insert(0, self._finder_in)  # it also sees what the user's code adds to the path later
        sys.path_importer_cache.clear()

    def _finder_in(self, entry: str) -> Any:
        twin = self._checkout.twin(entry)
        if not (twin and (os.path.exists(twin) or os.path.exists(entry))):  # an entry need not be a path
            raise ImportError
        for hook in self._hooks:
            try:
                return hook(twin)
            except ImportError:
                continue
        return None

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """The checkout's packages come before every other copy of them: installed, built or in another clone."""
        if name == "steadybench" or name in sys.stdlib_module_names or not (folder := self._checkout.package(name)):
            return None
        found = PathFinder.find_spec(name)
        if found and found.origin and Path(found.origin).is_relative_to(self._checkout.folder):
            return found
        if self._beside and (found := PathFinder.find_spec(name, [str(self._beside)])) and found.origin:
            return found
        return PathFinder.find_spec(name, [os.path.dirname(folder)])

    def adopt(self, model: object) -> None:
        """For a worker. A factory that the commit lacks, as one written since does, stays the working tree's."""
        checkout = self._checkout
        if isinstance(model, CustomConfig):
            file = model.file or model.folder / f"{model.place.replace('.', os.sep)}.py"
            twin = checkout.twin(str(file))
            self._beside = None if checkout.twin(str(model.folder)) else model.folder
            if twin and os.path.isfile(twin):
                model.file = model.file and Path(twin)
            elif file.is_file():
                model.file = file if twin else model.file
            elif model.file:
                raise Unsupported(
                    f"model.factory: {model.place} is neither in commit {checkout.commit[:10]} nor in the working "
                    "tree. Check the path."
                )
        # For the interpreters that the user's code starts.
        named = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        entries = [*(checkout.twin(entry) or entry for entry in named), *filter(None, map(checkout.twin, sys.path))]
        entries += map(os.path.dirname, checkout.packages)
        os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(entries))


redirect = cache(Redirect)  # a worker may have been forked from a server that has done it
