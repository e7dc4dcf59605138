"""The timed loop, its clocks and meters, and the interfaces that it drives. It imports no ML library."""
