"""The names that appear on cluster objects."""

GROUP = "specrelease.io"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

RELEASE_LABEL = f"{GROUP}/release"
REVISION_LABEL = f"{GROUP}/revision"
SPECULATIVE_LABEL = f"{GROUP}/speculative"
"""`true` or `false`, on a stock engine's pods."""
COMPONENT_LABEL = "app.kubernetes.io/component"

ROLLBACK = f"{GROUP}/rollback"
RETRY = f"{GROUP}/retry"
PROMOTE = f"{GROUP}/promote"
COMMANDS = (ROLLBACK, RETRY, PROMOTE)
"""In order of precedence."""
ACKNOWLEDGED = f"{GROUP}/acknowledged"
"""Set in the write that removes a command, to tell a new command from one not yet removed."""

RUNTIME_CONTAINER = "runtime"
MAX_RELEASE_NAME = 40
"""Leaves room in 63 characters for the suffixes of the objects that a release owns."""
