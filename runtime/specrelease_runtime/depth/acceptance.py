"""How likely a draft is to be accepted at each depth, given that those before it were."""

_DECAY = 0.99
_PRIOR_WEIGHT = 2.0


class Acceptance:
    """A depth counts only the proposals that reached it, since the rest say nothing of it."""

    def __init__(self, max_depth: int) -> None:
        self._reached = [0.0] * max_depth
        self._accepted = [0.0] * max_depth

    def observe(self, asked: int, accepted: int) -> None:
        """A draft that was asked for and never made counts as rejected: it gained nothing."""
        for depth in range(min(asked, accepted + 1)):
            self._reached[depth] = self._reached[depth] * _DECAY + 1
            self._accepted[depth] = self._accepted[depth] * _DECAY + (depth < accepted)

    def rates(self) -> list[float]:
        """A depth with little evidence leans on the one before it."""
        rates, rate = [], 0.5
        for reached, accepted in zip(self._reached, self._accepted, strict=True):
            rate = (accepted + _PRIOR_WEIGHT * rate) / (reached + _PRIOR_WEIGHT)
            rates.append(rate)
        return rates

    def expected_tokens(self) -> list[float]:
        """What one request commits in a round, for each K from 0."""
        expected, survival = [1.0], 1.0
        for rate in self.rates():
            survival *= rate
            expected.append(expected[-1] + survival)
        return expected
