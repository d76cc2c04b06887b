"""What can bring requests to a release's pods. Each provider is one file."""

from specrelease_operator.traffic import http_route, inference_pool, service
from specrelease_operator.traffic.interface import Provider

PROVIDERS: tuple[Provider, ...] = (service, http_route, inference_pool)
"""In the order in which they are led. One that a release does not use does nothing."""
