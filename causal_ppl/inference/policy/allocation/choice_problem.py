"""The linear program behind every allocation, and the shadow prices of its smoothed dual."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import optimize, sparse

# In typical gains. At the last, a choice is left to the lot only where it is all but tied.
TEMPERATURES = (0.3, 6e-2, 1.2e-2, 2.4e-3, 5e-4, 1e-4)
PENALTY = 1e6  # the price of a limit that cannot be met
RADIUS = 12.0  # temperatures, by which one solution may move the net value of an alternative
MOST_WEIGHED = 100_000  # alternatives in one solution; with more, a sample of the units serves


@dataclass(frozen=True)
class Problem:
    """Each unit takes one of its alternatives, which lie together, and totals must fit the room.

    A minimum is a negative use. Units of no weight follow the prices, and count for nothing.
    """

    unit: np.ndarray
    value: np.ndarray
    use: sparse.csr_array  # (alternatives, limits)
    weight: np.ndarray  # of each unit
    room: np.ndarray

    @cached_property
    def starts(self) -> np.ndarray:
        return np.flatnonzero(np.diff(self.unit, prepend=-1))

    def best(self, net_value: np.ndarray) -> np.ndarray:
        return np.maximum.reduceat(net_value, self.starts)

    def net_value(self, prices: np.ndarray) -> np.ndarray:
        return self.value - self.use @ prices

    def total(self, chosen: np.ndarray) -> np.ndarray:
        """The use of these alternatives."""
        return self.weight[self.unit[chosen]] @ self.use[chosen]

    def chances(self, prices: np.ndarray, temperature: float) -> tuple[np.ndarray, np.ndarray]:
        """Each alternative's softmax, and each unit's smoothed best net value."""
        net_value = self.net_value(prices)
        best = self.best(net_value)
        odds = np.exp(((net_value - best[self.unit]) / temperature).clip(-50))
        sums = np.add.reduceat(odds, self.starts)
        return odds / sums[self.unit], best + temperature * np.log(sums)

    def drawn(self, prices: np.ndarray, lots: np.ndarray) -> np.ndarray:
        """Each unit's best alternative, with ties settled by its lot in [0, 1)."""
        cumulative = self.chances(prices, TEMPERATURES[-1])[0].cumsum()
        ends = np.append(0.0, cumulative[np.append(self.starts[1:], len(self.unit)) - 1])
        return cumulative.searchsorted(ends[:-1] + np.diff(ends) * lots.clip(1e-6, 1 - 1e-6))

    def prices(
        self, start: np.ndarray | None = None, temperatures: tuple[float, ...] = TEMPERATURES
    ) -> np.ndarray:
        """Those at which choices by softmax fit the room, as the temperature falls."""
        prices = np.zeros(len(self.room)) if start is None else start
        for temperature in temperatures if len(prices) and len(self.unit) else ():
            radius, is_short = RADIUS * temperature, True
            while is_short:
                prices, is_short = self._near(prices, radius)._moved(prices, temperature, radius)
                radius *= 8
        return prices

    def _near(self, prices: np.ndarray, radius: float) -> Problem:
        """The choices that a move within the radius may change, valued against each unit's best."""
        gap = self.net_value(prices)
        gap -= self.best(gap)[self.unit]
        is_near = gap >= -2 * radius
        counts = np.add.reduceat(is_near, self.starts, dtype=np.int32)
        is_open = (counts > 1) & (self.weight > 0)
        room = self.room - self.total(np.flatnonzero(is_near & ~is_open[self.unit]))
        units, step = np.flatnonzero(is_open), 1 + counts[is_open].sum() // MOST_WEIGHED
        if step > 1:  # like units go side by side, so that the sample has its share of each kind
            marks = self.use @ np.sqrt(np.arange(2, 2 + len(room)))
            kind = np.add.reduceat((marks + gap.round(3)) * is_near, self.starts)
            units = np.sort(units[kind[units].argsort(kind="stable")][step // 2 :: step])
        weight = self.weight[units]
        weight = weight * (self.weight[is_open].sum() / max(weight.sum(), 1e-300))
        place = np.full(len(self.weight), -1, dtype=np.int32)
        place[units] = np.arange(len(units))
        kept = np.flatnonzero(is_near & (place >= 0)[self.unit])
        use = self.use[kept]
        return replace(
            self, unit=place[self.unit[kept]], value=gap[kept], use=use, weight=weight, room=room
        )

    def _moved(self, old: np.ndarray, temperature: float, radius: float) -> tuple[np.ndarray, bool]:
        """From the prices that the values are net of. Also whether they would go further."""
        weight, across = self.weight[self.unit], self.use.T.tocsr()
        size = across.power(2) @ weight / (abs(across) @ weight).clip(1e-300)
        size[size == 0] = 1.0
        mass = across.power(2) @ (weight * self.chances(0 * old, temperature)[0])
        step = temperature / np.sqrt(mass + size**2)  # so that every curvature is about one

        def dual(steps: np.ndarray) -> tuple[float, np.ndarray]:
            chances, best = self.chances(steps * step, temperature)
            spare = (self.room - across @ (weight * chances)) * step / temperature
            return (self.weight @ best + self.room @ (steps * step)) / temperature, spare

        low, high = np.maximum(-old, -radius / size), np.minimum(PENALTY - old, radius / size)
        bounds = optimize.Bounds(low / step, high / step)
        limits = {"maxiter": 60, "gtol": 2e-3, "ftol": 1e-13}
        found = optimize.minimize(dual, 0 * old, jac=True, bounds=bounds, options=limits)
        prices = (old + found.x * step).clip(0, PENALTY)
        at_edge = np.abs(found.x * step) * size > 0.99 * radius
        return prices, bool((at_edge & (np.abs(found.jac) > 2e-3) & (prices > 0)).any())
