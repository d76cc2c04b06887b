"""`specrelease import`: write the release that serves what a Deployment does."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, echo

from specrelease_cli.errors import CliError
from specrelease_cli.options import Format
from specrelease_cli.place import HERE, Place
from specrelease_cli.text import printable

if TYPE_CHECKING:
    from specrelease_operator.cluster import Namespace

_IN_CLUSTER = re.compile(
    r"(?:(deploy(?:ments?(?:\.apps)?)?)|lws|leaderworkersets?)/([a-z0-9][a-z0-9.-]*)"
)


def import_(
    source: Annotated[
        str, Argument(help="A file, - for standard input, deployment/NAME or lws/NAME.")
    ],
    name: Annotated[str | None, Option(help="The release's name. Unset, the workload's.")] = None,
    workload: Annotated[str | None, Option(help="Which one, if the file has several.")] = None,
    engine: Annotated[
        str | None, Option(help="vllm, sglang or llama.cpp, behind a wrapper that hides it.")
    ] = None,
    model_version: Annotated[
        str | None, Option(help="Your version or digest of a model in a bucket.")
    ] = None,
    allow_loss: Annotated[
        bool, Option("--allow-loss", help="Print it without what cannot be carried over.")
    ] = False,
    output: Annotated[Format, Option("--output", "-o", help="How to print it.")] = Format.YAML,
    place: Place = HERE,
) -> None:
    """Print the release that serves what a Deployment and its Service do. It changes nothing.

    A file may hold anything else too, as the output of `helm template` does. From a cluster it also
    reads the Services, NetworkPolicies and disruption budgets. For an autoscaler or an
    InferencePool too, pipe in `kubectl get -o yaml`.

    **What becomes what**

    - `vllm serve`, `python -m vllm.entrypoints.openai.api_server`, SGLang or llama.cpp, as a list
      or as the last command of `sh -c`: `runtime.engine`. Whatever comes before the engine's
      arguments is `runtime.command`. TensorRT-LLM is not read: start from `init --engine
      tensorrt-llm`.
    - A wrapper script whose `args` are the engine's: the same. Give `--engine` if the image's name
      does not tell.
    - The model, its parallelism, limits, names and adapters: their fields. A model in a bucket
      needs `--model-version`.
    - Speculation: `proposer`, which starts as a canary. A vLLM tagged before 0.33 gets `control:
      restart`.
    - Any other flag: `runtime.args`, as it was written.
    - `$(NAME)`, and in a script `$NAME`: its value if the manifest has it, or else
      `runtime.expand`.
    - `--api-key` or `--hf-token` from a variable: the variable that takes the flag's place.
    - Resources, volumes, variables, sidecars and scheduling: `template`, without the labels that
      the Service or the pool selects. Affinity and spread rules that selected the old pods select
      the release's. Probes keep their timings, and ask `/health`.
    - No user: root and a writable root filesystem, as before, but no capability that you do not
      add. Pod Security's `restricted` and OpenShift refuse that, so remove `runAsUser`,
      `runAsNonRoot` and `HOME` there.
    - An InferencePool that selects the pods: `service.inferencePool`.
    - The strategy and the grace period: `rollout`.
    - A LeaderWorkerSet that joins by vLLM's or SGLang's own flags, or by a command for its workers
      as with Ray: `runtime.topology.nodes`. One whose every pod is a server of its own, as under
      vLLM's hybrid data-parallel load balancing, is refused.

    Differences that it makes on purpose are notes on standard error. Behind a release, clients
    reach only the routes of inference, and `priority` is dropped. A router that finds pods by the
    Service's labels, as production-stack's does, must be pointed at the Service or at the label
    `specrelease.io/release`.

    **What cannot be carried over**

    It names each of these with the reason, and prints no release unless you give `--allow-loss`:

    - `--config`, TLS, `--root-path`, a tokenizer apart from the model, or a credential written out;
    - a tree of drafts, or a depth for each batch size;
    - a sidecar on one of the agent's ports, such as llm-d's routing proxy;
    - a sidecar or a hook that names the engine's old port, a `hostPort`, or a second Service;
    - a NetworkPolicy that selects the Service's labels or admits only the engine's old port;
    - a second InferencePool;
    - a Service or a pool that selects another workload's pods too, or a pool with several ports;
    - a LeaderWorkerSet's `subGroupPolicy` or `volumeClaimTemplates`, and any setting or argument of
      its workers that their leader lacks.
    """
    from specrelease_api.validation import validate
    from specrelease_cli.importing.engines import READERS
    from specrelease_cli.importing.release import Choices, release_of
    from specrelease_cli.importing.remarks import Remarks
    from specrelease_cli.output import print_documents

    if engine not in (None, *READERS):
        raise CliError(f"--engine takes {', '.join(READERS)}")
    remarks, choices = Remarks(), Choices(name, workload, engine, model_version)
    release = release_of(_read(source, place), choices, remarks)
    if place.namespace:
        release["metadata"]["namespace"] = place.namespace
    problems = validate(release, warnings=True)
    errors = [f"the release would be refused: {it}" for it in problems if not it.only_warns]
    losses = [f"cannot carry over {it}" for it in remarks.losses]
    if errors or (losses and not allow_loss):
        advice = [] if errors else ["change the source, or give --allow-loss and edit the release"]
        raise CliError(*losses, *errors, *advice)
    for label, lines in (("warning", [*losses, *problems]), ("note", remarks.notes)):
        for line in lines:
            echo(printable(f"{label}: {line}"), err=True)
    print_documents(output, release)


def _read(source: str, place: Place) -> list[Any]:
    from specrelease_cli.documents import read_documents
    from specrelease_evidence.records import UnreadableData

    found = _IN_CLUSTER.fullmatch(source)
    if found and not (source.endswith((".yaml", ".yml", ".json")) or Path(source).is_file()):
        from specrelease_cli.connection import on_cluster

        return on_cluster(
            place,
            lambda cluster: _in_cluster(
                cluster, "Deployment" if found[1] else "LeaderWorkerSet", found[2]
            ),
        )
    try:
        return read_documents(source)
    except UnreadableData as error:
        raise CliError(f"{source}: {error}") from None


async def _in_cluster(cluster: "Namespace", workload: str, name: str) -> list[Any]:
    from specrelease_operator.cluster import Kind

    if (deployment := await cluster.get(Kind[workload], name)) is None:
        raise CliError(f"namespace {cluster.name} has no {workload} {name}")
    kinds = Kind.Service, Kind.NetworkPolicy, Kind.PodDisruptionBudget
    around = [it | {"kind": kind.name} for kind in kinds async for it in cluster.each(kind)]
    return [deployment, *around]
