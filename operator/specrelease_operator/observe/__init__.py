"""Reads the cluster into the snapshot that a decision is made from."""
