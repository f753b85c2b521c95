"""A policy's mean effects as the treated share grows, and the areas under those curves."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.inference.estimation.estimates import Estimate, Estimates
from causal_ppl.inference.policy.evaluation import Evaluator
from causal_ppl.inference.policy.plans import Plan, StochasticPlan
from causal_ppl.models.objective import Goal

SHARES = np.arange(1, 21) / 20


@dataclass(frozen=True)
class Curves:
    """
    Attributes:
        table: Indexed by (`share`, `quantity`). Quantities are per subject; `atetp` is the
            objective with every effect taken per treated subject.
        areas: `a_auc`, the mean of `atetp` over the shares, and `c_auc`, the area under reward
            against cost over the product of their totals, so 0.5 for a random ranking. It is NaN
            unless treating everyone clearly gains reward and clearly costs.
        reward, cost: The quantities on the cost curve's axes; `cost` is None if there is none.
    """

    table: pd.DataFrame
    areas: pd.DataFrame
    reward: object
    cost: object

    def _repr_html_(self) -> str:
        return self.areas.to_html() + self.table.estimate.unstack().to_html()


def top_share(priority: Tensor, weight: Tensor, share: float) -> Tensor:
    """How far each row is inside the top share. Tied rows share alike, so order cannot matter."""
    tie = (-priority).unique(return_inverse=True)[1]
    mass = torch.bincount(tie, weight) / weight.sum()
    return ((share - (mass.cumsum(0) - mass)) / mass).clamp(0, 1).round(decimals=9)[tie]


def curves(evaluator: Evaluator, plan: Plan) -> tuple[Estimates, Estimates, object, object]:
    log, everyone = evaluator.nuisance.log, StochasticPlan.of(plan.for_everyone)
    score = evaluator.score(everyone)
    supported, rows = evaluator.value(everyone, score).supported, []
    for share in SHARES:
        treat = top_share(plan.priority, log.weight, share) * everyone.treat
        effects = evaluator.mean_effects(score, treat)
        row = evaluator.quantities(effects) | {"atetp": evaluator.objective(effects, True)}
        rows.append({q: e if supported else e.unbounded() for q, e in row.items() if q != "share"})

    first = log.weight * top_share(plan.priority, log.weight, SHARES[3]) @ plan.effects
    signs = _axes(evaluator.decision.goal, evaluator.decision.usual_gradient, first.cpu())
    reward, cost = [*signs, None][:2]
    areas = [Estimate.through(torch.mean, [row["atetp"] for row in rows])]
    areas.append(Estimate(np.nan, areas[0].influence * np.nan))
    # The area is a share of the totals, so it means nothing unless they are a gain and a spend.
    totals = [(rows[-1][name], sign) for name, sign in signs.items()]
    if cost is not None and all(e.is_clear_of_zero and sign * e.value > 0 for e, sign in totals):
        areas[1] = Estimate.through(_cost_area, [row[name] for name in signs for row in rows])
    index = pd.MultiIndex.from_tuples(
        [(s, q) for s in SHARES for q in rows[0]], names=["share", "quantity"]
    )
    table = Estimates.of([estimate for row in rows for estimate in row.values()], index)
    return table, Estimates.of(areas, pd.Index(["a_auc", "c_auc"], name="area")), reward, cost


def _axes(goal: Goal, gradient: Tensor, effects: Tensor) -> dict[Hashable, float]:
    """The reward and then any cost, each with the sign that makes more of it positive.

    They are what adds most and least to the objective, given the `effects` of the best subjects.
    """
    slope = {name: float(weights @ gradient) for name, weights in goal.quantities.items()}
    part = {name: float(w @ (gradient * effects)) for name, w in goal.quantities.items()}
    reward = max(slope, key=lambda name: (slope[name] > 0, slope[name] != 0, part[name]))
    others = sorted((name for name in slope if name != reward), key=part.__getitem__)
    costs = {name: -1.0 if slope[name] > 0 else 1.0 for name in others[:1]}
    return {reward: -1.0 if slope[reward] < 0 else 1.0} | costs


def _cost_area(points: Tensor) -> Tensor:
    reward, cost = torch.nn.functional.pad(points.view(2, -1), (1, 0))
    return torch.trapezoid(reward, cost) / (reward[-1] * cost[-1])
