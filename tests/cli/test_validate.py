import json
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from hack.support.tiny import write_checkpoint
from specrelease_api.release import ReleaseSpec
from specrelease_cli.main import app

ROOT = Path(__file__).parents[2]
MINIMAL = (ROOT / "examples/minimal.yaml").read_text()


@pytest.fixture
def validate(tmp_path):
    def run(content, *flags):
        path = tmp_path / "release.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        result = CliRunner().invoke(app, ["validate", str(path), *flags], catch_exceptions=False)
        lines = [line.removeprefix(f"{path}: ") for line in result.output.splitlines()]
        return result.exit_code, lines

    return run


def with_spec(**spec):
    release = yaml.safe_load(MINIMAL)
    release["spec"] |= spec
    return yaml.safe_dump(release, sort_keys=False)


@pytest.mark.parametrize(
    "path",
    [*ROOT.glob("examples/*.yaml"), *ROOT.glob("hack/demo/releases/*")],
    ids=lambda p: p.name,
)
def test_the_examples_are_valid(validate, path):
    assert validate(path.read_text())[0] == 0


def runtime(**settings):
    return {"containers": [{"name": "runtime"} | settings]}


def limits(**amounts):
    return runtime(resources={"limits": amounts})


@pytest.mark.parametrize("of_drafter", [False, True])
@pytest.mark.parametrize(
    ("pod", "line"),
    [
        (limits(memory="2GB"), "containers[0].resources.limits.memory: '2GB' is not a quantity"),
        (limits(cpu="500 m"), "containers[0].resources.limits.cpu: '500 m' is not a quantity"),
        *((limits(memory=it), "is not a quantity") for it in ("2gi", "2K", "1,5", "", True, [1])),
        (limits(cpu=-1), "limits.cpu: cannot be negative"),
        (
            runtime(resources={"requests": {"cpu": 2}, "limits": {"cpu": "1500m"}}),
            "containers[0].resources.requests.cpu: 2 is more than its limit, 1500m",
        ),
        (
            {"initContainers": [{"name": "a", "resources": {"requests": {"memory": "1 Gi"}}}]},
            "initContainers[0].resources.requests.memory: '1 Gi' is not",
        ),
        (
            {"volumes": [{"name": "a", "emptyDir": {"sizeLimit": "8GB"}}]},
            "volumes[0].emptyDir.sizeLimit: '8GB' is not",
        ),
        (
            runtime(env=[{"name": "A", "value": 4}]),
            "containers[0].env[0].value: should be a valid string, not 4; put it in quotes",
        ),
        ({"nodeSelector": {"gpu": True}}, "nodeSelector.gpu: should be a valid string, not True"),
        (runtime(env={"A": "4"}), "containers[0].env: should be a valid list"),
        (runtime(resources="big"), "containers[0].resources: should be a mapping"),
        (runtime(ports=[{"containerPort": "80"}]), "containerPort: should be a valid integer"),
        (runtime(livenessProbe={"tcpSocket": {"port": 1.5}}), "tcpSocket.port: should be a port"),
        ({"hostIPC": "false"}, "hostIPC: should be a valid boolean"),
        ({"node_selector": {}}, "node_selector: unknown field"),
    ],
)
def test_a_pod_that_the_api_server_would_refuse_is_refused_by_field(
    validate, pod, line, of_drafter
):
    spec = {"template": {"spec": pod}}
    code, (found,) = validate(with_spec(**({"drafter": spec} if of_drafter else spec)))
    assert code == 1 and line in found
    assert found.startswith("spec.drafter.template.spec." if of_drafter else "spec.template.spec.")


@pytest.mark.parametrize("amount", [2, 0.5, 1e-5, "500m", ".5", "2G", "1.5Gi", "1e3", "1E", "+1k"])
def test_a_quantity_may_be_spelt_in_any_way_that_kubernetes_reads(validate, amount):
    assert validate(with_spec(template={"spec": limits(memory=amount)}))[0] == 0


