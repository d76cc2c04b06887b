"""What must hold of a request before it is queued, and of a round before the target reads it."""

from specrelease_pod.fault import FaultError, FaultKind
from specrelease_runtime.engine.pages import PagePool
from specrelease_runtime.engine.proposer import Proposal
from specrelease_runtime.engine.request import Request
from specrelease_runtime.engine.scheduler import Entry
from specrelease_runtime.engine.target import LoadedTarget


def check_request(request: Request, target: LoadedTarget) -> None:
    """Raises ValueError for a request that the target's release cannot serve."""
    limits = target.limits
    if request.release_id != target.settings.release_id:
        raise ValueError("the request was made for another release")
    room = limits.max_context - len(request.prompt)
    if not request.prompt or not 0 < request.max_tokens <= room:
        raise ValueError(f"a request must have a prompt and fit {limits.max_context} tokens")
    tokens = [*request.prompt, *(token for token, _ in request.sampling.logit_bias)]
    if not 0 <= min(tokens) <= max(tokens) < limits.vocabulary:
        raise ValueError(f"a token is outside the vocabulary of {limits.vocabulary}")


def check_proposal(entry: Entry, proposal: Proposal, vocabulary: int) -> None:
    if len(proposal.drafts) > entry.depth:
        message = "the proposer made more drafts than were planned"
        raise FaultError(FaultKind.INVALID_PROPOSAL, message, len(proposal.drafts), entry.depth)
    lowest = -len(proposal.unread or ())
    if not all(lowest <= token < vocabulary for token in proposal.drafts):
        raise FaultError(FaultKind.INVALID_PROPOSAL, "a draft is outside the vocabulary")


def check_pages(entry: Entry, pool: PagePool) -> None:
    needed = pool.pages_for(entry.end + entry.depth)
    written = entry.pages[entry.start // pool.page_tokens : needed]
    if entry.rows < 1 or len(entry.pages) < needed or not all(map(pool.is_private, written)):
        message = "a request would write to rows that are not its own"
        raise FaultError(FaultKind.CACHE_INVARIANT, message)
