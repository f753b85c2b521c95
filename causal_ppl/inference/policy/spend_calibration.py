"""Holding predicted spend against what held-out rows spent, along a ladder of budgets.

A price on predicted costs favours the rows whose costs are underestimated, and more so the higher
it is.
"""

import math
from dataclasses import replace

import numpy as np
import torch

from causal_ppl.frames.log import Log
from causal_ppl.inference.ensemble.mixture import Moments
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.inference.policy.action_values import ActionValueModel
from causal_ppl.inference.policy.allocation.allocator import Allocator
from causal_ppl.inference.policy.allocation.limits import Limits
from causal_ppl.inference.policy.evaluation import Evaluator
from causal_ppl.inference.policy.plans import Plan, StochasticPlan, mean_of
from causal_ppl.inference.policy.spend_curves import CAUTION, SpendCurve
from causal_ppl.inference.policy.trained_policy import TrainedPolicy

HELD_ROWS, SURVEYED_ROWS = 50_000, 300
LADDER = (0.02, 0.1, 0.35)  # of the way from the least spend to the spend with no budget
MISFIT = 0.05  # the prior's sd for true over predicted spend, beside the model's own uncertainty
FLOOR = 0.05  # typical sizes: what a budget is charged for a saving that is in doubt


def calibration(policy: TrainedPolicy, held_out: Log) -> tuple[SpendCurve, ...]:
    """A curve for each quantity. Those that are known, or are rewards, keep a flat one."""
    decision, held_out = policy.decision, held_out[:HELD_ROWS]
    evaluator = Evaluator(Nuisance.of(held_out, policy.models), decision, policy.action_set.charges)
    curves = list(decision.calibration)
    for outcome in range(len(decision.goal.outcomes)):
        if decision.usual_gradient[outcome] <= 0:
            curves[outcome] = _curve(policy, evaluator, outcome)
    return tuple(curves)


def _curve(policy: TrainedPolicy, evaluator: Evaluator, outcome: int) -> SpendCurve:
    decision, subjects = policy.decision, policy.subjects(evaluator.nuisance.log)
    own = torch.eye(decision.goal.size, dtype=torch.float64)[[outcome]]
    allocator = Allocator(decision, policy.action_set, Limits(None, own, own.new_ones(1)))
    curve = SpendCurve(floor=_floor(allocator, evaluator, subjects, outcome))
    allocator = replace(allocator, decision=replace(decision, calibration=(curve,) * own.shape[1]))
    trials, gradient = allocator.trials(allocator.sample(subjects, 0.2)), decision.usual_gradient
    least, most = trials.spend(-own[0]), trials.spend(gradient)
    nets = [own[0]]  # if only other limits could lead a plan to spend this, try one that does
    if most > 0:
        nets = [trials.nets(gradient, [least + rung * (most - least)])[0] for rung in LADDER]
    points = {}
    for plan in allocator.plans_at(subjects, [*nets, gradient]):
        predicted = float(mean_of(allocator.ledger.spend(plan)[:, 0], subjects.weight))
        if predicted > 0 and predicted not in points:
            points[predicted] = _ratio(plan, predicted, evaluator, subjects, outcome)
    if not points:  # nothing was spent, so nothing is known
        return replace(curve, sd=(1.0,))
    ratio, sd = zip(*(points[predicted] for predicted in sorted(points)), strict=True)
    return SpendCurve(tuple(sorted(points)), ratio, sd, curve.floor)


def _floor(allocator: Allocator, evaluator: Evaluator, subjects: Log, outcome: int) -> float:
    """None where the model's form rules savings out, or where held-out rows bear them out."""
    value_model = allocator.decision.value_model
    if value_model.treats_everyone or value_model.models.outcomes[outcome].zeros is not None:
        return -math.inf
    saving = allocator.plans_at(subjects, [-allocator.limits.weights[0]])[0]
    spent = evaluator.value(StochasticPlan.of(saving)).effects[outcome]
    is_real = spent.value + CAUTION * spent.sd < 0
    return -math.inf if is_real else FLOOR * float(allocator.decision.units[outcome])


def _ratio(
    plan: Plan, predicted: float, evaluator: Evaluator, subjects: Log, outcome: int
) -> tuple[float, float]:
    """The posterior mean and sd of a plan's true spend over its predicted spend."""
    level = float(mean_of(plan.level[:, outcome], subjects.weight))
    mean, prior = _prior(plan, predicted, evaluator.decision.value_model, subjects, outcome)
    effect = evaluator.value(StochasticPlan.of(plan)).effects[outcome]
    excess, variance = (effect.value + level) / predicted - mean, (effect.sd / predicted) ** 2
    if not np.isfinite(variance):
        return mean, prior**0.5
    # Rows that clearly overspent show that the prior was too narrow.
    prior = max(prior, max(excess, 0) ** 2 - variance)
    trust = prior / (prior + variance)
    return max(mean + trust * excess, 0.0), (trust * variance) ** 0.5


def _prior(
    plan: Plan, predicted: float, value_model: ActionValueModel, subjects: Log, outcome: int
) -> tuple[float, float]:
    """The mean and variance of a log-normal ratio, from the model's own uncertainty.

    A plan saves by choosing subjects who seem cheap. As far as the predictions differ by error
    alone, their true costs regress to what the same actions would cost for anyone.
    """
    chosen = subjects.given(plan.option, plan.dose)[plan.treat][:SURVEYED_ROWS]

    def moments(rows: Log) -> Moments:
        rows = value_model.models.logging.with_features(rows)
        baseline = None if value_model.baseline is None else rows.given(*value_model.baseline)
        return value_model.models.outcomes[outcome].moments(rows, baseline)

    per_row = predicted / float(mean_of(plan.treat.double(), subjects.weight))
    error = math.log1p(MISFIT**2 + (float(moments(chosen)[1].sqrt().mean()) / per_row) ** 2)
    anyone = moments(subjects[: len(chosen)].given(chosen.option, chosen.dose))[0]
    saving = math.log(max(float(anyone.mean()) / per_row, 1.0))
    between = math.log1p(float(anyone.var(correction=0)) / max(float(anyone.mean()), per_row) ** 2)
    mean = math.exp(saving * error / max(between, error))
    return mean, mean**2 * math.expm1(error)
