"""All that uses torch or transformers. Only a worker imports it."""
