"""Doubly robust average outcomes and effects, overall and by group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.frames.groups import crossed
from causal_ppl.inference.estimation.estimands import MeanOutcome, target_tilt
from causal_ppl.inference.estimation.estimates import Estimate, Estimates
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.inference.estimation.scores import Estimand, Score
from causal_ppl.runtime import warn

MOSTLY_MODEL = 0.5  # of an average that no logged row corrects, above which it has no interval


@dataclass(frozen=True)
class Groups:
    """A group for each row."""

    codes: Tensor
    labels: pd.Index


def average_outcomes(
    nuisance: Nuisance, estimands: Sequence[Estimand], index: pd.Index
) -> Estimates:
    """The mean outcome if everyone got each action."""
    weight, estimates, model_only = nuisance.log.weight, [], []
    for estimand in estimands:
        score = estimand.score(nuisance)
        estimates.append(score.mean(weight))
        model_only.append(round(score.corrections[0].model_only(weight), 3))
    return replace(Estimates.of(estimates, index), extra={"model_only": np.array(model_only)})


def average_effects(
    nuisance: Nuisance,
    estimands: Sequence[MeanOutcome],
    baseline: Estimand,
    index: pd.Index,
    target: str = "all",
    groups: Groups | None = None,
    scale: str = "difference",
) -> Estimates:
    """The contrast of each constant plan with the baseline's, in each group."""
    log, reference = nuisance.log, baseline.score(nuisance)
    estimates, sizes = [], []
    for estimand in estimands:
        tilt, population = target_tilt(nuisance, int(estimand.option), target)
        sides = [score.tilted(tilt, population) for score in (estimand.score(nuisance), reference)]
        for group in range(len(groups.labels)) if groups else [None]:
            inside = groups.codes == group if groups else torch.ones_like(log.treated)
            means = [side.mean(log.weight * inside) for side in sides]
            if not all(np.isfinite(mean.sd) for mean in means):
                unit = "rows" if log.cluster is None else "clusters"
                warn(
                    f"{'A group has' if groups else 'There are'} fewer than two {unit} with an "
                    "arm or dose, or no events at all, so an effect has no interval. Merge small "
                    "groups, or add rows."
                )
            estimate = _compared(means, scale)
            estimates.append(_if_supported(estimate, sides, log.weight * inside * tilt))
            sizes.append(int((inside & (population != 0) & (log.weight > 0)).sum()))
    if groups:
        index = crossed(index, groups.labels)
    found = Estimates.of(estimates, index)
    return replace(found, positive=scale != "difference", extra={"n": np.array(sizes)})


def effect_differences(
    nuisance: Nuisance,
    estimands: Sequence[MeanOutcome],
    baseline: Estimand,
    index: pd.Index,
    groups: Groups,
    reference: int | None,
) -> Estimates:
    """Each group's effect less that of one group, or of all the other rows."""
    untreated = baseline.score(nuisance)
    effects = [partial(mean_effect, (own.score(nuisance), untreated)) for own in estimands]
    return differences(effects, nuisance.log.weight, index, groups, reference)


def differences(
    effects: Sequence[Callable[[Tensor], Estimate]],
    weight: Tensor,
    index: pd.Index,
    groups: Groups,
    reference: int | None,
) -> Estimates:
    """Of effects that are given as functions of the rows' weights."""
    others, estimates = [code for code in range(len(groups.labels)) if code != reference], []
    for effect in effects:
        for code in others:
            rest = groups.codes != code if reference is None else groups.codes == reference
            estimates.append(effect(weight * (groups.codes == code)) - effect(weight * rest))
    found = Estimates.of(estimates, crossed(index, groups.labels[others]))
    # Each of two groups against the other is one test.
    tests = len(effects) * (1 if len(groups.labels) == 2 else len(others))
    return replace(found, extra={"p_value": (found.p_value * tests).clip(max=1)})


def mean_effect(
    sides: Sequence[Score], weight: Tensor, coefficients: Sequence[float] = (1.0,)
) -> Estimate:
    given, other = (side.mean(weight, coefficients) for side in sides)
    return _if_supported(given - other, sides, weight)


def _if_supported(estimate: Estimate, sides: Sequence[Score], weight: Tensor) -> Estimate:
    unseen = max(side.corrections[0].model_only(weight) for side in sides)
    if not unseen > MOSTLY_MODEL or sides[0].nuisance.models[0].logging.doses:
        return estimate
    warn(
        f"{unseen:.0%} of an average is for subjects who almost never got one of the arms, or "
        "whose outcomes were almost never seen, so it has no interval. See overlap(), or use "
        "average_effect(target='overlap')."
    )
    return estimate.unbounded()


def _compared(means: list[Estimate], scale: str) -> Estimate:
    if scale == "odds_ratio":
        if not all(0 < mean.value < 1 for mean in means):
            warn("An arm has no events, or nothing else, so it has no odds ratio.")
            return replace(means[0], value=np.nan).unbounded()
        odds = (Estimate.through(lambda chance: (chance / (1 - chance))[0], [m]) for m in means)
        means = [replace(own, bounds=(0.0, np.inf)) for own in odds]
    return means[0] - means[1] if scale == "difference" else _ratio(means)


def _ratio(means: list[Estimate]) -> Estimate:
    estimate = Estimate.through(lambda pair: pair[0] / pair[1], means)
    if all(mean.bounds[0] >= 0 for mean in means):
        estimate = replace(estimate, bounds=(0.0, np.inf))
    if means[1].is_clear_of_zero:
        return estimate
    warn(
        f"The baseline mean ({means[1].value:.3g}, sd {means[1].sd:.2g}) is not significantly "
        "different from zero, so the ratio has no finite interval. Use scale='difference'."
    )
    return estimate.unbounded()
