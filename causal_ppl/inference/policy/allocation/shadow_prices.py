"""The prices at which several budgets hold together, by cutting planes.

A plan that overspends one budget and underspends another shows on which side of a plane the right
prices lie. The next trial is the centre of what is left; with one budget, that is bisection.
"""

from collections.abc import Callable

import numpy as np
import torch
from scipy.optimize import linprog
from torch import Tensor

TRIALS = 40  # for each budget, at most
PRECISION = 3e-5  # on the simplex, which prices from zero to infinity are mapped to


class PriceSearch:
    """Given each budget's spend at any prices of about one. Trials serve later allowances too."""

    def __init__(self, spend: Callable[[np.ndarray], np.ndarray], budgets: int) -> None:
        self.spend, self.prices = spend, np.zeros((1, budgets))
        self.spends = spend(self.prices[0])[None]

    def around(self, allowance: np.ndarray) -> list[int]:
        """The trials whose plans can be mixed into the best one within the allowance."""
        if (self.spends[0] <= allowance).all():
            return [0]
        for _ in range(TRIALS * len(allowance)):
            centre, radius, active = self._centre(self.spends - allowance)
            if radius < PRECISION:
                break
            prices = centre / (1 - centre.sum())
            self.prices = np.vstack([self.prices, prices])
            self.spends = np.vstack([self.spends, self.spend(prices)])
        fitting = np.flatnonzero((self.spends <= allowance).all(1))
        if len(fitting):
            active.append(int(fitting[self.prices[fitting].sum(1).argmin()]))
        return active or [len(self.prices) - 1]

    def _centre(self, excess: np.ndarray) -> tuple[np.ndarray, float, list[int]]:
        """The largest ball in the simplex where no trial's `excess @ (prices - its own)` is < 0."""
        count, own = excess.shape[1], (excess * self.prices).sum(1)
        sides = np.vstack([-excess - own[:, None], -np.eye(count), np.ones(count)])
        limits = np.concatenate([-own, np.zeros(count), [1.0]])
        lengths = np.linalg.norm(sides, axis=1).clip(1e-300)
        table = np.column_stack([sides / lengths[:, None], np.ones(len(sides))])
        found = linprog(-np.eye(count + 1)[-1], table, limits / lengths, bounds=(None, None))
        active = np.flatnonzero(found.ineqlin.marginals[: len(own)] < 0).tolist()
        return found.x[:-1], found.x[-1], active


def surrounding_nets(
    spend: Callable[[Tensor], np.ndarray],
    gradient: Tensor,
    steps: Tensor,
    allowances: list[np.ndarray],
    takes_all: bool,
) -> list[Tensor]:
    """Net gradients around those at which `spend` meets each allowance; the leanest last.

    `steps` are what a price of one on each budget takes off the gradient.
    """
    searches, found = {}, {}
    for allowance in allowances:
        sign = -1 if takes_all and spend(gradient) <= allowance else 1

        def signed(prices: np.ndarray, sign: int = sign) -> np.ndarray:
            return sign * spend(gradient - sign * torch.from_numpy(prices) @ steps)

        if sign not in searches:
            searches[sign] = PriceSearch(signed, len(steps))
        for trial in searches[sign].around(sign * allowance):
            found[sign, trial] = sign * searches[sign].prices[trial]
    return [gradient - torch.from_numpy(p) @ steps for p in sorted(found.values(), key=sum)]
