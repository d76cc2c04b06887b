"""The agent container's entry point."""

from specrelease_pod.entry import main

main("specrelease_pod.agent.process")
