from datetime import UTC, datetime

import pytest

from specrelease_api.holds import Hold
from specrelease_api.ladder import Rung


@pytest.mark.parametrize("odd", [{"type": "Newer"}, {"ends": "0000-01-01T00:00:00Z"}])
def test_one_that_cannot_be_read_stops_what_it_covers_until_it_is_lifted(odd):
    def read(**more):
        spec = {"type": "Freeze", "release": "chat"} | odd | more
        return Hold.of({"kind": "Hold", "metadata": {"name": "it"}, "spec": spec})

    now = datetime.now(UTC)
    assert (read().rung, read().covers("other")) == (Rung.TARGET_ONLY, False)
    assert read().is_in_force(now) and not read(lifted={}).is_in_force(now)
