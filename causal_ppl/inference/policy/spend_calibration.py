"""Correcting predicted spend by what held-out rows spent."""

import torch
from torch import Tensor

from causal_ppl.frames.log import Log
from causal_ppl.inference.estimation.estimates import Estimate
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.inference.policy.evaluation import Evaluator
from causal_ppl.inference.policy.plans import Plan, StochasticPlan
from causal_ppl.inference.policy.trained_policy import TRAINING_ROWS, TrainedPolicy

CALIBRATION_SPREAD = 0.05  # the prior's sd for held-out spend over predicted spend


def calibration(split_model: TrainedPolicy, held_out: Log) -> Tensor:
    """For each outcome, held-out spend over predicted spend under a budget on it, shrunk to one.

    A price on predicted costs favours the rows whose costs are underestimated.
    """
    decision, ratios = split_model.decision, torch.ones_like(split_model.decision.units)
    held_out = held_out[: TRAINING_ROWS // 2]
    evaluator = Evaluator(
        Nuisance.of(held_out, split_model.models), decision, split_model.action_set.charges
    )
    gradient = decision.relative(decision.usual_gradient)
    for outcome in range(len(decision.goal.outcomes)):
        if gradient[outcome] > 0 or decision.value_model.treats_everyone:
            continue
        prices = [
            (gradient - price * torch.eye(len(gradient))[outcome]) / decision.units
            for price in (0.2, 0.7)
        ]
        value_chunks = decision.value_model.value_chunks(
            split_model.subjects(held_out), split_model.action_set, torch.stack(prices)
        )
        plans = [
            [decision.decide(action_values, split_model.action_set, price) for price in prices]
            for action_values in value_chunks
        ]
        actual = predicted = torch.zeros_like(held_out.weight)
        for side in zip(*plans, strict=True):
            plan = Plan.joined(list(side))
            actual = (
                actual + plan.treat * evaluator.score(StochasticPlan.of(plan)).values[:, outcome]
            )
            predicted = predicted + plan.taken[:, outcome]
        if held_out.weight @ predicted > 0:
            ratio = Estimate.mean(actual, held_out.weight, held_out.cluster, predicted)
            trust = CALIBRATION_SPREAD**2 / (CALIBRATION_SPREAD**2 + ratio.sd**2)
            ratios[outcome] = min(max(1 + trust * (ratio.value - 1), 0.8), 1.5)
    return ratios
