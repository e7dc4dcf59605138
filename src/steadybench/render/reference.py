"""docs/options.md, written from the dataclasses. `make docs` runs this."""

import inspect
import json
from dataclasses import MISSING, fields

from steadybench.config.experiment import GROUPS, Experiment
from steadybench.config.schema import Section, default_of

_INTRODUCTION = """\
# Options

<!-- Written by `make docs` from the dataclasses in src/steadybench/config. Edit those. -->

Set a key on the command line (`backend.torch_dtype=float16`) or in a file; see [configs](configs.md).
A dtype may be spelled `float16`, `fp16` or `torch.float16`, in any letter case. No key is ignored in silence:

| Case | Outcome |
| --- | --- |
| An unknown key, a wrong value, a combination that cannot work, a missing package | Refused by name, with exit code 2 |
| A key that does not apply to this task, method or device | A note, and the run goes on |
| The library or the model does otherwise than asked | A warning, and `effective` says what happened |
"""


def _table(section: type[Section], inherited: tuple[str, ...] = ()) -> str:
    rows, nested = ["| Key | Default | Meaning |", "| --- | --- | --- |"], []
    for item in fields(section):
        if item.name in inherited or not item.metadata.get("doc"):
            continue
        default = default_of(item) if item.metadata["implied"] is MISSING else item.metadata["implied"]
        if isinstance(default, Section):
            nested.append(f"### {default.prefix.rstrip('.')}\n\n{inspect.getdoc(default)}\n\n{_table(type(default))}")
        text = default if isinstance(default, str | Section) else json.dumps(default)
        shown = "" if default in (None, {}) or isinstance(default, Section) else f"`{text}`"
        rows.append(f"| `{item.name}` | {shown} | {item.metadata['doc']} |")
    return "\n".join(["\n".join(rows) + "\n", *nested] if len(rows) > 2 else [])


def page() -> str:
    parts = [_INTRODUCTION, f"## Root\n\n{_table(Experiment)}"]
    for group, base in GROUPS.items():
        for choice in base.choices():
            if not choice.__module__.startswith("steadybench."):
                continue
            parent = next((cls for cls in choice.__mro__[1:] if cls in base.choices()), None)
            inherited = tuple(parent.key_names()) if parent else ()
            also = f" It also has every key of `{group}={parent.name}`." if parent else ""
            parts.append(f"## {group}={choice.name}\n\n{inspect.getdoc(choice)}{also}\n\n{_table(choice, inherited)}")
    return "\n".join(part.rstrip("\n") + "\n" for part in parts)


if __name__ == "__main__":
    print(page(), end="")
