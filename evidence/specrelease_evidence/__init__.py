"""Statistics that decide whether speculation helps, and the load that measures it."""
