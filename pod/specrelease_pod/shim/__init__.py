"""What runs inside a stock engine's own process. It needs the standard library and that engine.

The init container copies this folder to a shared volume, where vLLM finds it through `PYTHONPATH`.
The governor stays in the agent.
"""
