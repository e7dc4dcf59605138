"""Shared by the tests and the scripts in benchmarks/."""
