"""A drafter pod's entry point."""

from specrelease_pod.entry import main

main("specrelease_runtime.remote.drafter")
