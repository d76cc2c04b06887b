"""The SLO guards' queries in a real Prometheus, on the metrics that pods really export."""

import json
import subprocess
from collections import Counter

import pytest
from prometheus_client import CollectorRegistry, start_http_server

from hack.support.kubectl import wait_for
from specrelease_api.latency import Latency
from specrelease_api.outcomes import Ending
from specrelease_operator.decide.judge.slo_queries import Window, percent_lost, percent_over
from specrelease_operator.prometheus import Endpoint
from specrelease_pod.serving.request_metrics import RequestMetrics
from specrelease_sandbox import programs
from tests.runtime.pods import free_ports

pytestmark = pytest.mark.cluster

TTFT, TPOT, DURATION = Latency
# The latency and its limit, the seconds that requests take, and the percent over the limit:
# truly, and at least and at most for a pod that has only a histogram.
TIMES = {
    "slower-but-within": (TTFT, 2, {0.1: 90, 1.1: 10}, (0, 0, 10)),
    "just-over": (TTFT, 2, {0.1: 195, 2.4: 5}, (2.5, 0, 2.5)),
    "past-every-bucket": (DURATION, 600, {1: 95, 700: 5}, (5, 0, 5)),
    "under-every-bucket": (TPOT, 1e-05, {1e-06: 50, 1: 50}, (50, 50, 100)),
    "on-a-bound": (TTFT, 1, {1: 97, 1.01: 3}, (3, 3, 3)),
}
SERVED, LEFT = 200, None
# The statuses of the candidate's one pod and of each stable pod, and the percent lost.
OUTCOMES = {
    "well": ({SERVED: 100}, [{SERVED: 100}], 0),
    "failing": ({SERVED: 90, 500: 10}, [{SERVED: 100}], 5),
    "failing-alike": ({SERVED: 90, 500: 10}, [{SERVED: 90, 500: 10}], 10),
    "failing-more": ({SERVED: 800, 500: 200}, [{SERVED: 990, 500: 10}], 10.5),
    "failing-alone": ({SERVED: 90, 500: 10}, [], 10),
    "refusing": ({SERVED: 800, 400: 200}, [{SERVED: 1000}], 10),
    "shedding": ({SERVED: 800, 429: 200}, [{SERVED: 1000}], 10),
    "given-up-on": ({SERVED: 900, LEFT: 100}, [{SERVED: 1000}], 5),
    "one-hides-another": ({SERVED: 900, 400: 100}, [{SERVED: 900, LEFT: 100}], 5),
    "bad-client": (
        {SERVED: 50, 400: 50, 429: 9, LEFT: 9},
        [{SERVED: 50, 400: 50, 429: 9, LEFT: 9}],
        0,
    ),
    "bad-client-by-weight": ({SERVED: 150, 401: 150}, 3 * [{SERVED: 50, 401: 50}], 0),
    "good-clients-stay-put": ({401: 50}, 2 * [{SERVED: 500, 401: 50}], 0),
    "no-baseline": ({SERVED: 50, 400: 50}, [], 0),
    "idle-baseline": ({SERVED: 50, 400: 50}, [{}], 0),
}
ON_A_STOCK_ENGINE = {"failing-alike": 0, "failing-more": 9.6}


class Pod:
    """It takes the same requests again before each scrape."""

    def __init__(self, namespace, name, statuses=(), latency=None, times=(), limit=None):
        self.labels, self.registry = {"namespace": namespace, "pod": name}, CollectorRegistry()
        self.metrics = RequestMetrics(self.registry)
        self.metrics.limit({latency: float(limit)} if limit else {})
        self.statuses, self.latency, self.times = Counter(statuses), latency, Counter(times)

    def collect(self):
        for status in self.statuses.elements():
            ending = Ending(whole=status == SERVED)
            ending.note(status or SERVED)
            self.metrics.count(ending)
        for seconds in self.times.elements():
            self.metrics.time(self.latency, seconds)
        for family in self.registry.collect():
            family.samples = [it._replace(labels=it.labels | self.labels) for it in family.samples]
            yield family


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder, registry = tmp_path_factory.mktemp("prometheus"), CollectorRegistry()
    for name, (latency, limit, times, _) in TIMES.items():
        registry.register(Pod(name, "new", (), latency, times, limit))
        registry.register(Pod(name, "old", (), latency, times))
    for name, (candidate, stable, _) in OUTCOMES.items():
        registry.register(Pod(name, "candidate", candidate))
        for number, statuses in enumerate(stable):
            registry.register(Pod(name, f"stable-{number}", statuses))
    server, _ = start_http_server(0, "127.0.0.1", registry)
    job = {
        "job_name": "pods",
        "static_configs": [{"targets": [f"127.0.0.1:{server.server_port}"]}],
    }
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
    (folder / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    command = [programs.fetch(print) / "prometheus", f"--web.listen-address={address}"]
    endpoint = Endpoint(f"http://{address}", confines=False)
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            wait_for("scrapes", lambda: endpoint.read("sum_over_time(up[1h]) > 3", "").value, 60)
            confined = Endpoint(endpoint.url)
            yield lambda query: confined.read(query, query.split('"')[1]).value
        finally:
            process.kill()
            server.shutdown()


@pytest.mark.parametrize("name", TIMES)
def test_requests_over_any_limit_are_counted_and_older_pods_give_bounds(read, name):
    latency, limit, _, (true, least, most) = TIMES[name]
    new, old, both = (Window(name, pods, 3600) for pods in ("new", "old", ".*"))
    assert read(percent_over(latency, limit, new, None)) == pytest.approx(true)
    assert read(percent_over(latency, limit, old, old)) == pytest.approx(least)
    assert read(percent_over(latency, limit, old, old, at_most=True)) == pytest.approx(most)
    assert read(percent_over(latency, limit, both, old)) == pytest.approx((true + least) / 2)


def test_counts_against_an_earlier_limit_are_no_reading_of_a_new_one(read):
    assert read(percent_over(TTFT, 3, Window("just-over", "new", 3600), None)) is None


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("name", OUTCOMES)
def test_failures_count_and_refusals_and_hang_ups_only_beyond_the_baselines(read, name, stock):
    every, *sides = (Window(name, pods, 3600) for pods in (".*", "candidate", "stable.*"))
    # What chance could explain is left out, so a rise reads a little low.
    true = OUTCOMES[name][-1]
    true = ON_A_STOCK_ENGINE.get(name, true) if stock else true
    assert 0.75 * true <= round(read(percent_lost(every, *sides, stock=stock)), 6) <= true
