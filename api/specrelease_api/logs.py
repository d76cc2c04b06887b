"""Log lines: one JSON object each, which says whose they are. A terminal gets plain text.

The operator and the pods write one JSON object to a line, or plain text to a terminal. Prompts and
output never reach a log or a metric.

- `time`, `level`, `logger`, `message`, `exception`: As usual.
- `releaseId`, `failureEpoch`: In a pod, its own. In the operator, those in the release's status, or
  those of the disable that the line tells of.
- `namespace`, `release`: In the operator, whose line it is.
- `scope`, `pod`: In the operator, those of the disable that the line tells of.
- `disable`: In a pod of the built-in engine, the whole record of a disable.
"""

import json
import logging
import sys
from contextvars import ContextVar
from datetime import UTC, datetime

from specrelease_api.wire import Json

_process: Json = {}
_task: ContextVar[Json] = ContextVar("log_fields")


def start_logging(*packages: str) -> None:
    """At INFO for these packages, and at WARNING for the libraries."""
    handler, plain = logging.StreamHandler(), "%(asctime)s %(levelname)s %(message)s"
    handler.setFormatter(logging.Formatter(plain) if sys.stderr.isatty() else JsonLines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    for package in packages:
        logging.getLogger(package).setLevel(logging.INFO)


def own_log_fields(**fields: object) -> None:
    """Gives this task, and those that it starts, fields apart from the process's."""
    _task.set(fields)


def log_release(release_id: str | None, failure_epoch: int) -> None:
    """For every later line of the task, if it has fields of its own, or else of the process."""
    _task.get(_process).update(releaseId=release_id, failureEpoch=failure_epoch)


class JsonLines(logging.Formatter):
    """A record's own fields come as `extra={"fields": {...}}`."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_task.get(_process),
            **getattr(record, "fields", {}),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({key: value for key, value in line.items() if value is not None})
