"""The agent: it stands before a stock engine in its pod, and speaks the control protocol."""
