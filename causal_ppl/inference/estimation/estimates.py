"""Estimates with their uncertainty: the one route to result tables and to ArviZ."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import special
from torch import Tensor

BOOTSTRAP_GROUPS = 500
FEW_DF = 30  # below this, an interval is noticeably wider than a Normal one

Bounds = tuple[float, float]
NO_BOUNDS = (-np.inf, np.inf)


def check_prob(prob: object) -> None:
    if not isinstance(prob, float) or not 0 < prob < 1:
        raise ValueError(f"`prob` must lie between 0 and 1, such as 0.95, not {prob!r}.")


def bounds_of_sum(weights: Sequence[float], bounds: Sequence[Bounds]) -> Bounds:
    """The range of a weighted sum of bounded quantities."""
    ends = [
        sorted((w * low, w * high)) for w, (low, high) in zip(weights, bounds, strict=True) if w
    ]
    return sum(end[0] for end in ends), sum(end[1] for end in ends)


@dataclass(frozen=True)
class Estimate:
    """A number, and how far leaving out each independent unit (a cluster or a row) moves it.

    `unseen_error` is the part of its standard error that the rows cannot show: extrapolation by
    the outcome model, and events too rare to have occurred. `imbalance` holds independent signed
    parts of its bias, which cancel between estimates that share them.
    """

    value: float
    influence: Tensor
    unseen_error: float = 0.0
    effective_units: float = np.inf
    bounds: Bounds = NO_BOUNDS
    imbalance: Tensor | float = 0.0

    @classmethod
    def of(cls, value: float, influence: Tensor, share: Tensor, cluster: Tensor | None) -> Estimate:
        """From each row's influence, and its share of the weight.

        A unit pulls the estimate toward itself by its share, which the jackknife undoes.
        """
        if cluster is not None:
            influence, share = (torch.bincount(cluster, part) for part in (influence, share))
        if not share.max() < 1 - 1e-9:
            return cls(value, torch.zeros_like(influence), np.inf)
        return cls(value, influence / (1 - share), effective_units=1 / float(share @ share))

    @classmethod
    def mean(
        cls, scores: Tensor, weight: Tensor, cluster: Tensor | None, base: Tensor | float = 1.0
    ) -> Estimate:
        """The weighted mean of `scores`, over that of `base`."""
        mass = weight * base
        total = mass.sum()
        value = weight @ scores / total
        return cls.of(float(value), (weight * scores - value * mass) / total, mass / total, cluster)

    @classmethod
    def weighted_sum(cls, weights: Sequence[float], parts: Sequence[Estimate]) -> Estimate:
        pairs = [(weight, part) for weight, part in zip(weights, parts, strict=True) if weight]
        return cls(
            sum(weight * part.value for weight, part in pairs),
            sum((w * part.influence for w, part in pairs), torch.zeros_like(parts[0].influence)),
            sum(abs(weight) * part.unseen_error for weight, part in pairs),
            min((part.effective_units for _, part in pairs), default=np.inf),
            bounds_of_sum(weights, [part.bounds for part in parts]),
            sum((weight * part.imbalance for weight, part in pairs), 0.0),
        )

    @classmethod
    def through(cls, function: Callable[[Tensor], Tensor], parts: Sequence[Estimate]) -> Estimate:
        """A smooth function of estimates, by the delta method."""
        with torch.enable_grad():
            values = [part.value for part in parts]
            point = torch.tensor(values, dtype=torch.float64, requires_grad=True)
            value = function(point)
            gradient = torch.autograd.grad(value, point)[0].tolist()
        return replace(cls.weighted_sum(gradient, parts), value=value.item(), bounds=NO_BOUNDS)

    def __sub__(self, other: Estimate) -> Estimate:
        same = self.value == other.value and self.influence.equal(other.influence)
        unseen = 0.0 if same else float(np.hypot(self.unseen_error, other.unseen_error))
        return replace(Estimate.weighted_sum((1, -1), (self, other)), unseen_error=unseen)

    def unbounded(self) -> Estimate:
        """The same number, for which the rows support no interval."""
        return replace(self, unseen_error=np.inf)

    @property
    def unseen(self) -> float:
        return float(np.hypot(self.unseen_error, float(torch.as_tensor(self.imbalance).norm())))

    @cached_property
    def _spread(self) -> tuple[float, float]:
        size = self.influence.abs()
        units = max(int((size > 1e-9 * size.max()).sum()), 2)
        squares = size.square() * (units - 1) / units
        seen = float(squares.sum())
        variance = seen + self.unseen**2
        unevenness = 0.0
        if 0 < variance < np.inf:
            unevenness = float((squares / variance).square().sum()) - (seen / variance) ** 2 / units
        most = min(units - 1, self.effective_units) if seen else np.inf
        return variance**0.5, min(most, 2 / max(unevenness, 1e-6))

    @property
    def sd(self) -> float:
        return self._spread[0]

    @property
    def df(self) -> float:
        """Student's degrees of freedom, which fall when a few units dominate."""
        return self._spread[1]

    @property
    def is_clear_of_zero(self) -> bool:
        return bool(abs(self.value) > self.sd * special.stdtrit(self.df, 0.975))


