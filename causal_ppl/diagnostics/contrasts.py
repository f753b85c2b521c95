"""One action against a baseline, row by row: what the tests of effects are computed from."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.frames.groups import crossed
from causal_ppl.frames.log import Log
from causal_ppl.frames.treatments import Action
from causal_ppl.inference.estimation.complier_effects import Compliers, both_sides
from causal_ppl.inference.estimation.complier_models import ComplierModels
from causal_ppl.inference.estimation.estimands import MeanOutcome, target_tilt
from causal_ppl.inference.estimation.estimates import Estimate, Estimates
from causal_ppl.inference.estimation.learner import Models
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.inference.estimation.scores import Estimand, Score
from causal_ppl.inference.policy.evaluation import Evaluator
from causal_ppl.inference.policy.plans import Plan, StochasticPlan, mean_of


class Unavailable(ValueError):
    """A result that this model, or these rows, cannot give."""


@dataclass(frozen=True)
class Contrast:
    """Each row's gain from its action over the baseline."""

    label: Hashable
    nuisance: Nuisance
    action: StochasticPlan
    baseline: Estimand
    gradient: Tensor  # of the gain in each outcome
    target: str = "all"
    charge: Tensor | None = None  # the part of the gain that is known
    forecast: Tensor | None = None  # the prediction of the gain that is put to the test
    priority: Tensor | None = None  # a policy's own ranking
    actions: tuple[Action, Action] | None = None  # the action and its baseline, if all get the same
    baseline_score: Score | None = None  # if it is known already

    @classmethod
    def constant(
        cls,
        label: Hashable,
        nuisance: Nuisance,
        action: Action,
        baseline: Action,
        target: str = "all",
    ) -> Contrast:
        """The effect on the only outcome of giving everyone the same action."""
        everyone = StochasticPlan.constant(nuisance.log, *action)
        if isinstance(nuisance.models[0], ComplierModels):
            return ComplierContrast.of(label, nuisance, action, baseline)
        ones = nuisance.log.weight.new_ones(1)
        return cls(
            label,
            nuisance,
            everyone,
            MeanOutcome(*baseline),
            ones,
            target,
            actions=(action, baseline),
        )

    @classmethod
    def planned(cls, evaluator: Evaluator, plan: Plan, gradient: Tensor) -> Contrast:
        """The gain from a plan's actions, under this gradient of the objective."""
        gradient, outcomes = gradient.to(plan.effects), len(evaluator.decision.goal.outcomes)
        return cls(
            "learned",
            evaluator.nuisance,
            StochasticPlan.of(plan),
            evaluator.baseline,
            gradient[:outcomes],
            charge=plan.effects[:, outcomes:] @ gradient[outcomes:],
            forecast=plan.effects @ gradient,
            priority=plan.priority,
            baseline_score=evaluator.baseline_score,
        )

    @property
    def log(self) -> Log:
        return self.nuisance.log

    @property
    def weight(self) -> Tensor:
        """Zero for the rows that are not given the action."""
        return self.log.weight * self.action.treat

    @cached_property
    def tilt(self) -> tuple[Tensor, Tensor]:
        """The target population's weight on each row, and its unbiased counterpart."""
        return target_tilt(self.nuisance, int(self.action.option[0]), self.target)

    @cached_property
    def _difference(self) -> Score:
        given = MeanOutcome(self.action.option, self.action.dose).score(self.nuisance)
        charge = torch.zeros_like(self.log.weight) if self.charge is None else self.charge
        bounds = float(charge.min()), float(charge.max())
        other = self.baseline_score or self.baseline.score(self.nuisance)
        return (given - other).with_known(charge, [bounds])

    @cached_property
    def score(self) -> Score:
        return self._difference.tilted(*self.tilt)

    @cached_property
    def coefficients(self) -> Tensor:
        return torch.nn.functional.pad(self.gradient, (0, 1), value=1.0)

    @cached_property
    def scores(self) -> Tensor:
        """Unbiased for the gain, given the covariates."""
        return self.score.values @ self.coefficients

    @property
    def residual(self) -> Tensor:
        return self.nuisance.residual @ self.gradient

    @cached_property
    def predicted(self) -> Tensor:
        modelled = self._difference.plug_in @ self.coefficients
        return modelled if self.forecast is None else self.forecast

    @property
    def extrapolation_error(self) -> Tensor:
        errors = (part.extrapolation_error @ self.gradient.abs() for part in self.score.corrections)
        return torch.hypot(*errors)

    def mean(self, inside: Tensor | float = 1.0) -> Estimate:
        """The mean gain of the rows that get the action, or of those `inside` a group."""
        return self.score.mean(self.weight * inside, self.coefficients.tolist())

    def mean_predicted(self, inside: Tensor | float = 1.0) -> float:
        return float(mean_of(self.predicted, self.weight * inside))

    def at_dose(self, dose: float) -> Contrast:
        doses = torch.full_like(self.action.dose, dose)
        return replace(self, action=replace(self.action, dose=doses), forecast=None)

    def on(self, rows: Tensor, log: Log) -> Contrast:
        """The same actions for some of the rows, as if those were this `log`."""
        nuisance = replace(self.nuisance.only(rows), log=log)
        action = self.action[rows]
        return Contrast(self.label, nuisance, action, self.baseline, self.gradient, self.target)


