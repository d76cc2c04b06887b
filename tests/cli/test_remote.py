import pytest
from typer.testing import CliRunner

from specrelease_cli.main import app

KEY = f"--drafter-key={'k' * 32}"


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (["--as-drafter"], "need --drafter"),
        (["--drafter=127.0.0.1:1", "--drafter-key=short"], "32 or more"),
        (["--drafter=127.0.0.1", KEY], "HOST:PORT"),
        (["--drafter=127.0.0.1:1", KEY], "only method draft can be remote"),
    ],
)
def test_flags_that_cannot_work_are_named(flags, why, monkeypatch, tmp_path):
    monkeypatch.setattr("specrelease_pod.exiting.exit_on_signal", lambda: None)
    result = CliRunner().invoke(app, ["serve", f"--target={tmp_path}", "--proposer=ngram", *flags])
    assert result.exit_code == 1 and why in result.output
