"""What can be estimated: mean outcomes under a plan or as logged, in a target population."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from causal_ppl.frames.log import Log
from causal_ppl.inference.assignment.matching import Matches, lacks_matches
from causal_ppl.inference.estimation.estimates import Bounds
from causal_ppl.inference.estimation.learner import Models
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.inference.estimation.scores import Correction, Score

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

        def of_fold(models: Models, log: Log, rows: Tensor) -> list[Tensor]:
            planned = log.given(plan.option[rows], plan.dose[rows])
            chances, is_open = (raw[rows], clipped[rows]), nuisance.had_a_chance[rows]
            matches = Matches.of(models.logging, log, planned, chances, is_open)
            matches = matches._replace(supported=matches.supported * models.followed(planned))
            error, far = torch.zeros_like(log.y), matches.supported < NEARLY_SUPPORTED
            if far.any():
                spreads = [mixture.moments(planned[far])[1].sqrt() for mixture in models.outcomes]
                error[far] = (1 - matches.supported[far, None]) * torch.stack(spreads, 1)
            return [models.stacked(planned), error, *matches]

        predicted, error, weight, supported, covered = nuisance.each(of_fold)
        correction = Correction(weight, nuisance.residual, supported, error, weight != 0)
        log, doses = nuisance.log, nuisance.models[0].logging.doses
        is_smooth = bool(plan.treated.any()) and lacks_matches(log, doses, weight)
        if not (is_smooth or nuisance.needs_balancing) or not (covered.any() and log.treated.any()):
            return Score(nuisance, predicted, (correction,), _bounds(nuisance))

        is_constant = len(plan.options) <= 2 and plan.dose.min() == plan.dose.max()
        balanced = nuisance.balancer.toward(
            plan,
            nuisance.gains(predicted),
            covered,
            start=weight * ~plan.treated if is_smooth else weight,
            is_near=is_smooth and not is_constant,
        )
        fold_differences = (
            log.weight * balanced.weight @ nuisance.fold_differences / log.weight.sum()
        )
        correction = replace(
            correction,
            weight=balanced.weight,
            residual=nuisance.residual + nuisance.logged_roughness,
            extrapolation_error=error + balanced.own_imbalance * nuisance.noise,
            is_evidence=log.treated if is_smooth else correction.is_evidence,
            imbalance=balanced.imbalance.outer(nuisance.noise),
        )
        predicted = predicted + fold_differences - nuisance.roughness(plan)
        return Score(nuisance, predicted, (correction,), _bounds(nuisance))


@dataclass(frozen=True)
class LoggedOutcome:
    """The mean outcomes under the actions that were logged."""

    def score(self, nuisance: Nuisance) -> Score:
        ones, residual = torch.ones_like(nuisance.log.weight), nuisance.residual
        correction = Correction(ones, residual, ones, torch.zeros_like(residual), ones > 0)
        return Score(nuisance, nuisance.y - residual, (correction,), _bounds(nuisance))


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
