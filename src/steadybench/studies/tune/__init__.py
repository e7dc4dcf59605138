"""A tune: screen each point briefly, race those that may be best, and confirm the leader on fresh data."""
