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
FORGET = f"{GROUP}/forget"
COMMANDS = (ROLLBACK, RETRY, PROMOTE, FORGET)
"""In order of precedence."""
ACKNOWLEDGED = f"{GROUP}/acknowledged"
"""Set in the write that removes a command, to tell a new command from one not yet removed."""

MANIFEST_DIGEST = f"{GROUP}/manifest"
"""On every object that the operator has made for a release."""
CONTROL_SUBJECT = f"{GROUP}/control-subject"
"""Likewise: what its pods' credentials are derived from, signed."""
RECORD, WRITTEN, SEALED_AT = f"{GROUP}/record", f"{GROUP}/bundle", f"{GROUP}/sealed-at"
"""On the two copies of a seal."""

RUNTIME_CONTAINER = "runtime"
MAX_RELEASE_NAME = 40
"""Leaves room in 63 characters for the suffixes of the objects that a release owns."""
