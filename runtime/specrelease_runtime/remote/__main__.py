"""A drafter pod's entry point."""

from specrelease_runtime.pod import main

main("specrelease_runtime.remote.drafter")
