"""Moving the programs' mean effect toward the doubly robust one, where shrinkage biased it."""

from dataclasses import replace

import numpy as np

from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.estimation.estimands import MeanOutcome
from causal_ppl.inference.estimation.learner import Models
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.models.hazard import Hazard
from causal_ppl.runtime import note

CHANCE = 2.0  # sds of the doubly robust estimate, within which a gap moves nothing


def recentred(models: Models, nuisance: Nuisance) -> Mixture:
    """With many weak confounders, or ones that only a user's model sees, programs drop some.

    So they may where hazards are far from proportional. The gap is shrunk as by James and Stein,
    and the bias that may remain widens each interval.
    """
    mixture, log = models.main, nuisance.log
    is_hazard = isinstance(mixture.family, Hazard)
    if len(models.outcomes) > 1 or len(log.options) > 2 or models.logging.doses:
        return mixture
    is_exposed = not (mixture.family.link or nuisance.is_randomised)
    if not (is_hazard or (is_exposed and (models.users or nuisance.needs_balancing))):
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
        cause = "hazards cross" if is_hazard else "many weak confounders are dropped"
        note(
            f"The programs' mean effect disagreed with the doubly robust one by {-gap:.3g} (sd "
            f"{robust.sd:.2g}), as when {cause}. `effect` adds "
            f"{trust * gap:.3g} to what the printed programs give."
        )
    return replace(mixture, shift=(trust * gap, float(np.sqrt(left + trust * robust.sd**2))))
