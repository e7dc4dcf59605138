"""Starcoder2, from its shape."""
