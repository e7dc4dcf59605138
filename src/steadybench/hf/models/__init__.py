"""Where a model comes from, and what it turned out to be."""
