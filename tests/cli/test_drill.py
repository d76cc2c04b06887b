"""`specrelease drill` against a real `specrelease serve` on a tiny model."""

import asyncio
import json
import sys
import urllib.error
import urllib.request

import pytest
from typer.testing import CliRunner

from hack.support.tiny import write_checkpoint
from specrelease_api.control import LocalDisable
from specrelease_api.drill import FAULTS, DrillAnswer, DrillOutcome
from specrelease_api.ladder import Rung, Scope
from specrelease_api.reasons import Reason
from specrelease_cli.drill.subjects import Server as Subject
from specrelease_cli.main import app
from tests.runtime.pods import Server, free_ports

TOKEN = "a token for drills"
QUICK = {
    # With so short a dwell, only limits that a busy machine cannot reach keep chance out of it.
    "performance": {
        "dwellSeconds": 0.05,
        "maxTpotSeconds": 0.02,
        "maxRequestSeconds": 600,
        "maxProfileDrift": 1000,
        "maxGoodputLossPercent": 99,
    },
    "recovery": {"backoffSeconds": 0.2},
}


def serve(folder, *flags):
    (port,) = free_ports(1)
    command = [sys.executable, "-c", "from specrelease_cli.main import app; app()", "serve"]
    command += ["--target", write_checkpoint(folder / "model"), "--port", port, *flags]
    return Server(list(map(str, command)), port, folder / "log")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drilled")
    (folder / "triggers.json").write_text(json.dumps(QUICK))
    flags = "--triggers", folder / "triggers.json", "--drill-token", TOKEN
    with serve(folder, "--proposer", "ngram", "--depth", 3, *flags) as server:
        asyncio.run(server.ready())
        yield server


def drill(url, *arguments, token=TOKEN):
    return CliRunner().invoke(app, ["drill", "--url", url, "--token", token, *arguments])


def get(server, path):
    with urllib.request.urlopen(server.url + path) as response:
        return json.load(response)


def test_every_fault_is_caught_and_its_decision_can_be_fetched(server):
    result = drill(server.url)
    assert result.output.endswith(f"{len(FAULTS)} passed, 0 failed, 0 skipped\n"), result.output
    assert result.exit_code == 0
    causes = [disable["cause"] for disable in get(server, "/disables")]
    assert {cause["reasonCode"] for cause in causes} == set(Reason) - {Reason.DRAFTER_OVERLOADED}
    for cause in causes:
        record = get(server, f"/decisions/{cause['controllerDecisionId']}")
        assert record == cause["controllerDecision"]
    assert get(server, "/decisions")
    with pytest.raises(urllib.error.HTTPError, match="404"):
        get(server, "/decisions/none")
    assert asyncio.run(server.metric("local_disables_total", reason="AuditMismatch")) == 1
    assert asyncio.run(server.metric("unready_total", reason="DraftCacheBehind")) >= 1
    assert asyncio.run(server.metric("decisions_total")) > 0


def test_a_wrong_token_injects_nothing(server):
    before = get(server, "/disables")
    result = drill(server.url, "InvalidVerdict", token="another")
    assert (result.exit_code, "not this server's drill token" in result.output) == (2, True)
    assert get(server, "/disables") == before


def test_a_round_with_drafts_after_a_fault_fails_the_drill(monkeypatch):
    disable = LocalDisable(
        number=1,
        time=0,
        scope=Scope.RELEASE,
        cause=Reason.INVALID_VERDICT.cause("x"),
        state_before=Rung.ENABLED,
        state_after=Rung.TARGET_ONLY,
    )
    outcome = DrillOutcome(noticed=True, disable=disable, rounds_held=9, speculative_rounds_held=1)
    answer = DrillAnswer(release_id="id", rung=Rung.ENABLED, time=1, outcome=outcome)
    monkeypatch.setattr(Subject, "ask", lambda *_: answer)
    result = drill("unused", "invalidverdict")
    assert (result.exit_code, "FAIL  1 of the 9 rounds" in result.output) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "either --url"), (["--url", "x", "Typo"], "Typo is not"), (["--url", "x"], "not a URL")],
)
def test_bad_arguments_are_named(arguments, words):
    result = CliRunner().invoke(app, ["drill", *arguments])
    assert (result.exit_code, words in result.output) == (2, True)
