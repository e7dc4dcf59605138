"""Reading one cell. Each function raises ValueError with what is wrong, and the table adds where."""

import ast
import io
import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from steadybench.hf.data.table import shown


def filled(value: Any) -> Any:
    if value is None or value != value or (isinstance(value, str) and not value.strip()):
        raise ValueError("is empty. Fill it in, or remove the row.")
    return value


def text(value: Any) -> str:
    if isinstance(filled(value), list | dict | bytes):
        raise ValueError(f"holds {shown(value)}, which is not text. Check the column and the task.")
    return str(value)


def passage(value: Any) -> str:
    """Text that may be blank, as many lines of a corpus are."""
    return text(value) if str(value or "").strip() else ""


def number(value: Any) -> float:
    spelled = str(filled(value)).strip().replace("−", "-")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", spelled):
        raise ValueError(f"holds {spelled}, whose comma may mark decimals or thousands. Use a point, or no mark.")
    with suppress(ValueError):
        if math.isfinite(found := float(spelled.replace(",", "."))):
            return found
    raise ValueError(f"holds {shown(value)}, which is not a number. Correct it, or check that this is a regression.")


def label(value: Any) -> str:
    """One spelling for 1, 1.0 and "1"."""
    if isinstance(filled(value), list | dict):
        raise ValueError(f"holds {shown(value)}, and an example is scored against one label. Check the column.")
    spelled = str(value).strip()
    whole = re.fullmatch(r"([-+]?\d+)(\.0+)?", spelled)
    return str(int(whole[1])) if whole else spelled


def _unpacked(value: Any) -> Any:
    """A list or map that was saved into a CSV cell as JSON or as Python prints it."""
    if isinstance(value, str) and re.match(r"""\s*[\[{]\s*["'\d{\]]""", value):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                return parse(value.strip())
    return value


def words(value: Any) -> list[str]:
    """A list, or text with spaces between its items."""
    items = _unpacked(filled(value))
    if not isinstance(items, list):
        items = text(items).split()
    if not items or any(item is None or isinstance(item, list | dict) for item in items):
        raise ValueError(f"holds {shown(value)}, which is not a list of words or tags. Correct the row.")
    return [str(item) for item in items]


def answers(value: Any) -> list[str]:
    """SQuAD's layouts, a list of texts, or one text. There are none for a question that has no answer."""
    found = _unpacked(value)
    try:
        found = found["text"] if isinstance(found, dict) else found
        items = [item["text"] if isinstance(item, dict) else item for item in found] if type(found) is list else [found]
    except KeyError:
        raise ValueError(f"holds {shown(value)}, which has no key named text. Check the column.") from None
    return [str(item) for item in items if item is not None and str(item).strip()]


def image(value: Any, folder: Path, decoded: bool) -> Any:
    """From the image itself, as `datasets` stores it, or its path from `folder`.

    Upright and in colour if `decoded`. Otherwise its bytes, once their header has been read.
    """
    from PIL import Image, ImageOps

    if isinstance(filled(value), dict):
        value = value.get("bytes") or value.get("path")
    try:
        data = value if isinstance(value, bytes) else (folder / str(value)).read_bytes()
        opened = Image.open(io.BytesIO(data))
        return ImageOps.exif_transpose(opened).convert("RGB") if decoded else data
    except (OSError, Image.DecompressionBombError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise ValueError(f"names {shown(value)}, which cannot be read: {error.strerror}. Check the path.") from None
        named = value if isinstance(value, str) else "this"
        raise ValueError(f"cannot be read: {named} is not an image. Replace it, or remove it.") from None
