"""What runs inside a stock engine's own process. It needs the standard library and that engine."""
