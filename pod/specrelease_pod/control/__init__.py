"""The control port, and what a pod keeps in order to report on it."""
