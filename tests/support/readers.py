"""Tiny models with real tokenizers, data files for them, and an evaluation in this process."""

import csv
import json
import random
import string

import torch
import transformers

from steadybench.analysis.assemble import assemble
from steadybench.config.experiment import Experiment
from steadybench.core.errors import Unsupported
from steadybench.launchers.worker import trial
from steadybench.measure.session import Session
from support import records
from support.models import SIZES

WORDS = ["the", "a", "film", "good", "bad", "plot", "was", "very", "not", "dull", "fine", "in", "rome", "met"]
_LETTERS = string.ascii_lowercase + string.digits
# Any other word falls into several pieces.
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *_LETTERS[1:], *(f"##{c}" for c in _LETTERS), *".,"]


def save(folder, class_name, labels=None, **changes):
    """Its weights are large enough for its predictions to vary with the input."""
    model_class = getattr(transformers, class_name)
    names = {"id2label": dict(enumerate(labels)), "label2id": {n: i for i, n in enumerate(labels)}} if labels else {}
    torch.manual_seed(0)
    model_class(model_class.config_class(**SIZES | {"initializer_range": 0.3} | names | changes)).save_pretrained(
        folder
    )
    vocabulary = {word: index for index, word in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return folder


def load(folder):
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    return getattr(transformers, name).from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


def sentences(count, seed=0, longest=12):
    draw = random.Random(seed)
    return [" ".join(draw.choices([*WORDS, "anna", "oslo"], k=draw.randint(2, longest))) for _ in range(count)]


def write(path, rows):
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def session_for(model, scenario, **groups):
    backend = {"model": str(model), "device": "cpu"} | groups.pop("backend", {})
    experiment = Experiment.from_dict({"backend": backend, "scenario": scenario, **groups})
    if experiment.refusal:
        raise Unsupported(experiment.refusal)
    return Session(experiment, owns_process=False)


def run(model, scenario, **groups):
    session = session_for(model, scenario, **groups)
    with session.cleanup:
        rank = json.loads(json.dumps(trial(session), allow_nan=False))
    return assemble(session.experiment, ["bench"], [records.trial(rank)])


def evaluate(model, path, dataset=None, backend=None, **keys):
    scenario = {"_target_": "steadybench.config.evaluation.EvaluationConfig", **keys}
    return run(model, scenario | {"dataset": {"path": str(path), **(dataset or {})}}, backend=backend or {})


def column(result, name):
    return [float(value) for value in result.trials[0]["ranks"][0]["quality"]["columns"][name].split()]


def said(result, code):
    return "\n".join(notice["message"] for notice in result.warnings if notice["code"] == code)
