"""A test for harm that may be asked after every pair, for ever, from a few stored numbers.

Each pair settles a bet that speculation loses more than is allowed. While it does not, the coin
that orders the blocks makes the bet fair at best, so by Ville's inequality a stake of 1 grows to
1 / ALPHA with a chance of at most ALPHA. The stake is paid in by instalments, one with each pair:
a month of lost bets then cannot hide harm that begins today.
"""

import numpy as np

from specrelease_evidence.table import Array

ALPHA = 0.01
# For each unit of log ratio, so that they suit noisy, middling and quiet pods. The last is timid
# enough to go by the mean where most pairs gain and a few lose much.
_BOLDNESS = np.array([2.0, 6.0, 24.0, 0.5])
# Half of the stake is paid in over this many pairs, and the rest never runs out.
_HALF_STAKE_PAIRS = 1000
_SUSPICIOUS_INSTALMENTS = np.array([np.inf, 6, np.inf, 60])
_HASTE, _MOST_PERCENT = 25, 25
_MOST_WEIGHT, _USUAL_PAIRS = 3, 50


def wealth_of(stored: tuple[float, ...] = ()) -> Array:
    """A bet that has not been stored has won nothing."""
    return np.pad(np.array(stored, dtype=float), (0, len(_BOLDNESS) - len(stored)))


def bet(wealth: Array, log_ratio: Array, weight: Array, pairs: int, loss_percent: float) -> Array:
    """The wealth [..., bet] after a pair whose log of speculative over K=0 goodput is [...]."""
    shortfall = np.minimum(weight, _MOST_WEIGHT) * (np.log1p(-loss_percent / 100) - log_ratio)
    odds = 1 + np.tanh(shortfall[..., None] * _BOLDNESS)
    return np.asarray((wealth + _instalment(pairs)) * odds)


def usual_load(before: Array, concurrency: Array, pairs: int) -> Array:
    """A pair's weight is its concurrency over this, so that a burst counts for more than a lull."""
    return before + (concurrency - before) / min(pairs + 1, _USUAL_PAIRS)


def evidence_of_harm(wealth: Array) -> Array:
    """Harm is shown at 1."""
    return np.asarray(ALPHA * wealth.mean(axis=-1))


def percent_to_hold_back(wealth: Array, pairs: int, usual: float) -> Array:
    """More while harm is suspected. When a pair runs has no bearing on the bet's fairness."""
    is_suspected = (wealth >= _SUSPICIOUS_INSTALMENTS * _instalment(pairs)).any(axis=-1)
    return np.where(is_suspected, min(_HASTE * usual, _MOST_PERCENT), usual)


def _instalment(pairs_before: int) -> float:
    age = _HALF_STAKE_PAIRS + pairs_before
    return _HALF_STAKE_PAIRS / (age * (age + 1))
