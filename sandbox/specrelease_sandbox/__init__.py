"""A real Kubernetes control plane that needs neither root nor Docker."""
