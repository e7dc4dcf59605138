"""The bytes of a model and of its cache, worked out without its weights."""
