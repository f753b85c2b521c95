"""How outcomes get lost: a model of who responds, or of when follow-up ends."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from causal_ppl.frames.follow_up import recorded
from causal_ppl.frames.log import Log
from causal_ppl.inference.ensemble.family_choice import with_baseline, with_own_noise
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.ensemble.searches import SECOND_ROWS, quick_model
from causal_ppl.models.families import Bernoulli, Family
from causal_ppl.models.hazard import Hazard
from causal_ppl.models.likelihood import Likelihood

MOST_SEARCHES = 4


def fit_loss(log: Log, y: Tensor, family: Family, rng: np.random.Generator) -> Mixture | None:
    """Given the covariates and the action. None if nothing was lost."""
    log = replace(log, cluster=None)
    if y.isnan().any():
        responds = (~y.isnan()).double()
        return quick_model(log, responds, Bernoulli.of(responds), rng)
    if not isinstance(family, Hazard):
        return None
    (time, is_event), step = family.follow_up(y), family.step
    is_lost = ~is_event & (time < family.horizon)
    if not is_lost.any():
        return None
    # An event wins a tie, so its row could have been censored only up to the step before.
    last = (math.ceil(family.horizon / step - 1e-6) - 1) * step
    time = (time - step * is_event).clamp(max=last)
    at_risk = time > -step / 2
    log, y = log[at_risk], recorded(time.clamp(min=0), is_lost)[at_risk]
    hazard: Family | None = with_baseline(Hazard.up_to(last, y, step=step), log, y, rng)
    # Rules that single out who is lost early change the baseline, which then sharpens them.
    for _ in range(MOST_SEARCHES):
        assert hazard is not None
        model = quick_model(log, y, hazard, rng)
        hazard = with_own_noise(model.best, Likelihood.of(log, y, hazard).sample(SECOND_ROWS), rng)
        if hazard is None:
            break
    return model
