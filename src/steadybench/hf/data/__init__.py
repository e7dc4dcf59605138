"""Real examples: from files or the hub to a model's inputs."""
