import contextlib

from benchmarks.remote import Rig, faults

# The sandbox partitions a drafter, and `make bench-remote` runs every kind.
KINDS = ("pause", "slow")


async def test_real_servers_keep_their_output_through_a_fault_and_draft_again(
    target_folder, draft_folder, tmp_path
):
    with contextlib.closing(Rig(target_folder, draft_folder, 3, tmp_path)) as rig:
        rows = [row async for row in faults(rig, turns=1, tokens=64, kinds=KINDS)]
    found = [(it["fault"], it["same"], it["held"], it["drafts again"]) for it in rows]
    assert found == [(fault, True, True, True) for fault in KINDS]
