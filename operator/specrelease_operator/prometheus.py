"""Asks Prometheus in the background, so that no decision ever waits for it."""

import asyncio
import io
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import requests
from prometheus_api_client.prometheus_connect import PrometheusConnect
from urllib3 import Retry
from urllib3.exceptions import HTTPError

from specrelease_operator.promql import CannotConfine, confine
from specrelease_operator.world import QueryResult

_MOST_BYTES = 1 << 18
_QUOTED_CHARACTERS = 200
# Not the event loop's own threads, which a Prometheus that hangs would fill.
_threads = ThreadPoolExecutor(8, thread_name_prefix="prometheus")


class _NoAnswer(Exception):
    pass


@dataclass(frozen=True)
class Endpoint:
    """From the chart alone: a release cannot send the operator or its token anywhere else."""

    url: str = ""
    timeout_seconds: int = 10
    token_file: str = ""
    ca_file: str = ""
    confines: bool = True
    """Whether a query reads only the series of its release's namespace."""

    @classmethod
    def from_environment(cls) -> Self:
        url, timeout, token_file, ca_file, confines = (
            os.environ.get(f"SPECRELEASE_PROMETHEUS_{name}", "")
            for name in ("URL", "TIMEOUT", "TOKEN_FILE", "CA_FILE", "CONFINES")
        )
        seconds = int(timeout or cls.timeout_seconds)
        return cls(url.rstrip("/"), seconds, token_file, ca_file, confines != "false")

    def read(self, query: str, namespace: str) -> QueryResult:
        """Blocks. Anything but one finite number, from all the data, is a problem."""
        time = datetime.now(UTC)
        try:
            result = self._ask(confine(query, namespace) if self.confines else query, namespace)
            if not result and self.confines:
                raise _NoAnswer(f"no series came back from the namespace {namespace}")
            return QueryResult(time, value=_only_number(result))
        except CannotConfine as error:
            problem = f"the chart's prometheus.confineToNamespace refuses it, since {error}"
        except _NoAnswer as error:
            problem = str(error)
        except requests.exceptions.SSLError:
            problem = "TLS with Prometheus failed; the chart's prometheus.ca names whom to trust"
        except (requests.RequestException, HTTPError):  # Their words could quote the token.
            problem = f"Prometheus could not be reached, or took over {self.timeout_seconds} s"
        except OSError as error:
            problem = f"the token or CA for Prometheus cannot be read: {error}"
        except (AttributeError, LookupError, TypeError, ValueError):
            problem = "the answer is not one that Prometheus gives"
        return QueryResult(time, problem=problem)

    def _ask(self, query: str, namespace: str) -> Any:
        if not self.url:
            raise _NoAnswer("the chart's prometheus.url is not set")
        session = requests.Session()
        session.verify = self.ca_file or True
        session.hooks["response"].append(_inspect)
        token = Path(self.token_file).read_text().strip() if self.token_file else None
        with session:
            client = PrometheusConnect(
                self.url,
                headers={"Authorization": f"Bearer {token}"} if token else {},
                retry=Retry(0, respect_retry_after_header=False),
                session=session,
                timeout=self.timeout_seconds,
            )
            # Prometheus ignores `namespace`; a label proxy in front of it confines the query to it.
            options = {"timeout": f"{self.timeout_seconds}s", "namespace": namespace}
            return client.custom_query(query, options)


class Readings:
    """The latest answer to each query that one release wants."""

    def __init__(self, endpoint: Endpoint, namespace: str, wake: Callable[[], None]) -> None:
        self.latest: dict[str, QueryResult] = {}
        self._endpoint = endpoint
        self._namespace = namespace
        self._wake = wake
        self._tasks: dict[tuple[str, int], asyncio.Task[None]] = {}

    def follow(self, intervals: dict[str, int]) -> None:
        """Keep asking exactly these queries."""
        for unwanted in self._tasks.keys() - intervals.items():
            self._tasks.pop(unwanted).cancel()
            self.latest.pop(unwanted[0], None)
        for wanted in intervals.items() - self._tasks.keys():
            self._tasks[wanted] = asyncio.create_task(self._keep_asking(*wanted))

    async def _keep_asking(self, query: str, seconds: int) -> None:
        loop, read = asyncio.get_running_loop(), self._endpoint.read
        while True:
            self.latest[query] = await loop.run_in_executor(_threads, read, query, self._namespace)
            self._wake()
            await asyncio.sleep(seconds)


def _inspect(response: requests.Response, **_: Any) -> None:
    """The client reads a reply of any size, and drops its warnings."""
    body = response.raw.read(_MOST_BYTES + 1, decode_content=True)
    response.raw.close()
    response.raw = io.BytesIO(body)
    if len(body) > _MOST_BYTES:
        raise _NoAnswer(f"over {_MOST_BYTES >> 10} KiB came back, where one series is needed")
    is_json = "json" in response.headers.get("Content-Type", "")
    answer = response.json() if is_json else {}
    if response.status_code != requests.codes.ok:
        why = str(answer.get("error", response.reason))[:_QUOTED_CHARACTERS]
        raise _NoAnswer(f"Prometheus answered {response.status_code}: {why}")
    if not is_json:
        raise ValueError
    if warnings := answer.get("warnings"):
        raise _NoAnswer(f"Prometheus warned: {str(warnings[0])[:_QUOTED_CHARACTERS]}")
    if answer.get("isPartial"):  # VictoriaMetrics says so here, and Thanos in a warning.
        raise _NoAnswer("the answer is partial, since some of its stores could not be read")
    if (shape := answer["data"]["resultType"]) not in ("scalar", "vector"):
        raise _NoAnswer(f"a {str(shape)[:_QUOTED_CHARACTERS]} came back, where a number is needed")


def _only_number(result: Any) -> float:
    is_scalar = bool(result) and not isinstance(result[0], dict)
    if not is_scalar and len(result) != 1:
        raise _NoAnswer(f"{len(result) or 'no'} series came back, where one is needed")
    _, text = result if is_scalar else result[0]["value"]
    if not math.isfinite(value := float(text)):
        raise _NoAnswer(f"{text} came back")
    return value
