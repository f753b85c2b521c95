"""Keeping the treatment in the printed program wherever the averages show that it matters."""

from dataclasses import replace

import pandas as pd

from causal_ppl.frames.log import Log
from causal_ppl.frames.treatments import Treatments
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.ensemble.model_averaging import member_fit
from causal_ppl.inference.estimation.dose_slope import dose_slope
from causal_ppl.inference.estimation.estimands import MeanOutcome
from causal_ppl.inference.estimation.estimates import Estimates
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.models.likelihood import Likelihood

LEVEL = 0.05


def with_clear_effect(
    mixture: Mixture, nuisance: Nuisance, treatments: Treatments, log: Log
) -> Mixture:
    """Pruning asks more of an effect than a test does. Where the test finds one, it is undone."""
    is_kept = mixture.best.program.root.reads_action or not log.treated.any()
    if is_kept or not _is_clear(nuisance.comparable(), treatments):
        return mixture
    best = member_fit(mixture, 0, Likelihood.of(log, log.y[:, 0], mixture.family))
    return replace(mixture, best=best)


def _is_clear(nuisance: Nuisance, treatments: Treatments) -> bool:
    """Any contrast with the control, allowing for their number; or a dose's average slope."""
    weight, actions = nuisance.log.weight, treatments.listed(None, with_control=False)[0]
    control = MeanOutcome(*treatments.read(None, "control")).score(nuisance).mean(weight)
    families = [[MeanOutcome(*action).score(nuisance).mean(weight) - control for action in actions]]
    if treatments.actions.doses:
        families.append([dose_slope(nuisance)])
    tests = (Estimates.of(own, pd.RangeIndex(len(own))).p_value for own in families if own)
    return any(p_values.min() * len(p_values) < LEVEL for p_values in tests)
