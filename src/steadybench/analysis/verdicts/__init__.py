"""Judging a candidate against a baseline, from pairs or from stored results."""
