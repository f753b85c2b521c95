"""How true spend compares with predicted spend, from tight budgets to loose."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

# A plan should overspend by more than a tenth in fewer than one log in twenty.
TOLERATED, CAUTION = 1.1, float(ndtri(0.95))


@dataclass(frozen=True)
class SpendCurve:
    """At each predicted spend per subject, the mean and sd of true spend over predicted spend."""

    predicted: tuple[float, ...] = (1.0,)
    ratio: tuple[float, ...] = (1.0,)
    sd: tuple[float, ...] = (0.0,)
    floor: float = -math.inf  # the least that a budget is charged for an action
    least: float = 1.0  # the least `caution`, so that predicted spend stays inside a budget too

    def at(self, predicted: float) -> tuple[float, float]:
        ratio, sd = (_between(predicted, self.predicted, part) for part in (self.ratio, self.sd))
        return ratio, sd

    def caution(self, budget: float) -> float:
        """A budget per subject, over the predicted spend that keeps it."""
        ratio = np.array(self.ratio)
        factor = np.maximum(ratio, (ratio + CAUTION * np.array(self.sd)) / TOLERATED).clip(
            self.least
        )
        return _between(budget, np.maximum.accumulate(factor * self.predicted), factor)


def _between(spend: float, spends: tuple | np.ndarray, values: tuple | np.ndarray) -> float:
    return float(np.interp(math.log(max(spend, 1e-300)), np.log(spends), values))
