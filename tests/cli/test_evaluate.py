"""`specrelease evaluate` against two real servers on a tiny model."""

import asyncio
import json
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from hack.support.tiny import write_checkpoint
from specrelease_api.bundle import Bundle, release_id
from specrelease_cli.main import app
from specrelease_evidence.evaluation.folder import Folder
from tests.runtime.pods import LETTERS, free_ports
from tests.runtime.server.served import KEY, serving

EXAMPLES = Path(__file__).parents[2] / "examples/evaluate"
DESIGN = {
    "looks": [10],
    "requestsPerBlock": 2,
    "warmupRequests": 1,
    "saturationConcurrency": 2,
    "maxTokens": 12,
    "maxLagSeconds": 60,
    "margins": {"tailQuantile": 0.5},
    "extraBody": {"logit_bias": LETTERS},
    "matrix": [
        {"role": "gain", "arrivals": [{"process": "closed", "concurrency": 1}]},
        {
            "arrivals": [{"process": "trace", "load": 2}],
            "sampling": [{"temperature": 0.8}],
            "states": ["prefix-hit"],
        },
    ],
}


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    target = ("--target", write_checkpoint(tmp_path_factory.mktemp("model")), "--api-key", KEY)
    with (
        serving(tmp_path_factory.mktemp("a"), *target) as plain,
        serving(tmp_path_factory.mktemp("b"), *target, "--proposer", "ngram", "--depth", 3) as fast,
    ):
        for server in (plain, fast):
            asyncio.run(server.ready())
        yield "--baseline", plain.url, "--candidate", f"k3={fast.url}/v1"


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("trace.csv").write_text("time\n" + "\n".join(map(str, range(640 * 4))))
    rows = [{"prompt": f"private {n} abcabcabc"} for n in range(4)] + ["private question"] * 2
    Path("prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def run(*flags, **design):
        Path("design.yaml").write_text(yaml.safe_dump(DESIGN | design))
        files = ("--design", "design.yaml", "--trace", "trace.csv")
        return CliRunner().invoke(app, ["evaluate", *files, *flags], catch_exceptions=False)

    return run


def test_a_run_measures_both_servers_and_keeps_no_text(urls, evaluate):
    result = evaluate(*urls, "--workload", "prompts.jsonl", "--api-key", KEY)
    written = Path("evaluation/report.json").read_text()
    report = json.loads(written)
    (decision,) = report["decisions"]
    assert (report["formatVersion"], report["ending"], report["warnings"]) == (1, "complete", [])
    assert (decision["compared"], decision["broken"], decision["look"]) == (30, 0, 10)
    assert result.exit_code == {"Pass": 0, "Fail": 3, "Insufficient": 4}[decision["verdict"]]

    cold, warm = (cell["policies"]["k3"] for cell in report["cells"])
    depths = cold["speculation"]["acceptance"]
    assert cold["tokens"] == cold["speculation"]["tokens"] == 20 * 12
    assert sum(it["accepted"] for it in depths) == cold["accepted"] > 0
    assert [it["depth"] for it in depths] == [1, 2, 3]
    assert cold["speculation"]["reusedTokens"] == 0 < warm["speculation"]["reusedTokens"]

    for path in Path("evaluation").iterdir():
        assert not any(it in path.read_text() for it in ("private", KEY, "127.0.0.1"))
    assert evaluate("--report-only").exit_code == result.exit_code
    assert Path("evaluation/report.json").read_text() == written

    ending = json.loads(evaluate("--report-only", "-o", "json").stdout)
    assert ending["ranking"] == report["ranking"] and ending["next"] in result.stdout
    bundle = Bundle.model_validate(Folder(Path("evaluation")).bundle_of("k3"))
    assert release_id(bundle) == report["manifest"]["policies"][1]["fingerprint"]

    swapped = ("--baseline", urls[3].removeprefix("k3="), "--candidate", f"k3={urls[1]}")
    again = evaluate(*swapped, "--workload", "prompts.jsonl", "--api-key", KEY)
    assert (again.exit_code, "another model or release" in again.output) == (1, True)


def test_a_bounded_promise_is_checked_by_log_probabilities(urls, evaluate):
    matrix = [{"arrivals": [{"process": "trace", "rate": 100}]}]
    flags = ("--workload", "prompts.jsonl", "--api-key", KEY)
    evaluate(*urls, *flags, promise="BoundedNumerical", matrix=matrix)
    (decision,) = json.loads(Path("evaluation/report.json").read_text())["decisions"]
    assert (decision["compared"], decision["broken"]) == (10, 0)


def test_an_endpoint_that_cannot_serve_the_design_is_named_before_the_run(urls, evaluate):
    absent = f"--candidate=gone=127.0.0.1:{free_ports(1)[0]}"
    for result, cause in (
        (evaluate(*urls), "(HTTP 401); check --api-key"),
        (evaluate(*urls, "--api-key", KEY, absent), "gone: Cannot connect"),
        (evaluate(*urls, "--api-key", KEY, extraBody={"frobnicate": 1}), "frobnicate"),
    ):
        assert (result.exit_code, cause in result.output) == (1, True)
    assert not list(Path("evaluation").iterdir())


def test_every_fault_in_a_design_is_reported_by_field_path(evaluate):
    result = evaluate("--dry-run", look=3, matrix=[{"arrivals": [{"process": "closed"}]}])
    assert sorted(result.output.splitlines()) == [
        "error: design.yaml: look: unknown field",
        "error: design.yaml: matrix[0].arrivals[0]: "
        "a closed loop takes a concurrency, and no rate or load",
    ]


def test_a_design_may_quote_its_numbers_and_a_workloads_unused_fields_are_named(evaluate):
    Path("w.jsonl").write_text('{"prompt": "a", "n": 2}\n{"prompt": "b"}')
    matrix = [{"role": "GAIN", "arrivals": [{"process": "Closed", "concurrency": "3"}]}]
    matrix += [{"arrivals": [{"process": "trace"}]}]
    result = evaluate("--dry-run", "--workload", "w.jsonl", looks=["11"], matrix=matrix)
    assert result.exit_code == 0, result.output
    assert "11 blocks" in result.output
    assert "warning: w.jsonl: line 1: the field n is ignored" in result.output


@pytest.mark.parametrize(("name", "flags"), [("quick", ()), ("matrix", ("--trace", "trace.csv"))])
def test_the_example_designs_can_run(evaluate, name, flags):
    arguments = ["evaluate", "--dry-run", "--design", str(EXAMPLES / f"{name}.yaml"), *flags]
    assert CliRunner().invoke(app, arguments).exit_code == 0
