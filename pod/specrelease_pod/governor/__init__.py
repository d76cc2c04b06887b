"""When a pod may speculate, on any engine. Pure logic: start at `governor.py`."""
