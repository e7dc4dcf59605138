"""Scores on labelled data, and drift from the float32 model."""
