import pytest

from specrelease_operator.cluster import ApiError
from specrelease_operator.reconciler import _count_failure


@pytest.mark.parametrize(
    ("error", "level"),
    [
        (TimeoutError(), "WARNING"),
        (ApiError(429, "too many requests"), "WARNING"),
        (ExceptionGroup("reads", [ApiError(504, "timeout")]), "WARNING"),
        (ApiError(500, "failed to create typed patch object"), "ERROR"),
        (ApiError(403, "forbidden"), "ERROR"),
        (KeyError("status"), "ERROR"),
    ],
)
def test_an_outage_is_a_warning_and_anything_else_has_its_traceback(caplog, error, level):
    _count_failure(error)
    (record,) = caplog.records
    assert (record.levelname, bool(record.exc_info)) == (level, level == "ERROR")
