"""Continuous batching with speculation. Only `step` and what it calls hold tensors."""
