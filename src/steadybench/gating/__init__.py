"""Judging a candidate against a baseline: live, by taking turns, or from stored results."""
