"""Spotting groups that were cut from a model's effects on the rows that it was fitted to."""

from collections.abc import Sequence

import torch
from torch import Tensor

from causal_ppl.frames.treatments import Action
from causal_ppl.inference.estimation.learner import Models
from causal_ppl.inference.estimation.nuisance import Nuisance

# Of the rows that chance alone would misplace, the share that a ranking must put in their groups.
RECOVERED = 0.8
# Out-of-sample effects may do this much worse, and the groups still be the covariates' doing.
TOLERATED = 0.1


def refuse_own_effects(
    codes: Tensor, models: Models, nuisance: Nuisance, pairs: Sequence[tuple[Action, Action]]
) -> None:
    """`pairs` are actions with their baselines. Rows that `models` never saw are always safe."""
    is_refitted = nuisance.fold.shape[1] > 1
    if is_refitted and any(_follows_own_effects(codes, models, nuisance, *pair) for pair in pairs):
        raise ValueError(
            "`by` sorts the fitted rows by the model's own effects on them, and their outcomes "
            "shaped those effects, so the groups would differ even if nothing did. For groups by "
            "predicted effect see heterogeneity().loc['calibration'], or pass new rows."
        )


def _follows_own_effects(
    codes: Tensor, models: Models, nuisance: Nuisance, action: Action, baseline: Action
) -> bool:
    """Whether in-sample effects give the groups, and neither a covariate nor the refits do."""
    log = nuisance.log
    inside = _recovered(models.effect(log, action, baseline)[:, 0], codes)
    if inside < RECOVERED:
        return False
    outside = nuisance.each(lambda refit, part, _: [refit.effect(part, action, baseline)[:, 0]])[0]
    if _recovered(outside, codes) > inside - TOLERATED:
        return False
    # Groups that a few discrete columns define are the same whatever order the model gives them.
    profiles = log.x.unique(dim=0, return_inverse=True)[1]
    few = int(profiles.max()) <= int(codes.max())
    return not few and all(_recovered(column, codes) < 1 - 1e-9 for column in log.x.T)


def _recovered(values: Tensor, codes: Tensor) -> float:
    """How well cutting the sorted values gives the groups: 0 by chance, and 1 exactly."""
    sizes = torch.bincount(codes)
    order = (torch.bincount(codes, values.double()) / sizes).argsort()
    agreement = (order.repeat_interleave(sizes[order]) == codes[values.argsort()]).double().mean()
    chance = float((sizes.double() / len(codes)).square().sum())
    return (float(agreement) - chance) / (1 - chance) if chance < 1 else 0.0