@dataclass(frozen=True)
class ComplierContrast(Contrast):
    """Under an instrument. Its `score` is the complier effect's, to first order about the mean."""

    @classmethod
    def of(
        cls, label: Hashable, nuisance: Nuisance, action: Action, baseline: Action
    ) -> ComplierContrast:
        log = nuisance.log
        nuisance.models[0].sides(log, action, baseline)  # refuses any other pair
        found = Compliers.of(both_sides(nuisance), log.weight)
        if not found.take_up.is_clear_of_zero:
            raise Unavailable("The instrument has no clear effect on take-up in these rows.")
        effect = found.effect.value
        return cls(
            label,
            nuisance,
            StochasticPlan.constant(log, *action),
            MeanOutcome(*baseline),
            log.weight.new_tensor([1.0, -effect]) / found.take_up.value,
            charge=torch.full_like(log.weight, effect),
            actions=(action, baseline),
        )

    @cached_property
    def _modelled(self) -> list[Tensor]:
        """Each row's compliance and effect, from the models that never saw it."""

        def of_fold(models: Models, log: Log, _: Tensor) -> list[Tensor]:
            assert isinstance(models, ComplierModels) and self.actions
            return [models.compliance(log), models.effect(log, *self.actions)[:, 0]]

        return self.nuisance.each(of_fold)

    @cached_property
    def scores(self) -> Tensor:
        (compliance, effect), (outcome, take_up, _) = self._modelled, self._difference.values.T
        return effect + (outcome - effect * take_up) / compliance

    @cached_property
    def predicted(self) -> Tensor:
        return self._modelled[1] if self.forecast is None else self.forecast

    def mean(self, inside: Tensor | float = 1.0) -> Estimate:
        means = (self.score.mean(self.weight * inside, unit) for unit in ((1.0,), (0.0, 1.0)))
        return Compliers(*means).effect

    def mean_predicted(self, inside: Tensor | float = 1.0) -> float:
        return float(mean_of(self.predicted, self.weight * inside * self._modelled[0].abs()))


def by_group(contrasts: Sequence[Contrast], codes: Tensor, labels: pd.Index) -> Estimates:
    """Each contrast's mean gain in each group, beside the predicted one."""
    pairs = [(contrast, codes == code) for contrast in contrasts for code in range(len(labels))]
    index = crossed(pd.Index([own.label for own in contrasts], name="treatment"), labels)
    estimates = Estimates.of([contrast.mean(inside) for contrast, inside in pairs], index)
    predicted = np.array([contrast.mean_predicted(inside) for contrast, inside in pairs])
    return replace(estimates, extra={"predicted": predicted})