def test_every_fault_is_reported_at_once_by_field_path(validate):
    code, lines = validate(
        with_spec(
            replicas="two",
            bundle={
                "target": {"model": "org/target", "revison": "v1"},
                "proposer": {"method": "eagle", "maxDepth": 99},
                "runtime": {"topology": {"tp": 2}},
            },
            canary={"stages": [{"name": "only", "exposure": 0}], "pause": True},
            rollout={"maxSurge": "lots"},
            template={"spec": {"containers": [{"name": "server", "resource": {}}]}},
        )
    )
    assert code == 1
    assert sorted(lines) == [
        "spec.bundle.proposer.maxDepth: should be less than or equal to 16, not 99",
        "spec.bundle.proposer.method: 'eagle' is not supported on the built-in engine: "
        "set runtime.engine",
        "spec.bundle.runtime.topology.tp: topology tp=2 is not supported: "
        "a replica runs on one device",
        "spec.bundle.target.revison: unknown field; did you mean revision?",
        "spec.canary.pause: unknown field; did you mean paused?",
        "spec.canary: the last stage needs an exposure above 0, or nothing would be proven",
        "spec.replicas: should be a valid integer, not 'two'",
        "spec.rollout.maxSurge: should be a whole number or a percentage, not 'lots'",
        "spec.template.spec.containers[0].name: name it runtime, or give it an image",
        "spec.template.spec.containers[0].resource: unknown field",
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (MINIMAL.replace("maxDepth", "max_depth"), "max_depth: unknown field; did you mean maxD"),
        (MINIMAL.replace("replicas: 2", 'replicas: "2"'), "refuses '2'; write 2 without quotes"),
        (MINIMAL.replace("ngram", "NGRAM"), "method: the API server refuses 'NGRAM'; write ngram"),
        *(
            (with_spec(rollout={"maxSurge": it}), "spec.rollout.maxSurge: should be a whole number")
            for it in ({"a": 1}, [1])
        ),
        ("kind: List\nitems: 3", "items: a List's items must be a list"),
        *(
            (MINIMAL.replace("replicas: 2", f"replicas: {it}"), "line 7: ")
            for it in (
                *("!!timestamp x", "!!bool x", '!!int ""', "!!float x", "2024-13-01", "9" * 5000),
                *(
                    "!!set {a}",
                    "!!binary aGk=",
                    "{{ n }}",
                    "0x" + "f" * 5000,
                    "!!python/name:os.getcwd",
                ),
            )
        ),
        (f"```yaml\n{MINIMAL}```", "remove the Markdown fence"),
        (MINIMAL.replace("ngram", "draft"), "spec.bundle.proposer: method draft needs a model"),
        (MINIMAL.replace("name: chat", "name: Chat.1"), "metadata.name: must be a DNS label"),
        (MINIMAL.replace("v1alpha1", "v1"), "apiVersion: must be"),
        (MINIMAL.replace("  bundle:", "  bundel:"), "spec.bundle: is required"),
        (MINIMAL + "  replicas: 3\n", "line 11: replicas is given twice"),
        (MINIMAL.replace("  replicas", "\treplicas"), "line 7"),
        (with_spec(maxState="PRIOR_RELEASE"), "maxState goes down to UNLOADED at most"),
        (with_spec(canary={"stages": [7]}), "spec.canary.stages[0]: should be an object"),
        (with_spec(canary={"gate": {"looks": [5]}}), "looks[0]: should be greater than or equal"),
        (with_spec(canary={"gate": {"alpha": float("nan")}}), "spec.canary.gate.alpha"),
        (with_spec(bundle="chat"), "spec.bundle: should be an object"),
        (MINIMAL.replace("kind: ", "kind:\xa0"), "no-break spaces"),
        ("", "it holds no SpeculativeRelease"),
        ("# café\n".encode("latin-1") + MINIMAL.encode(), "line 1 is not UTF-8"),
        ("[" * 5000, "nests deeper"),
        ("#" * (2 << 20), "larger than 1 MiB"),
        (
            "a0: &a0 [x]\n"
            + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 40)),
            "more than 100000 values",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and 0 < len(value) < 60 else "",
)
def test_a_faulty_file_gets_a_message_that_names_the_cause(validate, content, words):
    code, lines = validate(content)
    assert code == 1
    assert any(words in line for line in lines), lines


