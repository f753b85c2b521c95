"""The average slope of the outcome in the dose, by partialling out the covariates from both."""

import torch
from torch import Tensor

from causal_ppl.frames.log import Log
from causal_ppl.inference.estimation.estimates import Estimate
from causal_ppl.inference.estimation.learner import Models
from causal_ppl.inference.estimation.nuisance import Nuisance


def dose_slope(nuisance: Nuisance) -> Estimate:
    """E[Cov(outcome, dose | x)] / E[Var(dose | x)], per standard deviation of the dose."""

    def expected(models: Models, log: Log, _: Tensor) -> list[Tensor]:
        """Both under one distribution of doses, so that its errors cancel where slopes are even."""
        logging = models.logging
        assert logging.doses is not None
        points = logging.doses.nodes.mean(1).to(log.dose)
        chances = logging.bins(logging.columns(log).double(), log.options[log.option])
        outcomes = torch.stack([models.stacked(log.given(1, point))[:, 0] for point in points], 1)
        return [chances @ points, (chances * outcomes).sum(1)]

    log, (dose, outcome) = nuisance.log, nuisance.each(expected)
    lever = nuisance.balancer.purged(log.dose - dose)
    moved = nuisance.y[:, 0] - outcome + nuisance.fold_differences[:, 0]
    return Estimate.mean(lever * moved, log.weight, log.cluster, lever * (log.dose - dose))
