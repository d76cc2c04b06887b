import contextlib

from hack.benchmarks.remote import Rig, faults
from hack.support.tiny import write_checkpoint

# The sandbox partitions a drafter, and `make bench-remote` runs every kind.
KINDS = ("pause", "slow")


async def test_real_servers_keep_their_output_through_a_fault_and_draft_again(tmp_path):
    target_folder, draft_folder = (
        write_checkpoint(tmp_path / name, seed=1, noise=noise, max_position_embeddings=65536)
        for name, noise in (("target", 0), ("draft", 0.1))
    )
    with contextlib.closing(Rig(target_folder, draft_folder, 3, tmp_path)) as rig:
        rows = [row async for row in faults(rig, turns=1, tokens=64, kinds=KINDS)]
    found = [(it["fault"], it["same"], it["held"], it["drafts again"]) for it in rows]
    assert found == [(fault, True, True, True) for fault in KINDS]
