"""The PyTorch backend: one file for each optimisation."""
