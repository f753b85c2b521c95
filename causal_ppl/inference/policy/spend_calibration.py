"""Correcting predicted spend by what held-out rows spent."""

import pandas as pd
import torch
from torch import Tensor

from causal_ppl.frames.log import Log
from causal_ppl.inference.estimation.estimates import Draws, Estimate
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.inference.policy.decision_rule import Plan
from causal_ppl.inference.policy.evaluation import Assignment, Evaluator
from causal_ppl.inference.policy.trained_policy import TRAINING_ROWS, Strategy

CALIBRATION_SPREAD = 0.05  # the prior's sd for held-out spend over predicted spend


def calibration(pilot: Strategy, held_out: Log) -> Tensor:
    """For each outcome, held-out spend over predicted spend under a budget on it, shrunk to one.

    A price on predicted costs favours the rows whose costs are underestimated.
    """
    decider, ratios = pilot.decider, torch.ones_like(pilot.decider.units)
    held_out = held_out[: TRAINING_ROWS // 2]
    evaluator = Evaluator(Nuisance.of(held_out, pilot.models), decider, pilot.offer.charges)
    worth = decider.relative(decider.usual_worth)
    for outcome in range(len(decider.goal.outcomes)):
        if worth[outcome] > 0 or decider.forecaster.treats_everyone:
            continue
        prices = [
            (worth - price * torch.eye(len(worth))[outcome]) / decider.units for price in (0.2, 0.7)
        ]
        menus = decider.forecaster.menus(pilot.subjects(held_out), pilot.offer, torch.stack(prices))
        plans = [[decider.decide(menu, pilot.offer, price) for price in prices] for menu in menus]
        actual = predicted = torch.zeros_like(held_out.weight)
        for side in zip(*plans, strict=True):
            plan = Plan.joined(list(side))
            actual = actual + plan.treat * evaluator.gains(Assignment.of(plan)).totals[:, outcome]
            predicted = predicted + plan.taken[:, outcome]
        if predicted.sum() > 0:
            ratio = Estimate.mean(actual, held_out.weight, base=predicted)
            error = Draws.of([ratio], pd.RangeIndex(1), held_out.cluster).sd[0]
            trust = CALIBRATION_SPREAD**2 / (CALIBRATION_SPREAD**2 + error**2)
            ratios[outcome] = min(max(1 + trust * (ratio.value - 1), 0.8), 1.5)
    return ratios
