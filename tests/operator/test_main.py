import base64
from unittest import mock

from aiohttp import ClientConnectionError

from specrelease_operator import main
from specrelease_operator.cluster import ClusterError
from specrelease_operator.settings import ChartValues


async def test_a_replica_that_starts_during_an_outage_waits_for_the_api_server(monkeypatch):
    monkeypatch.setattr(main, "_RETRY_SECONDS", 0)
    outage = [ClientConnectionError(), TimeoutError(), ClusterError(503, "starting")]
    answers = [*outage, {"data": {"key": base64.b64encode(b"k" * 16)}}]
    home = mock.Mock(get=mock.AsyncMock(side_effect=answers))
    assert (await main._wait_for_key(home, ChartValues("a", "b", "c"))).secret == b"k" * 16
