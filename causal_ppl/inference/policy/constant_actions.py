"""Giving everyone the same action: the rival that a learned policy must beat."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from causal_ppl.frames.log import Log
from causal_ppl.inference.policy.action_values import ActionSet, ActionValueModel
from causal_ppl.inference.policy.allocation import PRICE_LADDER, Limits
from causal_ppl.inference.policy.decision_rule import DecisionRule
from causal_ppl.inference.policy.plans import StochasticPlan, mean_of
from causal_ppl.models.objective import Goal

# Every option is valued on a few subjects, and the most promising ones again on many.
FEW_SUBJECTS, SUBJECTS, FINALISTS = 64, 1_000, 256
NEARLY_ALL = 0.95  # of the subjects that the best supported action is open to


@dataclass(frozen=True)
class ConstantActions:
    """Single actions' mean effects on the training rows."""

    option: Tensor
    dose: Tensor
    effects: Tensor  # (actions, quantities)
    level: Tensor

    def best(self, decision: DecisionRule, limits: Limits, log: Log) -> StochasticPlan:
        """The best one within the limits, given at random to as many as they allow."""
        room = limits.amounts / len(log) - limits.weights @ self.level
        spend = self.effects @ limits.weights.T
        affordable = (room / spend).where(spend > room, 1.0)
        treat = torch.cat(
            [affordable, spend.new_full((len(spend), 1), limits.share or 1.0)], 1
        ).amin(1)
        if decision.value_model.treats_everyone:
            treat, excess = torch.ones_like(treat), (spend - room).clamp(min=0).sum(1)
        values = (
            decision.goal.sign * decision.goal.value((self.effects * treat[:, None]).T)
        ).nan_to_num(-torch.inf)
        if decision.value_model.treats_everyone:
            values = values.where(excess == excess.min(), -torch.inf)
        elif decision.goal.objective.is_linear:
            treat = treat * (values > 0)
        best = values.argmax()
        plan = StochasticPlan.constant(log, self.option[best], self.dose[best])
        return replace(plan, treat=plan.treat * float(treat[best]))


def survey_constants(
    model: ActionValueModel, subjects: Log, action_set: ActionSet, goal: Goal
) -> tuple[ConstantActions, Tensor]:
    """The single actions that could be best under some limit, and each quantity's typical size."""
    options = (~action_set.is_new).nonzero()[1:, 0]
    if len(options) <= FINALISTS:
        return _surveyed(model, subjects[:SUBJECTS], action_set, options)
    rough, sizes = _surveyed(model, subjects[:FEW_SUBJECTS], action_set, options)
    gradient = goal.gradient(sizes.clamp(min=1e-300))
    step = (gradient * sizes).norm() / sizes.clamp(min=1e-300) * (gradient <= 0)
    priced = [gradient - price * row for row in step.diag() if row.any() for price in PRICE_LADDER]
    gains = rough.effects @ torch.stack([gradient, *priced]).T
    # Each action stands at its best rank under any of the prices.
    order = gains.argsort(0, descending=True).argsort(0).amin(1).argsort(stable=True)
    finalists = torch.tensor([*dict.fromkeys(rough.option[order].tolist())][:FINALISTS])
    return _surveyed(model, subjects[:SUBJECTS], action_set, finalists)[0], sizes


def _surveyed(
    model: ActionValueModel, subjects: Log, action_set: ActionSet, options: Tensor
) -> tuple[ConstantActions, Tensor]:
    weight, parts = subjects.weight / subjects.weight.sum(), []
    for values in model.survey(subjects, action_set, options):
        effects = values.effects.movedim(0, -1)
        tables = values.allowed, effects, effects.square()
        parts.append([torch.tensordot(weight.float(), t.float(), 1).double().cpu() for t in tables])
    support, means, squares = map(torch.cat, zip(*parts, strict=True))
    slot, dose = (support >= NEARLY_ALL * support.max()).nonzero().T
    level = mean_of(values.level, weight).cpu()
    constants = ConstantActions(options[slot], action_set.doses[dose], means[slot, dose], level)
    return constants, squares.mean((0, 1)).sqrt()
