"""The value of plans on rows that neither they nor the outcome models were trained on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.inference.assignment.weights import effective_size, pareto_k
from causal_ppl.inference.estimation.estimates import Draws, Estimate
from causal_ppl.inference.estimation.nuisance import Nuisance, Scores
from causal_ppl.inference.policy.decision_rule import Decider, Plan
from causal_ppl.runtime import warn

MIN_EFFECTIVE_ROWS = 10
MAX_MODEL_ONLY = 0.1


@dataclass(frozen=True)
class Assignment:
    """A plan to evaluate. `treat` is the chance of getting the action."""

    treat: Tensor
    option: Tensor
    dose: Tensor

    @classmethod
    def of(cls, plan: Plan) -> "Assignment":
        return cls(plan.treat.double(), plan.option, plan.dose)


@dataclass(frozen=True)
class Gains:
    """Per-row scores of each total if the row gets its action instead of the baseline."""

    totals: Tensor
    doubt: Tensor
    sides: tuple[Scores, ...]  # the action's, then the baseline's unless that is the log itself


@dataclass(frozen=True)
class Value:
    """A plan's totals, and how well the log supports them."""

    totals: list[Estimate]
    effective_rows: float
    pareto_k: float
    model_only: float

    @property
    def supported(self) -> bool:
        return not self.effective_rows < MIN_EFFECTIVE_ROWS and self.model_only <= MAX_MODEL_ONLY


@dataclass(frozen=True)
class Evaluator:
    nuisance: Nuisance
    decider: Decider
    option_charges: Tensor

    @cached_property
    def _baseline(self) -> Scores | None:
        forecaster = self.decider.forecaster
        if forecaster.treats_everyone:
            return None
        if forecaster.control_dose is None:
            return self.nuisance.scores(0)
        return self.nuisance.scores(1, forecaster.control_dose)

    def gains(self, assignment: Assignment) -> Gains:
        log = self.nuisance.log
        sides = [self.nuisance.scores(assignment.option, assignment.dose)]
        sides += [self._baseline] if self._baseline else []
        if not self.decider.reads_gains:
            sides = [_self_normalised(side, log.y, log.weight * assignment.treat) for side in sides]
        effects = sides[0].value - (sides[1].value if self._baseline else log.y)
        charges = self.option_charges.to(effects)[assignment.option] + log.known["charges"]
        totals = torch.column_stack([effects, charges, torch.ones_like(log.weight)])
        doubt = torch.nn.functional.pad(
            torch.stack([side.doubt for side in sides]).sum(0), (0, charges.shape[1] + 1)
        )
        return Gains(totals, doubt, tuple(sides))

    def totals(self, gains: Gains, treat: Tensor) -> list[Estimate]:
        weight = self.nuisance.log.weight
        pairs = zip(gains.totals.T, gains.doubt.T, strict=True)
        return [Estimate.mean(treat * scores, weight, treat * doubt) for scores, doubt in pairs]

    def value(self, assignment: Assignment) -> Value:
        gains, weight = self.gains(assignment), self.nuisance.log.weight * assignment.treat
        totals = self.totals(gains, assignment.treat)
        if not weight.any():
            return Value(totals, np.nan, np.nan, 0.0)
        ratios = [(weight * side.weight).abs() for side in gains.sides]
        unseen = torch.stack([(1 - side.reach).clamp(0, 1) for side in gains.sides]).amax(0)
        return Value(
            totals,
            min(map(effective_size, ratios)),
            pareto_k(ratios[0]),
            float(weight @ unseen / weight.sum()),
        )

    def objective(self, totals: list[Estimate], per_treated: bool = False) -> Estimate:
        goal, cluster = self.decider.goal, self.nuisance.log.cluster
        estimate = Estimate.through(lambda vector: goal.value(vector, per_treated), totals)
        for part in goal.denominators():
            below = Estimate.through(lambda v, part=part: part.value(goal.lookup(v)), totals)  # type: ignore[misc]
            if not below.is_clear_of_zero(cluster):
                return estimate.unbounded()
        return estimate

    def quantities(self, totals: list[Estimate]) -> dict:
        named = self.decider.goal.quantities
        sums = {name: Estimate.through(weights.dot, totals) for name, weights in named.items()}
        return sums | {"objective": self.objective(totals), "share": totals[-1]}

    def table(self, plans: Mapping[str, Assignment]) -> Draws:
        """Every quantity of every plan, and of "learned" less each of the others."""
        values = {name: self.value(assignment) for name, assignment in plans.items()}
        estimates = {name: self.quantities(value.totals) for name, value in values.items()}
        learned = values["learned"]
        _explain(values, estimates["learned"]["objective"])
        for name in [name for name in plans if name != "learned"]:
            other, label = values[name], f"learned - {name}"
            estimates[label] = {
                q: mine - estimates[name][q] for q, mine in estimates["learned"].items()
            }
            values[label] = Value(
                [],
                np.fmin(learned.effective_rows, other.effective_rows),
                np.fmax(learned.pareto_k, other.pareto_k),
                max(learned.model_only, other.model_only),
            )
        keys = [(name, quantity) for name, row in estimates.items() for quantity in row]
        known = {"share", *["cost"] * bool(self.decider.goal.costs)}
        rows = [
            estimates[n][q] if values[n].supported or q in known else estimates[n][q].unbounded()
            for n, q in keys
        ]
        index = pd.MultiIndex.from_tuples(keys, names=["policy", "quantity"])
        columns = {
            "ess": "effective_rows",
            "pareto_k": "pareto_k",
            "model_only": "model_only",
            "supported": "supported",
        }
        extra = {
            label: np.array([getattr(values[n], part) for n, _ in keys])
            for label, part in columns.items()
        }
        return replace(Draws.of(rows, index, self.nuisance.log.cluster), extra=extra)


def _self_normalised(scores: Scores, y: Tensor, weight: Tensor) -> Scores:
    """Inverse-propensity weighting is the doubly robust score of a constant outcome model."""
    ratio = weight * scores.weight
    mean = ratio @ y / ratio.sum() if ratio.any() else y.mean(0)
    return replace(scores, model=mean.expand_as(y), residual=y - mean)


def _explain(values: Mapping[str, Value], objective: Estimate) -> None:
    for name, value in values.items():
        if not value.supported and name not in ("random", "best_constant", "everyone"):
            warn(
                f"The log cannot support a value for the plan {name!r}: it rests on "
                f"{value.effective_rows:.0f} effective rows, and {value.model_only:.0%} of it on "
                "actions that similar subjects rarely got. Its intervals are unbounded. Evaluate "
                "on more rows, or log this plan's actions at random."
            )
    if np.isinf(objective.doubt):
        warn(
            "A denominator of the objective cannot be told from zero, so it has no finite interval."
        )


def shuffled(plan: Plan, order: Tensor) -> Assignment:
    """The plan's share and mix of actions, dealt out without regard to the subject."""
    given = order[plan.treat[order]] if plan.treat.any() else order
    source = torch.empty_like(order)
    source[order.flip(0)] = given.repeat(-(-len(order) // len(given)))[: len(order)].roll(1)
    return Assignment(
        plan.treat.double().mean().expand(len(plan)), plan.option[source], plan.dose[source]
    )
