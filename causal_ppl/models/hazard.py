"""The family of censored times: a program is the log of a factor on a baseline hazard."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from causal_ppl.frames.anonymity import MIN_GROUP
from causal_ppl.frames.follow_up import recorded
from causal_ppl.models.families import Family

# The baseline is constant between knots: some evenly spaced, and others at the events' quantiles.
EVEN_KNOTS, MOST_KNOTS, EVENTS_PER_KNOT = 6, 20, 25
# Added to each stretch's events and rows at risk, so that an empty one has a small finite hazard.
PRIOR_EVENTS, PRIOR_ROWS = 0.01, 0.5
FINEST = 1e-9  # of the horizon: the least resolution of time
LARGEST_VALUE = 20.0


@dataclass(frozen=True)
class Hazard(Family):
    """P(T > t) = exp(-H(t) · exp(value)), with H piecewise linear.

    An event that is recorded at t happened within `step` before it, which makes the likelihood
    exact for whole-number times too. The mean is that of `min(T, horizon)`, or of `T > horizon`.
    """

    name = "hazard"
    link = "log hazard"

    knots: tuple[float, ...] = (0.0, 1.0)  # from a step before zero to the horizon
    cumulative: tuple[float, ...] = (0.0, 1.0)  # H at each
    measure: str = "rmst"

    @classmethod
    def up_to(
        cls, horizon: float, y: Tensor, measure: str = "rmst", step: float | None = None
    ) -> Hazard:
        """With knots that suit these times, and a baseline that has yet to be fitted."""
        times = y.cpu().numpy()
        gaps = np.diff(np.unique(np.abs(times).round(20)))
        step = step or max(min(gaps.min(initial=horizon), horizon), FINEST * horizon)
        events = times[(times >= 0) & (times <= horizon)]
        count = min(max(len(events) // EVENTS_PER_KNOT, 1), MOST_KNOTS)
        rough = [*np.sort(events)[(np.arange(1, count) / count * (len(events) - 1)).astype(int)]]
        rough += (np.arange(1, EVEN_KNOTS) * horizon / EVEN_KNOTS // step * step).tolist()
        values, ties = np.unique(events, return_counts=True)
        masses = values[ties >= max(len(events) / MOST_KNOTS, MIN_GROUP)]
        # Rounded, so that no knot is one subject's time.
        inner = np.unique([*(float(f"{t:.2g}") for t in rough), *masses, *(masses - step)])
        inner = inner[np.diff(inner, prepend=-step) > step / 2]
        knots = (-float(step), *inner[inner < horizon - step / 4].tolist(), horizon)
        return cls(
            knots=knots, cumulative=tuple(np.linspace(0, 1, len(knots)).tolist()), measure=measure
        )

    @property
    def step(self) -> float:
        return -self.knots[0]

    @property
    def horizon(self) -> float:
        return self.knots[-1]

    @property
    def bounds(self) -> tuple[float, float]:  # type: ignore[override]
        return 0.0, self.horizon if self.measure == "rmst" else 1.0

    def survival_at(self, time: float) -> Hazard:
        """The same hazard, whose mean is the chance of no event by an earlier time."""
        knots = (*(knot for knot in self.knots if knot < time), time)
        cumulative = tuple(np.interp(knots, self.knots, self.cumulative).tolist())
        return replace(self, knots=knots, cumulative=cumulative, measure="survival")

    @cached_property
    def _table(self) -> Tensor:
        return torch.tensor([self.knots, self.cumulative], dtype=torch.float64)

    def baseline(self, time: Tensor) -> Tensor:
        """H, which stops rising at the horizon."""
        return _between(time, *self._table.to(time))

    def outliving(self, value: Tensor, baseline: Tensor) -> Tensor:
        """The chance of no event by the time at which H is `baseline`."""
        return (-baseline * _factor(value)).exp()

    def follow_up(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's time up to the horizon, and whether it ends in an event."""
        y = y.double()
        return y.abs().clamp(max=self.horizon), (y >= 0) & (y <= self.horizon)

    def payoff(self, time: Tensor) -> Tensor:
        """What an event at this time adds to the mean. No event adds the upper bound."""
        return time.clamp(0, self.horizon) * (self.measure == "rmst")

    def payoffs(self, knots: Tensor) -> Tensor:
        """Of an event between each two knots, and then of none."""
        middles = ((knots[:-1] + knots[1:] + self.step) / 2).minimum(knots[1:])
        return torch.cat([self.payoff(middles), knots.new_tensor([self.bounds[1]])])

    @cached_property
    def _gains(self) -> tuple[float, list[tuple[float, float]]]:
        """The first payoff; then what passing each knot adds to it, with H there."""
        payoffs = self.payoffs(self._table[0])
        pairs = zip(payoffs.diff().tolist(), self.cumulative[1:], strict=True)
        return float(payoffs[0]), [pair for pair in pairs if pair[0]]

    def mean(self, value: Tensor) -> Tensor:
        (first, gains), factor = self._gains, _factor(value)
        total = torch.full_like(factor, first)
        for gain, height in gains:
            total = total.add((factor * -height).exp(), alpha=gain)
        return total

    def slope(self, value: Tensor) -> Tensor:
        factor, total = _factor(value), torch.zeros_like(value)
        for gain, height in self._gains[1]:
            total = total.add((factor * -height).exp(), alpha=gain * height)
        return -factor * total

    def encode(self, y: Tensor) -> Tensor:
        return y

    def decode(self, y: Tensor) -> Tensor:
        return self.follow_up(y)[0]

    def known_part(self, y: Tensor) -> Tensor:
        time, is_event = self.follow_up(y)
        return self.payoff(time).where(is_event, self.bounds[1])

    def squares(self, value: Tensor, y: Tensor, scale: Tensor, shape: float) -> None:
        return None

    def exposures(self, value: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The hazard that each row outlived, that of its last step, and whether it fell there."""
        (time, is_event), factor = self.follow_up(y), _factor(value)
        before, whole = self.baseline(torch.stack([time - self.step, time]))
        last = ((whole - before).to(factor) * factor).clamp(1e-30, 50)
        return before.where(is_event, whole).to(factor) * factor, last, is_event

    def distribution(self, value: Tensor, scale: Tensor, shape: float) -> dist.TorchDistribution:
        return CensoredTime(value, self, validate_args=False)

    def score(self, value: Tensor, y: Tensor, scale: Tensor, shape: float) -> tuple[Tensor, Tensor]:
        """Outlived hazard and events have one mean, so the information takes half of each.

        With the first alone, an early event would seem a wild outlier.
        """
        outlived, last, is_event = self.exposures(value, y)
        event = is_event * last / last.expm1()
        information = (outlived + event) / 2 + event * (last + event - 1)
        return event - outlived, information.clamp(min=1e-10)

    def around(self, value: Tensor, y: Tensor, weight: Tensor) -> Hazard:
        """With the likeliest baseline for these values, by expectation and maximisation."""
        knots, (time, is_event) = self._table[0].to(value.device), self.follow_up(y)
        cell = (torch.searchsorted(knots, time - self.step / 4) - 1).clamp(0, len(knots) - 2)
        exposed, cells = weight * _factor(value), len(knots) - 1
        ending = torch.bincount(cell, exposed, cells)
        part = (time - knots[cell]) / knots.diff()[cell]
        at_risk = ending.sum() - ending.cumsum(0) + torch.bincount(cell, exposed * part, cells)
        family, fallen = self, (value[is_event], y[is_event])
        for _ in range(10):
            last = family.exposures(*fallen)[1]
            events = torch.bincount(
                cell[is_event], weight[is_event] * last / -(-last).expm1(), cells
            )
            heights = ((events + PRIOR_EVENTS) / (at_risk + PRIOR_ROWS)).cumsum(0)
            family = replace(family, cumulative=(0.0, *heights.tolist()))
        return family


class CensoredTime(dist.TorchDistribution):
    """A time under a proportional hazard. A negative value -t says only that it was later than t.

    Draws are censored at the horizon alone. Choose it for churn and survival.
    """

    arg_constraints: ClassVar = {"log_factor": constraints.real}  # type: ignore[misc]
    support = constraints.real

    def __init__(self, log_factor: Tensor, hazard: Hazard, validate_args: bool | None = None):
        self.log_factor, self.hazard = log_factor, hazard
        super().__init__(log_factor.shape, validate_args=validate_args)

    def expand(self, batch_shape: torch.Size, _instance: Any = None) -> CensoredTime:  # type: ignore[override]
        return CensoredTime(self.log_factor.expand(batch_shape), self.hazard, self._validate_args)

    def log_prob(self, value: Tensor) -> Tensor:
        outlived, last, is_event = self.hazard.exposures(self.log_factor, value)
        return is_event * (-(-last).expm1()).log() - outlived

    def sample(self, sample_shape: torch.Size = torch.Size()) -> Tensor:  # type: ignore[override]  # noqa: B008
        hazard, factor = self.hazard, _factor(self.log_factor.detach().double())
        height = factor.new_empty(self._extended_shape(sample_shape)).exponential_() / factor
        knots, cumulative = factor.new_tensor([hazard.knots, hazard.cumulative])
        time = (_between(height, cumulative, knots) / hazard.step).ceil() * hazard.step
        return recorded(time.clamp(0, hazard.horizon), height <= cumulative[-1])


def _factor(value: Tensor) -> Tensor:
    return value.clamp(-LARGEST_VALUE, LARGEST_VALUE).exp()


def _between(at: Tensor, points: Tensor, heights: Tensor) -> Tensor:
    """Linear interpolation, level beyond the ends."""
    place = (torch.searchsorted(points, at.contiguous()) - 1).clamp(0, len(points) - 2)
    part = (at - points[place]) / points.diff()[place]
    return heights[place] + part.clamp(0, 1) * heights.diff()[place]
