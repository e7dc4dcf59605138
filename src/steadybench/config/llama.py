"""Llama, from its shape."""
