"""`helm uninstall` takes the operator's rights a moment before its pods are told to stop."""

import logging
import math
import re

_REFUSAL = re.compile(r"is forbidden: User|APIForbiddenError|Unauthorized")
_MOMENT_SECONDS = 10


class LostRights(logging.Filter):
    """For the loggers of what keeps trying. A refusal is logged only once it has lasted."""

    def __init__(self) -> None:
        super().__init__()
        self._first = self._last = -math.inf

    def filter(self, record: logging.LogRecord) -> bool:
        if not _REFUSAL.search(record.getMessage()):
            return True
        if record.created > self._last + _MOMENT_SECONDS:
            self._first = record.created
        self._last = record.created
        return record.created > self._first + _MOMENT_SECONDS
