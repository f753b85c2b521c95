"""Giving everyone the same action: the rival that a learned policy must beat."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from causal_ppl.frames.log import Log
from causal_ppl.inference.policy.action_values import ActionSet, ActionValueModel
from causal_ppl.inference.policy.allocation.allocator import PRICE_LADDER
from causal_ppl.inference.policy.allocation.limits import Limits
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

    def best(
        self, decision: DecisionRule, action_set: ActionSet, limits: Limits, log: Log
    ) -> StochasticPlan:
        """The best one, given at random to as many as the limits allow, but for the quotas."""
        assert log.charges is not None and log.eligible is not None
        effects, goal = self.effects.clone(), decision.goal
        charges = action_set.charges[self.option] + mean_of(log.charges, log.weight).cpu()
        effects[:, len(goal.outcomes) : -1] = charges
        eligible = log.eligible
        place = (self.option - 1).clamp(max=eligible.shape[1] - 1)
        eligible_share = mean_of(eligible.double(), log.weight).cpu()[place]
        room = limits.amounts / len(log) - limits.weights @ self.level
        spend = effects @ limits.weights.T
        shares = [
            (room / spend).where(spend > room, 1.0),
            eligible_share.clamp(max=limits.share or 1.0),
        ]
        if action_set.stock is not None:
            stock = eligible_share.new_tensor([*limits.stock.rows, len(log)])
            shares.append(stock[action_set.stock[self.option]] / len(log))
        treat = torch.column_stack(shares).amin(1)
        if decision.value_model.treats_everyone:
            treat, excess = torch.ones_like(treat), (spend - room).clamp(min=0).sum(1)
        values = (goal.sign * goal.value((effects * treat[:, None]).T)).nan_to_num(-torch.inf)
        if decision.value_model.treats_everyone:
            values = values.where(excess == excess.min(), -torch.inf)
        elif goal.objective.is_linear:
            treat = treat * (values > 0)
        best = values.argmax()
        plan = StochasticPlan.constant(log, self.option[best], self.dose[best])
        if decision.value_model.treats_everyone:
            return plan
        chance = min(float(treat[best] / eligible_share[best].clamp(min=1e-300)), 1.0)
        return replace(plan, treat=plan.treat * chance * eligible[:, int(place[best])])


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
