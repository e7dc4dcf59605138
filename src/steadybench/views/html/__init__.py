"""Stored results as one HTML file that needs no network. Python decides what is said; the page only draws."""
