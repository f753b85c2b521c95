"""A trained policy under another objective on the same outcomes."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real

import torch
from torch import Tensor

from causal_ppl.frames.table import listing
from causal_ppl.inference.policy.decision_rule import DecisionRule
from causal_ppl.inference.policy.spend_curves import SpendCurve
from causal_ppl.inference.policy.trained_policy import TrainedPolicy
from causal_ppl.models.objective import Cost, Goal


def goal_beside(decision: DecisionRule, new: Goal) -> tuple[Goal, list[int]]:
    """The new objective on the old outcomes, and which of the old costs it keeps.

    The factors were trained net of some costs, so those stay as quantities of no worth. One that
    was a column, which the rows may no longer have, stays as its typical size.
    """
    old, first = decision.goal, len(decision.goal.outcomes)
    if strangers := [name for name in new.outcomes if name not in old.outcomes]:
        raise ValueError(
            f"The effect on {listing(strangers)} was not modelled. Use {listing(old.outcomes)}, "
            "or refit with `outcomes`."
        )
    kept = decision.training_gradient[first:-1].nonzero()[:, 0].tolist()
    costs = [
        Cost(float(decision.units[first + k]))
        if _is_column(cost) and cost not in new.costs
        else cost
        for k, cost in ((k, old.costs[k]) for k in kept)
    ]
    costs += [cost for cost in new.costs if cost not in costs]
    return Goal(new.objective, new.sign, old.outcomes, tuple(costs)), kept


def _is_column(cost: Cost) -> bool:
    return not isinstance(cost.amount, Mapping | Real)


def repriced(policy: TrainedPolicy, goal: Goal, kept: list[int], charges: Tensor) -> TrainedPolicy:
    """`charges` are each option's part of the goal's costs."""
    old, first = policy.decision, len(goal.outcomes)
    places, added = [*range(first), *(first + k for k in kept)], len(goal.costs) - len(kept)

    def moved(vector: Tensor, fill: float) -> Tensor:
        new = vector.new_full((*vector.shape[:-1], added), fill)
        return torch.cat([vector[..., places], new, vector[..., -1:]], -1)

    units = moved(old.units, 1.0)
    gradient = goal.gradient(units).abs()
    for k in range(len(kept), len(goal.costs)):
        amount = goal.costs[k].amount
        size = charges[1:, k].square().mean().sqrt()
        if _is_column(goal.costs[k]):  # unknown until rows come, so taken as a typical gain
            size = (gradient * units)[:first].norm() / gradient[first + k].clamp(min=1e-300)
        units[first + k] = max(abs(float(amount if isinstance(amount, Real) else size)), 1e-4)
    curves = [*(old.calibration[place] for place in places), *[SpendCurve()] * (added + 1)]
    decision = replace(
        old,
        goal=goal,
        usual_gradient=goal.gradient(units),
        units=units,
        calibration=tuple(curves),
        first_gradient=moved(old.training_gradient, 0.0),
    )
    effects, level = (moved(t, 0.0) for t in (policy.constants.effects, policy.constants.level))
    return replace(
        policy,
        decision=decision,
        action_set=replace(policy.action_set, charges=charges, contenders=None),
        constants=replace(policy.constants, effects=effects, level=level),
    )
