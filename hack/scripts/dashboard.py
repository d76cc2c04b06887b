"""The Grafana dashboard, built on Grafana's own schema."""

import json
from typing import NamedTuple

from grafana_foundation_sdk.builders import dashboard, prometheus, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from specrelease_api.outcomes import LABELS, RequestOutcome

SOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")
PODS = 'namespace="$namespace",specrelease_io_release="$release"'
RELEASE = 'release_namespace="$namespace",release_name="$release"'
REVISION = "specrelease_io_revision"


class Panel(NamedTuple):
    title: str
    unit: str
    description: str
    queries: dict[str, str]
    """By legend."""


def series(name: str, *matchers: str) -> str:
    whose = RELEASE if name.startswith("release_") else PODS
    return f"specrelease_{name}{{{','.join((whose, *matchers))}}}"


def over(operation: str, query: str, by: str = "") -> str:
    return f"{operation} by ({by}) ({query})" if by else f"{operation}({query})"


def rate(name: str, *matchers: str, by: str = "") -> str:
    return over("sum", f"rate({series(name, *matchers)}[$__rate_interval])", by)


def share(name: str, matcher: str, by: str = "") -> str:
    return f"{rate(name, matcher, by=by)} / {rate(name, by=by)}"


def split(name: str, label: str) -> dict[str, str]:
    return {f"{{{{{label}}}}}": rate(name, by=label)}


def quantiles(name: str) -> dict[str, str]:
    buckets = rate(f"{name}_seconds_bucket", by="le")
    return {f"p{it}": f"histogram_quantile({it / 100}, {buckets})" for it in (50, 95, 99)}