@dataclass(frozen=True)
class Estimates:
    """Labelled estimates, each with a Student or Normal error."""

    index: pd.Index
    estimate: np.ndarray
    sd: np.ndarray
    df: np.ndarray | None = None
    bounds: tuple[Any, Any] = NO_BOUNDS  # for all, or an array with one for each
    positive: bool = False  # the error is multiplicative, as for a ratio
    extra: dict[str, np.ndarray] = field(default_factory=dict)
    parts: np.ndarray | None = None  # influences by groups of units; never saved
    unseen: np.ndarray | None = None  # the part of `sd` that is not from those; never saved
    # For Fieller's intervals of ratios: each one's covariance with its denominator's relative
    # error, and that error's variance.
    denominator: np.ndarray | None = None

    @classmethod
    def of(cls, estimates: Sequence[Estimate], index: pd.Index) -> Estimates:
        value, sd, df, low, high = np.array([(e.value, e.sd, e.df, *e.bounds) for e in estimates]).T
        first = estimates[0].influence
        groups = torch.arange(len(first), device=first.device) % BOOTSTRAP_GROUPS
        sums = (torch.bincount(groups, e.influence, BOOTSTRAP_GROUPS) for e in estimates)
        parts, unseen = (
            torch.stack([*sums], 1).cpu().numpy(),
            np.array([e.unseen for e in estimates]),
        )
        return cls(index, value.clip(low, high), sd, df, (low, high), parts=parts, unseen=unseen)

    def table(self, prob: float) -> pd.DataFrame:
        check_prob(prob)
        tail = (1 + prob) / 2
        z = special.ndtri(tail) if self.df is None else special.stdtrit(self.df, tail)
        lower, upper = map(self._shifted, self._margins(z))
        columns = {"estimate": self.estimate, "sd": self.sd, "lower": lower, "upper": upper}
        return pd.DataFrame(columns | self.extra, index=self.index)

    def _margins(self, z: Any) -> tuple[np.ndarray, np.ndarray]:
        if self.denominator is None:
            return -z * self.sd, z * self.sd
        lean, room = z**2 * self.denominator[0], 1 - z**2 * self.denominator[1]
        with np.errstate(all="ignore"):
            reach = np.where(room > 0, np.sqrt(lean**2 + room * (z * self.sd) ** 2), np.inf)
            return (-lean - reach) / np.abs(room), (-lean + reach) / np.abs(room)

    def table_with_df(self, prob: float) -> pd.DataFrame:
        """With Student's degrees of freedom as a last column, if any are few."""
        table = self.table(prob)
        if self.df is None or not (self.df[np.isfinite(self.sd)] < FEW_DF).any():
            return table
        return table.assign(df=self.df.round(1))

    @property
    def p_value(self) -> np.ndarray:
        """Two-sided, against zero."""
        with np.errstate(all="ignore"):
            size = np.nan_to_num(np.abs(self.estimate) / self.sd)
        return 2 * (special.ndtr(-size) if self.df is None else special.stdtr(self.df, -size))

    def _shifted(self, error: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            moved = self.estimate + error
            if self.positive:
                scaled = self.estimate * np.exp(error / self.estimate)
                moved = np.where((self.estimate > 0) & np.isfinite(error), scaled, moved)
        return np.where(np.isinf(error), error, moved).clip(*self.bounds)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Shape (count, estimates): a Bayesian bootstrap, scaled to each estimate's error."""
        if self.parts is None:
            errors = rng.standard_normal((count, len(self.sd)))
        else:
            errors = (rng.exponential(size=(count, len(self.parts))) - 1) @ self.parts
            errors /= np.maximum(np.linalg.norm(self.parts, axis=0), 1e-300)
        if self.df is not None:
            errors *= np.sqrt(self.df / rng.chisquare(self.df, (count, len(self.df))))
        return self._shifted(errors * np.where(np.isfinite(self.sd), self.sd, np.nan))
