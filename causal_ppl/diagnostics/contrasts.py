"""One action against a baseline, row by row: what the tests of effects are computed from."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.frames.log import Log
from causal_ppl.frames.treatments import Action
from causal_ppl.inference.estimation.average_effects import target_tilt
from causal_ppl.inference.estimation.estimates import Draws, Estimate
from causal_ppl.inference.estimation.nuisance import Nuisance, Scores
from causal_ppl.inference.policy.decision_rule import Plan
from causal_ppl.inference.policy.evaluation import Assignment, Evaluator


class Unavailable(ValueError):
    """A result that this model, or these rows, cannot give."""


@dataclass(frozen=True)
class Contrast:
    """Each row's gain from its action. With no `baseline`, the gain is over the logged action."""

    label: Hashable
    nuisance: Nuisance
    action: Assignment
    baseline: Action | None
    worth: Tensor  # of a unit of each outcome
    target: str = "all"
    charge: Tensor | float = 0.0  # the part of the gain that is known
    forecast: Tensor | None = None  # a policy's own prediction of the gain, and its ranking
    priority: Tensor | None = None

    @classmethod
    def constant(
        cls,
        label: Hashable,
        nuisance: Nuisance,
        action: Action,
        baseline: Action,
        target: str = "all",
    ) -> "Contrast":
        """The effect on the only outcome of giving everyone the same action."""
        log = nuisance.log.given(*action)
        everyone = Assignment(torch.ones_like(log.weight), log.option, log.dose)
        return cls(label, nuisance, everyone, baseline, log.weight.new_ones(1), target)

    @classmethod
    def planned(cls, evaluator: Evaluator, plan: Plan, worth: Tensor) -> "Contrast":
        """The gain from a plan's actions, where each total has the given worth."""
        forecaster, worth = evaluator.decider.forecaster, worth.to(plan.totals)
        baseline = None if forecaster.treats_everyone else (0, 0.0)
        if forecaster.control_dose is not None:
            baseline = (1, forecaster.control_dose)
        outcomes = len(evaluator.decider.goal.outcomes)
        return cls(
            "learned",
            evaluator.nuisance,
            Assignment.of(plan),
            baseline,
            worth[:outcomes],
            charge=plan.totals[:, outcomes:] @ worth[outcomes:],
            forecast=plan.totals @ worth,
            priority=plan.priority,
        )

    @property
    def log(self) -> Log:
        return self.nuisance.log

    @property
    def weight(self) -> Tensor:
        """Zero for the rows that are not given the action."""
        return self.log.weight * self.action.treat

    @cached_property
    def _sides(self) -> tuple[Scores, Scores]:
        given = self.nuisance.scores(self.action.option, self.action.dose)
        if self.baseline is not None:
            return given, self.nuisance.scores(*self.baseline)
        ones, residual = torch.ones_like(given.weight), given.residual
        return given, Scores(self.log.y - residual, ones, residual, ones, 0 * given.doubt)

    @cached_property
    def tilt(self) -> tuple[Tensor, Tensor]:
        """The target population's weight on each row, and its unbiased counterpart."""
        return target_tilt(self.nuisance, int(self.action.option[0]), self.target)

    @property
    def representer(self) -> Tensor:
        """The weight that each row's residual has in its score."""
        return self.tilt[0] * (self._sides[0].weight - self._sides[1].weight)

    @property
    def residual(self) -> Tensor:
        return self.nuisance.residual @ self.worth

    @cached_property
    def _modelled(self) -> Tensor:
        return (self._sides[0].model - self._sides[1].model) @ self.worth + self.charge

    @property
    def predicted(self) -> Tensor:
        return self._modelled if self.forecast is None else self.forecast

    @cached_property
    def scores(self) -> Tensor:
        """Doubly robust: unbiased for the gain, given the covariates."""
        return self.tilt[1] * self._modelled + self.representer * self.residual

    @cached_property
    def doubt(self) -> Tensor:
        return self.tilt[0] * torch.hypot(*(side.doubt @ self.worth.abs() for side in self._sides))

    def mean(self, inside: Tensor | float = 1.0) -> Estimate:
        """The mean gain of the rows that get the action, or of those `inside` a group."""
        weight = self.weight * inside
        estimate = Estimate.mean(self.scores, weight, self.doubt, self.tilt[1])
        logged = min(int((weight * side.weight).count_nonzero()) for side in self._sides)
        return estimate if logged >= 2 else estimate.unbounded()

    def mean_predicted(self, inside: Tensor | float = 1.0) -> float:
        return Estimate.mean(self.predicted, self.weight * inside).value

    def at_dose(self, dose: float) -> "Contrast":
        doses = torch.full_like(self.action.dose, dose)
        return replace(self, action=replace(self.action, dose=doses), forecast=None)

    def on(self, rows: Tensor, x: Tensor) -> "Contrast":
        """The same actions for some of the rows, as if their covariates were `x`."""
        old, action = self.nuisance, self.action
        return Contrast(
            self.label,
            Nuisance(replace(old.log[rows], x=x), old.fold[rows], old.models),
            Assignment(action.treat[rows], action.option[rows], action.dose[rows]),
            self.baseline,
            self.worth,
            self.target,
        )


def by_group(contrasts: Sequence[Contrast], codes: Tensor, labels: pd.Index) -> Draws:
    """Each contrast's mean gain in each group, beside the predicted one."""
    cells = [(contrast, codes == code) for contrast in contrasts for code in range(len(labels))]
    index = pd.MultiIndex.from_product(
        [pd.Index([contrast.label for contrast in contrasts], name="treatment"), labels]
    )
    draws = Draws.of([c.mean(inside) for c, inside in cells], index, contrasts[0].log.cluster)
    predicted = np.array([c.mean_predicted(inside) for c, inside in cells])
    return replace(draws, extra={"predicted": predicted})
