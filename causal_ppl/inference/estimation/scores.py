"""The one doubly robust score. An estimand supplies its parts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from causal_ppl.inference.estimation.estimates import Bounds, Estimate, bounds_of_sum
from causal_ppl.inference.estimation.nuisance import Nuisance


def doubly_robust(plug_in: Tensor, *corrections: tuple[Tensor, Tensor]) -> Tensor:
    """A model's prediction plus weighted residuals: unbiased if either is right."""
    return sum((weight * residual for weight, residual in corrections), plug_in)


@dataclass(frozen=True)
class Correction:
    """Residuals of the rows that got an action, weighted to stand for all rows."""

    weight: Tensor
    residual: Tensor  # (rows, outcomes)
    supported_fraction: Tensor  # the mean of the unsigned weight given x; below 1 where clipped
    extrapolation_error: Tensor  # (rows, outcomes): the model's error that weights leave
    is_evidence: Tensor  # whether each row got the action, or one like it
    imbalance: Tensor | float = 0.0  # (features, outcomes): the signed parts of a further bias
    exposure: Tensor | float = 1.0  # how much of that bias is each row's

    def scaled(self, factor: Tensor) -> Correction:
        error = self.extrapolation_error * factor.abs()[:, None]
        weight, exposure = self.weight * factor, self.exposure * factor
        return replace(self, weight=weight, extrapolation_error=error, exposure=exposure)

    def model_only(self, weight: Tensor) -> float:
        """The share of these rows' weight that no logged action corrects."""
        return float(weight @ (1 - self.supported_fraction).clamp(0, 1) / weight.sum())


@dataclass(frozen=True)
class Score:
    """Per-row values whose mean, over that of `population`, estimates some quantities.

    The first quantities are the outcomes. Any others are known, and need no correction.
    """

    nuisance: Nuisance
    plug_in: Tensor  # (rows, quantities)
    corrections: tuple[Correction, ...]
    bounds: tuple[Bounds, ...]
    population: Tensor | float = 1.0

    @cached_property
    def values(self) -> Tensor:
        known = (0, self.plug_in.shape[1] - self.nuisance.log.y.shape[1])
        parts = ((part.weight[:, None], pad(part.residual, known)) for part in self.corrections)
        return doubly_robust(self.plug_in, *parts)

    @property
    def representer(self) -> Tensor:
        """The weight that each row's residual has in its score."""
        return torch.stack([part.weight for part in self.corrections]).sum(0)

    def __sub__(self, other: Score) -> Score:
        negated = (part.scaled(-torch.ones_like(part.weight)) for part in other.corrections)
        pairs = zip(self.bounds, other.bounds, strict=True)
        return Score(
            self.nuisance,
            self.plug_in - other.plug_in,
            (*self.corrections, *negated),
            tuple(bounds_of_sum((1, -1), pair) for pair in pairs),
        )

    def with_known(self, values: Tensor, bounds: Sequence[Bounds]) -> Score:
        plug_in = torch.column_stack([self.plug_in, values])
        return replace(self, plug_in=plug_in, bounds=(*self.bounds, *bounds))

    def scaled(self, factor: Tensor) -> Score:
        """The score of getting the action with this chance, and the baseline otherwise."""
        return replace(self.tilted(factor, factor), population=self.population)

    def tilted(self, tilt: Tensor, population: Tensor) -> Score:
        """The score for a population with weights `tilt`, of which `population` is unbiased."""
        corrections = tuple(part.scaled(tilt) for part in self.corrections)
        plug_in = self.plug_in * population[:, None]
        return replace(self, plug_in=plug_in, corrections=corrections, population=population)

    def mean(self, weight: Tensor, coefficients: Sequence[float] = (1.0,)) -> Estimate:
        """The weighted mean of a combination of the quantities; by default, of the first."""
        cluster, values = self.nuisance.log.cluster, self.values
        coefficients = [*coefficients, *[0.0] * (values.shape[1] - len(coefficients))]
        scores = values @ values.new_tensor(coefficients)
        estimate = Estimate.mean(scores, weight, cluster, self.population)
        share = weight / (weight * self.population).sum()
        used = {k: abs(c) for k, c in enumerate(coefficients[: self.nuisance.log.y.shape[1]]) if c}
        errors, imbalance = [estimate.unseen_error], estimate.imbalance
        outcomes = values.new_tensor(coefficients[: self.nuisance.log.y.shape[1]])
        for part in self.corrections if used else ():
            unseen = torch.hypot(
                share @ part.extrapolation_error,
                self.nuisance.rare_events.error(share * part.weight),
            ).tolist()
            errors.append(sum(size * unseen[k] for k, size in used.items()))
            if isinstance(part.imbalance, Tensor):
                imbalance = imbalance + (share * part.exposure).sum() * part.imbalance * outcomes
            evidence = weight * part.weight * part.is_evidence
            if (weight * self.population).any() and not _spans_units(evidence, cluster):
                errors.append(np.inf)
        bounds = bounds_of_sum(coefficients, self.bounds)
        unseen_error = float(np.hypot.reduce(errors))
        return replace(estimate, unseen_error=unseen_error, bounds=bounds, imbalance=imbalance)


def _spans_units(weight: Tensor, cluster: Tensor | None) -> bool:
    """One row, or one cluster, shows nothing of how others would differ."""
    units = weight.nonzero()[:, 0] if cluster is None else cluster[weight != 0]
    return len(units) > 1 and bool(units.min() < units.max())


class Estimand(Protocol):
    """Something to estimate from logged rows."""

    def score(self, nuisance: Nuisance) -> Score: ...
