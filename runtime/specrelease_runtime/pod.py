"""A runtime pod's entry point: it serves a sealed bundle, and speculates only when directed."""

from specrelease_pod.entry import main

main("specrelease_runtime.server.front")
