"""Pins a bundle to the exact files that it names, without torch and without loading weights."""
