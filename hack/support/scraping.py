"""Reads a pod's metrics."""

import aiohttp
from prometheus_client.parser import text_string_to_metric_families


async def scrape(url: str, name: str, **labels: str) -> float:
    """The sum of the series of `specrelease_NAME` that have these labels."""
    async with aiohttp.request("GET", f"{url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == f"specrelease_{name}" and labels.items() <= sample.labels.items()
    )
