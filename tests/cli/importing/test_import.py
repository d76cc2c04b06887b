"""`make test-vllm` has the round trip through vLLM's own parser."""

import json

import pytest

from tests.cli.importing.sources import (
    MODULE,
    POD_IP,
    SERVICE,
    VLLM,
    deployment,
    group,
    imported,
    rendered,
    run,
    started,
)

PLAIN = {"args": ["org/m"]}
KEY = {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}


def script(text, *env):
    return {"command": ["sh", "-c", text], "env": list(env)}


@pytest.mark.parametrize("form", VLLM)
def test_what_a_release_runs_is_imported_as_that_release(form):
    first = imported(deployment(VLLM[form]), SERVICE)
    engine = rendered(first)
    again = {key: engine[key] for key in ("command", "args", "env")}
    bundle = imported(deployment(again))["bundle"]
    for it in (bundle, first["bundle"]):
        it["runtime"]["topology"] = {"tp": 1, "pp": 1} | it["runtime"].get("topology", {})
    assert bundle == first["bundle"]


def test_a_script_s_quotes_and_variables_are_read_as_a_shell_reads_them():
    spec = imported(deployment(VLLM["a script with variables"]))
    assert spec["service"] == {"servedModelNames": ["a b", "c"]}
    assert spec["bundle"]["runtime"]["expand"] == ["POD_IP"]
    assert started(rendered(spec))[0][-7:] == [
        *("--seed", "1", "--enforce-eager"),
        *("--kv-events-config", '{"topic": "kv@the-POD_IP@org/m"}', "--chat-template", "{{ $x }}"),
    ]


@pytest.mark.parametrize(
    ("container", "command"),
    [
        (VLLM["the guide"], None),
        (VLLM["the module"], [*MODULE, "--model"]),
        ({"command": ["tini", "--", "vllm", "serve", "org/m"]}, ["tini", "--", "vllm", "serve"]),
        ({"command": ["/start"], "args": ["--model", "org/m"]}, ["/start", "--model"]),
        ({"image": "our/vllm:1", "args": ["org/m"]}, []),
        (
            script("# vllm serve x\n. /env && vllm serve org/m"),
            ["sh", "-c", '# vllm serve x\n. /env && vllm serve "$@"', "sh"],
        ),
    ],
)
def test_the_entry_point_is_kept(container, command):
    bundle = imported(deployment(container))["bundle"]
    assert (bundle["runtime"].get("command"), bundle["target"]["model"]) == (command, "org/m")


@pytest.mark.parametrize(("tag", "control"), [("v0.9.2", "restart"), ("v0.33.0", None)])
def test_a_vllm_that_is_older_than_the_shim_is_not_given_it(tag, control):
    spec = imported(deployment(VLLM["a head"] | {"image": f"vllm/vllm-openai:{tag}"}))
    assert spec["bundle"]["runtime"].get("control") == control


def test_sglang_s_speculation_becomes_the_proposer():
    text = """python3 -m sglang.launch_server --model-path org/m --tp 4 --dp-size 2 \\
        --speculative-algorithm EAGLE3 --speculative-draft-model-path org/head \\
        --speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4 \\
        --speculative-token-map /map --mem-fraction-static 0.8 --lora-paths a=/a"""
    assert imported(deployment(script(text) | {"image": "s:1"}))["bundle"] == {
        "target": {"model": "org/m"},
        "proposer": {"method": "eagle3", "model": "org/head", "maxDepth": 3}
        | {"args": ["--speculative-token-map", "/map"]},
        "adapters": {"lora": [{"name": "a", "model": "/a"}]},
        "runtime": {"engine": "sglang", "image": "s:1", "topology": {"tp": 4}}
        | {"args": ["--dp-size", "2", "--mem-fraction-static", "0.8"]}
        | {"command": ["python3", "-m", "sglang.launch_server"]},
    }


def test_llama_cpp_s_context_is_divided_among_its_slots():
    text = "-m /m.gguf -md /d.gguf --spec-draft-n-max 4 -c 8192 -np 4 -a x,y -ngl 99"
    spec = imported(deployment({"image": "ggml-org/llama.cpp:server", "args": text.split()}))
    assert spec["bundle"]["proposer"] == {"method": "draft", "model": "/d.gguf", "maxDepth": 4}
    assert spec["service"]["servedModelNames"] == ["x", "y"]
    line = " ".join(rendered(spec)["args"])
    assert "--parallel 4 --ctx-size 8192" in line and "-ngl 99" in line


