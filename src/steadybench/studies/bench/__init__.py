"""Measures points: one at a time, or in heats in which live workers take turns."""