ACCEPTED, ANSWERED = 'result="accepted"', 'outcome="answered"'
OUTCOMES = {it: f'outcome=~"{"|".join(labels)}"' for it, labels in LABELS.items()}
ROWS = {
    "Service": (
        Panel(
            "Requests",
            "reqps",
            "By their outcome.",
            {it: rate("requests_total", matcher) for it, matcher in OUTCOMES.items()},
        ),
        Panel(
            "Queue",
            "short",
            "Choices that wait for the batch, and requests being answered.",
            {
                "waiting": over("sum", series("waiting")),
                "open": over("sum", series("open_streams")),
            },
        ),
        Panel(
            "Requests not served",
            "percentunit",
            "Refused and abandoned ones are a revision's doing only beyond the others' share.",
            {
                f"{it} {{{{{REVISION}}}}}": share("requests_total", matcher, REVISION)
                for it, matcher in OUTCOMES.items()
                if it is not RequestOutcome.SERVED
            },
        ),
        Panel("Time to first token", "s", "From arrival.", quantiles("time_to_first_token")),
        Panel(
            "Time per output token", "s", "Each request's mean.", quantiles("time_per_output_token")
        ),
        Panel(
            "Request duration",
            "s",
            "From arrival to the last token.",
            quantiles("request_duration"),
        ),
    ),
    "Policy": (
        Panel(
            "Rounds by K",
            "ops",
            "The depth that each round ran at.",
            {"K={{depth}}": rate("rounds_total", by="depth")},
        ),
        Panel(
            "Share of rounds at K=0",
            "percentunit",
            "Baseline blocks and the holdback count too.",
            {f"{{{{{REVISION}}}}}": share("rounds_total", 'depth="0"', REVISION)},
        ),
        Panel(
            "Feasible depths",
            "short",
            "How many the last decision could choose from.",
            {"{{pod}}": series("feasible_depths")},
        ),
        Panel(
            "What settled K",
            "ops",
            "Decisions by their reason, and falls to K=0 for readiness.",
            split("decisions_total", "why") | split("unready_total", "reason"),
        ),
    ),
    "Utility": (
        Panel(
            "Committed tokens",
            "ops",
            "Timely ones met maxTpotSeconds.",
            {"all": rate("output_tokens_total"), "timely": rate("timely_tokens_total")},
        ),
        Panel(
            "Goodput over K=0, by the gate",
            "percentunit",
            "The canary's latest analysis with its bounds, or the holdback. Under 100% is a loss.",
            {"{{source}} {{bound}}": over("max", series("release_goodput_ratio"), "source, bound")},
        ),
        Panel(
            "Goodput over K=0, by the pods",
            "percentunit",
            "Recent speculative rounds against the profile. Under 100% is a loss.",
            {
                f"{{{{{REVISION}}}}} {{{{bound}}}}": over(
                    "avg", series("goodput_ratio"), f"{REVISION}, bound"
                )
            },
        ),
        Panel(
            "Exposure",
            "percentunit",
            "The share of the stage's tokens that the candidate made speculating.",
            {"exposure": over("max", series("release_exposure_ratio"))},
        ),
    ),
    "Acceptance": (
        Panel(
            "Drafts reached",
            "ops",
            "Those that followed only accepted ones, by their place.",
            split("eligible_drafts_total", "depth"),
        ),
        Panel(
            "Accepted, by depth",
            "percentunit",
            "Of the drafts that were reached.",
            {"{{depth}}": share("eligible_drafts_total", ACCEPTED, "depth")},
        ),
        Panel(
            "Accepted, by revision",
            "percentunit",
            "A revision fixes the proposer and the target.",
            {f"{{{{{REVISION}}}}}": share("draft_tokens_total", ACCEPTED, REVISION)},
        ),
        Panel(
            "Accepted, by segment",
            "percentunit",
            "First drafts, by the request's sampler and the length of its context.",
            {
                "{{sampler}}, {{context}}": over(
                    "avg", series("segment_acceptance_ratio"), "sampler, context"
                )
            },
        ),
    ),
    "Cost": (
        Panel(
            "Time in rounds",
            "percentunit",
            "Of one pod's time. A GPU's work, and the wait for it, show under accept.",
            split("stage_seconds_total", "stage"),
        ),
        Panel(
            "Rows for each committed token",
            "short",
            "The proposer's include catching up after a rejection or K=0.",
            {
                it: f"{rate(f'{it}_rows_total')} / {rate('output_tokens_total')}"
                for it in ("target", "proposer")
            },
        ),
        Panel(
            "Graph hits",
            "percentunit",
            "Passes of the target that a CUDA graph held. 0 on a CPU.",
            {"graph": share("launches_total", 'launch="graph"')},
        ),
        Panel(
            "KV pages",
            "short",
            "Used pages include those that drafts hold for a round.",
            {"{{state}}": over("sum", series("kv_pages"), "state")},
        ),
        Panel(
            "Memory left for drafts",
            "bytes",
            "Below 0 is ReserveBreached.",
            {"{{pod}}": series("memory_headroom_bytes")},
        ),
        Panel(
            "Profile drift",
            "short",
            "Round times over the profile's envelope.",
            {"{{pod}}": series("profile_drift")},
        ),
    ),
    "State": (
        Panel(
            "Pods by state",
            "short",
            "How far down the ladder they are.",
            {"{{rung}}": over("sum", series("rung"), "rung")},
        ),
        Panel(
            "Choices by cache state",
            "short",
            "TARGET_FRONTIER has a token that the next round reads.",
            {"{{state}}": over("sum", series("sequences"), "state")},
        ),
        Panel(
            "Disables and audits",
            "ops",
            "Failed invariants are among the reasons.",
            split("local_disables_total", "reason")
            | {"audit {{result}}": rate("audits_total", by="result")},
        ),
        Panel(
            "Stale results and failed rounds",
            "ops",
            "Neither was published.",
            {"discarded": rate("discarded_results_total"), "failed": rate("failed_rounds_total")},
        ),
    ),
    "Placement": (
        Panel(
            "Time of a remote ask",
            "s",
            "Its parts, on average.",
            {
                "{{part}}": f"{rate('remote_seconds_total', by='part')} "
                f"/ scalar({rate('remote_asks_total', ANSWERED)})"
            },
        ),
        Panel(
            "Remote asks",
            "ops",
            "A timeout is a missed deadline.",
            split("remote_asks_total", "outcome"),
        ),
        Panel(
            "Waiting for the drafter",
            "percentunit",
            "Of each target's time.",
            {"{{pod}}": rate("remote_idle_seconds_total", by="pod")},
        ),
        Panel(
            "Parallel rounds",
            "percentunit",
            "The rest are ordinary.",
            {"parallel": share("remote_rounds_total", 'coordination="parallel"')},
        ),
    ),
}
DISABLES = series("release_disable_timestamp_seconds")
TRACE = "scope, reason, raised_by, release_id, profile, decision, failure_epoch"


