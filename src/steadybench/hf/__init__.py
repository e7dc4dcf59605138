"""What knows transformers: sources, tasks, data, scores and sizes. Only a worker imports it."""
