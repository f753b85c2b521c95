"""Doubly robust average outcomes and effects, overall and by group."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.inference.estimation.estimands import MeanOutcome, target_tilt
from causal_ppl.inference.estimation.estimates import Estimate, Estimates
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.inference.estimation.scores import Estimand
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
    ratio: bool = False,
) -> Estimates:
    """The contrast of each constant plan with the baseline's, in each group."""
    log, reference = nuisance.log, baseline.score(nuisance)
    estimates, sizes, doses = [], [], nuisance.models[0].logging.doses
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
            estimate = _ratio(means) if ratio else means[0] - means[1]
            unseen = max(s.corrections[0].model_only(log.weight * inside * tilt) for s in sides)
            if unseen > MOSTLY_MODEL and not doses:
                warn(
                    f"{unseen:.0%} of an average is for subjects who almost never got one of the "
                    "arms, so it has no interval. See overlap(), or use target='overlap'."
                )
                estimate = estimate.unbounded()
            estimates.append(estimate)
            sizes.append(int((inside & (population != 0) & (log.weight > 0)).sum()))
    if groups:
        index = pd.MultiIndex.from_product([index, groups.labels])
    return replace(Estimates.of(estimates, index), positive=ratio, extra={"n": np.array(sizes)})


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
