import json
import subprocess
import sys
from dataclasses import asdict, replace

from specrelease_pod.permit import Permit, PermitHolder, PermitMode

PERMIT = Permit(id=1, mode=PermitMode.ON, depths=(3,), budget=10, expires_at=5)


def holding(permit):
    holder = PermitHolder()
    holder.accept(permit)
    return holder


def test_no_permit_an_expired_one_and_one_that_a_round_could_overspend_mean_off():
    assert PermitHolder().mode_for(0, 1) is PermitMode.OFF
    holder = holding(PERMIT)
    assert [holder.mode_for(*it) for it in ((4, 2), (5, 2), (4, 3))] == ["on", "off", "off"]
    holder.spend(7)
    assert holder.mode_for(4, 1) is PermitMode.OFF


def test_tokens_that_the_governor_had_not_counted_come_out_of_the_next_budget():
    holder = holding(PERMIT)
    holder.spend(7)
    holder.accept(replace(PERMIT, id=2))
    assert holder.mode_for(0, 1) is PermitMode.OFF
    holder.accept(replace(PERMIT, id=3, counted=7))
    assert holder.mode_for(0, 2) is PermitMode.ON


def test_an_engine_that_has_restarted_gets_only_the_budget():
    assert holding(replace(PERMIT, counted=1000)).mode_for(0, 3) is PermitMode.OFF


def test_an_older_permit_never_replaces_a_newer_one():
    holder = holding(Permit(id=2, expires_at=5))
    holder.accept(PERMIT)
    assert holder.mode_for(0, 1) is PermitMode.OFF


def test_a_permit_is_plain_json():
    assert json.loads(json.dumps(asdict(PERMIT), allow_nan=False))["mode"] == "on"


def test_what_an_engine_imports_needs_only_the_standard_library():
    script = """
import sys
before = set(sys.modules)
import specrelease_pod.fault, specrelease_pod.permit, specrelease_pod.records
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"specrelease_pod"]
