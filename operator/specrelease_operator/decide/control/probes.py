"""Certification under Restart: a receipt, put together from a probe of each kind of pod."""

from specrelease_api.receipts import probed_receipt, why_probes_prove_nothing
from specrelease_api.status import Revision
from specrelease_operator.decide.receipts import Certification
from specrelease_operator.decide.state import Obstacle, State
from specrelease_operator.world import by_age


def probe_pods(
    state: State, revision: Revision, kinds: tuple[bool, ...], why_not_live: str | None
) -> Certification:
    """Asks the oldest loaded pod of each kind, and offers the receipt once all have answered."""
    sealed, pods = state.seals[revision.name], by_age(state.world.pods_of(revision.name))
    loaded = [pod for pod in pods if pod.report and pod.report.agent and not pod.stopping]
    oldest = [next((pod for pod in loaded if pod.speculative == kind), None) for kind in kinds]
    asked = tuple(pod.name for pod in oldest if pod)
    agents = [pod.report.agent if pod and pod.report else None for pod in (oldest[0], oldest[-1])]
    plain, speculative = (agent.probe if agent else None for agent in agents)
    if plain is None or speculative is None:
        return Certification(asked)
    if nothing := why_probes_prove_nothing(sealed, plain, speculative):
        return Certification(asked, obstacle=Obstacle(*nothing, stalls=True))
    receipt = probed_receipt(sealed, plain, speculative).replace(why_not_live=why_not_live)
    return Certification(asked, offered=((receipt, None),))
