"""What can be estimated: mean outcomes under a plan or as logged, in a target population."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from causal_ppl.frames.limits import MAX_ARMS
from causal_ppl.frames.log import Log
from causal_ppl.inference.assignment.propensities import NEVER
from causal_ppl.inference.assignment.weights import effective_size
from causal_ppl.inference.estimation.estimates import Bounds
from causal_ppl.inference.estimation.learner import Models
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.inference.estimation.scores import Correction, Score

TARGETS = ("all", "treated", "control", "overlap")
# Where more of the residual than this is corrected, the model's own error is not worth computing.
NEARLY_SUPPORTED = 0.95
# Effective rows that got exactly their planned action, below which rows that came near count too.
ENOUGH_MATCHES = 100
SELDOM_DOSED = 0.1  # of a continuous dose's overall share, below which it is partly extrapolated


@dataclass(frozen=True)
class MeanOutcome:
    """The mean outcomes if each row got this option and dose."""

    option: Tensor | int
    dose: Tensor | float = 0.0

    def score(self, nuisance: Nuisance) -> Score:
        plan = nuisance.log.given(self.option, self.dose)
        raw, clipped = nuisance.probability(plan.option)
        doses = nuisance.models[0].logging.doses

        def of_fold(models: Models, log: Log, rows: Tensor) -> list[Tensor]:
            planned, logging = log.given(plan.option[rows], plan.dose[rows]), models.logging
            ever = torch.cat([log.weight.new_ones(1), logging.option.shares.to(log.weight)]) > NEVER
            covered = ever[planned.option] & nuisance.had_a_chance[rows] & (raw[rows] > 0)
            covered |= (log.option == planned.option) & (raw[rows] == 1)
            weight = (log.option == planned.option) / clipped[rows]
            supported = raw[rows] / clipped[rows]
            if doses is not None and planned.treated.any():
                chance, safe = logging.dose_probability(
                    log.given(planned.option, log.dose), planned.dose
                )
                same = doses.bin_of(log.dose) == doses.bin_of(planned.dose)
                weight = weight * (same / safe).where(planned.treated, 1.0)
                if not doses.discrete:
                    usual = doses.shares.to(safe)[doses.bin_of(planned.dose)]
                    safe = safe.maximum(SELDOM_DOSED * usual)
                supported = supported * (chance / safe).where(planned.treated, 1.0)
                covered &= doses.covers(planned.dose) | ~planned.treated
            weight, supported = weight * covered, supported * covered
            error, far = torch.zeros_like(log.y), supported < NEARLY_SUPPORTED
            if far.any():
                spreads = [mixture.moments(planned[far])[1].sqrt() for mixture in models.outcomes]
                error[far] = (1 - supported[far, None]) * torch.stack(spreads, 1)
            return [models.stacked(planned), weight, supported, error, covered]

        predicted, weight, supported, error, covered = nuisance.each(of_fold)
        correction = Correction(weight, nuisance.residual, supported, error, weight != 0)
        is_smooth = bool(plan.treated.any()) and _lacks_matches(nuisance, weight)
        if (is_smooth or nuisance.needs_balancing) and covered.any():
            is_constant = len(plan.options) <= 2 and plan.dose.min() == plan.dose.max()
            balanced = nuisance.balancer.toward(
                plan,
                nuisance.gains(predicted),
                covered,
                weight * ~plan.treated if is_smooth else weight,
                is_smooth and not is_constant,
            )
            mass = nuisance.log.weight / nuisance.log.weight.sum()
            predicted += mass * balanced.weight @ nuisance.wobble - nuisance.roughness(plan)
            correction = replace(
                correction,
                weight=balanced.weight,
                residual=nuisance.residual + nuisance.logged_roughness,
                extrapolation_error=error + balanced.own_imbalance * nuisance.noise,
                is_evidence=nuisance.log.treated if is_smooth else correction.is_evidence,
                imbalance=balanced.imbalance.outer(nuisance.noise),
            )
        return Score(nuisance, predicted, (correction,), _bounds(nuisance))


def _lacks_matches(nuisance: Nuisance, weight: Tensor) -> bool:
    """Whether too few rows got exactly their planned action to weight those alone."""
    log, doses = nuisance.log, nuisance.models[0].logging.doses
    if doses is not None and not doses.discrete:
        return True
    actions = (len(log.options) - 1) * (len(doses.values) if doses else 1)
    return actions > MAX_ARMS and effective_size(log.weight * weight) < ENOUGH_MATCHES


@dataclass(frozen=True)
class LoggedOutcome:
    """The mean outcomes under the actions that were logged."""

    def score(self, nuisance: Nuisance) -> Score:
        ones, residual = torch.ones_like(nuisance.log.weight), nuisance.residual
        correction = Correction(ones, residual, ones, torch.zeros_like(residual), ones > 0)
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
        both = (treated + control).clamp(min=1e-300)
        return treated * control / both, (
            is_treated * control**2 + is_control * treated**2
        ) / both**2
    return (treated, is_treated) if target == "treated" else (control, is_control)
