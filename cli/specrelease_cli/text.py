"""Values as people read them."""

from datetime import UTC, datetime


def printable(text: object) -> str:
    """Text from the cluster must not be able to steer a terminal, or to pose as another line."""
    return "".join(it if it.isprintable() else " " for it in str(text))


def moment(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def ago(time: datetime, now: datetime) -> str:
    seconds = max((now - time).total_seconds(), 0)
    units = ((86400, "days"), (3600, "h"), (60, "min"))
    size, unit = next((it for it in units if seconds >= 2 * it[0]), (1, "s"))
    return f"{seconds // size:.0f} {unit} ago"