def test_the_pod_keeps_its_settings_and_rights_but_not_the_labels_that_bring_traffic():
    own = {
        "resources": {"limits": {"nvidia.com/gpu": "1"}},
        "volumeMounts": [{"name": "cache", "mountPath": "/root/.cache/huggingface"}],
        "envFrom": [{"secretRef": {"name": "hub"}}],
    }
    ports = [{"name": "api", "containerPort": 8000}, {"containerPort": 5557}]
    probe = {"httpGet": {"path": "/health", "port": "api"}, "periodSeconds": 5}
    sidecar = {"name": "logs", "image": "logs:1"}
    pod = {
        "volumes": [{"name": "cache", "persistentVolumeClaim": {"claimName": "c"}}],
        "nodeSelector": {"pool": "gpu"},
        "tolerations": [{"operator": "Exists"}],
    }
    theirs = deployment(
        PLAIN | own | {"ports": ports, "livenessProbe": probe},
        pod | {"containers": [sidecar], "terminationGracePeriodSeconds": 900},
        replicas=3,
        strategy={"rollingUpdate": {"maxUnavailable": 0}},
    )
    named = SERVICE["spec"] | {"ports": [{"port": 80, "targetPort": "api"}]}
    spec = imported(theirs, SERVICE | {"spec": named})
    template, engine = spec["template"], rendered(spec)
    assert template["metadata"] == {"labels": {"team": "a"}} and spec["replicas"] == 3
    assert pod.items() <= template["spec"].items() and sidecar in template["spec"]["containers"]
    assert own.items() <= template["spec"]["containers"][0].items()
    assert engine["ports"] == [{"containerPort": 5557}]
    assert engine["livenessProbe"]["periodSeconds"] == 5
    assert template["spec"]["securityContext"]["runAsUser"] == 0
    assert started(engine)[1]["HOME"] == "/root"
    assert spec["service"] == {"name": "llm", "port": 80, "servedModelNames": ["org/m"]}
    assert spec["rollout"] == {"maxUnavailable": 0, "drainDeadlineSeconds": 900}


@pytest.mark.parametrize(("rights", "is_root"), [({}, True), ({"runAsUser": 2000}, False)])
def test_a_pod_that_runs_as_root_is_told_where_that_is_refused(rights, is_root):
    result = run(deployment(PLAIN, {"securityContext": rights}))
    assert ("Pod Security" in result.stderr, "runAsUser: 0" in result.stdout) == (is_root, is_root)


def test_a_key_from_a_variable_goes_on_guarding_and_a_written_one_is_never_printed():
    engine = rendered(imported(deployment(script('vllm serve org/m --api-key "$KEY"', KEY))))
    assert started(engine)[1]["VLLM_API_KEY"] == "the-KEY" and "--api-key" not in engine["args"]
    for flags in ([], ["--allow-loss"]):
        result = run(deployment({"args": ["org/m", "--api-key=hunter2"]}), flags=flags)
        assert "VLLM_API_KEY" in result.stderr and "hunter2" not in result.output


def test_the_release_is_not_labelled_as_the_old_application_s():
    labels = {"app.kubernetes.io/instance": "old", "team": "a"}
    theirs = deployment(PLAIN) | {"metadata": {"name": "llm", "labels": labels}}
    assert json.loads(run(theirs, flags=["-o", "json"]).stdout)["metadata"]["labels"] == {
        "team": "a"
    }


def test_a_group_of_one_pod_and_a_model_in_a_bucket_are_carried():
    assert imported(group(PLAIN, PLAIN, {"size": 1})) == imported(deployment(PLAIN))
    spec = imported(deployment({"args": ["s3://b/m"]}), flags=["--model-version", "7"])
    assert spec["bundle"]["target"] == {"model": "s3://b/m", "revision": "7"}


def test_a_pool_is_named_and_does_not_select_the_new_pods_by_itself():
    pool = POOL | {"apiVersion": "inference.networking.k8s.io/v1", "metadata": {"name": "p"}}
    spec = imported(deployment(PLAIN), pool)
    assert spec["service"]["inferencePool"] == "p"
    assert spec["template"]["metadata"]["labels"] == {"team": "a"}


