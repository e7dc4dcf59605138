"""Looking at what the ONNX Runtime backend made."""

import json

import numpy as np
import onnx

_IDS = np.random.default_rng(0).integers(5, 19, (3, 21))
INPUTS = {
    "input_ids": _IDS,
    "attention_mask": (np.arange(21) < np.array([[21], [9], [4]])).astype(np.int64),
    "token_type_ids": _IDS % 2,
}


def logits(scenario):
    return scenario.engine.predict(INPUTS)["logits"]


def graph(scenario):
    return onnx.load(scenario.engine.artifact.path).graph


def ranges(scenario):
    return json.loads(scenario.engine.artifact.path.with_name("ranges.json").read_text())


def said(scenario, code):
    return "\n".join(notice["message"] for notice in scenario.session.warnings if notice["code"] == code)