@pytest.mark.parametrize(
    "content",
    [
        MINIMAL.encode("utf-8-sig"),
        MINIMAL.encode("utf-16"),
        MINIMAL.replace("\n", "\r\n"),
        f"---\nkind: Secret\n---\n{MINIMAL}---\n",
        MINIMAL + "  canary:\n",
        json.dumps(yaml.safe_load(MINIMAL), indent="\t"),
        json.dumps({"kind": "List", "items": [yaml.safe_load(MINIMAL)]}),
    ],
    ids=["bom", "utf-16", "crlf", "documents", "null", "json", "list"],
)
def test_a_release_is_read_however_it_was_saved(validate, content):
    assert validate(content) == (0, ["chat is valid"])


def test_a_number_with_an_exponent_is_a_number_as_it_is_for_kubectl(validate):
    assert validate(MINIMAL + "  canary: {gate: {alpha: 5e-2}}\n") == (0, ["chat is valid"])


@pytest.mark.parametrize("place", ["", "  ", "    "])
@pytest.mark.parametrize("times", [1, 2])
def test_a_key_cannot_steer_the_terminal_or_pose_as_a_line(validate, place, times):
    code, (line,) = validate(MINIMAL + f'{place}"a\\e[2J\\nchat is valid": 1\n' * times)
    assert code == 1 and "a\\x1b[2J\\nchat is valid" in line


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ('up{namespace="${namespace}"}', "${namespace} is not filled in; write $namespace"),
        ('up{namespace="{{ namespace }}"}', "{{ namespace }} is not filled in; write $namespace"),
        ('up{pod=~"$candidatepods"}', "$candidatepods is not filled in; write $candidatePods"),
        ("rate(up[$__interval])", "$__interval is not filled in; write $namespace or $release or"),
        ('sum(up{pod=~"$stablePods|a$",job=~"($release)"})', None),
        ('label_replace(up, "a", "$1 ${2} $n ${n}", "pod", "(?P<n>.)(.*)")', None),
    ],
)
def test_a_variable_that_would_not_be_filled_in_is_named_but_still_opens(validate, query, words):
    text = with_spec(canary={"prometheus": {"checks": [{"name": "a", "query": query, "min": 1}]}})
    code, (line,) = validate(text)
    assert code == bool(words)
    assert not words or line.startswith(f"spec.canary.prometheus.checks[0].query: {words}")
    ReleaseSpec.model_validate(yaml.safe_load(text)["spec"])


def test_models_are_checked_when_asked(validate, tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    bundle = {
        "target": {"model": str(folder)},
        "proposer": {"method": "ngram"},
        "runtime": {"maxContext": 1_000_000},
    }
    assert validate(with_spec(bundle=bundle))[0] == 0
    code, (line,) = validate(with_spec(bundle=bundle), "--models")
    assert code == 1
    assert line.startswith("spec.bundle.runtime.maxContext: a context of 1000000 tokens")


@pytest.mark.parametrize(
    ("given", "gpus", "code", "said"),
    [
        ({"topology": {"tp": 8, "pp": 2}}, 4, 1, "takes 16 GPUs, but template gives a pod 4"),
        ({"topology": {"tp": 2, "pp": 2}}, 4, 0, "is valid"),
        ({"topology": {"tp": 2}}, 0, 0, "is valid"),  # They may come from a resource claim.
        ({"topology": {"pp": 2}, "engine": "llama.cpp"}, 1, 0, "warning: spec.bundle.runtime.topo"),
        ({"maxBatch": None}, 1, 0, "warning: spec.canary.gate.peakConcurrency"),
    ],
)
def test_it_tells_what_cannot_start_or_be_promoted(validate, given, gpus, code, said):
    bundle = yaml.safe_load(MINIMAL)["spec"]["bundle"]
    bundle["runtime"] = {"engine": "vllm", "maxBatch": 8} | given
    pod = runtime(resources={"limits": {"nvidia.com/gpu": gpus}})
    found, lines = validate(with_spec(bundle=bundle, template={"spec": pod}))
    assert (found, said in lines[0]) == (code, True), lines
