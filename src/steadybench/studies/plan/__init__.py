"""What the points of a plan will need, and whether this machine has it."""
