"""Starting workers, talking to them, and making sure that none is left behind."""