def with_flags(*words):
    return [deployment({"args": ["org/m", *words]})]


HOOK = {"preStop": {"httpGet": {"path": "/sleep", "port": 8080}}}
PROXY = {"name": "proxy", "image": "p", "ports": [{"containerPort": 8000}]}
POOL = {"kind": "InferencePool", "spec": {"selector": {"matchLabels": {"app": "llm"}}}}
TABLE = {"method": "ngram", "num_speculative_tokens": 3}
TABLE |= {"num_speculative_tokens_per_batch_size": [[1, 8, 3]]}


@pytest.mark.parametrize(
    ("documents", "named"),
    [
        (with_flags("--tokenizer", "org/other"), "--tokenizer"),
        (with_flags("--config", "/c.yaml"), "--config"),
        (with_flags("--ssl-keyfile=/k"), "--ssl-keyfile"),
        (with_flags("-sc", json.dumps(TABLE)), "controller.schedule"),
        ([deployment(PLAIN, {"containers": [PROXY]})], "port 8000 of proxy"),
        ([deployment(PLAIN), SERVICE, POOL], "InferencePool"),
        ([deployment(PLAIN), SERVICE, SERVICE | {"metadata": {"name": "b"}}], "Service b"),
        ([deployment({"args": ["org/m", "--port=8080"], "lifecycle": HOOK})], "lifecycle"),
    ],
)
def test_what_cannot_be_carried_over_is_named_and_left_out_only_if_that_is_allowed(
    documents, named
):
    refused, allowed = run(*documents), run(*documents, flags=["--allow-loss"])
    assert (refused.exit_code, refused.stdout, allowed.exit_code) == (1, "", 0)
    assert named in refused.stderr and named in allowed.stderr


@pytest.mark.parametrize(
    ("documents", "said"),
    [
        ([SERVICE, 3], "no Deployment"),
        ([deployment(script("trtllm-serve org/m"))], "TensorRT-LLM"),
        ([deployment(PLAIN) | {"metadata": {}}], "give --name"),
        ([deployment({"args": ["org/m", None]})], "args[1]: is empty"),
        ([deployment(script("vllm serve m" + "\n  # a # b" * 99 + "\nx"))], "not one plain"),
        ([deployment(PLAIN)] * 2, "--workload"),
        ([deployment({"image": "nginx"})], "--engine"),
        ([deployment({"args": ["--seed", "1"]})], "name no model"),
        ([deployment({"args": ["org/m", "--seed", 1]})], "args[2]: should be a valid string"),
        ([{"kind": "Deployment", "spec": []}], "containers: is required"),
        ([deployment({"args": ["s3://b/m"]})], "--model-version"),
        ([deployment({"args": ["$(POD_IP)"], "env": [POD_IP]})], "comes from POD_IP"),
        ([deployment(script("vllm serve org/m | tee log"))], "not one plain command"),
        ([deployment(script("vllm serve org/m\necho over"))], "not one plain command"),
        ([deployment(script('vllm serve org/m --seed "$(date +%s)"'))], "only a shell"),
        ([deployment(script("KEY=2; vllm serve org/m --seed $KEY", KEY))], "$KEY does not"),
        ([deployment(script("vllm serve org/m --seed 1 $KEY", KEY))], "any number"),
        (with_flags("--max-model-len", "auto"), "plain number"),
        (with_flags("-sc", "{method: ngram}"), "not a JSON object"),
        (with_flags("-sc", '{"model": "org/d", "num_speculative_tokens": 3}'), "works out method"),
        (with_flags("-sc", json.dumps(TABLE | {"rejection_sample_method": "fly"})), "would not"),
    ],
)
def test_what_cannot_be_read_prints_no_release_and_says_why(documents, said):
    result = run(*documents, flags=["--allow-loss"])
    assert (result.exit_code, result.stdout) == (1, "") and said in result.stderr


def test_what_the_api_server_filled_in_is_left_out_and_what_was_chosen_is_kept():
    source = deployment({"args": ["org/m"], "terminationMessagePolicy": "File"})
    source["spec"]["template"]["spec"] |= {"restartPolicy": "Always", "dnsPolicy": "None"}
    pod = imported(source, SERVICE)["template"]["spec"]
    assert "terminationMessagePolicy" not in pod["containers"][0] and "restartPolicy" not in pod
    assert pod["dnsPolicy"] == "None"
