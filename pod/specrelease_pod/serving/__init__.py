"""What our own server and a stock engine's agent share."""
