"""What keeps one client's prefixes from another's in the cache."""

import hashlib
import json


def salt_of(*parts: str | None) -> str:
    """One salt of a fixed length from a client's several. Empty if it gave none."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest() if any(parts) else ""
