"""Doubly robust average outcomes and effects, overall and by group."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.frames.treatments import Action
from causal_ppl.inference.estimation.estimates import Draws, Estimate
from causal_ppl.inference.estimation.nuisance import Nuisance, Scores
from causal_ppl.runtime import warn

TARGETS = ("all", "treated", "control", "overlap")


@dataclass(frozen=True)
class Groups:
    """A group for each row."""

    codes: Tensor
    labels: pd.Index


def average_outcomes(nuisance: Nuisance, actions: Sequence[Action], index: pd.Index) -> Draws:
    """The mean outcome if everyone got each action."""
    log, estimates, unseen = nuisance.log, [], []
    for action in actions:
        scores = nuisance.scores(*action)
        estimates.append(Estimate.mean(scores.value[:, 0], log.weight, scores.doubt[:, 0]))
        unseen.append(_model_only(scores, log.weight))
    return replace(Draws.of(estimates, index, log.cluster), extra={"model_only": np.array(unseen)})


def _model_only(scores: Scores, weight: Tensor) -> float:
    """The share of the estimate that no logged action corrects."""
    return round(float(weight @ (1 - scores.reach).clamp(0, 1) / weight.sum()), 3)


def average_effects(
    nuisance: Nuisance,
    actions: Sequence[Action],
    baseline: Action,
    index: pd.Index,
    target: str = "all",
    groups: Groups | None = None,
    ratio: bool = False,
) -> Draws:
    """The contrast of each constant plan with the baseline's, in each group."""
    log, reference = nuisance.log, nuisance.scores(*baseline)
    estimates, sizes = [], []
    for action in actions:
        scores = nuisance.scores(*action)
        tilt, base = target_tilt(nuisance, action[0], target)
        for group in range(len(groups.labels)) if groups else [None]:
            inside = groups.codes == group if groups else torch.ones_like(log.treated)
            weight = log.weight * inside
            means = [
                Estimate.mean(
                    base * side.model[:, 0] + tilt * side.weight * side.residual[:, 0],
                    weight,
                    tilt * side.doubt[:, 0],
                    base,
                )
                for side in (scores, reference)
            ]
            estimate = _ratio(means, log.cluster) if ratio else means[0] - means[1]
            if min(int(side.weight[inside].count_nonzero()) for side in (scores, reference)) < 2:
                warn(
                    "A group has fewer than two rows in an arm, so its effect comes from the "
                    "outcome model alone and has no interval. Merge small groups."
                )
                estimate = estimate.unbounded()
            estimates.append(estimate)
            sizes.append(int((inside & (base != 0)).sum()))
    if groups:
        index = pd.MultiIndex.from_product([index, groups.labels])
    return replace(
        Draws.of(estimates, index, log.cluster), positive=ratio, extra={"n": np.array(sizes)}
    )


def target_tilt(nuisance: Nuisance, option: int, target: str) -> tuple[Tensor, Tensor]:
    """The target population's weight on each row, and its first-order unbiased counterpart."""
    log = nuisance.log
    if target == "all":
        return torch.ones_like(log.weight), torch.ones_like(log.weight)
    treated, control = nuisance.probability(option)[0], nuisance.probability(0)[0]
    is_treated, is_control = (log.option == option).double(), (log.option == 0).double()
    if target == "overlap":
        both = treated + control
        return treated * control / both, (
            is_treated * control**2 + is_control * treated**2
        ) / both**2
    return (treated, is_treated) if target == "treated" else (control, is_control)


def _ratio(means: list[Estimate], cluster: Tensor | None) -> Estimate:
    estimate = Estimate.through(lambda pair: pair[0] / pair[1], means)
    if means[1].is_clear_of_zero(cluster):
        return estimate
    warn(
        f"The baseline mean ({means[1].value:.3g}) cannot be told from zero, so the ratio has no "
        "finite interval. Use scale='difference'."
    )
    return estimate.unbounded()
