"""Training a module in PyTorch: the step, the ways in which ranks share it, and its sizes."""
