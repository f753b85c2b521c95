"""Moving the programs' mean effect toward the doubly robust one, where shrinkage biased it."""

from dataclasses import replace

import numpy as np

from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.estimation.estimands import MeanOutcome
from causal_ppl.inference.estimation.learner import Models
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.runtime import note

CHANCE = 2.0  # sds of the doubly robust estimate, within which a gap moves nothing


def recentred(models: Models, nuisance: Nuisance) -> Mixture:
    """With many weak confounders, or ones that only a user's model sees, programs drop some.

    The gap is shrunk as by James and Stein, and the bias that may remain widens each interval.
    """
    (mixture,), log = models.outcomes, nuisance.log
    if mixture.family.link or len(log.options) > 2 or models.logging.doses:
        return mixture
    if nuisance.is_randomised or not (models.users or nuisance.needs_balancing):
        return mixture
    nuisance = nuisance.comparable()
    weight = nuisance.log.weight
    robust = (MeanOutcome(1).score(nuisance) - MeanOutcome(0).score(nuisance)).mean(weight)
    gap = robust.value - float(weight @ models.effect(log, (1, 0), (0, 0))[:, 0] / weight.sum())
    if not abs(gap) > robust.sd:
        return mixture
    trust = max(0.0, 1 - (CHANCE * robust.sd / gap) ** 2)
    left = max(((1 - trust) * gap) ** 2 - robust.sd**2, 0.0)
    if trust:
        note(
            f"The programs' mean effect disagreed with the doubly robust one by {-gap:.3g} (sd "
            f"{robust.sd:.2g}), as when many weak confounders are dropped. `effect` adds "
            f"{trust * gap:.3g} to what the printed programs give."
        )
    return replace(mixture, shift=(trust * gap, float(np.sqrt(left + trust * robust.sd**2))))
