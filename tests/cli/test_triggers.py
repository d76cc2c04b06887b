import pytest

from specrelease_cli.triggers import read_triggers
from specrelease_evidence.records import UnreadableData

BARE = "{recovery: {latchAfter: 7}, capacity: null}"
RELEASE = f"kind: SpeculativeRelease\nspec: {{triggers: {BARE}}}"


def read(tmp_path, text):
    (tmp_path / "file").write_text(text)
    return read_triggers(str(tmp_path / "file"))


@pytest.mark.parametrize("text", [BARE, RELEASE, f"kind: Secret\n---\n{RELEASE}"])
def test_triggers_come_bare_or_in_a_release(tmp_path, text):
    assert read(tmp_path, text).recovery.latch_after == 7


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("correctness: {rung: ENABLED}", "triggers.correctness.rung: .* TARGET_ONLY"),
        ("recovery: {backofSeconds: 1}", "triggers.recovery.backofSeconds"),
        ("- 1", "a mapping"),
        (f"{RELEASE}\n---\n{RELEASE}", "more than one"),
    ],
)
def test_a_fault_is_named(tmp_path, text, words):
    with pytest.raises(UnreadableData, match=words):
        read(tmp_path, text)
