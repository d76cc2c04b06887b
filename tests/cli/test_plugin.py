"""What needs no cluster: init, diff of files, and the habits that all verbs share."""

import json
import subprocess
import sys
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import get_args

import pytest
import yaml
from typer.testing import CliRunner

from specrelease_api.holds import LONGEST_REASON
from specrelease_cli.main import app
from specrelease_cli.options import ReasonOption, parse_duration, parse_time
from tests.runtime.pods import free_ports


def run(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


@pytest.mark.parametrize(
    ("model", "flags", "name"),
    [
        ("org/Llama-3.1-8B_Instruct", (), "llama-3-1-8b-instruct"),
        ("/models/7b/", ("--proposer", "none"), "model-7b"),
        ("org/" + "a" * 39 + "-b", ("--proposer", "/models/small", "--gpus", 1), "a" * 39),
        ("org/big", ("--engine", "vllm", "--gpus", 4, "--token-secret", "hub"), "big"),
    ],
)
def test_init_writes_a_valid_release(model, flags, name):
    written = run("init", model, *flags).stdout
    assert yaml.safe_load(written)["metadata"] == {"name": name}
    assert run("validate", "-", input=written).exit_code == 0


@pytest.mark.parametrize(
    ("config", "method"),
    [
        ({"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 16}, "draft"),
        ({"architectures": ["LlamaForCausalLM"], "draft_vocab_size": 32000}, "eagle3"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, "eagle3"),
        ({"speculators_model_type": "eagle3"}, "eagle3"),
        ({"architectures": ["EagleLlamaForCausalLM"]}, "eagle"),
        ({"architectures": ["DeepseekV3ForCausalLMNextN"]}, "mtp"),
    ],
)
def test_init_reads_the_method_from_the_proposer_s_config(tmp_path, config, method):
    (tmp_path / "config.json").write_text(json.dumps(config))
    written = yaml.safe_load(run("init", "o/m", "--engine", "vllm", "--proposer", tmp_path).stdout)
    assert written["spec"]["bundle"]["proposer"] == {"method": method, "model": str(tmp_path)}


def test_init_asks_for_what_it_cannot_tell(tmp_path):
    (tmp_path / "config.json").write_text('{"num_hidden_layers": 1}')
    init = ("init", "o/m", "--engine", "vllm", "--proposer")
    for proposer in ("eagle3", "EAGLE-3", "/models/EAGLE3-Llama", tmp_path):
        result = run(*init, proposer)
        assert (result.exit_code, result.stdout, "--method" in result.stderr) == (1, "", True)
    assert "method: eagle\n" in run(*init, tmp_path, "--method", "eagle").stdout
    assert "method: mtp\n" in run(*init, "mtp").stdout


def test_init_refuses_what_could_not_run():
    result = run("init", "org/big", "--gpus", 2)
    assert (result.exit_code, result.stdout, "one device" in result.stderr) == (1, "", True)


def test_diff_ignores_how_a_bundle_is_spelled(tmp_path):
    old, new = tmp_path / "old.yaml", tmp_path / "new.json"
    old.write_text(run("init", "org/model").stdout)
    bundle = {"proposer": {"maxDepth": 5, "method": "ngram"}, "target": {"model": "org/model"}}
    new.write_text(json.dumps(bundle), encoding="utf-16")
    assert (run("diff", old, new).exit_code, run("diff", old, new).output) == (0, "")

    changed = run("init", "org/model", "--proposer", "org/small", "--method", "draft").stdout
    result = run("diff", old, "-", "-o", "json", input=changed)
    assert result.exit_code == 1
    assert json.loads(result.stdout)["changes"] == [
        {"field": "proposer.method", "old": "ngram", "new": "draft"},
        {"field": "proposer.model", "new": "org/small"},
    ]
    for text in ("[", "target: 3", "kind: SpeculativeRelease", ""):
        assert run("diff", old, "-", input=text).exit_code == 2


@pytest.mark.parametrize("text", [None, "", "- secret", "token: [secret", "contexts: 3", "\xff"])
def test_a_kubeconfig_that_cannot_be_used_is_named_and_not_quoted(tmp_path, text):
    if text is not None:
        (tmp_path / "config").write_text(text, encoding="latin-1")
    result = run("--kubeconfig", tmp_path / "config", "status", "chat")
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert str(tmp_path) in result.stderr and "secret" not in result.stderr


def test_a_cluster_that_is_away_is_named_and_torch_is_never_imported(tmp_path):
    server = f"http://127.0.0.1:{free_ports(1)[0]}"
    config = {
        "current-context": "it",
        "contexts": [{"name": "it", "context": {"cluster": "it"}}],
        "clusters": [{"name": "it", "cluster": {"server": server}}],
    }
    (tmp_path / "config").write_text(json.dumps(config))
    plugin = Path(sys.executable).with_name("kubectl-specrelease")
    command = [sys.executable, "-X", "importtime", plugin, "report", "chat"]
    done = subprocess.run(
        [*command, f"--kubeconfig={tmp_path}/config"], capture_output=True, text=True
    )
    assert f"error: cannot reach {server}" in done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "rich" in imported and not imported & {"torch", "numpy", "kopf"}


@pytest.mark.parametrize(
    "arguments",
    [
        *("why ../pods", "why chat -n ../x", "rollback chat --timeout 5", "why chat -o xml"),
        *("stop", "stop chat -A", "stop chat --to enabled", "stop chat --to sideways"),
        *("freeze -A --until 2001-01-01", "freeze -A --from 2999-01-02 --until 2999-01-01"),
        *("history chat --at noon", "logs chat -f -p", f"undo chat --reason {'x' * 501}"),
    ],
)
def test_wrong_usage_exits_with_2(arguments):
    assert run(*arguments.split()).exit_code == 2


def test_a_reason_may_be_as_long_as_a_hold_takes():
    assert f"Up to {LONGEST_REASON} characters" in get_args(ReasonOption)[1].help


def test_durations_are_written_as_for_kubectl():
    assert [parse_duration(it) for it in ("500ms", "1.5s", "1h30m")] == [0.5, 1.5, 5400]


def test_a_time_is_in_utc_unless_it_has_an_offset():
    spellings = ("2027-03-01 12:29:00 UTC", "2027-03-01T13:29+01:00", "2027-03-01T12:29")
    assert set(map(parse_time, spellings)) == {datetime(2027, 3, 1, 12, 29, tzinfo=UTC)}
    assert f"{parse_time('13:29'):%H:%M %Z}" == "13:29 UTC"


@pytest.mark.parametrize("verb", [it.name for it in app.registered_commands])
def test_help_fits_a_terminal_with_nothing_cut_off(verb):
    result = run(verb, "--help", env={"COLUMNS": "80"})
    described = result.stdout.partition("╭")[0] + result.stdout.rpartition("╯")[2]
    assert result.exit_code == 0 and not {"…", "`", "*"} & set(described)


def test_it_prints_its_version():
    assert run("--version").stdout == f"specrelease {version('specrelease')}\n"
