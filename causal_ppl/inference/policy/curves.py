"""A policy's totals as the treated share grows: the ATETP and cost curves, and their areas."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.inference.estimation.estimates import Draws, Estimate
from causal_ppl.inference.policy.decision_rule import Plan
from causal_ppl.inference.policy.evaluation import Assignment, Evaluator

SHARES = np.arange(1, 21) / 20


@dataclass(frozen=True)
class Curves:
    """
    Attributes:
        table: Indexed by (`share`, `quantity`). Quantities are per subject; `atetp` is the
            objective with every effect taken per treated subject.
        areas: `a_auc`, the mean of `atetp` over the shares, and `c_auc`, the area under reward
            against cost over the product of their totals, so 0.5 for a random ranking.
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


def curves(evaluator: Evaluator, plan: Plan) -> tuple[Draws, Draws, object, object]:
    log, goal = evaluator.nuisance.log, evaluator.decider.goal
    possible = plan.priority.isfinite()
    everyone = Assignment.of(plan.treating(possible))
    gains, supported = evaluator.gains(everyone), evaluator.value(everyone).supported
    rows = []
    for share in SHARES:
        totals = evaluator.totals(gains, top_share(plan.priority, log.weight, share) * possible)
        row = evaluator.quantities(totals) | {
            "atetp": evaluator.objective(totals, per_treated=True)
        }
        rows.append({q: e if supported else e.unbounded() for q, e in row.items() if q != "share"})

    worth = {
        name: float(weights @ (evaluator.decider.usual_worth * evaluator.decider.units))
        for name, weights in goal.quantities.items()
    }
    reward = max(worth, key=worth.__getitem__)
    cost = min((name for name in worth if name != reward), key=worth.__getitem__, default=None)
    areas = [Estimate.through(torch.mean, [row["atetp"] for row in rows])]
    areas.append(Estimate(np.nan, areas[0].influence * np.nan))
    if cost is not None and all(
        rows[-1][name].is_clear_of_zero(log.cluster) for name in (reward, cost)
    ):
        areas[1] = Estimate.through(
            _cost_area, [row[name] for name in (reward, cost) for row in rows]
        )
    index = pd.MultiIndex.from_tuples(
        [(s, q) for s in SHARES for q in rows[0]], names=["share", "quantity"]
    )
    table = Draws.of([estimate for row in rows for estimate in row.values()], index, log.cluster)
    return (
        table,
        Draws.of(areas, pd.Index(["a_auc", "c_auc"], name="area"), log.cluster),
        reward,
        cost,
    )


def _cost_area(points: Tensor) -> Tensor:
    reward, cost = torch.nn.functional.pad(points.view(2, -1), (1, 0))
    return torch.trapezoid(reward, cost) / (reward[-1] * cost[-1])
