import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from hack.support.tiny import write_checkpoint
from specrelease_cli.main import app
from specrelease_pod import exiting
from tests.runtime.pods import LETTERS, Server, free_ports

CLI = (sys.executable, "-c", "from specrelease_cli.main import app; app()")


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("target"), max_position_embeddings=512)


@pytest.fixture(scope="module")
def measured(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("profile") / "tiny.json"
    flags = ("--max-batch", 4, "--max-depth", 3, "--blocks", 3, "--out", out)
    result = invoke("profile", "--target", model, *flags)
    assert result.exit_code == 0, result.output
    return out, result


def test_it_shows_progress_and_writes_the_surface_with_its_plot(measured):
    out, result = measured
    assert "90%" in result.stderr
    assert "K=3" in result.stdout
    cells = json.loads(out.read_text())["surface"]["rounds"]
    assert {(it["batch"], it["depth"]) for it in cells} == {
        (batch, depth) for batch in (1, 2, 4) for depth in range(4)
    }
    plot = ElementTree.parse(out.with_suffix(".svg"))
    assert {"Batch 1", "Batch 2", "Batch 4"} <= set(plot.getroot().itertext())


async def test_serve_measures_a_profile_before_its_first_request(model, tmp_path):
    (port,) = free_ports(1)
    flags = ("--proposer", "ngram", "--port", str(port))
    with Server([*CLI, "serve", "--target", model, *flags], port, tmp_path / "log") as server:
        await server.ready()
        await server.complete(prompt="abab", max_tokens=60, logit_bias=LETTERS)
        assert await server.metric("rounds_total") > await server.metric("rounds_total", depth="0")


def test_serve_refuses_the_profile_of_another_bundle(model, measured):
    flags = ("--proposer", model, "--profile", measured[0], "--port", str(*free_ports(1)))
    command = [*CLI, "serve", "--target", model, *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "another bundle: proposer.method is ngram, not draft" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("profile --proposer none", "needs a --proposer"),
        ("profile --out /missing/profile.json", "cannot write /missing/profile.json"),
        ("profile --max-depth 17", "proposer.maxDepth"),
        ("serve --proposer ngram --profile /missing.json", "cannot read /missing.json"),
        (f"serve --proposer ngram --profile {__file__}", "is not a profile"),
        ("serve --proposer ngram --schedule 2-5", "BATCH:DEPTH"),
        ("serve --proposer ngram --schedule 2:5,2:1", "the same upToBatch"),
        ("serve --proposer ngram --schedule 2:5 --depth 3", "takes no --schedule"),
        ("serve --schedule 2:5", "needs a --proposer"),
    ],
)
def test_bad_flags_are_named_before_any_model_loads(arguments, complaint, monkeypatch):
    monkeypatch.setattr(exiting, "exit_on_signal", lambda: None)
    result = invoke(*arguments.split(), "--target", "/no/model")
    assert (result.exit_code, complaint in result.stderr) == (1, True), result.output
