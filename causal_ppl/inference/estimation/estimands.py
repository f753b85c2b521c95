"""What can be estimated: mean outcomes under a plan or as logged, in a target population."""

from dataclasses import dataclass

import torch
from torch import Tensor

from causal_ppl.frames.log import Log
from causal_ppl.inference.assignment.dose_weights import bandwidth, dose_weights
from causal_ppl.inference.assignment.propensities import NEVER
from causal_ppl.inference.estimation.estimates import Bounds
from causal_ppl.inference.estimation.nuisance import Models, Nuisance
from causal_ppl.inference.estimation.scores import Correction, Score
from causal_ppl.runtime import chunks

TARGETS = ("all", "treated", "control", "overlap")
# Where more of the residual than this is corrected, the model's own error is not worth computing.
NEARLY_SUPPORTED = 0.95


@dataclass(frozen=True)
class MeanOutcome:
    """The mean outcomes if each row got this option and dose."""

    option: Tensor | int
    dose: Tensor | float = 0.0

    def score(self, nuisance: Nuisance) -> Score:
        plan = nuisance.log.given(self.option, self.dose)
        raw, clipped = nuisance.probability(plan.option)
        width = bandwidth(int(nuisance.log.treated.sum()))

        def of_fold(models: Models, log: Log, rows: Tensor) -> list[Tensor]:
            planned, logging = log.given(plan.option[rows], plan.dose[rows]), models.logging
            ever = torch.cat([log.weight.new_ones(1), logging.option.shares.to(log.weight)]) > NEVER
            weight = (log.option == planned.option) / clipped[rows]
            supported = ever[planned.option] * raw[rows] / clipped[rows]
            if logging.doses is not None and planned.treated.any():
                parts = chunks(len(log), 200)
                dosed = [dose_weights(logging, log[part], planned[part], width) for part in parts]
                weight = weight * torch.cat([pair[0] for pair in dosed])
                supported = supported * torch.cat([pair[1] for pair in dosed])
            error, far = torch.zeros_like(log.y), supported < NEARLY_SUPPORTED
            if far.any():
                spreads = [mixture.moments(planned[far])[1].sqrt() for mixture in models.outcomes]
                error[far] = (1 - supported[far, None]) * torch.stack(spreads, 1)
            return [models.predict(planned), weight, supported, error]

        predicted, weight, supported, error = nuisance.each(of_fold)
        correction = Correction(weight, nuisance.residual, supported, error)
        return Score(nuisance, predicted, (correction,), _bounds(nuisance))


@dataclass(frozen=True)
class LoggedOutcome:
    """The mean outcomes under the actions that were logged."""

    def score(self, nuisance: Nuisance) -> Score:
        ones, residual = torch.ones_like(nuisance.log.weight), nuisance.residual
        correction = Correction(ones, residual, ones, torch.zeros_like(residual))
        return Score(nuisance, nuisance.log.y - residual, (correction,), _bounds(nuisance))


def _bounds(nuisance: Nuisance) -> tuple[Bounds, ...]:
    return tuple(mixture.family.bounds for mixture in nuisance.models[0].outcomes)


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
