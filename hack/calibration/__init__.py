"""Measures how often the gate is wrong: on a simulated pod, and on the real engine."""
