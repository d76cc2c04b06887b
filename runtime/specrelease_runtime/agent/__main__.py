"""The agent container's entry point."""

from specrelease_runtime.pod import main

main("specrelease_runtime.agent.agent")
