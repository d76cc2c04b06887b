from unittest import mock

import pytest

from specrelease_operator.cluster import ClusterError, Namespace
from specrelease_operator.observe.holds import Holds


def failing(monkeypatch, status):
    monkeypatch.setattr(Namespace, "each", mock.Mock(side_effect=ClusterError(status, "no")))
    return Holds(None, mock.Mock(watched=()))


async def test_with_no_crd_there_are_no_holds_and_the_log_names_the_remedy(monkeypatch, caplog):
    holds = failing(monkeypatch, 404)
    await holds.know()
    assert holds.on("team", "chat") == () and "apply crds/" in caplog.text


async def test_holds_that_cannot_be_read_are_not_taken_for_none(monkeypatch):
    with pytest.raises(ClusterError):
        await failing(monkeypatch, 403).know()
