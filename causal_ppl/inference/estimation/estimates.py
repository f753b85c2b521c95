"""Estimates with their uncertainty: the one route to result tables and to ArviZ."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import torch
from scipy import special
from torch import Tensor

BOOTSTRAP_GROUPS = 500


@dataclass(frozen=True)
class Estimate:
    """A number, each row's part in its error, and `doubt`: error that the rows cannot show.

    Doubt is the outcome model's own uncertainty where no logged action corrects it.
    """

    value: float
    influence: Tensor
    doubt: float = 0.0

    @classmethod
    def mean(
        cls, scores: Tensor, weight: Tensor, doubt: Tensor | None = None, base: Tensor | float = 1.0
    ) -> "Estimate":
        """The weighted mean of `scores`, over that of `base`."""
        total = (weight * base).sum()
        value = weight @ scores / total
        unseen = 0.0 if doubt is None else float(weight @ doubt / total)
        return cls(float(value), weight * (scores - value * base) / total, unseen)

    @classmethod
    def through(
        cls, function: Callable[[Tensor], Tensor], parts: Sequence["Estimate"]
    ) -> "Estimate":
        """A smooth function of estimates, by the delta method."""
        with torch.enable_grad():
            point = torch.tensor(
                [part.value for part in parts], dtype=torch.float64
            ).requires_grad_()
            value = function(point)
            slopes = torch.autograd.grad(value, point)[0].tolist()
        pairs = list(zip(slopes, parts, strict=True))
        influence = sum(
            (slope * part.influence for slope, part in pairs[1:]), slopes[0] * parts[0].influence
        )
        doubt = sum(abs(slope) * part.doubt for slope, part in pairs if slope)
        return cls(value.item(), influence, doubt)

    def __sub__(self, other: "Estimate") -> "Estimate":
        same = self.value == other.value and self.influence.equal(other.influence)
        doubt = 0.0 if same else float(np.hypot(self.doubt, other.doubt))
        return Estimate(self.value - other.value, self.influence - other.influence, doubt)

    def unbounded(self) -> "Estimate":
        """The same number, for which the rows support no interval."""
        return replace(self, doubt=np.inf)

    def is_clear_of_zero(self, cluster: Tensor | None) -> bool:
        table = Draws.of([self], pd.RangeIndex(1), cluster).table(0.95)
        return bool(table.lower.iloc[0] > 0 or table.upper.iloc[0] < 0)


@dataclass(frozen=True)
class Draws:
    """Labelled estimates, each with a Student or Normal error."""

    index: pd.Index
    estimate: np.ndarray
    sd: np.ndarray
    df: np.ndarray | None = None
    bounds: tuple[float, float] = (-np.inf, np.inf)
    positive: bool = False  # the error is multiplicative, as for a ratio
    extra: dict[str, np.ndarray] = field(default_factory=dict)
    parts: np.ndarray | None = field(default=None, metadata={"saved": False})

    @classmethod
    def of(cls, estimates: Sequence[Estimate], index: pd.Index, cluster: Tensor | None) -> "Draws":
        """Cluster-robust errors, with degrees of freedom that fall when few units dominate."""
        variances, freedom, parts = [], [], []
        for estimate in estimates:
            sums = estimate.influence
            if cluster is not None:
                sums = torch.bincount(cluster, sums.nan_to_num())
            units = max(int((sums.abs() > 1e-9 * sums.abs().max()).sum()), 2)
            spread = float(sums @ sums)
            unevenness = float((sums**2 / spread).square().sum()) - 1 / units if spread else 0.0
            variances.append(spread * units / (units - 1) + estimate.doubt**2)
            freedom.append(min(units - 1, 2 / max(unevenness, 1e-12)))
            groups = torch.arange(len(sums), device=sums.device) % BOOTSTRAP_GROUPS
            parts.append(torch.bincount(groups, sums).cpu().numpy())
        values = np.array([estimate.value for estimate in estimates])
        return cls(index, values, np.sqrt(variances), np.array(freedom), parts=np.stack(parts, 1))

    def table(self, prob: float) -> pd.DataFrame:
        if not isinstance(prob, float) or not 0 < prob < 1:
            raise ValueError(f"`prob` must lie between 0 and 1, such as 0.95, not {prob!r}.")
        tail = (1 + prob) / 2
        reach = self.sd * (
            special.ndtri(tail) if self.df is None else special.stdtrit(self.df, tail)
        )
        lower, upper = self._shifted(-reach), self._shifted(reach)
        columns = {"estimate": self.estimate, "sd": self.sd, "lower": lower, "upper": upper}
        return pd.DataFrame(columns | self.extra, index=self.index)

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
