from unittest import mock

import pytest

from specrelease_operator.cluster import ApiError
from specrelease_operator.reconciler import Reconciler, _count_failure


@pytest.mark.parametrize(
    ("error", "level"),
    [
        (TimeoutError(), "WARNING"),
        (ApiError(429, "too many requests"), "WARNING"),
        (ApiError(504, "timeout"), "WARNING"),
        (ApiError(500, "failed to create typed patch object"), "ERROR"),
        (ApiError(403, "forbidden"), "ERROR"),
        (KeyError("status"), "ERROR"),
    ],
)
def test_an_outage_is_a_warning_and_anything_else_has_its_traceback(caplog, error, level):
    _count_failure(error)
    (record,) = caplog.records
    assert (record.levelname, bool(record.exc_info)) == (level, level == "ERROR")


async def test_the_operators_own_write_of_status_does_not_wake_it():
    reconciler = Reconciler(mock.MagicMock(), mock.Mock(), "chat")
    reconciler.task.cancel()

    async def wakes(metadata, **status):
        reconciler.woken.clear()
        release = {"metadata": {"uid": "1"} | metadata, "spec": {}, "status": {"uid": "1"} | status}
        await reconciler.hear(release, is_gone=False)
        return reconciler.woken.is_set()

    assert await wakes({"generation": 1, "resourceVersion": "1"})
    assert not await wakes({"generation": 1, "resourceVersion": "2"}, message="news")
    assert await wakes({"generation": 2})
    assert await wakes({"generation": 2}, uid="a backup's")
    assert await wakes({"generation": 2, "annotations": {"a": "b"}}, uid="a backup's")
