import json
from argparse import Namespace
from pathlib import Path

import pytest

from specrelease_api.pod import OPERATOR_VARIABLE
from specrelease_pod.serving.environment import configure
from specrelease_pod.serving.listening import FatalError
from tests.api.samples import BUNDLE
from tests.links import give_identity


@pytest.fixture
def configured(tmp_path, monkeypatch):
    (seal := tmp_path / "seal").write_text(json.dumps(BUNDLE))
    monkeypatch.setenv(OPERATOR_VARIABLE, give_identity(tmp_path)[OPERATOR_VARIABLE])

    def configured(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"SPECRELEASE_{name}", value)
        ports = {"host": None, "port": 0, "control_port": 0, "kubelet_port": 0}
        return configure(
            Namespace(seal_file=seal, state_folder=tmp_path, identity_folder=tmp_path, **ports)
        )

    return configured


def test_a_pod_grants_clients_nothing_until_its_variables_say_so(configured):
    usual = configured()
    assert (usual.allow_priority, usual.relay_routes, usual.prefix_cache) == (False, (), True)
    told = configured(
        ALLOW_PRIORITY="true",
        PREFIX_CACHE="false",
        RELAY_ROUTES="GET /a, /b/*\n",
        API_KEY_FILE="/k",
    )
    assert (told.allow_priority, told.prefix_cache, told.api_key_file) == (True, False, Path("/k"))
    assert told.relay_routes == ("GET /a", "/b/*")


@pytest.mark.parametrize(
    ("name", "least"),
    [("MAX_QUEUE", 0), ("MAX_BODY_BYTES", 1), ("HANG_SECONDS", 1), ("PROXY_LAG_SECONDS", 0)],
)
def test_a_limit_is_any_whole_number_from_its_least(configured, name, least):
    for number in (least, 45):
        assert getattr(configured(**{name: str(number)}), name.lower()) == number
    for text in (str(least - 1), "1.5", "30s"):
        with pytest.raises(FatalError, match=f"SPECRELEASE_{name} .* at least {least},"):
            configured(**{name: text})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PREFIX_CACHE", "flase"),
        ("API_KEY_FILE", ""),
        *(("OPERATOR_CERTIFICATE", it) for it in ("", "é", "x")),
    ],
)
def test_a_variable_that_cannot_be_read_stops_the_pod_by_name(configured, name, value):
    with pytest.raises(FatalError, match=f"SPECRELEASE_{name}"):
        configured(**{name: value})
