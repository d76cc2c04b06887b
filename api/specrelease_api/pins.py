"""What a bundle may pin outside itself: its reports, and the release before it."""

from specrelease_api.wire import Digest, Input


class Evidence(Input):
    """Pins reports, which must be among the release's receipts. `specrelease seal` writes it."""

    receipt: Digest | None = None
    """The whole receipt, which may come in a ConfigMap beside the release. With it, the bundle is
    not certified again, and speculates only on the receipt's hardware class."""
    correctness_report: Digest | None = None
    """The comparison of output with and without speculation."""
    fault_injection_report: Digest | None = None
    """The rollback drill."""
    paired_replay_report: Digest | None = None
    """The timed replay with and without speculation."""


class Rollback(Input):
    """Where PRIOR_RELEASE leads."""

    prior_release_id: Digest | None = None
    """Refuse this bundle unless a rollback from it would reach this release."""
