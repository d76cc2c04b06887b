"""Reads a service that already runs, and writes the release that would serve the same."""
