"""All that runs in a pod and needs no torch."""
