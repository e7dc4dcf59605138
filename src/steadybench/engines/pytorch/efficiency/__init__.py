"""The work in a call, and the limits of the machine."""
