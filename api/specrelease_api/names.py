"""The names that appear on cluster objects."""

GROUP = "specrelease.io"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

RELEASE_LABEL = f"{GROUP}/release"
REVISION_LABEL = f"{GROUP}/revision"
COMPONENT_LABEL = "app.kubernetes.io/component"

ROLLBACK = f"{GROUP}/rollback"
RETRY = f"{GROUP}/retry"
PROMOTE = f"{GROUP}/promote"
COMMANDS = (ROLLBACK, RETRY, PROMOTE)
"""In order of precedence."""

RUNTIME_CONTAINER = "runtime"
MAX_RELEASE_NAME = 40
"""Leaves room in 63 characters for the suffixes of the objects that a release owns."""
