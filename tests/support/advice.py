"""Doing what a refusal says, as a user would who has only its words."""

import re

_KEY = r"(?:backend|model|quantization|scenario|launcher)(?:\.\w+)*"
_SETTING = re.compile(rf"(?<![\w.=])({_KEY})=([^\s,;]*[^\s,;.:])")
_NAMED = re.compile(rf"(?<![\w.=])(?:{_KEY}(?==)|{_KEY}\.\w+|model_kwargs\.\w+)")
_STEP = re.compile(r"(?:^|(?<=[.?] ))(?:Or |If not, )?(?:Use|Set|Add|Remove|Keep|Give|Change|[Ww]rite|choose)\b.*")
# What a user would put for the words in capitals, and for a key that is named without a value.
_FILLED = {"NAME_OR_FOLDER": "a/b", "FILE.py:NAME": "code.py:build", "HOST:PORT": "localhost:29400", ":NAME": ":build"}
_VALUES = {
    "quantization.dataset.path": "data.csv",
    "quantization.dataset.calibration_split": "train",
    "scenario.dataset.path": "data.csv",
    "model.num_kv_heads": 2,
    "model.rope_theta": 10000,
}


def _key(word):
    return word.partition("=")[0].lstrip("+")


def without(words, keys):
    """A choice such as quantization=bnb_8bit takes its own keys with it."""
    keys = [f"backend.{key}" if key.startswith("model_kwargs") else key for key in keys]
    kept = [word for word in words if _key(word) not in keys]
    inner = tuple(f"{key}." for key in keys)
    return [word for word in kept if not _key(word).startswith(inner)]


def changed(words, settings):
    """`settings` holds overrides, and ~KEY for one to leave out."""
    words = without(words, [word[1:] for word in settings if word[0] == "~"])
    new = [word for word in settings if word[0] != "~"]
    return [*(word for word in words if _key(word) not in map(_key, new)), *new]


def ways_out(words, message):
    """A command for each alternative that the message spells out in keys."""
    if not (step := _STEP.search(message)):
        return []
    named = list(dict.fromkeys(_NAMED.findall(message[: step.start()])))
    ways = []
    advice = re.split(r"\. (?:Under|These) ", step[0])[0]
    for clause in re.split(rf"[,.;] [Oo]r |; |, a | or (?={_KEY}=)", advice):
        for text, value in _FILLED.items():
            clause = clause.replace(text, value)
        if re.match(r"(Keep one|(Remove|Change) one of them)\b", clause):
            ways += [way for key in named if (way := without(words, [key])) != words]
        elif re.match(r"Remove (it|them|that key|the key)\b", clause):
            ways.append(without(words, [key for key in named if "." in key][:1] or named[:1]))
        elif clause.lower().startswith("remove"):
            ways.append(without(words, _NAMED.findall(clause.partition(" to ")[0])))
        elif value := re.match(r"(?:Set|set) it to (\w+)", clause):
            ways.append(changed(words, [f"{named[0]}={value[1]}"]))
        else:
            clause, _, replaced = clause.partition(" in place of ")
            settings = [f"{key}={value}" for key, value in _SETTING.findall(clause)]
            gone = [f"~{key}" for key in _NAMED.findall(replaced)[:1] + named[:1] * ("instead" in clause)]
            asked_for = named[-1:] if clause.startswith("Set it.") else _NAMED.findall(clause)
            settings += [f"{key}={_VALUES[key]}" for key in asked_for if key in _VALUES]
            ways += [changed(words, [*gone, *settings])] if settings else []
    return ways


def leads_out(words, refusal_of, met):
    """Whether the command runs, or does after the advice of other refusals than those already met."""
    message = refusal_of(words)
    if message is None:
        return True
    if message in met or len(met) > 2:
        return False
    return any(leads_out(way, refusal_of, [*met, message]) for way in ways_out(words, message))
