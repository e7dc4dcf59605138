"""The script that a worker's interpreter runs: `python boot.py FUNCTION DESCRIPTOR…`.

It loads steadybench from where this file lies and adds nothing else to the path. So another environment
needs no copy of steadybench, and both ends of a channel always run the same code.
"""

import gc
import importlib
import importlib.util
import os
import sys


def boot() -> None:
    if tuple(sys.version_info) < (3, 11):
        sys.exit("steadybench needs Python 3.11 or newer, and launcher.python is " + sys.version.split()[0])
    gc.disable()  # while importing, which makes almost no garbage
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    spec = importlib.util.spec_from_file_location("steadybench", os.path.join(os.path.dirname(here), "__init__.py"))
    assert spec and spec.loader
    package = sys.modules["steadybench"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    importlib.import_module("steadybench.system.environment").keep_variables()
    module, _, function = sys.argv[1].rpartition(".")
    start = getattr(importlib.import_module(module), function)
    gc.freeze()
    gc.enable()
    start(*map(int, sys.argv[2:]))


if __name__ == "__main__":
    boot()
