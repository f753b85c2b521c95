"""Average effects on compliers: the instrument's effect on the outcome, over that on take-up."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from causal_ppl.frames.groups import crossed
from causal_ppl.inference.estimation.average_effects import Groups, differences, mean_effect
from causal_ppl.inference.estimation.complier_models import ComplierModels
from causal_ppl.inference.estimation.estimands import MeanOutcome
from causal_ppl.inference.estimation.estimates import NO_BOUNDS, Estimate, Estimates
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.inference.estimation.scores import Score
from causal_ppl.runtime import warn

WEAK = 10.0  # Staiger and Stock's bar for the first stage's F statistic


class Compliers(NamedTuple):
    """The instrument's mean effects."""

    outcome: Estimate
    take_up: Estimate

    @classmethod
    def of(cls, sides: list[Score], weight: Tensor) -> Compliers:
        return cls(*(mean_effect(sides, weight, unit) for unit in ((1.0, 0.0), (0.0, 1.0))))

    @property
    def is_weak(self) -> bool:
        return not self.take_up.value**2 > WEAK * self.take_up.sd**2

    @property
    def effect(self) -> Estimate:
        """By the delta method, which needs some compliers."""
        share = self.take_up.value or 1e-12
        ratio = self.outcome.value / share
        linear = Estimate.weighted_sum([1 / share, -ratio / share], self)
        effect = replace(linear, value=ratio, bounds=NO_BOUNDS)
        return effect if self.take_up.is_clear_of_zero else effect.unbounded()

    @property
    def fieller_terms(self) -> tuple[float, float]:
        """The effect's covariance with the share's relative error, and that error's variance."""
        effect, share = self.effect, self.take_up
        if not np.isfinite(effect.sd):
            return 0.0, 0.0
        covariance = float(effect.influence @ share.influence) / share.value
        return covariance, (share.sd / share.value) ** 2


def both_sides(nuisance: Nuisance) -> list[Score]:
    return [MeanOutcome(option).score(nuisance) for option in (1, 0)]


def complier_effects(nuisance: Nuisance, index: pd.Index, groups: Groups | None) -> Estimates:
    """With Anderson and Rubin's intervals, which stay valid however weak the instrument is."""
    weight, sides = nuisance.log.weight, both_sides(nuisance)
    weights = (
        [weight * (groups.codes == k) for k in range(len(groups.labels))] if groups else [weight]
    )
    found = [Compliers.of(sides, own) for own in weights]
    effects = [own.effect for own in found]
    if not all(own.take_up.is_clear_of_zero for own in found):
        warn(
            f"The instrument has no clear effect on take-up{' in a group' * bool(groups)}, so the "
            "effect on compliers has no finite interval. Add rows, or use a stronger instrument."
        )
    sign = np.sign(Compliers.of(sides, weight).take_up.value)
    extra = {
        "n": np.array([int(own.count_nonzero()) for own in weights]),
        "compliers": sign * np.array([own.take_up.value for own in found]),
        "compliers_sd": np.array([own.take_up.sd for own in found]),
    }
    estimates = Estimates.of(effects, crossed(index, groups.labels) if groups else index)
    return replace(
        estimates, extra=extra, denominator=np.array([own.fieller_terms for own in found]).T
    )


def complier_differences(
    nuisance: Nuisance, index: pd.Index, groups: Groups, reference: int | None
) -> Estimates:
    sides = both_sides(nuisance)

    def effect(weight: Tensor) -> Estimate:
        own = Compliers.of(sides, weight)
        return own.effect.unbounded() if own.is_weak else own.effect

    return differences([effect], nuisance.log.weight, index, groups, reference)


def with_strength(models: ComplierModels, nuisance: Nuisance) -> ComplierModels:
    """Per-row intervals treat compliance as known, which a weak instrument does not allow."""
    found = Compliers.of(both_sides(nuisance), nuisance.log.weight)
    if found.is_weak:
        warn(
            f"The instrument is weak: it moves take-up by {found.take_up.value:.2g} (sd "
            f"{found.take_up.sd:.2g}). `average_effect` stays valid, but single rows' effects "
            "have no interval."
        )
    return replace(models, is_weak=found.is_weak)
