"""Carries a plan out, and tells of it."""
