"""The options as dataclasses, and their rules. Nothing here imports an ML library or Hydra."""