def _graph(panel: Panel, span: int) -> timeseries.Panel:
    graph = timeseries.Panel().title(panel.title).description(panel.description).unit(panel.unit)
    for ref, (legend, query) in zip("ABCD", panel.queries.items(), strict=False):
        graph.with_target(prometheus.Dataquery().ref_id(ref).expr(query).legend_format(legend))
    return graph.datasource(SOURCE).span(span).height(7)


def _listing(title: str, query: str, time_title: str | None = None) -> table.Panel:
    target = prometheus.Dataquery().ref_id("A").expr(query).instant().format(PromQueryFormat.TABLE)
    columns = {
        "excludeByName": {"Time": True, "Value": time_title is None},
        "renameByName": {"Value": time_title or "", "rung": "state"},
    }
    panel = table.Panel().title(title).datasource(SOURCE).with_target(target).span(24).height(5)
    panel.with_transformation(models.DataTransformerConfig(id_val="organize", options=columns))
    return panel.unit("dateTimeAsIso") if time_title else panel


def _choice(name: str, query: str) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(name).datasource(SOURCE).query(query)
    return variable.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)


def dashboard_json() -> str:
    names = 'label_values(specrelease_release_info{release_namespace="$namespace"}, release_name)'
    pods = over("max", series("runtime_info"), "pod, release_id, hardware")
    profiles = over("max", series("profile_info"), "pod, profile")
    board = (
        dashboard.Dashboard("specrelease")
        .uid("specrelease")
        .time("now-3h", "now")
        .refresh("30s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
        .with_variable(
            _choice("namespace", "label_values(specrelease_release_info, release_namespace)")
        )
        .with_variable(_choice("release", names))
        .with_panel(
            _listing(
                "Release", over("max", series("release_info"), "phase, rung, stage, release_id")
            )
        )
        .with_panel(
            _listing(
                "Pods", f"{pods} * on (pod) group_left (profile) {profiles} or on (pod) {pods}"
            )
        )
        .with_panel(
            _listing(
                "Disables",
                f"1000 * {over('max', f'max_over_time({DISABLES}[$__range])', TRACE)}",
                "time",
            )
        )
    )
    for title, panels in ROWS.items():
        board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(_graph(panel, span=8 if len(panels) % 3 == 0 else 6))
    document = json.loads(JSONEncoder().encode(board.build()))
    for number, panel in enumerate(document["panels"], start=1):
        panel["id"] = number
    # The schema leaves an annotation's fields to its data source.
    marks = {
        "name": "Disables",
        "datasource": SOURCE.to_json(),
        "enable": True,
        "iconColor": "red",
        "expr": f"1000 * {over('max', DISABLES, TRACE)}",
        "useValueForTime": True,
        "titleFormat": "{{reason}}",
        "textFormat": "release ID {{release_id}}, profile {{profile}}, decision {{decision}}, "
        "failure epoch {{failure_epoch}}",
        "tagKeys": "scope,raised_by",
    }
    return json.dumps(document | {"annotations": {"list": [marks]}}, indent=1) + "\n"
