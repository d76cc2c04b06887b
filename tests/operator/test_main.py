import base64
import logging
import subprocess
import sys
from unittest import mock

import pytest
from aiohttp import ClientConnectionError

from hack.support import ROOT
from specrelease_operator import main
from specrelease_operator.cluster import ClusterError
from specrelease_operator.cluster.lost_rights import LostRights
from specrelease_operator.settings import ChartValues


async def test_a_replica_that_starts_during_an_outage_waits_for_the_api_server(monkeypatch):
    monkeypatch.setattr(main, "_RETRY_SECONDS", 0)
    outage = [ClientConnectionError(), TimeoutError(), ClusterError(503, "starting")]
    answers = [*outage, {"data": {"key": base64.b64encode(b"k" * 16)}}]
    home = mock.Mock(get=mock.AsyncMock(side_effect=answers))
    assert (await main._wait_for_key(home, ChartValues("a", "b", "c"))).secret == b"k" * 16


@pytest.mark.parametrize("late", sorted(it.stem for it in ROOT.glob("crds/*.yaml")))
async def test_a_replica_does_not_lead_before_every_crd_is_served(monkeypatch, caplog, late):
    monkeypatch.setattr(main, "_RETRY_SECONDS", 0)
    home, answers = mock.AsyncMock(), mock.Mock(side_effect=[False, TimeoutError(), True])
    home.serves.side_effect = lambda kind: kind.plural != late or answers()
    await main._wait_for_crds(home, ChartValues("a", "b", "c"))
    assert answers.call_count == 3 and f"the CRDs of {late} are not" in caplog.text


def test_sigterm_ends_it_cleanly_while_it_is_still_importing(tmp_path):
    (tmp_path / "aiohttp.py").write_text("import signal; signal.raise_signal(signal.SIGTERM)")
    command = [sys.executable, "-m", "specrelease_operator.main"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_refusal_is_logged_only_if_it_outlasts_an_uninstall():
    lost = LostRights()

    def is_logged(created, msg='leases "a" is forbidden: User "b" cannot get'):
        return lost.filter(logging.makeLogRecord({"created": created, "msg": msg}))

    assert [is_logged(it) for it in (0, 6, 12, 100)] == [False, False, True, False]
    assert is_logged(101, "TimeoutError()")
