"""The value of plans on rows that neither they nor the outcome models were trained on."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.frames.groups import crossed
from causal_ppl.inference.assignment.weights import effective_size, pareto_k
from causal_ppl.inference.estimation.estimands import LoggedOutcome, MeanOutcome
from causal_ppl.inference.estimation.estimates import NO_BOUNDS, Estimate, Estimates
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.inference.estimation.scores import Estimand, Score
from causal_ppl.inference.policy.decision_rule import DecisionRule
from causal_ppl.inference.policy.plans import StochasticPlan
from causal_ppl.runtime import warn

MIN_EFFECTIVE_ROWS = 10
MAX_MODEL_ONLY = 0.1
BUILT_IN_POLICIES = ("learned", "everyone", "best_constant", "random")


@dataclass(frozen=True)
class Value:
    """A plan's mean effects, and how well the log supports them."""

    effects: list[Estimate]
    ess: float
    pareto_k: float
    model_only: float

    @property
    def supported(self) -> bool:
        return not self.ess < MIN_EFFECTIVE_ROWS and self.model_only <= MAX_MODEL_ONLY


@dataclass(frozen=True)
class Evaluator:
    nuisance: Nuisance
    decision: DecisionRule
    option_charges: Tensor

    @property
    def baseline(self) -> Estimand:
        action = self.decision.value_model.baseline
        return LoggedOutcome() if action is None else MeanOutcome(*action)

    @cached_property
    def baseline_score(self) -> Score:
        return self.baseline.score(self.nuisance)

    def score(self, plan: StochasticPlan) -> Score:
        """Of each quantity, if a row gets its action instead of the baseline."""
        log = self.nuisance.log
        assert log.charges is not None
        gain = MeanOutcome(plan.option, plan.dose).score(self.nuisance) - self.baseline_score
        charges = self.option_charges.to(log.weight)[plan.option] + log.charges
        known = torch.column_stack([charges, torch.ones_like(log.weight)])
        return gain.with_known(known, [NO_BOUNDS] * charges.shape[1] + [(0, 1)])

    def mean_effects(self, score: Score, treat: Tensor) -> list[Estimate]:
        given, weight = score.scaled(treat), self.nuisance.log.weight
        if not treat.any():  # nothing changes, so nothing is uncertain
            given = replace(given, corrections=())
        return [given.mean(weight, unit) for unit in np.eye(self.decision.goal.size).tolist()]

    def value(self, plan: StochasticPlan, score: Score | None = None) -> Value:
        score, weight = score or self.score(plan), self.nuisance.log.weight * plan.treat
        effects = self.mean_effects(score, plan.treat)
        if not weight.any():
            return Value(effects, np.nan, np.nan, 0.0)
        ratios = [(weight * part.weight).abs() for part in score.corrections]
        model_only = max(part.model_only(weight) for part in score.corrections)
        tail = pareto_k(ratios[0].cpu().numpy())
        return Value(effects, min(map(effective_size, ratios)), tail, model_only)

    def objective(self, effects: list[Estimate], per_treated: bool = False) -> Estimate:
        goal = self.decision.goal
        if goal.objective.is_linear and not per_treated:
            coefficients = goal.sign * self.decision.usual_gradient
            return Estimate.weighted_sum(coefficients.tolist(), effects)
        estimate = Estimate.through(lambda vector: goal.value(vector, per_treated), effects)
        for part in goal.denominators():
            below = Estimate.through(lambda v, part=part: part.value(goal.lookup(v)), effects)  # type: ignore[misc]
            if not below.is_clear_of_zero:
                return estimate.unbounded()
        return estimate

    def quantities(self, effects: list[Estimate]) -> dict[Hashable, Estimate]:
        named = self.decision.goal.quantities
        sums = {name: Estimate.weighted_sum(w.tolist(), effects) for name, w in named.items()}
        return sums | {"objective": self.objective(effects), "share": effects[-1]}

    def only(self, rows: Tensor) -> Evaluator:
        return replace(self, nuisance=self.nuisance.only(rows))

    def table(self, plans: Mapping[str, StochasticPlan], explain: bool = True) -> Estimates:
        """Every quantity of every plan, and of "learned" less each of the others."""
        values = {name: self.value(plan) for name, plan in plans.items()}
        estimates = {name: self.quantities(value.effects) for name, value in values.items()}
        learned = values["learned"]
        if explain:
            self._explain(values, estimates["learned"]["objective"])
        for name in [name for name in plans if name != "learned"]:
            other, label = values[name], f"learned - {name}"
            estimates[label] = {
                q: mine - estimates[name][q] for q, mine in estimates["learned"].items()
            }
            values[label] = Value(
                [],
                np.fmin(learned.ess, other.ess),
                np.fmax(learned.pareto_k, other.pareto_k),
                max(learned.model_only, other.model_only),
            )
        keys = [(name, quantity) for name, row in estimates.items() for quantity in row]
        known = {"share", *["cost"] * bool(self.decision.goal.costs)}
        rows = [
            estimates[n][q] if values[n].supported or q in known else estimates[n][q].unbounded()
            for n, q in keys
        ]
        index = pd.MultiIndex.from_tuples(keys, names=["policy", "quantity"])
        extra = {
            column: np.array([getattr(values[name], column) for name, _ in keys])
            for column in ("ess", "pareto_k", "model_only", "supported")
        }
        return replace(Estimates.of(rows, index), extra=extra)

    def by_group(
        self, plans: Mapping[str, StochasticPlan], codes: Tensor, labels: pd.Index
    ) -> Estimates:
        """The same per subject of each group, whose weights are balanced within it."""
        sizes = torch.bincount(codes, minlength=len(labels)).cpu().numpy()
        tables = [
            self.only(rows).table({name: plan[rows] for name, plan in plans.items()}, False)
            for rows in (codes == k for k in np.flatnonzero(sizes).tolist())
        ]
        first = tables[0].index
        index = crossed(first, labels[sizes > 0])

        def joined(part: Callable[[Estimates], Any]) -> np.ndarray:
            stacked = np.stack([part(table) for table in tables], -1)
            return stacked.reshape(*stacked.shape[:-2], -1)

        extra = {name: joined(lambda t, name=name: t.extra[name]) for name in tables[0].extra}  # type: ignore[misc]
        return Estimates(
            index,
            joined(lambda t: t.estimate),
            joined(lambda t: t.sd),
            joined(lambda t: t.df),
            (joined(lambda t: t.bounds[0]), joined(lambda t: t.bounds[1])),
            extra=extra | {"rows": np.tile(sizes[sizes > 0], len(first))},
            parts=joined(lambda t: t.parts),
            unseen=joined(lambda t: t.unseen),
        )

    def _explain(self, values: Mapping[str, Value], objective: Estimate) -> None:
        for name, value in values.items():
            if not value.supported and name not in BUILT_IN_POLICIES[1:]:
                warn(
                    f"The log cannot support a value for the plan {name!r}: it rests on "
                    f"{value.ess:.0f} effective rows, and {value.model_only:.0%} of it on actions "
                    "that similar subjects rarely got. Its intervals are unbounded. Evaluate on "
                    "more rows, or log this plan's actions at random."
                )
        if np.isinf(objective.sd) and values["learned"].supported:
            causes = ["an outcome has no events", "its actions were logged in one cluster only"]
            if self.decision.goal.denominators():
                causes.insert(0, "a denominator is not significantly different from zero")
            warn(f"The plan's objective has no finite interval: {', or '.join(causes)}.")
