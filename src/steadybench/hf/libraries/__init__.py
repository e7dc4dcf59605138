"""Models that sentence-transformers, timm or diffusers ship. `choice.py` tells which library one is run as."""
