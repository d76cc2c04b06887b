"""The node agent, which stands in for the kubelet and runs containers as processes."""
