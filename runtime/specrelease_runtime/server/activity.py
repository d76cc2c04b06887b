"""Whether a process is doing anything at all, as Linux tells it."""

from pathlib import Path

# In `stat`, counted from the field after the command's name.
_MAJOR_FAULTS, _USER_TIME, _SYSTEM_TIME = 9, 11, 12


def activity_of(pid: int) -> int | None:
    """Changes while it or a child, such as a compiler, computes or pages in. None if unknown."""
    folder = Path(f"/proc/{pid}")
    try:
        fields = (folder / "stat").read_text().rpartition(")")[2].split()
        children = [
            it for file in folder.glob("task/*/children") for it in file.read_text().split()
        ]
    except OSError:
        return None
    own = sum(int(fields[it]) for it in (_MAJOR_FAULTS, _USER_TIME, _SYSTEM_TIME))
    return own + sum(activity_of(int(child)) or 0 for child in children)
